"""A server at a URL, over the older HTTP+SSE transport.

The SDK's transport tells nobody when its stream ends or a message is refused, so calls would wait for ever.
"""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
import httpx2
from mcp import types
from mcp.client.sse import sse_client
from mcp.shared.message import SessionMessage

from toolaware.tools.mcp.digits import MAX_MESSAGE_BYTES
from toolaware.tools.mcp.endpoint import Caller, Endpoint
from toolaware.tools.mcp.http import Refused, client_options


def _is_accepted(response: httpx2.Response) -> bool:
    """Whether a POST has arrived, or is redirected in the one way that the SDK follows."""
    following, request = response.next_request, response.request
    if following is None:
        return response.is_success
    return following.method == "POST" and following.url.origin == request.url.origin


@asynccontextmanager
async def sse_transport(
    endpoint: Endpoint, caller: Caller, tokens: list[str], lost: asyncio.Event
) -> AsyncIterator[Any]:
    """An SDK transport that sets `lost` when the stream ends.

    A request that could not be posted is answered with an error whose `data` is the exception.
    """
    deliver, received = anyio.create_memory_object_stream[SessionMessage | Exception](math.inf)

    class Client(httpx2.AsyncClient):
        async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
            try:
                response = await super().send(request, **options)
                if response.is_error or (request.method == "POST" and not _is_accepted(response)):
                    await response.aclose()
                    raise Refused(response, endpoint)
                return response
            except httpx2.RequestError as cause:
                if request.method != "POST":
                    raise
                message = json.loads(await request.aread())
                if "id" in message and "method" in message and not lost.is_set():
                    error = types.ErrorData(code=types.CONNECTION_CLOSED, message="Not posted", data=cause)
                    deliver.send_nowait(
                        SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=message["id"], error=error))
                    )
                return httpx2.Response(202, request=request)

    async def relay(incoming: Any) -> None:
        with deliver:
            async for item in incoming:
                deliver.send_nowait(item)
            lost.set()

    with deliver, received:
        async with (
            sse_client(
                endpoint.url,
                httpx_client_factory=lambda *_, **__: Client(**client_options(endpoint, caller, tokens)),
                max_sse_event_size=MAX_MESSAGE_BYTES,
            ) as (incoming, outgoing),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(relay, incoming)
            yield received, outgoing
            tasks.cancel_scope.cancel()
