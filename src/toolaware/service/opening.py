"""From a caller's arguments to a turn that is ready to run."""

import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypedDict
from zoneinfo import ZoneInfo

from toolaware import conversations
from toolaware._support.json_values import cut, normalise
from toolaware.dto import Agent, Document, StoredMessage, User
from toolaware.errors import StoreUnavailable
from toolaware.llm.port import LLM
from toolaware.service.history import read_history
from toolaware.service.recall import fingerprint
from toolaware.store import TurnRecord
from toolaware.turn import inputs as read
from toolaware.turn.inputs import Refusal
from toolaware.turn.journal import Inputs, Journal
from toolaware.turn.runtime import Runtime
from toolaware.turn.state import Sink, TurnState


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


class Opening:
    """Raises `Refusal` only for ids that cannot be stored. Any other refusal is audited, as a turn of its own."""

    def __init__(
        self, runtime: Runtime, agents: Mapping[str, Agent], message: str, options: TurnOptions
    ) -> None:
        if unknown := options.keys() - TurnOptions.__optional_keys__:
            raise TypeError(
                f"Unexpected keywords {sorted(unknown)}. Use {sorted(TurnOptions.__optional_keys__)}."
            )
        self._runtime, self._options = runtime, options
        self.deps = options.get("deps")
        user, given = read.as_user(options.get("user")), options.get("agent")
        agent = given if isinstance(given, Agent) else agents.get(str(given)) or read.as_agent(given)
        given_id, conversation_id = (
            _text(options.get(name)) for name in ("correlation_id", "conversation_id")
        )
        read.check_ids(
            correlation_id=given_id,
            conversation_id=conversation_id,
            user=user.id or None,
            agent=agent and agent.id,
        )
        self.named_by_caller = given_id is not None
        self.refusal: Refusal | None = None
        self._memoryless = False
        try:
            text, history = read.read_message(message), read_history(options.get("history"))
            if agents and agent and not isinstance(given, Agent) and agent.id not in agents:
                raise Refusal("unknown_agent", "There is no such assistant.")
        except Refusal as refusal:
            text, history, self.refusal = normalise(cut(message, 10_000))[0], [], refusal
        chosen = options.get("llm")
        self.chosen = None if chosen is None else runtime.models.name_of(chosen)
        self.inputs = Inputs(
            message=text,
            user=user,
            now=runtime.clock().astimezone(ZoneInfo(user.timezone or "UTC")),
            agent=agent and replace(agent, llm=None, prefs=normalise(agent.prefs)[0]),
            model=self.chosen
            or (runtime.models.name_of(agent.llm) if agent and agent.llm is not None else None),
            history=history,
            metadata=read.read_metadata(options.get("metadata")),
            conversation_id=conversation_id,
        )
        correlation_id = given_id or str(uuid.uuid4())
        self.record = TurnRecord(
            correlation_id, user.id, fingerprint(correlation_id, text), conversation_id=conversation_id
        )
        self._given_history = history

    async def recall(self) -> StoredMessage | None:
        """Read the stored conversation, if there is one, and return its last message."""
        if self.inputs.conversation_id is None or self.refusal:
            return None
        self.inputs.history = self._given_history
        try:
            stored = await conversations.recall(self._runtime, self.inputs, self.chosen)
        except Refusal as refusal:
            self.refusal = refusal
        except StoreUnavailable:
            self._memoryless = True
        else:
            return stored[-1] if stored else None
        return None

    def state(self, sink: Sink | None = None) -> TurnState:
        documents = self._options.get("documents")
        journal = Journal(
            inputs=self.inputs, documents=[] if callable(documents) else read.read_documents(documents)
        )
        state = TurnState(self._runtime, journal, self.record, self.deps, sink)
        state.retriever = documents if callable(documents) else None
        state.refusal = self.refusal
        if self._memoryless:
            journal.memoryless = True
            state.fault("store_unavailable", "I could not read our earlier messages.")
        return state


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, uuid.UUID | int) else value
