"""One stretch of a turn in this process: from its start or a resume, to its end or a pause."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from toolaware._support import event_loop
from toolaware.audit import describe
from toolaware.dto import Status, TurnError, TurnResult
from toolaware.errors import LOUD, StoreUnavailable, innermost
from toolaware.flow import flow
from toolaware.phases.supervisor import Phases, Supervisor
from toolaware.service import admission, ending, recall
from toolaware.service.feed import Feed
from toolaware.turn import notices
from toolaware.turn.inputs import Refusal
from toolaware.turn.outcomes import finish
from toolaware.turn.state import TurnState
from toolaware.turn.steps import Pause
from toolaware.turn.turn import Turn

T = TypeVar("T")

CANCELLED = TurnError(code="cancelled", message="This request was cancelled.")


class Stretch:
    """`hand_back` is for a durable engine's worker: stopped from outside, it leaves the turn to the next one."""

    def __init__(self, state: TurnState, phases: Phases, hand_back: bool = False) -> None:
        self._state, self._phases, self._hand_back = state, phases, hand_back
        self._turn = Turn(state)
        self._feed = Feed(state) if state.lease.record.submitted and state.lease.record.journal else None

    async def run(self, prepare: Callable[[], Awaitable[None]]) -> TurnResult:
        """Run it in the current task. Cancelling that task ends the turn, and its result is still returned."""
        state, inputs = self._state, self._state.inputs
        task, loop = asyncio.current_task(), asyncio.get_running_loop()

        def stop() -> None:
            if task and not state.stopping:
                state.stopping = True
                task.cancel()

        def stop_from_any_thread() -> None:
            loop.call_soon_threadsafe(stop)

        state.lease.on_stop = stop_from_any_thread
        # The host's own lines in a tool get the id too.
        if contextvars := sys.modules.get("structlog.contextvars"):
            contextvars.bind_contextvars(correlation_id=state.correlation_id)
        with state.span("turn", inputs.agent.id if inputs.agent else "", input=inputs.message) as facts:
            status, error, raised = await self._advance(prepare)
            state.stopping = True
            result = await uninterrupted(self.end(status, error))
            facts.update(
                status=result.status, error_code=result.error and result.error.code, output=result.reply
            )
        if raised:
            raise raised
        return result

    async def _advance(
        self, prepare: Callable[[], Awaitable[None]]
    ) -> tuple[Status | None, TurnError | None, Exception | None]:
        state = self._state
        try:
            if state.lease.record.cancel_requested:
                return "cancelled", CANCELLED, None
            await prepare()
            if not state.journal.admitted:
                await admission.admit(state)
            await self._turn._toolbox.open()
            await flow(Supervisor(self._phases, self._turn))
        except Pause:
            return "needs_approval", None, None
        except Refusal as refusal:
            return "blocked", refusal.error, None
        except asyncio.CancelledError:
            return "cancelled", CANCELLED, None
        except Exception as raised:
            error = innermost(raised)
            loud = error if isinstance(error, LOUD) else None
            code = notices.code_of(error, otherwise="config_error" if loud else "composer_failed")
            state.record("fault", code=code, error=describe(error))
            return "failed", notices.failure(code, getattr(error, "retry_after", None)), loud
        return None, None, None

    async def end(self, status: Status | None, error: TurnError | None) -> TurnResult:
        """Wait for a write that has begun, close every open step, and store the outcome."""
        state, steps, lease = self._state, self._turn._steps, self._state.lease
        await steps.settle(cancel=True)
        leaving = lease.lost or (
            status == "cancelled" and self._hand_back and not lease.record.cancel_requested
        )
        if leaving:
            return await self._leave()
        if status != "needs_approval":
            steps.close("cancelled" if status == "cancelled" else "not_run", "The turn ended before it.")
        result = await ending.remember(self._turn, ending.conclude(self._turn, status, error))
        if self._feed:
            await self._feed.close()
        await ending.keep(state, result)
        lease.let_go()
        return result

    async def _leave(self) -> TurnResult:
        """The turn goes on elsewhere, so nothing is ended here."""
        state = self._state
        if self._feed:
            await self._feed.close()
        state.closed = True
        if not state.lease.lost:
            await state.flush_audit()
            with suppress(StoreUnavailable):
                await state.lease.release(state="queued", journal=state.sealed_journal())
        state.lease.let_go()
        return recall.pending(state.lease.record)


def recover_steps(state: TurnState, *, run_again: bool) -> None:
    """After a crash, a write that had been claimed may or may not have happened; a read can just be redone."""
    for step in state.journal.steps:
        if step.state == "running" and step.wrote and not (step.idempotent and run_again):
            finish(state, step, "outcome_unknown", "The process that ran it stopped before it answered.")
        elif step.state == "running":
            step.state = "planned"
        elif run_again and step.outcome().error_code == "cancelled":  # its worker was stopping, not its user
            step.state, step.result, step.stripped = "planned", None, None


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Finish `work` whatever cancels the caller meanwhile."""
    task = event_loop.detach(work)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()
