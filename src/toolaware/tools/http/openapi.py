"""The operations of an OpenAPI 3 document as tools."""

import json
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, Unpack

from toolaware._support.json_schema import Json
from toolaware._support.logs import log
from toolaware.errors import ConfigError
from toolaware.tools.binding import bound_among, bound_below
from toolaware.tools.http.document import OpenAPIDocument, Operation, member
from toolaware.tools.http.endpoint import MAX_RESPONSE_BYTES, Endpoint, Headers, origin_of
from toolaware.tools.http.operation import TOKEN, Argument, OperationReader, Others
from toolaware.tools.http.request import PLACEHOLDER, Template, slash_names
from toolaware.tools.http.schemas import Schemas, shortened
from toolaware.tools.http.styles import Slot
from toolaware.tools.schema import MAX_SCHEMA_BYTES
from toolaware.tools.tool import Tool
from toolaware.tools.untrusted import UnknownField
from toolaware.tools.wording import SourceOptions, Wording

MAX_TITLE_CHARS = 120  # a longer summary is a description
_SLASH_HINT = "Write it with plain slashes; it is encoded for you."


class OpenAPITools:
    """A tool named `NAME.operationId` for each operation of an API. Each behaves as an `HTTPTool` does.

    Args:
        document: OpenAPI 3.0, 3.1 or 3.2 of up to 30 MB, as a dict or a JSON or YAML file. YAML needs the
            `yaml` extra.
        base_url: Where requests go, whatever the document's `servers` say.
        name: The tools' prefix.
        headers: As for `HTTPTool`.
        operations: Globs for the operations to offer.
        allow_slashes: The path parameters whose values may hold a slash.
        max_bytes: As for `HTTPTool`.
        **options: Given to each `Tool`. `bind` fills a path, query or header parameter, or a body field. A key
            of that name with another value, at any depth, fails the step. A title defaults to the operation's
            `summary`.

    **Arguments.** The fields of a JSON, form or multipart body stand beside the parameters. One that shares a
    parameter's name is `body_NAME`, and a body with no fixed fields is `body`. A model is never offered
    cookies, credentials, `Host`, `X-Forwarded-*` or `readOnly` fields. A required `Idempotency-Key` is filled
    from `ctx.idempotency_key`. Null means "not given", except in a merge patch, where it clears a field.

    **Styles.** Each `style` is written as the specification says, and `deepObject` writes deeper levels as
    `items[0][price]=p`. A value that the server would misread, such as an item that holds its list's delimiter,
    fails the step. The styles are `simple`, `label`, `matrix`, `form`, `spaceDelimited`, `pipeDelimited`
    and `deepObject`, with `explode`, `allowReserved` and a form's `encoding` and `contentType`.

    **Uploads.** A file is its text, or an object with `content` and any of `filename`, `content_type` and
    `base64: true`. Nothing is read from the disk.

    **Skipped operations.** `skipped` maps an operation's id to the cause, which is also logged as
    `openapi_operation_skipped`: something malformed, a `$ref` that leaves the document, a body of XML, plain
    text or raw bytes, a bound name inside a nested value, TRACE or CONNECT, or a schema that is over 64,000
    bytes even without its descriptions.

    **Schemas.** A field has the rules of all its `allOf` parts, and a `discriminator` picks the schema that a
    value must fit. If `additionalProperties` gives a schema, a further argument that fits it is sent as a
    field. What is left out for size is logged as `openapi_descriptions_left_out` or
    `openapi_subtypes_left_out`. From 3.2, `query` operations are reads, `additionalOperations` are writes, and
    a `querystring` is one argument.

    Of a body's media types, a JSON merge patch comes first, then other JSON, then a form. In a path, a `#label` is
    not sent, and a query such as `?beta=true` always is. A streamed response is returned as text. A document that
    cannot be read, or leaves no operation, is a `ConfigError`.
    """

    def __init__(
        self,
        document: Mapping[str, Any] | str | os.PathLike[str],
        *,
        base_url: str,
        name: str = "api",
        headers: Headers | None = None,
        operations: Sequence[str] = ("*",),
        allow_slashes: Collection[str] = (),
        max_bytes: int = MAX_RESPONSE_BYTES,
        **options: Unpack[SourceOptions],
    ) -> None:
        origin_of(base_url)
        self._wording = Wording(name, options)
        # A bad option fails now, not as skipped operations.
        Tool(f"{name}.*", handler=dict, **self._wording.options(options, "*"))
        self._name, self._options, self._max_bytes = name, options, max_bytes
        self._bind, self._slashes = options.get("bind", {}), slash_names(allow_slashes)
        source = OpenAPIDocument(document)
        self._reader, self._subtype_reader = (
            OperationReader(each, Schemas(each, request=True), base_url, headers or {}, self._bind)
            for each in (source, source.with_subtypes())
        )
        self._responses = Schemas(source, request=False)
        self._tools: list[Tool] = []
        self._keys: set[str] = set()  # of skipped operations too, whose fault must not make `bind` look wrong
        self.skipped: dict[str, str] = {}
        globs = [operations] if isinstance(operations, str) else operations
        in_paths = set(PLACEHOLDER.findall(base_url))
        for operation in source.operations():
            if any(fnmatchcase(operation.id, glob) for glob in globs):
                in_paths.update(PLACEHOLDER.findall(operation.path))
                self._add(operation)
        if not self._tools:
            reasons = "".join(f" Skipped {id_}, {why}" for id_, why in islice(self.skipped.items(), 3))
            raise ConfigError(
                f"The OpenAPI document has no usable operation that matches {list(globs)}.{reasons}"
            )
        if unused := sorted(set(self._bind) - self._keys - in_paths):
            raise ConfigError(f"bind names {unused}, but no operation has such an argument.")
        if unused := sorted(self._slashes - in_paths):
            raise ConfigError(f"allow_slashes names {unused}, but no operation has that in its path.")
        self._wording.check([*(tool.name for tool in self._tools), *self.skipped])

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools)

    def _add(self, operation: Operation) -> None:
        try:
            self._tools.append(self._widest_tool(operation))
        except UnknownField:
            raise
        except Exception as error:  # a document can be wrong in any way, and the other operations still work
            cause = (
                error
                if isinstance(error, ConfigError)
                else f"it is malformed ({type(error).__name__}: {error})."
            )
            reason = self.skipped[operation.id] = f"at {operation.place}: {cause}"
            log(logging.WARNING, "openapi_operation_skipped", operation=operation.id, reason=reason)

    def _widest_tool(self, operation: Operation) -> Tool:
        """Where a base schema's subtypes cannot be offered, as when they are too many, its own fields still can."""
        try:
            return self._tool(operation, self._subtype_reader)
        except Exception as error:
            tool = self._tool(operation, self._reader)
            log(logging.WARNING, "openapi_subtypes_left_out", operation=operation.id, reason=str(error))
            return tool

    def _tool(self, operation: Operation, reader: OperationReader) -> Tool:
        method = operation.method.upper()
        item, node = operation.read()
        # TRACE would echo the credentials, and CONNECT opens a tunnel.
        if method in ("TRACE", "CONNECT") or not TOKEN.fullmatch(method):
            raise ConfigError(f"the method {method!r} is never sent.")
        declared = reader.declared(item, node)
        self._keys.update(key for place, key in declared if place != "cookie")
        url = reader.url(operation.path, declared)
        body = reader.document.follow(node.get("requestBody") or {}, "requestBody")
        media, fields, others = reader.body(body)
        self._keys.update(field.slot.key for field in fields)
        slots, schema = self._arguments(
            operation, reader, [*reader.parameters(url, declared), *fields], others
        )
        # By key, so that an owner named in both the path and the body is filled in both.
        fills = bound_among(self._bind, (slot.key for slot in slots.values()))
        filled = {argument: fills[slot.key] for argument, slot in slots.items() if slot.key in fills}
        template = Template(
            method,
            url,
            slots,
            media,
            bool(body.get("required")),
            tuple(filled),
            others.slot if others else None,
        )
        texts = [member(node, key, str, "").strip() for key in ("summary", "description")]
        title = texts[0].rstrip(".") if len(texts[0]) <= MAX_TITLE_CHARS else None
        endpoint = Endpoint(
            template, reader.headers, self._max_bytes, idempotency=reader.idempotency(declared)
        )
        return endpoint.tool(
            f"{self._name}.{operation.id}",
            "\n".join(dict.fromkeys(filter(None, texts))) or f"{method} {operation.path}",
            schema,
            self._responses.standalone(reader.returns(node)),
            {**self._wording.options(self._options, operation.id, title), "bind": filled},
        )

    def _arguments(
        self, operation: Operation, reader: OperationReader, arguments: list[Argument], others: Others | None
    ) -> tuple[dict[str, Slot], Json]:
        """Each argument's slot by its name, and the schema of them all."""
        slots: dict[str, Slot] = {}
        schema: Json = {"properties": {}, "required": [], "additionalProperties": False}
        for slot, part, required in arguments:
            if slot.place == "url" and slot.key in self._slashes:
                slot = replace(slot, slashes=True)
                part = {**part, "description": f"{part.get('description', '')} {_SLASH_HINT}".strip()}
            name = slot.key
            while name in slots:
                name = f"{'body' if slot.place == 'field' else slot.place}_{name}"
            slots[name] = replace(slot, required=required)
            schema["properties"][name] = part
            schema["required"] += [name] * required
        if others:
            schema["additionalProperties"] = others.schema
            if refused := sorted(set(others.but) - set(slots)):
                schema["propertyNames"] = {"not": {"enum": refused}}
        # Afresh, so that the names which a model sees do not depend on the other operations.
        schema = Schemas(reader.document, request=True).standalone(schema)
        if nested := bound_below(self._bind, schema):
            self._keys.update(nested)
            raise ConfigError(f"bind cannot fill {nested} inside a nested value, so a model could choose it.")
        if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
            schema = shortened(schema, MAX_SCHEMA_BYTES)
            log(logging.WARNING, "openapi_descriptions_left_out", operation=operation.id)
        return slots, schema
