"""What only a database store has to get right: starting, sharing, failing and erasing."""

import asyncio
import multiprocessing
import sqlite3
import subprocess
import sys
import traceback
from contextlib import closing, contextmanager
from dataclasses import fields
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from toolaware.dto import AuditEvent, Conversation, StoredMessage, TurnSummary
from toolaware.errors import ConfigError, StoreUnavailable
from toolaware.store import TurnFilter, TurnRecord
from toolaware.store.sql import SQLStore, engines, tables
from toolaware.store.sql.database import Database
from toolaware.store.sql.migrations import VERSION_TABLE

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

NOW = datetime(2026, 3, 1, 12, 0, 0, 123456, timezone(timedelta(hours=-5)))
PRIVATE = "private" + "words"
RELEASED = Path(__file__).parents[1] / "released/72bdf91"
FORK = multiprocessing.get_context("fork")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def url(request, database_url):
    return database_url(request.param)


@pytest.fixture
async def store(url):
    store = SQLStore(url)
    yield store
    await store.aclose()


@contextmanager
def host_connection(url):
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with engine.begin() as connection:
        yield connection


def record(turn="t", version=1, **more):
    return TurnRecord(turn, "ann", "f", version, **more)


def conversation(id="c"):
    return Conversation(id=id, user_id="ann", created_at=NOW, updated_at=NOW)


def message(id, content=""):
    return StoredMessage(id=id, role="user", content=content, at=NOW, correlation_id="t")


def audit(turn, text=""):
    events = [AuditEvent(correlation_id=turn, seq=n, at=NOW, kind="k", data={"t": text}) for n in range(3)]
    return events, [TurnSummary(correlation_id=turn, status="completed", started_at=NOW, tools={text: 1})]


def forked(work, *args):
    """Start `await work(*args)` in a child, and give a function that waits for its result."""
    results = FORK.Queue()

    def child():
        try:
            results.put(asyncio.run(work(*args)))
        except Exception:
            results.put(AssertionError(traceback.format_exc()))

    process = FORK.Process(target=child, daemon=True)
    process.start()

    def result():
        value = results.get(timeout=60)
        process.join()
        if isinstance(value, AssertionError):
            raise value
        return value

    return result


async def test_the_migrations_make_the_tables_in_the_code(store, url):
    await store.load_turn("t")
    with host_connection(url) as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []
        inspector = sa.inspect(connection)
        assert all(name.startswith("toolaware_") for name in inspector.get_table_names())
        for name, table in tables.metadata.tables.items():  # Alembic does not compare primary keys
            assert (
                inspector.get_pk_constraint(name)["constrained_columns"] == table.primary_key.columns.keys()
            )


def test_every_field_has_its_column():
    assert set(tables.journal.c.keys()) == {field.name for field in fields(TurnRecord)}
    assert set(tables.conversations.c.keys()) == set(Conversation.model_fields)
    assert set(tables.events.c.keys()) == {*AuditEvent.model_fields, "last_seq", "run"}


async def test_the_hosts_own_alembic_history_is_left_alone(store, url, capfd):
    with host_connection(url) as connection:
        connection.exec_driver_sql("CREATE TABLE alembic_version AS SELECT 'abc123' AS version_num")
    assert await store.save_turn(record())
    with host_connection(url) as connection:
        assert connection.exec_driver_sql("SELECT * FROM alembic_version").all() == [("abc123",)]
    assert capfd.readouterr() == ("", "")


async def test_tables_from_a_newer_release_are_refused(store, url):
    await store.load_turn("t")
    with host_connection(url) as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(ConfigError, match=r"9999, from a newer release.*Upgrade toolaware"):
        await SQLStore(url).load_turn("t")


async def test_a_migration_that_fails_leaves_nothing_and_is_tried_again(store, url):
    with host_connection(url) as connection:
        connection.exec_driver_sql("CREATE TABLE toolaware_messages (n integer)")
    with pytest.raises(StoreUnavailable, match="already exists"):
        await store.load_turn("t")
    with host_connection(url) as connection:
        assert sa.inspect(connection).get_table_names() == ["toolaware_messages"]
        connection.exec_driver_sql("DROP TABLE toolaware_messages")
    assert await store.save_turn(record())


async def test_a_missing_folder_is_named_and_may_appear_later(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = SQLStore("sqlite+aiosqlite:///later/store.db")
    with pytest.raises(StoreUnavailable, match=r"later/store\.db.*unable to open"):
        await store.load_turn("t")
    (tmp_path / "later").mkdir()
    monkeypatch.chdir(tmp_path / "later")
    assert await store.save_turn(record())
    assert (tmp_path / "later/store.db").exists()


async def test_processes_that_start_at_once_share_one_history(store, url):
    workers, rounds = 4, 15
    together = FORK.Barrier(workers)

    async def worker(n):
        own, won = SQLStore(url), []
        together.wait(30)
        await own.add_conversation(conversation())
        for version in range(1, rounds + 1):
            together.wait(30)
            if await own.save_turn(record(version=version, owner=str(n))):
                won.append(version)
            await own.append_messages("c", [message(f"{n}-{version}-{part}") for part in "ab"])
            await own.append_feed("t", f"{n}-{version}")
            await own.append_audit(*audit(f"t{version}", str(n)))
        return won

    results = [forked(worker, n) for n in range(workers)]
    assert sorted(version for result in results for version in result()) == list(range(1, rounds + 1))
    stored = await store.read_messages("c")
    assert [m.seq for m in stored] == list(range(1, 2 * workers * rounds + 1))
    assert [m.id[:-1] + "b" for m in stored[::2]] == [m.id for m in stored[1::2]]
    assert len(set(await store.read_feed("t", 0))) == workers * rounds
    assert sum(row.turns for row in await store.total_usage(TurnFilter(), "tool")) == rounds


async def test_parent_and_child_both_go_on_after_a_fork(store):
    opened, closed = FORK.Event(), FORK.Event()

    async def child():
        await store.save_turn(record("early"))
        opened.set()
        closed.wait(30)
        return await store.save_turn(record("late"))

    await store.save_turn(record("parent"))
    result = forked(child)
    assert opened.wait(30)
    assert await store.load_turn("early")
    await store.aclose()
    closed.set()
    assert result()
    assert all([await store.load_turn(id) for id in ("parent", "early", "late")])


@pytest.mark.heavy
async def test_an_exit_hook_can_still_write(tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    program = f"""
from toolaware._support import event_loop
from toolaware.store import TurnRecord
from toolaware.store.sql import SQLStore
store = SQLStore({url!r})
event_loop.spawn(store.load_turn("t")).result()
async def last():
    await store.save_turn(TurnRecord("t", "ann", "f", 1))
    await store.aclose()
event_loop.exit_hooks.add(last)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert await SQLStore(url).load_turn("t") == record()


async def test_times_come_back_in_utc(store):
    await store.append_audit(*audit("t"))
    await store.add_conversation(conversation())
    await store.append_messages("c", [message("m")])
    times = [
        (await store.read_audit("t"))[0].at,
        (await store.get_summary("t")).started_at,
        (await store.get_conversation("c")).updated_at,
        (await store.read_messages("c"))[0].at,
    ]
    assert {time.isoformat() for time in times} == {NOW.astimezone(UTC).isoformat()}


async def test_an_error_holds_no_stored_value(store):
    with pytest.raises(StoreUnavailable, match=r"(?i)not.null") as caught:
        await store.save_turn(record(journal=PRIVATE, state=None))
    assert PRIVATE not in repr(caught.value)
    assert caught.value.__context__ is caught.value.__cause__ is None


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("", "malformed"),
        ("audit.db", "malformed"),
        ("sqlite://audit.db", "malformed"),
        ("postgresql:/ann:{}@127.0.0.1/db", "malformed"),
        ("postgresql://ann:{}/db", "malformed"),
        ("postgresql://ann:x@{}@127.0.0.1/db", "Percent-encode"),
        ("postgresql://ann:{}@127.0.0.1/db?schema=a%22b", "schema= takes one name"),
        ("postgresql://ann:{}@127.0.0.1/db?schema=a&schema=b", "schema= takes one name"),
        ("sqlite:///store.db?schema=chat", "has no schema"),
        ("mysql+pymysql://ann:{}@127.0.0.1/db", "does not support 'mysql'"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, says):
    with pytest.raises(ConfigError, match=says) as caught:
        SQLStore(url.format(PRIVATE))
    assert PRIVATE not in "".join(traceback.format_exception(caught.value))


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigError, match=r"toolaware\[postgres\]"):
        SQLStore("postgresql://127.0.0.1/db")


def test_building_a_store_touches_nothing(tmp_path):
    assert SQLStore(f"sqlite:///{tmp_path}/store.db").persistent
    assert not SQLStore("sqlite://").persistent
    assert list(tmp_path.iterdir()) == []


def on_disk(folder):
    # In another process, since closing any descriptor of a file drops this one's SQLite locks on it.
    return subprocess.run(["grep", "-rq", PRIVATE, folder]).returncode == 0


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("erased", ["records", "journal", "conversation", "audit"])
async def test_what_is_erased_leaves_no_bytes(store, tmp_path, erased):
    await store.add_conversation(conversation())
    await store.save_turn(record())
    for n, size in enumerate((1, 30, 3000)):
        if erased == "conversation":
            await store.append_messages("c", [message(str(n), PRIVATE * size)])
        elif erased == "audit":
            await store.append_audit(*audit(str(n), PRIVATE * size))
        else:
            await store.save_turn(record(version=n + 2, journal=PRIVATE * size))
    assert on_disk(tmp_path)
    await {
        "records": lambda: store.delete_turns(user_id="ann"),
        "journal": lambda: store.save_turn(record(version=5, state="ended")),
        "conversation": lambda: store.delete_conversation("c"),
        "audit": lambda: store.prune_audit(TurnFilter()),
    }[erased]()
    assert not on_disk(tmp_path)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_an_erasure_that_a_reader_held_up_is_finished_by_the_next_write(store, tmp_path):
    await store.save_turn(record(journal=PRIVATE))
    with closing(sqlite3.connect(tmp_path / "store.db")) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM toolaware_journal").fetchall()
        await store.delete_turns(user_id="ann")
        assert on_disk(tmp_path)
    await store.save_turn(record("another"))
    assert not on_disk(tmp_path)


async def test_waiting_for_a_lock_ends(url, monkeypatch):
    monkeypatch.setattr(engines, "BUSY_SECONDS", 0.1)
    store = SQLStore(url if url.startswith("sqlite") else f"{url}?options=-c%20statement_timeout%3D1000")
    await store.save_turn(record())
    with host_connection(url) as connection:
        connection.exec_driver_sql("UPDATE toolaware_journal SET owner = 'host'")
        with pytest.raises(StoreUnavailable, match=r"locked|statement timeout"):
            await store.save_turn(record(version=2))
    assert await store.save_turn(record(version=2))
    await store.aclose()


@pytest.mark.heavy
@pytest.mark.parametrize("scheme", ["postgres", "postgresql+asyncpg", "postgresql+psycopg_async"])
async def test_each_spelling_connects_with_a_statement_timeout(postgres, scheme):
    database = Database(postgres.new_database().replace("postgresql", scheme, 1) + "?ssl=disable")
    assert await database.read(sa.select(sa.func.current_setting("statement_timeout"))) == [("30s",)]
    await database.aclose()


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_a_locked_file_can_be_read_however_many_writes_wait_and_by_a_process_that_starts(store, url):
    await store.save_turn(record())
    with host_connection(url) as connection:
        connection.exec_driver_sql("UPDATE toolaware_journal SET owner = owner")
        writes = [
            asyncio.create_task(store.save_turn(record(str(n)))) for n in range(2 * engines.CONNECTIONS)
        ]
        await asyncio.sleep(0)
        assert await store.load_turn("t") == await SQLStore(url).load_turn("t") == record()
        assert not any(write.done() for write in writes)
        writes.pop().cancel()
        await asyncio.sleep(0)
    assert all(await asyncio.gather(*writes))
    await store.aclose()
    assert await store.load_turn(str(len(writes))) is None  # it was given up before it began


@pytest.mark.heavy
@pytest.mark.parametrize("url", ["postgres"], indirect=True)
async def test_the_first_call_after_a_restart_works(store, postgres):
    await asyncio.gather(*(store.save_turn(record(str(n))) for n in range(8)))
    postgres.restart()
    assert await store.save_turn(record("0", 2))
    postgres.stop()
    try:
        with pytest.raises(StoreUnavailable, match="connection"):
            await store.load_turn("0")
    finally:
        postgres.start()
    assert await store.load_turn("0") == record("0", 2)


@pytest.mark.heavy
async def test_appenders_take_turns_whatever_the_servers_default_isolation(postgres):
    store = SQLStore(f"{postgres.new_database()}?options=-c%20default_transaction_isolation%3Dserializable")
    await store.add_conversation(conversation())
    await asyncio.gather(*(store.append_messages("c", [message(str(n))]) for n in range(40)))
    assert [each.seq for each in await store.read_messages("c")] == list(range(1, 41))
    await store.aclose()


async def test_a_write_whose_last_statement_fails_leaves_nothing(store, url):
    await store.load_turn("t")
    with host_connection(url) as connection:
        connection.exec_driver_sql("DROP TABLE toolaware_audit_usage")
    with pytest.raises(StoreUnavailable, match="toolaware_audit_usage"):
        await store.append_audit(*audit("t"))
    assert (await store.read_audit("t"), await store.get_summary("t")) == ([], None)


async def test_workers_that_are_upgraded_at_once_keep_and_extend_what_the_release_stored(url):
    dump = (RELEASED / f"{'sqlite' if url.startswith('sqlite') else 'postgres'}.sql").read_text("utf-8")
    with host_connection(url) as connection:
        driver = connection.connection.driver_connection
        getattr(driver, "executescript", driver.execute)(dump)
    with host_connection(url) as connection:
        seqs = connection.exec_driver_sql(
            "SELECT seq FROM toolaware_audit_events WHERE correlation_id = 'orders'"
        )
        count = len(seqs.all())
    workers = [SQLStore(url) for _ in range(4)]
    old, *others = await asyncio.gather(*(worker.read_audit("orders") for worker in workers))
    assert (len(old), others) == (count, [old] * 3)

    new = [old[-1].model_copy(update={"seq": old[-1].seq + n}) for n in (1, 2, 3)]
    await asyncio.gather(*(worker.append_audit([*old[-n:], *new], []) for n, worker in enumerate(workers)))
    amended = [event.model_copy(update={"data": {}}) for event in (old[-1], new[0], new[1])]
    await workers[0].amend_audit(amended)
    assert await workers[1].read_audit("orders") == [*old[:-1], *amended, new[2]]
    for worker in workers:
        await worker.aclose()


@pytest.mark.heavy
async def test_what_recurs_is_prepared_on_a_direct_connection_and_outlives_a_failure(postgres):
    store = SQLStore(f"{postgres.new_database()}?schema=chat")
    prepared = sa.select(sa.func.count()).select_from(sa.table("pg_prepared_statements"))
    for version in range(1, 20):
        assert await store.save_turn(record(version=version))
        assert await store.load_turn("t") == record(version=version)
        if version == 8:
            with pytest.raises(StoreUnavailable):
                await store.save_turn(record(version=9, state=None))
    assert (await store._db.read(prepared))[0][0] == 4  # the set-up, two to save, and one to load
    await store.aclose()


@pytest.mark.heavy
async def test_the_stores_own_limit_ends_a_wait_for_a_row(postgres, monkeypatch):
    store = SQLStore(url := postgres.new_database())
    await store.save_turn(record())
    monkeypatch.setattr(engines, "STATEMENT_SECONDS", 1)
    with host_connection(url) as connection:
        connection.exec_driver_sql("UPDATE toolaware_journal SET owner = 'host'")
        with pytest.raises(StoreUnavailable, match="statement timeout"):
            await store.save_turn(record(version=2))
    await store.aclose()
