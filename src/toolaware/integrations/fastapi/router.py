"""The routes."""

import inspect
import uuid
from collections.abc import AsyncGenerator, Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

from ag_ui.core import RunAgentInput
from fastapi import APIRouter, Depends, Query, Request, Response, WebSocket
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from toolaware import (
    ConfigError,
    Event,
    StoreUnavailable,
    ToolAwarePipeline,
    TurnResult,
    UnknownConversation,
    UnknownTurn,
    User,
)
from toolaware.dto import Approval
from toolaware.errors import Undecryptable
from toolaware.integrations.ag_ui import InvalidRun, Run
from toolaware.integrations.fastapi import bodies
from toolaware.integrations.fastapi.bodies import ChatRequest, admitted, edit_taken, turn_body
from toolaware.integrations.fastapi.edge import WORDS, Problem, route_class, signed_in
from toolaware.integrations.fastapi.socket import Socket
from toolaware.integrations.fastapi.streaming import EventStream, first_events, while_connected

Narrowing = Callable[[User], Any]

POLLED_MESSAGES = 100
AG_UI_BODY_FACTOR = 8  # its clients send the whole thread with every run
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
    max_body_bytes: int = 1_048_576,
) -> APIRouter:
    """Routes for `app.include_router`. docs/http.md lists them.

    `user` is a FastAPI dependency that gives a `User` or an id; `None` or an empty id is a 401. `deps` is one
    whose value reaches tools. `agents(user)` and `models(user)`, sync or async, give the ids in the pipeline's
    lists that this user may pick. `origins` are the other sites whose pages may open the WebSocket.
    """
    if not callable(user) or not (deps is None or callable(deps)):
        raise ConfigError(
            "user= and deps= take a dependency itself. Pass user=current_user, with no Depends()."
        )
    notices = pipeline.notices
    router = APIRouter(
        prefix=prefix.rstrip("/"),
        tags=["chat"],
        route_class=route_class(max_body_bytes, notices),
        responses={status: {**_REFUSED, "model": bodies.ChatError} for status in ("4XX", 503)},
    )
    as_turn: dict[str, Any] = {"response_model": bodies.ChatResponse}
    as_events: dict[str, Any] = {"response_class": EventStream, "responses": {"4XX": _REFUSED, 503: _REFUSED}}
    host_user, host_deps = Depends(user), Depends(deps or _nothing)

    async def identify(request: Request, found: Any = host_user) -> User:
        who = signed_in(found, request.scope[WORDS])
        request.scope[WORDS] = notices.words(who.locale)
        return who

    me = Depends(identify)

    async def agents_of(who: User) -> list[str]:
        return await _narrow((agent.id for agent in pipeline.agents.values() if agent.active), agents, who)

    async def check_agent(agent_id: str | None, who: User) -> None:
        if agent_id is not None and agent_id not in await agents_of(who):
            raise Problem(404, "unknown_agent", notices.words(who.locale).say("refusal.unknown_agent"))

    async def options(body: ChatRequest, who: User, may_be_new: bool = False) -> dict[str, Any]:
        """The keywords of the turn, once every id in the request is known to be this user's to name."""
        await check_agent(body.agent_id, who)
        model = body.model_id
        if body.conversation_id is not None:
            # With the store down the turn still answers, and it checks the owner again itself.
            with suppress(StoreUnavailable, *[UnknownConversation] * may_be_new):
                kept = (await pipeline.conversations.get(body.conversation_id, user=who)).model
                model = kept if model is None and kept in pipeline.models else model
        if model is not None and model not in await _narrow(pipeline.models, models, who):
            raise Problem(404, "unknown_model", notices.words(who.locale).say("refusal.unknown_model"))
        return {
            "user": who,
            "conversation_id": str(uuid.uuid4()) if body.conversation_id is None else body.conversation_id,
            "agent": body.agent_id,
            "llm": body.model_id,
            "documents": documents,
        }

    async def submit(message: str, keywords: dict[str, Any]) -> TurnResult:
        """The request's deps end with it, so the turn gets those of the pipeline's `deps_factory`."""
        correlation_id = await pipeline.submit(message, **keywords)
        try:
            return admitted(await pipeline.poll(correlation_id, user=keywords["user"]))
        except StoreUnavailable:  # it has started, and a 503 would have the client start it again
            ids = {"correlation_id": correlation_id, "conversation_id": keywords["conversation_id"]}
            return TurnResult.model_validate({**ids, "status": "pending"})

    async def streamed(request: Request, events: AsyncGenerator[Event]) -> Response:
        return EventStream(await first_events(request, events), events)

    @router.post("/", **as_turn, responses={202: {"model": bodies.ChatResponse}})
    async def chat(request: Request, body: ChatRequest, who: User = me, deps: Any = host_deps) -> Response:
        """Run one turn, or with `background` start one."""
        keywords = await options(body, who)
        if body.background:
            turn = await submit(body.message, keywords)
        else:
            turn = await while_connected(request.receive, pipeline.run(body.message, deps=deps, **keywords))
        return JSONResponse(turn_body(admitted(turn)), 202 if turn.status == "pending" else 200)

    @router.post("/stream/", **as_events)
    async def stream(request: Request, body: ChatRequest, who: User = me, deps: Any = host_deps) -> Response:
        """Run one turn as server-sent events, with `done` last."""
        keywords = await options(body, who)
        if body.background:
            turn = await submit(body.message, keywords)
            return EventStream([], pipeline.watch(turn.correlation_id, user=who))
        return await streamed(request, pipeline.stream(body.message, deps=deps, **keywords))

    @router.get("/poll/{conversation_id}/", **as_turn)
    async def poll(conversation_id: str, after: int = Query(0, ge=0, lt=2**31), who: User = me) -> Response:
        """The conversation's latest turn, and its latest messages whose `seq` is above `after`."""
        turn = None
        if last_turn := (await pipeline.conversations.get(conversation_id, user=who)).last_turn:
            with suppress(UnknownTurn, Undecryptable):  # its result has expired, or its key is gone
                turn = await pipeline.poll(last_turn, user=who)
        # Read second: a turn stores its messages before it is seen to end.
        stored = await pipeline.conversations.messages(conversation_id, user=who, last=POLLED_MESSAGES)
        messages = [bodies.stored_body(message) for message in stored if message.seq > after]
        is_last = turn and (not stored or stored[-1].correlation_id == turn.correlation_id)
        is_later = turn and stored and turn.context and turn.context.now > stored[-1].at  # and was not saved
        is_current = turn and (turn.status == "pending" or is_last or is_later)
        body = turn_body(turn) if turn and is_current else bodies.last_reply_body(stored)
        return JSONResponse(body | {"conversation_id": conversation_id, "messages": messages})

    @router.get("/events/{correlation_id}/", **as_events)
    async def events(correlation_id: str, who: User = me) -> Response:
        """A background turn's events from its start. Leaving does not cancel it."""
        await pipeline.poll(correlation_id, user=who)
        return EventStream([], pipeline.watch(correlation_id, user=who))

    @router.get("/approvals/")
    async def list_approvals(who: User = me) -> list[Approval]:
        """This user's paused turns, the latest first."""
        return await pipeline.approvals(who)

    @router.post("/approve/", **as_turn)
    async def approve(
        request: Request, body: bodies.ApproveRequest, who: User = me, deps: Any = host_deps
    ) -> Response:
        """Continue a paused turn."""
        resumed = pipeline.resume(body.correlation_id, user=who, deps=deps, **body.answer())
        return JSONResponse(turn_body(edit_taken(await while_connected(request.receive, resumed))))

    @router.post("/approve/stream/", **as_events)
    async def approve_stream(
        request: Request, body: bodies.ApproveRequest, who: User = me, deps: Any = host_deps
    ) -> Response:
        """Continue a paused turn as server-sent events."""
        resumed = pipeline.resume_stream(body.correlation_id, user=who, deps=deps, **body.answer())
        return await streamed(request, resumed)

    @router.post("/cancel/", **as_turn)
    async def cancel(body: bodies.TurnRequest, who: User = me) -> Response:
        """Stop a turn. A write that has begun finishes."""
        return JSONResponse(turn_body(await pipeline.cancel(body.correlation_id, user=who)))

    @router.post("/feedback/", status_code=204)
    async def feedback(body: bodies.FeedbackRequest, who: User = me) -> None:
        """Rate a turn."""
        await pipeline.records.rate(body.correlation_id, body.rating, user=who, comment=body.comment)

    @router.get("/tools/", response_model_exclude_none=True)
    async def list_tools(
        agent_id: str | None = None, who: User = me, deps: Any = host_deps
    ) -> list[bodies.ToolListing]:
        """The tools that this user may call."""
        await check_agent(agent_id, who)
        tools = await pipeline.tools_for(who, agent=agent_id, deps=deps)
        return [
            bodies.ToolListing(id=t.name, description=t.description, read_only=t.read_only, title=t.title)
            for t in tools
        ]

    @router.get("/agents/")
    async def list_agents(who: User = me) -> list[bodies.Listing]:
        """The values of `agent_id` that this user may send."""
        return [bodies.Listing(id=each) for each in await agents_of(who)]

    @router.get("/models/")
    async def list_models(who: User = me) -> list[bodies.Listing]:
        """The values of `model_id` that this user may send."""
        return [bodies.Listing(id=each) for each in await _narrow(pipeline.models, models, who)]

    @router.websocket("/ws/")
    async def socket(websocket: WebSocket) -> None:
        await Socket(websocket, max_body_bytes).serve([origins] if isinstance(origins, str) else origins)

    async def ag_ui(request: Request, body: RunAgentInput, who: User = me, deps: Any = host_deps) -> Response:
        """One run of the AG-UI protocol."""
        try:
            run = Run(body, who)
            if run.replaced:
                run.edit_from((await pipeline.poll(run.paused or "", user=who)).public()["pending"])
        except InvalidRun as error:
            raise Problem(422, "invalid_request", str(error)) from None
        if run.message is None:
            turn = pipeline.resume_stream(
                run.paused or "",
                user=who,
                approve=run.approved,
                edit=run.edit,
                remember=run.remember,
                deps=deps,
            )
        else:
            asked = ChatRequest(message=run.message, conversation_id=run.conversation_id, **run.choices)
            keywords = await options(asked, who, may_be_new=True)
            if run.paused and not run.is_typed_yes:
                with suppress(
                    UnknownTurn, Undecryptable
                ):  # it has lapsed, and must not hold the thread for ever
                    await pipeline.cancel(run.paused, user=who)
            turn = pipeline.stream(run.message, deps=deps, **keywords)
        head = await first_events(request, turn)
        return EventStream(head, turn, run.translate, lambda problem: run.fail(**problem.body["error"]))

    wider = route_class(max_body_bytes * AG_UI_BODY_FACTOR, notices)
    router.add_api_route("/ag-ui/", ag_ui, methods=["POST"], route_class_override=wider, **as_events)
    return router


async def _nothing() -> None:
    return None


async def _narrow(ids: Iterable[str], allowed_for: Narrowing | None, who: User) -> list[str]:
    if allowed_for is None:
        return list(ids)
    given = await run_in_threadpool(allowed_for, who)
    given = await given if inspect.isawaitable(given) else given
    allowed = {given} if isinstance(given, str) else set(map(str, given or ()))
    return [each for each in ids if each in allowed]
