"""Looking up host names on threads of the library's own. An event loop does it on its default executor."""

import asyncio
import socket
import sys
from contextlib import suppress
from ipaddress import ip_address
from itertools import chain, zip_longest
from typing import Any, TypeVar

from toolaware._support import threads

Client = TypeVar("Client")

NEXT_ADDRESS_SECONDS = 0.25  # as RFC 8305 advises


async def getaddrinfo(
    host: Any, port: Any, *, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
) -> list[Any]:
    """As an event loop's method. A name whose lookups hang delays no other."""
    return await threads.wait_on(("name", host), socket.getaddrinfo, host, port, family, type, proto, flags)


def own_lookups(client: Client) -> Client:
    """Have an `AsyncClient` of httpx or httpx2 look up names here, those of its proxies too.

    Neither has a public way to pass httpcore's `network_backend`. If these members change, the client is left as it is.
    """
    for transport in (getattr(client, "_transport", None), *getattr(client, "_mounts", {}).values()):
        members = getattr(getattr(transport, "_pool", None), "__dict__", {})
        if backend := members.get("_network_backend"):
            members["_network_backend"] = _Backend(backend)
    return client


class _Backend:
    """Hands httpcore's own backend addresses instead of a name. TLS still checks the name."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    async def connect_tcp(self, host: str, port: int, timeout: float | None = None, **options: Any) -> Any:
        if _is_address(host):
            return await self._backend.connect_tcp(host, port, timeout=timeout, **options)
        core = sys.modules[type(self._backend).__module__.partition(".")[0]]  # httpcore or httpcore2
        try:
            async with asyncio.timeout(timeout):
                found = await getaddrinfo(host, port, type=socket.SOCK_STREAM)
                return await self._first_to_answer(_in_turns(found), port, options)
        except TimeoutError as error:
            raise core.ConnectTimeout(str(error)) from error
        except (OSError, UnicodeError) as error:
            raise core.ConnectError(str(error)) from error

    async def _first_to_answer(self, addresses: list[str], port: int, options: dict[str, Any]) -> Any:
        """The next address is tried when one fails, or is slow."""
        tried: list[asyncio.Task[Any]] = []
        winner = None
        try:
            while winner is None:
                if addresses:
                    tried.append(
                        asyncio.create_task(self._backend.connect_tcp(addresses.pop(0), port, **options))
                    )
                if not (waiting := [task for task in tried if not task.done()]):
                    return tried[-1].result()  # which raises
                patience = NEXT_ADDRESS_SECONDS if addresses else None
                await asyncio.wait(waiting, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                winner = next((task for task in tried if task.done() and not task.exception()), None)
            return winner.result()
        finally:
            for task in tried:
                if task is not winner:
                    task.cancel()
                    task.add_done_callback(_hang_up)


_closing: set[asyncio.Task[None]] = set()


def _hang_up(attempt: asyncio.Task[Any]) -> None:
    if not (attempt.cancelled() or attempt.exception()):
        _closing.add(task := asyncio.create_task(attempt.result().aclose()))
        task.add_done_callback(_closing.discard)


def _is_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(host))
    return False


def _in_turns(found: list[Any]) -> list[str]:
    """The addresses in the system's order, with IPv6 and IPv4 taking turns, since one of them may not work at all."""
    by_family: dict[int, list[str]] = {}
    for family, *_, place in found:
        by_family.setdefault(family, []).append(place[0])
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*by_family.values())))))
