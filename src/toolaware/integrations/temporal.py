"""Submitted turns on Temporal, so that they outlive a machine.

Temporal only sees to it that some worker calls `pipeline.advance`. The turn's state stays in the store, so a
workflow's history holds ids, timeouts and the trace context, and nothing of what the turn says or reads.
"""

import asyncio
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from typing import Any

from toolaware import ToolAwarePipeline
from toolaware.engines import Advance
from toolaware.errors import ConfigError, EngineUnavailable, needs_extra

with needs_extra("temporal", "TemporalEngine"):
    from temporalio import activity, workflow
    from temporalio.api.failure.v1 import Failure
    from temporalio.client import Client
    from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
    from temporalio.converter import DataConverter, DefaultFailureConverter, PayloadConverter
    from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
    from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
    from temporalio.service import RPCError
    from temporalio.worker import Worker

__all__ = ["TemporalEngine", "TurnWorkflow", "run_worker"]

# Running workflows hold these names, so they can never change.
WORKFLOW, ACTIVITY = "toolaware.turn", "toolaware.advance"
FIRST_RETRY, LONGEST_RETRY = timedelta(seconds=0.25), timedelta(seconds=10)
SHORT_RETRIES = 10  # more than the waits that come before the longest one
BEATS_PER_TIMEOUT = 4


@dataclass(frozen=True)
class Order:
    """All that Temporal is told of a turn. Times are in seconds."""

    correlation_id: str
    heartbeat_timeout: float
    patience: float
    trace: dict[str, str] = field(default_factory=dict)


# The sandbox would import the whole library again for each run, to guard one call.
@workflow.defn(name=WORKFLOW, sandboxed=False)
class TurnWorkflow:
    """One stretch of a turn, to its end or a pause. Give it to Temporal's `Replayer` to check an upgrade."""

    @workflow.run
    async def run(self, order: Order) -> None:
        patience = timedelta(seconds=order.patience)
        await workflow.execute_activity(
            ACTIVITY,
            args=[order.correlation_id, order.trace],
            schedule_to_start_timeout=patience,
            start_to_close_timeout=timedelta(days=1),  # the turn keeps its own, shorter time
            heartbeat_timeout=timedelta(seconds=order.heartbeat_timeout),
            retry_policy=RetryPolicy(
                initial_interval=FIRST_RETRY,
                maximum_interval=LONGEST_RETRY,
                maximum_attempts=SHORT_RETRIES + math.ceil(patience / LONGEST_RETRY),
            ),
        )


class TemporalEngine:
    """Pass it as `engine=` to the pipeline, in the processes that submit and in those that `run_worker`.

    Args:
        address: Temporal's `host:port`.
        task_queue: Give each application its own.
        namespace: Temporal's namespace.
        timeout: The most seconds to wait for Temporal. `submit` and `resume` then raise `EngineUnavailable`: no
            turn is made, or it stays paused.
        heartbeat_timeout: Seconds that a silent worker keeps a turn. Recovery takes the longer of this and
            `lease`.
        patience: Seconds past its lease that a turn may wait for a worker. Meanwhile `poll` gives `pending`
            with the code `no_worker`, and then `failed`.
        **client_options: For `temporalio.client.Client.connect`, such as `tls` and `api_key`.

    Each submit or resume starts one workflow, `TASK_QUEUE/CORRELATION_ID/N`, so put nothing private in an id. A
    paused turn holds no workflow or worker.

    - `deps` with no `deps_factory`, a function as `documents`, and a submit after a fork whose parent had
      submitted are each a `ConfigError`.
    - A `poll` or `watch` restarts a turn whose workflow was lost or terminated, so use `cancel` to stop one.
    - A turn whose workers die 11 times ends as `failed` (`interrupted`).
    - With the store down, a running turn waits for one lease. After that no write begins, and it is retried for
      about `patience`.
    - When a turn moves to another worker, its `timeout` starts again, and a watcher sees the interrupted phase
      again. The `done` event has the whole reply, once. The interrupted model call is not in `usage`, and audit
      events since the last save are lost.
    """

    durable = True

    def __init__(
        self,
        address: str,
        *,
        task_queue: str = "toolaware",
        namespace: str = "default",
        timeout: float = 3.0,
        heartbeat_timeout: float = 15.0,
        patience: float = 3600.0,
        **client_options: Any,
    ) -> None:
        if not (isinstance(address, str) and address.rpartition(":")[2].isdigit()) or "/" in address:
            raise ConfigError("Temporal's address is a host and a port, as in 'temporal.internal:7233'.")
        if not (task_queue and namespace):
            raise ConfigError("task_queue and namespace cannot be empty. Name them, or leave them out.")
        if not all(0 < seconds < math.inf for seconds in (timeout, heartbeat_timeout, patience)):
            raise ConfigError("timeout, heartbeat_timeout and patience are seconds. Pass numbers above 0.")
        self.address, self.task_queue, self.namespace = address, task_queue, namespace
        self.timeout, self.heartbeat_timeout, self.patience = timeout, heartbeat_timeout, patience
        converter = client_options.get("data_converter", DataConverter.default)
        self._options = client_options | {
            "data_converter": replace(converter, failure_converter_class=_WithoutStackTraces)
        }
        self._client: Client | None = None

    async def start(self, correlation_id: str, stretch: int, advance: Advance) -> None:
        try:
            async with asyncio.timeout(self.timeout):
                await (await self.connect()).start_workflow(
                    TurnWorkflow.run,
                    Order(correlation_id, self.heartbeat_timeout, self.patience, _current_trace()),
                    id=f"{self.task_queue}/{correlation_id}/{stretch}",
                    task_queue=self.task_queue,
                    # An id whose workflow has closed may be used again: the store knows if work is left.
                    id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                    rpc_timeout=timedelta(seconds=self.timeout),
                )
        except (RPCError, TimeoutError) as error:
            raise self._unavailable(error) from None

    async def aclose(self) -> None:
        """Let go of the connection. Turns go on running on their workers."""
        self._client = None

    async def connect(self) -> Client:
        if _first_process() != os.getpid():
            raise ConfigError(
                "This process was forked from one that had connected to Temporal, whose SDK can then hang. "
                "Fork before the first submit, or start processes with multiprocessing's 'spawn'."
            )
        if self._client:
            return self._client
        options = {**self._options, "runtime": self._options.get("runtime") or _runtime()}
        try:
            async with asyncio.timeout(self.timeout):
                client = await Client.connect(self.address, namespace=self.namespace, **options)
        except (RuntimeError, TimeoutError) as error:
            raise self._unavailable(error) from None
        except (TypeError, ValueError) as error:
            raise ConfigError(f"TemporalEngine's options do not suit Client.connect: {error}") from None
        self._client = self._client or client
        return self._client

    def _unavailable(self, error: Exception) -> EngineUnavailable:
        cause = str(error) or f"no answer in {self.timeout:g} s"
        return EngineUnavailable(
            f"Temporal at {self.address} (namespace {self.namespace!r}) is not available, so nothing was "
            f"started. Check that it runs, and try again. The cause: {cause}"
        )


async def run_worker(
    pipeline: ToolAwarePipeline, *, max_turns: int = 100, grace: float = 5.0, **worker_options: Any
) -> None:
    """Run submitted turns, `max_turns` at a time, until this is cancelled.

    Running turns then get `grace` seconds to end. The rest are handed back for another worker, each once any
    write that it has begun is finished. Other keywords go to `temporalio.worker.Worker`.
    """
    engine = pipeline.engine
    if not isinstance(engine, TemporalEngine):
        raise ConfigError(
            "This pipeline does not use Temporal. Build it with engine=TemporalEngine(address)."
        )

    @activity.defn(name=ACTIVITY)
    async def advance(correlation_id: str, trace: dict[str, str] | None = None) -> None:
        beating = asyncio.create_task(_beat())
        try:
            with _under(trace):
                await pipeline.advance(correlation_id)
            return
        except asyncio.CancelledError:
            if not activity.is_worker_shutdown():
                raise
            kind, delay = "HandedBack", FIRST_RETRY
        except Exception as error:
            kind, delay = (ConfigError if isinstance(error, ConfigError) else type(error)).__name__, None
        finally:
            beating.cancel()
        # Raised out here, so that no cause is attached. The pipeline has logged it, redacted.
        raise ApplicationError(
            kind, type=kind, next_retry_delay=delay, category=ApplicationErrorCategory.BENIGN
        )

    defaults: dict[str, Any] = {
        "max_concurrent_activities": max_turns,
        "graceful_shutdown_timeout": timedelta(seconds=grace),
        "max_heartbeat_throttle_interval": timedelta(seconds=engine.heartbeat_timeout / BEATS_PER_TIMEOUT),
        # A cached workflow waits for its own worker, which may be dead, and this one costs nothing to replay.
        "max_cached_workflows": 0,
    }
    await Worker(
        await engine.connect(),
        task_queue=engine.task_queue,
        workflows=[TurnWorkflow],
        activities=[advance],
        **(defaults | worker_options),
    ).run()


def _current_trace() -> dict[str, str]:
    """The W3C trace context of the current span, if there is one. Baggage may be private, so it stays here."""
    carrier: dict[str, str] = {}
    if _has_opentelemetry():
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    return carrier


@contextmanager
def _under(carrier: dict[str, str] | None) -> Iterator[None]:
    """Make the submitter's span the parent, unless an interceptor of the host's has put us in its trace."""
    if not (carrier and _has_opentelemetry()):
        yield
        return
    from opentelemetry import context, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    here = context.get_current()
    there = TraceContextTextMapPropagator().extract(carrier, here)
    ids = {trace.get_current_span(each).get_span_context().trace_id for each in (here, there)}
    token = context.attach(here if len(ids) == 1 else there)
    try:
        yield
    finally:
        context.detach(token)


@cache
def _has_opentelemetry() -> bool:
    return bool(find_spec("opentelemetry") and find_spec("opentelemetry.trace"))


async def _beat() -> None:
    while timeout := activity.info().heartbeat_timeout:
        await asyncio.sleep(timeout.total_seconds() / BEATS_PER_TIMEOUT)
        activity.heartbeat()


class _WithoutStackTraces(DefaultFailureConverter):
    def to_failure(
        self, exception: BaseException, payload_converter: PayloadConverter, failure: Failure
    ) -> None:
        super().to_failure(exception, payload_converter, failure)
        failure.ClearField("stack_trace")


@cache
def _first_process() -> int:
    """The process that connected first. A forked child inherits this, and the locks of the SDK's threads."""
    return os.getpid()


@cache
def _runtime() -> Runtime:
    """The SDK's default runtime would print to stderr."""
    forwarding = LogForwardingConfig(logging.getLogger("toolaware.temporal"))
    return Runtime(telemetry=TelemetryConfig(logging=LoggingConfig(LoggingConfig.default.filter, forwarding)))
