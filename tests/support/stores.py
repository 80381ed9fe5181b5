"""Stores that fail or stall when a test says so."""

from contextlib import asynccontextmanager
from unittest.mock import patch

from toolaware.store import MemoryStore


class FlakyStore:
    """A `MemoryStore` that first awaits `before(method, *arguments)`, and raises while it is `down`."""

    persistent = False

    def __init__(self, lacks=()):
        self.inner, self.down, self.before, self._lacks = MemoryStore(), False, None, lacks

    def __getattr__(self, name):
        if name in self._lacks:
            raise AttributeError(name)
        method = getattr(self.inner, name)

        async def call(*args, **keywords):
            if self.before:
                await self.before(name, *args)
            if self.down:
                raise ConnectionError("The store is down.")
            return await method(*args, **keywords)

        return call


@asynccontextmanager
async def landing_late(store, method):
    """In the block, each write times out. The first call of `method` had been sent, and lands afterwards."""
    sent = []

    async def sent_in_vain(*args):
        sent.append(args)
        raise TimeoutError

    async def never_sent(*_, **__):
        raise TimeoutError

    writes = dict.fromkeys(("save_turn", "append_messages", "update_conversation"), never_sent)
    with patch.multiple(store, **writes | {method: sent_in_vain}):
        yield
    await getattr(store, method)(*sent[0])
