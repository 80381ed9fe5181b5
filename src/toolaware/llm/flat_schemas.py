"""Tool schemas for a server that keeps only a few keywords, as Ollama does. The other rules go into words."""

import json
from typing import Any

from toolaware._support.json_schema import Json
from toolaware._support.lru import cached
from toolaware.llm.schemas import compact, describe

MAX_REPEATED = 8000  # characters of definitions that are written out more than once

_KEPT = ("type", "description", "enum", "required")
_SILENT = ("title", "discriminator", "$defs")
_DATA = ("const", "enum", "default", "examples")
_FORMATS = {"date": "YYYY-MM-DD", "time": "HH:MM:SS+HH:MM", "date-time": "YYYY-MM-DDTHH:MM:SS+HH:MM"}


def flat_schema(schema: Json) -> Json:
    """A result of `tool_schema`, with no reference in it. Results are cached and shared: never change one."""
    return _flat_schema(compact(schema))


@cached(2048)
def _flat_schema(text: str) -> Json:
    root = json.loads(text)
    defs, seen, room = root.pop("$defs", {}), set(), MAX_REPEATED

    def inline(value: Any, above: tuple[str, ...], named: bool = False) -> Any:
        nonlocal room
        if isinstance(value, list):
            return [inline(item, above) for item in value]
        if not isinstance(value, dict):
            return value
        if named:
            return {name: inline(child, above) for name, child in value.items()}
        part = {k: v if k in _DATA else inline(v, above, k == "properties") for k, v in value.items()}
        name = str(part.get("$ref")).removeprefix("#/$defs/")
        if name not in defs:
            return part
        del part["$ref"]
        if name in seen and name not in above:
            room -= len(compact(defs[name]))
        if name in above or (name in seen and room < 0):
            kind = {"type": defs[name]["type"]} if "type" in defs[name] else {}
            return _joined(kind | {"description": f"A {name}, with the same shape as above."}, part)
        seen.add(name)
        return _joined(inline(defs[name], (*above, name)), part)

    return _flatten(inline(root, ()))


def _flatten(source: Json) -> Json:
    part = {keyword: value for keyword, value in source.items() if keyword not in _SILENT}
    if "allOf" in part:
        for branch in part.pop("allOf"):
            part = _joined(branch, part)
        return _flatten(part)
    if "oneOf" in part and "anyOf" not in part:
        part["anyOf"] = part.pop("oneOf")
    if "const" in part:
        part["enum"] = [part.pop("const")]
    # Many chat templates print only a type and a description, so an optional value must not hide in a branch.
    match part.get("anyOf"):
        case [{"type": str(kind)} as only, {"type": "null"}] | [
            {"type": "null"},
            {"type": str(kind)} as only,
        ]:
            del part["anyOf"]
            flat = _flatten(_joined(only, part)) | {"type": [*dict.fromkeys((kind, "null"))]}
            return flat | ({"enum": [*flat["enum"], None]} if None not in flat.get("enum", [None]) else {})
    flat = {keyword: part.pop(keyword) for keyword in _KEPT if keyword in part}
    if "properties" in part:
        flat["properties"] = {name: _flatten(child) for name, child in part.pop("properties").items()}
    if "items" in part:
        flat["items"] = _flatten(part.pop("items"))
    if "anyOf" in part:
        flat["anyOf"] = [_flatten(branch) for branch in part.pop("anyOf")]
    if isinstance(part.get("additionalProperties"), bool):
        del part["additionalProperties"]
    if isinstance(form := part.get("format"), str) and form in _FORMATS:
        part["format"] = f"{form} ({_FORMATS[form]})"
    if part:
        describe(flat, part)
    return flat


def _joined(inner: Json, outer: Json) -> Json:
    """One schema for two that both hold. Where they differ on a rule, the outer one is stated."""
    both = inner | outer
    if "properties" in inner and "properties" in outer:
        first, second = inner["properties"], outer["properties"]
        both["properties"] = {k: _joined(first.get(k, {}), second.get(k, {})) for k in first | second}
    if "required" in both:
        both["required"] = [*dict.fromkeys((*inner.get("required", ()), *outer.get("required", ())))]
    if "allOf" in inner and "allOf" in outer:
        both["allOf"] = inner["allOf"] + outer["allOf"]
    if "description" in inner and outer.get("description", inner["description"]) != inner["description"]:
        both["description"] = f"{outer['description']} {inner['description']}"
    return both
