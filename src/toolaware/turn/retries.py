"""When a failed model call or read is made again."""

import random
from asyncio import sleep
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from toolaware._support import web
from toolaware.errors import ModelError
from toolaware.llm.failures import OVERLOADED
from toolaware.llm.port import LLM
from toolaware.turn.effects import Timer

T = TypeVar("T")

MAX_ATTEMPTS = 3
FIRST_WAIT_SECONDS = 0.2
FIRST_BUSY_WAIT_SECONDS, LONGEST_BUSY_WAIT_SECONDS = 0.5, 30.0
ANSWER_SHARE = 1 / 12  # of the turn's timeout, left for the last attempt to be answered in

# The turn goes on without these, so they do not spend its time on waiting.
_OPTIONAL_PHASES = ("broker", "cross_check", "summarizer")


async def retrying(
    attempt: Callable[[], Awaitable[T]],
    passes: Callable[[Exception], bool],
    seconds_left: Callable[[], float],
) -> T:
    """Repeat `attempt` while it fails in a way that `passes`, and the wait ends in time."""
    try:
        # It nearly always works, and tenacity's set-up would add a seventh to a turn's CPU time.
        return await attempt()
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


class _Refusals(NamedTuple):
    """How many in a row. The times are seconds into the turn: of the next attempt, and the earliest allowed."""

    times: int = 0
    due: float = 0.0
    allowed: float = 0.0


class Patience:
    """One turn's waiting for models that are busy. A phase takes up the back-off where the last one left it."""

    def __init__(self) -> None:
        self._refusals: dict[int, _Refusals] = {}

    async def retrying(
        self,
        attempt: Callable[[], Awaitable[T]],
        passes: Callable[[Exception], bool],
        phase: str,
        llm: LLM,
        timer: Timer,
    ) -> T:
        """Like `retrying`, but a rate limit or an overload is waited out for as long as the phase has time."""
        seconds_left = timer.for_reply if phase == "composer" else timer.for_work
        if not getattr(llm, "waits_when_busy", True):
            return await retrying(attempt, passes, seconds_left)

        def next_wait() -> float | None:
            _, due, allowed = self._refusals[id(llm)]
            now, room = timer.elapsed(), seconds_left() - timer.timeout * ANSWER_SHARE
            if room < FIRST_WAIT_SECONDS or allowed - now >= seconds_left():
                return None
            return max(min(due - now, room), allowed - now, 0.0)

        attempts, wait = 0, next_wait() if id(llm) in self._refusals else None
        while True:
            if wait:
                await sleep(wait)
            try:
                value = await retrying(attempt, lambda e: passes(e) and not _is_busy(e), seconds_left)
            except ModelError as error:
                if not _is_busy(error):
                    raise
                self._note(llm, error, timer.elapsed())
                attempts, wait = attempts + 1, next_wait()
                if wait is None or (phase in _OPTIONAL_PHASES and attempts >= MAX_ATTEMPTS):
                    raise
            else:
                self._refusals.pop(id(llm), None)
                return value

    def _note(self, llm: LLM, error: ModelError, now: float) -> None:
        times = self._refusals.get(id(llm), _Refusals()).times
        backoff = min(FIRST_BUSY_WAIT_SECONDS * 2 ** min(times, 20), LONGEST_BUSY_WAIT_SECONDS)
        due = now + backoff * random.uniform(0.75, 1.25)
        self._refusals[id(llm)] = _Refusals(times + 1, due, now + (error.retry_after or 0.0))


def _is_busy(error: Exception) -> bool:
    """Whether the provider asks for less traffic. One that is down or unreachable is not waited for."""
    if not (isinstance(error, ModelError) and error.retryable):
        return False
    if error.code == "model_rate_limited":
        return True
    if error.code == "bad_output":  # its message quotes the model
        return False
    return bool(error.retry_after or OVERLOADED.search(str(error)))


def retry_after(error: BaseException | None) -> float | None:
    """The seconds that an error, or the response that it carries, asks its caller to wait."""
    if isinstance(asked := getattr(error, "retry_after", None), int | float):
        return asked
    headers = getattr(getattr(error, "response", error), "headers", None)
    return web.retry_after(headers) if headers is not None and hasattr(headers, "items") else None
