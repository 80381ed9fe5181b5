"""A tool's JSON Schema: checked once, then used to judge arguments."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import date, datetime
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import SchemaError as UnsupportedPattern
from pydantic_core import SchemaValidator, core_schema

from toolaware._support.json_schema import location, subschemas, target
from toolaware._support.lru import cached
from toolaware.errors import ConfigError
from toolaware.tools.text_values import read_texts

if TYPE_CHECKING:
    from jsonschema import FormatChecker, ValidationError
    from jsonschema.protocols import Validator

MAX_SCHEMA_BYTES = 64_000
MAX_PROBLEMS = 20
MAX_CAUSES = 4  # of one value that fits no alternative

_REMEMBERED = 64  # hashes of one tool's valid arguments
_TYPES = frozenset(("string", "number", "integer", "boolean", "array", "object", "null"))
_FORMS = {
    "date": 'a day of the calendar as YYYY-MM-DD with no time, such as "2031-01-25"',
    "email": 'one address, such as "name@example.com"',
    "ipv4": 'four numbers with dots, such as "192.0.2.1"',
    "ipv6": 'hex groups with colons, such as "2001:db8::1"',
    "uuid": 'hex digits in groups of 8-4-4-4-12, such as "123e4567-e89b-42d3-a456-426614174000"',
    "integer": "a whole number with no quotes, unit or leading zero, such as 12",
    "number": "a number with no quotes or unit, such as 12.5",
    "boolean": "true or false",
    "array": "a JSON list, in [ ]",
    "object": "a JSON object, in { }",
}


class Problem(NamedTuple):
    """One fault in a call's arguments. `missing` names a required argument that is absent."""

    message: str
    value: Any = None
    missing: str | None = None


class ArgumentSchema:
    """`shown` is the schema that a model gets: always an object with properties, less the hidden ones."""

    def __init__(
        self,
        tool: str,
        schema: Mapping[str, Any] | None,
        max_bytes: int | None = MAX_SCHEMA_BYTES,
        formats: Mapping[str, Callable[[Any], bool]] | None = None,
    ) -> None:
        self._tool, self._formats = tool, {"date-time": _begins_with_a_date, **(formats or {})}
        self._valid: set[int] = set()
        try:
            text = _as_text({} if schema is None else schema)
        except (TypeError, ValueError, RecursionError) as error:
            raise self._malformed(f"it is not JSON ({error})") from None
        if max_bytes and len(text) > max_bytes:
            raise self._malformed(f"it has {len(text):,} bytes, and the limit is {max_bytes:,}")
        shown = json.loads(text)
        if not isinstance(shown, dict) or shown.setdefault("type", "object") != "object":
            raise self._malformed('its top level must be {"type": "object", ...}')
        for keyword in ("properties", "required"):
            if keyword in shown and shown[keyword] is None:
                del shown[keyword]
        shown.setdefault("properties", {})
        self.shown: dict[str, Any] = shown
        self._check()

    def hide(self, names: Collection[str]) -> None:
        self._valid.clear()
        for name in names:
            self.shown["properties"].pop(name, None)
            if name in self.shown.get("required", ()):
                self.shown["required"].remove(name)

    def _malformed(self, cause: str) -> ConfigError:
        return ConfigError(
            f"The schema of tool {self._tool!r} cannot be used: {cause}. Correct `parameters`."
        )

    def _check(self) -> None:
        parts = list(subschemas(self.shown))
        # The meta-schema costs a millisecond a tool, so it judges only what is not plainly right.
        if not all(map(_plainly_valid, parts)):
            from jsonschema import SchemaError

            try:
                self._draft.check_schema(self.shown, format_checker=_patterns())  # type: ignore[call-arg]
            except SchemaError as error:
                raise self._malformed(f"at {error.json_path}, {error.message}") from None
        for part in parts:
            if "$ref" in part and not self._resolves(str(part["$ref"]), parts):
                raise self._malformed(f"$ref {part['$ref']!r} is not inside it, and none is ever fetched")

    def _resolves(self, ref: str, parts: list[dict[str, Any]]) -> bool:
        if ref != "#" and not ref.startswith("#/"):
            return any(ref in (p.get("$id"), p.get("id"), f"#{p.get('$anchor')}") for p in parts)
        try:
            target(self.shown, ref)
        except LookupError:
            return False
        return True

    @cached_property
    def _draft(self) -> "type[Validator]":
        import jsonschema

        default: type[Validator] = jsonschema.Draft202012Validator
        for part in subschemas(self.shown):  # many servers use an old draft's forms without saying so
            if any(isinstance(part.get(bound), bool) for bound in ("exclusiveMinimum", "exclusiveMaximum")):
                default = jsonschema.Draft4Validator
                break
            if isinstance(part.get("items"), list):
                default = jsonschema.Draft7Validator
        if not isinstance(self.shown.get("$schema", ""), str):
            return default
        return jsonschema.validators.validator_for(self.shown, default)

    @cached_property
    def _validator(self) -> "Validator":
        from jsonschema import FormatChecker
        from referencing import Registry

        # An empty registry has no way to fetch. The formats are those checked alike on every install.
        formats = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
        for name, check in self._formats.items():
            formats.checks(name)(check)
        # A validator that meets `$schema` again, through a reference to the top, would fall back to the plain draft.
        schema = {keyword: value for keyword, value in self.shown.items() if keyword != "$schema"}
        return _with_own_keywords(self._draft)(schema, registry=Registry(), format_checker=formats)

    def tidy(self, args: dict[str, Any]) -> dict[str, Any]:
        """Drop nulls that stand for "not given", and undo JSON encoded once too often or too seldom."""
        tidied = {}
        for name, value in args.items():
            part = self.shown["properties"].get(name)
            if value in (None, "null") and part is not None:
                takes = self._validator.evolve(schema=part).is_valid
                if not (takes(value) or takes(None)):
                    continue
            if isinstance(value, dict) and isinstance(part, dict) and part.get("type") == "string":
                value = json.dumps(value, ensure_ascii=False)
            tidied[name] = value
        from referencing.exceptions import Unresolvable

        try:
            return tidied if self._is_valid(tidied) else read_texts(self._validator, tidied)
        except (RecursionError, re.error, Unresolvable):  # they stay as they came, for `problems` to judge
            return tidied

    def problems(self, args: Mapping[str, Any]) -> list[Problem]:
        found = [
            Problem(f"{name!r} is a required property", missing=name)
            for name in self.shown.get("required", ())
            if name not in args
        ]
        try:
            errors = () if self._is_valid(args := dict(args)) else self._validator.iter_errors(args)
            for error in islice(errors, MAX_PROBLEMS):
                if list(error.schema_path) != ["required"]:
                    about_keys = error.validator in ("required", "additionalProperties")
                    found.append(Problem(_complaint(error), None if about_keys else error.instance))
        except (RecursionError, re.error):
            found.append(Problem("the tool's schema cannot be applied to these arguments"))
        return found

    def _is_valid(self, args: dict[str, Any]) -> bool:
        """A call is judged when it is read, when it is planned and before it runs, mostly with the same arguments."""
        if (key := hash(repr(args))) in self._valid:
            return True
        if not self._validator.is_valid(args):
            return False
        if len(self._valid) >= _REMEMBERED:
            self._valid.clear()
        self._valid.add(key)
        return True


def _as_text(schema: Any) -> str:
    """A default that JSON cannot hold is not shown. Its argument stays optional, and the handler fills it."""
    try:
        return json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError):
        copy = json.loads(json.dumps(schema, default=lambda _: math.nan))
        for part in islice(subschemas(copy), 1, None):
            if not _is_json(part.get("default")):
                del part["default"]
        if not _is_json(copy):
            raise
        return json.dumps(copy)


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True


def _begins_with_a_date(value: object) -> bool:
    """The offset may be left out, but pydantic would read bare digits as seconds since 1970."""
    return not isinstance(value, str) or bool(re.match(r"\d{4}-\d\d-\d\d", value))


def _complaint(error: "ValidationError") -> str:
    """Where the fault is and what is wanted there, since a model mends only what it is told."""
    places: dict[str, list[str]] = {}
    for fault in islice(_causes(error), MAX_CAUSES):
        places.setdefault(location(fault.absolute_path), []).append(fault.message + _wanted(fault))
    return "; ".join(f"{place}: {', or '.join(dict.fromkeys(said))}" for place, said in places.items())


def _causes(error: "ValidationError") -> Iterator["ValidationError"]:
    """Of a union's alternatives, those of the value's own type say most. That it is not null says nothing."""
    context = [e for e in error.context or () if e.relative_schema_path]  # the schema `false` has no path
    mistyped = {e.relative_schema_path[0] for e in context if e.validator == "type" and not e.path}
    causes = [e for e in context if e.relative_schema_path[0] not in mistyped]
    causes = causes or [e for e in context if e.validator_value != "null"]
    for cause in causes:
        yield from _causes(cause)
    if not causes:
        yield error


def _wanted(error: "ValidationError") -> str:
    rule, value = error.validator_value, error.instance
    if error.validator == "format" and rule == "date" and (day := _day_of(str(value))):
        return f'. Write the day alone, as YYYY-MM-DD with no time or zone: "{day}"'
    is_misspelt = error.validator == "format" or (error.validator == "type" and isinstance(value, str))
    form = _FORMS.get(rule) if is_misspelt and isinstance(rule, str) else None
    return f". Write {form}" if form else ""


def _day_of(timestamp: str) -> date | None:
    try:
        return datetime.fromisoformat(timestamp).date()
    except ValueError:
        return None


@cached(1024)
def _matcher(pattern: str) -> Callable[[str], object]:
    """Rust's engine takes linear time and knows JavaScript's `\\p{L}`; only look-arounds need Python's."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except UnsupportedPattern:
        return re.compile(pattern).search


def _patterns() -> "FormatChecker":
    from jsonschema import FormatChecker

    checker = FormatChecker(())
    checker.checks("regex", raises=re.error)(lambda text: not isinstance(text, str) or bool(_matcher(text)))
    return checker


@lru_cache
def _with_own_keywords(draft: "type[Validator]") -> "type[Validator]":
    from jsonschema.validators import extend

    keywords = {"pattern": _check_pattern, "multipleOf": _check_multiple}
    extended: type[Validator] = extend(draft, keywords)  # type: ignore[no-untyped-call]
    return extended


def _check_pattern(validator: "Validator", pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not _matcher(pattern)(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _check_multiple(validator: "Validator", step: float, value: Any, schema: Any) -> Iterator[Exception]:
    """By the digits as they were written. In binary, 19.99 is no multiple of 0.01."""
    from jsonschema import ValidationError

    if not validator.is_type(value, "number"):
        return
    if not _is_json(value) or Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _plainly_valid(part: dict[str, Any]) -> bool:
    """Whether one schema object uses only the commonest keywords, each in the form that all drafts share."""
    for keyword, value in part.items():
        match keyword:
            case "type":
                valid = isinstance(value, str) and value in _TYPES
            case "description" | "title" | "format" | "$ref" | "$schema":
                valid = isinstance(value, str)
            case "properties" | "$defs":
                valid = isinstance(value, dict) and all(isinstance(v, dict) for v in value.values())
            case "required":
                valid = isinstance(value, list) and all(isinstance(v, str) for v in value)
            case "anyOf":
                valid = isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)
            case "items":
                valid = isinstance(value, dict)
            case "additionalProperties":
                valid = isinstance(value, bool | dict)
            case "enum":
                valid = isinstance(value, list)
            case "minimum" | "maximum":
                valid = type(value) in (int, float)
            case _:
                valid = keyword == "default"
        if not valid:
            return False
    return True
