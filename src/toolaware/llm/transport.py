"""The SDKs' requests, sent by aiohttp, which takes a third less CPU than their own transport and half for a stream.

The SDKs offer aiohttp too. Theirs looks names up on the event loop's executor, which the host may have filled,
loses what had arrived when a connection breaks, and complains at exit unless it was closed.
"""

import asyncio
import socket
import weakref
from collections.abc import AsyncIterator
from functools import cache
from types import ModuleType
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from toolaware._support import dns, web

MAX_CONNECTIONS = 1_000  # these five are as in the SDKs' own transport
KEEP_ALIVE_SECONDS = 5.0
LOOKUP_SECONDS = 5.0
PROBE_SECONDS = 60
MAX_HEADER_BYTES = 100 * 1024

_LARGE_BYTES = 2**20  # aiohttp wants more than this as a stream
_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_NAMES_IN_HTTPX = (
    (aiohttp.SocketTimeoutError, "ReadTimeout"),
    (aiohttp.ConnectionTimeoutError, "ConnectTimeout"),
    (aiohttp.ClientConnectorError, "ConnectError"),
)


class Transport:
    """For an `AsyncClient` of `httpx`, which is that module or httpx2. It serves one event loop, and knows no proxy."""

    def __init__(self, httpx: ModuleType) -> None:
        self._httpx, self._body, self._tls = httpx, _body_for(httpx), web.tls_context()
        self._connector: _Connector | None = None

    def _open(self) -> None:
        self._connector = _Connector(
            ssl=self._tls,
            limit=MAX_CONNECTIONS,
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            resolver=_Resolver(),
            socket_factory=_probing_socket,
        )
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            cookie_jar=aiohttp.DummyCookieJar(),  # cookies, redirects and compression are httpx's to handle
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        weakref.finalize(self, self._session.detach)

    async def handle_async_request(self, request: Any) -> Any:
        if self._connector is None:
            self._open()
        seconds, content = request.extensions["timeout"], await request.aread()
        try:
            response = await self._session.request(
                request.method,
                URL(str(request.url), encoded=True).with_user(None),  # httpx has made a header of that
                headers=request.headers.multi_items(),
                data=(content or None) if len(content) <= _LARGE_BYTES else request.stream,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(sock_connect=seconds["connect"], sock_read=seconds["read"]),
            )
        except _FAILURES as error:
            raise _translated(error, self._httpx) from None
        return self._httpx.Response(
            response.status, headers=response.raw_headers, stream=self._body(response)
        )

    async def aclose(self) -> None:
        if self._connector:
            await self._connector.close()


@cache
def _body_for(httpx: ModuleType) -> type:
    class Body(httpx.AsyncByteStream):  # type: ignore[name-defined,misc]
        def __init__(self, response: aiohttp.ClientResponse) -> None:
            self._response = response

        async def __aiter__(self) -> AsyncIterator[bytes]:
            content = self._response.content
            try:
                while piece := await content.readany():
                    yield piece
            except _FAILURES as error:
                content.set_exception(None)  # type: ignore[arg-type]  # to get at what came before the break
                yield content.read_nowait()
                raise _translated(error, httpx) from None

        async def aclose(self) -> None:
            self._response.release()
            if not self._response.content.is_eof():  # then it hangs up, in the loop's next pass
                await asyncio.sleep(0)

    return Body


def _translated(error: Exception, httpx: ModuleType) -> Exception:
    """With the text alone, since aiohttp's error may hold the request's headers."""
    name = next((name for kind, name in _NAMES_IN_HTTPX if isinstance(error, kind)), "ReadError")
    return getattr(httpx, name)(str(error))  # type: ignore[no-any-return]


def _probing_socket(address: Any) -> socket.socket:
    """A gateway may forget a connection that is silent while the model thinks."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    if after := getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None):
        made.setsockopt(socket.IPPROTO_TCP, after, PROBE_SECONDS)
    return made


class _Connector(aiohttp.TCPConnector):
    def __del__(self, _warnings: Any = None) -> None:
        """A program may end with its model open. Its sockets close by themselves."""


class _Resolver(AbstractResolver):
    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        async with asyncio.timeout(LOOKUP_SECONDS):
            found = await dns.getaddrinfo(host, port, family=family, type=socket.SOCK_STREAM)
        return [
            ResolveResult(hostname=host, host=place[0], port=port, family=kind, proto=proto, flags=0)
            for kind, _, proto, _, place in found
        ]

    async def close(self) -> None:
        """It holds nothing."""
