"""What a phase is given."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from datetime import datetime
from types import MappingProxyType
from typing import Any, TypeVar, cast, overload

from pydantic import BaseModel

from toolaware._support import event_loop
from toolaware.config import Config
from toolaware.dto import (
    Agent,
    Attachment,
    Document,
    ExecutionTrace,
    Message,
    PlanStep,
    RouterDecision,
    ToolPlan,
    ToolResult,
    User,
)
from toolaware.errors import ConfigError
from toolaware.llm.port import FIND_TOOLS, LLM, LLMRequest
from toolaware.notices.catalogue import Words
from toolaware.tools.tool import Tool
from toolaware.turn import mending, notes
from toolaware.turn.approvals import Approvals
from toolaware.turn.asking import ASK_USER_SPEC, REPLAN_SPEC, Asking
from toolaware.turn.budget import Limits
from toolaware.turn.caches import Caches
from toolaware.turn.cross_check import CrossCheck
from toolaware.turn.effects import Effects, Keeper
from toolaware.turn.journal import Finding, Journal
from toolaware.turn.lookups import SPECS
from toolaware.turn.model import ModelCalls
from toolaware.turn.plan import Plans
from toolaware.turn.privacy import CONTENT, Privacy
from toolaware.turn.readable import Readable
from toolaware.turn.recorder import Recorder
from toolaware.turn.reply import Reply
from toolaware.turn.steps import Steps
from toolaware.turn.toolbox import Toolbox

M = TypeVar("M", bound=BaseModel)


class Parts:
    """The parts of one turn, each built from those above it. The flow and `Turn` use them; no phase does."""

    def __init__(
        self,
        config: Config,
        caches: Caches,
        journal: Journal,
        recorder: Recorder,
        privacy: Privacy,
        effects: Effects,
        keeper: Keeper,
    ) -> None:
        self.config, self.journal, self.recorder = config, journal, recorder
        self.privacy, self.effects, self.keeper = privacy, effects, keeper
        self.words = config.notices.words(journal.inputs.user.locale)
        privacy.read_inputs(journal.inputs)
        self.readable = Readable(journal, privacy)
        self.reply = Reply(config.settings, self.words, journal, recorder, privacy, effects)
        self.toolbox = Toolbox(config, caches, journal, recorder, privacy, effects, self.reply)
        self.model = ModelCalls(config, journal, recorder, privacy, effects)
        plans = Plans(journal, effects, self.toolbox, self.words, config.step_limiter.max_steps)
        self.asking = Asking(self.model, plans)
        self.cross_check = CrossCheck(self.model, self.toolbox)
        approvals = Approvals(journal, recorder, privacy, effects, self.cross_check)
        self.steps = Steps(
            config, journal, recorder, privacy, effects, keeper, self.toolbox, plans, approvals
        )


class Turn:
    """One turn's inputs and progress, and the only way to a model or a tool. No guard can be skipped through it."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._journal, inputs = parts, parts.journal, parts.journal.inputs
        self._room: tuple[int, bool] | None = None
        self.correlation_id: str = parts.recorder.correlation_id
        self.conversation_id: str | None = inputs.conversation_id
        self.message: str = inputs.message
        self.attachments: tuple[Attachment, ...] = tuple(inputs.attachments)
        self.output_schema: dict[str, Any] | None = inputs.output.json_schema if inputs.output else None
        self.user: User = inputs.user
        self.words: Words = parts.words
        self.agent: Agent | None = inputs.agent
        self.now: datetime = inputs.now
        self.metadata: dict[str, Any] = inputs.metadata
        self.extras: dict[str, Any] = parts.journal.extras

    @property
    def history(self) -> list[Message]:
        """Earlier messages. A stored conversation's summary comes first, as a `system` message."""
        return self._parts.readable.history()

    @property
    def previous_results(self) -> list[ToolResult]:
        """The results that `{{prev.s1}}` reaches."""
        return [
            self._parts.privacy.defanged(result, *CONTENT) for result in self._journal.inputs.recalled.results
        ]

    @property
    def open_steps(self) -> list[PlanStep]:
        """In a stored conversation, the calls that waited for this message, with the arguments known then."""
        return self._journal.inputs.recalled.open_steps

    @property
    def documents(self) -> list[Document]:
        """Empty until planning is over, so that no document can shape a step."""
        phase, journal = self._parts.recorder.phase, self._journal
        is_between_phases = phase is None and journal.context is not None and not journal.composed
        shown = phase in (None, "summarizer", "composer") and not is_between_phases
        return self._parts.readable.documents() if shown else []

    @property
    def decision(self) -> RouterDecision | None:
        return self._journal.decision

    @property
    def draft(self) -> ToolPlan | str | None:
        """A plan or a reply that the Router leaves for a later phase."""
        return self._journal.draft

    @draft.setter
    def draft(self, draft: ToolPlan | str | None) -> None:
        self._journal.drafted(draft)

    @property
    def trace(self) -> ExecutionTrace:
        """Every step so far, less its secrets."""
        steps = list(map(self._parts.steps.shown, self._journal.steps))
        return ExecutionTrace(
            correlation_id=self.correlation_id, steps=steps, total_elapsed_ms=self._journal.runner_ms
        )

    @property
    def plans(self) -> list[ToolPlan]:
        """The plan of each round so far."""
        return list(self._journal.plans)

    @property
    def findings(self) -> list[Finding]:
        """What the plans' look-ups gave: each has its `lookup`, and a `text` for the planner."""
        return [self._parts.privacy.defanged(finding, "text") for finding in self._journal.findings]

    @property
    def to_mend(self) -> list[ToolResult]:
        """The last round's failures that another call could mend."""
        return list(map(self._parts.steps.shown, mending.worth_a_round(self._journal)))

    @property
    def problems(self) -> list[str]:
        """What went wrong so far, in the words that code will append to the reply."""
        return [problem.message for problem in notes.problems(self._parts.words, self._journal)]

    @property
    def can_replan(self) -> bool:
        """Whether another round may follow the plan that is made next."""
        return len(self._journal.plans) + 1 < self._parts.config.settings.max_rounds

    async def limits(self, offered: Sequence[Tool] = ()) -> Limits:
        """What is left of the steps, the rounds, and the budget of a prompt that offers these tools."""
        config, journal, toolbox = self._parts.config, self._journal, self._parts.toolbox
        if self._room is None:
            self._room = await toolbox.room(), await toolbox.size_of_all() is not None
        steps_left = max(config.step_limiter.max_steps - len(journal.steps), 0)
        rounds_left = config.settings.max_rounds - len(journal.plans)
        room, all_tools = self._room
        room = await toolbox.room(offered) if offered and not all_tools else room
        return Limits(
            room, all_tools, steps_left, rounds_left, toolbox.for_small_model, toolbox.message_chars
        )

    def can_ask(self, phase: str, llm: str | LLM | None = None) -> bool:
        """Whether there is a model to answer in this phase. A scripted one may have no script for it."""
        return self._parts.effects.can_ask(phase, llm)

    def prompt_uses(self, prompt: str, variable: str) -> bool:
        """Whether the planner's template of this name shows a variable. A host's own may not."""
        return self._parts.config.prompts.uses(prompt, variable, self._parts.toolbox.for_small_model)

    async def best_tools(self, queries: Sequence[str], k: int) -> list[Tool]:
        """`k` tools, by turns from the matches of each query."""
        return await self._parts.toolbox.best(queries, k)

    async def choose_tools(self, queries: Sequence[str], k: int | None = None) -> list[Tool]:
        """The tools to offer a planner: all if they fit, else those that match, were used or were found."""
        return await self._parts.toolbox.choose(queries, k)

    async def tools(self) -> Mapping[str, Tool]:
        """Every tool that this user may call, by name."""
        return MappingProxyType(await self._parts.toolbox.open())

    async def search_tools(self, query: str, k: int = 5) -> list[Tool]:
        """The best matches among the tools that this user may call."""
        return await self._parts.toolbox.search(query, k)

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
        lookups: Sequence[str] = (),
        llm: str | LLM | None = None,
    ) -> M: ...
    async def ask(
        self,
        prompt: str,
        values: Mapping[str, Any] = MappingProxyType({}),
        output: type[M] | None = None,
        *,
        tools: Sequence[Tool] | None = None,
        lookups: Sequence[str] = (),
        llm: str | LLM | None = None,
    ) -> M | str:
        """A model's answer as `output`, or as text. Raises `ModelError` if there is none after retry and repair.

        `prompt` is a template's name or your own template text; put outside text in `values`, never in it.
        For `output=ToolPlan`, `tools` are offered as native tools; by default, those that match the message.
        `lookups` names which of `toolaware.find_tools` and `toolaware.read_result` are offered where they can help.
        """
        parts = self._parts
        request, model = parts.model.request(prompt, values, llm)
        if output is None:
            pieces: list[str] = []
            await parts.model.complete(request, model, pieces.append)
            return "".join(pieces).strip()
        if output is ToolPlan:
            offered = await self.search_tools(self.message) if tools is None else tools
            return cast(
                M, await parts.asking.for_plan(await self._with_tools(request, offered, lookups), model)
            )
        return await parts.asking.for_dto(request, model, output)

    async def ask_for_output(
        self, prompt: str, values: Mapping[str, Any] = MappingProxyType({}), *, llm: str | LLM | None = None
    ) -> str:
        """JSON that is valid as the caller's `output=`, after one repair at most: what a composer then yields."""
        if self.output_schema is None:
            raise ConfigError("This turn has no output=. Check `turn.output_schema` first.")
        request, model = self._parts.model.request(prompt, values, llm)
        return await self._parts.asking.for_output(request, model, self.output_schema)

    async def stream_text(
        self, prompt: str, values: Mapping[str, Any] = MappingProxyType({}), *, llm: str | LLM | None = None
    ) -> AsyncGenerator[str]:
        """A model's text as it comes, from a call that has no tools."""
        calls = self._parts.model
        request, model = calls.request(prompt, values, llm, stream=self._parts.recorder.streams)
        async with aclosing(calls.stream(request, model)) as items:
            async for item in items:
                if isinstance(item, str):
                    yield item

    async def plan_or_reply(
        self,
        prompt: str,
        values: Mapping[str, Any],
        tools: Sequence[Tool],
        *,
        lookups: Sequence[str] = (),
        may_reply: bool = True,
    ) -> ToolPlan | None:
        """One call to the planner's model: its plan, or `None` if it needs no tool.

        Its text is then the reply, and has been streamed; but the composer writes the reply without `may_reply`,
        for a typed answer, and where there are documents, which no planner sees.
        """
        parts = self._parts
        has_documents = parts.effects.fetches_documents or self._journal.documents
        may_reply = may_reply and not (has_documents or self.output_schema)
        streams = may_reply and parts.recorder.streams
        planner = parts.effects.model("selector", None)
        request, _ = parts.model.request(
            prompt, {**values, "may_reply": may_reply}, planner, stream=streams, may_reply=may_reply
        )
        request = await self._with_tools(request, tools, lookups)
        answer = await parts.asking.for_plan_or_reply(request, planner, parts.reply.stream)
        if isinstance(answer, ToolPlan):
            return answer
        if may_reply:
            self._journal.drafted(answer, replied=True)
        return None

    async def step_ids(self, plan: ToolPlan) -> list[str]:
        """What a runner passes to `call_tool`, in order."""
        return [step.id for step in plan.plan_steps]

    async def call_tool(self, step_id: str) -> ToolResult:
        """Run one step under every guard. Failures come back as results; only cancellation and a pause raise."""
        return await self._parts.steps.call(step_id)

    def fall_back(self, error: Exception) -> None:
        """Say that this phase failed and made do, so that the turn is `degraded`. A `ConfigError` is raised."""
        self._parts.reply.fall_back(self._parts.recorder.phase or "broker", error)

    async def keep_summary(self, summary: str, messages: int) -> None:
        """In a stored conversation, let `summary` stand for the first so many messages of `history`."""
        await self._parts.keeper.keep_summary(summary, messages)

    def run_beside(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Start work that the turn does not wait for. It is audited, also if it ends after the turn."""

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self._parts.recorder.fault("aside_failed", error)
            await self._parts.keeper.audit_late()

        event_loop.detach(run())

    async def _with_tools(
        self, request: LLMRequest, tools: Sequence[Tool], lookups: Sequence[str]
    ) -> LLMRequest:
        offered = await self._parts.toolbox.offer(tools)
        called = tuple(step.plan.tool_id for step in self._journal.steps if step.succeeded)
        request = replace(request, user_message=self.message, called=called)
        if not self.can_replan:
            return replace(request, tools=(*offered, ASK_USER_SPEC))
        has_all = len(offered) == len(await self.tools())
        more = [SPECS[name] for name in lookups if not (name == FIND_TOOLS and has_all)]
        return replace(request, tools=(*offered, *more, ASK_USER_SPEC, REPLAN_SPEC))
