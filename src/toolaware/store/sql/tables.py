"""The tables, and how values that a database would refuse or alter are written in them."""

import json
import re
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from toolaware.dto.base import in_pieces

_UNSTORABLE = re.compile("[\0\ud800-\udfff\uffff]")
_NOT_ASCII = re.compile("[^\0-\x7f]+")
_ESCAPED = re.compile("\uffff([0-9a-f]{4})")


def escape(text: str) -> str:
    """`text` with each NUL, surrogate and U+FFFF written as U+FFFF and four hex digits."""
    return text if text.isprintable() else _UNSTORABLE.sub(lambda found: f"\uffff{ord(found[0]):04x}", text)


def timestamp(at: datetime) -> str:
    """Text that sorts as the time does."""
    return at.astimezone(UTC).isoformat(timespec="microseconds")


def _plain(value: object) -> Any:
    if isinstance(value, BaseModel):
        return vars(value)  # pydantic's own serialiser refuses lone surrogates
    if isinstance(value, datetime):
        return timestamp(value)
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


# ASCII, so it fits any text column. PostgreSQL's jsonb would refuse NUL and lone surrogates.
json_text = json.JSONEncoder(separators=(",", ":"), default=_plain).encode


def message_text(message: BaseModel) -> str:
    """As `json_text`, less `seq`, by an encoder that is quick with many numbers, in steps that let a loop run."""
    try:
        text = message.model_dump_json(exclude={"seq"}, exclude_defaults=True)
    except PydanticSerializationError:
        return json_text({name: value for name, value in vars(message).items() if name != "seq"})
    return "".join(
        piece if piece.isascii() else _NOT_ASCII.sub(lambda run: json_text(run[0])[1:-1], piece)
        for piece in in_pieces(text)
    )


class Text(sa.TypeDecorator[str]):
    """Any Python string, ordered by code point whatever the database's locale."""

    impl = sa.Text
    cache_ok = True

    def load_dialect_impl(self, dialect: sa.Dialect) -> sa.Text:
        return sa.Text(collation="C" if dialect.name == "postgresql" else None)

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and escape(value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)


class Time(sa.TypeDecorator[datetime]):
    """An aware time, read back in UTC."""

    impl = sa.DateTime
    cache_ok = True

    def load_dialect_impl(self, dialect: sa.Dialect) -> sa.Text | sa.DateTime:
        return sa.Text() if dialect.name == "sqlite" else sa.DateTime(timezone=True)

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> Any:
        return timestamp(value) if value and dialect.name == "sqlite" else value

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        return value and (datetime.fromisoformat(value) if isinstance(value, str) else value).astimezone(UTC)


metadata = sa.MetaData()


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _totals() -> list[sa.Column[Any]]:
    counts = [_required(name, sa.BigInteger) for name in ("calls", "input_tokens", "output_tokens")]
    return [*counts, _required("cost_usd", sa.Double)]


# A row is a `run` of events that were stored together, and its other columns but `data` are those of the first.
# Before revision 0002 it was one event, with its `data`.
events = sa.Table(
    "toolaware_audit_events",
    metadata,
    sa.Column("correlation_id", Text, primary_key=True),
    sa.Column("seq", sa.BigInteger, primary_key=True),
    _required("at", Time),
    _required("user_id", Text),
    _required("kind", Text),
    sa.Column("phase", Text),
    _required("version", sa.Integer),
    _required("data", sa.Text),
    sa.Column("last_seq", sa.BigInteger),
    # A JSON list of [seq, microseconds after `at`, kind, phase, version, data]. On PostgreSQL zlib compresses it.
    sa.Column("run", sa.LargeBinary().with_variant(sa.Text(), "sqlite")),
)

summaries = sa.Table(
    "toolaware_audit_turns",
    metadata,
    sa.Column("correlation_id", Text, primary_key=True),
    _required("started_at", Time),
    _required("user_id", Text),
    sa.Column("conversation_id", Text),
    _required("status", Text),
    *_totals(),
    _required("body", sa.Text),
    sa.Index("toolaware_audit_turns_by_time", "started_at", "correlation_id"),
    sa.Index("toolaware_audit_turns_by_user", "user_id", "started_at", "correlation_id", "status"),
    sa.Index("toolaware_audit_turns_by_status", "status", "started_at", "correlation_id"),
    sa.Index("toolaware_audit_turns_by_conversation", "conversation_id", "started_at", "correlation_id"),
)

usage = sa.Table(
    "toolaware_audit_usage",
    metadata,
    sa.Column(
        "correlation_id",
        Text,
        sa.ForeignKey(summaries.c.correlation_id, ondelete="CASCADE"),
        primary_key=True,
    ),
    sa.Column("lookup", Text, primary_key=True),
    _required("kind", Text),
    _required("name", Text),
    _required("started_at", Time),
    *_totals(),
    # Unless it is declared unique, SQLite probes the primary key instead.
    sa.Index("toolaware_audit_usage_by_lookup", "lookup", "started_at", "correlation_id", unique=True),
)

journal = sa.Table(
    "toolaware_journal",
    metadata,
    sa.Column("correlation_id", Text, primary_key=True),
    _required("user_id", Text),
    _required("fingerprint", Text),
    _required("version", sa.BigInteger),
    _required("state", Text),
    sa.Column("status", Text),
    sa.Column("conversation_id", Text),
    _required("submitted", sa.Boolean),
    _required("cancel_requested", sa.Boolean),
    sa.Column("owner", Text),
    _required("lease_until", sa.Double),
    _required("expires_at", sa.Double),
    _required("claims", sa.Text),
    sa.Column("journal", sa.Text),
    sa.Column("result", sa.Text),
    sa.Column("answers", Text),
    sa.Index("toolaware_journal_by_expiry", "expires_at"),
    sa.Index("toolaware_journal_by_user", "user_id"),
    sa.Index("toolaware_journal_by_conversation", "conversation_id"),
)

# Whether an author's write must be refused. It is a condition of the write's own statement, and so costs no other.
is_erased = (
    sa.exists()
    .where(journal.c.correlation_id.in_(sa.bindparam("marks", expanding=True)))
    .where(journal.c.lease_until > sa.bindparam("began"))
    .correlate(None)
)

# The long lines of a journal, each written once. The journal holds `LEFT_OUT` and the digest in its place.
journal_lines = sa.Table(
    "toolaware_journal_lines",
    metadata,
    sa.Column(
        "correlation_id", Text, sa.ForeignKey(journal.c.correlation_id, ondelete="CASCADE"), primary_key=True
    ),
    sa.Column("digest", Text, primary_key=True),
    _required("line", sa.Text),
)

feed = sa.Table(
    "toolaware_feed",
    metadata,
    sa.Column(
        "correlation_id", Text, sa.ForeignKey(journal.c.correlation_id, ondelete="CASCADE"), primary_key=True
    ),
    sa.Column("seq", sa.BigInteger, primary_key=True),
    _required("item", sa.Text),
)

conversations = sa.Table(
    "toolaware_conversations",
    metadata,
    sa.Column("id", Text, primary_key=True),
    _required("user_id", Text),
    _required("created_at", Time),
    _required("updated_at", Time),
    sa.Column("model", Text),
    _required("summary", Text),
    _required("summary_seq", sa.BigInteger),
    _required("summary_untrusted", sa.Boolean),
    sa.Column("last_turn", Text),
    sa.Index("toolaware_conversations_by_user", "user_id", "updated_at", "id"),
)

messages = sa.Table(
    "toolaware_messages",
    metadata,
    sa.Column(
        "conversation_id", Text, sa.ForeignKey(conversations.c.id, ondelete="CASCADE"), primary_key=True
    ),
    sa.Column("seq", sa.BigInteger, primary_key=True),
    _required("id", Text),
    _required("body", sa.Text),
    sa.Column("file_bytes", sa.BigInteger),
    # The data of the body's attachments, in base64 with commas between. Before revision 0002 the body held it.
    sa.Column("files", sa.Text),
    sa.Index("toolaware_messages_by_id", "conversation_id", "id", unique=True),
)
