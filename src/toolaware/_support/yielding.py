"""Long loops on the library's threads give way to the event loop.

Python lets a busy thread keep the interpreter for 5 ms each time that another asks for it. An event loop asks again
after every read and write, hundreds of times a turn, so one large value would add seconds to everybody's turns.
"""

import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_RUN_SECONDS = 0.0005

# Set for work on a thread: when its loops next give way. On an event loop they never do.
_due: ContextVar[list[float] | None] = ContextVar("due", default=None)


def begin() -> None:
    _due.set([time.monotonic() + _RUN_SECONDS])


def giving_way(items: Iterable[T]) -> Iterable[T]:
    due = _due.get()
    return items if due is None else _in_runs(items, due)


def _in_runs(items: Iterable[T], due: list[float]) -> Iterator[T]:
    for item in items:
        if time.monotonic() > due[0]:
            time.sleep(1e-6)
            due[0] = time.monotonic() + _RUN_SECONDS
        yield item
