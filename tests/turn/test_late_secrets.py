"""A secret that becomes known late in a turn leaves what the turn had already recorded."""

import asyncio
import threading

import pytest

from tests.support.turns import KEY, assert_replays, audit_text, pipeline, plan, scripted
from toolaware import Tool, ToolContext
from toolaware.llm import LLMReply, ToolCall

CODE = "Zq7-rivet-4410"


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def stored(request, tmp_path):
    if request.param == "postgres":
        return {"store": request.getfixturevalue("postgres").new_database(), "secret_key": KEY}
    return {"store": f"sqlite:///{tmp_path}/t.db", "secret_key": KEY} if request.param == "sqlite" else {}


def set_alarm(code: str, ctx: ToolContext):
    ctx.hide(code)


async def whole_record(chat, turn):
    return await audit_text(chat, turn) + str(await chat.records.find())


@pytest.mark.parametrize("way", ["run", "submit", "approve"])
@pytest.mark.parametrize("code", [CODE, f"ada@example.com/{CODE}"])
async def test_what_a_write_hides_leaves_the_events_that_were_stored_before_it(stored, way, code):
    gate = {"confirm": ["set_alarm"] if way == "approve" else []}
    async with pipeline(scripted(("set_alarm", {"code": code})), [set_alarm], gate, **stored) as chat:
        if way == "submit":
            await chat.submit(f"Set it to {code}", user="ada", correlation_id="t")
        turn = await chat.run(f"Set it to {code}", user="ada", correlation_id="t")
        if way == "approve":
            assert CODE in await whole_record(chat, turn)
            turn = await chat.resume("t", user="ada", approve=["s1"])
        assert turn.status == "completed"
        assert "rivet" not in await whole_record(chat, turn)
        events = await chat.audit("t")
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        if code == CODE:
            assert events[0].data["message"] == "Set it to [SECRET_1]"
            await assert_replays(chat, turn)


async def watched(chat):
    return [event.public() async for event in chat.watch("t", user="ada")]


async def watched_again(llm, pauses=False, **keywords):
    """The events of a turn whose tool hides the code only after a first watcher has seen the call."""
    seen = threading.Event()

    def set_alarm(code: str, ctx: ToolContext):
        seen.wait(10)
        ctx.hide(code)

    async with pipeline(llm, [set_alarm], {"confirm": ["set_alarm"] if pauses else []}, **keywords) as chat:
        await chat.submit("Set it", user="ada", correlation_id="t")
        async for event in chat.watch("t", user="ada"):
            if event.type in ("tool_started", "done"):
                seen.set()
        if pauses:
            await chat.resume("t", user="ada", approve=["s1"])
        return await watched(chat)


@pytest.mark.parametrize("pauses", [False, True])
async def test_it_leaves_the_feed_that_a_watcher_reads_from_the_start(stored, pauses):
    events = await watched_again(scripted(("set_alarm", {"code": CODE})), pauses, **stored)
    assert events[-1]["result"]["status"] == "completed"
    assert [event["args"] for event in events if event["type"] == "tool_started"] == [{"code": "[SECRET_1]"}]
    assert "rivet" not in str(events)


async def test_it_leaves_a_text_that_was_streamed_in_pieces():
    lead = "I will do that for you. " * 20

    class Announcing:
        async def generate(self, request):
            if request.called:
                yield LLMReply(text="Done.")
                return
            for piece in (pieces := [lead, "I set ", "open ", "sesame ", "now."]):
                yield piece
            yield LLMReply(text="".join(pieces), tool_calls=(ToolCall("set_alarm", {"code": "open sesame"}),))

    events = await watched_again(Announcing(), mode="fast")
    assert "".join(event.get("delta", "") for event in events) == lead + "I set [SECRET_1] now.\n\nDone."


@pytest.mark.parametrize("mode", ["fast", "full"])
async def test_it_leaves_the_messages_that_the_turn_stored_before_a_pause(stored, mode):
    llm = scripted(
        selector=lambda request: plan(*[("set_alarm", {"code": CODE})][: "Set it" in request.user_message])
    )
    async with pipeline(llm, [set_alarm], {"confirm": ["set_alarm"]}, mode=mode, **stored) as chat:
        own = {"user": "ada", "conversation_id": "c"}
        await chat.run("Hello " * 5000, **own)
        paused = await chat.run(f"Set it to {CODE}", **own)
        before = await chat.conversations.messages("c", user="ada")
        assert CODE in before[2].content and CODE in before[3].content
        await chat.resume(paused.correlation_id, user="ada", approve=["s1"])
        after = await chat.conversations.messages("c", user="ada")
        assert [(m.seq, m.id, m.at) for m in after[:4]] == [(m.seq, m.id, m.at) for m in before]
        assert (after[:2], after[2].content) == (before[:2], "Set it to [SECRET_1]")
        assert after[3].pending[0].args == {"code": "[SECRET_1]"}
        assert "rivet" not in str(after)
        asked = len(llm.calls)
        await chat.run("Thanks", **own)
        assert "rivet" not in str(llm.calls[asked:])


async def test_what_a_later_result_names_as_a_secret_leaves_them_too(stored):
    tools = [
        Tool("save", handler=lambda: None),
        Tool("read", handler=lambda: {"password": CODE}, read_only=True),
    ]
    llm = scripted(selector=[plan(("save", {}), replan=True), plan(("read", {}))])
    async with pipeline(llm, tools, **stored) as chat:
        assert "rivet" not in await whole_record(chat, await chat.run(f"Is {CODE} still right?"))


async def test_so_does_what_a_write_hides_after_its_turn_has_ended(stored):
    go = threading.Event()

    def slow(ctx: ToolContext):
        go.wait(30)
        ctx.hide(CODE)

    async with pipeline(scripted(("slow", {})), [Tool("slow", handler=slow, timeout=0.2)], **stored) as chat:
        turn = await chat.run(f"Set it to {CODE}", user="ada", conversation_id="c")
        go.set()
        async with asyncio.timeout(30):
            while "rivet" in await whole_record(chat, turn) + str(await chat.conversations.export("ada")):
                await asyncio.sleep(0.01)


async def test_no_byte_of_it_stays_in_a_sqlite_file(tmp_path):
    llm = scripted(("set_alarm", {"code": CODE}))
    async with pipeline(llm, [set_alarm], store=f"sqlite:///{tmp_path}/t.db") as chat:
        await chat.audit((await chat.run(f"Set it to {CODE}")).correlation_id)
        assert not any(b"rivet" in path.read_bytes() for path in tmp_path.iterdir())
