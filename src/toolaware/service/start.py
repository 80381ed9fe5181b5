"""A new message: it starts a turn, repeats an earlier one's id, or answers a pause in its conversation."""

import logging
import uuid
from collections.abc import Collection
from contextlib import suppress

from toolaware._support import event_loop
from toolaware._support.logs import log
from toolaware.dto import StoredMessage, TurnError, TurnResult
from toolaware.errors import ConfigError, StoreUnavailable, UnknownTurn
from toolaware.inputs import Refusal
from toolaware.notices.answers import approves, declines
from toolaware.service import background, resume
from toolaware.service.lease import Lease, LeaseLost
from toolaware.service.request import Request, TurnOptions
from toolaware.service.turns import TurnService
from toolaware.turn.recorder import Sink

NOT_TAKEN = "Your answer could not be recorded, so it was not taken. Please send it again."
DUPLICATE = TurnError(code="duplicate_id", message="This correlation_id already names another request.")


async def start(
    turns: TurnService, message: str, options: TurnOptions, sink: Sink | None = None, submit: bool = False
) -> TurnResult:
    """Run a turn, or with `submit` hand it to the engine and return it as `pending`."""
    await event_loop.pace(new_work=True)
    try:
        request = Request(turns.config, message, options)
    except Refusal as refusal:
        return _refused(str(uuid.uuid4()), refusal.error)
    if request.named_by_caller and (earlier := await _reuse(turns, request, sink, submit)):
        return earlier
    await request.recognise_history(turns.replies)
    last = await request.load_conversation(turns.storage)
    try:
        if last and last.pending:
            with suppress(UnknownTurn):  # if the pause has expired, this is a message like any other
                if answered := await _answer_pause(turns, last, request, sink, submit):
                    return answered
                await request.load_conversation(turns.storage)
        lost = request.memoryless
    except StoreUnavailable:
        lost = True
    said = request.inputs.message
    if lost and (approves(said) or declines(said)):  # a model would answer as if it had been heard
        request.refusal = Refusal("store_unavailable", NOT_TAKEN)
    execution = turns.new(request, sink, submit)
    try:
        if submit:
            return await background.submit(turns, execution)
        if request.named_by_caller and not request.id_unchecked:
            await execution.lease.commit()
    except LeaseLost:
        return await _reuse(turns, request, sink, submit) or _refused(execution.correlation_id, DUPLICATE)
    except StoreUnavailable:
        pass  # reads need no record, and a write will ask for it again
    execution.flow.begin(request.record.fingerprint)
    return await turns.run(execution)


async def submit(turns: TurnService, message: str, options: TurnOptions) -> str:
    """The id to poll. A refused id cannot carry its own refusal, so that gets a new one."""
    result = await start(turns, message, options, submit=True)
    if result.error and result.error.code in ("duplicate_id", "invalid_id"):
        try:
            request = Request(turns.config, message, {"user": options.get("user")})
        except Refusal:  # the user's own id is the invalid one, and nobody could poll
            raise ConfigError(result.error.message) from None
        request.refusal = Refusal(result.error.code, result.error.message)
        result = await background.submit(turns, turns.new(request, submitted=True))
    return result.correlation_id


async def _reuse(turns: TurnService, request: Request, sink: Sink | None, submit: bool) -> TurnResult | None:
    """What to answer if this id has been used before."""
    new, user = request.record, request.inputs.user
    try:
        if (earlier := await turns.find(new.correlation_id, user)) is None:
            return None
        if (earlier.user_id, earlier.fingerprint) == (new.user_id, new.fingerprint):
            if submit and earlier.state == "queued":
                await background.start_again(turns, earlier)
            with suppress(UnknownTurn):
                if earlier.answers:
                    return await _approve(turns, earlier.answers, earlier.claims, request, sink, submit)
                if submit:
                    return await background.poll(turns, new.correlation_id, user)
                return await background.follow(turns, new.correlation_id, user, sink)
    except StoreUnavailable:
        request.id_unchecked = True
        return None
    return _refused(new.correlation_id, DUPLICATE)


async def _answer_pause(
    turns: TurnService, last: StoredMessage, request: Request, sink: Sink | None, submit: bool
) -> TurnResult | None:
    """In a stored conversation, a yes approves what was last asked. Anything else declines it."""
    user, agent, paused = request.inputs.user, request.inputs.agent, last.correlation_id
    if agent and not agent.active:  # it is refused as any message to that agent is, and answers nothing
        return None
    if not approves(request.inputs.message):
        await resume.drop(turns, paused, user, is_a_no=declines(request.inputs.message))
        return None
    steps = tuple(step.id for step in last.pending)
    if request.named_by_caller:
        # A retry must answer this question again, and not the next one that the turn asks.
        await turns.own(paused, user)
        try:
            await Lease(turns.storage, request.record).release(state="ended", answers=paused, claims=steps)
        except LeaseLost:
            return await _reuse(turns, request, sink, submit) or _refused(
                request.record.correlation_id, DUPLICATE
            )
    return await _approve(turns, paused, steps, request, sink, submit)


async def _approve(
    turns: TurnService, paused: str, steps: Collection[str], yes: Request, sink: Sink | None, submit: bool
) -> TurnResult:
    user, said = yes.inputs.user, yes.inputs.message
    return await resume.resume(
        turns, paused, user, steps, yes.deps, sink, said=said, model=yes.model, submit=submit
    )


def _refused(correlation_id: str, error: TurnError) -> TurnResult:
    """A refusal that has no audit, since its id cannot be stored or belongs to another turn."""
    log(logging.WARNING, "turn_refused", correlation_id=correlation_id, code=error.code)
    return TurnResult(correlation_id=correlation_id, status="blocked", reply=error.message, error=error)
