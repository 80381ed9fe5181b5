"""The audit port in SQL."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json

from toolaware._support import memory, threads
from toolaware._support.json_values import QUICK_CHARS
from toolaware.dto import AuditEvent, PhaseUsage, TurnSummary, UsageRow
from toolaware.dto.base import from_json
from toolaware.store.erasure import Author, author
from toolaware.store.ports import TurnFilter, UsageKey
from toolaware.store.sql import tables
from toolaware.store.sql.database import LARGE_CHARS, Database, Step, Transact
from toolaware.store.sql.tables import escape, is_erased, json_text, timestamp

PRUNE_BATCH = 500  # turns to a transaction, so that pruning never keeps other writers waiting long

_TOTALS = ("calls", "input_tokens", "output_tokens", "cost_usd")
_QUICK = 4  # zlib's level
_MICROSECOND = timedelta(microseconds=1)
_event, _turn, _usage = tables.events.c, tables.summaries.c, tables.usage.c
_name_of = attrgetter("correlation_id", "seq")

_IS_ERASED = sa.select(is_erased)
_RUNS = (
    tables.events.select()
    .where(_event.correlation_id.in_(sa.bindparam("names", expanding=True)))
    .order_by(_event.seq)
)
# Of a row that nobody has changed since it was read.
_AS_READ = [
    _event[name].is_not_distinct_from(sa.bindparam(f"old_{name}", type_=_event[name].type))
    if _event[name].nullable
    else _event[name] == sa.bindparam(f"old_{name}")
    for name in ("correlation_id", "seq", "data", "run")
]
_DROP_RUN = tables.events.delete().where(*_AS_READ).returning(_event.seq)


class SQLAudit:
    def __init__(self, database: Database) -> None:
        self._db = database

        def insert(table: sa.Table, *conditions: Any, rows: sa.Subquery | None = None) -> Any:
            allowed = sa.select(self._unpacked(table) if rows is None else rows).where(
                ~is_erased, *conditions
            )
            return database.insert(table).from_select(table.c.keys(), allowed)

        new, upsert = self._unpacked(tables.events), insert(tables.summaries)
        overlaps = sa.exists().where(
            _event.correlation_id == new.c.correlation_id,
            sa.func.coalesce(_event.last_seq, _event.seq) >= new.c.seq,
        )
        self._add_next, self._add_missing = (
            insert(tables.events, *conditions, rows=new).on_conflict_do_nothing().returning(_event.seq)
            for conditions in ([~overlaps], [])
        )
        self._change_run = (
            tables.events.update()
            .where(*_AS_READ, _event.correlation_id == new.c.correlation_id)
            .values(dict(new.c.items()))
            .returning(_event.seq)
        )
        self._put_summaries = upsert.on_conflict_do_update(
            index_elements=[_turn.correlation_id],
            set_={c.name: c for c in upsert.excluded if not c.primary_key},
        )
        resummarised = _usage.correlation_id.in_(sa.bindparam("names", expanding=True))
        self._drop_usage = tables.usage.delete().where(resummarised, ~is_erased)
        self._add_usage = insert(tables.usage)

    def _unpacked(self, table: sa.Table) -> sa.Subquery:
        """The rows of `table` that the parameter `rows` holds as JSON.

        A batch is then one statement with one parameter. With `executemany`, the thread would wait for the
        GIL behind a busy event loop once for every row.
        """
        rows, names = sa.bindparam("rows", type_=sa.Text), table.c.keys()
        if self._db.is_sqlite:
            row = sa.func.json_each(rows).table_valued("value").c.value
            fields = [sa.func.json_extract(row, f"$.{name}").label(name) for name in names]
            return sa.select(*fields).subquery()
        records = sa.func.json_populate_recordset(sa.text(f"NULL::{table.name}"), sa.cast(rows, sa.JSON))
        return sa.select(records.table_valued(*names)).subquery()

    async def append_audit(self, events: Sequence[AuditEvent], summaries: Sequence[TurnSummary]) -> None:
        # Rows go in key order, so that two overlapping batches cannot deadlock.
        latest = [turn for _, turn in sorted({turn.correlation_id: turn for turn in summaries}.items())]
        by, distinct = author.get(), _distinct(events)

        def append(transact: Transact) -> None:
            left, add, more = distinct, self._add_next, self._summarising(latest)
            # Nearly always they follow all that their turns have, and go in at once. Else some are repeats.
            while left or more:
                runs = [list(run) for _, run in groupby(left, attrgetter("correlation_id", "user_id"))]
                added = write_for(by, transact, (add, packed(list(map(self._run_row, runs)))), *more)
                if len(added) == len(runs):
                    return
                stored = {_name_of(e) for row in _runs_of(transact, left) for e in _events_in(row)}
                left, add, more = [e for e in left if _name_of(e) not in stored], self._add_missing, []

        await self._db.write(append)

    def _run_row(self, events: list[AuditEvent]) -> dict[str, Any]:
        first = events[0]
        start = first.at.astimezone(UTC)  # in another zone, a difference would be that of the wall clock
        each = [
            json_text([e.seq, (e.at - start) // _MICROSECOND, e.kind, e.phase, e.version, e.data])
            for e in events
        ]
        run = f"[{','.join(each)}]"
        if len(run) > LARGE_CHARS:
            memory.give_back_soon()
        return {
            "correlation_id": escape(first.correlation_id),
            "seq": first.seq,
            "at": timestamp(start),
            "user_id": escape(first.user_id),
            "kind": escape(first.kind),
            "phase": first.phase and escape(first.phase),
            "version": first.version,
            "data": "{}",
            "last_seq": events[-1].seq,
            # The server's own compression would take more of its time, and leave half as much again.
            "run": run if self._db.is_sqlite else "\\x" + zlib.compress(run.encode(), _QUICK).hex(),
        }

    def _summarising(self, turns: list[TurnSummary]) -> list[Step]:
        if not turns:
            return []
        return [
            (self._put_summaries, packed([_summary_row(turn) for turn in turns])),
            (self._drop_usage, {"names": [turn.correlation_id for turn in turns]}),
            (self._add_usage, packed([row for turn in turns for row in _usage_rows(turn)])),
        ]

    async def amend_audit(self, events: Sequence[AuditEvent]) -> None:
        data = {(*_name_of(event), event.user_id): event.data for event in events}

        def amended(old: AuditEvent) -> AuditEvent:
            return old.model_copy(update={"data": data.get((*_name_of(old), old.user_id), old.data)})

        query = _RUNS, {"names": list({event.correlation_id for event in events})}
        await self._db.write(partial(self._rewrite, query, partial(map, amended)), erases=True)

    def _rewrite(
        self, query: Step, change: Callable[[list[AuditEvent]], Iterable[AuditEvent]], transact: Transact
    ) -> None:
        """Change the events of each row that `query` finds. A row stays in its place, where an erasure finds it."""
        while True:
            steps: list[Step] = []
            for row in transact([query])[0]:
                if (new := list(change(old := _events_in(row)))) != old:
                    as_read = {f"old_{n}": getattr(row, n) for n in ("correlation_id", "seq", "data", "run")}
                    steps.append(
                        (self._change_run, as_read | packed([self._run_row(new)]))
                        if new
                        else (_DROP_RUN, as_read)
                    )
            if not steps or all(transact(steps)):
                return

    async def read_audit(self, correlation_id: str) -> list[AuditEvent]:
        rows = await self._db.read(_RUNS, names=[correlation_id])
        return await threads.work_if(
            any(isinstance(row.run, bytes) for row in rows)  # of any size
            or sum(len(row.run or row.data) for row in rows) > QUICK_CHARS,
            lambda: _distinct([event for row in rows for event in _events_in(row)]),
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
        def prune(transact: Transact) -> int:
            [rows] = transact([(self._matching(where, _turn.correlation_id)[0].limit(PRUNE_BATCH), {})])
            ids = [row.correlation_id for row in rows]
            events, summaries = (
                table.delete().where(table.c.correlation_id.in_(ids))
                for table in (tables.events, tables.summaries)
            )
            return len(transact([(events, {}), (summaries.returning(_turn.status), {})])[1]) if ids else 0

        total = 0
        while count := await self._db.write(prune, erases=True):
            total += count
        if where.tool is where.status is where.conversation_id is None:
            await self._prune_unsummarised(where)
        return total

    async def _prune_unsummarised(self, where: TurnFilter) -> None:
        """Walk the primary key in pages: an index by user or time would slow every append."""

        def spared(events: list[AuditEvent]) -> Iterator[AuditEvent]:
            return (event for event in events if not all(_within(where, event.user_id, event.at)))

        unsummarised = _RUNS.where(~sa.exists().where(_turn.correlation_id == _event.correlation_id))
        if where.user_id is not None:
            unsummarised = unsummarised.where(_event.user_id == where.user_id)
        ids = sa.select(_event.correlation_id).distinct().order_by(_event.correlation_id).limit(PRUNE_BATCH)
        page = ids.subquery()
        while rows := await self._db.read(
            sa.select(page.c.correlation_id, _turn.status)
            .outerjoin(tables.summaries, _turn.correlation_id == page.c.correlation_id)
            .order_by(page.c.correlation_id)
        ):
            if loose := [row.correlation_id for row in rows if row.status is None]:
                await self._db.write(
                    partial(self._rewrite, (unsummarised, {"names": loose}), spared), erases=True
                )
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


def _within(where: TurnFilter, user_id: Any, at: Any) -> Iterator[Any]:
    """The conditions on these columns, or whether these values meet each."""
    if where.user_id is not None:
        yield user_id == where.user_id
    if where.since is not None:
        yield at >= where.since
    if where.until is not None:
        yield at < where.until


def _lookup(kind: str, name: str) -> str:
    """A short stand-in for a name: a model may invent one that is too long for an index."""
    return hashlib.blake2b(f"{kind}:{name}".encode(errors="surrogatepass"), digest_size=16).hexdigest()


def write_for(by: Author, transact: Transact, *steps: Step) -> Sequence[Any]:
    """The first step's rows, from steps that do nothing if `is_erased`. Only with no rows is that asked, and raised."""
    erasure = {"marks": by.marks, "began": by.began}
    rows = transact([(statement, values | erasure) for statement, values in steps])[0]
    if not rows and by.marks and transact([(_IS_ERASED, erasure)])[0][0][0]:
        raise by.refusal()
    return rows


def packed(rows: list[dict[str, Any]]) -> dict[str, str]:
    return {"rows": to_json(rows).decode()}


def _distinct(events: Sequence[AuditEvent]) -> list[AuditEvent]:
    """In order, and of two with one `seq` the first."""
    by_name = dict(zip(map(_name_of, reversed(events)), reversed(events), strict=True))
    return [by_name[name] for name in sorted(by_name)]


def _runs_of(transact: Transact, events: list[AuditEvent]) -> Sequence[Any]:
    return transact([(_RUNS, {"names": list({event.correlation_id for event in events})})])[0]


def _events_in(row: Any) -> list[AuditEvent]:
    if row.run is None:
        run: list[list[Any]] = [[row.seq, 0, row.kind, row.phase, row.version, from_json(row.data)]]
    else:
        run = from_json(zlib.decompress(row.run) if isinstance(row.run, bytes) else row.run)
    return [
        AuditEvent(
            correlation_id=row.correlation_id,
            seq=seq,
            at=row.at + after * _MICROSECOND,
            kind=kind,
            phase=phase,
            data=data,
            user_id=row.user_id,
            version=version,
        )
        for seq, after, kind, phase, version, data in run
    ]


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
