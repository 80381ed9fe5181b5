"""The redacted record of all turns on its way to the store, and the port for a tracer.

### Kinds of audit event

| `kind` | `data` holds |
|---|---|
| `turn_started` | the message, history, documents, time, roles, agent, metadata, and any `setup` of your own |
| `documents_fetched` | what a `documents=` function returned |
| `phase_started`, `phase_finished` | the time taken, and the phase's `output` |
| `tools_callable` | how many tools the user may call, and those whose descriptions have `changed` |
| `tools_offered`, `tools_described` | the schemas and `traits` of the tools that were shown, or planned unseen |
| `tools_found` | the `query` of a `find_tools` look-up, and the `names` that it found |
| `result_read`, `results_recalled` | the earlier results that `read_result` or a reference used |
| `model_request`, `model_response` | the prompt; the raw reply, tokens, cost and time |
| `model_error` | the provider's error and its `code`, which is `stopped` after a deadline or a cancel |
| `validation`, `guard` | each verdict and its reason; for a pause, its `cause` and `sources` |
| `tool_started`, `tool_finished` | the arguments; the result, attempts, time, and an exception's text as `detail` |
| `tool_asked` | the `source` and `request_kind` of a sign-in or a question |
| `tool_attempt_failed`, `cache_hit` | why a call was retried; that a read came from the cache |
| `tool_finished_late` | how a write ended after the turn stopped waiting for it |
| `fault` | why a phase fell back or the turn failed, and the `notice` that the user read |
| `turn_paused`, `turn_finished` | the status, reply, typed answer and usage |
| `turn_resumed` | the steps approved, and any `edit`, `remember` and `answers` |
| `turn_recovered` | a mark that the turn was taken up after its process stopped |
| `rating` | a user's rating and comment |

A result over 64,000 characters is cut, and marked `result_cut`. A request whose id is invalid, or is another
turn's, is only logged, as `turn_refused`. Four faults do not degrade their turn: `cross_check_failed` (it asks
for approval), `preview_failed`, `citations_failed` and `aside_failed` (it goes on without that part).

### When events are written

Events are written at the end of a turn, before each write, and whenever a turn saves its state. A turn waits up
to 2 s for that. A secret that is met late, as by `ctx.hide`, is then also removed from the events that the turn
has already stored.

While the store fails, up to 50,000 events or 128 MB wait in memory. Whole turns' records are dropped, and
logged as `audit_dropped`, past that bound, when the pipeline closes, or once the store has refused one ten
times while it took others.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, Protocol

from toolaware._support import event_loop
from toolaware._support.json_values import normalise
from toolaware._support.logs import log
from toolaware._support.lru import MB, weigh_aside
from toolaware.dto import AuditEvent, TurnSummary
from toolaware.errors import innermost
from toolaware.store import Store
from toolaware.store.erasure import Author, Erased

__all__ = ["Tracer"]

SpanKind = Literal["turn", "phase", "model", "tool"]

WAIT_SECONDS = 2.0  # the longest that a turn waits for its record to be written
WRITE_SECONDS = 30.0
RETRY_SECONDS = 1.0
MAX_FAILURES = 10  # in a row, after which the rest of the backlog waits for the next round
MAX_REFUSALS = 10  # of one turn's record, each after the store had taken another's
MAX_BATCH = 2_000
MAX_BACKLOG = 50_000
MAX_BACKLOG_BYTES = 128 * MB


class Tracer(Protocol):
    """The port for spans: any object with `content` and a context manager `span`.

    Read `facts` when the block ends. If you export content, keep each `facts` until the block of the `"turn"`
    ends, by when it has lost the secrets that were met late. A tracer that raises loses its span, which is
    logged as `tracer_failed`, and the turn goes on.
    """

    content: bool
    """Whether `facts` should hold redacted `input` and `output` too."""

    def span(self, kind: SpanKind, name: str, facts: dict[str, Any]) -> AbstractContextManager[object]:
        """Be the current span for the block. The turn adds to `facts` until the block ends.

        Just before the turn's own span ends, the secrets that were met meanwhile leave the `facts` of the others.
        """
        ...


@dataclass(eq=False)
class Batch:
    """Some of one turn's record. `only_if` is asked just before each attempt, and may raise as the store does."""

    correlation_id: str
    author: Author
    events: list[AuditEvent]
    summaries: list[TurnSummary]
    only_if: Callable[[], Awaitable[bool]] | None = None
    amended: list[AuditEvent] = field(default_factory=list)  # earlier ones, less a secret that was met since
    tried: "Future[None]" = field(default_factory=Future)
    weight: int = 0
    refusals: int = 0
    failed_after: int = 0  # how many writes the store had taken when it last failed


class AuditLog:
    """Writes many turns' events together. What fails waits in memory, up to a bound, and is tried turn by turn."""

    def __init__(self, store: Store, redact: Callable[[Any], Any]) -> None:
        self._store, self._redact = store, redact
        self._lock = threading.Lock()
        self._failing = self._is_late = self._closed = False
        self._taken = 0
        self._start_afresh(None)

    def _start_afresh(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop
        self._new: list[Batch] = []
        self._failed: dict[str, list[Batch]] = {}  # by turn, the one that has waited longest first
        self._waiting = self._bytes = 0
        self._is_draining = self._is_retrying = False

    async def write(self, batch: Batch, seconds: float = WAIT_SECONDS) -> None:
        """Return once it is stored, after `seconds`, or at once if the store is failing. Never raises."""
        if not self._store.persistent:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._append([batch])
                return
            seconds = 0.0
        if self._failing or self._is_late:  # while the writer keeps up, no more waits than turns are running
            batch.weight = await weigh_aside(batch.events, MAX_BACKLOG_BYTES)
        loop = event_loop.loop()
        with self._lock:
            if self._loop is not loop:  # if forked, the parent writes what it had
                self._start_afresh(loop)
            while self._is_full() and self._failed:
                self._drop(next(iter(self._failed)))
            if self._is_full():
                log(logging.ERROR, "audit_dropped", correlation_id=batch.correlation_id)
                return
            self._new.append(batch)
            self._count([batch], 1)
            self._closed = False
            if not self._is_draining:
                self._is_draining = True
                event_loop.exit_hooks.add(self.flush)
                event_loop.spawn(self._drain())
        if not self._failing:
            await asyncio.wait([asyncio.wrap_future(batch.tried)], timeout=seconds)
            self._is_late = not batch.tried.done()

    async def flush(self, seconds: float = WRITE_SECONDS, max_failures: float = MAX_FAILURES) -> None:
        """Give whatever is waiting a chance to be written."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, WRITE_SECONDS)):
                for last in self._new[-1:]:
                    await asyncio.wait([asyncio.wrap_future(last.tried)], timeout=WAIT_SECONDS)
                await self._retry(max_failures)

    async def close(self) -> None:
        """A write that is only slow goes on. What the store refuses from now on is not tried again."""
        await self.flush(max_failures=math.inf)
        with self._lock:
            self._closed = True
            for name in list(self._failed):
                self._drop(name)

    def _is_full(self) -> bool:
        return self._waiting > MAX_BACKLOG or self._bytes > MAX_BACKLOG_BYTES

    def _count(self, batches: list[Batch], sign: int) -> None:
        self._waiting += sign * sum(len(batch.events) for batch in batches)
        self._bytes += sign * sum(batch.weight for batch in batches)

    def _drop(self, name: str) -> None:
        self._count(self._failed.pop(name, []), -1)
        log(logging.ERROR, "audit_dropped", correlation_id=name)

    async def _drain(self) -> None:
        while batches := self._next():
            # None overtakes an earlier one of its turn, since the last summary counts.
            due = [batch for batch in batches if batch.correlation_id not in self._failed]
            stored = set(due if due and await self._append(due) else ())
            if due:
                self._failing = not stored
            with self._lock:
                del self._new[: len(batches)]
                for batch in batches:
                    if batch in stored:
                        self._count([batch], -1)
                    else:
                        self._put_aside(batch)
                    batch.tried.set_result(None)

    def _next(self) -> list[Batch]:
        with self._lock:
            batches, size = [], 0
            for batch in self._new:
                batches.append(batch)
                if (size := size + len(batch.events)) >= MAX_BATCH:
                    break
            self._is_draining = bool(batches)
            self._rest()
            return batches

    def _rest(self) -> None:
        if not (self._new or self._failed):
            event_loop.exit_hooks.discard(self.flush)

    def _put_aside(self, batch: Batch) -> None:
        batch.failed_after = self._taken
        self._failed.setdefault(batch.correlation_id, []).append(batch)
        if self._closed:
            self._drop(batch.correlation_id)
        elif not self._is_retrying:
            self._is_retrying = True
            event_loop.spawn(self._keep_retrying())

    async def _keep_retrying(self) -> None:
        while self._is_retrying:
            await asyncio.sleep(RETRY_SECONDS)
            await self._retry(MAX_FAILURES)
            with self._lock:
                self._is_retrying = bool(self._failed)
                self._rest()

    async def _retry(self, max_failures: float) -> None:
        """One turn at a time, so that a record which the store will never take holds up no other."""
        failures, since = 0, time.monotonic()
        for name in list(self._failed):
            if failures >= max_failures or time.monotonic() - since > WAIT_SECONDS:
                return
            if not (batches := list(self._failed.get(name, ()))):
                continue
            if await self._append(batches, logs=not failures):
                failures, since, self._failing = 0, time.monotonic(), False
                self._written(name, batches)
            else:
                failures += 1
                self._refused(name, batches[0])

    def _written(self, name: str, batches: list[Batch]) -> None:
        with self._lock:
            waiting = self._failed.pop(name, [])
            self._count([batch for batch in waiting if batch in batches], -1)
            if later := [batch for batch in waiting if batch not in batches]:
                self._failed[name] = later

    def _refused(self, name: str, first: Batch) -> None:
        """It counts against the record only if the store has taken another meanwhile: else that may be down."""
        with self._lock:
            first.refusals += self._taken > first.failed_after
            first.failed_after = self._taken
            if name not in self._failed:
                return
            self._failed[name] = self._failed.pop(name)
            if first.refusals >= MAX_REFUSALS:
                self._drop(name)

    async def _append(self, batches: list[Batch], logs: bool = True) -> bool:
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                for only_if, group in groupby(batches, attrgetter("only_if")):
                    if only_if is None or await only_if():
                        await self._send(list(group))
        except Exception as error:
            if logs:
                fault = self._redact(describe(error))
                log(
                    logging.ERROR,
                    "audit_store_failed",
                    correlation_id=batches[-1].correlation_id,
                    error=fault,
                )
            return False
        return True

    async def _send(self, batches: list[Batch]) -> None:
        """Leaves out the turns whose audit was erased while they ran."""
        events = [event for batch in batches for event in batch.events]
        summaries = [summary for batch in batches for summary in batch.summaries]
        try:
            with Author.joint([batch.author for batch in batches]).writing():
                await self._store.append_audit(events, summaries)
            if amended := {(e.correlation_id, e.seq): e for batch in batches for e in batch.amended}:
                await self._store.amend_audit(list(amended.values()))
            self._taken += 1
        except Erased:
            for batch in batches if len(batches) > 1 else ():
                await self._send([batch])


def describe(error: BaseException) -> str:
    """An exception's type and text, which is yet to be redacted."""
    error = innermost(error)
    try:
        return str(normalise(f"{type(error).__name__}: {error}", 20_000)[0])
    except Exception:  # its `__str__` is broken
        return type(error).__name__
