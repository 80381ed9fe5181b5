"""The counts behind rate limits: in this process, or shared through Redis."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from toolaware._support.logs import log
from toolaware._support.threads import Threads
from toolaware.errors import ConfigError, needs_extra

if TYPE_CHECKING:
    from limits import RateLimitItem

Window = tuple["RateLimitItem", str]

SWEEP_SECONDS = 60.0
REDIS_TIMEOUT_SECONDS = 1.0
REDIS_REST_SECONDS = 5.0
GLANCE_SECONDS = 0.05


class MemoryWindows:
    """The memory storage of `limits` walks every key a hundred times a second and never frees one."""

    def __init__(self) -> None:
        self._expiries: dict[Window, deque[float]] = {}
        self._lock = threading.Lock()
        self._next_sweep = 0.0

    async def take(self, windows: Sequence[Window]) -> float | None:
        """Count a hit in every window, or in none and say how long to wait."""
        now = time.monotonic()
        with self._lock:
            if now >= self._next_sweep:
                self._expiries = {w: hits for w, hits in self._expiries.items() if hits and hits[-1] > now}
                self._next_sweep = now + SWEEP_SECONDS
            counts = [(window[0], self._expiries.setdefault(window, deque())) for window in windows]
            for _, hits in counts:
                while hits and hits[0] <= now:
                    hits.popleft()
            waits = [hits[0] - now if hits else r.get_expiry() for r, hits in counts if len(hits) >= r.amount]
            if waits:
                return max(waits)
            for rate, hits in counts:
                hits.append(now + rate.get_expiry())
        return None


class RedisWindows:
    """Exact across processes. While Redis is down, each process enforces the same limits by itself.

    Only the calls that find it down wait. From then on it is pinged now and then, and used again once it answers.
    """

    def __init__(self, url: str) -> None:
        from limits.storage import storage_from_string
        from limits.strategies import MovingWindowRateLimiter

        if not url.startswith("redis"):
            raise ConfigError("RateLimiter's storage must be 'memory://' or a 'redis://host:port' URL.")
        with needs_extra("redis", "A rate limit in Redis"):
            import redis  # noqa: F401
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), REDIS_TIMEOUT_SECONDS)
        self._limiter = MovingWindowRateLimiter(storage_from_string(url, key_prefix="toolaware", **timeouts))
        self._alone, self._threads = MemoryWindows(), Threads(name="toolaware-redis")
        self._lock = threading.Lock()
        self._is_down = False
        self._answered_at = self._next_probe = 0.0

    async def take(self, windows: Sequence[Window]) -> float | None:
        if self._is_down and time.monotonic() >= self._next_probe:
            self._next_probe = time.monotonic() + REDIS_REST_SECONDS
            await asyncio.wait(
                [asyncio.wrap_future(self._threads.start(self._probe))], timeout=GLANCE_SECONDS
            )
        if not self._is_down:
            try:
                return await self._ask(windows)
            except Exception as error:
                self._fail(error)
        return await self._alone.take(windows)

    def _fail(self, error: Exception) -> None:
        with self._lock:
            if not self._is_down:
                self._next_probe = time.monotonic() + REDIS_REST_SECONDS
                self._is_down = True
                log(logging.WARNING, "rate_limit_storage_failed", error=type(error).__name__)

    async def _ask(self, windows: Sequence[Window]) -> float | None:
        """Gives up as soon as any call has failed, or none is answered: no socket's timeout covers a DNS lookup."""
        asked_at, call = time.monotonic(), self._threads.start(lambda: self._attempt(windows))
        answer = asyncio.wrap_future(call)
        try:
            while not call.done():
                silence = time.monotonic() - max(asked_at, self._answered_at)
                if self._is_down or silence > 2 * REDIS_TIMEOUT_SECONDS:
                    raise TimeoutError
                await asyncio.wait([answer], timeout=GLANCE_SECONDS)
            return await answer
        finally:
            answer.cancel()

    def _attempt(self, windows: Sequence[Window]) -> float | None:
        """Its thread notes a failure itself, before it takes up the next call in line."""
        if self._is_down:
            raise TimeoutError
        try:
            return self._take(windows)
        except Exception as error:
            self._fail(error)
            raise

    def _probe(self) -> None:
        with suppress(Exception):
            if self._limiter.storage.check():
                self._is_down = False
                log(logging.INFO, "rate_limit_storage_back")

    def _take(self, windows: Sequence[Window]) -> float | None:
        # Testing first keeps a hit that one window refuses from being counted in another.
        full = [window for window in windows[1:] if not self._limiter.test(*window)]
        full = full or next(([window] for window in windows if not self._limiter.hit(*window)), [])
        self._answered_at = time.monotonic()
        if not full:
            return None
        return max(0.001, *(self._limiter.get_window_stats(*w).reset_time - time.time() for w in full))
