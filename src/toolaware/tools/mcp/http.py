"""A server at a URL, over streamable HTTP."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from toolaware._support import web
from toolaware.tools.mcp.endpoint import Endpoint, Headers
from toolaware.tools.mcp.stdio import MAX_MESSAGE_BYTES

NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)


class Refused(httpx2.RequestError):
    """An HTTP status that the SDK would drop. It hands a `RequestError` on as the cause of its own."""

    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(
            f"HTTP {response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}"
        )
        self.status = response.status_code
        self.retryable = self.status in (408, 429) or self.status >= 500
        self.retry_after = web.retry_after(response.headers)


class _DiscreetURL(httpx2.URL):
    """httpx logs each request's URL, whose user, path and query may all hold a key."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc.decode()}/"


async def _mask_url(request: httpx2.Request) -> None:
    request.url = _DiscreetURL(request.url)


async def _raise_refusal(response: httpx2.Response) -> None:
    request, status = response.request, response.status_code
    if status == 500 and request.headers.get("mcp-method") == "server/discover":
        return  # an older server's way of not knowing the method; the SDK falls back
    if request.method == "POST" and (status in (401, 403, 429) or status >= 500):
        raise Refused(response)


def client_options(endpoint: Endpoint, headers: Headers) -> dict[str, Any]:
    """The keywords for a session's own HTTP client, and so its own cookie jar."""
    return {
        "headers": headers,
        "verify": web.tls_context(),
        "timeout": httpx2.Timeout(None, connect=endpoint.connect_timeout),  # the turn times each call
        "event_hooks": {"request": [_mask_url]},
    }


@asynccontextmanager
async def http_transport(endpoint: Endpoint, headers: Headers, posts: list[int]) -> AsyncIterator[Any]:
    """An SDK transport. `posts` holds the status of the latest POST, which the SDK does not tell."""

    async def note(response: httpx2.Response) -> None:
        if response.request.method == "POST":
            posts[:] = [response.status_code]

    async with httpx2.AsyncClient(**client_options(endpoint, headers)) as client:
        client.event_hooks["response"] = [note, _raise_refusal]
        yield streamable_http_client(
            endpoint.url,
            http_client=client,
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        )
