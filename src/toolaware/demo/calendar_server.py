"""An MCP server over stdio for one .ics file: `python -m toolaware.demo.calendar_server FILE.ics`.

It offers `listEvents`, `createEvent`, `moveEvent` and `cancelEvent`, and takes `--timezone Europe/Oslo`.
Changes last as long as the process. The file is never written.
"""

import argparse
import datetime as dt
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NotRequired
from zoneinfo import ZoneInfo

from pydantic import Field
from typing_extensions import TypedDict

from toolaware.demo.calendar_file import DAY, CalendarFile, Event
from toolaware.demo.ics import CalendarError
from toolaware.errors import needs_extra

with needs_extra("demo", "The demo calendar"):
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import ToolAnnotations

Day = Annotated[dt.date, Field(description="YYYY-MM-DD")]
Clock = Annotated[str, Field(title="Time of day", description="24-hour HH:MM")]
EventId = Annotated[str, Field(title="Event", description="an id from listEvents")]


class Entry(TypedDict):
    id: str
    title: str
    day: str
    start: str
    end: str
    all_day: NotRequired[bool]
    location: NotRequired[str]


class Problem(TypedDict):
    title: str
    problem: str


class Events(TypedDict):
    events: list[Entry]
    could_not_be_read: NotRequired[list[Problem]]


class Change(TypedDict):
    status: str
    event: Entry


def build_server(calendar: CalendarFile) -> MCPServer:
    """The tools are async so that they run one at a time, with no threads to share the calendar."""
    server = MCPServer("calendar", log_level="WARNING")

    @server.tool(name="listEvents", annotations=ToolAnnotations(read_only_hint=True))
    async def list_events(start: Day, end: Day) -> Events:
        """List the user's calendar events (meetings, appointments) from start to end, both days included."""
        with _explained():
            events, unreadable = calendar.agenda(start, end)
        listed: Events = {"events": list(map(_entry, events))}
        if unreadable:
            listed["could_not_be_read"] = [{"title": e.title, "problem": e.problem} for e in unreadable]
        return listed

    @server.tool(name="createEvent")
    async def create_event(
        title: Annotated[str, Field(min_length=1)],
        date: Annotated[Day, Field(title="Day")],
        time: Clock,
        minutes: Annotated[int, Field(ge=1, le=1440)] = 60,
        location: str = "",
    ) -> Change:
        """Add a new event to the calendar: schedule or book a meeting or appointment."""
        start = dt.datetime.combine(date, _clock(time))
        event = calendar.create(title, start, dt.timedelta(minutes=minutes), location)
        return {"status": "created", "event": _entry(event)}

    @server.tool(name="moveEvent")
    async def move_event(id: EventId, time: Clock, date: Day | None = None) -> Change:
        """Move (reschedule) a calendar event to a new time. Give date only to change its day."""
        with _explained():
            return {"status": "moved", "event": _entry(calendar.move(id, _clock(time), date))}

    @server.tool(name="cancelEvent")
    async def cancel_event(id: EventId) -> Change:
        """Cancel (delete) a calendar event."""
        with _explained():
            return {"status": "cancelled", "event": _entry(calendar.cancel(id))}

    return server


@contextmanager
def _explained() -> Iterator[None]:
    """The SDK shows a client the text of its own `ToolError` only."""
    try:
        yield
    except CalendarError as error:
        raise ToolError(str(error)) from None


def _clock(text: str) -> dt.time:
    found = re.fullmatch(r"(\d\d?)(?::([0-5]\d)(?::00)?)? ?(?:([ap])\.?m\.?)?", text.strip().lower())
    if found and (found[2] or found[3]):
        hour, minute = int(found[1]), int(found[2] or 0)
        if found[3] and 1 <= hour <= 12:
            return dt.time(hour % 12 + (12 if found[3] == "p" else 0), minute)
        if not found[3] and hour < 24:
            return dt.time(hour, minute)
    raise ToolError(f"{text!r} is not a time of day. Use 24-hour HH:MM, such as 16:00.")


def _entry(event: Event) -> Entry:
    start, end = event.start.isoformat(timespec="minutes"), event.end.isoformat(timespec="minutes")
    entry: Entry = {
        "id": event.id,
        "title": event.title,
        "day": f"{event.start:%A}",
        "start": start,
        "end": end,
    }
    if event.all_day:
        last = max(event.start, event.end - DAY)
        entry.update({"start": str(event.start.date()), "end": str(last.date()), "all_day": True})
    if event.location:
        entry["location"] = event.location
    return entry


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m toolaware.demo.calendar_server", description=__doc__)
    parser.add_argument("file", type=Path, help="an iCalendar (.ics) file")
    parser.add_argument(
        "--timezone", help="the zone to give times in, such as Europe/Oslo; default: this machine's"
    )
    arguments = parser.parse_args()
    try:
        zone = ZoneInfo(arguments.timezone) if arguments.timezone else None
    except (KeyError, ValueError, OSError):
        parser.error(f"{arguments.timezone!r} is not a time zone. Use a name such as Europe/Oslo.")
    try:
        calendar = CalendarFile(arguments.file.expanduser(), zone)
    except CalendarError as error:
        sys.exit(str(error))
    build_server(calendar).run()


if __name__ == "__main__":
    main()
