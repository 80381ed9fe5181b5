"""JSON read and written a piece at a time. A thread alone frees no event loop: one call into C keeps the GIL."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from toolaware._support import threads
from toolaware._support.json_values import SMALL_CHARS as SMALL_CHARS
from toolaware._support.json_values import is_small as is_small

T = TypeVar("T")

PIECE = 3 * 2**16  # bytes; a multiple of 3 and of 4, as base64 needs
_ITEMS = 200


@dataclass(frozen=True)
class Base64:
    """Stands in a value for the text `lead` followed by `data` in base64."""

    data: bytes
    lead: str = ""

    def text(self) -> str:
        return self.lead + base64.b64encode(self.data).decode()


compact = json.JSONEncoder(separators=(",", ":"), default=Base64.text).encode


async def aside(is_quick: bool, function: Callable[..., T], *args: Any) -> T:
    """Call `function`, in one of the library's own threads unless it `is_quick`."""
    return function(*args) if is_quick else await threads.work(function, *args)


def loads(text: bytes) -> Any:
    """As `json.loads`. Each call back into Python lets another thread run."""
    if len(text) <= SMALL_CHARS:
        return json.loads(text)
    return json.loads(
        text, object_hook=lambda found: found, parse_int=lambda n: int(n), parse_float=lambda n: float(n)
    )


def texts(value: Any) -> Iterator[str]:
    """The parts of `value` as compact JSON in ASCII."""
    if is_small(value):
        yield compact(value)
    elif isinstance(value, Base64):
        yield compact(value.lead)[:-1]
        yield from (base64.b64encode(piece).decode() for piece in cut(value.data))
        yield '"'
    elif isinstance(value, str):
        yield '"'
        yield from (compact(value[at : at + PIECE])[1:-1] for at in range(0, len(value), PIECE))
        yield '"'
    elif isinstance(value, dict):
        for place, (name, item) in enumerate(value.items()):
            yield f"{',' if place else '{'}{compact(str(name))}:"
            yield from texts(item)
        yield "}"
    elif isinstance(value, list | tuple):
        for at in range(0, len(value), _ITEMS):
            if is_small(items := value[at : at + _ITEMS]):
                yield f"{',' if at else '['}{compact(items)[1:-1]}"
                continue
            for place, item in enumerate(items, at):
                yield "," if place else "["
                yield from texts(item)
        yield "]"
    else:
        yield compact(value)


def cut(data: bytes) -> Iterator[bytes]:
    return (data[at : at + PIECE] for at in range(0, len(data), PIECE))


def gathered(parts: Iterable[str]) -> list[bytes]:
    """The parts, joined into pieces of about `PIECE` bytes."""
    pieces, held, size = [], [], 0
    for part in parts:
        held.append(part)
        if (size := size + len(part)) >= PIECE:
            pieces.append("".join(held).encode())
            held, size = [], 0
    return [*pieces, "".join(held).encode()] if held else pieces
