"""One HTTP endpoint as a tool."""

from collections.abc import Iterator, Mapping
from typing import Any, Unpack

from toolaware.errors import ConfigError
from toolaware.tools.http.endpoint import MAX_RESPONSE_BYTES, PLACEHOLDER, Endpoint, Headers, Slot
from toolaware.tools.tool import Tool, ToolOptions


class HTTPTool:
    """One endpoint. `{name}` in the URL is an argument; the rest go in the query, or in a JSON body for POST,
    PUT and PATCH. GET and HEAD are read-only unless `read_only` says otherwise.
    """

    def __init__(
        self,
        name: str,
        url: str,
        *,
        method: str = "GET",
        description: str = "",
        parameters: Mapping[str, Any] | None = None,
        headers: Headers | None = None,
        read_only: bool | None = None,
        max_bytes: int = MAX_RESPONSE_BYTES,
        **options: Unpack[ToolOptions],
    ) -> None:
        method = method.upper()
        if parameters and not {"type", "properties"} & set(parameters):
            raise ConfigError(
                f'Tool {name!r}: `parameters` must be a JSON Schema, {{"properties": {{...}}}}.'
            )
        schema = Tool(name, parameters=parameters or {}, handler=dict).parameters  # a checked copy
        in_url = PLACEHOLDER.findall(url)
        properties = {key: {"type": ["string", "integer"]} for key in in_url} | schema["properties"]
        required = list(dict.fromkeys([*in_url, *schema.get("required", ())]))
        schema = {**schema, "properties": properties, "required": required, "additionalProperties": False}
        if unknown := sorted(set(options.get("bind", {})) - set(properties)):
            raise ConfigError(f"bind names {unknown}, but {name!r} has none such in its URL or `parameters`.")
        media = "application/json" if method in ("POST", "PUT", "PATCH") else None
        slots = {
            key: Slot("url", key) if key in in_url else Slot("field" if media else "query", key, "json")
            for key in properties
        }
        endpoint = Endpoint(method, url, slots, headers or {}, media, max_bytes, read_only)
        self._tool = endpoint.tool(name, description, schema, {}, options)

    def __iter__(self) -> Iterator[Tool]:
        yield self._tool
