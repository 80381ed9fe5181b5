"""The three ways to wait for a turn: for its result, for its events, and from sync code."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

from toolaware._support import event_loop, threads
from toolaware.dto import Event, TurnResult
from toolaware.turn.recorder import Sink

T = TypeVar("T")


async def result(work: Coroutine[Any, Any, T]) -> T:
    """The turn has a task of its own, so that it can end in order when its caller is cancelled."""
    task = event_loop.detach(work)
    try:
        await asyncio.wait([task])
    finally:
        await _stop(task)
    return task.result()


async def events(start: Callable[[Sink], Coroutine[Any, Any, TurnResult]]) -> AsyncGenerator[Event]:
    """A turn's events, with `done` last. Closing the iterator cancels the turn."""
    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    task = event_loop.detach(start(queue.put_nowait))
    task.add_done_callback(lambda _: queue.put_nowait(None))
    spoke = False
    try:
        while event := await queue.get():
            spoke = spoke or event.type == "text"
            yield event
    finally:
        await _stop(task)
    turn = task.result()
    if turn.reply and not spoke:  # it was refused outright, or ran before
        text = Event(type="text", correlation_id=turn.correlation_id, delta=turn.reply)
        yield text.filtered_by(turn.secret_filter())
    yield Event(type="done", correlation_id=turn.correlation_id, result=turn)


async def _stop(task: asyncio.Task[Any]) -> None:
    if not task.done():
        task.cancel()
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([task])


def wait_for(work: Coroutine[Any, Any, T], inline: bool = False) -> T:
    """Run `work` on the background loop. With `inline`, blocking functions run on this thread meanwhile."""
    if event_loop.is_current():  # an async tool of a `run_sync` turn called `run_sync`
        with ThreadPoolExecutor(1) as spare:
            return spare.submit(copy_context().run, asyncio.run, work).result()
    jobs: SimpleQueue[threads.Job | None] = SimpleQueue()

    async def run() -> T:
        threads.inline_jobs.set(jobs if inline else None)
        return await work

    future = event_loop.spawn(run())
    future.add_done_callback(lambda _: jobs.put(None))
    try:
        while job := jobs.get():
            job()
        return future.result()
    finally:
        future.cancel()
