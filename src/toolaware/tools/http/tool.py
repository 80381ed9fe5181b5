"""One HTTP endpoint as a tool."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Unpack

from toolaware.errors import ConfigError
from toolaware.tools.binding import bound_among
from toolaware.tools.http.endpoint import MAX_RESPONSE_BYTES, Endpoint, Headers
from toolaware.tools.http.request import PLACEHOLDER, Template, slash_names
from toolaware.tools.http.styles import Slot
from toolaware.tools.tool import Tool, ToolOptions

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY")


class HTTPTool:
    """One endpoint. `{name}` in the URL is an argument; the rest go in the query, or in a JSON body for POST,
    PUT, PATCH and QUERY. GET, HEAD and QUERY are read-only unless `read_only` says otherwise. `allow_slashes`
    names the placeholders whose values may hold a slash.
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
        allow_slashes: Collection[str] = (),
        max_bytes: int = MAX_RESPONSE_BYTES,
        **options: Unpack[ToolOptions],
    ) -> None:
        method = method.upper()
        if method not in METHODS:
            raise ConfigError(f"Tool {name!r} needs a method among {METHODS}.")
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
        options["bind"] = bound_among(options.get("bind", {}), properties)
        slashes = slash_names(allow_slashes)
        if unknown := sorted(slashes - set(in_url)):
            raise ConfigError(f"allow_slashes names {unknown}, but {name!r} has none such in its URL.")
        media = "application/json" if method in ("POST", "PUT", "PATCH", "QUERY") else None
        slots = {
            key: Slot(
                "url" if key in in_url else "field" if media else "query",
                key,
                slashes=key in slashes,
                required=key in required,
            )
            for key in properties
        }
        endpoint = Endpoint(Template(method, url, slots, media), headers or {}, max_bytes, read_only)
        self._tool = endpoint.tool(name, description, schema, {}, options)

    def __iter__(self) -> Iterator[Tool]:
        yield self._tool
