"""Declaring which fields of a tool's result outsiders write."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from pydantic import GetJsonSchemaHandler

from toolaware._support.json_schema import target
from toolaware.errors import ConfigError
from toolaware.tools.masks import path_of

_MARK = "x-untrusted"
_SAME_PLACE = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_SAYS_WHAT = (*_SAME_PLACE, "$ref", "properties", "enum", "const")
# What HTTP and SQL tools put around an answer, by the key that holds the answer.
_ENVELOPES = {"body": {"status", "truncated", "headers"}, "rows": {"columns", "truncated", "rows_affected"}}

Path = tuple[str, ...]


class UnknownField(ConfigError):
    """`untrusted` names a field that the output schema has no room for."""


class Untrusted:
    """Marks a field of a tool's return type that outsiders write: `note: Annotated[str, Untrusted]`.

    One such mark declares all other fields of that result trusted, as `untrusted=[...]` does.

    A model gets a handle for each such field, and reads it with `read_result`. Phases, templates and summaries
    get the handles too, and your program gets every value. A declaration counts before the gate's `trust`.

    Where code cannot be sure that the declared fields hold all that outsiders wrote, the whole result is
    untrusted:

    - It does not fit its output schema. Or a declared field is absent, and the result has a field that no schema
      lists. An empty result is trusted.
    - It is an error, unless the tool has `untrusted=[]`.
    - It comes with an image or a server's prose, was cut at the limit of a result, or is `verbatim`.
    - Untrusted text shaped the call.
    """

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {**handler(schema), _MARK: True} if handler.mode == "serialization" else handler(schema)


def with_marked(declared: Sequence[str] | None, schema: Mapping[str, Any] | None) -> Sequence[str] | None:
    """`declared` and the fields that a return type marks. `None` if it marks the result as a whole."""
    marked = [path for path, part in _parts(schema) if part.get(_MARK)]
    if not marked or isinstance(declared, str):
        return declared
    return None if () in marked else list(dict.fromkeys([*(declared or ()), *map(".".join, marked)]))


def envelope(schema: Mapping[str, Any] | None) -> set[str]:
    """The keys that stand beside the answer in every result of an HTTP or SQL tool, whatever the answer is."""
    names = set((schema or {}).get("properties") or ())
    around = (names - {key} for key, others in _ENVELOPES.items() if key in names and names - {key} <= others)
    return next((keys for keys in around if "truncated" in keys), set())


def unlisted(tool: str, declared: Any, schema: Mapping[str, Any] | None) -> list[str]:
    """The declared fields that the schema leaves room for, and does not list. Raises `ConfigError` for a wrong one."""
    if not (isinstance(declared, list | tuple) and all(isinstance(name, str) and name for name in declared)):
        raise ConfigError(f"Tool {tool!r}: untrusted takes a list of fields. Pass untrusted=['note'], or [].")
    if not declared:
        return []
    whole, around = list(_parts(schema or {})), envelope(schema)
    parts = whole
    if schema and around:
        answer = {key: part for key, part in schema["properties"].items() if key not in around}
        parts = list(_parts({**schema, "properties": answer}))
    known = [path[-1] for path, _ in parts if len(path) > (1 if around else 0)]
    for name in _not_in(whole, declared):
        near = get_close_matches(name.rpartition(".")[2], known, 1, 0.85)
        if (near and near != name.split(".")[-1:]) or not any(_is_open(part) for _, part in parts):
            hint = f"Did you mean {near[0]!r}?" if near else "Correct the name."
            raise UnknownField(
                f"Tool {tool!r}: untrusted names {name!r}, which its result does not have. {hint}"
            )
    return _not_in(parts, declared)


def _not_in(parts: Sequence[tuple[Path, Any]], names: Sequence[str]) -> list[str]:
    listed = {path_of(".".join(path))[at:] for path, _ in parts for at in range(len(path))}
    return [name for name in names if path_of(name) not in listed]


def _is_open(part: Mapping[str, Any]) -> bool:
    """Whether a value here may have fields of any name."""
    kinds = str(part.get("type", "object"))
    holds_more = "object" in kinds or "array" in kinds
    return bool(part.get("additionalProperties")) or (holds_more and not any(map(part.get, _SAYS_WHAT)))


def _parts(root: Any) -> Iterator[tuple[Path, Mapping[str, Any]]]:
    """Each part of a schema, under the names that always stand right above it."""
    pending: list[tuple[Any, Path, Path, tuple[str, ...]]] = [(root, (), (), ())]
    seen = set()
    while pending:
        part, path, above, refs = pending.pop()  # `above` is `path`, less what stands above a map's free keys
        if isinstance(part, list):
            pending += [(each, path, above, refs) for each in part]
        if not isinstance(part, Mapping) or (id(part), path, above) in seen:
            continue
        seen.add((id(part), path, above))
        yield path, part
        pending += [(part.get(key), path, above, refs) for key in _SAME_PLACE]
        pending += [(part.get(key), path, (), refs) for key in ("additionalProperties", "propertyNames")]
        for name, inner in (part.get("properties") or {}).items():
            pending.append((inner, (*above, name)[-3:], (*above, name)[-3:], refs))
        if isinstance(ref := part.get("$ref"), str):
            try:  # a type inside itself can stand at any depth
                pending.append((target(root, ref), path, above[-1:] if ref in refs else above, (*refs, ref)))
            except LookupError:
                yield path, {}
