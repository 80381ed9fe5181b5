"""Trust by field: whether a result is as its tool declares, and the result with a handle for each untrusted field."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from toolaware._support.exact_json import loads_result
from toolaware._support.json_values import MAX_RESULT_CHARS, normalise
from toolaware.dto import ToolResult
from toolaware.tools.masks import Found, masked_names, replace_fields
from toolaware.tools.mcp.results import BESIDE
from toolaware.tools.tool import Tool
from toolaware.tools.untrusted import envelope
from toolaware.trust.arguments import fields_in, has_stray_key

HANDLE_START = "[untrusted text; to read it: read_result, step "

_EMPTY: tuple[Any, ...] = (None, "", [], {})
_PLAIN_KEY = re.compile(r"[\w@.-]{1,24}", re.ASCII)
_QUOTED_KEY = re.compile(r"""["']([^"'\\]{1,100})\\*["']\s*:""")


def is_as_declared(tool: Tool, value: Any, size: int) -> bool:
    if tool.has_marks and has_stray_key(value, tool.output_schema or {}):  # a subclass may mark its own
        return False
    return tool.untrusted is not None and fits(tool, value, size)


def are_blank(tool: Tool, value: Any) -> bool:
    """Whether its declared fields hold nothing."""
    return all(found.value in _EMPTY for found in _found(value, list(tool.untrusted or ())))


def fits(tool: Tool, value: Any, size: int) -> bool:
    """Whether all that outsiders wrote is sure to be in the declared fields. If not, the result is untrusted whole."""
    if not tool.untrusted or value in _EMPTY:
        return True
    if tool.verbatim:  # the reply would hold the fields
        return False
    if size >= MAX_RESULT_CHARS:  # they may have pushed others out
        return False
    if _has_prose(tool, value):
        return False
    schema, around = tool.output_schema or {}, envelope(tool.output_schema)
    answer = value
    if around and isinstance(value, dict):
        answer = {key: part for key, part in value.items() if key not in around}
        if all(part in _EMPTY for part in answer.values()):
            return True
    if schema and not _is_valid(value, schema):
        return False
    rest = replace_fields(answer, tool.untrusted, lambda _: None)
    if _quotes_a_field(rest, masked_names(tool.untrusted)):
        return False
    absent = {name for name in tool.untrusted if not _found(answer, [name])}
    if not absent or _found_nothing(answer):
        return True
    # A field may be absent because it now has another name.
    inside = list(fields_in(rest, schema))
    if not all(field.is_declared for field in inside if field.path):
        return False
    has_text = any(isinstance(field.value, str) for field in inside)
    return isinstance(value, dict | list) and not (absent.intersection(tool.unlisted_fields) and has_text)


def _has_prose(tool: Tool, value: Any) -> bool:
    """Whether a text or a file stands beside the data, as a server may send one. It may repeat any field."""
    if isinstance(value, dict):
        return BESIDE in value
    if tool.output_schema or not isinstance(value, list):
        return False
    return any(isinstance(part, str) or _is_a_file(part) for part in map(_decoded, value))


def _is_a_file(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("resource", "resource_link")


def _quotes_a_field(value: Any, names: set[str]) -> bool:
    """Whether a text holds one of these keys in JSON that cannot be read, as when it was cut."""
    texts = (part for part in _parts(value) if isinstance(part, str))
    return any(masked_names(_QUOTED_KEY.findall(text)) & names for text in texts)


def _found_nothing(value: Any) -> bool:
    """Whether it is like `{"issues": [], "total": 0}`: an empty list, no text, and only plain names."""
    has_empty_list = False
    for part in _parts(value):
        if isinstance(part, str) and part:
            return False
        if isinstance(part, dict) and not all(map(_PLAIN_KEY.fullmatch, part)):
            return False
        if isinstance(part, list) and part:
            return False
        has_empty_list = has_empty_list or part == []
    return has_empty_list


def _parts(value: Any) -> Iterator[Any]:
    """It and every value in it, also in JSON that the tool encoded."""
    pending = [value]
    while pending:
        yield (part := _decoded(pending.pop()))
        if isinstance(part, dict | list):
            pending += part.values() if isinstance(part, dict) else part


def _decoded(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return normalise(loads_result(value))[0]
    return value


def _is_valid(value: Any, schema: Any) -> bool:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    try:
        return Draft202012Validator(schema, registry=Registry()).is_valid(value)  # which fetches nothing
    except Exception:  # a server's schema can be broken in any way
        return False


def _found(value: Any, names: list[str]) -> list[Found]:
    found: list[Found] = []
    replace_fields(value, names, found.append)
    return found


def concealed(result: ToolResult) -> ToolResult:
    """As a model, a phase and a template get it. A handle is the same whatever its field holds."""
    if not result.untrusted_fields:
        return result
    value = replace_fields(
        result.result, result.untrusted_fields, lambda found: f'{HANDLE_START}"{result.handle}{found.place}"]'
    )
    return result.model_copy(update={"result": value, "citations": []})


def set_aside(result: ToolResult) -> dict[str, Found]:
    """Its untrusted fields, by the name that each one's handle gives."""
    return {result.handle + found.place: found for found in _found(result.result, result.untrusted_fields)}
