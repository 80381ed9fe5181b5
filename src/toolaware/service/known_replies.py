"""Knowing our own replies again in a history that the host keeps, by a digest of each.

A digest is a turn record whose id no caller can use, so that every store can hold it, expire it and erase it.
Its `status` is `untrusted` or `trusted`, and only ever changes to the first. Each of its `claims` is one time that
this text was the reply, as the JSON of an `_Occasion`.
"""

import hashlib
import hmac
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from toolaware._support import threads
from toolaware._support.json_values import is_small
from toolaware._support.sealing import keys_of
from toolaware.dto import Message, TurnResult
from toolaware.errors import StoreUnavailable
from toolaware.history.calls import NO_RESULT
from toolaware.notices.answers import approves, declines
from toolaware.service.storage import Storage
from toolaware.store import Store, TurnRecord
from toolaware.store.ports import DIGEST_PREFIX
from toolaware.turn.journal import Inputs
from toolaware.turn.privacy import CONTENT, Privacy

DIGESTED_CHARS = 20_000
MAX_UNSAVED = 10_000
MAX_OCCASIONS = 50


class Question(NamedTuple):
    """A turn that paused, and the steps that it asked about."""

    correlation_id: str
    steps: list[str]


class Recognised(NamedTuple):
    history: list[Message]
    has_all_calls: bool
    questions: list[Question]  # those that the last message may be
    remembered: list[str]


class _Occasion(NamedTuple):
    results: str  # a digest of them
    conversation: str  # a digest of what the user had said
    remembered: list[str]
    question: list[Any] | None
    transcript: str = ""  # a digest of it


class KnownReplies:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._config = storage, storage.config
        self._keys = [*keys_of(self._config.settings), ""]  # a process with no key may share the store
        self._unsaved: dict[str, TurnRecord] = {}  # while the store is down

    def _ids(self, user_id: str, reply: str) -> list[str]:
        """The reply's id under each key. White space is not compared, since stores and browsers change it."""
        text = f"{user_id}\0{''.join(reply.split())[:DIGESTED_CHARS]}".encode()
        keys = (f"toolaware reply {key}".encode() for key in self._keys)
        return [DIGEST_PREFIX + hmac.new(key, text, hashlib.sha256).hexdigest()[:32] for key in keys]

    def _conversation(self, user_id: str, messages: Sequence[Message]) -> str:
        """The same reply can stand in two conversations, and what one has remembered must not reach the other."""
        said = [message.content for message in messages if message.role == "user"]
        said[1:] = [text for text in said[1:] if not (approves(text) or declines(text))]
        return self._ids(user_id, hashlib.sha256(json.dumps(said).encode()).hexdigest())[0][1:17]

    async def keep(self, inputs: Inputs, result: TurnResult, published: Callable[[], str]) -> None:
        """Remember the reply, and its `published` form. If the store fails, the next reply tries again."""
        reply, gate = result.messages[-1] if result.messages else None, self._config.gate
        if not (
            reply
            and (
                reply.untrusted
                or reply.results
                or _has_calls(reply)
                or inputs.remembered
                or (gate and gate.cross_check)
            )
        ):
            return
        user_id, said = inputs.user.id, [*inputs.history, Message("user", inputs.message)]
        question = [result.correlation_id, [step.id for step in result.pending]] if result.pending else None
        digests = await threads.work_if(
            not is_small([reply, said]),
            lambda: (_digest(reply), self._conversation(user_id, said), _transcript_digest(reply)),
        )
        claims = (json.dumps(_Occasion(*digests[:2], inputs.remembered, question, digests[2])),)
        status, expires_at = (
            "untrusted" if reply.untrusted else "trusted",
            self._config.time() + self._config.settings.digest_ttl,
        )
        for name in {self._ids(user_id, text)[0] for text in {result.reply, published()}}:
            record = TurnRecord(name, user_id, "", 1, "ended", status, expires_at=expires_at, claims=claims)
            if len(self._unsaved) < MAX_UNSAVED:
                self._unsaved[name] = _joined(self._unsaved.get(name), record)
        with suppress(StoreUnavailable):
            for name, record in list(self._unsaved.items()):
                async with self._storage.use(result.correlation_id) as store:
                    await _save(store, record)
                self._unsaved.pop(name, None)
        await self._storage.sweep()

    async def recognise(self, user_id: str, history: Sequence[Message]) -> Recognised:
        """`history` with the marks that its replies had, and what else is known of them.

        Results that are not known as ours are untrusted, and lose their secrets. So is any unknown reply, under
        `cross_check` or while the store fails.
        """
        doubts = bool(self._config.gate and self._config.gate.cross_check)
        replies = [at for at, message in enumerate(history) if message.role == "assistant"]
        asked = [
            at
            for at in replies
            if doubts or history[at].results or not history[at].untrusted or at == replies[-1]
        ]
        is_large = not is_small(history)
        ids = await threads.work_if(
            is_large, lambda: {at: self._ids(user_id, history[at].content) for at in asked}
        )
        try:
            known = await self._load([name for names in ids.values() for name in names]) if ids else {}
        except StoreUnavailable:
            known, doubts = {}, True
        return await threads.work_if(is_large, partial(self._marked, user_id, history, ids, known, doubts))

    def _marked(
        self,
        user_id: str,
        history: Sequence[Message],
        ids: dict[int, list[str]],
        known: dict[str, TurnRecord],
        doubts: bool,
    ) -> Recognised:
        replies = [at for at, message in enumerate(history) if message.role == "assistant"]
        marked, has_all_calls, occasions = list(history), _is_in_turns(history), list[_Occasion]()
        for at, message in enumerate(history):
            records = [known[name] for name in ids.get(at, ()) if name in known]
            if message.role == "assistant":
                occasions = [_Occasion(*json.loads(claim)) for record in records for claim in record.claims]
            digests = {each.results for each in occasions} if records else set()
            is_whole = _digest(message) in digests if message.results else digests == {_digest(message)}
            has_all_calls &= is_whole or message.role != "assistant"
            if message.role == "assistant" and not _has_its_own_transcript(message, occasions, doubts):
                marked[at] = message = message.model_copy(update={"transcript": []})
            if message.results and not is_whole:
                privacy = Privacy(self._config.redactor)
                results = [privacy.stripped(result, *CONTENT) for result in message.results]
                marked[at] = Message(message.role, message.content, True, results, message.attachments)
            elif any(r.status == "untrusted" for r in records) or (doubts and at in ids and not records):
                marked[at] = message.model_copy(update={"untrusted": True})
        ends_in_a_reply = replies[-1:] == [len(history) - 1]
        questions = [Question(*each.question) for each in occasions if each.question and ends_in_a_reply]
        conversation = self._conversation(user_id, history[: replies[-1]]) if occasions else ""
        # Two conversations can be alike word for word, and then only what both have remembered holds.
        alike = [set(each.remembered) for each in occasions if each.conversation == conversation]
        remembered = sorted(set.intersection(*alike)) if alike else []
        return Recognised(marked, has_all_calls, questions, remembered)

    async def _load(self, names: list[str]) -> dict[str, TurnRecord]:
        async with self._storage.use() as store:
            records = await store.load_turns(names)
        now = self._config.time()
        known: dict[str, TurnRecord] = {}
        for record in (*records, *map(self._unsaved.get, names)):
            if record and record.expires_at > now:
                known[record.correlation_id] = _joined(known.get(record.correlation_id), record)
        return known

    def forget(self, user_id: str) -> None:
        self._unsaved = {name: record for name, record in self._unsaved.items() if record.user_id != user_id}


def _is_in_turns(history: Sequence[Message]) -> bool:
    """Whether each message of the user's has its reply, and no call was made outside them."""
    roles = [message.role for message in history if message.role != "system"]
    return "tool" not in roles and ("user", "user") not in pairwise([*roles, "user"])


def _digest(reply: Message) -> str:
    """Of its results, which hold no secret."""
    steps = (
        json.dumps([step.tool_id, step.args, step.result, step.error], sort_keys=True)
        for step in reply.results
    )
    return hashlib.sha256("".join(steps).encode()).hexdigest()[:16]


def _has_calls(reply: Message) -> bool:
    return any(item.kind == "call" for item in reply.transcript)


def _transcript_digest(reply: Message) -> str:
    text = json.dumps([item.model_dump(mode="json") for item in reply.transcript], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _has_its_own_transcript(reply: Message, occasions: Sequence[_Occasion], doubts: bool) -> bool:
    """Whether a transcript can stay. One that is not known as ours may pass no output off as trusted."""
    if reply.untrusted or not reply.transcript:
        return True
    if occasions and _transcript_digest(reply) in {each.transcript for each in occasions}:
        return True
    if occasions and doubts:  # then every reply has a digest
        return False
    return all(item.kind != "result" or item.text == NO_RESULT for item in reply.transcript)


def _joined(old: TurnRecord | None, new: TurnRecord) -> TurnRecord:
    """The record of a text that was the reply twice."""
    if old is None:
        return new
    claims = tuple(dict.fromkeys((*new.claims, *old.claims)))[:MAX_OCCASIONS]
    return replace(new, claims=claims, status="untrusted" if old.status == "untrusted" else new.status)


async def _save(store: Store, record: TurnRecord) -> None:
    while not await store.save_turn(record):
        stored = await store.load_turn(record.correlation_id)
        record = replace(_joined(stored, record), version=stored.version + 1 if stored else 1)
