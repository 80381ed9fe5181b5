"""Keeping a turn that outlives an erasure from storing anything again, in whichever process it runs.

An erasure leaves a mark: a turn record whose id is a digest of what was erased, and whose `lease_until` is when.
A store refuses a write whose author began before such a mark, in the same step in which it would write.
The times are the system's, since the host's clock may stand still.
"""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, Self

from toolaware.errors import StoreUnavailable
from toolaware.store.ports import DIGEST_PREFIX, JournalStore, TurnRecord

MARK_PREFIX = f"{DIGEST_PREFIX}erased-"
MARK_SECONDS = 24 * 3600

Part = Literal["content", "audit"]


class Erased(StoreUnavailable):
    """The user or the conversation was erased while the turn ran, so nothing was stored."""


@dataclass
class Author:
    """Whom a write is for. With no `user_id`, it may go to anybody's conversation."""

    user_id: str | None = None
    marks: Sequence[str] = ()  # the ids of those that would concern it
    began: float = 0.0
    is_erased: bool = False  # a store has said so

    @classmethod
    def of(cls, user_id: str, conversation_id: str | None, part: Part, ago: float = 0.0) -> Self:
        marks = [_mark_id(user_id, scope, part) for scope in {None, conversation_id}]
        return cls(user_id, marks, time.time() - ago)

    @classmethod
    def joint(cls, authors: Sequence["Author"]) -> Self:
        """Refused if any of these would be, and perhaps if none would."""
        marks = {mark for each in authors for mark in each.marks}
        return cls(None, list(marks), min(each.began for each in authors))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """What the block asks of a store is for this author."""
        token = author.set(self)
        try:
            yield
        finally:
            author.reset(token)

    def check(self, marks: Iterable[TurnRecord | None]) -> None:
        """Given the records that `self.marks` name, raise `Erased` if one was left since it began."""
        if any(mark.lease_until > self.began for mark in marks if mark):
            raise self.refusal()

    def refusal(self) -> Erased:
        self.is_erased = True
        return Erased("Its user or conversation has been erased.")

    def owns(self, user_id: str | None) -> bool:
        return self.user_id in (None, user_id)

    def check_owner(self, user_id: str | None) -> None:
        """Given whose a conversation is now, or `None` if it is gone, raise unless it is still the author's."""
        if not self.owns(user_id):
            raise StoreUnavailable("The conversation was deleted while the turn ran.")


author: ContextVar[Author] = ContextVar("author", default=Author())  # noqa: B039 (with no marks, it never changes)


async def mark(
    store: JournalStore, user_id: str, conversation_id: str | None, part: Part, now: float
) -> None:
    """Refuse this part of what the turns that have begun by now would store. `now` is by the host's clock."""
    name = _mark_id(user_id, conversation_id, part)
    while True:
        old = await store.load_turn(name)
        version, expires_at = old.version + 1 if old else 1, now + MARK_SECONDS
        new = TurnRecord(
            name, MARK_PREFIX, "", version, "ended", lease_until=time.time(), expires_at=expires_at
        )
        if await store.save_turn(new):
            return


def _mark_id(user_id: str, conversation_id: str | None, part: Part) -> str:
    return (
        MARK_PREFIX + hashlib.sha256(json.dumps([user_id, conversation_id, part]).encode()).hexdigest()[:32]
    )
