"""`SQLStore`: the journal and conversation ports in SQL, joined to the audit's."""

import json
from collections.abc import Sequence
from datetime import UTC
from typing import Any

import sqlalchemy as sa

from toolaware._support import threads
from toolaware._support.json_values import QUICK_CHARS, is_small
from toolaware.dto import Conversation, StoredMessage
from toolaware.dto.base import from_json
from toolaware.store.erasure import MARK_PREFIX, author
from toolaware.store.ports import NO_SUMMARY, TurnRecord
from toolaware.store.sql import tables
from toolaware.store.sql.audit import SQLAudit, execute_for, packed
from toolaware.store.sql.database import Database
from toolaware.store.sql.tables import conversations, escape, feed, is_erased, journal, json_text

_stored = tables.messages.c
_of_conversation = _stored.conversation_id == sa.bindparam("conversation")

# What most turns ask is built once: to build a statement costs as much as to run it.
_TURNS = journal.select().where(journal.c.correlation_id.in_(sa.bindparam("names", expanding=True)))
_CONVERSATION = conversations.select().where(conversations.c.id == sa.bindparam("conversation"))
_TOUCH = (
    conversations.update()
    .where(conversations.c.id == sa.bindparam("conversation"))
    .returning(conversations.c.user_id, is_erased)
)
_MESSAGES = (
    sa.select(_stored.body)
    .where(_of_conversation, _stored.seq > sa.bindparam("after"))
    .order_by(_stored.seq.desc())
)
_LAST_MESSAGES = _MESSAGES.limit(sa.bindparam("last", type_=sa.Integer))
_KNOWN_AND_LAST = sa.union_all(
    sa.select(_stored.id, _stored.seq).where(
        _of_conversation, _stored.id.in_(sa.bindparam("names", expanding=True))
    ),
    sa.select(sa.null(), sa.func.coalesce(sa.func.max(_stored.seq), 0)).where(_of_conversation),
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
        self._add_messages = tables.messages.insert().from_select(
            _stored.keys(), self._unpacked(tables.messages)
        )
        # An update that changes nothing, so that the row that won is returned by the same statement.
        self._add_conversation = (
            self._db.insert(conversations)
            .on_conflict_do_update(index_elements=["id"], set_={"user_id": conversations.c.user_id})
            .returning(conversations, is_erased)
        )

    async def aclose(self) -> None:
        await self._db.aclose()

    async def _delete(self, statement: sa.Delete) -> None:
        await self._db.write(lambda connection: connection.execute(statement).rowcount, erases=True)

    async def load_turn(self, correlation_id: str) -> TurnRecord | None:
        return next(iter(await self.load_turns([correlation_id])), None)

    async def load_turns(self, correlation_ids: Sequence[str]) -> list[TurnRecord]:
        return await self._turns(_TURNS, names=list(correlation_ids))

    async def paused_turns(self, user_id: str, limit: int) -> list[TurnRecord]:
        own = journal.select().where(journal.c.user_id == user_id, journal.c.state == "paused")
        return await self._turns(own.order_by(journal.c.expires_at.desc()).limit(limit))

    async def _turns(self, query: sa.Select[Any], **values: Any) -> list[TurnRecord]:
        rows = await self._db.read(query, **values)
        return [TurnRecord(**row._asdict() | {"claims": tuple(json.loads(row.claims))}) for row in rows]

    async def save_turn(self, record: TurnRecord) -> bool:
        row = vars(record) | {"claims": json_text(record.claims)}
        name, by = record.correlation_id, author.get()
        statement: sa.Insert | sa.Update
        if record.version == 1:
            statement = self._db.insert(journal).values(row).on_conflict_do_nothing()
        else:
            previous = (
                journal.c.correlation_id == row.pop("correlation_id"),
                journal.c.version == record.version - 1,
            )
            statement = journal.update().where(*previous).values(row)
        return await self._db.write(
            lambda connection: execute_for(by, connection, statement.returning(is_erased)) is not None,
            erases=record.state == "ended" and record.version > 1,
            mark=name if name.startswith(MARK_PREFIX) else None,
        )

    async def append_feed(self, correlation_id: str, item: str) -> None:
        by = author.get()
        turn = sa.select(is_erased).where(journal.c.correlation_id == correlation_id).with_for_update()

        def append(connection: sa.Connection) -> None:
            if execute_for(by, connection, turn):
                seq = _last_seq(feed.c.correlation_id, correlation_id).scalar_subquery() + 1
                connection.execute(feed.insert().values(correlation_id=correlation_id, seq=seq, item=item))

        await self._db.write(append)

    async def read_feed(self, correlation_id: str, skip: int) -> list[str]:
        query = sa.select(feed.c.item).where(feed.c.correlation_id == correlation_id, feed.c.seq > skip)
        return [row.item for row in await self._db.read(query.order_by(feed.c.seq))]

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
        await self._delete(query)

    async def add_conversation(self, conversation: Conversation) -> Conversation:
        by, values = author.get(), vars(conversation)
        row = await self._db.write(
            lambda connection: execute_for(by, connection, self._add_conversation, **values)
        )
        return Conversation.model_validate(dict(zip(conversations.c.keys(), row[:-1], strict=True)))

    async def get_conversation(self, conversation_id: str) -> Conversation | None:
        rows = await self._db.read(_CONVERSATION, conversation=conversation_id)
        return Conversation.model_validate(rows[0]._asdict()) if rows else None

    async def update_conversation(self, conversation_id: str, changes: dict[str, Any]) -> None:
        by, own = author.get(), conversations.update().where(conversations.c.id == conversation_id)
        if by.user_id is not None:
            own = own.where(conversations.c.user_id == by.user_id)
        if changes:
            change = own.values(changes).returning(is_erased)
            await self._db.write(lambda connection: execute_for(by, connection, change))

    async def list_conversations(self, user_id: str, limit: int, offset: int) -> list[Conversation]:
        own = conversations.select().where(conversations.c.user_id == user_id)
        query = own.order_by(conversations.c.updated_at.desc(), conversations.c.id.desc())
        rows = await self._db.read(query.limit(limit).offset(offset))
        return [Conversation.model_validate(row._asdict()) for row in rows]

    async def append_messages(self, conversation_id: str, messages: Sequence[StoredMessage]) -> None:
        own, by = {"conversation": conversation_id}, author.get()

        def append(connection: sa.Connection) -> None:
            # This also locks the row, so that appenders take turns.
            touched = execute_for(by, connection, _TOUCH, **own, updated_at=messages[-1].at)
            if touched is None:
                execute_for(by, connection, sa.select(is_erased))
            by.check_owner(touched.user_id if touched else None)
            if touched is None:
                return
            found = connection.execute(_KNOWN_AND_LAST, {**own, "names": [m.id for m in messages]}).all()
            seen, seq = {row.id for row in found}, max(row.seq for row in found)
            rows = []
            for message in messages:
                if message.id not in seen:
                    seen.add(message.id)
                    seq += 1
                    numbered = message.model_copy(update={"seq": seq, "at": message.at.astimezone(UTC)})
                    body = tables.message_text(numbered)
                    rows.append(
                        {
                            "conversation_id": escape(conversation_id),
                            "seq": seq,
                            "id": escape(message.id),
                            "body": body,
                        }
                    )
            if rows:
                connection.execute(self._add_messages, packed(rows))

        if messages:
            await self._db.write(append)

    async def read_messages(
        self, conversation_id: str, after: int = 0, last: int | None = None
    ) -> list[StoredMessage]:
        query = _MESSAGES if last is None else _LAST_MESSAGES
        rows = await self._db.read(query, conversation=conversation_id, after=after, last=last)
        bodies = [row.body for row in reversed(rows)]
        return await threads.work_if(
            not is_small(bodies, QUICK_CHARS),
            lambda: [StoredMessage.model_validate(from_json(b)) for b in bodies],
        )

    async def drop_messages(self, conversation_id: str, after: int) -> None:
        own = conversations.c.id == conversation_id

        def drop(connection: sa.Connection) -> int:
            connection.execute(sa.select(conversations.c.id).where(own).with_for_update()).close()
            connection.execute(
                conversations.update().where(own, conversations.c.summary_seq > after).values(NO_SUMMARY)
            )
            later = tables.messages.delete().where(
                _stored.conversation_id == conversation_id, _stored.seq > after
            )
            return connection.execute(later).rowcount

        await self._db.write(drop, erases=True)

    async def delete_conversation(self, conversation_id: str) -> None:
        await self._delete(conversations.delete().where(conversations.c.id == conversation_id))


def _last_seq(parent: sa.Column[str], value: str) -> sa.Select[Any]:
    return sa.select(sa.func.coalesce(sa.func.max(parent.table.c.seq), 0)).where(parent == value)
