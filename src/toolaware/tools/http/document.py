"""Reading an OpenAPI document: its file, its operations and its references."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from copy import copy, deepcopy
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from toolaware._support.json_schema import Json, target
from toolaware._support.logs import log
from toolaware.errors import ConfigError, needs_extra

T = TypeVar("T")

MAX_FILE_BYTES = 30_000_000
MAX_VALUES = 3_000_000

_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false"}
_METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace", "query")


class Operation(NamedTuple):
    """An operation as it was found. A path that cannot be read stands as one, with its `fault` and no method."""

    id: str
    method: str
    path: str
    item: Json
    node: Any
    fault: ConfigError | None = None

    @property
    def place(self) -> str:
        return ".".join(filter(None, ("paths", self.path, self.method)))

    def read(self) -> tuple[Json, Json]:
        """The path's object and the operation's. Raises `ConfigError` if either is malformed."""
        if self.fault:
            raise self.fault
        node = member({self.method: self.node}, self.method, dict, {})
        member(node, "operationId", str, "")
        return self.item, node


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
        if not isinstance(root, dict) or not re.match(r"3\.[012]\b", str(root.get("openapi"))):
            raise ConfigError("OpenAPI document, at openapi: it must be 3.0 to 3.2. Convert Swagger 2 first.")
        self.api_keys: set[tuple[str, str]] = set()
        for key, node in member(
            member(self._root, "components", dict, {}), "securitySchemes", dict, {}
        ).items():
            try:
                node = self.follow(node, "a security scheme")
                self.api_keys.add((str(node.get("in")), str(node.get("name")).lower()))
            except ConfigError as error:
                log(logging.WARNING, "openapi_security_scheme_skipped", scheme=key, reason=str(error))

    def operations(self) -> Iterator[Operation]:
        """Every operation, sound or not, each with an id of its own."""
        seen = set()
        for path, item in member(self._root, "paths", dict, {}).items():
            if path.startswith("x-"):
                continue
            found: list[tuple[str, Any]] = []
            try:
                item = self.follow(item, "the path")
                found += [(key, node) for key, node in item.items() if key.lower() in _METHODS]
                found += member(item, "additionalOperations", dict, {}).items()
            except ConfigError as error:
                yield Operation(path, "", path, {}, None, error)
            for method, node in found:
                id_ = node.get("operationId") if isinstance(node, dict) else None
                if not id_ or not isinstance(id_, str) or id_ in seen:
                    id_ = "_".join([method, *re.findall(r"\w+", path)])
                while id_ in seen:
                    id_ += "_"
                seen.add(id_)
                yield Operation(id_, method, path, item, node)

    def with_subtypes(self) -> Self:
        """The document in which a base schema with a discriminator is the choice of its subtypes."""
        document = copy(self)
        components = self._root.get("components") or {}
        try:
            schemas = _with_subtypes(member(components, "schemas", dict, {}))
            document._root = {**self._root, "components": {**components, "schemas": schemas}}  # noqa: SLF001
        except (ConfigError, TypeError) as error:
            log(logging.WARNING, "openapi_subtypes_left_out", reason=str(error))
        return document

    def follow(self, node: Any, what: str) -> Json:
        """The object that `node` is or refers to."""
        seen: list[Any] = []
        while isinstance(node, dict) and "$ref" in node:
            if node["$ref"] in seen:
                raise ConfigError(f"$ref {node['$ref']!r} leads only to itself.")
            seen.append(node["$ref"])
            found = self.resolve(node["$ref"])
            beside = {key: value for key, value in node.items() if key != "$ref"}
            node = {**found, **beside} if isinstance(found, dict) else found
        if not isinstance(node, dict):
            raise ConfigError(f"{what} must be an object.")
        return node

    def resolve(self, ref: Any) -> Any:
        """What a `$ref` points to. It may name the document itself, by its `$self`."""
        home, _, pointer = str(ref).partition("#")
        if (
            not isinstance(ref, str)
            or home not in ("", self._root.get("$self"))
            or not pointer.startswith("/")
        ):
            raise ConfigError(f"$ref {ref!r} is outside the document and is never fetched. Bundle it in.")
        try:
            return target(self._root, pointer)
        except LookupError:
            raise ConfigError(f"$ref {ref!r} points to nothing.") from None


def _with_subtypes(given: Json) -> Json:
    schemas = {name: schema for name, schema in given.items() if isinstance(schema, dict)}
    bases = [name for name, schema in schemas.items() if isinstance(schema.get("discriminator"), dict)]
    if not bases:
        return given
    schemas = deepcopy(schemas)
    heirs: dict[str, list[tuple[str, Json]]] = {}
    for name, schema in schemas.items():
        for part in member(schema, "allOf", list, []):
            if "$ref" in part:
                heirs.setdefault(part["$ref"], []).append((name, part))
    for name in bases:
        schemas |= _as_choice(name, schemas[name], heirs)
    return given | schemas


def _as_choice(name: str, base: Json, heirs: Mapping[str, list[tuple[str, Json]]]) -> Json:
    """`base` as a choice, and its own fields as a new schema. That is what the `allOf` of its `heirs` now names."""
    ref, fields_ref = schema_ref(name), schema_ref(f"{name}.fields")
    family = [ref]
    for parent in family:  # which grows
        family += [schema_ref(heir) for heir, _ in heirs.get(parent, ()) if schema_ref(heir) not in family]
    mapping = member(base["discriminator"], "mapping", dict, {}) or {name: ref}
    if "allOf" in base:  # an heir may repeat its parent's mapping, which names the other heirs too
        mapping = {tag: to for tag, to in mapping.items() if schema_ref(to) in family} or {name: ref}
    mapping = {tag: fields_ref if schema_ref(to) == ref else schema_ref(to) for tag, to in mapping.items()}
    subtypes = [{"$ref": each} for each in dict.fromkeys([*family[1:], *mapping.values()])]
    choices = base.get("oneOf") or base.get("anyOf")
    if ref not in heirs and (choices or subtypes == [{"$ref": fields_ref}]):
        return {}
    for _, part in heirs.get(ref, ()):
        part["$ref"] = fields_ref
    fields = {key: value for key, value in base.items() if key not in ("oneOf", "anyOf", "discriminator")}
    if choices:
        return {f"{name}.fields": fields}
    notes: Json = {key: base[key] for key in ("description", "nullable", "readOnly") if key in base}
    choice: Json = {
        **notes,
        "anyOf": subtypes,
        "discriminator": {**base["discriminator"], "mapping": mapping},
    }
    return {f"{name}.fields": fields, name: choice}


def schema_ref(name: object) -> str:
    """A discriminator gives a schema's name, or a reference to it."""
    return str(name) if "/" in str(name) else f"#/components/schemas/{name}"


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
