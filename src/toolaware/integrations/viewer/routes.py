"""The page, its data, and who may read them."""

import json
import re
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import AwareDatetime, BaseModel, Field

from toolaware import AuditEvent, ConfigError, ToolAwarePipeline, UnknownTurn, User
from toolaware.dto import Status
from toolaware.integrations.fastapi import chat_router
from toolaware.integrations.fastapi.edge import WORDS, route_class, signed_in
from toolaware.integrations.fastapi.problems import Problem
from toolaware.integrations.fastapi.uploads import Room
from toolaware.integrations.viewer.causes import asked, causes, earlier_turns
from toolaware.integrations.viewer.chats import chats_router
from toolaware.integrations.viewer.waterfall import waterfall

MIN_TOKEN_CHARS = 16
PAGE_TURNS = 50
# Spelt out, since some systems' registries call a script text/plain, and a browser then refuses it.
_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml", "txt": "text/plain"}
_HEADERS = {
    # With Trusted Types and no policy, the browser itself refuses to turn any string into markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}

_Time = Annotated[
    AwareDatetime, Field(gt=datetime(1900, 1, 1, tzinfo=UTC), lt=datetime(9999, 1, 1, tzinfo=UTC))
]


class _Search(BaseModel):
    user: str | None = Field(default=None, max_length=1000)
    tool: str | None = Field(default=None, max_length=1000)
    conversation_id: str | None = Field(default=None, max_length=1000)
    status: Status | None = None
    since: _Time | None = None
    until: _Time | None = None
    cursor: str | None = Field(default=None, max_length=1000)


def viewer_app(
    pipeline: ToolAwarePipeline, *, token: str, user: User | str = "viewer", chat: bool = True
) -> FastAPI:
    """The whole page with no login, at `/#token=TOKEN`. This is what `toolaware serve` runs.

    Args:
        pipeline: It stays the caller's to close. The chat passes no `deps` to its tools.
        token: 16 or more letters, digits or `._~+/=-`. Whoever has it reads every user's turns, and runs tools
            as `user`. It stands in the fragment, which reaches no log or referrer.
        user: Who chats.
        chat: `False` for the inspector alone, which needs no model.
    """
    # These characters pass unchanged through an address and a header.
    if not isinstance(token, str) or not re.fullmatch(rf"[A-Za-z0-9._~+/=-]{{{MIN_TOKEN_CHARS},}}", token):
        raise ConfigError(
            f"The viewer's token must be {MIN_TOKEN_CHARS} or more letters, digits or ._~+/=- characters. "
            "Make one with secrets.token_urlsafe()."
        )
    try:
        speaker = signed_in(user, pipeline.notices.words(None))
    except (Problem, ConfigError):
        raise ConfigError("The viewer's chat needs a user. Pass a User or an id, such as 'viewer'.") from None

    async def operator(request: Request) -> None:
        given = request.headers.get("authorization", "")
        if not secrets.compare_digest(given.encode(), f"Bearer {token}".encode()):
            raise Problem(401, "unauthenticated", "Send the token in the header Authorization: Bearer TOKEN.")

    async def chatter(request: Request) -> User:
        await operator(request)
        return speaker

    app = FastAPI(openapi_url=None)
    app.include_router(
        _inspector(pipeline, operator, "", "chat" if chat else "token", speaker if chat else None)
    )
    if chat:
        app.get("/api/chat/sign-in/{issuer}", include_in_schema=False)(_to_the_page)
        app.include_router(chats_router(pipeline, operator, speaker))
        app.include_router(chat_router(pipeline, user=chatter))
    return app


def inspector_router(
    pipeline: ToolAwarePipeline, *, user: Callable[..., Any], prefix: str = "/inspector"
) -> APIRouter:
    """The inspector, for `app.include_router`. People see only their own turns, unless they are auditors.

    `user` is a FastAPI dependency that gives a `User` or an id; `None` or an empty id is a 401.
    """
    if not callable(user):
        raise ConfigError("user= takes a dependency itself. Pass user=current_user, with no Depends().")
    host_user = Depends(user)

    async def identify(request: Request, found: Any = host_user) -> User:
        return signed_in(found, request.scope[WORDS])

    return _inspector(pipeline, identify, prefix.rstrip("/"), "host")


def _inspector(
    pipeline: ToolAwarePipeline,
    viewer: Callable[..., Any],
    prefix: str,
    mode: Literal["chat", "token", "host"],
    speaker: User | None = None,
) -> APIRouter:
    """`viewer` is a dependency that refuses, or gives what `records` takes as `viewer=`. `speaker` has a chat."""
    router = APIRouter(
        prefix=prefix, route_class=route_class(Room(0), pipeline.notices), include_in_schema=False
    )
    assets = _read(files(__package__) / "static")
    html, me = assets.pop("index.html").replace(b"{mode}", mode.encode()), Depends(viewer)

    @router.get("/")
    async def page() -> Response:
        return Response(html, headers=_HEADERS, media_type="text/html")

    @router.get("/static/{name:path}")
    async def asset(name: str) -> Response:
        if name not in assets:
            raise Problem(404, "unknown_file", "There is no such file.")
        return Response(assets[name], headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])

    @router.get("/api/turns/")
    async def turns(search: Annotated[_Search, Query()], who: User | None = me) -> Response:
        try:
            found = await pipeline.records.find(limit=PAGE_TURNS, viewer=who, **dict(search))
        except ValueError as error:
            raise Problem(422, "invalid_request", str(error)) from None
        rows = [turn.model_dump(mode="json") for turn in found.turns]
        return _json({"turns": rows, "cursor": found.cursor})

    @router.get("/api/turn/")  # an id may hold slashes and dots, which a path would lose
    async def turn(correlation_id: str, who: User | None = me) -> Response:
        if not (events := await pipeline.audit(correlation_id, viewer=who)):
            raise UnknownTurn
        record = [event.model_dump(mode="json") for event in events]
        spans, why = list(map(vars, waterfall(events))), [cause._asdict() for cause in causes(events)]
        earlier = [e for other in earlier_turns(events) for e in await pipeline.audit(other, viewer=who)]
        body = {"events": record, "spans": spans, "causes": why, "asked": asked(events, earlier)}
        return _json(body | {"chat": _chat_of(events, speaker)})

    return router


async def _to_the_page(request: Request) -> Response:
    """A browser that comes back from a sign-in sends no token. The page has it, and posts this address."""
    return RedirectResponse(f"../../../#{urlencode({'signed_in': request.url})}", 303, _HEADERS)


def _read(folder: Traversable, prefix: str = "") -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    for each in folder.iterdir():
        name = prefix + each.name
        found |= _read(each, f"{name}/") if each.is_dir() else {name: each.read_bytes()}
    return found


def _chat_of(events: list[AuditEvent], speaker: User | None) -> str | None:
    """The chat in which the page's user can see this turn. One that waits with no conversation is its own."""
    first = events[0]
    if speaker is None or first.user_id != speaker.id:
        return None
    waits = not any(event.kind == "turn_finished" for event in events)
    return first.data.get("conversation_id") or (first.correlation_id if waits else None)


def _json(content: Any) -> Response:
    """In ASCII, since a record may hold a lone surrogate, which UTF-8 cannot."""
    return Response(json.dumps(content), headers=_HEADERS, media_type="application/json")
