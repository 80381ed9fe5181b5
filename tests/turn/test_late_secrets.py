"""A secret that becomes known late in a turn leaves what the turn had already recorded."""

import asyncio
import threading

import pytest

from tests.support.turns import KEY, assert_replays, audit_text, pipeline, plan, scripted
from toolaware import Tool, ToolContext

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
        turn = await chat.run(f"Set it to {CODE}")
        go.set()
        async with asyncio.timeout(30):
            while "rivet" in await whole_record(chat, turn):
                await asyncio.sleep(0.01)


async def test_no_byte_of_it_stays_in_a_sqlite_file(tmp_path):
    llm = scripted(("set_alarm", {"code": CODE}))
    async with pipeline(llm, [set_alarm], store=f"sqlite:///{tmp_path}/t.db") as chat:
        await chat.audit((await chat.run(f"Set it to {CODE}")).correlation_id)
        assert not any(b"rivet" in path.read_bytes() for path in tmp_path.iterdir())
