"""The WebSocket. Each frame becomes a request to the host's own app, with the headers of the handshake.

So the host's middleware and dependencies, most of which work only for HTTP, judge every message; a login that
ends is noticed at the next one; and no database session is held for the life of a socket.
"""

import asyncio
import codecs
import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from fastapi import WebSocket, WebSocketDisconnect
from starlette.types import Message

from toolaware.integrations.fastapi.edge import parse
from toolaware.integrations.fastapi.problems import Problem
from toolaware.integrations.fastapi.streaming import ECHO, error_frame
from toolaware.integrations.json_pieces import PIECE, SMALL_CHARS, aside, loads, texts

MAX_REQUESTS = 8
_ROUTES = {"message": "stream/", "approve": "approve/stream/", "cancel": "cancel/"}
_EVENTS = b"text/event-stream"
_KEPT = ("asgi", "server", "client", "root_path", "app_root_path", "query_string", "user", "auth", "session")
_DROPPED = (b"sec-websocket-", b"upgrade", b"connection", b"content-", b"accept-encoding", b"idempotency-key")


class Socket:
    def __init__(self, socket: WebSocket, limit: int) -> None:
        self._socket, self._limit = socket, limit
        self._closed = asyncio.Event()
        self._is_open = False

    async def serve(self, origins: Collection[str]) -> None:
        # Browsers send cookies with any site's handshake, and CORS does not apply to it.
        origin, host = self._socket.headers.get("origin"), self._socket.headers.get("host")
        is_ours = origin in (None, f"http://{host}", f"https://{host}", *origins)
        if not is_ours or await self._request("GET", "agents/", [b""]) != 200:
            await self._socket.close(1008)
            return
        await self._socket.accept()
        self._is_open = True
        running: set[asyncio.Task[int]] = set()
        async with asyncio.TaskGroup() as group:
            while (received := await self._socket.receive())["type"] != "websocket.disconnect":
                try:
                    frame = received.get("bytes") or received.get("text") or ""
                    route, body = await aside(len(frame) <= SMALL_CHARS, self._read, frame)
                    # Cancelling must stay possible when the turns have taken all their places.
                    if len(running) >= MAX_REQUESTS * (2 if route == _ROUTES["cancel"] else 1):
                        raise Problem(429, "socket_busy", f"A socket runs {MAX_REQUESTS} turns at once.")
                except Problem as problem:
                    await self._send(json.dumps(error_frame(problem)))
                    continue
                running.add(task := group.create_task(self._request("POST", route, body)))
                task.add_done_callback(running.discard)
            self._closed.set()

    def _read(self, data: str | bytes) -> tuple[str, list[bytes]]:
        """The route, and the body for it."""
        cuts = (data[at : at + PIECE] for at in range(0, len(data), PIECE))
        pieces = [piece.encode() if isinstance(piece, str) else piece for piece in cuts]
        if sum(map(len, pieces)) > self._limit:  # only a message with files may be, and its route will judge
            return _ROUTES["message"], pieces
        frame = parse(b"".join(pieces))
        kind = frame.pop("type", "message") if isinstance(frame, dict) else None
        if not isinstance(kind, str) or kind not in _ROUTES:
            raise Problem(422, "invalid_request", f"Send an object whose type is one of {list(_ROUTES)}.")
        written = "".join(json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).iterencode(frame))
        return _ROUTES[kind], [written.encode(errors="surrogatepass")]

    async def _request(self, method: str, route: str, body: list[bytes]) -> int:
        """Pass on each server-sent event as it comes, or else the whole answer. Returns the status."""
        status, kind, held = 0, b"", list[str]()

        async def receive() -> Message:
            if body:
                return {"type": "http.request", "body": body.pop(0), "more_body": bool(body)}
            await self._closed.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            nonlocal status, kind
            if message["type"] == "http.response.start":
                status, kind = message["status"], dict(message.get("headers", ())).get(b"content-type", b"")
            text = decoder.decode(message.get("body", b""))
            *ends, rest = text.split("\n") if kind.startswith(_EVENTS) else [text]
            for end in ends:
                line = "".join([*held, end])
                held.clear()
                if line.startswith("data: "):
                    await self._send(line.removeprefix("data: "))
            held.append(rest)

        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        await self._socket.app(self._scope(method, route, sum(map(len, body))), receive, send)
        if not kind.startswith(_EVENTS):
            whole = "".join(held)
            await self._send(await aside(len(whole) <= SMALL_CHARS, _as_frame, status, whole))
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
            ECHO: False,  # the server would compress them on its event loop
        }

    async def _send(self, text: str) -> None:
        if self._is_open and not self._closed.is_set():
            with suppress(WebSocketDisconnect, RuntimeError):  # it has just closed, as `serve` will hear
                await self._socket.send_text(text)


def _as_frame(status: int, body: str) -> str:
    try:
        said = loads(body.encode())
        frame = (
            {"type": "result", "result": said}
            if status == 200
            else {**said, "type": "error", "http_status": status}
        )
    except (ValueError, TypeError):  # the host answered with a page
        frame = error_frame(Problem(status, "refused", "The request was refused."))
    return "".join(texts(frame))
