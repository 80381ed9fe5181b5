"""What the server knows of the user's chats: from the store, from the pipeline, and from the turns that run here."""

from contextlib import suppress
from itertools import takewhile

from pydantic import BaseModel, Field

from toolaware import StoreUnavailable, ToolAwarePipeline, UnknownConversation, UnknownTurn, User
from toolaware._support.lru import LRU
from toolaware.dto import Conversation, StoredMessage
from toolaware.errors import Undecryptable
from toolaware.integrations.json_pieces import aside
from toolaware.integrations.viewer import shown
from toolaware.integrations.viewer.runs import Runs
from toolaware.integrations.viewer.shown import Json

PAGE_CHATS = 20
TITLE_CHARS = 200


class Seen(BaseModel):
    """What the page has already: the messages up to `after`, and `heard` events of the run with this key."""

    chat: str = Field(max_length=1000)
    after: int = Field(default=0, ge=0, lt=2**31)
    run: str = Field(default="", max_length=1000)
    heard: int = Field(default=0, ge=0)


class States:
    def __init__(self, pipeline: ToolAwarePipeline, user: User, runs: Runs) -> None:
        self._pipeline, self._user, self._runs = pipeline, user, runs
        self._words = pipeline.notices.words(user.locale)
        self._titles: LRU[str] = LRU(1000)

    async def of(self, seen: Seen) -> Json:
        """`messages` start with the last that the page has, by its `id`, so that it can tell if that is gone.

        They and `approvals` are `None` where they are not known. A chat that was never stored is empty.
        """
        chat = self._runs.of(seen.chat)
        run, unsaved = chat.running, chat.unsaved  # before the store is read, so that no turn falls between
        state: Json = {"received": chat.received, "approvals": None}
        state["running"] = run and shown.running(run, seen.heard if seen.run == run.key else 0)
        stored: list[StoredMessage] | None = None
        with suppress(StoreUnavailable):
            conversation, stored = await self._read(seen)
            state["model_id"] = conversation and conversation.model
            if run:  # it stores its messages a moment before it ends
                stored = list(takewhile(lambda message: not run.wrote(message), stored))
            else:
                state |= await self._approvals()
                state["running"] = await self._running_elsewhere(conversation, stored)

        def publish() -> Json:
            messages: list[Json] = [
                {"seq": m.seq, "id": m.id} | (shown.stored(m, self._words) if m.seq > seen.after else {})
                for m in stored or ()
            ]
            exchanges = [message for each in unsaved for message in shown.unsaved(each, self._words)]
            for message in (*messages, *exchanges):
                message["failure"] = chat.failures.get(message.get("correlation_id", ""))
            return state | {"messages": None if stored is None else messages, "unsaved": exchanges}

        return await aside(not unsaved and all(m.seq <= seen.after for m in stored or ()), publish)

    async def listed(self, offset: int) -> Json:
        """The conversations, the latest first, less those in which nothing was said. `next` is an offset."""
        page = await self._pipeline.conversations.list(self._user, limit=PAGE_CHATS + 1, offset=offset)
        chats = [
            {"chat": each.id, "title": title, "updated_at": each.updated_at.isoformat()}
            | {"running": self._runs.of(each.id).running is not None}
            for each in page[:PAGE_CHATS]
            if (title := await self._title(each)) is not None
        ]
        more = offset + PAGE_CHATS if len(page) > PAGE_CHATS else None
        return {"chats": chats, "next": more, **await self._approvals()}

    async def _read(self, seen: Seen) -> tuple[Conversation | None, list[StoredMessage]]:
        conversations, user = self._pipeline.conversations, self._user
        try:
            conversation = await conversations.get(seen.chat, user=user)
            return conversation, await conversations.messages(
                seen.chat, user=user, after=max(seen.after - 1, 0)
            )
        except UnknownConversation:
            return None, []

    async def _approvals(self) -> Json:
        """The user's own paused turns, and as their `inbox` those of others that wait for one of their roles."""
        gate, listed = self._pipeline.keywords.get("permissions"), await self._pipeline.approvals(self._user)
        return {
            "approvals": [shown.approval(each, gate) for each in listed if each.requested_by is None],
            "inbox": [shown.approval(each, gate) for each in listed if each.requested_by is not None],
        }

    async def _running_elsewhere(
        self, conversation: Conversation | None, stored: list[StoredMessage]
    ) -> Json | None:
        """A turn that another client or process has submitted or resumed, or in which it writes."""
        paused = [message.correlation_id for message in stored[-1:] if message.pending]
        for turn in filter(None, [*paused, conversation.last_turn if conversation else None]):
            with suppress(UnknownTurn, Undecryptable):
                if (await self._pipeline.poll(turn, user=self._user)).status == "pending":
                    return {"key": turn, "correlation_id": turn, "said": [], "stopping": False, "events": []}
        return None

    async def _title(self, conversation: Conversation) -> str | None:
        """The start of its first message."""
        key, chat = (conversation.id, conversation.created_at), self._runs.of(conversation.id)
        if (title := self._titles.get(key)) is not None:
            return title
        with suppress(UnknownConversation):
            if stored := await self._pipeline.conversations.messages(conversation.id, user=self._user):
                return self._titles.put(key, stored[0].content[:TITLE_CHARS])
        said = (run.said for run in (*chat.unsaved, chat.running) if run and run.said is not None)
        return next((text[:TITLE_CHARS] for text in said), None)
