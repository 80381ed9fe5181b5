"""How one value is written in a path, a query, a header or a form, by OpenAPI's styles."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal
from urllib.parse import quote, unquote

from toolaware.errors import ToolError

Place = Literal["url", "query", "header", "field", "body"]

FORM = "application/x-www-form-urlencoded"

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|"}
# Those of RFC 3986's reserved characters that cannot end a value or start another.
_RESERVED = {"url": ":@!$&'()*+,=", "query": ":/?@!$'()*,="}


@dataclass(frozen=True)
class Slot:
    """Where in the request an argument goes, under which key, and how it is written.

    Beside OpenAPI's styles, "content" writes the whole value as `media`, "parts" does so with each item of a
    list, and "plain" writes only an object as JSON. "spread" makes a form of an object, with `fields` for the
    keys that have a style of their own, and "bare" is "content" without a key. `files` are the types of value
    that stand for a file.
    """

    place: Place
    key: str
    style: str = "plain"
    explode: bool = True
    media: str = ""
    reserved: bool = False
    slashes: bool = False
    required: bool = False
    files: tuple[type, ...] = ()
    fields: Mapping[str, "Slot"] = field(default_factory=dict)


def text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(text, value))
    return json.dumps(value, default=str) if isinstance(value, bool | dict) else str(value)


def as_media(slot: Slot, value: Any) -> str:
    """The value in the slot's media type. With none, an object or a list is JSON."""
    nested = isinstance(value, dict | list | tuple)
    if decoded(slot, value) is not value:
        return str(value)
    if "json" in slot.media or (nested and not slot.media):
        return json.dumps(value, default=str, separators=(",", ":"))
    if nested:
        raise ToolError(f"{slot.key!r} is sent as {slot.media}. Give it as text.")
    return text(value)


def decoded(slot: Slot, value: Any) -> Any:
    """The object or list that a text already encodes, where the slot is JSON. Any other value as it is."""
    if "json" in slot.media and isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def in_header(slot: Slot, value: Any) -> str:
    return as_media(slot, value) if slot.style == "content" else _joined(slot, value, ",", str)


def plain(slot: Slot, value: Any) -> str:
    """The text for a placeholder that has no style."""
    return _joined(slot, value, ",", str) if isinstance(value, list | tuple) else text(value)


def in_path(slot: Slot, value: Any, taken: Collection[str]) -> str:
    """The encoded text for a placeholder. Raises `ToolError` if it could lead to another path."""
    escape = partial(_escape, slot)
    if value is None or value in ([], {}):
        raw = written = ""
    elif slot.style == "plain":
        raw = plain(slot, value)
        written = quote(raw, safe=",")
    elif slot.style == "content":
        raw = as_media(slot, value)
        written = escape(raw)
    elif slot.style == "matrix":
        entries = pairs(slot, value, taken, escape)
        raw = unquote("".join(f"_{key}={item}" for key, item in entries))
        written = "".join(f";{key}{item and '='}{item}" for key, item in entries)
    else:
        start = "." if slot.style == "label" else ""
        between = start if start and slot.explode else ","
        raw = start + between.join(_items(value, slot.explode, str))
        written = start + _joined(slot, value, between, escape)
    # Encoding is not enough: servers and proxies decode %2F and %2E before they route.
    parts = unquote(raw).split("/") if slot.slashes else [unquote(raw)]
    if any(re.search(r"^\.{0,2}(;|$)|[/\\\0-\x1f]", part) for part in parts):
        raise ToolError(
            f"No part of {slot.key!r} may be empty, '.' or '..', or hold a backslash."
            if slot.slashes
            else f"{slot.key!r} must be one part of a path: not empty, '.' or '..', and with no slash."
        )
    return written


def in_form(slot: Slot, value: Any, taken: Collection[str]) -> Iterator[str]:
    """The encoded `key=value` entries for a query string or a URL-encoded form."""
    for own, item in spread(slot, value, taken):
        if own.style == "bare":
            yield _escape(own, as_media(own, item))
        else:
            for key, written in pairs(own, item, taken, partial(_escape, own)):
                yield f"{key.replace('=', '%3D')}={written}"  # `allowReserved` lets an = through


def refuse_unsent(slot: Slot, value: Any, taken: Collection[str], writes: bool) -> None:
    """Outside JSON, null and what is empty leave no trace, so a filter would be lifted or a clearing lost."""
    fields = spread(slot, value, taken)
    has_only_defaults = not writes and isinstance(value, dict)  # as for a required object of paging options
    if (
        slot.required
        and not has_only_defaults
        and slot.place != "body"
        and all(_is_blank(*each) for each in fields)
    ):
        raise ToolError(f"{slot.key!r} is required, and null or an empty value cannot be sent. Give a value.")
    for own, item in fields if writes and slot.place != "header" else ():
        has_own_key = not own.explode and own.style != "deepObject"  # and so goes as `key=`
        if _has_empty(item) if own.style == "deepObject" else _is_blank(own, item) and not has_own_key:
            raise ToolError(
                f"An empty list or object in {own.key!r} cannot be sent, so nothing was. Leave it out, "
                "or clear it as the API describes, such as with an empty text."
            )


def _is_blank(slot: Slot, value: Any) -> bool:
    is_json = slot.style in ("content", "bare") or (
        slot.style in ("parts", "plain") and isinstance(value, dict)
    )
    if is_json or not isinstance(value, dict | list | tuple):
        return False
    return not list(_bracketed(slot.key, value) if slot.style == "deepObject" else _items(value, False, str))


def _has_empty(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, dict | list | tuple) and (not value or any(map(_has_empty, items)))


def spread(slot: Slot, value: Any, taken: Collection[str]) -> list[tuple[Slot, Any]]:
    """The fields that an argument stands for, less those that are null."""
    if slot.style != "spread" or value is None:
        return [] if value is None else [(slot, value)]
    if not isinstance(value, dict):
        raise ToolError(f"{slot.key!r} must be an object of fields.")
    _refuse_taken(slot, value, set(taken) - {slot.key.lower()})
    return [
        (slot.fields.get(k) or Slot(slot.place, k, "parts"), v) for k, v in value.items() if v is not None
    ]


def pairs(
    slot: Slot, value: Any, taken: Collection[str], escape: Callable[[str], str]
) -> list[tuple[str, str]]:
    """A value as keys and values. `escape` is applied to data, and not to the commas between items."""
    items = value if isinstance(value, list | tuple) else [value]
    if slot.style == "content":
        found = [(slot.key, as_media(slot, value))]
    elif slot.style == "parts":
        found = [(slot.key, as_media(slot, item)) for item in items if item is not None]
    elif slot.style == "deepObject":
        found = list(_bracketed(slot.key, value))
        _refuse_taken(slot, [key for key, _ in found], set(taken) - {slot.key.lower()})
    elif slot.explode and isinstance(value, dict) and slot.style != "plain":
        _refuse_taken(slot, value, taken)
        found = [(key, text(item)) for key, item in value.items() if item is not None]
    elif slot.explode:
        found = [(slot.key, text(item)) for item in items if item is not None]
    elif delimiter := _DELIMITERS.get(slot.style):
        found = [(slot.key, _joined(slot, value, delimiter, str))]
    else:
        return [(escape(slot.key), _joined(slot, value, ",", escape))]
    return [(escape(key), escape(item)) for key, item in found]


def _joined(slot: Slot, value: Any, delimiter: str, escape: Callable[[str], str]) -> str:
    """The items as one text. Raises `ToolError` if the server would split it elsewhere."""
    words = _items(value, slot.explode, escape)
    if isinstance(value, dict | list | tuple) and any(delimiter in word for word in words):
        raise ToolError(f"No item of {slot.key!r} may hold {delimiter!r}, which separates the items.")
    if slot.explode and isinstance(value, dict) and any("=" in escape(key) for key in value):
        raise ToolError(f"No key of {slot.key!r} may hold '=', which separates it from its value.")
    return delimiter.join(words)


def _items(value: Any, explode: bool, escape: Callable[[str], str]) -> list[str]:
    """What RFC 6570 joins with a delimiter. It counts null as absent."""
    if not isinstance(value, dict):
        items = value if isinstance(value, list | tuple) else [value]
        return [escape(text(item)) for item in items if item is not None]
    entries = [(escape(key), escape(text(item))) for key, item in value.items() if item is not None]
    return [*map("=".join, entries)] if explode else [word for entry in entries for word in entry]


def _bracketed(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """OpenAPI defines one level. Deeper ones and lists go as Stripe and PHP read them: `a[0][b]=1`."""
    if isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not re.fullmatch(r"[^\[\]]+", str(name)):
                raise ToolError(f"A key of {key!r} is empty or holds a bracket. Nest objects instead.")
            yield from _bracketed(f"{key}[{name}]", item)
    elif value is not None:
        yield key, text(value)


def _refuse_taken(slot: Slot, keys: Collection[str], taken: Collection[str]) -> None:
    names = [unquote(key).lower() for key in keys]
    if any(name in taken or re.split(r"[\[=]", name)[0] in taken for name in names):
        raise ToolError(f"{slot.key!r} has a key that is another parameter's name. Leave it out.")


def _escape(slot: Slot, data: str) -> str:
    if not slot.reserved:
        return quote(data, safe="")
    safe = _RESERVED.get(slot.place, _RESERVED["query"])
    return re.sub(r"%25(?=[0-9A-Fa-f]{2})", "%", quote(data, safe=safe))
