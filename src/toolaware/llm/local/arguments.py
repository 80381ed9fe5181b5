"""One call's arguments, written a value at a time. A value that nothing supports is left out."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from toolaware.llm.local import evidence, forms
from toolaware.llm.local.evidence import clocks, days, is_identifier, overlaps
from toolaware.llm.local.writer import Loops, Writer, is_writable, json_rule, literal

_SURE = 0.5  # the least certainty at which a value that rewords the user counts as worked out
_CERTAIN = 0.9  # the same for a value with no trace in their words
_BEYOND_DOUBT = 0.97  # the same if it is optional too


class Draft(NamedTuple):
    """The supported arguments of a call. It is `doubtful` if a required one is missing or may be a guess."""

    arguments: dict[str, Any]
    missing: list[str]
    doubtful: bool


class _Value(NamedTuple):
    value: Any
    certainty: float
    required: bool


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

    def write(self, parameters: Mapping[str, Any]) -> Draft:
        writer, required = self._writer, list(parameters.get("required", ()))
        left = {name: _alone(schema, parameters) for name, schema in parameters.get("properties", {}).items()}
        left = {name: schema for name, schema in left.items() if name in required or is_writable(schema)}
        left |= {name: {} for name in required if name not in left}
        # The model tends to close a call early, so it must first give an answer to what the user brought up.
        due = {*required, *(name for name in left if evidence.is_raised(name, left[name], self._request))}
        kept: dict[str, _Value] = {}
        comma, invents = "", False  # after one invented value, the model fills in the rest like a form
        doubtful = False
        while left:
            keys = {f"{comma}{literal(name)}:": name for name in left}
            key = writer.choose([*keys, *["}}"] * due.isdisjoint(left)])
            if key not in keys:
                break
            name, schema, meant = keys[key], left.pop(keys[key]), writer.certainty >= _CERTAIN and not invents
            writer.text += key
            try:
                value, supported = self._value(name, schema, name in required, meant)
            except Loops:
                value, supported = None, False
            doubtful |= name in required and self._is_guess(value)
            value = forms.as_described(value, schema)
            writer.text += " " + json.dumps(value, ensure_ascii=False)
            comma, invents = ", ", invents or not supported
            is_default = value in (None, schema.get("default"))
            if supported and (
                name in required or not is_default or evidence.is_given(name, value, self._request)
            ):
                kept[name] = _Value(value, writer.certainty, name in required)
        values = list(kept.values())
        arguments = {name: own.value for name, own in kept.items() if not self._is_borrowed(own, values)}
        missing = [name for name in required if name not in arguments]
        return Draft(arguments, missing, doubtful or bool(missing))

    def _one_of(self, values: list[Any]) -> tuple[Any, bool]:
        return json.loads(self._writer.choose(f" {json.dumps(value)}," for value in values)[:-1]), True

    def _freely(self, schema: Mapping[str, Any], references: list[str]) -> Any:
        """Whatever the model writes within the schema, with a date in ISO order."""
        pattern = forms.described_pattern(schema)  # left free, "16" drifts into a Unix time
        rule = json_rule({**schema, "pattern": pattern} if pattern else schema, chars=1000, items=50)
        rule = " | ".join([rule, *map(literal, map(literal, references))])
        # What follows is in the grammar too: a number has no end of its own, and '",' is one token.
        value, _ = json.JSONDecoder().raw_decode(self._writer.piece(f'" " ({rule})', then='("," | "}}")'), 1)
        return forms.as_iso(value, schema)

    def _value(self, name: str, schema: Mapping[str, Any], required: bool, meant: bool) -> tuple[Any, bool]:
        """The model's value, and whether anything supports it. `meant` says that it was sure to give one."""
        request, references = self._request, self._references(name)
        if references and is_identifier(name) and evidence.position(request) is not None:
            return self._one_of(references)
        named = evidence.named(schema, request)
        if named and isinstance(named[0], int) and "items" not in schema:
            return self._one_of(named)  # the model is poor at looking a code up
        value = self._freely(schema, references)
        if value in references:
            return value, True
        unsure = self._writer.certainty < _CERTAIN
        if named and isinstance(value, list) and not all(overlaps(item, request) for item in value):
            return [item for item in value if item not in named and overlaps(item, request)] + named, True
        if named and "enum" in schema and unsure and not overlaps(value, request):
            return self._one_of(named)
        if (day := days(str(value)[:10])) and not evidence.names_day(day[0], request):
            if day == [value] and days(request) and unsure:
                return self._one_of(days(request)) if required else (value, False)
            if not (required or days(request) or clocks(request)) and day[0] in self._said:
                return value, False  # today's date, for want of another
        given = self._is_given(name, value, schema, required)
        if not given and required and clocks(str(value)) and len(str(value)) <= 8 and clocks(request):
            return self._one_of(clocks(request))
        if given is None:
            given = self._follows(value, schema) if required else self._was_wanted(name, value, schema, meant)
        return self._one_of(references) if references and not given else (value, given)

    def _is_given(self, name: str, value: Any, schema: Mapping[str, Any], required: bool) -> bool | None:
        """Whether the conversation holds this value for this argument. `None` if it may be worked out."""
        if "enum" in schema:  # an id from a list is a choice like any other, and need not have been said
            return value in evidence.named(schema, self._said) or None
        given = evidence.is_given(name, value, self._said)
        if given and self._has_results and is_identifier(name):
            return evidence.is_singled_out(str(value), self._said, self._request)
        if given and not required and isinstance(value, str) and len(value.split()) < 6:
            return self._writer.certainty >= _SURE  # or a stray word of the request fills a gap in the form
        return given

    def _follows(self, value: Any, schema: Mapping[str, Any]) -> bool:
        """Whether the model had anything to go on for a required value. If not, the user is asked."""
        certainty = self._writer.certainty
        if "enum" in schema or isinstance(value, bool | list | dict | None):
            return True
        if not isinstance(value, str):
            return certainty >= _SURE or evidence.has_figure(self._said)
        if days(value):
            return certainty >= _SURE
        is_the_example = value in schema.get("description", "") and not value.islower()  # a name, not a kind
        return overlaps(value, self._request) or certainty >= (_CERTAIN if is_the_example else _SURE)

    def _was_wanted(self, name: str, value: Any, schema: Mapping[str, Any], meant: bool) -> bool:
        """Whether an optional value that nobody gave is more than the model filling in a form."""
        certainty, request = self._writer.certainty, self._request
        if evidence.is_flag(schema):  # one of two values is likely enough by chance
            hinted = meant or not evidence.subject(name).isdisjoint(evidence.stems(request))
            return evidence.is_raised(name, schema, request) or (hinted and certainty >= _CERTAIN)
        if day := days(str(value)):
            worked_out = bool(days(request)) or evidence.names_day(day[0], request)
        else:
            worked_out = overlaps(value, self._said)
        return certainty >= _SURE if worked_out else meant and certainty >= _BEYOND_DOUBT

    def _is_guess(self, value: Any) -> bool:
        """Whether a value that may pass has little behind it in the request itself."""
        if day := days(str(value)[:10]):
            return not evidence.names_day(day[0], self._request)
        return self._writer.certainty < (_SURE if overlaps(value, self._request) else _CERTAIN)

    def _is_borrowed(self, own: _Value, kept: list[_Value]) -> bool:
        """Whether a name that was said once also fills another argument, which has the better claim."""
        if not isinstance(own.value, str) or days(own.value):
            return False
        name = own.value.partition(",")[0].lower()  # "Oslo" and "Oslo, Norway" are one
        if self._request.lower().count(name) != 1:
            return False
        rivals = [other for other in kept if str(other.value).partition(",")[0].lower() == name]
        if not any(other.required for other in rivals):  # the first came by habit, the last in spite of it
            return own is not rivals[-1]
        return own.certainty < min(_CERTAIN, max(other.certainty for other in rivals))


def _alone(schema: Any, root: Mapping[str, Any]) -> dict[str, Any]:
    """One argument's schema, with whatever it refers to in the tool's."""
    if '"$ref": "#' not in json.dumps(schema):
        return dict(schema) if isinstance(schema, Mapping) else {}
    text = json.dumps({**schema, "$defs": {"root": root}})
    moved: dict[str, Any] = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    moved["$defs"]["root"].pop("$id", None)  # it would make "#" mean the tool's schema again
    return moved
