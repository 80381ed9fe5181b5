"""Where a turn says what happens: the audit, its caller's events, the log and spans, each redacted as it must be."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import datetime
from functools import partial
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from toolaware._support.json_values import SMALL_CHARS, as_json, cut, is_small, normalise
from toolaware._support.logs import enabled, log
from toolaware._support.web import without_states
from toolaware.audit import SpanKind, Tracer, describe
from toolaware.config import Config
from toolaware.dto import AuditEvent, Document, Event, ToolResult, TurnResult
from toolaware.dto.result import EventType
from toolaware.errors import ModelError
from toolaware.llm.port import LLMRequest
from toolaware.turn.earlier import Earlier, described, latest_messages, latest_text
from toolaware.turn.journal import Journal, Step
from toolaware.turn.privacy import Privacy
from toolaware.upgrades import FLOW_VERSION

Sink = Callable[[Event], None]

MAX_AUDITED_CHARS = 64_000

_EVENTS = TypeAdapter(list[AuditEvent], config=ConfigDict(defer_build=True))
_LOG_LEVELS = {"fault": logging.WARNING, "turn_started": logging.INFO, "turn_finished": logging.INFO}
_CONTENT = ("input", "output")  # of a span
_LOGGED = ("status", "code", "error", "guard", "verdict", "step_id", "tool_id", "error_code", "elapsed_ms")
# Fields that only this library's code fills. Redaction would cost time there, and could only spoil them.
_OWN = {"guard", "verdict", "status", "finish", "mode", "now", "fingerprint", "usage", "count", "registered"}
_OWN |= {"elapsed_ms", "input_tokens", "output_tokens", "cost_usd", "attempts", "success", "read_only"}
_OWN |= {"partial", "traits", "output_type", "cached_tokens", "reasoning_tokens"}
_OWN |= {"fits", "untrusted_fields", "approver", "by"}


class Recorder:
    """The turn only writes to it. Whoever runs the turn collects the audit with `take`."""

    def __init__(
        self,
        config: Config,
        correlation_id: str,
        journal: Journal,
        privacy: Privacy,
        sink: Sink | None = None,
        *,
        logs: bool = True,
    ) -> None:
        self._config, self._journal, self._privacy = config, journal, privacy
        self._sink, self._logs = sink, logs
        self._logs_all = logs and enabled(logging.DEBUG)
        self._seq = journal.audit_seq
        self._pending: list[tuple[int, datetime, str, str | None, dict[str, Any]]] = []
        self._size = 0  # roughly how much text waits to be redacted
        self._left_out: list[str] = []  # texts that the audit lacks, and whose secrets it must still know
        self._taken: list[AuditEvent] = []
        self._learned = 0  # how many secrets were known when those were last redacted
        self._amended: dict[int, AuditEvent] = {}
        # The facts of those that have ended, with that count.
        self._spans: list[tuple[dict[str, Any], int]] = []
        self.correlation_id = correlation_id
        self.streams = sink is not None
        self.phase: str | None = None

    def emit(self, type: EventType, **fields: Any) -> None:
        if self._sink:
            event = Event(type=type, correlation_id=self.correlation_id, **fields)
            self._sink(event.filtered_by(self._privacy.secret_filter))

    def close(self) -> None:
        """Send no more events. What ends after the turn is still audited."""
        self._sink = None

    def record(self, kind: str, phase: str | None = None, size: int = 0, **data: Any) -> None:
        """Add an audit event of about `size` characters, and a log line that holds none of its content."""
        phase = phase or self.phase
        if self._config.settings.audit:
            self._seq, self._size = self._seq + 1, self._size + size
            self._pending.append((self._seq, self._config.clock(), kind, phase, data))
        if self._logs_all or (self._logs and kind in _LOG_LEVELS and enabled(_LOG_LEVELS[kind])):
            level = _LOG_LEVELS.get(kind, logging.DEBUG)
            fields = {name: data[name] for name in _LOGGED if data.get(name) is not None}
            fields = self._privacy.vault.redact(fields)
            log(level, kind, correlation_id=self.correlation_id, phase=phase, **fields)

    def verdict(self, guard: str, passed: bool, **data: Any) -> bool:
        self.record("guard", guard=guard, verdict="allow" if passed else "refuse", **data)
        return passed

    def fault(self, code: str, error: BaseException | None = None, **data: Any) -> None:
        self.record("fault", code=code, **data, error=describe(error) if error else None)

    def turn_started(self, fingerprint: str, had_deps: bool, setup: Mapping[str, Any]) -> None:
        inputs, settings, documents = self._journal.inputs, self._config.settings, self._journal.documents
        earlier = Earlier(inputs, settings.audit_earlier_chars)
        self._left_out = [message.content for message in earlier.left_out]
        notes: dict[str, Any] = {"notes": [item.text for item in self._journal.transcript]}
        self.record(
            "turn_started",
            size=len(inputs.message)
            + sum(len(d.text) for d in documents)
            + sum([len(m.content) for m in inputs.history]),
            message=inputs.message,
            fingerprint=fingerprint,
            flow=FLOW_VERSION,
            now=inputs.now.isoformat(),
            mode=settings.mode if settings.enabled else "direct",
            user={
                "roles": list(inputs.user.roles),
                "tier": inputs.user.tier,
                "timezone": inputs.user.timezone,
                **({"locale": inputs.user.locale} if inputs.user.locale else {}),
            },
            **inputs.model_dump(include={"calls_known", "remembered", "output"}, exclude_defaults=True),
            agent=normalise(inputs.agent)[0],
            **earlier.fields,
            metadata=inputs.metadata,
            conversation_id=inputs.conversation_id,
            documents=[dict(document) for document in documents],
            had_deps=had_deps,
            setup=dict(setup),
            **(notes if self._journal.transcript else {}),
            **described(inputs.attachments),
        )

    def model_request(self, request: LLMRequest, model: str) -> None:
        """What a prompt repeats of earlier turns is recorded in part, as their messages are."""
        room, context = self._config.settings.audit_earlier_chars, self._journal.context
        messages = latest_messages(request.messages, room // 4)
        if context and len(transcript := context.conversation_summary) > room:
            messages[-1]["content"] = messages[-1]["content"].replace(
                transcript, latest_text(transcript, room)
            )
        size = len(request.system) + sum(len(message["content"]) for message in messages)
        self.record(
            "model_request",
            request.phase,
            size,
            model=model,
            system=request.system,
            messages=messages,
            **described(request.attachments),
        )

    def documents_fetched(self, documents: Sequence[Document]) -> None:
        size = sum(len(document.text) for document in documents)
        self.record("documents_fetched", size=size, documents=[dict(document) for document in documents])

    def step_finished(self, step: Step, size: int = 0, detail: str | None = None, **more: Any) -> None:
        result = step.outcome(fields=True)
        audited = result.model_dump(exclude={"result"} if size > MAX_AUDITED_CHARS else None)
        if size > MAX_AUDITED_CHARS:
            audited.update(result=cut(as_json(result.result), MAX_AUDITED_CHARS), result_cut=True)
        self.record(
            "tool_finished",
            size=size,
            **audited,
            untrusted=bool(step.taint),
            mendable=step.mendable,
            detail=detail,
            **more,
            **described(step.attachments),
        )
        self.emit("tool_finished", **step.ids, step=step.outcome(secrets=True))

    def result_read(self, place: int, handle: str, result: ToolResult) -> None:
        """The turn goes by this result of an earlier message."""
        size = len(text := as_json(result.result))
        value = cut(text, MAX_AUDITED_CHARS) if size > MAX_AUDITED_CHARS else result.result
        call = result.model_dump(include={"step_id", "tool_id", "args"})
        call |= {"untrusted_fields": result.untrusted_fields} if result.untrusted_fields else {}
        self.record("result_read", size=size, place=place, handle=handle, **call, result=value)

    def turn_ended(self, result: TurnResult) -> None:
        journal, room = self._journal, self._config.settings.audit_earlier_chars
        if (recalled := journal.inputs.recalled.results) and not is_small(recalled, room // 4):
            named = as_json(
                [[step.plan.args for step in journal.steps], [f.lookup.step for f in journal.findings]]
            )
            reached: list[dict[str, Any]] = [
                dict(r, citations=[]) for r in recalled if f"prev.{r.step_id}" in named
            ]
            if reached:
                self.record("results_recalled", size=len(as_json(reached)), results=reached)
        self.record(
            "turn_paused" if result.status == "needs_approval" else "turn_finished",
            size=len(result.reply) + sum(len(citation.text or "") for citation in result.citations),
            **result.model_dump(include={"status", "reply", "usage", "pending", "citations"}),
            extras=normalise(result.extras)[0] if result.extras else {},
            **result.model_dump(include={"output", "output_type", "output_source"}, exclude_none=True),
            error_code=result.error and result.error.code,
            failure=result.error and result.error.model_dump(),
            elapsed_ms=self._journal.elapsed_ms,
        )
        self.close()

    @contextmanager
    def in_phase(self, name: str) -> Iterator[dict[str, Any]]:
        """A phase's events and span around the block, which may add to the data of its last event."""
        self.phase, started, known = name, time.monotonic(), len(self._journal.faults)
        self.record("phase_started")
        self.emit("phase_started", phase=name)
        finished: dict[str, Any] = {}
        try:
            with self.span("phase", name) as facts:
                yield finished
                facts["error_code"] = next((fault.code for fault in self._journal.faults[known:]), None)
        finally:
            elapsed_ms = (time.monotonic() - started) * 1000
            if name == "broker" and (context := finished.get("output")):
                room = self._config.settings.audit_earlier_chars
                context["conversation_summary"] = latest_text(context["conversation_summary"], room)
            self.record("phase_finished", elapsed_ms=elapsed_ms, **finished)
            self.emit("phase_finished", phase=name, elapsed_ms=elapsed_ms)
            self.phase = None

    def span(self, kind: SpanKind, name: str, **facts: Any) -> AbstractContextManager[dict[str, Any]]:
        """A tracer's span around the block. `input` and `output` reach it only on request, and redacted."""
        tracer = self._config.tracer
        return nullcontext(facts) if tracer is None else self._span(tracer, kind, name, facts)

    @contextmanager
    def _span(
        self, tracer: Tracer, kind: SpanKind, name: str, facts: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        shared = {
            "correlation_id": self.correlation_id,
            "conversation_id": self._journal.inputs.conversation_id,
        }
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
                content = {key: facts.pop(key) for key in _CONTENT if key in facts}
                shared.update(facts)
                if tracer.content:
                    self._spans.append((shared, self._privacy.vault.count_learned()))
                    shared.update(without_states(self._privacy.vault.redact(content)))
                if kind == "turn":
                    self._amend_spans()

    def _amend_spans(self) -> None:
        vault = self._privacy.vault
        for facts, learned in self._spans:
            if learned < vault.count_learned():
                facts.update(vault.strip_secrets({key: facts[key] for key in _CONTENT if key in facts}))

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = type(error).__name__
            log(logging.WARNING, "tracer_failed", correlation_id=self.correlation_id, error=cause)

    def _redact(self, values: list[Any]) -> Any:
        texts, self._left_out = self._left_out, []
        self._privacy.vault.learn(texts)
        # With a text in front, the list would be read as a command line.
        return without_states(self._privacy.vault.redact([None, *values]))[1:]

    async def take(self) -> list[AuditEvent]:
        """The events since the last call. They are redacted together, so a secret met late leaves early ones too."""
        ids = {"correlation_id": self.correlation_id, "user_id": self._journal.inputs.user.id}
        events: list[AuditEvent] = []
        learned = self._privacy.vault.count_learned()
        while pending := self._pending[len(events) :]:  # more may come while a large batch is redacted
            places = [(data, key) for *_, data in pending for key in data if data[key] and key not in _OWN]
            values, size, self._size = [data[key] for data, key in places], self._size, 0
            redacted = await self._privacy.scrub(partial(self._redact, values), size > SMALL_CHARS)
            for (data, key), value in zip(places, redacted, strict=True):
                data[key] = value
            events += _EVENTS.validate_python(
                [
                    {**ids, "seq": seq, "at": at, "kind": kind, "phase": phase, "data": data}
                    for seq, at, kind, phase, data in pending
                ]
            )
            if self._taken and self._learned < self._privacy.vault.count_learned():
                await self._privacy.scrub(self._amend, not is_small(self._taken))
            self._learned = learned
        self._pending = []
        self._taken += events
        return events

    def follow(self, events: Sequence[AuditEvent]) -> None:
        """These were taken from an earlier execution of the turn."""
        self._taken += events

    def take_amended(self) -> list[AuditEvent]:
        """The events that were taken earlier, and have since lost a secret that was not known then."""
        amended, self._amended = self._amended, {}
        return list(amended.values())

    def _amend(self) -> None:
        """In place, since the journal and the audit's backlog may hold the same events."""
        for event in self._taken:
            content = {key: value for key, value in event.data.items() if key not in _OWN}
            if (stripped := self._privacy.vault.strip_secrets(content)) != content:
                event.data.update(stripped)
                self._amended[event.seq] = event
