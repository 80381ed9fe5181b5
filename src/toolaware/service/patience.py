"""How long the store may keep a caller of `run` or `resume` waiting, so that `timeout` holds whatever it does.

One wait takes at most half of the time that is left, so that a store that hangs still leaves time for a reply.
A turn that has used up its time draws on `GRACE_SECONDS`, until the store lets a wait run out.
"""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from toolaware.turn.effects import Timer

GRACE_SECONDS = 1.0


@dataclass
class _Call:
    task: object  # `None` once it has returned, for the work that outlives it
    timer: Timer
    grace: float = GRACE_SECONDS


_call: ContextVar[_Call | None] = ContextVar("call", default=None)
_is_ending = ContextVar("is_ending", default=False)


def _own_call() -> _Call | None:
    """A tool's own `run` is another call, in another task."""
    call = _call.get()
    return call if call and call.task is asyncio.current_task() else None


@contextmanager
def timed(timeout: float) -> Iterator[None]:
    """The block is one call by the host, unless it is already part of one."""
    if _own_call():
        yield
        return
    token = _call.set(call := _Call(asyncio.current_task(), Timer(timeout, time.monotonic())))
    try:
        yield
    finally:
        call.task = None
        _call.reset(token)


@contextmanager
def untimed() -> Iterator[None]:
    """Nobody waits for the block, or for the tasks that it starts."""
    token = _call.set(None)
    try:
        yield
    finally:
        _call.reset(token)


def from_the_call(timer: Timer) -> Timer:
    """A turn's timer, set back to when the host called."""
    if call := _own_call():
        call.timer = timer = Timer(timer.timeout, call.timer.started)
    return timer


def elapsed() -> float:
    """The seconds since the host called."""
    call = _own_call()
    return call.timer.elapsed() if call else 0.0


def restart() -> None:
    """The time so far was another process's turn, which has a timeout of its own."""
    if call := _own_call():
        call.timer, call.grace = Timer(call.timer.timeout, time.monotonic()), GRACE_SECONDS


def begin_ending() -> None:
    """What this task stores from now on may take the time that was kept for the reply."""
    _is_ending.set(True)


@contextmanager
def wait(most: float = math.inf) -> Iterator[float]:
    """Gives the seconds for which the block may wait for the store."""
    call = _call.get()
    if call is None or call.task is None:
        yield most
        return
    is_ending, started = _is_ending.get(), time.monotonic()
    share = max(call.timer.for_reply() if is_ending else call.timer.for_work(), 0.0) / 2
    seconds = min(most, max(share, call.grace if is_ending else call.grace / 2))
    try:
        yield seconds
    finally:
        took = time.monotonic() - started
        ran_out = took >= seconds * 0.99  # a loop's timer may fire a little early
        call.grace = 0.0 if ran_out else max(call.grace - max(took - share, 0.0), 0.0)
