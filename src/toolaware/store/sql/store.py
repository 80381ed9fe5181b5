"""`SQLStore`: the journal and conversation ports in SQL, joined to the audit's."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC
from itertools import starmap
from operator import attrgetter
from typing import Any

import sqlalchemy as sa

from toolaware._support import threads
from toolaware._support.json_values import QUICK_CHARS
from toolaware.dto import Conversation, StoredMessage
from toolaware.dto.attachments import MAX_ATTACHMENT_BYTES, MAX_ATTACHMENTS
from toolaware.dto.base import from_json
from toolaware.store.erasure import MARK_PREFIX, author
from toolaware.store.ports import NO_SUMMARY, TurnRecord, read_ahead, state_only
from toolaware.store.sql import lines, tables
from toolaware.store.sql.audit import SQLAudit, packed, write_for
from toolaware.store.sql.database import Database, Step, Transact
from toolaware.store.sql.tables import conversations, escape, feed, is_erased, journal, json_text

_stored = tables.messages.c
_name, _owner = (sa.bindparam(name, type_=tables.Text) for name in ("name", "owner_id"))
_after, _last = (sa.bindparam(name, type_=sa.BigInteger) for name in ("after", "last"))
_is_named, _of_conversation = conversations.c.id == _name, _stored.conversation_id == _name
_may_change = (
    _is_named,
    conversations.c.user_id == sa.func.coalesce(_owner, conversations.c.user_id),
    ~is_erased,
)


def _last_seq(parent: sa.Column[str]) -> sa.ScalarSelect[Any]:
    last = sa.func.coalesce(sa.func.max(parent.table.c.seq), 0)
    return sa.select(last).where(parent == _name).correlate(None).scalar_subquery()


def _unless_erased(table: sa.Table) -> sa.Select[Any]:
    """One row, from a parameter for each column."""
    return sa.select(*(sa.bindparam(column.key, type_=column.type) for column in table.c)).where(~is_erased)


# What most turns ask is built once: to build a statement costs more than to run it.
_TURNS = journal.select().where(journal.c.correlation_id.in_(sa.bindparam("names", expanding=True)))
_PAUSED = (
    journal.select()
    .where(journal.c.user_id == _name, journal.c.state == "paused")
    .order_by(journal.c.expires_at.desc())
    .limit(_last)
)
_MOVE_ON = (
    journal.update()
    .where(journal.c.correlation_id == _name, journal.c.version == _after, ~is_erased)
    .returning(journal.c.version)
)
_HOLD_TURN = sa.select(journal.c.version).where(journal.c.correlation_id == _name, ~is_erased)
_ADD_TO_FEED = feed.insert().from_select(
    feed.c.keys(),
    sa.select(_name, _last_seq(feed.c.correlation_id) + 1, sa.bindparam("text", type_=sa.Text)).where(
        _HOLD_TURN.exists()
    ),
)
_HOLD_TURN = _HOLD_TURN.with_for_update()
_FEED = sa.select(feed.c.item).where(feed.c.correlation_id == _name, feed.c.seq > _after).order_by(feed.c.seq)
_CONVERSATION = conversations.select().where(_is_named)
_CHANGE = conversations.update().where(*_may_change).returning(conversations.c.user_id)
_ADD_FILES = tables.messages.update().where(
    _of_conversation,
    _stored.id == sa.bindparam("message"),
    _stored.file_bytes.is_not(None),
    _stored.files.is_(None),  # so it has just been added
)
_later = tables.messages.alias("later").c
_has_room = (
    sa.select(
        (sa.func.coalesce(sa.func.sum(_later.file_bytes), 0) < MAX_ATTACHMENT_BYTES)
        & (sa.func.count(_later.file_bytes) < MAX_ATTACHMENTS)
    )
    .where(_later.conversation_id == _stored.conversation_id, _later.seq > _stored.seq)
    .scalar_subquery()
)
_files_in_reach = sa.case((_stored.file_bytes.is_(None), sa.null()), (_has_room, _stored.files))
_MESSAGES, _FOR_A_TURN = (
    sa.select(_stored.seq, _stored.body, files.label("files"))
    .where(_of_conversation, _stored.seq > _after)
    .order_by(_stored.seq.desc())
    for files in (_stored.files, _files_in_reach)
)
_LAST_MESSAGES, _FOR_A_TURN = _MESSAGES.limit(_last), _FOR_A_TURN.limit(_last)
# With another owner this is NULL, which no message is above.
_summarised = sa.select(conversations.c.summary_seq).where(_is_named, conversations.c.user_id == _owner)
_WITH_MESSAGES: sa.Executable = sa.union_all(
    _CONVERSATION.add_columns(*(sa.null().label(name) for name in ("seq", "body", "files"))),
    sa.select(
        *(sa.null().label(name) for name in conversations.c.keys()),  # noqa: SIM118
        _FOR_A_TURN.where(_stored.seq > _summarised.scalar_subquery()).subquery(),
    ),
)


class SQLStore(SQLAudit):
    """A `Store` in SQLite or PostgreSQL, which any number of threads, loops and processes may share.

    It connects, and creates or upgrades its tables, on first use. A URL that cannot work is a `ConfigError` at
    once. A database that fails is `StoreUnavailable`, which holds no password and no stored value, and is tried
    again by the next call.

    Args:
        url: `sqlite:///toolaware.db` in a folder that exists on a local disk, `sqlite://` for memory, or
            `postgresql://user:password@host/database`. A driver in it, such as `+asyncpg`, is ignored.
            PostgreSQL takes libpq's parameters, such as `sslmode=require`, and `schema=NAME`, which is created
            if it is missing.

    **Waits.** A process has up to 8 threads and connections. SQLite (WAL, `synchronous=FULL`) waits 15 s for
    another writer and 30 s for a query. PostgreSQL waits 5 s to connect and 30 s for a statement, unless the
    URL, role or server sets a limit. A turn itself waits up to 10 s for each call, and at most half of its
    remaining time. A commit that had begun may still land after that.

    **After an outage,** a process ends the turns that had written, paused or been submitted, and adds them to
    their conversations. If the record expires or the pipeline closes first, it logs `turn_end_dropped`. After
    an outage longer than the `lease`, another process may take such a turn for crashed.

    **PgBouncer** works in transaction mode: no statement is prepared, and settings and locks last for one
    transaction. Choose a schema with `schema=`, since PgBouncer refuses `options=`. Only PgBouncer 1.18 has
    been tried.

    **Upgrades** take one transaction under a lock, so any number of processes may start at once. The role needs
    the right to create tables only then. Your own Alembic history is not touched. Tables or a journal from a
    newer release are refused with a `ConfigError`, so in a rolling upgrade an upgraded worker must resume such
    a turn.

    **What is stored.** The tables' names start with `toolaware_`. Read the audit through `pipeline.audit` and
    `pipeline.records`. `toolaware_journal` has the encrypted state of turns that write, pause or were
    submitted, MCP tokens, digests of replies and marks of erasures. `toolaware_feed` has what watchers read.
    `toolaware_conversations` and `toolaware_messages` hold personal data, and are **not encrypted**.

    **Erasing.** A turn that began before an erasure, by its own machine's clock, can then start no write,
    cannot pause and adds no message. PostgreSQL keeps deleted rows until their space is reused, and in its WAL
    and your backups. SQLite zeroes them. To remove the fragments of rows that it once moved, run
    `VACUUM; PRAGMA wal_checkpoint(TRUNCATE);`.

    **Your own queries.** Times are UTC, but the journal's are Unix seconds. JSON is ASCII text, which PostgreSQL
    reads as `data::jsonb`. Any string can be stored: other columns write NUL and lone surrogates as U+FFFF and four
    hex digits, and that cast fails on a row that holds one.
    """

    def __init__(self, url: str) -> None:
        super().__init__(Database(url))
        self.persistent = not self._db.in_memory
        self._add_line = lines.adding(self._db)
        self._add_turn = (
            self._db.insert(journal)
            .from_select(journal.c.keys(), _unless_erased(journal))
            .on_conflict_do_nothing()
            .returning(journal.c.version)
        )
        # An update that changes nothing, so that the row that won is returned by the same statement.
        self._add_conversation = (
            self._db.insert(conversations)
            .from_select(conversations.c.keys(), _unless_erased(conversations))
            .on_conflict_do_update(index_elements=["id"], set_={"user_id": conversations.c.user_id})
            .returning(conversations)
        )
        # Each new body is what follows its `seq` in the JSON, since only the database knows that number.
        new = self._unpacked(tables.messages)
        seq = _last_seq(_stored.conversation_id) + sa.func.row_number().over(order_by=new.c.seq)
        body = sa.literal('{"seq":').concat(sa.cast(seq, sa.Text)).concat(new.c.body)
        is_there = sa.exists().where(_of_conversation, _stored.id == new.c.id)
        self._add_messages = tables.messages.insert().from_select(
            _stored.keys(),
            sa.select(_name, seq, new.c.id, body, new.c.file_bytes, sa.null()).where(
                sa.exists().where(*_may_change), ~is_there
            ),
        )

    async def aclose(self) -> None:
        await self._db.aclose()

    async def _erase(self, *statements: sa.Executable) -> None:
        await self._db.write(lambda transact: transact([(each, {}) for each in statements]), erases=True)

    async def _write(self, *steps: Step) -> Sequence[Any]:
        by = author.get()
        return await self._db.write(lambda transact: write_for(by, transact, *steps))

    async def load_turn(self, correlation_id: str) -> TurnRecord | None:
        return next(iter(await self.load_turns([correlation_id])), None)

    async def load_turns(self, correlation_ids: Sequence[str]) -> list[TurnRecord]:
        return await self._turns(_TURNS, names=list(correlation_ids))

    async def paused_turns(self, user_id: str, limit: int) -> list[TurnRecord]:
        return await self._turns(_PAUSED, name=user_id, last=limit)

    async def _turns(self, query: sa.Select[Any], **values: Any) -> list[TurnRecord]:
        is_enough = state_only.get()

        def load(transact: Transact) -> list[TurnRecord]:
            before = None
            while True:
                [rows] = transact([(query, values)])
                records = [TurnRecord(**r._asdict() | {"claims": tuple(json.loads(r.claims))}) for r in rows]
                if is_enough:
                    return records
                records = [lines.put_back(record, transact) for record in records]
                if not any(map(lines.is_short, records)) or records == before:  # the latter are damaged
                    return records
                before = records

        return await self._db.reading(load)

    async def save_turn(self, record: TurnRecord) -> bool:
        name, by = record.correlation_id, author.get()

        def save(transact: Transact) -> bool:
            short, steps = lines.set_apart(record, self._add_line, transact)
            row = vars(record) | {"claims": json_text(record.claims), "journal": short}
            if record.version == 1:
                return bool(write_for(by, transact, (self._add_turn, row), *steps))
            del row["correlation_id"]
            return bool(
                write_for(by, transact, (_MOVE_ON, row | {"name": name, "after": record.version - 1}), *steps)
            )

        erases = record.state == "ended" and record.version > 1
        return await self._db.write(save, erases=erases, mark=name if name.startswith(MARK_PREFIX) else None)

    async def append_feed(self, correlation_id: str, item: str) -> None:
        own = {"name": correlation_id}
        await self._write((_HOLD_TURN, own), (_ADD_TO_FEED, own | {"text": item}))

    async def amend_feed(self, correlation_id: str, items: Mapping[str, str]) -> None:
        own = feed.update().where(feed.c.correlation_id == correlation_id)
        if items:
            await self._erase(*(own.where(feed.c.item == old).values(item=new) for old, new in items.items()))

    async def read_feed(self, correlation_id: str, skip: int) -> list[str]:
        return [row.item for row in await self._db.read(_FEED, name=correlation_id, after=skip)]

    async def delete_turns(
        self,
        *,
        expired_by: float | None = None,
        user_id: str | None = None,
        conversation_id: str | None = None,
    ) -> None:
        query = journal.delete()
        if expired_by is not None:
            query = query.where(journal.c.expires_at <= expired_by)
        if user_id is not None:
            query = query.where(journal.c.user_id == user_id)
        if conversation_id is not None:
            query = query.where(journal.c.conversation_id == conversation_id)
        await self._erase(query)

    async def add_conversation(self, conversation: Conversation) -> Conversation:
        [row] = await self._write((self._add_conversation, dict(vars(conversation))))
        return Conversation.model_validate(row._asdict())

    async def get_conversation(self, conversation_id: str) -> Conversation | None:
        if ahead := read_ahead.get():
            window = {"owner_id": ahead.user_id, "after": ahead.after, "last": ahead.last}
            rows = await self._db.read(_WITH_MESSAGES, name=conversation_id, **window)
        else:
            rows = await self._db.read(_CONVERSATION, name=conversation_id)
        if (own := next((row for row in rows if row.id is not None), None)) is None:
            return None
        if ahead and own.user_id == ahead.user_id:
            asked = self, conversation_id, max(ahead.after, own.summary_seq), ahead.last
            ahead.fetched[asked] = [row for row in rows if row is not own]
        return Conversation.model_validate(own._asdict())

    async def update_conversation(self, conversation_id: str, changes: dict[str, Any]) -> None:
        if changes:
            await self._write(
                (_CHANGE, {**changes, "name": conversation_id, "owner_id": author.get().user_id})
            )

    async def list_conversations(self, user_id: str, limit: int, offset: int) -> list[Conversation]:
        own = conversations.select().where(conversations.c.user_id == user_id)
        query = own.order_by(conversations.c.updated_at.desc(), conversations.c.id.desc())
        rows = await self._db.read(query.limit(limit).offset(offset))
        return [Conversation.model_validate(row._asdict()) for row in rows]

    async def append_messages(self, conversation_id: str, messages: Sequence[StoredMessage]) -> None:
        by = author.get()
        own = {"name": conversation_id, "owner_id": by.user_id}

        def append(transact: Transact) -> None:
            firsts: dict[str, StoredMessage] = {}
            for message in messages:
                firsts.setdefault(message.id, message)
            # The first step also locks the conversation's row, so that appenders take turns.
            steps: list[Step] = [
                (_CHANGE, own | {"updated_at": messages[-1].at}),
                (self._add_messages, own | packed(list(starmap(_message_row, enumerate(firsts.values()))))),
            ]
            for message in firsts.values():  # apart, since a database copies what it unpacks and numbers
                if files := ",".join([each.base64() for each in message.attachments]):
                    steps.append(
                        (_ADD_FILES, {"name": conversation_id, "message": message.id, "files": files})
                    )
            if not write_for(by, transact, *steps):
                by.check_owner(None)

        if messages:
            await self._db.write(append)

    async def amend_messages(self, conversation_id: str, messages: Sequence[StoredMessage]) -> None:
        by = author.get()
        own = tables.messages.update().where(_of_conversation, sa.exists().where(*_may_change))

        def step(message: StoredMessage) -> Step:
            body = f'{{"seq":{message.seq}{_message_row(0, message)["body"]}'
            change = own.where(_stored.seq == message.seq, _stored.id == message.id).values(body=body)
            return change.returning(_stored.seq), {"name": conversation_id, "owner_id": by.user_id}

        if messages:
            await self._db.write(lambda transact: write_for(by, transact, *map(step, messages)), erases=True)

    async def read_messages(
        self, conversation_id: str, after: int = 0, last: int | None = None
    ) -> list[StoredMessage]:
        ahead = read_ahead.get()
        rows = ahead.fetched.pop((self, conversation_id, after, last), None) if ahead else None
        if rows is None:
            query = _MESSAGES if last is None else _FOR_A_TURN if ahead else _LAST_MESSAGES
            rows = await self._db.read(query, name=conversation_id, after=after, last=last)
        return await threads.work_if(
            sum([len(row.body) + len(row.files or "") for row in rows]) > QUICK_CHARS,
            lambda: list(map(_message_in, sorted(rows, key=attrgetter("seq")))),
        )

    async def drop_messages(self, conversation_id: str, after: int) -> None:
        own = conversations.c.id == conversation_id
        await self._erase(
            sa.select(conversations.c.id).where(own).with_for_update(),
            conversations.update().where(own, conversations.c.summary_seq > after).values(NO_SUMMARY),
            tables.messages.delete().where(_stored.conversation_id == conversation_id, _stored.seq > after),
        )

    async def delete_conversation(self, conversation_id: str) -> None:
        await self._erase(conversations.delete().where(conversations.c.id == conversation_id))


def _message_row(place: int, message: StoredMessage) -> dict[str, Any]:
    files = message.attachments
    bare = {"at": message.at.astimezone(UTC), "attachments": [each.emptied() for each in files]}
    return {
        "seq": place,
        "id": escape(message.id),
        "body": "," + tables.message_text(message.model_copy(update=bare))[1:],
        "file_bytes": sum([len(each.data) for each in files]) or None,
    }


def _message_in(row: Any) -> StoredMessage:
    fields = from_json(row.body)
    if row.files:
        for attachment, data in zip(fields["attachments"], row.files.split(","), strict=True):
            attachment["data"] = data
    return StoredMessage.model_validate(fields)
