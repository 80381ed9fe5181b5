"""The turns that the chat has started. Each outlives its request, so a reload or a lost connection stops none."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from toolaware import (
    Attachment,
    Event,
    StoreUnavailable,
    ToolAwarePipeline,
    TurnResult,
    UnknownConversation,
    User,
)
from toolaware._support.lru import LRU
from toolaware.dto import StoredMessage
from toolaware.integrations.fastapi.problems import Problem, admitted, as_problem

CRASHED = "The server failed. Its log says why."
MAX_CHATS = 100
MAX_UNSAVED = 20  # of one chat


@dataclass
class Run:
    """A turn from a message or an answer until it pauses or ends. `after` is the last stored `seq` before it."""

    key: str
    after: int
    said: str | None = None
    attachments: list[Attachment] = field(default_factory=list)
    agent_id: str | None = None
    correlation_id: str | None = None  # once it is admitted
    events: list[Event] = field(default_factory=list)
    result: TurnResult | None = None
    stops: int = 0  # requests to stop it that are waiting

    def wrote(self, message: StoredMessage) -> bool:
        return message.seq > self.after and message.correlation_id == self.correlation_id


@dataclass
class Chat:
    """What this process knows of a conversation beyond the store. `received` is the key of the last run admitted."""

    running: Run | None = None
    unsaved: list[Run] = field(default_factory=list)
    received: str | None = None
    failures: dict[str, str] = field(default_factory=dict)  # by turn: what its own reply cannot say


class Runs:
    def __init__(self, pipeline: ToolAwarePipeline, user: User) -> None:
        self._pipeline, self._user = pipeline, user
        self._chats: LRU[Chat] = LRU(MAX_CHATS)
        self._busy: dict[str, Chat] = {}  # these are never forgotten
        self._tasks: set[asyncio.Task[None]] = set()

    def of(self, chat_id: str) -> Chat:
        return self._busy.get(chat_id) or self._chats.get(chat_id) or Chat()

    async def start(self, chat_id: str, run: Run, events: AsyncGenerator[Event]) -> asyncio.Task[None]:
        """Return the turn's task once the turn is admitted, or raise its refusal. A chat runs one at a time."""
        if (chat := self.of(chat_id)).running:
            raise Problem(409, "busy", "This chat has a turn running. Wait for it, or stop it.")
        chat.running, self._busy[chat_id] = run, chat
        admission = asyncio.Event()

        async def follow() -> None:
            is_stored = False
            try:
                crash = await self._follow(chat, run, events, admission)
                is_stored = await self._is_stored(chat_id, run)
                if crash:
                    raise crash
            finally:
                if run.correlation_id and not is_stored:
                    chat.unsaved = [*chat.unsaved, run][-MAX_UNSAVED:]
                chat.running, run.events = None, []
                self._chats.put(chat_id, self._busy.pop(chat_id))
                admission.set()

        self._tasks.add(task := asyncio.create_task(follow()))
        task.add_done_callback(self._tasks.discard)
        await admission.wait()
        if run.correlation_id is None:
            await task
        return task

    async def aclose(self) -> None:
        """Cancel every turn, and wait until it has ended: a write that has begun finishes, and is recorded."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow(
        self, chat: Chat, run: Run, events: AsyncGenerator[Event], admission: asyncio.Event
    ) -> Exception | None:
        """Returns the turn's refusal, or an error that the server must log."""
        try:
            async with aclosing(events):
                async for event in events:
                    if event.result:
                        run.result = event.result if run.correlation_id else admitted(event.result)
                    else:
                        run.events.append(event)
                    if event.type != "text":  # a refused turn is only its reply and its end
                        run.correlation_id, chat.received = event.correlation_id, run.key
                        admission.set()
        except Exception as error:
            problem = as_problem(error, self._pipeline.notices.words(self._user.locale))
            if run.correlation_id:
                chat.failures[run.correlation_id] = problem.detail if problem else CRASHED
            return None if problem and run.correlation_id else error
        return None

    async def _is_stored(self, chat_id: str, run: Run) -> bool:
        """A turn that was blocked, or met a store that was down, is in no conversation."""
        only_repeats = all(event.type == "text" for event in run.events)
        if only_repeats and run.result and run.result.conversation_id and run.result.status != "blocked":
            return True  # the same message or another answer came first, and this one changed nothing
        with suppress(StoreUnavailable, UnknownConversation):
            stored = await self._pipeline.conversations.messages(chat_id, user=self._user, after=run.after)
            return any(map(run.wrote, stored))
        return False
