"""The memory behind every cache of the library, bounded in entries and in bytes."""

import gc
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

from toolaware._support import threads

V = TypeVar("V")
P = ParamSpec("P")

MB = 1_000_000
QUICKLY_WEIGHED = 200_000  # bytes, which take a millisecond or so

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})


def weigh(value: object, most: float = float("inf"), apart: tuple[type, ...] = ()) -> int:
    """About the bytes that `value` keeps alive, or some number above `most`.

    Functions, classes, modules and instances of `apart` are there anyway, and do not count.
    """
    total, waiting, seen, apart = 0, [value], set(), (ModuleType, *apart)
    while waiting and total <= most:
        each = waiting.pop()
        if type(each) in _PLAIN:  # one that stands in two places counts twice
            total += each.__sizeof__()
        elif id(each) not in seen and not (callable(each) or isinstance(each, apart)):
            seen.add(id(each))
            total += sys.getsizeof(each)
            if total <= most:
                # The collector does not list a dict's keys if all are text.
                waiting += (*each, *each.values()) if type(each) is dict else gc.get_referents(each)
    return total


async def weigh_aside(value: object, most: float, apart: tuple[type, ...] = ()) -> int:
    """`weigh`, off the event loop if there is much to it."""
    weight = weigh(value, QUICKLY_WEIGHED, apart)
    return weight if weight <= QUICKLY_WEIGHED else await threads.work(weigh, value, most, apart)


class Ledger:
    """The weights of some entries, oldest first, and which must go to keep to `size` of them and `max_bytes`."""

    def __init__(self, size: int, max_bytes: int) -> None:
        self._size, self._max_bytes = size, max_bytes
        self._weights: OrderedDict[Any, int] = OrderedDict()
        self._heavy: OrderedDict[Any, None] = OrderedDict()  # those above an even share
        self.bytes = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._weights

    def weight(self, key: Hashable) -> int:
        return self._weights.get(key, 0)

    def note(self, key: Hashable, weight: int) -> None:
        """Set its weight. A key that is there keeps its place."""
        self.bytes += weight - self.weight(key)
        self._weights[key] = weight
        if weight * self._size > self._max_bytes:
            self._heavy[key] = None
        else:
            self._heavy.pop(key, None)

    def touch(self, key: Hashable) -> None:
        self._weights.move_to_end(key)
        if key in self._heavy:
            self._heavy.move_to_end(key)

    def drop(self, key: Hashable) -> None:
        self.bytes -= self._weights.pop(key, 0)
        self._heavy.pop(key, None)

    def excess(self, spare: Hashable = None) -> Iterator[Any]:
        """Drop and yield keys until the rest fit. Heavy ones make room first, so a few cannot push out many."""
        while len(self._weights) > self._size:
            self.drop(key := next(iter(self._weights)))
            yield key
        while self.bytes > self._max_bytes:
            key = next((key for keys in (self._heavy, self._weights) for key in keys if key != spare), spare)
            if key == spare:
                return
            self.drop(key)
            yield key


class LRU(Generic[V]):
    """Keeps the entries that were last used: at most `size`, and `max_bytes` together. Safe across threads.

    `weight` gives the bytes of a key and its value, where `weigh` would be slow or count what is shared.
    """

    def __init__(
        self, size: int, max_bytes: int = 8 * MB, weight: Callable[[Any, V], int] | None = None
    ) -> None:
        self._size, self._max_bytes = size, max_bytes
        self._weight = weight or (lambda key, value: weigh((key, value), max_bytes))
        self._entries: dict[Hashable, V] = {}
        self._ledger = Ledger(size, max_bytes)
        self._lock = threading.Lock()

    @property
    def bytes(self) -> int:
        return self._ledger.bytes

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if (value := self._entries.get(key)) is not None:
                self._ledger.touch(key)
            return value

    def put(self, key: Hashable, value: V, weight: int | None = None) -> V:
        """One that is heavier than the whole cache is not kept."""
        weight = self._weight(key, value) if weight is None else weight
        with self._lock:
            self._ledger.drop(key)
            self._entries[key] = value
            self._fit(key, weight)
        return value

    def reweigh(self, key: Hashable) -> None:
        """Its value has changed in place."""
        with self._lock:
            if key in self._entries:
                self._fit(key, self._weight(key, self._entries[key]))

    def _fit(self, key: Hashable, weight: int) -> None:
        if weight > self._max_bytes:
            self._ledger.drop(key)
            del self._entries[key]
            return
        self._ledger.note(key, weight)
        for old in self._ledger.excess(spare=key):
            del self._entries[old]

    def clear(self) -> None:
        with self._lock:
            self._entries, self._ledger = {}, Ledger(self._size, self._max_bytes)


def cached(size: int, max_bytes: int = 16 * MB) -> Callable[[Callable[P, V]], Callable[P, V]]:
    """`functools.lru_cache` with a bound in bytes, for arguments whose size others choose."""

    def decorate(function: Callable[P, V]) -> Callable[P, V]:
        cache: LRU[tuple[V]] = LRU(size, max_bytes)

        @wraps(function)
        def remembering(*args: P.args, **keywords: P.kwargs) -> V:
            key = (*args, *keywords.items()) if keywords else args
            return (cache.get(key) or cache.put(key, (function(*args, **keywords),)))[0]

        return remembering

    return decorate
