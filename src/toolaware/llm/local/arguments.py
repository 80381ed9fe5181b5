"""One call's arguments, written a value at a time. A value that nothing supports is left out."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from toolaware.llm.local import evidence
from toolaware.llm.local.evidence import clocks, days, is_identifier, overlaps
from toolaware.llm.local.writer import Writer, is_writable, json_rule, literal

_SURE = 0.5  # the least certainty at which a value that rewords the user counts as worked out
_CERTAIN = 0.9  # the same for a value with no trace in their words


class _Value(NamedTuple):
    value: Any
    certainty: float


class Arguments:
    """`said` is the whole conversation, and `request` what the user wants now. `references` gives, for an
    argument's name, each reference to an earlier result that could fill it.
    """

    def __init__(
        self,
        writer: Writer,
        said: str,
        request: str,
        has_results: bool,
        references: Callable[[str], list[str]],
    ) -> None:
        self._writer, self._said, self._request = writer, said, request
        self._has_results, self._references = has_results, references

    def write(self, parameters: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The supported arguments, and the names of the required ones that are not."""
        writer, required = self._writer, list(parameters.get("required", ()))
        left = {name: _alone(schema, parameters) for name, schema in parameters.get("properties", {}).items()}
        left = {name: schema for name, schema in left.items() if name in required or is_writable(schema)}
        left |= {name: {} for name in required if name not in left}
        # The model tends to close a call early, so it must first give an answer to what the user brought up.
        due = {*required, *(name for name in left if evidence.is_raised(name, left[name], self._request))}
        kept: dict[str, _Value] = {}
        comma = ""
        while left:
            keys = {f"{comma}{literal(name)}:": name for name in left}
            key = writer.choose([*keys, *["}}"] * due.isdisjoint(left)])
            if key not in keys:
                break
            name, schema, meant = keys[key], left.pop(keys[key]), writer.certainty >= _CERTAIN
            writer.text += key
            value, supported = self._value(name, schema, name in required, meant)
            writer.text += " " + json.dumps(value, ensure_ascii=False)
            comma = ", "
            is_default = value in (None, schema.get("default")) and not self._mentions(value)
            if supported and (name in required or not is_default):
                kept[name] = _Value(value, writer.certainty)
        arguments = {name: own.value for name, own in kept.items() if not self._is_borrowed(own, kept)}
        return arguments, [name for name in required if name not in arguments]

    def _value(self, name: str, schema: Mapping[str, Any], required: bool, meant: bool) -> tuple[Any, bool]:
        """The model's value, and whether anything supports it. `meant` says that it was sure to give one."""
        writer, references = self._writer, self._references(name)

        def one_of(values: list[str]) -> tuple[Any, bool]:
            return json.loads(writer.choose(f" {literal(value)}" for value in values)), True

        if references and is_identifier(name) and evidence.position(self._request) is not None:
            return one_of(references)
        if pattern := evidence.described_pattern(schema):  # left free, "16" drifts into a Unix time
            schema = {**schema, "pattern": pattern}
        rule = " | ".join([json_rule(schema, chars=1000, items=50), *map(literal, map(literal, references))])
        # What follows is in the grammar too: a number has no end of its own, and '",' is one token.
        value, _ = json.JSONDecoder().raw_decode(writer.piece(f'" " ({rule})', then='("," | "}}")'), 1)
        if value in references:
            return value, True
        named = days(self._request)
        if named and days(str(value)) == [value] and value not in named and writer.certainty < _CERTAIN:
            return one_of(named) if required else (value, False)
        # An id from a list in the schema is a choice like any other, and need not have been said.
        given = evidence.is_given("" if "enum" in schema else name, value, self._said)
        if given and self._has_results and is_identifier(name):
            given = evidence.is_singled_out(str(value), self._said, self._request)
        if not given and required and clocks(str(value)) and len(str(value)) <= 8 and clocks(self._request):
            return one_of(clocks(self._request))
        if given is None:
            given = self._follows(value, schema) if required else self._was_wanted(name, value, schema, meant)
        return one_of(references) if references and not given else (value, given)

    def _follows(self, value: Any, schema: Mapping[str, Any]) -> bool:
        """Whether the model had anything to go on for a required value. If not, the user is asked."""
        certainty = self._writer.certainty
        if "enum" in schema or isinstance(value, bool | list | dict | None):
            return True
        if not isinstance(value, str):
            return certainty >= _SURE or evidence.has_figure(self._said)
        if days(value):
            return certainty >= _SURE
        is_the_example = value in schema.get("description", "")
        return overlaps(value, self._request) or certainty >= (_CERTAIN if is_the_example else _SURE)

    def _was_wanted(self, name: str, value: Any, schema: Mapping[str, Any], meant: bool) -> bool:
        """Whether an optional value that nobody gave is more than the model filling in a form."""
        certainty = self._writer.certainty
        if evidence.is_flag(schema):  # one of two values is likely enough by chance
            return evidence.is_raised(name, schema, self._request) or (meant and certainty >= _CERTAIN)
        worked_out = days(self._request) if days(str(value)) else overlaps(value, self._said)
        return certainty >= (_SURE if worked_out else _CERTAIN)

    def _mentions(self, value: Any) -> int:
        """How often the request holds this text."""
        return self._request.lower().count(value.lower()) if isinstance(value, str) and value else 0

    def _is_borrowed(self, own: _Value, kept: Mapping[str, _Value]) -> bool:
        """Whether a name that was said once also fills another argument, and with more certainty."""
        if own.certainty >= _CERTAIN or self._mentions(own.value) != 1 or days(own.value):
            return False
        return any(other.value == own.value and other.certainty > own.certainty for other in kept.values())


def _alone(schema: Any, root: Mapping[str, Any]) -> dict[str, Any]:
    """One argument's schema, with whatever it refers to in the tool's."""
    if '"$ref": "#' not in json.dumps(schema):
        return dict(schema) if isinstance(schema, Mapping) else {}
    text = json.dumps({**schema, "$defs": {"root": root}})
    moved: dict[str, Any] = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    moved["$defs"]["root"].pop("$id", None)  # it would make "#" mean the tool's schema again
    return moved
