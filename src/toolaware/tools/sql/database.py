"""Running one statement within limits that the database itself enforces."""

import json
import logging
import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from toolaware._support.logs import log
from toolaware._support.postgres import search_path, split_schema
from toolaware.errors import ConfigError, OutcomeUnknown, ToolError, needs_extra

if TYPE_CHECKING:
    from sqlalchemy import Engine

MAX_TABLES_CHARS = 8_000
MAX_SQLITE_VALUE_BYTES = 1_000_000

_COLUMNS = {
    "sqlite": """
        SELECT t.name, c.name, c.type FROM sqlite_master AS t, pragma_table_info(t.name) AS c
        WHERE t.type IN ('table', 'view') AND t.name NOT GLOB 'sqlite_*' ORDER BY t.name, c.cid""",
    "postgresql": """
        SELECT t.oid::regclass::text, quote_ident(c.attname), format_type(c.atttypid, NULL)
        FROM pg_class AS t JOIN pg_attribute AS c ON c.attrelid = t.oid
        WHERE t.relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT t.relispartition
          AND t.relnamespace::regnamespace::text !~ '^(pg_|information_schema$)'
          AND c.attnum > 0 AND NOT c.attisdropped AND has_column_privilege(t.oid, c.attnum, 'SELECT')
        ORDER BY 1, c.attnum""",
}


class Database:
    """A `SQLTool`'s database. Each statement has a connection of its own, and `seconds` to finish."""

    def __init__(self, url: str, seconds: float, max_rows: int, max_bytes: int) -> None:
        self._engine, self._schema = _engine(url, seconds)
        self.dialect = self._engine.dialect
        self._seconds, self.max_rows, self._max_bytes = seconds, max_rows, max_bytes

    def tables(self) -> str:
        """Each table and its columns, as a model is told of them."""
        from sqlalchemy.exc import DBAPIError

        tables: dict[str, list[str]] = {}
        try:
            with self._engine.connect() as connection:
                if self._schema:
                    connection.exec_driver_sql(search_path(self._schema))
                for table, column, kind in connection.exec_driver_sql(_COLUMNS[self.dialect.name]):
                    tables.setdefault(table, []).append(f"{column} {kind}".strip())
                if (
                    self.dialect.name == "postgresql"
                    and connection.exec_driver_sql("SHOW is_superuser").scalar() == "on"
                ):
                    log(logging.WARNING, "sql_free_select_as_superuser", remedy="use a role with only SELECT")
        except DBAPIError as error:
            raise ConfigError(
                f"SQLTool cannot list the tables: {_first_line(error.orig)}. Check the URL."
            ) from None
        text = "\n".join(f"{table}({', '.join(columns)})" for table, columns in tables.items())
        if len(text) > MAX_TABLES_CHARS:
            text = text[:MAX_TABLES_CHARS] + "…\n(Cut here. The database's catalogue lists the rest.)"
        return text

    def run(self, sql: str, values: Any, reads: bool) -> dict[str, Any]:
        """Run one statement on a connection of its own. `values` is None for SQL that a model wrote."""
        deadline = time.monotonic() + self._seconds
        driver = self.dialect.loaded_dbapi
        try:
            pooled = self._engine.raw_connection()
        except driver.Error:
            raise ToolError("The database could not be reached. Try later.", retryable=True) from None
        committing = False
        try:
            with ExitStack() as stack:
                # Closing undoes what was not committed, settings too.
                connection: Any = stack.enter_context(closing(pooled)).driver_connection
                if self.dialect.name == "sqlite":
                    _restrain_sqlite(connection, reads, deadline, limit_values=values is None)
                elif self.dialect.name == "postgresql":
                    _restrain_postgres(connection, reads, deadline, drop_superuser=values is None)
                    if self._schema:
                        connection.execute(search_path(self._schema))
                    if values is None:
                        # A model's SQL can take a lock that outlives a rollback. PgBouncer lends a server's
                        # connection to the host next, unless its client hangs up in a transaction.
                        stack.callback(pooled.invalidate)
                if self.dialect.name == "postgresql" and reads:
                    # A cursor takes one SELECT and nothing else. A single FETCH does all of the work, so a
                    # query that changes statement_timeout has no later statement to gain from it.
                    cursor = stack.enter_context(connection.cursor("result", scrollable=False))
                    cursor.execute(sql, values)
                    _limit_postgres(connection, deadline)
                    fetch = connection.cursor().stream(f"FETCH {self.max_rows + 1:d} FROM result")
                    return self._collect(cursor, stack.enter_context(closing(fetch)))
                cursor = stack.enter_context(closing(connection.cursor()))
                cursor.execute(sql, () if values is None else values)
                rows = iter(cursor.fetchone, None) if cursor.description else iter(())
                result = self._collect(cursor, rows)
                if not reads:
                    deque(rows, maxlen=0)  # SQLite counts and commits only a finished statement
                    result["rows_affected"] = cursor.rowcount if cursor.rowcount >= 0 else None
                    committing = True
                    connection.commit()
                return result
        except (OverflowError, UnicodeError):
            raise ToolError("A value is too large or is not valid text. Give another.") from None
        except driver.Error as error:
            raise self._failure(error, committing) from None

    def _collect(self, cursor: Any, rows: Iterable[Sequence[Any]]) -> dict[str, Any]:
        columns: list[str] = []
        for column, *_ in cursor.description or ():
            while column in columns:  # a join's second `id`
                column += "_"
            columns.append(column)
        kept: list[dict[str, Any]] = []
        room, longest, truncated = self._max_bytes, self._max_bytes // 4, False
        for row in rows:
            values = [f"[{len(v):,} bytes]" if isinstance(v, bytes) else v for v in row]
            for index, value in enumerate(values):
                if isinstance(value, str) and len(value) > longest:
                    values[index], truncated = value[:longest] + "…", True
            record = dict(zip(columns, values, strict=True))
            encoded = to_json(record, inf_nan_mode="strings", bytes_mode="hex", fallback=str)
            room -= len(encoded)
            if len(kept) == self.max_rows or room < 0:
                truncated = True
                break
            kept.append(json.loads(encoded))
        return {"columns": columns, "rows": kept, "truncated": truncated}

    def _failure(self, error: Exception, committing: bool) -> ToolError:
        code = getattr(error, "sqlstate", None) or getattr(error, "sqlite_errorname", "")
        if code in ("57014", "SQLITE_INTERRUPT"):
            return ToolError(f"The query was stopped at its limit of {self._seconds:g} s. Ask for less.")
        is_lost = code.startswith(("08", "57P")) or (not code and type(error).__name__ == "OperationalError")
        if is_lost and committing:
            return OutcomeUnknown("The database connection was lost while the change was being committed.")
        if is_lost or code.startswith(("40", "53300", "55P03", "SQLITE_BUSY")):
            return ToolError("The database is busy or the connection was lost. Try later.", retryable=True)
        is_write = code in ("25006", "SQLITE_AUTH", "SQLITE_READONLY")
        remedy = "This tool can only read." if is_write else "Correct the query or its arguments."
        return ToolError(f"The database refused: {_first_line(error)}. {remedy}")


def _engine(url: str, seconds: float) -> tuple["Engine", str | None]:
    """An engine with no pool, so safe across threads and forks and with no need of closing; and its schema."""
    with needs_extra("sql", "SQLTool"):
        from sqlalchemy import NullPool, create_engine, make_url
        from sqlalchemy.exc import ArgumentError
    try:
        address = make_url(url)
        backend = address.get_backend_name()
        if backend in ("postgresql", "postgres"):
            address, schema = split_schema(address.set(drivername="postgresql+psycopg"))
            options = {"connect_timeout": math.ceil(seconds), "prepare_threshold": None}
            with needs_extra("postgres", "SQLTool on PostgreSQL"):
                return create_engine(address, poolclass=NullPool, connect_args=options), schema
        if backend != "sqlite":
            return create_engine(address, poolclass=NullPool), None
        if not address.database or address.database == ":memory:":
            raise ConfigError(
                "SQLTool opens a connection for each call, so give SQLite a file: sqlite:///app.db."
            )
        # With a mode, a mistyped path is an error and not a new, empty database.
        if "uri" not in address.query:
            file = Path(address.database).resolve().as_uri()
            address = address.set(database=file, query={**address.query, "uri": "true", "mode": "rw"})
        return create_engine(
            address.set(drivername="sqlite"), poolclass=NullPool, connect_args={"timeout": seconds}
        ), None
    except (ArgumentError, ValueError):
        raise ConfigError(
            "SQLTool needs a SQLAlchemy URL such as sqlite:///app.db or postgresql://host/db."
        ) from None
    except ImportError as error:
        raise ConfigError(f"SQLTool cannot load the database's driver ({error}). Install it.") from error


def _restrain_sqlite(connection: Any, reads: bool, deadline: float, limit_values: bool) -> None:
    import sqlite3

    def authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
        allowed = (
            action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
            or (action == sqlite3.SQLITE_FUNCTION and second not in ("load_extension", "fts3_tokenizer"))
            # json_each and full-text tables ask for these as they set themselves up. query_only still holds.
            or (action, first)
            in ((sqlite3.SQLITE_UPDATE, "sqlite_master"), (sqlite3.SQLITE_PRAGMA, "data_version"))
        )
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

    connection.execute("PRAGMA query_only = ON" if reads else "BEGIN IMMEDIATE")
    if reads:
        connection.set_authorizer(authorize)
    if limit_values:
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_SQLITE_VALUE_BYTES)
    connection.set_progress_handler(lambda: time.monotonic() > deadline, 1_000)


def _restrain_postgres(connection: Any, reads: bool, deadline: float, drop_superuser: bool) -> None:
    connection.read_only = reads
    _limit_postgres(connection, deadline)
    if drop_superuser and connection.info.parameter_status("is_superuser") == "on":
        # A read-only transaction leaves a superuser the functions that touch the server's files.
        connection.execute("SET LOCAL ROLE pg_read_all_data")


def _limit_postgres(connection: Any, deadline: float) -> None:
    connection.execute(f"SET LOCAL statement_timeout = {max(1, int((deadline - time.monotonic()) * 1000))}")


def _first_line(error: object) -> str:
    """The later lines of a database's message may quote another owner's row."""
    return str(error).partition("\n")[0][:300].rstrip(".")
