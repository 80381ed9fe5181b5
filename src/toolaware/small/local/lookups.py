"""Where an id that nobody gave can come from. A small model cannot write a reference, and makes an id up."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from toolaware._support.json_schema import target

_POSITIONS = {"first": 0, "1st": 0, "earliest": 0, "second": 1, "2nd": 1, "third": 2, "3rd": 2}
_POSITIONS |= {"last": -1, "final": -1}
_POSITION = re.compile(
    rf"\b({'|'.join(_POSITIONS)}) (?!of\b|thing\b|name\b|night|week\b|weekend|month\b|year\b|\w*day\b)\w"
)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_id(name: str) -> bool:
    """Whether an argument of this name can only be looked up or copied, never worked out."""
    return _words(name)[-1:] in (["id"], ["uid"], ["uuid"])


def position(message: str) -> int | None:
    """The index that a message in English picks in a list ("my last meeting"), if it picks exactly one."""
    found = {_POSITIONS[word] for word in _POSITION.findall(message.lower())}
    return found.pop() if len(found) == 1 else None


def source(result: Mapping[str, Any] | None, argument: str) -> str | None:
    """Where a result of this schema lists the argument's values, such as `.orders[].id` for `order_id`."""
    wanted = _words(argument)
    for path in _paths(result, result, "", 6):
        field = _words(path.rpartition(".")[2])
        if path.count("[]") == 1 and field and wanted[-len(field) :] == field:
            return path
    return None


def _paths(node: Any, root: Any, path: str, depth: int) -> Iterator[str]:
    if not isinstance(node, Mapping) or not depth:
        return
    inner = [(f"{path}[]", node.get("items"))]
    with suppress(LookupError, TypeError, AttributeError):  # a server's schema may be malformed
        inner += [(path, option) for option in node.get("anyOf", ())]
        inner += [(path, target(root, node["$ref"]))] if "$ref" in node else []
        for name, schema in node.get("properties", {}).items():
            if name.isidentifier():
                yield f"{path}.{name}"
                inner.append((f"{path}.{name}", schema))
    for inner_path, schema in inner:
        yield from _paths(schema, root, inner_path, depth - 1)
