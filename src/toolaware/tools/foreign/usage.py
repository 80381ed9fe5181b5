"""What a function uses of its library's context, so that a part which no turn of ours has is refused early.

Reading its code finds a direct use when the tool is registered. `Absent` catches the rest when it runs.
"""

import dis
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType
from typing import Any, NoReturn

from toolaware.errors import ConfigError
from toolaware.tools.signature import target_of

PASS_IT = "Pass what it needs in deps=."


class Absent:
    """Stands in a context for a part that there is none of. An empty one would be taken for the truth."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError(f"A tool used {self.__name}, which toolaware cannot provide. {PASS_IT}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # copying and serialising probe for hooks
            raise AttributeError(name)
        self._refuse()

    __bool__ = __call__ = __contains__ = __getitem__ = __iter__ = __len__ = __str__ = _refuse


def parameter_at(function: Callable[..., Any], position: int) -> str | None:
    names = list(inspect.signature(function).parameters)
    return names[position] if position < len(names) else None


def refuse_reads(
    tool: str, function: Callable[..., Any], parameter: str | None, given: Collection[str]
) -> None:
    """Raise `ConfigError` if the function reads an attribute of this parameter that is not among the `given`."""
    for code in _codes(function):
        if code is not _code_of(function) and parameter not in code.co_freevars:
            continue
        for first, then in pairwise(
            each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"
        ):
            loaded = first.argval[-1:] if isinstance(first.argval, tuple) else (first.argval,)
            is_it = ("LOAD_FAST" in first.opname or first.opname == "LOAD_DEREF") and loaded == (parameter,)
            if is_it and then.opname in ("LOAD_ATTR", "LOAD_METHOD") and then.argval not in given:
                raise ConfigError(
                    f"Tool {tool!r} reads `{parameter}.{then.argval}`, which toolaware cannot provide. {PASS_IT}"
                )


def named_by(function: Callable[..., Any]) -> list[Any]:
    """The objects outside it that its own code names."""
    target = target_of(function)
    outside = getattr(target, "__globals__", {})
    found = [outside[name] for code in _codes(function) for name in code.co_names if name in outside]
    for cell in getattr(target, "__closure__", None) or ():
        with suppress(ValueError):  # it is yet to be assigned
            found.append(cell.cell_contents)
    return found


def _code_of(function: Callable[..., Any]) -> CodeType | None:
    return getattr(target_of(function), "__code__", None)


def _codes(function: Callable[..., Any]) -> Iterator[CodeType]:
    """Its own, and those of the functions and comprehensions inside it."""
    pending: list[object] = [_code_of(function)]
    while pending:
        if isinstance(code := pending.pop(), CodeType):
            yield code
            pending += code.co_consts
