"""A turn whose store is down when it ends is stored once the store is back."""

import asyncio

import pytest

from tests.support.stores import FlakyStore
from tests.support.turns import Clock, codes, pipeline, scripted
from toolaware import Tool

ADA = {"user": "ada", "conversation_id": "c"}


class Shop:
    """Two workers. The store goes down during the payment."""

    def __init__(self, **gate):
        self.store, self.clock, self.paid = FlakyStore(), Clock(), []
        tools, shared = [Tool("pay", handler=self.pay)], {"store": self.store, "clock": self.clock}
        self.one, self.other = (
            pipeline(scripted(("pay", {})), tools, gate, lease=0.1, **shared) for _ in "12"
        )

    async def pay(self):
        self.paid.append(1)
        self.store.down = True

    async def settled(self):
        owed = list(self.one._turns.storage.owed.values())
        await asyncio.wait_for(asyncio.gather(*map(asyncio.wrap_future, owed)), 30)

    async def statuses(self):
        return [message.status for message in await self.other.conversations.messages("c", user="ada")]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("toolaware.service.storage.RETRY_SECONDS", 0.01)


@pytest.mark.parametrize("minutes", [0, 10])
async def test_an_approved_write_shows_as_done_however_long_the_outage_was(minutes):
    shop = Shop(confirm=["pay"])
    await shop.one.run("Pay", **ADA, correlation_id="t")
    turn = await shop.one.resume("t", user="ada", approve=["s1"])
    assert (codes(turn), turn.error.code) == ([None], "conversation_not_saved")
    shop.clock.advance(minutes=minutes)
    shop.store.down = False
    await shop.settled()
    assert await shop.statuses() == [None, "needs_approval", "completed"]
    assert ((await shop.store.load_turn("t")).state, await shop.other.approvals("ada")) == ("ended", [])
    again = await shop.other.resume("t", user="ada", approve=["s1"])
    assert (again.status, "unknown" in again.reply, shop.paid) == ("degraded", False, [1])


def test_a_write_is_stored_after_its_callers_loop_has_ended():
    shop = Shop()
    asyncio.run(shop.one.run("Pay", **ADA))
    shop.store.down = False
    asyncio.run(shop.settled())
    assert asyncio.run(shop.statuses()) == [None, "completed"]


async def test_a_submitted_turn_is_not_given_up_by_the_worker_that_ended_it(caplog):
    shop = Shop()
    await shop.one.submit("Pay", **ADA, correlation_id="t")
    async with asyncio.timeout(30):
        while "background_turn_failed" not in caplog.text:
            await asyncio.sleep(0.01)
    shop.clock.advance(minutes=10)
    shop.store.down = False
    assert (await shop.one.poll("t", user="ada")).status != "failed"
    await shop.settled()
    assert codes(await shop.other.poll("t", user="ada")) == [None]


async def test_a_worker_that_took_the_turn_over_has_the_last_word():
    shop, is_cut_off = Shop(), True

    async def before(*_):
        if is_cut_off and asyncio.get_running_loop() is not own_loop:
            raise ConnectionError

    own_loop, shop.store.before = asyncio.get_running_loop(), before
    await shop.one.run("Pay", **ADA, correlation_id="t")
    shop.clock.advance(minutes=10)
    shop.store.down = False
    assert codes(await shop.other.poll("t", user="ada")) == ["outcome_unknown"]
    is_cut_off = False
    await shop.settled()
    assert (await shop.statuses(), (await shop.store.load_turn("t")).status) == (["failed"], "failed")


@pytest.mark.parametrize("is_back", [False, True])
async def test_closing_stores_what_is_owed_or_says_that_it_is_lost(caplog, monkeypatch, is_back):
    if not is_back:
        monkeypatch.setattr("toolaware.service.storage.WAIT_SECONDS", 0)
    shop = Shop()
    await shop.one.run("Pay", **ADA, correlation_id="t")
    shop.store.down = not is_back
    await shop.one.aclose()
    assert (await shop.store.inner.load_turn("t")).state == ("ended" if is_back else "running")
    assert ("event='turn_end_dropped' correlation_id='t'" in caplog.text) is not is_back
