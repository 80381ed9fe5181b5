"""A server's result as the plain value that references and models see."""

import json
from base64 import urlsafe_b64decode
from contextlib import suppress
from typing import Any

from toolaware._support.exact_json import loads_result
from toolaware.dto.attachments import MEDIA_TYPES, Attachment

BESIDE = "other_content"  # the key for blocks that say more than the structured result


def is_wrapper(schema: dict[str, Any] | None) -> bool:
    """Whether this is the `{"result": ...}` that Python's SDKs put around a value that is not an object."""
    properties = (schema or {}).get("properties")
    return isinstance(properties, dict) and list(properties) == ["result"]


def value_schema(schema: dict[str, Any] | None) -> dict[str, Any] | None:
    """The schema of what `value` returns for a tool with this `outputSchema`."""
    if not schema or not is_wrapper(schema):
        return schema
    inner = schema["properties"]["result"]
    if not isinstance(inner, dict) or inner.get("type") == "string":
        return None  # text may turn out to be JSON
    return {**inner, "$defs": schema["$defs"]} if "$defs" in schema else inner


def value(structured: Any, blocks: list[Any], schema: dict[str, Any] | None) -> Any:
    if structured is None or (structured == {} and blocks):  # some servers send {} beside every text
        return _parts(blocks)
    media = list(filter(None, (_attachment(_source(block)) for block in blocks)))
    others = [block for block in _not_in(structured, blocks) if not _attachment(_source(block))]
    structured = _exact(structured, blocks)
    if is_wrapper(schema) and isinstance(structured, dict) and list(structured) == ["result"]:
        inner = _exact(structured["result"], blocks)
        structured = _decoded(inner) if isinstance(inner, str) and value_schema(schema) is None else inner
    added = {key: part for key, part in {BESIDE: _parts(others), "attachments": media}.items() if part}
    if not added:
        return structured
    has_room = isinstance(structured, dict) and structured.keys().isdisjoint(added)
    return {**(structured if has_room else {"result": structured}), **added}


def error_text(structured: Any, blocks: list[Any]) -> str:
    """The server's words, and then a line of JSON for all else that it sent."""
    texts = [block.text for block in blocks if block.type == "text"]
    data = [described(_source(block)) for block in blocks if block.type != "text"]
    is_repeated = any(_repeats(block, structured) for block in blocks)
    if structured not in (None, {}) and not is_repeated:
        data.append(structured)
    lines = [*texts, *(json.dumps(each, ensure_ascii=False) for each in data)]
    return "\n".join(lines) or "The tool failed."


def _not_in(structured: Any, blocks: list[Any]) -> list[Any]:
    """The blocks that say more. Most texts only repeat the structured result, one of its fields, or one's items."""
    fields = list(structured.values()) if isinstance(structured, dict) else [structured]
    for items in map(_items, fields):
        if len(items) == len(blocks) and all(map(_repeats, blocks, items)):
            return []
    return [block for block in blocks if not _repeats(block, structured, *fields)]


def _items(value: Any) -> list[Any]:
    """Python's SDK writes a block for each item of a list, at any depth, and none for `None`."""
    if isinstance(value, list):
        return [item for each in value for item in _items(each)]
    return [] if value is None else [value]


def _repeats(block: Any, *values: Any) -> bool:
    """Whether the block is the text, or the JSON, of one of these values."""
    if block.type != "text":
        return False
    if block.text in values:
        return True
    with suppress(ValueError, RecursionError):
        readings = json.loads(block.text), loads_result(block.text)
        return any(_holds(value, reading) for value in values for reading in readings)
    return False


def _holds(value: Any, part: Any) -> bool:
    """Python's SDK fills in a model's defaults, which the text then lacks."""
    if isinstance(value, dict) and isinstance(part, dict):
        return all(key in value and _holds(value[key], item) for key, item in part.items())
    if isinstance(value, list) and isinstance(part, list):
        return len(value) == len(part) and all(map(_holds, value, part))
    return bool(value == part)


def _exact(value: Any, blocks: list[Any]) -> Any:
    """A server or a proxy may have rounded long decimals, whose digits a text that repeats them still has."""
    for block in blocks:
        with suppress(ValueError, RecursionError):
            if block.type == "text" and json.loads(block.text) == value:
                return loads_result(block.text)
    return value


def _decoded(text: str) -> Any:
    """Only objects and arrays: "1.10" and "null" are more likely meant as text."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return loads_result(text)
    return text


def _parts(blocks: list[Any]) -> Any:
    parts = [_part(block) for block in blocks]
    return parts[0] if len(parts) == 1 else parts or None


def _part(block: Any) -> Any:
    if block.type == "text":
        return _decoded(block.text)
    attachment = _attachment(source := _source(block))
    return {"type": block.type, **described(source), **({"content": attachment} if attachment else {})}


def _source(block: Any) -> Any:
    return block.resource if block.type == "resource" else block


def _encoded(source: Any) -> str:
    return getattr(source, "data", None) or getattr(source, "blob", None) or ""


def _attachment(source: Any) -> Attachment | None:
    """An image or a PDF, if this holds one that a model can be shown."""
    with suppress(ValueError):
        kind = (getattr(source, "mime_type", None) or "").partition(";")[0].strip().lower()
        if kind in MEDIA_TYPES and (data := urlsafe_b64decode(_encoded(source) + "==")):
            return Attachment(data=data, media_type=kind)
    return None


def described(source: Any) -> dict[str, Any]:
    """A resource, a template, a link or a piece of media, with its size in place of any binary data."""
    fields = ("uri", "uri_template", "name", "description", "mime_type", "text")
    part = {field: found for field in fields if (found := getattr(source, field, None)) is not None}
    if encoded := _encoded(source):
        part["bytes"] = len(encoded.rstrip("=")) * 3 // 4
    return part
