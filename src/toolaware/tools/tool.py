"""A tool: a name, a JSON Schema, and the function behind them."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Protocol, TypedDict, Unpack, overload, runtime_checkable

from toolaware._support.threads import Threads
from toolaware.errors import ConfigError
from toolaware.tools.binding import bound_among
from toolaware.tools.context import ToolContext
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
    """Something that a plan can call. It is a write unless `read_only`.

    `handler(**args)` may be sync or async. `bind` names arguments that code fills and no model sees.
    `open_world` says that the arguments leave your system, and `origin` names the server or API that they go
    to. `masks` maps a result field to the roles that may see it. `cache_for` keeps a read's result for its
    user. `display` and `citations` (a list, or a function of the result) come back with the result, and
    `verbatim` has code put it in the reply. `idempotent` lets a write run again after a crash. Users read its
    `title` in place of its name, and where they must approve a call, what `preview(args, ctx)` returns.

    `untrusted` names the fields of its result that outsiders write, as `masks` names fields, and so vouches for
    the rest. A model gets a handle for each. With `[]`, its errors are trusted too.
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
        return self._signature is not None and bool(self._signature.marked)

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
        hidden = (*self.bind, *self._context_parameters)
        return self._schema.tidy({name: value for name, value in args.items() if name not in hidden})

    def problems(self, args: Mapping[str, Any]) -> list[Problem]:
        """What is wrong with these arguments; nothing if they are valid."""
        if respelt := [name for name in bound_among(self.bind, args) if name not in self.bind]:
            return [Problem(f"{name}: the application sets this. Leave it out") for name in respelt]
        return self._schema.problems(args) or self.signature_problems(args)

    def signature_problems(self, args: Mapping[str, Any]) -> list[Problem]:
        """What the function's own types and validators find."""
        return self._signature.problems(args) if self._signature else []

    def keywords(self, args: Mapping[str, Any], context: ToolContext) -> dict[str, Any]:
        """The handler's keywords for valid arguments: typed, bound, and with the context."""
        return {
            **(self._signature.convert(args) if self._signature else args),
            **{name: fill(context) for name, fill in self.bind.items()},
            **dict.fromkeys(self._context_parameters, context),
        }


@runtime_checkable
class ToolSource(Protocol):
    """Tools that live elsewhere and may change, such as an MCP server's."""

    async def list_tools(self) -> Sequence[Tool]:
        """Called before each turn, on any loop: be quick, and return the same object until something changes."""
        ...

    async def aclose(self) -> None: ...


@overload
def tool(function: Callable[..., Any], /) -> Tool: ...
@overload
def tool(
    name: str | None = None,
    description: str | None = None,
    read_only: bool = False,
    **options: Unpack[ToolOptions],
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    name: Callable[..., Any] | str | None = None,
    description: str | None = None,
    read_only: bool = False,
    **options: Unpack[ToolOptions],
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a `Tool` from a typed function or method. Its signature is the schema and its docstring the text."""

    def build(function: Callable[..., Any]) -> Tool:
        if options.get("cache_for") and not read_only:
            raise ConfigError("cache_for is for reads: a cached write would not run. Add read_only=True.")
        of_class = isinstance(function, classmethod)
        if isinstance(function, classmethod | staticmethod):
            function = function.__func__
        signature = Signature(function, options.get("bind", {}), of_class)
        keywords: ToolOptions = {"output_schema": signature.output_schema, **options, "bind": signature.bind}
        keywords["untrusted"] = with_lost(
            with_marked(options.get("untrusted"), signature.output_schema), signature.marked
        )
        return Tool(
            name if isinstance(name, str) else signature.name,
            signature.description if description is None else description,
            signature.parameters,
            function,
            read_only,
            _signature=signature,
            **keywords,
        )

    return build if name is None or isinstance(name, str) else build(name)
