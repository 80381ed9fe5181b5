"""Copying nested values with their text rewritten."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from toolaware._support.yielding import giving_way
from toolaware.redaction.names import SECRET
from toolaware.redaction.places import secret_arguments

_SCHEMA_TYPES = ("string", "integer", "number", "boolean", "object", "array", "null")
_SCHEMA_KEYS = frozenset(("$ref", "anyOf", "oneOf", "allOf"))
_VALUE_FIELDS = frozenset(("value", "Value", "ParameterValue", "values"))
_PLACED_FIELDS = _VALUE_FIELDS | {"data", "stringData"}
_NAME_FIELDS = ("name", "key", "Name", "Key", "ParameterKey")
_LEAVES = frozenset((str, int, float, bool, type(None)))
_MAPPINGS = (dict, Mapping)
_CONTAINERS = (dict, list, Mapping, tuple, set, frozenset)


def _is_schema(node: Mapping[Any, Any]) -> bool:
    kind = node.get("type")
    kind = kind[0] if isinstance(kind, list) and kind else kind
    typed = isinstance(kind, str) and kind in _SCHEMA_TYPES and "value" not in node
    return typed or not _SCHEMA_KEYS.isdisjoint(node) or node.keys() <= {"description", "title"}


def _meaning_by_place(node: Mapping[Any, Any], key: Any, meaning: Callable[[str, str], str]) -> str:
    """What the fields beside it say of a field's value."""
    if key in _VALUE_FIELDS:
        names = (name for field in _NAME_FIELDS if isinstance(name := node.get(field), str))
        return meaning(next(names, "").rpartition("/")[2], "")
    return SECRET if node.get("kind") == "Secret" else ""


def _meanings_by_order(items: Sequence[Any], meaning: Callable[[str, str], str]) -> dict[int, str]:
    """The same for the items of a header's pair, or of a command line."""
    if isinstance(items, tuple) and len(items) == 2 and not items[0].startswith("-"):
        return {1: meaning(items[0], "")}
    options = [at for at, item in enumerate(items) if type(item) is str and item.startswith("-")]
    if not options:
        return {}
    named = {at + 1: meaning(items[at][2:], "") for at in options if items[at].startswith("--")}
    return named | dict.fromkeys(options, "") | dict.fromkeys(secret_arguments(items), SECRET)


def _popped(stack: list[Any]) -> Iterator[Any]:
    while stack:
        yield stack.pop()


def rewritten(
    value: Any,
    leaf: Callable[[Any, str], Any],
    meaning: Callable[[str, str], str] | None = None,
    result: Callable[[Any], Any] | None = None,
) -> Any:
    """A copy of `value`, at any depth, with `leaf(item, its field's meaning)` for each key and leaf.

    `result` is asked first about each field of that name, and answers `None` to have it treated like the others.
    """
    if isinstance(value, str):
        return leaf(value, "")
    root: list[Any] = [None]
    todo: list[tuple[Any, Any, Any, str]] = [(root, 0, value, "")]
    copies: dict[tuple[int, str], tuple[Any, Any]] = {}  # shared parts are copied once, and cycles end
    tuples = []
    for parent, slot, node, context in giving_way(_popped(todo)):
        if type(node) in _LEAVES or not isinstance(node, _CONTAINERS):
            parent[slot] = leaf(node, context)
            continue
        if seen := copies.get((id(node), context)):
            parent[slot] = seen[0]
            continue
        copy: Any
        if isinstance(node, _MAPPINGS):
            inherited = context if context and not _is_schema(node) else ""
            copy, children = {}, []
            for key, item in node.items():
                own = meaning(key if isinstance(key, str) else "", inherited) if meaning else ""
                if meaning and key in _PLACED_FIELDS:
                    own = own or _meaning_by_place(node, key, meaning)
                new_key = leaf(key, "")
                copy[new_key] = whole = result(item) if result and key == "result" and not own else None
                if whole is None:
                    children.append((copy, new_key, item, own))
        else:
            copy = [None] * len(node)
            placed = {}
            if meaning and node and isinstance(node, list | tuple) and isinstance(node[0], str):
                placed = _meanings_by_order(node, meaning)
            children = [(copy, at, item, context or placed.get(at, "")) for at, item in enumerate(node)]
        parent[slot] = copy
        if isinstance(node, tuple):
            tuples.append((parent, slot))
        else:
            copies[id(node), context] = copy, node  # holding the node keeps its id from being reused
        todo += reversed(children)
    for parent, slot in reversed(tuples):
        if isinstance(parent[slot], list):
            parent[slot] = tuple(parent[slot])
    return root[0]
