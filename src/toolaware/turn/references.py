"""`{{s1.events[0].id}}`: a path into an earlier step's result."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from toolaware._support.json_values import CUT_NOTE, MAX_DEPTH, TOO_DEEP, as_json
from toolaware._support.spelling import plain_name
from toolaware.dto.base import copied

MAX_ARGUMENT_CHARS = 200_000
LONG_TEXT_CHARS = 100

_START = r"\{\{\s{0,9}((?:prev\.)?s\d{1,6})"
_REFERENCE = re.compile(_START + r"((?:\s{0,9}[.\[|][^{}]{0,500})?)\s{0,9}\}\}")
_BEGUN = re.compile(_START + r"(?=[.\[]|\s{0,9}\})")
# Paths select and never compute: no function, and no multi-select, whose output can grow exponentially.
_SELECTING = frozenset(
    (
        *("field", "subexpression", "index_expression", "index", "slice", "pipe", "identity", "current"),
        *("projection", "value_projection", "filter_projection", "flatten"),
        *("comparator", "literal", "and_expression", "or_expression", "not_expression"),
    )
)
# Beside `truncated`, the first kind of field is taken to be whole, and the second to be cut however short it is.
_LABEL = re.compile(
    r"(?:^|[_-]|(?=[A-Z]))(?i:id|uuid|name|path|ur[il]|link|location|next|cursor|columns|headers)$"
)
_BODY = re.compile(r"content|body|text", re.IGNORECASE)


class Unfilled(Exception):
    """A reference has nothing to give."""


class BadReference(Exception):
    """A reference cannot be used as it is written."""


class Reference(NamedTuple):
    source: str
    path: str

    def __str__(self) -> str:
        return self.source + self.path.rstrip()


def is_reference(text: str) -> bool:
    return bool(_REFERENCE.fullmatch(text))


def holds_reference(text: str) -> bool:
    return bool(_REFERENCE.search(text))


def references(value: Any, sources: Container[str]) -> Iterator[Reference]:
    """The references in `value` that name one of `sources`."""
    if isinstance(value, str):
        yield from (Reference(*m.groups()) for m in _REFERENCE.finditer(value) if m[1] in sources)
    elif isinstance(value, dict | list) and "{{" in repr(value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from references(item, sources)


def strays(value: Any, sources: Container[str]) -> Iterator[str]:
    """What is written like a reference and would not be filled: it names no source, is not closed, or is a key."""
    if isinstance(value, str):
        for begun in _BEGUN.finditer(value):
            whole = _REFERENCE.match(value, begun.start())
            if not (whole and whole[1] in sources):
                yield whole[0] if whole else value[begun.start() : begun.end() + 1]
    elif isinstance(value, dict | list) and "{{" in repr(value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strays(item, sources)
        for key in value if isinstance(value, dict) else ():
            yield from strays(key, ())


@lru_cache(maxsize=512)
def compile_path(reference: Reference) -> Callable[[Any], Any]:
    import jmespath

    try:
        expression = jmespath.compile(f"result{reference.path}")
    except (ValueError, RecursionError):
        raise BadReference(f'{reference} is not a valid JMESPath; quote odd field names as ."a b"') from None
    nodes: list[Any] = [expression.parsed]
    while nodes:
        if isinstance(node := nodes.pop(), dict):
            if node["type"] not in _SELECTING:
                raise BadReference(
                    f"{reference} may use only fields, indexes, slices, projections and filters"
                )
            nodes += node["children"]
    return lambda result: expression.search({"result": result})


def names_in(reference: Reference) -> set[str]:
    """The fields that its path selects or filters on. `*` stands for any."""
    import jmespath

    names: set[str] = set()
    nodes: list[Any] = [jmespath.compile(f"result{reference.path}").parsed]
    while nodes:
        if isinstance(node := nodes.pop(), dict):
            names |= {node["value"]} if node["type"] == "field" else set()
            names |= {"*"} if node["type"] == "value_projection" else set()
            nodes += node["children"]
    return names


def fill(args: dict[str, Any], results: Mapping[str, Any]) -> dict[str, Any]:
    """`args` with each reference into `results` replaced, in one pass: what is filled in is never scanned."""
    if (room := MAX_ARGUMENT_CHARS - len(written := as_json(args))) < 0:
        raise BadReference(f"the arguments are longer than {MAX_ARGUMENT_CHARS:,} characters")
    if "{{" not in written and TOO_DEEP not in written:
        return copied(args)

    def look_up(match: re.Match[str]) -> Any:
        nonlocal room
        reference = Reference(*match.groups())
        try:
            value = compile_path(reference)(results[reference.source])
        except (TypeError, ValueError, RecursionError):  # such as text compared with a number, or a zero step
            value = None
        if value is None or value in ("", [], {}):
            raise Unfilled(f"There is nothing at {reference}.")
        room -= len(text := as_json(value))
        if CUT_NOTE.search(text):
            raise BadReference(f"{reference} is not whole: the result was cut. Refer to a part that is there")
        if room < 0:
            raise BadReference(
                f"{reference} makes the arguments longer than {MAX_ARGUMENT_CHARS:,} characters"
            )
        return value

    def in_text(match: re.Match[str]) -> str:
        value = look_up(match) if match[1] in results else match[0]
        return value if isinstance(value, str) else as_json(value)

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        if isinstance(value, list):
            return [walk(item) for item in value]
        if not isinstance(value, str) or "{{" not in value:
            return value
        whole = _REFERENCE.fullmatch(value)
        return look_up(whole) if whole and whole[1] in results else _REFERENCE.sub(in_text, value)

    filled = dict(walk(args))
    if TOO_DEEP in as_json(filled):
        raise BadReference(f"the arguments are nested deeper than {MAX_DEPTH}")
    return filled


def takes_a_cut_part(reference: Reference, result: Any) -> bool:
    """Whether it would give something else, had the tool not `truncated` its result, and leaves that flag behind."""
    if (longer := _longer(result)) == result:
        return False
    value, then = map(compile_path(reference), (result, longer))
    return _longer(value) != then or str(value).endswith("…")


def _longer(value: Any, is_cut: bool = False) -> Any:
    """`value` with more of whatever may have been cut. A flag speaks for the object that it stands in."""
    if isinstance(value, list):
        items = [_longer(item) for item in value]
        return items * 2 if is_cut else items
    if not isinstance(value, dict):
        return value * 2 if is_cut and isinstance(value, str) else value
    is_cut |= any(item is True and plain_name(key).endswith("truncated") for key, item in value.items())
    suspects = _suspects(value) if is_cut else ()
    return {key: _longer(item, key in suspects) for key, item in value.items()}


def _suspects(fields: dict[str, Any]) -> list[str]:
    """A flag does not say what was cut. It is no label, and no short text beside something larger."""
    sizes = {
        key: len(as_json(item))
        for key, item in fields.items()
        if isinstance(item, str | list | dict) and not _LABEL.search(key)
    }
    least = min(max(sizes.values(), default=0), LONG_TEXT_CHARS)
    return [
        key
        for key, size in sizes.items()
        if size >= least or _BODY.fullmatch(key) or not isinstance(fields[key], str)
    ]
