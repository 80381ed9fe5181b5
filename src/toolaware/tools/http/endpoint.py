"""One request as a tool: its credentials, its redirects, and its response as a result."""

import re
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, quote_plus, urlsplit

from toolaware._support import dns, exact_json, threads, web
from toolaware.errors import ConfigError, OutcomeUnknown, ToolError
from toolaware.tools.context import ToolContext
from toolaware.tools.http import styles
from toolaware.tools.http.request import MERGE_PATCH, PLACEHOLDER, Template, fits_header, query_keys
from toolaware.tools.http.schemas import with_integers, with_nulls
from toolaware.tools.tool import Tool, ToolOptions

if TYPE_CHECKING:
    import httpx2

Headers = Mapping[str, str] | Callable[[ToolContext], Mapping[str, str] | Awaitable[Mapping[str, str]]]

MAX_RESPONSE_BYTES = 1_000_000
MAX_REDIRECTS = 5
ERROR_CHARS = 500

CREDENTIAL = re.compile(r"auth(?!or$)|api.?key|[-_]key$|token|secret|cookie|password|session|signature", re.I)
_PLAIN_HEADER = re.compile(r"accept.*|content-type|user-agent|.*-version", re.I)
# The headers of a response that are a part of its answer: where a new thing is, its version, and what else there is.
_ANSWER_HEADER = re.compile(
    r"\b(link|location|etag|content-range|pag(es?|ination)|cursor|continuation|total\w*|count|next)\b"
)
_NEXT_HEADER = re.compile(r"\b(next|continuation)\b")
_NEXT_LINK = re.compile(r""";\s*rel\s*=\s*("([^"]*\s)?)?next[\s",;]""", re.I)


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


@dataclass(frozen=True, repr=False)
class Endpoint:
    """Sends a template's requests, and turns each response into a result."""

    template: Template
    headers: Headers
    max_bytes: int
    read_only: bool | None = None
    idempotency: Mapping[str, bool] = field(default_factory=dict)  # headers, and whether each takes a UUID

    @property
    def _reads(self) -> bool:
        return self.template.method in ("GET", "HEAD", "QUERY") if self.read_only is None else self.read_only

    @property
    def _is_merge_patch(self) -> bool:
        own = {} if callable(self.headers) else {name.lower(): value for name, value in self.headers.items()}
        return MERGE_PATCH in str(own.get("content-type") or self.template.media).lower()

    def tool(
        self,
        name: str,
        description: str,
        schema: Mapping[str, Any],
        returns: Mapping[str, Any],
        options: ToolOptions,
    ) -> Tool:
        """The endpoint as a tool. `returns` is the schema of the response's body."""
        if self.max_bytes < 1:
            raise ConfigError(f"Tool {name!r} needs max_bytes of 1 or more.")
        url, slots = self.template.url, self.template.slots
        origin, fixed = origin_of(url), query_keys(url)
        if both := [
            slot.key for slot in slots.values() if slot.place == "query" and slot.key.lower() in fixed
        ]:
            raise ConfigError(f"Tool {name!r} has {both} in both its URL's query and `parameters`. Keep one.")
        bound = tuple(options.get("bind", {}))
        if self._is_merge_patch:
            schema = with_nulls(
                schema, [key for key, slot in slots.items() if slot.place in ("field", "body")]
            )

        async def call(*, _tool_context: ToolContext | None = None, **args: Any) -> dict[str, Any]:
            context = _tool_context or ToolContext()
            own = await threads.call(self.headers, context) if callable(self.headers) else self.headers
            if not all(isinstance(value, str) and fits_header(value) for value in own.values()):
                raise ToolError("A header that the application sets is missing or is not one line of ASCII.")
            filled = {
                slots[key].key: styles.text(args[key]) for key in bound if args.get(key) not in (None, "", [])
            }
            if any(args.get(key) in (None, "", []) for key in bound):  # leaving it out would lift the scope
                raise ToolError("A value that the application binds is empty, so nothing was sent.")
            secrets = _secrets(own, {**dict(parse_qsl(urlsplit(url).query)), **filled})
            for secret in secrets:
                context.hide(secret)
            step = context.idempotency_key or str(uuid.uuid4())  # outside a turn, each call is its own
            for header, is_uuid in self.idempotency.items():
                if header.lower() not in map(str.lower, own):
                    own = {**own, header: str(uuid.uuid5(uuid.NAMESPACE_URL, step)) if is_uuid else step}
            args = with_integers(args, [schema], schema)
            return await self._send(self.template.fill(args, own, not self._reads), own, secrets)

        body = {key: value for key, value in returns.items() if key != "$defs"}
        fields = {"status": {"type": "integer"}, "body": body, "truncated": {"type": "boolean"}}
        fields["headers"] = {
            "type": "object",
            "properties": {"link" if self._reads else "location": {"type": "string"}},
        }
        output = {
            "type": "object",
            "properties": fields,
            **{k: v for k, v in returns.items() if k == "$defs"},
        }
        options = {"open_world": True, "output_schema": output, **options}
        return Tool(name, description, schema, call, self._reads, origin=f"http:{origin}", **options)

    async def _send(
        self, request: "httpx2.Request", own: Mapping[str, str], secrets: list[str]
    ) -> dict[str, Any]:
        import httpx2

        unsure = ToolError if self._reads else OutcomeUnknown
        acted = False
        shown: dict[str, str] = {}
        # A client for each call: no cookie reaches another user, and no connection is tied to one event loop.
        async with dns.own_lookups(httpx2.AsyncClient(verify=web.tls_context())) as client:
            try:
                for _ in range(MAX_REDIRECTS + 1):
                    async with aclosing(await client.send(request, stream=True)) as response:
                        following = response.next_request
                        if following is None or response.status_code == 303:  # which names what a write made
                            shown |= _answer_headers(response.headers, secrets)
                        if following is None:
                            return await self._result(response, shown, secrets, acted)
                    acted = acted or response.status_code not in (307, 308)
                    refuse = unsure if acted else ToolError
                    if following.url.origin != request.url.origin or following.url.userinfo:
                        raise refuse(
                            "The server redirected to another host, which is refused. Check the URL."
                        )
                    if following.method != request.method and response.status_code != 303:
                        raise refuse(f"The server redirected the {request.method} to a GET. Check the URL.")
                    request = following
                    request.headers.update({k: v for k, v in own.items() if k.lower() != "content-type"})
                raise refuse(f"The server redirected more than {MAX_REDIRECTS} times. Check the URL.")
            except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
                if fault := web.setup_fault(error):
                    raise (unsure if acted else ToolError)(f"The server was not reached: {fault}.") from None
                raise (unsure if acted else ToolError)(
                    "The server could not be reached. Try later.", True
                ) from None
            except httpx2.RequestError as error:
                cause = type(error).__name__
                raise unsure(
                    f"The request went out, but no whole answer came back ({cause}).", True
                ) from None

    async def _result(
        self, response: "httpx2.Response", headers: dict[str, str], secrets: list[str], acted: bool
    ) -> dict[str, Any]:
        data = bytearray()
        async for chunk in response.aiter_bytes():  # decompressed a bounded piece at a time
            data += chunk
            if len(data) > self.max_bytes:
                break
        status, is_cut = response.status_code, len(data) > self.max_bytes
        text = data[: self.max_bytes].decode(response.encoding or "utf-8", "replace").removeprefix("\ufeff")
        if not response.is_success:
            text = _hidden(text, secrets)  # before the cut, after which half of one would not be recognised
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
        elif "json" in media.lower() and not is_cut:
            with suppress(ValueError, RecursionError):
                body = exact_json.loads_result(text)
        truncated = is_cut or status == 206 or _has_next_page(headers)
        result = {"status": status, "body": body, "truncated": truncated}
        return {**result, "headers": headers} if headers else result


def _answer_headers(headers: "httpx2.Headers", secrets: list[str]) -> dict[str, str]:
    """A link to the next page repeats the request's query, with any key in it."""
    return {name: _hidden(value, secrets) for name, value in headers.items() if _ANSWER_HEADER.search(name)}


def _has_next_page(headers: Mapping[str, str]) -> bool:
    if _NEXT_LINK.search(headers.get("link", "") + ","):
        return True
    named = [value for name, value in headers.items() if _NEXT_HEADER.search(name)]
    return any(value.lower() not in ("", "0", "false", "null") for value in named)


def _hidden(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        for form in (secret, quote(secret, safe=""), quote_plus(secret)):
            text = text.replace(form, "[hidden]")
    return text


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
