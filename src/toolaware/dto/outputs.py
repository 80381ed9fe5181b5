"""Naming the class of a typed answer, so that JSON and other processes can find it again."""

import json
import secrets
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from pydantic import BaseModel

from toolaware.dto.descriptions import WithDescriptions

_described: WeakKeyDictionary[type[BaseModel], tuple[str, dict[str, Any]]] = WeakKeyDictionary()
_named: WeakValueDictionary[str, type[BaseModel]] = WeakValueDictionary()
_latest: deque[type[BaseModel]] = deque(maxlen=1_000)  # one that was made for a turn must outlast its pause


def describe(model: type[BaseModel]) -> tuple[str, dict[str, Any]]:
    """Its name, as `module:class#digest of the schema#mark of this very class`, and its schema."""
    if model not in _described:
        schema = model.model_json_schema(schema_generator=WithDescriptions)
        digest = zlib.crc32(json.dumps(schema, sort_keys=True).encode())
        name = f"{model.__module__}:{model.__qualname__}#{digest:08x}#{secrets.token_hex(6)}"
        _described[model], _named[name] = (name, schema), model
        _latest.append(model)
    return _described[model]


def loaded(name: str) -> type[BaseModel] | None:
    """The class itself; else one of its name and schema that can stand for it; else its module's of that name."""
    if known := _named.get(name):
        return known
    path, digest, _ = f"{name}##".split("#", 2)
    module, _, own_name = path.partition(":")
    alike = [model for model in _subclasses(BaseModel) if model.__qualname__ == own_name]
    in_place = [model for model in alike if model.__module__ == module and _is_in_its_module(model)]
    for model in reversed([*alike, *in_place]):
        try:
            has_schema = describe(model)[0].split("#")[1] == digest
        except Exception:  # another library's class of that name, which has no schema
            continue
        # One that a function made may have validators that were made for another user.
        if has_schema and (
            _is_in_its_module(model) or "function-" not in str(model.__pydantic_core_schema__)
        ):
            return model
    return in_place[-1] if in_place else None


def _is_in_its_module(model: type[BaseModel]) -> bool:
    names, module = model.__qualname__.split("."), sys.modules.get(model.__module__)
    found: object = reduce(lambda outer, name: getattr(outer, name, None), names, module)
    return found is model


def _subclasses(base: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for model in base.__subclasses__():
        yield model
        yield from _subclasses(model)
