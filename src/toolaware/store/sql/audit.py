"""The audit port in SQL."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from operator import attrgetter
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json

from toolaware._support import threads
from toolaware._support.json_values import QUICK_CHARS, is_small
from toolaware.dto import AuditEvent, PhaseUsage, TurnSummary, UsageRow
from toolaware.dto.base import from_json
from toolaware.store.erasure import Author, author
from toolaware.store.ports import TurnFilter, UsageKey
from toolaware.store.sql import tables
from toolaware.store.sql.database import Database
from toolaware.store.sql.tables import escape, is_erased, json_text, timestamp

PRUNE_BATCH = 500  # turns to a transaction, so that pruning never keeps other writers waiting long

_TOTALS = ("calls", "input_tokens", "output_tokens", "cost_usd")
_event, _turn, _usage = tables.events.c, tables.summaries.c, tables.usage.c


class SQLAudit:
    def __init__(self, database: Database) -> None:
        self._db = database

        def insert(table: sa.Table) -> Any:
            return database.insert(table).from_select(table.c.keys(), self._unpacked(table))

        upsert = insert(tables.summaries)
        resummarised = sa.select(self._unpacked(tables.summaries).subquery().c.correlation_id)
        allowed = self._unpacked(tables.events).where(~is_erased)
        self._add_events = (
            database.insert(tables.events).from_select(_event.keys(), allowed).on_conflict_do_nothing()
        )
        self._put_summaries = upsert.on_conflict_do_update(
            index_elements=[_turn.correlation_id],
            set_={c.name: c for c in upsert.excluded if not c.primary_key},
        )
        self._drop_usage = tables.usage.delete().where(_usage.correlation_id.in_(resummarised))
        self._add_usage = insert(tables.usage)

    def _unpacked(self, table: sa.Table) -> sa.Select[Any]:
        """The rows of `table` that the parameter `rows` holds as JSON.

        A batch is then one statement with one parameter. With `executemany`, the thread would wait for the
        GIL behind a busy event loop once for every row.
        """
        rows, names = sa.bindparam("rows", type_=sa.Text), table.c.keys()
        if self._db.is_sqlite:
            row = sa.func.json_each(rows).table_valued("value").c.value
            fields = [sa.func.json_extract(row, f"$.{name}").label(name) for name in names]
            return sa.select(*fields).where(sa.true())  # SQLite's grammar needs a WHERE before ON CONFLICT
        records = sa.func.json_populate_recordset(sa.text(f"NULL::{table.name}"), sa.cast(rows, sa.JSON))
        return sa.select(records.table_valued(*names))

    async def append_audit(self, events: Sequence[AuditEvent], summaries: Sequence[TurnSummary]) -> None:
        # Rows go in key order, so that two overlapping batches cannot deadlock.
        ordered = sorted(events, key=attrgetter("correlation_id", "seq"))
        latest = [turn for _, turn in sorted({turn.correlation_id: turn for turn in summaries}.items())]
        by = author.get()

        def append(connection: sa.Connection) -> None:
            rows = packed([_event_row(event) for event in ordered])
            if not connection.execute(self._add_events, rows | values_of(by)).rowcount:
                execute_for(by, connection, sa.select(is_erased))
            if latest:
                turns = packed([_summary_row(turn) for turn in latest])
                connection.execute(self._put_summaries, turns)
                connection.execute(self._drop_usage, turns)
                connection.execute(self._add_usage, packed([row for t in latest for row in _usage_rows(t)]))

        await self._db.write(append)

    async def amend_audit(self, events: Sequence[AuditEvent]) -> None:
        new = self._unpacked(tables.events).subquery()
        same = (_event[name] == new.c[name] for name in ("correlation_id", "seq", "user_id"))
        amend = tables.events.update().where(*same).values(data=new.c.data)
        await self._db.write(
            lambda connection: connection.execute(amend, packed(list(map(_event_row, events)))).rowcount,
            erases=True,
        )

    async def read_audit(self, correlation_id: str) -> list[AuditEvent]:
        query = tables.events.select().where(_event.correlation_id == correlation_id).order_by(_event.seq)
        rows = await self._db.read(query)
        return await threads.work_if(
            not is_small([row.data for row in rows], QUICK_CHARS),
            lambda: [
                AuditEvent.model_validate(row._asdict() | {"data": from_json(row.data)}) for row in rows
            ],
        )

    async def get_summary(self, correlation_id: str) -> TurnSummary | None:
        rows = await self._db.read(sa.select(_turn.body).where(_turn.correlation_id == correlation_id))
        return TurnSummary.model_validate(json.loads(rows[0].body)) if rows else None

    async def find_turns(
        self, where: TurnFilter, limit: int, before: tuple[datetime, str] | None = None
    ) -> list[TurnSummary]:
        query, key = self._matching(where, _turn.body)
        if before:
            query = query.where(sa.tuple_(*key) < before)
        rows = await self._db.read(query.order_by(*(column.desc() for column in key)).limit(limit))
        return [TurnSummary.model_validate(json.loads(row.body)) for row in rows]

    async def total_usage(self, where: TurnFilter, by: UsageKey) -> list[UsageRow]:
        source, name = (_turn, _turn.user_id) if by == "user" else (_usage, _usage.name)
        sums = [sa.func.sum(source[total]).label(total) for total in _TOTALS]
        query, _ = self._matching(where, name.label("key"), sa.func.count().label("turns"), *sums)
        if by != "user":
            query = query.join_from(tables.summaries, tables.usage).where(_usage.kind == by)
        rows = await self._db.read(query.group_by(name))
        return sorted((UsageRow.model_validate(row._asdict()) for row in rows), key=attrgetter("key"))

    async def prune_audit(self, where: TurnFilter) -> int:
        def prune(connection: sa.Connection) -> int:
            ids = connection.scalars(self._matching(where, _turn.correlation_id)[0].limit(PRUNE_BATCH)).all()
            connection.execute(tables.events.delete().where(_event.correlation_id.in_(ids)))
            return connection.execute(tables.summaries.delete().where(_turn.correlation_id.in_(ids))).rowcount

        total = 0
        while count := await self._db.write(prune, erases=True):
            total += count
        if where.tool is where.status is where.conversation_id is None:
            await self._prune_unsummarised(where)
        return total

    async def _prune_unsummarised(self, where: TurnFilter) -> None:
        """Walk the primary key in pages: an index by user or time would slow every append."""

        def prune(ids: list[str], connection: sa.Connection) -> int:
            meant = _within(where, _event.user_id, _event.at)
            unsummarised = ~sa.exists().where(_turn.correlation_id == _event.correlation_id)
            query = tables.events.delete().where(_event.correlation_id.in_(ids), unsummarised, *meant)
            return connection.execute(query).rowcount

        ids = sa.select(_event.correlation_id).distinct().order_by(_event.correlation_id).limit(PRUNE_BATCH)
        page = ids.subquery()
        while rows := await self._db.read(
            sa.select(page.c.correlation_id, _turn.status)
            .outerjoin(tables.summaries, _turn.correlation_id == page.c.correlation_id)
            .order_by(page.c.correlation_id)
        ):
            if loose := [row.correlation_id for row in rows if row.status is None]:
                await self._db.write(partial(prune, loose), erases=True)
            page = ids.where(_event.correlation_id > rows[-1].correlation_id).subquery()

    def _matching(self, where: TurnFilter, *columns: Any) -> tuple[sa.Select[Any], tuple[Any, Any]]:
        """A query of the turns that are meant, and the two columns by which an index has them in order."""
        query, indexed = sa.select(*columns).select_from(tables.summaries), _turn
        # A user or a conversation has few turns, and a tool or a status may have nearly all. SQLite has no
        # statistics to tell it so, and is steered; the same hints would spoil PostgreSQL's estimates.
        narrow, steer = where.user_id is not None or where.conversation_id is not None, self._db.is_sqlite
        if where.tool is not None:
            planned = tables.usage.alias("planned")
            uses = (planned.c.correlation_id == _turn.correlation_id) & (
                planned.c.lookup == _lookup("tool", where.tool)
            )
            if narrow or where.status not in (None, "completed"):
                # With the time, each probe lands beside the last one in the index, and not at a random id.
                beside = [planned.c.started_at == _turn.started_at] if steer else []
                query = query.where(sa.exists().where(uses, *beside))
            else:
                query, indexed = query.join(planned, uses), planned.c
        if where.status is not None:
            status = _turn.status.concat("") if narrow and steer else _turn.status  # hides its index
            query = query.where(status == where.status)
        if where.conversation_id is not None:
            query = query.where(_turn.conversation_id == where.conversation_id)
        query = query.where(*_within(where, _turn.user_id, indexed.started_at))
        return query, (indexed.started_at, indexed.correlation_id)


def _within(where: TurnFilter, user_id: Any, at: Any) -> Iterator[sa.ColumnElement[bool]]:
    if where.user_id is not None:
        yield user_id == where.user_id
    if where.since is not None:
        yield at >= where.since
    if where.until is not None:
        yield at < where.until


def _lookup(kind: str, name: str) -> str:
    """A short stand-in for a name: a model may invent one that is too long for an index."""
    return hashlib.blake2b(f"{kind}:{name}".encode(errors="surrogatepass"), digest_size=16).hexdigest()


def values_of(by: Author) -> dict[str, Any]:
    return {"marks": by.marks, "began": by.began}


def execute_for(by: Author, connection: sa.Connection, statement: sa.Executable, **values: Any) -> Any:
    """The row, if any, of a statement whose last column is `is_erased`. Raises if so, which rolls it back."""
    row = connection.execute(statement, values | values_of(by)).one_or_none()
    if row and row[-1]:
        raise by.refusal()
    return row


def packed(rows: list[dict[str, Any]]) -> dict[str, str]:
    return {"rows": to_json(rows).decode()}


def _event_row(event: AuditEvent) -> dict[str, Any]:
    return {
        "correlation_id": escape(event.correlation_id),
        "seq": event.seq,
        "at": timestamp(event.at),
        "user_id": escape(event.user_id),
        "kind": escape(event.kind),
        "phase": event.phase and escape(event.phase),
        "version": event.version,
        "data": json_text(event.data),
    }


def _totals_row(turn: TurnSummary, models: list[PhaseUsage]) -> dict[str, Any]:
    totals = {total: sum(getattr(model, total) or 0 for model in models) for total in _TOTALS}
    return {"correlation_id": escape(turn.correlation_id), "started_at": timestamp(turn.started_at), **totals}


def _summary_row(turn: TurnSummary) -> dict[str, Any]:
    return _totals_row(turn, turn.models) | {
        "user_id": escape(turn.user_id),
        "conversation_id": turn.conversation_id and escape(turn.conversation_id),
        "status": turn.status,
        "body": json_text(turn),
    }


def _usage_rows(turn: TurnSummary) -> Iterator[dict[str, Any]]:
    def named(kind: str, name: str) -> dict[str, Any]:
        return {"kind": kind, "name": escape(name), "lookup": _lookup(kind, name)}

    for tool, steps in turn.tools.items():
        yield _totals_row(turn, turn.models) | named("tool", tool) | {"calls": steps}
    for model in {usage.model for usage in turn.models}:
        yield _totals_row(turn, [u for u in turn.models if u.model == model]) | named("model", model)
