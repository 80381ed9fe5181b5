"""What a request must pass."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from toolaware import ConfigError, User
from toolaware.integrations.fastapi.answers import json_response, published
from toolaware.integrations.fastapi.problems import Problem, as_problem
from toolaware.integrations.fastapi.uploads import Room, Uploads
from toolaware.integrations.json_pieces import PIECE, SMALL_CHARS, aside, cut, loads
from toolaware.notices import Notices, Words

MAX_DEPTH = 64
WORDS = "toolaware.words"  # in a request's scope: the notices in its user's language
UPLOADS = "toolaware.uploads"  # there too: the files that were set aside, if any


def signed_in(found: object, words: Words) -> User:
    """Who the host's user dependency says is asking. Nobody is a 401."""
    if found is True or not isinstance(found, User | str | int | uuid.UUID | None):
        raise ConfigError(f"The user dependency gave a {type(found).__name__}. Return a User or an id.")
    who = found if isinstance(found, User) else User(str(found))
    # `str(visitor.id)` for a visitor with no id would make all visitors one user, called "None".
    if found is False or who.id.strip() in ("", "None"):
        raise Problem(401, "unauthenticated", words.say("refusal.unauthenticated"))
    return who


def parse(body: bytes) -> Any:
    too_deep = Problem(400, "body_too_deep", f"The body is nested more than {MAX_DEPTH} levels deep.")
    try:
        value = loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        place = f" at character {error.pos}" if isinstance(error, json.JSONDecodeError) else ""
        raise Problem(400, "invalid_json", f"The body is not valid JSON in UTF-8{place}.") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (item for item in level if isinstance(item, dict | list))
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    if any(isinstance(item, dict | list) for item in level):
        raise too_deep
    return value


class BoundedRequest(Request):
    """Reads JSON, within `room`. Past the limit for a body with no files it reads on only in `read_files`."""

    def __init__(self, request: Request, room: Room) -> None:
        super().__init__(request.scope, request.receive)
        self._room = room
        self._unread: AsyncIterator[bytes] | None = None

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            # A page of another site can send a form or plain text with the user's cookies, but not JSON.
            kind = self.headers.get("content-type", "").partition(";")[0].strip().lower()
            if self.method == "POST" and kind != "application/json":
                raise Problem(415, "not_json", "Send the body with Content-Type: application/json.")
            declared = self.headers.get("content-length", "")
            self._room.check(int(declared) if declared.isdecimal() else 0)
            head, size, chunks = [], 0, self.stream()
            async for chunk in chunks:
                head.append(chunk)
                self._room.check(size := size + len(chunk))
                if size > self._room.other:
                    self._unread, head = _pieces(head, chunks), [b"{}"]
                    break
            self._body = b"".join(head)
        return self._body

    async def json(self) -> Any:
        if not hasattr(self, "_json"):
            body = await self.body()
            self._json = await aside(len(body) <= SMALL_CHARS, parse, body)
        return self._json

    async def read_files(self) -> None:
        """Read the rest, for a user who is signed in. FastAPI validates a body after its dependencies have run."""
        if self._unread is None:
            return
        uploads, size, unread, self._unread = Uploads(self._room), 0, self._unread, None
        try:
            async for piece in unread:
                self._room.check(size := size + len(piece))
                uploads.feed(piece)
        except ClientDisconnect:
            raise Problem(499, "client_left", "The client closed the connection.") from None

        def read() -> dict[str, Any]:
            if not isinstance(fields := parse(uploads.rest()), dict):
                raise Problem(422, "invalid_request", "The body must be an object.")
            try:
                uploads.put_back(fields)
            except ValueError:
                raise Problem(400, "invalid_json", "The body is not valid JSON in UTF-8.") from None
            return fields

        (await self.json()).update(await aside(False, read))
        self.scope[UPLOADS] = uploads


async def _pieces(head: list[bytes], rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A chunk may be of any size, and may be there at once."""
    since = 0
    while chunk := head.pop(0) if head else await anext(rest, b""):
        for piece in cut(chunk):
            yield piece
            if (since := since + len(piece)) >= PIECE:
                since = 0
                await asyncio.sleep(0)


def route_class(room: Room, notices: Notices) -> type[APIRoute]:
    """Routes that read no more JSON than there is room for, and answer the library's errors themselves."""

    class ChatRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def handler(request: Request) -> Response:
                request.scope[WORDS] = notices.words(None)
                try:
                    response = await handle(BoundedRequest(request, room))
                except Exception as error:
                    if (problem := as_problem(error, request.scope[WORDS])) is None:
                        raise
                    body = problem.body | (await published(problem.turn) if problem.turn else {})
                    response = await json_response(body, problem.status_code, problem.headers)
                response.headers["Cache-Control"] = "no-store"
                return response

            return handler

    return ChatRoute
