"""One SDK client for each event loop, since a client's connections belong to the loop that opened them."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any

from toolaware._support import threads


@dataclass(slots=True)
class _Slot:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    client: Any = None
    keeper: AsyncGenerator[None, None] | None = None


class LoopClients:
    def __init__(self, kind: str = "an SDK", *, closes: bool = True) -> None:
        """Without `closes`, the clients are someone else's, and are only made ready here."""
        self._kind, self._closes = kind, closes
        # A forked child leaves its parent's entries alone: closing them would disturb the parent's sockets.
        self._slots: dict[tuple[int, asyncio.AbstractEventLoop], _Slot] = {}

    async def get(self, make: Callable[[], Any]) -> Any:
        """The running loop's client. `make` imports an SDK, so it runs in a thread."""
        key = (os.getpid(), asyncio.get_running_loop())
        slot = self._slots.get(key)
        if slot is None:
            for pid, loop in list(self._slots):
                if pid == key[0] and loop.is_closed():
                    self._slots.pop((pid, loop), None)
            slot = self._slots[key] = _Slot()
        if slot.client is None:
            async with slot.lock:
                if slot.client is None:
                    slot.client = await threads.wait_on(self._kind, make)
                    if self._closes:
                        slot.keeper = _keep(slot.client)
                        await anext(slot.keeper)
        return slot.client

    async def aclose(self) -> None:
        """Close this loop's client, and ask the others to close theirs. A later call makes a new one."""
        for (pid, loop), slot in list(self._slots.items()):
            if pid != os.getpid() or slot.keeper is None or not self._slots.pop((pid, loop), None):
                continue
            if loop is asyncio.get_running_loop():
                await slot.keeper.aclose()
            elif loop.is_running():  # not awaited: that loop may be blocked, waiting for this one
                asyncio.run_coroutine_threadsafe(slot.keeper.aclose(), loop)


async def _keep(client: Any) -> AsyncGenerator[None, None]:
    """A loop closes its unfinished generators as it shuts down: the only notice that asyncio gives."""
    pid = os.getpid()
    try:
        yield
    finally:
        if pid == os.getpid():
            await client.close()
