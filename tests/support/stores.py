"""Stores that fail or stall when a test says so."""

import sqlite3
from contextlib import closing, contextmanager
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


@contextmanager
def locked(path):
    """Hold a SQLite file's write lock for longer than a pipeline waits, so that its commits land late."""
    with patch("toolaware.service.storage.STORE_SECONDS", 0.3), closing(sqlite3.connect(path)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        yield
