"""What a conversation supports: a small model invents values as fluently as it copies them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from toolaware.llm.local.forms import choices

_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:(?:T|,? )\d\d:\d\d[\d:.+Z-]*)?")
_CLOCK = re.compile(r"(?:\d{4}-\d\d-\d\d[T ])?(\d\d?):(\d\d)[\d:.+Z-]* ?(?:[ap]m)?", re.IGNORECASE)
_IDENTIFIERS = {"id", "uid", "uuid", "email", "url", "phone", "token", "password"}
_FLAG_WORDS = {"is", "has", "have", "in", "with", "only"}
_FLAG_WORDS |= {"include", "use", "return", "show", "enable", "allow"}
_RULED_OUT = re.compile(r"(?:\b(?:no|not|except|without|than|instead of)|n't)(?: [\w-]+){1,3}", re.IGNORECASE)
_ADDRESS = re.compile(r"\S+@\S+\.\w+")
_COUNTS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
_HOURS = ["noon|midday|midnight", *_COUNTS]
_POSITIONS = {"first": 0, "1st": 0, "earliest": 0, "second": 1, "2nd": 1, "third": 2, "3rd": 2}
_POSITIONS |= {"last": -1, "final": -1}
_POSITION = re.compile(
    rf"\b({'|'.join(_POSITIONS)}) (?!of\b|thing\b|name\b|night|week\b|weekend|month\b|year\b|\w*day\b)\w"
)


def words(text: str) -> list[str]:
    """The lower-case words of a sentence or of a name in any case style."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def is_identifier(name: str) -> bool:
    """Whether an argument of this name can only be looked up or copied, never worked out."""
    return not _IDENTIFIERS.isdisjoint(words(name)[-1:])


def is_given(name: str, value: Any, said: str) -> bool | None:
    """Whether `said` holds this argument's value. `None` where it may have been worked out instead."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    text, plain = str(value).strip(), _DATE.sub(" ", said)
    if not text:
        return False
    if is_identifier(name) or _ADDRESS.fullmatch(text):
        # An ordinary word is a description of the thing ("dentist") unless it is quoted or called an id.
        lead = (
            r"(?:[\"'`]|\b(?:id|user|token|password)\b\W*(?:is |of )?)"
            if text.isalpha()
            else r"(?<!\w)(?<!\d:)"
        )
        return bool(re.search(rf"{lead}{re.escape(text)}(?!\w|:\d| ?[ap]m\b)", plain, re.IGNORECASE))
    if clock := _CLOCK.fullmatch(text):
        hour = int(clock[1]) % 12
        if (len(text) > 10 and text in said) or re.search(
            rf"\b(?:0?{hour or 12}|{hour + 12}|(?:{_HOURS[hour]})\b)(?!\d)", plain.lower()
        ):
            return True
        return None if _DATE.match(text) else False  # a whole day, or an end, is worked out from a date
    if isinstance(value, str) and text.isdigit() and len(text) > 4:  # a code is copied, never worked out
        return text in re.sub(r"[ ,.-]", "", said)
    if isinstance(value, str):
        return (text in said if _DATE.match(text) else set(words(text)) <= set(words(said))) or None
    return value in map(float, re.findall(r"-?\d*\.?\d+", plain.replace(",", ""))) or None


def stems(text: str) -> set[str]:
    return {word[:4] if len(word) > 4 else word.removesuffix("s") for word in words(text)}


def overlaps(value: Any, said: str) -> bool:
    """Whether a value rewords something that was said, as 0.05 does "5%", rather than being new throughout."""
    if isinstance(value, dict | list):
        return any(overlaps(item, said) for item in (value.values() if isinstance(value, dict) else value))
    if isinstance(value, int | float):
        figures = re.findall(r"\d+", re.sub(r"[.,]", "", _DATE.sub(" ", said)))
        figures += [str(_COUNTS.index(word) + 1) for word in words(said) if word in _COUNTS]
        return re.sub(r"\D", "", str(value)).strip("0") in {figure.strip("0") for figure in figures}
    return not stems(str(value)).isdisjoint(stems(said))


def is_flag(schema: Mapping[str, Any]) -> bool:
    return schema.get("type") == "boolean" or {"true", "false"} <= {
        str(c).lower() for c in schema.get("enum", ())
    }


def subject(flag: str) -> set[str]:
    """The stems of what a flag is about: a garage, for `has_garage`."""
    return stems(" ".join(word for word in words(flag) if word not in _FLAG_WORDS))


def _phrase(text: str) -> str:
    """Singular words between spaces, so that one phrase is found in another only whole."""
    return f" {' '.join(word.removesuffix('s') for word in words(text))} "


def named(schema: Mapping[str, Any], request: str) -> list[Any]:
    """Those of an argument's choices, or of its items', that a request names other than to rule them out."""
    items, spoken = schema.get("items"), _phrase(_RULED_OUT.sub(" ", request))
    offered = choices(items if isinstance(items, Mapping) else schema)
    return [value for name, value in offered.items() if len(name) > 2 and _phrase(name) in spoken]


def is_raised(name: str, schema: Mapping[str, Any], request: str) -> bool:
    """Whether a request names a flag, as "with a garage" does `has_garage`, or one of an argument's choices."""
    if is_flag(schema):
        return bool(subject(name)) and subject(name) <= stems(request)
    return bool(named(schema, request))


def names_day(day: str, request: str) -> bool:
    """Whether a request holds an ISO date, or the number of its day for the model to work from."""
    return day in request or bool(re.search(rf"(?<![\d:])0?{int(day[8:])}(?![\d:])", _DATE.sub(" ", request)))


def coverage(tool: str, arguments: Mapping[str, Any], request: str) -> int:
    """How many words of a request a call accounts for. A number or a flag speaks through its name."""
    parts = (
        value if isinstance(value, str) and value.lower() != "true" else f"{name} {value}"
        for name, value in arguments.items()
    )
    return sum(len(stem) > 2 or stem.isdigit() for stem in stems(" ".join([tool, *parts])) & stems(request))


def has_figure(text: str) -> bool:
    """Whether a text holds a number, other than in a date, that an amount could be worked out from."""
    return bool(re.search(r"\d", _DATE.sub(" ", text)))


def is_singled_out(value: str, said: str, request: str) -> bool:
    """Of the JSON records in `said`, whether the one that holds `value` fits `request` better than any other."""
    records = [record for record in re.findall(r"\{[^{}]*\}", said) if "\n" not in record]
    wanted = {word for word in words(request) if len(word) > 2 and not word.isdigit()}
    own: list[int] = []
    others = [-1]
    for record in records:
        fit = len(wanted.intersection(words(re.sub(r'"[^"]*":', "", record))))
        (own if re.search(rf"[ :]\"?{re.escape(value)}[\",}}]", record) else others).append(fit)
    return not own or value in request or max(own) > max(others)


def clocks(text: str) -> list[str]:
    """The times of day in a text, as 24-hour HH:MM."""
    found = re.findall(r"\b(\d\d?)(?::(\d\d))? ?([ap])\.?m\b|\b(\d\d):(\d\d)\b(?! ?[ap]m)", text.lower())
    return [
        f"{int(hour) % 12 + 12 * (half == 'p'):02}:{minute or '00'}" if half else f"{hour24}:{minute24}"
        for hour, minute, half, hour24, minute24 in found
    ]


def days(text: str) -> list[str]:
    """The ISO dates in a text."""
    return sorted({found[:10] for found in _DATE.findall(text)})


def position(request: str) -> int | None:
    """The index that a request picks in a list ("my last meeting"), if it picks exactly one."""
    found = {_POSITIONS[word] for word in _POSITION.findall(request.lower())}
    return found.pop() if len(found) == 1 else None


def paths(description: str) -> Iterator[str]:
    """The path of each field in a description's "Returns: {events: [{id: str}]}", as ".events[].id"."""
    _, found, shape = description.rpartition("Returns: ")
    stack, key, expects_key = [""], "", False
    for token in re.findall(r"[][{},:]|\w+", shape if found and shape[:1] in "[{" else ""):
        if token in "[{":
            stack.append(stack[-1] + key + ("[]" if token == "[" else ""))
            key = ""
        elif token in "]}":
            stack, key = stack[:-1] or [""], ""
        elif expects_key and token.isidentifier():
            key = f".{token}"
            yield stack[-1] + key
        expects_key = token in "{,"
