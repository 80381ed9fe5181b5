"""Tools from MCP servers. The SDK, in the `mcp` extra, is imported when a server is first needed."""

from toolaware.tools.mcp.auth import ClientCredentials, OAuth
from toolaware.tools.mcp.config import load_mcp_json
from toolaware.tools.mcp.server import MCPServer

__all__ = ["ClientCredentials", "MCPServer", "OAuth", "load_mcp_json"]
