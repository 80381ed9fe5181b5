"""One session with a server, opened and closed by its owner task on the background loop."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from contextvars import Context
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2
from mcp import Client, types
from mcp.client import oauth
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.methods import validate_server_result

from toolaware._support import event_loop, web
from toolaware._support.json_values import as_json
from toolaware.errors import OutcomeUnknown, ToolError, innermost
from toolaware.tools.mcp import questions
from toolaware.tools.mcp.endpoint import Caller, Endpoint
from toolaware.tools.mcp.failures import Expired, Unavailable, cause_of, no_token
from toolaware.tools.mcp.held import Floor, Progress
from toolaware.tools.mcp.http import NOT_SENT, Refused, http_transport
from toolaware.tools.mcp.paging import Endless, every_page, unless_unknown
from toolaware.tools.mcp.questions import InputRequired, Leg
from toolaware.tools.mcp.sse import sse_transport
from toolaware.tools.mcp.stdio import ServerProcess

T = TypeVar("T")

PROBE_SECONDS = 3.0
CLOSE_SECONDS = 1.0
RELISTEN_SECONDS = 10.0

# Without a handler, Python prints these loggers' warnings on the host's terminal.
for _logger in ("mcp.client", "mcp.shared", "client"):
    logging.getLogger(_logger).addHandler(logging.NullHandler())


class Session:
    """Connects at once. `on_change`, if given, is called whenever the server's tools may have changed."""

    def __init__(self, endpoint: Endpoint, caller: Caller, on_change: Callable[[], None] | None) -> None:
        self.failure: Unavailable | None = None
        self.retired = False
        self.was_spare = False  # it was closed only to make room for another
        self.is_modern = False  # whether it speaks protocol 2026-07-28 or later
        self.tools_fresh_until = math.inf  # by the `ttlMs` of the last listing's pages
        self.users = 0
        self.floor: Floor | None = None  # set where the server may ask in the middle of a call
        self._endpoint, self._caller, self._on_change = endpoint, caller, on_change
        self._tokens: list[str] = []
        self._settled, self._stop = asyncio.Event(), asyncio.Event()
        self._process = ServerProcess(endpoint, self._stop) if endpoint.command else None
        self._client: Client | None = None
        self._deadline: asyncio.Timeout | None = None
        self._probe: asyncio.Task[None] | None = None
        self._malformed: list[str] = []
        self._sse = endpoint.transport == "sse"
        # An empty context, or the session would carry its first caller's variables for life.
        self.owner: asyncio.Task[None] = Context().run(event_loop.detach, self._own())

    @property
    def ended(self) -> bool:
        return self.retired or self._stop.is_set()

    @property
    def healthy(self) -> bool:
        return not self.ended and self._probe is None

    async def settle(self) -> None:
        """Wait until it is known whether the session works."""
        await self._settled.wait()
        if self._probe:
            await asyncio.wait([self._probe])

    def close(self, spare: bool = False) -> None:
        """Begin to close. `owner` ends when nothing is left."""
        self.was_spare, self.retired = spare and self.healthy, True
        self._stop.set()
        if self._deadline and not self._deadline.expired() and not self._settled.is_set():
            self._deadline.reschedule(0)

    async def _own(self) -> None:
        endpoint, over_http = self._endpoint, (self._endpoint, self._caller, self._tokens)
        posts: list[int] = []
        failure = None
        try:
            if not self._sse:
                opening = self._process.running() if self._process else http_transport(*over_http, posts)
                failure = await self._run(opening)
                # The specification's way to find an older server: it refuses the POST that would open a session.
                self._sse = bool(failure) and not endpoint.transport and posts in ([400], [404], [405])
            if self._sse:
                second = await self._run(nullcontext(sse_transport(*over_http, self._stop)))
                if failure and second:
                    failure.detail += f"; as an SSE server: {second.detail}"
                failure = second if not second or second.needs_sign_in else failure or second
            self.failure = failure
        finally:
            self._stop.set()
            self._settled.set()

    async def _run(self, opening: AbstractAsyncContextManager[Any]) -> Unavailable | None:
        """Serve over one transport until the session ends. Returns the reason if it never began."""
        try:
            async with opening as transport, asyncio.timeout(self._endpoint.connect_timeout) as deadline:
                self._deadline = deadline
                try:
                    if not self.retired:
                        await self._serve(transport, deadline)
                finally:
                    self._deadline = None
        except Exception as error:
            if not self._settled.is_set():
                return self.unavailable(error)
        return None

    async def _serve(self, transport: Any, deadline: asyncio.Timeout) -> None:
        async with Client(
            transport,
            mode="legacy" if self._sse else "auto",  # SSE is older than `server/discover`
            message_handler=self._notice,
            elicitation_callback=self._elicit if self._endpoint.elicitation else None,
            middleware=[self._stop_at_questions, self._drop_malformed_tools, self._hide_tokens],
            cache=None,
            validate_tool_results=False,  # a write that worked must not be reported as failed
        ) as client:
            listening = asyncio.Event()
            listener = asyncio.create_task(self._listen(client, listening))
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(listening.wait(), PROBE_SECONDS)
                deadline.reschedule(None)
                self._client, self.is_modern = client, client.session.discover_result is not None
                if self._endpoint.elicitation and self._caller.user is not None and not self.is_modern:
                    self.floor = Floor()
                self._settled.set()
                await self._stop.wait()
                deadline.reschedule(asyncio.get_running_loop().time() + CLOSE_SECONDS)
                while self.users and not self.retired:  # a server's last answers may still be unread
                    await asyncio.sleep(0.01)
            finally:
                listener.cancel()

    async def _notice(self, message: object) -> None:
        if self._on_change and isinstance(message, types.ToolListChangedNotification):
            self._on_change()

    async def _listen(self, client: Client, listening: asyncio.Event) -> None:
        """From protocol 2026-07-28 on, a server announces changes only to those who subscribe."""
        offer = client.server_capabilities.tools
        while self._on_change and client.session.discover_result and offer and offer.list_changed:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    listening.set()
                    self._on_change()
                    async for _ in changes:
                        self._on_change()
            except Exception as error:
                if isinstance(innermost(error), oauth.AuthorizationRequiredError):
                    break  # this sign-in is over, and the next has a session of its own
            listening.set()
            await asyncio.sleep(RELISTEN_SECONDS)
        listening.set()

    async def _elicit(self, context: object, params: types.ElicitRequestParams) -> Any:
        """Only in a session of one user's own can a question not reach somebody else."""
        if not (self.floor and self.floor.last):
            return types.ErrorData(
                code=types.INVALID_REQUEST, message="No call is open whose user could be asked"
            )
        try:
            return await self.floor.last.ask(self._question(params))
        except ValueError as error:
            return types.ErrorData(
                code=types.INVALID_PARAMS, message=f"This cannot be put to a user: {error}"
            )

    async def _stop_at_questions(self, message: Any, call_next: Any) -> dict[str, Any]:
        """The SDK would wait for the answers here, and so tie the call to this process."""
        try:
            result: dict[str, Any] = await call_next(message)
        except MCPError as error:
            if error.code == types.URL_ELICITATION_REQUIRED and self._may_ask(message):
                with suppress(ValueError):
                    if pages := types.ElicitationRequiredErrorData.model_validate(
                        error.error.data
                    ).elicitations:
                        asked = {str(at): self._question(page) for at, page in enumerate(pages)}
                        raise InputRequired(asked, None, wants_responses=False) from None
            raise
        if result.get("resultType") == "input_required" and self._may_ask(message):
            required = types.InputRequiredResult.model_validate(result)
            wanted = required.input_requests or {}
            asked = {
                k: self._question(r.params) for k, r in wanted.items() if isinstance(r, types.ElicitRequest)
            }
            if asked and len(asked) == len(wanted):  # the SDK refuses sampling and roots
                raise InputRequired(asked, required.request_state)
        return result

    def _may_ask(self, message: Any) -> bool:
        return self._endpoint.elicitation and message.method in ("tools/call", "resources/read")

    def _question(self, params: types.ElicitRequestParams) -> dict[str, Any]:
        return dict(_each_text(questions.as_json(params), self._scrub))

    async def _hide_tokens(self, message: Any, call_next: Any) -> dict[str, Any]:
        """A token that the server echoes goes no further, not even to the host. Its own state must go back whole."""
        result: dict[str, Any] = await call_next(message)
        if not self._tokens or not result:
            return result
        return {
            k: v if k == "requestState" else _each_text(v, self._without_tokens) for k, v in result.items()
        }

    def _without_tokens(self, text: str) -> str:
        for token in self._tokens:
            text = text.replace(token, "[hidden]").replace(quote(token, safe=""), "[hidden]")
        return text

    def _scrub(self, text: str) -> str:
        return self._endpoint.scrub(self._without_tokens(text), self._caller.headers)

    async def _drop_malformed_tools(self, message: Any, call_next: Any) -> dict[str, Any]:
        """The SDK would refuse a whole page for one bad tool."""
        page: dict[str, Any] = await call_next(message)
        if message.method != "tools/list" or not isinstance(page.get("tools"), list):
            return page
        if isinstance(ttl := page.get("ttlMs"), int | float):
            page = {**page, "ttlMs": max(int(min(ttl, 2**31)), 0)}  # else no tool on it would be valid
            self._note_ttl(page["ttlMs"])
        kept = []
        for tool in page["tools"]:
            try:
                tool = {**tool, "inputSchema": {"type": "object", **(tool.get("inputSchema") or {})}}
                validate_server_result(
                    "tools/list", message.context.protocol_version, {**page, "tools": [tool]}
                )
                kept.append(tool)
            except (TypeError, ValueError):
                self._malformed.append(str(tool.get("name") if isinstance(tool, dict) else tool))
        return {**page, "tools": kept}

    def _note_ttl(self, milliseconds: int) -> None:
        """SDKs send 0 unless told otherwise. It need cost no listing for each turn where changes are announced."""
        offer = self._client and self._client.server_capabilities.tools
        if milliseconds or not (offer and offer.list_changed):
            self.tools_fresh_until = min(self.tools_fresh_until, time.monotonic() + milliseconds / 1000)

    @property
    def has_resources(self) -> bool:
        return self._client is not None and self._client.server_capabilities.resources is not None

    async def list_tools(self) -> tuple[list[types.Tool], list[str]]:
        """Every page's tools, and the names of those that break the protocol."""
        assert self._client
        self._malformed, self.tools_fresh_until = [], math.inf
        try:
            async with asyncio.timeout(self._endpoint.connect_timeout):
                return await every_page(self._client.list_tools, "tools"), self._malformed
        except Exception as error:
            if isinstance(error, MCPError) and not self._client.server_capabilities.tools:
                return [], []
            self.retired = True
            raise self.unavailable(error) from None

    async def call(self, tool: str, args: dict[str, Any], report: Progress, leg: Leg) -> types.CallToolResult:
        """Raises `ToolError` or `InputRequired`. Cancelling tells the server, and checks that it still answers."""
        assert self._client

        async def progress(progress: float, total: float | None, message: str | None) -> None:
            report(self._scrub(message or ""), progress, total)

        return await self._ask(
            self._client.call_tool(tool, args, progress_callback=progress, **leg.keywords())
        )

    async def list_resources(self) -> tuple[list[types.Resource], list[types.ResourceTemplate]]:
        """Every resource and every template. Fails as `call` does."""

        async def both(client: Client) -> tuple[list[Any], list[Any]]:
            return (
                await unless_unknown(every_page(client.list_resources, "resources")),
                await unless_unknown(every_page(client.list_resource_templates, "resource_templates")),
            )

        assert self._client
        return await self._ask(both(self._client))

    async def read_resource(self, uri: str, leg: Leg) -> list[Any]:
        """A resource's contents. Fails as `call` does."""
        assert self._client
        return (await self._ask(self._client.read_resource(uri, **leg.keywords()))).contents

    async def _ask(self, asking: Coroutine[Any, Any, T]) -> T:
        assert self._client
        # A task of its own, so that the session is in doubt at once and not after the SDK has unwound.
        request = event_loop.detach(asking)
        try:
            return await asyncio.shield(request)
        except asyncio.CancelledError:
            request.cancel()
            self._probe = self._probe or event_loop.detach(self._retire_if_hung(self._client))
            raise
        except InputRequired:
            raise
        except Exception as error:
            raise self._failed_call(error) from None

    async def _retire_if_hung(self, client: Client) -> None:
        try:
            await asyncio.wait_for(client.list_tools(), PROBE_SECONDS)  # newer protocols have no ping
        except TimeoutError:
            self.retired = True
            if not self.users:
                self.close()
        except Exception:
            pass  # an error is an answer too, and the next call finds a lost connection by itself
        finally:
            self._probe = None

    def _failed_call(self, error: Exception) -> ToolError:
        server, cause = f"MCP server {self._endpoint.name!r}", cause_of(error)
        if isinstance(error, Endless):
            return ToolError(f"{server} cannot be listed: {error}.")
        if isinstance(error, oauth.OAuthError) or (isinstance(cause, Refused) and cause.challenge):
            return self.unavailable(error)  # the SDK raises these only for a request that was not accepted
        # How an SSE server says that a session is over.
        if isinstance(cause, Refused) and cause.status == 404:
            self.retired = True
            return Expired(f"{server} is not available.", retryable=True)
        if isinstance(cause, Refused):
            # These three can come after the tool has run.
            kind = OutcomeUnknown if cause.status in (500, 502, 504) else ToolError
            return kind(f"{server} answered {cause}.", cause.retryable, cause.retry_after)
        if isinstance(error, SessionNotFoundError) or isinstance(cause, NOT_SENT):
            self.retired = True
            return self.unavailable(error)
        if isinstance(error, ConnectionClosedError) or isinstance(cause, httpx2.RequestError):
            self.retired = True
            why = f": {self._process.ending}" if self._process and self._process.ending else ""
            return OutcomeUnknown(f"The connection to {server} was lost during the call{why}.")
        broken_stream = str(error).startswith("SSE stream failed")  # the SDK's words, under a server's code
        if isinstance(error, MCPError) and error.code != types.PARSE_ERROR and not broken_stream:
            data = [] if error.error.data in (None, "", {}) else [as_json(error.error.data)]
            return ToolError(self._scrub("\n".join([error.message, *data])))
        return OutcomeUnknown(f"{server} gave an answer that could not be read ({type(error).__name__}).")

    def unavailable(self, error: BaseException) -> Unavailable:
        error = innermost(error)
        kind = Expired if isinstance(error, SessionNotFoundError) else Unavailable
        failure = kind(f"MCP server {self._endpoint.name!r} is not available.", retryable=True)
        cause = cause_of(error) or error
        detail = str(cause) if isinstance(cause, Endless) else f"{type(cause).__name__}: {cause}"
        if isinstance(cause, Refused):
            message = f"MCP server {self._endpoint.name!r} answered {cause}."
            failure, detail = kind(message, cause.retryable, cause.retry_after), str(cause)
            failure.needs_sign_in, failure.challenge = cause.challenge is not None, cause.challenge
        elif isinstance(cause, oauth.OAuthError):
            failure = no_token(self._endpoint, cause)
            detail = failure.detail
        elif fault := web.setup_fault(cause):
            failure.retryable, detail = False, fault
        elif isinstance(cause, TimeoutError):
            detail = f"it did not answer within connect_timeout={self._endpoint.connect_timeout:g} seconds"
        elif self._process and isinstance(cause, OSError):
            failure.retryable, detail = False, f"it could not be started: {cause}"
        elif self._process and isinstance(cause, ConnectionClosedError):
            detail = self._process.ending or "it closed its output"
        # Scrubbed before the cut, which could leave half of a secret unrecognised.
        stderr = self._process.stderr.decode(errors="replace").strip() if self._process else ""
        tail = self._scrub(stderr)[-1000:]
        failure.detail = self._scrub(detail)[:500] + (tail and f"; stderr: {tail}")
        return failure


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
