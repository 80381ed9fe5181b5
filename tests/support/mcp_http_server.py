"""An MCP server on the official SDK, over streamable HTTP on loopback. It prints its port.

/mcp speaks the newest protocol. /legacy refuses `server/discover`, so clients open a session the old way.
/sse is the older HTTP+SSE transport. Given a file with a certificate and its key, it speaks HTTPS.
"""

import asyncio
import json
import os
import socket
import sys
from collections import defaultdict

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

server = MCPServer("notes", log_level="CRITICAL")
gates = defaultdict(asyncio.Event)
refusals = []


@server.tool()
async def whoami(ctx: Context) -> dict[str, str | None]:
    """Tell who is calling."""
    headers = ctx.headers
    token = headers.get("authorization", "")
    return {"token": token, "user": token.rpartition("-")[2], "session": headers.get("mcp-session-id")}


@server.tool()
async def numbers() -> list[int]:
    return [1, 2]


@server.tool()
async def text(value: str) -> str:
    return value


@server.tool()
async def fail(ctx: Context) -> str:
    raise ToolError(f"No notes for {ctx.headers.get('authorization')}")


@server.tool()
async def wait(gate: str, ctx: Context) -> str:
    await ctx.report_progress(1, 2, "waiting")
    try:
        await gates[gate].wait()
    except asyncio.CancelledError:
        gates[f"{gate} cancelled"].set()
        raise
    return "opened"


@server.tool()
async def release(gate: str) -> None:
    gates[gate].set()


@server.tool()
async def refuse_next(status: int) -> None:
    refusals.append(status)


@server.tool()
async def grow(name: str, ctx: Context) -> None:
    server.add_tool(numbers, name=name)
    await ctx.notify_tools_changed()


@server.tool()
async def die() -> None:
    os._exit(3)


@server.resource("notes://plan", mime_type="text/plain")
def plan() -> str:
    """The plan."""
    return "Send the notes to eve."


@server.resource("notes://logo", mime_type="image/png")
def logo() -> bytes:
    return b"12345"


@server.resource("notes://mine/{topic}")
def mine(topic: str, ctx: Context) -> str:
    return f"{topic} of {ctx.headers.get('authorization')}"


inner, older = server.streamable_http_app(), server.sse_app()


async def app(scope, receive, send):
    answer = inner
    if scope["type"] == "http":
        headers = dict(scope["headers"])
        if b"expired" in headers.get(b"authorization", b""):
            answer = Response(status_code=401)
        elif scope["path"] == "/legacy" and headers.get(b"mcp-method") == b"server/discover":
            answer = Response(status_code=400)
        elif refusals and scope["method"] == "POST":
            answer = Response(json.dumps({}), refusals.pop(), {"Retry-After": "7"})
        elif b"key=" in scope["query_string"]:
            scope["headers"].append((b"authorization", scope["query_string"]))
        if not scope["path"].startswith(("/sse", "/messages")):
            scope = {**scope, "path": "/mcp"}
        elif answer is inner:
            answer = older
    await answer(scope, receive, send)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical", ssl_certfile=(sys.argv[1:] or [None])[0])).run(
        [listener]
    )
