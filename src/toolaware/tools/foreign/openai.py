"""A function's definition as OpenAI's APIs take it."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import BaseModel

from toolaware.errors import ConfigError

_READ = {"type", "name", "description", "parameters", "strict", "output_schema"}
_HINTS = {"defer_loading", "cache_control"}  # they change only what a request costs


def read_definition(definition: Any) -> dict[str, Any]:
    """The fields of a `Tool`, from the shape of Chat Completions, of Responses, or of a bare function."""
    if isinstance(definition, BaseModel):
        definition = definition.model_dump(exclude_none=True)
    if not isinstance(definition, Mapping):
        raise ConfigError(f"A {type(definition).__name__} is no OpenAI definition. Pass one of your `tools`.")
    if (kind := definition.get("type", "function")) != "function":
        raise ConfigError(
            f"An OpenAI tool of the type {kind!r} cannot be used. Pass one of the type 'function'."
        )
    inner = definition.get("function")
    fields = {**definition, **inner, "function": None} if isinstance(inner, Mapping) else definition
    fields = {key: value for key, value in fields.items() if value is not None}
    if "name" not in fields:
        raise ConfigError(
            "This OpenAI definition has no name. Pass {'type': 'function', 'function': {'name': ...}}."
        )
    if unknown := sorted(fields.keys() - _READ - _HINTS):
        raise ConfigError(
            f"The definition of {fields['name']!r} has {unknown}, which cannot be kept. Remove that."
        )
    parameters = fields.get("parameters", {})
    if fields.get("strict") and isinstance(parameters, Mapping):
        parameters = {"additionalProperties": False, **parameters}
    return {name: fields[name] for name in ("name", "description", "output_schema") if name in fields} | {
        "parameters": parameters
    }


def check_handler(
    name: str, handler: Callable[..., Any], arguments: Collection[str], filled: Collection[str]
) -> None:
    """Raise `ConfigError` unless the handler takes the arguments as keywords, and needs no other."""
    try:
        signature = inspect.signature(handler)
    except ValueError:  # some built-ins have no signature
        return
    try:
        signature.bind(**dict.fromkeys((*arguments, *filled)))
    except TypeError as error:
        raise ConfigError(
            f"The handler of {name!r} does not fit its definition: {error}. It is called as handler(**arguments). "
            "Fill any other parameter with bind=, or annotate it ToolContext."
        ) from None
