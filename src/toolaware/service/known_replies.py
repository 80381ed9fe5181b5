"""Knowing our own replies again in a history that the host keeps, by a digest of each.

A digest is a turn record whose id no caller can use, so that every store can hold it, expire it and erase it.
Its `status` is `untrusted` or `trusted`, and only ever changes to the first. Its `claims` name the results that went
with that reply, and the turns that paused with it.
"""

import asyncio
import hashlib
import hmac
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from toolaware._support.sealing import keys_of
from toolaware.dto import Message, TurnResult
from toolaware.errors import StoreUnavailable
from toolaware.service.storage import Storage
from toolaware.store import Store, TurnRecord
from toolaware.store.ports import DIGEST_PREFIX
from toolaware.turn.privacy import Privacy

DIGESTED_CHARS = 20_000
MAX_UNSAVED = 10_000
MAX_CLAIMS = 50
_PAUSED = "paused:"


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

    async def keep(self, user_id: str, result: TurnResult, published: Callable[[], str]) -> None:
        """Remember the reply, and its `published` form. If the store fails, the next reply tries again."""
        reply, gate = result.messages[-1] if result.messages else None, self._config.gate
        if not (reply and (reply.untrusted or reply.results or (gate and gate.cross_check))):
            return
        claims = (_digest(reply), *([_PAUSED + result.correlation_id] if result.pending else ()))
        status, expires_at = (
            "untrusted" if reply.untrusted else "trusted",
            self._config.time() + self._config.settings.digest_ttl,
        )
        for name in {self._ids(user_id, text)[0] for text in (result.reply, published())}:
            record = TurnRecord(name, user_id, "", 1, "ended", status, expires_at=expires_at, claims=claims)
            if len(self._unsaved) < MAX_UNSAVED:
                self._unsaved[name] = _joined(self._unsaved.get(name), record)
        with suppress(StoreUnavailable):
            for name, record in list(self._unsaved.items()):
                async with self._storage.use(result.correlation_id) as store:
                    await _save(store, record)
                self._unsaved.pop(name, None)
        await self._storage.sweep()

    async def recognise(self, user_id: str, history: Sequence[Message]) -> tuple[list[Message], list[str]]:
        """`history` with the marks that its replies had, and the turns that paused with its last message.

        Results that are not known as ours are untrusted, and lose their secrets. So is any unknown reply, under
        `cross_check` or while the store fails.
        """
        ids = {
            at: self._ids(user_id, message.content)
            for at, message in enumerate(history)
            if message.role == "assistant"
            and (message.results or not message.untrusted or at == len(history) - 1)
        }
        doubts = bool(self._config.gate and self._config.gate.cross_check)
        try:
            known = await self._load([name for names in ids.values() for name in names]) if ids else {}
        except StoreUnavailable:
            known, doubts = {}, True
        marked, claims = [], set[str]()
        for at, message in enumerate(history):
            records = [known[name] for name in ids.get(at, ()) if name in known]
            claims = {claim for record in records for claim in record.claims}
            if message.results and _digest(message) not in claims:
                privacy = Privacy(self._config.redactor)
                results = [privacy.stripped(result, "args", "result", "error") for result in message.results]
                message = Message(message.role, message.content, True, results)
            elif any(r.status == "untrusted" for r in records) or (doubts and at in ids and not records):
                message = message.model_copy(update={"untrusted": True})
            marked.append(message)
        return marked, [claim.removeprefix(_PAUSED) for claim in claims if claim.startswith(_PAUSED)]

    async def _load(self, names: list[str]) -> dict[str, TurnRecord]:
        async with self._storage.use() as store:
            if load_turns := getattr(store, "load_turns", None):
                records = await load_turns(names)
            else:
                records = await asyncio.gather(*map(store.load_turn, dict.fromkeys(names)))
        now = self._config.time()
        known: dict[str, TurnRecord] = {}
        for record in (*records, *map(self._unsaved.get, names)):
            if record and record.expires_at > now:
                known[record.correlation_id] = _joined(known.get(record.correlation_id), record)
        return known

    def forget(self, user_id: str) -> None:
        self._unsaved = {name: record for name, record in self._unsaved.items() if record.user_id != user_id}


def _digest(reply: Message) -> str:
    """Of its results, which hold no secret."""
    content = [[step.tool_id, step.args, step.result, step.error] for step in reply.results]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _joined(old: TurnRecord | None, new: TurnRecord) -> TurnRecord:
    """The record of a text that was the reply twice."""
    if old is None:
        return new
    claims = tuple(dict.fromkeys((*new.claims, *old.claims)))[:MAX_CLAIMS]
    return replace(new, claims=claims, status="untrusted" if old.status == "untrusted" else new.status)


async def _save(store: Store, record: TurnRecord) -> None:
    while not await store.save_turn(record):
        stored = await store.load_turn(record.correlation_id)
        record = replace(_joined(stored, record), version=stored.version + 1 if stored else 1)
