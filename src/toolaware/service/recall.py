"""Finding a turn again by its id, and giving back what is still known of its result."""

import hashlib
from dataclasses import replace

from toolaware.dto import AuditEvent, ExecutionTrace, ToolResult, TurnError, TurnResult
from toolaware.store import TurnRecord
from toolaware.turn.runtime import Runtime


def fingerprint(correlation_id: str, message: str) -> str:
    """Tells a retry from another message, and is too short to confirm a guess at what the audit redacted."""
    return f"{len(message):x}x{hashlib.sha256((correlation_id + message).encode()).hexdigest()[:5]}"


async def find(runtime: Runtime, correlation_id: str) -> TurnRecord | None:
    """A turn's record. One that never needed a record, or whose record has expired, gets a stand-in."""
    if recent := runtime.recent_results.get(correlation_id):
        return replace(recent[0], state="ended", status=recent[1].status)
    async with runtime.storage(correlation_id) as store:
        record = await store.load_turn(correlation_id)
        if record and record.expires_at > runtime.time():
            return record
        if record:  # by expiry, since a new turn may take the id meanwhile
            await store.delete_turns(expired_by=record.expires_at, user_id=record.user_id)
        events = await store.read_audit(correlation_id)
    if not events:
        return None
    status = next((event.data["status"] for event in events if event.kind == "turn_finished"), None)
    return TurnRecord(
        correlation_id, events[0].user_id, events[0].data.get("fingerprint", ""), state="ended", status=status
    )


async def result_of(runtime: Runtime, record: TurnRecord) -> TurnResult:
    """The result of a turn that is paused or has ended: from memory, else as it was kept, else from the audit."""
    correlation_id = record.correlation_id
    if recent := runtime.recent_results.get(correlation_id):
        return recent[1]
    if record.result:
        result = TurnResult.model_validate_json(runtime.sealer.open(record.result, correlation_id))
    else:
        async with runtime.storage(correlation_id) as store:
            result = _from_audit(record, await store.read_audit(correlation_id))
    result._secrets = runtime.secret_filter()
    return result


def pending(record: TurnRecord, why: TurnError | None = None) -> TurnResult:
    return TurnResult(
        correlation_id=record.correlation_id,
        conversation_id=record.conversation_id,
        status="pending",
        error=why,
    )


def _from_audit(record: TurnRecord, events: list[AuditEvent]) -> TurnResult:
    end = next((event.data for event in reversed(events) if event.kind == "turn_finished"), {})
    steps = {
        e.data["step_id"]: ToolResult.model_validate(e.data) for e in events if e.kind == "tool_finished"
    }
    outputs = {e.phase: e.data.get("output") for e in events if e.kind == "phase_finished"}
    return TurnResult.model_validate(
        {
            "correlation_id": record.correlation_id,
            "conversation_id": record.conversation_id,
            "status": record.status or "failed",
            "reply": "This request was already handled.",
            **end,
            "error": end.get("failure"),
            "decision": outputs.get("router"),
            "plan": outputs.get("selector") or {},
            "summary": outputs.get("summarizer"),
            "trace": ExecutionTrace(
                correlation_id=record.correlation_id,
                steps=sorted(steps.values(), key=lambda s: int(s.step_id[1:])),
            ),
        }
    )
