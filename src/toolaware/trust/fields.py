"""Trust by field: whether a result is as its tool declares, and the result with a handle for each untrusted field."""

from typing import Any

from toolaware._support.json_values import MAX_RESULT_CHARS
from toolaware.dto import ToolResult
from toolaware.tools.masks import Found, replace_fields
from toolaware.tools.mcp.results import BESIDE
from toolaware.tools.tool import Tool
from toolaware.trust.arguments import fields_in

HANDLE_START = "[untrusted text; to read it: read_result, step "


def fits(tool: Tool, value: Any, size: int) -> bool:
    """Whether all that outsiders wrote is sure to be in the declared fields. If not, the result is untrusted whole."""
    if not tool.untrusted or value in (None, "", [], {}):
        return True
    if (
        tool.verbatim or size >= MAX_RESULT_CHARS
    ):  # the reply would hold the fields; or they pushed others out
        return False
    if isinstance(value, dict) and BESIDE in value:  # a server's prose, which may repeat any field
        return False
    if tool.output_schema and not _is_valid(value, tool.output_schema):
        return False
    absent = {name for name in tool.untrusted if not _found(value, [name])}
    if not absent:
        return True
    # A field may be absent because it now has another name.
    inside = list(fields_in(replace_fields(value, tool.untrusted, lambda _: None), tool.output_schema or {}))
    if not all(field.is_declared for field in inside if field.path):
        return False
    has_text = any(isinstance(field.value, str) for field in inside if field.path != ("columns",))
    return isinstance(value, dict | list) and not (absent.intersection(tool.unlisted_fields) and has_text)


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
