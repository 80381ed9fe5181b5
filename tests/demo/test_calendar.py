import sys
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.support.mcp_servers import call, tools_of
from toolaware.demo.calendar_file import CalendarError, CalendarFile, sample_calendar
from toolaware.errors import ToolError
from toolaware.tools.mcp import MCPServer

EVENTS = """\
UID:standup|SUMMARY:Stand-up|DTSTART;TZID=America/New_York:20270308T090000|DURATION:PT15M\
|RRULE:FREQ=WEEKLY;UNTIL=20270413T000000Z|EXDATE;TZID=America/New_York:20270322T090000
UID:standup|SUMMARY:Late stand-up|RECURRENCE-ID;TZID=America/New_York:20270329T090000|DTSTART:20270330T150000Z
UID:standup|STATUS:CANCELLED|RECURRENCE-ID;TZID=America/New_York:20270405T090000|DTSTART:20270405T130000Z
UID:trip|SUMMARY:Trip|DTSTART;VALUE=DATE:20270309|DTEND;VALUE=DATE:20270311|LOCATION:Tromsø\\, Norway
UID:call|SUMMARY:Night call|DTSTART:20270311T233000Z|DTEND:20270312T000000Z
UID:outlook|SUMMARY:Review|DTSTART;TZID=Pacific Standard Time:20270313T080000|DURATION:PT1H
UID:off|SUMMARY:Called off|STATUS:CANCELLED|DTSTART:20270310T100000Z
DTSTART:20270314T100000
SUMMARY:Without a UID|DTSTART:20270314T100000"""


def ics(events=EVENTS):
    blocks = "".join(f"BEGIN:VEVENT|{event}|END:VEVENT|" for event in events.splitlines())
    return f"BEGIN:VCALENDAR|VERSION:2.0|{blocks}END:VCALENDAR|".replace("|", "\r\n").encode()


def opened(folder, content):
    (folder / "my.ics").write_bytes(content)
    return CalendarFile(folder / "my.ics", ZoneInfo("Europe/Oslo"))


def agenda(calendar, first=date(2027, 3, 1), last=date(2027, 4, 30)):
    return [f"{event.start:%m-%d %H:%M} {event.title}" for event in calendar.between(first, last)]


def test_series_exceptions_and_zones_come_out_in_the_readers_time(tmp_path):
    assert agenda(opened(tmp_path, ics())) == [
        "03-08 15:00 Stand-up",
        "03-09 00:00 Trip",
        "03-12 00:30 Night call",
        "03-13 17:00 Review",
        "03-14 10:00 (no title)",
        "03-14 10:00 Without a UID",
        "03-15 14:00 Stand-up",  # New York is on summer time, and Oslo not yet
        "03-30 17:00 Late stand-up",
        "04-12 15:00 Stand-up",
    ]


@pytest.mark.parametrize(
    ("day", "found"), [(10, ["03-09 00:00 Trip"]), (11, []), (12, ["03-12 00:30 Night call"])]
)
def test_a_day_holds_what_touches_it(tmp_path, day, found):
    assert agenda(opened(tmp_path, ics()), date(2027, 3, day), date(2027, 3, day)) == found


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\r\n", b"\n"),
        lambda data: data.replace(b"\r\n", b"\r"),
        lambda data: b"\r\n" + data.replace(b"END:VEVENT", b"END:VEVENT\r\n"),
        lambda data: data.replace(b"\xc3\xb8", b"\xc3\r\n \xb8"),
        lambda data: data + data,
        lambda data: data.replace(b"\r\n", b" \r\n"),
    ],
)
def test_other_ways_of_saving_give_the_same_events(tmp_path, saved):
    days = date(2027, 3, 1), date(2027, 4, 30)
    assert opened(tmp_path, saved(ics())).between(*days) == opened(tmp_path, ics()).between(*days)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no complete BEGIN:VCALENDAR"),
        (ics()[:300], "not a calendar"),
        (b"Subject,Start\nLunch,12", "not a calendar"),
        (ics().decode().encode("utf-16"), "UTF-8"),
        (ics("SUMMARY:Lunch|DTSTART:120000"), "'Lunch' has no valid DTSTART"),
        (ics("SUMMARY:Lunch|DTSTART:soon"), "'Lunch' has no valid DTSTART"),
        (ics("SUMMARY:Lunch|DTSTART:20270301T120000|RRULE:FREQ=OFTEN"), "'Lunch' has no valid RRULE"),
        (ics("SUMMARY:Lunch|DTSTART;TZID=Mars/Base:20270301T120000"), "Mars/Base"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    with pytest.raises(CalendarError, match=rf"my\.ics .*{cause}"):
        opened(tmp_path, content)


def test_moving_one_occurrence_leaves_the_series(tmp_path):
    calendar = opened(tmp_path, ics())
    [first] = calendar.between(date(2027, 3, 8), date(2027, 3, 8))
    assert calendar.move(first.id, time(8), date(2027, 3, 16)).end == datetime(2027, 3, 16, 8, 15)
    assert agenda(calendar, date(2027, 3, 8), date(2027, 3, 8)) == []
    assert agenda(calendar, date(2027, 3, 15), date(2027, 3, 16)) == [
        "03-15 14:00 Stand-up",
        "03-16 08:00 Stand-up",
    ]


@pytest.mark.parametrize("today", [date(2027, 2, 22) + timedelta(days) for days in range(7)])
def test_the_sample_has_events_today_tomorrow_and_in_each_coming_week(tmp_path, today):
    calendar = opened(tmp_path, sample_calendar(today))
    for first, last in [(0, 0), (1, 1), (2, 8), (9, 15), (16, 21)]:
        assert calendar.between(today + timedelta(first), today + timedelta(last))


def serving(path):
    command = [sys.executable, "-m", "toolaware.demo.calendar_server", path, "--timezone", "Europe/Oslo"]
    return MCPServer("calendar", command=command, trust_annotations=True)


async def test_the_server_lists_and_changes_events_and_leaves_the_file_alone(tmp_path):
    (file := tmp_path / "my.ics").write_bytes(ics())
    async with serving(file) as server:
        tools = await tools_of(server)
        assert [name for name, tool in tools.items() if tool.read_only] == ["listEvents"]
        assert "events" in tools["listEvents"].output_schema["properties"]
        standup, trip = (await call(server, "listEvents", start="2027-03-08", end="2027-03-09"))["events"]
        assert trip == {
            "id": "e2",
            "title": "Trip",
            "day": "Tuesday",
            "start": "2027-03-09",
            "end": "2027-03-10",
            "all_day": True,
            "location": "Tromsø, Norway",
        }
        await call(server, "moveEvent", id=standup["id"], time="4 pm")
        await call(server, "cancelEvent", id=trip["id"])
        await call(server, "createEvent", title="Gym", date="2027-03-08", time="07:30")
        events = (await call(server, "listEvents", start="2027-03-08", end="2027-03-09"))["events"]
        assert [(event["title"], event["start"], event["end"]) for event in events] == [
            ("Gym", "2027-03-08T07:30", "2027-03-08T08:30"),
            ("Stand-up", "2027-03-08T16:00", "2027-03-08T16:15"),
        ]
        for name, args, message in [
            ("cancelEvent", {"id": trip["id"]}, "no event with the id"),
            ("moveEvent", {"id": standup["id"], "time": "4"}, "HH:MM"),
            ("listEvents", {"start": "2027-03-09", "end": "2027-03-08"}, "before the start"),
            ("listEvents", {"start": "2027-03-09", "end": "9999-12-31"}, "at most 366 days"),
        ]:
            with pytest.raises(ToolError, match=message):
                await call(server, name, **args)
    assert file.read_bytes() == ics()


async def test_a_missing_file_is_explained_to_the_client(tmp_path):
    async with serving(tmp_path / "absent.ics") as server:
        assert await server.list_tools() == ()
        assert "absent.ics cannot be read: No such file" in server.error
