"""Knowing our own replies again in a history that the host keeps, by a digest of each. Any other is untrusted.

A digest is a turn record whose id no caller can use, so that every store can hold it, expire it and erase it.
Its `status` is `untrusted` or `trusted`, and only ever changes to the first. Each of its `claims` is one time that
this text was the reply, as the JSON of an `_Occasion`.
"""

import hashlib
import hmac
import json
from collections.abc import Callable, Iterator, Sequence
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
from toolaware.service import patience
from toolaware.service.storage import Storage
from toolaware.store import Store, TurnRecord
from toolaware.store.ports import DIGEST_PREFIX
from toolaware.turn.journal import UNKNOWN, Journal
from toolaware.turn.privacy import CONTENT, Privacy

MAX_UNSAVED = 10_000
MAX_OCCASIONS = 50


class Question(NamedTuple):
    """A turn that paused, the steps that it asked about, and how often it had been resumed by then."""

    correlation_id: str
    steps: list[str]
    stretch: int | None = None
    is_last: bool = True  # nothing follows it in the conversation


class Recognised(NamedTuple):
    history: list[Message]
    has_all_writes: bool
    question: Question | None  # the latest
    remembered: list[str]
    turns: dict[int, str]  # by place
    is_unread: bool = False  # the store failed


class _Occasion(NamedTuple):
    results: str  # a digest of them
    conversation: str  # a digest of what the user had said
    remembered: list[str]
    question: list[Any] | None
    transcript: str = ""  # a digest of it
    planned_a_write: bool = True
    correlation_id: str = ""


class KnownReplies:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._config = storage, storage.config
        keys = [*keys_of(self._config.settings), ""]  # a process with no key may share the store
        self._keys = [f"toolaware reply {key}".encode() for key in keys]
        self._unsaved: dict[str, TurnRecord] = {}  # while the store is down

    def _ids(self, user_id: str, reply: str) -> Iterator[str]:
        """The reply's id under each key. White space is not compared, since stores and browsers change it."""
        text = f"{user_id}\0{''.join(reply.split())}".encode()
        return (DIGEST_PREFIX + hmac.digest(key, text, "sha256").hex()[:32] for key in self._keys)

    def _conversation(self, user_id: str, messages: Sequence[Message]) -> str:
        """The same reply can stand in two conversations, and what one has remembered must not reach the other."""
        said = [message.content for message in messages if message.role == "user"]
        said[1:] = [text for text in said[1:] if not (approves(text) or declines(text))]
        return next(self._ids(user_id, hashlib.sha256(json.dumps(said).encode()).hexdigest()))[1:17]

    async def keep(self, journal: Journal, result: TurnResult, published: Callable[[], str]) -> None:
        """Remember the reply, and its `published` form. If the store fails, the next reply tries again."""
        if not result.messages:
            return
        inputs, reply, steps = (
            journal.inputs,
            result.messages[-1],
            [step.id for step in result.pending if not step.by],
        )
        user_id, said = inputs.user.id, [*inputs.history, Message("user", inputs.message)]

        def occasion() -> _Occasion:
            return _Occasion(
                _digest(reply),
                self._conversation(user_id, said),
                inputs.remembered,
                [result.correlation_id, steps, journal.stretch] if steps else None,
                _transcript_digest(reply),
                any(step.is_write for step in journal.steps),
                result.correlation_id,
            )

        claims = (json.dumps(await threads.work_if(not is_small([reply, said]), occasion)),)
        status, expires_at = (
            "untrusted" if reply.untrusted else "trusted",
            self._config.time() + self._config.settings.digest_ttl,
        )
        for name in {next(self._ids(user_id, text)) for text in {result.reply, published()}}:
            record = TurnRecord(name, user_id, "", 1, "ended", status, expires_at=expires_at, claims=claims)
            if len(self._unsaved) < MAX_UNSAVED:
                self._unsaved[name] = _joined(self._unsaved.get(name), record)
        if not await self._save_all(result.correlation_id) and steps and name not in self._storage.owed:
            # A yes may reach another process, which would take it for an earlier request in the same words.
            with patience.untimed():
                self._storage.owe(record, partial(self._save_all, result.correlation_id))
        await self._storage.sweep()

    async def _save_all(self, correlation_id: str) -> bool:
        with suppress(StoreUnavailable):
            for name, record in list(self._unsaved.items()):
                async with self._storage.use(correlation_id) as store:
                    await _save(store, record)
                if self._unsaved.get(name) is record:  # else it has been the reply again meanwhile
                    self._unsaved.pop(name, None)
            return True
        return False

    async def recognise(self, user_id: str, history: Sequence[Message], is_vouched_for: bool) -> Recognised:
        """`history` with the marks that its replies had, and what else is known of them.

        A reply that is not known is untrusted, unless the host vouches for it. Results that are not known always
        are, and lose their secrets.
        """
        replies = [at for at, message in enumerate(history) if message.role == "assistant"]
        is_large = not is_small(history)
        ids = await threads.work_if(
            is_large, lambda: {at: [*self._ids(user_id, history[at].content)] for at in replies}
        )
        is_unread = False
        try:
            known = await self._load([name for names in ids.values() for name in names]) if ids else {}
        except StoreUnavailable:
            known, is_unread = {}, True
        records = {at: [known[name] for name in names if name in known] for at, names in ids.items()}
        mark = partial(self._marked, user_id, history, records, is_vouched_for and not is_unread)
        return (await threads.work_if(is_large, mark))._replace(is_unread=is_unread)

    def _marked(
        self,
        user_id: str,
        history: Sequence[Message],
        records: dict[int, list[TurnRecord]],
        is_vouched_for: bool,
    ) -> Recognised:
        marked, has_all_writes, turns = list(history), _is_in_turns(history), {}
        occasions, asked = list[_Occasion](), dict[int, list[_Occasion]]()
        for at, message in enumerate(history):
            if message.role != "assistant" and not message.results:
                continue
            own = records.get(at, [])
            occasions = [_Occasion(*json.loads(claim)) for record in own for claim in record.claims]
            is_whole = _digest(message) in {each.results for each in occasions}
            has_no_write = bool(occasions) and not any(each.planned_a_write for each in occasions)
            has_all_writes &= has_no_write or (is_whole and bool(message.results))
            digest = _transcript_digest(message) if message.transcript and occasions else None
            exact = [each for each in occasions if each.transcript == digest]
            if len(likely := exact or occasions) == 1:
                turns[at] = likely[0].correlation_id
            if questions := [each for each in likely if each.question]:
                asked[at] = questions
            is_untrusted = any(r.status == "untrusted" for r in own) or not (own or is_vouched_for)
            if message.results and not is_whole:
                privacy = Privacy(self._config.redactor)
                results = [privacy.stripped(result, *CONTENT) for result in message.results]
                marked[at] = Message(message.role, message.content, True, results, message.attachments)
            else:
                marked[at] = _with_mark(message, is_untrusted, is_its_own=bool(exact), is_known=bool(own))
        question = self._question(user_id, history, asked) if asked else None
        return Recognised(
            marked, has_all_writes, question, self._remembered(user_id, history, occasions), turns
        )

    def _question(
        self, user_id: str, history: Sequence[Message], asked: dict[int, list[_Occasion]]
    ) -> Question:
        """Which time that the last request was made is meant: the latest in this conversation, or else in any."""
        at = max(asked)
        occasions = asked[at]
        conversation = self._conversation(user_id, history[:at]) if len(occasions) > 1 else ""
        here = [each for each in occasions if each.conversation == conversation] or occasions
        questions = [Question(*each.question) for each in here if each.question]
        of_turn = [each for each in reversed(questions) if each.correlation_id == questions[0].correlation_id]
        times = 0  # one turn can ask in the same words twice
        for place in reversed(asked):
            times += history[place].content == history[at].content
            if place and history[place - 1].role == "user" and not approves(history[place - 1].content):
                break  # the turn began there
        question = of_turn[min(times, len(of_turn)) - 1]
        return question._replace(is_last=all(message.role == "system" for message in history[at + 1 :]))

    def _remembered(self, user_id: str, history: Sequence[Message], of_last: list[_Occasion]) -> list[str]:
        """Two conversations can be alike word for word, and then only what both have remembered holds."""
        if not any(each.remembered for each in of_last):
            return []
        last = max(at for at, message in enumerate(history) if message.role == "assistant")
        conversation = self._conversation(user_id, history[:last])
        alike = [set(each.remembered) for each in of_last if each.conversation == conversation]
        return sorted(set.intersection(*alike)) if alike else []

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
        + (json.dumps([step.untrusted_fields, step.handle]) if step.untrusted_fields else "")
        for step in reply.results
    )
    return hashlib.sha256("".join(steps).encode()).hexdigest()[:16]


def _transcript_digest(reply: Message) -> str:
    text = json.dumps([item.model_dump(mode="json") for item in reply.transcript], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _with_mark(reply: Message, is_untrusted: bool, is_its_own: bool, is_known: bool) -> Message:
    """A transcript that is not known as ours may pass no text off as trusted, and tells nothing of its sources."""
    is_untrusted, items = is_untrusted or reply.untrusted, reply.transcript
    if is_untrusted and not is_its_own:
        items = [item.but(sources=(UNKNOWN,)) for item in items]
    elif not is_its_own and (is_known or any(i.kind == "result" and i.text != NO_RESULT for i in items)):
        items = []
    if (is_untrusted, items) == (reply.untrusted, reply.transcript):
        return reply
    return reply.model_copy(update={"untrusted": is_untrusted, "transcript": items})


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
