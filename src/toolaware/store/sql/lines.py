"""A journal's long lines are stored apart, so that a heartbeat or a checkpoint does not write them again."""

import hashlib
from dataclasses import replace

import sqlalchemy as sa

from toolaware.store.ports import LEFT_OUT, TurnRecord
from toolaware.store.sql.database import Database, Step, Transact
from toolaware.store.sql.tables import Text, journal, journal_lines

LONG_CHARS = 32_000

_line, _name = journal_lines.c, sa.bindparam("name", type_=Text)
_LINES = sa.select(_line.digest, _line.line).where(_line.correlation_id == _name)
_DIGESTS = _LINES.with_only_columns(_line.digest)
# Whether the record has this journal, as it does if the compare-and-set before these statements has won.
_is_saved = sa.exists().where(
    journal.c.correlation_id == _name,
    journal.c.journal.is_not_distinct_from(sa.bindparam("short", type_=sa.Text)),
)
_NEW = sa.select(_name, sa.bindparam("new", type_=Text), sa.bindparam("text", type_=sa.Text)).where(_is_saved)
_DROP = journal_lines.delete().where(
    _line.correlation_id == _name, _line.digest.not_in(sa.bindparam("kept", expanding=True)), _is_saved
)


def adding(database: Database) -> sa.Executable:
    return database.insert(journal_lines).from_select(_line.keys(), _NEW).on_conflict_do_nothing()


def set_apart(record: TurnRecord, add: sa.Executable, transact: Transact) -> tuple[str | None, list[Step]]:
    """The journal as the record's row holds it, and the steps that follow the saving of that row."""
    lines, long = (record.journal or "").split("\n"), {}
    for at, line in enumerate(lines):
        if len(line) > LONG_CHARS:
            long[digest := hashlib.sha256(line.encode()).hexdigest()] = line
            lines[at] = LEFT_OUT + digest
    short = record.journal and "\n".join(lines)
    own = {"name": record.correlation_id, "short": short}
    steps: list[Step] = []
    if record.version > 1:
        steps.append((_DROP, own | {"kept": [line[1:] for line in lines if line.startswith(LEFT_OUT)]}))
        for row in transact([(_DIGESTS, {"name": record.correlation_id})])[0] if long else ():
            long.pop(row.digest, None)
    return short, steps + [(add, own | {"new": digest, "text": line}) for digest, line in long.items()]


def put_back(record: TurnRecord, transact: Transact) -> TurnRecord:
    """A line stays left out if it is gone, as when the record has moved on since it was read."""
    if record.journal is None or not is_short(record):
        return record
    long = {
        LEFT_OUT + row.digest: row.line for row in transact([(_LINES, {"name": record.correlation_id})])[0]
    }
    return replace(record, journal="\n".join([long.get(line, line) for line in record.journal.split("\n")]))


def is_short(record: TurnRecord) -> bool:
    return LEFT_OUT in (record.journal or "")
