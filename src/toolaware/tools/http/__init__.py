"""HTTP APIs as tools: one endpoint, or a whole OpenAPI document."""

from toolaware.tools.http.openapi import OpenAPITools
from toolaware.tools.http.tool import HTTPTool

__all__ = ["HTTPTool", "OpenAPITools"]
