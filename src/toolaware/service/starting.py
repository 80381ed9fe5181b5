"""A new message: it starts a turn, repeats an earlier one's id, or answers a pause in its conversation."""

import logging
import uuid
from collections.abc import Collection
from contextlib import suppress

from toolaware import conversations
from toolaware._support import event_loop
from toolaware._support.logs import log
from toolaware.dto import StoredMessage, TurnError, TurnResult
from toolaware.errors import ConfigError, EngineUnavailable, StoreUnavailable, UnknownTurn
from toolaware.service import admission, resuming, submitted
from toolaware.service.opening import Opening, TurnOptions
from toolaware.service.turns import Turns
from toolaware.turn.inputs import Refusal
from toolaware.turn.lease import Lease, LeaseLost
from toolaware.turn.state import Sink, TurnState

DUPLICATE = TurnError(code="duplicate_id", message="This correlation_id already names another request.")


async def start(
    turns: Turns, message: str, options: TurnOptions, sink: Sink | None = None, submit: bool = False
) -> TurnResult:
    """Run a turn, or with `submit` hand it to the engine and return it as `pending`."""
    await event_loop.pace(new_work=True)
    try:
        opening = Opening(turns.runtime, turns.agents, message, options)
    except Refusal as refusal:
        return _refused(str(uuid.uuid4()), refusal.error)
    if opening.named_by_caller and (earlier := await _reuse(turns, opening, sink, submit)):
        return earlier
    if (last := await opening.recall()) and last.pending:
        # If the pause has expired, this is a message like any other.
        with suppress(UnknownTurn, StoreUnavailable):
            if answered := await _answer_pause(turns, last, opening, sink, submit):
                return answered
            await opening.recall()
    state = opening.state(sink)
    try:
        if submit:
            return await _hand_over(turns, state)
        if opening.named_by_caller:
            await state.lease.commit()
    except LeaseLost:
        return await _reuse(turns, opening, sink, submit) or _refused(state.correlation_id, DUPLICATE)
    except StoreUnavailable:
        pass  # reads need no record, and a write will ask for it again
    admission.record_start(state)
    return await turns.run(state)


async def submit(turns: Turns, message: str, options: TurnOptions) -> str:
    """The id to poll. A refused id cannot carry its own refusal, so that gets a new one."""
    result = await start(turns, message, options, submit=True)
    if result.error and result.error.code in ("duplicate_id", "invalid_id"):
        try:
            opening = Opening(turns.runtime, turns.agents, message, {"user": options.get("user")})
        except Refusal:  # the user's own id is the invalid one, and nobody could poll
            raise ConfigError(result.error.message) from None
        opening.refusal = Refusal(result.error.code, result.error.message)
        result = await _hand_over(turns, opening.state())
    return result.correlation_id


async def _hand_over(turns: Turns, state: TurnState) -> TurnResult:
    try:
        return await submitted.submit(turns, state)
    except LeaseLost:
        raise
    except StoreUnavailable as error:
        raise EngineUnavailable(f"The turn could not be stored. {error}") from None


async def _reuse(turns: Turns, opening: Opening, sink: Sink | None, submit: bool) -> TurnResult | None:
    """What to answer if this id has been used before."""
    new, user = opening.record, opening.inputs.user
    with suppress(StoreUnavailable):
        if earlier := await turns.find(new.correlation_id):
            if (earlier.user_id, earlier.fingerprint) == (new.user_id, new.fingerprint):
                if submit and earlier.state == "queued":
                    await submitted.start_again(turns, earlier)
                with suppress(UnknownTurn):
                    if earlier.answers:
                        return await _approve(turns, earlier.answers, earlier.claims, opening, sink, submit)
                    if submit:
                        return await submitted.poll(turns, new.correlation_id, user)
                    return await submitted.follow(turns, new.correlation_id, user, sink)
            return _refused(new.correlation_id, DUPLICATE)
    return None


async def _answer_pause(
    turns: Turns, last: StoredMessage, opening: Opening, sink: Sink | None, submit: bool
) -> TurnResult | None:
    """In a stored conversation, a yes approves what was last asked. Anything else declines it."""
    user, agent, paused = opening.inputs.user, opening.inputs.agent, last.correlation_id
    if agent and not agent.active:  # it is refused as any message to that agent is, and answers nothing
        return None
    if not conversations.approves(opening.inputs.message):
        await resuming.drop(turns, paused, user)
        return None
    steps = tuple(step.id for step in last.pending)
    if opening.named_by_caller:
        # A retry must answer this question again, and not the next one that the turn asks.
        await turns.own(paused, user)
        try:
            await Lease(turns.runtime, opening.record).release(state="ended", answers=paused, claims=steps)
        except LeaseLost:
            return await _reuse(turns, opening, sink, submit) or _refused(
                opening.record.correlation_id, DUPLICATE
            )
    return await _approve(turns, paused, steps, opening, sink, submit)


async def _approve(
    turns: Turns, paused: str, steps: Collection[str], yes: Opening, sink: Sink | None, submit: bool
) -> TurnResult:
    user, said = yes.inputs.user, yes.inputs.message
    return await resuming.resume(
        turns, paused, user, steps, yes.deps, sink, said=said, model=yes.chosen, submit=submit
    )


def _refused(correlation_id: str, error: TurnError) -> TurnResult:
    """A refusal that has no audit, since its id cannot be stored or belongs to another turn."""
    log(logging.WARNING, "turn_refused", correlation_id=correlation_id, code=error.code)
    return TurnResult(correlation_id=correlation_id, status="blocked", reply=error.message, error=error)
