import sys
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.support.mcp_servers import call, tools_of
from toolaware.demo.calendar_file import CalendarFile, sample_calendar
from toolaware.demo.ics import CalendarError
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
    return [f"{event.start:%m-%d %H:%M} {event.title}" for event in calendar.agenda(first, last)[0]]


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
    assert opened(tmp_path, saved(ics())).agenda(*days) == opened(tmp_path, ics()).agenda(*days)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no complete BEGIN:VCALENDAR"),
        (ics()[:300], "not a calendar"),
        (b"Subject,Start\nLunch,12", "not a calendar"),
        (ics().decode().encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    with pytest.raises(CalendarError, match=rf"my\.ics .*{cause}"):
        opened(tmp_path, content)


AT = "DTSTART:20270310T120000"


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ("DTSTART;TZID=Customized Time Zone:20270310T120000", "zone, Customized Time Zone, is not defined"),
        ("DTSTART;TZID=Amsterdam, Berlin, Bern:20270310T120000", "Amsterdam, Berlin, Bern, is not"),
        ("DTSTART;TZID=(UTC+01:00) Nowhere, Else:20270310T120000", "(UTC+01:00) Nowhere, Else, is not"),
        ('DTSTART;TZID="tzone://Microsoft/Custom":20270310T120000', "tzone://Microsoft/Custom, is not"),
        (f"{AT}Z|DTEND;TZID=Mars/Base:20270310T130000", "Mars/Base"),
        (f"{AT}Z|RRULE:FREQ=DAILY|EXDATE;TZID=Mars/Base:20270311T120000", "Mars/Base"),
        ("DTSTART:120000", "no valid DTSTART"),
        ("DTSTART:soon", "no valid DTSTART"),
        ("LOCATION:Canteen", "no valid DTSTART"),
        (f"{AT}|{AT}", "more than one DTSTART"),
        (f"{AT}|DTEND:20270231T120000", "no valid DTEND"),
        (f"{AT}|DURATION:an hour", "no valid DURATION"),
        (f"{AT}|DURATION:P9999999D", "cannot be worked out"),
        (f"{AT}|RRULE:FREQ=OFTEN", "no valid RRULE"),
        (f"{AT}|RRULE FREQ=DAILY", "no valid RRULE"),
        (f"{AT}|RRULE:COUNT=3", "cannot be worked out"),
        (f"{AT}|RRULE:FREQ=SECONDLY", "more often than hourly"),
        (f"{AT}|RRULE:FREQ=DAILY;INTERVAL=0", "no valid RRULE"),
        (f"{AT}|BEGIN:VALARM", "has no END"),
    ],
)
def test_a_bad_event_is_named_and_the_others_are_read(tmp_path, lines, problem):
    calendar = opened(tmp_path, ics(f"UID:bad|SUMMARY:Lunch\\, late|{lines}\n{EVENTS}"))
    [bad] = calendar.agenda(date(2027, 3, 10), date(2027, 3, 10))[1]
    assert bad.title == "Lunch, late" and problem in bad.problem
    assert agenda(calendar) == agenda(opened(tmp_path, ics()))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.replace(b"END:VEVENT\r\n", b"", 1),
        lambda data: data.replace(b"BEGIN:VEVENT\r\n", b"", 1),
        lambda data: data.replace(b"Canteen", b"Caf\xe9"),
    ],
)
def test_damage_to_one_event_stays_with_it(tmp_path, damage):
    calendar = opened(tmp_path, damage(ics(f"SUMMARY:Lunch|{AT}|LOCATION:Canteen\n{EVENTS}")))
    assert [bad.title for bad in calendar.agenda(date(2027, 3, 10), date(2027, 3, 10))[1]] == ["Lunch"]
    assert agenda(calendar) == agenda(opened(tmp_path, ics()))


def test_a_bad_event_is_named_only_for_days_that_it_may_fall_on(tmp_path):
    at = "DTSTART;TZID=Mars/Base:20270310T120000"
    calendar = opened(tmp_path, ics(f"SUMMARY:Once|{at}\nSUMMARY:Weekly|{at}|RRULE:FREQ=WEEKLY"))
    days = [date(2027, 3, n) for n in (1, 11, 24)]
    named = [[bad.title for bad in calendar.agenda(day, day)[1]] for day in days]
    assert named == [[], ["Once", "Weekly"], ["Weekly"]]


def test_a_series_is_not_shown_at_its_old_time_when_its_change_cannot_be_read(tmp_path):
    moved = "RECURRENCE-ID:20270310T120000|DTSTART;TZID=Mars/Base:20270420T120000"
    calendar = opened(tmp_path, ics(f"UID:1|SUMMARY:Lunch|{AT}|RRULE:FREQ=DAILY\nUID:1|{moved}"))
    events, [bad] = calendar.agenda(date(2027, 3, 10), date(2027, 3, 10))
    assert (events, bad.title) == ([], "Lunch")


def zone(name, offset):
    rule = f"DTSTART:16010101T000000|TZOFFSETFROM:{offset}|TZOFFSETTO:{offset}"
    text = f"BEGIN:VTIMEZONE|TZID:{name}|BEGIN:STANDARD|{rule}|END:STANDARD|END:VTIMEZONE|"
    return text.replace("|", "\r\n").encode()


def shown_and_named(folder, content):
    calendar = opened(folder, content)
    return agenda(calendar), [bad.title for bad in calendar.agenda(date(2027, 3, 1), date(2027, 4, 30))[1]]


def test_a_zone_holds_only_in_the_calendar_that_defines_it(tmp_path):
    content = b"".join(
        ics(f"SUMMARY:{title}|DTSTART;TZID=Custom:20270310T120000").replace(
            b"END:VCALENDAR", b"".join(zone("Custom", each) for each in offsets) + b"END:VCALENDAR"
        )
        for title, offsets in {"A": ["+0100"], "B": ["-0500"] * 2, "C": [], "D": ["+0100", "-0500"]}.items()
    )
    assert shown_and_named(tmp_path, content) == (["03-10 12:00 A", "03-10 18:00 B"], ["C", "D"])


A, B = f"UID:1|SUMMARY:A|{AT}", "UID:1|SUMMARY:B|DTSTART:20270311T120000"
MOVED = "RECURRENCE-ID:20270310T120000"
PERIOD = "UID:1|SUMMARY:A|DTSTART:20270310T110000Z|RDATE;VALUE=PERIOD;TZID={}:20270311T120000/PT1H"


@pytest.mark.parametrize(
    ("events", "shown", "named"),
    [
        (f"{A}\n{B}", ["03-10 12:00 A", "03-11 12:00 B"], []),
        (f"{A}\n{A}", ["03-10 12:00 A"], []),
        (f"{A}\n{B}|SEQUENCE:1", ["03-11 12:00 B"], []),
        (f"{A}\n{B}|SEQUENCE:x", ["03-10 12:00 A"], ["B"]),
        (f"{A}\n{B}\n{A}|{MOVED}", [], ["A", "B"]),
        (f"{A}\n{B}|{MOVED}\n{A}|{MOVED}", [], ["A"]),
        (f"{A}\n{B}|{MOVED}\n{B}|{MOVED}", ["03-11 12:00 B"], []),
        (f"{A}|RRULE:FREQ=DAILY;COUNT=3|EXRULE:FREQ=WEEKLY;BYDAY=TH", [], ["A"]),
        ("SUMMARY:A|DTSTART:20270310T120000Z|DTEND:20270310T110000Z", [], ["A"]),
        ('SUMMARY;ALTREP="http://a.example":A|DTSTART:soon', [], ["A"]),
        (PERIOD.format("Mars/Base"), [], ["A"]),
        (PERIOD.format("Asia/Tokyo"), ["03-10 12:00 A", "03-11 04:00 A"], []),
    ],
)
def test_each_event_is_read_rightly_or_named(tmp_path, events, shown, named):
    assert shown_and_named(tmp_path, ics(events)) == (shown, named)


@pytest.mark.parametrize("own", ["", "America/New_York"])
@pytest.mark.parametrize(("until", "days"), [("20270312", 3), ("20270312T235959", 3), ("20270312T010000", 2)])
@pytest.mark.parametrize(
    "start",
    [
        ";TZID=America/New_York:20270310T220000",
        ";TZID=Asia/Tokyo:20270310T020000",
        ":20270310T220000",
        ":20270310T120000Z",
    ],
)
def test_repeats_end_by_the_events_own_clock(tmp_path, start, until, days, own):
    content = ics(f"DTSTART{start}|RRULE:FREQ=DAILY;UNTIL={until}")
    assert (
        len(agenda(opened(tmp_path, content.replace(b"VERSION:2.0", f"X-WR-TIMEZONE:{own}".encode()))))
        == days
    )


def test_a_zone_that_the_file_defines_is_used_and_a_bad_one_costs_only_its_events(tmp_path):
    zones = zone(r"Here\, There", "+0300") + zone("Broken", "east")
    events = "\n".join(f"SUMMARY:{z}|DTSTART;TZID={z}:20270310T120000" for z in ("Here, There", "Broken"))
    calendar = opened(tmp_path, ics(events).replace(b"END:VCALENDAR", zones + b"END:VCALENDAR"))
    assert agenda(calendar) == ["03-10 10:00 Here, There"]
    assert [bad.title for bad in calendar.agenda(date(2027, 3, 10), date(2027, 3, 10))[1]] == ["Broken"]


@pytest.mark.parametrize(
    ("zone", "found"),
    [("Asia/Tokyo", ["03-10 04:00 Local", "03-10 13:00 UTC"]), ("Mars", ["03-10 13:00 UTC"])],
)
def test_the_calendars_own_zone_holds_for_times_that_name_none(tmp_path, zone, found):
    content = ics(f"SUMMARY:Local|{AT}\nSUMMARY:UTC|{AT}Z")
    assert (
        agenda(opened(tmp_path, content.replace(b"VERSION:2.0", f"X-WR-TIMEZONE:{zone}".encode()))) == found
    )


def test_a_fault_in_a_part_that_is_not_shown_does_no_harm(tmp_path):
    extras = "CREATED:never|ATTENDEE;CN=A;B:x|a stray line|BEGIN:VALARM|DURATION:?|SUMMARY:Ring|END:VALARM"
    assert agenda(opened(tmp_path, ics(f"{extras}|SUMMARY:Lunch|{AT}"))) == ["03-10 12:00 Lunch"]


def test_moving_one_occurrence_leaves_the_series(tmp_path):
    calendar = opened(tmp_path, ics())
    [first], _ = calendar.agenda(date(2027, 3, 8), date(2027, 3, 8))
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
        assert calendar.agenda(today + timedelta(first), today + timedelta(last))[0]


def serving(path):
    command = [sys.executable, "-m", "toolaware.demo.calendar_server", path, "--timezone", "Europe/Oslo"]
    return MCPServer("calendar", command=command, trust_annotations=True)


async def test_the_server_lists_and_changes_events_and_leaves_the_file_alone(tmp_path):
    content = ics(f"{EVENTS}\nSUMMARY:Lunch|DTSTART;TZID=Mars/Base:20270420T120000")
    (file := tmp_path / "my.ics").write_bytes(content)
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
        assert await call(server, "listEvents", start="2027-04-20", end="2027-04-20") == {
            "events": [],
            "could_not_be_read": [{"title": "Lunch", "problem": "its time zone, Mars/Base, is not defined"}],
        }
    assert file.read_bytes() == content


@pytest.mark.heavy
async def test_a_missing_file_is_explained_to_the_client(tmp_path):
    async with serving(tmp_path / "absent.ics") as server:
        assert await server.list_tools() == ()
        assert "absent.ics cannot be read: No such file" in server.error
