"""The operations of an OpenAPI 3.0 or 3.1 document as tools."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, Unpack

from toolaware._support.json_schema import Json, subschemas
from toolaware._support.logs import log
from toolaware.errors import ConfigError
from toolaware.tools.http.document import OpenAPIDocument, member
from toolaware.tools.http.endpoint import (
    CREDENTIAL,
    MAX_RESPONSE_BYTES,
    PLACEHOLDER,
    Endpoint,
    Headers,
    Slot,
    origin_of,
    query_keys,
)
from toolaware.tools.tool import Tool, ToolOptions

_FORM = "application/x-www-form-urlencoded"
_PLACES: dict[str, Literal["url", "query", "header"]] = {"path": "url", "query": "query", "header": "header"}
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
        self._document = OpenAPIDocument(document)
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
            if nested := sorted(set(bind) & set(member(part, "properties", dict, {}))):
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
        texts = (member(operation, key, str, "").strip() for key in ("summary", "description"))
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
            if node.get("in") not in (*_PLACES, "cookie") or not member(node, "name", str, ""):
                raise ConfigError(
                    f"parameters[{index}] needs `name`, and `in`: path, query, header or cookie."
                )
            declared[node["in"], node["name"]] = node
        for (place, key), node in declared.items():
            if place == "cookie" or (place == "path" and key not in in_path):
                continue
            if key not in bind and self._is_developers(place, key):
                continue
            style = "content" if "content" in node else member(node, "style", str, "form")
            if style in ("matrix", "label") or (style == "content" and place != "query"):
                raise _Unsupported(f"parameter {key!r} has the style {style}")
            holder = next(iter(member(node, "content", dict, {}).values()), node)
            part = member(self._document.follow(holder, key), "schema", dict, {})
            if "description" in node:
                part = {**part, "description": member(node, "description", str, "")}
            # A function may supply any header, so a model is never made to ask for one.
            supplied = place == "header" and callable(self._headers)
            required = place == "path" or (member(node, "required", bool, False) and not supplied)
            yield (
                Slot(_PLACES[place], key, style, member(node, "explode", bool, style == "form")),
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
        content, needed = member(body, "content", dict, {}), member(body, "required", bool, False)
        if not content:
            return None, []
        media = _json_media(content) or next((kind for kind in content if kind.startswith(_FORM)), None)
        if media is None:
            raise _Unsupported(f"its body is {', '.join(content)}, not JSON or a URL-encoded form")
        schema = member(member(content, media, dict, {}), "schema", dict, {})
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
        for status, response in sorted(member(operation, "responses", dict, {}).items()):
            if status.startswith("2"):
                content = member(self._document.follow(response, f"responses.{status}"), "content", dict, {})
                if media := _json_media(content):
                    schema = member(member(content, media, dict, {}), "schema", dict, {})
                    return self._document.standalone(self._document.follow(schema, "schema"), request=False)
        return {}


def _json_media(content: Json) -> str | None:
    pattern = r"(application/(.*\+)?json|\*/\*)\s*(;.*)?"
    return min(
        (kind for kind in content if re.fullmatch(pattern, kind)), key=lambda k: "*" in k, default=None
    )
