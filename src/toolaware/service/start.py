"""A new message: it starts a turn, repeats an earlier one's id, or answers a pause in its conversation."""

import logging
import uuid
from collections.abc import Collection
from contextlib import suppress

from toolaware._support import event_loop
from toolaware._support.json_values import as_json
from toolaware._support.logs import log
from toolaware.dto import Item, TurnResult, User
from toolaware.errors import ConfigError, StoreUnavailable, Undecryptable, UnknownTurn
from toolaware.inputs import Refusal
from toolaware.notices.answers import approves, declines
from toolaware.service import background, patience, resume
from toolaware.service.known_replies import Question
from toolaware.service.lease import DECLINE, Lease, LeaseLost
from toolaware.service.request import Request, TurnOptions
from toolaware.service.turns import LIVE, TurnService
from toolaware.turn.journal import Answer
from toolaware.turn.recorder import Sink


async def start(
    turns: TurnService, message: str, options: TurnOptions, sink: Sink | None = None, submit: bool = False
) -> TurnResult:
    """Run a turn, or with `submit` hand it to the engine and return it as `pending`."""
    with patience.timed(turns.config.settings.timeout):
        return await _start(turns, message, options, sink, submit)


async def _start(
    turns: TurnService, message: str, options: TurnOptions, sink: Sink | None, submit: bool
) -> TurnResult:
    await event_loop.pace(new_work=True)
    try:
        request = await Request.read(turns.config, message, options)
    except Refusal as refusal:
        return _refused(turns, str(uuid.uuid4()), options.get("user"), refusal)
    if request.named_by_caller and (earlier := await _reuse(turns, request, sink, submit)):
        return earlier
    questions = await request.recognise_history(turns.replies)
    last = await request.load_conversation(turns.storage)
    if request.unended and await _end_crashed_turn(turns, request.unended, request):
        last = await request.load_conversation(turns.storage)
    if last:
        questions = (
            [Question(last.correlation_id, [step.id for step in last.pending])] if last.pending else []
        )
    try:
        if questions and (answered := await _answer_pause(turns, questions, request, sink, submit)):
            return answered
        lost = request.memoryless
    except StoreUnavailable:
        lost = True
    said = request.inputs.message
    if lost and (approves(said) or declines(said)):  # a model would answer as if it had been heard
        request.refusal = Refusal("store_unavailable")
    execution = turns.new(request, sink, submit)
    try:
        if submit:
            return await background.submit(turns, execution, request.faults)
        if request.named_by_caller and not request.id_unchecked:
            await execution.lease.commit()
    except LeaseLost:
        return await _reuse(turns, request, sink, submit) or _duplicate(turns, request)
    except StoreUnavailable:
        pass  # reads need no record, and a write will ask for it again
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
                if earlier.answers:
                    return await _approve(turns, earlier.answers, earlier.claims, request, sink, submit)
                if submit:
                    return await background.poll(turns, new.correlation_id, user)
                return await background.follow(turns, new.correlation_id, user, sink)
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
        if tools := [claim.partition(":")[2] for claim in record.claims if not claim.startswith(DECLINE)]:
            text = f"An earlier request has not ended. It began {as_json(tools)}, whose outcome is unknown so far."
            request.notes.append(Item(kind="note", text=text))
    return False


async def _answer_pause(
    turns: TurnService, questions: list[Question], request: Request, sink: Sink | None, submit: bool
) -> TurnResult | None:
    """A yes approves what was last asked, and a no declines it. In a stored conversation, so does anything else."""
    user, agent, said = request.inputs.user, request.inputs.agent, request.inputs.message
    if request.refusal or (
        agent and not agent.active
    ):  # it is refused as any such message is, and answers nothing
        return None
    if (question := await _open_question(turns, questions, request)) is None:
        return None
    paused, steps = question.correlation_id, tuple(question.steps)
    if (
        declines(said)
        and not request.inputs.attachments
        and (asked := await _questions_of_tools(turns, paused, user))
    ):
        steps = tuple(
            DECLINE + request_id for request_id in asked
        )  # the tool hears the no, and the turn goes on
    elif request.inputs.attachments or not approves(said):  # a yes would leave them unread
        if request.inputs.conversation_id or declines(said):
            await resume.drop(turns, paused, user, is_a_no=declines(said))
            await request.load_conversation(turns.storage)
        if declines(said) and not request.inputs.conversation_id:  # the host's history says that they wait
            request.notes.append(Item(kind="note", text="The user has declined the calls that waited."))
        return None
    if request.named_by_caller:
        # A retry must answer this question again, and not the next one that the turn asks.
        try:
            await Lease(turns.storage, request.record).release(state="ended", answers=paused, claims=steps)
        except LeaseLost:
            return await _reuse(turns, request, sink, submit) or _duplicate(turns, request)
    return await _approve(turns, paused, steps, request, sink, submit)


async def _questions_of_tools(turns: TurnService, correlation_id: str, user: User) -> list[str]:
    """The ids of the requests that the turn waits for, unless all are to sign in."""
    record = await turns.own(correlation_id, user)
    pending = (await turns.result_of(record)).pending if record.state == "paused" else []
    requests = {step.request.id: step.request.kind for step in pending if step.request}
    return [] if set(requests.values()) == {"sign_in"} else list(requests)


async def _open_question(turns: TurnService, questions: list[Question], request: Request) -> Question | None:
    """The one of these that can be answered. If there is none because it has lapsed, the turn will say so."""
    found, lapsed = [], None
    for question in questions:
        try:
            record = await turns.own(question.correlation_id, request.inputs.user)
            if record.state == "paused":
                if [step.id for step in (await turns.result_of(record)).pending] == question.steps:
                    found.append(question)
            elif request.inputs.conversation_id or record.state != "ended":
                found.append(question)
        except UnknownTurn:
            lapsed = "approval_expired"
        except Undecryptable:
            lapsed = "approval_unreadable"
    if lapsed and not found and (len(questions) == 1 or approves(request.inputs.message)):
        request.faults.append(lapsed)
    return found[0] if len(found) == 1 else None


async def _approve(
    turns: TurnService, paused: str, steps: Collection[str], yes: Request, sink: Sink | None, submit: bool
) -> TurnResult:
    user, said = yes.inputs.user, yes.inputs.message
    noes = {step.removeprefix(DECLINE): None for step in steps if step.startswith(DECLINE)}
    answer = Answer(said=said, answers=noes) if noes else Answer(steps, said=said)
    return await resume.resume(turns, paused, user, answer, yes.deps, sink, model=yes.model, submit=submit)


def _duplicate(turns: TurnService, request: Request) -> TurnResult:
    return _refused(turns, request.record.correlation_id, request.inputs.user, Refusal("duplicate_id"))


def _refused(turns: TurnService, correlation_id: str, user: object, refusal: Refusal) -> TurnResult:
    """A refusal that has no audit, since its id cannot be stored or belongs to another turn."""
    error = turns.config.notices.words(getattr(user, "locale", None)).refusal(refusal)
    log(logging.WARNING, "turn_refused", correlation_id=correlation_id, code=error.code)
    return TurnResult(correlation_id=correlation_id, status="blocked", reply=error.message, error=error)
