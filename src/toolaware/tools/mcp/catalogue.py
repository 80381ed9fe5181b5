"""The tools that a server lists for one caller, and when to ask it again."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from toolaware._support import event_loop
from toolaware.tools.mcp.endpoint import Caller
from toolaware.tools.tool import Tool

if TYPE_CHECKING:
    from toolaware.tools.mcp.failures import Unavailable
    from toolaware.tools.mcp.pool import Pool
    from toolaware.tools.mcp.session import Session

RELIST_SECONDS = 300.0


class Catalogue:
    """`read` fills `tools` from a session, and raises `Unavailable`; `on_failure` is told of that.

    `known` has each tool by its definition, and `skipped` what was left out.
    While the server is down, all stay as they were.
    """

    def __init__(
        self,
        read: "Callable[[Catalogue, Session], Awaitable[None]]",
        on_failure: "Callable[[Unavailable], None]",
    ) -> None:
        self.tools: tuple[Tool, ...] = ()
        self.known: dict[str, Tool] = {}
        self.skipped: list[tuple[str, str]] = []
        self.failure: Unavailable | None = None
        self._read, self._on_failure = read, on_failure
        self._begin(None)

    def _begin(self, pool: "Pool | None") -> None:
        """All this belongs to one pool, and so ends with `aclose()` or a fork."""
        self._pool = pool
        self.session: Session | None = None
        self._listing: asyncio.Task[None] | None = None
        self._wait_until: float | None = None
        self._next_listing, self._failures = 0.0, 0

    def changed(self) -> None:
        self._next_listing = 0.0

    def is_fresh(self, pool: "Pool") -> bool:
        """May be asked from any thread."""
        return pool is self._pool and not self._listing and not self._is_due()

    def _is_due(self) -> bool:
        session = self.session
        return time.monotonic() >= self._next_listing or (
            session is not None and not (session.healthy or session.was_spare)
        )

    async def refresh(self, pool: "Pool", caller: Caller, patience: float) -> None:
        if pool is not self._pool:
            self._begin(pool)
        if self._listing is None and self._is_due():
            # Turns wait for the first attempt. Any later one goes on without them if it is slow.
            is_first = self.session is None and not self._failures
            self._wait_until = None if is_first else time.monotonic() + patience
            self._listing = event_loop.detach(self._list(pool, caller))
        if self._listing:
            await asyncio.wait(
                [self._listing], timeout=self._wait_until and self._wait_until - time.monotonic()
            )

    def stop(self) -> None:
        if self._listing:
            self._listing.cancel()
        self._begin(None)

    async def _list(self, pool: "Pool", caller: Caller) -> None:
        from toolaware.tools.mcp.failures import Unavailable
        from toolaware.tools.mcp.pool import backoff

        try:
            async with pool.session(caller) as session:
                # This comes first, so that a change meanwhile counts.
                self._next_listing = time.monotonic() + RELIST_SECONDS
                await self._read(self, session)
            self._next_listing = min(self._next_listing, session.tools_fresh_until)
            self.session, self._failures, self.failure = session, 0, None
        except Unavailable as error:
            self.session, self._failures, self.failure = None, self._failures + 1, error
            self._next_listing = time.monotonic() + max(backoff(self._failures), error.retry_after or 0)
            self._on_failure(error)
        finally:
            if self._listing is asyncio.current_task():
                self._listing = None
