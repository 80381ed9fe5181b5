"""The names of an enum's members. A model can do nothing with a bare 2."""

import re
from collections.abc import Sequence
from enum import Enum
from typing import Any

_LABELLED = re.compile(r"[\w|]+ \(=([\d.e+-]+)\)")


def is_numbered(member: Enum) -> bool:
    return type(member.value) in (int, float) and bool(member.name)  # an empty set of flags has no name


def labelled(member: Enum) -> Any:
    """A member as a result shows it: its value, or for a numbered one `PAID (=2)`, so that neither is lost."""
    return f"{member.name} (={member.value})" if is_numbered(member) else member.value


def unlabelled(text: str) -> str:
    """The number in what `labelled` wrote. Any other text stays."""
    return match[1] if (match := _LABELLED.fullmatch(text)) else text


def legend(members: Sequence[Enum]) -> str:
    """What each value stands for; nothing, if the values spell their names."""
    if all(_letters(member.name) in _letters(member.value) for member in members):
        return ""
    return ", ".join(f"{member.value!r} = {member.name}" for member in members)


def _letters(value: object) -> str:
    return "".join(filter(str.isalnum, str(value).casefold()))
