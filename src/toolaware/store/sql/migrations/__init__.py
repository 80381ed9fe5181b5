"""Brings a database up to this release's tables.

There is no `env.py`, and a revision's `upgrade` is handed its `op`: Alembic's own `op` and `context` are
globals, which the host's migrations or a second store may be using at the same moment.
"""

from pathlib import Path

import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory

from toolaware.errors import ConfigError

VERSION_TABLE = "toolaware_alembic_version"
_ADVISORY_LOCK = int.from_bytes(b"toolawar")


def is_current(connection: sa.Connection) -> bool:
    """Takes no lock, so that a process can start and read while another writes."""
    return _context(connection).get_current_revision() == _scripts().get_current_head()


def _context(connection: sa.Connection) -> MigrationContext:
    return MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})


def _scripts() -> ScriptDirectory:
    return ScriptDirectory(str(Path(__file__).parent))


def migrate(connection: sa.Connection, schema: str | None = None) -> None:
    """Apply what is missing, inside the caller's write transaction. Other processes wait for it."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
        # IF NOT EXISTS would ask for the right to create one even where it does.
        # From the catalogue: `current_schema()` may still answer as it did before the wait for the lock.
        if schema and not sa.inspect(connection).has_schema(schema):
            connection.execute(sa.schema.CreateSchema(schema))
    scripts, context = _scripts(), _context(connection)
    current = context.get_current_revision()
    if current is not None and current not in {script.revision for script in scripts.walk_revisions()}:
        raise ConfigError(
            f"The store's tables are at revision {current}, from a newer release of toolaware; this one "
            f"knows up to {scripts.get_current_head()}. Upgrade toolaware, or use another database."
        )
    if missing := list(scripts.iterate_revisions("head", current)):
        for script in reversed(missing):
            script.module.upgrade(Operations(context))
        context.stamp(scripts, "head")
