"""What an argument's description says of its value, where the schema leaves that open."""

import re
from collections.abc import Mapping
from typing import Any

_ISO = "yyyy-mm-dd"
_FIELDS = {"yyyy": "[12][0-9]{3}", "mm": "(0[1-9]|1[0-2])", "dd": "([0-2][0-9]|3[01])", ".": "[.]"}
_DAY = re.compile(
    r"\b(?P<day>yyyy[-/.]?mm[-/.]?dd|(?:mm[-/.]dd|dd[-/.]mm)[-/.]yyyy)"
    r"(?P<time>[ t]hh:mm(?::ss)?)?(?P<zone>[z+±.]\w*)?"
)
_TWO_PARTS = re.compile(r"[^\W\d][\w .]*, [^\W\d][\w .]*")  # as in 'Surname, Name'
_CODE = re.compile(r"\b(\d+) ?(?:for|means|is|[=:]) ?([^\W\d][^,.;()]*?)(?=[,.;()]| and \d| or \d|$)")


def _description(schema: Mapping[str, Any]) -> str:
    return str(schema.get("description", "")).lower()


def _day_form(text: str) -> re.Match[str] | None:
    """The form of a single date, with or without a time of day, if `text` gives just that."""
    found, rest = _DAY.search(text), _DAY.sub("", text, count=1)
    if (
        not found
        or found["zone"] not in (None, ".", "z")
        or re.search(r"yy|hh|\b(?:range|list|[ap]m)\b", rest)
    ):
        return None
    return None if not found["time"] and re.search(r"\b(?:time|timestamp)\b", rest) else found


def _day_pattern(day: str) -> str:
    return re.sub("yyyy|mm|dd|[.]", lambda part: _FIELDS[part[0]], day)


def described_pattern(schema: Mapping[str, Any]) -> str | None:
    """The pattern for the model to write to. A date may also be in ISO order, which it knows best."""
    if schema.get("type", "string") != "string" or schema.keys() & {"enum", "const", "format", "pattern"}:
        return None
    text = _description(schema)
    if text.count("hh:mm") == 1 and not re.search(r"yy|:ss|\b(?:date|or|[ap]m|zone|timezone)\b", text):
        return "^[0-9]{2}:[0-5][0-9]$"
    if form := _day_form(text):
        time = (form["time"] or "") + "z" * (form["zone"] == "z")
        day = "|".join(map(_day_pattern, dict.fromkeys([_ISO, form["day"]])))
        return f"^({day}){re.sub('[HMS]', '[0-9]', time.upper())}$"
    examples = re.findall(r"""(?<!\w)['"]([^'"]+)['"]""", text)
    is_stated = re.search(r"""format.{0,20}['"]\w+, \w+['" ]""", text)
    if is_stated or (examples and all(map(_TWO_PARTS.fullmatch, examples))):
        return "^[^,]{1,60}, .{1,60}$"
    return None


def as_iso(value: Any, schema: Mapping[str, Any]) -> Any:
    """A date of the described form in ISO order. Any other value is left as it is."""
    form = described_pattern(schema) and _day_form(_description(schema))
    return _reordered(value, form["day"], _ISO) if form else value


def as_described(value: Any, schema: Mapping[str, Any]) -> Any:
    """The reverse of `as_iso`."""
    form = described_pattern(schema) and _day_form(_description(schema))
    return _reordered(value, _ISO, form["day"]) if form else value


def _reordered(value: Any, old: str, new: str) -> Any:
    if not (isinstance(value, str) and re.match(_day_pattern(old), value)):
        return value
    day = re.sub("yyyy|mm|dd", lambda field: value[old.index(field[0]) :][: len(field[0])], new)
    return day + value[len(old) :]


def choices(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The values on offer by their names: an enum's texts, a default, or codes as in "1 for cash, 2 for card"."""
    codes = _CODE.findall(_description(schema))
    if schema.get("type") == "integer" and len(codes) > 1:
        return {name: int(code) for code, name in codes}
    return {
        choice: choice for choice in schema.get("enum", [schema.get("default")]) if isinstance(choice, str)
    }
