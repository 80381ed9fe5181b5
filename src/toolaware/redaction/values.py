"""Copying nested values with their text rewritten."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from toolaware._support.yielding import giving_way
from toolaware.redaction.names import SECRET
from toolaware.redaction.places import secret_arguments

SMALL_NUMBER = 1000  # one below this is never sensitive, unless a name says that it is

_SCHEMA_TYPES = ("string", "integer", "number", "boolean", "object", "array", "null")
_SCHEMA_KEYS = frozenset(("$ref", "anyOf", "oneOf", "allOf"))
_VALUE_FIELDS = frozenset(("value", "Value", "ParameterValue", "values"))
PLACED_FIELDS = _VALUE_FIELDS | {"data", "stringData"}
_NAME_FIELDS = ("name", "key", "Name", "Key", "ParameterKey")
_LEAVES = frozenset((str, int, float, bool, type(None)))
_NEVER_SENSITIVE = frozenset((float, bool, type(None)))  # unless a name says that it is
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


class Harmless(NamedTuple):
    """What is known to need no look: texts by their `fingerprint`, objects' sets of keys, and short numbers."""

    texts: Container[int]
    has_plain_keys: Callable[[dict[Any, Any]], bool]
    numbers_below: int

    def others(self, texts: Iterable[str]) -> list[str]:
        return [text for text in texts if hash(text) + len(text) not in self.texts]


def fingerprint(text: str) -> int:
    return hash(text) + len(text)  # strings of different widths can share their bytes, and so their hash


def _to_look_at(copy: Any, places: Iterable[tuple[Any, Any]], harmless: Harmless) -> list[Any]:
    """Most of a record is flags, short numbers and texts that recur. This is the redactor's innermost loop."""
    texts, _, below = harmless
    return [
        (copy, place, item, "")
        for place, item in places
        if not (
            hash(item) + len(item) in texts
            if (kind := type(item)) is str
            else kind in _NEVER_SENSITIVE or (kind is int and -below < item < below)
        )
    ]


def rewritten(
    value: Any,
    leaf: Callable[[Any, str], Any],
    meaning: Callable[[str, str], str] | None = None,
    result: Callable[[Any], Any] | None = None,
    harmless: Harmless | None = None,
) -> Any:
    """A copy of `value`, at any depth, with `leaf(item, its field's meaning)` for each key and leaf.

    `result` is asked first about each field of that name, and answers `None` to have it treated like the others.
    """
    if isinstance(value, str):
        return leaf(value, "")
    root: list[Any] = [None]
    todo: list[tuple[Any, Any, Any, str] | None] = [None, (root, 0, value, "")]
    copies: dict[tuple[int, str], tuple[Any, Any]] = {}  # shared parts are copied once, and cycles end
    tuples = []
    for parent, slot, node, context in giving_way(iter(todo.pop, None)):
        kind = type(node)
        if result and slot == "result" and not context and (whole := result(node)) is not None:
            parent[slot] = whole
            continue
        if kind in _LEAVES or not (kind is dict or kind is list or isinstance(node, _CONTAINERS)):
            parent[slot] = leaf(node, context)
            continue
        if (kind is dict or kind is list) and not node:
            parent[slot] = kind()
            continue
        if (name := (id(node), context)) in copies:
            parent[slot] = copies[name][0]
            continue
        copy: Any
        if harmless and kind is dict and not context and harmless.has_plain_keys(node):
            copy = {**node}
            children = _to_look_at(copy, node.items(), harmless)
        elif kind is not list and isinstance(node, _MAPPINGS):
            copy, children = _fields(node, context, leaf, meaning)
        else:
            copy, placed = [*node], {}
            if meaning and node and isinstance(node, list | tuple) and isinstance(node[0], str):
                placed = _meanings_by_order(node, meaning)
            if harmless and not (context or placed):
                children = _to_look_at(copy, enumerate(copy), harmless)
            else:
                children = [(copy, at, item, context or placed.get(at, "")) for at, item in enumerate(copy)]
        parent[slot] = copy
        if kind is not dict and kind is not list and isinstance(node, tuple):
            tuples.append((parent, slot))
        else:
            copies[name] = copy, node  # holding the node keeps its id from being reused
        todo += reversed(children)
    for parent, slot in reversed(tuples):
        if isinstance(parent[slot], list):
            parent[slot] = tuple(parent[slot])
    return root[0]


def _fields(
    node: Mapping[Any, Any],
    context: str,
    leaf: Callable[[Any, str], Any],
    meaning: Callable[[str, str], str] | None,
) -> tuple[dict[Any, Any], list[Any]]:
    """A copy with its keys rewritten, and each value with its meaning."""
    inherited = context if context and not _is_schema(node) else ""
    copy: dict[Any, Any] = {}
    children = []
    for key, item in node.items():
        own = meaning(key if isinstance(key, str) else "", inherited) if meaning else ""
        if meaning and key in PLACED_FIELDS:
            own = own or _meaning_by_place(node, key, meaning)
        copy[new_key := leaf(key, "")] = None
        children.append((copy, new_key, item, own))
    return copy, children
