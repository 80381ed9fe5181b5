"""The user's answer to a paused turn. However often it arrives, and wherever, the turn goes on once."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from toolaware.dto import TurnResult, User
from toolaware.service import recall, submitted
from toolaware.service.stretch import recover_steps
from toolaware.service.turns import Turns
from toolaware.store import TurnRecord
from toolaware.turn.lease import LeaseLost
from toolaware.turn.outcomes import finish
from toolaware.turn.state import Sink, TurnState


async def resume(
    turns: Turns,
    correlation_id: str,
    user: User,
    approve: Collection[str],
    deps: Any = None,
    sink: Sink | None = None,
    *,
    said: str | None = None,
    model: str | None = None,
    submit: bool = False,
) -> TurnResult:
    """Go on with a paused turn, or wait for whoever already has. With `submit`, neither run it nor wait."""

    def is_free(record: TurnRecord) -> bool:
        # A process that died while it ran a resumed turn leaves it to the next resume.
        left = record.journal is not None and not record.submitted and turns.is_abandoned(record)
        return record.state == "paused" or left

    while not is_free(record := await turns.own(correlation_id, user)):
        if record.state == "ended" or submit:
            return await submitted.poll(turns, correlation_id, user)
        if (record := await submitted.wait(turns, correlation_id, user, sink)).state == "paused":
            return await recall.result_of(turns.runtime, record)  # a new question, which this did not answer
        if not is_free(record):
            return await submitted.follow(turns, correlation_id, user, None)
    state = await turns.reopen(record, user, deps, sink, model)
    approved = {step.id for step in state.journal.steps if step.approved}
    if record.state == "paused" and approve and set(approve) <= approved:  # an earlier question's answer
        return await recall.result_of(turns.runtime, record)
    _decide(state, approve, said)
    recover_steps(state, run_again=True)
    seen = 0
    if record.submitted and sink:
        async with turns.runtime.storage(correlation_id) as store:
            seen = len(await store.read_feed(correlation_id, 0))
    with suppress(LeaseLost):
        if submit or (record.submitted and turns.engine.durable):
            await submitted.hand_over(turns, state)
        else:
            await state.lease.commit(journal=state.sealed_journal(), result=None)
            return await turns.run(state)
    if submit:
        return await submitted.poll(turns, correlation_id, user)
    return await submitted.follow(turns, correlation_id, user, sink, seen)


async def drop(turns: Turns, correlation_id: str, user: User) -> None:
    """Decline all that a paused turn waits for, and end it with no model call."""
    record = await turns.own(correlation_id, user)
    if record.state == "paused":
        state = await turns.reopen(record, user)
        _decide(state, approve=())
        with suppress(LeaseLost):
            await turns.close(state, "degraded", None)


def _decide(state: TurnState, approve: Collection[str], said: str | None = None) -> None:
    """Only a step that the user was shown can be approved, and every other one that was shown is declined."""
    journal = state.journal
    if awaiting := [step for step in journal.steps if step.state == "awaiting"]:
        journal.stretch, journal.said = journal.stretch + 1, said
        approved = [step.id for step in awaiting if step.id in approve]
        state.record("turn_resumed", approved=approved, message=said, roles=list(state.inputs.user.roles))
    for step in awaiting:
        if step.id in approve:
            step.state, step.approved = "planned", True
        else:
            finish(state, step, "declined", "The user declined it.")
