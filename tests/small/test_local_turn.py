"""The real 1.7B model and the real MCP server, with nothing scripted."""

import sys
from datetime import UTC, datetime

import pytest

from toolaware import Settings, ToolAwarePipeline, tool
from toolaware.guards import PermissionGate
from toolaware.tools import MCPServer

CALENDAR = """BEGIN:VCALENDAR
VERSION:2.0
BEGIN:VEVENT
UID:1
SUMMARY:Piano tuning
DTSTART:20270616T090000Z
DTEND:20270616T100000Z
END:VEVENT
END:VCALENDAR
"""


@pytest.mark.heavy
async def test_the_local_model_answers_from_a_calendar(tmp_path):
    (path := tmp_path / "calendar.ics").write_text(CALENDAR)
    command = [sys.executable, "-m", "toolaware.demo.calendar_server", str(path), "--timezone", "UTC"]
    async with ToolAwarePipeline(
        llm="local",
        tools=[MCPServer("calendar", command=command, read_only=["list*"])],
        permissions=PermissionGate(allow=["calendar.*"]),
        clock=lambda: datetime(2027, 6, 8, 9, tzinfo=UTC),
    ) as pipeline:
        turn = await pipeline.run("What's on my calendar next week?", user="ada")
    assert turn.status == "completed"
    steps = [(step.tool_id, step.args) for step in turn.trace.steps]
    assert steps == [("calendar.listEvents", {"start": "2027-06-14", "end": "2027-06-20"})]
    assert "piano tuning" in turn.reply.lower()


@pytest.mark.heavy
async def test_a_call_that_ends_in_text_can_be_followed_by_another():
    @tool(read_only=True)
    def weather(city: str) -> str:
        """The weather in a city."""
        return "dry"

    async with ToolAwarePipeline(
        llm="local", tools=[weather], permissions=PermissionGate(allow=["*"]), settings=Settings(mode="fast")
    ) as pipeline:
        turn = await pipeline.run("What is the weather in Oslo, and in Lima?")
    assert [step.args for step in turn.trace.steps] == [{"city": "Oslo"}, {"city": "Lima"}]
