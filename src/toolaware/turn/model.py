"""A model call, with its retries, cost cap, masking, usage and audit. `asking.py` makes a DTO of its answer."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from toolaware._support.json_values import SMALL_CHARS, as_json, normalise
from toolaware._support.web import OWN_STATE, without_own_states
from toolaware.audit import describe
from toolaware.config import Config
from toolaware.dto import Item, PhaseUsage
from toolaware.dto.base import valid_text
from toolaware.errors import NEVER_HIDDEN, Filtered, ModelError, code_of
from toolaware.llm.port import LLM, LLMReply, LLMRequest, author_of, label
from toolaware.llm.reading.thinking import Thinking
from toolaware.models import CHARS_PER_TOKEN, price
from toolaware.redaction.spans import quoting_placeholders
from toolaware.turn.attachments import without_attachments
from toolaware.turn.effects import Effects
from toolaware.turn.journal import Journal
from toolaware.turn.privacy import Privacy
from toolaware.turn.recorder import Recorder
from toolaware.turn.retries import Patience

IDLE_SHARE = 1 / 3  # of the turn's timeout, for which a stream may be silent

Enough = Callable[[], bool] | None


@dataclass(frozen=True)
class ModelCalls:
    config: Config
    journal: Journal
    recorder: Recorder
    privacy: Privacy
    effects: Effects
    patience: Patience = field(default_factory=Patience)

    async def complete(
        self, request: LLMRequest, llm: LLM, on_text: Callable[[str], None] | None = None
    ) -> LLMReply:
        """The whole reply, with placeholders still in it. A refusal or a cut reply raises `ModelError`."""
        async with aclosing(self.stream(request, llm)) as items:
            async for item in items:
                if isinstance(item, LLMReply):
                    reply = item
                elif on_text:
                    on_text(item)
        return reply

    async def stream(
        self, request: LLMRequest, llm: LLM, enough: Enough = None
    ) -> AsyncGenerator[str | LLMReply]:
        """The text that a person may read, piece by piece, and last the reply. It ends early once there is `enough`."""
        privacy, thinking, held, streamed = self.privacy, None, "", False
        try:
            generate = self._with_what_it_reads if request.attachments else self._generate
            async with aclosing(generate(request, llm, enough)) as items:
                async for item in items:
                    # Only now is it known who answers, and whether its server parses reasoning.
                    thinking = thinking or Thinking(request, author_of(item, llm))
                    if isinstance(item, LLMReply):
                        reply = item
                        continue
                    streamed, held = True, held + thinking.feed(item)
                    ready = len(held) - (privacy.vault.unfinished(held) if privacy.masking else 0)
                    if ready:
                        yield privacy.restore(held[:ready])
                        held = held[ready:]
        except Exception:
            if thinking and (said := thinking.broken_off()):
                yield privacy.restore(held + said)
            raise
        assert thinking
        held += "" if streamed else thinking.feed(reply.text)
        if rest := held + thinking.finish(is_cut=reply.finish == "length"):
            yield privacy.restore(rest)
        if reply.finish == "length":
            raise ModelError("The model reached its token limit.", code="output_cut")
        if reply.finish == "refusal":
            kind = ModelError if reply.text or reply.output_tokens else Filtered
            raise kind("The model refused.", code="model_refused")
        yield reply

    async def _with_what_it_reads(
        self, request: LLMRequest, llm: LLM, enough: Enough
    ) -> AsyncGenerator[str | LLMReply]:
        """A model that refuses what a tool or an earlier turn brought is told of it instead."""
        for may_leave_out in (not self.journal.inputs.attachments, False):
            try:
                async with aclosing(self._generate(request, llm, enough)) as items:
                    async for item in items:
                        may_leave_out = False
                        yield item
                return
            except ModelError as error:
                if not (may_leave_out and error.code == "attachments_unsupported"):
                    raise
                request = without_attachments(request)

    async def _generate(
        self, request: LLMRequest, llm: LLM, enough: Enough
    ) -> AsyncGenerator[str | LLMReply]:
        recorder, privacy, name = self.recorder, self.privacy, label(llm)
        is_large = len(request.system) + sum([len(m.content) for m in request.messages]) > SMALL_CHARS
        if OWN_STATE in request.system or any(OWN_STATE in m.content for m in request.messages):
            request = _masked(request, without_own_states)
        self._check_cost(request, llm)
        self.effects.before_model_call(request)
        if privacy.masking:
            request = await privacy.scrub(lambda: _masked(request, privacy.vault.mask), is_large)
        elif request.stream and not enough:
            # The stream can hold back only the secrets that are known by then.
            await privacy.scrub(lambda: privacy.vault.strip_secrets(_parts(request)), is_large)
        prompt = _prompt(request) if self.config.tracer else None
        recorder.model_request(request, name)
        started, pieces, is_stopped = time.monotonic(), [], False
        with recorder.span("model", name, provider=getattr(llm, "provider", None), input=prompt) as facts:
            items, item = await self._begin(request, llm)
            llm = author_of(item, llm)
            facts["provider"] = getattr(llm, "provider", None)
            try:
                while isinstance(item, str):
                    pieces.append(item)
                    text = valid_text(item)
                    yield item if text == item else text
                    is_stopped = bool(enough and enough())
                    item = _estimate(request, "".join(pieces)) if is_stopped else await _next(items)
            except (Exception, asyncio.CancelledError, GeneratorExit) as error:
                self._record_error(request, error, text="".join(pieces))
                self._count(request.phase, llm, _estimate(request, "".join(pieces)), estimated=True)
                raise
            finally:
                if close := getattr(items, "aclose", None):
                    await close()
            text = valid_text(item.text or "".join(pieces))
            reply = item if text is item.text else replace(item, text=text)
            calls = [{"name": c.name, "arguments": _as_text(c.arguments)} for c in reply.tool_calls]
            output: dict[str, Any] = {"text": reply.text, "tool_calls": calls}
            usage = self._count(request.phase, llm, reply, is_stopped)
            facts.update(usage, finish=reply.finish, output=output)
            facts["response_model"] = reply.response_model or usage["model"]
            facts["cache_write_tokens"] = reply.cache_write_tokens
        elapsed = (time.monotonic() - started) * 1000
        recorder.record(
            "model_response", request.phase, finish=reply.finish, elapsed_ms=elapsed, **usage, **output
        )
        yield reply

    async def _begin(
        self, request: LLMRequest, llm: LLM
    ) -> tuple[AsyncIterator[str | LLMReply], str | LLMReply]:
        """Start the call, and retry until its first piece comes: after that, someone may have read it."""
        timer = self.effects.timer
        idle = timer.timeout * IDLE_SHARE

        async def attempt() -> tuple[AsyncIterator[str | LLMReply], str | LLMReply]:
            nonlocal idle
            started = timer.elapsed()
            items = llm.generate(replace(request, idle_timeout=idle) if request.stream else request)
            try:
                return items, await _next(items)
            except NEVER_HIDDEN:
                raise
            except (Exception, asyncio.CancelledError) as error:
                self._record_error(request, error)
                # It may be thinking, so the next attempt is not cut short.
                if timer.elapsed() - started >= idle:
                    idle = timer.timeout
                if isinstance(error, asyncio.CancelledError):
                    self._count(request.phase, llm, _estimate(request, ""), estimated=True)
                raise

        return await self.patience.retrying(attempt, is_retryable, request.phase, llm, timer)

    def _record_error(self, request: LLMRequest, error: BaseException, **more: Any) -> None:
        """A call that the turn's deadline or its caller cut short has the code `stopped`."""
        code = code_of(error, otherwise="" if isinstance(error, Exception) else "stopped")
        wait = error.retry_after if isinstance(error, ModelError) else None
        self.recorder.record(
            "model_error", request.phase, error=describe(error), code=code, retry_after=wait, **more
        )

    def _check_cost(self, request: LLMRequest, llm: LLM) -> None:
        if (cap := self.config.settings.max_cost_usd) is not None:
            spent, ahead = self.effects.costs(request, llm)
            sums = {"spent_usd": spent, "ahead_usd": ahead, "cap_usd": cap}
            if not self.recorder.verdict("budget", spent + ahead <= cap, phase=request.phase, **sums):
                raise ModelError("The turn's cost cap is reached.", code="budget_exceeded")

    def _count(self, phase: str, llm: LLM, reply: LLMReply, estimated: bool = False) -> dict[str, Any]:
        tokens = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
        cost = price(llm, **tokens) if reply.cost_usd is None else reply.cost_usd
        parts = {"cached_tokens": reply.cached_tokens, "reasoning_tokens": reply.reasoning_tokens}
        usage: dict[str, Any] = {"model": reply.model or label(llm), **tokens, "cost_usd": cost, **parts}
        self.journal.count(phase, PhaseUsage(calls=1, estimated=estimated, **usage))
        return usage


def _estimate(request: LLMRequest, written: str) -> LLMReply:
    """A provider bills a call that was stopped midway, and never says how much."""
    read, wrote = (-(-len(text) // CHARS_PER_TOKEN) for text in (request.text, written))
    return LLMReply(finish="stopped", input_tokens=read, output_tokens=wrote)


def _prompt(request: LLMRequest) -> dict[str, Any]:
    return {"system": request.system, "messages": [message._asdict() for message in request.messages]}


def _parts(request: LLMRequest) -> list[str]:
    """Its texts apart, as the audit has them, so that the redactor scans each once and knows those that recur."""
    tools = (text for tool in request.tools for text in (tool.description, as_json(tool.parameters)))
    return [request.system, *[m.content for m in request.messages if m.role == "user"], *tools]


def is_retryable(error: Exception) -> bool:
    """Whether a model's failure is worth another attempt."""
    return bool(getattr(error, "retryable", isinstance(error, ConnectionError | TimeoutError)))


def _masked(request: LLMRequest, mask: Callable[[str], str]) -> LLMRequest:
    def masked(item: Item) -> Item:
        if not item.arguments:
            return item.but(text=mask(item.text)) if item.text else item
        text = mask(as_json(item.arguments))
        try:
            return item.but(arguments=json.loads(quoting_placeholders(text)))
        except ValueError:  # a match reached over the end of a value
            return item.but(arguments={"arguments": text})

    system, transcript = mask(request.system), list(map(masked, request.transcript))
    request = replace(request, system=system, user_message=mask(request.user_message))
    return replace(request, rounds=tuple(map(masked, request.rounds))).with_transcript(transcript)


def _as_text(arguments: Any) -> str:
    return valid_text(arguments) if isinstance(arguments, str) else as_json(normalise(arguments)[0])


async def _next(items: AsyncIterator[str | LLMReply]) -> str | LLMReply:
    item = await anext(items, None)
    if item is None:
        raise ModelError("The model stopped without its closing LLMReply.", retryable=True)
    return item
