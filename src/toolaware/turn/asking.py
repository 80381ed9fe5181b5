"""Getting a DTO out of a model: parse, check, and ask once more with the error."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel

from toolaware._support.json_schema import without_titles
from toolaware._support.json_values import as_json, cut, normalise
from toolaware.dto import ToolPlan
from toolaware.errors import ModelError
from toolaware.llm.names import registry_names, wire_names
from toolaware.llm.port import ASK_USER, LLM, REPLAN, LLMReply, LLMRequest, PromptMessage, ToolSpec
from toolaware.llm.reading.parsing import NoCalls, Prose, Unreadable, after_reasoning, read_dto, read_plan
from toolaware.turn import output as typed_answers
from toolaware.turn.model import ModelCalls
from toolaware.turn.plan import Plans

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

_TEXT = {"type": "string"}
ASK_USER_SPEC = ToolSpec(
    ASK_USER,
    "Ask the user for a required argument that they have not given.",
    {
        "type": "object",
        "properties": {"tool_id": _TEXT, "arg": _TEXT, "question": _TEXT},
        "required": ["tool_id", "arg", "question"],
    },
)
REPLAN_SPEC = ToolSpec(
    REPLAN,
    "Add after other calls if you must read their results before you can choose the next ones.",
    {"type": "object", "properties": {}},
)


@cache
def schema_of(output: type[BaseModel]) -> dict[str, Any]:
    schema = without_titles(output.model_json_schema())
    schema.pop("description", None)  # the docstring is for programmers
    return {**schema, "title": output.__name__}


class Asking:
    def __init__(self, calls: ModelCalls, plans: Plans) -> None:
        self._calls, self._plans = calls, plans

    async def for_dto(self, request: LLMRequest, llm: LLM, output: type[M]) -> M:
        async def read(reply: LLMReply) -> tuple[M, list[str]]:
            return self._restored(read_dto(reply.text, output)), []

        request = replace(request, schema=schema_of(output))
        return await self._repairing(request, llm, await self._calls.complete(request, llm), read)

    async def for_output(self, request: LLMRequest, llm: LLM, schema: dict[str, Any]) -> str:
        """The JSON of an answer that is valid as the caller's class."""
        privacy, typed = self._calls.privacy, self._calls.effects.typed

        def real(value: Any) -> Any:
            return privacy.vault.handles.unmark(privacy.restore(value))

        async def read(reply: LLMReply) -> tuple[str, list[str]]:
            value, _ = typed_answers.read(after_reasoning(reply.text), lambda value: typed(real(value)))
            return as_json(real(value)), []

        *earlier, (role, text) = request.messages
        last = PromptMessage(role, f"{text}\n\n{typed_answers.INSTRUCTION}{as_json(schema)}")
        request = replace(request, messages=(*earlier, last), schema=schema)
        return await self._repairing(request, llm, await self._calls.complete(request, llm), read)

    async def for_plan(self, request: LLMRequest, llm: LLM, reply: LLMReply | None = None) -> ToolPlan:
        names = registry_names(spec.name for spec in request.tools)

        async def read(reply: LLMReply) -> tuple[ToolPlan, list[str]]:
            return await self._plans.review(self._restored(read_plan(reply, names)))

        try:
            return await self._repairing(
                request, llm, reply or await self._calls.complete(request, llm), read
            )
        except ModelError as error:
            if isinstance(error.__cause__, NoCalls):  # it was asked twice, and has no use for any tool
                return ToolPlan()
            raise

    async def for_plan_or_reply(
        self, request: LLMRequest, llm: LLM, write: Callable[[str], Awaitable[None]]
    ) -> ToolPlan | str:
        """One call that plans or answers. Its prose goes to `write` as it comes; a call written as text does not."""
        ready: list[str] = []
        prose = Prose(ready.append)

        async def send() -> None:
            while ready and request.may_reply:
                await write(ready.pop(0))

        async with aclosing(self._calls.stream(request, llm)) as items:
            async for item in items:
                if isinstance(item, LLMReply):
                    reply = item
                else:
                    prose.feed(item)
                    await send()
        names = wire_names(spec.name for spec in request.tools)
        if reply.tool_calls or prose.says_nothing or prose.ends_in_calls({*names, *names.values()}):
            phase = "selector" if request.phase == "router" else request.phase
            planning = replace(request, phase=phase, stream=False, may_reply=False)
            return await self.for_plan(planning, llm, replace(reply, text=prose.held))
        prose.finish()
        await send()
        return prose.text

    def _restored(self, value: M) -> M:
        if not self._calls.privacy.masking:
            return value
        return type(value).model_validate(self._calls.privacy.restore(value.model_dump(by_alias=True)))

    async def _repairing(
        self,
        request: LLMRequest,
        llm: LLM,
        reply: LLMReply,
        read: Callable[[LLMReply], Awaitable[tuple[T, list[str]]]],
    ) -> T:
        """What was read, even with problems left: each step is judged again before it runs."""
        value = None
        for may_retry in (True, False) if self._calls.config.settings.retry_parse else (False,):
            try:
                value, problems = await read(reply)
            except Unreadable as error:
                unreadable, problems = error, [str(error)]
            self._calls.recorder.record(
                "validation",
                phase=request.phase,
                verdict="refuse" if problems else "allow",
                problems=problems,
            )
            if not problems or not may_retry:
                break
            complaint = (
                f"That cannot be used: {'; '.join(problems[:10])}. Give the whole answer again, corrected."
            )
            retry = (PromptMessage("assistant", _quoted(reply)), PromptMessage("user", complaint))
            reply = await self._calls.complete(replace(request, messages=request.messages + retry), llm)
        if value is None:
            raise ModelError(
                f"The model's answer cannot be read: {unreadable}.", code="bad_output"
            ) from unreadable
        return value


def _quoted(reply: LLMReply) -> str:
    calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
    return cut(as_json(normalise(calls)[0]) if calls else reply.text.strip() or "(nothing)", 4000)
