import asyncio
import json
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

from tests.support.mcp_servers import WIRE, begin, call, eventually, is_running, tools_of, wire_server
from toolaware import Attachment
from toolaware.errors import ConfigError, OutcomeUnknown, ToolError
from toolaware.tools.context import ToolContext
from toolaware.tools.mcp import MCPServer

KEY = "k3y-" + "of-the-test"


@pytest.fixture
async def server():
    async with wire_server() as server:
        yield server


async def pid_of(server):
    return (await call(server, "status"))["pid"]


def run_program(body):
    head = f"import asyncio, os, sys\nfrom toolaware.tools.mcp import MCPServer\nWIRE = {WIRE!r}\n"
    return subprocess.run(
        [sys.executable, "-c", head + textwrap.dedent(body)], capture_output=True, text=True, timeout=60
    )


async def test_every_page_of_tools_is_listed_once_for_callers_on_any_loop(server):
    first, second = await asyncio.gather(
        server.list_tools(), asyncio.to_thread(asyncio.run, server.list_tools())
    )
    assert first is second is await server.list_tools()
    assert (len(first), first[0].name, first[-1].name) == (10, "wire.echo", "wire.flood")
    assert all(tool.open_world and tool.origin == "mcp:wire" and not tool.read_only for tool in first)


async def test_a_changed_list_is_fetched_again_and_unchanged_tools_keep_their_identity(server):
    before = await server.list_tools()
    await call(server, "grow")
    after = await server.list_tools()
    assert after[:-1] == before
    assert after[-1].name == "wire.grown"


@pytest.mark.parametrize(("ttl", "is_seen"), [(0, True), (-1, True), (20, True), (60_000, False)])
async def test_tools_are_listed_again_when_the_shortest_ttl_of_their_pages_ends(ttl, is_seen, monkeypatch):
    monkeypatch.setattr("toolaware.tools.mcp.server.PATIENCE_SECONDS", 30)
    async with wire_server(env={"WIRE_TTLS": json.dumps([60_000, ttl, 60_000])}) as server:
        await call(server, "grow")
        await asyncio.sleep(0.03)
        assert len(await server.list_tools()) == 10 + is_seen


async def test_a_server_that_announces_changes_is_not_listed_for_every_turn(tmp_path, monkeypatch):
    first = {"result": {"tools": [], "nextCursor": "4", "ttlMs": 0}}
    env = {"WIRE_ANSWERS": json.dumps({"tools/list None": first}), "WIRE_DOWN": tmp_path / "down"}
    monkeypatch.setattr("toolaware.tools.mcp.server.PATIENCE_SECONDS", 60)
    async with wire_server(env=env, connect_timeout=60) as server:
        tools = await server.list_tools()
        (tmp_path / "down").touch()  # another listing would hang
        assert await asyncio.wait_for(server.list_tools(), 30) is tools


async def test_a_skipped_tool_is_logged_once_however_often_it_is_listed(tmp_path, caplog):
    (tmp_path / "tools.json").write_text("[7]")
    async with wire_server(env={"WIRE_TOOLS": tmp_path / "tools.json", "WIRE_TTLS": "[0, 0, 0]"}) as server:
        assert await server.list_tools() is await server.list_tools()
    assert caplog.text.count("mcp_tool_skipped") == 1


@pytest.mark.parametrize("cause", ["grow", "die"])
async def test_a_server_that_hangs_while_it_is_listed_again_holds_no_turn(tmp_path, monkeypatch, cause):
    monkeypatch.setattr("toolaware.tools.mcp.server.PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr("toolaware.tools.mcp.stdio.STOP_SECONDS", 0.1)
    async with wire_server(env={"WIRE_DOWN": tmp_path / "down"}, connect_timeout=60) as server:
        tools = await server.list_tools()
        (tmp_path / "down").write_text("hang")
        with suppress(OutcomeUnknown):
            await call(server, cause)
        assert await asyncio.wait_for(server.list_tools(), 30) is tools


def page(name, cursor=None):
    tools = [{"name": name, "inputSchema": {"type": "object"}}]
    return {"result": {"tools": tools, **({} if cursor is None else {"nextCursor": cursor})}}


@pytest.mark.parametrize(
    ("second", "names"),
    [(page("b"), ["a", "b"]), (page("a", ""), ["a"]), ({"error": {"code": -32602, "message": "No"}}, ["a"])],
    ids=["more", "starts again", "refuses"],
)
async def test_an_empty_cursor_is_followed_and_harmless_where_it_meant_the_end(second, names, caplog):
    answers = {"tools/list None": page("a", ""), "tools/list ": second}
    async with wire_server(env={"WIRE_ANSWERS": json.dumps(answers)}) as server:
        assert list(await tools_of(server)) == names
    assert "skipped" not in caplog.text


async def test_a_tool_that_runs_only_as_a_task_is_not_offered(tmp_path, caplog):
    tools = [{"name": kind, "execution": {"taskSupport": kind}} for kind in ("required", "optional")]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    async with wire_server(env={"WIRE_TOOLS": tmp_path / "tools.json"}) as server:
        assert list(await tools_of(server))[10:] == ["optional"]
    assert "only as an MCP task" in caplog.text


async def test_resources_are_paged_and_need_neither_templates_nor_tools():
    def listed(uri, **more):
        return {"result": {"resources": [{"uri": uri, "name": "n"}], **more}}

    hello = {"serverInfo": {"name": "w", "version": "1"}, "protocolVersion": "2025-06-18"}
    answers = {
        "initialize None": {"result": {**hello, "capabilities": {"resources": {}}}},
        "tools/list None": {"error": {"code": -32601, "message": "Method not found"}},
        "resources/list None": listed("a://1", nextCursor=""),
        "resources/list ": listed("a://2"),
    }
    async with wire_server(env={"WIRE_ANSWERS": json.dumps(answers)}, resources=True) as server:
        assert list(await tools_of(server)) == ["resources.list", "resources.read"]
        found = await call(server, "resources.list")
    assert found == {"resources": [{"uri": f"a://{n}", "name": "n"} for n in (1, 2)], "templates": []}


async def test_a_server_without_resources_gets_no_tools_for_them():
    async with wire_server(resources=True) as server:
        assert len(await server.list_tools()) == 10


@pytest.mark.heavy
async def test_endless_paging_is_given_up():
    async with wire_server(env={"WIRE_ENDLESS": "1"}) as server:
        assert await server.list_tools() == ()
        assert "1,000 pages" in server.error


@pytest.mark.parametrize(
    ("options", "reads"),
    [({"read_only": ["e*", "Status"]}, ["echo"]), ({"trust_annotations": True}, ["status"])],
)
async def test_a_tool_reads_only_if_the_developer_says_so(options, reads):
    async with wire_server(**options) as server:
        assert [name for name, tool in (await tools_of(server)).items() if tool.read_only] == reads


async def test_options_reach_each_tool_and_bind_only_those_with_the_argument(caplog):
    bind = {"owner": lambda ctx: ctx.deps, "misspelt": lambda ctx: 1}
    async with wire_server(bind=bind, timeout=3, open_world=False, read_only=True) as server:
        tools = await tools_of(server)
        assert all(tool.timeout == 3 and tool.read_only and not tool.open_world for tool in tools.values())
        assert list(tools["echo"].parameters["properties"]) == ["ctx"]
        context = ToolContext(deps="ada")
        args = tools["echo"].tidy({"ctx": "mine", "context": None, "owner": "bob"})
        assert await call(server, "echo", context, **args) == {"ctx": "mine", "context": None, "owner": "ada"}
        assert await call(server, "last_words", context, a=1) == {"a": 1}
    assert "no tool has an argument 'misspelt'" in caplog.text


async def test_bind_fills_another_spelling_and_skips_a_tool_that_nests_the_name(tmp_path, caplog):
    own = {"type": "object", "properties": {"ownerId": {}}}
    nested = {"type": "object", "properties": {"filter": own}}
    listed = [{"name": "own", "inputSchema": own}, {"name": "nested", "inputSchema": nested}]
    (tmp_path / "tools.json").write_text(json.dumps(listed))
    async with wire_server(
        env={"WIRE_TOOLS": tmp_path / "tools.json"}, bind={"owner_id": lambda ctx: "ada"}
    ) as server:
        tools = await tools_of(server)
    assert tools["own"].keywords(tools["own"].tidy({"ownerId": "bob"}), ToolContext())["ownerId"] == "ada"
    assert "nested" not in tools
    assert "inside a nested value" in caplog.text
    assert "mcp_bind_unused" not in caplog.text


async def test_bad_tools_are_skipped_with_a_warning_and_the_rest_work(tmp_path, caplog):
    bad = [
        {"name": "echo", "inputSchema": {"type": "object"}},
        {"name": "wrong_type", "inputSchema": {"type": "object", "properties": {"a": {"type": "text"}}}},
        {"name": "dangling", "inputSchema": {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}},
        {"name": "not_an_object", "inputSchema": {"type": "array"}},
        {"name": "not_a_schema", "inputSchema": "none"},
        {"name": "two\nlines", "inputSchema": {"type": "object"}},
        {"inputSchema": {"type": "object"}},
        7,
    ]
    (tmp_path / "tools.json").write_text(json.dumps([*bad, {"name": "bare"}]))
    async with wire_server(env={"WIRE_TOOLS": tmp_path / "tools.json"}) as server:
        assert list(await tools_of(server))[9:] == ["flood", "bare"]
        assert await call(server, "bare", a=1) == {"a": 1}
    assert caplog.text.count("mcp_tool_skipped") == len(bad)


async def test_results_become_plain_values(server):
    def text(value):
        return {"type": "text", "text": value}

    image = {"type": "image", "data": "aGVsbG8=", "mimeType": "image/png"}
    picture = Attachment(data=b"hello", media_type="image/png")
    link = {"type": "resource_link", "uri": "notes://1", "name": "One"}
    blob = {"type": "resource", "resource": {"uri": "notes://2", "blob": "aGk="}}
    cases = [
        ({"content": [text('{\n"a": 2}')], "structuredContent": {"a": 2}}, {"a": 2}),
        ({"content": [text('{"a": 2}')], "structuredContent": {"a": 2, "b": 0}}, {"a": 2, "b": 0}),
        ({"content": [text("Hi")], "structuredContent": {"content": "Hi"}}, {"content": "Hi"}),
        ({"content": [text("x"), text("2")], "structuredContent": {"a": [["x"], 2]}}, {"a": [["x"], 2]}),
        ({"content": [text("Due")], "structuredContent": {"a": 2}}, {"a": 2, "other_content": "Due"}),
        (
            {"content": [text('{"a": 2}'), text('{"a": 1}'), link], "structuredContent": {"a": 2}},
            {"a": 2, "other_content": [{"a": 1}, link]},
        ),
        (
            {"content": [text("Due")], "structuredContent": {"other_content": 2}},
            {"result": {"other_content": 2}, "other_content": "Due"},
        ),
        ({"content": [text("[0.1, 0.1234567890123456789]")]}, [0.1, "0.1234567890123456789"]),
        (
            {"content": [text('{"a": 1.0000000000000000001}')], "structuredContent": {"a": 1.0}},
            {"a": "1.0000000000000000001"},
        ),
        ({"content": [], "structuredContent": {"result": 1}}, {"result": 1}),
        ({"content": [], "structuredContent": {}}, {}),
        ({"content": [text("Saved.")], "structuredContent": {}}, "Saved."),
        ({"content": [text(' [{"id": 1}]')]}, [{"id": 1}]),
        ({"content": [text("1.10")]}, "1.10"),
        ({"content": [text("[draft] notes")]}, "[draft] notes"),
        ({"content": []}, None),
        (
            {"content": [text("See"), image]},
            ["See", {"type": "image", "mime_type": "image/png", "bytes": 5, "content": picture}],
        ),
        ({"content": [image], "structuredContent": {"a": 2}}, {"a": 2, "attachments": [picture]}),
        (
            {"content": [{**image, "mimeType": "image/svg+xml"}]},
            {"type": "image", "mime_type": "image/svg+xml", "bytes": 5},
        ),
        ({"content": [{**image, "data": "a"}]}, {"type": "image", "mime_type": "image/png", "bytes": 0}),
        ({"content": [link]}, link),
        ({"content": [blob]}, {"type": "resource", "uri": "notes://2", "bytes": 2}),
    ]
    for result, value in cases:
        assert await call(server, "answer", result=result) == value
    assert await call(server, "answer", raw='{"content": [{"type": "text", "text": "\\ud83d"}]}') == "\ud83d"


async def test_a_long_decimal_in_a_structured_result_keeps_its_digits():
    result = '{"content": [], "structuredContent": {"a": 0.1234567890123456789}}'
    answer = f'{{"id": ID, "jsonrpc": "2.0", "result": {result}}}'
    async with wire_server() as server:
        assert await call(server, "answer", line=answer) == {"a": "0.1234567890123456789"}


async def test_failures_are_told_apart_and_none_costs_the_session(server):
    said = {"type": "text", "text": "Failed"}
    log = {"type": "resource", "resource": {"uri": "a://log", "text": "No tab"}}
    pid = await pid_of(server)
    cases = [
        (
            {"result": {"content": [{"type": "text", "text": "No room"}], "isError": True}},
            ToolError,
            "No room",
        ),
        (
            {"result": {"content": [log, said], "structuredContent": {"line": 3}, "isError": True}},
            ToolError,
            '^Failed\n{"uri": "a://log", "text": "No tab"}\n{"line": 3}$',
        ),
        ({"error": {"code": -32602, "message": "Bad date"}}, ToolError, "^Bad date$"),
        (
            {"error": {"code": -32602, "message": "Bad", "data": {"at": "to"}}},
            ToolError,
            '^Bad\n{"at":"to"}$',
        ),
        ({"error": {"code": -32000, "message": "Over quota"}}, ToolError, "Over quota"),
        ({"result": {"content": "not a list"}}, OutcomeUnknown, "could not be read"),
        ({"result": "\ud83d"}, ToolError, "could not be sent"),
    ]
    for args, kind, message in cases:
        with pytest.raises(ToolError, match=message) as raised:
            await call(server, "answer", **args)
        assert (type(raised.value), raised.value.retryable) == (kind, False)
    assert await pid_of(server) == pid


async def test_cancelling_reaches_the_server_which_is_kept(server):
    pid = await pid_of(server)
    task = await begin(server, "wait")
    task.cancel()
    await asyncio.wait([task])
    status = await call(server, "status")
    assert (status["pid"], len(status["cancelled"])) == (pid, 1)


async def test_a_hung_server_is_replaced(server, monkeypatch):
    monkeypatch.setattr("toolaware.tools.mcp.session.PROBE_SECONDS", 0.2)
    monkeypatch.setattr("toolaware.tools.mcp.stdio.STOP_SECONDS", 0.2)
    pid = await pid_of(server)
    task = await begin(server, "hang")
    task.cancel()
    await asyncio.wait([task])
    assert await pid_of(server) != pid
    await eventually(lambda: not is_running(pid))


async def test_a_death_fails_every_call_though_a_child_holds_the_pipe_and_the_next_use_reconnects(server):
    tools, pid = await server.list_tools(), await pid_of(server)
    child = (await call(server, "spawn"))["pid"]
    waiting = await begin(server, "wait")
    for doomed in (call(server, "die"), waiting):
        with pytest.raises(OutcomeUnknown, match="lost during the call"):
            await asyncio.wait_for(doomed, 30)
    assert await server.list_tools() is tools
    assert await pid_of(server) != pid
    await eventually(lambda: not is_running(child))


async def test_a_message_past_the_limit_fails_the_call(server, monkeypatch):
    monkeypatch.setattr("toolaware.tools.mcp.stdio.MAX_MESSAGE_BYTES", 2**20)
    assert len((await call(server, "flood", size=900_000))["text"]) == 900_000
    with pytest.raises(OutcomeUnknown, match="over 1 MB"):
        await call(server, "flood", size=2**21)
    assert await call(server, "echo", a=1) == {"a": 1}


async def test_a_server_that_is_down_keeps_its_tools_and_is_not_restarted_by_every_turn(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("toolaware.tools.mcp.pool.FIRST_BACKOFF_SECONDS", 30)
    down, starts = tmp_path / "down", tmp_path / "starts"
    async with wire_server(env={"WIRE_DOWN": down, "WIRE_STARTS": starts, "API_KEY": KEY}) as server:
        tools = await server.list_tools()
        down.touch()
        with pytest.raises(OutcomeUnknown):
            await call(server, "die")
        for _ in range(3):
            assert await server.list_tools() is tools
            with pytest.raises(ToolError, match="'wire' is not available") as raised:
                await call(server, "echo")
            assert (type(raised.value) is OutcomeUnknown, raised.value.retryable) == (False, True)
            assert 0 < raised.value.retry_after <= 30
        assert len(starts.read_text().split()) == 2
        assert "status 1; stderr: the database refused the key [hidden]" in server.error
        assert "the database refused" in caplog.text
        assert KEY not in caplog.text and "ada@example.com" not in caplog.text


async def test_a_server_that_failed_to_start_is_tried_again(tmp_path):
    (down := tmp_path / "down").touch()
    async with wire_server(env={"WIRE_DOWN": down}) as server:
        assert await server.list_tools() == ()
        down.unlink()
        await eventually(server.list_tools)
        assert server.error is None


async def test_a_start_that_hangs_is_cut_short(tmp_path):
    (down := tmp_path / "down").write_text("hang")
    async with wire_server(
        env={"WIRE_DOWN": down, "WIRE_STARTS": tmp_path / "pid"}, connect_timeout=0.3
    ) as server:
        assert await server.list_tools() == ()
        assert "connect_timeout=0.3" in server.error
        assert not is_running((tmp_path / "pid").read_text().strip())


async def test_turns_do_not_wait_for_a_slow_retry_and_closing_ends_it(tmp_path, monkeypatch):
    monkeypatch.setattr("toolaware.tools.mcp.pool.FIRST_BACKOFF_SECONDS", 0)
    monkeypatch.setattr("toolaware.tools.mcp.server.PATIENCE_SECONDS", 0.05)
    down, starts = tmp_path / "down", tmp_path / "starts"
    down.touch()
    async with wire_server(env={"WIRE_DOWN": down, "WIRE_STARTS": starts}) as server:
        await server.list_tools()
        down.write_text("hang")
        assert await server.list_tools() == await server.list_tools() == ()
        await eventually(lambda: len(starts.read_text().split()) == 2)
        assert is_running(pid := starts.read_text().split()[1])
    assert not is_running(pid)


async def test_a_missing_program_is_named(tmp_path):
    async with MCPServer("gone", command=[tmp_path / "no-such-program"]) as server:
        assert await server.list_tools() == ()
        assert "could not be started" in server.error and "no-such-program" in server.error


async def test_the_child_gets_only_its_own_secrets_and_those_are_hidden(monkeypatch, tmp_path):
    monkeypatch.setenv("HOST_TOKEN", "not-for-the-child")
    env = {
        "API_KEY": KEY,
        "DB": "postgres://ada:" + "hunter22" + "@db/x",
        "REGION": "eu-north",
        "USE_KEY": "1",
    }
    hidden = []
    async with MCPServer("wire", [*WIRE, "--token", "flag-value"], env=env, cwd=tmp_path) as server:
        status = await call(server, "status", ToolContext(_on_secret=hidden.append))
        assert KEY not in repr(server) and "flag-value" not in repr(server)
    assert "HOST_TOKEN" not in status["env"]
    assert (status["env"]["API_KEY"], status["cwd"]) == (KEY, str(tmp_path))
    assert set(hidden) == {KEY, "hunter22", "flag-value"}


async def test_closing_from_another_loop_ends_calls_and_grandchildren_and_the_server_works_again(server):
    pids = [await pid_of(server), (await call(server, "spawn"))["pid"]]
    waiting = await begin(server, "wait")
    await asyncio.to_thread(asyncio.run, server.aclose())
    assert not any(map(is_running, pids))
    with pytest.raises(OutcomeUnknown):
        await waiting
    assert await pid_of(server) not in pids


@pytest.mark.heavy
def test_a_program_that_forks_and_never_closes_is_silent_and_leaves_no_process():
    done = run_program(
        """
        server = MCPServer("wire", command=WIRE)
        assert not {"mcp", "httpx2", "anyio"} & set(sys.modules)

        def pid(name):
            tool = next(tool for tool in asyncio.run(server.list_tools()) if tool.name == name)
            print(found := asyncio.run(tool())["pid"], flush=True)
            return found

        first = pid("wire.status")
        pid("wire.spawn")
        if os.fork() == 0:
            sys.exit(pid("wire.status") == first)
        assert os.wait()[1] == 0
        assert pid("wire.status") == first
        """
    )
    assert done.returncode == 0
    assert [line for line in done.stderr.splitlines() if "fork" not in line] == []  # 3.12 warns of threads
    assert len(set(pids := done.stdout.split())) == 3
    assert not any(map(is_running, pids))


@pytest.mark.heavy
def test_a_missing_sdk_names_the_extra():
    done = run_program('sys.modules["mcp"] = None\nasyncio.run(MCPServer("wire", command=WIRE).list_tools())')
    assert "ConfigError: MCPServer needs the 'mcp' extra" in done.stderr


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({}, "either command"),
        ({"command": ["a"], "url": "http://127.0.0.1/"}, "either command"),
        ({"command": "npx a-server"}, "list of text"),
        ({"url": f"127.0.0.1/?key={KEY}"}, "http:// or https://"),
        ({"url": f"http://ada:{KEY}/mcp"}, "http:// or https://"),
        ({"command": ["a"], "headers": {"A": "b"}}, "env="),
        ({"command": ["a"], "env": {"KEY": None}}, r"env\['KEY'\] is NoneType"),
        ({"url": "http://127.0.0.1/", "headers": {"Authorization": f"{KEY}\nX: y"}}, "one line"),
        ({"command": ["a"], "read_only": "list*"}, r"Pass \['list\*'\]"),
        ({"command": ["a"], "exclude_tools": "rm"}, r"Pass \['rm'\]"),
        ({"command": ["a"], "transport": "sse"}, "goes with url="),
        ({"command": ["a"], "timeout": 0}, "above 0"),
        ({"command": ["a"], "readonly": True}, "no option 'readonly'"),
    ],
)
def test_a_wrong_setup_names_the_remedy_and_no_secret(options, remedy):
    with pytest.raises(ConfigError, match=remedy) as raised:
        MCPServer("x", **options)
    assert KEY not in str(raised.value)
