"""Naming the class of a typed answer, so that JSON and other processes can find it again."""

import json
import zlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from pydantic import BaseModel

_described: WeakKeyDictionary[type[BaseModel], tuple[str, dict[str, Any]]] = WeakKeyDictionary()
_named: WeakValueDictionary[str, type[BaseModel]] = WeakValueDictionary()


def describe(model: type[BaseModel]) -> tuple[str, dict[str, Any]]:
    """Its name, as `module:class#digest of the schema`, and its schema."""
    if model not in _described:
        schema = model.model_json_schema()
        digest = zlib.crc32(json.dumps(schema, sort_keys=True).encode())
        _described[model] = f"{model.__module__}:{model.__qualname__}#{digest:08x}", schema
    _named[_described[model][0]] = model
    return _described[model]


def loaded(name: str) -> type[BaseModel] | None:
    """The class of this process that has the schema, in whichever module; else its successor under that name."""
    if known := _named.get(name):
        return known
    path, _, digest = name.partition("#")
    module, _, own_name = path.partition(":")
    alike = [model for model in _subclasses(BaseModel) if model.__qualname__ == own_name]
    in_place = [model for model in alike if model.__module__ == module]
    for model in reversed([*alike, *in_place]):
        try:
            if describe(model)[0].endswith(digest):
                return model
        except Exception:  # another library's class of that name, which has no schema
            continue
    return in_place[-1] if in_place else None


def _subclasses(base: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for model in base.__subclasses__():
        yield model
        yield from _subclasses(model)
