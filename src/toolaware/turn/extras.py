"""What phases put in `turn.extras`: pydantic models stay what they are, and all else becomes plain JSON."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from toolaware._support.json_values import MAX_DEPTH, normalise
from toolaware._support.logs import log
from toolaware.dto import outputs


def for_result(extras: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_with_models(extras, normalise(extras)[0], MAX_DEPTH)) if extras else {}


def _with_models(given: Any, plain: Any, depth: int) -> Any:
    if isinstance(given, BaseModel):
        with suppress(ValueError):  # a result must be able to travel as JSON
            given.model_dump_json()
            return given
    elif depth and isinstance(given, Mapping) and isinstance(plain, dict):
        return {key: _with_models(given.get(key), item, depth - 1) for key, item in plain.items()}
    elif depth and isinstance(given, list | tuple) and isinstance(plain, list) and len(given) == len(plain):
        return [_with_models(*pair, depth - 1) for pair in zip(given, plain, strict=True)]
    return plain


def classes(extras: Mapping[str, Any]) -> dict[str, str]:
    """The names by which `revived` finds the classes of those models that it would give back unchanged."""
    names = {}
    for key, value in extras.items():
        if isinstance(value, BaseModel):
            with suppress(Exception):  # it has no schema, or refuses its own JSON
                if _from_json(type(value), normalise(value)[0]) == value:
                    names[str(key)] = outputs.describe(type(value))[0]
            if str(key) not in names:
                log(logging.WARNING, "extra_stored_as_json", model=type(value).__name__)
    return names


def _from_json(model: type[BaseModel], value: Any) -> BaseModel:
    return model.model_validate_json(json.dumps(value), by_name=True)


def revived(extras: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, BaseModel]:
    """The stored values that can be models again."""
    models = {}
    for key, name in names.items():
        if isinstance(extras.get(key), dict) and (model := outputs.loaded(name)):
            with suppress(ValidationError):
                models[key] = _from_json(model, extras[key])
    return models
