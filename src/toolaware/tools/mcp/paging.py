"""A list that a server gives in pages."""

from collections.abc import Awaitable, Callable
from typing import Any

from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from toolaware.tools.mcp.failures import cause_of

MAX_PAGES = 1_000
MAX_ITEMS = 20_000


class Endless(Exception):
    """A list that is past the limits."""


def _is_refusal(error: MCPError) -> bool:
    """Whether the server itself answered with this error."""
    return not isinstance(error, ConnectionClosedError | SessionNotFoundError) and cause_of(error) is None


async def every_page(fetch: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    """Only an absent cursor ends a list, so "" is followed too.

    Some servers do mean the end by it. They then refuse it or start again, and neither adds anything.
    """
    pages: dict[str | None, list[Any]] = {}
    cursor, count = None, 0
    while cursor not in pages:
        if len(pages) >= MAX_PAGES or count > MAX_ITEMS:
            raise Endless(f"it lists over {MAX_ITEMS:,} {field.replace('_', ' ')} or {MAX_PAGES:,} pages")
        try:
            page = await fetch(cursor=cursor)
        except MCPError as error:
            if cursor == "" and _is_refusal(error):
                break
            raise
        items = getattr(page, field)
        if cursor == "" and items and items == pages[None]:
            break
        pages[cursor], cursor, count = items, page.next_cursor, count + len(items)
    return [item for items in pages.values() for item in items]


async def unless_unknown(listing: Awaitable[list[Any]]) -> list[Any]:
    """A server may have resources and no method for templates, or the reverse."""
    try:
        return await listing
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise
        return []
