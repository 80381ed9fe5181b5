"""LangChain's `BaseTool` and `BaseToolkit`, and bare functions that were written for it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from types import FunctionType
from typing import Any, get_args, get_origin

from langchain_core.messages import ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import (
    BaseTool,
    BaseToolkit,
    InjectedToolArg,
    InjectedToolCallId,
    StructuredTool,
    ToolException,
)
from langchain_core.tools.base import get_all_basemodel_annotations
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, Field, ValidationError, create_model

from toolaware.errors import OutcomeUnknown, ToolError
from toolaware.tools.context import ToolContext
from toolaware.tools.failures import WordedFailure
from toolaware.tools.foreign.port import NO_TURN, Foreign, attachment
from toolaware.tools.foreign.usage import Absent, named_by, refuse_reads
from toolaware.tools.signature import hints_of

_GIVEN = {"context", "config", "tool_call_id", "stream_writer"}
_HINTS = {"cache_control", "defer_loading"}  # in `extras`; they change only what a request costs
_GRAPH_ONLY = {"Command", "interrupt", "get_store", "get_runtime", "get_stream_writer"}


def adopt(item: Any) -> list[Foreign] | None:
    if isinstance(item, BaseToolkit):
        return [LangChainTool(each) for each in item.get_tools()]
    if isinstance(item, BaseTool):
        return [LangChainTool(item)]
    if not callable(item):
        return None
    kind = "coroutine" if inspect.iscoroutinefunction(item) else "func"
    given: dict[str, Any] = {kind: item, "description": inspect.getdoc(item) or ""}
    return [LangChainTool(StructuredTool.from_function(**given))]


class LangChainTool(Foreign):
    def __init__(self, theirs: BaseTool) -> None:
        self._given = theirs
        self.name, self.description = theirs.name, theirs.description
        self.function = function = _function_of(theirs)
        self.handler = self._call_async if inspect.iscoroutinefunction(function) else self._call
        self.options = {"verbatim": theirs.return_direct}
        schema = theirs.args_schema
        self._model = schema if isinstance(schema, type) and issubclass(schema, BaseModel) else None
        hints = hints_of(function) | (
            get_all_basemodel_annotations(schema) if isinstance(schema, type) else {}
        )
        self._runtimes = {name: kind for name, hint in hints.items() if (kind := _runtime_class(hint))}
        self._takes_config = bool(self._runtimes) or RunnableConfig in hints.values()
        ids = [name for name, hint in hints.items() if _is_marked(hint, InjectedToolCallId)]
        self._takes_id = bool(ids)
        self.takes_bound = [n for n, h in hints.items() if _is_marked(h, InjectedToolArg) and n not in ids]
        self.needs_bound = [name for name in self.takes_bound if not self._has_default(name)]
        self.parameters = self._shown({*self._runtimes, *ids, *self.takes_bound})
        self._refuse_the_rest(function)
        self._theirs = self._adjusted(theirs)

    def _adjusted(self, theirs: BaseTool) -> BaseTool:
        """The tool, or a copy that raises the failures which it would return as text, like a result."""
        handlers = ("handle_tool_error", "handle_validation_error")
        changes: dict[str, Any] = {name: False for name in handlers if getattr(theirs, name)}
        if self._model and (names := self._runtimes.keys() & self._model.model_fields.keys()):
            # LangChain serialises all arguments, and would warn of the parts that this runtime lacks.
            unread: dict[str, Any] = {name: (Any, Field(exclude=True)) for name in names}
            changes["args_schema"] = create_model(self._model.__name__, __base__=self._model, **unread)
        return theirs.model_copy(update=changes) if changes else theirs

    def _has_default(self, name: str) -> bool:
        if self._model and name in self._model.model_fields:
            return not self._model.model_fields[name].is_required()
        assert self.function
        parameter = inspect.signature(self.function).parameters.get(name)
        return parameter is not None and parameter.default is not parameter.empty

    def _shown(self, hidden: set[str]) -> dict[str, Any]:
        """What LangChain would send a model. It drops a key that it does not know, so we refuse one."""
        shown: dict[str, Any] = deepcopy(
            convert_to_openai_tool(self._given)["function"].get("parameters", {})
        )
        shown["properties"] = {n: part for n, part in shown.get("properties", {}).items() if n not in hidden}
        if "required" in shown:
            shown["required"] = [name for name in shown["required"] if name not in hidden]
        if not isinstance(self._given.args_schema, dict):
            is_open = self._model is not None and self._model.model_config.get("extra") == "allow"
            shown.setdefault("additionalProperties", is_open)
        return shown

    def _refuse_the_rest(self, function: Callable[..., Any]) -> None:
        if self._given.response_format != "content":
            raise self.cannot_keep(
                "returns an artifact beside its content",
                "Return one value, and name its sources with citations=.",
            )
        if extras := sorted((self._given.extras or {}).keys() - _HINTS):
            raise self.cannot_keep(f"has the extras {extras}", "Remove them.")
        for each in named_by(function):
            name = each.__name__ if issubclass(type(each), type | FunctionType) else None
            if name in _GRAPH_ONLY and each.__module__.startswith("langgraph."):
                raise self.cannot_keep(
                    f"uses LangGraph's {name}",
                    "Return a value and take what it needs from deps. For approval, list it in the gate's confirm.",
                )
        for name in self._runtimes:
            refuse_reads(self.name, function, name, _GIVEN)

    def validate(self, args: Mapping[str, Any]) -> object:
        return self._model.model_validate(dict(args)) if self._model else None

    def _call(self, /, *, _ctx: ToolContext = NO_TURN, **args: Any) -> Any:
        with self._their_errors():
            return _result(self._theirs.invoke(*self._input(args, _ctx)))

    async def _call_async(self, /, *, _ctx: ToolContext = NO_TURN, **args: Any) -> Any:
        with self._their_errors():
            return _result(await self._theirs.ainvoke(*self._input(args, _ctx)))

    def _input(self, args: dict[str, Any], ctx: ToolContext) -> tuple[Any, RunnableConfig]:
        config: RunnableConfig = {}
        if self._takes_config:  # LangChain copies it into the traces of a tool that has no use for it
            deps = ctx.deps if isinstance(ctx.deps, Mapping) else {"deps": ctx.deps}
            config = {"configurable": {"thread_id": ctx.conversation_id, **deps}}
        for name, kind in self._runtimes.items():
            absent = {part: Absent(f"ToolRuntime.{part}") for part in ("state", "store")}
            given = {"context": ctx.deps, "config": config, "tool_call_id": ctx.idempotency_key}
            args[name] = kind(**absent, **given, stream_writer=ctx.progress)
        if not self._takes_id:  # with an id, LangChain turns the result into text
            return args, config
        return {"type": "tool_call", "name": self.name, "args": args, "id": ctx.idempotency_key}, config

    @contextmanager
    def _their_errors(self) -> Iterator[None]:
        try:
            yield
        except ToolException as error:
            raise ToolError(_words(self._given.handle_tool_error, error) or str(error)) from error
        except ValidationError as error:  # the arguments were valid, so it may come from inside the function
            if words := _words(self._given.handle_validation_error, error):
                raise WordedFailure(words) from error
            raise


def _function_of(theirs: BaseTool) -> Callable[..., Any]:
    """The async one, if it has both."""
    own: Callable[..., Any] | None = getattr(theirs, "coroutine", None) or getattr(theirs, "func", None)
    has_async = type(theirs)._arun is not BaseTool._arun  # noqa: SLF001
    return own or (theirs._arun if has_async else theirs._run)  # noqa: SLF001


def _runtime_class(hint: Any) -> type | None:
    """LangGraph's `ToolRuntime`, which need not be installed for other tools."""
    kind = get_origin(hint) or hint
    if isinstance(kind, type) and any(each.__name__ == "ToolRuntime" for each in kind.__mro__):
        return kind
    return next(filter(None, map(_runtime_class, get_args(hint))), None)


def _is_marked(hint: Any, mark: type) -> bool:
    notes = getattr(hint, "__metadata__", ())
    return any(issubclass(note if isinstance(note, type) else type(note), mark) for note in notes)


def _words(handler: Any, error: Exception) -> str | None:
    if handler is None or isinstance(handler, bool):
        return None
    return str(handler(error) if callable(handler) else handler)


def _result(value: Any) -> Any:
    if isinstance(value, ToolMessage):
        if value.status == "error":
            raise WordedFailure(value.text)
        value = value.content
    items = value if isinstance(value, list) else [value]
    if any(isinstance(each, ToolOutputMixin) for each in items):
        raise OutcomeUnknown("The tool returned a command for a graph, and none is running. Return a value.")
    return [_attached(each) for each in value] if isinstance(value, list) else value


def _attached(block: Any) -> Any:
    """LangChain takes a file in its own block, in the one before version 1, and in those of the providers."""
    match block:
        case (
            {"type": "image" | "file" | "audio" | "video", "base64": str(data), "mime_type": str(media_type)}
            | {"source_type": "base64", "data": str(data), "mime_type": str(media_type)}
            | {"source": {"type": "base64", "data": str(data), "media_type": str(media_type)}}
        ):
            return attachment(data, media_type) or block
        case (
            {"type": "image_url", "image_url": {"url": str(url)} | str(url)}
            | {"type": "image", "url": str(url)}
            | {"type": "file", "file": {"file_data": str(url)}}
        ):
            return attachment(url) or block
    return block
