"""A typed yes answers the last thing that was said, or the user learns why it did not."""

import asyncio

import pytest

from tests.support.stores import FlakyStore
from tests.support.turns import KEY, Clock, assert_replays, pipeline, plan, prompt
from toolaware import Tool
from toolaware.guards import KeywordScreen, RateLimiter
from toolaware.store import MemoryStore
from toolaware.store.ports import DIGEST_PREFIX
from toolaware.testing import FakeLLM

KINDS = ["stored", "own", "bare"]
AGAIN = "Here is my request again."
TOO_LONG = "No! Do not pay. " + "clause " * 15_000


class Shop:
    """Two workers. A message that ends in "twice" asks again after the first payment."""

    def __init__(self, kind="stored", **keywords):
        self.kind, self.history, self.paid, self.store = kind, [], [], FlakyStore()
        self.slow, self.may_go_on = asyncio.Event(), asyncio.Event()
        self.llm = FakeLLM(router=self.route, selector=self.select, composer=self.compose)
        self.one, self.other = self.worker(**keywords), self.worker(**keywords)

    def worker(self, **keywords):
        keywords = {"store": self.store, "secret_key": KEY, **keywords}
        return pipeline(self.llm, [Tool("pay", handler=self.pay)], {"confirm": ["pay"]}, **keywords)

    async def pay(self, to):
        self.paid.append(to)
        return to

    async def hold_up(self):
        self.slow.set()
        await asyncio.wait_for(self.may_go_on.wait(), 30)

    async def route(self, call):
        if call.user_message.startswith("Thanks"):
            await self.hold_up()
        return {"needs_tools": call.user_message.startswith("Pay")}

    def select(self, call):
        words = call.user_message.split()
        return plan(("pay", {"to": words[1]}), *[("pay", {"to": "{{s1}}"})] * ("twice" in words))

    def compose(self, call):
        return "Shall I block the sender?" if "scam" in call.user_message else "Very well."

    async def say(self, message, worker=None, **options):
        where = {"conversation_id": "c"} if self.kind == "stored" else {"history": list(self.history)}
        turn = await (worker or self.one).run(message, user="ada", **where, **options)
        fields = {"role", "content"} if self.kind == "bare" else None
        self.history += [each.model_dump(mode="json", include=fields) for each in turn.messages]
        return turn

    async def waiting(self):
        return [each.pending[0].args["to"] for each in await self.one.approvals("ada")]

    async def assert_asks_again_then_pays(self, worker=None):
        again = await self.say("ok", worker)
        assert (again.status, AGAIN in again.reply, self.paid) == ("needs_approval", True, [])
        assert ((await self.say("yes", worker)).status, self.paid) == ("completed", ["Bo"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("between", [[], ["Why do you ask?"]])
async def test_a_request_that_is_made_twice_waits_once_and_takes_a_yes(kind, between):
    shop = Shop(kind)
    for message in ["Pay Bo", *between, "Pay Bo please"]:
        await shop.say(message)
    assert await shop.waiting() == ["Bo"]
    assert ((await shop.say("yes")).status, shop.paid, await shop.waiting()) == ("completed", ["Bo"], [])


@pytest.mark.parametrize("kind", ["own", "bare"])
async def test_a_new_chat_replaces_only_an_equal_request_of_an_abandoned_one(kind):
    shop = Shop(kind)
    for message in ("Pay Cy", "Pay Bo", "Pay Bo now"):
        shop.history = []
        await shop.say(message)
    await shop.say("yes")
    assert (shop.paid, await shop.waiting()) == (["Bo"], ["Cy"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("message", [TOO_LONG, "No, you scoundrel"], ids=["too long", "screened"])
async def test_an_ok_after_a_refusal_has_the_request_shown_again(kind, message):
    shop = Shop(kind, screens=[KeywordScreen(["scoundrel"], "Let us stay polite.")])
    await shop.say("Pay Bo")
    assert (await shop.say(message)).status == "blocked"
    await shop.assert_asks_again_then_pays(shop.other)


@pytest.mark.parametrize("kind", KINDS)
async def test_an_ok_after_a_rate_limit_has_the_request_shown_again(kind):
    shop = Shop(kind, rate_limiter=RateLimiter(turns="1/hour"))
    await shop.say("Pay Bo")
    assert (await shop.say("Wait, not yet")).error.code == "rate_limited"
    await shop.assert_asks_again_then_pays()


async def test_a_bare_history_that_holds_refusals_finds_the_latest_showing_of_a_request():
    shop = Shop("bare")
    await shop.say("Pay Bo")
    for _ in range(3):
        refusal = await shop.say(TOO_LONG)
        shop.history += [
            {"role": "user", "content": "No! Do not"},
            {"role": "assistant", "content": refusal.reply},
        ]
        assert AGAIN in (await shop.say("ok")).reply
    assert ((await shop.say("yes")).status, shop.paid) == ("completed", ["Bo"])


async def test_a_yes_after_an_exchange_that_was_not_saved_has_the_request_shown_again():
    shop = Shop()
    await shop.say("Pay Bo")
    shop.store.down = True
    assert "Shall I block" in (await shop.say("Do not pay, that is a scam")).reply
    shop.store.down = False
    await shop.assert_asks_again_then_pays(shop.other)


async def test_a_yes_to_a_request_that_was_not_saved_does_not_go_to_an_earlier_question():
    async def before(method, *_):
        if method == "append_messages":
            raise ConnectionError

    shop = Shop()
    await shop.say("Is this a scam")
    shop.store.before = before
    assert (await shop.say("Pay Bo")).status == "needs_approval"
    shop.store.before = None
    await shop.assert_asks_again_then_pays()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_stored_late", [False, True])
async def test_a_refusal_counts_while_the_pause_is_yet_to_be_stored(monkeypatch, kind, is_stored_late):
    async def before(method, record=None, *_):
        if method == "save_turn" and record.state == "paused" and record.owner in cut_off:
            raise ConnectionError
        if method == "save_turn" and record.journal and not cut_off and not is_back:
            cut_off.add(record.owner)

    monkeypatch.setattr("toolaware.service.storage.RETRY_SECONDS", 0.01)
    shop, cut_off, is_back = Shop(kind, clock=(clock := Clock())), set(), False
    shop.store.before = before
    await shop.say("Pay Bo")
    await shop.say(TOO_LONG, shop.other)
    [owed], is_back = shop.one._turns.storage.owed.values(), True
    if is_stored_late:
        cut_off.clear()
        await asyncio.wait_for(asyncio.wrap_future(owed), 30)
    else:
        owed.cancel()
        clock.advance(minutes=1)
    await shop.assert_asks_again_then_pays(shop.other)


@pytest.mark.parametrize("kind", ["own", "bare"])
async def test_a_yes_that_may_be_for_an_earlier_request_is_not_taken_in_an_outage(kind):
    shop = Shop(kind)
    await shop.say("Pay Bo")
    await shop.say("Nice weather")
    shop.store.down = True
    assert "not taken" in (await shop.say("yes")).reply
    shop.store.down = False
    await shop.assert_asks_again_then_pays()


async def test_a_yes_finds_the_request_that_a_retry_made_on_another_worker():
    shop = Shop("own")
    shop.store.down = True
    assert "could not be recorded" in (await shop.say("Pay Bo", correlation_id="t")).reply
    shop.store.down, shop.history = False, []
    assert (await shop.say("Pay Bo", shop.other, correlation_id="t")).status == "needs_approval"
    assert await shop.waiting() == ["Bo"]
    await shop.say("yes")
    assert shop.paid == ["Bo"]


async def test_another_pipelines_store_that_hangs_does_not_hold_a_yes_up():
    stuck, shop = Shop(), Shop()
    stuck.store.down = True
    await stuck.say("Hello")
    stuck.store.before = lambda *_: stuck.hold_up()
    await shop.say("Pay Bo")
    await asyncio.wait_for(shop.say("yes"), 8)
    assert shop.paid == ["Bo"]
    stuck.store.down, stuck.store.before = False, None
    stuck.may_go_on.set()
    await stuck.one.aclose()


async def test_a_user_id_that_cannot_be_stored_is_never_sent_to_the_store():
    async def before(*call):
        calls.append(call)

    shop, calls = Shop(), []
    shop.store.before = before
    assert ((await shop.one.run("Hello", user="a\0b")).error.code, calls) == ("invalid_id", [])


@pytest.mark.parametrize("kind", KINDS)
async def test_a_yes_to_the_models_own_question_goes_to_the_model(kind):
    shop = Shop(kind)
    await shop.say("Pay Bo")
    await shop.say("That may be a scam")
    assert ((await shop.say("yes")).reply, shop.llm.calls[-1].user_message) == ("Very well.", "yes")
    assert shop.paid == []


@pytest.mark.parametrize("kind", KINDS)
async def test_an_answer_that_is_neither_yes_nor_no_is_no_refusal_to_the_model(kind):
    shop = Shop(kind)
    await shop.say("Pay Bo")
    turn = await shop.say("Yes, but only half")
    told = prompt(shop.llm, "router")
    assert ("neither a plain yes nor a no" in told, "declined" in told, shop.paid) == (True, False, [])
    assert await shop.waiting() == ([] if kind == "stored" else ["Bo"])
    await assert_replays(shop.one, turn)


@pytest.mark.parametrize("kind", ["own", "bare"])
async def test_a_yes_to_a_request_that_a_restart_has_lost_says_so(kind):
    shop = Shop(kind)
    await shop.say("Pay Bo")
    turn = await shop.say("yes", shop.worker(store=MemoryStore()))
    assert (turn.error.code, "not taken" in turn.reply, shop.paid) == ("approval_gone", True, [])


async def test_a_yes_whose_commit_gave_no_answer_is_not_said_to_be_lost():
    async def lands_unheard(method, *arguments):
        if method == "save_turn":
            await shop.store.inner.save_turn(*arguments)
            raise ConnectionError

    shop = Shop(clock=(clock := Clock()))
    await shop.say("Pay Bo")
    shop.store.before = lands_unheard
    turn = await shop.say("yes")
    assert (turn.status, "may or may not" in turn.reply, shop.paid) == ("failed", True, [])
    shop.store.before = None
    clock.advance(minutes=1)
    assert ((await shop.say("yes", shop.other)).status, shop.paid) == ("completed", ["Bo"])


@pytest.mark.parametrize("answer", ["yes", "no"])
async def test_an_answer_reaches_a_request_that_an_overlapping_turn_has_spoken_after(answer):
    shop = Shop()
    thanks = asyncio.create_task(shop.say("Thanks in advance", shop.other))
    await asyncio.wait_for(shop.slow.wait(), 30)
    await shop.say("Pay Bo")
    shop.may_go_on.set()
    await thanks
    await (shop.assert_asks_again_then_pays() if answer == "yes" else shop.say("no"))
    assert (await shop.waiting(), shop.paid) == ([], ["Bo"] * (answer == "yes"))


@pytest.mark.parametrize("message", ["yes", "no", "Only half of it"])
async def test_a_slow_message_is_no_answer_to_a_request_that_came_after_it(message):
    async def before(*_):
        shop.store.before = None
        await shop.hold_up()

    shop = Shop(clock=(clock := Clock()))
    await shop.say("Pay Bo twice")
    shop.store.before = before
    slow = asyncio.create_task(shop.say(message, shop.other))
    await asyncio.wait_for(shop.slow.wait(), 30)
    clock.advance(seconds=1)
    await shop.say("yes")
    shop.may_go_on.set()
    await slow
    assert (shop.paid, await shop.waiting()) == (["Bo"], ["Bo"])


async def test_an_ok_after_an_earlier_reply_was_told_again_has_the_request_shown_again():
    shop = Shop()
    await shop.say("Is this a scam", correlation_id="t")
    await shop.say("Pay Bo")
    assert "Shall I block" in (await shop.say("Is this a scam", correlation_id="t")).reply
    await shop.assert_asks_again_then_pays()


async def test_a_request_whose_digest_was_stored_late_is_not_taken_for_an_earlier_one(monkeypatch):
    async def before(method, record=None, *_):
        if method == "save_turn" and record.correlation_id.startswith(DIGEST_PREFIX):
            raise ConnectionError

    monkeypatch.setattr("toolaware.service.storage.RETRY_SECONDS", 0.01)
    shop = Shop("bare")
    await shop.say("Pay Bo")
    await shop.say("yes")
    shop.history, shop.store.before = [], before
    await shop.say("Pay Bo")
    [owed], shop.store.before = shop.one._turns.storage.owed.values(), None
    await asyncio.wait_for(asyncio.wrap_future(owed), 30)
    await shop.say("yes", shop.other)
    assert shop.paid == ["Bo", "Bo"]


async def test_a_request_outlasts_a_yes_on_a_worker_that_lacks_its_key():
    shop = Shop(secret_key="b" * 32, old_secret_keys=[KEY])
    shop.store.persistent = True
    await shop.say("Pay Bo")
    turn = await shop.say("yes", shop.worker())
    assert (turn.error.code, shop.paid) == ("approval_unreadable", [])
    await shop.assert_asks_again_then_pays()


@pytest.mark.parametrize("kind", KINDS)
async def test_a_turn_whose_request_was_shown_again_replays(kind):
    shop = Shop(kind)
    asked = await shop.say("Pay Bo")
    await shop.say(TOO_LONG)
    await assert_replays(shop.one, await shop.say("ok"))
    done = await shop.say("yes")
    assert (done.correlation_id, shop.paid) == (asked.correlation_id, ["Bo"])
    await assert_replays(shop.one, done)


async def test_a_submitted_ok_has_the_request_shown_again():
    async def submit(message):
        name = await shop.one.submit(message, user="ada", conversation_id="c")
        async with asyncio.timeout(30):
            while (turn := await shop.one.poll(name, user="ada")).status == "pending":
                await asyncio.sleep(0.01)
        return turn

    shop = Shop(screens=[KeywordScreen(["scoundrel"], "Let us stay polite.")])
    await submit("Pay Bo")
    assert (await submit("No, you scoundrel")).status == "blocked"
    assert (AGAIN in (await submit("ok")).reply, shop.paid) == (True, [])
    done = await submit("yes")
    assert (done.status, shop.paid) == ("completed", ["Bo"])
    await assert_replays(shop.one, done)
    await submit("Pay Cy")
    await submit("Only half of it")
    assert await shop.waiting() == []
    await shop.one.aclose()
