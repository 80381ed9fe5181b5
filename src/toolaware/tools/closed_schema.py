"""The schema that a function's arguments are held to. Pydantic alone drops a key that a class does not know."""

from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import JsonSchemaValue
from pydantic_core import core_schema

from toolaware.dto.descriptions import WithDescriptions


class Closed(WithDescriptions):
    """Each class takes only the keys that it reads, unless its own `extra` says otherwise.

    No model is shown this schema, since it lists a field once for each of its aliases.
    """

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return _closed(schema, super().model_schema(schema))

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        return _closed(schema, super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
        return _closed(schema, super().typed_dict_schema(schema))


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
