"""Reading an .ics file one event at a time, so that a bad event costs no other."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from toolaware.errors import needs_extra

with needs_extra("demo", "The demo calendar"):
    import icalendar
    import recurring_ical_events

MAX_FILE_BYTES = 50 * 2**20
_MARGIN = timedelta(days=2)  # an event's own zone can put it on another day
_TIMING = ("DTSTART", "DTEND", "DURATION", "RRULE", "RDATE", "EXDATE", "RECURRENCE-ID")
_PARTS = (b"BEGIN:VEVENT", b"BEGIN:VTIMEZONE")


class CalendarError(Exception):
    """A file or a request that cannot be used. The message says why."""


@dataclass(frozen=True)
class Unreadable:
    """An event that would be left out, or shown at the wrong time."""

    title: str
    problem: str


class Series:
    """One event with its changed occurrences. If one of them is bad, no time of the others is certain."""

    def __init__(self, blocks: list[list[bytes]], zone: str) -> None:
        self._blocks, self._query = blocks, None
        self._problem = "its times or its repeats cannot be worked out"
        is_known = _is_zone(zone)
        calendar = icalendar.Calendar({"X-WR-TIMEZONE": zone} if is_known else {})
        try:
            for block in blocks:
                calendar.add_component(_event(block, "" if is_known else zone))
            self._query = recurring_ical_events.of(calendar)
        except CalendarError as error:
            self._problem = str(error)
        except Exception:  # the libraries raise whatever a bad value runs into
            pass

    def near(self, first: date, last: date) -> list[Any]:
        """At least the occurrences that touch these days. If this raises, `unreadable` says why."""
        if self._query is None:
            raise CalendarError(self._problem)
        found = self._query.between(first - _MARGIN, last + _MARGIN + timedelta(days=1))
        return [item for item in found if str(item.get("STATUS", "")).upper() != "CANCELLED"]

    def unreadable(self, first: date, last: date) -> list[Unreadable]:
        """Its name and its problem, unless it is plain that it does not fall on these days."""
        if not any(_may_touch(block, first - _MARGIN, last + _MARGIN) for block in self._blocks):
            return []
        title = re.sub(r"\\([,;\\])", r"\1", _value(self._blocks[0], "SUMMARY"))
        return [Unreadable(one_line(title) or "(no title)", self._problem)]


def read(path: Path) -> list[Series]:
    """Raises `CalendarError` only for a fault of the file as a whole."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise CalendarError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MB.")
        content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise CalendarError(f"{path} cannot be read: {error.strerror}.") from None
    # Lines are unfolded as bytes, because some programs fold in the middle of a character.
    lines = re.sub(rb"\n[ \t]", b"", b"\n".join(content.splitlines())).splitlines()
    lines = [line.rstrip() for line in lines if line.strip()]
    if not lines or (lines[0].upper(), lines[-1].upper()) != (b"BEGIN:VCALENDAR", b"END:VCALENDAR"):
        raise CalendarError(
            f"{path} is not a calendar that can be read: it has no complete BEGIN:VCALENDAR ... "
            "END:VCALENDAR. Export the calendar again as an .ics file in UTF-8."
        )
    series: defaultdict[tuple[int, str | int], list[list[bytes]]] = defaultdict(list)
    zones: list[str] = []  # each calendar's own
    for number, block in enumerate(_blocks(lines)):
        if block[0].upper() == b"BEGIN:VCALENDAR":
            zones.append(_value(block, "X-WR-TIMEZONE"))
        elif block[0].upper() == b"BEGIN:VTIMEZONE":
            with suppress(Exception):  # parsing makes it known; if it is bad, its events say so
                icalendar.Timezone.from_ical(b"\n".join(block))
        if block[0].upper() == b"BEGIN:VEVENT" or block[-1].upper() == b"END:VEVENT":
            series[len(zones) - 1, _value(block, "UID") or number].append(block)
    return [Series(blocks, zones[calendar]) for (calendar, _), blocks in series.items()]


def one_line(value: object) -> str:
    return " ".join(str(value[0] if isinstance(value, list) else value or "").split())


def _blocks(lines: list[bytes]) -> Iterator[list[bytes]]:
    """Each event and time zone, and what stands between them. One with no end stops at the next."""
    block: list[bytes] = []
    for line in lines:
        starts = line.upper() in (*_PARTS, b"BEGIN:VCALENDAR", b"END:VCALENDAR")
        if block and (starts or block[-1].upper() in (b"END:VEVENT", b"END:VTIMEZONE")):
            yield block
            block = []
        block.append(line)


def _lines(block: list[bytes], name: str) -> list[str]:
    start = re.compile(name.encode() + rb"(?![\w-])", re.IGNORECASE)
    return [line.decode(errors="replace") for line in block if start.match(line)]


def _value(block: list[bytes], name: str) -> str:
    """A property's text, also from a block that cannot be parsed."""
    return next((line.partition(":")[2] for line in _lines(block, name)), "")


def _may_touch(block: list[bytes], first: date, last: date) -> bool:
    """False only if the days that can still be made out lie apart from these."""
    start, end = (
        re.search(r":([12]\d{7})(?:T\d*Z?)?$", "".join(_lines(block, name))) for name in ("DTSTART", "DTEND")
    )
    if not start or _lines(block, "RECURRENCE-ID") or _lines(block, "RDATE"):
        return True
    goes_on = _lines(block, "RRULE") or re.search("[DW]", _value(block, "DURATION"))
    days = [found[1] for found in (start, end) if found]
    return min(days) <= f"{last:%Y%m%d}" and bool(goes_on or max(days) >= f"{first:%Y%m%d}")


def _is_zone(name: str) -> bool:
    with suppress(KeyError, ValueError, OSError):
        return bool(ZoneInfo(name))
    return False


def _event(block: list[bytes], unknown_zone: str) -> Any:
    """`unknown_zone` is the calendar's own, if nothing defines it. Raises `CalendarError`."""
    if (block[0].upper(), block[-1].upper()) != (b"BEGIN:VEVENT", b"END:VEVENT"):
        raise CalendarError("it lacks its BEGIN:VEVENT or END:VEVENT")
    event = icalendar.Event()
    # Only what is shown or sets a time is parsed, so a bad alarm, attendee or description does no harm.
    for line in _own_lines(block[1:-1]):
        name = re.split(rb"[^\w-]", line, maxsplit=1)[0].decode().upper()
        if name not in (*_TIMING, "UID", "SEQUENCE", "STATUS", "SUMMARY", "LOCATION"):
            continue
        try:
            value = _property(line.decode(), name, unknown_zone)
        except UnicodeDecodeError:
            raise CalendarError(f"its {name} is not in UTF-8") from None
        if name in event and name in ("DTSTART", "DTEND", "DURATION", "RECURRENCE-ID"):
            raise CalendarError(f"it has more than one {name}")
        event.add(name, value, encode=False)
    if not isinstance(getattr(event.get("DTSTART"), "dt", None), date):
        raise CalendarError("it has no valid DTSTART")
    return event


def _own_lines(lines: list[bytes]) -> Iterator[bytes]:
    """Those that are not an alarm's."""
    depth = 0
    for line in lines:
        depth += line.upper().startswith(b"BEGIN:")
        if not depth:
            yield line
        depth -= bool(depth) and line.upper().startswith(b"END:")
    if depth:
        raise CalendarError("a part of it, such as an alarm, has no END")


def _property(line: str, name: str, unknown_zone: str) -> Any:
    # Outlook writes zones such as "(UTC+01:00) Amsterdam, Berlin" with no quotes, which parse as a list.
    named = re.search(r";TZID=(\"[^\"]*\"|[^;]*(?=[:;]))", line, re.IGNORECASE) if name in _TIMING else None
    zone = named[1].strip('"') if named else ""
    if named:
        line = f'{line[: named.start(1)]}"{zone}"{line[named.end(1) :]}'
    try:
        parsed = icalendar.Event.from_ical(f"BEGIN:VEVENT\n{line}\nEND:VEVENT")
        value: Any = parsed[name]
        times = [each.dt for each in getattr(value, "dts", [value]) if hasattr(each, "dt")]
        if parsed.errors or (name == "RRULE" and min(value.get("INTERVAL", [1])) < 1):  # 0 would never end
            raise ValueError(name)
    except Exception:
        raise CalendarError(f"it has no valid {name}") from None
    if (zone or unknown_zone) and any(isinstance(time, datetime) and not time.tzinfo for time in times):
        raise CalendarError(f"its time zone, {zone or unknown_zone}, is not defined")
    if name == "RRULE" and {"SECONDLY", "MINUTELY"} & {*value.get("FREQ", ())}:
        raise CalendarError("it repeats more often than hourly")
    return value
