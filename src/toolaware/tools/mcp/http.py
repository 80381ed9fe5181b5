"""A server at a URL, over streamable HTTP."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.oauth import Challenge
from mcp.client.streamable_http import streamable_http_client

from toolaware._support import web
from toolaware.tools.mcp.digits import MAX_MESSAGE_BYTES, keep_digits
from toolaware.tools.mcp.endpoint import Caller, Endpoint

REMEMBERED_TOKENS = 8
NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)


class Refused(httpx2.RequestError):
    """An HTTP status that the SDK would drop. It hands a `RequestError` on as the cause of its own."""

    def __init__(self, response: httpx2.Response, endpoint: Endpoint) -> None:
        super().__init__(
            f"HTTP {response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}"
        )
        self.status = response.status_code
        self.retryable = self.status in (408, 429) or self.status >= 500
        self.retry_after = web.retry_after(response.headers)
        self.challenge = Challenge.from_response(response, endpoint.url)


class _DiscreetURL(httpx2.URL):
    """httpx logs each request's URL, whose user, path and query may all hold a key."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc.decode()}/"


async def _mask_url(request: httpx2.Request) -> None:
    request.url = _DiscreetURL(request.url)


def plain_client() -> httpx2.AsyncClient:
    """For the requests of a sign-in, which carry none of a session's headers."""
    return httpx2.AsyncClient(verify=web.tls_context(), event_hooks={"request": [_mask_url]})


def client_options(endpoint: Endpoint, caller: Caller, tokens: list[str]) -> dict[str, Any]:
    """The keywords for a session's own HTTP client, and so its own cookie jar. `tokens` gets those that it sends."""

    async def note(request: httpx2.Request) -> None:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if caller.auth and token and token not in tokens:
            tokens[:] = [token, *tokens][:REMEMBERED_TOKENS]

    return {
        "headers": caller.headers,
        "auth": caller.auth,
        "verify": web.tls_context(),
        "timeout": httpx2.Timeout(None, connect=endpoint.connect_timeout),  # the turn times each call
        "event_hooks": {"request": [_mask_url, note], "response": [keep_digits]},
    }


@asynccontextmanager
async def http_transport(
    endpoint: Endpoint, caller: Caller, tokens: list[str], posts: list[int]
) -> AsyncIterator[Any]:
    """An SDK transport. `posts` holds the status of the latest POST, which the SDK does not tell."""

    async def judge(response: httpx2.Response) -> None:
        request, status = response.request, response.status_code
        if request.method != "POST":
            return
        posts[:] = [status]
        if status == 500 and request.headers.get("mcp-method") == "server/discover":
            return  # an older server's way of not knowing the method; the SDK falls back
        if status in (401, 403, 429) or status >= 500:
            refused = Refused(response, endpoint)
            if not (caller.auth and refused.challenge):  # else the SDK tries a new token
                raise refused

    async with httpx2.AsyncClient(**client_options(endpoint, caller, tokens)) as client:
        client.event_hooks["response"].insert(0, judge)
        yield streamable_http_client(
            endpoint.url,
            http_client=client,
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        )
