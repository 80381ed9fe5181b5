"""Behind PgBouncer in transaction mode, the host gets its connections back as they were."""

import psycopg
import pytest

from tests.support.pgbouncer import PgBouncer
from tests.support.turns import KEY, codes, pipeline, scripted
from toolaware import Tool
from toolaware.errors import StoreUnavailable
from toolaware.store import TurnRecord
from toolaware.store.sql import SQLStore
from toolaware.tools import SQLTool

pytestmark = pytest.mark.heavy

SESSION = {
    "settings": "SELECT name, setting FROM pg_settings ORDER BY name",
    "role": "SELECT current_user, current_schema()",
    "locks": "SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()",
    "prepared": "SELECT statement FROM pg_prepared_statements",
    "cursors": "SELECT name FROM pg_cursors WHERE name <> ''",
    "temporary": "SELECT relname FROM pg_class WHERE relpersistence = 't'",
}


@pytest.fixture(scope="module")
def pooler(postgres):
    with PgBouncer(postgres, connections=1) as pooler:
        yield pooler


@pytest.fixture
def url(pooler):
    return pooler.new_database()


@pytest.fixture
def host(url):
    with psycopg.connect(url, autocommit=True, prepare_threshold=None, application_name="host") as connection:
        yield connection


def session(host):
    return {name: host.execute(query).fetchall() for name, query in SESSION.items()}


def backend(host):
    return host.execute("SELECT pg_backend_pid()").fetchone()


@pytest.mark.parametrize("schema", [None, "chat", "existing"])
async def test_the_store_leaves_nothing_on_the_hosts_connection(url, host, schema):
    host.execute("CREATE SCHEMA existing")
    before, shared = session(host), backend(host)
    store = SQLStore(f"{url}?schema={schema}" if schema else url)
    pay = Tool("pay", handler=lambda: "paid")
    async with pipeline(
        scripted(("pay", {})), [pay], {"confirm": ["pay"]}, store=store, secret_key=KEY
    ) as chat:
        for _ in range(6):  # psycopg prepares what it has run five times
            paused = await chat.run("Pay", user="ada", conversation_id="c")
            assert (
                await chat.resume(paused.correlation_id, user="ada", approve=["s1"])
            ).status == "completed"
        with pytest.raises(StoreUnavailable):
            await store.save_turn(TurnRecord("t", "ada", "f", 1, state=None))
        assert await chat.conversations.erase("ada", audit=True) == 1
        assert (session(host), backend(host)) == (before, shared)
    found = host.execute("SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'toolaware%'")
    assert found.fetchall() == [(schema or "public",)]


async def test_two_schemas_of_one_database_are_two_stores(url):
    one, two = (SQLStore(f"{url}?schema={name}") for name in ("one", "two"))
    assert await one.save_turn(TurnRecord("t", "ada", "f", 1))
    assert (await two.load_turn("t"), (await one.load_turn("t")).user_id) == (None, "ada")
    for store in (one, two):
        await store.aclose()


@pytest.mark.parametrize(
    ("tool", "args", "code"),
    [
        ("sql.read", {}, None),
        ("sql.add", {}, None),
        ("sql.select", {"sql": "SELECT n FROM orders"}, None),
        ("sql.select", {"sql": "SELECT set_config('statement_timeout', '7s', false)"}, None),
        ("sql.select", {"sql": "SELECT pg_advisory_lock(7)"}, None),
        ("sql.select", {"sql": "SELECT pg_advisory_lock(n), 1 / (n - 2) FROM orders"}, "tool_error"),
    ],
)
async def test_the_sql_tool_leaves_nothing_on_the_hosts_connection(url, host, tool, args, code):
    host.execute("CREATE SCHEMA shop; CREATE TABLE shop.orders AS SELECT generate_series(1, 2) AS n")
    before = session(host)
    queries = {"read": "SELECT n FROM orders", "add": "INSERT INTO orders VALUES (3)"}
    tools = SQLTool(f"{url}?schema=shop", queries, free_select=True)
    assert codes(await pipeline(scripted((tool, args)), tools).run("Go")) == [code]
    assert session(host) == before
