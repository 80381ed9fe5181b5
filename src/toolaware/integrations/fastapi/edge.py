"""What a request must pass, and how a refusal is told. Only that of an edit may repeat what was sent."""

import json
import uuid
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute

from toolaware import ConfigError, EngineUnavailable, StoreUnavailable, UnknownConversation, UnknownTurn, User
from toolaware.errors import Undecryptable
from toolaware.notices import Notices, Words

MAX_DEPTH = 64
WORDS = "toolaware.words"  # in a request's scope: the notices in its user's language
# pydantic's own words for these hold the client's text.
_FAULTS = {"union_tag_invalid": "Unknown kind of item", "extra_forbidden": "A field that is not allowed"}


class Problem(HTTPException):
    def __init__(self, status: int, code: str, message: str, retry_after: int | None = None) -> None:
        super().__init__(status, message, {"Retry-After": str(retry_after)} if retry_after else None)
        self.body: dict[str, Any] = {"detail": message, "error": {"code": code, "message": message}}


def as_problem(error: Exception, words: Words) -> Problem | None:
    """What to tell the client, or `None` if the error is the host's to handle."""
    match error:
        case Problem():
            return error
        case UnknownTurn():
            return Problem(404, "unknown_turn", words.say("refusal.unknown_turn"))
        case UnknownConversation():
            return Problem(404, "unknown_conversation", words.say("refusal.unknown_conversation"))
        case Undecryptable():
            return Problem(410, "unreadable_turn", words.say("refusal.unreadable_turn"))
        case StoreUnavailable():
            return Problem(503, "store_unavailable", words.say("refusal.unavailable"), 1)
        case EngineUnavailable():
            return Problem(503, "engine_unavailable", words.say("refusal.unavailable"), 1)
        case RequestValidationError():
            return Problem(422, "invalid_request", "; ".join(map(_describe, error.errors()[:3])) + ".")
    return None


def _describe(fault: Mapping[str, Any]) -> str:
    place = fault["loc"][:-1] if fault["type"] == "extra_forbidden" else fault["loc"]
    return f"{'.'.join(map(str, place))}: {_FAULTS.get(fault['type'], fault['msg'])}"


def signed_in(found: object, words: Words) -> User:
    """Who the host's user dependency says is asking. Nobody is a 401."""
    if found is True or not isinstance(found, User | str | int | uuid.UUID | None):
        raise ConfigError(f"The user dependency gave a {type(found).__name__}. Return a User or an id.")
    who = found if isinstance(found, User) else User(str(found))
    # `str(visitor.id)` for a visitor with no id would make all visitors one user, called "None".
    if found is False or who.id.strip() in ("", "None"):
        raise Problem(401, "unauthenticated", words.say("refusal.unauthenticated"))
    return who


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Problem(413, "body_too_large", f"The body is over the limit of {limit:,} bytes.")


def parse(body: bytes) -> Any:
    too_deep = Problem(400, "body_too_deep", f"The body is nested more than {MAX_DEPTH} levels deep.")
    try:
        value = json.loads(body)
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


def route_class(limit: int, notices: Notices) -> type[APIRoute]:
    """Routes that read at most `limit` bytes of JSON, and answer the library's errors themselves."""

    class BoundedRequest(Request):
        async def body(self) -> bytes:
            if not hasattr(self, "_body"):
                # A page of another site can send a form or plain text with the user's cookies, but not JSON.
                kind = self.headers.get("content-type", "").partition(";")[0].strip().lower()
                if self.method == "POST" and kind != "application/json":
                    raise Problem(415, "not_json", "Send the body with Content-Type: application/json.")
                declared = self.headers.get("content-length", "")
                check_size(int(declared) if declared.isdecimal() else 0, limit)
                body = bytearray()
                async for chunk in self.stream():
                    body += chunk
                    check_size(len(body), limit)
                self._body = bytes(body)
            return self._body

        async def json(self) -> Any:
            return parse(await self.body())

    class ChatRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def handler(request: Request) -> Response:
                request.scope[WORDS] = notices.words(None)
                try:
                    response = await handle(BoundedRequest(request.scope, request.receive))
                except Exception as error:
                    if (problem := as_problem(error, request.scope[WORDS])) is None:
                        raise
                    response = JSONResponse(problem.body, problem.status_code, problem.headers)
                response.headers["Cache-Control"] = "no-store"
                return response

            return handler

    return ChatRoute
