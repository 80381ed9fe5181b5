"""Getting a plan or a DTO out of a model: read it, check it, and ask once more with the error."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

from pydantic import BaseModel

from toolaware._support.json_schema import without_titles
from toolaware._support.json_values import as_json, cut, normalise
from toolaware.dto import Item, ToolPlan
from toolaware.dto.base import copied
from toolaware.errors import ModelError
from toolaware.llm.names import registry_names
from toolaware.llm.port import LLM, LLMReply, LLMRequest
from toolaware.llm.reading.parsing import (
    Call,
    Prose,
    Unreadable,
    as_plan,
    read_calls,
    read_dto,
    refuse_lost_backslashes,
    tool_name,
)
from toolaware.llm.reading.thinking import is_known
from toolaware.turn import output as typed_answers
from toolaware.turn.journal import Proposal
from toolaware.turn.model import ModelCalls
from toolaware.turn.plan import Plans
from toolaware.turn.reply import Reply
from toolaware.turn.transcript import answer, call_item, new_id

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

UNWANTED_PROSE_CHARS = 600  # more than a model usually writes ahead of a call
_ONLY_CALLS = Item(
    kind="note", text='Write no reply. Make any call that is left now; if none is, answer "Done."'
)


@cache
def schema_of(output: type[BaseModel]) -> dict[str, Any]:
    schema = without_titles(output.model_json_schema())
    schema.pop("description", None)  # the docstring is for programmers
    return {**schema, "title": output.__name__}


class Asking:
    def __init__(self, calls: ModelCalls, plans: Plans, reply: Reply) -> None:
        self._calls, self._plans, self._reply, self._journal = calls, plans, reply, calls.journal
        self._tries = (True, False) if calls.config.settings.retry_parse else (False,)

    async def for_dto(self, request: LLMRequest, llm: LLM, output: type[M]) -> M:
        request = replace(request, schema=schema_of(output))
        return await self._repairing(request, llm, lambda text: self._restored(read_dto(text, output)))

    async def for_output(self, request: LLMRequest, llm: LLM, schema: dict[str, Any]) -> str:
        """The JSON of an answer that is valid as the caller's class."""
        privacy, typed = self._calls.privacy, self._calls.effects.typed

        def real(value: Any) -> Any:
            return privacy.vault.handles.unmark(privacy.restore(value))

        def read(text: str) -> str:
            return as_json(real(typed_answers.read(text, lambda value: typed(real(value)))[0]))

        asked = Item(kind="note", text=typed_answers.INSTRUCTION + as_json(schema))
        request = replace(request, schema=schema).with_transcript([*request.transcript, asked])
        return await self._repairing(request, llm, read)

    async def _repairing(self, request: LLMRequest, llm: LLM, read: Callable[[str], T]) -> T:
        for _ in self._tries:
            reply = await self._calls.complete(request, llm)
            try:
                value = read(reply.text)
            except Unreadable as error:
                self._judged(request.phase, problems := [str(error)])
                written = Item(kind="model", text=cut(reply.text.strip() or "(nothing)", 4000))
                complaint = Item(kind="note", text=_complaint(problems))
                request = request.with_transcript([*request.transcript, written, complaint])
            else:
                self._judged(request.phase, [])
                return value
        raise _bad_output(problems)

    async def for_plan(
        self, build: Callable[[], Awaitable[tuple[LLMRequest, LLM]]], loops: bool
    ) -> ToolPlan | None:
        """The model's calls, or `None` if it answers in text. `build` gives the request for the transcript as it is.

        Calls with a fault are all turned back once, before any runs. After that each step is judged by itself.
        """
        journal = self._journal
        plan: ToolPlan | None = None
        for may_retry in self._tries:
            request, llm = await build()
            if may_retry != self._tries[0] and request.phase == "router":
                request = replace(request, phase="selector")
            reply, has_calls = await self._hear(request, llm, loops)
            if reply.finish == "stopped":  # what looked like a reply may have been leading up to a call
                reminded = request.with_transcript([*request.transcript, _ONLY_CALLS])
                reply, has_calls = await self._hear(reminded, llm, loops)
            written = self._written(reply)
            if not has_calls:
                plan = plan and ToolPlan(plan_steps=plan.plan_steps)
                journal.propose(
                    Proposal(plan=plan or ToolPlan(), loops=loops and not plan, given_up=bool(plan))
                )
                if request.may_reply:
                    journal.reply_with(written)
                return plan
            names = registry_names(request.tool_names)
            try:
                calls = self._restored_calls(read_calls(reply, names))
                refuse_lost_backslashes(calls, reply, self._typed())
                plan, problems = await self._plans.review(as_plan(calls, reply, names))
                items = written + self._items(calls) if calls else []
                journal.propose(Proposal(plan=copied(plan), items=items, loops=loops))
            except Unreadable as error:
                calls, problems = _unreadable_calls(reply, names), [str(error)]
            self._judged("selector" if request.phase == "router" else request.phase, problems)
            if not (problems and may_retry):
                break
            journal.propose(Proposal(plan=ToolPlan(), loops=loops))
            journal.add(_rejected(written, self._items(calls), problems))
        if plan is None:
            raise _bad_output(problems)
        return plan

    async def _hear(self, request: LLMRequest, llm: LLM, loops: bool) -> tuple[LLMReply, bool]:
        """One call, and whether it holds calls. Its prose goes to the user as it comes, if it may be the reply."""
        prose = Prose(request, expects_calls=not (loops and self._may_be_done(request)))
        enough = None
        if loops and not request.may_reply and is_known(llm):  # nobody waits for a reply that is not used
            request, enough = replace(request, stream=True), partial(prose.is_plain, UNWANTED_PROSE_CHARS)
        async with aclosing(self._calls.stream(request, llm, enough)) as items:
            async for item in items:
                if isinstance(item, LLMReply):
                    reply = item
                elif (ready := prose.feed(item)) and request.may_reply:
                    await self._reply.stream(ready)
        if calls := prose.calls_in(reply):
            return calls, True
        if request.may_reply and prose.held:
            await self._reply.stream(prose.held)
        return reply, False

    def _typed(self) -> str:
        inputs = self._journal.inputs
        return "\n".join([*[m.content for m in inputs.history if m.role == "user"], inputs.message])

    def _may_be_done(self, request: LLMRequest) -> bool:
        """False where a Router has just said that tools are needed."""
        return (
            request.may_reply
            or request.phase == "router"
            or bool(self._journal.plans or self._journal.proposal)
        )

    def _written(self, reply: LLMReply) -> list[Item]:
        """The items for what the model wrote beside its calls. Its text is kept as the user got it."""
        items = [Item(kind="reasoning", reasoning=reply.reasoning)] if reply.reasoning else []
        return items + ([Item(kind="model", text=text)] if (text := self._reply.take_spoken()) else [])

    def _items(self, calls: Sequence[Call]) -> list[Item]:
        seed = self._calls.recorder.correlation_id, len(self._journal.transcript)
        return [call_item(c.id or new_id(seed, at), c.name, c.arguments) for at, c in enumerate(calls)]

    def _judged(self, phase: str, problems: list[str]) -> None:
        verdict = "refuse" if problems else "allow"
        self._calls.recorder.record("validation", phase=phase, verdict=verdict, problems=problems)

    def _restored(self, value: M) -> M:
        if not self._calls.privacy.masking:
            return value
        return type(value).model_validate(self._calls.privacy.restore(value.model_dump(by_alias=True)))

    def _restored_calls(self, calls: Sequence[Call]) -> list[Call]:
        restore = self._calls.privacy.restore
        return [Call(c.name, restore(normalise(c.arguments)[0]), restore(c.why), c.id) for c in calls]


def _unreadable_calls(reply: LLMReply, names: dict[str, str]) -> list[Call]:
    """Providers take only an object as a call's arguments, so these stand in the transcript with none."""
    return [Call(tool_name(call.name, names) or "unnamed", {}, id=call.id) for call in reply.tool_calls]


def _rejected(written: list[Item], calls: list[Item], problems: list[str]) -> list[Item]:
    complaint = _complaint(problems)
    answers = [answer(call, f"No call of this answer was run. {complaint}") for call in calls]
    if not (calls or written):
        written = [Item(kind="model", text="(calls that could not be read)")]
    return [
        item.but(status="rejected")
        for item in (*written, *calls, *(answers or [Item(kind="note", text=complaint)]))
    ]


def _complaint(problems: list[str]) -> str:
    return f"That cannot be used: {'; '.join(problems[:10])}. Give the whole answer again, corrected."


def _bad_output(problems: list[str]) -> ModelError:
    return ModelError(f"The model's answer cannot be read: {problems[0]}.", code="bad_output")
