"""A server's resources, as two tools that only read."""

from typing import Any

from mcp import types

from toolaware.tools.mcp import results
from toolaware.tools.mcp.questions import Leg
from toolaware.tools.mcp.session import Session


def _list_of(*fields: str) -> dict[str, Any]:
    return {"type": "array", "items": {"properties": {field: {"type": "string"} for field in fields}}}


LIST = types.Tool(
    name="resources.list",
    description="List this server's documents and data: the URI of each resource, and templates for further URIs.",
    input_schema={"type": "object", "additionalProperties": False},
    output_schema={
        "type": "object",
        "properties": {
            "resources": _list_of("uri", "name", "description"),
            "templates": _list_of("uri_template", "name", "description"),
        },
    },
)
READ = types.Tool(
    name="resources.read",
    description="Read one of this server's documents or data, by a listed URI or a filled-in template.",
    input_schema={
        "type": "object",
        "properties": {"uri": {"type": "string"}},
        "required": ["uri"],
        "additionalProperties": False,
    },
    output_schema={"type": "object", "properties": {"contents": _list_of("uri", "mime_type", "text")}},
)


async def run(session: Session, tool: str, args: dict[str, Any], leg: Leg) -> types.CallToolResult:
    """What a tool of the server's own would have answered. Fails as `Session.call` does."""
    if tool == READ.name:
        found = {"contents": await session.read_resource(args["uri"], leg)}
    else:
        found = dict(zip(("resources", "templates"), await session.list_resources(), strict=True))
    value = {key: [results.described(item) for item in items] for key, items in found.items()}
    return types.CallToolResult(content=[], structured_content=value)
