"""Reading an .ics file one event at a time, so that a bad event costs no other."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from hashlib import sha256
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


@dataclass
class _Zones:
    """The time zones of one VCALENDAR, which hold for no other."""

    own: str
    aliases: dict[str, set[str]] = field(default_factory=dict)

    def define(self, block: list[bytes]) -> None:
        """icalendar keeps one definition of a name for the whole process, so each gets a name of its own."""
        name = _text(block, "TZID")
        rest = [line for line in block[1:] if not _lines([line], "TZID")]
        alias = sha256(b"\n".join(rest)).hexdigest()
        if not _is_zone(name.strip("/")):
            with suppress(Exception):  # parsing makes it known; if it is bad, its events say so
                icalendar.Timezone.from_ical(b"\n".join([block[0], f"TZID:{alias}".encode(), *rest]))
                self.aliases.setdefault(name, set()).add(alias)

    def alias(self, name: str) -> str:
        alias, *others = self.aliases.get(_unescaped(name), {name})
        if others:
            raise CalendarError(f"its time zone, {name}, has more than one definition")
        return alias


class Series:
    """One event with its changed occurrences. If one of them is bad, no time of the others is certain."""

    def __init__(self, blocks: list[list[bytes]], zones: _Zones) -> None:
        self._blocks, self._query = blocks, None
        self._problem = "its times or its repeats cannot be worked out"
        calendar = icalendar.Calendar({"X-WR-TIMEZONE": zones.own} if _is_zone(zones.own) else {})
        try:
            versions: dict[tuple[object, int], Any] = {}
            for block in blocks:
                event = _event(block, zones)
                version = getattr(event.get("RECURRENCE-ID"), "dt", None), _sequence(block)
                if versions.setdefault(version, event).to_ical() != event.to_ical():
                    raise CalendarError("it has entries with the same UID that contradict each other")
                calendar.add_component(event)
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
        named = [block for block in self._blocks if not _lines(block, "RECURRENCE-ID")] or self._blocks[:1]
        return [Unreadable(one_line(_text(each, "SUMMARY")) or "(no title)", self._problem) for each in named]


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
    zones: list[_Zones] = []
    for number, block in enumerate(_blocks(lines)):
        if block[0].upper() == b"BEGIN:VCALENDAR":
            zones.append(_Zones(_value(block, "X-WR-TIMEZONE")))
        elif block[0].upper() == b"BEGIN:VTIMEZONE":
            zones[-1].define(block)
        if block[0].upper() == b"BEGIN:VEVENT" or block[-1].upper() == b"END:VEVENT":
            series[len(zones) - 1, _value(block, "UID") or number].append(block)
    return [Series(each, zones[number]) for (number, _), blocks in series.items() for each in _apart(blocks)]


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


def _apart(blocks: list[list[bytes]]) -> list[list[list[bytes]]]:
    """Entries with one UID are events of their own, unless one changes or revises another."""
    if any(_lines(block, "RECURRENCE-ID") for block in blocks):
        return [blocks]
    latest = max(map(_sequence, blocks))
    return [[block] for block in blocks if _sequence(block) in (latest, -1)]


def _sequence(block: list[bytes]) -> int:
    """-1 if it cannot be read."""
    with suppress(ValueError):
        return int(_value(block, "SEQUENCE") or 0)
    return -1


def _lines(block: list[bytes], name: str) -> list[str]:
    start = re.compile(name.encode() + rb"(?![\w-])", re.IGNORECASE)
    return [line.decode(errors="replace") for line in block if start.match(line)]


def _value(block: list[bytes], name: str) -> str:
    """A property's text, also from a block that cannot be parsed."""
    return next((re.sub(r'^(?:"[^"]*"|[^:])*:?', "", line) for line in _lines(block, name)), "")


def _text(block: list[bytes], name: str) -> str:
    return _unescaped(_value(block, name))


def _unescaped(text: str) -> str:
    return re.sub(r"\\([,;\\])", r"\1", text)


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


def _event(block: list[bytes], zones: _Zones) -> Any:
    """Raises `CalendarError`."""
    if (block[0].upper(), block[-1].upper()) != (b"BEGIN:VEVENT", b"END:VEVENT"):
        raise CalendarError("it lacks its BEGIN:VEVENT or END:VEVENT")
    event: Any = icalendar.Event()
    # Only what is shown or sets a time is parsed, so a bad alarm, attendee or description does no harm.
    for line in _own_lines(block[1:-1]):
        name = re.split(rb"[^\w-]", line, maxsplit=1)[0].decode().upper()
        if name == "EXRULE":
            raise CalendarError("it leaves out days by an EXRULE, which is not supported")
        if name not in (*_TIMING, "UID", "SEQUENCE", "STATUS", "SUMMARY", "LOCATION"):
            continue
        try:
            value = _property(line.decode(), name, zones)
        except UnicodeDecodeError:
            raise CalendarError(f"its {name} is not in UTF-8") from None
        if name in event and name in ("DTSTART", "DTEND", "DURATION", "RECURRENCE-ID"):
            raise CalendarError(f"it has more than one {name}")
        event.add(name, value, encode=False)
    if not isinstance(getattr(event.get("DTSTART"), "dt", None), date):
        raise CalendarError("it has no valid DTSTART")
    start, rules = event["DTSTART"].dt, event.get("RRULE", [])
    with suppress(TypeError, AttributeError):  # it has no end, or one of another kind
        if event.get("DTEND").dt < start:
            raise CalendarError("it ends before it starts")
    for rule in rules if isinstance(rules, list) else [rules]:
        if "UNTIL" in rule and isinstance(start, datetime):
            rule["UNTIL"] = [_until(each, start, zones.own) for each in rule["UNTIL"]]
    return event


def _until(until: date, start: datetime, own_zone: str) -> datetime:
    """A day counts whole, and a time with no zone is in the event's. The library takes both for UTC."""
    end = until if isinstance(until, datetime) else datetime.combine(until, time(23, 59, 59))
    zone = ZoneInfo(own_zone) if start.tzname() in (None, "UTC") and _is_zone(own_zone) else start.tzinfo
    if end.tzinfo or not zone:
        return end
    with suppress(OverflowError):  # 99991231 stands for "never"
        return end.replace(tzinfo=zone).astimezone(UTC)
    return end.replace(tzinfo=UTC)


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


def _property(line: str, name: str, zones: _Zones) -> Any:
    # Outlook writes zones such as "(UTC+01:00) Amsterdam, Berlin" with no quotes, which parse as a list.
    named = re.search(r";TZID=(\"[^\"]*\"|[^;]*(?=[:;]))", line, re.IGNORECASE) if name in _TIMING else None
    zone = named[1].strip('"') if named else ""
    if named:
        line = f'{line[: named.start(1)]}"{zones.alias(zone)}"{line[named.end(1) :]}'
    try:
        parsed = icalendar.Event.from_ical(f"BEGIN:VEVENT\n{line}\nEND:VEVENT")
        value: Any = parsed[name]
        times = [each.dt for each in getattr(value, "dts", [value]) if hasattr(each, "dt")]
        if parsed.errors or (name == "RRULE" and min(value.get("INTERVAL", [1])) < 1):  # 0 would never end
            raise ValueError(name)
    except Exception:
        raise CalendarError(f"it has no valid {name}") from None
    times = [part for each in times for part in (each if isinstance(each, tuple) else [each])]  # periods
    is_floating = any(isinstance(each, datetime) and not each.tzinfo for each in times)
    if is_floating and (zone or (zones.own and not _is_zone(zones.own))):
        raise CalendarError(f"its time zone, {zone or zones.own}, is not defined")
    if name == "RRULE" and {"SECONDLY", "MINUTELY"} & {*value.get("FREQ", ())}:
        raise CalendarError("it repeats more often than hourly")
    return value
