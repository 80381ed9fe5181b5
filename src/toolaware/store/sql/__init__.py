"""The store on SQLite and PostgreSQL."""

from toolaware.errors import needs_extra

with needs_extra("sql", "A database store"):
    from toolaware.store.sql.store import SQLStore

__all__ = ["SQLStore"]
