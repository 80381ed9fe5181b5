"""Other libraries' tools, taken as they are. A library is imported only once one of its objects is passed."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, get_args, get_origin

from toolaware.errors import ConfigError
from toolaware.tools.foreign.port import Foreign
from toolaware.tools.foreign.usage import named_by, parameter_at
from toolaware.tools.signature import context_parameters, hints_of

# By package: its adapter, and the classes by which a bare function shows that it was written for that library.
_ADAPTERS = {"pydantic_ai": "pydantic_ai", "agents": "openai_agents", "langchain_core": "langchain"}
_SIGNS = {
    "pydantic_ai": {
        "RunContext",
        "ModelRetry",
        "ToolFailed",
        "ApprovalRequired",
        "CallDeferred",
        "ToolReturn",
    },
    "agents": {"RunContextWrapper"},
    "langchain_core": {"RunnableConfig", "InjectedToolArg", "_DirectlyInjectedToolArg", "ToolException"},
}


def adopt(item: object) -> list[Foreign] | None:
    """The tools in another library's tool, set of tools or bare function. `None` if it is none of those."""
    if (package := _package_of(item)) is None:
        return None
    if inspect.isfunction(item) and _lacks_self(item):
        raise ConfigError(f"{item.__name__}() is a method with no `self`. Take it from an instance.")
    adapter = import_module(f"{__name__}.{_ADAPTERS[package]}")
    found: list[Foreign] | None = adapter.adopt(item)
    if found is None:
        raise ConfigError(
            f"A {type(item).__name__} of {package} cannot be used as a tool here. Pass that library's function "
            "tools, or for an MCP server toolaware.tools.MCPServer."
        )
    return found


def _package_of(item: object) -> str | None:
    if not (loaded := [package for package in _ADAPTERS if package in sys.modules]):
        return None
    for package, _ in _ancestors(type(item)):
        # A program may have a package `agents` of its own.
        if package in loaded and (package != "agents" or hasattr(sys.modules[package], "FunctionTool")):
            return package
    if not callable(item):
        return None
    signs = (each for kind in _classes_of(item) for each in _ancestors(kind))
    return next((package for package, name in signs if name in _SIGNS.get(package, ())), None)


def _ancestors(kind: type) -> list[tuple[str, str]]:
    return [(each.__module__.partition(".")[0], each.__name__) for each in kind.__mro__]


def _classes_of(function: Callable[..., Any]) -> Iterator[type]:
    """Those in its parameters' annotations, and then those that its code names."""
    with suppress(ValueError):  # some built-ins have no signature
        yield from _classes_in(hints_of(function).values())
        if not (context_parameters(function) or _lacks_self(function)):  # those were written for us
            yield from (each for each in named_by(function) if issubclass(type(each), type))


def _lacks_self(function: Callable[..., Any]) -> bool:
    return parameter_at(function, 0) in ("self", "cls")


def _classes_in(hints: Iterable[Any]) -> Iterator[type]:
    for hint in hints:
        kind = get_origin(hint) or hint
        yield kind if isinstance(kind, type) else type(kind)
        yield from _classes_in(get_args(hint))
