"""The requests of `useChat`, where the host keeps the history."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from fastapi import Request, Response

from toolaware import Event, StoreUnavailable, ToolAwarePipeline, TurnResult, UnknownTurn, User
from toolaware.errors import Undecryptable
from toolaware.integrations.ai_sdk.own_history import OwnChat
from toolaware.integrations.ai_sdk.request import Answered, UIRequest, read
from toolaware.integrations.ai_sdk.stream import HEADERS, LAST_LINE, Stream
from toolaware.integrations.fastapi import protocols, retries
from toolaware.integrations.fastapi.offer import Offer
from toolaware.integrations.json_pieces import aside
from toolaware.notices import approves


async def ai_sdk(
    offer: Offer,
    chat: OwnChat,
    request: Request,
    body: UIRequest,
    key: str | None,
    who: User,
    deps: Any,
    output: Any,
) -> Response:
    pipeline, asked = offer.pipeline, read(body, who, is_stored=False)
    await chat.open()
    if isinstance(asked, Answered):
        events = _kept(pipeline, chat, who, await protocols.resumed(offer, request, asked, who, deps))
        stream = Stream(verdicts=asked.verdicts)
        return await protocols.streamed(request, events, stream, headers=HEADERS, last_line=LAST_LINE)
    keywords = await offer.options(request, who, None, asked.files, **asked.choices)
    name = await retries.unrefused(pipeline, who, partial(asked.correlation_id, key or asked.text))
    items, gone, paused = chat.items, list[str](), None
    stored = await aside(False, chat.stored) if asked.is_repeated else []
    is_there = any(map(asked.is_stored_as, stored))
    if is_there and not (key and await protocols.exists(pipeline, name, who)):
        keep = await protocols.end_of_what_stays(pipeline, stored, asked, who, keywords["agent"], deps)
        keep = max(keep, chat.last_fixed())
        items, gone = items[:keep], [message.id for message in stored if message.seq > keep]
        paused = protocols.paused_for_its_user(stored)
        if approves(asked.text):  # it would be taken for an answer to the request that it replaces
            await _end(pipeline, paused, who)
    if key is None and (is_there or (asked.is_repeated and not approves(asked.text))):
        name = asked.correlation_id(uuid.uuid4().hex)
    keywords["history"] = [*keywords["history"], *items]
    events = pipeline.stream(asked.text, deps=deps, output=output, correlation_id=name, **keywords)
    events = _kept(pipeline, chat, who, events, name, gone, paused)
    return await protocols.streamed(request, events, Stream(name), headers=HEADERS, last_line=LAST_LINE)


async def messages(pipeline: ToolAwarePipeline, chat: OwnChat, who: User, last: int) -> Response:
    await chat.open()
    stored = await aside(False, chat.stored, len(chat.items) - last)
    return await protocols.as_ui_messages(pipeline, stored, who)


async def _kept(
    pipeline: ToolAwarePipeline,
    chat: OwnChat,
    who: User,
    events: AsyncGenerator[Event],
    said_as: str | None = None,
    instead_of: Sequence[str] = (),
    replaces: str | None = None,
) -> AsyncGenerator[Event]:
    """The turn's events. The host has its messages before the client hears of its end, and also if that leaves."""

    async def keep(turn: TurnResult | None) -> None:
        if turn is None and correlation_id:
            with suppress(UnknownTurn, StoreUnavailable):
                turn = await pipeline.poll(correlation_id, user=who)
        if turn and turn.messages:
            await chat.keep(turn, said_as, instead_of)
            if turn.correlation_id != replaces:
                await _end(pipeline, replaces, who)

    correlation_id, done = said_as, None
    try:
        async with aclosing(events):
            async for event in events:
                correlation_id = event.correlation_id
                if event.result:
                    done = event
                else:
                    yield event
    finally:
        await asyncio.shield(keep(done.result if done else None))
    if done:
        yield done


async def _end(pipeline: ToolAwarePipeline, paused: str | None, who: User) -> None:
    if paused:
        with suppress(UnknownTurn, Undecryptable, StoreUnavailable):
            await pipeline.cancel(paused, user=who)
