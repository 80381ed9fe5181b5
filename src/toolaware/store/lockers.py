"""A user's secrets for a source of tools, such as OAuth tokens.

Each is a turn record whose id no caller can use, so that every store can hold it, expire it and erase it. It
never ends, since a store may drop ended records early.
"""

import hashlib
import json
import secrets
from collections.abc import Callable

from toolaware._support.sealing import Cipher, keys_of
from toolaware.errors import ConfigError
from toolaware.settings import Settings
from toolaware.store.erasure import Author, Erased
from toolaware.store.ports import DIGEST_PREFIX, Store, TurnRecord

_PROCESS_KEY = secrets.token_hex(32)  # for a store whose data ends with the process too


class StoreLocker:
    """A value opens only for its own user, source and name. One that no key opens counts as absent.

    Once the user has been erased since `author` began, it is empty and takes nothing: the id may be a new person's.
    """

    def __init__(
        self, store: Store, settings: Settings, time: Callable[[], float], author: Author, source: str
    ) -> None:
        if store.persistent and not settings.secret_key:
            raise ConfigError(
                "Signing in writes each user's tokens to the store, and only encrypted. Set secret_key "
                "(TOOL_AWARE_SECRET_KEY, 32 characters or more)."
            )
        self._store, self._time, self._author, self._source = store, time, author, source
        self._user_id = author.user_id or ""
        self._cipher = Cipher(keys_of(settings) or [_PROCESS_KEY])

    def _id(self, name: str) -> str:
        text = json.dumps([self._user_id, self._source, name])
        return f"{DIGEST_PREFIX}locker-{hashlib.sha256(text.encode()).hexdigest()[:40]}"

    def _open(self, record: TurnRecord | None) -> str | None:
        if not (record and record.result and record.expires_at > self._time()):
            return None
        try:
            return self._cipher.open(record.result, record.correlation_id).decode()
        except ValueError:
            return None

    async def get(self, name: str) -> str | None:
        found = await self._store.load_turns([place := self._id(name), *self._author.marks])
        records = {record.correlation_id: record for record in found}
        try:
            self._author.check(map(records.get, self._author.marks))
        except Erased:
            return None
        return self._open(records.get(place))

    async def swap(self, name: str, expected: str | None, value: str | None, ttl: float) -> bool:
        old = await self._store.load_turn(place := self._id(name))
        if self._author.is_erased:
            raise self._author.refusal()
        if self._open(old) != expected:
            return False
        new = TurnRecord(
            place,
            self._user_id,
            "",
            version=old.version + 1 if old else 1,
            expires_at=0.0 if value is None else self._time() + ttl,
            result=None if value is None else self._cipher.seal(value.encode(), place),
        )
        with self._author.writing():
            return await self._store.save_turn(new)
