"""A `useChat` chat whose messages the host keeps."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Protocol

from toolaware import ConfigError, Message, ToolAwarePipeline, TurnResult, UnknownTurn, User
from toolaware._support import threads
from toolaware.dto import PendingStep, StoredMessage
from toolaware.errors import Undecryptable
from toolaware.history import read_history
from toolaware.inputs import Refusal
from toolaware.integrations.front_ends import digest, waits_for_a_role

WATCHED_MESSAGES = 100  # from a chat's end, among which a request may have been answered elsewhere

_UNKNOWN_TIME = datetime.fromtimestamp(0, UTC)
_OF_A_TURN = ("correlation_id", "status", "pending", "citations")


class ChatHistory(Protocol):
    """Your own store of `useChat` chats, for `chat_router(use_chat_history=...)`. Each method may be sync or async.

    `chat_id` is whatever the browser sent, so look it up together with the user, or raise an `HTTPException`.
    """

    def load(self, user: User, chat_id: str) -> Any:
        """All of the chat's messages in order, in any shape that `history=` takes; none for a new chat.

        System messages count as your instructions, and are not sent to the browser.
        """

    def add(self, user: User, chat_id: str, messages: list[dict[str, Any]]) -> Any:
        """Append these. Each is JSON, with an `id`, a `role` and `content`; keep it whole, and give it back so.

        Two copies of a request that arrive together may both add a message, so ignore an `id` that you have.
        """

    def remove(self, user: User, chat_id: str, ids: list[str]) -> Any:
        """Delete these, after an edit or `regenerate()`. A reply whose turn ran a write is never among them."""


class OwnChat:
    """One chat for the length of a request. `items` are the host's messages, as it gave them."""

    def __init__(self, pipeline: ToolAwarePipeline, history: ChatHistory, who: User, chat_id: str) -> None:
        if lacking := [
            name for name in ("load", "add", "remove") if not callable(getattr(history, name, None))
        ]:
            raise ConfigError(f"use_chat_history has no {lacking[0]}(). Give it load, add and remove.")
        self._pipeline, self._history, self._who, self._id = pipeline, history, who, chat_id
        self.items: list[Any] = []

    async def open(self) -> None:
        """Load it, and add the outcome of any request that was answered elsewhere, such as by a supervisor."""
        await self._load()
        recent = [item for item in self.items[-WATCHED_MESSAGES:] if _field(item, "correlation_id")]
        for last in {_field(item, "correlation_id"): item for item in recent}.values():
            pending = _pending(last)
            if waits_for_a_role(pending) or (pending and last is self.items[-1]):
                with suppress(UnknownTurn, Undecryptable):
                    turn = await self._pipeline.poll(_field(last, "correlation_id"), user=self._who)
                    await self._add(turn)

    async def keep(
        self, turn: TurnResult, said_as: str | None = None, instead_of: Sequence[str] = ()
    ) -> None:
        """Add what the chat lacks of this turn. `said_as` names the request that brought the user's message."""
        if not turn.messages:  # it was refused, or has been told before
            return
        if instead_of:
            await threads.call(self._history.remove, self._who, self._id, list(instead_of))
        await self._load()  # a copy of this request may have ended first
        await self._add(turn, said_as)

    def stored(self, since: int = 0) -> list[StoredMessage]:
        """What the user and the assistant said, each with its place in `items` as `seq`, counting from 1."""
        found = (_as_stored(item, at + 1) for at, item in enumerate(self.items) if at >= since)
        return [message for message in found if message]

    def last_fixed(self) -> int:
        """The `seq` of the last message that cannot be removed: it has no id, or does not say which calls it made."""
        fixed = (at + 1 for at, item in enumerate(self.items) if not _is_removable(item))
        return max(fixed, default=0)

    async def _load(self) -> None:
        given = await threads.call(self._history.load, self._who, self._id)
        if isinstance(given, str | bytes | Mapping):
            raise ConfigError("use_chat_history.load() must return a list of messages.")
        # A query set is read only now, and may block.
        self.items = list(given or ()) if isinstance(given, list | None) else await threads.call(list, given)

    async def _add(self, turn: TurnResult, said_as: str | None = None) -> None:
        if not turn.messages:
            return
        known = {_field(item, "id") for item in self.items}
        new = await threads.work(_records, turn, said_as, known)
        if new:
            await threads.call(self._history.add, self._who, self._id, new)
            self.items += new


def _records(turn: TurnResult, said_as: str | None, known: set[Any]) -> list[dict[str, Any]]:
    """An id follows from what it names, so a request that is sent again adds nothing."""
    public = turn.public()  # a browser will be sent them
    *said, reply = public["messages"]
    reply_id = f"{turn.correlation_id}:{digest(turn.status, turn.reply, str(len(turn.trace.steps)))[:12]}"
    records = []
    if said and said_as and f"{said_as}:user" not in known:
        records.append(said[0] | {"id": f"{said_as}:user", "correlation_id": said_as})
        if reply_id in known:  # a request is shown again
            reply_id = f"{reply_id}:{digest(said_as)[:12]}"
    if reply_id not in known:
        about = {name: public[name] for name in _OF_A_TURN}
        for step in about["pending"]:  # its address may hold a key, and a poll has it while it lasts
            step["request"] = step["request"] and step["request"] | {"url": None}
        transcript = turn.messages[-1].model_dump(mode="json", include={"transcript"})
        records.append({"results": [], **reply, **transcript, "id": reply_id, **about})
    return records


def _field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def _pending(item: Any) -> list[PendingStep]:
    return [PendingStep.model_validate(step) for step in _field(item, "pending") or ()]


def _is_removable(item: Any) -> bool:
    is_plain = _field(item, "role") == "user" or _field(item, "results") is not None
    return is_plain and _field(item, "id") is not None


def _as_stored(item: Any, seq: int) -> StoredMessage | None:
    try:
        said: list[Message] = [m for m in read_history([item]) if m.role in ("user", "assistant")]
    except Refusal:
        raise ConfigError(f"Message {seq} from use_chat_history.load() needs a role and text.") from None
    if not said or not (said[-1].content or said[-1].attachments):
        return None
    name = str(_field(item, "id") or f"message-{seq}")
    is_ours = _field(item, "correlation_id") and _field(item, "results") is not None
    about = {key: value for key in _OF_A_TURN if is_ours and (value := _field(item, key))}
    return StoredMessage(
        **{"correlation_id": _field(item, "correlation_id") or name, **about},
        id=name,
        seq=seq,
        at=_UNKNOWN_TIME,
        role=said[-1].role,
        content=said[-1].content,
        tool_results=said[-1].results,
        attachments=said[-1].attachments,
    )
