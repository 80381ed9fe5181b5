"""The turn, written once, with its rounds, deadlines and fallbacks.

Running, resuming, recovering and replaying all start at the top: what the journal holds is not done again.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from toolaware._support import threads
from toolaware._support.json_values import as_json
from toolaware.dto import (
    ContextBundle,
    Item,
    OutcomeSummary,
    RouterDecision,
    Status,
    ToolPlan,
    TurnError,
    TurnResult,
)
from toolaware.dto.base import copied
from toolaware.errors import (
    NEVER_HIDDEN,
    ConfigError,
    Filtered,
    ModelError,
    code_of,
    innermost,
)
from toolaware.inputs import Refusal
from toolaware.llm.port import ASK_USER
from toolaware.llm.reading.parsing import Unreadable
from toolaware.models import PHASES, reads_attachments
from toolaware.turn import admission, lookups, transcript
from toolaware.turn import output as typed_answers
from toolaware.turn.effects import planners
from toolaware.turn.journal import Finding
from toolaware.turn.notes import tool_name
from toolaware.turn.phases import Phases, plain_context, summary_by_code, with_seen_links
from toolaware.turn.steps import Pause
from toolaware.turn.turn import Parts, Turn

M = TypeVar("M", bound=BaseModel)

RUNNER_GRACE_SECONDS = 0.25  # steps end at the deadline by themselves; this is for a runner that hangs


class Ending(NamedTuple):
    """With no `status`, the journal decides it. `raised` must reach the host once the turn is stored."""

    status: Status | None = None
    error: TurnError | None = None
    raised: BaseException | None = None


CANCELLED = Ending("cancelled")


class Flow:
    """`refusal` was found while the request was read, but screens have the first word."""

    def __init__(self, phases: Phases, parts: Parts, refusal: Refusal | None = None) -> None:
        self._phases, self._parts, self._refusal, self._turn = phases, parts, refusal, Turn(parts)
        self._settings, self._journal, self._recorder = parts.config.settings, parts.journal, parts.recorder
        self._keeper, self._steps, self._reply = parts.keeper, parts.steps, parts.reply
        self._timer = parts.effects.timer
        self.on_admitted: Callable[[], Awaitable[None]] | None = None
        parts.cross_check.llm = phases.selector_model

    def _fit_pinned_models(self) -> None:
        """A prompt must also fit a model that was passed to a phase itself."""
        parts, phases = self._parts, self._phases.swapped
        models = {}
        for name in PHASES if phases else ():
            llm = getattr(phases.get(name), "llm", None)
            if isinstance(llm, str) or hasattr(llm, "generate"):
                with suppress(ConfigError):  # the phase says so itself, if it ever asks
                    models[name] = parts.effects.model(name, llm)
        if models:
            first = [models.pop("selector")] if "selector" in models else []
            parts.toolbox.fit([*first, *planners(parts.effects.model), *models.values()])

    def _check_attachments(self) -> None:
        """The turn is refused if a model would miss this message's, and degraded if it misses earlier ones."""
        inputs = self._journal.inputs
        if not (inputs.attachments or any(m.role == "user" for m in inputs.history if m.attachments)):
            return
        for name in ("router", "selector", "composer") if self._settings.enabled else ("composer",):
            pinned = getattr(self._phases.swapped.get(name), "llm", None)
            with suppress(ConfigError):  # the phase says so itself, if it ever asks
                if not reads_attachments(self._parts.effects.model(name, pinned)):
                    if inputs.attachments:
                        raise Refusal("attachments_unsupported")
                    self._reply.degrade("attachments_unread")
                    return

    async def _diagram(self) -> Ending:
        context = await self._assemble()
        decision = await self._decide(context)
        summary = None
        if decision.needs_tools:
            for number in count():
                plan = await self._select_tools(context, decision, number)
                await self._execute(plan)
                if self._journal.awaiting:
                    return Ending("needs_approval")
                if not await self._goes_on(plan, number):
                    break
            await self._report_half_series()
            summary = await self._summarize(context)
        await self._compose(context, summary)
        return Ending()

    def begin(self, fingerprint: str, faults: Iterable[str] = ()) -> None:
        """Say that a new turn starts, with the codes of what went wrong while its request was read."""
        self._recorder.turn_started(fingerprint, self._parts.effects.has_deps, self._phases.setup)
        for code in faults:
            self._reply.degrade(code)

    async def load_deps(self) -> None:
        with self._reply.degrading("deps_failed"):
            await self._parts.effects.load_deps()

    async def admit(self) -> None:
        """Raises `Refusal`."""
        if not self._journal.admitted:
            parts = self._parts
            await admission.admit(parts.config, parts.journal, parts.recorder, parts.effects, self._refusal)
            if self.on_admitted:
                await self.on_admitted()

    async def screen(self, text: str) -> None:
        """Put words that came with an answer to the screens. Raises `Refusal`."""
        parts = self._parts
        await self.load_deps()
        await admission.screen_text(text, parts.config, parts.journal, parts.recorder, parts.effects)

    async def run(self) -> Ending:
        """Go on until the turn ends or pauses. Nothing raises, not even cancellation; `end` must follow."""
        try:
            await self.load_deps()
            await self.admit()
            self._fit_pinned_models()
            self._check_attachments()
            await self._parts.toolbox.open()
            await self._parts.window.prepare_history()
            return await self._diagram()
        except Refusal as refusal:
            return Ending("blocked", self._parts.words.refusal(refusal))
        except asyncio.CancelledError:
            return CANCELLED
        except Exception as group:
            error = innermost(group)
            raised = error if isinstance(error, NEVER_HIDDEN) else None
            code = code_of(error, otherwise="config_error" if raised else "composer_failed")
            self._recorder.fault(code, error)
            return Ending(
                "failed", self._parts.words.failure(code, getattr(error, "retry_after", None)), raised
            )

    async def plan(self) -> bool:
        """For an evaluation: go as far as the first plan, and say whether tools were asked for."""
        decision = await self._decide(context := await self._assemble())
        if decision.needs_tools:
            await self._select_tools(context, decision, 0)
        return decision.needs_tools

    async def end(self, ending: Ending) -> TurnResult:
        """Wait for a write that has begun, close every open step, and finish the reply."""
        await self._steps.settle(cancel=True)
        if ending.status != "needs_approval":
            self._steps.close(
                "cancelled" if ending.status == "cancelled" else "not_run", "The turn ended before it."
            )
        error = self._parts.words.failure("cancelled") if ending is CANCELLED else ending.error
        result = self._reply.conclude(ending.status, error)
        if not await self._keeper.keep_exchange(result):
            result = self._reply.not_saved(result)
        self._journal.stop(self._timer.elapsed() * 1000)
        self._recorder.turn_ended(result)
        return result

    async def _assemble(self) -> ContextBundle:
        journal, turn = self._journal, self._turn
        if (context := journal.context) is None:
            if self._settings.enabled:
                context = await self._run("broker", ContextBundle, lambda: self._phases.broker.assemble(turn))
            journal.assembled(context := context or plain_context(turn))
            if journal.usage:
                await self._keeper.checkpoint()
        return context

    async def _decide(self, context: ContextBundle) -> RouterDecision:
        if not self._settings.enabled:
            decision = RouterDecision(needs_tools=False)
        elif self._journal.decision:
            return self._journal.decision
        else:
            made = await self._run(
                "router", RouterDecision, lambda: self._phases.router.decide(self._turn, context)
            )
            decision = made or RouterDecision(needs_tools=False, rationale="The Router failed.")
        self._journal.decided(decision)
        if decision.needs_tools and decision.high_level_goal not in (
            "",
            self._turn.message,
            context.user_message,
        ):
            self._journal.add(
                [Item(kind="note", text=f"Goal: {as_json(decision.high_level_goal)}", status="goal")]
            )
        if self._parts.effects.fetches_documents:
            with self._reply.degrading("documents_failed"):
                async with asyncio.timeout(self._timer.for_work()):
                    self._journal.retrieved(await self._parts.effects.documents(context, decision))
                self._recorder.documents_fetched(self._journal.documents)
        await self._keeper.checkpoint()
        return decision

    async def _goes_on(self, plan: ToolPlan, number: int) -> bool:
        """End the round, and say whether the selector is asked again."""
        journal = self._journal
        if number + 1 < len(journal.plans):
            return True
        goes_on = self._wants_another_round(plan, number)
        findings = await self._look_up(plan) if goes_on and plan.lookups and journal.open_calls else []
        journal.end_round(transcript.open_results(journal, findings), findings)
        return goes_on

    def _wants_another_round(self, plan: ToolPlan, number: int) -> bool:
        journal, max_rounds = self._journal, self._parts.config.max_rounds
        has_asked = any(call.name == ASK_USER for call in journal.open_calls)
        if not (plan.plan_steps or plan.lookups or has_asked):
            return False
        if plan.inputs_needed or journal.summary or journal.composed:
            return False
        if any(step.error_code == "step_limit" for step in journal.steps):
            return False
        is_asked_for = plan.replan or bool(plan.lookups) or journal.has_new_tools(number)
        rounds_left = max_rounds - number - 1  # with none, a loop is still asked whether it is done
        if rounds_left < 0 or (is_asked_for and not rounds_left):
            self._reply.degrade("round_limit")
            return False
        return is_asked_for or journal.loops

    async def _look_up(self, plan: ToolPlan) -> list[Finding]:
        try:
            async with asyncio.timeout(self._timer.for_work()):
                await lookups.fetch_earlier(plan.lookups, self._journal, self._keeper, self._recorder)
                found = await lookups.look_up(plan.lookups, self._journal, self._parts.toolbox)
        except Exception as error:
            self._reply.fall_back("selector", error)
            return []
        for finding in (finding for finding in found if finding.tools):
            self._recorder.record("tools_found", query=finding.lookup.query, names=finding.tools)
        return found

    async def _select_tools(self, context: ContextBundle, decision: RouterDecision, number: int) -> ToolPlan:
        async def select() -> ToolPlan:
            plan = await self._phases.selector.select_tools(self._turn, context, decision)
            return await self._steps.accept(ToolPlan.model_validate(plan))

        if number == len(self._journal.plans):
            plan = await self._run("selector", ToolPlan, select)
            if plan is None:
                await self._steps.accept(ToolPlan())
            elif self._found_no_tool(plan):
                self._reply.degrade("no_tool")
            await self._keeper.checkpoint()
        return self._journal.plans[number]

    def _found_no_tool(self, plan: ToolPlan) -> bool:
        """A loop that makes no call has answered. Another selector has not, unless earlier results hold the answer."""
        journal = self._journal
        if journal.steps or plan.inputs_needed or plan.lookups or journal.replied:
            return False
        is_known = any(result.success for message in journal.inputs.history for result in message.results)
        return plan.no_tool or not (journal.loops or is_known)

    async def _execute(self, plan: ToolPlan) -> None:
        """The turn's own record of the steps counts, not the trace that a runner returns."""
        journal, steps, ids = self._journal, self._steps, {step.id for step in plan.plan_steps}
        if all(step.state == "done" for step in journal.steps if step.id in ids):
            return
        started, inline = time.monotonic(), threads.inline_jobs.get() is not None
        with self._recorder.in_phase("runner"):
            try:
                async with asyncio.timeout(None if inline else self._timer.for_work() + RUNNER_GRACE_SECONDS):
                    await self._phases.runner.execute(self._turn, copied(plan))
            except* Pause:
                pass  # the journal says which steps wait
            except* Exception as errors:
                self._reply.fall_back("runner", errors.exceptions[0])
            await steps.settle()
            journal.ran((time.monotonic() - started) * 1000)
            if not journal.awaiting:
                steps.close("not_run", "It was never started.")
                return
            await steps.look_ahead()
            if not await self._keeper.can_pause():
                needs = "the user" if journal.requests else "approval"
                steps.close("store_unavailable", f"It needs {needs}, and the request could not be stored.")

    async def _report_half_series(self) -> None:
        if undone := await self._parts.cross_check.left_undone():
            names = ", ".join(tool_name(tool.name, tool.title) for tool in undone)
            self._reply.degrade(
                "series_unfinished", notice=self._parts.words.say("fault.series_unfinished", tools=names)
            )

    async def _summarize(self, context: ContextBundle) -> OutcomeSummary | None:
        if self._journal.summary is None and self._journal.any_tool_ran:
            trace = self._turn.trace

            async def summarize() -> OutcomeSummary:
                summary = await self._phases.summarizer.summarize(self._turn, context, trace)
                return with_seen_links(OutcomeSummary.model_validate(summary), trace)

            summary = await self._run("summarizer", OutcomeSummary, summarize)
            self._journal.summarized(summary or summary_by_code(trace))
            await self._keeper.checkpoint()
        return self._journal.summary

    async def _compose(self, context: ContextBundle, summary: OutcomeSummary | None) -> None:
        """Raises if there is no reply to give."""
        journal, reply = self._journal, self._reply
        asks, is_typed = journal.plans and journal.plans[-1].inputs_needed, journal.inputs.output is not None
        if journal.composed and is_typed:
            reply.output = self._parts.effects.typed(journal.output)
        if journal.composed or (asks and (is_typed or not journal.any_tool_ran)):
            return
        await self._parts.window.prepare_documents()
        value, earlier = None, reply.take_spoken()
        journal.add([Item(kind="model", text=earlier)] if earlier else [])
        with self._recorder.in_phase("composer"):
            if is_typed:
                value = await self._typed_answer(self._phases.composer.compose(self._turn, context, summary))
            elif not journal.replied:
                await self._prose(self._phases.composer.compose(self._turn, context, summary))
        journal.compose(value)
        await self._keeper.checkpoint()

    async def _prose(self, pieces: AsyncIterator[str]) -> None:
        """A model's reasoning is kept only if the composer passed its answer on as it was."""
        reply, written = self._reply, []

        async def send(piece: str) -> None:
            written.append(piece)
            await reply.stream(piece)

        await self._write(pieces, send)
        if not (text := reply.take_spoken()):
            raise ModelError("The model's reply was empty.", code="empty_reply")
        answer, reasoning = reply.reasoned
        if reasoning and answer == "".join(written):
            self._journal.add([Item(kind="reasoning", reasoning=reasoning)])
        self._journal.add([Item(kind="model", text=text)])

    async def _typed_answer(self, pieces: AsyncIterator[str]) -> Any:
        """Whichever composer wrote it, only a valid one reaches the user."""
        written: list[str] = []

        async def keep(piece: str) -> None:
            written.append(piece)

        await self._write(pieces, keep)
        try:
            value, self._reply.output = typed_answers.read("".join(written), self._parts.effects.typed)
        except Unreadable as error:
            raise ModelError(f"The answer does not fit output=: {error}.", code="bad_output") from None
        await self._reply.stream(as_json(value))
        self._reply.end_paragraph()
        return value

    async def _write(self, pieces: AsyncIterator[str], write: Callable[[str], Awaitable[None]]) -> None:
        try:
            async with asyncio.timeout(self._timer.for_reply()):
                async for piece in pieces:
                    await write(piece)
        except ModelError as error:
            if error.code != "output_cut" or self._journal.inputs.output:
                raise
            self._reply.degrade(error.code, error)
        finally:
            if close := getattr(pieces, "aclose", None):
                await close()

    async def _run(self, name: str, output: type[M], work: Callable[[], Awaitable[Any]]) -> M | None:
        """The phase's DTO, or `None` if it failed: the turn is then degraded, and goes on."""
        reply, before, value = self._reply, self._journal.reply, None
        with self._recorder.in_phase(name) as finished:
            try:
                async with asyncio.timeout(self._timer.for_work()) as limit:
                    # A phase that begins the reply has the reply's time too.
                    now = asyncio.get_running_loop().time
                    reply.on_text = lambda: limit.reschedule(now() + self._timer.for_reply())
                    value = output.model_validate(await work())
                finished["output"] = value.model_dump(mode="json")
            except Exception as error:
                self._fall_back(name, error, spoke=reply.end_paragraph() != before)
            finally:
                reply.on_text = None
        reply.end_paragraph()
        return value

    def _fall_back(self, phase: str, error: Exception, spoke: bool) -> None:
        """If the phase `spoke`, the user has already read its first words."""
        code = code_of(error, otherwise=f"{phase}_failed")
        if spoke and code == "output_cut":
            self._reply.degrade(code, error)
            self._journal.reply_with([Item(kind="model", text=self._reply.take_spoken())])
            return
        if phase in ("router", "selector") and (
            isinstance(error, Filtered) or code == "attachments_unsupported"
        ):
            raise error  # the composer's call would be refused alike
        self._reply.fall_back(phase, error)
        if spoke and code != "bad_output":  # there the words were whole, and only the plan was not
            raise ModelError("The reply broke off.", code=code)
