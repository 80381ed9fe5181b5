"""Runs blocking database work for any event loop: threads, transactions, forks and errors."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from toolaware._support import memory
from toolaware._support.threads import Threads
from toolaware.errors import StoreUnavailable
from toolaware.store.erasure import author
from toolaware.store.sql import engines
from toolaware.store.sql.migrations import is_current, migrate

T = TypeVar("T")

Step = tuple[sa.Executable, dict[str, Any]]
Transact = Callable[[Sequence[Step]], list[Sequence[Any]]]
"""Runs these steps as one transaction, and gives the rows of each. No step can depend on another's answer."""

LARGE_CHARS = 1_000_000  # a connection keeps the buffers of its largest statement, so after more it is closed
_WIPE_WAIT_MS = 500


class Database:
    """Connects and migrates on first use. Raises `StoreUnavailable`, which holds no stored value."""

    def __init__(self, url: str) -> None:
        self._engine, self._schema = engines.make_engine(url)
        self.is_sqlite = self._engine.dialect.name == "sqlite"
        self.in_memory = isinstance(self._engine.pool, sa.StaticPool)
        if not self.is_sqlite:
            from toolaware.store.sql import round_trip

            self._round_trips = round_trip.RoundTrips()
            sa.event.listen(self._engine, "connect", round_trip.note_pooler)
            sa.event.listen(self._engine, "checkout", round_trip.refuse_closed)
        self._start_afresh()
        _databases.add(self)
        weakref.finalize(self, self._engine.dispose).atexit = False  # exit hooks still write

    def _start_afresh(self) -> None:
        self._threads: list[Threads] = []
        self._threads_lock, self._migrating = threading.RLock(), threading.Lock()
        self._migrated = self._wipe_due = False

    def insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        """An insert that knows ON CONFLICT."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    async def read(self, query: sa.Executable, **values: Any) -> Sequence[Any]:
        """The rows of one query."""
        return await self.reading(lambda transact: transact([(query, values)])[0])

    async def reading(self, work: Callable[[Transact], T]) -> T:
        """Run `work`, which changes nothing, on a thread."""
        transact = self._on_sqlite if self.is_sqlite else self._read_on_postgres
        return await self._run(partial(work, transact), writes=False)

    async def write(
        self, work: Callable[[Transact], T], *, erases: bool = False, mark: str | None = None
    ) -> T:
        """Run `work` on a thread. With `erases`, what its transactions change is content that must leave no trace.

        One that leaves an erasure's `mark` waits for the open ones that it concerns, which cannot see it.
        """
        transact: Transact
        if self.is_sqlite:
            transact = partial(self._on_sqlite, writes=True, erases=erases)
        else:
            transact = partial(
                self._on_postgres, locks=[mark] if mark else author.get().marks, shared=not mark
            )
        return await self._run(partial(work, transact), writes=True)

    def _on_sqlite(
        self, steps: Sequence[Step], writes: bool = False, erases: bool = False
    ) -> list[Sequence[Any]]:
        with self._transaction(writes=writes) as connection:
            changes = connection.connection.total_changes
            rows = [_rows(connection.execute(statement, values)) for statement, values in steps]
            if writes:
                connection.commit()
                if self._wipe_due or (erases and connection.connection.total_changes > changes):
                    self._wipe_log(connection, 0 if self._wipe_due else _WIPE_WAIT_MS)
            if not self.in_memory and _chars_moved(steps, rows) > LARGE_CHARS:
                connection.invalidate()
                memory.give_back_soon()
        return rows

    def _read_on_postgres(self, steps: Sequence[Step]) -> list[Sequence[Any]]:
        """Unlike a write, it is tried again if its connection turns out to be dead, as after a failover."""
        with suppress(_ConnectionLost):
            return self._on_postgres(steps, may_repeat=True)
        return self._on_postgres(steps)

    def _on_postgres(
        self, steps: Sequence[Step], locks: Sequence[str] = (), shared: bool = True, may_repeat: bool = False
    ) -> list[Sequence[Any]]:
        keys = engines.lock_keys(locks)
        setup = engines.postgres_setup(self._schema, len(keys), shared)
        with closing(self._engine.raw_connection()) as pooled:
            connection: Any = pooled.dbapi_connection
            try:
                rows = self._round_trips.run(pooled, setup, keys, steps)
            except BaseException:
                if connection.closed:  # and so are the others, probably
                    self._engine.dispose()
                    if may_repeat:
                        pooled.invalidate()
                        raise _ConnectionLost from None
                pooled.invalidate()  # it may be in a transaction, or hold statements that nobody knows of
                raise
            if _chars_moved(steps, rows) > LARGE_CHARS:
                pooled.invalidate()
                memory.give_back_soon()
        return rows

    def _wipe_log(self, connection: sa.Connection, wait_ms: int) -> None:
        """Empty the WAL, which holds old pages. If a reader is in the way, each later write tries again."""
        self._wipe_due = True
        connection.exec_driver_sql(f"PRAGMA busy_timeout={wait_ms}").close()
        with suppress(sa.exc.OperationalError):  # the write is committed, and must not be reported as failed
            self._wipe_due = bool(connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar())
        connection.exec_driver_sql(f"PRAGMA busy_timeout={engines.BUSY_SECONDS * 1000}").close()

    @contextmanager
    def _transaction(self, *, writes: bool) -> Iterator[sa.Connection]:
        """What the block does not commit is rolled back."""
        with self._engine.connect() as connection:
            if self.is_sqlite:
                deadline = time.monotonic() + engines.STATEMENT_SECONDS
                connection.connection.set_progress_handler(lambda: time.monotonic() > deadline, 1_000_000)
                if writes:  # it fails at once, without waiting, if one that began by reading meets a writer
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                idle = engines.unless_set("idle_in_transaction_session_timeout")
                setup = engines.postgres_setup(self._schema)
                connection.exec_driver_sql(f"{engines.BEGIN}; {setup}; SELECT {idle}").close()
            yield connection

    def _attempt(self, work: Callable[[], T]) -> T:
        driver = self._engine.dialect.loaded_dbapi
        try:
            if not self._migrated:
                self._migrate()
            return work()
        except (sa.exc.StatementError, driver.Error) as caught:
            # The error keeps its parameters, and a driver quotes values in a DataError and after line one.
            error = getattr(caught, "orig", caught)
            cause = "" if isinstance(error, driver.DataError) else str(error).partition("\n")[0]
            place = self._engine.url.database if self.is_sqlite else "PostgreSQL"
            message = f"The store ({place or 'memory'}) failed with {type(error).__name__}. {cause}"
            del error
        raise StoreUnavailable(message.strip())

    def _migrate(self) -> None:
        # On PostgreSQL each thread asks by itself, or all would wait in line for a server that is down.
        with self._migrating if self.is_sqlite else nullcontext():
            if not self._migrated:
                with self._transaction(writes=False) as connection:
                    is_due = not is_current(connection)
                if is_due:
                    with self._transaction(writes=True) as connection:
                        migrate(connection, self._schema)
                        connection.commit()
                self._migrated = True

    async def _run(self, work: Callable[[], T], *, writes: bool) -> T:
        """Work that has not begun when its caller is cancelled never does."""
        attempt = partial(self._attempt, work)
        with self._threads_lock:
            self._threads = self._threads or self._new_threads()
            future = _start(self._threads[-1 if writes else 0], attempt)
        return await asyncio.wrap_future(future) if future else attempt()

    def _new_threads(self) -> list[Threads]:
        """SQLite has one writer. With a thread of its own, writes that wait for a lock keep no read waiting."""
        sizes = (
            [1]
            if self.in_memory
            else [engines.CONNECTIONS - 1, 1]
            if self.is_sqlite
            else [engines.CONNECTIONS]
        )
        return [Threads(size, name="toolaware-sql") for size in sizes]

    async def aclose(self) -> None:
        """Finish what was started and disconnect. A database in memory stays, since it is its connection."""
        if not self.in_memory:
            closer, close = Threads(1, name="toolaware-sql"), partial(self._close, self._take_threads())
            if future := _start(closer, close):
                await asyncio.wrap_future(future)
                closer.close()
            else:
                close()

    def _take_threads(self) -> list[Threads]:
        with self._threads_lock:
            threads, self._threads = self._threads, []
        return threads

    def _close(self, threads: list[Threads]) -> None:
        for pool in threads:
            pool.close()
        self._engine.dispose()

    def before_fork(self) -> None:
        self._threads_lock.acquire()
        self._close(self._take_threads())

    def after_fork_in_parent(self) -> None:
        self._threads_lock.release()

    def after_fork_in_child(self) -> None:
        self._engine.dispose(close=False)
        self._start_afresh()


class _ConnectionLost(Exception):
    pass


def _rows(result: sa.CursorResult[Any]) -> Sequence[Any]:
    return result.all() if result.returns_rows else []


def _chars_moved(steps: Sequence[Step], answers: list[Sequence[Any]]) -> int:
    rows = [*(values.values() for _, values in steps), *(row for rows in answers for row in rows)]
    return sum([len(field) for row in rows for field in row if type(field) in (str, bytes)])


def _start(threads: Threads, work: Callable[[], T]) -> Future[T] | None:
    """`None` where Python starts no thread any more, as in the exit hooks that write the last of the audit."""
    with suppress(RuntimeError):
        return threads.start(work)
    return None


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    """SQLite loses data if a file is open across a fork: the child counts on locks that it does not hold."""
    _forking.held = sorted((db for db in _databases if db.is_sqlite and not db.in_memory), key=id)
    for database in _forking.held:
        database.before_fork()


def _in_parent() -> None:
    while _forking.held:
        _forking.held.pop().after_fork_in_parent()


def _in_child() -> None:
    for database in _databases:
        database.after_fork_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
