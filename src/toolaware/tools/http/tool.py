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
    """One HTTP endpoint as a tool. It gives `status`, `body` (parsed if it is JSON) and `truncated`.

    Args:
        name: The tool's name.
        url: `{name}` in it is an argument. Its value is encoded, and may not be empty, `.` or `..`, or have a
            slash.
        method: With POST, PUT, PATCH and QUERY the other arguments go in a JSON body, and otherwise in the
            query.
        description: What the model is told.
        parameters: A JSON Schema. Only these arguments are sent.
        headers: A dict, or a sync or async function of the context. A value becomes a secret of the turn if its
            name suggests a credential or it has 8 characters or more, except `Accept*`, `Content-Type`,
            `User-Agent` and `*-Version`.
        read_only: By default true for GET, HEAD and QUERY.
        allow_slashes: Placeholders whose values may hold a slash, sent as `%2F`. A server that decodes that
            before routing lets a model reach the paths below.
        max_bytes: A response is cut here, after decompression, and is then returned as text.
        **options: Given to the `Tool`.

    - The result also has `headers`, in lower case, for `Location`, `Link`, `ETag`, `Content-Range` and those
      about paging. `truncated` is true too if they name a next page, so declare the paging parameter.
    - A number that a float would round comes as text, with all its digits.
    - Up to 5 redirects are followed, within the same scheme, host and port. Each call has its own connection,
      so no cookie is kept.
    - A read is retried after a 408, 429, 5xx or no connection. A write is not, and after a 502, a 504 or no
      whole answer its outcome is unknown.
    - `SSL_CERT_FILE` and `SSL_CERT_DIR` replace the system's authorities, for hosted models too. `HTTPS_PROXY`,
      `HTTP_PROXY` and `NO_PROXY` are heeded. Verification cannot be turned off.

    A required argument outside a JSON body fails the step if it is null or an empty list. In a write, so does an
    optional empty list in the query. `headers` win over any argument. An untrusted certificate, or a proxy's 403 or
    407, fails the step and is not retried.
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
