"""Answers to a pause that come late, cross each other, or cannot be stored."""

import asyncio
from copy import deepcopy
from dataclasses import replace

import pytest

from tests.support.stores import FlakyStore, landing_late
from tests.support.turns import KEY, Clock, assert_replays, codes, pipeline, scripted
from toolaware import Tool
from toolaware.errors import StoreUnavailable
from toolaware.store import MemoryStore
from toolaware.store.sql import SQLStore

ADA = {"user": "ada", "conversation_id": "c"}


@pytest.fixture
def paid():
    return []


@pytest.fixture
async def worker(paid):
    made = []

    def make(store, payees="a", check=None, during=None, **keywords):
        async def pay(to):
            paid.append(to)
            return await during() if during else "receipt"

        llm = scripted(*(("pay", {"to": to}) for to in payees))
        gate = {"confirm": ["pay"], "check": check}
        made.append(pipeline(llm, [Tool("pay", handler=pay)], gate, store=store, secret_key=KEY, **keywords))
        return made[-1]

    yield make
    for chat in made:
        await chat.aclose()


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("approves", [False, True])
@pytest.mark.heavy
async def test_the_answer_after_an_approval_that_landed_late_decides(worker, paid, tmp_path, typed, approves):
    url, clock = f"sqlite:///{tmp_path}/t.db", Clock()
    chat = worker(store := SQLStore(url), clock=clock)
    name = (await chat.run("Pay", **ADA)).correlation_id
    async with landing_late(store, "save_turn"):
        if typed:
            turn = await chat.run("yes", **ADA)
            assert (turn.error.code, "may or may not" in turn.reply) == ("store_unavailable", True)
        else:
            with pytest.raises(StoreUnavailable):
                await chat.resume(name, user="ada", approve=["s1"])
    assert (await store.load_turn(name)).state == "running"
    clock.advance(minutes=1)
    other = worker(url, clock=clock)
    if typed:
        other = worker(url, "", clock=clock)
        await other.run("yes" if approves else "no", **ADA)
    turn = await other.resume(name, user="ada", approve=["s1"] if approves or typed else [])
    assert (codes(turn), paid) == (([None], ["a"]) if approves else (["declined"], []))


@pytest.mark.parametrize(("second", "expected"), [([], []), (["s1"], ["a"]), (["s1", "s2"], ["a", "b"])])
@pytest.mark.parametrize("submit", [False, True])
async def test_a_decline_wins_while_the_write_has_not_begun(worker, paid, second, expected, submit):
    store, checking, go = MemoryStore(), asyncio.Event(), asyncio.Event()

    async def check(*_):
        checking.set()
        return await go.wait()

    chat = worker(store, "ab")
    if submit:
        await chat.submit("Pay", user="ada", correlation_id="t")
    await chat.run("Pay", user="ada", correlation_id="t")
    first = asyncio.create_task(worker(store, check=check).resume("t", user="ada", approve=["s1", "s2"]))
    await checking.wait()
    later = asyncio.create_task(chat.resume("t", user="ada", approve=second))
    async with asyncio.timeout(30):
        while len((await store.load_turn("t")).claims) < 2 - len(second):
            await asyncio.sleep(0.01)
    go.set()
    turns = await asyncio.gather(first, later)
    assert (paid, codes(turns[0])) == (expected, codes(turns[1]))
    await assert_replays(chat, turns[0])


async def test_a_decline_after_the_write_began_reports_the_write(worker, paid):
    store, paying, go = MemoryStore(), asyncio.Event(), asyncio.Event()
    chat = worker(store, "ab", during=lambda: paying.set() or go.wait())
    await chat.run("Pay", user="ada", correlation_id="t")
    first = asyncio.create_task(chat.resume("t", user="ada", approve=["s1", "s2"]))
    await paying.wait()
    later = asyncio.create_task(worker(store).resume("t", user="ada", approve=[]))
    async with asyncio.timeout(30):
        while len((await store.load_turn("t")).claims) < 2:
            await asyncio.sleep(0.01)
    go.set()
    assert [codes(turn) for turn in await asyncio.gather(first, later)] == [[None, "declined"]] * 2
    assert paid == ["a"]


@pytest.mark.parametrize("said", ["yes", "No, thanks"])
async def test_an_answer_typed_while_the_store_is_down_is_not_taken(worker, paid, said):
    chat = worker(store := FlakyStore())
    await chat.run("Pay", **ADA)
    store.down = True
    turn = await chat.run(said, **ADA)
    assert (turn.error.code, "not taken" in turn.reply, paid) == ("store_unavailable", True, [])
    store.down = False
    if said != "yes":  # "ok" could now mean that they will send their no again
        assert ((await chat.run("ok", **ADA)).status, paid) == ("needs_approval", [])
    assert ((await chat.run("yes", **ADA)).status, paid) == ("completed", ["a"])


async def test_a_kill_at_any_store_call_leaves_the_audit_and_the_journal_in_step(worker, paid):
    store, clock, kills = FlakyStore(), Clock(), []

    async def keep_what_a_kill_would_leave(method, *_):
        if method in ("save_turn", "append_audit"):
            kills.append(
                (await store.inner.load_turn("t"), deepcopy(await store.inner.read_audit("t")), [*paid])
            )

    chat = worker(store, "ab", clock=clock)
    await chat.run("Pay", user="ada", correlation_id="t")
    store.before = keep_what_a_kill_would_leave
    await chat.resume("t", user="ada", approve=["s1", "s2"])
    store.before = None
    clock.advance(minutes=1)
    assert len(kills) >= 10
    for record, events, paid[:] in kills:
        left = MemoryStore()
        for version in range(1, record.version + 1):
            await left.save_turn(replace(record, version=version))
        await left.append_audit(events, [])
        heir = worker(left, clock=clock)
        turn = await heir.resume("t", user="ada", approve=["s1", "s2"])
        audit = await heir.audit("t")
        finished = [event.data["error_code"] for event in audit if event.kind == "tool_finished"]
        assert [event.seq for event in audit] == list(range(1, len(audit) + 1))
        assert (finished, paid) == (codes(turn), ["a", "b"][: len(paid)])
        assert [event.kind for event in audit].count("turn_resumed") == 1
        assert audit[-1].kind == "turn_finished"
