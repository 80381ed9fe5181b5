"""A result's long decimals, which the SDK's parser would round. They are made text before it reads them."""

import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import httpx2

from toolaware._support.exact_json import loads_result

MAX_MESSAGE_BYTES = 32 * 2**20

_EVENTS, _JSON = "text/event-stream", "application/json"


def message_in(text: str) -> Any:
    """Not by pydantic's parser, which also refuses the half emoji that JavaScript leaves in cut text."""
    message = json.loads(text)
    with suppress(LookupError, TypeError):  # only in a result: a schema's bounds must stay numbers
        if "structuredContent" in message["result"]:
            return loads_result(text)
    return message


async def keep_digits(response: httpx2.Response) -> None:
    """An HTTP client's hook. It replaces the body of a response that holds messages."""
    kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    if response.is_success and kind in (_EVENTS, _JSON):
        response.stream = _ExactBody(response, kind)
        response.headers["content-type"] = kind
        response.headers.pop("content-encoding", None)


class _ExactBody(httpx2.AsyncByteStream):
    def __init__(self, sent: httpx2.Response, kind: str) -> None:
        self._kind = kind
        self._sent = httpx2.Response(
            sent.status_code, headers=sent.headers, stream=sent.stream, request=sent.request
        )

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._kind == _JSON:
            yield _exact(await self._sent.aread())
            return
        async for event in httpx2.EventSource(self._sent, max_event_size=MAX_MESSAGE_BYTES):
            retry = "" if event.retry is None else f"retry:{event.retry}\n"
            data = _exact(event.data.encode()).replace(b"\n", b"\ndata: ")
            yield f"event: {event.event}\nid: {event.id}\n{retry}data: ".encode() + data + b"\n\n"

    async def aclose(self) -> None:
        await self._sent.aclose()


def _exact(message: bytes) -> bytes:
    if b'"structuredContent"' in message:
        with suppress(ValueError, RecursionError):  # the SDK says what is wrong with it
            exact = message_in(message.decode())
            return json.dumps(exact, ensure_ascii=False, separators=(",", ":")).encode()
    return message
