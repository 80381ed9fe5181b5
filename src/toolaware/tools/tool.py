"""A tool: a name, a JSON Schema, and the function behind them."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Protocol, TypedDict, Unpack, overload, runtime_checkable

from toolaware._support import threads
from toolaware._support.threads import Threads
from toolaware.errors import ConfigError
from toolaware.tools.binding import bound_among
from toolaware.tools.context import ToolContext
from toolaware.tools.foreign import adopt
from toolaware.tools.foreign.openai import check_handler, read_definition
from toolaware.tools.foreign.port import Foreign, Objection
from toolaware.tools.marks import with_lost
from toolaware.tools.schema import ArgumentSchema, Problem
from toolaware.tools.signature import Signature, context_parameters
from toolaware.tools.untrusted import unlisted, with_marked

Citations = Sequence[Any] | Callable[[Any], Iterable[Any]]
Preview = Callable[[dict[str, Any], ToolContext], Any]


class SharedOptions(TypedDict, total=False):
    """The keywords that every kind of tool and source takes. `Tool` describes them."""

    timeout: float | None
    bind: Mapping[str, Callable[[ToolContext], Any]]
    output_schema: Mapping[str, Any] | None
    open_world: bool
    masks: Mapping[str, Sequence[str]]
    cache_for: float | timedelta | None
    display: str | None
    citations: Citations
    verbatim: bool
    idempotent: bool


class ToolOptions(SharedOptions, total=False):
    """The keywords of a single tool."""

    title: str | None
    preview: Preview | None
    untrusted: Sequence[str] | None


@dataclass(frozen=True, eq=False)
class Tool:
    """Something that a model can call. It is a write unless `read_only`.

    Args:
        description: A model is shown its first 1,500 characters.
        parameters: The arguments' JSON Schema, of up to 64,000 bytes.
        handler: `handler(**args)`, sync or async.
        timeout: Seconds for each attempt. By default `Settings.tool_timeout`.
        bind: `{argument: fn(ctx)}`, for arguments that code fills and no model sees. A model's own value is
            dropped. `user_id` also covers `userId`, `user-id` and `X-User-Id`.
        output_schema: The result's shape, which a model is told.
        open_world: The arguments leave your system, so a read asks if it could carry data out.
        masks: `{field: roles}`. Anybody else gets `[hidden]` for that field of a result, at any depth and in any
            such spelling. `parent.field` narrows it.
        cache_for: Seconds for which this process reuses a read's result, for the same user, agent and bound
            values. The guards still run, and a write by that user empties it. Turns with no user are not cached.
        display: A format's name, which comes back with the result, for your front end.
        citations: `Citation`s that come back with the result, or a function of the result that gives them.
        verbatim: Code puts the result in the reply, after the model's text.
        idempotent: A write may run again after a crash, with the same `ctx.idempotency_key`.
        origin: The server or API that the arguments go to.
        title: What users read in place of its name.
        preview: `fn(args, ctx)`, sync or async, whose text stands before the arguments in a request for approval.
            It must change nothing, and gets placeholders for secrets. If it raises or takes over 5 s it is left
            out, and past 10,000 characters it is cut.
        untrusted: The fields of its result that outsiders write, named as in `masks`. It vouches for the rest;
            see `Untrusted`. With `[]`, its errors are trusted too.

    **Arguments.** Where the schema refuses a text and nothing is lost, it is read as the value that it spells, at
    any depth: `"50"`, `"true"`, `"null"`, or a list's JSON. `"007"`, `"1,000"` and `"yes"` are not. Text that the
    schema allows stays text, and null for an argument that cannot be null counts as not given. The value that was
    read is the one that is validated, shown and run. Invalid arguments go back to the model once, with the place
    and the form that is wanted.

    **Results** become JSON, cut at 1,000,000 characters or 32 levels.

    - Dataclasses, named tuples, database rows and pydantic, attrs, msgspec or protobuf objects give their fields.
      Cursors and pandas, Polars or Arrow tables give a record for each row. Two values under one name give a
      list.
    - A SQLAlchemy or Django object gives its columns, and the related rows that are already loaded.
    - A date gives ISO text, a duration seconds, bytes a note of their size, and a numbered enum `"PAID (=2)"`.
    - An object with its own `__str__` gives that text, or its public attributes if one of them is masked.
    - A generator or query set is read on the thread that made it. Work that is left undone, such as a coroutine
      or a SQL statement, fails a read and ends a write as `outcome_unknown`.
    - Any other object fails a read. A write has happened by then, so it succeeds, with a note in the object's
      place.
    - `"truncated": True` (or `isTruncated`, `text_truncated`) in an object keeps a write from referring to its
      lists and texts. A whole item, the whole object, an id, name, path or link, and a short label remain usable.

    **Failures.** A read gets three attempts after a timeout, a connection error, a 429, a 5xx or a `retryable`
    `ToolError`, with backoff from 0.2 s, and `Retry-After` if that ends in time. Code never retries a write. One
    that times out is `outcome_unknown`, and its turn writes nothing more. A blocking function is abandoned at its
    timeout; a write that ends later is audited as `tool_finished_late`.

    A write can be made again after a `ToolError`, `invalid_args`, or a reference with nothing to give. After one
    that began and failed in any other way, its tool is refused for the rest of the turn.

    **Finer points of arguments.** A `date` takes midnight with no zone or in UTC, and no other time. `multipleOf`
    goes by decimal digits, so 19.99 is a multiple of 0.01. A trailing comma and Python's quotes are understood. A
    key with two values goes back to the model, and so does a doubtful single backslash, as in a Windows path.

    **In a request for approval,** each argument is labelled with its field's title, or else its name in words. The
    preview and the arguments stand in a code block that they cannot leave, with invisible characters spelled out.
    """

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict, repr=False)
    handler: Callable[..., Any] = field(default=None, repr=False)  # type: ignore[assignment]
    read_only: bool = False
    _: KW_ONLY
    timeout: float | None = None
    bind: Mapping[str, Callable[[ToolContext], Any]] = field(default_factory=dict, repr=False)
    output_schema: Mapping[str, Any] | None = field(default=None, repr=False)
    open_world: bool = False
    masks: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False)
    cache_for: float | timedelta | None = None
    display: str | None = None
    citations: Citations = field(default=(), repr=False)
    verbatim: bool = False
    idempotent: bool = False
    origin: str | None = None
    title: str | None = None
    preview: Preview | None = field(default=None, repr=False)
    untrusted: Sequence[str] | None = None
    foreign: Foreign | None = field(default=None, repr=False)  # set by `tool()` for another library's tool
    _signature: Signature | None = field(default=None, repr=False)
    _schema: ArgumentSchema = field(init=False, repr=False)
    unlisted_fields: Sequence[str] = field(default=(), init=False, repr=False)  # untrusted, and in no schema

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip() or not self.name.isprintable():
            raise ConfigError(f"{self.name!r} is not a tool name. Use printable text such as 'mail.send'.")
        if not callable(self.handler):
            raise ConfigError(f"Tool {self.name!r} has nothing to run. Pass handler=a_function.")
        if inspect.isasyncgenfunction(self.handler):
            raise ConfigError(
                f"Tool {self.name!r} yields. Return its result; report steps with ctx.progress()."
            )
        if not isinstance(self.read_only, bool):
            raise ConfigError(f"Tool {self.name!r}: read_only is {self.read_only!r}. Pass True or False.")
        if self.timeout is not None and not self.timeout > 0:
            raise ConfigError(f"Tool {self.name!r}: timeout is {self.timeout}. Pass seconds above 0.")
        if not (isinstance(self.title, str | None) and (self.preview is None or callable(self.preview))):
            raise ConfigError(
                f"Tool {self.name!r}: title must be text, and preview a function of (args, ctx)."
            )
        for name, fill in self.bind.items():
            if not callable(fill):
                raise ConfigError(f"Tool {self.name!r}: bind[{name!r}] must be a function of the context.")
        schema = ArgumentSchema(self.name, self.parameters)
        object.__setattr__(self, "bind", {**self.bind, **bound_among(self.bind, schema.shown["properties"])})
        schema.hide(self.bind)
        object.__setattr__(self, "_schema", schema)
        if self.untrusted is not None:
            object.__setattr__(
                self, "unlisted_fields", unlisted(self.name, self.untrusted, self.output_schema)
            )
            object.__setattr__(self, "untrusted", list(self.untrusted))
        object.__setattr__(self, "parameters", schema.shown)
        object.__setattr__(self, "description", self.description or "")

    @classmethod
    def from_openai(
        cls,
        definition: Mapping[str, Any] | Any,
        handler: Callable[..., Any],
        *,
        read_only: bool = False,
        name: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> "Tool":
        """A tool from an entry of OpenAI's `tools`, in the shape of Chat Completions or of Responses.

        `handler(**arguments)` may be sync or async, and gets plain JSON values. Any other parameter of it must be
        in `bind`, be annotated `ToolContext`, or have a default. It is a write unless `read_only`.

        Arguments are checked against the schema before the handler runs, with or without `strict`, and a model
        gets to correct them. `strict` also refuses any key that the schema does not list. It is not sent to the
        provider. Any other type of tool, or a field that cannot be kept, is a `ConfigError`.
        """
        fields = read_definition(definition)
        fields.update(options, **({} if name is None else {"name": name}))
        made = cls(**fields, handler=handler, read_only=read_only)
        filled = (*made.bind, *context_parameters(handler))
        check_handler(made.name, handler, made.parameters["properties"], filled)
        return _without_cached_write(made)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, with no guard, as if it had never been decorated."""
        return self.handler(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool":
        if self._signature and self._signature.takes_class:
            instance = owner
        if isinstance(instance, type) and not self.is_method:
            raise ConfigError(f"Tool {self.name!r} is a class method. Name its first parameter `cls`.")
        if instance is None or not self.is_method:
            return self
        return replace(self, handler=self.handler.__get__(instance, owner))

    @property
    def is_method(self) -> bool:
        return self._signature is not None and self._signature.is_method

    @property
    def has_marks(self) -> bool:
        """Whether its return type marks anything as `Untrusted`."""
        if self.foreign:
            return bool(self.foreign.returns[1])
        return self._signature is not None and bool(self._signature.marked)

    @property
    def always_asks(self) -> bool:
        """Whether it is another library's tool that needs approval for every call."""
        return self.foreign is not None and self.foreign.always_asks

    @property
    def cache_seconds(self) -> float:
        """0 for a write, so that a source with both kinds of tool can take `cache_for`."""
        seconds = self.cache_for.total_seconds() if isinstance(self.cache_for, timedelta) else self.cache_for
        return (seconds or 0.0) if self.read_only else 0.0

    @cached_property
    def threads(self) -> Threads:
        """Each tool has its own, so that one that hangs starves no other."""
        return Threads()

    @cached_property
    def words_digest(self) -> int:
        """Of all that a model is told about it. It holds within this process only."""
        told = [self.description, self.parameters, self.output_schema]
        return hash(json.dumps(told, sort_keys=True, default=dict))

    @cached_property
    def is_async(self) -> bool:
        target = self.handler
        return inspect.iscoroutinefunction(target) or inspect.iscoroutinefunction(type(target).__call__)

    @cached_property
    def _context_parameters(self) -> tuple[str, ...]:
        return context_parameters(self.handler)

    @cached_property
    def parameter_names(self) -> frozenset[str]:
        """Those of its schema, or with none there, those of its handler."""
        with suppress(ValueError):  # some built-ins have no signature
            if not self.parameters["properties"]:
                return frozenset(inspect.signature(self.handler).parameters)
        return frozenset(self.parameters["properties"])

    def signature_title(self, argument: str) -> str | None:
        """The title that the function gives a parameter. No model is sent it."""
        return self._signature.titles.get(argument) if self._signature else None

    def label(self, argument: str) -> str | None:
        """An argument's title, if somebody gave it one."""
        part = self.parameters["properties"].get(argument)
        title = self.signature_title(argument) or (part.get("title") if isinstance(part, dict) else None)
        is_generated = title == argument.replace("_", " ").title()
        return str(title) if title and not is_generated else None

    def tidy(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """A model's arguments less those that code fills, with harmless slips of encoding undone."""
        hidden = (*self.bind, *self._context_parameters, *(self.foreign.takes_bound if self.foreign else ()))
        return self._schema.tidy({name: value for name, value in args.items() if name not in hidden})

    def problems(self, args: Mapping[str, Any]) -> list[Problem]:
        """What is wrong with these arguments; nothing if they are valid."""
        if respelt := [name for name in bound_among(self.bind, args) if name not in self.bind]:
            return [Problem(f"{name}: the application sets this. Leave it out") for name in respelt]
        return self._schema.problems(args) or self.signature_problems(args)

    def signature_problems(self, args: Mapping[str, Any]) -> list[Problem]:
        """What the function's own types and validators find."""
        if self.foreign:
            return self.foreign.problems(args, self.bind)
        return self._signature.problems(args) if self._signature else []

    async def objection(self, args: Mapping[str, Any], context: ToolContext) -> Objection | None:
        """What another library's tool says of a call before it runs, with its bound arguments. It may raise."""
        objection = None
        if self.foreign and self.foreign.may_object:
            bound = {name: await threads.call(fill, context) for name, fill in self.bind.items()}
            objection = await self.foreign.objection({**args, **bound}, context)
        return Objection() if objection is None and self.always_asks else objection

    def keywords(self, args: Mapping[str, Any], context: ToolContext) -> dict[str, Any]:
        """The handler's keywords for valid arguments: typed, bound, and with the context."""
        return {
            **(self._signature.convert(args) if self._signature else args),
            **{name: fill(context) for name, fill in self.bind.items()},
            **dict.fromkeys(self._context_parameters, context),
        }


class OthersTool(Protocol):
    """A tool of pydantic-ai, openai-agents or LangChain. `tool` says what is kept of it."""

    name: str


@runtime_checkable
class ToolSource(Protocol):
    """Tools that live elsewhere and may change, such as an MCP server's."""

    async def list_tools(self) -> Sequence[Tool]:
        """Called before each turn, on any loop: be quick, and return the same object until something changes."""
        ...

    async def aclose(self) -> None: ...


@overload
def tool(
    function: str | None = None,
    /,
    description: str | None = None,
    read_only: bool | None = None,
    *,
    name: str | None = None,
    **options: Unpack[ToolOptions],
) -> Callable[[Any], Tool]: ...
@overload
def tool(
    function: Callable[..., Any] | OthersTool,
    /,
    description: str | None = None,
    read_only: bool | None = None,
    *,
    name: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool: ...
def tool(
    function: Any = None,
    /,
    description: str | None = None,
    read_only: bool | None = None,
    *,
    name: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool | Callable[[Any], Tool]:
    """Make a `Tool` from a typed function, which stays callable. `options` are the keywords of `Tool`.

    The function may be sync or async, a method, a class method or a partial. Its parameters may be JSON types,
    dates, enums, dataclasses, typed dicts and pydantic models, and its return type is the output schema. A
    default that JSON cannot hold applies without being shown.

    The description is the whole docstring, less its entries for parameters, in Google, NumPy, Sphinx or Epydoc
    style. Describe a parameter there, in a `Field`, or as `Annotated[str, "Family name"]`.

    A key that a class does not read goes back to the model, unless the class sets `extra="allow"` or `"ignore"`.
    In a union, that class is the member that pydantic chooses, even if another would take the key.
    In a union of a class and a plain `dict`, pydantic may choose the class and drop such keys.

    It also adds our options to another library's tool, as in `tool(their_tool, read_only=True)`. Without
    options, such a tool can stand in `tools=` as it is, and so can a `FunctionToolset`, a `BaseToolkit`, or a bare
    function that takes that library's context. It is a write unless `read_only`, or pydantic-ai's `annotations`,
    say otherwise. Its name, description, schema and timeout are kept, and our options go before its own.

    | | pydantic-ai | openai-agents | LangChain |
    |---|---|---|---|
    | `deps` are | `ctx.deps` | `ctx.context` | `runtime.context`, and `config["configurable"]` |
    | asks a person | `requires_approval`, `ApprovalRequired` | `needs_approval` | |
    | hides it for a turn | `prepare` that gives `None` | `is_enabled` | |
    | is a `ToolError` | `ModelRetry`, within `max_retries` | an input guardrail's rejection | `ToolException` |
    | fails in its own words | `ToolFailed` | `failure_error_function` | a `ToolMessage` that is an error |
    | also kept | `args_validator` | output guardrails | callbacks; `return_direct`, as `verbatim` |

    No waiver of the gate lifts a tool's own request for approval. A write that fails in its own words is not
    made again in that turn. A guardrail's tripwire fails the call, not the turn. If `prepare` or `is_enabled`
    raises, the tool is hidden. openai-agents runs a sync function on asyncio's threads, so `inline_tools` and
    `thread_cleanup` do not reach it. `deps` that are no mapping stand under `config["configurable"]["deps"]`.
    A context's `usage` starts at zero, and is not added to the turn's.

    An image or a PDF that it returns in that library's form becomes an `Attachment`. One that is given only by an
    address is not fetched, and the model gets the address.

    These are a `ConfigError` when the tool is registered:

    - reading a part of the context that belongs to the other loop, such as `ctx.messages` or `runtime.state`.
      If only a function that the tool calls does so, that call fails;
    - an `InjectedToolArg`, `InjectedState` or `InjectedStore` that has no default, unless `bind` fills it;
    - pydantic-ai's `CallDeferred`, `ui_visibility`, a toolset's instructions, and `sequential` on a read.
      A `prepare` that changes the definition is one in the first turn where it does;
    - openai-agents' hosted tools, agents and MCP tools, `custom_data_extractor` and `timeout_error_function`;
    - LangChain's artifacts and `extras`, and LangGraph's `Command` and `interrupt`.

    Hints for the other library's requests have no effect: `strict`, `defer_loading`, `cache_control`, `durable`,
    `tool_kind` and a tool's `metadata`. A `ToolReturn`'s `metadata` and `tools` are left out, with a warning.
    """
    if isinstance(function, str):
        function, name = None, function

    def build(function: Any) -> Tool:
        found = adopt(function)
        if found is None:
            made = _from_function(function, name, description, read_only or False, options)
        elif len(found) == 1:
            made = from_foreign(found[0], name, description, read_only, options)
        else:
            raise ConfigError(f"This {type(function).__name__} has {len(found)} tools. Call tool() on each.")
        return _without_cached_write(made)

    return build if function is None else build(function)


def _from_function(
    function: Any, name: str | None, description: str | None, read_only: bool, options: ToolOptions
) -> Tool:
    of_class = isinstance(function, classmethod)
    if isinstance(function, classmethod | staticmethod):
        function = function.__func__
    if not callable(function):
        raise ConfigError(f"A {type(function).__name__} is not a tool. Pass tool() a function.")
    signature = Signature(function, options.get("bind", {}), of_class)
    keywords = _with_result({**options, "bind": signature.bind}, signature.output_schema, signature.marked)
    return Tool(
        signature.name if name is None else name,
        signature.description if description is None else description,
        signature.parameters,
        function,
        read_only,
        _signature=signature,
        **keywords,
    )


def from_foreign(
    theirs: Foreign,
    name: str | None = None,
    description: str | None = None,
    read_only: bool | None = None,
    options: Mapping[str, Any] | None = None,
) -> Tool:
    options, read_only = (
        theirs.options | dict(options or {}),
        theirs.read_only if read_only is None else read_only,
    )
    theirs.check_options(options.get("bind", {}), read_only)
    return Tool(
        theirs.name if name is None else name,
        theirs.description if description is None else description,
        theirs.parameters,
        theirs.handler,
        read_only,
        foreign=theirs,
        **_with_result(options, *theirs.returns),
    )


def _with_result(
    options: Mapping[str, Any], schema: Mapping[str, Any] | None, marked: set[str]
) -> dict[str, Any]:
    """The options, and what a return type adds to them."""
    untrusted = with_lost(with_marked(options.get("untrusted"), schema), marked)
    return {"output_schema": schema, **options, "untrusted": untrusted}


def _without_cached_write(made: Tool) -> Tool:
    if made.cache_for and not made.read_only:
        raise ConfigError("cache_for is for reads: a cached write would not run. Add read_only=True.")
    return made
