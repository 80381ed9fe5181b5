import asyncio

import pytest

from tests.support.stores import FlakyStore
from tests.support.turns import codes, pipeline, scripted
from toolaware import Tool, UnknownTurn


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


@pytest.mark.parametrize("gate", [{}, {"confirm": ["pay"]}], ids=["ended", "paused"])
@pytest.mark.parametrize("failures", [1, 2, 1_000])
async def test_an_id_reused_while_the_store_is_down_changes_no_turns_owner(paid, gate, failures):
    store, pay = FlakyStore(), Tool("pay", handler=lambda: paid.append(1))
    chat, other = (pipeline(scripted(("pay", {}), composer=name), [pay], gate, store=store) for name in "AB")
    first = await chat.run("Pay", user="ada", correlation_id="t")
    before = [*paid], await chat.audit("t"), await store.get_summary("t")
    calls = iter(range(failures))

    async def fail_at_first(*_):
        store.down = next(calls, None) is not None

    store.before = fail_at_first
    second = await other.run("Pay for me", user="bob", correlation_id="t")
    store.before, store.down = None, False
    assert None not in codes(second)
    for each in (chat, other):
        turn = await each.run("Pay", user="ada", correlation_id="t")
        assert (turn.status, turn.reply) == (first.status, first.reply)
    with pytest.raises(UnknownTurn):
        await chat.resume("t", user="bob", approve=["s1"])
    await other.aclose()
    assert (paid, await chat.audit("t"), await store.get_summary("t")) == before


async def test_a_free_id_is_used_once_the_store_is_back(paid):
    async def recover(*_):
        store.down, store.before = not store.down, recover if not store.down else None

    store = FlakyStore()
    store.before = recover
    chat = pipeline(scripted(("pay", {})), [Tool("pay", handler=lambda: paid.append(1))], store=store)
    turn = await chat.run("Pay", user="ada", correlation_id="t")
    assert (turn.status, paid, (await store.get_summary("t")).user_id) == ("completed", [1], "ada")
