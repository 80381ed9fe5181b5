"""From a URL to an engine whose connections are set up safely."""

import os
import sqlite3
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from tenacity import retry, retry_if_exception, stop_after_delay, wait_random

from toolaware._support.postgres import split_schema
from toolaware.errors import ConfigError, needs_extra

CONNECTIONS = 8
CONNECT_SECONDS = 5
BUSY_SECONDS = 15
STATEMENT_SECONDS = 30
BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"

_LOCK_SPACE = int.from_bytes(b"tool")
_LOCKS = 64  # as many as the server reserves for a transaction by default
_EXAMPLES = "Use sqlite:///path/to/file.db or postgresql://user:password@host/database."


def make_engine(text: str) -> tuple[sa.Engine, str | None]:
    """An engine that has not connected yet, and the schema that the URL names. It begins no transaction itself."""
    # What SQLAlchemy says of a bad URL may quote the password, so it is neither shown nor chained.
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(text.strip())
        dialect = url.drivername.partition("+")[0].lower()
        if dialect == "sqlite":
            if "schema" in url.query:
                raise ConfigError("A SQLite store has no schema. Take schema= out of its URL.")
            return _sqlite(url.set(drivername="sqlite")), None
        if dialect not in ("postgresql", "postgres"):
            raise ConfigError(f"The store does not support '{dialect}' databases. {_EXAMPLES}")
        if "@" not in (url.host or ""):  # else part of the password would be looked up as a host
            url, schema = split_schema(url)
            return _postgres(url.set(drivername="postgresql+psycopg")), schema
    raise ConfigError(
        f"The store's URL is malformed. {_EXAMPLES} Percent-encode any @, : or / in a password."
    )


def _create(url: sa.URL, **options: Any) -> sa.Engine:
    return sa.create_engine(url, isolation_level="AUTOCOMMIT", hide_parameters=True, **options)


def _sqlite(url: sa.URL) -> sa.Engine:
    options: dict[str, Any] = {"pool_size": CONNECTIONS}
    path = url.database or ":memory:"
    if path in (":memory:", "file::memory:") or url.query.get("mode") == "memory":
        options = {"poolclass": sa.StaticPool}
    elif "uri" not in url.query:
        url = url.set(database=os.path.abspath(os.path.expanduser(path)))
    engine = _create(url, connect_args={"timeout": BUSY_SECONDS, "check_same_thread": False}, **options)
    sa.event.listen(engine, "connect", _prepare_sqlite)
    return engine


# The switch to WAL upgrades a lock, so the busy timeout does not cover it.
@retry(
    retry=retry_if_exception(lambda error: getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")),
    stop=stop_after_delay(BUSY_SECONDS),
    wait=wait_random(0.005, 0.05),
    reraise=True,
)
def _prepare_sqlite(connection: sqlite3.Connection, record: object) -> None:
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "secure_delete=ON", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}").close()


def _postgres(url: sa.URL) -> sa.Engine:
    defaults = {
        "application_name": "toolaware",
        "client_encoding": "utf8",
        "connect_timeout": str(CONNECT_SECONDS),
        # A host that vanishes sends nothing, so its statement timeout would never arrive.
        "keepalives_idle": "10",
        "keepalives_interval": "5",
        "keepalives_count": "4",
        "tcp_user_timeout": str(STATEMENT_SECONDS * 1000),
    }
    # `ssl` is asyncpg's name for `sslmode`.
    given = {"sslmode" if name == "ssl" else name: value for name, value in url.query.items()}
    with needs_extra("postgres", "A PostgreSQL store"):
        return _create(
            url.set(query=defaults | given),
            pool_size=CONNECTIONS,
            # Behind a pooler, a prepared statement would outlive its transaction.
            connect_args={"prepare_threshold": None},
        )


def lock_keys(names: Iterable[str]) -> list[int]:
    return sorted({zlib.crc32(name.encode()) % _LOCKS for name in names})


def postgres_setup(schema: str | None, locks: int = 0, shared: bool = True) -> str:
    """A transaction's first statement: it sets limits and the schema, and holds so many `lock_keys`, its parameters.

    All that ends with the transaction, since behind a pooler the connection's next one may be the host's. It fails
    unless each later statement will see what was committed while it waited.
    """
    lock = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
    calls = [
        "set_config('transaction_isolation', 'read committed', true)",
        unless_set("statement_timeout"),
        # A statement timeout begins with the next statement, and so would not end a wait in this one.
        *([unless_set("lock_timeout")] if locks else []),
        *([f"set_config('search_path', '\"{schema}\"', true)"] if schema else []),
        *(f"{lock}({_LOCK_SPACE}, ${number + 1})" for number in range(locks)),
    ]
    return f"SELECT {', '.join(calls)}"


def unless_set(limit: str) -> str:
    """A call that sets this time limit for one transaction, unless the URL, role or server has."""
    return f"CASE current_setting('{limit}') WHEN '0' THEN set_config('{limit}', '{STATEMENT_SECONDS}s', true) END"
