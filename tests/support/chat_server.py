"""A host's FastAPI app around `chat_router`, on real uvicorn in the test's own loop."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, suppress

import httpx2
import uvicorn
from fastapi import FastAPI, Request

from toolaware.integrations.fastapi import chat_router

SHUTDOWN_SECONDS = 10


def named_in_header(request: Request):
    return request.headers.get("x-user")


def host(pipeline, user=named_in_header, **options):
    app = FastAPI()
    app.include_router(chat_router(pipeline, user=user, **options))
    return app


@asynccontextmanager
async def serving(app, prefix="/api/chat", seconds=60):
    """A client signed in as "ada". Leaving the block waits for every request that is still running."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    server.config.load()
    server.lifespan = server.config.lifespan_class(server.config)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
    await server.startup([listener])
    try:
        async with (
            asyncio.timeout(seconds),
            httpx2.AsyncClient(
                base_url=url, headers={"x-user": "ada"}, trust_env=False, verify=False
            ) as client,
        ):
            yield client
    finally:
        await _stop(server)


async def _stop(server):
    """As `server.shutdown`, which sleeps for a tenth of a second at a time."""
    state = server.server_state
    for listening in server.servers:
        listening.close()
    for connection in list(state.connections):
        connection.shutdown()
    with suppress(TimeoutError):
        async with asyncio.timeout(SHUTDOWN_SECONDS):
            while state.connections or state.tasks:
                await asyncio.sleep(0.002)
    for task in state.tasks:
        task.cancel()


def frames(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
