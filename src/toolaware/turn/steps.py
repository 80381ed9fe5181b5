"""The only road from a plan to a tool: order, guards, approval and the claim, whichever runner is in use."""

import asyncio
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from toolaware._support import event_loop
from toolaware._support.json_values import CUT_NOTE, MAX_DEPTH, SMALL_CHARS, as_json, cut, normalise
from toolaware.audit import describe
from toolaware.config import Config
from toolaware.dto import Citation, ErrorCode, ToolPlan, ToolResult
from toolaware.dto.base import copied
from toolaware.errors import NEVER_HIDDEN
from toolaware.guards import Ask, Deny, PermissionGate
from toolaware.guards.verdicts import Verdict
from toolaware.redaction.spans import placeholders_in
from toolaware.tools.asking import Asked
from toolaware.tools.masks import mask
from toolaware.tools.tool import Tool
from toolaware.trust.fields import concealed
from toolaware.trust.rule import NOT_ALLOWED, Facts
from toolaware.turn import provenance
from toolaware.turn.approvals import Approvals
from toolaware.turn.effects import Effects, Keeper, Outcome, StepRefused
from toolaware.turn.journal import Answer, Journal, Step
from toolaware.turn.plan import DENIED, Plans, sources_of
from toolaware.turn.privacy import CONTENT, Privacy
from toolaware.turn.recorder import Recorder
from toolaware.turn.references import MAX_ARGUMENT_CHARS
from toolaware.turn.toolbox import Toolbox
from toolaware.turn.transcript import handle

DECLINED = "The user declined it."
SIGNED_IN = "The user is back from signing in. The tools that are on offer now are theirs."
MAX_REQUESTS = 20  # of one step
_UNAPPROVED: dict[str, tuple[ErrorCode, str]] = {
    "": ("declined", DECLINED),
    "neither": (
        "not_run",
        "It needed approval, and the user's answer was neither a plain yes nor a no. If they want it, call it again.",
    ),
    "approver": ("declined", "The person whose approval it needs declined it. That was not the user."),
    "replaced": ("not_run", "A newer request for approval took its place."),
}


class Pause(BaseException):
    """A step waits for the user. It is no `Exception`, so that it passes through any runner."""


class Steps:
    def __init__(
        self,
        config: Config,
        journal: Journal,
        recorder: Recorder,
        privacy: Privacy,
        effects: Effects,
        keeper: Keeper,
        toolbox: Toolbox,
        plans: Plans,
        approvals: Approvals,
    ) -> None:
        self._config, self._journal, self._recorder, self._privacy = config, journal, recorder, privacy
        self._effects, self._keeper, self._toolbox, self._plans = effects, keeper, toolbox, plans
        self._approvals = approvals
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(config.settings.max_parallel_tools)
        self._open = True

    @property
    def _gate(self) -> PermissionGate:
        assert self._config.gate, "with no gate, no tool is callable"
        return self._config.gate

    async def accept(self, plan: ToolPlan) -> ToolPlan:
        """Make these the only steps that can run, and return the plan with their ids."""
        held = await self._plans.accept(plan)
        if len(self._journal.plans) > self._config.max_rounds:
            past_limit = f"A turn may take {self._config.max_rounds} rounds."
            held = {step.id: ("not_run", past_limit) for step in self._journal.plans[-1].plan_steps}
        for step in self._journal.steps:
            if step.id in held:
                self._refuse(step, *held[step.id])
        self._open = True
        return self._journal.plans[-1]

    async def call(self, step_id: str) -> ToolResult:
        if (step := self._journal.step(step_id)) is None:
            name = cut(str(step_id), 100)
            self._recorder.verdict("plan", False, step_id=name)
            return ToolResult(
                step_id=name, tool_id="", error="The plan has no such step.", error_code="denied"
            )
        if step.state == "planned" and step.id not in self._tasks and self._open:
            self._tasks[step.id] = event_loop.detach(self._run(step))
        if step.id in self._tasks:
            await asyncio.shield(self._tasks[step.id])
        if step.state != "done" and self._journal.awaiting:
            raise Pause
        return self.shown(step)

    def shown(self, step: Step) -> ToolResult:
        """The result as a phase gets it: no secret, and no forged placeholder."""
        return self._privacy.defanged(step.outcome(), *CONTENT)

    async def settle(self, *, cancel: bool = False) -> None:
        """Start no more steps, and wait for those in flight. `cancel` stops all but a write that has begun."""
        self._open = False
        writing = {step.id for step in self._journal.steps if step.wrote}
        if running := {step_id: task for step_id, task in self._tasks.items() if not task.done()}:
            for step_id in running.keys() - writing if cancel else ():
                running[step_id].cancel()
            await asyncio.wait(running.values())

    def close(self, code: ErrorCode, message: str) -> None:
        """End every step that has not ended."""
        for step in self._journal.steps:
            if step.state != "done" and step.was_turned_down and code == "not_run":
                self._refuse(step, "declined", DECLINED)
            elif step.state != "done":
                self._refuse(step, code, message)

    async def look_ahead(self) -> None:
        """At a pause, ask at once about every later step whose arguments are already known."""
        if self._journal.requests:
            self._journal.put_off_approvals()
            return
        for step in self._journal.steps:
            failed_before = any(s.state == "done" and not s.succeeded for s in self._before(step))
            if step.state == "planned" and not (step.is_settled or step.answer or failed_before):
                try:
                    tool = await self._permitted(step)
                    await self._approvals.pauses(self._gate, step, tool, await self._vet(step, tool))
                except StepRefused:
                    self._journal.fill(step, None)
        self._journal.ask_one_party()

    def answer(self, answer: Answer) -> None:
        """Only a step that the user was shown can be approved, and every other one that was shown is declined."""
        if awaiting := self._journal.awaiting:
            approved = [step.id for step in awaiting if step.id in answer.approve and not step.asked]
            user = self._journal.inputs.user
            more: dict[str, Any] = {
                "edit": dict(answer.edit),
                "remember": list(answer.remember),
                "answers": dict(answer.answers),
                "locale": user.locale,
                "instead": answer.instead,
                "approver": answer.approver and answer.approver._asdict(),
            }
            more = {name: value for name, value in more.items() if value}
            self._recorder.record(
                "turn_resumed", approved=approved, message=answer.said, roles=list(user.roles), **more
            )
            for step in self._journal.answer(answer):
                self._refuse(step, *_UNAPPROVED["approver" if answer.approver else answer.instead])

    async def edited(self, step: Step, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The step's arguments with these changes, under every guard on arguments. Raises `StepRefused`."""
        tool = await self._permitted(step)
        if bound := sorted(changes.keys() & tool.bind.keys()):
            raise StepRefused("invalid_args", f"{', '.join(bound)} cannot be edited")
        args = tool.tidy({**(step.args or {}), **within_limits(changes)})
        await self._vet(step.model_copy(update={"args": args, "approved": True}), tool)
        return args

    def withdraw(self, step_ids: Collection[str]) -> None:
        """Decline steps that were approved, and have not begun."""
        for step in self._journal.approved_not_begun(but=()):
            if step.id in step_ids:
                self._refuse(step, "declined", DECLINED)

    def recover(self, *, run_again: bool) -> None:
        """Take over from a process that stopped."""
        for step in self._journal.recover(run_again=run_again):
            self._refuse(step, "outcome_unknown", "The process that ran it stopped before it answered.")

    async def _run(self, step: Step) -> None:
        """The guards in order: `_permitted` on the tool, `_vet` on the arguments. One that refuses raises."""
        try:
            if step.asked and step.asked.stands_in and not await self._toolbox.get(step.plan.tool_id):
                self._step_aside(step)
                return
            tool = await self._permitted(step)
            if not await self._wait_for_earlier(step, tool):
                return
            vetted = await self._vet(step, tool)
            goes_on = self._goes_on(step, tool, vetted)
            if not goes_on and await self._approvals.pauses(self._gate, step, tool, vetted):
                return
            async with self._slots:
                if not goes_on:
                    await self._effects.admit_step(step, tool)
                await self._invoke(step, tool)
        except StepRefused as refusal:
            self._refuse(step, refusal.code, refusal.message, refusal.retry_after, refusal.mendable)

    def _goes_on(self, step: Step, tool: Tool, vetted: Facts) -> bool:
        """A step that paused for a sign-in has passed the guards. It passes them again only if its tool is stricter."""
        if not (step.asked and step.answer):
            return False
        if step.asked.begun:
            return True
        if isinstance(vetted.checked, Ask):
            return step.cleared_by == vetted.checked.by if vetted.checked.by else step.approved
        is_stricter_now = self._gate.confirms(tool.name) or not (step.is_write or tool.read_only)
        return step.approved or not is_stricter_now

    def _step_aside(self, step: Step) -> None:
        """The tools that it stood in for have taken its place. These words are code's, so they taint nothing."""
        result = ToolResult(**step.ids, success=True, result=SIGNED_IN, attempts=1)
        self._journal.finish(step, result, result, [])
        self._recorder.step_finished(step)

    async def _permitted(self, step: Step) -> Tool:
        limiter, verdict = self._config.step_limiter, self._recorder.verdict
        # A batch of writes runs whole or not at all, so each is judged by the place of the last.
        last = (
            [s for s in self._journal.steps if s.round == step.round and s.is_write][-1]
            if step.is_write
            else step
        )
        if not verdict("step_limit", limiter.allows(len(self._journal.before(last)) + 1), **step.ids):
            raise StepRefused("step_limit", f"A turn may take {limiter.max_steps} steps.")
        tool = await self._toolbox.get(step.plan.tool_id)
        tool = tool if tool and self._effects.is_enabled(step) else None
        reason = None if tool else self._toolbox.refusal(step.plan.tool_id)
        verdict("permission", tool is not None, reason=reason, **step.ids)
        if tool is None:
            raise StepRefused("denied", DENIED)
        return tool

    def _before(self, step: Step) -> list[Step]:
        return [other for other in self._journal.before(step) if other.round == step.round]

    async def _wait_for_earlier(self, step: Step, tool: Tool) -> bool:
        """A write waits for all steps before it; a read, for writes and its sources. False if one has paused."""
        sources, tools = sources_of(self._journal, step), await self._toolbox.open()
        earlier = [
            other
            for other in self._before(step)
            if not tool.read_only
            or other.id in sources
            or not getattr(tools.get(other.plan.tool_id), "read_only", True)
        ]
        if any(other.state != "done" for other in earlier):
            await asyncio.sleep(0)  # a runner that starts all steps at once may name them in any order
            if tasks := [self._tasks[other.id] for other in earlier if other.id in self._tasks]:
                await asyncio.wait(tasks)
            if self._journal.awaiting and any(other.state != "done" for other in earlier):
                return False
        if not tool.read_only:
            if failed := next((other for other in earlier if _stops(other, step)), None):
                raise StepRefused("dependency_failed", f"Step {failed.id} before it did not succeed.")
            if any(other.error_code == "outcome_unknown" for other in self._journal.steps):
                raise StepRefused("dependency_failed", "The outcome of an earlier write is unknown.")
        return True

    async def _vet(self, step: Step, tool: Tool) -> Facts:
        """Fill in the arguments, and judge exactly those. Approved ones are judged again, never filled again.

        Returns what the rule needs to know of them: whose secrets they send, and what `check` says.
        """
        if not (step.is_settled or step.answer) or step.args is None:
            if provenance.fields_taken(self._journal, step):
                self._journal.take_field(step)
            self._journal.fill(step, self._effects.fill(step, tool))
        secrets_from = tuple(self._secrets_to_approve(step, tool))
        return Facts(checked=await self.check(step, tool), secrets_from=secrets_from)

    async def check(self, step: Step, tool: Tool) -> Verdict | None:
        """What the host's `check` says of arguments that fit the schema. Raises `StepRefused`."""
        effects, verdict = self._effects, self._recorder.verdict
        problems = effects.step_problems(step, tool)
        if not verdict("arguments", not problems, problems=problems, **step.ids):
            raise StepRefused("invalid_args", "; ".join(problems))
        try:
            checked, crash = await effects.check(step, tool), None
        except NEVER_HIDDEN:
            raise
        except Exception as error:
            checked, crash = Deny(), describe(error)
        said = {}
        if checked is not None:
            reason = self._privacy.vault.strip_secrets(self._privacy.conceal(checked.reason, step.args or {}))
            checked, said = (
                replace(checked, reason=reason),
                {"says": type(checked).__name__, "reason": reason},
            )
        if isinstance(checked, Ask) and checked.by:
            said["by"] = checked.by
        if not verdict("check", not isinstance(checked, Deny), error=crash, **said, **step.ids):
            self._journal.deny(step, reason)
            raise StepRefused("denied", reason or NOT_ALLOWED)
        return checked

    def _secrets_to_approve(self, step: Step, tool: Tool) -> list[str]:
        try:
            tools = self._effects.secrets_to_approve(step, tool)
        except StepRefused as refusal:
            self._recorder.verdict("secrets", False, reason=refusal.message, **step.ids)
            raise
        if tools:
            self._recorder.record("guard", guard="secrets", verdict="pause", secrets_from=tools, **step.ids)
        return tools

    async def _invoke(self, step: Step, tool: Tool) -> None:
        journal, recorder, args, wrote = self._journal, self._recorder, step.args or {}, step.wrote
        journal.start(step, idempotent=tool.idempotent, verbatim=tool.verbatim)
        recorder.record("tool_started", args=args, read_only=tool.read_only, **step.ids)
        if not tool.read_only:
            await self._claim(step)
        if recorder.streams:
            recorder.emit("tool_started", args=copied(args), **step.ids)
        started = time.monotonic()
        with recorder.span("tool", tool.name, step_id=step.id, input=args) as facts:
            tool, outcome = await self._effects.call(step, tool)
            if outcome.asked:
                self._ask(step, tool, outcome.asked, wrote)
                return
            if outcome.wants_approval:
                journal.claim(step, wrote)
                recorder.record("tool_wants_approval", **step.ids)
                await self._approvals.pauses(self._gate, step, tool, Facts(checked=Ask()))
                return
            elapsed_ms = (time.monotonic() - started) * 1000
            results = await self._privacy.scrub(
                lambda: self._results(step, tool, outcome, elapsed_ms), outcome.size > SMALL_CHARS
            )
            taint = provenance.taint_of_output(self._gate, tool, journal, step, outcome.fits)
            mendable = outcome.mendable and not step.was_turned_down  # no round may get round a no
            journal.finish(step, *results, taint if outcome.from_tool else [], mendable)
            if outcome.attachments:  # not those in a field that is masked for this user
                visible = as_json(results[0].result) if tool.masks else None
                journal.attach(
                    step, [a for a in outcome.attachments if visible is None or a.sha256 in visible]
                )
            fits = {} if tool.untrusted is None else {"fits": outcome.fits}
            recorder.step_finished(step, outcome.size, self._privacy.conceal(outcome.detail, args), **fits)
            facts.update(error_code=outcome.code, output=step.outcome().result)
        await self._keeper.checkpoint()

    def _ask(self, step: Step, tool: Tool, asked: Asked, wrote: bool) -> None:
        """Pause for what the tool needs. `wrote` says whether its write may have taken effect before this attempt."""
        privacy, request = self._privacy, asked.request
        words = normalise({"message": request.message, "form": request.form})[0]
        words = privacy.vault.handles.unmark(privacy.conceal(words, step.args or {}))
        request = request.model_copy(update={**words, "source": request.source or tool.name})
        taint = provenance.taint_of_output(self._gate, tool, self._journal, step, tool.untrusted == [])
        self._journal.ask(
            step,
            asked.model_copy(update={"request": request}),
            [] if request.kind == "sign_in" else taint,
            wrote or (asked.begun and step.wrote),
        )
        self._recorder.record("tool_asked", request_kind=request.kind, source=request.source, **step.ids)
        if len(step.requests) > MAX_REQUESTS:
            self._refuse(step, "tool_error", f"The tool turned to the user more than {MAX_REQUESTS} times.")

    async def _claim(self, step: Step) -> None:
        """Put the intent on disk. From here on, cancelling the turn does not stop this step's task."""
        earlier = step.wrote  # an idempotent write may have been tried before a crash
        self._journal.claim(step)
        try:
            await self._keeper.claim(step)
        except StepRefused:
            self._journal.claim(step, earlier)
            raise

    def _results(
        self, step: Step, tool: Tool, outcome: Outcome, elapsed_ms: float
    ) -> tuple[ToolResult, ToolResult]:
        """What a tool gave, masked by role: for the host, and less its secrets."""
        value = mask(outcome.value, tool.masks, self._journal.inputs.user.roles)
        result = ToolResult(
            **step.ids,
            args=step.args or {},
            success=outcome.code is None,
            result=value,
            error=outcome.error,
            error_code=outcome.code,
            retry_after=outcome.retry_after,
            attempts=outcome.attempts,
            elapsed_ms=elapsed_ms,
            display=tool.display,
            citations=self._citations(step, tool, value) if tool.citations and outcome.code is None else [],
        )
        if outcome.fits and tool.untrusted:
            declared = {"untrusted_fields": list(tool.untrusted), "handle": handle(self._journal, step.id)}
            result = result.model_copy(update=declared)
        if lookalikes := placeholders_in([concealed(result).result, outcome.error]):
            self._privacy.vault.avoid(lookalikes)
            self._journal.saw_lookalikes(lookalikes)
        return self._privacy.for_host(result), self._privacy.with_handles(result)

    def _citations(self, step: Step, tool: Tool, value: Any) -> list[Citation]:
        try:
            declared = tool.citations(copied(value)) if callable(tool.citations) else tool.citations
            fields = [{"title": c} if isinstance(c, str) else c for c in normalise(list(declared))[0]]
            return [Citation(**{**c, "step_id": step.id}) for c in self._privacy.vault.strip_secrets(fields)]
        except Exception as error:  # the tool itself worked
            self._recorder.fault("citations_failed", error, step_id=step.id)
            return []

    def _refuse(
        self,
        step: Step,
        code: ErrorCode,
        message: str,
        retry_after: float | None = None,
        mendable: bool = False,
    ) -> None:
        """End a step whose tool gave no answer, or was never called."""
        if step.asked and step.asked.begun:  # a source may hold the call open for the user's answer
            for source in self._config.registry.sources():
                if abandon := getattr(source, "abandon_call", None):
                    abandon(step.asked.state)
        if step.wrote:  # whatever stops it now, the attempt before a crash may have taken effect
            code, mendable = "outcome_unknown", False
        update = {"error": message, "error_code": code, "retry_after": retry_after}
        result = step.outcome().model_copy(update=update)
        self._journal.finish(step, result, self._privacy.stripped(result, *CONTENT), [], mendable)
        self._recorder.step_finished(step)


def within_limits(args: Mapping[str, Any]) -> Mapping[str, Any]:
    """Arguments from the host, once they are known to have lost nothing in becoming JSON. Raises `StepRefused`."""
    if len(text := as_json(args)) > MAX_ARGUMENT_CHARS or CUT_NOTE.search(text):
        limits = f"{MAX_ARGUMENT_CHARS:,} characters and {MAX_DEPTH} levels"
        raise StepRefused("invalid_args", f"the arguments must be JSON, within {limits}")
    return args


def _stops(earlier: Step, write: Step) -> bool:
    """Whether a write must not follow this step. One that the user approved does not depend on what they declined.

    It does depend on a step that had their approval or needed none, and whose request they then declined.
    """
    if earlier.was_turned_down:
        return True
    # Whoever approved the write did not answer for this one.
    if earlier.by and earlier.by != write.cleared_by:
        return not earlier.succeeded
    if write.is_settled and earlier.error_code in ("declined", "dependency_failed") and not earlier.mendable:
        return False
    return not earlier.succeeded
