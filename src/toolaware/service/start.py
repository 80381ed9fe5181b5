"""A new message: it starts a turn, repeats an earlier one's id, or answers a pause in its conversation."""

import logging
import uuid
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from toolaware._support import event_loop
from toolaware._support.json_values import as_json
from toolaware._support.logs import log
from toolaware.dto import Item, TurnError, TurnResult, User
from toolaware.errors import ConfigError, StoreUnavailable, Undecryptable, UnknownTurn
from toolaware.inputs import Refusal
from toolaware.notices.answers import approves, declines
from toolaware.service import background, patience, resume, typed
from toolaware.service.inboxes import FOR_A_ROLE
from toolaware.service.lease import DECLINE, Lease, LeaseLost, begun
from toolaware.service.request import Request, TurnOptions, place_of
from toolaware.service.turns import LIVE, TurnService
from toolaware.turn.journal import Answer
from toolaware.turn.recorder import Sink

NEITHER = "The user's message is neither a plain yes nor a no to the calls that wait. If they want one, call it again."


async def start(
    turns: TurnService, message: str, options: TurnOptions, sink: Sink | None = None, submit: bool = False
) -> TurnResult:
    """Run a turn, or with `submit` hand it to the engine and return it as `pending`."""
    with patience.timed(turns.config.settings.timeout):
        await event_loop.pace(new_work=True)
        try:
            request = await Request.read(turns.config, message, options)
        except Refusal as refusal:
            result = _refused(turns, str(uuid.uuid4()), options.get("user"), refusal)
        else:
            result = await _start(turns, request, sink, submit)
        if result.status == "blocked" and not (isinstance(message, str) and approves(message)):
            await turns.interruptions.add(place_of(options))
        return result


async def _start(turns: TurnService, request: Request, sink: Sink | None, submit: bool) -> TurnResult:
    if request.named_by_caller and (earlier := await _reuse(turns, request, sink, submit)):
        return earlier
    await request.recognise_history(turns.replies)
    await request.load_conversation(turns.storage)
    if request.unended and await _end_crashed_turn(turns, request.unended, request):
        await request.load_conversation(turns.storage)
    try:
        if answered := await _answer_pause(turns, request, sink, submit):
            return answered
        is_blind = request.memoryless
    except StoreUnavailable:
        is_blind = True  # a request may wait
    said = request.inputs.message
    if is_blind and (approves(said) or declines(said)):
        request.refusal = Refusal("store_unavailable")  # a model would answer as if it had been heard
    execution = turns.new(request, sink, submit)
    if request.passes_over:
        execution.flow.on_admitted = partial(_lapse, turns, request.passes_over, request.inputs.user)
    try:
        if submit:
            return await background.submit(turns, execution, request.faults)
        if request.named_by_caller and not request.id_unchecked:
            await execution.lease.commit()
    except LeaseLost:
        return await _reuse(turns, request, sink, submit) or _duplicate(turns, request)
    except StoreUnavailable:
        pass  # reads need no record, and a write will ask for it again
    if is_blind and not request.refusal:
        turns.interruptions.expect((request.inputs.user.id, request.inputs.conversation_id))
    execution.flow.begin(request.record.fingerprint, request.faults)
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
                if earlier.answers and earlier.claims:  # with none, it had the request shown again
                    answer = _typed(earlier.claims, request.inputs.message)
                    return await _resume(turns, earlier.answers, answer, request, sink, submit)
                name = earlier.answers or new.correlation_id
                if submit:
                    return await background.poll(turns, name, user)
                return await _told(turns, request, await background.follow(turns, name, user, sink))
    except StoreUnavailable:
        request.id_unchecked = True
        return None
    return _duplicate(turns, request)


async def _end_crashed_turn(turns: TurnService, correlation_id: str, request: Request) -> bool:
    """If its process died, end it, which tells the conversation what may have happened. Says whether it did.

    While it may still be running, the model is told of its writes in a note.
    """
    with suppress(UnknownTurn, StoreUnavailable, Undecryptable):
        record = await turns.own(correlation_id, request.inputs.user)
        is_answered = record.journal and not record.submitted and approves(request.inputs.message)
        if record.state not in LIVE or is_answered:  # a further yes takes it up again
            return False
        if turns.is_abandoned(record):
            return (await background.poll(turns, correlation_id, request.inputs.user)).status != "pending"
        if tools := list(begun(record).values()):
            text = f"An earlier request has not ended. It began {as_json(tools)}, whose outcome is unknown so far."
            request.notes.append(Item(kind="note", text=text))
    return False


async def _answer_pause(
    turns: TurnService, request: Request, sink: Sink | None, submit: bool
) -> TurnResult | None:
    """The paused turn's result, if the message takes that up again. `None` if it is to be a turn of its own."""
    user, agent, said = request.inputs.user, request.inputs.agent, request.inputs.message
    if request.refusal or request.memoryless or (agent and not agent.active):
        return None
    if (heard := await typed.hear(turns, request)) is None:
        return None
    paused, steps = heard.question.correlation_id, tuple(heard.question.steps)
    if heard.meaning == "no" and not request.inputs.attachments:
        # A tool that asked hears the no, and the turn goes on.
        steps = tuple(DECLINE + name for name in await _questions_of_tools(turns, paused, user))
    if heard.meaning == "neither" or (heard.meaning == "no" and (request.inputs.attachments or not steps)):
        await _move_on(turns, heard, request)
        return None
    if heard.meaning == "again":
        steps = ()
    if request.named_by_caller:
        # A retry must answer this question again, and not the next one that the turn asks.
        try:
            await Lease(turns.storage, request.record).release(state="ended", answers=paused, claims=steps)
        except LeaseLost:
            return await _reuse(turns, request, sink, submit) or _duplicate(turns, request)
    answer = _typed(steps, said)._replace(stretch=heard.question.stretch)
    if heard.meaning == "again":
        answer = answer._replace(instead="again")
    return await _resume(turns, paused, answer, request, sink, submit)


async def _move_on(turns: TurnService, heard: typed.Heard, request: Request) -> None:
    """A no declines. After anything else the request waits on, and in a stored conversation it is about to lapse."""
    paused, is_stored = heard.question.correlation_id, request.inputs.conversation_id is not None
    if heard.meaning == "no":
        await resume.drop(turns, paused, request.inputs.user, Answer())
        await request.load_conversation(turns.storage)
        if not is_stored:  # the host's history says that they wait
            request.notes.append(Item(kind="note", text="The user has declined the calls that waited."))
    elif heard.record.state == "paused" and FOR_A_ROLE not in heard.record.claims:
        await turns.interruptions.mark(heard.record)
        request.notes.append(Item(kind="note", text=NEITHER))
        request.passes_over = paused if is_stored else None


async def _lapse(turns: TurnService, paused: str, user: User) -> None:
    """Only a message that is let in ends a request: after a refusal, the user still takes it to be open."""
    with suppress(StoreUnavailable, UnknownTurn):
        await resume.drop(turns, paused, user, Answer(instead="neither"))


async def _questions_of_tools(turns: TurnService, correlation_id: str, user: User) -> list[str]:
    """The ids of the requests that the turn waits for, unless all are to sign in."""
    record = await turns.own(correlation_id, user)
    pending = (await turns.result_of(record)).pending if record.state == "paused" else []
    requests = {step.request.id: step.request.kind for step in pending if step.request}
    return [] if set(requests.values()) == {"sign_in"} else list(requests)


def _typed(steps: Collection[str], said: str) -> Answer:
    noes = {step.removeprefix(DECLINE): None for step in steps if step.startswith(DECLINE)}
    return Answer(said=said, answers=noes) if noes else Answer(steps, said=said)


async def _resume(
    turns: TurnService, paused: str, answer: Answer, yes: Request, sink: Sink | None, submit: bool
) -> TurnResult:
    user = yes.inputs.user
    try:
        result = await resume.resume(
            turns, paused, user, answer, yes.deps, sink, model=yes.model, submit=submit
        )
        return await _told(turns, yes, result)
    except StoreUnavailable:  # a commit that got no answer may have landed
        message = turns.config.notices.words(user.locale).say("failure.answer_unknown")
        return TurnResult(
            correlation_id=paused,
            conversation_id=yes.inputs.conversation_id,
            status="failed",
            reply=message,
            error=TurnError(code="store_unavailable", message=message),
        )


async def _told(turns: TurnService, request: Request, result: TurnResult) -> TurnResult:
    """An earlier turn's end may be told again after a newer request, and the conversation does not show that."""
    inputs = request.inputs
    if result.status not in ("needs_approval", "pending") and (inputs.conversation_id or not result.messages):
        await turns.interruptions.add((inputs.user.id, inputs.conversation_id))
    return result


def _duplicate(turns: TurnService, request: Request) -> TurnResult:
    return _refused(turns, request.record.correlation_id, request.inputs.user, Refusal("duplicate_id"))


def _refused(turns: TurnService, correlation_id: str, user: object, refusal: Refusal) -> TurnResult:
    """A refusal that has no audit, since its id cannot be stored or belongs to another turn."""
    error = turns.config.notices.words(getattr(user, "locale", None)).refusal(refusal)
    log(logging.WARNING, "turn_refused", correlation_id=correlation_id, code=error.code)
    return TurnResult(correlation_id=correlation_id, status="blocked", reply=error.message, error=error)
