"""What a typed function says of itself: its schema, its text, and how JSON becomes its arguments."""

import inspect
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, get_args, get_type_hints

from pydantic import (
    BaseModel,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
)

from toolaware._support.json_schema import location, without_titles
from toolaware.dto.base import copied
from toolaware.dto.descriptions import WithDescriptions
from toolaware.errors import ConfigError
from toolaware.tools.arguments import Argument, has_plain_type, is_plain, model_of, plain_schema, schema_of
from toolaware.tools.binding import Fill, bound_among
from toolaware.tools.closed_schema import Closed
from toolaware.tools.context import ToolContext
from toolaware.tools.docstring import read_docstring
from toolaware.tools.marks import marked_names
from toolaware.tools.schema import ArgumentSchema, Problem

_A_CLASS = re.compile(r"\W*(?:typing\.)?[Tt]ype\b")


class Signature:
    def __init__(
        self, function: Callable[..., Any], bind: Mapping[str, Fill], of_class: bool = False
    ) -> None:
        target = target_of(function)
        self.name: str = getattr(target, "__name__", type(function).__name__).replace(
            "__call__", type(function).__name__
        )
        parameters = dict(inspect.signature(function).parameters)
        self.description, described = read_docstring(inspect.getdoc(target) or "", parameters)
        first = next(iter(parameters), "")
        self.takes_class = of_class or (first == "cls" and _may_be_a_class(parameters[first]))
        self.is_method = self.takes_class or first == "self"
        self._check_bound(bind, parameters)
        self.bind = {**bind, **bound_among(bind, parameters)}
        fixed = function.keywords if isinstance(function, partial) else ()
        hidden = {first if self.is_method else "self", *self.bind, *fixed, *context_parameters(function)}
        self._is_open = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self.titles: dict[str, str] = {}
        try:
            self._arguments = [
                Argument(name, self._hint(target, parameter), parameter.default, described.get(name))
                for name, parameter in parameters.items()
                if name not in hidden and parameter.kind is not parameter.VAR_KEYWORD
            ]
            if all(map(is_plain, self._arguments)):
                self.parameters = plain_schema(self._arguments, self._is_open)
            else:
                self.parameters = schema_of(self._model)
                self.titles = {
                    f.alias: f.title for f in self._model.model_fields.values() if f.alias and f.title
                }
        except (PydanticUserError, NameError) as error:
            raise ConfigError(
                f"The parameters of {self.name}() have no JSON Schema: {str(error).splitlines()[0]} "
                "Use JSON types, dates, enums or pydantic models defined at module level, "
                "and fill anything else with bind= or a ToolContext."
            ) from None
        self.output_schema, self.marked = returned_by(function)

    def _check_bound(self, bound: Collection[str], parameters: Mapping[str, inspect.Parameter]) -> None:
        unknown = sorted(set(bound) - set(parameters))
        if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            raise ConfigError(f"bind names {unknown}, but {self.name}() takes only {list(parameters)}.")

    def _hint(self, target: Any, parameter: inspect.Parameter) -> Any:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            raise ConfigError(
                f"{self.name}() takes `{parameter}` by position. A tool's arguments need names."
            )
        return _resolve(target, parameter.annotation)

    @cached_property
    def _model(self) -> type[BaseModel]:
        return model_of(self._arguments, self._is_open)

    def convert(self, args: Mapping[str, Any]) -> dict[str, Any]:
        model = self._model.model_validate_json(json.dumps(args))
        typed = {name.removeprefix("p_"): getattr(model, name) for name in self._model.model_fields}
        return {**(model.model_extra or {}), **typed}

    def problems(self, args: Mapping[str, Any]) -> list[Problem]:
        """What the schema allows and the types refuse or would drop: a model's validators, a misnamed key."""
        if self._closed and (unread := self._closed.problems(args)):
            return unread
        try:
            self.convert(args)
        except ValidationError as error:
            return [Problem(f"{location(e['loc'])}: {e['msg']}", e["input"]) for e in error.errors()]
        except Exception as error:
            return [Problem(f"checking the arguments raised {type(error).__name__}")]
        return []

    @cached_property
    def _closed(self) -> ArgumentSchema | None:
        if "$defs" not in self.parameters:
            return None
        closed = Closed(whole := self._model.__pydantic_core_schema__)
        return ArgumentSchema(self.name, without_titles(closed.generate(whole)), None, closed.formats)


def _may_be_a_class(parameter: inspect.Parameter) -> bool:
    return parameter.annotation in (parameter.empty, type) or bool(_A_CLASS.match(str(parameter.annotation)))


def context_parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    """The parameters annotated `ToolContext`, also as a string or as optional."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # some built-ins have no signature
        return ()
    return tuple(name for name, parameter in parameters.items() if _is_context(parameter.annotation))


def _is_context(hint: Any) -> bool:
    if isinstance(hint, str):
        return "ToolContext" in hint
    return hint is ToolContext or ToolContext in get_args(hint)


def target_of(function: Callable[..., Any]) -> Any:
    while isinstance(function, partial):
        function = function.func
    return inspect.unwrap(function) if hasattr(function, "__name__") else type(function).__call__


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Its parameters' annotations as types, less any that cannot be resolved."""
    target, hints = target_of(function), {}
    for name, parameter in inspect.signature(function).parameters.items():
        with suppress(Exception):  # an annotation in quotes can be any text
            hints[name] = _resolve(target, parameter.annotation)
    return hints


def returned_by(function: Callable[..., Any]) -> tuple[dict[str, Any] | None, set[str]]:
    """The schema of its return type, and the names that this marks as `Untrusted`."""
    target = target_of(function)
    try:
        hint = _resolve(target, inspect.signature(target).return_annotation)
    except NameError:
        return None, set()
    schema, marked = _returned(hint) if isinstance(hint, type) else _returned.__wrapped__(hint)
    return copied(schema), {*marked}


def _resolve(target: Any, annotation: Any) -> Any:
    """One annotation as a type. Each is resolved alone, so that a hidden one need not be importable."""
    if annotation is inspect.Parameter.empty:
        return Any
    if has_plain_type(annotation):
        return annotation
    holder = type("Holder", (), {"__annotations__": {"hint": annotation}})
    return get_type_hints(holder, getattr(target, "__globals__", {}), {}, include_extras=True)["hint"]


@lru_cache(maxsize=256)
def _returned(hint: Any) -> tuple[dict[str, Any] | None, set[str]]:
    """Many tools return the same class, and its schema is a third of what a tool costs to build."""
    schema, marked = None, set[str]()
    with suppress(NameError):
        marked = marked_names(hint)
    with suppress(PydanticUserError, NameError):  # the result is still usable; only its shape is unknown
        schema = TypeAdapter(hint).json_schema(mode="serialization", schema_generator=WithDescriptions)
    return without_titles(schema or {}) or None, marked
