"""Hiding the fields of a result from users who lack a role."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from toolaware._support.exact_json import loads_result
from toolaware._support.json_values import as_json, normalise
from toolaware._support.spelling import plain_name
from toolaware.dto.people import names

HIDDEN = "[hidden]"


def mask(value: Any, masks: Mapping[str, Sequence[str]], roles: Collection[str]) -> Any:
    """Hide each masked field, at any depth and in any spelling, unless one of its roles is held.

    A dotted name such as `patient.ssn` hides the field only under that parent.
    """
    paths = [_path(field) for field, allowed in masks.items() if not set(names(allowed)) & set(roles)]

    def walk(node: Any, above: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [walk(item, above) for item in node]
        if isinstance(node, str) and node.lstrip().startswith(("{", "[")):  # JSON that the tool encoded
            try:
                decoded = normalise(loads_result(node))[0]
            except (ValueError, RecursionError):
                return node
            masked = walk(decoded, above)
            return node if masked == decoded else as_json(masked)
        if not isinstance(node, dict):
            return node
        shown = {}
        for key, item in node.items():
            here = (*above, *_path(key))
            shown[key] = HIDDEN if any(here[-len(path) :] == path for path in paths) else walk(item, here)
        return shown

    return walk(value, ()) if paths else value


def masked_names(masks: Mapping[str, Sequence[str]]) -> set[str]:
    return {_path(field)[-1] for field in masks}


def _path(name: str) -> tuple[str, ...]:
    return tuple(map(plain_name, name.split(".")))
