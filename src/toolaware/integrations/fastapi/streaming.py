"""Waiting on a turn only as long as its client does."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import anyio
from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from toolaware import Event
from toolaware.integrations.fastapi.answers import event_body, is_light
from toolaware.integrations.fastapi.edge import WORDS
from toolaware.integrations.fastapi.problems import Problem, admitted, as_problem
from toolaware.integrations.front_ends import Frame
from toolaware.integrations.json_pieces import PIECE, aside, compact, gathered, texts

T = TypeVar("T")

PING_SECONDS = 15.0
_BURST = 64  # events, after which others get the loop
ECHO = "toolaware.echo"  # in a request's scope: False if its `done` is not to hold the files that it sent


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """If the client leaves, cancel `work` and wait for its end, since a write may be using the request's deps."""

    async def leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task, left = asyncio.create_task(work), asyncio.create_task(leaving())
    try:
        await asyncio.wait([task, left], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await _stopped(task, left)
    if task.cancelled():
        raise Problem(499, "client_left", "The client closed the connection.")
    return task.result()


async def _stopped(*tasks: asyncio.Task[Any]) -> None:
    if running := [task for task in tasks if task.cancel()]:
        with anyio.CancelScope(shield=True):
            await asyncio.wait(running)


async def first_events(request: Request, events: AsyncGenerator[Event]) -> list[Event]:
    """Read until the turn is known to be admitted, so that a refusal can still have an HTTP status."""

    async def read() -> list[Event]:
        head = [await anext(events)]
        while head[-1].type == "text":  # a refused turn is only its reply and its end
            head.append(await anext(events))
        if head[-1].result:
            admitted(head[-1].result)
        return head

    return await while_connected(request.receive, read())


class EventStream(StreamingResponse):
    """`head` and then `events` as server-sent events. Unlike its base, it sees a disconnect on any server.

    Events that are ready together go out in one write, which costs more than all else that is done to a small one.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        head: list[Event],
        events: AsyncGenerator[Event],
        frames: Callable[[dict[str, Any]], list[Frame]] = lambda event: [event],
        failure: Callable[[Problem], list[Frame]] = lambda problem: [error_frame(problem)],
        status_code: int = 200,  # OpenAPI reads the default from here
        headers: Mapping[str, str] | None = None,
        last_line: str = "",
    ) -> None:
        self._head, self._events, self._frames, self._failure = head, events, frames, failure
        self._last_line = last_line
        self._fault: Exception | None = None
        self._unsent: deque[bytes] = deque()
        self._has_news, self._has_ended = asyncio.Event(), False
        super().__init__(events, status_code, {"X-Accel-Buffering": "no", **(headers or {})})  # type: ignore[arg-type]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            reader = asyncio.create_task(self._read(scope))
            try:
                with suppress(Problem, OSError):  # either way, the client has left
                    await while_connected(receive, self._write(send))
            finally:
                await _stopped(reader)
        if self._fault:
            raise self._fault
        if self.background:
            await self.background()

    async def _read(self, scope: Scope) -> None:
        def encode(event: Event, is_quick: bool) -> list[bytes]:
            return gathered(_lines(self._frames(event_body(event, scope.get(ECHO, True))), is_quick))

        try:
            while event := self._head.pop(0) if self._head else await anext(self._events, None):
                is_quick = is_light(event)
                self._unsent += await aside(is_quick, encode, event, is_quick)
                self._has_news.set()
                if len(self._unsent) >= _BURST:
                    await asyncio.sleep(0)
        except Exception as error:
            words = scope[WORDS]
            problem = as_problem(error, words)
            self._fault = None if problem else error
            frames = self._failure(problem or Problem(500, "server_error", words.say("failure.other")))
            self._unsent += gathered(_lines(frames, True))
        finally:
            self._unsent.append(self._last_line.encode())
            self._has_ended = True
            self._has_news.set()

    async def _write(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        loop, goes_on = asyncio.get_running_loop(), True
        while goes_on:
            if self._unsent:
                await asyncio.sleep(0)
            elif not self._has_ended:
                self._has_news.clear()
                timer = loop.call_later(PING_SECONDS, self._has_news.set)
                try:
                    await self._has_news.wait()
                finally:
                    timer.cancel()
            body = bytearray()
            while self._unsent and len(body) < PIECE:
                body += self._unsent.popleft()
            goes_on = bool(self._unsent) or not self._has_ended
            # Proxies close a connection that is silent through a long tool call.
            body += b": ping\n\n" if goes_on and not body else b""
            await send({"type": "http.response.body", "body": bytes(body), "more_body": goes_on})


def error_frame(problem: Problem) -> Frame:
    return {"type": "error", "http_status": problem.status_code, **problem.body}


def _lines(frames: list[Frame], are_small: bool) -> Iterator[str]:
    for frame in frames:
        yield "data: "
        yield from [compact(frame)] if are_small else texts(frame)
        yield "\n\n"
