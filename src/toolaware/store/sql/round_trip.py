"""A whole transaction on PostgreSQL in one round trip.

The statements go out together in libpq's pipeline mode, where all that precedes a sync is one transaction with no
BEGIN or COMMIT. Values stay parameters, so that the server's log and `pg_stat_activity` show none. psycopg's own
pipeline writes each statement to the socket by itself, and a process that froze between two would keep its locks.
"""

import selectors
from collections import namedtuple
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg import pq
from psycopg.adapt import PyFormat, Transformer
from sqlalchemy.dialects.postgresql.psycopg import dialect

from toolaware.store.sql.engines import BEGIN

_DIALECT: sa.Dialect = dialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # these need no descriptor


class _Compiled:
    def __init__(self, statement: Any, names: tuple[str, ...]) -> None:
        self._compiled = statement.compile(dialect=_DIALECT, column_keys=list(names))
        self._writers = {
            name: write
            for bind, name in self._compiled.bind_names.items()
            if (write := bind.type.dialect_impl(_DIALECT).bind_processor(_DIALECT))
        }
        columns = statement.exported_columns
        self._row: Any = namedtuple("Row", list(map(str, columns.keys())), rename=True)  # type: ignore[misc]
        self._readers = [
            (at, column.type.process_result_value)
            for at, column in enumerate(columns)
            if isinstance(column.type, sa.TypeDecorator)
        ]

    def bound(self, values: dict[str, Any]) -> tuple[str, list[Any]]:
        state = self._compiled.construct_expanded_state(values)
        given, writers = state.parameters, self._writers | state.processors  # those are of a list's items
        return state.statement, [
            writers[name](given[name]) if name in writers else given[name] for name in state.positiontup
        ]

    def row(self, fields: Sequence[Any]) -> Any:
        fields = list(fields)
        for at, read in self._readers:
            fields[at] = read(fields[at], _DIALECT)
        return self._row._make(fields)


_compiled = lru_cache(128)(_Compiled)


class RoundTrips:
    def __init__(self) -> None:
        # Set once `setup` has failed because the server's default isolation is not READ COMMITTED.
        self._must_begin = False

    def run(
        self, connection: psycopg.Connection[Any], setup: str, steps: Sequence[tuple[Any, dict[str, Any]]]
    ) -> list[Sequence[Any]]:
        """The rows of each step. If this raises, the connection may be in any state."""
        compiled = [_compiled(statement, tuple(values)) for statement, values in steps]
        queries = [each.bound(values) for each, (_, values) in zip(compiled, steps, strict=True)]
        adapt, has_begin = Transformer(connection), self._must_begin
        before, after = ([BEGIN, setup], ["COMMIT"]) if has_begin else ([setup], [])
        try:
            results = _exchange(
                connection.pgconn, adapt, [*((q, []) for q in before), *queries, *((q, []) for q in after)]
            )
        except psycopg.errors.ActiveSqlTransaction:
            if has_begin:
                raise
            self._must_begin = True
            return self.run(connection, setup, steps)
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


def _exchange(link: pq.abc.PGconn, adapt: Any, queries: list[tuple[str, list[Any]]]) -> list[pq.abc.PGresult]:
    link.enter_pipeline_mode()
    for text, values in queries:
        dumped = adapt.dump_sequence(values, [PyFormat.AUTO] * len(values))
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
    return results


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
