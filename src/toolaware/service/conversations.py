"""Stored conversations: what a turn takes from one and adds to it, and what their owners can do with them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from toolaware._support.json_values import as_json, is_small
from toolaware.dto import Conversation, Message, StoredMessage, ToolResult, TurnResult, User
from toolaware.errors import StoreUnavailable, UnknownConversation
from toolaware.history import latest_results
from toolaware.inputs import Refusal, as_user, is_id
from toolaware.service.known_replies import KnownReplies, Question
from toolaware.service.results import Recent
from toolaware.service.storage import Storage
from toolaware.store import TurnFilter
from toolaware.turn.journal import SUMMARY_LEAD, Inputs, Journal, Recalled
from toolaware.turn.privacy import Privacy

PAGE = 200
MESSAGE_VERSION = 3


class Loaded(NamedTuple):
    """`unended` is a turn that may have written, and whose end the conversation does not hold."""

    inputs: Inputs
    question: Question | None
    unended: str | None


async def load(storage: Storage, inputs: Inputs, model: str | None, may_be_new: bool = True) -> Loaded:
    """`inputs` with the conversation's past and model, and what its last message asks. A new one is started."""
    name = inputs.conversation_id or ""
    async with storage.use() as store:
        conversation, known = await storage.past.read(store, name, inputs.user.id)
        if conversation is None and may_be_new:
            conversation = await store.add_conversation(_new(storage, inputs, model))
        if (
            conversation
            and conversation.user_id == inputs.user.id
            and model not in (None, conversation.model)
        ):
            await store.update_conversation(name, {"model": model})
    if conversation is None or conversation.user_id != inputs.user.id:
        raise Refusal("unknown_conversation") if may_be_new else unknown(name)
    stored, past = [each.stored for each in known], [(each.stored.seq, each.message) for each in known]
    if conversation.summary_seq:
        summary = Message("system", SUMMARY_LEAD + conversation.summary, conversation.summary_untrusted)
        past.insert(0, (conversation.summary_seq, summary))
    # What the host passes as history stands before the stored part, and a summary of it alone covers nothing.
    seqs = [conversation.summary_seq] * len(inputs.history) + [seq for seq, _ in past]
    results = latest_results([m.tool_results for m in stored]) or inputs.recalled.results
    lookalikes = next(
        (message.lookalikes for message in reversed(stored) if message.tool_results is results), []
    )
    changes = {
        "model": model or conversation.model or inputs.model,
        "history": [*inputs.history, *[message for _, message in past]],
        "recalled": Recalled(seqs=seqs, results=results, lookalikes=lookalikes),
        "turns": inputs.turns | dict(enumerate([m.correlation_id for m in stored], len(seqs) - len(stored))),
        "remembered": sorted({name for message in stored for name in message.remembered}),
        "lookalikes": [*inputs.lookalikes, *[text for message in stored for text in message.lookalikes]],
    }
    unended = None if conversation.last_turn in _ended(stored) else conversation.last_turn
    return Loaded(inputs.model_copy(update=changes), _asked_in(stored[-1]) if stored else None, unended)


def unknown(conversation_id: str) -> UnknownConversation:
    return UnknownConversation(f"There is no conversation {conversation_id!r} for this user.")


def _asked_in(message: StoredMessage) -> Question | None:
    stretch = message.id.rpartition(":")[0].rpartition(":")[2]
    steps = [step.id for step in message.pending if not step.by]
    return (
        Question(message.correlation_id, steps, int(stretch) if stretch.isdecimal() else None)
        if steps
        else None
    )


def _ended(messages: Sequence[StoredMessage]) -> set[str]:
    return {message.correlation_id for message in messages if message.status not in (None, "needs_approval")}


async def name_last_turn(storage: Storage, journal: Journal, correlation_id: str) -> None:
    """Name the turn in its conversation, so that a poll finds it, and the next turn does if its process dies."""
    if (conversation_id := journal.inputs.conversation_id) and not journal.memoryless:
        async with storage.use(correlation_id) as store:
            await store.update_conversation(conversation_id, {"last_turn": correlation_id})


async def stored_results(storage: Storage, inputs: Inputs, place: int) -> list[ToolResult]:
    """The results of the message at this place in the history as they were stored, if they were and can be read."""
    seqs = inputs.recalled.seqs
    if inputs.conversation_id and seqs and seqs[place] > seqs[0]:
        with suppress(StoreUnavailable):
            async with storage.use() as store:
                stored = await store.read_messages(inputs.conversation_id, seqs[place] - 1)
            if stored and stored[0].content == inputs.history[place].content:
                return stored[0].tool_results
    return []


async def save_summary(storage: Storage, inputs: Inputs, summary: str, messages: int) -> None:
    """Let `summary` stand for the first so many messages of the history."""
    if inputs.conversation_id and inputs.recalled.seqs:
        changes = {
            "summary": summary,
            "summary_seq": inputs.recalled.seqs[messages - 1],
            "summary_untrusted": any(m.untrusted or m.attachments for m in inputs.history[:messages]),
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
    if not (
        inputs.conversation_id and (inputs.message or inputs.attachments or journal.steps) and result.messages
    ):
        return True
    results = [step.outcome(fields=True) for step in journal.steps]
    is_large = not is_small([result.reply, inputs.message, results, result.citations])
    messages = await privacy.scrub(lambda: _as_stored(storage, journal, privacy, result), is_large)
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


def _as_stored(
    storage: Storage, journal: Journal, privacy: Privacy, result: TurnResult
) -> list[StoredMessage]:
    inputs, usage, outcomes = (
        journal.inputs,
        result.usage.phases,
        [step.outcome(fields=True) for step in journal.steps],
    )
    of_reply: dict[str, Any] = {
        "tool_results": [{**each.model_dump(exclude={"result"}), "result": each.result} for each in outcomes],
        "citations": [citation.model_dump() for citation in result.citations],
        "pending": [step.model_dump() for step in result.pending],
        "inputs_needed": [need.model_dump() for need in result.plan.inputs_needed],
        "messages": [{"role": message.role, "content": message.content} for message in result.messages],
    }
    of_reply = privacy.secret_filter.strip(of_reply)
    said = [message["content"] for message in of_reply.pop("messages")]
    stored = as_json([said, of_reply]) if journal.lookalikes else ""
    of_reply |= {
        "model": next(
            (usage[phase].model for phase in ("composer", "selector", *usage) if phase in usage), None
        ),
        "cost_usd": result.usage.cost_usd,
        "status": result.status,
        "remembered": inputs.remembered,
        "lookalikes": [t for t in journal.lookalikes if t in stored and not privacy.vault.handles.hid(t)],
    }
    return [
        StoredMessage(
            id=f"{result.correlation_id}:{journal.stretch}:{message.role}",
            role=message.role,
            content=content,
            untrusted=message.untrusted,
            attachments=message.attachments,
            transcript=message.transcript,
            version=MESSAGE_VERSION,
            at=storage.config.clock(),
            correlation_id=result.correlation_id,
            agent_id=inputs.agent.id if inputs.agent else None,
            **(of_reply if message.role == "assistant" else {}),
        )
        for message, content in zip(result.messages, said, strict=True)
    ]


async def amend(storage: Storage, inputs: Inputs, privacy: Privacy, correlation_id: str) -> None:
    """Take the secrets that a turn has met since out of the messages that it has stored."""
    if not (inputs.conversation_id and privacy.vault.count_learned()):
        return
    async with storage.use(correlation_id) as store:
        since = await store.read_messages(inputs.conversation_id, max(inputs.recalled.seqs, default=0))
    own = [message for message in since if message.correlation_id == correlation_id]
    if amended := await privacy.scrub(lambda: _amended(own, privacy), not is_small(own)):
        async with storage.use(correlation_id) as store:
            await store.amend_messages(inputs.conversation_id, amended)
        storage.past.forget()


def _amended(messages: list[StoredMessage], privacy: Privacy) -> list[StoredMessage]:
    items = iter(privacy.kept([item for message in messages for item in message.transcript]))
    amended = []
    for old in messages:
        fields = old.model_dump(include={"tool_results", "citations", "pending", "inputs_needed"})
        fields = privacy.secret_filter.strip(
            fields | {"messages": [{"role": old.role, "content": old.content}]}
        )
        fields["content"] = fields.pop("messages")[0]["content"]
        fields["transcript"] = [next(items) for _ in old.transcript]
        if (new := StoredMessage.model_validate(vars(old) | fields)) != old:
            amended.append(new)
    return amended


def _exported(message: StoredMessage) -> dict[str, Any]:
    items = [item for item in message.transcript if item.kind != "reasoning"]
    return message.model_copy(update={"transcript": items}).model_dump(mode="json")


class Conversations:
    """`pipeline.conversations`. Somebody else's conversation raises `UnknownConversation`, as a missing one does."""

    def __init__(self, storage: Storage, recent: Recent, replies: KnownReplies) -> None:
        self._storage, self._recent, self._replies = storage, recent, replies

    async def get(self, conversation_id: str, *, user: User | str | None) -> Conversation:
        """One of this user's conversations. Raises `UnknownConversation` for any other."""
        async with self._storage.use() as store:
            conversation = await store.get_conversation(conversation_id) if is_id(conversation_id) else None
        if conversation is None or conversation.user_id != as_user(user).id:
            raise unknown(conversation_id)
        return conversation

    async def messages(
        self, conversation_id: str, *, user: User | str | None, after: int = 0, last: int | None = None
    ) -> list[StoredMessage]:
        """The messages with `seq` above `after`; only the `last` so many, if that is given."""
        await self.get(conversation_id, user=user)
        async with self._storage.use() as store:
            return await store.read_messages(conversation_id, after, last)

    async def rewind(self, conversation_id: str, *, user: User | str | None, keep: int) -> None:
        """Delete the messages whose `seq` is above `keep`."""
        last_turn, keep = (await self.get(conversation_id, user=user)).last_turn, max(keep, 0)
        async with self._storage.use() as store:
            # A turn whose end is deleted must not come back in a poll.
            if last_turn and last_turn in _ended(await store.read_messages(conversation_id, keep)):
                await store.update_conversation(conversation_id, {"last_turn": None})
            await store.drop_messages(conversation_id, keep)

    async def restore(
        self, conversation_id: str, messages: Sequence[StoredMessage], *, user: User | str | None
    ) -> None:
        """Undo a `rewind`: append these messages again, as `messages` gave them, unless they are still there."""
        await self.get(conversation_id, user=user)
        async with self._storage.use() as store:
            await store.append_messages(conversation_id, messages)

    async def export(self, user: User | str | None) -> list[dict[str, Any]]:
        """All of a user's conversations with their messages, as JSON. A model's reasoning is left out."""
        exported = []
        for conversation in await self._all(user):
            messages = list(map(_exported, await self.messages(conversation.id, user=user)))
            exported.append({**conversation.model_dump(mode="json"), "messages": messages})
        return exported

    async def erase(
        self, user: User | str | None, conversation_id: str | None = None, *, audit: bool = False
    ) -> int:
        """Delete one conversation or all of a user's, with their paused turns and kept results; count them.

        A running turn or sign-in stores nothing afterwards. The redacted audit stays unless `audit` is true.

        Erasing all also deletes the digests of the user's replies, and their MCP tokens. Other processes may hold
        erased messages in a cache for a while, but never show them.
        """
        user_id = as_user(user).id
        one = None if conversation_id is None else await self.get(conversation_id, user=user)
        await self._storage.mark_erased(user_id, conversation_id, audit)
        doomed = [one] if one else await self._all(user)
        for conversation in doomed:
            async with self._storage.use() as store:
                await store.delete_conversation(conversation.id)
        if conversation_id is None:  # so that a callback after the next mark finds no sign-in to finish
            async with self._storage.use() as store:
                await store.delete_turns(user_id=user_id)
        await self._storage.mark_erased(user_id, conversation_id, audit)  # for turns that began meanwhile
        async with self._storage.use() as store:
            await store.delete_turns(user_id=user_id, conversation_id=conversation_id)
        if audit:
            await self._storage.audit_log.flush()
            async with self._storage.use(bounded=False) as store:
                await store.prune_audit(TurnFilter(user_id=user_id, conversation_id=conversation_id))
        self._recent.clear()
        self._storage.past.forget()
        if conversation_id is None:
            self._replies.forget(user_id)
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
