"""A call's arguments, read beside their schema."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from toolaware._support.json_schema import target
from toolaware._support.json_values import MAX_DEPTH
from toolaware.tools.tool import Tool

Schema = Mapping[str, Any]


class Field(NamedTuple):
    """A value, or an item of a list, under the names that lead to it. `is_declared` if the schema has the last."""

    path: tuple[str, ...]
    value: Any
    forms: list[Schema]
    is_declared: bool


def fields(tool: Tool, args: dict[str, Any]) -> Iterator[Field]:
    """Every value in the arguments, at any depth."""
    return fields_in(args, tool.parameters, tool.parameter_names)


def fields_in(whole: Any, root: Schema, known: Collection[str] = ()) -> Iterator[Field]:
    """Every value in `whole`. The `known` names at its top count as declared."""

    def below(outer: Field) -> Iterator[Field]:
        if isinstance(outer.value, dict):
            declared = _properties(outer.forms)
            for name, value in outer.value.items():
                forms = _forms(declared.get(name, _any(outer.forms, "additionalProperties")), root)
                is_declared = name in declared or (not outer.path and name in known)
                yield (inner := Field((*outer.path, name), value, forms, is_declared))
                yield from below(inner)
        elif isinstance(outer.value, list):
            forms = _forms(_any(outer.forms, "items"), root)
            for value in outer.value:
                yield (inner := outer._replace(value=value, forms=forms))
                yield from below(inner)

    return below(Field((), whole, _forms(root, root), True))


def has_stray_key(whole: Any, root: Schema) -> bool:
    """Whether an object whose schema lists its fields has one more."""
    for field in (Field((), whole, _forms(root, root), True), *fields_in(whole, root)):
        listed = _properties(field.forms)
        is_closed = listed and not any(form.get("additionalProperties") for form in field.forms)
        if is_closed and isinstance(field.value, dict) and field.value.keys() - listed.keys():
            return True
    return False


def texts(value: Any) -> Iterator[str]:
    """The keys, texts and numbers in plain data."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list):
            pending += item
        elif not isinstance(item, bool | None):
            yield str(item)


def canonical(tool: Tool, args: dict[str, Any]) -> Any:
    """Equal for calls that the tool cannot tell apart: a default may be left out, but `true` is not 1."""

    def typed(value: Any, schema: Any, depth: int = MAX_DEPTH) -> Any:
        forms = _forms(schema, tool.parameters) if depth > 0 else []  # a default may be of its own type
        if isinstance(value, dict):
            parts, others = _properties(forms), _any(forms, "additionalProperties")
            defaults = {n: p["default"] for n, p in parts.items() if isinstance(p, dict) and "default" in p}
            return {n: typed(item, parts.get(n, others), depth - 1) for n, item in (defaults | value).items()}
        if isinstance(value, list):
            return [typed(item, _any(forms, "items"), depth - 1) for item in value]
        return isinstance(value, bool), value

    return typed(args, tool.parameters)


def _properties(forms: list[Schema]) -> dict[str, Any]:
    return {name: part for form in forms for name, part in form.get("properties", {}).items()}


def _any(forms: list[Schema], keyword: str) -> Schema:
    return {"anyOf": [form.get(keyword) for form in forms]}


def _forms(schema: Any, root: Any, depth: int = 8) -> list[Schema]:
    """A schema, and those that it refers to or is made of."""
    if not (depth and isinstance(schema, Mapping)):
        return []
    parts = [part for key in ("allOf", "anyOf", "oneOf") for part in schema.get(key, ())]
    with suppress(LookupError):
        parts.append(target(root, schema["$ref"]))
    return [schema, *(form for part in parts for form in _forms(part, root, depth - 1))]
