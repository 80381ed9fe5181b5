"""Starting the test servers, and calling their tools as a turn does."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from toolaware.tools.context import ToolContext
from toolaware.tools.mcp import MCPServer

HERE = Path(__file__).parent
WIRE = [sys.executable, "-S", str(HERE / "mcp_wire_server.py")]


def wire_server(**options):
    return MCPServer("wire", command=WIRE, **options)


@contextmanager
def http_server(*certificate):
    """Gives the server's address, without a path."""
    command = [sys.executable, HERE / "mcp_http_server.py", *certificate]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield f"{'https' if certificate else 'http'}://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


async def tools_of(server):
    return {tool.name.partition(".")[2]: tool for tool in await server.list_tools()}


async def call(server, name, context=None, /, **args):
    tool = (await tools_of(server))[name]
    return await tool.handler(**tool.keywords(args, context or ToolContext()))


async def begin(server, name, deps=None, /, **args):
    """A task for a call, once the server has reported progress on it."""
    started, loop = asyncio.Event(), asyncio.get_running_loop()
    context = ToolContext(deps=deps, _on_progress=lambda *_: loop.call_soon_threadsafe(started.set))
    task = asyncio.create_task(call(server, name, context, **args))
    await asyncio.wait_for(started.wait(), 30)
    return task


async def eventually(check):
    """Wait for something in another process, which no event here announces."""
    async with asyncio.timeout(30):
        while not (await result if asyncio.iscoroutine(result := check()) else result):
            await asyncio.sleep(0.02)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")
