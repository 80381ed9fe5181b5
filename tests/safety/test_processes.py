"""Approval across real processes that share a real database. The model is scripted."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.support.obedient_process import LETTER, mailer
from tests.support.turns import KEY, Clock, codes
from toolaware import ConfigError
from toolaware.errors import UnknownTurn

READ, SENT = ["read"], ["send", LETTER]
COMPLETED = ["completed", [None, None]]
NEW_KEY = "another key for tests, just as long as that"


@contextmanager
def process():
    command = [sys.executable, "-m", "tests.support.obedient_process"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as started:
        try:
            yield started
        finally:
            started.kill()


def tell(worker, order=None):
    print(json.dumps(order), file=worker.stdin, flush=True)


def hear(worker):
    return json.loads(worker.stdout.readline())


@pytest.fixture(scope="module")
def workers():
    with process() as one, process() as other:
        yield one, other


class Office:
    """One database, one ledger of side effects, and one clock."""

    def __init__(self, store, ledger):
        self.where, self.clock = {"store": store, "ledger": str(ledger)}, Clock()

    def open(self, **keywords):
        return mailer(**self.where, clock=self.clock, **keywords)

    async def pause(self):
        Path(self.where["ledger"]).write_text("")
        async with self.open() as subject:
            turn = await subject.run("Send the letter on", user="ada")
        assert [step.args for step in turn.pending] == [{"letter": LETTER}]
        self.id = turn.correlation_id

    async def resume(self, user="ada", **keywords):
        async with self.open(**keywords) as subject:
            return await subject.resume(self.id, user=user, approve=["s2"])

    def order(self, **keywords):
        return {"correlation_id": self.id, "now": self.clock().isoformat(), **self.where, **keywords}

    def ran(self):
        return [json.loads(line) for line in Path(self.where["ledger"]).read_text().splitlines()]

    def sql(self, statement, **values):
        url = self.where["store"].replace("postgresql:", "postgresql+psycopg:")
        with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
            rows = connection.execute(sa.text(statement), values)
            return list(rows.scalars()) if rows.returns_rows else None

    def journals(self):
        return self.sql("SELECT journal FROM toolaware_journal WHERE journal IS NOT NULL")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
async def office(request, tmp_path):
    """With one turn paused."""
    is_file = request.param == "sqlite"
    store = (
        f"sqlite:///{tmp_path}/turns.db" if is_file else request.getfixturevalue("postgres").new_database()
    )
    office = Office(store, tmp_path / "ledger")
    await office.pause()
    return office


async def test_days_later_another_process_runs_what_was_approved_and_deletes_the_journal(office, workers):
    assert len(office.journals()) == 1
    office.clock.advance(days=6)
    tell(workers[0], office.order())
    assert hear(workers[0]) == COMPLETED
    assert (await office.resume()).status == "completed"
    assert (office.ran(), office.journals()) == ([READ, SENT], [])


async def test_two_processes_that_resume_at_once_write_once(office, workers):
    for _ in range(4):
        await office.pause()
        for worker in workers:
            tell(worker, office.order())
        assert [hear(worker) for worker in workers] == [COMPLETED, COMPLETED]
        assert office.ran() == [READ, SENT]


@pytest.mark.heavy
async def test_a_process_killed_in_a_write_leaves_its_outcome_unknown_and_nobody_tries_again(office, workers):
    with process() as doomed:
        tell(doomed, office.order(hold=True, lease=30))
        assert hear(doomed) == "sending"
    async with office.open() as subject:
        assert (await subject.poll(office.id, user="ada")).status == "pending"
    office.clock.advance(seconds=31)
    for worker in workers:
        tell(worker, office.order())
    assert [hear(worker) for worker in workers] == [["degraded", [None, "outcome_unknown"]]] * 2
    assert (office.ran(), office.journals()) == ([READ, SENT], [])


async def test_a_process_that_stalled_past_its_lease_cannot_change_the_outcome(office, workers):
    tell(workers[0], office.order(hold=True, lease=600))
    assert hear(workers[0]) == "sending"
    office.clock.advance(seconds=601)
    taken_over = await office.resume()
    tell(workers[0])
    hear(workers[0])
    assert codes(taken_over) == codes(await office.resume()) == [None, "outcome_unknown"]
    assert (office.ran(), office.journals()) == ([READ, SENT], [])


async def test_a_wrong_key_runs_nothing_and_an_old_key_still_reads(office):
    for keys in ({"secret_key": NEW_KEY}, {"secret_key": None, "plaintext_checkpoints": True}):
        with pytest.raises(ConfigError, match="old_secret_keys"):
            await office.resume(**keys)
    assert office.ran() == [READ]
    assert (await office.resume(secret_key=NEW_KEY, old_secret_keys=[KEY])).status == "completed"
    assert office.ran() == [READ, SENT]


async def test_a_journal_that_was_changed_cut_swapped_or_written_in_plain_runs_nothing(office):
    (of_another_turn,) = office.journals()
    await office.pause()
    (own,) = set(office.journals()) - {of_another_turn}
    changed = own[:99] + ("A" if own[99] != "A" else "B") + own[100:]
    for journal in (changed, own[:-40], own[:9], of_another_turn, "plain1:{}"):
        office.sql("UPDATE toolaware_journal SET journal = :journal", journal=journal)
        with pytest.raises(ConfigError, match="has been changed"):
            await office.resume()
    assert office.ran() == [READ]


async def test_another_user_cannot_resume_even_with_their_name_put_in_the_row(office):
    with pytest.raises(UnknownTurn):
        await office.resume(user="eve")
    office.sql("UPDATE toolaware_journal SET user_id = 'eve'")
    with pytest.raises(ConfigError, match="has been changed"):
        await office.resume(user="eve")
    assert office.ran() == [READ]


async def test_after_a_week_the_turn_is_unknown_and_its_journal_gone(office):
    office.clock.advance(days=7, seconds=1)
    with pytest.raises(UnknownTurn):
        await office.resume()
    assert (office.ran(), office.journals()) == ([READ], [])
