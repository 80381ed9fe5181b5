"""The bars of real turns, on a scripted model and a clock that only the script moves."""

import asyncio

from tests.support.turns import NEEDS_TOOLS, Clock, pipeline, scripted
from toolaware import AuditEvent, ToolContext, tool
from toolaware.errors import ModelError
from toolaware.integrations.viewer.causes import causes
from toolaware.integrations.viewer.waterfall import waterfall
from toolaware.tools import NeedsUser


async def bars(turns, turn, *kinds):
    spans = waterfall(await turns.audit(turn.correlation_id))
    return [(span.name, span.start, span.end, span.outcome) for span in spans if span.kind in kinds]


async def test_the_wait_for_approval_takes_no_room():
    clock = Clock()

    def route(call):
        clock.advance(milliseconds=100)
        return NEEDS_TOOLS

    @tool
    def send() -> None:
        """Send it."""
        clock.advance(milliseconds=40)

    turns = pipeline(scripted(("send", {}), router=route), [send], {"confirm": ["send"]}, clock=clock)
    turn = await turns.run("Hi", user="ada")
    clock.advance(minutes=5)
    await turns.resume(turn.correlation_id, user="ada", approve=["s1"])
    assert (await bars(turns, turn, "model"))[0] == ("scripted", 0, 100, "ok")
    assert ("router", 0, 100, "ok") in await bars(turns, turn, "phase")
    assert await bars(turns, turn, "step", "pause") == [
        ("s1 send", 100, 100, "awaiting_approval"),
        ("paused", 100, 100, "ok"),
        ("resumed", 100, 100, "ok"),
        ("s1 send", 100, 140, "ok"),
    ]


async def test_a_step_that_asks_the_user_is_marked_as_waiting():
    @tool
    def book(ctx: ToolContext) -> None:
        """Book it."""
        if ctx.answer is None:
            raise NeedsUser("Pay first", url="https://pay.example")

    turns = pipeline(scripted(("book", {})), [book], clock=Clock())
    turn = await turns.run("Hi", user="ada")
    await turns.resume(turn.correlation_id, user="ada", answers={turn.pending[0].request.id: {}})
    assert [outcome for *_, outcome in await bars(turns, turn, "step")] == ["awaiting_answer", "ok"]


async def test_a_retried_call_is_one_bar_and_a_failed_one_marks_its_phase():
    router = [ModelError("busy", retryable=True, retry_after=0.001), NEEDS_TOOLS]
    turns = pipeline(
        scripted(("gone", {}), router=router, selector=ModelError("down")),
        [tool(name="a")(lambda: 1)],
        clock=Clock(),
        mode="full",
    )
    turn = await turns.run("Hi")
    assert [bar[3] for bar in await bars(turns, turn, "model")] == ["ok", "model_error", "ok"]
    assert ("selector", 0, 0, "model_error") in await bars(turns, turn, "phase")


async def test_a_loops_last_round_is_named_and_is_no_failure():
    turns = pipeline(scripted(("a", {})), [tool(name="a")(lambda: 1)], clock=Clock())
    turn = await turns.run("Hi")
    phases = [(name, outcome) for name, *_, outcome in await bars(turns, turn, "phase")]
    assert phases[2:5] == [("selector", "ok"), ("runner", "ok"), ("selector: no further call", "ok")]
    assert causes(await turns.audit(turn.correlation_id)) == []


async def test_a_call_that_is_cancelled_ends_there():
    clock, called = Clock(), asyncio.Event()

    async def hang(call):
        clock.advance(seconds=2)
        called.set()
        await asyncio.Event().wait()

    turns = pipeline(scripted(router=hang), [tool(name="a")(lambda: 1)], clock=clock)
    running = asyncio.create_task(turns.run("Hi", user="ada", correlation_id="c"))
    await called.wait()
    turn = await turns.cancel("c", user="ada")
    await asyncio.wait([running])
    assert await bars(turns, turn, "model") == [("scripted", 0, 2000, "stopped")]


def test_overlapping_calls_each_get_their_own_response():
    clock, events = Clock(), []
    for kind, data in [
        ("model_request", {"model": "first"}),
        ("model_request", {"model": "second"}),
        ("model_response", {"elapsed_ms": 20}),
        ("model_response", {"elapsed_ms": 20}),
    ]:
        events.append(AuditEvent(correlation_id="c", seq=len(events), at=clock(), kind=kind, data=data))
        clock.advance(milliseconds=10)
    assert [(span.name, span.seqs) for span in waterfall(events)] == [("first", [0, 2]), ("second", [1, 3])]
