import asyncio
from contextlib import aclosing

import pytest

from tests.support.turns import phases, pipeline, scripted
from toolaware import Tool


class Gate:
    """Work that waits until the test lets it finish."""

    def __init__(self):
        self.entered, self.open, self.outcome = asyncio.Event(), asyncio.Event(), None

    async def __call__(self, *arguments):
        self.entered.set()
        try:
            await self.open.wait()
        except asyncio.CancelledError:
            self.outcome = "stopped"
            raise
        self.outcome = "finished"
        return "ok"


async def ending(chat):
    events = await chat.audit("t")
    steps = [event.data["error_code"] for event in events if event.kind == "tool_finished"]
    return events[-1].kind, events[-1].data["status"], steps


@pytest.mark.parametrize("waits_in", ["model", "read"])
async def test_cancelling_stops_model_calls_and_reads_and_closes_the_audit(waits_in):
    gate = Gate()
    llm = scripted(("read", {}), **({"router": gate} if waits_in == "model" else {}))
    chat = pipeline(llm, [Tool("read", handler=gate, read_only=True)])
    task = asyncio.create_task(chat.run("Go", correlation_id="t"))
    await gate.entered.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert gate.outcome == "stopped"
    assert await ending(chat) == ("turn_finished", "cancelled", ["cancelled"] * (waits_in == "read"))


@pytest.mark.parametrize("cancels", [1, 3])
async def test_a_started_write_finishes_and_is_recorded_and_the_next_does_not_start(cancels):
    gate, later = Gate(), Gate()
    llm = scripted(("first", {}), ("second", {}))
    chat = pipeline(llm, [Tool("first", handler=gate), Tool("second", handler=later)])
    task = asyncio.create_task(chat.run("Go", correlation_id="t"))
    await gate.entered.wait()
    for _ in range(cancels):
        task.cancel()
        await asyncio.sleep(0.01)
    gate.open.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await chat.run("Go", correlation_id="t")).status == "cancelled"
    assert (gate.outcome, later.entered.is_set(), phases(llm)) == ("finished", False, ["router"])
    assert await ending(chat) == ("turn_finished", "cancelled", [None, "cancelled"])


async def test_a_reader_that_leaves_the_stream_cancels_the_turn():
    gate = Gate()
    chat = pipeline(scripted(("read", {})), [Tool("read", handler=gate, read_only=True)])
    async with aclosing(chat.stream("Go", correlation_id="t")) as events:
        await anext(events)
        await gate.entered.wait()
    assert (gate.outcome, await ending(chat)) == ("stopped", ("turn_finished", "cancelled", ["cancelled"]))
