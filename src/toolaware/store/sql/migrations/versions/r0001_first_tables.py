"""The audit, the journal and conversations."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

revision = "0001"
down_revision = None

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
TIME = sa.Text().with_variant(sa.DateTime(timezone=True), "postgresql")
COUNT = sa.BigInteger()


def upgrade(op: Operations) -> None:
    def create(table: str, key: list[str], *, optional: str = "", parent: str = "", **columns: Any) -> None:
        op.create_table(
            f"toolaware_{table}",
            *(sa.Column(name, kind, nullable=name in optional.split()) for name, kind in columns.items()),
            sa.PrimaryKeyConstraint(*key),
            *(
                [sa.ForeignKeyConstraint(key[:1], [f"toolaware_{parent}"], ondelete="CASCADE")]
                if parent
                else []
            ),
        )

    def index(table: str, by: str, *columns: str, unique: bool = False) -> None:
        op.create_index(f"toolaware_{table}_by_{by}", f"toolaware_{table}", columns, unique=unique)

    totals: dict[str, Any] = {
        "calls": COUNT,
        "input_tokens": COUNT,
        "output_tokens": COUNT,
        "cost_usd": sa.Double,
    }
    # fmt: off
    create(
        "audit_events", ["correlation_id", "seq"], optional="phase",
        correlation_id=TEXT, seq=COUNT, at=TIME, user_id=TEXT, kind=TEXT, phase=TEXT, version=sa.Integer,
        data=sa.Text,
    )
    create(
        "audit_turns", ["correlation_id"], optional="conversation_id",
        correlation_id=TEXT, started_at=TIME, user_id=TEXT, conversation_id=TEXT, status=TEXT, **totals,
        body=sa.Text,
    )
    create(
        "audit_usage", ["correlation_id", "lookup"], parent="audit_turns.correlation_id",
        correlation_id=TEXT, lookup=TEXT, kind=TEXT, name=TEXT, started_at=TIME, **totals,
    )
    create(
        "journal", ["correlation_id"], optional="status conversation_id owner journal result answers",
        correlation_id=TEXT, user_id=TEXT, fingerprint=TEXT, version=COUNT, state=TEXT, status=TEXT,
        conversation_id=TEXT, submitted=sa.Boolean, cancel_requested=sa.Boolean, owner=TEXT,
        lease_until=sa.Double, expires_at=sa.Double, claims=sa.Text, journal=sa.Text, result=sa.Text,
        answers=TEXT,
    )
    create(
        "feed", ["correlation_id", "seq"], parent="journal.correlation_id",
        correlation_id=TEXT, seq=COUNT, item=sa.Text,
    )
    create(
        "conversations", ["id"], optional="model last_turn",
        id=TEXT, user_id=TEXT, created_at=TIME, updated_at=TIME, model=TEXT, summary=TEXT, summary_seq=COUNT,
        summary_untrusted=sa.Boolean, last_turn=TEXT,
    )
    create(
        "messages", ["conversation_id", "seq"], parent="conversations.id",
        conversation_id=TEXT, seq=COUNT, id=TEXT, body=sa.Text,
    )
    # fmt: on
    index("audit_turns", "time", "started_at", "correlation_id")
    index("audit_turns", "user", "user_id", "started_at", "correlation_id", "status")
    index("audit_turns", "status", "status", "started_at", "correlation_id")
    index("audit_turns", "conversation", "conversation_id", "started_at", "correlation_id")
    index("audit_usage", "lookup", "lookup", "started_at", "correlation_id", unique=True)
    index("journal", "expiry", "expires_at")
    index("journal", "user", "user_id")
    index("journal", "conversation", "conversation_id")
    index("conversations", "user", "user_id", "updated_at", "id")
    index("messages", "id", "conversation_id", "id", unique=True)
