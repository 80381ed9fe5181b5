"""The only road from a plan to a tool: order, guards, approval and the claim, whichever runner is in use."""

import asyncio
import time
from copy import deepcopy
from typing import Any

from toolaware._support import event_loop
from toolaware._support.json_values import cut
from toolaware.audit import describe
from toolaware.dto import ErrorCode, ToolPlan, ToolResult
from toolaware.errors import LOUD, StoreUnavailable
from toolaware.guards import PermissionGate
from toolaware.tools.tool import Tool
from toolaware.turn import trust
from toolaware.turn.invoke import Invocation, Outcome
from toolaware.turn.journal import Step
from toolaware.turn.outcomes import conclude, finish, for_phases, repeat
from toolaware.turn.plans import Plans
from toolaware.turn.references import BadReference, Unfilled, fill, references
from toolaware.turn.state import TurnState
from toolaware.turn.toolbox import Toolbox

DENIED = "This tool does not exist, or may not be used here."


class Pause(BaseException):
    """A step waits for approval. It is no `Exception`, so that it passes through any runner."""


class _Refused(Exception):
    def __init__(self, code: ErrorCode, message: str, retry_after: float | None = None) -> None:
        self.code, self.message, self.retry_after = code, message, retry_after


class Steps:
    def __init__(self, state: TurnState, toolbox: Toolbox, plans: Plans) -> None:
        self._state, self._toolbox, self._plans = state, toolbox, plans
        self._journal = state.journal
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(state.runtime.settings.max_parallel_tools)
        self._open = True

    @property
    def _gate(self) -> PermissionGate:
        assert self._state.runtime.gate, "with no gate, no tool is callable"
        return self._state.runtime.gate

    async def accept(self, plan: ToolPlan) -> ToolPlan:
        plan, held = await self._plans.accept(plan)
        for step in self._journal.steps:
            if step.id in held:
                finish(self._state, step, "not_run", held[step.id])
        self._open = True
        return plan

    async def call(self, step_id: str) -> ToolResult:
        step = next((step for step in self._journal.steps if step.id == step_id), None)
        if step is None:
            name = cut(str(step_id), 100)
            self._state.verdict("plan", False, step_id=name)
            return ToolResult(
                step_id=name, tool_id="", error="The plan has no such step.", error_code="denied"
            )
        if step.state == "planned" and step.id not in self._tasks and self._open:
            self._tasks[step.id] = event_loop.detach(self._run(step))
        if step.id in self._tasks:
            await asyncio.shield(self._tasks[step.id])
        if step.state != "done" and self.awaiting():
            raise Pause
        return for_phases(self._state, step)

    def awaiting(self) -> list[Step]:
        return [step for step in self._journal.steps if step.state == "awaiting"]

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
            if step.state != "done":
                finish(self._state, step, code, message)

    async def look_ahead(self) -> None:
        """At a pause, ask at once about every later step whose arguments are already known."""
        for step in self._journal.steps:
            failed_before = any(s.state == "done" and not s.succeeded for s in self._before(step))
            if step.state == "planned" and not step.approved and not failed_before:
                try:
                    tool = await self._permitted(step)
                    await self._vet(step, tool)
                    if not self._repeats_a_write(step):
                        self._needs_approval(step, tool)
                except _Refused:
                    step.args = None

    async def _run(self, step: Step) -> None:
        state = self._state
        try:
            tool = await self._permitted(step)
            if not await self._wait_for_earlier(step, tool):
                return
            await self._vet(step, tool)
            if self._repeats_a_write(step) or self._needs_approval(step, tool):
                return
            async with self._slots:
                await self._admit(step, tool)
                await self._invoke(step, tool)
        except _Refused as refusal:
            finish(state, step, refusal.code, refusal.message, refusal.retry_after)

    async def _permitted(self, step: Step) -> Tool:
        state, name, ids = self._state, step.plan.tool_id, _ids(step)
        if not state.verdict("step_limit", state.runtime.step_limiter.allows(int(step.id[1:])), **ids):
            raise _Refused("step_limit", f"A turn may take {state.runtime.step_limiter.max_steps} steps.")
        tool = await self._toolbox.get(name)
        reason = None if tool else self._toolbox.access.refusal(name) or "no such tool is enabled"
        state.verdict("permission", tool is not None, reason=reason, **ids)
        if tool is None:
            raise _Refused("denied", DENIED)
        return tool

    def _before(self, step: Step) -> list[Step]:
        return [s for s in self._journal.steps[: int(step.id[1:]) - 1] if s.round == step.round]

    def _sources(self, step: Step) -> set[str]:
        return {reference.source for reference in references(step.plan.args, self._plans.sources())}

    async def _wait_for_earlier(self, step: Step, tool: Tool) -> bool:
        """A write waits for all steps before it; a read, for writes and its sources. False if one has paused."""
        sources, tools = self._sources(step), await self._toolbox.open()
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
            if self.awaiting() and any(other.state != "done" for other in earlier):
                return False
        if not tool.read_only:
            if failed := next((other for other in earlier if not other.succeeded), None):
                raise _Refused("dependency_failed", f"Step {failed.id} before it did not succeed.")
            if any(other.outcome().error_code == "outcome_unknown" for other in self._journal.steps):
                raise _Refused("dependency_failed", "The outcome of an earlier write is unknown.")
        return True

    async def _vet(self, step: Step, tool: Tool) -> None:
        """Fill in the arguments, and judge exactly those. Approved ones are judged again, never filled again."""
        state, ids = self._state, _ids(step)
        step.args = step.args if step.approved and step.args is not None else self._fill(step, tool)
        problems = self._problems(step, tool)
        if not state.verdict("arguments", not problems, problems=problems, **ids):
            raise _Refused("invalid_args", "; ".join(problems))
        try:
            async with asyncio.timeout(max(state.work_deadline - time.monotonic(), 1.0)):
                passed = await self._check(step, tool)
            crash = None
        except LOUD:
            raise
        except Exception as error:
            passed, crash = False, describe(error)
        if not state.verdict("check", passed, error=crash, **ids):
            raise _Refused("denied", DENIED)

    def _problems(self, step: Step, tool: Tool) -> list[str]:
        return [cut(problem.message, 300) for problem in self._toolbox.problems(tool, step.args or {})]

    async def _check(self, step: Step, tool: Tool) -> bool:
        inputs = self._state.inputs
        return await self._gate.passes_check(inputs.user, inputs.agent, tool, deepcopy(step.args or {}))

    def _fill(self, step: Step, tool: Tool) -> dict[str, Any]:
        results = {f"prev.{result.step_id}": result for result in self._state.inputs.recalled.results}
        results |= {other.id: other.outcome() for other in self._journal.steps[: int(step.id[1:]) - 1]}
        try:
            found = list(references(step.plan.args, self._plans.sources()))
            for reference in found:
                if reference.source not in results:
                    raise BadReference(f"{reference} must refer to an earlier step")
                if not results[reference.source].success:
                    raise Unfilled(f"There is nothing at {reference}: that step did not succeed.")
            args = fill(step.plan.args, {name: result.result for name, result in results.items()})
        except Unfilled as error:
            raise _Refused("dependency_failed", str(error)) from None
        except BadReference as error:
            raise _Refused("invalid_args", str(error)) from None
        return tool.tidy(deepcopy(args)) if found else args

    def _repeats_a_write(self, step: Step) -> bool:
        """A later round that plans the same write again gets the first one's outcome, or its refusal."""
        for other in self._journal.steps:
            same = other.plan.tool_id == step.plan.tool_id and other.args == step.args
            if (
                same
                and other.round < step.round
                and (other.wrote or other.outcome().error_code == "declined")
            ):
                self._state.verdict("repeated_write", False, first=other.id, **_ids(step))
                repeat(self._state, step, other)
                return True
        return False

    def _needs_approval(self, step: Step, tool: Tool) -> bool:
        reason = trust.reason_to_pause(
            self._gate, tool, step, trust.referenced(self._journal, self._sources(step))
        )
        verdict = "allow" if reason is None else "approved" if step.approved else "pause"
        self._state.record("guard", guard="approval", verdict=verdict, reason=reason, **_ids(step))
        if verdict == "pause":
            step.state, step.reason = "awaiting", reason or ""
        return verdict == "pause"

    async def _admit(self, step: Step, tool: Tool) -> None:
        state = self._state
        if time.monotonic() >= state.work_deadline:
            raise _Refused("timeout", "The turn ran out of time before this step.")
        wait = await state.runtime.rate_limiter.admit(state.inputs.user, state.inputs.agent, tool.name)
        if not state.verdict("rate_limit", wait is None, retry_after=wait, **_ids(step)):
            raise _Refused("rate_limited", f"Too many calls. Try again in {wait:.0f} s.", wait)

    async def _invoke(self, step: Step, tool: Tool) -> None:
        state, ids, args = self._state, _ids(step), step.args or {}
        step.state, step.idempotent = "running", tool.idempotent
        state.record("tool_started", args=args, read_only=tool.read_only, **ids)
        if not tool.read_only:
            await self._claim(step)
        state.emit("tool_started", args=deepcopy(args), **ids)
        started = time.monotonic()
        with state.span("tool", tool.name, step_id=step.id, input=args) as facts:
            outcome = await self._outcome(step, tool)
            elapsed_ms = (time.monotonic() - started) * 1000
            if outcome.from_tool:
                in_references = trust.referenced(self._journal, self._sources(step))
                step.taint = trust.taint_of_output(self._gate, tool, step, in_references)
            await conclude(state, step, tool, outcome, elapsed_ms)
            facts.update(error_code=outcome.code, output=step.outcome().result)
        await state.checkpoint()

    async def _outcome(self, step: Step, tool: Tool) -> Outcome:
        return await Invocation(self._state, tool, step.id, step.args or {}).run()

    async def _claim(self, step: Step) -> None:
        """Put the intent on disk. From here on, cancelling the turn does not stop this step's task."""
        state = self._state
        earlier, step.wrote = step.wrote, True  # an idempotent write may have been tried before a crash
        try:
            await state.flush_audit()
            claims = (*state.lease.record.claims, f"{step.id}:{step.plan.tool_id}")
            await state.checkpoint(required=True, claims=claims)
        except StoreUnavailable:
            step.wrote = earlier
            raise _Refused("store_unavailable", "It could not be recorded, so it did not run.") from None
        if state.stopping or state.lease.record.cancel_requested:
            step.wrote = earlier
            raise _Refused("cancelled", "The turn was cancelled.")


def _ids(step: Step) -> dict[str, str]:
    return {"step_id": step.id, "tool_id": step.plan.tool_id}
