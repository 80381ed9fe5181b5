"""A database as tools."""

from toolaware.tools.sql.tool import Query, SQLTool

__all__ = ["Query", "SQLTool"]
