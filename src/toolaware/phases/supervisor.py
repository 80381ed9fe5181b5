"""What surrounds every phase, built in or swapped: its deadline, events, journal entry and fallback."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from toolaware._support import threads
from toolaware.dto import ContextBundle, OutcomeSummary, RouterDecision, ToolPlan, TurnError
from toolaware.errors import LOUD, ModelError, StoreUnavailable
from toolaware.phases.context_broker import ContextBroker, plain_context
from toolaware.phases.final_composer import FinalComposer, LLMComposer
from toolaware.phases.outcome_summarizer import OutcomeSummarizer, summary_by_code, with_seen_links
from toolaware.phases.router import Router
from toolaware.phases.tool_runner import ToolRunner
from toolaware.phases.tool_selector import ToolSelector
from toolaware.turn.inputs import read_documents
from toolaware.turn.steps import Pause
from toolaware.turn.turn import Turn

M = TypeVar("M", bound=BaseModel)

CUT_OFF = "The reply was cut off at the model's length limit."
RUNNER_GRACE_SECONDS = 0.25  # steps end at the deadline by themselves; this is for a runner that hangs


@dataclass(frozen=True)
class Phases:
    broker: ContextBroker
    router: Router
    selector: ToolSelector
    runner: ToolRunner
    summarizer: OutcomeSummarizer
    composer: FinalComposer
    swapped: Mapping[str, Any]  # those that the host passed

    @property
    def composer_needs_a_model(self) -> bool:
        return isinstance(self.composer, LLMComposer) and self.composer._llm is None


class Supervisor:
    """Each method returns the journal's entry if there is one, and otherwise runs its phase."""

    def __init__(self, phases: Phases, turn: Turn) -> None:
        self._phases, self._turn = phases, turn
        self._state, self._journal = turn._state, turn._state.journal

    async def assemble(self) -> ContextBundle:
        journal, turn = self._journal, self._turn
        if not self._state.runtime.settings.enabled:
            journal.context, journal.decision = plain_context(turn), RouterDecision(needs_tools=False)
            await self._retrieve(journal.context, journal.decision)
        if journal.context is None:
            context = await self._run("broker", ContextBundle, lambda: self._phases.broker.assemble(turn))
            journal.context = context or plain_context(turn)
            if journal.usage:
                await self._state.checkpoint()
        return journal.context

    async def decide(self, context: ContextBundle) -> RouterDecision:
        journal, turn = self._journal, self._turn
        if journal.decision is None:
            decision = await self._run(
                "router", RouterDecision, lambda: self._phases.router.decide(turn, context)
            )
            if turn._reply.end_paragraph() and decision is None:
                self._after_broken_draft()
            journal.decision = decision or RouterDecision(needs_tools=False, rationale="The Router failed.")
            await self._retrieve(context, journal.decision)
            await self._state.checkpoint()
        return journal.decision

    def _after_broken_draft(self) -> None:
        """The Router failed when the user had already read its first words."""
        journal = self._journal
        code = journal.faults[-1].code
        if code == "output_cut":
            journal.faults[-1], journal.replied = TurnError(code=code, message=CUT_OFF), True
        elif code != "bad_output":  # there the words were whole, and only the plan was not
            raise ModelError("The reply broke off.", code=code)

    async def _retrieve(self, context: ContextBundle, decision: RouterDecision) -> None:
        state = self._state
        try:
            if state.retriever:
                async with asyncio.timeout(state.work_deadline - time.monotonic()):
                    self._journal.documents = read_documents(
                        await threads.call(state.retriever, context, decision)
                    )
                state.record("documents_fetched", documents=state.audited_documents())
        except LOUD:
            raise
        except Exception as error:
            state.fault("documents_failed", "The documents could not be fetched.", error)

    def rounds(self) -> Iterator[int]:
        """Goes on while the last plan asks for it, and another round could do something."""
        journal, runtime = self._journal, self._state.runtime
        for number in range(runtime.settings.max_rounds):
            yield number
            plan = journal.plans[number]
            at_limit = any(
                step.outcome().error_code == "step_limit" for step in journal.steps if step.round == number
            )
            if not plan.replan or not plan.plan_steps or plan.inputs_needed or at_limit:
                return
        self._state.fault("round_limit", "The request needs more rounds than one turn may take.")

    async def select_tools(self, context: ContextBundle, decision: RouterDecision, number: int) -> ToolPlan:
        journal, turn = self._journal, self._turn
        if number == len(journal.plans):

            async def select() -> ToolPlan:
                plan = await self._phases.selector.select_tools(turn, context, decision)
                return await turn._steps.accept(ToolPlan.model_validate(plan))

            plan = await self._run("selector", ToolPlan, select)
            if plan is None:
                journal.plans.append(ToolPlan())
            elif not (number or plan.plan_steps or plan.inputs_needed):
                self._state.fault("no_tool", "None of the tools available to you can do this.")
            await self._state.checkpoint()
        return journal.plans[number]

    async def execute(self, plan: ToolPlan) -> None:
        """The turn's own record of the steps counts, not the trace that a runner returns."""
        state, steps = self._state, self._turn._steps
        ids = {step.id for step in plan.plan_steps}
        if all(step.state == "done" for step in self._journal.steps if step.id in ids):
            return
        started = time.monotonic()
        async with self._phase("runner"):
            try:
                inline = threads.inline_jobs.get() is not None
                async with asyncio.timeout(
                    None if inline else state.work_deadline - started + RUNNER_GRACE_SECONDS
                ):
                    await self._phases.runner.execute(self._turn, plan.model_copy(deep=True))
            except* Pause:
                pass
            except* Exception as errors:
                self._turn._fall_back("runner", errors.exceptions[0])
            await steps.settle()
            self._journal.runner_ms += (time.monotonic() - started) * 1000
            paused = bool(steps.awaiting()) and await self._can_pause()
            if not paused:
                steps.close("not_run", "It was never started.")
        if paused:
            raise Pause

    async def _can_pause(self) -> bool:
        state, steps = self._state, self._turn._steps
        await steps.look_ahead()
        try:
            await state.lease.commit(journal=state.sealed_journal())
        except StoreUnavailable:
            steps.close("store_unavailable", "It needs approval, and the request could not be stored.")
            return False
        return True

    async def summarize(self, context: ContextBundle) -> OutcomeSummary | None:
        journal, turn = self._journal, self._turn
        if journal.summary is None and self._any_tool_ran():
            trace = turn.trace

            async def summarize() -> OutcomeSummary:
                summary = await self._phases.summarizer.summarize(turn, context, trace)
                return with_seen_links(OutcomeSummary.model_validate(summary), trace)

            journal.summary = await self._run("summarizer", OutcomeSummary, summarize) or summary_by_code(
                trace
            )
            await self._state.checkpoint()
        return journal.summary

    def _any_tool_ran(self) -> bool:
        return any(step.succeeded or step.wrote or step.outcome().attempts for step in self._journal.steps)

    async def compose(self, context: ContextBundle, summary: OutcomeSummary | None) -> None:
        """Raises if there is no reply to give."""
        journal, state, reply = self._journal, self._state, self._turn._reply
        if journal.composed or (
            journal.plans and journal.plans[-1].inputs_needed and not self._any_tool_ran()
        ):
            return
        before = reply.end_paragraph()
        async with self._phase("composer"):
            if not journal.replied:
                await self._write(self._phases.composer.compose(self._turn, context, summary))
                if not reply.end_paragraph().removeprefix(before).strip():
                    raise ModelError("The model's reply was empty.", code="empty_reply")
        journal.composed = True
        await state.checkpoint()

    async def _write(self, pieces: AsyncIterator[str]) -> None:
        state = self._state
        try:
            async with asyncio.timeout(state.deadline - time.monotonic()):
                async for piece in pieces:
                    self._turn._reply.write(piece)
        except ModelError as error:
            if error.code != "output_cut":
                raise
            state.fault(error.code, CUT_OFF, error)
        finally:
            if close := getattr(pieces, "aclose", None):
                await close()

    async def _run(self, name: str, output: type[M], work: Callable[[], Awaitable[Any]]) -> M | None:
        """The phase's DTO, or `None` if it failed: the turn is then degraded, and goes on."""
        state = self._state
        async with self._phase(name) as finished:
            try:
                async with asyncio.timeout(state.work_deadline - time.monotonic()) as state.phase_timeout:
                    value = output.model_validate(await work())
                finished["output"] = value.model_dump(mode="json")
            except Exception as error:
                self._turn._fall_back(name, error)
                return None
        return value

    @asynccontextmanager
    async def _phase(self, name: str) -> AsyncIterator[dict[str, Any]]:
        state, started = self._state, time.monotonic()
        state.phase = name
        state.record("phase_started")
        state.emit("phase_started", phase=name)
        finished: dict[str, Any] = {}
        try:
            with state.span("phase", name) as facts:
                known = len(self._journal.faults)
                yield finished
                facts["error_code"] = next((fault.code for fault in self._journal.faults[known:]), None)
        finally:
            elapsed_ms = (time.monotonic() - started) * 1000
            state.record("phase_finished", elapsed_ms=elapsed_ms, **finished)
            state.emit("phase_finished", phase=name, elapsed_ms=elapsed_ms)
            state.phase = None
