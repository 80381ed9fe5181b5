"""Reading a value that came as text, such as "50" for an integer, where the schema refuses the text; and back.

The validator's own errors say where that is, so every keyword and draft that it knows is followed.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from toolaware._support import exact_json
from toolaware._support.json_values import normalise
from toolaware.dto.enums import unlabelled

if TYPE_CHECKING:
    from jsonschema import ValidationError
    from jsonschema.protocols import Validator

Path = tuple[str | int, ...]

MAX_PASSES = 8  # what one pass decodes may hold more text

# How a day is written by something that has only timestamps. Any other hour or zone says more than the day.
_MIDNIGHT = re.compile(r"(\d{4}-\d\d-\d\d)[Tt ]00:00(?::00(?:\.0+)?)?(?:[Zz]|[+-]00:?00)?", re.ASCII)


def read_texts(validator: "Validator", args: dict[str, Any]) -> dict[str, Any]:
    """`args` with each refused text replaced by the value that it spells, if that is exact. Nothing is mutated."""
    read: dict[str, Any] = _read(validator, args)
    # Decoded text has not been through the limits on depth and size that all other arguments have.
    return read if read is args or normalise(read)[0] == read else args


def _read(validator: "Validator", value: Any) -> Any:
    for _ in range(MAX_PASSES):
        sure: dict[Path, Any] = {}
        conditional: dict[Path, Any] = {}  # its condition may turn out otherwise once the rest is read
        for error in validator.iter_errors(value):
            if _at(value, tuple(error.path)) is error.instance:  # else it is about a key
                changes = conditional if {"then", "else"} & set(error.schema_path) else sure
                changes.update(((*error.path, *below), new) for below, new in _changes(validator, error))
        if not (changes := sure or conditional):
            break
        holder = [deepcopy(value)]
        for path in sorted(changes, key=len, reverse=True):
            *parents, last = 0, *path
            _at(holder, tuple(parents))[last] = changes[path]
        value = holder[0]
    return value


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def _changes(validator: "Validator", error: "ValidationError") -> Iterator[tuple[Path, Any]]:
    """What would mend this error, by its path from the refused value."""
    value, rule = error.instance, error.validator_value
    if isinstance(value, str):
        for fault in _leaves(error):
            for reading in _readings(validator, fault, unlabelled(value)):
                yield (), reading
                return
    elif type(value) is int:
        if _wants_digits(error):
            yield (), str(value)
    elif error.validator in ("anyOf", "oneOf") and isinstance(value, dict | list) and isinstance(rule, list):
        branches = [validator.evolve(schema=branch) for branch in rule]
        fitting = [new for branch in branches if branch.is_valid(new := _read(branch, value))]
        least = min((_distance(value, new) for new in fitting), default=0)
        nearest = [new for new in fitting if _distance(value, new) == least]
        if least and all(new == nearest[0] for new in nearest):  # between two readings, code does not choose
            yield (), nearest[0]
    elif error.validator in ("unevaluatedProperties", "unevaluatedItems") and isinstance(rule, dict):
        rest = validator.evolve(schema=rule)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):  # type: ignore[arg-type]
            # These two keywords say only in their message what they applied to.
            is_named = repr(key if isinstance(value, dict) else item) in error.message
            if is_named and (new := _read(rest, item)) is not item:
                yield (key,), new


def _wants_digits(error: "ValidationError") -> bool:
    """Whether a whole number is refused only for not being text. One that is out of range stays refused."""
    faults = list(_leaves(error))
    if any(fault.validator not in ("type", "enum", "const") for fault in faults):
        return False
    for fault in faults:
        rule = fault.validator_value
        wanted = "string" if fault.validator == "type" else str(error.instance)
        if wanted in (rule if isinstance(rule, list) else [rule]):
            return True
    return False


def _leaves(error: "ValidationError") -> Iterator["ValidationError"]:
    for alternative in error.context or ():
        yield from _leaves(alternative)
    if not error.context:
        yield error


def _readings(validator: "Validator", error: "ValidationError", text: str) -> Iterator[Any]:
    """The values that `text` spells, and that the broken rule takes."""
    keyword, rule = str(error.validator), error.validator_value
    if (keyword, rule) == ("format", "date") and (midnight := _MIDNIGHT.fullmatch(text)):
        yield midnight[1]
    if keyword not in ("type", "enum", "const"):
        return
    word = text.strip().lower()
    try:
        value = exact_json.loads(word if word in ("true", "false", "null") else text, repair=True)
    except ValueError:
        return
    if keyword == "type" and type(value) in (int, float):
        types, exact = rule if isinstance(rule, list) else [rule], Decimal(word)
        if "integer" in types and exact == int(exact):
            yield int(exact)
        elif "number" in types and Decimal(repr(float(value))) == exact:  # the tool may keep it as a float
            yield value
    elif validator.evolve(schema={keyword: rule}).is_valid(value):
        yield value


def _distance(old: Any, new: Any) -> int:
    """How many texts were read to get from one to the other."""
    if isinstance(old, dict):
        return sum(_distance(item, new[key]) for key, item in old.items())
    return sum(map(_distance, old, new)) if isinstance(old, list) else int(old != new)
