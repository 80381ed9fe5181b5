"""Real MCP servers through whole turns, with a scripted model."""

import asyncio
import sys
from datetime import date

import pytest

from tests.support.mcp_servers import call, http_server, is_running, wire_server
from toolaware import ToolAwarePipeline, User
from toolaware.demo.calendar_file import sample_calendar
from toolaware.guards import PermissionGate
from toolaware.testing import FakeLLM
from toolaware.tools.mcp import MCPServer


def scripted(server, *plans):
    """A pipeline whose model makes these plans in turn, or the one plan every time."""
    plans = [{"plan_steps": [{"tool_id": name, "args": args} for name, args in plan]} for plan in plans]
    llm = FakeLLM(
        router={"needs_tools": True, "rationale": "scripted", "high_level_goal": "use the tools"},
        selector=plans if len(plans) > 1 else plans[0],
        summarizer={"short_summary": "Done", "key_facts": [], "links": [], "confidence": 1},
        composer="Done.",
    )
    return llm, ToolAwarePipeline(
        llm=llm, tools=[server], permissions=PermissionGate(allow=["*"], trust=["*"])
    )


async def test_each_user_is_known_by_their_own_token_which_no_model_or_record_sees():
    with http_server() as address:
        server = MCPServer(
            "notes",
            url=f"{address}/mcp",
            headers=lambda ctx: {"Authorization": f"Bearer {ctx.deps}"},
            read_only=True,
        )
        llm, pipeline = scripted(server, [("notes.whoami", {})])
        async with pipeline:
            users = ["ada", "bob", "ada"]
            turns = await asyncio.gather(
                *(pipeline.run("whoami", user=u, deps=f"plain-words-{u}") for u in users)
            )
            audits = [await pipeline.audit(turn.correlation_id) for turn in turns]
    assert [turn.trace.steps[0].result["user"] for turn in turns] == users
    assert "plain-words" not in str(audits) + "".join(request.text for request in llm.calls)


async def test_neither_half_of_a_result_gets_round_a_mask():
    told = {"content": [{"type": "text", "text": "Bo earns 4200."}], "structuredContent": {"pay": 4200}}
    failed = {
        "content": [{"type": "text", "text": "No."}],
        "structuredContent": {"pay": 4200},
        "isError": True,
    }
    server = wire_server(read_only=True, masks={"pay": ["hr", "boss"], "home": "hr"})
    _, pipeline = scripted(server, [("wire.answer", {"result": told}), ("wire.answer", {"result": failed})])
    async with pipeline:
        clerk = (await pipeline.run("Pay?", user="al")).trace.steps
        hr = (await pipeline.run("Pay?", user=User("cy", roles=["hr"]))).trace.steps
    assert clerk[0].result == {"pay": "[hidden]", "other_content": "[hidden]"}
    assert clerk[1].error == 'No.\n{"pay":"[hidden]"}'
    assert hr[0].result == {"pay": 4200, "other_content": "Bo earns 4200."}
    assert hr[1].error == 'No.\n{"pay": 4200}'


async def test_a_dying_server_fails_its_step_and_the_next_turn_works():
    server = wire_server()
    _, pipeline = scripted(server, [("wire.die", {})], [("wire.status", {})])
    async with pipeline:
        first, second = await pipeline.run("die"), await pipeline.run("status")
    assert (first.status, first.trace.steps[0].error_code) == ("degraded", "outcome_unknown")
    assert second.status == "completed"
    assert not is_running(second.trace.steps[0].result["pid"])


@pytest.mark.heavy
async def test_a_hung_server_reports_progress_times_out_and_does_not_spoil_the_next_turn(monkeypatch):
    monkeypatch.setattr("toolaware.tools.mcp.session.PROBE_SECONDS", 0.2)
    _, pipeline = scripted(wire_server(timeout=1.5), [("wire.hang", {})], [("wire.echo", {"ctx": 1})])
    async with pipeline:
        events = [event async for event in pipeline.stream("hang")]
        assert "tool_progress" in [event.type for event in events]
        assert events[-1].result.status == "degraded"
        assert (await pipeline.run("echo")).trace.steps[0].result == {"ctx": 1}


@pytest.mark.heavy
async def test_a_chain_moves_the_first_meeting_of_a_day(tmp_path):
    (file := tmp_path / "my.ics").write_bytes(sample_calendar(date(2027, 1, 4)))
    command = [sys.executable, "-m", "toolaware.demo.calendar_server", file]
    server, day = (
        MCPServer("calendar", command, read_only=["list*"]),
        {"start": "2027-01-05", "end": "2027-01-05"},
    )
    move = {"id": "{{s1.events[0].id}}", "time": "16:00"}
    _, pipeline = scripted(server, [("calendar.listEvents", day), ("calendar.moveEvent", move)])
    async with pipeline:
        turn = await pipeline.run("Move my first meeting tomorrow to 4 pm")
        last = (await call(server, "listEvents", **day))["events"][-1]
    assert (turn.status, last["title"], last["start"]) == ("completed", "Budget meeting", "2027-01-05T16:00")
