"""The WebSocket. Each frame becomes a request to the host's own app, with the headers of the handshake.

So the host's middleware and dependencies, most of which work only for HTTP, judge every message; a login that
ends is noticed at the next one; and no database session is held for the life of a socket.
"""

import asyncio
import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from fastapi import WebSocket, WebSocketDisconnect
from starlette.types import Message

from toolaware.integrations.fastapi.edge import Problem, check_size, parse
from toolaware.integrations.fastapi.streaming import error_frame

MAX_REQUESTS = 8
_ROUTES = {"message": "stream/", "approve": "approve/stream/", "cancel": "cancel/"}
_KEPT = ("asgi", "server", "client", "root_path", "app_root_path", "query_string", "user", "auth", "session")
_DROPPED = (b"sec-websocket-", b"upgrade", b"connection", b"content-", b"accept-encoding")


class Socket:
    def __init__(self, socket: WebSocket, limit: int) -> None:
        self._socket, self._limit = socket, limit
        self._closed = asyncio.Event()
        self._is_open = False

    async def serve(self, origins: Collection[str]) -> None:
        # Browsers send cookies with any site's handshake, and CORS does not apply to it.
        origin, host = self._socket.headers.get("origin"), self._socket.headers.get("host")
        is_ours = origin in (None, f"http://{host}", f"https://{host}", *origins)
        if not is_ours or await self._request("GET", "agents/", b"") != 200:
            await self._socket.close(1008)
            return
        await self._socket.accept()
        self._is_open = True
        running: set[asyncio.Task[int]] = set()
        async with asyncio.TaskGroup() as group:
            while (received := await self._socket.receive())["type"] != "websocket.disconnect":
                try:
                    route, body = self._read(received.get("bytes") or (received.get("text") or "").encode())
                    # Cancelling must stay possible when the turns have taken all their places.
                    if len(running) >= MAX_REQUESTS * (2 if route == _ROUTES["cancel"] else 1):
                        raise Problem(429, "socket_busy", f"A socket runs {MAX_REQUESTS} turns at once.")
                except Problem as problem:
                    await self._send(json.dumps(error_frame(problem)))
                    continue
                running.add(task := group.create_task(self._request("POST", route, body)))
                task.add_done_callback(running.discard)
            self._closed.set()

    def _read(self, data: bytes) -> tuple[str, bytes]:
        check_size(len(data), self._limit)
        frame = parse(data)
        kind = frame.pop("type", "message") if isinstance(frame, dict) else None
        if not isinstance(kind, str) or kind not in _ROUTES:
            raise Problem(422, "invalid_request", f"Send an object whose type is one of {list(_ROUTES)}.")
        return _ROUTES[kind], json.dumps(frame, ensure_ascii=False).encode(errors="surrogatepass")

    async def _request(self, method: str, route: str, body: bytes) -> int:
        """Pass on each server-sent event as it comes, or else the whole answer. Returns the status."""
        unread: list[Message] = [{"type": "http.request", "body": body}]
        status, is_stream, rest = 0, False, b""

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await self._closed.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            nonlocal status, is_stream, rest
            if message["type"] == "http.response.start":
                kind = dict(message.get("headers", ())).get(b"content-type", b"")
                status, is_stream = message["status"], kind.startswith(b"text/event-stream")
            rest += message.get("body", b"")
            if is_stream:
                *events, rest = rest.split(b"\n\n")
                for event in events:
                    if event.startswith(b"data: "):
                        await self._send(event.removeprefix(b"data: ").decode())

        await self._socket.app(self._scope(method, route, len(body)), receive, send)
        if not is_stream:
            await self._send(json.dumps(_whole(status, rest)))
        return status

    def _scope(self, method: str, route: str, size: int) -> dict[str, Any]:
        outer = self._socket.scope
        path = outer["path"].removesuffix("ws/") + route
        headers = [header for header in outer["headers"] if not header[0].startswith(_DROPPED)]
        return {key: outer[key] for key in _KEPT if key in outer} | {
            "type": "http",
            "http_version": "1.1",
            "scheme": "https" if outer.get("scheme") == "wss" else "http",
            "method": method,
            "path": path,
            "raw_path": quote(path).encode(),
            "headers": [*headers, (b"content-type", b"application/json"), (b"content-length", b"%d" % size)],
            "state": dict(outer.get("state", {})),
        }

    async def _send(self, text: str) -> None:
        if self._is_open and not self._closed.is_set():
            with suppress(WebSocketDisconnect, RuntimeError):  # it has just closed, as `serve` will hear
                await self._socket.send_text(text)


def _whole(status: int, body: bytes) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        if status == 200:
            return {"type": "result", "result": json.loads(body)}
        return {**json.loads(body), "type": "error", "http_status": status}
    # The host answered with a page.
    return error_frame(Problem(status, "refused", "The request was refused."))
