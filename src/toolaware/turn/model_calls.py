"""A model call, with its retries, budget, masking, usage and audit."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from toolaware._support.json_values import as_json, normalise
from toolaware.audit import describe
from toolaware.dto import PhaseUsage
from toolaware.dto.base import valid_text
from toolaware.errors import LOUD, ConfigError, ModelError
from toolaware.llm.port import LLM, LLMReply, LLMRequest, PromptMessage
from toolaware.turn.models import NO_MODEL, label, price
from toolaware.turn.notices import code_of
from toolaware.turn.parsing import Thinking
from toolaware.turn.retries import Again, retrying
from toolaware.turn.state import TurnState

CHARS_PER_TOKEN = 4  # only to judge a call's cost before it is made

PHASE_OF = {
    "history_summary": "broker",
    "router_decision": "router",
    "route_and_plan": "router",
    "tool_candidates": "selector",
    "outcome_summary": "summarizer",
    "final_composer": "composer",
}


class ModelCalls:
    def __init__(self, state: TurnState) -> None:
        self._state = state

    def request(self, prompt: str, values: Mapping[str, Any], **options: Any) -> LLMRequest:
        state, agent = self._state, self._state.inputs.agent
        context = state.journal.context
        common = {
            "user_message": state.inputs.message,
            "today": f"{state.inputs.now:%A %Y-%m-%d, %H:%M} ({state.inputs.user.timezone or 'UTC'})",
            "agent_instructions": agent.instructions if agent else "",
            "agent_prefs": context.agent_prefs if context else dict(agent.prefs) if agent else {},
        }
        system, messages = state.runtime.prompts.render(prompt, {**common, **values})
        return LLMRequest(PHASE_OF.get(prompt) or state.phase or "composer", system, messages, **options)

    def model(self, phase: str, pinned: str | LLM | None = None) -> LLM:
        state, models = self._state, self._state.runtime.models
        llm = models.get(pinned) if pinned is not None else state.chosen_model or models.for_phase(phase)
        if llm is None:
            raise ConfigError(NO_MODEL)
        return llm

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

    async def stream(self, request: LLMRequest, llm: LLM) -> AsyncGenerator[str | LLMReply]:
        """The text that a person may read, piece by piece, and last the reply."""
        vault, thinking, held, streamed = self._state.vault, Thinking(), "", False
        async with aclosing(self._generate(request, llm)) as items:
            async for item in items:
                if isinstance(item, LLMReply):
                    reply = item
                    continue
                streamed, held = True, held + thinking.feed(item)
                ready = len(held) - (vault.unfinished(held) if self._state.masking else 0)
                if ready:
                    yield self.restore(held[:ready])
                    held = held[ready:]
        if rest := held + ("" if streamed else thinking.feed(reply.text)) + thinking.finish():
            yield self.restore(rest)
        if reply.finish == "length":
            raise ModelError("The model reached its token limit.", code="output_cut")
        if reply.finish == "refusal":
            raise ModelError("The model refused.", code="model_refused")
        yield reply

    def restore(self, value: Any) -> Any:
        return self._state.vault.restore(value) if self._state.masking else value

    async def _generate(self, request: LLMRequest, llm: LLM) -> AsyncGenerator[str | LLMReply]:
        state, name = self._state, label(llm)
        size = len(request.system) + sum(len(message.content) for message in request.messages)
        self._check_budget(request, llm)
        if state.masking:
            request = await state.scrub(lambda: _masked(request, state.vault.mask), size)
        elif request.stream:  # the stream can hold back only the secrets that are known by then
            await state.scrub(lambda: state.vault.strip_secrets(_parts(request)), size)
        prompt = {"system": request.system, "messages": [message._asdict() for message in request.messages]}
        state.record("model_request", phase=request.phase, model=name, **prompt)
        state.bulk += size
        started, pieces = time.monotonic(), []
        with state.span("model", name, provider=getattr(llm, "provider", None), input=prompt) as facts:
            items, item = await self._begin(request, llm)
            try:
                while isinstance(item, str):
                    pieces.append(item)
                    yield valid_text(item)
                    item = await _next(items)
            except (Exception, asyncio.CancelledError) as error:
                self._record_error(request, error, text="".join(pieces))
                raise
            finally:
                await _close(items)
            reply = replace(item, text=valid_text(item.text or "".join(pieces)))
            calls = [{"name": c.name, "arguments": _as_text(c.arguments)} for c in reply.tool_calls]
            output = {"text": reply.text, "tool_calls": calls}
            usage = self._count(request.phase, llm, reply)
            facts.update(usage, finish=reply.finish, output=output)
        elapsed = (time.monotonic() - started) * 1000
        state.record(
            "model_response", phase=request.phase, finish=reply.finish, elapsed_ms=elapsed, **usage, **output
        )
        yield reply

    async def _begin(
        self, request: LLMRequest, llm: LLM
    ) -> tuple[AsyncIterator[str | LLMReply], str | LLMReply]:
        """Start the call, and retry until its first piece comes: after that, someone may have read it."""
        state = self._state

        async def attempt() -> tuple[AsyncIterator[str | LLMReply], str | LLMReply]:
            items = llm.generate(request)
            try:
                return items, await _next(items)
            except LOUD:
                raise
            except (Exception, asyncio.CancelledError) as error:
                self._record_error(request, error)
                if isinstance(error, Exception) and is_retryable(error):
                    raise Again(error, getattr(error, "retry_after", None)) from None
                raise

        return await retrying(attempt, state.deadline if request.phase == "composer" else state.work_deadline)

    def _record_error(self, request: LLMRequest, error: BaseException, **more: Any) -> None:
        """A call that the turn's deadline or its caller cut short has the code `stopped`."""
        code = code_of(error, otherwise="" if isinstance(error, Exception) else "stopped")
        wait = error.retry_after if isinstance(error, ModelError) else None
        self._state.record(
            "model_error", phase=request.phase, error=describe(error), code=code, retry_after=wait, **more
        )

    def _check_budget(self, request: LLMRequest, llm: LLM) -> None:
        state = self._state
        if (cap := state.runtime.settings.max_cost_usd) is not None:
            spent, ahead = self._costs(request, llm)
            sums = {"spent_usd": spent, "ahead_usd": ahead, "cap_usd": cap}
            if not state.verdict("budget", spent + ahead <= cap, phase=request.phase, **sums):
                raise ModelError("The turn's cost cap is reached.", code="budget_exceeded")

    def _costs(self, request: LLMRequest, llm: LLM) -> tuple[float, float]:
        """What the turn has spent, and about what this call's input will add."""
        spent = sum(usage.cost_usd or 0.0 for usage in self._state.journal.usage.values())
        return spent, price(llm, len(request.text) // CHARS_PER_TOKEN) or 0.0

    def _count(self, phase: str, llm: LLM, reply: LLMReply) -> dict[str, Any]:
        cost = (
            price(llm, reply.input_tokens, reply.output_tokens) if reply.cost_usd is None else reply.cost_usd
        )
        before = self._state.journal.usage.get(phase) or PhaseUsage()
        model = reply.model or label(llm)
        self._state.journal.usage[phase] = PhaseUsage(
            model=model,
            calls=before.calls + 1,
            input_tokens=before.input_tokens + reply.input_tokens,
            output_tokens=before.output_tokens + reply.output_tokens,
            cost_usd=None if cost is None or before.cost_usd is None else before.cost_usd + cost,
        )
        tokens = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
        return {"model": model, **tokens, "cost_usd": cost}


def _parts(request: LLMRequest) -> list[str]:
    """Its texts apart, as the audit has them, so that the redactor scans each once and knows those that recur."""
    tools = (text for tool in request.tools for text in (tool.description, as_json(tool.parameters)))
    return [request.system, *(message.content for message in request.messages), *tools]


def is_retryable(error: Exception) -> bool:
    """Whether a model's failure is worth another attempt."""
    return bool(getattr(error, "retryable", isinstance(error, ConnectionError | TimeoutError)))


def _masked(request: LLMRequest, mask: Callable[[str], str]) -> LLMRequest:
    system = mask(request.system)
    messages = tuple(PromptMessage(role, mask(content)) for role, content in request.messages)
    return replace(request, system=system, messages=messages)


def _as_text(arguments: Any) -> str:
    return valid_text(arguments) if isinstance(arguments, str) else as_json(normalise(arguments)[0])


async def _next(items: AsyncIterator[str | LLMReply]) -> str | LLMReply:
    item = await anext(items, None)
    if item is None:
        raise ModelError("The model stopped without its closing LLMReply.", retryable=True)
    return item


async def _close(items: AsyncIterator[Any]) -> None:
    if close := getattr(items, "aclose", None):
        await close()
