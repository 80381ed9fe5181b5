"""OpenAPI's dialect of JSON Schema, as the plain schemas that a tool takes."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from toolaware._support.json_schema import Json, modernise_bounds, subschemas, target
from toolaware.tools.http.document import OpenAPIDocument, member, schema_ref

_NOTES = {"description", "title", "default", "example", "examples", "readOnly"}
_NULL = {"type": "null"}


class Schemas:
    """A document's schemas, for requests or for responses. Each definition is converted once."""

    def __init__(self, document: OpenAPIDocument, request: bool) -> None:
        self._document, self._request = document, request
        self._names: dict[str, str] = {}
        self._used: set[str] = set()
        self._converted: dict[str, tuple[Any, list[str]]] = {}

    def fields(self, schema: Any) -> tuple[Json, list[str], Json]:
        """A plain object's properties, required names and schema of other fields; nothing for any other schema."""
        schema = self._document.follow(schema, "a schema")
        choices = member(schema, "anyOf", list, []) + member(schema, "oneOf", list, [])
        choices = [choice for choice in choices if choice != _NULL]
        if len(choices) > 1:
            return {}, [], {}
        others = (
            schema["additionalProperties"] if isinstance(schema.get("additionalProperties"), dict) else {}
        )
        properties, required = (
            dict(member(schema, "properties", dict, {})),
            member(schema, "required", list, []),
        )
        for part in (*choices, *member(schema, "allOf", list, [])):
            if {"anyOf", "oneOf"} & set(self._document.follow(part, "a schema")):
                return {}, [], {}
            more, also, rest = self.fields(part)
            both = {key: self._both(properties[key], more[key]) for key in properties.keys() & more.keys()}
            properties, required, others = more | properties | both, required + also, others or rest
        return properties, required, others

    def _both(self, first: Any, second: Any) -> Any:
        """One schema with the rules of two. It is flat, and so easier for a model, unless they share a keyword."""
        if first == second or second is True:
            return first
        if isinstance(first, bool) or second is False:
            return first and second
        one, two = (self._document.follow(part, "a schema") for part in (first, second))
        marks = {"readOnly": True} if one.get("readOnly") or two.get("readOnly") else {}
        if all(one[key] == two[key] for key in (one.keys() & two.keys()) - _NOTES):
            return two | one | marks
        return {"allOf": [first, second], **marks}

    def standalone(self, schema: Json) -> Json:
        """`schema` with all that it refers to under `$defs`. Results share those, so change none."""
        result, pending = self._convert(schema)
        definitions: Json = {}
        for ref in pending:  # which grows
            if self._names[ref] not in definitions:
                if ref not in self._converted:
                    self._converted[ref] = self._convert(self._document.resolve(ref), ref)
                definitions[self._names[ref]], further = self._converted[ref]
                pending += further
        return {**result, **({"$defs": definitions} if definitions else {})}

    def _convert(self, schema: Any, home: str | None = None) -> tuple[Any, list[str]]:
        """A plain copy, and the references in it. `home` is the reference that leads to it."""
        result, refs = deepcopy(schema), []
        for part in list(subschemas(result)):
            if self._request and isinstance(part.get("discriminator"), dict):
                self._tag_choices(part)
        parts = list(subschemas(result))
        for part in parts:
            if self._request and isinstance(part.get("required"), list):
                given = member(part, "properties", dict, {})
                part["required"] = [k for k in part["required"] if not self.is_read_only(given.get(str(k)))]
            if home and part.pop("$recursiveRef", None):  # draft 2019-09's reference to the schema around it
                part["$ref"] = home
            part.pop("$recursiveAnchor", None)
            if "$ref" in part:
                refs.append(part["$ref"])
                part["$ref"] = f"#/$defs/{self._name(part['$ref'])}"
        for part in parts:
            _modernise(part)
        return result, refs

    def _tag_choices(self, part: Json) -> None:
        """Say in JSON Schema what a discriminator says: one field picks the choice, though others may fit too."""
        if choices := part.pop("anyOf" if "anyOf" in part else "oneOf", None):
            part["anyOf"] = [self._tagged(choice, part["discriminator"]) for choice in choices]

    def _tagged(self, choice: Any, discriminator: Json) -> Any:
        ref, field = choice.get("$ref"), discriminator.get("propertyName")
        if not (ref and field) or ref == schema_ref(discriminator.get("defaultMapping")):
            return choice
        own = self._document.follow(self.fields(choice)[0].get(field, {}), "a schema")
        allowed = [own["const"]] if "const" in own else own.get("enum", [])
        mapping = member(discriminator, "mapping", dict, {})
        tags = [tag for tag, named in mapping.items() if schema_ref(named) == ref]
        name = ref.rpartition("/")[2]
        # A schema that has tags of its own goes by those.
        if not tags and own and name in (allowed or [name]):
            tags = [name]
        is_text = own.get("type", "string") == "string" and all(isinstance(each, str) for each in allowed)
        if not tags or not is_text or own.get("readOnly"):
            return choice
        return {"allOf": [choice, {"properties": {field: {"enum": tags}}, "required": [field]}]}

    def _name(self, ref: Any) -> str:
        self._document.resolve(ref)
        if ref not in self._names:
            name = re.sub(r"\W", "_", ref.rpartition("/")[2])
            while name in self._used:
                name += "_"
            self._names[ref] = name
            self._used.add(name)
        return self._names[ref]

    def is_read_only(self, part: Any) -> bool:
        if not isinstance(part, dict):
            return False
        found = self._document.resolve(part["$ref"]) if "$ref" in part else part
        return isinstance(found, dict) and self._document.follow(part, "a schema").get("readOnly") is True


def shortened(schema: Json, limit: int) -> Json:
    """A copy that accepts the same values in fewer bytes. The arguments' own descriptions are the last to go."""
    result: Json = json.loads(json.dumps(schema))
    for kept in (set(map(id, result["properties"].values())), set()):
        for part in subschemas(result):
            part.pop("examples", None)
            if id(part) not in kept:
                part.pop("description", None)
        if len(json.dumps({"type": "object", **result})) <= limit:
            break
    return result


def with_nulls(schema: Mapping[str, Any], in_body: Collection[str]) -> Json:
    """The arguments of a merge patch, in which null clears any field that is not required, at any depth."""
    result: Json = json.loads(json.dumps(schema))
    for part in list(subschemas(result)):
        fields = part.get("properties", {})
        for key in fields.keys() - set(part.get("required", ())):
            if part is not result or key in in_body:
                fields[key] = _or_null(fields[key])
        if "additionalProperties" in part:
            part["additionalProperties"] = _or_null(part["additionalProperties"])
    return result


def _or_null(part: Any) -> Any:
    if not isinstance(part, dict) or _NULL in part.get("anyOf", ()):
        return part
    notes = {key: part.pop(key) for key in ("description", "default", "$defs") if key in part}
    return {**notes, "anyOf": [part, dict(_NULL)]}


def with_integers(value: Any, schemas: list[Any], root: Any) -> Any:
    """`value` with 7 for 7.0 wherever one of its schemas says integer. JSON Schema takes both; servers do not."""
    if not isinstance(value, float | dict | list):
        return value
    parts = [part for part in schemas if isinstance(part, dict)]
    for part in parts:  # which grows
        more = [each for key in ("allOf", "anyOf", "oneOf") for each in part.get(key, ())]
        with suppress(LookupError):
            more.append(target(root, part["$ref"]))
        parts += [each for each in more if isinstance(each, dict) and each not in parts]
    if isinstance(value, float):
        return (
            int(value) if value.is_integer() and any("integer" in p.get("type", ()) for p in parts) else value
        )
    if isinstance(value, list):
        return [with_integers(item, [p.get("items") for p in parts], root) for item in value]
    return {
        key: with_integers(
            item, [p.get("properties", {}).get(key, p.get("additionalProperties")) for p in parts], root
        )
        for key, item in value.items()
    }


def _modernise(part: Json) -> None:
    """Rewrite OpenAPI 3.0's own keywords as JSON Schema, and drop those that only lengthen a prompt."""
    for key in ("title", "example", "xml", "externalDocs", "discriminator", "$id", "$schema"):
        part.pop(key, None)
    for key in [key for key in part if key.startswith("x-")]:
        del part[key]
    modernise_bounds(part)
    try:
        re.compile(str(part.get("pattern", "")))
    except re.error:  # JavaScript's syntax, such as \p{L}; the server still checks it
        del part["pattern"]
    if part.pop("nullable", False) is True:
        nullable = _or_null(dict(part))
        part.clear()
        part.update(nullable)
