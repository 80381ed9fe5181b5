"""What pydantic leaves out of a schema: the text in `Annotated[str, "Family name"]`, and an enum's names."""

import json
from contextlib import suppress
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin, get_type_hints

from pydantic import AliasChoices
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue
from pydantic_core import core_schema

from toolaware.dto.enums import is_numbered, labelled, legend

_LEGEND = "$legend"  # until the end, since pydantic writes over a description


class WithDescriptions(GenerateJsonSchema):
    """Describes the fields of models, dataclasses, typed dicts and named tuples, unless a `Field` has."""

    def generate(
        self, schema: core_schema.CoreSchema, mode: JsonSchemaMode = "validation"
    ) -> JsonSchemaValue:
        _join_legends(made := super().generate(schema, mode))
        return made

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """A default that JSON cannot hold is not shown. It still applies."""
        try:
            for form in (default := schema.get("default"), self.encode_default(default)):
                json.dumps(form, allow_nan=False, skipkeys=True, default=lambda _: None)
        except Exception:  # a default can be any object, and fail in any way
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)

    def timedelta_schema(self, schema: core_schema.TimedeltaSchema) -> JsonSchemaValue:
        """A result gives it in seconds."""
        return {"type": "number"} if self.mode == "serialization" else super().timedelta_schema(schema)

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        return self._with_names(schema["members"], super().enum_schema(schema))

    def literal_schema(self, schema: core_schema.LiteralSchema) -> JsonSchemaValue:
        members = [each for each in schema["expected"] if isinstance(each, Enum)]
        return self._with_names(members, super().literal_schema(schema))

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        """A key is text in JSON, so none would fit an enum of numbers."""
        made = super().dict_schema(schema)
        keys = self.resolve_ref_schema(made.get("propertyNames", {}))
        if keys.get("type") == "integer" and "enum" in keys:
            made["propertyNames"] = {**keys, "type": "string", "enum": list(map(str, keys["enum"]))}
        return made

    def _with_names(self, members: list[Enum], made: JsonSchemaValue) -> JsonSchemaValue:
        if self.mode == "serialization" and any(map(is_numbered, members)):
            return {"type": "string", "enum": list(map(labelled, members))}
        return {**made, _LEGEND: names} if (names := legend(members)) else made

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        made = super().model_schema(schema)
        for name, field in schema["cls"].model_fields.items():
            alias = field.validation_alias if self.mode == "validation" else field.serialization_alias
            if isinstance(alias, AliasChoices):
                alias = next((choice for choice in alias.choices if isinstance(choice, str)), None)
            part = made.get("properties", {}).get(alias if isinstance(alias, str) else name)
            _describe(field.rebuild_annotation(), part)
        return made

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        return _with_fields_of(schema["cls"], super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
        return _with_fields_of(schema.get("cls"), super().typed_dict_schema(schema))

    def named_tuple_schema(self, schema: Any) -> JsonSchemaValue:
        return self._with_items_of(schema["cls"], super().named_tuple_schema(schema))

    def call_schema(self, schema: core_schema.CallSchema) -> JsonSchemaValue:
        """Older pydantic takes a named tuple for a call of its class."""
        return self._with_items_of(schema["function"], super().call_schema(schema))

    def _with_items_of(self, kind: Any, made: JsonSchemaValue) -> JsonSchemaValue:
        """A result keeps a named tuple's names, so there it is an object."""
        parts = dict(zip(getattr(kind, "_fields", ()), made.get("prefixItems", ()), strict=False))
        if not parts:
            return made
        as_object = _with_fields_of(kind, {"type": "object", "properties": parts, "required": list(parts)})
        return as_object if self.mode == "serialization" else made


def text_of(hint: Any) -> str | None:
    """The last text or `Doc` on an annotation, which for an alias that is annotated again is the nearest."""
    notes = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
    texts = (getattr(note, "documentation", note) for note in reversed(notes))
    return next((text.strip() for text in texts if isinstance(text, str) and text.strip()), None)


def _join_legends(part: Any) -> None:
    if isinstance(part, dict):
        if names := part.pop(_LEGEND, None):
            part["description"] = f"{part.get('description', '')} {names}".lstrip()
        part = list(part.values())
    for inner in part if isinstance(part, list) else ():
        _join_legends(inner)


def _with_fields_of(kind: type | None, made: JsonSchemaValue) -> JsonSchemaValue:
    with suppress(NameError):  # pydantic also finds names that are local to a function
        for name, hint in get_type_hints(kind, include_extras=True).items() if kind else ():
            _describe(hint, made.get("properties", {}).get(name))
    return made


def _describe(hint: Any, part: Any) -> None:
    """Follow an annotation and its schema side by side, as far as the next class."""
    if not isinstance(part, dict):
        return
    origin, args = get_origin(hint), get_args(hint)
    pairs: list[tuple[Any, Any]] = []
    if origin in (Annotated, Required, NotRequired):
        if text := text_of(hint):
            part.setdefault("description", text)
        pairs = [(args[0], part)]
    elif origin in (Union, UnionType):
        members = [arg for arg in args if arg is not NoneType]
        branches = [branch for branch in part.get("anyOf", ()) if branch != {"type": "null"}]
        if len(members) == 1 and (text := text_of(members[0])):  # it describes the optional value as a whole
            part.setdefault("description", text)
            members = [get_args(members[0])[0]]
        pairs = list(zip(members, branches, strict=True)) if len(members) == len(branches) else []
    elif text := text_of(getattr(hint, "__value__", None)):  # a named alias, which is a `$ref` here
        part.setdefault("description", text)
    elif "prefixItems" in part:
        pairs = list(zip(args, part["prefixItems"], strict=False))
    elif args:
        pairs = [(args[0], part.get("items")), (args[-1], part.get("additionalProperties"))]
    for inner, its_part in pairs:
        _describe(inner, its_part)
