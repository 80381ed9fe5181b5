"""Each built-in tool through a whole turn. The model is scripted."""

import asyncio
import os
import sqlite3
from contextlib import closing

import pytest

from tests.tools.test_http import JSON, TOKEN, serving
from toolaware import ToolAwarePipeline
from toolaware.guards import PermissionGate
from toolaware.testing import FakeLLM
from toolaware.tools import FileSystemTool, HTTPTool, OpenAPITools, ShellTool, SQLTool


def user_id(ctx):
    return ctx.user.id


async def run(tools, *plan, **inputs):
    llm = FakeLLM(
        router={"needs_tools": True, "rationale": "asked", "high_level_goal": "run the plan"},
        selector={"plan_steps": [{"tool_id": name, "args": args} for name, args in plan]},
        summarizer={"short_summary": "Done.", "key_facts": [], "links": [], "confidence": 1},
        composer="Done.",
    )
    gate = PermissionGate(allow=["*"], trust=["*"])
    async with ToolAwarePipeline(llm=llm, tools=tools, permissions=gate) as pipeline:
        turn = await pipeline.run("Go ahead.", user="ada", **inputs)
    return turn.trace.steps, "\n".join(call.text for call in llm.calls)


@pytest.fixture
def server():
    with serving() as server:
        yield server


async def test_files_and_programs_work_in_the_users_own_folder(tmp_path):
    (tmp_path / "bob").mkdir()
    (tmp_path / "bob/diary").write_text("bob's own words")
    bind = {"folder": user_id}
    steps, prompts = await run(
        [FileSystemTool(tmp_path, writable=True, bind=bind), ShellTool(["cat"], tmp_path, bind=bind)],
        ("files.write", {"path": "diary", "content": "tea", "folder": "bob"}),
        ("files.search", {"query": "tea"}),
        ("shell.run", {"command": ["cat", "{{s2.matches[0].path}}"]}),
        ("files.read", {"path": "../bob/diary"}),
    )
    assert [step.error_code for step in steps] == [None, None, None, "tool_error"]
    assert steps[2].result["stdout"] == "tea"
    assert (tmp_path / "bob/diary").read_text() == "bob's own words"
    assert "bob's own words" not in prompts and str(tmp_path) not in prompts


async def test_a_program_is_gone_after_its_timeout(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    steps, _ = await run(
        [ShellTool(["cat"], tmp_path, timeout=0.2)], ("shell.run", {"command": ["cat", "pipe"]})
    )
    assert steps[0].error_code == "outcome_unknown"
    # The turn does not wait for the kill. A reader that lived on would take these bytes for ever.
    with (
        pytest.raises(OSError, match=r"No such device|not configured|Broken pipe"),
        open(os.open(tmp_path / "pipe", os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe,
    ):
        for _ in range(1000):
            pipe.write(b".")
            await asyncio.sleep(0.01)


async def test_a_get_is_scoped_and_retried_and_its_credential_reaches_no_model(server):
    server.answers = [(503, {"Retry-After": "0"}, b""), (200, JSON, f'{{"said": "hello {TOKEN}"}}'.encode())]
    orders = HTTPTool(
        "orders",
        server.url + "/{user}/orders",
        headers=lambda ctx: {"Authorization": f"Bearer {ctx.deps}"},
        bind={"user": user_id},
    )
    steps, prompts = await run([orders], ("orders", {"user": "bob"}), deps=TOKEN)
    assert (steps[0].success, steps[0].attempts) == (True, 2)
    assert [(r.path, r.headers["Authorization"]) for r in server.seen] == [
        ("/ada/orders", f"Bearer {TOKEN}")
    ] * 2
    assert "hello" in prompts and TOKEN not in prompts


async def test_an_unanswered_write_is_sent_once_and_nothing_follows_it(server):
    server.answers = [None]
    document = {"openapi": "3.1.0", "paths": {"/{user}/pay": {"post": {"operationId": "pay"}}}}
    api = OpenAPITools(document, base_url=server.url, bind={"user": user_id})
    again = HTTPTool("again", server.url, method="POST")
    steps, _ = await run([api, again], ("api.pay", {"user": "bob"}), ("again", {}))
    assert (steps[0].error_code, steps[1].success) == ("outcome_unknown", False)
    assert [request.path for request in server.seen] == ["/ada/pay"]


async def test_queries_chain_within_the_users_own_rows(tmp_path):
    queries = {
        "mine": "SELECT id FROM orders WHERE owner = :owner",
        "cancel": "DELETE FROM orders WHERE id = :id AND owner = :owner",
    }
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.executescript(
            "CREATE TABLE orders (id, owner); INSERT INTO orders VALUES (1, 'bob'), (2, 'ada')"
        )
        steps, _ = await run(
            [SQLTool(f"sqlite:///{tmp_path}/shop.db", queries, bind={"owner": user_id})],
            ("sql.mine", {"owner": "bob"}),
            ("sql.cancel", {"id": "{{s1.rows[0].id}}"}),
            ("sql.cancel", {"id": 1, "owner": "bob"}),
        )
        assert [step.result["rows_affected"] for step in steps[1:]] == [1, 0]
        assert database.execute("SELECT * FROM orders").fetchall() == [(1, "bob")]
