"""The OpenAI Agents SDK's `FunctionTool`, and bare functions that take its context."""

import json
import mimetypes
from collections.abc import Callable
from copy import copy
from inspect import isawaitable
from typing import Any, NoReturn, cast

from agents import (
    FunctionTool,
    ModelBehaviorError,
    RunContextWrapper,
    ToolInputGuardrailData,
    ToolOutputFileContent,
    ToolOutputGuardrailData,
    ToolOutputImage,
    ToolOutputText,
    Usage,
    function_tool,
)
from agents.tool import (
    default_tool_error_function,
    resolve_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext as TheirContext
from pydantic_core import to_json

from toolaware._support import threads
from toolaware.errors import OutcomeUnknown, ToolError
from toolaware.tools.context import ToolContext
from toolaware.tools.failures import WordedFailure
from toolaware.tools.foreign.port import NO_TURN, Foreign, Objection, attachment
from toolaware.tools.foreign.usage import Absent, parameter_at, refuse_reads
from toolaware.tools.signature import hints_of

_GIVEN = {"context", "usage", "tool_name", "qualified_tool_name", "tool_call_id", "tool_arguments"}
_NO_AGENT: Any = Absent("the SDK's agent")


def adopt(item: Any) -> list[Foreign] | None:
    if isinstance(item, FunctionTool):
        return [AgentsTool(item)]
    return [AgentsTool(function_tool(item, strict_mode=False))] if callable(item) else None


class AgentsTool(Foreign):
    """It runs a copy, whose failures are raised. The SDK would return them as text, like a result."""

    def __init__(self, theirs: FunctionTool) -> None:
        self._word_failure = resolve_function_tool_failure_error_function(theirs)
        self._theirs = set_function_tool_failure_error_function(copy(theirs), self._fail)
        self.name, self.description = theirs.qualified_name, theirs.description
        self.parameters, self.function = theirs.params_json_schema, getattr(theirs, "__wrapped__", None)
        self.handler = self._call
        self.may_object = callable(theirs.needs_approval)
        self.always_asks = not self.may_object and bool(theirs.needs_approval)
        self.may_be_off = theirs.is_enabled is not True
        self.options = {"timeout": theirs.timeout_seconds}
        if theirs.output_json_schema:
            self.options["output_schema"] = theirs.output_json_schema
        self._refuse_the_rest(theirs)

    def _refuse_the_rest(self, theirs: FunctionTool) -> None:
        if getattr(theirs, "_is_agent_tool", False):
            raise self.cannot_keep(
                "is an agent, whose own calls no guard would see", "Pass that agent's tools instead."
            )
        if getattr(theirs, "_mcp_tool_binding", None) or getattr(theirs, "_mcp_server_ref", None):
            raise self.cannot_keep(
                "gives an MCP server's errors as results", "Use toolaware.tools.MCPServer."
            )
        for setting in ("custom_data_extractor", "timeout_error_function"):
            if getattr(theirs, setting):
                raise self.cannot_keep(f"has a {setting}", "Remove it.")
        if theirs.allowed_callers and "direct" not in theirs.allowed_callers:
            raise self.cannot_keep("may be called only by a program", "Add 'direct' to its allowed_callers.")
        function = self.function if self.function and _takes_context(self.function) else None
        for each in (function, theirs.on_invoke_tool, theirs.needs_approval, theirs.is_enabled):
            if callable(each):
                refuse_reads(self.name, each, parameter_at(each, 0), _GIVEN)
        if callable(theirs.is_enabled):
            refuse_reads(self.name, theirs.is_enabled, parameter_at(theirs.is_enabled, 1), ())

    async def is_on(self, ctx: ToolContext) -> bool:
        is_enabled = self._theirs.is_enabled
        if callable(is_enabled):
            return bool(await threads.call(is_enabled, self._context(ctx, "{}"), _NO_AGENT))
        return bool(is_enabled)

    async def objection(self, args: dict[str, Any], ctx: ToolContext) -> Objection | None:
        """As in the SDK, a call asks if the function would get other values than `needs_approval` is shown."""
        text, prepare = _as_json(args), getattr(self._theirs.on_invoke_tool, "prepare_arguments", None)
        if prepare and (prepared := prepare(text, self.name)) and not prepared.unchanged:
            return Objection()
        asks = cast(Callable[..., Any], self._theirs.needs_approval)
        is_needed = await threads.call(asks, self._context(ctx, text), json.loads(text), ctx.idempotency_key)
        return Objection() if is_needed else None

    async def _call(self, /, *, _ctx: ToolContext = NO_TURN, **args: Any) -> Any:
        context = self._context(_ctx, _as_json(args))
        for before in self._theirs.tool_input_guardrails or ():
            said = (await before.run(ToolInputGuardrailData(context, _NO_AGENT))).behavior
            if said["type"] == "reject_content":
                raise ToolError(said["message"])
            if said["type"] != "allow":
                raise WordedFailure("A guardrail of the tool stopped this call.")
        value = await self._theirs.on_invoke_tool(context, context.tool_arguments)
        for after in self._theirs.tool_output_guardrails or ():
            said = (await after.run(ToolOutputGuardrailData(context, _NO_AGENT, value))).behavior
            if said["type"] == "reject_content":
                return said["message"]
            if said["type"] != "allow":
                raise OutcomeUnknown("A guardrail of the tool withheld its result.")
        return [_plain(each) for each in value] if type(value) in (list, tuple) else _plain(value)

    async def _fail(self, context: RunContextWrapper[Any], error: Exception) -> NoReturn:
        if isinstance(error, ToolError):
            raise error
        if isinstance(error, ModelBehaviorError) and f"JSON input for tool {self._theirs.name}" in str(error):
            raise ToolError("The tool's own validation refused these arguments.") from error
        if self._word_failure in (None, default_tool_error_function):
            raise error
        words = cast(Callable[..., Any], self._word_failure)(context, error)
        if (words := await words if isawaitable(words) else words) is None:
            raise error
        raise WordedFailure(str(words)) from error

    def _context(self, ctx: ToolContext, arguments: str) -> TheirContext[Any]:
        context = TheirContext(ctx.deps, Usage(), self._theirs.name, ctx.idempotency_key, arguments)
        context.agent, context.turn_input = _NO_AGENT, cast(Any, Absent("the SDK's turn_input"))
        return context


def _takes_context(function: Callable[..., Any]) -> bool:
    hint = hints_of(function).get(parameter_at(function, 0) or "")
    kind = getattr(hint, "__origin__", hint)
    return isinstance(kind, type) and issubclass(kind, RunContextWrapper)


def _as_json(args: dict[str, Any]) -> str:
    """The SDK's tools take JSON, so a bound value must be one that JSON holds."""
    return to_json(args).decode()


def _plain(value: Any) -> Any:
    """The SDK takes a file as an object or as a dict."""
    if isinstance(value, ToolOutputText):
        return value.text
    match value.model_dump() if isinstance(value, ToolOutputImage | ToolOutputFileContent) else value:
        case {"type": "image", "image_url": str(url)}:
            return attachment(url) or value
        case {"type": "file", "file_data": str(data), **rest}:
            name = str(rest.get("filename") or "")
            return attachment(data, mimetypes.guess_type(name)[0], name or None) or value
    return value
