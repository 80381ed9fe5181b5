"""A function's parameters as a pydantic model, and as the JSON Schema that a model is shown."""

from collections.abc import Hashable, Sequence
from copy import deepcopy
from datetime import date, datetime
from functools import lru_cache
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.fields import FieldInfo

from toolaware._support.json_schema import Json, without_titles
from toolaware.dto.base import ATOMS, copied
from toolaware.dto.descriptions import WithDescriptions, text_of

_PLAIN_TYPES = (str, int, float, bool, NoneType, list, dict, date, datetime)


class Argument(NamedTuple):
    name: str
    hint: Any
    default: Any
    description: str | None


def model_of(arguments: Sequence[Argument], is_open: bool) -> type[BaseModel]:
    # Neutral field names keep a parameter such as `schema` or `_id` clear of pydantic's own.
    fields: dict[str, Any] = {f"p_{argument.name}": _field(*argument) for argument in arguments}
    config = ConfigDict(extra="allow" if is_open else "forbid")
    return create_model("Arguments", __config__=config, **fields)


def schema_of(model: type[BaseModel]) -> Json:
    return without_titles(model.model_json_schema(schema_generator=WithDescriptions))


def _field(name: str, hint: Any, default: Any, description: str | None) -> tuple[Any, Any]:
    description = text_of(hint) or description
    if description and not any(getattr(note, "description", None) for note in get_args(hint)):
        hint = Annotated[hint, Field(description=description)]
    if isinstance(default, FieldInfo):
        return Annotated[hint, default], Field(alias=name)
    if not _suits_pydantic(default):
        return hint, Field(default_factory=lambda: default, alias=name)
    return hint, Field(... if default is Parameter.empty else default, alias=name)


def _suits_pydantic(default: Any) -> bool:
    """It takes `...` for no default, and copies one that can change for each call."""
    if isinstance(default, Hashable):
        return default is not ...
    try:
        deepcopy(default)
    except Exception:
        return False
    return True


def is_plain(argument: Argument) -> bool:
    """Whether its schema follows from its type and default alone, and refers to no other."""
    return has_plain_type(argument.hint) and (
        argument.default is Parameter.empty or type(argument.default) in ATOMS
    )


def has_plain_type(hint: Any) -> bool:
    if (origin := get_origin(hint)) is Literal:
        return all(type(value) in ATOMS for value in get_args(hint))
    if origin in (Union, UnionType, list, dict):
        return all(map(has_plain_type, get_args(hint)))
    return hint in _PLAIN_TYPES


def plain_schema(arguments: Sequence[Argument], is_open: bool) -> Json:
    """The same as that of their model, which is most of what a tool costs to build, and can wait for a call."""
    properties = {}
    for name, hint, default, description in arguments:
        described = {"description": description} if description else {}
        properties[name] = dict(
            sorted((copied(_property(hint, default, repr((hint, default)))) | described).items())
        )
    required = [argument.name for argument in arguments if argument.default is Parameter.empty]
    needs = {"required": required} if required else {}
    return {"additionalProperties": is_open, "properties": properties, **needs, "type": "object"}


@lru_cache(maxsize=256)
def _property(hint: Any, default: Any, _spelling: str) -> Json:
    """The spelling tells apart what compares equal: 1 and True, or two orders of a union."""
    return dict(schema_of(model_of([Argument("value", hint, default, None)], False))["properties"]["value"])
