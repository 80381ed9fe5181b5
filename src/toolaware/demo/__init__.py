"""The demo: a calendar file behind an MCP server. It needs the `demo` extra."""
