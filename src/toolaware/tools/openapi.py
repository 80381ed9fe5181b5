"""The operations of an OpenAPI 3.0 or 3.1 document as tools."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, TypeVar, Unpack
from urllib.parse import unquote

from toolaware.errors import ConfigError, needs_extra
from toolaware.logs import log
from toolaware.tools.http import (
    CREDENTIAL,
    MAX_RESPONSE_BYTES,
    METHODS,
    PLACEHOLDER,
    Endpoint,
    Headers,
    Slot,
    origin_of,
    query_keys,
)
from toolaware.tools.schema import subschemas
from toolaware.tools.tool import Tool, ToolOptions

T = TypeVar("T")
Json = dict[str, Any]

MAX_FILE_BYTES = 30_000_000
MAX_VALUES = 3_000_000

_FORM = "application/x-www-form-urlencoded"
_PLACES: dict[str, Literal["url", "query", "header"]] = {"path": "url", "query": "query", "header": "header"}
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false"}
# Headers that could change where a request goes, what it does, or whose it seems to be.
_RESERVED_HEADER = re.compile(
    r"host|accept(-encoding)?|content-(type|length|encoding)|transfer-encoding|connection|upgrade|forwarded"
    r"|x-(forwarded|original|rewrite|real)-.*|x-(http-)?method.*",
    re.I,
)


class _Unsupported(Exception):
    """A valid operation that cannot be called with JSON arguments."""


class OpenAPITools:
    """A tool named `NAME.operationId` for each operation, or for those that match a glob in `operations`.

    Requests go to `base_url` whatever the document's `servers` say. `skipped` gives the reason for each
    operation that cannot be offered, such as a file upload.
    """

    def __init__(
        self,
        document: Mapping[str, Any] | str | os.PathLike[str],
        *,
        base_url: str,
        name: str = "api",
        headers: Headers | None = None,
        operations: Sequence[str] = ("*",),
        max_bytes: int = MAX_RESPONSE_BYTES,
        **options: Unpack[ToolOptions],
    ) -> None:
        origin_of(base_url)
        self._base_url, self._headers, self._max_bytes = base_url, headers or {}, max_bytes
        self._document = _Document(document)
        self._tools: list[Tool] = []
        self._unused = set(options.get("bind", {}))
        self.skipped: dict[str, str] = {}
        globs = [operations] if isinstance(operations, str) else operations
        for id_, method, path, operation in self._document.operations():
            if any(fnmatchcase(id_, glob) for glob in globs):
                try:
                    self._tools.append(self._tool(f"{name}.{id_}", method, path, operation, options))
                except _Unsupported as reason:
                    self.skipped[id_] = str(reason)
                    log(logging.WARNING, "openapi_operation_skipped", operation=id_, reason=str(reason))
                except (ConfigError, RecursionError) as error:
                    raise ConfigError(f"OpenAPI document, at paths.{path}.{method}: {error}") from None
        if not self._tools:
            raise ConfigError(f"The OpenAPI document has no usable operation that matches {list(globs)}.")
        if self._unused:
            raise ConfigError(f"bind names {sorted(self._unused)}, but no operation has such an argument.")

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools)

    def _tool(self, name: str, method: str, path: str, operation: Json, options: ToolOptions) -> Tool:
        bind = options.get("bind", {})
        body = self._document.follow(operation.get("requestBody") or {}, "requestBody")
        media, fields = self._fields(body)
        slots: dict[str, Slot] = {}
        schema: Json = {"properties": {}, "required": [], "additionalProperties": False}
        for slot, part, required in (*self._parameters(path, operation, bind), *fields):
            argument = slot.key
            while argument in slots:
                argument = f"{'body' if slot.place == 'field' else slot.place}_{argument}"
            slots[argument] = slot
            schema["properties"][argument] = part
            schema["required"] += [argument] * required
        schema = self._document.standalone(schema)
        for part in list(subschemas(schema))[1:]:
            if nested := sorted(set(bind) & set(_get(part, "properties", dict, {}))):
                raise ConfigError(
                    f"bind cannot fill {nested} inside a nested value, so a model could choose it. "
                    "Leave this operation out with operations=."
                )
        # By key, so that an owner named in both the path and the body is filled in both.
        filled = {argument: bind[slot.key] for argument, slot in slots.items() if slot.key in bind}
        self._unused -= {slot.key for slot in slots.values()}
        base, mark, query = self._base_url.partition("?")
        url = base.rstrip("/") + path + mark + query
        needs_body = bool(body.get("required"))
        endpoint = Endpoint(
            method.upper(), url, slots, self._headers, media, self._max_bytes, None, needs_body
        )
        texts = (_get(operation, key, str, "").strip() for key in ("summary", "description"))
        description = "\n".join(dict.fromkeys(filter(None, texts))) or f"{method.upper()} {path}"
        return endpoint.tool(name, description, schema, self._returns(operation), {**options, "bind": filled})

    def _parameters(
        self, path: str, operation: Json, bind: Mapping[str, Any]
    ) -> Iterator[tuple[Slot, Any, bool]]:
        in_path = PLACEHOLDER.findall(self._base_url + path)
        declared: dict[tuple[str, str], Json] = {
            ("path", key): {"schema": {"type": "string"}} for key in in_path
        }
        for index, node in enumerate(operation["parameters"]):
            node = self._document.follow(node, f"parameters[{index}]")
            if node.get("in") not in (*_PLACES, "cookie") or not _get(node, "name", str, ""):
                raise ConfigError(
                    f"parameters[{index}] needs `name`, and `in`: path, query, header or cookie."
                )
            declared[node["in"], node["name"]] = node
        for (place, key), node in declared.items():
            if place == "cookie" or (place == "path" and key not in in_path):
                continue
            if key not in bind and self._is_developers(place, key):
                continue
            style = "content" if "content" in node else _get(node, "style", str, "form")
            if style in ("matrix", "label") or (style == "content" and place != "query"):
                raise _Unsupported(f"parameter {key!r} has the style {style}")
            holder = next(iter(_get(node, "content", dict, {}).values()), node)
            part = _get(self._document.follow(holder, key), "schema", dict, {})
            if "description" in node:
                part = {**part, "description": _get(node, "description", str, "")}
            # A function may supply any header, so a model is never made to ask for one.
            supplied = place == "header" and callable(self._headers)
            required = place == "path" or (_get(node, "required", bool, False) and not supplied)
            yield (
                Slot(_PLACES[place], key, style, _get(node, "explode", bool, style == "form")),
                part,
                required,
            )

    def _is_developers(self, place: str, key: str) -> bool:
        """Whether a parameter is a credential or is already fixed, and so is not a model's to give."""
        if (place, key.lower()) in self._document.api_keys:
            return True
        if place == "header":
            fixed = () if callable(self._headers) else map(str.lower, self._headers)
            return key.lower() in fixed or bool(CREDENTIAL.search(key) or _RESERVED_HEADER.fullmatch(key))
        return place == "query" and key.lower() in query_keys(self._base_url)

    def _fields(self, body: Json) -> tuple[str | None, list[tuple[Slot, Any, bool]]]:
        """The body's media type and arguments: each field of a plain object, else one named `body`."""
        content, needed = _get(body, "content", dict, {}), _get(body, "required", bool, False)
        if not content:
            return None, []
        media = _json_media(content) or next((kind for kind in content if kind.startswith(_FORM)), None)
        if media is None:
            raise _Unsupported(f"its body is {', '.join(content)}, not JSON or a URL-encoded form")
        schema = _get(_get(content, media, dict, {}), "schema", dict, {})
        media = "application/json" if "*" in media else media
        properties, required = self._document.fields(schema)
        if properties:
            return media, [
                (Slot("field", k, "json"), v, needed and k in required) for k, v in properties.items()
            ]
        if media.startswith(_FORM):
            raise _Unsupported("its form has no named fields")
        return media, [(Slot("body", "body"), schema, needed)]

    def _returns(self, operation: Json) -> Json:
        for status, response in sorted(_get(operation, "responses", dict, {}).items()):
            if status.startswith("2"):
                content = _get(self._document.follow(response, f"responses.{status}"), "content", dict, {})
                if media := _json_media(content):
                    schema = _get(_get(content, media, dict, {}), "schema", dict, {})
                    return self._document.standalone(self._document.follow(schema, "schema"), request=False)
        return {}


class _Document:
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
        schemes = _get(_get(self._root, "components", dict, {}), "securitySchemes", dict, {})
        followed = (self.follow(node, f"components.securitySchemes.{key}") for key, node in schemes.items())
        self.api_keys = {(str(node.get("in")), str(node.get("name")).lower()) for node in followed}

    def operations(self) -> Iterator[tuple[str, str, str, Json]]:
        """Each operation's id, method, path and content, with its path's parameters put before its own."""
        seen = set()
        for path, item in _get(self._root, "paths", dict, {}).items():
            if path.startswith("x-"):
                continue
            try:
                if not re.fullmatch(r"/[^?#]*", path):
                    raise ConfigError("a path must start with / and have no ? or #.")
                item = self.follow(item, "the path")
                for method in (key for key in item if key.upper() in METHODS):
                    operation = _get(item, method, dict, {})
                    id_ = _get(operation, "operationId", str, "")
                    if not id_ or id_ in seen:
                        id_ = "_".join([method, *re.findall(r"\w+", path)])
                    while id_ in seen:
                        id_ += "_"
                    seen.add(id_)
                    parameters = _get(item, "parameters", list, []) + _get(operation, "parameters", list, [])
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
            target = self._target(node["$ref"])
            beside = {key: value for key, value in node.items() if key != "$ref"}
            node = {**target, **beside} if isinstance(target, dict) else target
        if not isinstance(node, dict):
            raise ConfigError(f"{what} must be an object.")
        return node

    def _target(self, ref: Any) -> Any:
        if not isinstance(ref, str) or not ref.startswith("#/"):
            raise ConfigError(f"$ref {ref!r} is outside the document and is never fetched. Bundle it in.")
        node = self._root
        try:
            for key in unquote(ref).split("/")[1:]:
                node = node[int(key) if isinstance(node, list) else key.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ConfigError(f"$ref {ref!r} points to nothing.") from None
        return node

    def fields(self, schema: Any) -> tuple[Json, list[str]]:
        """The writable properties of a plain object and the required names; nothing for any other schema."""
        schema = self.follow(schema, "a schema")
        choices = _get(schema, "anyOf", list, []) + _get(schema, "oneOf", list, [])
        choices = [choice for choice in choices if choice != {"type": "null"}]
        if len(choices) > 1:
            return {}, []
        properties, required = dict(_get(schema, "properties", dict, {})), _get(schema, "required", list, [])
        for part in (*choices, *_get(schema, "allOf", list, [])):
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
                    given = _get(part, "properties", dict, {})
                    part["required"] = [
                        k for k in part["required"] if not self._is_read_only(given.get(str(k)))
                    ]
                if "$ref" in part:
                    ref = part["$ref"]
                    target = self._target(ref)
                    if ref not in names:
                        names[ref] = re.sub(r"\W", "_", ref.rpartition("/")[2])
                        while names[ref] in definitions:
                            names[ref] += "_"
                        definitions[names[ref]] = deepcopy(target)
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
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
            part[exclusive] = part.pop(bound)
    try:
        re.compile(str(part.get("pattern", "")))
    except re.error:  # JavaScript's syntax, such as \p{L}; the server still checks it
        del part["pattern"]
    if part.pop("nullable", False) is True:
        inner = {key: part.pop(key) for key in list(part) if key not in ("description", "default", "$defs")}
        part["anyOf"] = [inner, {"type": "null"}]


def _get(node: Json, key: str, kind: type[T], default: T) -> T:
    value = node.get(key)
    if value is not None and not isinstance(value, kind):
        raise ConfigError(f"`{key}` must be {_KINDS[kind]}, as OpenAPI defines it.")
    return default if value is None else value


def _json_media(content: Json) -> str | None:
    pattern = r"(application/(.*\+)?json|\*/\*)\s*(;.*)?"
    return min(
        (kind for kind in content if re.fullmatch(pattern, kind)), key=lambda k: "*" in k, default=None
    )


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
