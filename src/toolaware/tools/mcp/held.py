"""Calls that stay open while their user thinks. Before protocol 2026-07-28, a server asks in the middle of one.

Used on the background loop only.
"""

import asyncio
import secrets
from collections.abc import Callable, Coroutine
from typing import Any

from mcp import types

from toolaware._support import event_loop
from toolaware.dto.requests import UserAnswer
from toolaware.tools.asking import NeedsUser
from toolaware.tools.mcp import questions
from toolaware.tools.mcp.endpoint import Caller

Progress = Callable[[str, float | None, float | None], None]


class Floor:
    """A question does not say which call it is about, so a session lets one call run at a time.

    One that waits for its user has left the floor.
    """

    def __init__(self) -> None:
        self.last: Call | None = None
        self._taken = False
        self._left = asyncio.Event()

    async def take(self, call: "Call") -> None:
        while self._taken and self.last is not call:
            self._left.clear()
            await self._left.wait()
        self.last, self._taken = call, True

    def leave(self, call: "Call") -> None:
        if self.last is call:
            self._taken = False
            self._left.set()


class Call:
    """A call in a task of its own, and the questions that the server has asked in it."""

    def __init__(
        self,
        work: Callable[["Call"], Coroutine[Any, Any, types.CallToolResult]],
        caller: Caller,
        progress: Progress,
    ):
        self.id = secrets.token_hex(16)
        self.caller, self.progress = caller, progress
        self.was_asked = False
        self.unheard = False  # the server had stopped waiting when the user's answer to a form came
        self._open: list[tuple[dict[str, Any], NeedsUser, asyncio.Future[types.ElicitResult]]] = []
        self._moved = asyncio.Event()
        self._floor = Floor()
        self._task = event_loop.detach(work(self))
        self._task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            task.exception()  # its user may never come back for it
        self._floor.leave(self)
        self._moved.set()

    async def enter(self, floor: Floor) -> None:
        self._floor.leave(self)  # of a session that the server had forgotten
        self._floor = floor
        await floor.take(self)

    async def ask(self, question: dict[str, Any]) -> types.ElicitResult:
        """The user's answer, for the server. Raises `ValueError` if the question cannot be put."""
        if self._task.done() or self._task.cancelling():
            return types.ElicitResult(action="cancel")
        self.was_asked = True
        response: asyncio.Future[types.ElicitResult] = asyncio.get_running_loop().create_future()
        self._open.append((question, questions.request_for(question, {"held": self.id}), response))
        self._moved.set()
        return await response

    async def next(self, answer: UserAnswer | None = None) -> types.CallToolResult | NeedsUser:
        """Pass on the answer, and wait for the result or a further question. Cancelling ends the call."""
        try:
            if answer:
                if not self._task.done():
                    await self._floor.take(self)
                question, _, response = self._open[0]
                is_late = response.done() or self._task.done()
                self.unheard |= is_late and not (answer.accepted and question.get("mode") == "url")
                if not response.done():
                    response.set_result(questions.response_to(question, answer))
            while not self._task.done():
                self._open = [each for each in self._open if not each[2].done()]
                if self._open:
                    return self._open[0][1]
                self._moved.clear()
                await self._moved.wait()
            return self._task.result()
        except BaseException:
            self.abandon()
            raise
        finally:
            self._floor.leave(self)

    def abandon(self) -> None:
        """Cancel the call, and then its questions: a server might take those alone as leave to go on."""

        def dismiss(_: object) -> None:
            for *_, response in self._open:
                if not response.done():
                    response.set_result(types.ElicitResult(action="cancel"))

        self._task.cancel()
        self._task.add_done_callback(dismiss)


class Held:
    """The calls that wait for an answer, each for at most `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._calls: dict[str, tuple[Call, asyncio.TimerHandle]] = {}

    def keep(self, call: Call) -> None:
        self._calls[call.id] = (
            call,
            asyncio.get_running_loop().call_later(self._seconds, self.abandon, call.id),
        )

    def take(self, call_id: str) -> Call | None:
        call, timer = self._calls.pop(call_id, (None, None))
        if timer:
            timer.cancel()
        return call

    def abandon(self, call_id: str) -> None:
        if call := self.take(call_id):
            call.abandon()

    def close(self) -> None:
        for call_id in list(self._calls):
            self.abandon(call_id)
