"""Ask about a calendar: a real model plans, and a real MCP server in a subprocess reads an .ics file."""

import argparse
import asyncio
import re
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from toolaware import ConfigError, Event, Settings, ToolAwarePipeline, TurnResult, User
from toolaware.errors import needs_extra
from toolaware.guards import PermissionGate
from toolaware.llm import LocalLLM, resolve
from toolaware.tools import MCPServer

QUESTION = "What's on my calendar next week?"


def show(text: str, end: str = "\n") -> None:
    """A calendar's text and a model's cannot carry terminal escapes."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text), end=end, flush=True)


def show_event(event: Event) -> None:
    match event.type:
        case "phase_started":
            show(f"[{event.phase}]")
        case "phase_finished" if event.phase != "composer":
            show(f"  {(event.elapsed_ms or 0) / 1000:.1f} s")
        case "tool_started":
            show(f"  {event.tool_id} {event.args}")
        case "tool_finished" if event.step and not event.step.success:
            show(f"  {event.tool_id}: {event.step.error}")
        case "text":
            show(event.delta or "", end="")


async def converse(pipeline: ToolAwarePipeline, question: str, user: User) -> TurnResult:
    events = pipeline.stream(question, user=user)
    while True:
        async for event in events:
            show_event(event)
        assert event.result is not None
        turn = event.result
        if not turn.pending:
            return turn
        show("\n\nApprove? [y/N] ", end="")
        agreed = (await asyncio.to_thread(sys.stdin.readline)).strip().lower() in ("y", "yes")
        events = pipeline.resume_stream(
            turn.correlation_id, user=user, approve=[s.id for s in turn.pending if agreed]
        )


async def demo(question: str, ics: Path, zone: str) -> int:
    settings = Settings()
    command = [sys.executable, "-m", "toolaware.demo.calendar_server", str(ics), "--timezone", zone]
    calendar = MCPServer("calendar", command=command, read_only=["list*"], connect_timeout=60)
    llm = resolve(settings.model or "local")
    gate = PermissionGate(allow=["calendar.*"])
    async with ToolAwarePipeline(llm=llm, tools=[calendar], permissions=gate, settings=settings) as pipeline:
        if not await calendar.list_tools():
            raise ConfigError(f"The calendar server did not start. {calendar.error}")
        show(f"Model: {settings.model or 'local'}")
        if isinstance(llm, LocalLLM):
            show(f"Loading {llm.model}. The first run downloads and converts it.")
            await asyncio.to_thread(llm.load)
        show(f"\n> {question}\n")
        turn = await converse(pipeline, question, User("demo", timezone=zone))
        audit = await pipeline.audit(turn.correlation_id)
    show(f"\n\nstatus: {turn.status}\ncorrelation_id: {turn.correlation_id}")
    show(f"audit: {len(audit)} events, {turn.usage.calls} model calls, {turn.usage.input_tokens} tokens in")
    for event in audit:
        if event.kind == "fault" and event.data["error"]:
            show(f"fault: {event.data['error']}")
    return int(turn.status in ("failed", "blocked"))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m toolaware.demo", description=__doc__)
    parser.add_argument("question", nargs="?", help=f"default: {QUESTION}")
    parser.add_argument("--ics", help="your own calendar file, which is never changed; default: a sample")
    arguments = parser.parse_args()
    try:
        with needs_extra("demo", "The demo"):
            from tzlocal import get_localzone_name

            from toolaware.demo.calendar_file import sample_calendar
        with tempfile.TemporaryDirectory() as folder:
            ics = Path(arguments.ics).expanduser() if arguments.ics else Path(folder, "sample.ics")
            if not arguments.ics:
                ics.write_bytes(sample_calendar(datetime.now().date()))
            return asyncio.run(demo(arguments.question or QUESTION, ics, get_localzone_name() or "UTC"))
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
