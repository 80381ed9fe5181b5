"""Whole turns through the front door, on a scripted model."""

import asyncio
import contextvars
import json
import logging
import multiprocessing
import pickle
import re
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import pytest
import structlog

from tests.support.turns import NEEDS_TOOLS, NO_TOOLS, Clock, phases, pipeline, plan, prompt, scripted
from toolaware import (
    Agent,
    ConfigError,
    Message,
    Settings,
    ToolAwarePipeline,
    ToolContext,
    TurnResult,
    User,
    tool,
)
from toolaware.guards import Block, PermissionGate
from toolaware.phases import LLMRouter
from toolaware.testing import FakeLLM

WEEK = ("calendar.listEvents", {"start": "2027-01-04", "end": "2027-01-10"})


@tool(name="calendar.listEvents", read_only=True)
def list_events(start: date, end: date) -> list[dict]:
    """List the user's calendar events between two dates."""
    return [{"title": "Design review", "day": start, "days": (end - start).days}]


async def test_small_talk_runs_no_tool_and_takes_one_call():
    llm = scripted(composer="Hello there!")
    turn = await pipeline(llm, [list_events]).run("Hi", user="ada")
    assert (turn.status, turn.reply, turn.trace.steps, turn.summary) == (
        "completed",
        "Hello there!",
        [],
        None,
    )
    assert phases(llm) == ["router"]


@pytest.mark.parametrize("mode", ["fast", "full"])
async def test_a_calendar_question_passes_all_six_phases(mode):
    llm = scripted(WEEK, composer="You have a design review.")
    events = [
        event
        async for event in pipeline(llm, [list_events], mode=mode).stream("What's on next week?", user="ada")
    ]
    turn = events[-1].result

    started = [event.phase for event in events if event.type == "phase_started"]
    assert started == ["broker", "router", "selector", "runner", "selector", "summarizer", "composer"]
    assert [e.type for e in events if e.type.startswith("tool")] == ["tool_started", "tool_finished"]
    deltas = [event.delta for event in events if event.type == "text"]
    assert len(deltas) > 1
    assert "".join(deltas) == turn.reply == "You have a design review."
    assert {event.correlation_id for event in events} == {turn.correlation_id}
    assert uuid.UUID(turn.correlation_id).version == 4
    assert turn.status == "completed"
    assert turn.plan.selected_tool_ids == ["calendar.listEvents"]
    assert turn.trace.steps[0].result == [{"title": "Design review", "day": "2027-01-04", "days": 6}]
    assert "Design review" in prompt(llm, "composer")
    assert llm.calls[-1].tools == (llm.calls[0].tools if mode == "fast" else ())


async def test_a_result_survives_json_and_pickle():
    turn = await pipeline(scripted(WEEK), [list_events]).run(
        "Next week?", user=User("ada", timezone="Asia/Tokyo")
    )
    assert TurnResult.model_validate_json(turn.model_dump_json()) == turn
    assert pickle.loads(pickle.dumps(turn)) == turn


async def test_usage_is_counted_by_phase_with_its_model():
    llm = scripted(WEEK, model="tiny", price=(1.0, 2.0))
    usage = (await pipeline(llm, [list_events], mode="full").run("Next week?")).usage
    assert (usage.calls, list(usage.phases)) == (5, ["router", "selector", "summarizer", "composer"])
    assert usage.phases["router"].model == "tiny"
    assert usage.cost_usd == pytest.approx((usage.input_tokens + 2 * usage.output_tokens) / 1e6)


async def test_an_unknown_price_is_not_reported_as_free():
    assert (await pipeline(scripted()).run("Hi")).usage.cost_usd is None


async def test_200_concurrent_turns_cross_nothing():
    everyone_is_in = asyncio.Barrier(200)

    @tool(read_only=True)
    async def whoami(number: int, ctx: ToolContext):
        await everyone_is_in.wait()
        return f"{ctx.user.id}/{ctx.deps}/{ctx.correlation_id}/{number}"

    llm = scripted(
        selector=lambda call: plan(("whoami", {"number": int(re.search(r"ticket-(\d+)", call.text)[1])})),
        composer=lambda call: re.search(r'"(user-[^"]+)"', call.text)[1],
    )
    chat = pipeline(llm, [whoami])
    turns = await asyncio.gather(*(chat.run(f"ticket-{n}", user=f"user-{n}", deps=n) for n in range(200)))

    assert len({turn.correlation_id for turn in turns}) == 200
    for n, turn in enumerate(turns):
        assert turn.reply == f"user-{n}/{n}/{turn.correlation_id}/{n}"
        events = await chat.audit(turn.correlation_id)
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        assert set(re.findall(r"ticket-\d+", json.dumps([event.data for event in events]))) == {f"ticket-{n}"}


def test_run_sync_works_twice_from_threads_and_inside_a_loop():
    chat = pipeline(scripted(WEEK), [list_events])

    async def inside_a_loop():
        return chat.run_sync("Next week?")

    with ThreadPoolExecutor(8) as threads:
        turns = list(threads.map(chat.run_sync, ["Next week?"] * 16))
    turns += [chat.run_sync("Next week?"), asyncio.run(inside_a_loop()), asyncio.run(chat.run("Next week?"))]
    assert {turn.status for turn in turns} == {"completed"}


def test_run_sync_works_from_a_tool_of_a_run_sync_turn():
    inner = pipeline(scripted(composer="inner"))

    @tool(read_only=True)
    async def nested():
        return inner.run_sync("Hi").reply

    assert pipeline(scripted(("nested", {})), [nested]).run_sync("Hi").trace.steps[0].result == "inner"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_turns():
    chat = pipeline(scripted(WEEK), [list_events])
    chat.run_sync("Next week?")
    fork = multiprocessing.get_context("fork")
    statuses = fork.Queue()
    child = fork.Process(target=lambda: statuses.put(chat.run_sync("Next week?").status))
    child.start()
    assert statuses.get(timeout=30) == "completed"
    child.join()


def test_sync_has_the_other_methods():
    with pipeline(scripted(composer="Hello there")) as chat:
        events = list(chat.sync.stream("Hi", user="ada", conversation_id="c"))
        assert events[-1].result.reply == "Hello there"
        assert chat.sync.audit(events[0].correlation_id)[-1].kind == "turn_finished"
        assert [conversation.id for conversation in chat.sync.conversations.list("ada")] == ["c"]


@pytest.mark.parametrize("inline", [False, True])
def test_a_sync_tool_sees_the_requests_context_and_its_thread_only_if_inline(inline):
    import threading

    request = contextvars.ContextVar("request")
    request.set("r-1")

    @tool(read_only=True)
    def where():
        return [request.get(), threading.get_ident()]

    turn = pipeline(scripted(("where", {})), [where]).run_sync("Hi", inline_tools=inline)
    seen, thread = turn.trace.steps[0].result
    assert (seen, thread == threading.get_ident()) == ("r-1", inline)


@pytest.mark.parametrize("method", [ToolAwarePipeline.run, ToolAwarePipeline.submit])
async def test_with_no_model_the_error_names_the_remedy(method):
    with pytest.raises(ConfigError, match="TOOL_AWARE_MODEL"):
        await method(ToolAwarePipeline(), "Hi")


def test_tools_without_a_gate_are_an_error_that_names_the_remedy():
    with pytest.raises(ConfigError, match=r'1 tool is registered.*allow=\["calendar\.\*"\]'):
        ToolAwarePipeline(llm=FakeLLM(), tools=[list_events])


@pytest.mark.parametrize(
    ("keywords", "remedy"),
    [
        ({"llm": "gpt-6-luna"}, "openai:ID"),
        ({"router": object()}, r"decide\(\)"),
        ({"router": LLMRouter}, r"decide\(\)"),
        ({"permissions": ["*"]}, "PermissionGate"),
        ({"store": "turns.db"}, "sqlite:///"),
        ({"store": Path("turns.db")}, "sqlite:///"),
    ],
)
def test_a_mistake_in_the_set_up_is_found_when_the_pipeline_is_built(keywords, remedy):
    with pytest.raises(ConfigError, match=remedy):
        ToolAwarePipeline(**keywords)


async def test_the_model_is_the_turns_else_the_agents_else_the_pipelines():
    default, agents, turns = (scripted(composer=name) for name in ("default", "agent's", "turn's"))
    chat = pipeline(default, [list_events])
    assert (await chat.run("Hi", agent=Agent("a", llm=agents), llm=turns)).reply == "turn's"
    assert (await chat.run("Hi", agent=Agent("a", llm=agents))).reply == "agent's"
    assert default.calls == []
    assert (await chat.run("Hi", agent="a")).reply == "default"


async def test_a_phases_setting_yields_to_the_agent_but_a_phases_own_model_does_not():
    by_setting, pinned, agents = scripted(), scripted(), scripted()
    chat = pipeline(scripted(), [list_events], models={"small": by_setting}, router_model="small")
    await chat.run("Hi")
    await chat.run("Hi", agent=Agent("local-only", llm=agents))
    assert (phases(by_setting), phases(agents)) == (["router"], ["router", "composer"])
    await pipeline(scripted(), [list_events], router=LLMRouter(llm=pinned)).run("Hi", llm=agents)
    assert phases(pinned) == ["router"]


async def test_an_agent_brings_instructions_and_preferences():
    llm = scripted()
    agent = Agent("chef", instructions="Speak like a chef.", prefs={"units": "metric"})
    turn = await pipeline(llm, agents=[agent]).run("Hi", agent="chef")
    assert turn.context.agent_prefs == {"units": "metric"}
    assert "Speak like a chef." in prompt(llm, "composer")
    assert "metric" in prompt(llm, "composer")


@pytest.mark.parametrize(("agent", "code"), [("retired", "inactive_agent"), ("nobody", "unknown_agent")])
async def test_an_inactive_or_unknown_agent_is_refused(agent, code):
    turn = await pipeline(FakeLLM(), agents=[Agent("retired", active=False)]).run("Hi", agent=agent)
    assert (turn.status, turn.error.code) == ("blocked", code)


async def test_switched_off_it_makes_one_direct_call_under_screens_and_the_audit(monkeypatch):
    monkeypatch.setenv("TOOL_AWARE_TURN_ENABLED", "false")
    llm = FakeLLM(composer="Direct.")
    chat = pipeline(
        llm, [list_events], screens=[lambda message, ctx: Block("No.") if "bad" in message else None]
    )
    turn = await chat.run("Hi", history=[Message("user", "word " * 300), Message("assistant", "Fine.")] * 2)
    assert (turn.status, turn.reply, phases(llm)) == ("completed", "Direct.", ["composer"])
    assert "Fine." in llm.calls[0].text
    assert (await chat.audit(turn.correlation_id))[-1].kind == "turn_finished"
    assert (await chat.run("bad")).status == "blocked"


async def test_the_date_is_the_users():
    llm = scripted(WEEK)
    chat = pipeline(llm, [list_events], clock=Clock())
    turn = await chat.run("Next week?", user=User("ada", timezone="Pacific/Honolulu"))
    assert turn.context.now.isoformat() == "2026-12-31T23:00:00-10:00"
    assert "Thursday 2026-12-31" in prompt(llm, "router")


def test_settings_come_from_the_environment_and_an_object_wins(monkeypatch):
    monkeypatch.setenv("TOOL_AWARE_MAX_STEPS", "3")
    monkeypatch.setenv("TOOL_AWARE_ENABLED_TOOLS", "calendar.*, mail.send")
    assert (Settings().max_steps, Settings(max_steps=4).max_steps) == (3, 4)
    assert Settings().enabled_tools == ["calendar.*", "mail.send"]
    monkeypatch.setenv("TOOL_AWARE_MAX_STEPS", "many")
    with pytest.raises(ConfigError, match="TOOL_AWARE_MAX_STEPS"):
        ToolAwarePipeline(permissions=PermissionGate(allow=["*"]))


def test_a_short_key_is_refused_and_not_repeated():
    with pytest.raises(ConfigError, match="32 characters") as error:
        Settings(secret_key="tooshort")
    assert "tooshort" not in str(error.value)


async def test_every_log_line_carries_the_id_also_the_hosts_own():
    @tool(read_only=True)
    def noisy():
        structlog.get_logger().info("the host's line")

    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, capture])
    try:
        turn = await pipeline(scripted(("noisy", {}), router=NEEDS_TOOLS), [noisy]).run("Hi")
    finally:
        structlog.reset_defaults()
    lines = capture.entries
    assert {"turn_started", "tool_finished", "the host's line", "turn_finished"} <= {
        n["event"] for n in lines
    }
    assert {line["correlation_id"] for line in lines} == {turn.correlation_id}


async def test_a_host_that_uses_only_the_standard_logger_gets_the_lines_there(caplog):
    structlog.reset_defaults()
    with caplog.at_level(logging.INFO, "toolaware"):
        turn = await pipeline(scripted(router=NO_TOOLS)).run("Hi")
    assert f"event='turn_finished' correlation_id='{turn.correlation_id}'" in caplog.text


@pytest.mark.heavy
def test_without_logging_set_up_it_prints_only_warnings_and_loads_no_sdk():
    program = """
import sys, toolaware
assert not {"openai", "anthropic", "mcp", "sqlalchemy"} & sys.modules.keys()
from toolaware.testing import FakeLLM
from tests.support.turns import pipeline, scripted
assert pipeline(scripted(("add", {})), [toolaware.Tool("add", handler=lambda: 1)]).run_sync("Hi").status == "completed"
print("and now a fault", file=sys.stderr)
assert toolaware.ToolAwarePipeline(llm=FakeLLM(composer=RuntimeError("down"))).run_sync("Hi").status == "failed"
"""
    root = Path(__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=root, timeout=60
    )
    before, _, after = done.stderr.partition("and now a fault\n")
    assert (done.returncode, done.stdout, before) == (0, "", "")
    assert after.startswith("event='fault'")


async def test_a_source_that_hangs_costs_only_its_own_tools():
    class Hangs:
        async def list_tools(self):
            await asyncio.Event().wait()

        async def aclose(self): ...

    turn = await pipeline(scripted(WEEK), [Hangs(), list_events], timeout=4).run("Next week?")
    assert (turn.status, turn.trace.steps[0].success) == ("completed", True)
