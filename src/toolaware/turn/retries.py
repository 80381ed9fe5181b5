"""The one retry policy, for model calls and reads."""

import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

MAX_ATTEMPTS = 3
FIRST_WAIT_SECONDS = 0.2


class Again(Exception):
    """Wraps a failure that is worth another attempt."""

    def __init__(self, cause: Exception, after: float | None = None) -> None:
        self.cause, self.after = cause, after


async def retrying(attempt: Callable[[], Awaitable[T]], deadline: float) -> T:
    """Repeat `attempt` while it raises `Again` and the wait ends before `deadline`; then raise the cause."""
    try:
        return await attempt()
    except Again as again:
        failures = [again]
    import tenacity  # the first attempt nearly always works, and should not pay for the machinery

    async def next_attempt() -> T:
        if failures:
            raise failures.pop()
        return await attempt()

    def wait(state: tenacity.RetryCallState) -> float:
        asked = getattr(state.outcome and state.outcome.exception(), "after", None)
        backoff = FIRST_WAIT_SECONDS * 2 ** (state.attempt_number - 1) * random.uniform(0.5, 1.5)
        return float(max(asked or 0.0, backoff))

    def stop(state: tenacity.RetryCallState) -> bool:
        return state.attempt_number >= MAX_ATTEMPTS or time.monotonic() + state.upcoming_sleep >= deadline

    retry = tenacity.retry_if_exception_type(Again)
    try:
        return await tenacity.AsyncRetrying(retry=retry, wait=wait, stop=stop, reraise=True)(next_attempt)
    except Again as again:
        raise again.cause from None
