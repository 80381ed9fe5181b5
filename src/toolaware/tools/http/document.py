"""Reading an OpenAPI document: its file, its references, and its dialect of JSON Schema."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

from toolaware._support.json_schema import Json, modernise_bounds, subschemas, target
from toolaware.errors import ConfigError, needs_extra
from toolaware.tools.http.endpoint import METHODS

T = TypeVar("T")

MAX_FILE_BYTES = 30_000_000
MAX_VALUES = 3_000_000

_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false"}


class OpenAPIDocument:
    """A loaded document, and its references. None is ever fetched."""

    def __init__(self, source: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        try:
            root = dict(source) if isinstance(source, Mapping) else _parse(Path(source))
            if _count(root, {}) > MAX_VALUES:
                raise ValueError(f"it has more than {MAX_VALUES:,} values")
            self._root = json.loads(json.dumps(root, default=str))  # YAML's `200:` is a number until here
        except (OSError, TypeError, ValueError, RecursionError) as error:
            raise ConfigError(
                f"The OpenAPI document cannot be read: {error}. Give a dict or a file."
            ) from None
        if not isinstance(root, dict) or not re.match(r"3\.[01]\b", str(root.get("openapi"))):
            raise ConfigError("OpenAPI document, at openapi: it must be 3.0 or 3.1. Convert Swagger 2 first.")
        schemes = member(member(self._root, "components", dict, {}), "securitySchemes", dict, {})
        followed = (self.follow(node, f"components.securitySchemes.{key}") for key, node in schemes.items())
        self.api_keys = {(str(node.get("in")), str(node.get("name")).lower()) for node in followed}

    def operations(self) -> Iterator[tuple[str, str, str, Json]]:
        """Each operation's id, method, path and content, with its path's parameters put before its own."""
        seen = set()
        for path, item in member(self._root, "paths", dict, {}).items():
            if path.startswith("x-"):
                continue
            try:
                if not re.fullmatch(r"/[^?#]*", path):
                    raise ConfigError("a path must start with / and have no ? or #.")
                item = self.follow(item, "the path")
                for method in (key for key in item if key.upper() in METHODS):
                    operation = member(item, method, dict, {})
                    id_ = member(operation, "operationId", str, "")
                    if not id_ or id_ in seen:
                        id_ = "_".join([method, *re.findall(r"\w+", path)])
                    while id_ in seen:
                        id_ += "_"
                    seen.add(id_)
                    parameters = member(item, "parameters", list, []) + member(
                        operation, "parameters", list, []
                    )
                    yield id_, method, path, {**operation, "parameters": parameters}
            except ConfigError as error:
                raise ConfigError(f"OpenAPI document, at paths.{path}: {error}") from None

    def follow(self, node: Any, what: str) -> Json:
        """The object that `node` is or refers to."""
        seen: list[Any] = []
        while isinstance(node, dict) and "$ref" in node:
            if node["$ref"] in seen:
                raise ConfigError(f"$ref {node['$ref']!r} leads only to itself.")
            seen.append(node["$ref"])
            found = self._resolve(node["$ref"])
            beside = {key: value for key, value in node.items() if key != "$ref"}
            node = {**found, **beside} if isinstance(found, dict) else found
        if not isinstance(node, dict):
            raise ConfigError(f"{what} must be an object.")
        return node

    def _resolve(self, ref: Any) -> Any:
        if not isinstance(ref, str) or not ref.startswith("#/"):
            raise ConfigError(f"$ref {ref!r} is outside the document and is never fetched. Bundle it in.")
        try:
            return target(self._root, ref)
        except LookupError:
            raise ConfigError(f"$ref {ref!r} points to nothing.") from None

    def fields(self, schema: Any) -> tuple[Json, list[str]]:
        """The writable properties of a plain object and the required names; nothing for any other schema."""
        schema = self.follow(schema, "a schema")
        choices = member(schema, "anyOf", list, []) + member(schema, "oneOf", list, [])
        choices = [choice for choice in choices if choice != {"type": "null"}]
        if len(choices) > 1:
            return {}, []
        properties, required = (
            dict(member(schema, "properties", dict, {})),
            member(schema, "required", list, []),
        )
        for part in (*choices, *member(schema, "allOf", list, [])):
            if {"anyOf", "oneOf"} & set(self.follow(part, "a schema")):
                return {}, []
            more, also = self.fields(part)
            properties, required = more | properties, required + also
        return {key: part for key, part in properties.items() if not self._is_read_only(part)}, required

    def _is_read_only(self, part: Any) -> bool:
        return isinstance(part, dict) and self.follow(part, "a schema").get("readOnly") is True

    def standalone(self, schema: Json, request: bool = True) -> Json:
        """A copy in plain JSON Schema, with all that it refers to under `$defs`."""
        result = deepcopy(schema)
        names: dict[str, str] = {}
        definitions: Json = {}
        pending = [result]
        while pending:
            for part in list(subschemas(pending.pop())):
                if request and isinstance(part.get("required"), list):
                    given = member(part, "properties", dict, {})
                    part["required"] = [
                        k for k in part["required"] if not self._is_read_only(given.get(str(k)))
                    ]
                if "$ref" in part:
                    ref = part["$ref"]
                    found = self._resolve(ref)
                    if ref not in names:
                        names[ref] = re.sub(r"\W", "_", ref.rpartition("/")[2])
                        while names[ref] in definitions:
                            names[ref] += "_"
                        definitions[names[ref]] = deepcopy(found)
                        pending.append(definitions[names[ref]])
                    part["$ref"] = f"#/$defs/{names[ref]}"
        result |= {"$defs": definitions} if definitions else {}
        for part in list(subschemas(result)):
            _modernise(part)
        return result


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
        inner = {key: part.pop(key) for key in list(part) if key not in ("description", "default", "$defs")}
        part["anyOf"] = [inner, {"type": "null"}]


def member(node: Json, key: str, kind: type[T], default: T) -> T:
    """`node[key]`, which must be of this kind if it is there."""
    value = node.get(key)
    if value is not None and not isinstance(value, kind):
        raise ConfigError(f"`{key}` must be {_KINDS[kind]}, as OpenAPI defines it.")
    return default if value is None else value


def _parse(path: Path) -> Any:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it has more than {MAX_FILE_BYTES:,} bytes")
    if path.suffix.lower() not in (".yaml", ".yml"):
        return json.loads(path.read_bytes())
    with needs_extra("yaml", "An OpenAPI document in YAML"):
        import yaml

    class Loader(yaml.SafeLoader):
        """OpenAPI is YAML 1.2, in which `no`, `on`, `12:30` and `2027-01-04` are text."""

        yaml_implicit_resolvers: Json = {}

    for tag, pattern in {
        "null": "~|null|Null|NULL|",
        "bool": "true|True|TRUE|false|False|FALSE",
        "int": "[-+]?(0|[1-9][0-9]*)",
        "float": r"[-+]?([0-9]*\.[0-9]+([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
        "merge": "<<",
    }.items():
        Loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$"), None)
    try:
        return yaml.load(path.read_bytes(), Loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _count(node: Any, known: dict[int, int]) -> int:
    """How many values there are once YAML's aliases are written out, found without writing them out."""
    if not isinstance(node, dict | list):
        return 1
    if id(node) not in known:
        known[id(node)] = 1 + sum(
            _count(n, known) for n in (node.values() if isinstance(node, dict) else node)
        )
    return known[id(node)]
