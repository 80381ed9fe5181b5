"""Multipart bodies. A file's content is always an argument: nothing is read from the disk."""

import base64
import mimetypes
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from toolaware._support.json_schema import Json
from toolaware.errors import ToolError
from toolaware.tools.http.styles import Slot, as_media, pairs, spread

FILE: Json = {
    "type": "object",
    "properties": {
        "content": {"type": "string", "description": "What the file holds, not its path."},
        "filename": {"type": "string"},
        "content_type": {"type": "string"},
        "base64": {"type": "boolean", "description": "Whether content is in base64."},
    },
    "required": ["content"],
    "additionalProperties": False,
}

_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+( *;[ -+\--~]*)?", re.ASCII)  # one, and no range

_Part = tuple[str | None, bytes, str | None]


def encode(media: str, given: Sequence[tuple[Slot, Any]], taken: Collection[str]) -> tuple[bytes, str] | None:
    """The body and its `Content-Type`, with the parts in the order given; nothing if there is no part."""
    import httpx2

    fields = [entry for slot, value in given for entry in spread(slot, value, taken)]
    parts = [part for slot, value in fields for part in _parts(slot, value, taken)]
    if not parts:
        return None
    request = httpx2.Request("POST", "/", files=parts)
    boundary = request.headers["Content-Type"].partition(";")[2]
    return request.read(), f"{media.partition(';')[0].replace('*', 'form-data')};{boundary}"


def _parts(slot: Slot, value: Any, taken: Collection[str]) -> Iterator[tuple[str, _Part]]:
    if slot.style != "parts":
        yield from ((key, (None, item.encode(), None)) for key, item in pairs(slot, value, taken, str))
        return
    declared = slot.media if _MEDIA_TYPE.fullmatch(slot.media) else None
    for item in value if isinstance(value, list | tuple) else [value]:
        file = item if isinstance(item, dict) else {"content": item}
        if isinstance(item, slot.files) and _is_file(file):
            yield slot.key, _file(slot.key, file, declared)
        elif item is not None:
            is_json = isinstance(item, dict | list | tuple) or "json" in slot.media
            media = declared or ("application/json" if is_json else None)
            yield slot.key, (None, as_media(slot, item).encode(), media)


def _is_file(value: Json) -> bool:
    kinds = {key: bool if key == "base64" else str for key in FILE["properties"]}
    return "content" in value and all(isinstance(item, kinds.get(key, ())) for key, item in value.items())


def _file(key: str, file: Json, declared: str | None) -> _Part:
    name = file.get("filename") or key
    if re.search(r"^\.\.?$|[/\\\0-\x1f]", name):
        raise ToolError(f"The filename of {key!r} must be a name alone, with no folder.")
    media = (
        file.get("content_type") or declared or mimetypes.guess_type(name)[0] or "application/octet-stream"
    )
    if not _MEDIA_TYPE.fullmatch(media):
        raise ToolError(f"The content_type of {key!r} must be one media type, such as text/csv.")
    if not file.get("base64"):
        return name, file["content"].encode(), media
    try:
        return name, base64.b64decode("".join(file["content"].split()), validate=True), media
    except ValueError:
        raise ToolError(f"The content of {key!r} is not base64. For text, leave `base64` out.") from None
