"""A whole transaction on PostgreSQL in one round trip.

The statements go out together in libpq's pipeline mode, where all that precedes a sync is one transaction with no
BEGIN or COMMIT. Values stay parameters, so that the server's log and `pg_stat_activity` show none. psycopg's own
pipeline writes each statement to the socket by itself, and a process that froze between two would keep its locks.
"""

import selectors
import uuid
from collections import namedtuple
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import psycopg
import sqlalchemy as sa
from psycopg import pq
from psycopg.adapt import PyFormat, Transformer
from sqlalchemy.dialects.postgresql.psycopg import dialect

from toolaware.store.sql.engines import BEGIN

PREPARE_AFTER = 5  # uses. To plan a turn's statements takes the server longer than to run them.
MAX_PREPARED, MAX_PREPARED_VALUES = 100, 30  # on one connection; in one statement
MAX_KEPT_ITEMS = 100  # of a list, in a statement that stays compiled

_DIALECT: sa.Dialect = dialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # these need no descriptor


class _Place(NamedTuple):
    name: str
    at: int | None = None  # in a list


class _Query(NamedTuple):
    text: str
    values: Sequence[Any] = ()
    recurs: bool = False  # so often that it is worth preparing


class _Compiled:
    """A statement, for parameters of these names. Those that are lists are given with their lengths."""

    def __init__(self, statement: Any, lengths: tuple[tuple[str, int | None], ...]) -> None:
        compiled = statement.compile(dialect=_DIALECT, column_keys=[name for name, _ in lengths])
        binds = {name: bind for bind, name in compiled.bind_names.items()}
        # Each parameter is given its own address as its value, to see where it ends up.
        state = compiled.construct_expanded_state(
            {
                name: _Place(name) if n is None else [_Place(name, at) for at in range(n)]
                for name, n in lengths
            }
        )
        writers = state.processors | {
            name: bind.type.dialect_impl(_DIALECT).bind_processor(_DIALECT) for name, bind in binds.items()
        }
        self._text, self._uses = state.statement, 0
        self._parameters = [(state.parameters[name], writers.get(name)) for name in state.positiontup]
        columns = statement.exported_columns
        self._row: Any = namedtuple("Row", list(map(str, columns.keys())), rename=True)  # type: ignore[misc]
        self._readers = [
            (at, column.type.process_result_value)
            for at, column in enumerate(columns)
            if isinstance(column.type, sa.TypeDecorator)
        ]

    def bound(self, values: dict[str, Any]) -> _Query:
        bound = []
        for value, write in self._parameters:
            if type(value) is _Place:
                value = values[value.name] if value.at is None else values[value.name][value.at]
            bound.append(write(value) if write else value)
        self._uses += 1
        return _Query(self._text, bound, self._uses > PREPARE_AFTER and len(bound) <= MAX_PREPARED_VALUES)

    def row(self, fields: Sequence[Any]) -> Any:
        fields = list(fields)
        for at, read in self._readers:
            fields[at] = read(fields[at], _DIALECT)
        return self._row._make(fields)


_compiled = lru_cache(256)(_Compiled)


def _compile(statement: Any, values: dict[str, Any]) -> _Compiled:
    lengths = tuple([(n, len(v) if isinstance(v, list | tuple) else None) for n, v in values.items()])
    is_long = max([length or 0 for _, length in lengths], default=0) > MAX_KEPT_ITEMS
    return (_Compiled if is_long else _compiled)(statement, lengths)


def note_pooler(connection: psycopg.Connection[Any], record: Any) -> None:
    """Statements are prepared only on a server process that is ours alone. A pooler makes up its id."""
    with connection.transaction():
        is_direct = connection.execute("SELECT pg_backend_pid()").fetchone() == (connection.info.backend_pid,)
    record.info["prepared"] = {} if is_direct else None


class RoundTrips:
    def __init__(self) -> None:
        # Set once `setup` has failed because the server's default isolation is not READ COMMITTED.
        self._must_begin = False

    def run(
        self, pooled: Any, setup: str, keys: list[int], steps: Sequence[tuple[Any, dict[str, Any]]]
    ) -> list[Sequence[Any]]:
        """The rows of each step. If this raises, the connection may be in any state."""
        connection, compiled = pooled.dbapi_connection, [_compile(*step) for step in steps]
        queries = [each.bound(values) for each, (_, values) in zip(compiled, steps, strict=True)]
        adapt, has_begin = Transformer(connection), self._must_begin
        first = _Query(setup, keys, all(query.recurs for query in queries))
        before, after = ([_Query(BEGIN), first], [_Query("COMMIT")]) if has_begin else ([first], [])
        queries = [*before, *queries, *after]
        try:
            results = _exchange(connection.pgconn, adapt, queries, pooled.info["prepared"])
        except psycopg.errors.ActiveSqlTransaction:
            if has_begin:
                raise
            self._must_begin = True
            return self.run(pooled, setup, keys, steps)
        rows: list[Sequence[Any]] = []
        for each, result in zip(compiled, results[len(before) :], strict=False):
            adapt.set_pgresult(result)
            rows.append(adapt.load_rows(0, result.ntuples, each.row) if result.ntuples else [])
        return rows


def refuse_closed(connection: psycopg.Connection[Any], *_: object) -> None:
    """Has the pool replace it. A server says nothing on an idle connection, unless that it is ending it."""
    if connection.closed or _is_ready(connection.pgconn, selectors.EVENT_READ, 0):
        raise sa.exc.DisconnectionError


def _is_ready(link: pq.abc.PGconn, events: int, seconds: float | None = None) -> bool:
    with _Selector() as selector:
        selector.register(link.socket, events)
        return bool(selector.select(seconds))


def _exchange(
    link: pq.abc.PGconn, adapt: Any, queries: list[_Query], prepared: dict[Any, bytes] | None
) -> list[pq.abc.PGresult]:
    link.enter_pipeline_mode()
    new: dict[Any, bytes] = {}
    unasked: list[int] = []  # the places of the results that only say a statement was prepared
    for at, (text, values, recurs) in enumerate(queries):
        dumped = adapt.dump_sequence(values, [PyFormat.AUTO] * len(values))
        key = text, adapt.types
        if prepared and key in prepared:
            link.send_query_prepared(prepared[key], dumped, adapt.formats)
        elif recurs and prepared is not None and len(prepared) < MAX_PREPARED and key not in new:
            new[key], unasked = uuid.uuid4().hex.encode(), [*unasked, at + len(unasked)]
            link.send_prepare(new[key], text.encode(adapt.encoding), adapt.types)
            link.send_query_prepared(new[key], dumped, adapt.formats)
        else:
            link.send_query_params(text.encode(adapt.encoding), dumped, adapt.types, adapt.formats)
    link.pipeline_sync()
    while link.flush():
        _is_ready(link, selectors.EVENT_READ | selectors.EVENT_WRITE)
        link.consume_input()
    results = list(_results(link))
    link.exit_pipeline_mode()
    for result in results:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise _error(result)
    if prepared is not None:
        prepared.update(new)
    return [result for at, result in enumerate(results) if at not in unasked]


def _results(link: pq.abc.PGconn) -> Iterator[pq.abc.PGresult]:
    while link.status == pq.ConnStatus.OK:
        if link.is_busy():
            _is_ready(link, selectors.EVENT_READ)
            link.consume_input()
        elif result := link.get_result():
            if result.status == pq.ExecStatus.PIPELINE_SYNC:
                return
            yield result
    raise psycopg.OperationalError("The connection was lost.")


def _error(result: pq.abc.PGresult) -> psycopg.Error:
    fields = (pq.DiagnosticField.SQLSTATE, pq.DiagnosticField.MESSAGE_PRIMARY)
    state, message = ((result.error_field(field) or b"").decode(errors="replace") for field in fields)
    try:
        return psycopg.errors.lookup(state)(message)
    except KeyError:  # a code that psycopg does not know, or none
        return (psycopg.DataError if state.startswith("22") else psycopg.OperationalError)(message)
