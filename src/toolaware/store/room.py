"""Sharing out memory for what must not be dropped to make room."""

from collections import Counter
from collections.abc import Iterable

from toolaware.errors import StoreUnavailable


class Room:
    """A user may hold no more than is then left free, so that nobody can take it all from the others."""

    def __init__(self, max_bytes: int, purpose: str) -> None:
        self._max_bytes, self._free, self._purpose = max_bytes, max_bytes, purpose
        self._entries: dict[str, tuple[str, int]] = {}
        self._by_user: Counter[str] = Counter()

    def weight(self, key: str) -> int:
        return self._entries[key][1] if key in self._entries else 0

    def fits(self, user_id: str, more: int, without: Iterable[str] = ()) -> bool:
        held, free = self._by_user[user_id] + more, self._free - more
        for owner, weight in map(self._entries.__getitem__, without):
            held, free = held - weight * (owner == user_id), free + weight
        return more <= 0 or held <= free

    def has_much(self, user_id: str, more: int) -> bool:
        """Whether they would then hold over a tenth of all the room."""
        return (self._by_user[user_id] + more) * 10 > self._max_bytes

    def demand(self, user_id: str, more: int) -> None:
        if not self.fits(user_id, more):
            raise StoreUnavailable(
                f"The memory store has no room for more of this user's {self._purpose}. "
                "Use a SQL store, or pass MemoryStore(max_bytes=...)."
            )

    def note(self, key: str, user_id: str, weight: int) -> None:
        self.drop(key)
        self._entries[key] = (user_id, weight)
        self._by_user[user_id] += weight
        self._free -= weight

    def drop(self, key: str) -> None:
        if key in self._entries:
            user_id, weight = self._entries.pop(key)
            self._free += weight
            self._by_user[user_id] -= weight
            if not self._by_user[user_id]:
                del self._by_user[user_id]
