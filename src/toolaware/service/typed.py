"""What a new message means for a request that waits: a yes answers only the last thing that was said."""

import re
from typing import Literal, NamedTuple

from toolaware.dto import Message
from toolaware.errors import StoreUnavailable, Undecryptable, UnknownTurn
from toolaware.notices.answers import approves, declines
from toolaware.service.inboxes import FOR_A_ROLE
from toolaware.service.interruptions import INTERRUPTED, waiting_in
from toolaware.service.known_replies import Question
from toolaware.service.request import Request
from toolaware.service.turns import TurnService
from toolaware.store import TurnRecord
from toolaware.turn.journal import WAITS_FOR_A_ROLE

_ASKS = re.compile(r"[?？](?![\w=/&%])")  # and is no part of an address


class Heard(NamedTuple):
    """A `yes` approves the question, and one that may have meant something else has it shown `again`."""

    meaning: Literal["yes", "again", "no", "neither"]
    question: Question
    record: TurnRecord


async def hear(turns: TurnService, request: Request) -> Heard | None:
    """`None` if the message answers no request. If that is because one is gone, the turn will say so."""
    inputs = request.inputs
    is_yes = not inputs.attachments and approves(inputs.message)  # a yes would leave them unread
    is_no = not is_yes and declines(inputs.message)
    place = inputs.user.id, inputs.conversation_id
    await (turns.interruptions.settle if is_yes else turns.interruptions.save)(place)
    question = request.question
    if (is_yes or is_no) and not (question and question.is_last):
        question = await _further_back(turns, request)
    elif question and not question.is_last:
        return None
    if question is None or (record := await _record(turns, request, question)) is None:
        return None
    is_unseen = _came_later(turns, record, request)
    if not is_yes:
        return None if is_unseen else Heard("no" if is_no else "neither", question, record)
    is_in_doubt = is_unseen or INTERRUPTED in record.claims or _another_runs(turns, record)
    is_sure = question.is_last and not (is_in_doubt and record.state == "paused")
    return Heard("yes" if is_sure else "again", question, record)


async def _further_back(turns: TurnService, request: Request) -> Question | None:
    """A request that still waits, unless the answer is to a question that the model has asked since."""
    inputs = request.inputs
    last = next((message for message in reversed(inputs.history) if message.role == "assistant"), None)
    is_asked = last is not None and _ASKS.search(last.content) is not None
    if inputs.conversation_id is not None:
        waiting = await waiting_in(turns.storage, (inputs.user.id, inputs.conversation_id))
        if is_asked:  # a request that could not be saved may have come after that question
            waiting = [record for record in waiting if record.correlation_id not in inputs.turns.values()]
        return Question(waiting[0].correlation_id, [], is_last=False) if waiting else None
    if last is None or (is_asked and not _is_a_request(turns, request, last)):
        return None
    if request.digests_unread and any(_is_a_request(turns, request, each) for each in inputs.history):
        raise StoreUnavailable("The request that this answers could not be looked up.")
    if last is inputs.history[-1] and _is_a_request(turns, request, last):
        request.faults.append("approval_gone")
        return None
    return request.question


def _is_a_request(turns: TurnService, request: Request, reply: Message) -> bool:
    words = turns.config.notices.words(request.inputs.user.locale)
    waits = any(
        result.error_code == "awaiting_approval" and result.error != WAITS_FOR_A_ROLE
        for result in reply.results
    )
    return waits or words.say("approval.how") in reply.content


async def _record(turns: TurnService, request: Request, question: Question) -> TurnRecord | None:
    try:
        record = await turns.own(question.correlation_id, request.inputs.user)
        if record.state == "paused":
            await turns.result_of(record)
        elif not question.is_last:  # it still waits only if it is on its way to being shown again
            is_asking = record.journal and (await turns.storage.open_journal(record)).awaiting
            return record if is_asking else None
    except (UnknownTurn, Undecryptable) as error:
        if question.is_last or isinstance(error, Undecryptable):
            request.faults.append(
                "approval_expired" if isinstance(error, UnknownTurn) else "approval_unreadable"
            )
        return None
    return record if question.is_last or FOR_A_ROLE not in record.claims else None


def _came_later(turns: TurnService, record: TurnRecord, request: Request) -> bool:
    """Whether it paused while the message was on its way here. The host's own history would not hold it then."""
    if_paused_now = request.inputs.now.timestamp() + turns.config.settings.approval_ttl
    return (
        record.conversation_id is not None and record.state == "paused" and record.expires_at > if_paused_now
    )


def _another_runs(turns: TurnService, record: TurnRecord) -> bool:
    """Whether this process is writing another reply in that conversation."""
    return record.conversation_id is not None and any(
        other.journal.inputs.conversation_id == record.conversation_id
        for name, other in list(turns.running.items())
        if name != record.correlation_id
    )
