"""The days that a message names, worked out by code: models are poor at calendar arithmetic.

Only English phrases are known. A phrase that is not, or that may mean something else, is left to the model.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from itertools import islice, pairwise

from toolaware.small.date_doubts import Tense, is_in_doubt, is_label, is_range, sure_tense, tense_of

_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_MONTHS = ["january", "february", "march", "april", "may", "june", "july", "august", "september"]
_MONTHS += ["october", "november", "december"]
_COUNTS = ["a", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_NEAR = {"day before yesterday": -2, "yesterday": -1, "today": 0, "tonight": 0, "this morning": 0}
_NEAR |= {"this afternoon": 0, "this evening": 0, "tomorrow": 1, "day after tomorrow": 2}
_SHIFT = {"last": -1, "next": 1, "after": 1, "before": -1, "following": 1, "previous": -1}
_MONTH = "|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTHS)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_COUNT = rf"\d{{1,3}}|{'|'.join(_COUNTS)}"
_PHRASE = re.compile(
    rf"""\b(?:(?P<iso>\d{{4}}(?P<sign>[-./])\d\d?(?P=sign)\d\d?)
    |(?P<near>{"|".join(_NEAR).replace(" ", "[ ]")})
    |(?:(?P<named>{"|".join(_WEEKDAYS)}),?[ ](?:the[ ])?)?
     (?:(?P<day>{_DAY})[ ](?:of[ ])?(?P<month>{_MONTH})|(?P<month2>{_MONTH})[ ](?:the[ ])?(?P<day2>{_DAY})(?![:\d]))
     (?:,?[ ](?P<year>\d{{4}}))?
    |(?:in|for|during|of)[ ](?P<whole>{"|".join(_MONTHS)})(?![ ]\d\d?(?!\d))(?:[ ](?P<year2>\d{{4}}))?
    |(?P<reach>in|next|last|past)[ ](?P<count>{_COUNT})[ ](?P<counted>day|week)s?
    |(?:(?P<which>this|next|last)[ ])?(?P<weekday>{"|".join(_WEEKDAYS)})(?:[ ](?:of[ ])?(?P<of>this|next|last)[ ]week)?
    |(?P<step>following|previous)[ ](?P<stepped>day|weekend|week|month)
    |(?P<unit2>day|weekend|week|month)[ ](?P<side>after|before)(?=[ ]that|[ ]next|[ ]?[^\w ]|[ ]?$)(?P<far>[ ]next)?
    |(?P<which2>this|next|last|the(?=[ ]weekend(?![ ](?:after|before))))[ ](?P<unit>weekend|week|month|year)
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)

_SENTENCE = re.compile(r".+?(?:[.?!](?=\s)|$)", re.MULTILINE)
_CLOCK = re.compile(
    r"""(?<![\w:.,])(?P<start>\d\d?(?:[:.]\d\d)?[ ]?(?:-|\u2013|to|till|until|and|or)[ ]?)?
    (?P<hour>1[0-2]|0?[1-9])(?:[:.](?P<minute>[0-5]\d))?[ ]?(?:(?P<pm>p)|a)(?:m\b|\.m\b\.?)""",
    re.IGNORECASE | re.VERBOSE,
)


_Days = tuple[date, date]  # the first and the last


def date_table(message: str, today: date, earlier: Iterable[str] = ()) -> list[str]:
    """A line for each phrase in `message`. Rows that nobody asked about would only mislead a small model."""
    return [
        f"{phrase} = {first}" + (f" to {last}" if last != first else "")
        for phrase, (first, last) in _mentioned(message, today, earlier)
    ]


def hints(message: str, today: date, earlier: Iterable[str] = ()) -> list[str]:
    """The same as sentences, with times of day. A day has both ends, or a small model makes up the second."""
    days = [
        f"{phrase} is from {first} to {last}" for phrase, (first, last) in _mentioned(message, today, earlier)
    ]
    times = {
        found[0]: f"{int(found['hour']) % 12 + (12 if found['pm'] else 0):02}:{found['minute'] or '00'}"
        for found in islice(_CLOCK.finditer(message), 10)
        if not found["start"]  # to name only the end of "2 to 3 pm" would mislead
    }
    return [*days, *(f"{phrase} is {time}" for phrase, time in times.items())]


def _mentioned(message: str, today: date, earlier: Iterable[str]) -> list[tuple[str, _Days]]:
    """The phrases in `message`. "The week after" counts from the last one in the user's `earlier` messages."""
    anchor: date | None = today
    tense: Tense = "open"
    for text in (*earlier, message):
        spans, now = {}, _stated_today(text) or today
        for sentence in _SENTENCE.finditer(text):
            tense = tense_of(sentence[0], tense)
            for match in _phrases(text, *sentence.span()):
                days = _sure_days(match, tense, now, anchor)
                anchor = days[0] if days else None  # "the day after" Black Friday is not known either
                if days:
                    spans[match] = days
        if misleading := _misleading(spans, text):
            anchor = None
    unsure = {match[0] for match in misleading}
    return list({match[0]: days for match, days in spans.items() if match[0] not in unsure}.items())[:10]


def _misleading(spans: dict[re.Match[str], _Days], text: str) -> list[re.Match[str]]:
    """Phrases that do not fit together. All of them go, since half a table misleads too."""
    found = []
    for start, end in pairwise(spans):
        if spans[end][1] < spans[start][0] and is_range(start, end):  # "Monday to Friday", on a Wednesday
            found += [start, end]
    years = set(re.findall(r"\b(?:19|20)\d\d\b", text))
    by_month = [match for match in spans if match["month"] or match["month2"] or match["whole"]]
    if years and any(str(spans[match][0].year) not in years for match in by_month):
        found += by_month  # "18 April 2023 to 24 April"
    return found


def _sure_days(match: re.Match[str], tense: Tense, today: date, anchor: date | None) -> _Days | None:
    """The phrase's days, unless the words around it leave a doubt."""
    found = _parts(match)
    counts_on = found.keys() & {"side", "step"} and "far" not in found
    if is_in_doubt(match) or (counts_on and anchor is None):
        return None
    try:
        days: _Days | None = _days(found, today, anchor or today)
        if days and _recurs(found):
            days = _in_tense(found, days, today, tense, sure_tense(match))
    except (ValueError, OverflowError):  # no such day, as in "30 February"
        return None
    if days and "named" in found and _WEEKDAYS[days[0].weekday()] != found["named"]:
        return None
    return days


def _recurs(found: dict[str, str]) -> bool:
    """Whether the phrase does not say which week or year it means, or in which direction it counts."""
    if "weekday" in found:
        return "of" not in found and found.get("which", "this") == "this"
    if found.keys() & {"month", "month2", "whole"}:
        return not found.keys() & {"year", "year2"}
    return found.get("reach") == "in" or (found.get("unit") == "weekend" and found["which2"] not in _SHIFT)


def _in_tense(found: dict[str, str], days: _Days, today: date, tense: Tense, sure: Tense) -> _Days | None:
    """The usual `days` if they fit the sentence's tense, else those on the other side of today if that is sure."""
    first, last = days
    if tense == "past" and (first > today or "weekday" in found):
        if sure != "past" or "reach" in found:
            return None
        if found.keys() & {"weekday", "unit"}:  # today's own weekday may mean today, or a week ago
            return (first - timedelta(7), last - timedelta(7)) if first > today else None
        return _days({**found, "year": str(first.year - 1)}, today, today)
    if last < today and sure == "future":
        return _days({**found, "year": str(first.year + 1)}, today, today)
    return None if last < today and tense == "future" else days


def _phrases(text: str, position: int, end: int) -> Iterator[re.Match[str]]:
    while match := _PHRASE.search(text, position, end):
        if match["day"] and is_label(text, match.start("day")):  # "Room 12 March 3" has its day further on
            position = match.end("day")
        else:
            position = match.end()
            yield match


def _parts(match: re.Match[str]) -> dict[str, str]:
    return {name: part.lower() for name, part in match.groupdict().items() if part}


def _stated_today(text: str) -> date | None:
    """The day in "today is 3 May 2030", which the user's other phrases then count from."""
    lead = re.search(r"\btoday(?:'s date)? is (?:[a-z]+day,? )?", text, re.IGNORECASE)
    match = lead and _PHRASE.match(text, lead.end())
    if match and (match["iso"] or match["year"]):
        with suppress(ValueError):
            return _days(_parts(match), date.min, date.min)[0]
    return None


def _days(found: dict[str, str], today: date, anchor: date) -> _Days:
    get = found.get
    if "iso" in found:
        return _period("day", date(*map(int, found["iso"].split(found["sign"]))))
    if "near" in found:
        return _period("day", today, _NEAR[found["near"]])
    if name := get("month") or get("month2") or get("whole"):
        month = [full[:3] for full in _MONTHS].index(name[:3]) + 1
        # Without a year: from three months back to eight ahead.
        year = get("year") or get("year2") or today.year + (today.month + 8 - month) // 12
        number = (get("day") or get("day2") or "1").rstrip("stndrh")
        return _period("month" if "whole" in found else "day", date(int(year), month, int(number)))
    if count := get("count"):
        days = int(count) if count.isdigit() else _COUNTS.index(count) or 1
        reach = timedelta(days * (7 if found["counted"] == "week" else 1))
        if found["reach"] == "in":
            return _period("day", today + reach)
        return (today, today + reach) if found["reach"] == "next" else (today - reach, today)
    if "weekday" in found:
        ahead = _WEEKDAYS.index(found["weekday"]) - today.weekday()
        if "of" in found or get("which") == "next":
            return _period("day", today, ahead + 7 * _SHIFT.get(get("of", "next"), 0))
        return _period("day", today, ahead % 7 - 7 * (get("which") == "last"))
    if unit := get("unit2") or get("stepped"):
        if "far" in found:
            return _period(unit, today, 2)
        return _period(unit, anchor, _SHIFT[get("side") or found["step"]])
    return _period(found["unit"], today, _SHIFT.get(found["which2"], 0))


def _period(unit: str, day: date, shift: int = 0) -> _Days:
    """The day, week (from Monday), weekend, month or year that is `shift` of them away from `day`."""
    if unit == "day":
        return day + timedelta(shift), day + timedelta(shift)
    if unit == "year":
        return date(day.year + shift, 1, 1), date(day.year + shift, 12, 31)
    if unit == "month":
        months = day.year * 12 + day.month - 1 + shift
        first, following = (date(n // 12, n % 12 + 1, 1) for n in (months, months + 1))
        return first, following - timedelta(1)
    monday = day + timedelta(7 * shift - day.weekday())
    return monday + timedelta(5 * (unit == "weekend")), monday + timedelta(6)
