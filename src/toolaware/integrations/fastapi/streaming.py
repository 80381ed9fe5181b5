"""Waiting on a turn only as long as its client does."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import anyio
from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from toolaware import Event
from toolaware.integrations.fastapi.bodies import admitted, event_body
from toolaware.integrations.fastapi.edge import WORDS, Problem, as_problem

T = TypeVar("T")
Frame = dict[str, Any]

PING_SECONDS = 15.0


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """If the client leaves, cancel `work` and wait for its end, since a write may be using the request's deps."""

    async def leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task, left = asyncio.create_task(work), asyncio.create_task(leaving())
    try:
        await asyncio.wait([task, left], return_when=asyncio.FIRST_COMPLETED)
    finally:
        left.cancel()
        task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([task, left])
    if task.cancelled():
        raise Problem(499, "client_left", "The client closed the connection.")
    return task.result()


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
    """`head` and then `events` as server-sent events. Unlike its base, it sees a disconnect on any server."""

    media_type = "text/event-stream"

    def __init__(
        self,
        head: list[Event],
        events: AsyncGenerator[Event],
        frames: Callable[[Event], list[Frame]] = lambda event: [event_body(event)],
        failure: Callable[[Problem], list[Frame]] = lambda problem: [error_frame(problem)],
        status_code: int = 200,  # OpenAPI reads the default from here
    ) -> None:
        self._head, self._events, self._frames, self._failure = head, events, frames, failure
        self._fault: Exception | None = None
        self._scope: Scope = {}
        super().__init__(self._chunks(), status_code, {"X-Accel-Buffering": "no"})

    async def _chunks(self) -> AsyncIterator[str]:
        try:
            for event in self._head:
                yield _sse(self._frames(event))
            async for event in self._events:
                yield _sse(self._frames(event))
        except Exception as error:
            words = self._scope[WORDS]
            problem = as_problem(error, words)
            self._fault = None if problem else error
            yield _sse(self._failure(problem or Problem(500, "server_error", words.say("failure.other"))))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope

        async def ping() -> None:  # proxies close a connection that is silent through a long tool call
            while True:
                await asyncio.sleep(PING_SECONDS)
                await send({"type": "http.response.body", "body": b": ping\n\n", "more_body": True})

        async def stream() -> None:
            pinger = asyncio.create_task(ping())
            try:
                await self.stream_response(send)
            finally:
                pinger.cancel()

        async with aclosing(self._events):
            with suppress(Problem, OSError):  # either way, the client has left
                await while_connected(receive, stream())
        if self._fault:
            raise self._fault
        if self.background:
            await self.background()


def error_frame(problem: Problem) -> Frame:
    return {"type": "error", "http_status": problem.status_code, **problem.body}


def _sse(frames: list[Frame]) -> str:
    return "".join(f"data: {json.dumps(frame, separators=(',', ':'))}\n\n" for frame in frames)
