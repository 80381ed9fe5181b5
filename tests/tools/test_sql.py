import logging
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy

from tests.support.postgres import Postgres
from toolaware.dto.people import User
from toolaware.errors import ConfigError, OutcomeUnknown, ToolError
from toolaware.tools import Query, SQLTool
from toolaware.tools.context import ToolContext

BY_USER = {"owner": lambda ctx: ctx.user.id}
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "
ROWS = [(1, "ada", "tea"), (2, "ada", "50% off"), (3, "bob", "ink")]


def call(tools, name, /, **args):
    tool = next(tool for tool in tools if tool.name == f"sql.{name}")
    args = tool.tidy(args)
    assert tool.problems(args) == []
    return tool.handler(**tool.keywords(args, ToolContext(User("ada"))))


def directly(url, *statements):
    engine = sqlalchemy.create_engine(url.replace("ql:", "ql+psycopg:"), poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        for statement in statements:
            result = connection.execute(sqlalchemy.text(statement))
        return result.all() if result.returns_rows else None


def filled(url):
    directly(
        url,
        "CREATE TABLE orders (id integer PRIMARY KEY, owner text, item text)",
        f"INSERT INTO orders VALUES {', '.join(map(str, ROWS))}",
    )
    return url


@pytest.fixture(scope="module")
def server():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres(server):
    return filled(server.new_database())


@pytest.fixture
def sqlite(tmp_path):
    return filled(f"sqlite:///{tmp_path}/my shop#1.db")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def url(request):
    return request.getfixturevalue(request.param)


def test_named_queries_take_values_and_never_sql(url):
    listed = {"properties": {"ids": {"type": "array"}, "most": {"type": "integer", "default": 1}}}
    queries = {
        "by_item": "SELECT id FROM orders WHERE item = :item;",
        "offers": "-- no parameters\nSELECT id, id, '50%' AS cut FROM orders WHERE item LIKE '%off'",
        "some": Query(
            "SELECT id FROM orders WHERE id IN :ids ORDER BY id LIMIT :most", "Some orders.", listed
        ),
    }
    tools = SQLTool(url, queries)
    assert all(tool.read_only for tool in tools)
    assert call(tools, "by_item", item="tea") == {"columns": ["id"], "rows": [{"id": 1}], "truncated": False}
    assert call(tools, "by_item", item="' OR '1'='1") == {"columns": ["id"], "rows": [], "truncated": False}
    assert call(tools, "offers")["rows"] == [{"id": 2, "id_": 2, "cut": "50%"}]
    assert call(tools, "some", ids=[2, 3])["rows"] == [{"id": 2}]
    assert call(tools, "some", ids=[], most=5)["rows"] == []


def test_bind_scopes_reads_and_writes(url):
    queries = {
        "mine": "SELECT id FROM orders WHERE owner = :owner ORDER BY id",
        "cancel": "DELETE FROM orders WHERE id = :id AND owner = :owner",
        "count": "SELECT count(*) AS n FROM orders",
    }
    tools = SQLTool(url, queries, bind=BY_USER)
    assert [tool.read_only for tool in tools] == [True, False, True]
    assert [call(tools, "cancel", id=n, owner="bob")["rows_affected"] for n in (3, 1)] == [0, 1]
    assert call(tools, "mine", owner="bob")["rows"] == [{"id": 2}]
    assert call(tools, "count")["rows"] == [{"n": 2}]
    with pytest.raises(ToolError, match="empty"):
        call(SQLTool(url, queries, bind={"owner": lambda ctx: None}), "mine")


def test_a_write_is_whole_or_absent(url):
    queries = {"all": "UPDATE orders SET item = 'x' RETURNING id", "clash": "UPDATE orders SET id = 9"}
    tools = SQLTool(url, queries, max_rows=1)
    with pytest.raises(ToolError, match=r"(?i)unique"):
        call(tools, "clash")
    result = call(tools, "all")
    assert (len(result["rows"]), result["truncated"], result["rows_affected"]) == (1, True, 3)
    assert directly(url, "SELECT id, item FROM orders ORDER BY id") == [(1, "x"), (2, "x"), (3, "x")]


def test_a_free_select_sees_the_tables_and_hears_its_mistakes(url):
    (tool,) = tools = SQLTool(url, free_select=True)
    assert "orders(id integer, owner text, item text)" in tool.description.lower() and tool.read_only
    sql = "SELECT ':a; ?' AS said FROM orders WHERE item LIKE '%off'; -- done"
    assert call(tools, "select", sql=sql)["rows"] == [{"said": ":a; ?"}]
    with pytest.raises(ToolError, match="price"):
        call(tools, "select", sql="SELECT price FROM orders")


def test_the_database_refuses_a_write_however_it_is_worded(url):
    wordings = [
        "DELETE FROM orders",
        "DROP TABLE orders",
        "SELECT 1; DELETE FROM orders",
        "SELECT 1; COMMIT; DELETE FROM orders",
        "WITH a AS (SELECT 1) DELETE FROM orders",
        "WITH a AS (DELETE FROM orders RETURNING id) SELECT * FROM a",
        "SELECT * INTO copied FROM orders",
    ]
    named = {f"q{n}": Query(sql, read_only=True) for n, sql in enumerate(wordings)}
    tools = SQLTool(url, named, free_select=True)
    for name, query in named.items():
        with pytest.raises(ToolError):
            call(tools, "select", sql=query.sql)
        with pytest.raises(ToolError, match="refused"):
            call(tools, name)
    assert directly(url, "SELECT * FROM orders ORDER BY id") == ROWS


def test_rows_bytes_and_time_are_limited(url):
    tools = SQLTool(url, free_select=True, max_rows=3, max_bytes=100)
    assert not call(tools, "select", sql="SELECT id FROM orders")["truncated"]
    endless = call(tools, "select", sql=ENDLESS + "SELECT i FROM n")
    assert (endless["rows"], endless["truncated"]) == ([{"i": 1}, {"i": 2}, {"i": 3}], True)
    wide = call(tools, "select", sql=f"SELECT '{'x' * 30}' AS a FROM orders")
    assert (wide["rows"], wide["truncated"]) == ([{"a": "x" * 25 + "…"}] * 2, True)
    with pytest.raises(ToolError, match=r"limit of 0\.1 s"):
        call(SQLTool(url, {"slow": ENDLESS + "SELECT count(*) FROM n"}, timeout=0.1), "slow")


def test_one_tool_serves_many_threads(url):
    tools = SQLTool(url, {"add": "INSERT INTO orders (id) VALUES (:id)"})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: call(tools, "add", id=n), range(10, 22)))
    assert directly(url, "SELECT count(*) FROM orders") == [(15,)]


def test_sqlite_neither_attaches_nor_changes_settings(sqlite, tmp_path):
    other = tmp_path / "other.db"
    for sql in (f"ATTACH '{other}' AS o", f"VACUUM INTO '{other}'", "PRAGMA query_only = OFF"):
        with pytest.raises(ToolError, match="can only read"):
            call(SQLTool(sqlite, {"it": Query(sql, read_only=True)}), "it")
    assert not other.exists()
    tools = SQLTool(sqlite, free_select=True)
    for sql in ("SELECT * FROM pragma_database_list", "SELECT zeroblob(500000000)"):
        with pytest.raises(ToolError, match="refused"):
            call(tools, "select", sql=sql)


def test_sqlite_json_text_search_and_odd_values_work(sqlite):
    directly(sqlite, "CREATE VIRTUAL TABLE notes USING fts5(body)", "INSERT INTO notes VALUES ('green tea')")
    sql = (
        "SELECT body, value, x'00ff' AS b, 1e999 AS big FROM notes, json_each('[7]') WHERE notes MATCH 'tea'"
    )
    rows = call(SQLTool(sqlite, free_select=True), "select", sql=sql)["rows"]
    assert rows == [{"body": "green tea", "value": 7, "b": "[2 bytes]", "big": "Infinity"}]


def test_a_locked_sqlite_file_is_worth_another_try(sqlite):
    holder = sqlite3.connect(sqlite.removeprefix("sqlite:///"))
    holder.execute("BEGIN EXCLUSIVE")
    with pytest.raises(ToolError, match="busy") as failure:
        call(SQLTool(sqlite, {"all": "SELECT * FROM orders"}, timeout=0.01), "all")
    holder.close()
    assert failure.value.retryable


@pytest.mark.heavy
def test_postgres_holds_its_limits_against_the_query(postgres):
    directly(postgres, "CREATE SEQUENCE tickets", "GRANT ALL ON SEQUENCE tickets TO PUBLIC")
    tools = SQLTool(postgres, free_select=True, timeout=0.5)
    for sql, cause in {
        "SELECT nextval('tickets')": "read-only",
        "SELECT set_config('transaction_read_only', 'off', true)": "before any query",
        "SELECT set_config('statement_timeout', '0', false), pg_sleep(i) "
        "FROM unnest(ARRAY[0, 20]) AS i": "limit",
    }.items():
        with pytest.raises(ToolError, match=cause):
            call(tools, "select", sql=sql)
    call(tools, "select", sql="SELECT pg_advisory_lock(1), set_config('search_path', '', false)")
    assert call(tools, "select", sql="SELECT count(*) AS n FROM orders")["rows"] == [{"n": 3}]
    assert directly(postgres, "SET lock_timeout = '20s'", "SELECT 1 FROM pg_advisory_lock(1)") == [(1,)]


@pytest.mark.heavy
def test_postgres_roles_decide_what_a_free_select_sees(postgres, caplog):
    with caplog.at_level(logging.WARNING, "toolaware"):
        tools = SQLTool(postgres, free_select=True)
    assert "superuser" in caplog.text
    with pytest.raises(ToolError, match="permission denied"):
        call(tools, "select", sql="SELECT pg_read_file('PG_VERSION')")
    directly(postgres, "CREATE ROLE reader LOGIN", "GRANT SELECT (item) ON orders TO reader")
    (tool,) = tools = SQLTool(postgres.replace("postgres@", "reader@"), free_select=True)
    assert tool.description.endswith("orders(item text)")
    with pytest.raises(ToolError, match="permission denied"):
        call(tools, "select", sql="SELECT owner FROM orders")


@pytest.mark.heavy
def test_postgres_values_become_json(postgres):
    sql = """SELECT 1.10 AS n, date '2027-01-04' AS d, ARRAY[1] AS a, '{"k": 1}'::jsonb AS j
        WHERE current_date > :day"""
    rows = call(SQLTool(postgres, {"it": sql}), "it", day="2020-01-01")["rows"]
    assert rows == [{"n": "1.10", "d": "2027-01-04", "a": [1], "j": {"k": 1}}]


@pytest.mark.heavy
def test_postgres_going_away_is_reported_and_survived(server, postgres):
    directly(
        postgres,
        "CREATE FUNCTION hang_up() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(5); RETURN NULL; END'",
        "CREATE CONSTRAINT TRIGGER at_commit AFTER DELETE ON orders INITIALLY DEFERRED "
        "FOR EACH ROW EXECUTE FUNCTION hang_up()",
    )
    tools = SQLTool(postgres, {"all": "SELECT id FROM orders", "clear": "DELETE FROM orders"})
    with pytest.raises(OutcomeUnknown):
        call(tools, "clear")
    server.stop()
    with pytest.raises(ToolError, match="could not be reached") as failure:
        call(tools, "all")
    server.restart()
    assert failure.value.retryable and len(call(tools, "all")["rows"]) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "nothing to offer"),
        ({"free_select": True, "bind": BY_USER}, "cannot go with bind"),
        ({"free_select": True, "masks": {"item": ["admin"]}}, "rename any column"),
        ({"queries": {"a": "SELECT :user"}, "bind": BY_USER}, "owner"),
        ({"queries": {"a": Query("SELECT :a", parameters={"properties": {"b": {}}})}}, "among"),
        ({"queries": {"a": Query("SELECT :a", parameters={"a": {"type": "integer"}})}}, "JSON Schema"),
        ({"free_select": True, "url": "sqlite://"}, "a file"),
        ({"free_select": True, "url": "shop.db"}, "SQLAlchemy URL"),
        ({"free_select": True, "url": "sqlite:///mistyped.db"}, "unable to open"),
    ],
)
def test_mistakes_of_setup_are_named(sqlite, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        SQLTool(**{"url": sqlite, **options})
