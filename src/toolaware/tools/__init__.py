"""Tools, the registry, and the built-in sources."""

from toolaware.errors import OutcomeUnknown
from toolaware.tools.asking import NeedsUser
from toolaware.tools.context import ToolContext
from toolaware.tools.files import FileSystemTool
from toolaware.tools.http import HTTPTool, OpenAPITools
from toolaware.tools.mcp import ClientCredentials, MCPServer, OAuth, load_mcp_json
from toolaware.tools.registry import ToolRegistry
from toolaware.tools.shell import ShellTool
from toolaware.tools.sql import Query, SQLTool
from toolaware.tools.tool import Tool, ToolSource, tool

__all__ = [
    "ClientCredentials", "FileSystemTool", "HTTPTool", "MCPServer", "NeedsUser", "OAuth",
    "OpenAPITools", "OutcomeUnknown", "Query", "SQLTool", "ShellTool",
    "Tool", "ToolContext", "ToolRegistry", "ToolSource", "load_mcp_json", "tool",
]  # fmt: skip
