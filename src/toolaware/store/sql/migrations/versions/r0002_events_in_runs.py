"""A row of the audit may hold a run of events, and files are kept apart. No stored row changes."""

import sqlalchemy as sa
from alembic.operations import Operations

revision = "0002"
down_revision = "0001"


def upgrade(op: Operations) -> None:
    op.add_column("toolaware_audit_events", sa.Column("last_seq", sa.BigInteger))
    op.add_column(
        "toolaware_audit_events", sa.Column("run", sa.LargeBinary().with_variant(sa.Text(), "sqlite"))
    )
    op.add_column("toolaware_messages", sa.Column("file_bytes", sa.BigInteger))
    op.add_column("toolaware_messages", sa.Column("files", sa.Text))
