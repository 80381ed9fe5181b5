"""One call of a server's tool, with whatever the server needs from the user on the way. On the background loop."""

from collections.abc import Awaitable, Callable
from typing import Any

from mcp import types

from toolaware.dto.requests import UserAnswer
from toolaware.errors import OutcomeUnknown, ToolError
from toolaware.tools.asking import NeedsUser
from toolaware.tools.context import ToolContext
from toolaware.tools.mcp import resources, results
from toolaware.tools.mcp.endpoint import Caller, Endpoint
from toolaware.tools.mcp.failures import Expired, Unavailable
from toolaware.tools.mcp.held import Call, Held, Progress
from toolaware.tools.mcp.pool import Pool
from toolaware.tools.mcp.questions import InputRequired, Leg

UNHEARD = "The server had stopped waiting, so it did not get the user's answer."
SignIn = Callable[[ToolContext, Unavailable, Any], Awaitable[ToolError]]


class Calls:
    """`sign_in` gives what to raise when the server refuses the caller, with a state to come back to."""

    def __init__(self, endpoint: Endpoint, pool: Pool, answer_timeout: float, sign_in: SignIn | None) -> None:
        self._endpoint, self._pool, self._sign_in = endpoint, pool, sign_in
        self.held = Held(answer_timeout)

    async def run(
        self, tool: types.Tool, is_resource: bool, args: dict[str, Any], caller: Caller, ctx: ToolContext
    ) -> Any:
        """The tool's value. Raises only `ToolError`, of which `NeedsUser` is one."""
        leg = Leg.model_validate(ctx.answer.state or {}) if ctx.answer else Leg()
        if ctx.answer and leg.questions:
            leg = leg.answered(ctx.answer)
        if leg.questions:
            raise self._request(leg)

        async def attempt(call: Call | None) -> types.CallToolResult:
            progress: Progress = (lambda *report: call.progress(*report)) if call else ctx.progress
            async with self._pool.session(caller) as session:
                if call and session.floor:
                    await call.enter(session.floor)
                if is_resource:
                    return await resources.run(session, tool.name, args, leg)
                return await session.call(tool.name, args, progress, leg)

        async def send(call: Call | None = None) -> types.CallToolResult:
            try:
                return await attempt(call)
            except Expired:
                if call and call.was_asked:
                    raise
                return await attempt(call)

        try:
            if self._endpoint.elicitation and caller.user is not None:
                return await self._follow(Call(send, caller, ctx.progress), tool, None)
            return self._value(await send(), tool, caller)
        except InputRequired as required:
            raise self._request(required.leg) from None
        except Unavailable as error:
            is_declined = ctx.answer and not ctx.answer.accepted  # nobody signs in only to pass on a no
            if error.needs_sign_in and self._sign_in and not is_declined:
                raise await self._sign_in(ctx, error, leg.model_dump()) from None
            raise

    async def go_on(self, call_id: str, tool: types.Tool, ctx: ToolContext) -> Any:
        """Answer the question of a call that was left open. It is never sent again."""
        if (call := self.held.take(call_id)) is None:
            raise OutcomeUnknown(
                f"The call in which MCP server {self._endpoint.name!r} asked is no longer open here: the answer "
                "came too late, after a restart, or to another process. It was not passed on, and the call was "
                "not sent again."
            )
        call.progress = ctx.progress
        try:
            return await self._follow(call, tool, ctx.answer)
        except InputRequired:  # only a call that has not begun may be sent again
            raise OutcomeUnknown(
                f"MCP server {self._endpoint.name!r} broke the call off, and it was not sent again."
            ) from None

    async def _follow(self, call: Call, tool: types.Tool, answer: UserAnswer | None) -> Any:
        try:
            outcome = await call.next(answer)
            value = None if isinstance(outcome, NeedsUser) else self._value(outcome, tool, call.caller)
        except ToolError as error:
            if not call.was_asked:
                raise
            # It had reached the server, so nothing may take this for leave to send it again.
            kind = OutcomeUnknown if isinstance(error, OutcomeUnknown | Unavailable) else ToolError
            raise kind(f"{UNHEARD} {error}" if call.unheard else error.message) from None
        if isinstance(outcome, NeedsUser):
            self.held.keep(call)
            raise outcome.on_behalf_of(self._endpoint.name, begun=True, hears_decline=True)
        return {"note": UNHEARD, "result": value} if call.unheard else value

    def _request(self, leg: Leg) -> ToolError:
        try:
            return leg.request().on_behalf_of(self._endpoint.name, hears_decline=leg.wants_responses)
        except ValueError as error:
            return ToolError(
                f"MCP server {self._endpoint.name!r} asked what cannot be put to a user: {error}."
            )

    def _value(self, result: types.CallToolResult, tool: types.Tool, caller: Caller) -> Any:
        if result.is_error:
            text = results.error_text(result.structured_content, result.content)
            raise ToolError(self._endpoint.scrub(text, caller.headers))
        return results.value(result.structured_content, result.content, tool.output_schema)
