"""Stored conversations: what a turn takes from one and adds to it, and what their owners can do with them."""

from contextlib import suppress
from typing import Any

from toolaware._support.json_values import as_json, cut
from toolaware.dto import Conversation, Message, PlanStep, StoredMessage, TurnResult, User
from toolaware.errors import StoreUnavailable, UnknownConversation
from toolaware.inputs import Refusal, as_user, is_id
from toolaware.service.results import Recent
from toolaware.service.storage import Storage
from toolaware.store import TurnFilter
from toolaware.turn.journal import SUMMARY_LEAD, Inputs, Journal, Recalled
from toolaware.turn.privacy import Privacy
from toolaware.turn.references import references

MAX_LOADED_MESSAGES = 100
MAX_STORED_RESULT_CHARS = 200_000
PAGE = 200

APPROVING = frozenset(
    ("yes", "y", "yes please", "approve", "approved", "confirm", "confirmed", "ok", "okay", "go ahead")
)


def approves(message: str) -> bool:
    """Whether this whole message is one of the stated ways to say yes. "Yes, but" is not."""
    return " ".join(message.casefold().replace(",", " ").split()).rstrip(".!") in APPROVING


async def load(storage: Storage, inputs: Inputs, model: str | None) -> tuple[Inputs, StoredMessage | None]:
    """`inputs` with the conversation's past and model, and its last message. A new conversation is started."""
    new = _new(storage, inputs, model)
    async with storage.use() as store:
        conversation = await store.get_conversation(new.id) or await store.add_conversation(new)
        is_own = conversation.user_id == inputs.user.id
        stored = (
            await store.read_messages(new.id, conversation.summary_seq, MAX_LOADED_MESSAGES) if is_own else []
        )
        if is_own and model not in (None, conversation.model):
            await store.update_conversation(new.id, {"model": model})
    if not is_own:
        raise Refusal("unknown_conversation", "There is no such conversation.")
    past = [(message.seq, Message(message.role, message.content, message.untrusted)) for message in stored]
    if conversation.summary_seq:
        summary = Message("system", SUMMARY_LEAD + conversation.summary, conversation.summary_untrusted)
        past.insert(0, (conversation.summary_seq, summary))
    # What the host passes as history stands before the stored part, and a summary of it alone covers nothing.
    seqs = [conversation.summary_seq] * len(inputs.history) + [seq for seq, _ in past]
    with_results = (m.tool_results for m in reversed(stored) if any(r.success for r in m.tool_results))
    open_steps = stored[-1].open_steps if stored else []
    changes = {
        "model": model or conversation.model or inputs.model,
        "history": [*inputs.history, *(message for _, message in past)],
        "recalled": Recalled(seqs=seqs, results=next(with_results, []), open_steps=open_steps),
    }
    return inputs.model_copy(update=changes), stored[-1] if stored else None


async def save_summary(storage: Storage, inputs: Inputs, summary: str, messages: int) -> None:
    """Let `summary` stand for the first so many messages of the history."""
    if inputs.conversation_id and inputs.recalled.seqs:
        changes = {
            "summary": summary,
            "summary_seq": inputs.recalled.seqs[messages - 1],
            "summary_untrusted": any(message.untrusted for message in inputs.history[:messages]),
        }
        with suppress(StoreUnavailable):
            async with storage.use() as store:
                await store.update_conversation(inputs.conversation_id, changes)


def _new(storage: Storage, inputs: Inputs, model: str | None = None) -> Conversation:
    now, conversation_id = storage.config.clock(), inputs.conversation_id or ""
    return Conversation(
        id=conversation_id, user_id=inputs.user.id, created_at=now, updated_at=now, model=model
    )


async def save_exchange(storage: Storage, journal: Journal, privacy: Privacy, result: TurnResult) -> bool:
    """Add the exchange, less its secrets, if the turn has a conversation. False if it could not be added."""
    inputs = journal.inputs
    if not (inputs.conversation_id and inputs.message and result.messages):
        return True
    usage = result.usage.phases
    of_reply: dict[str, Any] = {
        "tool_results": [_bounded(step.outcome().model_dump()) for step in journal.steps],
        "citations": [citation.model_dump() for citation in result.citations],
        "pending": [step.model_dump() for step in result.pending],
        "inputs_needed": [need.model_dump() for need in result.plan.inputs_needed],
    }
    size = sum(len(message.content) for message in result.messages)
    of_reply["messages"] = [message.model_dump() for message in result.messages]
    of_reply = await privacy.scrub(lambda: privacy.secret_filter.strip(of_reply), size)
    said = [message["content"] for message in of_reply.pop("messages")]
    of_reply |= {
        "open_steps": _open_steps(journal, privacy) if result.status == "needs_input" else [],
        "model": next((usage[phase].model for phase in ("composer", *usage) if phase in usage), None),
        "cost_usd": result.usage.cost_usd,
        "status": result.status,
    }
    messages = [
        StoredMessage(
            id=f"{result.correlation_id}:{journal.stretch}:{message.role}",
            role=message.role,
            content=content,
            untrusted=message.untrusted,
            at=storage.config.clock(),
            correlation_id=result.correlation_id,
            agent_id=inputs.agent.id if inputs.agent else None,
            **(of_reply if message.role == "assistant" else {}),
        )
        for message, content in zip(result.messages, said, strict=True)
    ]
    with suppress(StoreUnavailable):
        async with storage.use(result.correlation_id) as store:
            if (
                journal.memoryless
                and (await store.add_conversation(_new(storage, inputs))).user_id != inputs.user.id
            ):
                return False
            await store.append_messages(inputs.conversation_id, messages)
            return True
    return False


def _bounded(result: dict[str, Any]) -> dict[str, Any]:
    text = as_json(result["result"])
    return (
        result
        if len(text) <= MAX_STORED_RESULT_CHARS
        else {**result, "result": cut(text, MAX_STORED_RESULT_CHARS)}
    )


def _open_steps(journal: Journal, privacy: Privacy) -> list[PlanStep]:
    """The steps that wait for an answer, with every argument that is known and may be stored."""
    ids = {step.id for step in journal.steps}
    succeeded = {step.id for step in journal.steps if step.succeeded}
    waiting = []
    for step in journal.steps:
        if step.outcome().error_code == "not_run":
            known = {
                # Next turn, this turn's results are the previous ones.
                name: _as_previous(value, ids) if any(references(value, ids)) else value
                for name, value in step.plan.args.items()
                if privacy.vault.strip_secrets({name: value}) == {name: value}
                and all(r.source in succeeded for r in references(value, ids))
            }
            waiting.append(PlanStep(tool_id=step.plan.tool_id, args=known))
    return waiting


def _as_previous(value: Any, ids: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _as_previous(item, ids) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_previous(item, ids) for item in value]
    for reference in references(value, ids):
        for opening in ("{{", "{{ "):
            value = value.replace(f"{opening}{reference}", f"{opening}prev.{reference}")
    return value


class Conversations:
    """`pipeline.conversations`. Somebody else's conversation raises `UnknownConversation`, as a missing one does."""

    def __init__(self, storage: Storage, recent: Recent) -> None:
        self._storage, self._recent = storage, recent

    async def get(self, conversation_id: str, *, user: User | str | None) -> Conversation:
        async with self._storage.use() as store:
            conversation = await store.get_conversation(conversation_id) if is_id(conversation_id) else None
        if conversation is None or conversation.user_id != as_user(user).id:
            raise UnknownConversation(f"There is no conversation {conversation_id!r} for this user.")
        return conversation

    async def messages(
        self, conversation_id: str, *, user: User | str | None, after: int = 0, last: int | None = None
    ) -> list[StoredMessage]:
        """The messages with `seq` above `after`; only the `last` so many, if that is given."""
        await self.get(conversation_id, user=user)
        async with self._storage.use() as store:
            return await store.read_messages(conversation_id, after, last)

    async def export(self, user: User | str | None) -> list[dict[str, Any]]:
        """All of a user's conversations with their messages, as JSON."""
        exported = []
        for conversation in await self._all(user):
            messages = [m.model_dump(mode="json") for m in await self.messages(conversation.id, user=user)]
            exported.append({**conversation.model_dump(mode="json"), "messages": messages})
        return exported

    async def erase(
        self, user: User | str | None, conversation_id: str | None = None, *, audit: bool = False
    ) -> int:
        """Delete one conversation or all of a user's, with their paused turns and kept results; count them.

        The redacted audit stays unless `audit` is true.
        """
        user_id = as_user(user).id
        doomed = (
            await self._all(user) if conversation_id is None else [await self.get(conversation_id, user=user)]
        )
        async with self._storage.use() as store:
            await store.delete_turns(user_id=user_id, conversation_id=conversation_id)
        for conversation in doomed:
            async with self._storage.use() as store:
                await store.delete_conversation(conversation.id)
        if audit:
            await self._storage.audit_log.flush()
            async with self._storage.use(bounded=False) as store:
                await store.prune_audit(TurnFilter(user_id=user_id, conversation_id=conversation_id))
        self._recent.clear()
        return len(doomed)

    async def _all(self, user: User | str | None) -> list[Conversation]:
        found: list[Conversation] = []
        while page := await self.list(user, limit=PAGE, offset=len(found)):
            found += page
        return found

    async def list(self, user: User | str | None, *, limit: int = 50, offset: int = 0) -> list[Conversation]:
        """A user's conversations, the latest first."""
        async with self._storage.use() as store:
            return await store.list_conversations(as_user(user).id, max(limit, 0), max(offset, 0))
