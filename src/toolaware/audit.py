"""The redacted record of all turns on its way to the store, and the port for a tracer."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from itertools import groupby
from typing import Any, Literal, Protocol

from toolaware._support import event_loop
from toolaware._support.json_values import normalise
from toolaware._support.logs import log
from toolaware._support.lru import MB, weigh_aside
from toolaware.dto import AuditEvent, TurnSummary
from toolaware.errors import innermost
from toolaware.store import Store

__all__ = ["Tracer"]

SpanKind = Literal["turn", "phase", "model", "tool"]

WAIT_SECONDS = 2.0  # the longest that a turn waits for its record to be written
WRITE_SECONDS = 30.0
RETRY_SECONDS = 1.0
MAX_BATCH = 2_000
MAX_BACKLOG = 50_000
MAX_BACKLOG_BYTES = 128 * MB


class Tracer(Protocol):
    """The port for spans."""

    content: bool
    """Whether `facts` should hold redacted `input` and `output` too."""

    def span(self, kind: SpanKind, name: str, facts: dict[str, Any]) -> AbstractContextManager[object]:
        """Be the current span for the block. The turn adds to `facts` until the block ends."""
        ...


Condition = Callable[[], Awaitable[bool]]
_Batch = tuple[list[AuditEvent], list[TurnSummary], "Future[None]", Condition | None, int]


class AuditLog:
    """Writes many turns' events together. While the store fails they wait in memory, up to a bound."""

    def __init__(self, store: Store, redact: Callable[[Any], Any]) -> None:
        self._store, self._redact = store, redact
        self._lock = threading.Lock()
        self._backlog: list[_Batch] = []
        self._waiting = self._bytes = 0
        self._writer: asyncio.AbstractEventLoop | None = None  # the loop on which `_drain` is running
        self._failing = self._is_late = self._closed = False

    async def write(
        self,
        events: list[AuditEvent],
        summaries: list[TurnSummary],
        only_if: Condition | None = None,
        seconds: float = WAIT_SECONDS,
    ) -> None:
        """Return once they are stored, after `seconds`, or at once if the store is failing. Never raises.

        `only_if` is asked just before each attempt, and may raise as the store does.
        """
        batch: _Batch = (events, summaries, Future(), only_if, 0)
        if not self._store.persistent:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._append([batch])
                return
            seconds = 0.0
        if self._failing or self._is_late:  # while the writer keeps up, no more waits than turns are running
            batch = (*batch[:4], await weigh_aside(events, MAX_BACKLOG_BYTES))
        loop = event_loop.loop()
        with self._lock:
            if self._writer not in (None, loop):  # forked: the parent writes what it had
                self._backlog, self._waiting, self._bytes, self._writer = [], 0, 0, None
            if self._waiting > MAX_BACKLOG or self._bytes > MAX_BACKLOG_BYTES:
                log(logging.ERROR, "audit_dropped", correlation_id=events[0].correlation_id)
                return
            self._backlog.append(batch)
            self._closed = False
            self._waiting += len(events)
            self._bytes += batch[4]
            if self._writer is None:
                self._writer = loop
                event_loop.exit_hooks.add(self.flush)
                event_loop.spawn(self._drain())
        if not self._failing:
            await asyncio.wait([asyncio.wrap_future(batch[2])], timeout=seconds)
            self._is_late = not batch[2].done()

    async def flush(self, seconds: float = WRITE_SECONDS) -> bool:
        """Give whatever is waiting a chance to be written, and say whether it was."""
        if not (backlog := list(self._backlog)):
            return True
        if self._failing:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(seconds, WRITE_SECONDS)):
                    return await self._append(backlog)
            return False
        last = asyncio.wrap_future(backlog[-1][2])
        await asyncio.wait([last], timeout=min(seconds, WAIT_SECONDS))
        return last.done() and not self._failing

    async def close(self) -> None:
        """A write that is only slow goes on. What the store refuses from now on is not tried again."""
        is_written = await self.flush()
        self._closed = True
        if self._failing:
            self._drop(is_written)

    def _drop(self, is_written: bool = False) -> None:
        with self._lock:
            dropped, self._backlog, self._waiting, self._bytes = self._backlog, [], 0, 0
        for name in () if is_written else dict.fromkeys(events[0].correlation_id for events, *_ in dropped):
            log(logging.ERROR, "audit_dropped", correlation_id=name)

    async def _drain(self) -> None:
        while batches := self._next():
            self._failing = not await self._append(batches)
            for _, _, written, *_ in list(self._backlog) if self._failing else batches:
                if not written.done():
                    written.set_result(None)
            if self._failing:
                if self._closed:
                    self._drop()
                await asyncio.sleep(RETRY_SECONDS)
                continue
            with self._lock:
                if self._backlog and self._backlog[0] is batches[0]:
                    del self._backlog[: len(batches)]
                    self._waiting -= sum(len(events) for events, *_ in batches)
                    self._bytes -= sum(batch[4] for batch in batches)

    def _next(self) -> list[_Batch]:
        with self._lock:
            batches, size = [], 0
            for batch in self._backlog:
                batches.append(batch)
                if (size := size + len(batch[0])) >= MAX_BATCH:
                    break
            if not batches:
                self._writer, self._failing = None, False
                event_loop.exit_hooks.discard(self.flush)
            return batches

    async def _append(self, batches: list[_Batch]) -> bool:
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                for conditional, group in groupby(batches, lambda batch: batch[3]):
                    if (due := list(group)) and (conditional is None or await conditional()):
                        summaries = [summary for batch in due for summary in batch[1]]
                        await self._store.append_audit(
                            [event for batch in due for event in batch[0]], summaries
                        )
        except Exception as error:
            fault = self._redact(describe(error))
            log(
                logging.ERROR,
                "audit_store_failed",
                correlation_id=batches[-1][0][-1].correlation_id,
                error=fault,
            )
            return False
        return True


def describe(error: BaseException) -> str:
    """An exception's type and text, which is yet to be redacted."""
    error = innermost(error)
    try:
        return str(normalise(f"{type(error).__name__}: {error}", 20_000)[0])
    except Exception:  # its `__str__` is broken
        return type(error).__name__
