"""A user's waiting approvals."""

from contextlib import suppress
from datetime import UTC, datetime

from toolaware.dto import Approval, TurnSummary, User
from toolaware.errors import Undecryptable
from toolaware.service import inboxes, second_person
from toolaware.service.turns import TurnService
from toolaware.store import TurnFilter, TurnRecord

MAX_LISTED = 200


async def approvals(turns: TurnService, user: User) -> list[Approval]:
    """The latest first. Those whose record is gone are found by their audit."""
    await turns.storage.audit_log.flush()
    async with turns.storage.use() as store:
        audited = await store.find_turns(TurnFilter(user.id, status="needs_approval"), MAX_LISTED)
        records = {r.correlation_id: r for r in await store.paused_turns(user.id, MAX_LISTED)}
        gone: list[TurnSummary] = []
        oldest = turns.config.time() - turns.config.settings.approval_ttl
        for summary in (summary for summary in audited if summary.correlation_id not in records):
            if await store.load_turn(summary.correlation_id) is None:
                # One that is gone before its time was erased.
                gone += [summary] * (summary.started_at.timestamp() <= oldest)
    latest = sorted(records.values(), key=lambda record: -record.expires_at)
    return [
        *[await _of(turns, record) for record in latest],
        *await _of_others(turns, user),
        *(
            Approval(correlation_id=s.correlation_id, conversation_id=s.conversation_id, state="expired")
            for s in gone
        ),
    ][:MAX_LISTED]


async def _of_others(turns: TurnService, user: User) -> list[Approval]:
    """What waits for one of this user's roles."""
    found = [
        record for role in user.roles if user.id for record in await inboxes.waiting_for(turns.storage, role)
    ]
    others = {record.correlation_id: record for record in found if record.user_id != user.id}
    listed = []
    for record in sorted(others.values(), key=lambda record: -record.expires_at):
        with suppress(Undecryptable):
            if pending := second_person.pending_for(turns, await turns.result_of(record), user):
                listed.append(
                    Approval(
                        correlation_id=record.correlation_id,
                        state="waiting",
                        expires_at=datetime.fromtimestamp(record.expires_at, UTC),
                        reply=second_person.request_for(turns, pending, user),
                        pending=pending,
                        requested_by=record.user_id,
                    )
                )
    return listed


async def _of(turns: TurnService, record: TurnRecord) -> Approval:
    listed = Approval(
        correlation_id=record.correlation_id,
        conversation_id=record.conversation_id,
        state="expired",
        expires_at=datetime.fromtimestamp(record.expires_at, UTC),
    )
    if record.expires_at <= turns.config.time():
        return listed
    try:
        result = await turns.result_of(record)
    except Undecryptable:
        return listed.model_copy(update={"state": "unreadable"})
    return listed.model_copy(update={"state": "waiting", "reply": result.reply, "pending": result.pending})
