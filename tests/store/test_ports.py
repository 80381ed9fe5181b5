"""What every store does, whatever it keeps its data in."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import pytest

from toolaware.dto import (
    Attachment,
    AuditEvent,
    Conversation,
    PhaseUsage,
    StoredMessage,
    ToolResult,
    TurnSummary,
    UsageRow,
)
from toolaware.store import MemoryStore, TurnFilter, TurnRecord
from toolaware.store.erasure import Author
from toolaware.store.ports import DIGEST_PREFIX
from toolaware.store.sql import SQLStore, audit

START = datetime(2026, 3, 1, 12, 0, 0, 123456, UTC)
ODD = "a\0b \ud800 \udfff \uffff0041 \\u0000 '\"%s :x é😀\n"
ALL = TurnFilter()


@pytest.fixture(
    params=[
        "memory",
        "sqlite-memory",
        "sqlite",
        *(pytest.param(kind, marks=pytest.mark.heavy) for kind in ("postgres", "pgbouncer")),
    ]
)
async def store(request, database_url):
    store = MemoryStore() if request.param == "memory" else SQLStore(database_url(request.param))
    yield store
    await store.aclose()


def at(seconds):
    return START + timedelta(seconds=seconds)


def event(turn, seq, **fields):
    return AuditEvent(**{"correlation_id": turn, "seq": seq, "at": START, "kind": "prompt"} | fields)


def summary(turn, second=0, **fields):
    return TurnSummary(**{"correlation_id": turn, "status": "completed", "started_at": at(second)} | fields)


def record(turn="t", **fields):
    return TurnRecord(**{"correlation_id": turn, "user_id": "ann", "fingerprint": "f", "version": 1} | fields)


def conversation(id="c", user_id="ann", second=0):
    return Conversation(id=id, user_id=user_id, created_at=START, updated_at=at(second))


def message(id, **fields):
    return StoredMessage(
        **{"id": id, "role": "user", "content": id, "at": START, "correlation_id": "t"} | fields
    )


async def found(store, limit=100, before=None, **where):
    return [turn.correlation_id for turn in await store.find_turns(TurnFilter(**where), limit, before)]


async def three_turns(store):
    def used(model, cost):
        return PhaseUsage(model=model, calls=2, input_tokens=10, output_tokens=1, cost_usd=cost)

    turns = [
        summary("a", 0, user_id="ann", tools={"x": 2, "y": 1}, models=[used("m", 0.5), used("m", 0.25)]),
        summary(
            "b", 1, user_id="bob", tools={"x": 1}, models=[used("m", 1), used("x", None)], status="failed"
        ),
        summary("c", 2, user_id="ann", conversation_id="talk"),
    ]
    await store.append_audit([event(t.correlation_id, 1, user_id=t.user_id) for t in turns], turns)


async def test_what_was_never_stored_is_absent(store):
    await store.append_audit([], [])
    for id in ("nothing", ODD):
        assert (
            await store.read_audit(id) == await store.read_feed(id, 0) == await store.read_messages(id) == []
        )
        assert (
            await store.get_summary(id)
            is await store.load_turn(id)
            is await store.get_conversation(id)
            is None
        )
    assert await store.find_turns(ALL, 10) == await store.total_usage(ALL, "user") == []


async def test_events_come_back_whole_in_order_and_a_repeat_is_skipped(store):
    first = event("t", 2, phase="router", user_id="007", data={"n": [1, 2.5, None, {"k": True}]}, version=3)
    await store.append_audit([event("t", 10), first, event("t", 2, kind="repeat"), event("other", 1)], [])
    await store.append_audit([event("t", 2, kind="repeat"), event("t", 1)], [])
    assert await store.read_audit("t") == [event("t", 1), first, event("t", 10)]


async def test_a_batch_of_thousands_is_stored(store):
    ids = [f"t{n}" for n in range(400)]
    await store.append_audit([event(id, n) for id in ids for n in range(15)], [summary(id) for id in ids])
    assert len(await store.read_audit("t399")) == 15
    assert await store.total_usage(ALL, "user") == [UsageRow(key="", turns=400)]


async def test_the_last_summary_wins_with_its_tools(store):
    await store.append_audit([], [summary("t", tools={"old": 1}, status="needs_approval")])
    last = summary("t", 5, tools={"new": 1}, rating=-1, agent_id="a", error_code="e", elapsed_ms=0.1)
    await store.append_audit([], [summary("t", tools={"between": 1}), last])
    assert await store.get_summary("t") == last
    assert await found(store, tool="old") == await found(store, status="needs_approval") == []
    assert await store.total_usage(ALL, "tool") == [UsageRow(key="new", turns=1, calls=1)]


async def test_filters_narrow_the_turns_alone_and_together(store):
    await three_turns(store)
    assert await found(store) == ["c", "b", "a"]
    assert await found(store, user_id="ann") == ["c", "a"]
    assert await found(store, user_id="") == await found(store, tool="m") == []
    assert await found(store, tool="x") == ["b", "a"]
    assert await found(store, status="failed") == ["b"]
    assert await found(store, conversation_id="talk") == ["c"]
    assert await found(store, since=at(1).astimezone(timezone(timedelta(hours=9))), until=at(2)) == ["b"]
    assert await found(store, tool="x", user_id="ann", status="completed", until=at(1)) == ["a"]


@pytest.mark.parametrize("tool", [None, "x"])
async def test_pages_miss_and_repeat_nothing_when_turns_share_a_time(store, tool):
    whole_second = -0.123456
    turns = [summary(id, n % 2 * whole_second, tools={"x": 1}) for n, id in enumerate("aBcD-é_Z1")]
    await store.append_audit([], turns)
    seen, before = [], None
    while page := await store.find_turns(TurnFilter(tool=tool), 2, before):
        seen += page
        before = (page[-1].started_at, page[-1].correlation_id)
    assert seen == sorted(turns, key=lambda turn: (turn.started_at, turn.correlation_id), reverse=True)


async def test_usage_is_totalled_by_user_tool_and_model(store):
    async def totals(by, **where):
        return [tuple(row.model_dump().values()) for row in await store.total_usage(TurnFilter(**where), by)]

    await three_turns(store)
    assert await totals("user") == [("ann", 2, 4, 20, 2, 0.75), ("bob", 1, 4, 20, 2, 1)]
    assert await totals("tool") == [("x", 2, 3, 40, 4, 1.75), ("y", 1, 1, 20, 2, 0.75)]
    assert await totals("model") == [("m", 2, 6, 30, 3, 1.75), ("x", 1, 2, 10, 1, 0)]
    assert await totals("tool", tool="y") == [("x", 1, 2, 20, 2, 0.75), ("y", 1, 1, 20, 2, 0.75)]
    assert await totals("model", user_id="ann") == [("m", 1, 4, 20, 2, 0.75)]
    assert await totals("user", tool="x", since=at(1)) == [("bob", 1, 4, 20, 2, 1)]


async def test_pruning_takes_whole_turns_and_events_that_have_no_summary(store, monkeypatch):
    monkeypatch.setattr(audit, "PRUNE_BATCH", 1)
    await three_turns(store)
    late = event("lost", 2, at=at(9), user_id="ann")
    await store.append_audit([event("lost", 1), late, event("a", 2, at=at(9))], [])
    assert await store.prune_audit(TurnFilter(until=at(2))) == 2
    assert await found(store) == ["c"]
    assert await store.read_audit("a") == await store.total_usage(ALL, "tool") == []
    assert len(await store.read_audit("c")) == 1
    assert await store.prune_audit(TurnFilter(user_id="bob")) == 0
    assert await store.prune_audit(TurnFilter(conversation_id="talk")) == 1
    assert await store.read_audit("lost") == [late]
    assert await store.prune_audit(TurnFilter(user_id="ann")) == 0
    assert await store.read_audit("lost") == []


async def test_pruning_by_tool_leaves_other_turns(store):
    await three_turns(store)
    assert await store.prune_audit(TurnFilter(tool="y")) == 1
    assert await found(store) == ["c", "b"]


async def test_any_text_is_stored_and_found(store):
    long = "".join(str(n * 7919) for n in range(3000))
    turn = summary("t", message=ODD, tools={ODD: 1, long: 1, "": 1}, models=[PhaseUsage(model=ODD)])
    line = event("t", 1, kind=ODD, phase=ODD, data={ODD: [ODD, float("inf"), 2**70]})
    await store.append_audit([line], [turn])
    assert await store.read_audit("t") == [line]
    for tool in turn.tools:
        assert await store.find_turns(TurnFilter(tool=tool), 5) == [turn]
    assert [row.key for row in await store.total_usage(ALL, "tool")] == sorted(turn.tools)
    assert [row.key for row in await store.total_usage(ALL, "model")] == [ODD]

    said = message("m", seq=1, content=ODD, tool_results=[ToolResult(tool_id=ODD, result={ODD: ODD})])
    await store.add_conversation(conversation())
    await store.update_conversation("c", {"summary": ODD, "model": ODD})
    await store.append_messages("c", [said])
    assert await store.read_messages("c") == [said]
    assert await store.get_conversation("c") == conversation().model_copy(
        update={"summary": ODD, "model": ODD}
    )


async def test_a_record_is_stored_only_over_the_version_before_it(store):
    second = record(
        version=2, state="paused", status="needs_approval", conversation_id="c", submitted=True,
        cancel_requested=True, owner="w", lease_until=1772366400.123456, expires_at=2e9, claims=("s1", ODD),
        journal="j", result="r",
    )  # fmt: skip
    attempts = [
        record(version=0),
        second,
        record(),
        record(),
        replace(second, version=3),
        second,
        second,
        record(),
    ]
    assert [await store.save_turn(r) for r in attempts] == [
        False,
        False,
        True,
        False,
        False,
        True,
        False,
        False,
    ]
    assert await store.load_turn("t") == second


async def test_the_digests_of_a_long_history_are_loaded_at_once(store):
    names = [f"{DIGEST_PREFIX}{number}" for number in range(6_000)]
    digest = record(names[-1], state="ended", status="untrusted")
    await store.save_turn(digest)
    await store.save_turn(record("other"))
    assert await store.load_turns(names) == [digest]


async def test_one_of_many_threads_and_loops_wins_each_version(store):
    def save(attempt):
        return asyncio.run(store.save_turn(attempt))

    with ThreadPoolExecutor(6) as threads:
        for version in (1, 2, 3):
            won = list(threads.map(save, [record(version=version, owner=str(n)) for n in range(12)]))
            assert won.count(True) == 1
            assert (await store.load_turn("t")).owner == str(won.index(True))


async def test_a_feed_keeps_its_order_and_goes_with_its_record(store):
    await store.append_feed("t", "too early")
    await store.save_turn(record())
    for item in "abc":
        await store.append_feed("t", item)
    await store.save_turn(record(version=2, state="ended"))
    assert await store.read_feed("t", 1) == ["b", "c"]
    await asyncio.gather(*(store.append_feed("t", str(n)) for n in range(10)))
    assert sorted(await store.read_feed("t", 3)) == list("0123456789")
    await store.delete_turns(user_id="ann")
    assert await store.save_turn(record())
    assert await store.read_feed("t", 0) == []


@pytest.mark.parametrize(
    ("where", "left"),
    [
        ({"expired_by": 10}, "b"),
        ({"expired_by": 0}, "abc"),
        ({"user_id": "ann"}, "c"),
        ({"conversation_id": "talk"}, "a"),
        ({"user_id": "ann", "conversation_id": "talk"}, "ac"),
    ],
)
async def test_records_that_match_everything_given_are_deleted(store, where, left):
    await store.save_turn(record("a", expires_at=10))
    await store.save_turn(record("b", expires_at=11, conversation_id="talk"))
    await store.save_turn(record("c", expires_at=9, conversation_id="talk", user_id="bob"))
    await store.delete_turns(**where)
    assert [id for id in "abc" if await store.load_turn(id)] == list(left)


async def test_a_conversation_stays_with_whoever_came_first(store):
    stored = await asyncio.gather(*(store.add_conversation(conversation(user_id=str(n))) for n in range(8)))
    assert stored == [await store.get_conversation("c")] * 8


async def test_an_update_sets_only_its_fields(store):
    await store.add_conversation(conversation())
    for changes in ({"summary_seq": 4, "summary_untrusted": True}, {"last_turn": "t"}, {}):
        await store.update_conversation("c", changes)
    await store.update_conversation("absent", {"model": "m"})
    stored = await store.get_conversation("c")
    assert (stored.summary_seq, stored.summary_untrusted, stored.last_turn, stored.model) == (
        4,
        True,
        "t",
        None,
    )


async def test_conversations_are_listed_by_their_latest_message(store):
    for second, id in enumerate("abc"):
        await store.add_conversation(conversation(id, second=second))
    await store.add_conversation(conversation("d", "bob"))
    await store.append_messages("a", [message("1"), message("2", at=at(9))])
    assert [c.id for c in await store.list_conversations("ann", 10, 0)] == ["a", "c", "b"]
    assert [c.id for c in await store.list_conversations("ann", 1, 1)] == ["c"]


async def test_messages_are_numbered_without_gaps_or_repeats(store):
    async def read(**window):
        return [(m.seq, m.id) for m in await store.read_messages("c", **window)]

    await store.add_conversation(conversation())
    for batch in ("ab", "", "bccd", "a"):
        await store.append_messages("c", [message(id, seq=99) for id in batch])
    assert await read() == await read(last=9) == [(1, "a"), (2, "b"), (3, "c"), (4, "d")]
    assert await read(after=2) == await read(last=2) == await read(after=2, last=3) == [(3, "c"), (4, "d")]
    assert await read(last=0) == await read(after=4) == []


async def test_an_erased_conversation_takes_no_more_messages(store):
    await store.add_conversation(conversation())
    await store.append_messages("c", [message("a")])
    await store.delete_conversation("c")
    await store.append_messages("c", [message("b")])
    assert await store.get_conversation("c") is None
    await store.add_conversation(conversation(user_id="bob"))
    assert await store.read_messages("c") == []


async def test_a_closed_store_works_again(store):
    saving = asyncio.ensure_future(store.save_turn(record()))
    await asyncio.sleep(0)
    await store.aclose()
    await store.aclose()
    assert await saving
    assert await store.load_turn("t") == record()


@pytest.mark.parametrize(("after", "kept_summary"), [(2, "They talked."), (1, "")])
async def test_later_messages_are_dropped_with_a_summary_that_covers_any(store, after, kept_summary):
    def said(*ids):
        return [StoredMessage(id=id, role="user", content=id, at=START, correlation_id="t") for id in ids]

    for name in ("c", "other"):
        await store.add_conversation(Conversation(id=name, user_id="ann", created_at=START, updated_at=START))
        await store.append_messages(name, said("a", "b", "c"))
    await store.update_conversation("c", {"summary": "They talked.", "summary_seq": 2})
    await store.drop_messages("c", after)
    await store.drop_messages("unknown", 0)
    await store.append_messages("c", said("c"))
    assert [(m.seq, m.id) for m in await store.read_messages("c")] == list(enumerate([*"ab"[:after], "c"], 1))
    assert (await store.get_conversation("c")).summary == kept_summary
    assert len(await store.read_messages("other")) == 3


async def test_a_feeds_item_is_amended_in_its_place(store):
    for name in ("t", "other"):
        await store.save_turn(replace(record(), correlation_id=name))
        for item in "abc":
            await store.append_feed(name, item)
    for name, items in [("t", {"b": "new", "x": "y"}), ("t", {}), ("gone", {"a": "b"})]:
        await store.amend_feed(name, items)
    assert [await store.read_feed(name, 0) for name in ("t", "other")] == [["a", "new", "c"], list("abc")]


async def test_only_a_stored_message_of_the_authors_is_amended_and_it_keeps_its_files(store):
    await store.add_conversation(conversation())
    files = [Attachment(data=b"%PDF-1.4", media_type="application/pdf")]
    await store.append_messages("c", [message(ODD).model_copy(update={"attachments": files}), message("b")])
    first, second = old = await store.read_messages("c")
    new = [
        first.model_copy(update={"content": ODD * 2}),
        second.model_copy(update={"id": "x", "content": "x"}),
    ]
    with Author("bob").writing():
        await store.amend_messages("c", new)
    await store.amend_messages("gone", new)
    assert await store.read_messages("c") == old
    await store.amend_messages("c", new)
    assert await store.read_messages("c") == [new[0], second]


async def test_only_the_same_users_stored_event_is_amended(store):
    old = [
        AuditEvent(correlation_id=ODD, seq=n, at=START, kind="k", user_id=ODD, data={"n": n})
        for n in (1, 2, 3)
    ]
    await store.append_audit(old, [])
    changes = [{}, {"seq": 2, "user_id": "bob"}, {"seq": 4}, {"correlation_id": "gone"}]
    await store.amend_audit([old[0].model_copy(update={"data": {"new": ODD}, **each}) for each in changes])
    assert [event.data for event in await store.read_audit(ODD)] == [{"new": ODD}, {"n": 2}, {"n": 3}]
    assert await store.read_audit("gone") == []
