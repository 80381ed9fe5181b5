"""Knowing our own replies again in a history that the host keeps, by a digest of each.

A digest is a turn record whose id no caller can use, so that every store can hold it, expire it and erase it.
Its `status` is `untrusted` or `trusted`, and only ever changes to the first.
"""

import asyncio
import hashlib
import hmac
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from toolaware._support.sealing import keys_of
from toolaware.dto import Message, TurnResult
from toolaware.errors import StoreUnavailable
from toolaware.service.storage import Storage
from toolaware.store import Store, TurnRecord
from toolaware.store.ports import DIGEST_PREFIX

DIGESTED_CHARS = 20_000
MAX_UNSAVED = 10_000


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
        if not (result.messages and result.messages[-1].untrusted):
            return
        expires_at = self._config.time() + self._config.settings.digest_ttl
        for name in {self._ids(user_id, text)[0] for text in (result.reply, published())}:
            record = TurnRecord(name, user_id, "", 1, "ended", "untrusted", expires_at=expires_at)
            if len(self._unsaved) < MAX_UNSAVED:
                self._unsaved[name] = record
        with suppress(StoreUnavailable):
            for name, record in list(self._unsaved.items()):
                async with self._storage.use(result.correlation_id) as store:
                    await _save(store, record)
                self._unsaved.pop(name, None)
        await self._storage.sweep()

    async def marked(self, user_id: str, history: Sequence[Message]) -> list[Message]:
        """`history` with the marks that its replies had. If the store fails, every reply gets one."""
        ids = {
            at: self._ids(user_id, message.content)
            for at, message in enumerate(history)
            if message.role == "assistant" and not message.untrusted
        }
        try:
            known = await self._load([name for names in ids.values() for name in names]) if ids else {}
            untrusted = {at for at, names in ids.items() if any(name in known for name in names)}
        except StoreUnavailable:
            untrusted = set(ids)
        return [
            m.model_copy(update={"untrusted": True}) if at in untrusted else m for at, m in enumerate(history)
        ]

    async def _load(self, names: list[str]) -> dict[str, TurnRecord]:
        async with self._storage.use() as store:
            if load_turns := getattr(store, "load_turns", None):
                records = await load_turns(names)
            else:
                records = await asyncio.gather(*map(store.load_turn, dict.fromkeys(names)))
        now = self._config.time()
        found = (*records, *map(self._unsaved.get, names))
        return {record.correlation_id: record for record in found if record and record.expires_at > now}

    def forget(self, user_id: str) -> None:
        self._unsaved = {name: record for name, record in self._unsaved.items() if record.user_id != user_id}


async def _save(store: Store, record: TurnRecord) -> None:
    while not await store.save_turn(record):
        stored = await store.load_turn(record.correlation_id)
        record = replace(record, version=stored.version + 1 if stored else 1)
