"""The routes."""

from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ag_ui.core import RunAgentInput
from fastapi import APIRouter, Depends, Query, Request, Response, WebSocket
from pydantic import BaseModel

from toolaware import ConfigError, Event, ToolAwarePipeline, UnknownTurn, User
from toolaware.dto import Approval
from toolaware.dto.attachments import MAX_ATTACHMENT_BYTES
from toolaware.errors import Undecryptable
from toolaware.integrations.ai_sdk.own_history import ChatHistory, OwnChat
from toolaware.integrations.ai_sdk.request import UIRequest
from toolaware.integrations.fastapi import answers, bodies, own_chats, protocols, retries
from toolaware.integrations.fastapi.answers import json_response, turn_response
from toolaware.integrations.fastapi.bodies import ChatRequest
from toolaware.integrations.fastapi.edge import WORDS, BoundedRequest, route_class, signed_in
from toolaware.integrations.fastapi.offer import Narrowing, Offer, PerRequest
from toolaware.integrations.fastapi.problems import admitted, answer_taken
from toolaware.integrations.fastapi.retries import KeyHeader
from toolaware.integrations.fastapi.sign_in import add_sign_in
from toolaware.integrations.fastapi.socket import Socket
from toolaware.integrations.fastapi.streaming import EventStream, first_events, while_connected
from toolaware.integrations.fastapi.uploads import EACH, Room
from toolaware.integrations.front_ends import File
from toolaware.integrations.json_pieces import aside

POLLED_MESSAGES = 100
MAX_BODY_BYTES = 1_048_576
THREAD_FACTOR = 8  # AG-UI and useChat send the whole thread with every request
# Spelt out, since FastAPI would give a stream's refusals the stream's media type.
_REFUSED = {
    "description": "Refused; `error.code` names the cause.",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/ChatError"}}},
}


def chat_router(
    pipeline: ToolAwarePipeline,
    *,
    user: Callable[..., Any],
    deps: Callable[..., Any] | None = None,
    agents: Narrowing | None = None,
    models: Narrowing | None = None,
    documents: Callable[..., Any] | None = None,
    prefix: str = "/api/chat",
    origins: Collection[str] = (),
    max_body_bytes: int | None = None,
    max_attachment_bytes: int | None = None,
    output: type[BaseModel] | Callable[..., Any] | None = None,
    per_request: PerRequest | None = None,
    use_chat_history: ChatHistory | Callable[..., Any] | None = None,
) -> APIRouter:
    """Routes for `app.include_router`, behind your own login. The module's description has their formats.

    Args:
        pipeline: What runs the turns. It stays yours to close.
        user: A FastAPI dependency that gives a `User` or an id. `None` or an empty id is a 401. To answer in
            the browser's language, return `User(id, locale=request.headers.get("accept-language"))`.
        deps: A dependency whose value reaches tools as `ctx.deps`. It stays open until the turn ends. A
            background turn outlives its request, so it gets those of the pipeline's `deps_factory`.
        agents: `fn(user)`, sync or async, which gives the ids in the pipeline's `agents=` that this user may
            pick. By default, all.
        models: The same for the pipeline's `models=`.
        documents: The retrieval function that each turn gets as `documents=`.
        prefix: The start of every path.
        origins: Other sites whose pages may open the WebSocket, such as `["https://app.example.com"]`.
        max_body_bytes: The largest body or frame; 1 MiB by default. `useChat` and AG-UI send the whole thread,
            and get 8 times this. If you pass it alone, files count towards it.
        max_attachment_bytes: Room for one message's files on top of that. The default and the most is 20 MB,
            and 0 refuses all files.
        output: The pydantic class of each typed answer, or a dependency that gives one or `None`.
        per_request: `fn(user, request)`, sync or async, which returns `{"llm": ..., "instructions": ...}`, a
            part of that, or `None`. It serves every route that starts or continues a turn.

            `llm` is a spec, a name in the pipeline's `models=`, or a model object, which can hold a tenant's
            key. Keep one object for each key, so that its connections are reused. No key is stored, so an
            approval asks for the model again, on any worker. A durable engine's worker has no request: for its
            turns give a spec or a name. A client that also sends a `model_id` gets `unknown_model`.

            `instructions` follow the agent's, and hold for that turn to its end. They are trusted, so put no
            text from the browser in them.

            When somebody with a role answers another user's turn, it is called with `User(id)` of that user,
            and with `None` for the request. If it then gives no model, the turn keeps the one it began with.
        use_chat_history: Your own store of `useChat` chats, as a `ChatHistory`, or a dependency that gives one.
            The `/ai-sdk/` routes then read and add to it, and keep no conversation in the pipeline's store.
            The browser's copy is still never read. Approvals, typed answers, retries, edits and `regenerate()`
            work as before; the outcome of a request that was answered elsewhere is added at the chat's next
            request. Paused turns stay in the pipeline's store. The other routes are not affected.
    """
    if not (per_request is None or callable(per_request)):
        raise ConfigError("per_request takes a function of (user, request).")
    if not callable(user) or not all(each is None or callable(each) for each in (deps, output)):
        raise ConfigError(
            "user=, deps= and output= take a dependency itself. Pass user=current_user, with no Depends()."
        )
    notices, room = pipeline.notices, _room(max_body_bytes, max_attachment_bytes)
    file_bytes = MAX_ATTACHMENT_BYTES if max_attachment_bytes is None else max_attachment_bytes
    offer = Offer(pipeline, agents, models, documents, file_bytes, per_request)
    router = APIRouter(
        prefix=prefix.rstrip("/"),
        tags=["chat"],
        route_class=route_class(Room(room.other), notices),
        responses={status: {**_REFUSED, "model": bodies.ChatError} for status in ("4XX", 503)},
    )
    as_turn: dict[str, Any] = {"response_model": bodies.ChatResponse}
    as_events: dict[str, Any] = {"response_class": EventStream, "responses": {"4XX": _REFUSED, 503: _REFUSED}}
    host_user, host_deps, host_output = Depends(user), Depends(deps or _nothing), Depends(_giving(output))
    host_history = Depends(_giving(use_chat_history))

    async def identify(request: Request, found: Any = host_user) -> User:
        who = signed_in(found, request.scope[WORDS])
        request.scope[WORDS] = notices.words(who.locale)
        if isinstance(request, BoundedRequest):
            await request.read_files()
        return who

    me = Depends(identify)
    add_sign_in(router, offer, me, host_deps)

    async def options(request: Request, body: ChatRequest, who: User, header: str | None) -> dict[str, Any]:
        key = retries.one_key(header, body.idempotency_key)
        files = [File(each.data, each.media_type, each.name) for each in body.attachments]
        named = body.conversation_id
        conversation_id = retries.new_conversation(who, key) if named is None else named
        turn_checks = named is not None and key is None  # a retry reads no conversation
        keywords = await offer.options(
            request, who, conversation_id, files, body.agent_id, body.model_id, named is None, turn_checks
        )
        if key is not None:
            keywords["correlation_id"] = await retries.turn_of_key(pipeline, who, key)
        return keywords

    async def streamed(request: Request, events: AsyncGenerator[Event]) -> Response:
        return EventStream(await first_events(request, events), events)

    async def chat(
        request: Request,
        body: ChatRequest,
        key: KeyHeader = None,
        who: User = me,
        deps: Any = host_deps,
        output: Any = host_output,
    ) -> Response:
        """Run one turn, or with `background` start one."""
        keywords = await options(request, body, who, key) | {"output": output}
        if body.background:
            turn = await offer.submit(body.message, keywords)
        else:
            turn = await while_connected(request.receive, pipeline.run(body.message, deps=deps, **keywords))
        return await turn_response(
            await retries.as_said(pipeline, who, admitted(turn)), 202 if turn.status == "pending" else 200
        )

    async def stream(
        request: Request,
        body: ChatRequest,
        key: KeyHeader = None,
        who: User = me,
        deps: Any = host_deps,
        output: Any = host_output,
    ) -> Response:
        """Run one turn as server-sent events, with `done` last."""
        keywords = await options(request, body, who, key) | {"output": output}
        if body.background:
            turn = await offer.submit(body.message, keywords)
            return EventStream([], pipeline.watch(turn.correlation_id, user=who))
        events = pipeline.stream(body.message, deps=deps, **keywords)
        return await streamed(request, retries.events_as_said(pipeline, who, events))

    def post(path: str, endpoint: Callable[..., Any], room: Room, **about: Any) -> None:
        with_files = route_class(room, notices)
        router.add_api_route(path, endpoint, methods=["POST"], route_class_override=with_files, **about)

    post("/", chat, room, **as_turn, responses={202: {"model": bodies.ChatResponse}})
    post("/stream/", stream, room, **as_events)

    @router.get("/poll/{conversation_id}/", **as_turn)
    async def poll(conversation_id: str, after: int = Query(0, ge=0, lt=2**31), who: User = me) -> Response:
        """The conversation's latest turn, and its latest messages whose `seq` is above `after`."""
        turn = None
        if last_turn := (await pipeline.conversations.get(conversation_id, user=who)).last_turn:
            with suppress(UnknownTurn, Undecryptable):  # its result has expired, or its key is gone
                turn = await pipeline.poll(last_turn, user=who)
        # Read second: a turn stores its messages before it is seen to end.
        messages_of = partial(pipeline.conversations.messages, conversation_id, user=who)
        # The last, even if it was seen.
        stored = await messages_of(after=max(after - 1, 0), last=POLLED_MESSAGES)
        if after > 1 and not stored:
            stored = await messages_of(last=1)
        # A result with no messages was rebuilt from the audit, and has less than the conversation.
        is_last = turn and (
            not stored or (turn.messages and stored[-1].correlation_id == turn.correlation_id)
        )
        is_later = turn and stored and turn.context and turn.context.now > stored[-1].at  # and was not saved
        is_current = turn and (turn.status == "pending" or is_last or is_later)

        def read() -> dict[str, Any]:
            body = answers.turn_body(turn) if turn and is_current else answers.last_reply_body(stored)
            messages = [answers.stored_body(message) for message in stored if message.seq > after]
            return body | {"conversation_id": conversation_id, "messages": messages}

        is_light = answers.is_light(stored) and (turn is None or answers.is_light(turn))
        return await json_response(await aside(is_light, read))

    @router.get("/events/{correlation_id}/", **as_events)
    async def events(correlation_id: str, who: User = me) -> Response:
        """A background turn's events from its start. Leaving does not cancel it."""
        await pipeline.poll(correlation_id, user=who)
        return EventStream([], pipeline.watch(correlation_id, user=who))

    @router.get("/approvals/", response_model=list[Approval])
    async def list_approvals(who: User = me) -> Response:
        """This user's paused turns, the latest first, and then others' that wait for one of their roles."""
        found = await pipeline.approvals(who)
        return await json_response(
            await aside(not found, lambda: [each.model_dump(mode="json") for each in found])
        )

    @router.post("/approve/", **as_turn)
    async def approve(
        request: Request, body: bodies.ApproveRequest, who: User = me, deps: Any = host_deps
    ) -> Response:
        """Continue a paused turn."""
        llm = await offer.llm_to_resume(request, who, body.correlation_id)
        resumed = pipeline.resume(body.correlation_id, user=who, deps=deps, llm=llm, **body.answer())
        return await turn_response(answer_taken(await while_connected(request.receive, resumed)))

    @router.post("/approve/stream/", **as_events)
    async def approve_stream(
        request: Request, body: bodies.ApproveRequest, who: User = me, deps: Any = host_deps
    ) -> Response:
        """Continue a paused turn as server-sent events."""
        llm = await offer.llm_to_resume(request, who, body.correlation_id)
        resumed = pipeline.resume_stream(body.correlation_id, user=who, deps=deps, llm=llm, **body.answer())
        return await streamed(request, resumed)

    @router.post("/cancel/", **as_turn)
    async def cancel(body: bodies.TurnRequest, who: User = me) -> Response:
        """Stop a turn. A write that has begun finishes."""
        return await turn_response(await pipeline.cancel(body.correlation_id, user=who))

    @router.post("/feedback/", status_code=204)
    async def feedback(body: bodies.FeedbackRequest, who: User = me) -> None:
        """Rate a turn."""
        await pipeline.records.rate(body.correlation_id, body.rating, user=who, comment=body.comment)

    @router.get("/tools/", response_model_exclude_none=True)
    async def list_tools(
        agent_id: str | None = None, who: User = me, deps: Any = host_deps
    ) -> list[bodies.ToolListing]:
        """The tools that this user may call."""
        await offer.check_agent(agent_id, who)
        tools = await pipeline.tools_for(who, agent=agent_id, deps=deps)
        return [
            bodies.ToolListing(id=t.name, description=t.description, read_only=t.read_only, title=t.title)
            for t in tools
        ]

    @router.get("/agents/")
    async def list_agents(who: User = me) -> list[bodies.Listing]:
        """The values of `agent_id` that this user may send."""
        return [bodies.Listing(id=each) for each in await offer.agents(who)]

    @router.get("/models/")
    async def list_models(request: Request, who: User = me) -> list[bodies.Listing]:
        """The values of `model_id` that this user may send."""
        if await offer.llm(request, who) is not None:
            return []
        return [bodies.Listing(id=each) for each in await offer.models(who)]

    @router.websocket("/ws/")
    async def socket(websocket: WebSocket) -> None:
        await Socket(websocket, room.other).serve([origins] if isinstance(origins, str) else origins)

    async def ag_ui(
        request: Request,
        body: RunAgentInput,
        key: KeyHeader = None,
        who: User = me,
        deps: Any = host_deps,
        output: Any = host_output,
    ) -> Response:
        """One run of the AG-UI protocol."""
        return await protocols.ag_ui(offer, request, body, key, who, deps, output)

    async def ai_sdk(
        request: Request,
        body: UIRequest,
        key: KeyHeader = None,
        who: User = me,
        deps: Any = host_deps,
        output: Any = host_output,
        history: Any = host_history,
    ) -> Response:
        """One request of the Vercel AI SDK's `useChat`, answered as a UI message stream."""
        if use_chat_history is not None:
            chat = OwnChat(pipeline, history, who, body.id)
            return await own_chats.ai_sdk(offer, chat, request, body, key, who, deps, output)
        return await protocols.ai_sdk(offer, request, body, key, who, deps, output)

    thread = replace(room, other=room.other * THREAD_FACTOR, messages=THREAD_FACTOR)
    in_content = ("messages", EACH, "content", EACH, "source", "value")
    post("/ag-ui/", ag_ui, replace(thread, path=in_content), **as_events)
    post("/ai-sdk/", ai_sdk, replace(thread, path=("messages", EACH, "parts", EACH, "url")), **as_events)

    @router.get("/ai-sdk/{chat_id}/", response_model=list[dict[str, Any]])
    async def ai_sdk_messages(chat_id: str, who: User = me, history: Any = host_history) -> Response:
        """A chat's latest stored messages, as `useChat` takes them."""
        if use_chat_history is not None:
            chat = OwnChat(pipeline, history, who, chat_id)
            return await own_chats.messages(pipeline, chat, who, POLLED_MESSAGES)
        return await protocols.ai_sdk_messages(pipeline, chat_id, who, POLLED_MESSAGES)

    @router.get("/ai-sdk/{chat_id}/stream", status_code=204)
    async def ai_sdk_resume(chat_id: str, who: User = me) -> None:
        """What `resume: true` asks for. A turn ends with its connection, so there is never a stream to take up."""

    return router


def _room(body: int | None, files: int | None) -> Room:
    """A host that names only `max_body_bytes` means the whole body, files and all."""
    if files is not None and not (type(files) is int and 0 <= files <= MAX_ATTACHMENT_BYTES):
        raise ConfigError(f"max_attachment_bytes takes a number from 0 to {MAX_ATTACHMENT_BYTES:,}.")
    if files is None:
        files = MAX_ATTACHMENT_BYTES if body is None else 0
    return Room(MAX_BODY_BYTES if body is None else body, files, ("attachments", EACH, "data"))


def _giving(given: Any) -> Any:
    """A value as a dependency, unless it is one."""

    async def fixed() -> Any:
        return given

    is_value = not callable(given) or (isinstance(given, type) and issubclass(given, BaseModel))
    return fixed if is_value else given


async def _nothing() -> None:
    return None
