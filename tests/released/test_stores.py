"""What a release stored in SQLite and PostgreSQL opens whole, resumes and replays."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.released.shop import TURNS, NoWorkerYet, contents, shop
from tests.support.turns import scripted
from toolaware.testing import replay

RELEASE = Path(__file__).with_name("5a19c73")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def kind(request):
    return request.param


@pytest.fixture
def url(kind, request, tmp_path):
    dump = (RELEASE / f"{kind}.sql").read_text("utf-8")
    if kind == "sqlite":
        with closing(sqlite3.connect(tmp_path / "turns.db")) as database:
            database.executescript(dump)
        return f"sqlite:///{tmp_path}/turns.db"
    url = request.getfixturevalue("postgres").new_database()
    with psycopg.connect(url) as connection:
        connection.execute(dump)
    return url


def as_released(now, then):
    """`now`, less the fields that were added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_released(now[key], then[key]) for key in then}
    if isinstance(now, list) and isinstance(then, list):
        return [as_released(*pair) for pair in zip(now, then, strict=True)]
    return now


async def test_conversations_audits_and_results_open_whole(kind, url):
    then = json.loads((RELEASE / f"{kind}.json").read_text("utf-8"))
    async with shop(url, scripted(), []) as app:
        assert as_released(await contents(app), then) == then
    assert then["audits"].keys() == {*TURNS, "submitted"}


async def test_paused_turns_resume_with_the_arguments_that_were_shown(url):
    writes = []
    async with shop(url, scripted(), writes) as app:
        typed = await app.run("yes", user="ada", conversation_id="mail")
        clicked = await app.resume("paused-fast", user="ada", approve=["s2"])
        assert (await replay(await app.audit("paused"))).same
    assert (typed.correlation_id, typed.status, clicked.status) == ("paused", "completed", "completed")
    assert writes == [("bob@example.com", "Grüße")] * 2


async def test_a_step_that_waited_for_a_value_is_completed(url):
    writes = []
    async with shop(url, scripted(("orders.move", {"day": "Monday"})), writes) as app:
        turn = await app.run("Monday", user="ada", conversation_id="chat")
        await app.resume(turn.correlation_id, user="ada", approve=[step.id for step in turn.pending])
    assert (turn.status, writes) == ("needs_approval", [("o1", "Monday")])


async def test_a_queued_turn_runs_and_an_ended_one_can_be_watched(url):
    async with shop(url, scripted(("orders.list", {})), [], engine=NoWorkerYet()) as app:
        assert await app.advance("queued") == "completed"
        assert (await app.poll("queued", user="ada")).trace.steps[0].result == [{"id": "o1"}, {"id": "o2"}]
        assert "".join([event.delta or "" async for event in app.watch("submitted", user="ada")]) == "Done."


async def test_every_turn_replays_alone_and_with_its_pipeline(url):
    for name, (_, _, keywords, _) in TURNS.items():
        async with shop(url, scripted(), [], **keywords) as app:
            for replayed in [await replay(await app.audit(name), pipeline=lent) for lent in (None, app)]:
                assert replayed.same, f"{name}: {replayed}"


@pytest.mark.parametrize("path", sorted((RELEASE / "recordings").iterdir()), ids=lambda path: path.stem)
async def test_an_exported_recording_replays(path):
    replayed = await replay(path)
    assert replayed.same, replayed
