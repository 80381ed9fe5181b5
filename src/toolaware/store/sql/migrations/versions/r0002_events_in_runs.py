"""A row of the audit may hold a run of events. Files and a journal's long lines are kept apart. No row changes."""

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
    key = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    turn = sa.ForeignKey("toolaware_journal.correlation_id", ondelete="CASCADE")
    op.create_table(
        "toolaware_journal_lines",
        sa.Column("correlation_id", key, turn, primary_key=True),
        sa.Column("digest", key, primary_key=True),
        sa.Column("line", sa.Text, nullable=False),
    )
