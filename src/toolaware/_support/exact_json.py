"""Decoding the JSON that a model or a server wrote: each value comes out as it was meant, or the text is refused."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from toolaware._support.json_values import MAX_INT_BITS

STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""

# A quote that is never closed takes the rest of the text, so that nothing is scanned twice.
_TOKEN = re.compile(rf"""({STRING})|["'].*|,(?=\s*+[\]}}])|\b(?:True|False|None)\b""", re.DOTALL)
_AS_JSON = {",": "", "True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|.)", re.DOTALL)
_REST_OF_A_NAME = re.compile(r"[a-z0-9_]")
# "C:\new\table" happens to be valid JSON, for a line break and a tab.
_DRIVE_PATH = re.compile(r"[C-Zc-e]:\\[bfnrt][a-z]")


def loads(text: str, repair: bool = False) -> Any:
    """The value of `text`. A `ValueError` tells its writer what to change.

    With `repair`, a last comma, a raw line break, and Python's quotes and constants are understood too.
    """
    for token in _TOKEN.finditer(text) if ":\\" in text else ():
        if _DRIVE_PATH.match(token[0], 1):
            raise single_backslash(token[0][1:])
    try:
        return _decode(text)
    except json.JSONDecodeError:
        if not repair:
            raise
    return _decode(_TOKEN.sub(_repaired, text))


def loads_result(text: str) -> Any:
    """The value of what a server sent, which cannot be asked for again. A number that no float holds stays text."""
    return json.loads(text, parse_float=_float_or_text)


def outline(text: str) -> Any:
    """The shape of `text`, even if `loads` refuses a value in it. The values are not to be used."""
    try:
        with suppress(json.JSONDecodeError):
            return json.loads(text)
        return json.loads(_TOKEN.sub(_repaired, _ESCAPE.sub("", text)))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _decode(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _repaired(token: re.Match[str]) -> str:
    if not token[1]:
        return _AS_JSON.get(token[0], token[0])
    quote, body = token[1][0], token[1][1:-1]
    has_raw_lines = "\n" in body

    def unescaped(escape: re.Match[str]) -> str:
        """Who broke JSON's rules may not have doubled a backslash either, so one that reads both ways is refused."""
        sign = escape[0][1:]
        if sign in (quote, "\\") or (sign == "/" and quote == '"'):
            return sign
        is_spacing = sign in "nrt" and not has_raw_lines and not _REST_OF_A_NAME.match(body, escape.end())
        if is_spacing or len(sign) > 1:
            return str(json.loads(f'"{escape[0]}"'))
        raise single_backslash(body[max(escape.start() - 10, 0) :])

    return json.dumps(_ESCAPE.sub(unescaped, body))


def single_backslash(near: str) -> ValueError:
    return ValueError(
        f"the backslash in `{near[:30]}` is unclear. Write strict JSON, "
        r"with \\ for each backslash that is meant, or \u000a for a line break and \u0009 for a tab"
    )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and repr(fields[key]) != repr(value):
            raise ValueError(f"{key[:50]!r} is given twice, with different values")
        fields[key] = value
    return fields


def _float_or_text(text: str) -> float | str:
    with suppress(ArithmeticError):  # an exponent past even Decimal's range
        if Decimal(repr(number := float(text))) == Decimal(text):
            return number
    return text


def _float(text: str) -> float:
    if isinstance(number := _float_or_text(text), str):
        raise _inexact(text)
    return number


def _int(text: str) -> int:
    if len(text) > MAX_INT_BITS or int(text).bit_length() >= MAX_INT_BITS:
        raise _inexact(text)
    return int(text)


def _inexact(text: str) -> ValueError:
    return ValueError(f"{text[:50]} cannot be kept exactly as a number. Write it as a string, or round it")


def _constant(text: str) -> None:
    raise ValueError(f"{text} is no JSON number")


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_float, parse_int=_int, parse_constant=_constant
)
