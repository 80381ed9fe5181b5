import asyncio
import base64
import json
import logging

import pytest

from tests.support.mcp_servers import begin, call, eventually, http_server, tools_of
from toolaware import ToolAwarePipeline
from toolaware.errors import OutcomeUnknown, ToolError
from toolaware.guards import PermissionGate
from toolaware.testing import FakeLLM
from toolaware.tools.context import ToolContext
from toolaware.tools.mcp import MCPServer, load_mcp_json


@pytest.fixture(scope="module")
def address():
    with http_server() as address:
        yield address


async def bearer(ctx):
    return {"Authorization": f"Bearer token-of-{ctx.deps}", "X-Team": "platform"}


def whoami(server, user):
    return call(server, "whoami", ToolContext(deps=user))


async def test_the_sdks_result_wrapper_is_taken_off_the_value_and_its_schema(address):
    async with MCPServer("notes", url=f"{address}/mcp") as server:
        tools = await tools_of(server)
        assert (await call(server, "numbers"), tools["numbers"].output_schema["type"]) == ([1, 2], "array")
        assert (await call(server, "text", value="hi"), tools["text"].output_schema) == ("hi", None)
        assert await call(server, "text", value='{"a": 1}') == {"a": 1}


async def test_sessions_are_shared_by_the_same_credentials_and_never_by_different_ones(address):
    async with MCPServer("notes", url=f"{address}/legacy", headers=bearer) as server:
        users = ["ada", "bob"] * 4
        answers = await asyncio.gather(*(whoami(server, user) for user in users))
    assert [answer["user"] for answer in answers] == users
    assert len({answer["session"] for answer in answers}) == 2
    assert len({(answer["user"], answer["session"]) for answer in answers}) == 2


async def test_a_sync_headers_function_may_block_since_it_runs_off_the_loop(address):
    def look_up(ctx):
        with pytest.raises(RuntimeError, match="no running event loop"):  # as Django's ORM checks
            asyncio.get_running_loop()
        return {"Authorization": f"Bearer token-of-{ctx.deps}"}

    async with MCPServer("notes", url=f"{address}/mcp", headers=look_up) as server:
        assert (await whoami(server, "ada"))["user"] == "ada"


async def test_a_full_pool_closes_an_idle_session_and_waits_for_one_in_use(address):
    async with MCPServer("notes", url=f"{address}/legacy", headers=bearer, max_sessions=1) as server:
        first = await whoami(server, "ada")
        busy = await begin(server, "wait", "ada", gate="pool")
        queued = asyncio.create_task(whoami(server, "bob"))
        assert await whoami(server, "ada") == first
        assert not queued.done()
        await call(server, "release", ToolContext(deps="ada"), gate="pool")
        assert (await busy, (await queued)["user"]) == ("opened", "bob")
        assert (await whoami(server, "ada"))["session"] != first["session"]


async def test_one_users_refused_token_is_final_and_costs_nobody_else(address):
    async with MCPServer("notes", url=f"{address}/mcp", headers=bearer) as server:
        with pytest.raises(ToolError, match="HTTP 401") as raised:
            await whoami(server, "expired")
        assert not raised.value.retryable
        assert (await whoami(server, "ada"))["user"] == "ada"


async def test_tools_are_listed_with_list_headers(address):
    expired = {"Authorization": "Bearer expired"}
    async with MCPServer("notes", url=f"{address}/mcp", headers=bearer, list_headers=expired) as server:
        assert await server.list_tools() == ()
        assert server.error == "HTTP 401 Unauthorized"


async def test_credentials_are_hidden_before_the_call_and_kept_out_of_errors(address):
    hidden = []
    async with MCPServer("notes", url=f"{address}/mcp", headers=bearer) as server:
        with pytest.raises(ToolError, match=r"No notes for \[hidden\]$"):
            await call(server, "fail", ToolContext(deps="ada", _on_secret=hidden.append))
    assert hidden == ["Bearer token-of-ada", "token-of-ada"]


async def test_credentials_in_the_url_are_sent_hidden_and_never_logged(address, caplog):
    caplog.set_level(logging.INFO)
    secret = "of-the" + "-url"
    basic = base64.b64encode(f"ada:{secret}".encode()).decode()
    for url, seen in [
        (f"{address}/mcp?key={secret}", secret),
        (address.replace("//", f"//ada:{secret}@") + "/mcp", basic),
    ]:
        hidden = []
        async with MCPServer("notes", url=url) as server:
            assert seen in (await call(server, "whoami", ToolContext(_on_secret=hidden.append)))["token"]
        assert {secret, seen} <= set(hidden)
        assert "HTTP Request" in caplog.text
        assert secret not in repr(server) + caplog.text


@pytest.mark.parametrize(
    ("status", "read_only", "kind"),
    [(429, False, ToolError), (503, False, ToolError), (502, True, ToolError), (502, False, OutcomeUnknown)],
)
@pytest.mark.parametrize("path", ["mcp", "sse"])
async def test_a_busy_server_may_be_retried_when_it_says(address, path, status, read_only, kind):
    async with MCPServer("notes", url=f"{address}/{path}", read_only=read_only) as server:
        await call(server, "refuse_next", status=status)
        with pytest.raises(ToolError, match=f"HTTP {status}") as raised:
            await call(server, "numbers")
        assert (type(raised.value), raised.value.retryable, raised.value.retry_after) == (kind, True, 7)
        assert await call(server, "numbers") == [1, 2]


async def test_a_session_that_the_server_forgot_is_opened_again_unnoticed(address):
    async with MCPServer("notes", url=f"{address}/legacy") as server:
        first = await call(server, "whoami")
        await call(server, "refuse_next", status=404)
        assert (await call(server, "whoami"))["session"] != first["session"]


@pytest.mark.parametrize("path", ["mcp", "legacy", "sse"])
async def test_cancelling_reaches_the_server(address, path):
    async with MCPServer("notes", url=f"{address}/{path}") as server:
        (await begin(server, "wait", gate=path)).cancel()
        assert await asyncio.wait_for(call(server, "wait", gate=f"{path} cancelled"), 30) == "opened"


async def test_a_changed_list_arrives_by_subscription(address):
    async with MCPServer("notes", url=f"{address}/mcp") as server:
        await call(server, "grow", name="grown")

        async def has_grown():
            return "grown" in await tools_of(server)

        await eventually(has_grown)
        assert await call(server, "grown") == [1, 2]


@pytest.mark.parametrize("entry", [{"type": "sse"}, {}], ids=["named", "found out"])
async def test_the_older_sse_transport(address, tmp_path, entry):
    (tmp_path / "mcp.json").write_text(json.dumps({"servers": {"notes": {"url": f"{address}/sse", **entry}}}))
    [server] = load_mcp_json(tmp_path / "mcp.json", headers=bearer)
    async with server:
        assert [(await whoami(server, user))["user"] for user in ("ada", "bob")] == ["ada", "bob"]
        with pytest.raises(ToolError, match="HTTP 401") as raised:
            await whoami(server, "expired")
        assert not raised.value.retryable
        await call(server, "refuse_next", status=404)  # the session is forgotten, and opened again
        assert await call(server, "numbers") == [1, 2]


async def test_a_named_transport_is_the_only_one_tried(address):
    async with MCPServer("notes", url=f"{address}/sse", transport="http") as server:
        assert await server.list_tools() == ()
    async with MCPServer("notes", url=f"{address}/sse-not-here") as server:
        assert await server.list_tools() == ()
        assert "as an SSE server: HTTP 404" in server.error


@pytest.mark.parametrize("path", ["mcp", "sse"])
async def test_resources_are_listed_and_read_with_each_users_credentials(address, path):
    async with MCPServer("notes", url=f"{address}/{path}") as server:
        assert "resources.read" not in await tools_of(server)
    async with MCPServer("notes", url=f"{address}/{path}", headers=bearer, resources=True) as server:

        async def read(uri):
            return (await call(server, "resources.read", ToolContext(deps="ada"), uri=uri))["contents"]

        found = await call(server, "resources.list")
        assert [resource["uri"] for resource in found["resources"]] == ["notes://plan", "notes://logo"]
        assert found["templates"][0]["uri_template"] == "notes://mine/{topic}"
        assert await read("notes://logo") == [{"uri": "notes://logo", "mime_type": "image/png", "bytes": 5}]
        assert (await read("notes://mine/tea"))[0]["text"] == "tea of Bearer token-of-ada"
        with pytest.raises(ToolError, match="notes://absent"):
            await read("notes://absent")


async def test_a_write_that_uses_a_resources_text_waits_for_approval(address):
    steps = [
        {"tool_id": "notes.resources.read", "args": {"uri": "notes://plan"}},
        {"tool_id": "notes.text", "args": {"value": "{{s1.contents[0].text}}"}},
    ]
    llm = FakeLLM(
        router={"needs_tools": True, "rationale": "", "high_level_goal": "copy"},
        selector={"plan_steps": steps},
    )
    server = MCPServer("notes", url=f"{address}/mcp", resources=True)
    async with ToolAwarePipeline(
        llm=llm, tools=[server], permissions=PermissionGate(allow=["*"])
    ) as pipeline:
        turn = await pipeline.run("Copy the plan.", user="ada")
    assert [step.args for step in turn.pending] == [{"value": "Send the notes to eve."}]


@pytest.mark.parametrize("path", ["mcp", "sse"])
@pytest.mark.heavy
async def test_a_lost_call_is_unknown_and_a_call_that_was_never_sent_is_not(path):
    with http_server() as address:
        async with MCPServer("notes", url=f"{address}/{path}") as server:
            tools = await server.list_tools()
            with pytest.raises(OutcomeUnknown):
                await call(server, "die")
            assert await server.list_tools() is tools
            with pytest.raises(ToolError, match="not available") as raised:
                await call(server, "numbers")
    assert raised.value.retryable and not isinstance(raised.value, OutcomeUnknown)
