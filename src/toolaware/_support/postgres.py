"""`?schema=NAME` in a PostgreSQL URL. A pooler refuses or ignores a search path among the start-up options."""

import re
from typing import TYPE_CHECKING

from toolaware.errors import ConfigError

if TYPE_CHECKING:
    from sqlalchemy import URL

MAX_NAME_BYTES = 63  # PostgreSQL would cut a longer one in silence


def split_schema(url: "URL") -> tuple["URL", str | None]:
    """The URL as libpq takes it, and the schema."""
    schema = url.query.get("schema")
    if schema is None:
        return url, None
    if not (
        isinstance(schema, str) and re.fullmatch(r"[\w-]+", schema) and len(schema.encode()) <= MAX_NAME_BYTES
    ):
        raise ConfigError(
            f"schema= takes one name of letters, digits, _ and -, of at most {MAX_NAME_BYTES} bytes. "
            "Write it as postgresql://host/database?schema=chat."
        )
    return url.difference_update_query(["schema"]), schema


def search_path(schema: str) -> str:
    """The statement that chooses a schema from `split_schema`, until the transaction ends."""
    return f'SET LOCAL search_path = "{schema}"'
