"""The one retry policy, for model calls and reads."""

import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from toolaware._support import web

T = TypeVar("T")

MAX_ATTEMPTS = 3
FIRST_WAIT_SECONDS = 0.2


async def retrying(
    attempt: Callable[[], Awaitable[T]],
    passes: Callable[[Exception], bool],
    seconds_left: Callable[[], float],
) -> T:
    """Repeat `attempt` while it fails in a way that `passes`, and the wait ends in time."""
    try:
        return (
            await attempt()
        )  # it nearly always works, and tenacity's set-up would add a seventh to a turn's CPU time
    except Exception as error:
        if not passes(error):
            raise
        failures = [error]
    import tenacity

    async def next_attempt() -> T:
        if failures:
            raise failures.pop()
        return await attempt()

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        backoff = FIRST_WAIT_SECONDS * 2 ** (state.attempt_number - 1) * random.uniform(0.5, 1.5)
        return float(max(retry_after(error) or 0.0, backoff))

    def stop(state: tenacity.RetryCallState) -> bool:
        return state.attempt_number >= MAX_ATTEMPTS or state.upcoming_sleep >= seconds_left()

    retry = tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and passes(error))
    return await tenacity.AsyncRetrying(retry=retry, wait=wait, stop=stop, reraise=True)(next_attempt)


def retry_after(error: BaseException | None) -> float | None:
    """The seconds that an error, or the response that it carries, asks its caller to wait."""
    if isinstance(asked := getattr(error, "retry_after", None), int | float):
        return asked
    headers = getattr(getattr(error, "response", error), "headers", None)
    return web.retry_after(headers) if headers is not None and hasattr(headers, "items") else None
