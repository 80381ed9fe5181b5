"""A request that is sent again names the same turn, so the pipeline runs it once and repeats its outcome."""

import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated

from fastapi import Header

from toolaware import (
    Event,
    Message,
    StoreUnavailable,
    ToolAwarePipeline,
    TurnResult,
    UnknownConversation,
    UnknownTurn,
    User,
)
from toolaware.dto import StoredMessage
from toolaware.integrations.fastapi.bodies import MAX_KEY_CHARS
from toolaware.integrations.fastapi.problems import Problem
from toolaware.integrations.front_ends import digest

MAX_REFUSALS = 20  # of one request, after which the last one stands
_NEAR = 100  # messages from a conversation's end, among which a retried turn is looked for

KeyHeader = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=MAX_KEY_CHARS,
        description="New for each message, and the same for each retry of it.",
    ),
]


def one_key(header: str | None, field: str | None) -> str | None:
    if len({header, field} - {None}) > 1:
        raise Problem(422, "invalid_request", "Idempotency-Key and idempotency_key differ. Send only one.")
    return header or field


def new_conversation(who: User, key: str | None) -> str:
    """The id of the conversation that a request starts. A retry starts the same one."""
    if key is None:
        return str(uuid.uuid4())
    return _uuid("conversation", who.id, key)


async def turn_of_key(pipeline: ToolAwarePipeline, who: User, *key: str) -> str:
    """The id of the turn that this user's key names."""
    return await unrefused(pipeline, who, partial(_uuid, "turn", who.id, *key))


async def unrefused(pipeline: ToolAwarePipeline, who: User, id_of_attempt: Callable[[str], str]) -> str:
    """The first of a request's ids that was not refused. A refusal did nothing, so its retry is judged anew."""
    for attempt in range(MAX_REFUSALS):
        correlation_id = id_of_attempt(str(attempt))
        try:
            turn = await pipeline.poll(correlation_id, user=who)
        except (UnknownTurn, StoreUnavailable):
            return correlation_id
        if turn.status != "blocked":
            return correlation_id
    return id_of_attempt(str(MAX_REFUSALS))


async def as_said(pipeline: ToolAwarePipeline, who: User, turn: TurnResult) -> TurnResult:
    """The turn as its user first got it. Another worker rebuilds it from the audit, redacted and with no messages."""
    if turn.messages or turn.conversation_id is None:
        return turn
    if turn.status in ("blocked", "pending", "needs_approval"):
        return turn
    stored: list[StoredMessage] = []
    with suppress(UnknownConversation, StoreUnavailable):
        stored = await pipeline.conversations.messages(turn.conversation_id, user=who, last=_NEAR)
    own = [message for message in stored if message.correlation_id == turn.correlation_id]
    if not own or own[-1].status != turn.status:  # its end was not saved
        return turn
    reply = own[-1]
    asked = [message for message in own[-2:] if message.role == "user"]
    messages = [
        Message(m.role, m.content, m.untrusted, m.tool_results, m.attachments) for m in (*asked, reply)
    ]
    changes = {
        "reply": reply.content,
        "messages": messages,
        "citations": reply.citations,
        "trace": turn.trace.model_copy(update={"steps": reply.tool_results}),
        "plan": turn.plan.model_copy(update={"inputs_needed": reply.inputs_needed}),
    }
    return turn.model_copy(update=changes)


async def events_as_said(
    pipeline: ToolAwarePipeline, who: User, events: AsyncGenerator[Event]
) -> AsyncGenerator[Event]:
    """`as_said` for a stream. That of a turn which ran before is only its reply and its end."""
    async with aclosing(events):
        head = [await anext(events)]
        if head[0].type == "text":
            head.append(await anext(events))
        if len(head) == 2 and head[1].result:
            turn = await as_said(pipeline, who, head[1].result)
            head = [
                head[0].model_copy(update={"delta": turn.reply}),
                head[1].model_copy(update={"result": turn}),
            ]
        for event in head:
            yield event
        async for event in events:
            yield event


def _uuid(*names: str) -> str:
    return str(uuid.UUID(digest(*names), version=4))
