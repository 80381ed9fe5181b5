"""What a store must do. Every method may be called from any thread's event loop, and may raise.

`append_audit`, `save_turn`, `append_feed`, `add_conversation`, `update_conversation`, `append_messages` and
`amend_messages` write for `erasure.author.get()`. They store nothing if its `check` raises, and change no
conversation but its own.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Protocol

from toolaware.dto import AuditEvent, Conversation, StoredMessage, TurnSummary, UsageRow

UsageKey = Literal["user", "tool", "model"]
DIGEST_PREFIX = "\x1f"  # of a record that stands for a reply; no correlation_id can start so
NO_SUMMARY = {"summary": "", "summary_seq": 0, "summary_untrusted": False}


@dataclass(frozen=True)
class TurnFilter:
    """Which turns are meant. `since` is inclusive and `until` is not; both are aware times."""

    user_id: str | None = None
    tool: str | None = None
    status: str | None = None
    conversation_id: str | None = None
    since: datetime | None = None
    until: datetime | None = None


class AuditStore(Protocol):
    """The redacted record. Writes are batched and may be repeated after a failure."""

    async def append_audit(self, events: Sequence[AuditEvent], summaries: Sequence[TurnSummary]) -> None:
        """Add events, skipping any `(correlation_id, seq)` that is there. A summary replaces its turn's last."""

    async def amend_audit(self, events: Sequence[AuditEvent]) -> None:
        """Give their `data` to the stored events with the same `correlation_id`, `seq` and `user_id`. Add none."""

    async def read_audit(self, correlation_id: str) -> list[AuditEvent]:
        """A turn's events by `seq`."""

    async def get_summary(self, correlation_id: str) -> TurnSummary | None: ...

    async def find_turns(
        self, where: TurnFilter, limit: int, before: tuple[datetime, str] | None = None
    ) -> list[TurnSummary]:
        """Summaries by `(started_at, correlation_id)`, greatest first, starting below `before`."""

    async def total_usage(self, where: TurnFilter, by: UsageKey) -> list[UsageRow]:
        """Totals in order of their key."""

    async def prune_audit(self, where: TurnFilter) -> int:
        """Delete these turns' events and summaries, and count the summaries.

        Events that have no summary go too, judged by their own `user_id` and `at`, unless the filter names
        a tool, status or conversation.
        """


@dataclass(frozen=True)
class TurnRecord:
    """The one row that says who is running a turn. Times are Unix seconds.

    `state` is `queued`, `running`, `paused` or `ended`. `claims` holds the ids of the writes that were
    started. `journal` and `result` are opaque ASCII text, and a long line of a `journal` often stays from one version
    to the next. A typed yes with an id of its own `answers` a paused turn, and its `claims` are the steps that it
    approved.
    """

    correlation_id: str
    user_id: str
    fingerprint: str
    version: int = 0
    state: Literal["queued", "running", "paused", "ended"] = "running"
    status: str | None = None
    conversation_id: str | None = None
    submitted: bool = False
    cancel_requested: bool = False
    owner: str | None = None
    lease_until: float = 0.0
    expires_at: float = 0.0
    claims: tuple[str, ...] = ()
    journal: str | None = None
    result: str | None = None
    answers: str | None = None


LEFT_OUT = "§"  # stands in a `journal`, before a digest, for a line that was not read
# While this is set, whoever loads a turn has no use for its journal, and a store may leave long lines of that out.
state_only: ContextVar[bool] = ContextVar("state_only", default=False)


class JournalStore(Protocol):
    """Live turns. A record that has not ended, or is a reply's digest, is never dropped before `expires_at`."""

    async def load_turn(self, correlation_id: str) -> TurnRecord | None: ...

    async def load_turns(self, correlation_ids: Sequence[str]) -> list[TurnRecord]:
        """The records that exist among these, in one query."""

    async def paused_turns(self, user_id: str, limit: int) -> list[TurnRecord]:
        """That user's paused records, the last to expire first."""

    async def save_turn(self, record: TurnRecord) -> bool:
        """Compare and set, durably: store it only over `record.version - 1`, where no record counts as 0."""

    async def append_feed(self, correlation_id: str, item: str) -> None:
        """Add opaque ASCII text to the events that a submitted turn leaves for its watchers."""

    async def amend_feed(self, correlation_id: str, items: Mapping[str, str]) -> None:
        """Replace each item of the feed that is a key of `items` by its value, in its place."""

    async def read_feed(self, correlation_id: str, skip: int) -> list[str]:
        """The feed in order, less its first `skip` items."""

    async def delete_turns(
        self,
        *,
        expired_by: float | None = None,
        user_id: str | None = None,
        conversation_id: str | None = None,
    ) -> None:
        """Delete the records, with their feeds, that match all of what is given."""


@dataclass(frozen=True)
class ReadAhead:
    """Says that a turn is calling `get_conversation`, and what it will ask next if the conversation is this user's.

    That is `read_messages(conversation_id, max(after, summary_seq), last)`. A store may ignore it, or read both at
    once and leave the messages in `fetched`. Either way both calls are made, so a subclass still sees each.
    It may also give a message's files emptied, if later messages have as many as one request to a model holds.
    """

    user_id: str
    after: int
    last: int
    fetched: dict[object, Sequence[Any]] = field(default_factory=dict)


read_ahead: ContextVar[ReadAhead | None] = ContextVar("read_ahead", default=None)


class ConversationStore(Protocol):
    """Keeps conversations and their messages."""

    async def add_conversation(self, conversation: Conversation) -> Conversation:
        """Store it unless its id is taken, and return the one that is stored."""

    async def get_conversation(self, conversation_id: str) -> Conversation | None: ...

    async def update_conversation(self, conversation_id: str, changes: dict[str, Any]) -> None:
        """Set these fields and no others."""

    async def list_conversations(self, user_id: str, limit: int, offset: int) -> list[Conversation]:
        """The latest `updated_at` first."""

    async def append_messages(self, conversation_id: str, messages: Sequence[StoredMessage]) -> None:
        """Number and add them side by side in one step, and set `updated_at` to the last one's time.

        A message whose `id` is already in the conversation is skipped; so are all, if it no longer exists.
        """

    async def amend_messages(self, conversation_id: str, messages: Sequence[StoredMessage]) -> None:
        """Replace the stored messages that have the same `seq` and `id`. Their attachments are the same. Add none."""

    async def read_messages(
        self, conversation_id: str, after: int = 0, last: int | None = None
    ) -> list[StoredMessage]:
        """The messages with `seq` above `after`, in order; only the `last` so many if that is given."""

    async def drop_messages(self, conversation_id: str, after: int) -> None:
        """Delete the messages with `seq` above `after`, and the summary if it covers any of them, in one step."""

    async def delete_conversation(self, conversation_id: str) -> None: ...


class Store(AuditStore, JournalStore, ConversationStore, Protocol):
    """All that a pipeline keeps: the audit, journals and conversations.

    To use another database, implement the three protocols, `aclose` and `persistent`. Any method may be called
    from any thread's event loop, and may raise. `tests/store/test_ports.py` tests the contract.

    So that an erasure holds, each write that adds something must ask whom it is for:
    `author = toolaware.store.erasure.author.get()`. In the write's own transaction, pass the turn records named
    by `author.marks` to `author.check`, which raises if it must not happen. Change a conversation only if
    `author.owns(conversation.user_id)`.

    To ship the audit elsewhere too, subclass a store and extend `append_audit`. A batch may come twice, so drop
    repeats by `(correlation_id, seq)`.
    """

    persistent: bool
    """Whether data leaves this process's memory, so that a journal must be encrypted."""

    async def aclose(self) -> None:
        """Let go of connections. The store opens them again if it is used again."""
