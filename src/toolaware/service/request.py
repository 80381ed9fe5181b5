"""A caller's arguments, read into what a new turn starts from."""

import hashlib
import uuid
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypedDict, TypeGuard, cast
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from toolaware import inputs as read
from toolaware._support import threads
from toolaware._support.json_values import cut, is_small, normalise
from toolaware.config import Config
from toolaware.dto import Agent, Attachment, Document, Item, User
from toolaware.errors import StoreUnavailable
from toolaware.history import latest_results, read_history
from toolaware.inputs import Refusal
from toolaware.llm.port import LLM
from toolaware.redaction.spans import placeholders_in
from toolaware.service import conversations
from toolaware.service.interruptions import Place
from toolaware.service.known_replies import KnownReplies, Question
from toolaware.service.storage import Storage
from toolaware.store import TurnRecord
from toolaware.turn.attachments import with_digests, with_latest
from toolaware.turn.journal import Inputs, Journal, Recalled
from toolaware.turn.output import output_type

_LISTS = ("history", "documents", "attachments")


class TurnOptions(TypedDict, total=False):
    """The keywords of `run`, `stream` and `submit`."""

    user: User | str | int | None
    agent: Agent | str | int | None
    history: Iterable[Any] | None
    deps: Any
    correlation_id: str | None
    metadata: Mapping[str, Any] | None
    conversation_id: str | None
    llm: str | LLM | None
    documents: Iterable[Document] | Callable[..., Any] | None
    attachments: Iterable[Attachment] | None
    output: type[BaseModel] | None
    trust_history: bool
    start_conversation: bool


class Request:
    """Raises `Refusal` only for ids that cannot be stored. Any other refusal is audited, as a turn of its own."""

    def __init__(self, config: Config, message: str, options: TurnOptions) -> None:
        if unknown := options.keys() - TurnOptions.__optional_keys__:
            raise TypeError(
                f"Unexpected keywords {sorted(unknown)}. Use {sorted(TurnOptions.__optional_keys__)}."
            )
        agents, models = config.agents, config.models
        user, given = read.as_user(options.get("user")), options.get("agent")
        agent = given if isinstance(given, Agent) else agents.get(str(given)) or read.as_agent(given)
        given_id, conversation_id = (
            _text(options.get(name)) for name in ("correlation_id", "conversation_id")
        )
        self._may_be_new = options.get("start_conversation", True)
        if not (self._may_be_new or read.is_id(conversation_id)):
            raise conversations.unknown(conversation_id)
        read.check_ids(
            correlation_id=given_id,
            conversation_id=conversation_id,
            user=user.id or None,
            agent=agent and agent.id,
        )
        self.named_by_caller = given_id is not None
        self.refusal: Refusal | None = None
        self.memoryless = self.digests_unread = False
        self.question: Question | None = None  # the latest request that its conversation shows
        self._trusts_history = options.get("trust_history") is True
        self.unended: str | None = None  # an earlier turn of its conversation
        self.passes_over: str | None = None  # a paused one, which this neither approves nor declines
        self.notes: list[Item] = []
        self.faults: list[str] = []  # the codes of notices that the turn begins with
        self.id_unchecked = False  # the store could not say whether the caller's id is free
        try:
            attachments = read.read_attachments(options.get("attachments"))
            text, history = (
                read.read_message(message, bool(attachments)),
                read_history(options.get("history")),
            )
            if agents and agent and not isinstance(given, Agent) and agent.id not in agents:
                raise Refusal("unknown_agent")
        except Refusal as refusal:
            text, history, attachments, self.refusal = normalise(cut(message, 10_000))[0], [], [], refusal
        chosen, documents = options.get("llm"), options.get("documents")
        self.deps, self.model = options.get("deps"), None if chosen is None else models.name_of(chosen)
        self.retriever = documents if callable(documents) else None
        self._documents = [] if callable(documents) else read.read_documents(documents)
        self.inputs = self._given = Inputs(
            message=text,
            user=user,
            now=config.clock().astimezone(ZoneInfo(user.timezone or "UTC")),
            agent=agent and replace(agent, llm=None, prefs=normalise(agent.prefs)[0]),
            model=self.model or (models.name_of(agent.llm) if agent and agent.llm is not None else None),
            history=history,
            metadata=read.read_metadata(options.get("metadata")),
            conversation_id=conversation_id,
            recalled=Recalled(results=latest_results(m.results for m in history)),
            lookalikes=placeholders_in([text, *(m.content for m in history if m.role != "assistant")]),
            attachments=attachments,
            output=None if (output := options.get("output")) is None else output_type(output),
        )
        name = given_id or str(uuid.uuid4())
        model_id = chosen if isinstance(chosen, str) else None
        addressed = [name, conversation_id, agent.id if agent else None, model_id]
        fingerprint = _fingerprint("\n".join(filter(None, addressed)), self.inputs)
        self.record = TurnRecord(name, user.id, fingerprint, conversation_id=conversation_id)

    @classmethod
    async def read(cls, config: Config, message: str, options: TurnOptions) -> "Request":
        """A request, read off the event loop if it is large."""
        # An iterator may read from a cursor that belongs to this thread.
        lazy = {name: list(value) for name in _LISTS if _is_lazy(value := options.get(name))}
        options = cast(TurnOptions, {**options, **lazy})
        documents = options.get("documents")
        given = [
            message,
            options.get("history"),
            options.get("attachments"),
            callable(documents) or documents,
        ]
        request = await threads.work_if(not is_small(given), lambda: cls(config, message, options))
        await request.digest_attachments()
        return request

    async def digest_attachments(self) -> None:
        own = self.inputs.attachments
        await with_digests(
            [*own, *(each for m in with_latest(self.inputs.history, own) for each in m.attachments)]
        )

    async def recognise_history(self, replies: KnownReplies) -> None:
        """Give the host's own history the marks that it did not keep, and find what it last asked."""
        known = await replies.recognise(self.inputs.user.id, self._given.history, self._trusts_history)
        changes = {
            "history": known.history,
            "recalled": Recalled(results=latest_results(m.results for m in known.history)),
            "calls_known": known.has_all_writes,
            "remembered": known.remembered,
            "turns": known.turns,
        }
        self.inputs = self._given = self._given.model_copy(update=changes)
        if self.inputs.conversation_id is None:
            self.question, self.digests_unread = known.question, known.is_unread

    async def load_conversation(self, storage: Storage) -> None:
        """Add the stored conversation to the inputs, if there is one."""
        if self.inputs.conversation_id is None or self.refusal:
            return
        try:
            self.inputs, self.question, self.unended = await conversations.load(
                storage, self._given, self.model, self._may_be_new
            )
            await self.digest_attachments()
        except Refusal as refusal:
            self.refusal = refusal
        except StoreUnavailable:
            self.inputs, self.memoryless = self._given, True
            self.faults.append("store_unavailable")

    def journal(self) -> Journal:
        history = with_latest(self.inputs.history, self.inputs.attachments)
        inputs = self.inputs.model_copy(update={"history": history})
        return Journal(
            inputs=inputs, documents=self._documents, memoryless=self.memoryless, transcript=self.notes
        )


def place_of(options: TurnOptions) -> Place:
    """Where a message was sent, also one that cannot be read."""
    conversation_id = _text(options.get("conversation_id"))
    return read.as_user(options.get("user")).id, conversation_id if isinstance(conversation_id, str) else None


def _is_lazy(value: object) -> TypeGuard[Iterable[Any]]:
    if value is None:
        return False
    is_one = isinstance(value, str | bytes | Mapping | BaseModel) or callable(value)
    return isinstance(value, Iterable) and not (is_one or isinstance(value, list | tuple))


def _fingerprint(ids: str, inputs: Inputs) -> str:
    """Tells a retry from another message, and is too short to confirm a guess at what the audit redacted."""
    more = [f"{zlib.crc32(each.data):x}" for each in inputs.attachments]
    message = "".join([inputs.message, *more, inputs.output.name.partition("#")[0] if inputs.output else ""])
    return f"{len(message):x}x{hashlib.sha256((ids + message).encode()).hexdigest()[:5]}"


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, uuid.UUID | int) else value
