"""Turning any value into bounded JSON, and showing it within a budget."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time, timedelta
from enum import Enum
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import PydanticSerializationError, to_json

from toolaware._support.yielding import giving_way
from toolaware.dto.base import ATOMS, DTO, valid_text
from toolaware.dto.transcript import Item

MAX_RESULT_CHARS = 1_000_000
MAX_DEPTH = 32
MAX_INT_BITS = 1000
SMALL_CHARS = 20_000  # more than this is worked on off the event loop
QUICK_CHARS = 200_000  # or this, where it is only copied or written out
TOO_DEEP = f"[cut: nested deeper than {MAX_DEPTH}]"
CUT_NOTE = re.compile(  # what stands where a part of a value was left out
    r"\[cut: (?:[\d,]+ of [\d,]+ characters shown|more \w+ follow|a cycle|a number too|nested deeper|the tool succ)"
    r"|\[[\d,]+ bytes of binary data\]"
)
_TEXTS, _CONTAINERS, _SCALARS = (str, bytes), (dict, list, tuple), (int, float, date)
_ATOMIC = (Enum, str, int, float)


def normalise(value: Any, limit: int = MAX_RESULT_CHARS) -> tuple[Any, int]:
    """`value` as plain JSON of about `limit` characters at most, with each cut stated in place, and its size."""
    walk = Walk(limit)
    return walk.plain(value, 0), limit - walk.left


def is_small(value: Any, limit: int = SMALL_CHARS) -> bool:
    """Whether `value` is plain data, or DTOs, and is quick to walk. Nothing lazy is touched."""
    left, items = limit, [value]
    for item in items:  # which grows
        kind = type(item)
        if kind is str:
            left -= len(item)
        elif kind in ATOMS:
            continue
        elif kind is Item:  # most of its fields are empty, and a conversation has many
            left -= 40 + len(item.text)
            items += (item.arguments, item.reasoning) if item.arguments or item.reasoning else ()
        elif kind is list or kind is dict or isinstance(item, _CONTAINERS):
            if item and (left := left - 10 * len(item)) > 0:
                items += item.values() if isinstance(item, dict) else item
        elif isinstance(item, DTO):
            items += (item.__dict__,)
        elif isinstance(item, _TEXTS):
            left -= len(item)
        elif not isinstance(item, _SCALARS):
            return False
        if left <= 0:
            return False
    return True


class Walk:
    """One pass over a value. It takes anything: an object that it does not know becomes its `str()`."""

    def __init__(self, limit: int) -> None:
        self.left = limit
        self._parents: set[int] = set()

    def plain(self, value: Any, depth: int) -> Any:
        self.left -= 4
        kind = type(value)
        if kind is str and value.isascii() and (size := len(value)) <= self.left:  # most keys and values
            self.left -= size
            return value
        if value is None or kind is bool or (kind is int and -(2**64) < value < 2**64):
            return value
        if kind is not dict and kind is not list and isinstance(value, _ATOMIC):
            return self._atom(value, depth)
        if (name := id(value)) in self._parents:
            return "[cut: a cycle]"
        if depth >= MAX_DEPTH:
            return TOO_DEEP
        self._parents.add(name)
        try:
            return self._compound(value, depth + 1)
        finally:
            self._parents.discard(name)

    def _atom(self, value: Enum | str | float, depth: int) -> Any:
        if isinstance(value, Enum):
            return self.plain(self._member(value), depth)
        if isinstance(value, str):
            text = valid_text(cut(str(value), max(self.left, 100)))
            self.left -= len(text)
            return text
        if isinstance(value, int):
            return int(value) if value.bit_length() < MAX_INT_BITS else "[cut: a number too long to show]"
        return float(value) if math.isfinite(value) else str(value)

    def _compound(self, value: Any, depth: int) -> Any:
        if type(value) is list:
            return self._items(value, depth)
        if type(value) is dict or isinstance(value, Mapping):
            return self._pairs(value.items(), depth)
        if isinstance(value, bytes | bytearray | memoryview):
            return f"[{len(value):,} bytes of binary data]"
        if isinstance(value, BaseModel):
            try:
                return self.plain(_with_names(value.model_dump(by_alias=True), value), depth - 1)
            except ValueError:  # a cycle
                return self._pairs(((k, v) for k, v in value if not _excluded(value, k)), depth)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._pairs(((f.name, getattr(value, f.name)) for f in dataclasses.fields(value)), depth)
        if hasattr(value, "_asdict"):  # named tuples and database rows keep their names, so that masks apply
            return self._pairs(value._asdict().items(), depth)
        if isinstance(value, date | time):
            return self.plain(value.isoformat(), depth)
        if isinstance(value, timedelta):
            return value.total_seconds()
        if hasattr(value, "tolist"):  # NumPy
            return self.plain(value.tolist(), depth)
        if not isinstance(value, Iterable):
            return self.plain(self._text(value), depth)
        return self._items(value, depth)

    def _items(self, value: Iterable[Any], depth: int) -> list[Any]:
        items: list[Any] = []
        for item in giving_way(value):
            if self.left <= 0:
                return [*items, "[cut: more items follow]"]
            items.append(self.plain(item, depth))
        return items

    def _pairs(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, item in giving_way(pairs):
            if self.left <= 0:
                return {**fields, "…": "[cut: more fields follow]"}
            name = str(self.plain(key, depth))
            fields[name] = self.plain(item, depth)
        return fields

    def _member(self, member: Enum) -> Any:
        return member.value

    def _text(self, value: object) -> str:
        try:
            return str(value)
        except Exception:
            return f"<{type(value).__name__}>"


def _with_names(dumped: Any, source: Any) -> Any:
    """What pydantic made of `source`, with the names that it took from each named tuple."""
    if not isinstance(dumped, _CONTAINERS):
        return dumped
    if isinstance(source, RootModel):
        return _with_names(dumped, source.root)
    if isinstance(dumped, dict):
        fields = source if isinstance(source, Mapping) else _by_alias(source)
        return {key: _with_names(item, fields.get(key)) for key, item in dumped.items()}
    if not isinstance(source, list | tuple) or len(dumped) != len(source):  # a serializer has changed it
        return dumped
    items = list(map(_with_names, dumped, source))
    return dict(zip(source._fields, items, strict=True)) if hasattr(source, "_fields") else items


def _by_alias(source: Any) -> dict[str, Any]:
    declared = getattr(type(source), "__pydantic_fields__", {})
    values = {**getattr(source, "__dict__", {}), **(getattr(source, "__pydantic_extra__", None) or {})}
    return {getattr(declared.get(name), "serialization_alias", None) or name: v for name, v in values.items()}


def _excluded(model: BaseModel, name: str) -> bool:
    return bool(getattr(type(model).model_fields.get(name), "exclude", False))


def as_json(value: Any) -> str:
    try:
        return to_json(value).decode()
    except PydanticSerializationError:  # a lone surrogate, which only the slower encoder takes
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def piecewise_json(value: Any, depth: int) -> str:
    """`as_json` of plain data, whose outer levels are written in Python, so that an event loop can run meanwhile."""
    if depth and isinstance(value, dict):
        return (
            "{"
            + ",".join(f"{as_json(key)}:{piecewise_json(item, depth - 1)}" for key, item in value.items())
            + "}"
        )
    if depth and isinstance(value, list):
        return "[" + ",".join(piecewise_json(item, depth - 1) for item in value) + "]"
    return as_json(value)


def cut(text: str, limit: int) -> str:
    """`text`, or its start with the cut stated. It ends between words if it can, to leave no piece of a secret."""
    if len(text) <= limit:
        return text
    end = max(text.rfind(sign, max(limit - 200, limit // 2), limit + 1) for sign in ' \n",')
    kept = text[: end if end > 0 else limit]
    return f"{kept} [cut: {len(kept):,} of {len(text):,} characters shown]"


def shares(sizes: Sequence[int], budget: int) -> list[int]:
    """How much of `budget` each gets. The largest give way, so that one large result cannot crowd out the rest."""
    limits, left = {}, max(budget, 0)
    for position, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        limits[index] = min(sizes[index], left // (len(sizes) - position))
        left -= limits[index]
    return [limits[index] for index in range(len(sizes))]


def share(texts: Sequence[str], budget: int) -> list[str]:
    """Cut the longest texts until all fit `budget`."""
    return list(map(cut, texts, shares(list(map(len, texts)), budget)))
