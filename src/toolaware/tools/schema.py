"""A tool's JSON Schema: checked once, then used to judge arguments."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import SchemaError as UnsupportedPattern
from pydantic_core import SchemaValidator, core_schema

from toolaware._support import exact_json
from toolaware._support.json_schema import subschemas, target
from toolaware.errors import ConfigError

if TYPE_CHECKING:
    from jsonschema import FormatChecker
    from jsonschema.protocols import Validator

MAX_SCHEMA_BYTES = 64_000
MAX_PROBLEMS = 20

_TYPES = frozenset(("string", "number", "integer", "boolean", "array", "object", "null"))


class Problem(NamedTuple):
    """One fault in a call's arguments. `missing` names a required argument that is absent."""

    message: str
    value: Any = None
    missing: str | None = None


def location(path: Iterable[str | int]) -> str:
    return ".".join(map(str, path)) or "arguments"


class ArgumentSchema:
    """`shown` is the schema that a model gets: always an object with properties, less the hidden ones."""

    def __init__(self, tool: str, schema: Mapping[str, Any] | None, hidden: Collection[str] = ()) -> None:
        self._tool = tool
        try:
            text = json.dumps({} if schema is None else schema, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise self._malformed(f"it is not JSON ({error})") from None
        if len(text) > MAX_SCHEMA_BYTES:
            raise self._malformed(f"it has {len(text):,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}")
        shown = json.loads(text)
        if not isinstance(shown, dict) or shown.setdefault("type", "object") != "object":
            raise self._malformed('its top level must be {"type": "object", ...}')
        for keyword in ("properties", "required"):
            if keyword in shown and shown[keyword] is None:
                del shown[keyword]
        shown.setdefault("properties", {})
        self.shown: dict[str, Any] = shown
        self._check()
        for name in hidden:
            shown["properties"].pop(name, None)
            if name in shown.get("required", ()):
                shown["required"].remove(name)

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
        # A validator that meets `$schema` again, through a reference to the top, would fall back to the plain draft.
        schema = {keyword: value for keyword, value in self.shown.items() if keyword != "$schema"}
        return _with_patterns(self._draft)(schema, registry=Registry(), format_checker=formats)

    def tidy(self, args: dict[str, Any]) -> dict[str, Any]:
        """Drop nulls that stand for "not given", and undo JSON encoded once too often or too seldom."""
        tidied = {}
        for name, value in args.items():
            part = self.shown["properties"].get(name)
            if value is None and part is not None and not self._validator.evolve(schema=part).is_valid(None):
                continue
            wanted = part.get("type") if isinstance(part, dict) else None
            if wanted in ("array", "object") and isinstance(value, str):
                with suppress(ValueError):  # it stays text, which the schema then refuses
                    decoded = exact_json.loads(value)
                    value = decoded if isinstance(decoded, list | dict) else value
            elif wanted == "string" and isinstance(value, dict):
                value = json.dumps(value, ensure_ascii=False)
            tidied[name] = value
        return tidied

    def problems(self, args: Mapping[str, Any]) -> list[Problem]:
        found = [
            Problem(f"{name!r} is a required property", missing=name)
            for name in self.shown.get("required", ())
            if name not in args
        ]
        try:
            for error in islice(self._validator.iter_errors(dict(args)), MAX_PROBLEMS):
                if list(error.schema_path) != ["required"]:
                    about_keys = error.validator in ("required", "additionalProperties")
                    message = f"{location(error.absolute_path)}: {error.message}"
                    found.append(Problem(message, None if about_keys else error.instance))
        except (RecursionError, re.error):
            found.append(Problem("the tool's schema cannot be applied to these arguments"))
        return found


@lru_cache(maxsize=1024)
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
def _with_patterns(draft: "type[Validator]") -> "type[Validator]":
    from jsonschema.validators import extend

    extended: type[Validator] = extend(draft, {"pattern": _check_pattern})  # type: ignore[no-untyped-call]
    return extended


def _check_pattern(validator: "Validator", pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not _matcher(pattern)(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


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
