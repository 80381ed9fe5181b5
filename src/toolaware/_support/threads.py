"""Running blocking functions without blocking an event loop, and so that one that hangs starves no other.

The loop's default executor is never used: it is the host's, and may be full.
"""

import asyncio
import inspect
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from toolaware._support import yielding

T = TypeVar("T")

MAX_THREADS = 32
MAX_WITH_STUCK = 128
STUCK_SECONDS = 0.5
IDLE_SECONDS = 30.0
_MAX_WRAPPERS = 20
_NO_LOOP_CAN_CARRY = (StopIteration, SystemExit, asyncio.CancelledError)

Job = Callable[[], None]
# Set by `run_sync(inline_tools=True)`: jobs put here run on the thread that called it.
inline_jobs: ContextVar["SimpleQueue[Job | None] | None"] = ContextVar("inline_jobs", default=None)
# The pipeline's `thread_cleanup`, for the turn that is running.
cleanup: ContextVar[Callable[[], object] | None] = ContextVar("cleanup", default=None)


class Threads:
    """A bounded pool of daemon threads. `ThreadPoolExecutor` would hold up exit for a function that hangs.

    It has `size` of them. With `most`, one that is stuck in a job does not count, until there are that many in all.
    """

    def __init__(self, size: int = MAX_THREADS, most: int = 0, name: str = "toolaware-worker") -> None:
        self._size, self._most, self._name = size, max(size, most), name
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._wake = threading.Condition(lock := threading.RLock())
        self._new_bell = partial(threading.Condition, lock)
        # The last to rest is called first. The others can then end, and their heaps do not each grow in turn.
        self._resting: dict[threading.Condition, None] = {}
        self._jobs: OrderedDict[Future[Any], Callable[[], Any]] = OrderedDict()
        self._busy_since: dict[int, float] = {}
        self._threads = 0
        self._is_watched = self._is_closed = False

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Run the host's `function` with the caller's context variables, and on its thread if it asked for that."""
        context = copy_context()
        # The caller's thread is taken while it runs a job, so whatever that job starts must not wait for it.
        context.run(inline_jobs.set, None)
        if inline := inline_jobs.get():
            future: Future[Any] = Future()
            inline.put(partial(_settle, future, partial(context.run, function, *args)))
            return future
        tidy = cleanup.get()

        def work() -> Any:
            try:
                return function(*args)
            finally:
                with suppress(Exception):  # what the function did stands
                    if tidy:
                        tidy()

        return self.start(partial(context.run, work))

    def start(self, work: Callable[[], T]) -> Future[T]:
        """The future can be cancelled until `work` starts. Raises `RuntimeError` if no thread can be had."""
        if self._pid != os.getpid():
            self._reset()
        future: Future[T] = Future()
        with self._wake:
            if len(self._jobs) + len(self._busy_since) >= self._threads:
                if self._threads < self._size:
                    self._hire()
                else:
                    future.add_done_callback(self._forget)  # or a pool that hangs would keep all it was sent
                    if self._threads < self._most and not self._is_watched:
                        self._is_watched = _spawn(self._watch, self._name)
            self._jobs[future] = work
            if self._resting:
                self._resting.popitem()[0].notify()
        return future

    def close(self) -> None:
        """Block until all jobs are done and the threads have ended."""
        with self._wake:
            self._is_closed = True
            while self._resting:
                self._resting.popitem()[0].notify()
            self._wake.wait_for(lambda: not self._threads)

    def _hire(self) -> None:
        self._threads += _spawn(self._work, self._name)
        if not self._threads:
            raise RuntimeError("No thread can be started.")

    def _forget(self, future: Future[Any]) -> None:
        with self._wake:
            self._jobs.pop(future, None)

    def _watch(self) -> None:
        """While jobs wait, start a thread in the place of each that is stuck."""
        while True:
            with self._wake:
                if not self._jobs or self._threads >= self._most:
                    self._is_watched = False
                    return
                before = time.monotonic() - STUCK_SECONDS
                allowed = min(self._size + sum(at <= before for at in self._busy_since.values()), self._most)
                for _ in range(min(allowed, len(self._jobs) + len(self._busy_since)) - self._threads):
                    self._hire()
            time.sleep(STUCK_SECONDS / 5)

    def _work(self) -> None:
        me, bell = threading.get_ident(), self._new_bell()

        def rest() -> None:
            with self._wake:
                self._busy_since.pop(me, None)
                self._resting[bell] = None

        while True:
            with self._wake:
                is_called = True
                while is_called and not (self._jobs or self._is_closed):
                    rest()
                    is_called = bell.wait(IDLE_SECONDS)
                self._resting.pop(bell, None)
                if not self._jobs:
                    self._busy_since.pop(me, None)
                    self._threads -= 1
                    if self._is_closed:
                        self._wake.notify_all()
                    return
                job = self._jobs.popitem(last=False)
                self._busy_since[me] = time.monotonic()
            _settle(*job, rest)  # before its caller hears, whose next job then comes here too
            del job


def _spawn(target: Job, name: str) -> bool:
    """False if the process is ending, or has all the threads that it may."""
    with suppress(RuntimeError):
        threading.Thread(target=target, name=name, daemon=True).start()
        return True
    return False


def _settle(future: Future[T], work: Callable[[], T], when_done: Job = lambda: None) -> None:
    if future.set_running_or_notify_cancel():
        try:
            value = work()
            when_done()
            future.set_result(value)
        except _NO_LOOP_CAN_CARRY as error:
            future.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))
        except BaseException as error:
            future.set_exception(error)


# A pool lives for as long as it has a thread.
_pools: WeakValueDictionary[Hashable, Threads] = WeakValueDictionary()


def _pool(key: Hashable) -> Threads:
    return _pools.get(key) or _pools.setdefault(key, Threads(most=MAX_WITH_STUCK))


async def work(function: Callable[..., T], *args: Any) -> T:
    """Do the library's own computing off the event loop. What may hang goes to `wait_on`."""
    return await wait_on("the processor", function, *args)


async def wait_on(thing: Hashable, function: Callable[..., T], *args: Any) -> T:
    """Do the library's own work that blocks on `thing`, such as a server or a download, on threads kept for it."""
    context = copy_context()
    context.run(inline_jobs.set, None)
    context.run(cleanup.set, None)
    context.run(yielding.begin)
    return await asyncio.wrap_future(_pool(thing).start(lambda: context.run(function, *args)))


async def work_if(is_large: bool, function: Callable[[], T]) -> T:
    """`work`, but at once where it takes less time than a thread's hand-over."""
    return await work(function) if is_large else function()


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call one of the host's callbacks, sync or async. A sync one may block, and may use Django's ORM."""
    if inspect.iscoroutinefunction(function):
        return await function(*args)
    # The arguments tell a screen from a retriever, also where one decorator hides both.
    pool = _pool((_code_of(function), *map(type, args)))
    value = await asyncio.wrap_future(pool.submit(function, *args))
    return await value if inspect.isawaitable(value) else value


def _code_of(function: Any) -> object:
    """What a callback shares with its like from other turns: a lambda or a bound method is new each time."""
    for _ in range(_MAX_WRAPPERS):
        inner = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
        if inner is None:
            break
        function = inner
    code = getattr(function, "__code__", None)
    return (code.co_filename, code) if inspect.iscode(code) else type(function)
