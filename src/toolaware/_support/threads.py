"""Running the host's blocking functions without blocking an event loop."""

import asyncio
import inspect
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

MAX_THREADS = 32
IDLE_SECONDS = 30.0
_NO_LOOP_CAN_CARRY = (StopIteration, SystemExit, asyncio.CancelledError)

Job = Callable[[], None]
# Set by `run_sync(inline_tools=True)`: jobs put here run on the thread that called it.
inline_jobs: ContextVar["SimpleQueue[Job | None] | None"] = ContextVar("inline_jobs", default=None)
# The pipeline's `thread_cleanup`, for the turn that is running.
cleanup: ContextVar[Callable[[], object] | None] = ContextVar("cleanup", default=None)


class Threads:
    """A bounded pool of daemon threads. `ThreadPoolExecutor` would hold up exit for a function that hangs."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._wake = threading.Condition()
        self._jobs: deque[Job] = deque()
        self._threads = self._idle = 0

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Run `function` with the caller's context variables. The future can be cancelled until it starts."""
        future: Future[Any] = Future()
        context = copy_context()
        # The caller's thread is taken while it runs a job, so whatever that job starts must not wait for it.
        context.run(inline_jobs.set, None)
        inline = inline_jobs.get()
        tidy = None if inline else cleanup.get()

        def work() -> Any:
            try:
                return function(*args)
            finally:
                with suppress(Exception):  # what the function did stands
                    if tidy:
                        tidy()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(context.run(work))
                except _NO_LOOP_CAN_CARRY as error:
                    future.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))
                except BaseException as error:
                    future.set_exception(error)

        if inline:
            inline.put(job)
            return future
        if self._pid != os.getpid():
            self._reset()
        with self._wake:
            self._jobs.append(job)
            if len(self._jobs) > self._idle and self._threads < MAX_THREADS:
                self._threads += 1
                threading.Thread(target=self._work, name="toolaware-worker", daemon=True).start()
            self._wake.notify()
        return future

    def _work(self) -> None:
        while True:
            with self._wake:
                self._idle += 1
                has_job = self._wake.wait_for(lambda: self._jobs, IDLE_SECONDS)
                self._idle -= 1
                if not has_job:
                    self._threads -= 1
                    return
                job = self._jobs.popleft()
            job()
            del job


_callbacks, _own = Threads(), Threads()


async def work(function: Callable[..., T], *args: Any) -> T:
    """Do the library's own work off the event loop. The loop's default executor is the host's, and may be full."""
    context = copy_context()
    context.run(inline_jobs.set, None)
    context.run(cleanup.set, None)
    done: Future[T] = context.run(_own.submit, function, *args)
    return await asyncio.wrap_future(done)


async def work_if(is_large: bool, function: Callable[[], T]) -> T:
    """`work`, but at once where it takes less time than a thread's hand-over."""
    return await work(function) if is_large else function()


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call one of the host's callbacks, sync or async. A sync one may block, and may use Django's ORM."""
    if inspect.iscoroutinefunction(function):
        return await function(*args)
    value = await asyncio.wrap_future(_callbacks.submit(function, *args))
    return await value if inspect.isawaitable(value) else value
