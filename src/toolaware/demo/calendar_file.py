"""The events of an .ics file, with changes that are kept in memory only."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from itertools import count
from pathlib import Path
from typing import Any

from toolaware.demo.ics import CalendarError, Unreadable, one_line, read
from toolaware.errors import needs_extra

with needs_extra("demo", "The demo calendar"):
    import icalendar

MAX_DAYS = 366
DAY = timedelta(days=1)


@dataclass(frozen=True)
class Event:
    """One occurrence, in the reader's wall-clock time. `end` is exclusive."""

    id: str
    title: str
    start: datetime
    end: datetime
    all_day: bool = False
    location: str = ""


class CalendarFile:
    """Times are given in `zone`, or else in the machine's. The file is read once and never written."""

    def __init__(self, path: Path, zone: tzinfo | None = None) -> None:
        self._zone = zone
        self._series = read(path)
        # Short ids, given as occurrences are first seen, are ones that a small model can copy.
        self._numbers = count(1)
        self._ids: dict[tuple[object, ...], str] = {}
        self._seen: dict[str, Event] = {}
        self._changed: dict[str, Event | None] = {}

    def agenda(self, first: date, last: date) -> tuple[list[Event], list[Unreadable]]:
        """What touches the days from `first` to `last`, both included, in order; and what may, but cannot be read."""
        if last < first:
            raise CalendarError(f"The end, {last}, is before the start, {first}.")
        if (last - first).days >= MAX_DAYS or first.year < 1900 or last.year > 2200:
            raise CalendarError(f"Ask for at most {MAX_DAYS} days at a time, between 1900 and 2200.")
        start, end = datetime.combine(first, time()), datetime.combine(last + DAY, time())
        occurrences: list[tuple[Event, str]] = []
        unreadable = []
        for series in self._series:
            try:
                found = series.near(first, last)
                occurrences += [(self._event(item), str(item.get("UID", ""))) for item in found]
            except Exception:  # the libraries raise whatever a bad value runs into
                unreadable += series.unreadable(first, last)

        def touches(event: Event) -> bool:
            return event.start < end and (event.end > start or event.start >= start)

        events = {event.id: event for event in self._changed.values() if event and touches(event)}
        for event, uid in sorted(occurrences, key=lambda pair: pair[0].start):
            if touches(event):
                id = self._ids.get((uid, event)) or self._ids.setdefault((uid, event), self._new_id())
                if id not in self._changed:
                    events[id] = self._seen[id] = replace(event, id=id)
        ordered = sorted(events.values(), key=lambda event: (event.start, not event.all_day, event.title))
        return ordered, list(dict.fromkeys(unreadable))

    def create(self, title: str, start: datetime, length: timedelta, location: str = "") -> Event:
        return self._keep(Event(self._new_id(), title, start, start + length, location=location))

    def move(self, id: str, at: time, day: date | None = None) -> Event:
        """Move one occurrence. It keeps its length, but an all-day event becomes an hour."""
        event = self._find(id)
        start = datetime.combine(day or event.start.date(), at)
        length = timedelta(hours=1) if event.all_day else event.end - event.start
        return self._keep(replace(event, start=start, end=start + length, all_day=False))

    def cancel(self, id: str) -> Event:
        event = self._find(id)
        self._changed[id] = None
        return event

    def _new_id(self) -> str:
        return f"e{next(self._numbers)}"

    def _keep(self, event: Event) -> Event:
        self._changed[event.id] = event
        return event

    def _find(self, id: str) -> Event:
        event = self._changed.get(id, self._seen.get(id))
        if event is None:
            raise CalendarError(f"There is no event with the id {id!r}. Use an id from listEvents.")
        return event

    def _event(self, item: Any) -> Event:
        start, end = item["DTSTART"].dt, item["DTEND"].dt
        title, all_day = one_line(item.get("SUMMARY")) or "(no title)", not isinstance(start, datetime)
        return Event("", title, self._wall(start), self._wall(end), all_day, one_line(item.get("LOCATION")))

    def _wall(self, moment: date) -> datetime:
        if not isinstance(moment, datetime):
            return datetime.combine(moment, time())
        return moment.astimezone(self._zone).replace(tzinfo=None) if moment.tzinfo else moment


def sample_calendar(today: date) -> bytes:
    """An invented calendar with events on `today`, the day after, and through the next three weeks."""
    calendar = icalendar.Calendar({"VERSION": "2.0", "PRODID": "-//toolaware//demo//EN"})
    monday = 7 - today.weekday()

    def add(title: str, days: int, at: str = "", minutes: int = 60, place: str = "", weeks: int = 1) -> None:
        day = today + days * DAY
        start = datetime.combine(day, time.fromisoformat(at)) if at else day
        event = icalendar.Event({"UID": f"sample-{len(calendar.subcomponents)}", "SUMMARY": title})
        event.add("DTSTAMP", datetime.combine(today, time(), UTC))
        event.add("DTSTART", start)
        event.add("DTEND", start + (timedelta(minutes=minutes) if at else DAY))
        if place:
            event.add("LOCATION", place)
        if weeks > 1:
            event.add("RRULE", {"FREQ": "WEEKLY", "COUNT": weeks})
        calendar.add_component(event)

    add("Design review", 0, "11:00", place="Room 4")
    add("Call with the bank", 0, "15:30", 30)
    add("Budget meeting", 1, "10:00", place="Room 2")
    add("Lunch with Priya", 1, "12:30", place="Café Lumen")
    add("Team planning", monday, "09:00", 45, weeks=3)
    add("Dentist", monday + 2, "14:00", 45, place="Harbour Street Clinic")
    add("Product demo", monday + 3, "16:00")
    add("Company offsite", monday + 8, place="Lakeside Lodge")
    add("Flight to Lisbon", monday + 11, "07:45", 165)
    add("Quarterly review", monday + 16, "13:00", 90)
    add("Sam's birthday", 21)
    return bytes(calendar.to_ical())
