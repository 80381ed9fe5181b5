"""The default store: this process's memory, bounded."""

import logging
import pickle
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import groupby, takewhile
from operator import attrgetter
from typing import Any

from toolaware._support import threads
from toolaware._support.logs import log
from toolaware._support.lru import MB, QUICKLY_WEIGHED, Ledger, weigh
from toolaware.dto import AuditEvent, Conversation, StoredMessage, TurnSummary, UsageRow
from toolaware.errors import StoreUnavailable
from toolaware.store.erasure import author
from toolaware.store.ports import DIGEST_PREFIX, NO_SUMMARY, TurnFilter, TurnRecord, UsageKey
from toolaware.store.room import Room

MAX_DIGESTS = 100_000
MAX_UNTOLD = 100_000  # dropped conversations whose owners have not come back to them
IDLE = timedelta(hours=1)  # a conversation that has been silent for so long may make room for another

_RECORD_BYTES = 400  # beside its texts
_SUMMARY_BYTES = 3_000
_CONVERSATION_BYTES = 1_500
_STEP_BYTES = 100_000  # what a live turn may always grow by, so that an approved write can be claimed

_FIELDS = [name for name in AuditEvent.model_fields if name != "at"]
_fields = attrgetter(*_FIELDS)


class MemoryStore:
    """The default store: this process's memory, bounded. Use a SQL store where conversations must last.

    Args:
        max_turns: How many audits and ended turns are kept.
        max_conversations: How many conversations are kept. Past it, the longest silent is dropped: that of
            whoever holds most, if they hold over a tenth.
        max_bytes: An estimate of all that is kept. Each kind of data has a share, so that none pushes out
            another.

    When a share is full:

    - Paused, queued and running turns (20%): new ones are refused, as `store_unavailable` or
      `EngineUnavailable`. None is dropped before it expires.
    - Conversations (40%): those that have been silent for an hour are dropped, oldest first. If that would not
      make room, the reply says that it was not saved.
    - Audits (15%), ended turns (10%) and up to 100,000 digests of replies (15%): large ones are dropped first,
      then the oldest.

    One user may hold at most half of the first two shares. A dropped conversation is logged as
    `conversation_dropped`. Its next turn is `degraded`, says so, and starts it afresh.
    """

    persistent = False

    def __init__(
        self, max_turns: int = 1000, max_conversations: int = 10_000, max_bytes: int = 400 * MB
    ) -> None:
        self._max_conversations = max_conversations
        self._audits = Ledger(max_turns, max_bytes * 15 // 100)
        self._ended = Ledger(max_turns, max_bytes * 10 // 100)
        self._digests = Ledger(MAX_DIGESTS, max_bytes * 15 // 100)
        self._live = Room(max_bytes * 20 // 100, "paused and submitted turns")
        self._spoken = Room(max_bytes * 40 // 100, "conversations")
        self._lock = threading.RLock()
        self._events: dict[str, list[bytes]] = {}
        self._summaries: dict[str, TurnSummary] = {}
        self._turns: dict[str, TurnRecord] = {}
        self._feeds: dict[str, list[str]] = {}
        self._conversations: dict[str, Conversation] = {}
        self._untold: dict[int, None] = {}  # hashes, so that an erased user leaves no id behind
        self._messages: dict[str, dict[str, tuple[StoredMessage | bytes, int]]] = {}  # with their weights

    async def aclose(self) -> None:
        """There is nothing to let go of."""

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            author.get().check(map(self._turns.get, author.get().marks))
            yield

    async def append_audit(self, events: Sequence[AuditEvent], summaries: Sequence[TurnSummary]) -> None:
        with self._writing():
            for correlation_id, own in groupby(events, attrgetter("correlation_id")):
                self._events.setdefault(correlation_id, []).append(batch := _pack(own))
                self._audits.note(
                    correlation_id, (self._audits.weight(correlation_id) or _SUMMARY_BYTES) + len(batch)
                )
            for summary in summaries:
                self._events.setdefault(summary.correlation_id, [])
                self._summaries[summary.correlation_id] = summary
                if summary.correlation_id not in self._audits:
                    self._audits.note(summary.correlation_id, _SUMMARY_BYTES)
            for correlation_id in self._audits.excess(spare=events[-1].correlation_id if events else None):
                self._forget_audit(correlation_id)

    async def amend_audit(self, events: Sequence[AuditEvent]) -> None:
        name_of = attrgetter("correlation_id", "seq", "user_id")
        data = {name_of(event): event.data for event in events}
        with self._lock:
            for correlation_id in self._events.keys() & {event.correlation_id for event in events}:
                stored = _unpack(self._events[correlation_id])
                amended = (
                    old.model_copy(update={"data": data.get(name_of(old), old.data)}) for old in stored
                )
                self._repack(correlation_id, amended)

    def _repack(self, correlation_id: str, events: Iterable[AuditEvent]) -> None:
        self._events[correlation_id] = [batch := _pack(events)]
        self._audits.note(correlation_id, _SUMMARY_BYTES + len(batch))

    def _forget_audit(self, correlation_id: str) -> None:
        del self._events[correlation_id]
        self._audits.drop(correlation_id)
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
                    self._repack(correlation_id, (e for e in events if not _within(where, e.user_id, e.at)))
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
        with self._writing():
            stored = self._turns.get(record.correlation_id)
            if (stored.version if stored else 0) != record.version - 1:
                return False
            more = _weight(record) - (_weight(stored) if stored else 0)
            # A turn that was let in can always pause, go on and end.
            if record.state != "ended" and not (stored and (record.state == "paused" or more <= _STEP_BYTES)):
                self._live.demand(record.user_id, more)
            self._turns[record.correlation_id] = record
            self._account(record, more)
            return True

    def _account(self, record: TurnRecord, more: int) -> None:
        name = record.correlation_id
        ended = self._digests if name.startswith(DIGEST_PREFIX) else self._ended
        weight = self._live.weight(name) + ended.weight(name) + more
        if record.state != "ended":
            ended.drop(name)
            self._live.note(name, record.user_id, weight)
            return
        self._live.drop(name)
        ended.note(name, weight)
        for old in ended.excess(spare=name):
            self._forget_turn(old)

    def _forget_turn(self, correlation_id: str) -> None:
        with self._lock:
            self._turns.pop(correlation_id, None)
            self._feeds.pop(correlation_id, None)
            for account in (self._live, self._ended, self._digests):
                account.drop(correlation_id)

    async def append_feed(self, correlation_id: str, item: str) -> None:
        with self._writing():
            if record := self._turns.get(correlation_id):
                self._feeds.setdefault(correlation_id, []).append(item)
                self._account(record, len(item))

    async def amend_feed(self, correlation_id: str, items: Mapping[str, str]) -> None:
        with self._lock:
            if old := self._feeds.get(correlation_id):
                self._feeds[correlation_id] = new = [items.get(item, item) for item in old]
                self._account(self._turns[correlation_id], sum(map(len, new)) - sum(map(len, old)))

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
        with self._writing():
            if stored := self._conversations.get(conversation.id):
                return stored
            if (key := hash((conversation.id, conversation.user_id))) in self._untold:
                del self._untold[key]
                raise StoreUnavailable(
                    "The memory store was full, and dropped this conversation. It starts afresh. "
                    "Use a SQL store, or give MemoryStore a greater max_conversations or max_bytes."
                )
            self._make_room(
                conversation, _CONVERSATION_BYTES + len(conversation.summary), conversation.updated_at
            )
            self._conversations[conversation.id] = conversation
            if len(self._conversations) > self._max_conversations:
                self._evict(self._least_missed(), "max_conversations")
            return conversation

    def _least_missed(self) -> Conversation:
        """The longest silent of whoever holds most, if that is over a tenth of all. Else that of anybody."""
        conversations = self._conversations.values()
        [(user_id, count)] = Counter(map(attrgetter("user_id"), conversations)).most_common(1)
        has_many = count * 10 > self._max_conversations
        return next(old for old in conversations if old.user_id == user_id or not has_many)

    def _make_room(self, conversation: Conversation, more: int, now: datetime) -> None:
        """Let it grow, or raise."""
        user_id, room = conversation.user_id, self._spoken
        if not room.fits(user_id, more):
            idle = [
                c
                for c in self._conversations.values()
                if c.id != conversation.id and c.updated_at <= now - IDLE
            ]
            # Somebody who wants much gets it only from their own.
            own = [c for c in idle if c.user_id == user_id]
            spare = own if room.has_much(user_id, more) else idle
            if room.fits(user_id, more, without=[old.id for old in spare]):
                for old in takewhile(lambda _: not room.fits(user_id, more), spare):
                    self._evict(old, "max_bytes")
        room.demand(user_id, more)
        room.note(conversation.id, user_id, room.weight(conversation.id) + more)

    def _evict(self, old: Conversation, limit: str) -> None:
        log(logging.WARNING, "conversation_dropped", conversation_id=old.id, limit=limit)
        self._forget_conversation(old.id)
        self._untold[hash((old.id, old.user_id))] = None
        if len(self._untold) > MAX_UNTOLD:
            del self._untold[next(iter(self._untold))]

    async def get_conversation(self, conversation_id: str) -> Conversation | None:
        with self._lock:
            return self._conversations.get(conversation_id)

    async def update_conversation(self, conversation_id: str, changes: dict[str, Any]) -> None:
        with self._writing():
            stored = self._conversations.get(conversation_id)
            if stored and author.get().owns(stored.user_id):
                self._conversations[conversation_id] = changed = stored.model_copy(update=changes)
                weight = self._spoken.weight(conversation_id) + len(changed.summary) - len(stored.summary)
                self._spoken.note(conversation_id, changed.user_id, weight)

    async def list_conversations(self, user_id: str, limit: int, offset: int) -> list[Conversation]:
        with self._lock:
            own = [c for c in self._conversations.values() if c.user_id == user_id]
        return sorted(own, key=lambda c: (c.updated_at, c.id), reverse=True)[offset : offset + limit]

    async def append_messages(self, conversation_id: str, messages: Sequence[StoredMessage]) -> None:
        with self._writing():
            conversation = self._conversations.get(conversation_id)
            author.get().check_owner(conversation.user_id if conversation else None)
            if not (messages and conversation):
                return
            stored = self._messages.setdefault(conversation_id, {})
            new: dict[str, tuple[StoredMessage | bytes, int]] = {}
            for message in messages:
                if message.id not in stored and message.id not in new:
                    new[message.id] = _kept(message.model_copy(update={"seq": len(stored) + len(new) + 1}))
            more = sum(weight for _, weight in new.values())
            self._make_room(conversation, more, messages[-1].at)
            stored |= new
            del self._conversations[conversation_id]  # to the back of the queue for eviction
            self._conversations[conversation_id] = conversation.model_copy(
                update={"updated_at": messages[-1].at}
            )

    async def amend_messages(self, conversation_id: str, messages: Sequence[StoredMessage]) -> None:
        with self._writing():
            conversation = self._conversations.get(conversation_id)
            if conversation and author.get().owns(conversation.user_id):
                stored = self._messages.get(conversation_id, {})
                places = set(enumerate(stored, 1))
                new = {each.id: _kept(each) for each in messages if (each.seq, each.id) in places}
                more = sum(weight - stored[name][1] for name, (_, weight) in new.items())
                stored |= new
                self._spoken.note(
                    conversation_id, conversation.user_id, self._spoken.weight(conversation_id) + more
                )

    async def read_messages(
        self, conversation_id: str, after: int = 0, last: int | None = None
    ) -> list[StoredMessage]:
        with self._lock:
            messages = list(self._messages.get(conversation_id, {}).values())
        wanted = messages[max(after, 0 if last is None else len(messages) - last) :]
        if any(isinstance(message, bytes) for message, _ in wanted):
            return await threads.work(_opened, wanted)
        return _opened(wanted)

    async def drop_messages(self, conversation_id: str, after: int) -> None:
        with self._lock:
            if conversation := self._conversations.get(conversation_id):
                stored = self._messages.get(conversation_id, {})
                freed = sum(stored.pop(name)[1] for name in list(stored)[after:])
                if conversation.summary_seq > after:
                    freed += len(conversation.summary)
                    self._conversations[conversation_id] = conversation.model_copy(update=NO_SUMMARY)
                self._spoken.note(
                    conversation_id, conversation.user_id, self._spoken.weight(conversation_id) - freed
                )

    def _forget_conversation(self, conversation_id: str) -> None:
        with self._lock:
            self._conversations.pop(conversation_id, None)
            self._messages.pop(conversation_id, None)
            self._spoken.drop(conversation_id)

    async def delete_conversation(self, conversation_id: str) -> None:
        self._forget_conversation(conversation_id)


def _weight(record: TurnRecord) -> int:
    return _RECORD_BYTES + len(record.journal or "") + len(record.result or "") + sum(map(len, record.claims))


def _kept(message: StoredMessage) -> tuple[StoredMessage | bytes, int]:
    """A large one is packed: as objects, rows of numbers take five times the bytes."""
    if (weight := weigh(message, QUICKLY_WEIGHED)) <= QUICKLY_WEIGHED:
        return message, weight
    return (packed := pickle.dumps(message)), len(packed)


def _opened(kept: list[tuple[StoredMessage | bytes, int]]) -> list[StoredMessage]:
    return [pickle.loads(message) if isinstance(message, bytes) else message for message, _ in kept]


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
