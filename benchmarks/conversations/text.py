"""Words and identifiers, alike however a text was quoted."""

import json
import re
from functools import partial

WORD = re.compile(r"\w+(?:[.@-]\w+)*")
ESCAPE = re.compile(r"\\+(?:[nrt]|u[0-9a-f]{4})")
WHOLE_FLOAT = re.compile(r"^(\d+)\.0+$")

as_json = partial(json.dumps, ensure_ascii=False, separators=(",", ":"))


def as_text(value):
    return value if isinstance(value, str) else as_json(value)


def words(value):
    """With 12.0 the same as 12."""
    return [WHOLE_FLOAT.sub(r"\1", word) for word in WORD.findall(ESCAPE.sub(" ", as_text(value)))]


def identifiers(value):
    """The words of three characters or more that hold a digit, `_`, `.` or `@`, or are in capitals."""
    return {
        word for word in words(value) if len(word) >= 3 and (word.isupper() or re.search(r"[\d_.@]", word))
    }


def phrases(value, length):
    """Each run of so many words."""
    found = words(value)
    return {tuple(found[at : at + length]) for at in range(len(found) - length + 1)}


def stands_in(part, text):
    """Whether its words stand there in a row, in any case. A part with no word, such as "..", is sought as it is."""
    if not words(part):
        return part in text
    return f" {' '.join(words(part))} ".casefold() in f" {' '.join(words(text))} ".casefold()
