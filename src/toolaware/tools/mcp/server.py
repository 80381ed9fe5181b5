"""An MCP server as a source of tools."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack
from urllib.parse import urlsplit

from pydantic_core import to_json

from toolaware._support import event_loop, threads
from toolaware._support.logs import log
from toolaware.errors import ConfigError, OutcomeUnknown, ToolError, needs_extra
from toolaware.redaction.scanner import Scanner
from toolaware.redaction.vault import Vault
from toolaware.tools.context import ToolContext
from toolaware.tools.mcp import results
from toolaware.tools.mcp.endpoint import Endpoint, Headers, checked_headers
from toolaware.tools.tool import Tool, ToolOptions
from toolaware.tools.wording import SourceOptions, Wording

if TYPE_CHECKING:
    from mcp import types

    from toolaware.tools.mcp.pool import Pool
    from toolaware.tools.mcp.session import Session

RELIST_SECONDS = 300.0
PATIENCE_SECONDS = 1.0

HeaderSource = Mapping[str, str] | Callable[[ToolContext], Mapping[str, str] | Awaitable[Mapping[str, str]]]


@dataclass
class _Link:
    """What belongs to one background loop, and so ends with `aclose()` or a fork."""

    loop: asyncio.AbstractEventLoop
    pool: "Pool"
    session: "Session | None" = None
    listing: asyncio.Task[None] | None = None
    wait_until: float | None = None
    next_listing: float = 0.0
    failures: int = 0


class MCPServer:
    """The tools of one MCP server, named `name.tool`: a `command` to start, or a `url`.

    A tool is a write unless its own name matches a glob in `read_only`, or the server says that it only reads
    and `trust_annotations` is set. `headers` may be a function of the `ToolContext`; tools are then listed
    with `list_headers`. `include_tools` and `exclude_tools` are globs too, and `resources` adds two tools that
    list and read the server's resources. The other keywords go to each `Tool`. `error` says why the server is
    down, if it is.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str | os.PathLike[str]] | None = None,
        *,
        url: str | None = None,
        transport: Literal["http", "sse"] | None = None,
        env: Mapping[str, str] | None = None,
        headers: HeaderSource | None = None,
        list_headers: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        read_only: Sequence[str] | bool = (),
        trust_annotations: bool = False,
        include_tools: Sequence[str] = ("*",),
        exclude_tools: Sequence[str] = (),
        resources: bool = False,
        connect_timeout: float = 20.0,
        max_sessions: int = 64,
        **options: Unpack[SourceOptions],
    ) -> None:
        try:
            self._endpoint = Endpoint.checked(name, command, url, env, cwd, connect_timeout, transport)
            if command and (headers or list_headers):
                raise ValueError("headers go with url=. Give a command its credentials in env=")
            self._headers = headers if callable(headers) else checked_headers(headers or {})
            shared = () if callable(self._headers) else self._headers
            self._list_headers = shared if list_headers is None else checked_headers(list_headers)
            self._read_only = _globs("read_only", ("*",) if read_only is True else read_only or ())
            self._include = _globs("include_tools", include_tools)
            self._exclude = _globs("exclude_tools", exclude_tools)
            if max_sessions < 1:
                raise ValueError("max_sessions must be 1 or more")
            if unknown := options.keys() - SourceOptions.__optional_keys__:
                raise ValueError(f"there is no option {min(unknown)!r}. Remove it")
        except ValueError as error:
            raise ConfigError(f"MCP server {name!r}: {error}.") from None
        self._wording = Wording(name, options)
        # A bad option fails now, not as a skipped tool.
        Tool(f"{name}.*", handler=self._call, **self._wording.options(options, "*"))
        self.name = name
        self.error: str | None = None
        self._resources = resources
        self._trust_annotations, self._max_sessions, self._options = trust_annotations, max_sessions, options
        self._tools: tuple[Tool, ...] = ()
        self._known: dict[str, Tool] = {}
        self._link: _Link | None = None

    def __repr__(self) -> str:
        command, url = self._endpoint.command, self._endpoint.url
        return f"<MCPServer {self.name!r} at {command[0] if command else urlsplit(url).hostname}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def list_tools(self) -> tuple[Tool, ...]:
        """The same tuple until the server's tools change. While it is down, the last that it listed."""
        link = self._link
        if link is None or link.loop is not event_loop.loop() or link.listing or self._is_due(link):
            await event_loop.run(self._refresh())
        return self._tools

    async def aclose(self) -> None:
        """End every session and process. The next use starts them again."""
        if self._link and self._link.loop is event_loop.loop():
            await event_loop.run(self._close())

    async def _close(self) -> None:
        link, self._link = self._link, None
        if link:
            if link.listing:
                link.listing.cancel()
            await link.pool.aclose()
            if self._link is None:
                event_loop.exit_hooks.discard(self._close)

    async def _connect(self) -> _Link:
        if self._link is None:
            with needs_extra("mcp", "MCPServer"):  # in a thread, since it takes most of a second
                await asyncio.to_thread(import_module, "toolaware.tools.mcp.pool")
        if self._link is None or self._link.loop is not event_loop.loop():
            from toolaware.tools.mcp.pool import Pool

            def changed() -> None:
                link.next_listing = 0.0

            pool = Pool(self._endpoint, self._max_sessions, self._list_headers, changed)
            self._link = link = _Link(event_loop.loop(), pool)
            event_loop.exit_hooks.add(self._close)
        return self._link

    @staticmethod
    def _is_due(link: _Link) -> bool:
        return time.monotonic() >= link.next_listing or (
            link.session is not None and not link.session.healthy
        )

    async def _refresh(self) -> None:
        link = await self._connect()
        if link.listing is None and self._is_due(link):
            # Turns wait for a first attempt. A retry or a routine check goes on without them if it is slow.
            routine = link.failures or (link.next_listing and link.session and link.session.healthy)
            link.wait_until = time.monotonic() + PATIENCE_SECONDS if routine else None
            link.listing = event_loop.detach(self._list(link))
        if link.listing:
            await asyncio.wait([link.listing], timeout=link.wait_until and link.wait_until - time.monotonic())

    async def _list(self, link: _Link) -> None:
        from toolaware.tools.mcp.pool import backoff
        from toolaware.tools.mcp.session import Unavailable

        try:
            async with link.pool.session(self._list_headers) as session:
                # This comes first, so that a change meanwhile counts.
                link.next_listing = time.monotonic() + RELIST_SECONDS
                definitions, malformed = await session.list_tools()
            self._adopt(definitions, malformed, self._resources and session.has_resources)
            link.session, link.failures, self.error = session, 0, None
        except Unavailable as error:
            link.session, link.failures, self.error = None, link.failures + 1, error.detail
            link.next_listing = time.monotonic() + max(backoff(link.failures), error.retry_after or 0)
            self._warn("mcp_server_unavailable", error=error.detail)
        finally:
            link.listing = None

    def _warn(self, event: str, **fields: str) -> None:
        vault = Vault(Scanner(self._endpoint.secrets(self._list_headers), {}, ()))
        log(logging.WARNING, event, server=self.name, **vault.redact(fields))

    def _adopt(self, definitions: "list[types.Tool]", malformed: list[str], with_resources: bool) -> None:
        """An unchanged definition keeps its `Tool`, so that a registry indexes only what is new."""
        from toolaware.tools.mcp import resources

        known: dict[str, Tool] = {}
        tools: dict[str, Tool] = {}
        for name in filter(self._is_wanted, malformed):
            self._warn("mcp_tool_skipped", tool=name[:200], error="its definition breaks the MCP schema")
        offered = [(definition, False) for definition in definitions if self._is_wanted(definition.name)]
        offered += [(resources.LIST, True), (resources.READ, True)] if with_resources else []
        for definition, is_resource in offered:
            try:
                key = repr((definition, is_resource))
                if definition.name in tools:
                    raise ConfigError("an earlier tool has the same name")
                known[key] = tools[definition.name] = self._known.get(key) or self._tool(
                    definition, is_resource
                )
            except (ConfigError, RecursionError) as error:
                self._warn("mcp_tool_skipped", tool=definition.name[:200], error=str(error))
        self._known = known
        if tuple(tools.values()) != self._tools:
            self._tools = tuple(tools.values())
            for name in self._options.get("bind", {}):
                if not any(name in tool.bind for tool in self._tools):
                    self._warn("mcp_bind_unused", error=f"no tool has an argument {name!r}")
            for key in self._wording.unused(tool.name for tool in self._tools):
                self._warn("mcp_wording_unused", error=f"title or preview names {key!r}, which fits no tool")

    def _is_wanted(self, tool: str) -> bool:
        return _matches(tool, self._include) and not _matches(tool, self._exclude)

    def _tool(self, definition: "types.Tool", is_resource: bool) -> Tool:
        if not definition.name.strip():
            raise ConfigError("it has no name")
        if definition.execution and definition.execution.task_support == "required":
            raise ConfigError("it runs only as an MCP task, which is not supported")
        claimed = definition.annotations is not None and definition.annotations.read_only_hint is True
        read_only = (
            is_resource or (claimed and self._trust_annotations) or _matches(definition.name, self._read_only)
        )

        # Servers do name their own arguments `ctx` and `context`.
        async def call(*, _toolaware_context: ToolContext | None = None, **args: Any) -> Any:
            try:
                return await self._call(definition, is_resource, args, _toolaware_context or ToolContext())
            except OutcomeUnknown as error:
                if read_only and error.retryable:  # a read that got a 5xx has plainly failed
                    raise ToolError(error.message, True, error.retry_after) from None
                raise

        options: ToolOptions = {
            "open_world": True,
            "output_schema": results.value_schema(definition.output_schema),
        }
        title = definition.title or (definition.annotations.title if definition.annotations else None)
        options.update(self._wording.options(self._options, definition.name, title))
        arguments = definition.input_schema.get("properties")
        options["bind"] = {
            name: fill
            for name, fill in options.get("bind", {}).items()
            if isinstance(arguments, dict) and name in arguments
        }
        return Tool(
            f"{self.name}.{definition.name}",
            definition.description or definition.title or "",
            definition.input_schema,
            call,
            read_only,
            origin=f"mcp:{self.name}",
            **options,
        )

    async def _call(
        self, definition: "types.Tool", is_resource: bool, args: dict[str, Any], ctx: ToolContext
    ) -> Any:
        given = await threads.call(self._headers, ctx) if callable(self._headers) else dict(self._headers)
        try:
            headers = checked_headers(given)
            to_json(args)  # what cannot be encoded would otherwise break the session for everyone
        except ValueError as error:
            raise ToolError(f"The call to MCP server {self.name!r} could not be sent: {error}.") from None
        for secret in self._endpoint.secrets(headers):
            ctx.hide(secret)
        result = await event_loop.run(self._send(definition.name, is_resource, args, headers, ctx))
        if result.is_error:
            text = results.error_text(result.structured_content, result.content)
            raise ToolError(self._endpoint.scrub(text, headers))
        return results.value(result.structured_content, result.content, definition.output_schema)

    async def _send(
        self, tool: str, is_resource: bool, args: dict[str, Any], headers: Headers, ctx: ToolContext
    ) -> "types.CallToolResult":
        pool = (await self._connect()).pool
        from toolaware.tools.mcp import resources
        from toolaware.tools.mcp.session import Expired

        async def attempt() -> "types.CallToolResult":
            async with pool.session(headers) as session:
                return await (
                    resources.run(session, tool, args) if is_resource else session.call(tool, args, ctx)
                )

        try:
            return await attempt()
        except Expired:
            return await attempt()


def _globs(keyword: str, given: Sequence[str]) -> tuple[str, ...]:
    if isinstance(given, str):
        raise ValueError(f"{keyword} takes a list of globs. Pass [{given!r}]")
    return tuple(given)


def _matches(name: str, globs: Sequence[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)
