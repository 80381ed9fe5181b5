"""Hiding the fields of a result from users who lack a role."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from toolaware._support.exact_json import loads_result
from toolaware._support.json_values import as_json, normalise
from toolaware._support.spelling import plain_name
from toolaware.dto.people import names

HIDDEN = "[hidden]"


def mask(value: Any, masks: Mapping[str, Sequence[str]], roles: Collection[str]) -> Any:
    """Hide each masked field unless one of its roles is held."""
    hidden = [field for field, allowed in masks.items() if not set(names(allowed)) & set(roles)]
    return replace_fields(value, hidden, lambda _: HIDDEN)


class Found(NamedTuple):
    """A field in a value. `place` is a path such as `.reviews[0].text`."""

    place: str
    key: str
    value: Any


def replace_fields(value: Any, fields: Collection[str], by: Callable[[Found], Any]) -> Any:
    """A copy with each of these fields replaced, at any depth and in any spelling.

    A dotted name such as `patient.ssn` means the field only under that parent.
    """
    if not (paths := list(map(path_of, fields))):
        return value

    def walk(node: Any, above: tuple[str, ...], place: str) -> Any:
        if isinstance(node, list):
            return [walk(item, above, f"{place}[{at}]") for at, item in enumerate(node)]
        if isinstance(node, str) and node.lstrip().startswith(("{", "[")):  # JSON that the tool encoded
            try:
                decoded = normalise(loads_result(node))[0]
            except (ValueError, RecursionError):
                return node
            replaced = walk(decoded, above, place)
            return node if replaced == decoded else as_json(replaced)
        if not isinstance(node, dict):
            return node
        shown = {}
        for key, item in node.items():
            here, there = (*above, *path_of(key)), f"{place}.{key if key.isidentifier() else as_json(key)}"
            # A flattened key such as `author.bio` is below `author`.
            ends = range(len(above) + 1, len(here) + 1)
            is_named = any(here[:end][-len(path) :] == path for end in ends for path in paths)
            shown[key] = by(Found(there, key, item)) if is_named else walk(item, here, there)
        return shown

    return walk(value, (), "")


def masked_names(masks: Collection[str]) -> set[str]:
    return {path_of(field)[-1] for field in masks}


def path_of(name: str) -> tuple[str, ...]:
    return tuple(map(plain_name, name.split(".")))
