"""What a release stored in SQLite and PostgreSQL opens whole, resumes and replays."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.released.shop import KNOWN_REPLY, TOKEN, TURNS, NoWorkerYet, contents, shop
from tests.support.turns import scripted
from toolaware.phases import LLMSummarizer, LLMToolSelector
from toolaware.testing import replay

RELEASES = [Path(__file__).with_name(name) for name in ("5a19c73", "72bdf91")]
latest_only = pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def kind(request):
    return request.param


@pytest.fixture
def url(release, kind, request, tmp_path):
    dump = (release / f"{kind}.sql").read_text("utf-8")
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


async def test_conversations_audits_and_results_open_whole(release, kind, url):
    then = json.loads((release / f"{kind}.json").read_text("utf-8"))
    async with shop(url, scripted(), []) as app:
        assert as_released(await contents(app), then) == then
    assert {"orders", "paused", "submitted"} < then["audits"].keys() <= {*TURNS, "submitted"}


async def test_paused_turns_resume_with_the_arguments_that_were_shown(url):
    writes = []
    async with shop(url, scripted(), writes) as app:
        typed = await app.run("yes", user="ada", conversation_id="mail")
        clicked = await app.resume("paused-fast", user="ada", approve=["s2"])
        assert (await replay(await app.audit("paused"))).same
    assert (typed.correlation_id, typed.status, clicked.status) == ("paused", "completed", "completed")
    assert writes == [("bob@example.com", "Grüße")] * 2


async def test_a_step_that_waited_for_a_value_is_completed(url):
    writes, llm = [], scripted(("orders.move", {"order": "o1", "day": "Monday"}))
    async with shop(url, llm, writes) as app:
        turn = await app.run("Monday", user="ada", conversation_id="chat")
        await app.resume(turn.correlation_id, user="ada", approve=[step.id for step in turn.pending])
    assert (turn.status, writes) == ("needs_approval", [("o1", "Monday")])
    assert "o1" in llm.calls[0].text  # the model must give it again


async def test_a_queued_turn_runs_and_an_ended_one_can_be_watched(url):
    async with shop(url, scripted(("orders.list", {})), [], engine=NoWorkerYet()) as app:
        assert await app.advance("queued") == "completed"
        assert (await app.poll("queued", user="ada")).trace.steps[0].result == [{"id": "o1"}, {"id": "o2"}]
        assert "".join([event.delta or "" async for event in app.watch("submitted", user="ada")]) == "Done."


@pytest.mark.heavy
async def test_every_turn_replays_alone_and_with_its_pipeline(release, kind, url):
    for name in json.loads((release / f"{kind}.json").read_text("utf-8"))["audits"].keys() & TURNS:
        keywords = TURNS[name][2]
        async with shop(url, scripted(), [], **keywords) as app:
            for replayed in [await replay(await app.audit(name), pipeline=lent) for lent in (None, app)]:
                assert replayed.same, f"{name}: {replayed}"


@pytest.mark.parametrize(
    "keywords",
    [
        {"selector": LLMToolSelector(max_tools=8)},
        {"summarizer": LLMSummarizer(max_chars=500)},
        {"prompts": {"final_composer": "Be brief. {{ user_message }}"}},
    ],
    ids=["a sized selector", "a sized summarizer", "a template"],
)
@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_phase_that_shared_a_call_then_shares_it_in_a_replay(url, keywords):
    async with shop(url, scripted(), [], mode="fast", **keywords) as app:
        for name in ("secret", "small-talk"):
            replayed = await replay(await app.audit(name), pipeline=app)
            assert replayed.same, replayed


@pytest.mark.parametrize(
    "path",
    [path for each in RELEASES for path in sorted(each.glob("recordings/*"))],
    ids=lambda path: path.stem,
)
async def test_an_exported_recording_replays(path):
    replayed = await replay(path)
    assert replayed.same, replayed


@latest_only
async def test_turns_that_paused_after_a_further_round_resume(url):
    writes = []
    async with shop(url, scripted(), writes) as app:
        recovered = await app.run("yes", user="ada", conversation_id="recovered")
        looked_up = await app.resume("looked-up", user="ada", approve=["s2"])
        for turn in (recovered, looked_up):
            assert (turn.status, turn.reply) == ("completed", "Done.")
            assert (await replay(await app.audit(turn.correlation_id))).same
    assert writes == [("bob@example.com", "Grüße")] * 2


@latest_only
async def test_a_bare_reply_is_still_known_as_untrusted(url):
    for reply, status in ((KNOWN_REPLY, "needs_approval"), ("Hello.", "completed")):
        history = [{"role": "user", "content": "Who wrote?"}, {"role": "assistant", "content": reply}]
        async with shop(url, scripted(("orders.move", {"order": "o1", "day": "Monday"})), []) as app:
            assert (
                await app.run("Move it", user="ada", history=history, trust_history=True)
            ).status == status


@latest_only
async def test_a_users_tokens_still_open(url):
    async with shop(url, scripted(("crm.token", {})), []) as app:
        assert (await app.run("Am I signed in?", user="ada")).trace.steps[0].result == TOKEN
