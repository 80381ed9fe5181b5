"""A server's sessions, one for each caller. Used on the background loop only."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from toolaware.tools.mcp.endpoint import Caller, Endpoint
from toolaware.tools.mcp.failures import Unavailable
from toolaware.tools.mcp.session import Session

FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30.0


def backoff(failures: int) -> float:
    return min(FIRST_BACKOFF_SECONDS * 2.0 ** min(failures - 1, 20), MAX_BACKOFF_SECONDS)


@dataclass
class _Slot:
    """Backoff is kept by credentials, so that one user's bad token holds up nobody else."""

    session: Session
    failures: int = 0
    retry_at: float | None = None


class Pool:
    """Holds up to `size` sessions, and beside them the one that watches the list of tools."""

    def __init__(
        self, endpoint: Endpoint, size: int, watcher: Caller, on_change: Callable[[Caller], None]
    ) -> None:
        self._endpoint, self._size, self._watcher, self._on_change = endpoint, size, watcher, on_change
        self._slots: dict[Caller, _Slot] = {}  # least recently used first
        self._open: set[Session] = set()
        self._freed = asyncio.Event()
        self._closed = False

    @asynccontextmanager
    async def session(self, caller: Caller) -> AsyncIterator[Session]:
        """A working session, kept open for the block; waits while the pool is full. Raises `Unavailable`."""
        for _ in range(3):  # a session can end between being chosen and being used
            slot = await self._slot(caller)
            session = slot.session
            session.users += 1
            try:
                await session.settle()
                if failure := session.failure:
                    if slot.retry_at is None:
                        slot.failures += 1
                        slot.retry_at = time.monotonic() + max(
                            backoff(slot.failures), failure.retry_after or 0
                        )
                    error = Unavailable(failure.message, failure.retryable, slot.retry_at - time.monotonic())
                    error.detail, error.needs_sign_in = failure.detail, failure.needs_sign_in
                    error.challenge = failure.challenge
                    raise error
                if not session.ended:
                    slot.failures = 0
                    yield session
                    return
            finally:
                session.users -= 1
                if not session.users:
                    self._freed.set()
                    if session.retired:
                        session.close()
        raise session.unavailable(EOFError("it keeps closing the connection"))

    async def _slot(self, caller: Caller) -> _Slot:
        while not self._closed and not self._make_room(caller):
            self._freed.clear()
            await self._freed.wait()
        if self._closed:
            raise Unavailable(f"MCP server {self._endpoint.name!r} was closed.")
        slot = self._slots.pop(caller, None)
        if slot is None or (slot.session.ended and time.monotonic() >= (slot.retry_at or 0)):
            lists = caller == self._watcher or caller.login
            session = Session(self._endpoint, caller, partial(self._on_change, caller) if lists else None)
            self._open.add(session)
            session.owner.add_done_callback(lambda _: self._open.discard(session))
            slot = _Slot(session, slot.failures if slot else 0)
        self._slots[caller] = slot
        return slot

    def _make_room(self, caller: Caller) -> bool:
        taken = len(self._slots) - (self._watcher in self._slots)
        if caller in self._slots or caller == self._watcher or taken < self._size:
            return True
        for key, slot in self._slots.items():
            if key != self._watcher and not slot.session.users:
                self._slots.pop(key).session.close(spare=True)
                return True
        return False

    async def aclose(self) -> None:
        self._closed = True
        self._freed.set()
        for session in self._open:
            session.close()
        if self._open:
            await asyncio.wait([session.owner for session in self._open])
