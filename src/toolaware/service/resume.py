"""The user's answer to a paused turn. However often it arrives, and wherever, the turn goes on once."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from toolaware._support.json_values import cut
from toolaware.dto import TurnError, TurnResult, User
from toolaware.inputs import Refusal
from toolaware.service import background, patience, results
from toolaware.service.execution import Execution
from toolaware.service.lease import DECLINE, LeaseLost, begun, declined
from toolaware.service.turns import LIVE, TurnService
from toolaware.store import TurnRecord
from toolaware.tools.asking import answer_problems
from toolaware.trust.arguments import texts
from toolaware.turn.effects import StepRefused
from toolaware.turn.journal import Answer, Journal
from toolaware.turn.output import class_of
from toolaware.turn.recorder import Sink


async def resume(
    turns: TurnService,
    correlation_id: str,
    user: User,
    answer: Answer,
    deps: Any = None,
    sink: Sink | None = None,
    *,
    model: str | None = None,
    submit: bool = False,
) -> TurnResult:
    """Go on with a paused turn, or wait for whoever already has. With `submit`, neither run it nor wait."""
    with patience.timed(turns.config.settings.timeout):
        return await _resume(turns, correlation_id, user, answer, deps, sink, model, submit)


async def _resume(
    turns: TurnService,
    correlation_id: str,
    user: User,
    answer: Answer,
    deps: Any,
    sink: Sink | None,
    model: str | None,
    submit: bool,
) -> TurnResult:
    def is_free(record: TurnRecord) -> bool:
        # A process that died while it ran a resumed turn leaves it to the next resume.
        left = record.journal is not None and not record.submitted and turns.is_abandoned(record)
        return record.state == "paused" or left

    while not is_free(record := await _take_back(turns, correlation_id, user, answer)):
        if record.state == "ended" or submit:
            return await background.poll(turns, correlation_id, user)
        record = await background.wait(turns, correlation_id, user, sink)
        if record.state == "paused" and not answer.answers:  # those name what they answer
            return await turns.result_of(record)  # a new question, which this did not answer
        if not is_free(record):
            return await background.follow(turns, correlation_id, user, None)
    execution = await turns.reopen(record, user, model, deps=deps, sink=sink)
    if output := execution.journal.inputs.output:
        class_of(output)  # if it is missing here, the turn stays paused
    if name := execution.journal.inputs.model:
        turns.config.models.get(name)  # and so if this is
    if record.state == "paused" and not _is_for(execution.journal, answer):
        return await _not_theirs(turns, record, execution, answer)
    if record.state == "paused" and answer.stretch not in (None, execution.journal.stretch):
        if record.conversation_id is None or answer.approver:  # a repeat gets what the first one got
            return await turns.result_of(record)
        answer = Answer(said=answer.said, instead="again")
    elif record.state != "paused" and execution.journal.awaiting and answer.said and answer.approve:
        # Its pause was never stored, so nothing could mark it.
        answer = Answer(said=answer.said, instead="again")
    if error := _unfit(execution, answer):
        waits = await turns.result_of(record) if record.state == "paused" else results.pending(record)
        return waits.model_copy(update={"error": error, "messages": []})
    is_stale = answer.answers and not answer.answers.keys() & execution.journal.requests.keys()
    if record.state == "paused" and is_stale and (execution.journal.requests or not answer.approve):
        return await turns.result_of(record)
    approved = {s.id for s in execution.journal.steps if (s.cleared_by if answer.approver else s.approved)}
    approved -= {step.id for step in execution.journal.awaiting}
    is_repeated = answer.approve and set(answer.approve) <= approved  # an earlier question's answer
    if record.state == "paused" and is_repeated and (is_stale or not answer.answers):
        return await turns.result_of(record)
    given = answer
    if record.state == "paused" and answer.edit:
        try:
            answer = await _with_whole_edits(await turns.reopen(record, user, model, deps=deps), answer)
        except StepRefused as refusal:
            error = execution.parts.words.refusal(Refusal("invalid_edit", detail=refusal.message))
            # The validator's message may quote anything, so it stays out of the markdown.
            return await _still_waits(turns, record, error)
    if record.state == "paused" and (words := _own_words(given)) and turns.config.screens:
        try:
            await execution.flow.screen(words)
        except Refusal as refusal:
            return await _still_waits(turns, record, execution.parts.words.refusal(refusal))
    seen = 0
    if record.submitted and sink:
        async with turns.storage.use(correlation_id) as store:
            seen = len(await store.read_feed(correlation_id, 0))
    execution.parts.steps.answer(answer)
    execution.parts.steps.recover(run_again=True)
    with suppress(LeaseLost):
        if submit or (record.submitted and turns.engine.durable):
            await background.hand_over(turns, execution)
        else:
            await execution.save(result=None)
            return await turns.run(execution)
    now = await turns.own(correlation_id, user)
    is_unanswered = now.state == "paused" and now.journal == record.journal  # it was only marked
    if answer.answers or is_unanswered or (now.state in LIVE and not (submit or record.submitted)):
        return await resume(turns, correlation_id, user, given, deps, sink, model=model, submit=submit)
    await _take_back(turns, correlation_id, user, answer)  # another answer came first
    if submit:
        return await background.poll(turns, correlation_id, user)
    return await background.follow(turns, correlation_id, user, sink, seen)


def _is_for(journal: Journal, answer: Answer) -> bool:
    """Whether the pause is this person's to answer. A user may withdraw what waits for a role, but not by typing."""
    if answer.approver:
        return journal.role == answer.approver.role
    return journal.role is None or not (answer.approve or answer.answers or answer.said)


async def _not_theirs(
    turns: TurnService, record: TurnRecord, execution: Execution, answer: Answer
) -> TurnResult:
    waits, approved = (
        await turns.result_of(record),
        {step.id for step in execution.journal.steps if step.approved},
    )
    if answer.approver or set(answer.approve) <= approved:  # it repeats their own, earlier answer
        return waits
    error = execution.parts.words.refusal(Refusal("not_yours_to_approve"))
    return waits.model_copy(
        update={"error": error.model_copy(update={"code": "invalid_answer"}), "messages": []}
    )


async def _still_waits(turns: TurnService, record: TurnRecord, error: TurnError) -> TurnResult:
    """The user wanted a change, so a typed yes must not now run the step as it was."""
    await turns.interruptions.mark(record)
    return (await turns.result_of(record)).model_copy(update={"error": error, "messages": []})


def _own_words(answer: Answer) -> str:
    """What the user typed into an edit or a form."""
    given = [*answer.edit.values(), *answer.answers.values()]
    return "\n".join(text for values in given for value in (values or {}).values() for text in texts(value))


def _unfit(execution: Execution, answer: Answer) -> TurnError | None:
    """Why this is no answer to what tools have asked. One to an earlier request is only late, not wrong."""
    journal, words = execution.journal, execution.parts.words
    known = {request_id for step in journal.steps for request_id in step.requests}
    problems = [
        f"{request_id!r:.100} is not the id of a request" for request_id in answer.answers.keys() - known
    ]
    for request_id, request in journal.requests.items():
        if (values := answer.answers.get(request_id)) is not None:
            problems += answer_problems(request, values)
    if problems:
        detail = execution.parts.privacy.vault.strip_secrets(
            "; ".join(cut(each, 300) for each in problems[:10])
        )
        return words.refusal(Refusal("invalid_answer", detail=detail))
    is_repeated = not answer.said and set(answer.approve) <= {
        step.id for step in journal.steps if step.approved
    }
    if journal.requests and answer.approve and not (answer.answers or is_repeated):
        return TurnError(code="invalid_answer", message=words.say("refusal.not_an_answer"))
    return None


async def _with_whole_edits(trial: Execution, answer: Answer) -> Answer:
    """The answer with each edit as its step's whole arguments. `trial` is only asked, and stores nothing."""
    await trial.flow.load_deps()
    waiting, edits = {step.id: step for step in trial.journal.awaiting}, {}
    for step_id, changes in answer.edit.items():
        if step_id not in waiting or step_id not in answer.approve:
            raise StepRefused(
                "invalid_args", f"{step_id} is not a step that waits and is approved with this answer"
            )
        try:
            edits[step_id] = await trial.parts.steps.edited(waiting[step_id], changes)
        except StepRefused as refusal:
            raise StepRefused(
                refusal.code, trial.parts.privacy.vault.strip_secrets(refusal.message)
            ) from None
    return answer._replace(edit=edits)


async def drop(turns: TurnService, correlation_id: str, user: User, answer: Answer) -> None:
    """End a paused turn with no model call, and with all that it waits for left undone.

    Only a plain no also takes back an approval: any other message may just follow it.
    """
    await turns.end_pause(await turns.own(correlation_id, user), user, answer)
    if not answer.instead:
        await _take_back(turns, correlation_id, user, answer)


async def _take_back(turns: TurnService, correlation_id: str, user: User, answer: Answer) -> TurnRecord:
    """Decline what another answer approved and this one does not, unless its write has begun. Returns the record.

    The decline and the claim of a write change the same record, so exactly one of them comes first.
    """
    while (record := await turns.own(correlation_id, user)).state in LIVE and record.journal:
        if answer.answers or answer.instead or answer.approver:  # it says nothing of approvals
            break
        settled = {*declined(record), *begun(record)}
        journal = await turns.storage.open_journal(record)
        # What was approved with other arguments than these edits give is not what the user now wants.
        edited = [
            s
            for s in journal.approved_not_begun(())
            if any((s.args or {}).get(name) != value for name, value in answer.edit.get(s.id, {}).items())
        ]
        steps = {s.id: s for s in (*journal.approved_not_begun(but=answer.approve), *edited)}.values()
        if not (declines := [DECLINE + step.id for step in steps if step.id not in settled]):
            break
        async with turns.storage.use(correlation_id) as store:
            await store.save_turn(
                replace(record, version=record.version + 1, claims=(*record.claims, *declines))
            )
    return record
