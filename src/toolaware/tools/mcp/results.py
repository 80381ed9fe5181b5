"""A server's result as the plain value that references and models see."""

import json
from base64 import urlsafe_b64decode
from contextlib import suppress
from typing import Any

from toolaware.dto.attachments import MEDIA_TYPES, Attachment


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
        parts = [_part(block) for block in blocks]
        return parts[0] if len(parts) == 1 else parts or None
    if is_wrapper(schema) and isinstance(structured, dict) and list(structured) == ["result"]:
        inner = structured["result"]
        structured = _decoded(inner) if isinstance(inner, str) and value_schema(schema) is None else inner
    # Text beside a structured result repeats it, which a picture cannot.
    if not (media := list(filter(None, (_attachment(_source(block)) for block in blocks)))):
        return structured
    has_room = isinstance(structured, dict) and "attachments" not in structured
    return {**(structured if has_room else {"result": structured}), "attachments": media}


def error_text(structured: Any, blocks: list[Any]) -> str:
    text = "\n".join(block.text for block in blocks if block.type == "text")
    return text or (json.dumps(structured, ensure_ascii=False) if structured else "The tool failed.")


def _decoded(text: str) -> Any:
    """Only objects and arrays: "1.10" and "null" are more likely meant as text."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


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
