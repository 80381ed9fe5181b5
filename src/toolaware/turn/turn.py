"""What a phase is given."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import datetime
from types import MappingProxyType
from typing import Any, TypeVar, cast, overload

from pydantic import BaseModel

from toolaware._support import event_loop
from toolaware.audit import describe
from toolaware.dto import (
    Agent,
    Document,
    ExecutionTrace,
    Message,
    PlanStep,
    RouterDecision,
    ToolPlan,
    ToolResult,
    User,
)
from toolaware.errors import LOUD, StoreUnavailable
from toolaware.llm.port import LLM, LLMRequest
from toolaware.tools.tool import Tool
from toolaware.turn import notices
from toolaware.turn.asking import ASK_USER_SPEC, REPLAN_SPEC, Asking
from toolaware.turn.model_calls import ModelCalls
from toolaware.turn.outcomes import for_phases
from toolaware.turn.plans import Plans
from toolaware.turn.reply import Reply
from toolaware.turn.state import TurnState
from toolaware.turn.steps import Steps
from toolaware.turn.toolbox import Toolbox

M = TypeVar("M", bound=BaseModel)


class Turn:
    """One turn's inputs and progress, and the only way to a model or a tool. No guard can be skipped through it."""

    _parts = (Toolbox, ModelCalls, Plans, Steps, Reply)  # a replay has its own

    def __init__(self, state: TurnState) -> None:
        self._state, self._journal = state, state.journal
        make_toolbox, make_calls, make_plans, make_steps, make_reply = self._parts
        self._toolbox = make_toolbox(state)
        self._calls = make_calls(state)
        plans = make_plans(state, self._toolbox)
        self._asking = Asking(state, self._calls, plans)
        self._steps = make_steps(state, self._toolbox, plans)
        self._reply = make_reply(state)
        self.correlation_id: str = state.correlation_id
        self.conversation_id: str | None = state.inputs.conversation_id
        self.message: str = state.inputs.message
        self.user: User = state.inputs.user
        self.agent: Agent | None = state.inputs.agent
        self.now: datetime = state.inputs.now
        self.metadata: dict[str, Any] = state.inputs.metadata
        self.extras: dict[str, Any] = state.journal.extras

    @property
    def history(self) -> list[Message]:
        """Earlier messages. A stored conversation's summary comes first, as a `system` message."""
        return [self._untrusted(m, "content") if m.untrusted else m for m in self._state.inputs.history]

    @property
    def previous_results(self) -> list[ToolResult]:
        """In a stored conversation, the results that `{{prev.s1}}` reaches."""
        return [self._untrusted(result, "args", "result") for result in self._state.inputs.recalled.results]

    @property
    def open_steps(self) -> list[PlanStep]:
        """In a stored conversation, the calls that waited for this message, with the arguments known then."""
        return self._state.inputs.recalled.open_steps

    @property
    def documents(self) -> list[Document]:
        """Empty until planning is over, so that no document can shape a step."""
        shown = self._state.phase in (None, "summarizer", "composer")
        return [self._untrusted(d, "text", "title") for d in self._journal.documents] if shown else []

    @property
    def decision(self) -> RouterDecision | None:
        return self._journal.decision

    @property
    def draft(self) -> ToolPlan | str | None:
        """A plan or a reply that the Router leaves for a later phase."""
        return self._journal.draft

    @draft.setter
    def draft(self, draft: ToolPlan | str | None) -> None:
        self._journal.draft = draft

    @property
    def trace(self) -> ExecutionTrace:
        """Every step so far, less its secrets."""
        steps = [for_phases(self._state, step) for step in self._journal.steps]
        return ExecutionTrace(
            correlation_id=self.correlation_id, steps=steps, total_elapsed_ms=self._journal.runner_ms
        )

    @property
    def problems(self) -> list[str]:
        """What went wrong so far, in the words that code will append to the reply."""
        return [problem.message for problem in notices.problems(self._journal)]

    @property
    def can_replan(self) -> bool:
        """Whether another round may follow the plan that is made next."""
        return len(self._journal.plans) + 1 < self._state.runtime.settings.max_rounds

    async def tools(self) -> Mapping[str, Tool]:
        """Every tool that this user may call, by name."""
        return MappingProxyType(await self._toolbox.open())

    async def search_tools(self, query: str, k: int = 5) -> list[Tool]:
        """The best matches among the tools that this user may call."""
        return await self._toolbox.search(query, k)

    @overload
    async def ask(
        self, prompt: str, values: Mapping[str, Any] = ..., *, llm: str | LLM | None = None
    ) -> str: ...
    @overload
    async def ask(
        self,
        prompt: str,
        values: Mapping[str, Any],
        output: type[M],
        *,
        tools: Sequence[Tool] | None = None,
        llm: str | LLM | None = None,
    ) -> M: ...
    async def ask(
        self,
        prompt: str,
        values: Mapping[str, Any] = MappingProxyType({}),
        output: type[M] | None = None,
        *,
        tools: Sequence[Tool] | None = None,
        llm: str | LLM | None = None,
    ) -> M | str:
        """A model's answer as `output`, or as text. Raises `ModelError` if there is none after retry and repair.

        `prompt` is a template's name or your own template text; put outside text in `values`, never in it.
        For `output=ToolPlan`, `tools` are offered as native tools; by default, those that match the message.
        """
        request = self._calls.request(prompt, values)
        model = self._calls.model(request.phase, llm)
        if output is None:
            pieces: list[str] = []
            await self._calls.complete(request, model, pieces.append)
            return "".join(pieces).strip()
        if output is ToolPlan:
            offered = await self.search_tools(self.message) if tools is None else tools
            return cast(M, await self._asking.for_plan(await self._with_tools(request, offered), model))
        return await self._asking.for_dto(request, model, output)

    async def stream_text(
        self, prompt: str, values: Mapping[str, Any] = MappingProxyType({}), *, llm: str | LLM | None = None
    ) -> AsyncGenerator[str]:
        """A model's text as it comes, from a call that has no tools."""
        request = self._calls.request(prompt, values, stream=self._state.sink is not None)
        async with aclosing(self._calls.stream(request, self._calls.model(request.phase, llm))) as items:
            async for item in items:
                if isinstance(item, str):
                    yield item

    async def call_tool(self, step_id: str) -> ToolResult:
        """Run one step under every guard. Failures come back as results; only cancellation and a pause raise."""
        return await self._steps.call(step_id)

    # The rest serves the built-in phases.

    async def _step_ids(self, plan: ToolPlan) -> list[str]:
        return [step.id for step in plan.plan_steps]

    def _fall_back(self, phase: str, error: Exception) -> None:
        """Degrade the turn because a phase failed, unless the error is one that must be seen."""
        if isinstance(error, LOUD):
            raise error
        code = notices.code_of(error, otherwise=f"{phase}_failed")
        self._state.fault(code, notices.fallback(phase, code), error)

    async def _plan_or_reply(
        self, values: Mapping[str, Any], tools: Sequence[Tool], may_reply: bool
    ) -> ToolPlan | str | None:
        """A plan, or the reply, which is then already streamed; `None` if the composer must write it."""
        state = self._state
        may_reply = may_reply and not (state.retriever or self._journal.documents)

        def write(text: str) -> None:
            if state.phase_timeout:  # this is the reply, so it has the reply's time too
                state.phase_timeout.reschedule(
                    asyncio.get_running_loop().time() + state.deadline - time.monotonic()
                )
                state.phase_timeout = None
            self._reply.write(text)

        request = self._calls.request("route_and_plan", values, stream=may_reply and state.sink is not None)
        request = await self._with_tools(replace(request, may_reply=may_reply), tools)
        draft = await self._asking.for_plan_or_reply(request, self._calls.model("selector"), write)
        self._journal.replied = may_reply and isinstance(draft, str)
        return draft if may_reply or isinstance(draft, ToolPlan) else None

    async def _with_tools(self, request: LLMRequest, tools: Sequence[Tool]) -> LLMRequest:
        own = (ASK_USER_SPEC, REPLAN_SPEC) if self.can_replan else (ASK_USER_SPEC,)
        return replace(request, tools=(*await self._toolbox.offer(tools), *own))

    async def _keep_summary(self, summary: str, messages: int) -> None:
        """In a stored conversation, let `summary` stand for the first so many messages of the history."""
        inputs = self._state.inputs
        if inputs.conversation_id and inputs.recalled.seqs:
            changes = {
                "summary": self._state.vault.strip_secrets(summary),
                "summary_seq": inputs.recalled.seqs[messages - 1],
                "summary_untrusted": any(message.untrusted for message in inputs.history[:messages]),
            }
            with suppress(StoreUnavailable):
                async with self._state.runtime.storage(self.correlation_id) as store:
                    await store.update_conversation(inputs.conversation_id, changes)

    def _aside(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Start work that the turn does not wait for. It is audited, also if it ends after the turn."""

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self._state.record("fault", code="aside_failed", error=describe(error))
            if self._state.closed:
                await self._state.flush_audit()

        event_loop.detach(run())

    def _untrusted(self, value: M, *fields: str) -> M:
        vault = self._state.vault
        content = vault.strip_secrets({name: getattr(value, name) for name in fields})
        return value.model_copy(update=vault.defang(content) if self._state.masking else content)
