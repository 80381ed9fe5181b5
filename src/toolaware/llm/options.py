"""The keywords that tune a hosted model: their checks, and their values from the environment."""

import json
import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from toolaware._support.json_schema import Json
from toolaware.errors import ConfigError

_THE_TURNS_OWN = ("model", "messages", "input", "system", "instructions", "tools", "stream")


def checked_params(params: Any, source: str) -> Json:
    """A copy of `params` as plain JSON. `source` names them in an error, which never quotes a value."""
    try:
        copy = json.loads(json.dumps({} if params is None else params, allow_nan=False, default=_as_dict))
    except (TypeError, ValueError, RecursionError):
        copy = None
    if not isinstance(copy, dict):
        raise ConfigError(f'{source} takes an object of JSON values, such as {{"temperature": 0}}.')
    if taken := [name for name in _THE_TURNS_OWN if name in copy]:
        raise ConfigError(f"{source} cannot set {', '.join(taken)}, which each call fills in. Leave it out.")
    return copy


def checked_tokens(tokens: Any, source: str) -> int | None:
    if tokens is None or (type(tokens) is int and tokens > 0):
        return tokens
    raise ConfigError(f"{source} takes a whole number of tokens above 0.")


def checked_prompt_set(name: str | None, source: str) -> str | None:
    if name not in (None, "small"):
        raise ConfigError(f'{source} takes "small". Leave it unset for the usual templates.')
    return name


def checked_tool_calling(how: str | None, source: str) -> str | None:
    if how not in (None, "native", "schema"):
        raise ConfigError(
            f'{source} takes "native" or "schema". Unset, it is native where the model has that.'
        )
    return how


def checked_price(price: Any, source: str) -> tuple[float, float] | None:
    match price:
        case None:
            return None
        case (int() | float(), int() | float()) if all(0 <= rate < float("inf") for rate in price):
            return price[0], price[1]
    raise ConfigError(f"{source} takes US dollars per million tokens, as (input, output).")


def merged(body: Json, params: Json) -> Json:
    """`body` with `params` laid over it. An object in both keeps the fields of both."""
    return body | {
        key: merged(body[key], value)
        if isinstance(value, dict) and isinstance(body.get(key), dict)
        else value
        for key, value in params.items()
    }


def from_environment(spec: str) -> Json:
    """The keywords for the model that `spec` names."""
    source = "TOOL_AWARE_PARAMS"
    given = checked_params(_decoded(source), source)
    params = {key: value for key, value in given.items() if ":" not in key}
    for pattern, own in given.items():
        if ":" in pattern and fnmatchcase(spec, pattern):
            params = merged(params, checked_params(own, f"{pattern} in {source}"))
    return {
        "params": params,
        "max_tokens": checked_tokens(_decoded(name := "TOOL_AWARE_MAX_TOKENS"), name),
        "context_window": checked_tokens(_decoded(name := "TOOL_AWARE_CONTEXT_WINDOW"), name),
        "prompt_set": checked_prompt_set(_decoded(name := "TOOL_AWARE_PROMPT_SET"), name),
        "tool_calling": checked_tool_calling(_decoded(name := "TOOL_AWARE_TOOL_CALLING"), name),
    }


def _decoded(variable: str) -> Any:
    text = os.environ.get(variable, "").strip()
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text or None


def _as_dict(value: Any) -> Json:
    if not isinstance(value, Mapping):
        raise TypeError
    return dict(value)
