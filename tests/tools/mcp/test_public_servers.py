"""Servers that others wrote. `.ci/mcp-servers` installs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.mcp_servers import begin, call, tools_of
from tests.support.servers import free_port, wait_for_port
from tests.support.turns import pipeline, scripted
from toolaware.errors import ToolError
from toolaware.tools.context import ToolContext
from toolaware.tools.mcp import MCPServer, load_mcp_json

pytestmark = pytest.mark.heavy

HOME = Path(__file__).parents[3] / ".cache" / "mcp-servers"


def program(path):
    assert (HOME / path).exists(), f"{HOME / path} is missing. Run .ci/mcp-servers."
    return str(HOME / path)


@pytest.fixture(autouse=True)
def no_tool_is_skipped(caplog):
    yield
    warnings = [record.message for record in caplog.get_records("call") if record.name == "toolaware"]
    assert not [warning for warning in warnings if "only as an MCP task" not in warning]


async def test_time():
    async with MCPServer("time", command=[program("python/bin/mcp-server-time")]) as server:
        zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
        assert "T21:00" in (await call(server, "convert_time", time="12:00", **zones))["target"]["datetime"]
        with pytest.raises(ToolError, match="Nowhere"):
            await call(server, "get_current_time", timezone="Nowhere/Land")


async def test_git_with_the_repository_bound_by_code(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / "plan.txt").write_text("hello")
    command, bind = [program("python/bin/mcp-server-git")], {"repo_path": lambda ctx: str(tmp_path)}
    async with MCPServer("git", command=command, bind=bind) as server:
        assert not any("repo_path" in tool.parameters["properties"] for tool in await server.list_tools())
        await call(server, "git_add", files=["plan.txt"])
        assert "new file:   plan.txt" in await call(server, "git_status")


async def test_filesystem_from_a_claude_desktop_file(tmp_path):
    entry = {"command": program("node_modules/.bin/mcp-server-filesystem"), "args": [str(tmp_path)]}
    (tmp_path / "config.json").write_text(json.dumps({"mcpServers": {"files": entry}}))
    [server] = load_mcp_json(tmp_path / "config.json", trust_annotations=True)
    async with server:
        tools = await tools_of(server)
        assert (tools["read_text_file"].read_only, tools["write_file"].read_only) == (True, False)
        await call(server, "write_file", path=str(tmp_path / "a.txt"), content="blåbær")
        assert await call(server, "read_text_file", path=str(tmp_path / "a.txt")) == {"content": "blåbær"}
        with pytest.raises(ToolError, match="ENOENT"):
            await call(server, "read_text_file", path=str(tmp_path / "absent.txt"))


async def test_everything():
    async with MCPServer("all", command=[program("node_modules/.bin/mcp-server-everything")]) as server:
        assert await call(server, "echo", message="hi") == "Echo: hi"

        weather = await call(server, "get-structured-content", location="Chicago")
        schema = (await tools_of(server))["get-structured-content"].output_schema
        assert weather.keys() == schema["properties"].keys()

        image = (await call(server, "get-tiny-image"))[1]
        assert image.keys() == {"type", "mime_type", "bytes", "content"}
        assert image["content"].data.startswith(b"\x89PNG")
        assert (await call(server, "get-resource-links", count=1))[-1]["uri"].startswith("demo://")

        seen = []
        context = ToolContext(_on_progress=lambda _, done, total: seen.append((done, total)))
        await call(server, "trigger-long-running-operation", context, duration=0.3, steps=3)
        assert seen[:2] == [(1, 3), (2, 3)]

        (await begin(server, "trigger-long-running-operation", duration=60, steps=600)).cancel()
        assert await call(server, "echo", message="after") == "Echo: after"


async def test_everythings_resources_over_sse():
    port, command = free_port(), [program("node_modules/.bin/mcp-server-everything"), "sse"]
    with subprocess.Popen(command, env={**os.environ, "PORT": str(port)}) as process:
        try:
            wait_for_port(port, process)
            async with MCPServer("all", url=f"http://127.0.0.1:{port}/sse", resources=True) as server:
                assert await call(server, "echo", message="hi") == "Echo: hi"
                assert "simulate-research-query" not in await tools_of(server)
                first, *_ = (await call(server, "resources.list"))["resources"]
                assert (await call(server, "resources.read", uri=first["uri"]))["contents"][0]["text"]
        finally:
            process.kill()


async def test_everything_asks_each_user_in_a_process_of_their_own():
    command = [program("node_modules/.bin/mcp-server-everything")]
    server = MCPServer("all", command=command, elicitation=True)
    async with pipeline(scripted(("all.trigger-elicitation-request", {})), [server]) as app:
        turns = {user: await app.run("Ask me", user=user) for user in ("ada", "bob")}
        for user, paused in turns.items():
            request = paused.pending[0].request
            assert [field.name for field in request.fields() if field.required] == ["name"]
            values = {"name": user, "titledMultipleSelectEnum": ["fish-1"]}
            turn = await app.resume(paused.correlation_id, user=user, answers={request.id: values})
            assert f"Name: {user}" in str(turn.trace.steps[0].result)
