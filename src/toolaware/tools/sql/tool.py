"""Named queries, and free SELECTs that the database itself holds read-only."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from toolaware.errors import ConfigError, ToolError
from toolaware.tools.binding import bound_among
from toolaware.tools.sql.database import Database
from toolaware.tools.tool import Tool, ToolOptions
from toolaware.tools.wording import SourceOptions, Wording

DEFAULT_SECONDS = 10.0
GRACE_SECONDS = 2.0
MAX_SQL_CHARS = 20_000

_GUARDED = ("sqlite", "postgresql")
_SELECT = re.compile(r"(\s|\(|--[^\n]*\n|/\*.*?\*/)*+(select|with|values)\b", re.I | re.S)
_OUTPUT = {
    "columns": {"type": "array", "items": {"type": "string"}},
    "rows": {"type": "array", "items": {"type": "object", "description": "Values by column name."}},
    "truncated": {"type": "boolean"},
}


@dataclass(frozen=True)
class Query:
    """One statement with `:name` parameters, which `parameters` (a JSON Schema) may describe.

    Unless `read_only` says, a statement that starts with SELECT, WITH or VALUES is read-only on SQLite and
    PostgreSQL, where the database then enforces it. Any other is a write.

    A parameter that `parameters` leaves out is a required scalar. An optional one that is not given takes its
    `default`, or NULL. A list expands, as in `id IN :ids`.
    """

    sql: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None
    read_only: bool | None = None


class SQLTool:
    """A tool for each named query. It gives `columns`, `rows`, `truncated` and, for a write, `rows_affected`.

    Args:
        url: A SQLite file, or PostgreSQL, which takes `?schema=NAME`. On any other database, which is untested,
            queries are writes unless marked, and have no time limit.
        queries: `{key: SQL or Query}`, each offered as `NAME.KEY`.
        name: The tools' prefix.
        free_select: Offer `NAME.select` for a model's own SQL. It reads all that the connection may, so it
            cannot be combined with `bind` or `masks`. Its description lists the tables as they were when
            the tool was built.
        max_rows: The most rows in a result.
        max_bytes: The most bytes in a result, and four times the most in one text.
        **options: Given to each `Tool`. `bind` fills a `:parameter`. `timeout`, 10 s by default, is the
            database's limit; the turn waits a little longer, to hear that it was applied.

    Decimals and dates come as strings. Each call has its own connection. Behind PgBouncer, a query of yours
    must not take a session's lock or change its settings.

    On SQLite a read runs under `query_only`, with no ATTACH, PRAGMA or extensions. On PostgreSQL it runs in a
    read-only transaction, which does not stop functions such as `pg_terminate_backend` or `dblink`, so give a
    free SELECT a role of its own. A superuser's URL logs a warning and runs as `pg_read_all_data`, which stops
    mistakes, but not a query written to undo it.
    """

    def __init__(
        self,
        url: str,
        queries: Mapping[str, str | Query] | None = None,
        *,
        name: str = "sql",
        free_select: bool = False,
        max_rows: int = 200,
        max_bytes: int = 200_000,
        **options: Unpack[SourceOptions],
    ) -> None:
        seconds = options.get("timeout")
        seconds = DEFAULT_SECONDS if seconds is None else seconds
        queries = queries or {}
        if not (max_rows >= 1 and max_bytes >= 1 and seconds > 0):
            raise ConfigError("SQLTool: max_rows, max_bytes and timeout must be above 0.")
        if not queries and not free_select:
            raise ConfigError("SQLTool has nothing to offer. Pass queries={name: sql} or free_select=True.")
        if free_select and (options.get("bind") or options.get("masks") or "select" in queries):
            raise ConfigError(
                "free_select=True cannot go with bind, masks or a query named 'select': a model's own SQL "
                "can read any row and rename any column. Give it a SQLTool of its own, on a database role "
                "that sees only shared data."
            )
        self._database = Database(url, seconds, max_rows, max_bytes)
        self._dialect = self._database.dialect.name
        options["timeout"] = seconds + GRACE_SECONDS
        wording = Wording(name, options)
        self._tools = [
            self._named(f"{name}.{key}", query, wording.options(options, key))
            for key, query in queries.items()
        ]
        if unknown := sorted(
            set(options.get("bind", {})) - {key for tool in self._tools for key in tool.bind}
        ):
            raise ConfigError(f"bind names {unknown}, but no query has such a :parameter.")
        if free_select:
            self._tools.append(self._free(f"{name}.select", wording.options(options, "select")))
        wording.check(tool.name for tool in self._tools)

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools)

    def _named(self, name: str, query: str | Query, options: ToolOptions) -> Tool:
        from sqlalchemy import bindparam, text

        query = Query(query) if isinstance(query, str) else query
        if not isinstance(query, Query) or not query.sql.strip():
            raise ConfigError(f"Query {name!r} must be SQL text or a Query(sql, ...).")
        statement, given = text(query.sql), query.parameters or {}
        keys = list(statement.compile().params)
        declared = Tool(name, parameters=given, handler=dict).parameters  # a checked copy
        if set(declared["properties"]) - set(keys) or (given and "properties" not in given):
            raise ConfigError(
                f"Query {name!r}: `parameters` must be a JSON Schema with properties among {keys}."
            )
        undeclared = {
            key: {"type": ["string", "number", "boolean"]}
            for key in keys
            if key not in declared["properties"]
        }
        required = list(dict.fromkeys([*declared.get("required", ()), *undeclared]))
        properties = declared["properties"] | undeclared
        schema = {**declared, "properties": properties, "required": required, "additionalProperties": False}
        defaults = {
            key: part.get("default") if isinstance(part, dict) else None
            for key, part in {**properties, **(given.get("properties") or {})}.items()
        }
        bind = bound_among(options.get("bind", {}), keys)
        reads = query.read_only
        if reads is None:
            reads = self._dialect in _GUARDED and bool(_SELECT.match(query.sql))

        def run(**args: Any) -> dict[str, Any]:
            if any(args.get(key) is None for key in bind):  # `:owner IS NULL OR ...` would lift the scope
                raise ToolError("A value that the application binds is empty, so nothing was run.")
            values = {
                key: json.dumps(v) if isinstance(v, dict) else v for key, v in (defaults | args).items()
            }
            lists: list[Any] = [
                bindparam(key, expanding=True) for key, v in values.items() if isinstance(v, list | tuple)
            ]
            compiled = statement.bindparams(*lists).compile(dialect=self._database.dialect)
            state = compiled.construct_expanded_state(values)
            filled = state.positional_parameters if compiled.positional else state.parameters
            return self._database.run(state.statement, filled, reads)

        fields = _OUTPUT if reads else {**_OUTPUT, "rows_affected": {"type": ["integer", "null"]}}
        options = {"output_schema": {"type": "object", "properties": fields}, **options, "bind": bind}
        description = query.description or f"Run this database query: {' '.join(query.sql.split())}"
        return Tool(name, description, schema, run, reads, **options)

    def _free(self, name: str, options: ToolOptions) -> Tool:
        if self._dialect not in _GUARDED:
            raise ConfigError(
                f"free_select needs SQLite or PostgreSQL, not {self._dialect}. Use named queries."
            )
        if options.get("untrusted"):
            raise ConfigError(
                f"{name!r} cannot declare untrusted fields: a model's own SQL can rename any column. "
                "Declare them by query, as untrusted={'orders': ['note']}."
            )

        def select(sql: str) -> dict[str, Any]:
            if "\0" in sql or not _SELECT.match(sql):
                raise ToolError("Only one SELECT statement can be run here. Start with SELECT or WITH.")
            return self._database.run(sql, None, reads=True)

        description = (
            f"Query the database with one read-only SQL SELECT ({self._dialect}). "
            f"At most {self._database.max_rows} rows come back. Tables:\n{self._database.tables()}"
        )
        properties = {"sql": {"type": "string", "maxLength": MAX_SQL_CHARS}}
        schema = {"properties": properties, "required": ["sql"], "additionalProperties": False}
        options = {"output_schema": {"type": "object", "properties": _OUTPUT}, **options}
        return Tool(name, description, schema, select, True, **options)
