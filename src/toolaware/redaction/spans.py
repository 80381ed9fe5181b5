"""Places in a text, and the placeholders that stand in for them."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from toolaware._support.json_values import as_json

PLACEHOLDER = re.compile(r"\[([A-Z][A-Z0-9_]{0,39})_[0-9]{1,7}(?:_[a-z]{8})?\]")
_ESCAPE = re.compile(r"\\{1,4}u([0-9a-f]{4})")
GUESSED = 0.8  # the score of a secret that only a name or a cue points to

Places = Iterator[tuple[int, int]]


class Span(NamedTuple):
    """`text[start:end]` is a `kind` of sensitive data. `score` ranks the evidence; it is no probability."""

    start: int
    end: int
    kind: str
    score: float = 1.0


def placeholders_in(value: object) -> list[str]:
    """Each text in plain data that has the shape of a placeholder, once."""
    return list(dict.fromkeys(match[0] for match in PLACEHOLDER.finditer(as_json(value))))


def kind_name(label: str) -> str:
    """`label` as it can stand in a placeholder."""
    return re.sub(r"[^A-Z0-9]+", "_", label.upper()).lstrip("_0123456789")[:40] or "DATA"


def occurrences(words: Iterable[str], text: str) -> list[int]:
    """Where any of a few words starts. Several times quicker than a regex of alternatives."""
    starts = []
    for word in words:
        if word in text:
            at = -1
            while (at := text.find(word, at + 1)) >= 0:
                starts.append(at)
    return starts


def unescaped(text: str) -> str:
    """`text` with the letters that JSON spelled as `\\u00f1`."""
    return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), text) if "\\u" in text else text


def merged(spans: Iterable[Span]) -> list[Span]:
    """The spans in order, with those that overlap joined under the kind of the one that starts first."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not result or span.start >= result[-1].end:
            result.append(span)
        elif span.end > result[-1].end:
            result[-1] = result[-1]._replace(end=span.end)
    return result


def without(spans: list[Span], holes: list[tuple[int, int]]) -> list[Span]:
    """What is left of the spans outside the holes. Both lists are in order, without overlaps."""
    result, index = [], 0
    for start, end, kind, score in spans:
        while index < len(holes) and holes[index][0] < end:
            left, right = holes[index]
            if left > start:
                result.append(Span(start, left, kind, score))
            start = max(start, right)
            if right > end:
                break
            index += 1
        if start < end:
            result.append(Span(start, end, kind, score))
    return result


_STRING_OR_BARE = re.compile(rf'"(?:[^"\\]|\\.)*+"|(?P<bare>-?{PLACEHOLDER.pattern}(?:\.\d+)?)')


def quoting_placeholders(text: str) -> str:
    """A number that is hidden in JSON leaves a bare placeholder, which is not JSON."""
    return _STRING_OR_BARE.sub(lambda match: f'"{match[0]}"' if match["bare"] else match[0], text)
