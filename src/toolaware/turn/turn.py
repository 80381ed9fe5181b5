"""What a phase is given."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing
from datetime import datetime
from functools import partial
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
    Item,
    Message,
    PlanStep,
    RouterDecision,
    ToolPlan,
    ToolResult,
    User,
)
from toolaware.errors import ConfigError
from toolaware.llm.port import ASK_USER, LLM, REPLAN
from toolaware.notices.catalogue import Words
from toolaware.tools.tool import Tool
from toolaware.turn import notes
from toolaware.turn.approvals import Approvals
from toolaware.turn.asking import Asking
from toolaware.turn.budget import Limits
from toolaware.turn.caches import Caches
from toolaware.turn.cross_check import CrossCheck
from toolaware.turn.effects import Effects, Keeper
from toolaware.turn.journal import Finding, Journal
from toolaware.turn.model import ModelCalls
from toolaware.turn.plan import Plans
from toolaware.turn.privacy import Privacy
from toolaware.turn.recorder import Recorder
from toolaware.turn.reply import Reply
from toolaware.turn.requests import Offer, Requests
from toolaware.turn.steps import Steps
from toolaware.turn.toolbox import Toolbox
from toolaware.turn.window import Window

M = TypeVar("M", bound=BaseModel)

_NO_PLAN = ToolPlan()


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
        self.window = Window(journal, privacy, self.words)
        self.reply = Reply(config.settings, self.words, journal, recorder, privacy, effects)
        self.toolbox = Toolbox(config, caches, journal, recorder, privacy, effects, self.reply)
        self.model = ModelCalls(config, journal, recorder, privacy, effects)
        plans = Plans(journal, effects, self.toolbox, self.words, config.step_limiter.max_steps)
        self.asking = Asking(self.model, plans, self.reply)
        self.requests = Requests(config, journal, recorder, privacy, effects, self.toolbox, self.window)
        self.cross_check = CrossCheck(self.model, self.requests)
        self.approvals = Approvals(
            journal, recorder, privacy, effects, keeper, self.toolbox, self.cross_check
        )
        self.steps = Steps(
            config, journal, recorder, privacy, effects, keeper, self.toolbox, plans, self.approvals
        )


class Turn:
    """One turn's inputs and progress, and the only way to a model or a tool. No guard can be skipped through it.

    Attributes:
        message: The user's words. The other inputs are `attachments`, `output_schema`, `user`, `agent`, `now`,
            `metadata`, `correlation_id` and `conversation_id`.
        words: The notices in the user's language.
        extras: Your own data, returned as `TurnResult.extras`. A pydantic model stays one, and anything else
            becomes JSON. Across a pause, a model survives only as a direct value whose JSON gives an equal model.
            A result that is read back from the store has only JSON.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts, self._journal, inputs = parts, parts.journal, parts.journal.inputs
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
        return self._parts.window.history()

    @property
    def previous_results(self) -> list[ToolResult]:
        """The results that `{{prev.s1}}` reaches."""
        return list(map(self._parts.privacy.for_phases, self._journal.inputs.recalled.results))

    @property
    def open_steps(self) -> list[PlanStep]:
        """The calls that waited for this message, as they were planned."""
        return self._journal.inputs.open_steps

    @property
    def documents(self) -> list[Document]:
        """Empty until planning is over, so that no document can shape a step."""
        phase, journal = self._parts.recorder.phase, self._journal
        is_between_phases = phase is None and journal.context is not None and not journal.composed
        shown = phase in (None, "summarizer", "composer") and not is_between_phases
        return self._parts.window.documents() if shown else []

    @property
    def decision(self) -> RouterDecision | None:
        """The Router's, once it has decided."""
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
        """The plan of each round so far. The answer that ends the loop is none."""
        return [plan for number, plan in enumerate(self._journal.plans) if not number or plan != _NO_PLAN]

    @property
    def findings(self) -> list[Finding]:
        """What the plans' look-ups gave: each has its `lookup`, and a `text` for the planner."""
        return [self._parts.privacy.defanged(finding, "text") for finding in self._journal.findings]

    @property
    def rounds(self) -> list[Item]:
        """This turn's part of the transcript. A step's output is not in it, but in `trace`."""
        return [item for item in self._journal.transcript if item.kind != "reasoning"]

    @property
    def problems(self) -> list[str]:
        """What went wrong so far, in the words that code will append to the reply."""
        return [problem.message for problem in notes.problems(self._parts.words, self._journal)]

    @property
    def can_replan(self) -> bool:
        """Whether another round may follow the plan that is made next."""
        return self._parts.requests.rounds_left > 1

    async def limits(self, offered: Sequence[Tool] = ()) -> Limits:
        """What is left of the steps, the rounds, and the budget of a prompt that offers these tools.

        It has `steps_left`, `rounds_left`, the `room` in characters, and `history_sizes`: the least that each
        earlier message takes. The budget is `context_tokens` at four characters a token, or less if the smallest
        `context_window` of the turn's models needs that. A window counts at three characters a token, less a
        quarter, up to 4,096 tokens, for the answer. A model that states none is taken to have 128,000.
        """
        requests, toolbox = self._parts.requests, self._parts.toolbox
        room, all_tools = await toolbox.room(offered), await toolbox.size_of_all() is not None
        return Limits(
            room,
            all_tools,
            requests.steps_left,
            requests.rounds_left,
            toolbox.prompt_set,
            toolbox.message_chars,
            (await self._parts.window.past()).sizes,
        )

    async def best_tools(self, queries: Sequence[str], k: int) -> list[Tool]:
        """`k` tools, by turns from the matches of each query."""
        return await self._parts.toolbox.best(queries, k)

    async def choose_tools(self, queries: Sequence[str], k: int | None = None) -> list[Tool]:
        """The tools to offer a planner: all if they fit, else those that match, were used or were found.

        They fit if they are at most `max_tools`, and take at most half the budget. Otherwise a search offers 16,
        and each call of `toolaware.find_tools` 12 more from the next round on.
        """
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

        It reads past code fences, surrounding sentences, `<think>` blocks and trailing commas. After any other
        fault it asks once more, with the error. It never completes output that was cut off.
        """
        parts = self._parts
        if output is ToolPlan:
            offered = await self.search_tools(self.message) if tools is None else tools
            build = partial(
                parts.requests.build, prompt, values, llm, Offer(offered, (*lookups, ASK_USER, REPLAN))
            )
            return cast(M, await parts.asking.for_plan(build, loops=False))
        request, model = await parts.requests.build(prompt, values, llm)
        if output is not None:
            return await parts.asking.for_dto(request, model, output)
        pieces: list[str] = []
        await parts.model.complete(request, model, pieces.append)
        return "".join(pieces).strip()

    async def ask_for_output(
        self, prompt: str, values: Mapping[str, Any] = MappingProxyType({}), *, llm: str | LLM | None = None
    ) -> str:
        """JSON that is valid as the caller's `output=`, after one repair at most: what a composer then yields."""
        if self.output_schema is None:
            raise ConfigError("This turn has no output=. Check `turn.output_schema` first.")
        request, model = await self._parts.requests.build(prompt, values, llm)
        return await self._parts.asking.for_output(request, model, self.output_schema)

    async def stream_text(
        self, prompt: str, values: Mapping[str, Any] = MappingProxyType({}), *, llm: str | LLM | None = None
    ) -> AsyncGenerator[str]:
        """A model's text as it comes, from a call that has no tools."""
        parts, pieces = self._parts, []
        request, model = await parts.requests.build(prompt, values, llm, stream=parts.recorder.streams)
        async with aclosing(parts.model.stream(request, model)) as items:
            async for item in items:
                if isinstance(item, str):
                    pieces.append(item)
                    yield item
                else:
                    parts.reply.reasoned = "".join(pieces), item.reasoning

    async def plan_or_reply(
        self,
        prompt: str,
        values: Mapping[str, Any],
        tools: Sequence[Tool],
        *,
        lookups: Sequence[str] | None = None,
        may_reply: bool = True,
        llm: str | LLM | None = None,
    ) -> ToolPlan | None:
        """One round of a tool loop: the model's calls, after which the selector is asked again, or `None`.

        Its text is then the reply, and has been streamed; but the composer writes the reply without `may_reply`,
        for a typed answer, and where there are documents, which no planner sees.
        """
        parts = self._parts
        is_composed = bool(parts.effects.fetches_documents or self._journal.documents or self.output_schema)
        may_reply = may_reply and not is_composed
        writes_reply = values.get("writes_reply", may_reply) and not is_composed
        offer = Offer(tools, parts.toolbox.prompt_set.own_tools if lookups is None else (ASK_USER, *lookups))
        values = {**values, "may_reply": may_reply, "writes_reply": writes_reply}
        options = {"stream": may_reply and parts.recorder.streams, "may_reply": may_reply}
        return await parts.asking.for_plan(
            partial(parts.requests.build, prompt, values, llm, offer, **options), loops=True
        )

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
