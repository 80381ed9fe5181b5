"""What the memory store does when it is full."""

import pytest

from tests.support.turns import Clock, codes, pipeline, plan, scripted
from toolaware import Tool
from toolaware.store import MemoryStore

ROOM = 2_000_000
PAGE = "word " * 6_000


def talker(clock=None, **store):
    return pipeline(scripted(), store=MemoryStore(**{"max_bytes": ROOM, **store}), clock=clock, redact=False)


async def fill(chat, user, conversation=None):
    """Talk until something is not saved, and count what was."""
    for count in range(100):
        turn = await chat.run(PAGE, user=user, conversation_id=f"{conversation or user}-{count}")
        if turn.status != "completed":
            assert turn.error.code in ("conversation_not_saved", "store_unavailable")
            return count
    raise AssertionError("The store never filled up.")


async def test_a_user_who_fills_their_room_is_told_loses_nothing_and_leaves_room_for_others(caplog):
    chat = talker()
    await chat.run("Hi", user="ada", conversation_id="old")
    count = await fill(chat, "bob")
    assert 0.1 * ROOM < count * len(PAGE) <= 0.2 * ROOM
    assert "MemoryStore(max_bytes=" in caplog.text
    assert (await chat.conversations.messages("bob-0", user="bob"))[0].content.split() == PAGE.split()
    assert (await chat.run(PAGE, user="ada", conversation_id="old")).status == "completed"
    assert len(await chat.conversations.messages("old", user="ada")) == 4
    await chat.conversations.erase("bob")
    assert await fill(chat, "bob") >= count - 1


async def test_only_a_conversation_that_has_long_been_idle_makes_room_and_that_is_logged(caplog):
    chat = talker(clock := Clock())
    await chat.run("Hi", user="ada", conversation_id="old")
    await fill(chat, "bob")
    assert "conversation_dropped" not in caplog.text
    clock.advance(hours=2)
    assert await fill(chat, "bob", "later") > 5
    assert "event='conversation_dropped' conversation_id='bob-0' limit='max_bytes'" in caplog.text
    assert len(await chat.conversations.messages("old", user="ada")) == 2


async def test_a_conversation_past_the_count_is_dropped_aloud(caplog):
    chat = talker(max_conversations=1)
    for name in "ab":
        await chat.run("Hi", user="ada", conversation_id=name)
    assert "conversation_id='a' limit='max_conversations'" in caplog.text


async def test_a_pause_is_refused_where_there_is_no_room_and_every_earlier_one_can_be_resumed():
    paid, store = [], MemoryStore(max_bytes=ROOM)
    pay, paused = Tool("pay", handler=lambda bill: paid.append(bill)), []
    llm = scripted(selector=lambda _: plan(("pay", {"bill": len(paused)})))
    chat = pipeline(llm, [pay], {"confirm": ["pay"]}, store=store, redact=False)
    while (turn := await chat.run(PAGE[:10_000], user="bob")).status == "needs_approval":
        paused.append(turn.correlation_id)
        assert len(paused) < 100
    assert (codes(turn), len(paused) > 1) == (["store_unavailable"], True)
    assert (await chat.run("Pay", user="ada")).status == "needs_approval"
    for name in paused:
        assert (await chat.resume(name, user="bob", approve=["s1"])).status == "completed"
    assert len(paid) == len(paused)


async def test_large_audits_make_room_before_small_ones():
    chat = talker(max_turns=20)
    small = await chat.run("Hi")
    large = [await chat.run(PAGE) for _ in range(12)]
    kept = [bool(await chat.audit(turn.correlation_id)) for turn in (small, large[0], large[-1])]
    assert kept == [True, False, True]


@pytest.mark.parametrize("rows", [10, 5_000])
async def test_a_message_comes_back_whole_however_it_is_kept(rows):
    series = [[n, n / 2] for n in range(rows)]
    chat = pipeline(
        scripted(("read", {})), [Tool("read", handler=lambda: series, read_only=True)], redact=False
    )
    await chat.run("Go", user="ada", conversation_id="c")
    assert (await chat.conversations.messages("c", user="ada"))[1].tool_results[0].result == series


@pytest.mark.parametrize("last", ["bob", "carol"])
async def test_a_user_with_many_conversations_pushes_out_only_their_own(last):
    chat = talker(max_conversations=20)
    await chat.run("Hi", user="ada", conversation_id="old")
    for number in range(25):
        await chat.run("Hi", user="bob", conversation_id=f"bob-{number}")
    await chat.run("Hi", user=last, conversation_id="new")
    assert len(await chat.conversations.messages("old", user="ada")) == 2
    assert {c.id for c in await chat.conversations.list("bob")} - {"new"} == {
        f"bob-{n}" for n in range(7, 25)
    }


@pytest.mark.parametrize("limit", ["max_conversations", "max_bytes"])
async def test_a_user_whose_conversation_was_dropped_is_told_once(limit):
    chat = talker(clock := Clock(), **{limit: 10 if limit == "max_conversations" else 1_000_000})
    await chat.run("My order is 4711.", user="ada", conversation_id="old")
    for number in range(20):
        clock.advance(hours=2)
        await chat.run(PAGE[:20_000], user=f"user-{number}", conversation_id=f"c{number}")
    told, after = [await chat.run("Which order?", user="ada", conversation_id="old") for _ in range(2)]
    assert (told.status, "could not read our earlier messages" in told.reply) == ("degraded", True)
    assert (after.status, len(await chat.conversations.messages("old", user="ada"))) == ("completed", 4)
