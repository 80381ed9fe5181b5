"""Calling a tool's function: timeouts, threads, retries and the cache. Every guard has passed by now."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from toolaware._support import event_loop, threads
from toolaware._support.json_values import SMALL_CHARS, as_json, is_small, normalise
from toolaware._support.lru import LRU
from toolaware._support.results import Result, read_result
from toolaware.audit import describe
from toolaware.config import Config
from toolaware.dto.base import copied
from toolaware.errors import OutcomeUnknown, ScriptError, ToolError
from toolaware.redaction.vault import Vault
from toolaware.tools.asking import NeedsUser
from toolaware.tools.context import ToolContext
from toolaware.tools.failures import NeedsApproval, WordedFailure
from toolaware.tools.masks import masked_names
from toolaware.tools.tool import Tool
from toolaware.turn.caches import Caches
from toolaware.turn.effects import Keeper, Outcome, Timer
from toolaware.turn.recorder import Recorder
from toolaware.turn.retries import retry_after, retrying

CACHED_PER_USER = 32
MAX_CACHED_CHARS = 5 * SMALL_CHARS

_CONNECTION_ERRORS = {"ConnectionError", "TimeoutError", "TransportError", "Timeout", "ClientConnectionError"}
_NO_ANSWER = {"TimeoutError", "ReadTimeout", "ReadError", "RemoteProtocolError", "ConnectionResetError"}


class _TimedOut(Exception):
    def __init__(self, seconds: float, started: bool) -> None:
        super().__init__(f"no answer in {seconds:.3g} s")
        self.started = started


class Invocation:
    def __init__(
        self,
        config: Config,
        caches: Caches,
        recorder: Recorder,
        vault: Vault,
        keeper: Keeper,
        timer: Timer,
        tool: Tool,
        step_id: str,
        args: dict[str, Any],
        context: Callable[..., ToolContext],
    ) -> None:
        self._config, self._caches, self._recorder, self._vault = config, caches, recorder, vault
        self._keeper, self._timer = keeper, timer
        self._tool, self._step_id, self._args = tool, step_id, args
        self._outcome = Outcome()
        self._thread: Future[Any] | None = None
        self._reporter = reporter = _Reporter(recorder, vault, self._outcome, step_id, tool.name)
        self._context = context(_on_progress=reporter.progress, _on_secret=reporter.hide)

    async def run(self) -> Outcome:
        """Only cancellation raises."""
        outcome = self._outcome
        try:
            result = await (self._cached() if self._tool.cache_seconds else self._call())
            outcome.value, outcome.size, outcome.attachments = result
            outcome.from_tool = True
        except ScriptError:
            raise
        except NeedsUser as need:
            outcome.asked = need.asked
        except NeedsApproval as error:
            outcome.wants_approval = not self._context.is_approved
            if self._context.is_approved:
                self._fail(error)
        except Exception as error:
            self._fail(error)
        if not self._tool.read_only and (cache := self._caches.results.get(self._context.user.id)):
            cache.clear()
        return outcome

    async def _cached(self) -> Result:
        context, config = self._context, self._config
        if context.attachments or context.answer or not context.user.id:  # no key tells such turns apart
            return await self._call()
        self._withhold(values := [await threads.call(fill, context) for fill in self._tool.bind.values()])
        bound = map(repr, values)
        key = (self._tool, context.agent and context.agent.id, as_json(sorted(self._args.items())), *bound)
        caches = self._caches.results
        cache = caches.get(context.user.id) or caches.put(context.user.id, LRU(CACHED_PER_USER))
        if (entry := cache.get(key)) and entry[0] > config.time():
            self._recorder.record("cache_hit", step_id=self._step_id, tool_id=self._tool.name)
            for secret in entry[2]:
                self._reporter.hide(secret)
            return copied(entry[1])  # type: ignore[no-any-return]
        result = await self._call()
        if result.size + sum(len(each.data) for each in result.attachments) <= MAX_CACHED_CHARS:
            cache.put(key, (config.time() + self._tool.cache_seconds, copied(result), self._outcome.hidden))
            caches.reweigh(context.user.id)
        return result

    async def _call(self) -> Result:
        return await retrying(self._attempt, self._may_retry, self._timer.for_work)

    async def _attempt(self) -> Result:
        self._outcome.attempts += 1
        try:
            return await self._within_timeout()
        except Exception as error:
            if self._may_retry(error):
                self._recorder.record("tool_attempt_failed", step_id=self._step_id, error=describe(error))
            raise

    def _may_retry(self, error: Exception) -> bool:
        still_runs = self._thread is not None and not self._thread.done()
        return self._tool.read_only and not still_runs and _is_passing(_cause(error))

    async def _within_timeout(self) -> Result:
        tool = self._tool
        timeout = tool.timeout or self._config.settings.tool_timeout
        seconds = max(0.0, min(timeout, self._timer.for_work()))
        inline = not tool.is_async and threads.inline_jobs.get() is not None
        task = event_loop.detach(self._handle())
        try:
            await asyncio.wait([task], timeout=None if inline else seconds)
        except asyncio.CancelledError:
            task.cancel()
            raise
        if task.done():
            return task.result()
        started = not (self._thread and self._thread.cancel())
        if tool.read_only or not started:
            task.cancel()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        else:
            # The turn stops waiting, but a write keeps all of its own time, and what became of it is recorded.
            if tool.is_async:
                asyncio.get_running_loop().call_later(timeout - seconds, task.cancel)
            task.add_done_callback(self._record_late)
        raise _TimedOut(seconds, started)

    async def _handle(self) -> Result:
        tool = self._tool

        def fill() -> dict[str, Any]:
            keywords = tool.keywords(copied(self._args), self._context)
            self._withhold([keywords[name] for name in tool.bind])
            return keywords

        def read(value: Any) -> Result:
            return read_result(
                value, wrote=not tool.read_only, masked=masked_names([*tool.masks, *(tool.untrusted or ())])
            )

        def call_and_read() -> Any:
            # A lazy result, such as a query set, is read on the thread that made it.
            return value if inspect.isawaitable(value := tool.handler(**fill())) else read(value)

        try:
            if not tool.is_async:
                self._thread = tool.threads.submit(call_and_read)
                if not inspect.isawaitable(started := await asyncio.wrap_future(self._thread)):
                    return started  # type: ignore[no-any-return]
            elif tool.bind:  # those functions are sync, and may block
                self._thread = tool.threads.submit(fill)
                started = tool.handler(**await asyncio.wrap_future(self._thread))
            else:
                started = tool.handler(**fill())
            value = await started
            while inspect.iscoroutine(value) or asyncio.isfuture(value):  # returned with no `await`
                value = await value
        except (SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError(f"the tool raised {type(error).__name__}") from None
        return read(value) if is_small(value) else await threads.work(read, value)

    def _fail(self, error: Exception) -> None:
        outcome, is_write = self._outcome, not self._tool.read_only
        outcome.code, outcome.detail, outcome.retry_after = "tool_error", describe(error), retry_after(error)
        if isinstance(error, ToolError):
            outcome.error, outcome.from_tool = normalise(str(error), SMALL_CHARS)[0], True
            outcome.mendable = not isinstance(error, OutcomeUnknown | WordedFailure)
        elif isinstance(error, _TimedOut):
            outcome.code, outcome.error = "timeout", f"The tool gave {error}."
        else:
            outcome.error = f"The tool raised {type(error).__name__}."
        unanswered = (
            error.started if isinstance(error, _TimedOut) else bool(_kinds(_cause(error)) & _NO_ANSWER)
        )
        if is_write and (unanswered or isinstance(error, OutcomeUnknown)):
            outcome.code, outcome.mendable = "outcome_unknown", False
            outcome.error = f"{outcome.error} It may or may not have taken effect."

    def _record_late(self, task: asyncio.Task[Result]) -> None:
        if not task.cancelled():
            error = task.exception()
            handles = self._vault.handles
            detail = handles.conceal(describe(error), handles.names()) if error else None
            self._recorder.record(
                "tool_finished_late", step_id=self._step_id, success=not error, error=detail
            )
            event_loop.detach(self._keeper.audit_late())

    def _withhold(self, bound: Any) -> None:
        """A tool may echo what was bound, which no plan may then pass on."""
        if isinstance(bound, dict | list | tuple):
            for item in bound.values() if isinstance(bound, dict) else bound:
                self._withhold(item)
        elif isinstance(text := getattr(bound, "get_secret_value", lambda: bound)(), str | int):
            self._vault.handles.withhold(str(text))


class _Reporter:
    """What a tool says through its context, from any thread."""

    def __init__(
        self, recorder: Recorder, vault: Vault, outcome: Outcome, step_id: str, tool_id: str
    ) -> None:
        self._recorder, self._vault, self._outcome = recorder, vault, outcome
        self._ids = {"step_id": step_id, "tool_id": tool_id}
        self._loop = asyncio.get_running_loop()

    def hide(self, secret: str) -> None:
        self._outcome.hidden.append(secret)
        self._vault.add_secret(secret)
        self._vault.handles.withhold(secret)

    def progress(self, message: str, done: float | None, total: float | None) -> None:
        def emit() -> None:
            text = self._vault.strip_secrets(normalise(message, 1000)[0])
            self._recorder.emit("tool_progress", message=text, progress=done, total=total, **self._ids)

        with suppress(RuntimeError):  # an abandoned function can outlive the loop
            self._loop.call_soon_threadsafe(emit)


def _cause(error: Exception) -> Exception:
    """What went wrong, under any words that another library has put on it."""
    is_worded = isinstance(error, WordedFailure)
    return error.__cause__ if is_worded and isinstance(error.__cause__, Exception) else error


def _kinds(error: Exception) -> set[str]:
    """Class names, so that httpx, requests and aiohttp are understood without being imported."""
    return {kind.__name__ for kind in type(error).__mro__}


def _is_passing(error: Exception) -> bool:
    if isinstance(error, ToolError):
        return error.retryable
    carriers = (error, getattr(error, "response", None))
    statuses = (getattr(carrier, name, None) for carrier in carriers for name in ("status_code", "status"))
    if status := next((status for status in statuses if isinstance(status, int)), None):
        return status == 429 or status >= 500
    return isinstance(error, _TimedOut) or bool(_kinds(error) & _CONNECTION_ERRORS)
