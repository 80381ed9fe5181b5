"""The default store: this process's memory, bounded."""

import pickle
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby
from operator import attrgetter
from typing import Any

from toolaware.dto import AuditEvent, Conversation, StoredMessage, TurnSummary, UsageRow
from toolaware.store.ports import DIGEST_PREFIX, TurnFilter, TurnRecord, UsageKey

MAX_DIGESTS = 100_000

_FIELDS = [name for name in AuditEvent.model_fields if name != "at"]
_fields = attrgetter(*_FIELDS)


class MemoryStore:
    """Keeps the latest `max_turns` audits and ended turns, and the `max_conversations` last spoken in.

    A turn that has not ended stays until it expires, as do the latest `MAX_DIGESTS` digests of replies.
    """

    persistent = False

    def __init__(self, max_turns: int = 1000, max_conversations: int = 10_000) -> None:
        self._max_turns, self._max_conversations = max_turns, max_conversations
        self._lock = threading.RLock()
        self._events: dict[str, list[bytes]] = {}
        self._summaries: dict[str, TurnSummary] = {}
        self._turns: dict[str, TurnRecord] = {}
        self._ended: dict[str, None] = {}
        self._digests: dict[str, None] = {}
        self._feeds: dict[str, list[str]] = {}
        self._conversations: dict[str, Conversation] = {}
        self._messages: dict[str, dict[str, StoredMessage]] = {}

    async def aclose(self) -> None:
        """There is nothing to let go of."""

    async def append_audit(self, events: Sequence[AuditEvent], summaries: Sequence[TurnSummary]) -> None:
        with self._lock:
            for correlation_id, own in groupby(events, lambda event: event.correlation_id):
                self._events.setdefault(correlation_id, []).append(_pack(own))
            for summary in summaries:
                self._events.setdefault(summary.correlation_id, [])
                self._summaries[summary.correlation_id] = summary
            while len(self._events) > self._max_turns:
                self._forget_audit(next(iter(self._events)))

    def _forget_audit(self, correlation_id: str) -> None:
        del self._events[correlation_id]
        self._summaries.pop(correlation_id, None)

    async def read_audit(self, correlation_id: str) -> list[AuditEvent]:
        with self._lock:
            return _unpack(self._events.get(correlation_id, []))

    async def get_summary(self, correlation_id: str) -> TurnSummary | None:
        return self._summaries.get(correlation_id)

    def _matching(self, where: TurnFilter) -> list[TurnSummary]:
        with self._lock:
            return [
                turn
                for turn in self._summaries.values()
                if _within(where, turn.user_id, turn.started_at)
                and where.status in (None, turn.status)
                and where.conversation_id in (None, turn.conversation_id)
                and (where.tool is None or where.tool in turn.tools)
            ]

    async def find_turns(
        self, where: TurnFilter, limit: int, before: tuple[datetime, str] | None = None
    ) -> list[TurnSummary]:
        ordered = sorted((((t.started_at, t.correlation_id), t) for t in self._matching(where)), reverse=True)
        return [turn for key, turn in ordered if before is None or key < before][:limit]

    async def total_usage(self, where: TurnFilter, by: UsageKey) -> list[UsageRow]:
        groups: defaultdict[str, list[UsageRow]] = defaultdict(list)
        for turn in self._matching(where):
            for row in _usage_of(turn, by):
                groups[row.key].append(row)
        totals = ("turns", "calls", "input_tokens", "output_tokens", "cost_usd")
        return [
            UsageRow(key=key, **{name: sum(getattr(row, name) for row in rows) for name in totals})
            for key, rows in sorted(groups.items())
        ]

    async def prune_audit(self, where: TurnFilter) -> int:
        with self._lock:
            turns = self._matching(where)
            for turn in turns:
                self._forget_audit(turn.correlation_id)
            if where.tool is where.status is where.conversation_id is None:
                for correlation_id in self._events.keys() - self._summaries.keys():
                    events = _unpack(self._events[correlation_id])
                    self._events[correlation_id] = [
                        _pack(e for e in events if not _within(where, e.user_id, e.at))
                    ]
            return len(turns)

    async def load_turn(self, correlation_id: str) -> TurnRecord | None:
        return self._turns.get(correlation_id)

    async def load_turns(self, correlation_ids: Sequence[str]) -> list[TurnRecord]:
        return [record for record in map(self._turns.get, correlation_ids) if record]

    async def paused_turns(self, user_id: str, limit: int) -> list[TurnRecord]:
        with self._lock:
            paused = [r for r in self._turns.values() if r.state == "paused" and r.user_id == user_id]
        return sorted(paused, key=lambda record: -record.expires_at)[:limit]

    async def save_turn(self, record: TurnRecord) -> bool:
        with self._lock:
            stored = self._turns.get(record.correlation_id)
            if (stored.version if stored else 0) != record.version - 1:
                return False
            self._turns[record.correlation_id] = record
            if record.state == "ended":
                is_digest = record.correlation_id.startswith(DIGEST_PREFIX)
                kept, most = (self._digests, MAX_DIGESTS) if is_digest else (self._ended, self._max_turns)
                kept[record.correlation_id] = None
                if len(kept) > most:
                    self._forget_turn(next(iter(kept)))
            return True

    def _forget_turn(self, correlation_id: str) -> None:
        with self._lock:
            for table in (self._turns, self._ended, self._digests, self._feeds):
                table.pop(correlation_id, None)

    async def append_feed(self, correlation_id: str, item: str) -> None:
        with self._lock:
            if correlation_id in self._turns:
                self._feeds.setdefault(correlation_id, []).append(item)

    async def read_feed(self, correlation_id: str, skip: int) -> list[str]:
        return self._feeds.get(correlation_id, [])[skip:]

    async def delete_turns(
        self,
        *,
        expired_by: float | None = None,
        user_id: str | None = None,
        conversation_id: str | None = None,
    ) -> None:
        with self._lock:
            for record in list(self._turns.values()):
                if (
                    (expired_by is None or record.expires_at <= expired_by)
                    and user_id in (None, record.user_id)
                    and conversation_id in (None, record.conversation_id)
                ):
                    self._forget_turn(record.correlation_id)

    async def add_conversation(self, conversation: Conversation) -> Conversation:
        with self._lock:
            stored = self._conversations.setdefault(conversation.id, conversation)
            if len(self._conversations) > self._max_conversations:
                self._forget_conversation(next(iter(self._conversations)))
            return stored

    async def get_conversation(self, conversation_id: str) -> Conversation | None:
        with self._lock:
            return self._conversations.get(conversation_id)

    async def update_conversation(self, conversation_id: str, changes: dict[str, Any]) -> None:
        with self._lock:
            if stored := self._conversations.get(conversation_id):
                self._conversations[conversation_id] = stored.model_copy(update=changes)

    async def list_conversations(self, user_id: str, limit: int, offset: int) -> list[Conversation]:
        with self._lock:
            own = [c for c in self._conversations.values() if c.user_id == user_id]
        return sorted(own, key=lambda c: (c.updated_at, c.id), reverse=True)[offset : offset + limit]

    async def append_messages(self, conversation_id: str, messages: Sequence[StoredMessage]) -> None:
        with self._lock:
            if not messages or conversation_id not in self._conversations:
                return
            stored = self._messages.setdefault(conversation_id, {})
            for message in messages:
                stored.setdefault(message.id, message.model_copy(update={"seq": len(stored) + 1}))
            conversation = self._conversations.pop(conversation_id)  # to the back of the queue for eviction
            self._conversations[conversation_id] = conversation.model_copy(
                update={"updated_at": messages[-1].at}
            )

    async def read_messages(
        self, conversation_id: str, after: int = 0, last: int | None = None
    ) -> list[StoredMessage]:
        with self._lock:
            messages = list(self._messages.get(conversation_id, {}).values())
        return messages[max(after, 0 if last is None else len(messages) - last) :]

    def _forget_conversation(self, conversation_id: str) -> None:
        with self._lock:
            self._conversations.pop(conversation_id, None)
            self._messages.pop(conversation_id, None)

    async def delete_conversation(self, conversation_id: str) -> None:
        self._forget_conversation(conversation_id)


def _pack(events: Iterable[AuditEvent]) -> bytes:
    """As objects, a thousand turns' events would be most of what the garbage collector has to walk."""
    return pickle.dumps([(*_fields(event), event.at.timestamp()) for event in events])


def _unpack(batches: list[bytes]) -> list[AuditEvent]:
    rows = (row for batch in batches for row in pickle.loads(batch))
    events = [
        AuditEvent(**dict(zip(_FIELDS, row, strict=True)), at=datetime.fromtimestamp(at, UTC))
        for *row, at in rows
    ]
    return sorted({event.seq: event for event in reversed(events)}.values(), key=attrgetter("seq"))


def _within(where: TurnFilter, user_id: str, at: datetime) -> bool:
    return (
        where.user_id in (None, user_id)
        and (where.since is None or at >= where.since)
        and (where.until is None or at < where.until)
    )


def _usage_of(turn: TurnSummary, by: UsageKey) -> Iterator[UsageRow]:
    keys = {"user": [turn.user_id], "tool": list(turn.tools), "model": [m.model for m in turn.models]}[by]
    for key in dict.fromkeys(keys):
        models = [m for m in turn.models if by != "model" or m.model == key]
        yield UsageRow(
            key=key,
            turns=1,
            calls=turn.tools[key] if by == "tool" else sum(m.calls for m in models),
            input_tokens=sum(m.input_tokens for m in models),
            output_tokens=sum(m.output_tokens for m in models),
            cost_usd=sum(m.cost_usd or 0.0 for m in models),
        )
