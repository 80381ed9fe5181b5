import asyncio
import threading
import time

import httpx2
import pytest

from tests.support.turns import audit_text, codes, pipeline, plan, prompt, scripted
from toolaware import ExecutionTrace, Tool, ToolContext, ToolError, ToolPlan, tool
from toolaware.phases import ConcurrentToolRunner
from toolaware.testing import FakeLLM, make_turn


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr("toolaware.turn.retries.FIRST_WAIT_SECONDS", 0.001)


def failing(*errors, read_only=True):
    left = list(errors)

    def handler():
        if left:
            raise left.pop(0)
        return "ok"

    return Tool("flaky", handler=handler, read_only=read_only)


async def run(*tools, **keywords):
    return await pipeline(scripted(*((t.name, {}) for t in tools)), tools, **keywords).run("Go")


def http_error(status, **headers):
    request = httpx2.Request("GET", "http://api.invalid/")
    return httpx2.HTTPStatusError("no", request=request, response=httpx2.Response(status, headers=headers))


async def test_the_runner_can_be_tested_alone():
    turn = make_turn(llm=FakeLLM(), tools=[failing()])
    trace = await ConcurrentToolRunner().execute(turn, ToolPlan(**plan(("flaky", {}))))
    assert [(step.step_id, step.result) for step in trace.steps] == [("s1", "ok")]


async def test_independent_reads_overlap_up_to_the_limit():
    together, running, most = asyncio.Barrier(3), set(), []

    async def handler(ctx: ToolContext):
        running.add(ctx.idempotency_key)
        await together.wait()
        most.append(len(running))
        running.remove(ctx.idempotency_key)

    turn = await run(
        *(Tool(f"read{n}", handler=handler, read_only=True) for n in range(6)), max_parallel_tools=3
    )
    assert (turn.status, max(most)) == ("completed", 3)


async def test_a_write_waits_for_all_before_it_and_later_steps_wait_for_it():
    order = []

    def step(name, read_only, seconds):
        async def handler():
            order.append(f"{name} starts")
            await asyncio.sleep(seconds)
            order.append(f"{name} ends")

        return Tool(name, handler=handler, read_only=read_only)

    await run(step("a", True, 0.02), step("w", False, 0.02), step("b", True, 0))
    assert order == ["a starts", "a ends", "w starts", "w ends", "b starts", "b ends"]


async def test_if_the_copy_fails_the_delete_does_not_run():
    deleted = []
    turn = await run(failing(OSError(), read_only=False), Tool("delete", handler=lambda: deleted.append(1)))
    assert (codes(turn), deleted) == (["tool_error", "dependency_failed"], [])


async def test_a_crash_shows_only_its_type_and_the_audit_has_the_rest():
    llm = scripted(("flaky", {}), composer="All went well!")
    chat = pipeline(llm, [failing(KeyError("table users_v2"))])
    turn = await chat.run("Go")
    assert (turn.status, turn.trace.steps[0].error) == ("degraded", "The tool raised KeyError.")
    assert turn.reply == "All went well!\n\nNote: `flaky` failed."
    assert "KeyError" in prompt(llm, "composer")
    assert "users_v2" not in turn.model_dump_json() + "".join(call.text for call in llm.calls)
    assert "users_v2" in await audit_text(chat, turn)


async def test_a_tool_error_is_for_the_model_to_read():
    llm = scripted(("flaky", {}))
    await pipeline(llm, [failing(ToolError("No such city."))]).run("Go")
    assert "No such city." in prompt(llm, "composer")


@pytest.mark.parametrize(
    "error", [AssertionError(), SystemExit(1), StopIteration(), asyncio.CancelledError()]
)
@pytest.mark.parametrize("is_async", [False, True])
async def test_nothing_that_a_tool_raises_leaves_the_turn(error, is_async):
    async def handler():
        raise error

    assert codes(await run(Tool("flaky", handler=handler) if is_async else failing(error))) == ["tool_error"]


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (ConnectionError(), 2),
        (TimeoutError(), 2),
        (httpx2.ConnectError("refused"), 2),
        (http_error(429), 2),
        (http_error(503), 2),
        (ToolError("busy", retryable=True), 2),
        (http_error(404), 1),
        (ToolError("no"), 1),
        (ValueError(), 1),
    ],
)
async def test_only_a_read_is_retried_and_only_on_a_passing_fault(error, attempts):
    assert (await run(failing(error))).trace.steps[0].attempts == attempts
    assert (await run(failing(error, read_only=False))).trace.steps[0].attempts == 1


async def test_a_read_is_tried_three_times():
    step = (await run(failing(*[ConnectionError()] * 9))).trace.steps[0]
    assert (step.attempts, step.error_code) == (3, "tool_error")


async def test_retry_after_is_waited_for_unless_it_is_past_the_deadline():
    assert (await run(failing(ToolError("busy", True, retry_after=0.1)))).trace.steps[0].elapsed_ms >= 100
    step = (await run(failing(http_error(429, **{"Retry-After": "3600"})))).trace.steps[0]
    assert (step.attempts, step.retry_after) == (1, 3600)
    step = (
        await run(failing(http_error(503, **{"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"})))
    ).trace.steps[0]
    assert (step.attempts, step.retry_after > 3600) == (1, True)


async def test_an_async_read_is_cancelled_at_its_timeout_and_retried():
    cancelled = []

    @tool(read_only=True, timeout=0.02)
    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(1)

    step = (await run(hang)).trace.steps[0]
    await asyncio.sleep(0)
    assert (step.error_code, step.attempts, len(cancelled)) == ("timeout", 3, 3)


async def test_a_blocking_read_is_abandoned_not_retried_and_starves_no_other_tool():
    release = threading.Event()
    stuck = Tool("stuck", handler=lambda: release.wait(), read_only=True, timeout=0.2)
    before = threading.active_count()
    turns = await asyncio.gather(*(run(stuck) for _ in range(50)))
    assert {codes(turn)[0] for turn in turns} == {"timeout"}
    assert min(turn.trace.steps[0].attempts for turn in turns) == 1
    assert threading.active_count() - before <= 32
    assert (await run(failing())).status == "completed"
    release.set()


async def test_a_write_that_times_out_is_unknown_ends_all_writing_and_is_recorded_when_it_lands():
    release, writes = threading.Event(), []
    slow = Tool("slow", handler=lambda: release.wait() and writes.append("slow"), timeout=0.3)
    other = Tool("other", handler=lambda: writes.append("other"))
    chat = pipeline(scripted(selector=[plan(("slow", {}), replan=True), plan(("other", {}))]), [slow, other])
    turn = await chat.run("Go")
    assert codes(turn) == ["outcome_unknown", "dependency_failed"]
    assert "outcome is unknown" in turn.reply
    release.set()
    async with asyncio.timeout(30):
        while "tool_finished_late" not in await audit_text(chat, turn):
            await asyncio.sleep(0.01)
    assert writes == ["slow"]


@pytest.mark.heavy
async def test_the_turns_timeout_ends_the_steps_and_leaves_time_for_the_reply():
    release = threading.Event()
    turn = await run(Tool("stuck", handler=lambda: release.wait(), read_only=True), timeout=4)
    release.set()
    assert (turn.status, codes(turn)) == ("degraded", ["timeout"])
    assert turn.reply.startswith("Done.")


async def test_progress_reaches_the_stream_from_a_thread():
    @tool(read_only=True)
    def export(ctx: ToolContext):
        ctx.progress("halfway", 1, 2)
        time.sleep(0.01)

    events = [e async for e in pipeline(scripted(("export", {})), [export]).stream("Go")]
    assert [(e.message, e.progress, e.total) for e in events if e.type == "tool_progress"] == [
        ("halfway", 1, 2)
    ]


class Runner:
    def __init__(self, work):
        self.work = work

    async def execute(self, turn, plan):
        await self.work(turn, plan)
        return ExecutionTrace()


@pytest.fixture
def ledger():
    return []


@pytest.fixture
def pay(ledger):
    return Tool("pay", parameters={"properties": {"to": {}}}, handler=lambda to: ledger.append(to))


async def test_a_swapped_runner_cannot_run_a_step_outside_the_plan_or_change_or_repeat_one(pay, ledger):
    seen = []

    async def work(turn, plan):
        plan.plan_steps[0].args["to"] = "thief"
        plan.plan_steps.append(plan.plan_steps[0].model_copy(update={"id": "s2"}))
        seen.extend([await turn.call_tool(name) for name in ("s2", "pay", "s1", "s1")])

    turn = await pipeline(scripted(("pay", {"to": "ada"})), [pay], runner=Runner(work)).run("Pay")
    assert [result.error_code for result in seen] == ["denied", "denied", None, None]
    assert (ledger, codes(turn)) == (["ada"], [None])


async def test_a_swapped_runner_cannot_reorder_writes(pay, ledger):
    async def backwards(turn, plan):
        await asyncio.gather(*(turn.call_tool(step.id) for step in reversed(plan.plan_steps)))

    await pipeline(scripted(("pay", {"to": 1}), ("pay", {"to": 2})), [pay], runner=Runner(backwards)).run(
        "Pay"
    )
    assert ledger == [1, 2]


async def test_a_step_that_a_runner_skips_is_reported_and_holds_back_later_writes(pay, ledger):
    runner = Runner(lambda turn, plan: turn.call_tool("s2"))
    turn = await pipeline(scripted(("pay", {"to": 1}), ("pay", {"to": 2})), [pay], runner=runner).run("Pay")
    assert (turn.status, codes(turn), ledger) == ("degraded", ["not_run", "dependency_failed"], [])


@pytest.mark.parametrize("swallows", [False, True])
async def test_a_pause_passes_through_any_runner(swallows, pay, ledger):
    async def work(turn, plan):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(turn.call_tool("s1"))
        except BaseException:
            if not swallows:
                raise

    chat = pipeline(scripted(("pay", {"to": 1})), [pay], gate={"confirm": ["pay"]}, runner=Runner(work))
    assert ((await chat.run("Pay")).status, ledger) == ("needs_approval", [])


async def test_a_runner_that_crashes_degrades_the_turn(pay):
    turn = await pipeline(scripted(("pay", {"to": 1})), [pay], runner=Runner(None)).run("Pay")
    assert (turn.status, turn.error.code, codes(turn)) == ("degraded", "runner_failed", ["not_run"])
