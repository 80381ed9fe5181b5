"""What a tool returned, as JSON. An object keeps its data, or is refused with the remedy."""

from collections.abc import AsyncIterable, Awaitable, Collection, Iterable, Iterator
from datetime import date, datetime, time
from enum import Enum
from functools import partial
from itertools import islice
from numbers import Number
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from toolaware._support.json_values import MAX_RESULT_CHARS, Walk
from toolaware._support.result_objects import MAX_ITEMS, Fields, NotRun, Unusable, unpack
from toolaware.dto.attachments import MAX_ATTACHMENT_BYTES, MAX_ATTACHMENTS, MEDIA_TYPES, Attachment
from toolaware.dto.enums import labelled
from toolaware.errors import OutcomeUnknown, ToolError

_DATES = (date, datetime, time)


class Result(NamedTuple):
    value: Any
    size: int
    attachments: list[Attachment]


def read_result(value: Any, wrote: bool, masked: Collection[str] = ()) -> Result:
    """`value` as plain JSON, with each cut stated in place. An attachment is taken out, and described in its place.

    An object whose data cannot be had is a `ToolError`. If the tool `wrote`, the same words stand in the
    object's place instead: the write has happened, and a failure would invite a second one. But work that
    a write returned undone leaves its outcome unknown. `masked` has the fields that masks will look for.
    """
    walk = _ResultWalk(wrote, masked)
    return Result(walk.plain(value, 0), MAX_RESULT_CHARS - walk.left, walk.attachments)


class _ResultWalk(Walk):
    def __init__(self, wrote: bool, masked: Collection[str]) -> None:
        super().__init__(MAX_RESULT_CHARS)
        self._wrote, self._masked = wrote, masked
        self._tool_failed = False
        self.attachments: list[Attachment] = []

    def _compound(self, value: Any, depth: int) -> Any:
        is_plain = type(value) is dict or type(value) is list
        if not is_plain and isinstance(value, Attachment):
            return self.plain(self._take(value), depth)
        try:
            if is_plain:
                return super()._compound(value, depth)
            if type(value) in _DATES:
                return self.plain(value.isoformat(), depth)
            data = self._unpacked(value, depth)
            if isinstance(data, Fields):
                return self._pairs(data.pairs, depth)
            if data is None or isinstance(data, str | int | float):
                return self.plain(data, depth)
            plain = super()._compound(data, depth)
            if self._wrote and _does_the_work(value):
                _run_to_its_end(value)
            return plain
        except NotRun as error:
            self._tool_failed = True
            kind = OutcomeUnknown if self._wrote else ToolError
            raise kind(f"The tool returned an object of type {type(value).__name__}, which {error}") from None
        except Unusable as error:
            problem = f"{type(value).__name__}, which {error}"
            if not self._wrote:
                raise ToolError(f"The tool returned an object of type {problem}") from error
        except Exception as error:
            self._tool_failed |= _does_the_work(value) or not self._wrote
            if self._tool_failed:
                raise
            problem = f"{type(value).__name__}, which raised {type(error).__name__}. Read it inside the tool."
        return self.plain(f"[cut: the tool succeeded, but returned an object of type {problem}]", depth)

    def _unpacked(self, value: Any, depth: int) -> Any:
        if depth == 1 and isinstance(value, FunctionType | MethodType | partial):
            raise NotRun
        return unpack(value, self._parents, self._masked)

    def _member(self, member: Enum) -> Any:
        return labelled(member)

    def _take(self, attachment: Attachment) -> Any:
        size, kind = len(attachment.data), attachment.media_type
        room = MAX_ATTACHMENT_BYTES - sum(len(each.data) for each in self.attachments)
        if kind not in MEDIA_TYPES or not size:
            return f"[{size:,} bytes of binary data] ({kind:.100}, which no model is shown)"
        if size > room or len(self.attachments) == MAX_ATTACHMENTS:
            return f"[{size:,} bytes of binary data] ({kind}, past the limits on attachments)"
        self.attachments.append(attachment)
        return {"attachment": attachment.described()}

    def _pairs(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> dict[str, Any]:
        """Values that share a name, as a join's columns can, are listed under it, so that its masks apply."""
        fields: dict[str, Any] = {}
        shared: dict[str, list[Any]] = {}
        for key, item in pairs:
            if self.left <= 0:
                return {**fields, **shared, "…": "[cut: more fields follow]"}
            name, value = str(self.plain(key, depth)), self.plain(item, depth)
            if name in fields:
                shared.setdefault(name, [fields[name]]).append(value)
            else:
                fields[name] = value
        return fields | shared

    def _text(self, value: object) -> str:
        if isinstance(value, Awaitable | AsyncIterable):
            raise NotRun
        has_text = type(value).__str__ not in (object.__str__, None) or isinstance(value, Number)
        if not has_text or (text := str(value)) == object.__repr__(value):
            raise Unusable
        return text


def _does_the_work(value: Any) -> bool:
    """A generator or a map does the tool's own work as it is read, so its failure is the tool's."""
    library = type(value).__module__.partition(".")[0]
    return isinstance(value, Iterator) and library in ("builtins", "itertools", "pydantic_core")


def _run_to_its_end(rest: Iterator[Any]) -> None:
    """Where the result is cut, the write still has to finish."""
    if sum(1 for _ in islice(rest, MAX_ITEMS)) == MAX_ITEMS:
        raise NotRun("was not run to its end, since it gives far more than a result holds. Yield less.")
