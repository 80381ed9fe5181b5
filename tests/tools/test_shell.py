import asyncio
import os
import shlex
import sys

import pytest

from toolaware.dto.people import User
from toolaware.errors import ConfigError, ToolError
from toolaware.tools import shell
from toolaware.tools.context import ToolContext
from toolaware.tools.shell import ShellTool


async def run(tools, *command, user="ada"):
    (tool,) = tools
    args = {"command": list(command)}
    assert tool.problems(args) == []
    return await tool.handler(**tool.keywords(args, ToolContext(User(user))))


async def test_arguments_reach_the_program_as_text(tmp_path):
    tools = ShellTool(["echo"], tmp_path)
    result = await run(tools, "echo", "$HOME", "*", "; touch x", "$(touch y)", "> z")
    assert result == {
        "exit_code": 0,
        "stdout": "$HOME * ; touch x $(touch y) > z\n",
        "stderr": "",
        "truncated": False,
    }
    assert os.listdir(tmp_path) == []
    assert [(tool.name, tool.read_only) for tool in tools] == [("shell.run", False)]


@pytest.mark.parametrize(
    "command",
    [
        ["touch", "x"],
        ["./ls"],
        ["/bin/ls"],
        ["LS"],
        ["ls "],
        ["ls -l"],
        ["echo"],
        ["echo", "hip"],
        ["echo", "-n", "hi"],
    ],
)
async def test_only_the_allowed_words_run(tmp_path, command):
    with pytest.raises(ToolError, match=r'not allowed.*\["ls"\], \["echo", "hi"\]'):
        await run(ShellTool(["ls", "echo hi"], tmp_path), *command)


async def test_a_program_in_the_working_folder_does_not_stand_in(tmp_path, monkeypatch):
    (tmp_path / "echo").write_text("#!/bin/sh\necho local\n")
    (tmp_path / "echo").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f".::{os.environ['PATH']}")
    assert (await run(ShellTool(["echo"], tmp_path), "echo", "real"))["stdout"] == "real\n"
    assert (await run(ShellTool(["./echo"], tmp_path), "./echo"))["stdout"] == "local\n"


async def test_the_environment_is_scrubbed_and_there_is_no_input(tmp_path, monkeypatch):
    monkeypatch.setenv("APP_SETTING", "private")
    tools = ShellTool(["env", "cat"], tmp_path, env={"TZ": "UTC"})
    lines = (await run(tools, "env"))["stdout"].splitlines()
    assert {line.partition("=")[0] for line in lines} == {"PATH", "LANG", "TZ"}
    assert (await run(tools, "cat"))["stdout"] == ""


async def test_a_failing_program_fails_the_step_unless_its_code_is_expected(tmp_path):
    with pytest.raises(ToolError, match=r"code 1.*No such file"):
        await run(ShellTool(["cat"], tmp_path), "cat", "absent")
    assert (await run(ShellTool(["false"], tmp_path, ok_codes=(0, 1)), "false"))["exit_code"] == 1
    with pytest.raises(ToolError, match="plain text"):
        await run(ShellTool(["echo"], tmp_path), "echo", "a\0")


async def test_output_is_capped_and_a_flood_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(shell, "FLOOD_BYTES", 2_000_000)
    tools = ShellTool(["seq", "yes"], tmp_path, max_bytes=6)
    result = await run(tools, "seq", "100000")
    assert (result["stdout"], result["truncated"]) == ("1\n2\n3\n", True)
    with pytest.raises(ToolError, match="stopped after"):
        await run(tools, "yes")


@pytest.mark.parametrize("cancelled", [True, False])
async def test_no_child_outlives_the_call(tmp_path, cancelled):
    """The program's own child holds a connection to the test, which closes only when that child is gone."""
    connections = asyncio.Queue()
    async with await asyncio.start_server(
        lambda *pair: connections.put_nowait(pair), "127.0.0.1", 0
    ) as server:
        (tmp_path / "forks.py").write_text(
            f"import os, socket\nline = socket.create_connection({server.sockets[0].getsockname()})\n"
            f"if os.fork() == 0 or {cancelled}:\n    line.sendall(b'+')\n    line.recv(1)\n"
        )
        tools = ShellTool([shlex.join([sys.executable, "forks.py"])], tmp_path)
        call = asyncio.create_task(run(tools, sys.executable, "forks.py"))
        reader, writer = await connections.get()
        try:
            if cancelled:
                await reader.readexactly(2)
                call.cancel()
            await asyncio.wait([call])
            await asyncio.wait_for(reader.read(), 30)
            assert reader.at_eof() and call.cancelled() == cancelled
        finally:
            writer.close()


async def test_a_bound_folder_is_where_the_program_runs(tmp_path):
    tools = ShellTool(["touch", "ls"], tmp_path, bind={"folder": lambda ctx: ctx.user.id})
    await run(tools, "touch", "diary", user="bob")
    assert (await run(tools, "ls"))["stdout"] == ""
    assert (await run(tools, "ls", user="bob"))["stdout"] == "diary\n"
    for word in ("../bob", str(tmp_path), "--hide=../bob", "-I../bob"):
        with pytest.raises(ToolError, match="outside"):
            await run(tools, "ls", word)
    with pytest.raises(ToolError, match="no usable folder"):
        await run(tools, "ls", user="..")


async def test_a_bound_word_is_filled_by_code_and_cannot_be_undone(tmp_path):
    tools = ShellTool(["echo --user {user}"], tmp_path, bind={"user": lambda ctx: ctx.user.id})
    assert (await run(tools, "echo", "--user", "{user}"))["stdout"] == "--user ada\n"
    for words in (["--user", "bob"], ["--user", "{user}", "--user", "bob"]):
        with pytest.raises(ToolError, match="not allowed"):
            await run(tools, "echo", *words)
    with pytest.raises(ToolError, match="option"):
        await run(tools, "echo", "--user", "{user}", user="--all")


def test_one_tool_serves_many_loops(tmp_path):
    tools = ShellTool(["echo"], tmp_path)
    assert [asyncio.run(run(tools, "echo", word))["stdout"] for word in "ab"] == ["a\n", "b\n"]


@pytest.mark.parametrize(
    ("allow", "options", "cause"),
    [
        ("ls", {}, "a list"),
        ([], {}, "a list"),
        (["no-such-program"], {}, "cannot find"),
        (["ls 'open"], {}, "cannot read"),
        (["ls"], {"bind": {"user": str}}, "bind names"),
    ],
)
def test_mistakes_of_setup_are_named(tmp_path, allow, options, cause):
    with pytest.raises(ConfigError, match=cause):
        ShellTool(allow, tmp_path, **options)
