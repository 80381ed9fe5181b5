"""JSON Schemas as providers take them.

A schema may come out looser than it went in, since the turn validates every answer against the original.
Results are cached and shared: never change one.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from toolaware._support.json_schema import Json, modernise_bounds, target
from toolaware._support.lru import cached
from toolaware.llm.names import wire_names

_NAMED = ("properties", "patternProperties", "dependentSchemas")
_NESTED = (
    *("items", "prefixItems", "contains", "additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_DROPPED = ("$schema", "$id", "id", "$anchor", "$comment", "$defs", "definitions", "dependencies")
_NOT_AT_TOP = ("allOf", "anyOf", "oneOf", "not", "enum", "const", "if", "then", "else")
_NEVER_STRICT = ("allOf", "not", "if", "prefixItems", "patternProperties", "additionalProperties")
_STRICT = ("type", "description", "enum", "const")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems")
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), default=dict)
_PLAIN_KEY = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def tool_schema(parameters: Mapping[str, Any], *, plain_keys: bool) -> tuple[Json, dict[str, str]]:
    """A plain object in draft 2020-12, and the original of each argument name that `plain_keys` changed."""
    return _tool_schema(compact(parameters), plain_keys)


def strict_schema(schema: Mapping[str, Any], *, narrow: bool = False) -> Json | None:
    """The schema with every object closed and every field required, or `None` if that would lose answers.

    `narrow` is Anthropic's dialect, which has neither bounds nor recursion.
    """
    return _strict_schema(compact(schema), narrow)


def with_shape(system: str, schema: Mapping[str, Any]) -> str:
    """The system prompt for a model that nothing else holds to the schema."""
    return f"{system}\n\nAnswer with only JSON that fits this JSON Schema: {compact(schema)}".lstrip()


def compact(value: Any) -> str:
    return _ENCODER.encode(value)


@cached(2048)
def _tool_schema(text: str, plain_keys: bool) -> tuple[Json, dict[str, str]]:
    schema = _modern(json.loads(text))
    properties, required = _arguments(schema, schema.get("$defs", {}), set())
    schema.pop("$ref", None)
    if rules := {keyword: schema.pop(keyword) for keyword in _NOT_AT_TOP if keyword in schema}:
        describe(schema, rules)
    unfit = [key for key in properties if plain_keys and not _PLAIN_KEY.fullmatch(key)]
    renamed = {key: wire for key, wire in wire_names(properties).items() if key in unfit} if unfit else {}
    schema |= {"type": "object", "properties": {renamed.get(k, k): v for k, v in properties.items()}}
    if required:
        schema["required"] = [renamed.get(key, key) for key in dict.fromkeys(required)]
    return schema, {wire: key for key, wire in renamed.items()}


def _arguments(part: Json, defs: Json, seen: set[str]) -> tuple[Json, list[str]]:
    """The properties of an object and of all its branches, and those that it always needs."""
    required = list(part.get("required", ()))
    options = {key: [value] for key, value in part.get("properties", {}).items()}
    own = set(options)
    always = list(part.get("allOf", ()))
    if (ref := part.get("$ref")) and ref not in seen:
        seen.add(ref)
        always.append(defs[ref.removeprefix("#/$defs/")])
    for index, branch in enumerate((*always, *part.get("anyOf", ()), *part.get("oneOf", ()))):
        properties, needed = _arguments(branch, defs, seen)
        required += needed if index < len(always) else ()
        for key, value in properties.items():
            if key not in own and value not in options.setdefault(key, []):
                options[key].append(value)
    merged = {key: values[0] if len(values) == 1 else {"anyOf": values} for key, values in options.items()}
    return {**merged, **{key: {} for key in required if key not in merged}}, required


def _modern(root: Json) -> Json:
    """`root` in draft 2020-12, with `items` on each array and each reference pointing into `$defs`."""
    defs: Json = {}
    names: dict[str, str] = {}

    def hoist(pointer: str) -> str:
        if pointer not in names:
            name = re.sub(r"\W", "_", pointer.rpartition("/")[2], flags=re.ASCII)
            while name in names.values():
                name += "_"
            names[pointer] = name
            defs[name] = convert(target(root, pointer))
        return f"#/$defs/{names[pointer]}"

    def convert(source: Any) -> Json:
        if not isinstance(source, dict):
            return {} if source else {"not": {}}
        part = {keyword: value for keyword, value in source.items() if keyword not in _DROPPED}
        modernise_bounds(part)
        rest = part.pop("additionalItems", {})
        if isinstance(part.get("items"), list):
            part["prefixItems"], part["items"] = part["items"], rest
        if "array" in part.get("type", ()):
            part.setdefault("items", {})
        if not isinstance(part.get("required", []), list):
            del part["required"]
        for keyword, value in part.items():
            if keyword in _NAMED:
                part[keyword] = {name: convert(child) for name, child in value.items()}
            elif keyword in _NESTED and isinstance(value, list):
                part[keyword] = [convert(child) for child in value]
            elif keyword in _NESTED and (isinstance(value, dict) or keyword == "items"):
                part[keyword] = convert(value)
        ref = part.pop("$ref", "")
        if ref == "#" or ref.startswith("#/"):
            part["$ref"] = hoist(ref)
        return part

    schema = convert(root)
    return {**schema, "$defs": defs} if defs else schema


class _NotStrict(Exception):
    pass


@cached(256)
def _strict_schema(text: str, narrow: bool) -> Json | None:
    root = _modern(json.loads(text))
    sources = root.pop("$defs", {})
    defs: dict[str, Json | None] = {}  # None while a definition is being converted
    kept = _STRICT if narrow else (*_STRICT, *_BOUNDS)

    def close(part: Json) -> Json:
        if "$ref" in part:
            name = part["$ref"].removeprefix("#/$defs/")
            if name not in defs:
                defs[name] = None
                defs[name] = close(sources[name])
            elif narrow and defs[name] is None:
                raise _NotStrict
            return {"$ref": part["$ref"]}
        branches = part.get("anyOf") or part.get("oneOf")
        is_object = "object" in part.get("type", ())
        if (
            any(part.get(keyword, False) is not False for keyword in _NEVER_STRICT)
            or not (branches or "type" in part)
            or (is_object and not part.get("properties") and "additionalProperties" not in part)
            or (is_object and branches)
        ):
            raise _NotStrict
        strict = {keyword: part[keyword] for keyword in kept if keyword in part}
        hints = (*_BOUNDS, "minLength", "maxLength", "pattern", "format", "multipleOf")
        if rules := {keyword: part[keyword] for keyword in hints if keyword in part and keyword not in kept}:
            describe(strict, rules)
        if branches:
            strict["anyOf"] = [close(branch) for branch in branches]
        if "items" in part:
            strict["items"] = close(part["items"])
        if is_object:
            properties = {name: close(child) for name, child in part.get("properties", {}).items()}
            strict |= {"properties": properties, "required": list(properties), "additionalProperties": False}
        return strict

    try:
        schema = close(root)
    except _NotStrict:
        return None
    if schema.get("type") != "object":
        return None
    return {**schema, "$defs": defs} if defs else schema


def describe(part: Json, rules: Json) -> None:
    """Keep in words the rules that a provider refuses as keywords."""
    part["description"] = f"{part.get('description', '')} Must also fit: {compact(rules)}".lstrip()
