"""One running turn: its journal, and where its events, record and checkpoints go."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from toolaware._support import threads
from toolaware._support.json_values import SMALL_CHARS, as_json, normalise
from toolaware._support.logs import enabled, log
from toolaware.audit import Recorder, SpanKind, describe
from toolaware.dto import Event, TurnError, TurnSummary
from toolaware.dto.base import SecretFilter, valid_text
from toolaware.dto.result import EventType
from toolaware.errors import ConfigError, ModelError, StoreUnavailable
from toolaware.redaction.spans import PLACEHOLDER
from toolaware.redaction.vault import Vault
from toolaware.store import TurnRecord
from toolaware.tools.context import ToolContext
from toolaware.turn.inputs import Refusal
from toolaware.turn.journal import JOURNAL_VERSION, Journal, Step
from toolaware.turn.lease import Lease
from toolaware.turn.models import PHASES
from toolaware.turn.runtime import Runtime

T = TypeVar("T")
Sink = Callable[[Event], None]

REPLY_SHARE = 0.25  # of the turn's timeout, kept for the reply

_LOG_LEVELS = {"fault": logging.WARNING, "turn_started": logging.INFO, "turn_finished": logging.INFO}
_LOGGED = ("status", "code", "error", "guard", "verdict", "step_id", "tool_id", "error_code", "elapsed_ms")


class _NoVault:
    """Stands in for the vault when `redact` is off."""

    def unfinished(self, text: str) -> int:
        return 0

    def state(self) -> None:
        return None

    def __getattr__(self, name: str) -> Callable[[Any], Any]:
        return lambda value: value


class TurnState:
    def __init__(
        self,
        runtime: Runtime,
        journal: Journal,
        record: TurnRecord,
        deps: Any = None,
        sink: Sink | None = None,
    ) -> None:
        self.runtime, self.journal, self.inputs = runtime, journal, journal.inputs
        self.correlation_id = record.correlation_id
        self.deps, self.sink = deps, sink
        self.lease = Lease(runtime, record)
        threads.cleanup.set(runtime.thread_cleanup)
        self.phase: str | None = None
        self.phase_timeout: asyncio.Timeout | None = None
        self.retriever: Callable[..., Any] | None = None
        self.refusal: Refusal | None = None  # found early, but screens have the first word
        self.stopping = False
        self.closed = False
        self.bulk = len(self.inputs.message)  # roughly how much text waits to be redacted
        redactor = runtime.redactor
        self.vault: Vault = redactor.vault(journal.vault) if redactor else _NoVault()  # type: ignore[assignment]
        self.masking = bool(redactor and redactor.mask_for_model)
        self.secret_filter = SecretFilter(self.vault)
        if redactor:
            history, agent = self.inputs.history, self.inputs.agent
            self.vault.add_inputs(
                [self.inputs.message, *(m.content for m in history if m.role == "user")],
                [
                    agent.instructions if agent else "",
                    *(m.content for m in history if m.role in ("system", "tool")),
                ],
            )
        self.recorder = Recorder(self.correlation_id, self.inputs.user.id, runtime.clock, journal.audit_seq)
        self.chosen_model = runtime.models.get(self.inputs.model) if self.inputs.model else None
        self.started = time.monotonic()
        timeout = self._timeout()
        self.deadline = self.started + timeout
        self.work_deadline = self.deadline - timeout * REPLY_SHARE

    def _timeout(self) -> float:
        """Unless the host set `timeout`, a slow model gets the time that it says it needs."""
        settings = self.runtime.settings
        if "timeout" in settings.model_fields_set:
            return settings.timeout
        models = [self.chosen_model] if self.chosen_model else map(self.runtime.models.for_phase, PHASES)
        return max(settings.timeout, *(getattr(llm, "turn_timeout", None) or 0.0 for llm in models))

    def tool_context(self, **step: Any) -> ToolContext:
        inputs = self.inputs
        return ToolContext(
            inputs.user, inputs.agent, self.deps, self.correlation_id, inputs.conversation_id, **step
        )

    def emit(self, type: EventType, **fields: Any) -> None:
        if self.sink and not self.closed:
            event = Event(type=type, correlation_id=self.correlation_id, **fields)
            event._secrets = self.secret_filter
            self.sink(event)

    def record(self, kind: str, phase: str | None = None, **data: Any) -> None:
        """Add an audit event, and a log line that holds none of its content."""
        phase = phase or self.phase
        if self.runtime.settings.audit:
            self.recorder.add(kind, phase, data)
        if enabled(level := _LOG_LEVELS.get(kind, logging.DEBUG)):
            fields = self.vault.redact({name: data[name] for name in _LOGGED if data.get(name) is not None})
            log(level, kind, correlation_id=self.correlation_id, phase=phase, **fields)

    def verdict(self, guard: str, passed: bool, **data: Any) -> bool:
        self.record("guard", guard=guard, verdict="allow" if passed else "refuse", **data)
        return passed

    def fault(self, code: str, message: str, error: BaseException | None = None) -> None:
        """Degrade the turn. The user reads `message`; the cause goes to the audit."""
        self.record("fault", code=code, notice=message, error=describe(error) if error else None)
        if all(known.message != message for known in self.journal.faults):
            self.journal.faults.append(TurnError(code=code, message=message))

    def audited_documents(self) -> list[dict[str, Any]]:
        self.bulk += sum(len(document.text) for document in self.journal.documents)
        return [dict(document) for document in self.journal.documents]

    def secret_args(self, step: Step) -> list[str]:
        """The arguments in which something is hidden from the person who is asked to approve them."""
        args = step.args or {}
        shown = self.vault.strip_secrets(args)
        return [n for n in args if shown.get(n) != args[n] or PLACEHOLDER.search(as_json(args[n]))]

    @contextmanager
    def span(self, kind: SpanKind, name: str, **facts: Any) -> Iterator[dict[str, Any]]:
        """A tracer's span around the block. `input` and `output` reach it only on request, and redacted."""
        tracer = self.runtime.tracer
        if tracer is None:
            yield facts
            return
        shared = {"correlation_id": self.correlation_id, "conversation_id": self.inputs.conversation_id}
        shared.update({key: value for key, value in facts.items() if key != "input"})
        span = ExitStack()  # closed with no exception, so that a tracer can neither read nor swallow one
        with self._tracing():
            span.enter_context(tracer.span(kind, name, shared))
        try:
            yield facts
        except asyncio.CancelledError:
            facts["cancelled"] = True
            raise
        except Exception as error:
            facts["error_code"] = error.code if isinstance(error, ModelError) else type(error).__name__
            raise
        finally:
            with self._tracing(), span:
                content = {key: facts.pop(key) for key in ("input", "output") if key in facts}
                shared.update(facts, **(self.vault.redact(content) if tracer.content else {}))

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = type(error).__name__
            log(logging.WARNING, "tracer_failed", correlation_id=self.correlation_id, error=cause)

    async def scrub(self, work: Callable[[], T], size: int) -> T:
        """Do redaction work, off the event loop if there is much of it or a detector's model takes part."""
        redactor = self.runtime.redactor
        if size > SMALL_CHARS or (redactor and redactor.detectors):
            return await asyncio.to_thread(work)
        return work()

    async def flush_audit(self, summary: TurnSummary | None = None) -> None:
        take, size, self.bulk = self.recorder.take(), self.bulk, 0
        if events := await self.scrub(lambda: take(self.vault.redact), size):
            await self.runtime.audit_log.write(events, [summary] if summary else [])

    def sealed_journal(self) -> str:
        journal = self.journal
        update = {
            "vault": self.vault.state(),
            "audit_seq": self.recorder.seq,
            "extras": normalise(journal.extras)[0],
        }
        text = valid_text(as_json(journal.model_copy(update=update).model_dump(mode="json")))
        return self.runtime.sealer.seal(text.encode(), self.correlation_id)

    async def checkpoint(self, *, required: bool = False, **changes: Any) -> None:
        """Store the journal, if this turn outlives its request, and any other changes to its record."""
        if self.lease.record.journal is not None:
            await self.flush_audit()
            changes["journal"] = self.sealed_journal()
        with suppress(*(() if required else (StoreUnavailable,))):
            if changes:
                await self.lease.commit(**changes)


def open_journal(runtime: Runtime, record: TurnRecord) -> Journal:
    journal = Journal.model_validate_json(runtime.sealer.open(record.journal or "", record.correlation_id))
    if journal.version > JOURNAL_VERSION:
        raise ConfigError(f"Turn {record.correlation_id} was stored by a newer toolaware. Upgrade this one.")
    if journal.inputs.user.id != record.user_id:
        raise ConfigError(f"Turn {record.correlation_id} has been changed: its record names another user.")
    return journal
