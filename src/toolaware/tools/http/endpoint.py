"""From arguments to a request, and back. The developer fixes where it goes; arguments only fill it in."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from toolaware._support import threads, web
from toolaware.errors import ConfigError, OutcomeUnknown, ToolError
from toolaware.tools.context import ToolContext
from toolaware.tools.tool import Tool, ToolOptions

if TYPE_CHECKING:
    import httpx2

Headers = Mapping[str, str] | Callable[[ToolContext], Mapping[str, str] | Awaitable[Mapping[str, str]]]

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
MAX_RESPONSE_BYTES = 1_000_000
MAX_REDIRECTS = 5
CONNECT_SECONDS = 10.0
ERROR_CHARS = 500

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
CREDENTIAL = re.compile(r"auth(?!or$)|api.?key|[-_]key$|token|secret|cookie|password|session|signature", re.I)
_PLAIN_HEADER = re.compile(r"accept.*|content-type|user-agent|.*-version", re.I)
_SEPARATORS = {"spaceDelimited": " ", "pipeDelimited": "|"}


class Slot(NamedTuple):
    """Where in the request an argument goes, under which key, and in which of OpenAPI's styles.

    Beside those, "content" sends any value as JSON, and "json" only an object.
    """

    place: Literal["url", "query", "header", "field", "body"]
    key: str
    style: str = "form"
    explode: bool = True


def origin_of(url: str) -> str:
    """`scheme://host:port`. The messages leave the URL out, since it may hold a key."""
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        raise ConfigError(
            "The URL's host or port is malformed. Write it as https://host:port/path."
        ) from None
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[\0- #\x7f]", url):
        raise ConfigError("The URL needs http:// or https:// and a host, and no space or #.")
    if re.search(r"[{}@\\]", parts.netloc):
        raise ConfigError("The URL's host must be fixed: no placeholder, and credentials go in headers=.")
    return f"{parts.scheme}://{f'[{parts.hostname}]' if ':' in parts.hostname else parts.hostname}:{port}"


def query_keys(url: str) -> set[str]:
    """The names that the developer's own query string has taken, in lower case."""
    return {key.lower() for key, _ in parse_qsl(urlsplit(url).query, keep_blank_values=True)}


@dataclass(frozen=True, repr=False)
class Endpoint:
    """Turns arguments into a request, and its response into a result. `media` is the body's type, if any."""

    method: str
    url: str
    slots: Mapping[str, Slot]
    headers: Headers
    media: str | None
    max_bytes: int
    read_only: bool | None = None
    body_required: bool = True

    @property
    def _reads(self) -> bool:
        return self.method in ("GET", "HEAD") if self.read_only is None else self.read_only

    def tool(
        self,
        name: str,
        description: str,
        schema: Mapping[str, Any],
        returns: Mapping[str, Any],
        options: ToolOptions,
    ) -> Tool:
        """The endpoint as a tool. `returns` is the schema of the response's body."""
        if self.method not in METHODS or self.max_bytes < 1:
            raise ConfigError(f"Tool {name!r} needs a method among {METHODS} and max_bytes of 1 or more.")
        origin, fixed = origin_of(self.url), query_keys(self.url)
        if both := [
            slot.key for slot in self.slots.values() if slot.place == "query" and slot.key.lower() in fixed
        ]:
            raise ConfigError(f"Tool {name!r} has {both} in both its URL's query and `parameters`. Keep one.")
        bound = tuple(options.get("bind", {}))

        async def call(*, _tool_context: ToolContext | None = None, **args: Any) -> dict[str, Any]:
            context = _tool_context or ToolContext()
            own = await threads.call(self.headers, context) if callable(self.headers) else self.headers
            if not all(isinstance(value, str) and _fits_header(value) for value in own.values()):
                raise ToolError("A header that the application sets is missing or is not one line of ASCII.")
            filled = {
                self.slots[key].key: _text(args[key]) for key in bound if args.get(key) not in (None, "", [])
            }
            if any(args.get(key) in (None, "", []) for key in bound):  # leaving it out would lift the scope
                raise ToolError("A value that the application binds is empty, so nothing was sent.")
            secrets = _secrets(own, {**dict(parse_qsl(urlsplit(self.url).query)), **filled})
            for secret in secrets:
                context.hide(secret)
            return await self._send(self._request(args, own), own, secrets)

        body = {key: value for key, value in returns.items() if key != "$defs"}
        fields = {"status": {"type": "integer"}, "body": body, "truncated": {"type": "boolean"}}
        output = {
            "type": "object",
            "properties": fields,
            **{k: v for k, v in returns.items() if k == "$defs"},
        }
        options = {"open_world": True, "output_schema": output, **options}
        return Tool(name, description, schema, call, self._reads, origin=f"http:{origin}", **options)

    def _request(self, args: Mapping[str, Any], own: Mapping[str, str]) -> "httpx2.Request":
        import httpx2

        given = [(slot, args[name]) for name, slot in self.slots.items() if name in args]
        in_url = {slot.key: value for slot, value in given if slot.place == "url"}
        path, _, fixed = self.url.partition("?")
        headers = httpx2.Headers({"Accept-Encoding": "gzip", "User-Agent": "toolaware"})
        for slot, value in given:
            if slot.place == "header" and value is not None:
                if not _fits_header(_text(value)):
                    raise ToolError(
                        f"{slot.key!r} must be one line of ASCII text, with no space at its ends."
                    )
                headers[slot.key] = _text(value)
        try:
            path = PLACEHOLDER.sub(lambda match: _segment(match[1], in_url.get(match[1])), path)
            fixed = PLACEHOLDER.sub(lambda match: quote(_text(in_url[match[1]]), safe=""), fixed)
            query = "&".join(filter(None, (fixed, self._encode(given, "query"))))
            content = self._body(given)
            if content is not None and self.media:
                headers["Content-Type"] = self.media
            headers.update(own)
            return httpx2.Request(
                self.method,
                f"{path}?{query}" if query else path,
                headers=headers,
                content=content,
                extensions={"timeout": httpx2.Timeout(None, connect=CONNECT_SECONDS).as_dict()},
            )
        except (httpx2.InvalidURL, UnicodeError):
            raise ToolError("The arguments do not fit in a request. Give shorter, plain text.") from None

    def _body(self, given: Sequence[tuple[Slot, Any]]) -> str | None:
        whole = [value for slot, value in given if slot.place == "body"]
        fields = {slot.key: value for slot, value in given if slot.place == "field"}
        if not self.media or not (whole or fields or self.body_required):
            return None
        if "json" in self.media:
            return json.dumps(whole[0] if whole else fields, default=str)
        return self._encode(given, "field")

    def _encode(self, given: Sequence[tuple[Slot, Any]], place: str) -> str:
        """A query string or a form."""
        taken = query_keys(self.url) | {slot.key.lower() for slot in self.slots.values()}
        pairs: list[tuple[str, Any]] = []
        for slot, value in given:
            if slot.place != place or value is None:
                continue
            if slot.style == "content":
                pairs.append((slot.key, json.dumps(value, default=str)))
            elif isinstance(value, list | tuple) and slot.explode:
                pairs += [(slot.key, item) for item in value]
            elif isinstance(value, list | tuple):
                pairs.append((slot.key, _SEPARATORS.get(slot.style, ",").join(map(_text, value))))
            elif isinstance(value, dict) and slot.style == "deepObject":
                pairs += [(f"{slot.key}[{key}]", item) for key, item in value.items()]
            elif isinstance(value, dict) and slot.style == "form" and slot.explode:
                if any(key.lower().partition("[")[0] in taken for key in value):
                    raise ToolError(f"{slot.key!r} has a key that is another parameter's name. Leave it out.")
                pairs += value.items()
            elif isinstance(value, dict) and slot.style == "form":
                pairs.append((slot.key, _text([part for pair in value.items() for part in pair])))
            else:
                pairs.append((slot.key, value))
        return urlencode([(key, _text(value)) for key, value in pairs], quote_via=quote)

    async def _send(
        self, request: "httpx2.Request", own: Mapping[str, str], secrets: list[str]
    ) -> dict[str, Any]:
        import httpx2

        unsure = ToolError if self._reads else OutcomeUnknown
        acted = False
        # A client for each call: no cookie reaches another user, and no connection is tied to one event loop.
        async with httpx2.AsyncClient(verify=web.tls_context()) as client:
            try:
                for _ in range(MAX_REDIRECTS + 1):
                    async with aclosing(await client.send(request, stream=True)) as response:
                        following = response.next_request
                        if following is None:
                            return await self._result(response, secrets, acted)
                    acted = acted or response.status_code not in (307, 308)
                    refuse = unsure if acted else ToolError
                    if following.url.origin != request.url.origin or following.url.userinfo:
                        raise refuse(
                            "The server redirected to another host, which is refused. Check the URL."
                        )
                    if following.method != request.method and response.status_code != 303:
                        raise refuse(f"The server redirected the {self.method} to a GET. Check the URL.")
                    request = following
                    request.headers.update(own)
                raise refuse(f"The server redirected more than {MAX_REDIRECTS} times. Check the URL.")
            except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError):
                raise (unsure if acted else ToolError)(
                    "The server could not be reached. Try later.", True
                ) from None
            except httpx2.RequestError as error:
                cause = type(error).__name__
                raise unsure(
                    f"The request went out, but no whole answer came back ({cause}).", True
                ) from None

    async def _result(self, response: "httpx2.Response", secrets: list[str], acted: bool) -> dict[str, Any]:
        data = bytearray()
        async for chunk in response.aiter_bytes():  # decompressed a bounded piece at a time
            data += chunk
            if len(data) > self.max_bytes:
                break
        status, truncated = response.status_code, len(data) > self.max_bytes
        text = data[: self.max_bytes].decode(response.encoding or "utf-8", "replace").removeprefix("\ufeff")
        if not response.is_success:
            for secret in secrets:  # before the cut, after which half of one would not be recognised
                text = text.replace(secret, "[hidden]")
            said = text[:ERROR_CHARS] + "…" * (len(text) > ERROR_CHARS)
            unsure = not self._reads and (acted or status in (502, 504))  # a gateway speaks only for itself
            raise (OutcomeUnknown if unsure else ToolError)(
                f"The server answered {status} {response.reason_phrase}. {said}".strip(),
                retryable=status in (408, 429) or status >= 500,
                retry_after=web.retry_after(response.headers),
            )
        body: Any = text or None
        media = response.headers.get("Content-Type", "application/json").partition(";")[0]
        if "\0" in text or media.startswith(("audio/", "video/", "application/pdf")):
            body = f"[{media}: not text, so left out]"
        elif "json" in media.lower() and not truncated:
            with suppress(ValueError, RecursionError):
                body = json.loads(text)
        return {"status": status, "body": body, "truncated": truncated}


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    return json.dumps(value) if isinstance(value, bool | dict) else str(value)


def _segment(name: str, value: Any) -> str:
    # Encoding is not enough: servers and proxies decode %2F and %2E before they route.
    text = "" if value is None else _text(value)
    if re.search(r"^\.{0,2}(;|$)|[/\\\0-\x1f]", unquote(text)):
        raise ToolError(f"{name!r} must be one part of a path: not empty, '.' or '..', and with no slash.")
    return quote(text, safe=",")


def _fits_header(value: str) -> bool:
    return value.isascii() and value.isprintable() and value == value.strip()


def _secrets(headers: Mapping[str, str], parameters: Mapping[str, str]) -> list[str]:
    """Each credential, whole and as a server might echo it: without its scheme, or as one cookie's value."""
    found = {value for name, value in parameters.items() if CREDENTIAL.search(name) or name.lower() == "key"}
    for name, value in headers.items():
        if CREDENTIAL.search(name) or (len(value) >= 8 and not _PLAIN_HEADER.fullmatch(name)):
            found |= {
                value,
                *re.findall(r"^[A-Za-z-]+ +(\S+)$", value),
                *re.findall(r'="?([^\s;,"]{8,})', value),
            }
    return sorted(
        (secret for secret in found if secret and not PLACEHOLDER.search(secret)), key=len, reverse=True
    )
