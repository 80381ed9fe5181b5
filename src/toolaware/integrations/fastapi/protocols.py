"""The turn that a request of AG-UI or of `useChat` asks for."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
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
from toolaware.integrations.fastapi import answers, retries
from toolaware.integrations.fastapi.offer import Offer
from toolaware.integrations.fastapi.streaming import ECHO, EventStream, first_events
from toolaware.integrations.front_ends import conversation_of, waits_for_a_role
from toolaware.integrations.json_pieces import aside, is_small
from toolaware.notices import approves

_NEAR = 20  # messages from the end, where a repeated one is looked for first


async def ag_ui(
    offer: Offer, request: Request, body: RunAgentInput, key: str | None, who: User, deps: Any, output: Any
) -> Response:
    pipeline, run = offer.pipeline, Run(body, who)
    if run.message is None:
        return await streamed(request, await _run_resumed(offer, request, run, who, deps), run)
    keywords = await offer.options(
        request, who, run.conversation_id, run.files, **run.choices, may_be_new=True
    )
    name = await retries.turn_of_key(pipeline, who, *([key] if key else run.key))
    stays = run.is_typed_yes or await _has_asked_a_role(pipeline, run, who)
    replaced = _Replaced(pipeline, who, run.conversation_id, None if stays else run.paused)
    if approves(run.message):  # it would approve what the client has declined
        await replaced.end_pause()
    events = pipeline.stream(run.message, deps=deps, output=output, correlation_id=name, **keywords)
    events = retries.events_as_said(pipeline, who, events)
    return await streamed(request, replaced.by(events), run)


async def ai_sdk(
    offer: Offer, request: Request, body: UIRequest, key: str | None, who: User, deps: Any, output: Any
) -> Response:
    pipeline, asked = offer.pipeline, read(body, who)
    if isinstance(asked, Answered):
        events, stream = await resumed(offer, request, asked, who, deps), Stream(verdicts=asked.verdicts)
        return await streamed(request, events, stream, headers=HEADERS, last_line=LAST_LINE)
    keywords = await offer.options(
        request, who, asked.conversation_id, asked.files, **asked.choices, may_be_new=True
    )
    name = await retries.unrefused(pipeline, who, partial(asked.correlation_id, key or asked.text))
    replaced = None
    if asked.is_repeated and not (key and await exists(pipeline, name, who)):
        replaced = await _rewind(pipeline, asked, who, keywords["agent"], deps)
    is_another_try = replaced is not None or (asked.is_repeated and not approves(asked.text))
    if is_another_try and key is None:
        name = asked.correlation_id(uuid.uuid4().hex)
    events = pipeline.stream(asked.text, deps=deps, output=output, correlation_id=name, **keywords)
    events = retries.events_as_said(pipeline, who, events)
    if replaced:
        events = replaced.by(events)
    return await streamed(request, events, Stream(name), headers=HEADERS, last_line=LAST_LINE)


async def ai_sdk_messages(pipeline: ToolAwarePipeline, chat_id: str, who: User, last: int) -> Response:
    stored = await _stored(pipeline, conversation_of(PROTOCOL, who, chat_id), who, last)
    return await as_ui_messages(pipeline, stored, who)


async def as_ui_messages(pipeline: ToolAwarePipeline, stored: list[StoredMessage], who: User) -> Response:
    pending: dict[int, list[dict[str, Any]]] = {}
    for last_of_turn in {message.correlation_id: message for message in stored}.values():
        if waits_for_a_role(last_of_turn.pending) or (last_of_turn.pending and last_of_turn is stored[-1]):
            # It may have lapsed, and a request's address is stored less its key.
            with suppress(UnknownTurn, Undecryptable):
                turn = await pipeline.poll(last_of_turn.correlation_id, user=who)
                pending[last_of_turn.seq] = (await answers.published(turn))["pending"]

    def convert() -> Any:
        return ui_messages([answers.stored_body(message) | {"id": message.id} for message in stored], pending)

    return await answers.json_response(await aside(answers.is_light(stored), convert))


async def streamed(
    request: Request, events: AsyncGenerator[Event], voice: Run | Stream, **how: Any
) -> Response:
    request.scope[ECHO] = False  # the client holds them in its thread
    head = await first_events(request, events)
    return EventStream(
        head, events, voice.translate, lambda problem: voice.fail(**problem.body["error"]), **how
    )


@dataclass
class _Replaced:
    """What a new message takes the place of: a turn that waits, and messages that were taken out of the history.

    If the message is refused, the turn still waits and the messages are put back.
    """

    pipeline: ToolAwarePipeline
    who: User
    conversation_id: str
    paused: str | None
    messages: list[StoredMessage] = field(default_factory=list)

    async def by(self, events: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
        """The new turn's events. What it replaces is settled before the client hears of its end."""
        done = None
        try:
            async with aclosing(events):
                async for event in events:
                    if event.result:
                        done = event
                    else:
                        yield event
        finally:
            await asyncio.shield(self._settle(done.result if done else None))
        if done:
            yield done

    async def _settle(self, turn: TurnResult | None) -> None:
        if turn and turn.correlation_id == self.paused:  # the message answered it, and it went on
            return
        if turn is None or turn.status != "blocked":
            with suppress(StoreUnavailable):  # it stays among the approvals until it expires
                await self._end_pause_unnoticed()
        elif self.messages:
            await self.pipeline.conversations.restore(self.conversation_id, self.messages, user=self.who)

    async def end_pause(self) -> None:
        if self.paused:
            with suppress(UnknownTurn, Undecryptable):  # it has lapsed, and must not hold the thread for ever
                await self.pipeline.cancel(self.paused, user=self.who)

    async def _end_pause_unnoticed(self) -> None:
        """The notice of its end would stand after the new reply, in a history that has moved on."""
        if self.paused is None:
            return
        await self.end_pause()
        for last in await _stored(self.pipeline, self.conversation_id, self.who, last=1):
            if (last.correlation_id, last.status) == (self.paused, "cancelled"):
                await self.pipeline.conversations.rewind(
                    self.conversation_id, user=self.who, keep=last.seq - 1
                )


async def exists(pipeline: ToolAwarePipeline, correlation_id: str, who: User) -> bool:
    try:
        await pipeline.poll(correlation_id, user=who)
    except UnknownTurn:
        return False
    return True


async def _stored(
    pipeline: ToolAwarePipeline, conversation_id: str, who: User, last: int | None = None, after: int = 0
) -> list[StoredMessage]:
    with suppress(UnknownConversation):
        return await pipeline.conversations.messages(conversation_id, user=who, after=after, last=last)
    return []


async def _has_asked_a_role(pipeline: ToolAwarePipeline, run: Run, who: User) -> bool:
    """Whether the turn has gone on to a role since the interrupt that this run closes, as in a second tab."""
    if run.paused is None:
        return False
    with suppress(UnknownTurn, Undecryptable, StoreUnavailable):
        return waits_for_a_role((await pipeline.poll(run.paused, user=who)).pending)
    return False


async def _run_resumed(
    offer: Offer, request: Request, run: Run, who: User, deps: Any
) -> AsyncGenerator[Event]:
    pipeline = offer.pipeline
    turn = await pipeline.poll(run.paused or "", user=who)
    if turn.pending:
        pending = (await answers.published(turn))["pending"]
        if waits_for_a_role(turn.pending) or not run.is_about(pending):
            return _as_it_stands(turn)
        run.edit_from(pending)
    answer: dict[str, Any] = {"approve": run.approved, "edit": run.edit, "remember": run.remember}
    answer["llm"] = await offer.llm(request, who)
    return pipeline.resume_stream(turn.correlation_id, user=who, deps=deps, answers=run.answers, **answer)


async def resumed(
    offer: Offer, request: Request, asked: Answered, who: User, deps: Any
) -> AsyncGenerator[Event]:
    turn = await offer.pipeline.poll(asked.paused, user=who)
    if not asked.is_in_the_chat_of(turn):
        raise UnknownTurn
    if turn.pending:
        pending = (await answers.published(turn))["pending"]
        if waits_for_a_role(turn.pending) or not await aside(is_small(pending), asked.is_about, pending):
            return _as_it_stands(turn)
    llm = await offer.llm(request, who)
    return offer.pipeline.resume_stream(asked.paused, user=who, deps=deps, llm=llm, **asked.keywords)


async def _as_it_stands(turn: TurnResult) -> AsyncGenerator[Event]:
    yield Event(type="done", correlation_id=turn.correlation_id, result=turn)


async def _rewind(
    pipeline: ToolAwarePipeline, said: Said, who: User, agent: str | None, deps: Any
) -> _Replaced | None:
    """Take a message out of the history, with what followed it. `None` if it is not there."""
    conversation = said.conversation_id
    stored = await _stored(pipeline, conversation, who, _NEAR)
    if len(stored) == _NEAR and not any(map(said.is_stored_as, stored)):
        stored = await _stored(pipeline, conversation, who)
    if not any(map(said.is_stored_as, stored)):
        return None
    keep = await end_of_what_stays(pipeline, stored, said, who, agent, deps)
    gone, paused = [message for message in stored if message.seq > keep], paused_for_its_user(stored)
    replaced = _Replaced(pipeline, who, conversation, paused, gone)
    if approves(said.text):  # it would be taken for an answer to the request that it replaces
        await replaced.end_pause()
    if gone:
        await pipeline.conversations.rewind(conversation, user=who, keep=keep)
    return replaced


async def end_of_what_stays(
    pipeline: ToolAwarePipeline,
    stored: list[StoredMessage],
    said: Said,
    who: User,
    agent: str | None,
    deps: Any,
) -> int:
    """The `seq` at which the history ends when a message that is in it is said again."""
    # An earlier time that it was said is still there only because a write ran, or a role was asked.
    seq = max(message.seq for message in stored if said.is_stored_as(message))
    since = [message for message in stored if message.seq >= seq]
    tools = (
        await pipeline.tools_for(who, agent=agent, deps=deps) if any(m.tool_results for m in since) else []
    )
    asked_a_role = {message.correlation_id for message in stored if waits_for_a_role(message.pending)}
    return last_to_keep(since, {tool.name for tool in tools if tool.read_only}, asked_a_role)


def paused_for_its_user(stored: list[StoredMessage]) -> str | None:
    """The turn whose request the history ends with."""
    last = stored[-1]
    return last.correlation_id if last.pending and not waits_for_a_role(last.pending) else None
