"""The schema that a function's arguments are held to. Pydantic alone drops a key that a class does not know."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pydantic import PydanticInvalidForJsonSchema
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import PydanticOmit, SchemaValidator, core_schema

from toolaware.dto.descriptions import WithDescriptions


class Closed(WithDescriptions):
    """Each class takes only the keys that it reads, unless its own `extra` says otherwise.

    No model is shown this schema, since it lists a field once for each of its aliases.

    A value that one member of a union allows may still be given to another, which reads less of it. So the member
    that pydantic chooses must allow it. `formats` has the checks that say which one that is.
    """

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self._definitions = whole.get("definitions", [])
        self.formats: dict[str, Callable[[Any], bool]] = {}

    def union_schema(self, schema: core_schema.UnionSchema) -> JsonSchemaValue:
        members = [each[0] if isinstance(each, tuple) else each for each in schema["choices"]]
        numbered = {**schema, "choices": list(map(_giving_its_place, members, range(len(members))))}
        chooser = SchemaValidator(core_schema.definitions_schema(numbered, self._definitions))
        rules = [super().union_schema(schema)]
        for place, member in enumerate(members):
            try:
                own = self.generate_inner(member)
            except (PydanticOmit, PydanticInvalidForJsonSchema):  # pydantic leaves it out of the union too
                continue
            if "$ref" in repr(own):  # it holds a class
                self.formats[name := f"member-{len(self.formats)}"] = partial(_chooses, chooser, place)
                rules.append({"if": {"type": ["object", "array"], "format": name}, "then": own})
        return {"allOf": rules} if rules[1:] else rules[0]

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return _closed(schema, super().model_schema(schema))

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        return _closed(schema, super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
        return _closed(schema, super().typed_dict_schema(schema))


def _giving_its_place(member: Any, place: int) -> core_schema.CoreSchema:
    return core_schema.no_info_after_validator_function(lambda _: place, member)


def _chooses(chooser: SchemaValidator, place: int, value: Any) -> bool:
    try:
        return bool(chooser.validate_json(json.dumps(value)) == place)
    except Exception:  # the whole call's validation reports it
        return False


def _closed(schema: Any, made: JsonSchemaValue) -> JsonSchemaValue:
    kind = schema.get("cls")
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    if "properties" not in made or config.get("extra") == "ignore":
        return made
    made.setdefault("additionalProperties", False)
    properties = made["properties"]
    for name, paths in _aliases(schema):
        shown = next((path[0] for path in paths if len(path) == 1), name)
        if schema.get("config", {}).get("validate_by_name"):
            paths = [*paths, [name]]
        for key, *below in paths if shown in properties else ():
            properties.setdefault(key, {} if below else properties[shown])
    return made


def _aliases(schema: Any) -> Iterator[tuple[str, list[list[Any]]]]:
    """Each field that has an alias, with the paths at which it is looked for."""
    while "schema" in schema:  # the class, and the validators around its fields
        schema = schema["schema"]
    fields = schema.get("fields", {})
    for name, field in fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields):
        match field.get("validation_alias"):
            case str(alias):
                yield name, [[alias]]
            case [str(), *_] as path:
                yield name, [path]
            case list(paths):
                yield name, paths
