import asyncio

import pytest

from tests.support.turns import pipeline, scripted
from toolaware import Tool


@pytest.fixture
def paid():
    return []


@pytest.fixture
async def worker(paid, tmp_path):
    """Makes pipelines that share one database, as processes would."""
    made = []

    def make(**keywords):
        pay = Tool("pay", handler=lambda: paid.append(1) or "receipt")
        made.append(pipeline(scripted(("pay", {})), [pay], store=f"sqlite:///{tmp_path}/t.db", **keywords))
        return made[-1]

    yield make
    for chat in made:
        await chat.aclose()


async def test_a_retry_gets_the_same_turn_back(worker, paid):
    chat = worker()
    first = await chat.run("Pay", user="ada")
    assert await chat.run("Pay", user="ada", correlation_id=first.correlation_id) == first
    elsewhere = await worker().run("Pay", user="ada", correlation_id=first.correlation_id)
    assert (elsewhere.status, elsewhere.reply, elsewhere.trace.steps) == (
        "completed",
        "Done.",
        first.trace.steps,
    )
    assert paid == [1]


@pytest.mark.parametrize("audit", [True, False])
async def test_retries_at_once_in_several_pipelines_run_once(worker, paid, audit):
    chats = [worker(audit=audit), worker(audit=audit)] * 3
    turns = await asyncio.gather(*(chat.run("Pay", user="ada", correlation_id="t") for chat in chats))
    assert ({turn.status for turn in turns}, paid) == ({"completed"}, [1])


@pytest.mark.parametrize(("user", "message"), [("bob", "Pay"), ("ada", "Pax")])
async def test_any_other_reuse_is_blocked_and_leaves_the_first_record_alone(worker, paid, user, message):
    chat = worker()
    await chat.run("Pay", user="ada", correlation_id="t")
    record = await chat.audit("t")
    for each in (chat, worker()):
        turn = await each.run(message, user=user, correlation_id="t")
        assert (turn.status, turn.error.code, turn.trace.steps) == ("blocked", "duplicate_id", [])
    assert (paid, await chat.audit("t")) == ([1], record)
