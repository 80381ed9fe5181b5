"""Turns, events and stored messages as JSON. What is large is published and written off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse

from toolaware import Attachment, Event, Message, TurnResult
from toolaware.dto import StoredMessage
from toolaware.integrations.fastapi.bodies import ChatResponse
from toolaware.integrations.json_pieces import SMALL_CHARS, Base64, aside, gathered, is_small, texts

_PLAIN_EVENTS = ("text", "phase_started", "phase_finished")  # nearly all of a stream
_OF_A_REPLY = {"correlation_id", "status", "tool_results", "citations", "pending", "inputs_needed"}
_OF_A_MESSAGE = {"seq", "role", "content", "untrusted", "at", "agent_id", *_OF_A_REPLY}


def turn_body(turn: TurnResult, echo: bool = True) -> dict[str, Any]:
    """`turn.public()`, with base64 left for the writer. With no `echo`, the user's own files are left out."""
    messages = turn.messages
    if any(message.attachments for message in messages):
        bare = [message.model_copy(update={"attachments": []}) for message in messages]
        turn = turn.model_copy(update={"messages": bare})
    body = turn.public()
    for message, shown in zip(messages, body["messages"], strict=True):
        shown |= _files(message.attachments if echo or message.role != "user" else ())
    # It adds nothing to the history, yet is shown.
    if turn.status == "blocked" and body["reply"] and not messages:
        body["messages"] = [Message("assistant", body["reply"]).model_dump()]
    return body


def event_body(event: Event, echo: bool = True) -> dict[str, Any]:
    if event.result is None:
        return event.public()
    return {
        "type": event.type,
        "correlation_id": event.correlation_id,
        "result": turn_body(event.result, echo),
    }


def stored_body(message: StoredMessage) -> dict[str, Any]:
    return message.model_dump(mode="json", include=_OF_A_MESSAGE) | _files(message.attachments)


def last_reply_body(stored: Sequence[StoredMessage]) -> dict[str, Any]:
    """The last stored reply, in the shape of a turn."""
    body = ChatResponse().model_dump(exclude={"output"})
    if stored:
        body |= stored[-1].model_dump(mode="json", include=_OF_A_REPLY) | {"reply": stored[-1].content}
    return body


def _files(attachments: Iterable[Attachment]) -> dict[str, Any]:
    files = [
        {"data": Base64(each.data), "media_type": each.media_type, "name": each.name} for each in attachments
    ]
    return {"attachments": files} if files else {}


def is_light(value: Event | TurnResult | Sequence[StoredMessage]) -> bool:
    """Whether it is quick to publish and to write."""
    if isinstance(value, Event) and value.type in _PLAIN_EVENTS:
        return len(value.delta or "") <= SMALL_CHARS
    if isinstance(value, Event) and value.result:
        value = value.result
    if isinstance(value, TurnResult):  # the rest of it is not published
        return is_small([value.messages, value.output, value.trace, value.pending, value.citations])
    return is_small(value)


async def published(turn: TurnResult) -> dict[str, Any]:
    return await aside(is_light(turn), turn_body, turn)


async def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    if is_small(body):
        return JSONResponse(body, status, headers)
    pieces = await aside(False, gathered, texts(body))

    async def each() -> AsyncIterator[bytes]:
        for piece in pieces:
            yield piece
            await asyncio.sleep(0)  # a middleware may be compressing them

    length = {"Content-Length": str(sum(map(len, pieces)))}
    return StreamingResponse(each(), status, {**(headers or {}), **length}, "application/json")


async def turn_response(turn: TurnResult, status: int = 200) -> Response:
    return await json_response(await published(turn), status)
