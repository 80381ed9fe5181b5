"""The turn that a request of AG-UI or of `useChat` asks for."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from ag_ui.core import RunAgentInput
from fastapi import Request, Response

from toolaware import (
    Event,
    StoreUnavailable,
    ToolAwarePipeline,
    TurnResult,
    UnknownConversation,
    UnknownTurn,
    User,
)
from toolaware.dto import StoredMessage
from toolaware.errors import Undecryptable
from toolaware.integrations.ag_ui import Run
from toolaware.integrations.ai_sdk.parts import ui_messages
from toolaware.integrations.ai_sdk.request import PROTOCOL, Answered, Said, UIRequest, last_to_keep, read
from toolaware.integrations.ai_sdk.stream import HEADERS, LAST_LINE, Stream
from toolaware.integrations.fastapi import answers
from toolaware.integrations.fastapi.offer import Offer
from toolaware.integrations.fastapi.streaming import ECHO, EventStream, first_events
from toolaware.integrations.front_ends import conversation_of
from toolaware.integrations.json_pieces import aside, is_small
from toolaware.notices import approves

_REFUSALS = 20  # of one message, after which the last one stands
_NEAR = 20  # messages from the end, where a repeated one is looked for first


async def ag_ui(
    offer: Offer, request: Request, body: RunAgentInput, who: User, deps: Any, output: Any
) -> Response:
    pipeline, run = offer.pipeline, Run(body, who)
    if run.replaced:
        run.edit_from((await answers.published(await pipeline.poll(run.paused or "", user=who)))["pending"])
    if run.message is None:
        answer: dict[str, Any] = {"approve": run.approved, "edit": run.edit, "remember": run.remember}
        events = pipeline.resume_stream(run.paused or "", user=who, deps=deps, answers=run.answers, **answer)
    else:
        keywords = await offer.options(
            request, who, run.conversation_id, run.files, **run.choices, may_be_new=True
        )
        if run.paused and not run.is_typed_yes:
            await _give_up(pipeline, run.paused, who)
        events = pipeline.stream(run.message, deps=deps, output=output, **keywords)
    return await _streamed(request, events, run)


async def ai_sdk(
    offer: Offer, request: Request, body: UIRequest, who: User, deps: Any, output: Any
) -> Response:
    pipeline, asked = offer.pipeline, read(body, who)
    if isinstance(asked, Answered):
        events, stream = await _resumed(pipeline, asked, who, deps), Stream(verdicts=asked.verdicts)
    else:
        keywords = await offer.options(
            request, who, asked.conversation_id, asked.files, **asked.choices, may_be_new=True
        )
        gone = await _rewind(pipeline, asked, who, keywords["agent"], deps) if asked.is_repeated else None
        is_another_try = gone is not None or (asked.is_repeated and not approves(asked.text))
        name = asked.correlation_id() if is_another_try else await _name(pipeline, asked, who)
        events = pipeline.stream(asked.text, deps=deps, output=output, correlation_id=name, **keywords)
        if gone:
            restore = partial(pipeline.conversations.restore, asked.conversation_id, gone, user=who)
            events = _undone_if_refused(events, restore)
        stream = Stream(name)
    return await _streamed(request, events, stream, headers=HEADERS, last_line=LAST_LINE)


async def ai_sdk_messages(pipeline: ToolAwarePipeline, chat_id: str, who: User, last: int) -> Response:
    stored = await _stored(pipeline, conversation_of(PROTOCOL, who, chat_id), who, last)
    pending: list[dict[str, Any]] = []
    if stored and stored[-1].pending:  # it may have lapsed, and a request's address is stored less its key
        with suppress(UnknownTurn, Undecryptable):
            pending = (await answers.published(await pipeline.poll(stored[-1].correlation_id, user=who)))[
                "pending"
            ]

    def convert() -> Any:
        return ui_messages([answers.stored_body(message) | {"id": message.id} for message in stored], pending)

    return await answers.json_response(await aside(answers.is_light(stored), convert))


async def _streamed(
    request: Request, events: AsyncGenerator[Event], voice: Run | Stream, **how: Any
) -> Response:
    request.scope[ECHO] = False  # the client holds them in its thread
    head = await first_events(request, events)
    return EventStream(
        head, events, voice.translate, lambda problem: voice.fail(**problem.body["error"]), **how
    )


async def _give_up(pipeline: ToolAwarePipeline, paused: str, who: User) -> None:
    with suppress(UnknownTurn, Undecryptable):  # it has lapsed, and must not hold the thread for ever
        await pipeline.cancel(paused, user=who)


async def _stored(
    pipeline: ToolAwarePipeline, conversation_id: str, who: User, last: int | None = None, after: int = 0
) -> list[StoredMessage]:
    with suppress(UnknownConversation):
        return await pipeline.conversations.messages(conversation_id, user=who, after=after, last=last)
    return []


async def _resumed(
    pipeline: ToolAwarePipeline, asked: Answered, who: User, deps: Any
) -> AsyncGenerator[Event]:
    turn = await pipeline.poll(asked.paused, user=who)
    # A result that was rebuilt from the audit names no conversation.
    if turn.conversation_id != asked.conversation_id and (turn.conversation_id or turn.pending):
        raise UnknownTurn
    if turn.pending:
        pending = (await answers.published(turn))["pending"]
        if not await aside(is_small(pending), asked.is_about, pending):
            return _as_it_stands(turn)
    return pipeline.resume_stream(asked.paused, user=who, deps=deps, **asked.keywords)


async def _as_it_stands(turn: TurnResult) -> AsyncGenerator[Event]:
    yield Event(type="done", correlation_id=turn.correlation_id, result=turn)


async def _undone_if_refused(
    events: AsyncGenerator[Event], undo: Callable[[], Awaitable[None]]
) -> AsyncGenerator[Event]:
    async with aclosing(events):
        async for event in events:
            if event.result and event.result.status == "blocked":
                await undo()
            yield event


async def _name(pipeline: ToolAwarePipeline, said: Said, who: User) -> str:
    """A message that is sent again must not write or approve again, so it keeps its id unless it was refused."""
    for attempt in range(_REFUSALS):
        name = said.correlation_id(attempt)
        try:
            if (await pipeline.poll(name, user=who)).status != "blocked":
                return name
        except (UnknownTurn, StoreUnavailable):
            return name
    return said.correlation_id(_REFUSALS)


async def _rewind(
    pipeline: ToolAwarePipeline, said: Said, who: User, agent: str | None, deps: Any
) -> list[StoredMessage] | None:
    """Take a message out of the history, with what followed it, and return those. `None` if it is not there."""
    conversation = said.conversation_id
    stored = await _stored(pipeline, conversation, who, _NEAR)
    if len(stored) == _NEAR and not any(map(said.is_stored_as, stored)):
        stored = await _stored(pipeline, conversation, who)
    # An earlier time that it was said is still there only because a write ran.
    if (seq := max((message.seq for message in stored if said.is_stored_as(message)), default=None)) is None:
        return None
    if stored[-1].pending:
        await _give_up(pipeline, stored[-1].correlation_id, who)
        stored += await _stored(pipeline, conversation, who, after=stored[-1].seq)
    since = [message for message in stored if message.seq >= seq]
    tools = (
        await pipeline.tools_for(who, agent=agent, deps=deps) if any(m.tool_results for m in since) else []
    )
    keep = last_to_keep(since, {tool.name for tool in tools if tool.read_only})
    await pipeline.conversations.rewind(conversation, user=who, keep=keep)
    return [message for message in since if message.seq > keep]
