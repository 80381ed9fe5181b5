"""The chat's routes. The page shows only what `/state/` says, whatever it has sent."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, Field
from starlette.background import BackgroundTask

from toolaware import Event, StoreUnavailable, ToolAwarePipeline, UnknownConversation, User
from toolaware.dto.attachments import MAX_ATTACHMENT_BYTES
from toolaware.integrations.fastapi.answers import json_response
from toolaware.integrations.fastapi.bodies import ApproveRequest, ChatRequest, TurnRequest
from toolaware.integrations.fastapi.edge import BoundedRequest, route_class
from toolaware.integrations.fastapi.offer import Offer
from toolaware.integrations.fastapi.problems import Problem
from toolaware.integrations.fastapi.retries import turn_of_key
from toolaware.integrations.fastapi.router import MAX_BODY_BYTES
from toolaware.integrations.fastapi.uploads import EACH, Room
from toolaware.integrations.front_ends import File, waits_for_a_role
from toolaware.integrations.viewer.runs import Run, Runs
from toolaware.integrations.viewer.state import Seen, States
from toolaware.notices import approves

_Id = Annotated[str, Field(min_length=1, max_length=1000)]


class _Sent(BaseModel):
    """`key` makes a request safe to repeat. `after` is the `seq` of the last message that the page shows."""

    chat: _Id
    key: _Id
    after: int = Field(ge=0, lt=2**31)


class _Message(_Sent, ChatRequest):
    """`on_cards` is what the user has edited or declined on a request's cards. A typed yes approves only that."""

    on_cards: ApproveRequest | None = None


class _Answer(_Sent, ApproveRequest):
    pass


class _Stop(TurnRequest):
    chat: _Id


def chats_router(pipeline: ToolAwarePipeline, operator: Callable[..., Any], user: User) -> APIRouter:
    """`operator` is a dependency that refuses whoever may not chat as `user`."""
    room = Room(MAX_BODY_BYTES, MAX_ATTACHMENT_BYTES, ("attachments", EACH, "data"))
    runs, offer = Runs(pipeline, user), Offer(pipeline, None, None, None, MAX_ATTACHMENT_BYTES)
    states = States(pipeline, user, runs)

    async def admit(request: Request) -> None:
        await operator(request)
        if isinstance(request, BoundedRequest):
            await request.read_files()

    router = APIRouter(
        prefix="/api/chats",
        route_class=route_class(room, pipeline.notices),
        dependencies=[Depends(admit)],
        include_in_schema=False,
        on_shutdown=[runs.aclose],
    )

    async def start(sent: _Sent, run: Run, events: AsyncGenerator[Event]) -> Response:
        if sent.key == runs.of(sent.chat).received:
            return Response(status_code=202)
        with suppress(StoreUnavailable, UnknownConversation):
            if unseen := await pipeline.conversations.messages(sent.chat, user=user, after=sent.after):
                run.after = unseen[-1].seq
                asks_the_user = unseen[-1].pending and not waits_for_a_role(unseen[-1].pending)
                if run.said is not None and asks_the_user:  # an "ok" would approve it
                    raise Problem(409, "unseen_request", "A request has come up in this chat. Read it first.")
        task = await runs.start(sent.chat, run, events)

        async def see_out() -> None:
            with suppress(asyncio.CancelledError):  # the server is shutting down, and `aclose` comes next
                await asyncio.shield(task)

        # The server then logs the turn's crash as its own, which closes the connection.
        return Response(status_code=202, headers={"Connection": "close"}, background=BackgroundTask(see_out))

    @router.get("/")
    async def chats(offset: int = Query(0, ge=0, lt=2**31)) -> Response:
        return await json_response(await states.listed(offset))

    @router.get("/state/")
    async def state(seen: Annotated[Seen, Query()]) -> Response:
        return await json_response(await states.of(seen))

    @router.post("/message/")
    async def message(request: Request, body: _Message) -> Response:
        if body.on_cards and approves(body.message) and not body.attachments:
            resumed = pipeline.resume_stream(
                body.on_cards.correlation_id, user=user, **body.on_cards.answer()
            )
            return await start(body, Run(body.key, body.after), resumed)
        files = [File(each.data, each.media_type, each.name) for each in body.attachments]
        keywords = await offer.options(
            request, user, body.chat, files, body.agent_id, body.model_id, may_be_new=True
        )
        keywords["correlation_id"] = await turn_of_key(pipeline, user, body.chat, body.key)
        run = Run(body.key, body.after, body.message, keywords["attachments"] or [], body.agent_id)
        return await start(body, run, pipeline.stream(body.message, **keywords))

    @router.post("/answer/")
    async def answer(body: _Answer) -> Response:
        resumed = pipeline.resume_stream(body.correlation_id, user=user, **body.answer())
        return await start(body, Run(body.key, body.after), resumed)

    @router.post("/stop/", status_code=204)
    async def stop(body: _Stop) -> None:
        run = runs.of(body.chat).running or Run("", 0)
        run.stops += 1
        try:
            await pipeline.cancel(body.correlation_id, user=user)
        finally:
            run.stops -= 1

    return router
