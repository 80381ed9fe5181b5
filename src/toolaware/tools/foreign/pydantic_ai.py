"""pydantic-ai's `Tool`, `FunctionToolset`, and bare functions that were written for it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from inspect import isawaitable
from typing import Any

from pydantic_ai import BinaryContent, FunctionToolset, RunContext, RunUsage, Tool, ToolReturn
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed

from toolaware._support import threads
from toolaware._support.logs import log
from toolaware._support.lru import LRU
from toolaware.dto.attachments import Attachment
from toolaware.errors import ToolError
from toolaware.tools.context import ToolContext
from toolaware.tools.failures import NeedsApproval, WordedFailure
from toolaware.tools.foreign.port import NO_TURN, Foreign, Objection
from toolaware.tools.foreign.usage import Absent, named_by, parameter_at, refuse_reads
from toolaware.tools.mcp.results import BESIDE

_GIVEN = {"deps", "usage", "user_id", "run_id", "conversation_id", "tool_name", "tool_call_id"}
_GIVEN |= {"tool_call_approved", "retry", "max_retries", "last_attempt"}
_ABSENT = ("model", "agent", "prompt", "messages", "metadata", "model_settings", "tool_call_metadata")
_THEIR_RETRIES = 1  # what `ctx.max_retries` says where a tool sets none
_TURNS_COUNTED = 1_000


def adopt(item: Any) -> list[Foreign] | None:
    if isinstance(item, FunctionToolset):
        return [PydanticAITool(each, item) for each in item.tools.values()]
    if isinstance(item, Tool):
        return [PydanticAITool(item)]
    return [PydanticAITool(Tool(item))] if callable(item) else None


class PydanticAITool(Foreign):
    def __init__(self, theirs: Tool[Any], toolset: FunctionToolset[Any] | None = None) -> None:
        self._theirs, self._schema = theirs, theirs.function_schema
        self._retries: LRU[int] = LRU(_TURNS_COUNTED)  # by turn, since its last success
        self.name, self.description = theirs.name, theirs.description or ""
        self.parameters, self.function = self._schema.json_schema, theirs.function
        self.handler = self._call_async if self._schema.is_async else self._call
        self.always_asks, self.runs_alone = theirs.requires_approval, theirs.sequential
        self.may_object = theirs.args_validator is not None
        self.may_be_off = theirs.prepare is not None
        self.options = {"timeout": theirs.timeout or (toolset.timeout if toolset else None)}
        if hints := theirs.annotations:
            self.read_only = hints.read_only is True
            self.options |= {"idempotent": hints.idempotent is True, "open_world": hints.open_world is True}
        self._refuse_the_rest(toolset)

    def _refuse_the_rest(self, toolset: FunctionToolset[Any] | None) -> None:
        theirs = self._theirs
        if theirs.ui_visibility not in (None, "public"):
            raise self.cannot_keep(
                f"has ui_visibility={theirs.ui_visibility!r}", "Remove it, and use masks=."
            )
        if any(each is CallDeferred for each in named_by(theirs.function)):
            raise self.cannot_keep("raises CallDeferred", "To ask the user, raise toolaware.tools.NeedsUser.")
        if getattr(toolset, "_instructions", None):
            raise self.cannot_keep(
                "is in a toolset that has instructions",
                "Pass toolset.tools.values(), and give the instructions to an Agent.",
            )
        for function in (
            theirs.function if theirs.takes_ctx else None,
            theirs.prepare,
            theirs.args_validator,
        ):
            if function:
                refuse_reads(self.name, function, parameter_at(function, 0), _GIVEN)

    def validate(self, args: Mapping[str, Any]) -> dict[str, Any]:
        return dict(self._schema.validator.validate_python(dict(args)))

    async def is_on(self, ctx: ToolContext) -> bool:
        assert self._theirs.prepare
        definition = self._theirs.tool_def
        prepared = await threads.call(self._theirs.prepare, self._context(ctx), deepcopy(definition))
        if prepared is not None and prepared != definition:
            raise self.cannot_keep(
                "has a `prepare` that changes its definition",
                "Let it return the definition as it is, or None, and move its limits to the gate's check.",
            )
        return prepared is not None

    async def objection(self, args: dict[str, Any], ctx: ToolContext) -> Objection | None:
        try:
            await threads.call(self._vet, self.validate(args), self._context(ctx))
        except ApprovalRequired:
            return Objection()
        except (ModelRetry, ToolFailed) as error:
            return Objection(error.message)
        return None

    def _vet(self, args: dict[str, Any], context: RunContext[Any]) -> Any:
        validator = self._schema.adapt_args_validator(self._theirs.args_validator)
        return validator(context, **args) if validator else None

    def _call(self, /, *, _ctx: ToolContext = NO_TURN, **args: Any) -> Any:
        if self.may_object and _ctx.is_approved:  # its validator may be async
            return self._call_async(_ctx=_ctx, **args)
        with self._their_errors(_ctx):
            value = self._start(self.validate(args), self._context(_ctx))
            return self._finish(value, _ctx) if isawaitable(value) else self._result(value, _ctx)

    async def _call_async(self, /, *, _ctx: ToolContext = NO_TURN, **args: Any) -> Any:
        with self._their_errors(_ctx):
            valid, context = self.validate(args), self._context(_ctx)
            if self.may_object and _ctx.is_approved:  # it may have stopped at ApprovalRequired before
                await threads.call(self._vet, valid, context)
            return self._result(await self._schema.call(valid, context), _ctx)

    async def _finish(self, started: Any, ctx: ToolContext) -> Any:
        with self._their_errors(ctx):
            return self._result(await started, ctx)

    def _start(self, args: dict[str, Any], context: RunContext[Any]) -> Any:
        schema = self._schema
        leading = [context] if schema.takes_ctx else []
        leading += [args.pop(name) for name in schema.positional_fields]
        leading += args.pop(schema.var_positional_field) if schema.var_positional_field else ()
        return schema.function(*leading, **args)

    @contextmanager
    def _their_errors(self, ctx: ToolContext) -> Iterator[None]:
        retries, most = self._retries.get(ctx.correlation_id) or 0, self._theirs.max_retries
        if ctx.correlation_id and most is not None and retries > most:
            raise WordedFailure(f"It may be retried only {most} times. Do not call it again.")
        try:
            yield
        except ModelRetry as error:
            self._retries.put(ctx.correlation_id, retries + 1)
            raise ToolError(error.message) from error
        except ToolFailed as error:
            raise WordedFailure(error.message) from error
        except ApprovalRequired as error:
            raise NeedsApproval from error

    def _context(self, ctx: ToolContext) -> RunContext[Any]:
        absent: dict[str, Any] = {name: Absent(f"RunContext.{name}") for name in _ABSENT}
        most = self._theirs.max_retries
        return RunContext(
            deps=ctx.deps,
            usage=RunUsage(),
            user_id=ctx.user.id or None,
            run_id=ctx.correlation_id,
            conversation_id=ctx.conversation_id,
            tool_name=self.name,
            tool_call_id=ctx.idempotency_key or None,
            tool_call_approved=ctx.is_approved,
            retry=self._retries.get(ctx.correlation_id) or 0,
            max_retries=_THEIR_RETRIES if most is None else most,
            **absent,
        )

    def _result(self, value: Any, ctx: ToolContext) -> Any:
        if self._retries.get(ctx.correlation_id):
            self._retries.put(ctx.correlation_id, 0)
        if not isinstance(value, ToolReturn):
            return _with_attachments(value)
        if value.metadata is not None or value.tools:
            log(logging.WARNING, "tool_return_not_kept", tool=self.name, fields="metadata, tools")
        result = _with_attachments(value.return_value)
        return {"result": result, BESIDE: _with_attachments(value.content)} if value.content else result


def _with_attachments(value: Any) -> Any:
    if isinstance(value, BinaryContent):
        return Attachment(data=value.data, media_type=value.media_type)
    if type(value) is dict:
        return {key: _with_attachments(each) for key, each in value.items()}
    return [_with_attachments(each) for each in value] if type(value) in (list, tuple) else value
