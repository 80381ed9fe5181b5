"""An MCP server as a source of tools."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack
from urllib.parse import urlsplit

from pydantic_core import to_json

from toolaware._support import event_loop, threads
from toolaware._support.logs import log
from toolaware._support.lru import LRU, MB
from toolaware.errors import ConfigError, ToolError, needs_extra
from toolaware.redaction.scanner import Scanner
from toolaware.redaction.vault import Vault
from toolaware.tools.asking import NeedsUser
from toolaware.tools.context import ToolContext
from toolaware.tools.mcp.auth import ClientCredentials, OAuth, is_private_enough
from toolaware.tools.mcp.catalogue import RELIST_SECONDS, Catalogue
from toolaware.tools.mcp.definitions import Definitions
from toolaware.tools.mcp.endpoint import Caller, Endpoint, Headers, checked_headers
from toolaware.tools.personal import Callback
from toolaware.tools.tool import Tool
from toolaware.tools.wording import SourceOptions

if TYPE_CHECKING:
    from mcp import types
    from mcp.client.oauth import OAuthError

    from toolaware.tools.mcp.calls import Calls
    from toolaware.tools.mcp.failures import Unavailable
    from toolaware.tools.mcp.oauth import SignIns
    from toolaware.tools.mcp.pool import Pool
    from toolaware.tools.mcp.session import Session

PATIENCE_SECONDS = 1.0
CATALOGUES_PER_SESSION = 4

HeaderSource = Mapping[str, str] | Callable[[ToolContext], Mapping[str, str] | Awaitable[Mapping[str, str]]]


@dataclass
class _Link:
    """What belongs to one background loop, and so ends with `aclose()` or a fork."""

    loop: asyncio.AbstractEventLoop
    pool: "Pool"
    calls: "Calls"
    nobody: Caller  # who lists the tools that belong to no user
    sign_ins: "SignIns | None"
    catalogues: LRU[Catalogue]  # of the users who have signed in


class MCPServer:
    """The tools of one MCP server: a `command` to start, or a `url`. It connects when it is first needed.

    Args:
        name: Its tools are named `name.tool`.
        command: The program, as a list.
        url: The server's address. Certificates and proxies are set as for `HTTPTool`.
        transport: `"http"` for streamable HTTP, or `"sse"`. By default the first, and then the second if the
            server answers 400, 404 or 405.
        env: The program gets this, and of your environment only `HOME`, `LOGNAME`, `PATH`, `SHELL`, `TERM` and
            `USER`.
        headers: A dict, or a sync or async function of the `ToolContext`. Turns with equal headers share a
            session.
        list_headers: For listing the tools, which belongs to no user. By default `headers`, if that is a dict.
        auth: `OAuth` for a sign-in by each user, or `ClientCredentials`.
        cwd: Where the program starts.
        read_only: Globs on the server's own tool names, or `True`. Every other tool is a write.
        trust_annotations: Also believe the server's `readOnlyHint`.
        include_tools: Globs for the tools to offer.
        exclude_tools: Globs for those to leave out all the same.
        resources: Add the reads `name.resources.list()` and `name.resources.read(uri)`. A model may ask for any
            URI, and gets text only.
        elicitation: Let the server ask the user questions.
        answer_timeout: Seconds that a call stays open for an answer.
        connect_timeout: Seconds to connect, and again to list the tools.
        max_sessions: Sessions kept for different credentials or users. Past it the longest idle is closed, or
            the call waits.
        **options: Given to each `Tool`, with `open_world=True` by default. `bind` applies to the tools that
            have that argument in any spelling, and one that has it inside a nested value is skipped. `title`,
            `preview` and `untrusted` may be dicts by tool name or glob. An exact name wins, and only that sets
            a whole title.

    **Results.** A step's result is `structuredContent`, unwrapped if its schema has the one property `result`,
    with any further blocks as `attachments` and `other_content`. Without it, one text block gives its text,
    decoded if it is a JSON object or array, and several blocks give a list. An image or PDF is shown to the
    model, and other binary data gives only its type and size. `isError` is a `ToolError`. Results are not
    checked against `outputSchema`, so that a write which worked is never reported as failed.

    A binary block is `{"type", "mime_type", "bytes"}`, with an image's or PDF's `Attachment` as `content`.
    `resources.list` gives `resources`, each with `uri` and `name`, and `templates` with `uri_template`.
    `resources.read` gives `contents`, each with `uri` and `text`.

    **Secrets.** A value in headers, `env`, flags or the URL that looks like a credential, by its name or place,
    is removed if the server echoes it. For any other, call `ctx.hide(value)` in `headers`. The SDK's own `mcp`
    loggers write whole messages at `DEBUG`, unredacted.

    **Faults.** `error` says why the server is down, with the end of its stderr, and `mcp_server_unavailable`
    logs the same. It then keeps its last tools, and is tried again after 0.5 s, doubling to 30 s. A write whose
    connection drops, or that gets a 500, 502 or 504, has an unknown outcome. A malformed tool is skipped, and
    logged as `mcp_tool_skipped`. The limits are 20,000 tools and 32 MB a message.

    **Changes.** Tools are listed again when the server says so, when their `ttlMs` ends, after a reconnect, and
    at the latest after 5 minutes. A tool that is new or changed is untrusted text, until the process restarts
    or the gate has it in `trust`.

    **Questions.** A step may ask 20 times, and a question or answer may have 50,000 characters. Before protocol
    2026-07-28, a server asks in the middle of a call. Each user then gets a session or process of their own,
    and only the process that holds the call can answer. After a restart, in another process or too late, a
    write ends as `outcome_unknown` and a read fails.

    A typed yes, `approve=` or values that do not fit the form leave the turn waiting, with `invalid_answer`. A
    decline goes back to the server, and later writes of that round do not run. Approvals are asked for afterwards,
    never in the same pause. A key in a link's address is whole in `request.url`, and hidden in the reply, the
    conversation and the audit.

    **Sharing.** Without `OAuth`, all users share one list of tools. Without `elicitation`, they share the one
    process of a `command`. A forked child starts its own.

    **Options.** Permissions apply to the tools for resources by name, but `include_tools` and `exclude_tools` do
    not. Under `masks`, `other_content` is shown only to a role that may see every masked field, since prose could
    tell any of them. A number that a float would round comes as text.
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
        auth: OAuth | ClientCredentials | None = None,
        cwd: str | os.PathLike[str] | None = None,
        read_only: Sequence[str] | bool = (),
        trust_annotations: bool = False,
        include_tools: Sequence[str] = ("*",),
        exclude_tools: Sequence[str] = (),
        resources: bool = False,
        elicitation: bool = False,
        answer_timeout: float = 600.0,
        connect_timeout: float = 20.0,
        max_sessions: int = 64,
        **options: Unpack[SourceOptions],
    ) -> None:
        try:
            endpoint = Endpoint.checked(name, command, url, env, cwd, connect_timeout, transport)
            self._endpoint = replace(endpoint, elicitation=bool(elicitation))
            if command and (headers or list_headers):
                raise ValueError("headers go with url=. Give a command its credentials in env=")
            self._headers = headers if callable(headers) else checked_headers(headers or {})
            shared = () if callable(self._headers) else self._headers
            self._list_headers = shared if list_headers is None else checked_headers(list_headers)
            _check_auth(auth, endpoint, shared)
            if not answer_timeout > 0:
                raise ValueError("answer_timeout must be seconds above 0")
            if max_sessions < 1:
                raise ValueError("max_sessions must be 1 or more")
            self._definitions = Definitions(
                name,
                self._call,
                self._warn,
                read_only,
                trust_annotations,
                include_tools,
                exclude_tools,
                options,
            )
        except ValueError as error:
            raise ConfigError(f"MCP server {name!r}: {error}.") from None
        self.name = name
        self._auth, self._resources, self._answer_timeout = auth, resources, answer_timeout
        self._max_sessions = max_sessions
        self._shared, self._offers_sign_in = self._catalogue(), False
        self._next_discovery = 0.0
        about = f" {auth.about}" if isinstance(auth, OAuth) and auth.about else ""
        self._sign_in_tool = Tool(
            f"{name}.sign_in",
            f"Connect the user's {name} account, to get the tools for it.{about} Call this, by itself, when the "
            f"request needs {name} and no other tool fits. You then plan again with the new tools.",
            {"type": "object", "additionalProperties": False},
            self._sign_in,
            read_only=True,
            origin=f"mcp:{name}",
        )
        self._link: _Link | None = None

    def __repr__(self) -> str:
        command, url = self._endpoint.command, self._endpoint.url
        return f"<MCPServer {self.name!r} at {command[0] if command else urlsplit(url).hostname}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    @property
    def error(self) -> str | None:
        failure = self._shared.failure
        return failure.detail if failure and not self._is_lock(failure) else None

    async def list_tools(self) -> tuple[Tool, ...]:
        """The same tuple until the server's tools change. While it is down, the last that it listed.

        These belong to no user. With `OAuth`, `pipeline.tools_for(user)` has each user's own.
        """
        link = self._link
        if link is None or link.loop is not event_loop.loop() or not self._shared.is_fresh(link.pool):
            await event_loop.run(self._refresh())
        return self._shared.tools

    async def aclose(self) -> None:
        """End every session and process. The next use starts them again.

        The server's whole process group ends, also at the interpreter's exit. On Windows, which is untested,
        only its own process does.
        """
        if self._link and self._link.loop is event_loop.loop():
            await event_loop.run(self._close())

    # What a turn asks of a `PersonalSource`, and of one whose calls can stay open.

    @property
    def is_personal(self) -> bool:
        return isinstance(self._auth, OAuth)

    async def tools_for(self, ctx: ToolContext) -> Sequence[Tool]:
        """What the server lists for this user. Until they sign in: what it lists for nobody, and `sign_in`."""
        own = await self._own_catalogue(ctx)
        if own and (own.tools or not self._is_lock(own.failure)):
            return own.tools  # if their tokens have lapsed, the next call says so
        tools = await self.list_tools()
        may_sign_in = own or self._offers_sign_in or self._is_lock(self._shared.failure)
        return (*tools, self._sign_in_tool) if may_sign_in and ctx.user.id else tools

    async def finish_sign_in(self, callback_url: str, ctx: ToolContext) -> Callback | None:
        sign_ins = (await event_loop.run(self._connect())).sign_ins
        return await event_loop.run(sign_ins.finish(callback_url, ctx)) if sign_ins and ctx.user.id else None

    async def sign_out(self, ctx: ToolContext) -> None:
        if (sign_ins := (await event_loop.run(self._connect())).sign_ins) and ctx.user.id:
            await event_loop.run(sign_ins.end(ctx))

    def abandon_call(self, state: Any) -> None:
        """Cancel the open call that left this state, if it is open in this process."""
        if (link := self._link) and link.loop is event_loop.loop():
            link.loop.call_soon_threadsafe(link.calls.held.abandon, state["held"])

    async def _close(self) -> None:
        link, self._link = self._link, None
        if link:
            self._shared.stop()
            link.calls.held.close()
            await link.pool.aclose()
            if self._link is None:
                event_loop.exit_hooks.discard(self._close)

    async def _connect(self) -> _Link:
        if self._link is None:
            with needs_extra("mcp", "MCPServer"):  # in a thread, since it takes most of a second
                await threads.wait_on("imports", import_module, "toolaware.tools.mcp.calls")
        if self._link is None or self._link.loop is not event_loop.loop():
            from toolaware.tools.mcp.calls import Calls
            from toolaware.tools.mcp.oauth import SignIns, machine_auth
            from toolaware.tools.mcp.pool import Pool

            endpoint, auth = self._endpoint, self._auth
            catalogues: LRU[Catalogue] = LRU(
                self._max_sessions * CATALOGUES_PER_SESSION,
                64 * MB,
                lambda _, own: 8 * sum(map(len, own.known)),  # each definition, as text and as objects
            )

            def changed(caller: Caller) -> None:
                if catalogue := catalogues.get(caller) if caller.login else self._shared:
                    catalogue.changed()

            try:
                sign_ins = SignIns(endpoint, auth) if isinstance(auth, OAuth) else None
                machine = machine_auth(endpoint, auth) if isinstance(auth, ClientCredentials) else None
            except ValueError as error:
                raise ConfigError(f"MCP server {self.name!r}: {error}.") from None
            nobody = Caller(self._list_headers, auth=machine)
            pool = Pool(endpoint, self._max_sessions, nobody, changed)
            calls = Calls(endpoint, pool, self._answer_timeout, self._ask_to_sign_in if sign_ins else None)
            self._link = _Link(event_loop.loop(), pool, calls, nobody, sign_ins, catalogues)
            event_loop.exit_hooks.add(self._close)
        return self._link

    async def _refresh(self) -> None:
        link = await self._connect()
        await self._shared.refresh(link.pool, link.nobody, PATIENCE_SECONDS)

    async def _own_catalogue(self, ctx: ToolContext) -> Catalogue | None:
        """Up to date, if the user has signed in."""

        async def refreshed() -> Catalogue | None:
            link = await self._connect()
            if not (caller := await self._caller(link, headers, ctx)).login:
                return None
            catalogue = link.catalogues.get(caller) or link.catalogues.put(caller, self._catalogue())
            await catalogue.refresh(link.pool, caller, PATIENCE_SECONDS)
            link.catalogues.reweigh(caller)
            return catalogue

        headers = await self._headers_for(ctx)
        return await event_loop.run(refreshed())

    def _catalogue(self) -> Catalogue:
        def warn(error: "Unavailable") -> None:
            if not self._is_lock(error):
                self._warn("mcp_server_unavailable", error=error.detail)

        return Catalogue(self._read, warn)

    def _is_lock(self, failure: "Unavailable | None") -> bool:
        """Whether this is no fault, but a server that waits for a user to sign in."""
        return bool(failure and failure.needs_sign_in and self.is_personal)

    async def _read(self, catalogue: Catalogue, session: "Session") -> None:
        definitions, malformed = await session.list_tools()
        self._definitions.adopt(catalogue, definitions, malformed, self._resources and session.has_resources)
        sign_ins = self._link and self._link.sign_ins
        if sign_ins and catalogue is self._shared and time.monotonic() >= self._next_discovery:
            self._offers_sign_in = self._offers_sign_in or await sign_ins.is_offered()
            self._next_discovery = time.monotonic() + RELIST_SECONDS

    def _warn(self, event: str, **fields: str) -> None:
        vault = Vault(Scanner(self._endpoint.secrets(self._list_headers), {}, ()))
        log(logging.WARNING, event, server=self.name, **vault.redact(fields))

    async def _headers_for(self, ctx: ToolContext) -> Headers:
        given = await threads.call(self._headers, ctx) if callable(self._headers) else dict(self._headers)
        try:
            return checked_headers(given)
        except ValueError as error:
            raise self._unsendable(error) from None

    def _unsendable(self, error: ValueError) -> ToolError:
        return ToolError(f"The call to MCP server {self.name!r} could not be sent: {error}.")

    async def _caller(self, link: _Link, headers: Headers, ctx: ToolContext) -> Caller:
        from mcp.client.oauth import OAuthError

        if link.sign_ins and ctx.user.id and ctx.lockers:
            try:
                login, auth = await link.sign_ins.current(ctx)
            except OAuthError as error:
                raise self._no_token(error) from None
            if login:
                return Caller(headers, ctx.user.id, login, auth)
        # An older server's question names no call, so it must come by a session that has one user.
        is_modern = self._shared.session is not None and self._shared.session.is_modern
        is_own = self._endpoint.elicitation and not is_modern
        return Caller(headers, ctx.user.id if is_own else None, auth=link.nobody.auth)

    async def _call(
        self, definition: "types.Tool", is_resource: bool, args: dict[str, Any], ctx: ToolContext
    ) -> Any:
        async def call() -> Any:
            link = await self._connect()
            caller = await self._caller(link, headers, ctx)
            return await link.calls.run(definition, is_resource, args, caller, ctx)

        if held := ((ctx.answer and ctx.answer.state) or {}).get("held"):  # nothing here may fail before it
            calls = (await event_loop.run(self._connect())).calls
            return await event_loop.run(calls.go_on(held, definition, ctx))
        headers = await self._headers_for(ctx)
        try:
            to_json(args)  # what cannot be encoded would otherwise break the session for everyone
        except ValueError as error:
            raise self._unsendable(error) from None
        for secret in self._endpoint.secrets(headers):
            ctx.hide(secret)
        return await event_loop.run(call())

    async def _sign_in(self, ctx: ToolContext) -> str:
        own = await self._own_catalogue(ctx)
        if own and not self._is_lock(own.failure):  # since this turn began
            return f"The user has signed in. The tools of {self.name} are on offer from their next message."
        raise await event_loop.run(self._ask_to_sign_in(ctx, (own or self._shared).failure, stands_in=True))

    async def _ask_to_sign_in(
        self, ctx: ToolContext, refusal: "Unavailable | None", state: Any = None, *, stands_in: bool = False
    ) -> ToolError:
        """The request that pauses the turn, or why there can be none."""
        from mcp.client.oauth import OAuthError

        from toolaware.tools.mcp.questions import address

        sign_ins, needs = (await self._connect()).sign_ins, f"MCP server {self.name!r} needs a sign-in"
        if not (sign_ins and ctx.user.id and ctx.lockers):
            return ToolError(f"{needs}, which only a turn that has a user can ask for.")
        try:
            url = address(await sign_ins.begin(ctx, refusal.challenge if refusal else None))
            request = NeedsUser(f"{needs}.", url=url, state=state)
        except OAuthError as error:
            return self._no_token(error)
        except ValueError:
            return ToolError(f"{needs}, at an address that cannot be shown.")
        return request.on_behalf_of(self.name, sign_in=True, stands_in=stands_in)

    def _no_token(self, error: "OAuthError") -> ToolError:
        from toolaware.tools.mcp.failures import no_token

        failure = no_token(self._endpoint, error)
        self._warn("mcp_sign_in_failed", error=failure.detail)
        return failure


def _check_auth(auth: object, endpoint: Endpoint, headers: Headers) -> None:
    if auth is None:
        return
    if not isinstance(auth, OAuth | ClientCredentials):
        raise ValueError(
            "auth takes OAuth(...) or ClientCredentials(...). Put a token of your own in headers="
        )
    if endpoint.command:
        raise ValueError("auth goes with url=. Give a command its credentials in env=")
    if not is_private_enough(endpoint.url):
        raise ValueError("with auth, url must be an https:// address, or http:// on this machine")
    if "authorization" in dict(headers) or urlsplit(endpoint.url).username:
        raise ValueError("auth sends the Authorization header itself. Remove yours, or the login in url")
