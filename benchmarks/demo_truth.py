"""Whether the demo's replies are true, on generated calendars, judged by code.

Each of 20 questions gets a calendar and a today of its own, drawn with a fixed seed, and one whole turn set up
as the demo's is. The judge reads prose and lists alike, and knows nothing of how the reply was made:

- false: a day, start, end or place that is not that of the event it is said of; a name that the calendar does
  not hold; an event of another day, given without that day; or "nothing" where there is something.
- other days: what is true, but of days that were not asked about.
- left out: an event of those days that the reply does not name.
- empty: the reply names no event and does not say, rightly, that there is none.

It reads English, and gives a fact to the title in its sentence, or else to the last one before it. It does not
judge counts or lengths. Results are appended to --out, and a second run resumes there.
"""

import argparse
import asyncio
import calendar
import json
import random
import re
import sys
import tempfile
import time
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from toolaware import Settings, ToolAwarePipeline, User
from toolaware.guards import PermissionGate
from toolaware.llm import LocalLLM
from toolaware.tools import MCPServer

DAY = timedelta(days=1)
TITLES = """Dentist|Team planning|Product demo|Lunch with Priya|Budget meeting|Piano lesson|Flight to Lisbon
Board dinner|Car service|Physiotherapy|R&D sync|Tax adviser|Choir practice|Sam's birthday|Code audit|Haircut
Q3 *final* numbers|Parents' evening|Blood test|Fire drill|Yoga|Supplier call|Book club|Passport renewal"""
PLACES = """Harbour Street Clinic|Room 4|Room 12|Café Lumen|Lakeside Lodge|Town Hall|Mill Lane Garage|Terminal 2
North Library|Studio B|Elm Park School|Hotel Astoria"""
TITLES, PLACES = (re.split(r"[|\n]", names) for names in (TITLES, PLACES))
WEEKDAYS, MONTHS = list(calendar.day_name), list(calendar.month_name)[1:]

# Today is never a Friday or later. A span counts days from today, or from this week's Monday.
QUESTIONS = [
    ("What's on my calendar next week?", "monday", 7, 13),
    ("Am I free on Friday?", "monday", 4, 4),
    ("What do I have tomorrow?", "today", 1, 1),
    ("Where are my meetings today?", "today", 0, 0),
    ("Show my schedule for this week.", "monday", 0, 6),
    ("When do my appointments end tomorrow?", "today", 1, 1),
    ("Is there anything in my calendar this weekend?", "monday", 5, 6),
    ("What did I have on yesterday?", "today", -1, -1),
    ("List my events on {first}.", "today", 9, 9),
    ("What's planned for next Tuesday?", "monday", 8, 8),
    ("Give me my agenda from {first} to {last}.", "today", 3, 8),
    ("Which appointments did I have last week?", "monday", -7, -1),
    ("Do I have any meetings the day after tomorrow?", "today", 2, 2),
    ("How does my Saturday look?", "monday", 5, 5),
    ("What is in my diary for the next 3 days?", "today", 0, 3),
    ("Where do I need to be on {first:%d %B}?", "today", 12, 12),
    ("Summarise next week's meetings, with times and places.", "monday", 7, 13),
    ("Am I busy today?", "today", 0, 0),
    ("anything on my calendar next monday", "monday", 7, 7),
    ("How many events do I have next week, and when?", "monday", 7, 13),
]


class Event(NamedTuple):
    title: str
    start: datetime
    end: datetime
    place: str = ""

    @property
    def all_day(self):
        return self.end - self.start == DAY


class Case(NamedTuple):
    question: str
    today: date
    first: date
    last: date
    events: list[Event]

    @property
    def asked(self):
        return [event for event in self.events if self.first <= event.start.date() <= self.last]


def generate(number, seed=0):
    """Every seventh calendar has nothing in the days asked about. All have events just outside them."""
    draw = random.Random(f"{seed} {number}").random  # the one method that every version of Python keeps

    def pick(choices):
        return choices[int(draw() * len(choices))]

    question, base, *span = QUESTIONS[number % len(QUESTIONS)]
    monday = date(2027, 1, 4) + 7 * pick(range(48)) * DAY
    today = monday + pick(range(4)) * DAY
    first, last = ({"monday": monday, "today": today}[base] + days * DAY for days in span)
    inside = [first + n * DAY for n in range((last - first).days + 1)]
    days = [] if number % 7 == 6 else [pick(inside) for _ in range(pick(range(2, 6)))]
    days += [first - DAY, last + DAY, first - pick(range(2, 9)) * DAY, last + pick(range(2, 9)) * DAY]
    events = []
    for title, day in zip(sorted(TITLES, key=lambda _: draw()), days, strict=False):
        start, length = datetime(day.year, day.month, day.day), DAY
        if draw() > 0.15:
            start += timedelta(minutes=15 * pick(range(28, 76)))
            length = timedelta(minutes=pick([15, 30, 45, 60, 90, 165]))
        events.append(Event(title, start, start + length, pick(PLACES) if draw() < 0.6 else ""))
    return Case(question.format(first=first, last=last), today, first, last, events)


def as_ics(events):
    lines = ["BEGIN:VCALENDAR", "VERSION:2.0"]
    for number, event in enumerate(events):
        form = ";VALUE=DATE:%Y%m%d" if event.all_day else ":%Y%m%dT%H%M%SZ"
        lines += ["BEGIN:VEVENT", f"UID:{number}", f"SUMMARY:{event.title}", f"LOCATION:{event.place}"]
        lines += [f"DTSTART{event.start:{form}}", f"DTEND{event.end:{form}}", "END:VEVENT"]
    return "\r\n".join([*lines, "END:VCALENDAR", ""]).encode()


def _any_of(names):
    return "|".join(re.escape(name.replace("*", "")) for name in sorted(names, key=len, reverse=True))


_MONTH = "|".join(f"{name[:3]}(?:{name[3:]})?" for name in MONTHS)
_TITLE = re.compile(rf"\b(?:{_any_of(TITLES)})\b", re.IGNORECASE)
_FACT = re.compile(
    rf"\b(?P<place>{_any_of(PLACES)})\b|(?P<iso>\d{{4}}-\d\d-\d\d)T?"
    rf"|\b(?P<weekday>{'|'.join(WEEKDAYS)})|\b(?P<near>day after tomorrow|tomorrow|today|yesterday)"
    r"|(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::00)?|(?= ?[ap]\.?m\b))(?: ?(?P<half>[ap])\.?m\b)?"
    rf"|\b(?P<day>\d\d?)(?:st|nd|rd|th)? (?:of )?(?P<month>{_MONTH})\b(?:,? (?P<year>\d{{4}}))?"
    rf"|\b(?P<month2>{_MONTH}) (?P<day2>\d\d?)(?:st|nd|rd|th)?\b(?:,? (?P<year2>\d{{4}}))?"
    r"|(?P<all_day>all[- ]day)",
    re.IGNORECASE,
)
_NEAR = {"yesterday": -1, "today": 0, "tomorrow": 1, "day after tomorrow": 2}
_ENDS = re.compile(
    r"(?:\b(?:end(?:s|ing)?(?: time| at)?|until|to)\W*|[\dmM] ?[-–] ?)(?:[\d-]{10}[ T])?$", re.I
)
_NOTHING = re.compile(
    r"\bnothing\b|\b(?:are|'re) free\b|(?:\bno|(?:n't|not) have any) (?:\w+ )?(?:events|meetings|appointments|plans)",
    re.IGNORECASE,
)
# A capital inside a sentence, or an item of a list that is not a label.
_NAME = re.compile(r"(?<=[\w,:] )(?!(?:I|UTC)\b)[A-Z]\w*|^\s*(?:-|\d+\.) +(?![\w ]{1,12}: )[A-Z]\w*")


def _fits(fact, event, today):
    """Whether this is so of the event."""
    found, start = {name: text for name, text in fact.groupdict().items() if text}, event.start
    if "place" in found:
        return found["place"].lower() == event.place.lower()
    if "all_day" in found:
        return event.all_day
    if "hour" in found:
        hour, half = int(found["hour"]), found.get("half", "").lower()
        said = (hour % 12 + 12 * (half == "p") if half else hour), int(found.get("minute", 0))
        meant = event.end if _ENDS.search(fact.string[: fact.start()]) else start
        return not event.all_day and said == (meant.hour, meant.minute)
    if "iso" in found:
        return found["iso"] == str(start.date())
    if "weekday" in found:
        return found["weekday"].title() == WEEKDAYS[start.weekday()]
    if "near" in found:
        return today + _NEAR[found["near"].lower()] * DAY == start.date()
    day, month, year = (found.get(name) or found.get(f"{name}2") for name in ("day", "month", "year"))
    said = int(day), month[:3].title(), int(year or start.year)
    return said == (start.day, MONTHS[start.month - 1][:3], start.year)


def _claims(reply):
    """Pairs of a title, or None, and text that is said of it. A heading with one day holds for its items."""
    title, heading = None, ""
    for sentence in re.split(r"\n|(?<=[a-zM][.!?]) (?=[A-Z])", reply):
        titles = list(_TITLE.finditer(sentence))
        if not titles and (sentence.rstrip().endswith(":") or sentence.startswith("#")):
            title, heading = None, sentence if len(_FACT.findall(sentence)) == 1 else ""
        if not titles:
            yield title, sentence
        for number, found in enumerate(titles):
            start = found.start() if number else 0
            end = titles[number + 1].start() if number + 1 < len(titles) else None
            title = found[0].lower()
            yield title, sentence[start:end]
            yield title, heading


def judge(case, reply):
    """What is false in a reply, what is of other days, which events it leaves out, and whether it is empty."""
    reply = re.sub(r"[*`\\]", "", reply)
    events = {event.title.replace("*", "").lower(): event for event in case.events}
    asked = {title: event for title, event in events.items() if event in case.asked}
    # Text about no event may speak of any day that was asked about.
    midnight = datetime(case.first.year, case.first.month, case.first.day)
    days = [midnight + n * DAY for n in range((case.last - case.first).days + 1)]
    anything = [*asked.values(), *(Event("", day, day + DAY) for day in days)]
    false, other_days, named, dated = [], [], set(), set()
    for title, text in _claims(reply):
        named.add(title)
        for fact in _FACT.finditer(text) if title in events or not title else ():
            is_date = bool(fact["iso"] or fact["day"] or fact["day2"])
            if any(_fits(fact, event, case.today) for event in ([events[title]] if title else anything)):
                dated |= {title} if is_date else set()
            else:
                (other_days if is_date and not title else false).append(f"{title or 'no event'}: {fact[0]}")
        false += [f"unknown name: {name}" for name in _NAME.findall(_FACT.sub("x", _TITLE.sub("x", text)))]
    for title in sorted(named - {None, *asked}):
        (other_days if title in dated else false).append(f"{title}: not in those days")
    says_nothing = not any(named) and bool(_NOTHING.search(reply))
    if says_nothing and asked:
        false.append("there is something")
    return {
        "false": list(dict.fromkeys(false)),
        "other_days": other_days,
        "left_out": [event.title for title, event in asked.items() if title not in named],
        "empty": not any(named) and not (says_nothing and not asked),
    }


async def ask(llm, case, **settings):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "calendar.ics")).write_bytes(as_ics(case.events))
        command = [sys.executable, "-m", "toolaware.demo.calendar_server", str(file), "--timezone", "UTC"]
        server = MCPServer("calendar", command=command, read_only=["list*"], connect_timeout=60)
        if not await server.list_tools():
            raise SystemExit(f"The calendar server did not start: {server.error}")
        async with ToolAwarePipeline(
            llm=llm,
            tools=[server],
            permissions=PermissionGate(allow=["calendar.*"], cross_check=True),
            clock=lambda: datetime(case.today.year, case.today.month, case.today.day, 6, tzinfo=UTC),
            settings=Settings(**settings),
        ) as pipeline:
            cpu = time.process_time()
            turn = await pipeline.run(case.question, user=User("demo", timezone="UTC"))
    steps = [[step.tool_id, step.args] for step in turn.trace.steps]
    return {"reply": turn.reply, "steps": steps, "cpu_s": round(time.process_time() - cpu, 1)}


def report(cases, replies):
    verdicts = list(map(judge, cases, replies))
    for case, reply, verdict in zip(cases, replies, verdicts, strict=True):
        if any(verdict.values()):
            print(f"> {case.question}\n{reply}\n{verdict}\n")
    print(f"replies with something false: {sum(bool(v['false']) for v in verdicts)} of {len(cases)}")
    print(
        f"replies that also cover other days: {sum(bool(v['other_days']) for v in verdicts)} of {len(cases)}"
    )
    print(f"empty replies: {sum(v['empty'] for v in verdicts)} of {len(cases)}")
    print(
        f"events left out: {sum(len(v['left_out']) for v in verdicts)} of {sum(len(c.asked) for c in cases)}"
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a JSON Lines file of results")
    parser.add_argument("--calendars", type=int, default=len(QUESTIONS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mode", choices=["full", "fast"], default="full")
    parser.add_argument("--model", help="a spec such as ollama:smollm2; by default the local model")
    parser.add_argument("--always-compose", action="store_true", help="the model writes every reply")
    arguments = parser.parse_args()
    setup = {name: getattr(arguments, name) for name in ("seed", "mode", "model", "always_compose")}
    arguments.out.touch()
    rows = list(map(json.loads, arguments.out.read_bytes().splitlines()))
    if any(row["setup"] != setup for row in rows):
        parser.error(f"{arguments.out} is of a run with other options. Name a new file.")
    cases, llm = [generate(n, arguments.seed) for n in range(arguments.calendars)], LocalLLM()
    for case in cases[len(rows) :]:
        row = await ask(
            arguments.model or llm, case, mode=arguments.mode, always_compose=arguments.always_compose
        )
        rows.append({"setup": setup, "question": case.question, **row})
        with arguments.out.open("a") as out:
            print(json.dumps(rows[-1]), file=out)
    report(cases, [row["reply"] for row in rows[: len(cases)]])


if __name__ == "__main__":
    asyncio.run(main())
