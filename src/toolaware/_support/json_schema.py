"""Walking a JSON Schema, for tools, models and OpenAPI documents alike."""

from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

_NAME_TO_SCHEMA = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_ONE_OR_MANY = (
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)


def subschemas(schema: Any) -> Iterator[Json]:
    """`schema` and every schema inside it, but no default, example or constant that looks like one."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in list(schema.items()):
        if keyword in _NAME_TO_SCHEMA and isinstance(value, dict):
            children: Iterable[Any] = value.values()
        elif keyword in _ONE_OR_MANY:
            children = value if isinstance(value, list) else (value,)
        else:
            continue
        for child in children:
            yield from subschemas(child)


def without_titles(schema: Json) -> Json:
    """Titles repeat the names, and each would be paid for in every prompt."""
    for part in subschemas(schema):
        part.pop("title", None)
    return schema


def target(root: Any, ref: str) -> Any:
    """What a reference such as `#/$defs/Event` points to. Raises `LookupError` if that is nothing."""
    try:
        for key in unquote(ref).split("/")[1:]:
            root = root[int(key) if isinstance(root, list) else key.replace("~1", "/").replace("~0", "~")]
    except (TypeError, ValueError):
        raise LookupError(ref) from None
    return root


def modernise_bounds(part: Json) -> None:
    """Draft 4 and OpenAPI 3.0 make a bound exclusive with a flag beside it; later drafts name the bound so."""
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(part.get(flag), bool) and part.pop(flag) and bound in part:
            part[flag] = part.pop(bound)


def location(path: Iterable[str | int]) -> str:
    """Where in a value a problem lies, in words."""
    return ".".join(map(str, path)) or "arguments"
