"""The process's one background event loop.

Whatever outlives a caller's loop runs here: MCP connections, the store's writer, `run_sync` and submitted
turns. It starts on first need, and again in a forked child. Work sent to it sees the sender's context
variables.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

from toolaware._support import dns

T = TypeVar("T")

EXIT_GRACE_SECONDS = 5.0
PACED_PER_PASS = 4  # of an event loop

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_tasks: set[asyncio.Task[Any]] = set()
_pacing = threading.local()
# Coroutine functions to run on the loop when the interpreter exits, for things that were never closed.
exit_hooks: set[Callable[[], Coroutine[Any, Any, object]]] = set()


def loop() -> asyncio.AbstractEventLoop:
    """The loop, started if need be. A forked child gets a new one, so compare by identity to notice a fork."""
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            # The async tools of `run_sync` and of submitted turns can fill this loop's executor too.
            _loop.getaddrinfo = dns.getaddrinfo  # type: ignore[method-assign]
            threading.Thread(target=_loop.run_forever, name="toolaware", daemon=True).start()
        return _loop


def is_current() -> bool:
    """Whether the calling thread is the loop's own."""
    try:
        return asyncio.get_running_loop() is _loop
    except RuntimeError:
        return False


def spawn(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start `work` on the loop, from any thread."""
    return asyncio.run_coroutine_threadsafe(work, loop())


async def run(work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on the loop, from any other. Cancelling the caller cancels it."""
    return await (work if is_current() else asyncio.wrap_future(spawn(work)))


def detach(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task on the running loop that lives on even if nobody keeps it."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Finish `work` whatever cancels the caller meanwhile."""
    task = detach(work)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()


async def pace(*, new_work: bool = False) -> None:
    """Let a burst through a few at a time: together they would hold the running loop for all their CPU time.

    New work joins the queue one by one, so that a busy loop finishes what it has begun. With no burst, this
    returns without yielding.
    """
    running = asyncio.get_running_loop()
    if getattr(_pacing, "loop", None) is not running:
        _pacing.loop, _pacing.gate, _pacing.door = running, asyncio.Semaphore(PACED_PER_PASS), asyncio.Lock()
    gate = _pacing.gate
    async with _pacing.door if new_work else nullcontext():
        await gate.acquire()
    running.call_soon(gate.release)


@atexit.register
def _run_exit_hooks() -> None:
    if _loop is not None:
        wait([spawn(hook()) for hook in list(exit_hooks)], EXIT_GRACE_SECONDS)


def _forget_parent() -> None:
    global _lock, _loop
    _lock, _loop = threading.Lock(), None
    exit_hooks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
