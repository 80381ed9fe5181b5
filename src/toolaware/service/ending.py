"""Ending a stretch of a turn: the rest of the reply, the result, and everything that is stored."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from toolaware import conversations
from toolaware._support.json_values import as_json, cut, normalise
from toolaware.dto import (
    Citation,
    ExecutionTrace,
    Message,
    PendingStep,
    PhaseUsage,
    Status,
    ToolPlan,
    TurnError,
    TurnResult,
    TurnSummary,
    Usage,
)
from toolaware.dto.base import valid_text
from toolaware.errors import StoreUnavailable
from toolaware.turn import notices, trust
from toolaware.turn.journal import Step
from toolaware.turn.state import TurnState
from toolaware.turn.turn import Turn

MAX_VERBATIM_CHARS = 100_000
PREVIEW_CHARS = 200
NOT_SAVED = TurnError(code="conversation_not_saved", message="This exchange could not be saved.")


def conclude(turn: Turn, status: Status | None, error: TurnError | None) -> TurnResult:
    """Have code finish the reply, and build the result. With no `status`, the journal decides it."""
    state, journal = turn._state, turn._journal
    problems = notices.problems(journal)
    needs = journal.plans[-1].inputs_needed if journal.plans else []
    status = status or ("needs_input" if needs else "degraded" if problems else "completed")
    pending = [_pending(state, step) for step in journal.steps if step.state == "awaiting"]
    _finish_reply(turn, status, error, pending)
    journal.elapsed_ms += (time.monotonic() - state.started) * 1000
    reply = turn._reply.end_paragraph()
    said = state.inputs.message if journal.stretch == 0 else journal.said
    messages = [Message("user", said)] if said else []
    result = TurnResult(
        correlation_id=state.correlation_id,
        conversation_id=state.inputs.conversation_id,
        status=status,
        reply=reply,
        context=journal.context,
        decision=journal.decision,
        plan=ToolPlan(
            plan_steps=[step.plan for step in journal.steps],
            inputs_needed=needs,
            replan=bool(journal.plans) and journal.plans[-1].replan,
        ),
        trace=ExecutionTrace(
            correlation_id=state.correlation_id,
            steps=[step.outcome(secrets=True) for step in journal.steps],
            total_elapsed_ms=journal.runner_ms,
        ),
        summary=journal.summary,
        usage=Usage(**_total(list(journal.usage.values())), phases=journal.usage),
        error=error or next(iter(problems), None),
        pending=pending,
        # A refused message must not reach a model by way of the next turn's history.
        messages=[*messages, Message("assistant", reply, trust.reply_is_untrusted(journal))]
        * (status != "blocked"),
        extras=normalise(journal.extras)[0],
        screens=journal.screens,
        citations=[
            *(Citation(**dict(document)) for document in journal.documents if journal.composed),
            *(citation for step in journal.steps for citation in step.outcome().citations),
        ],
    )
    result._secrets = state.secret_filter
    return result


def _finish_reply(turn: Turn, status: Status, error: TurnError | None, pending: list[PendingStep]) -> None:
    state, journal, reply = turn._state, turn._journal, turn._reply
    settings, results = state.runtime.settings, [step.outcome() for step in journal.steps]
    for step in journal.steps if journal.composed else ():
        if step.verbatim and step.succeeded:
            reply.end_paragraph()
            reply.write(cut(_as_markdown(step.outcome().result), MAX_VERBATIM_CHARS))
    if error:
        reply.append(error.message)
    if status == "needs_input":
        for question in dict.fromkeys(need.question for need in journal.plans[-1].inputs_needed):
            if question not in reply.end_paragraph():
                reply.write(question)
    if (written := [s.outcome() for s in journal.steps if s.wrote and s.succeeded]) and not journal.composed:
        reply.append(notices.tools_line("Already done", written))
    if problems := notices.problems(journal, only_steps=error is not None):
        reply.append(notices.note(problems))
    if pending:
        shown = [step.model_copy(update={"args": state.vault.strip_secrets(step.args)}) for step in pending]
        reply.append(notices.approval_request(shown))
    if settings.tools_footer and (used := [result for result in results if result.success]):
        reply.append(notices.tools_line("Tools used", used))
    if settings.trace_url and status != "blocked":
        base = settings.trace_url
        template = base if "{correlation_id}" in base else f"{base.rstrip('/')}/{{correlation_id}}"
        reply.append(f"[Trace]({template.replace('{correlation_id}', quote(state.correlation_id, safe=''))})")


def _as_markdown(value: object) -> str:
    return value if isinstance(value, str) else notices.json_block(value)


def _pending(state: TurnState, step: Step) -> PendingStep:
    args, hidden = step.args or {}, state.secret_args(step)
    return PendingStep(
        id=step.id, tool_id=step.plan.tool_id, args=args, reason=step.reason, secret_args=hidden
    )


def _total(usages: list[PhaseUsage]) -> dict[str, Any]:
    costs = [usage.cost_usd for usage in usages]
    counts = {
        name: sum(getattr(u, name) for u in usages) for name in ("calls", "input_tokens", "output_tokens")
    }
    return {**counts, "cost_usd": None if None in costs else sum(cost or 0.0 for cost in costs)}


async def remember(turn: Turn, result: TurnResult) -> TurnResult:
    """Add the exchange to its conversation. If that fails, the result and its reply say so."""
    state = turn._state
    if not (state.inputs.conversation_id and state.inputs.message and result.messages):
        return result
    try:
        if await conversations.remember(state, result):
            return result
    except StoreUnavailable:
        pass  # it is logged
    state.record("fault", code=NOT_SAVED.code)
    turn._reply.append(notices.note([NOT_SAVED]))
    reply, (*said, answer) = turn._reply.end_paragraph(), result.messages
    changes = {
        "status": "degraded" if result.status == "completed" else result.status,
        "error": result.error or NOT_SAVED,
        "reply": reply,
        "messages": [*said, Message("assistant", reply, answer.untrusted)],
    }
    return result.model_copy(update=changes)


async def keep(state: TurnState, result: TurnResult) -> None:
    """Store the audit and last the record, so that whoever sees the end finds the rest."""
    runtime, journal, record = state.runtime, state.journal, state.lease.record
    paused = result.status == "needs_approval"
    state.record(
        "turn_paused" if paused else "turn_finished",
        **result.model_dump(include={"status", "reply", "usage", "pending", "citations", "extras"}),
        error_code=result.error and result.error.code,
        failure=result.error and result.error.model_dump(),
        elapsed_ms=journal.elapsed_ms,
    )
    state.closed = True
    await state.flush_audit(await _summary(state, result) if runtime.settings.audit else None)
    shared = paused or (record.submitted and record.journal is not None)
    if not shared:
        runtime.recent_results.put(state.correlation_id, (replace(record, journal=None), result))
    if record.version:
        journal.reply = ""
        with suppress(StoreUnavailable):
            await state.lease.release(
                state="paused" if paused else "ended",
                status=result.status,
                journal=state.sealed_journal() if paused else None,
                result=await _sealed(state, result) if shared else None,
                claims=record.claims if paused else (),
            )


async def _sealed(state: TurnState, result: TurnResult) -> str:
    fields = result.model_dump(mode="json")
    ids = {name: fields.pop(name) for name in ("correlation_id", "conversation_id")}
    stripped = await state.scrub(lambda: state.secret_filter.strip(fields), len(as_json(fields)))
    return state.runtime.sealer.seal(valid_text(as_json({**stripped, **ids})).encode(), state.correlation_id)


async def _summary(state: TurnState, result: TurnResult) -> TurnSummary:
    inputs, tools = state.inputs, dict[str, int]()
    known = state.runtime.registry
    for step in result.trace.steps:  # a name that a model made up is content, and would not be redacted here
        name = step.tool_id if step.error_code != "denied" or step.tool_id in known else "(unknown)"
        tools[name] = tools.get(name, 0) + 1
    message = await state.scrub(lambda: state.vault.redact(inputs.message), len(inputs.message))
    return TurnSummary(
        correlation_id=state.correlation_id,
        user_id=inputs.user.id,
        agent_id=inputs.agent.id if inputs.agent else None,
        conversation_id=inputs.conversation_id,
        status=result.status,
        error_code=result.error.code if result.error else None,
        started_at=inputs.now,
        elapsed_ms=state.journal.elapsed_ms,
        message=message[:PREVIEW_CHARS],
        tools=tools,
        models=list(state.journal.usage.values()),
    )
