"""Approval by somebody who has a role. They see the step, its reason and its outcome, and never the conversation."""

from collections.abc import Collection
from typing import Any

from toolaware._support.event_loop import uninterrupted
from toolaware.dto import ExecutionTrace, PendingStep, ToolResult, TurnError, TurnResult, User
from toolaware.errors import ConfigError, UnknownTurn
from toolaware.inputs import Refusal, is_id
from toolaware.service import background, inboxes, resume
from toolaware.service.turns import TurnService
from toolaware.store import TurnRecord
from toolaware.tools.masks import mask
from toolaware.turn.journal import Answer, Approver, Journal
from toolaware.turn.notes import quoted, tool_name
from toolaware.turn.recorder import Sink
from toolaware.turn.request_text import call_in_words, labels_of, warning_of_sources

_NO_STRETCH = -1


async def answer(
    turns: TurnService,
    correlation_id: str,
    user: User,
    given: Answer,
    decline: Collection[str],
    deps: Any,
    sink: Sink | None,
    model: str | None,
) -> TurnResult:
    """Resume a turn as its user, or as somebody whom it has asked. For anybody else there is no such turn."""
    if both := sorted(set(given.approve) & set(decline)):
        raise ConfigError(f"{both[0]!r:.100} is both approved and declined. Name each step once.")
    record = await turns.find(correlation_id, user) if user.roles and is_id(correlation_id) else None
    if record and record.user_id != user.id and user.id:
        slips = await inboxes.slips_of(turns.storage, correlation_id, user.roles)
        # An id can be used again once its turn has expired.
        if slips := {role: slip for role, slip in slips.items() if slip.fingerprint == record.fingerprint}:
            steps = {step for slip in slips.values() for step in slip.claims}
            return await _as_approver(turns, record, user, given, decline, steps, model)
    if decline and not given.answers:
        record = await turns.own(correlation_id, user)
        journal = await turns.storage.open_journal(record) if record.journal else None
        if journal is None or _last_asked(journal).isdisjoint((*given.approve, *decline)):
            return await background.poll(turns, correlation_id, user)
        if record.state == "paused":
            given = given._replace(stretch=journal.stretch)
    return await resume.resume(turns, correlation_id, user, given, deps, sink, model=model)


def _last_asked(journal: Journal) -> set[str]:
    return {step.id for step in journal.awaiting} or set(journal.question)


async def _as_approver(
    turns: TurnService,
    record: TurnRecord,
    approver: User,
    given: Answer,
    decline: Collection[str],
    steps: Collection[str],
    model: str | None,
) -> TurnResult:
    """The turn goes on as its own user, with what `deps_factory` gives for them."""
    if record.journal is None:
        return await _view(turns, await turns.result_of(record), approver, steps)
    journal = await turns.storage.open_journal(record)
    roles = (step.by or step.cleared_by for step in (*journal.awaiting, *reversed(journal.steps)))
    role = next((role for role in roles if role in approver.roles), None)
    if role is None:
        raise UnknownTurn(f"There is no turn {record.correlation_id!r} for this user, or it has expired.")
    named, waiting = {*given.approve, *decline}, {step.id for step in journal.awaiting if step.by == role}
    if refusal := _unfit(given, named, waiting, set(steps)):
        error = turns.config.notices.words(approver.locale).refusal(refusal)
        waits = await turns.result_of(record) if record.state == "paused" else None
        return await _view(
            turns,
            waits or TurnResult(correlation_id=record.correlation_id, status="pending"),
            approver,
            steps,
            error,
        )
    given = Answer(given.approve, stretch=journal.stretch, approver=Approver(approver.id, role))
    if not waiting or (named and named.isdisjoint(waiting)):
        # It is late, so it must answer no pause, not even one that begins while it is on its way.
        given = Answer(stretch=_NO_STRETCH, instead="again", approver=given.approver)
    # The turn is not theirs to cancel, so it goes on if they leave.
    result = await uninterrupted(
        resume.resume(turns, record.correlation_id, journal.inputs.user, given, model=model)
    )
    return await _view(turns, result, approver, steps)


def _unfit(given: Answer, named: set[str], waiting: set[str], ever_asked: set[str]) -> Refusal | None:
    """Why an approver's answer cannot be taken. A no that names no step may be meant for an earlier one."""
    if given.edit or given.remember or given.answers:
        return Refusal("invalid_edit", detail="an approver can only approve or decline")
    if waiting and (unknown := sorted(named - ever_asked)):
        return Refusal("invalid_answer", detail=f"your role was asked about no step {unknown[0]!r:.100}")
    if waiting and not named and ever_asked - waiting:
        detail = f"your role was asked before in this turn, so name the step: decline={sorted(waiting)}"
        return Refusal("invalid_answer", detail=detail)
    return None


async def _view(
    turns: TurnService,
    result: TurnResult,
    approver: User,
    steps: Collection[str],
    error: TurnError | None = None,
) -> TurnResult:
    """All that an approver gets of a turn."""
    words = turns.config.notices.words(approver.locale)
    pending = pending_for(turns, result, approver)
    outcomes = [
        _outcome(turns, result, step, approver) for step in result.trace.steps if step.step_id in steps
    ]
    ended = [step for step in outcomes if step.error_code != "awaiting_approval"]
    lines, problem = [], None
    for step in ended:
        tool = tool_name(step.tool_id, getattr(turns.config.registry.get(step.tool_id), "title", None))
        lines.append(
            words.say("line.done", tools=tool)
            if step.success
            else words.say(f"step.{step.error_code}", tool=tool)
        )
        problem = problem or (
            None if step.success else TurnError(code=str(step.error_code), message=lines[-1])
        )
    status = "needs_approval" if pending else "degraded" if problem else "completed" if ended else "pending"
    return TurnResult.model_validate(
        {
            "correlation_id": result.correlation_id,
            "status": status,
            "reply": "\n\n".join([*lines, *([request_for(turns, pending, approver)] if pending else [])]),
            "pending": pending,
            "trace": ExecutionTrace(correlation_id=result.correlation_id, steps=outcomes),
            "error": error or problem,
        }
    ).filtered_by(turns.storage.secret_filter())


def pending_for(turns: TurnService, result: TurnResult, approver: User) -> list[PendingStep]:
    """The steps that wait for one of their roles."""
    return [_asked(turns, result, step, approver) for step in result.pending if step.by in approver.roles]


def _asked(turns: TurnService, result: TurnResult, step: PendingStep, approver: User) -> PendingStep:
    """A preview may repeat any argument, so it goes if one is masked."""
    args = _shown(turns, result, step.tool_id, step.args, approver)
    is_whole = args == result.secret_filter().strip({"value": step.args})["value"]
    return step.model_copy(update={"args": args, "preview": step.preview if is_whole else None})


def _outcome(turns: TurnService, result: TurnResult, step: ToolResult, approver: User) -> ToolResult:
    shown = {
        name: _shown(turns, result, step.tool_id, getattr(step, name), approver)
        for name in ("args", "result", "error")
    }
    if turns.config.registry.get(step.tool_id) is None:  # its masks are not known here
        shown["result"] = None
    return step.model_copy(update=shown | {"citations": []})


def _shown(turns: TurnService, result: TurnResult, tool_id: str, value: Any, approver: User) -> Any:
    masks = getattr(turns.config.registry.get(tool_id), "masks", {})
    return mask(result.secret_filter().strip({"value": value})["value"], masks, approver.roles)


def request_for(turns: TurnService, pending: list[PendingStep], approver: User) -> str:
    words = turns.config.notices.words(approver.locale)
    parts = [words.say("approval.lead_for_role")]
    for step in pending:
        tool = turns.config.registry.get(step.tool_id)
        parts += [
            *call_in_words(words, step, labels_of(tool, step.args) if tool else {}),
            quoted(step.reason),
        ]
    return "\n\n".join(filter(None, [*parts, *warning_of_sources(words, pending)]))
