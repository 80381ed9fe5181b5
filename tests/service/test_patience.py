"""`timeout` holds from the call on, whatever the store does."""

import asyncio
import selectors
import sqlite3
from contextlib import closing

import pytest

from tests.support.stores import FlakyStore
from tests.support.turns import KEY, codes, pipeline, scripted
from toolaware import Tool
from toolaware._support import event_loop
from toolaware.errors import StoreUnavailable
from toolaware.service.patience import GRACE_SECONDS
from toolaware.store.sql import SQLStore

TIMEOUT = 5
ADA = {"user": "ada", "conversation_id": "c"}
WRITES = {
    "append_audit",
    "save_turn",
    "add_conversation",
    "append_messages",
    "update_conversation",
    "delete_turns",
}


class Skipping(selectors.DefaultSelector):
    """When its loop has nothing to do but wait for a timer, the clock jumps there."""

    now = 1000.0

    def select(self, timeout=None):
        if timeout and not (ready := super().select(0)):
            self.now += timeout
            return ready
        return super().select(timeout)


@pytest.fixture
def store():
    return FlakyStore()


@pytest.fixture
def simulated(monkeypatch):
    """Runs a coroutine on a clock that only waiting moves, so that its seconds are a sum of waits."""
    selector = Skipping()
    clock = type("time", (), {"monotonic": staticmethod(lambda: selector.now)})
    for module in ("service.patience", "service.lease", "turn.effects"):
        monkeypatch.setattr(f"toolaware.{module}.time", clock)
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = clock.monotonic
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        yield runner.run


async def waited(work):
    now = asyncio.get_running_loop().time
    started = now()
    (outcome,) = await asyncio.gather(work, return_exceptions=True)
    return outcome, now() - started


def shop(paid, store, **keywords):
    async def pay():
        paid.append(1)

    llm = scripted(("pay", {}))
    return pipeline(llm, [Tool("pay", handler=pay)], store=store, **{"timeout": TIMEOUT, **keywords})


def stalling(store, methods=None, after=0, seconds=3600):
    """From its call number `after` on, these methods of the store take so long."""
    calls = []

    async def before(method, *_):
        calls.append(method)
        is_simulated = not event_loop.is_current()  # as the audit's writer is
        if is_simulated and len(calls) > after and (methods is None or method in methods):
            await asyncio.sleep(seconds)

    store.before = before
    return calls


@pytest.mark.parametrize("methods", [None, WRITES])
@pytest.mark.parametrize("options", [ADA, {**ADA, "correlation_id": "t"}, {"correlation_id": "t"}])
def test_a_store_that_hangs_leaves_time_for_a_reply(simulated, store, methods, options):
    paid = []
    chat = shop(paid, store)
    stalling(store, methods)
    turn, seconds = simulated(waited(chat.run("Pay", **options)))
    assert (turn.status, turn.reply.startswith("Done."), paid) == ("degraded", True, [])
    assert codes(turn) == ["store_unavailable"]
    assert TIMEOUT / 4 < seconds <= TIMEOUT


@pytest.mark.parametrize("stall", [0.45, 3600])
@pytest.mark.parametrize("after", range(14))
def test_wherever_the_store_slows_down_a_resume_ends_in_time_and_pays_at_most_once(
    simulated, store, after, stall
):
    paid = []
    chat = shop(paid, store, gate={"confirm": ["pay"]}, lease=1)

    async def story():
        name = (await chat.run("Pay", **ADA)).correlation_id
        stalling(store, after=after, seconds=stall)
        return await waited(chat.resume(name, user="ada", approve=["s1"]))

    turn, seconds = simulated(story())
    assert seconds <= TIMEOUT + GRACE_SECONDS + 1e-6
    assert paid == ([] if isinstance(turn, StoreUnavailable) or codes(turn) != [None] else [1])


def test_the_wait_before_a_turn_counts_against_its_timeout(simulated, store):
    class Silent:
        async def compose(self, turn, context, summary):
            yield await asyncio.sleep(3600)

    chat = pipeline(scripted(), store=store, composer=Silent(), timeout=TIMEOUT)
    stalling(store, {"get_conversation"}, seconds=1.5)
    turn, seconds = simulated(waited(chat.run("Hi", **ADA)))
    assert (turn.error.code, seconds) == ("timeout", pytest.approx(TIMEOUT))


async def has_ended(store, name):
    record = await store.load_turn(name)
    return record is not None and record.state == "ended"


@pytest.mark.heavy
async def test_the_record_of_a_turn_is_whole_once_a_locked_file_is_free(tmp_path):
    paid, store = [], SQLStore(f"sqlite:///{tmp_path}/t.db")
    await store.load_turn("t")
    async with shop(paid, store, timeout=1, secret_key=KEY) as chat:
        with closing(sqlite3.connect(tmp_path / "t.db")) as holder:
            holder.execute("BEGIN IMMEDIATE")
            turn = await chat.run("Pay", correlation_id="t", **ADA)
        assert paid == []
        async with asyncio.timeout(30):
            while not await store.get_summary("t") or not await has_ended(store, "t"):
                await asyncio.sleep(0.01)
        events = await chat.audit("t")
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert (events[0].kind, events[-1].data["status"]) == ("turn_started", turn.status)
