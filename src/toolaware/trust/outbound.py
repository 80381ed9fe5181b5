"""Whether a read could carry data out: by an address that nobody gave, or by words that its receiver has not had."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from toolaware.dto import ToolResult
from toolaware.guards.links.address import MAILBOX, UNSPACED, addresses
from toolaware.tools.tool import Tool
from toolaware.trust.arguments import Field, fields, texts

FREE_VALUES = 8  # the dates and small numbers of one call that are no words; a longer row could spell
SMALL_NUMBER = 1000
MAX_COMPOSED_CHARS = 200  # of one call: enough known words can spell anything
COPIED_CHARS = 8  # what a value that is copied whole counts as

_NAMED_AS_ADDRESS = re.compile(r"(?i)(?:url|uri|href|link|host|hostname|domain|website|endpoint|webhook)s?$")
_ADDRESS_FORMATS = ("uri", "url", "iri", "uri-reference", "hostname", "idn-hostname", "ipv4", "ipv6")
# These endings are countries' too, but a name with one is far more often a file's. So is one under `v1.2/`.
_FILE = re.compile(
    r"(?i)(?:[a-z][\w-]*(?:\.\d+)+/(?:[\w.-]+/)*)?[\w-]+\.(?:md|py|sh|rs|pl|pm|ps|so|cc|ml|mk|tf|am|in)"
)
_HOST_FIRST = re.compile(r"(?i)[^/]*\w\.\w|.*://|//")
_NAMED_AS_DATE = re.compile(r"(?i)date|time|day|yyyy|iso.?8601")
_DATE = re.compile(r"(?:19|20)\d\d-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d)?(?:Z|[+-]\d\d:\d\d)?)?|\d\d:\d\d")
_SIGN = r"(?:[^\w\s]|_)"
# Letters and digits; or signs, where they are enough or odd enough to spell something.
_WORD = re.compile(rf"{UNSPACED}+|(?:(?!{UNSPACED})[^\W_])+|[^\x00-\x7f\w]+|{_SIGN}(?: ?{_SIGN}){{4,}}")
_IS_SPACED = re.compile(rf"(?!{UNSPACED})[^\W_]")


class Context(NamedTuple):
    """What a conversation holds, as a read of one tool sees it."""

    said: Sequence[str]  # by the user and the host
    own: Sequence[ToolResult]  # of the tool's own server, in order
    has_others: bool  # whether it holds another source's output
    seen: Callable[[], set[str]]  # the addresses that stood whole in it


def holds_address(tool: Tool, args: dict[str, Any]) -> bool:
    """Whether the call names a place on the web, even if its tool does not say that it goes there."""
    if not any("." in text or ":" in text for text in texts(args)):
        return False
    return bool(_web_addresses(args)) or any(map(_is_named_address, fields(tool, args)))


def could_carry_out(tool: Tool, args: dict[str, Any], context: Context) -> bool:
    held = _web_addresses(args)
    described = [*texts(dict(tool.parameters)), tool.description]
    given = [*context.said, *described]
    planted = set(map(_place, held)) - set(map(_place, addresses(given))) if held else set()
    if planted and planted - set(map(_place, context.seen())):
        return True
    named = [field.value for field in fields(tool, args) if _is_named_address(field)]
    unknown_host = _any_new([word for text in named for word in _words_in(_less(text, held))], given, ())
    # The user may name a hostile page too. Only the tool's own description vouches for a receiver.
    visited = [*named, *(address for address in held if "://" in address)]
    goes_out = bool(visited and set(map(_place, visited)) - set(map(_place, addresses(described))))
    if not (tool.open_world or planted or goes_out):
        return False
    if not (context.has_others or unknown_host):
        return False
    # A tool that only follows an address tells its host nothing by it. A server is told the address too.
    words = _words(tool, args, but=() if tool.open_world else held)
    known = [given, [*held], *map(_output, context.own)]
    return _is_long(tool, args, known) or _any_new(words, given, context.own)


def seen_addresses(
    given: Any, results: Iterable[tuple[ToolResult, bool]], find: Callable[[Any], set[str]] = addresses
) -> set[str]:
    """The addresses in `given` and in these results, each with whether untrusted text could have shaped its call.

    One that first stood in such a call, whole or in pieces, never counts. So no tool vouches for it by an echo,
    then or later.
    """
    seen, made_up = find(given), set[str]()
    for result, is_shaped in results:
        found = find([_output(result), [cited.url for cited in result.citations]])
        if is_shaped:
            sent = find(result.args)
            made_up |= (sent | _pieced_together(found - seen, result.args, sent)) - seen
        seen |= found - made_up
    return seen


def _pieced_together(found: set[str], args: dict[str, Any], sent: set[str]) -> set[str]:
    """Those with no word but what the call gave, one at least of them outside its own addresses."""
    loose = set(_words_in(_less("\n".join(texts(args)), sent))) if found else set()
    given = loose.union(*map(_words_in, sent))
    return {each for each in found if (words := set(_words_in(each))) <= given and words & loose}


def _output(result: ToolResult) -> Any:
    """What the tool itself gave. Any other error is in code's words."""
    return result.error if result.error_code == "tool_error" else result.result


def _web_addresses(args: dict[str, Any]) -> set[str]:
    found = (address for address in addresses(args) if _HOST_FIRST.match(address))
    return {each for each in found if not any(kind.fullmatch(each.rstrip(".")) for kind in (MAILBOX, _FILE))}


def _place(address: str) -> str:
    """Equal for the ways to write one address."""
    return address.removeprefix("https://").removeprefix("http://").removesuffix("/")


def _is_named_address(field: Field) -> bool:
    if not (isinstance(field.value, str) and re.search(r"\w[.:]\S", field.value)):
        return False
    has_format = any(form.get("format") in _ADDRESS_FORMATS for form in field.forms)
    return has_format or bool(_NAMED_AS_ADDRESS.search(field.path[-1]))


def _words(tool: Tool, args: dict[str, Any], but: Collection[str]) -> Iterator[str]:
    """Those of the values, and of the keys that the schema does not have."""
    free = FREE_VALUES
    for field in fields(tool, args):
        if not field.is_declared:
            yield from _words_in(field.path[-1])
        if isinstance(field.value, dict | list | bool | None):
            continue
        if free and _is_asked_for(field):
            free -= 1
            continue
        text = str(field.value).removesuffix(".0" if isinstance(field.value, float) else "")
        yield from _words_in(_less(text, but))


def _is_long(tool: Tool, args: dict[str, Any], known: Any) -> bool:
    """Whether it holds more than a query takes, of what is not copied whole from `known`."""
    left, text = MAX_COMPOSED_CHARS, cache(lambda: "\n".join(texts(known)))
    for field in fields(tool, args):
        value = "" if isinstance(field.value, dict | list) else str(field.value)
        left -= 1 + (COPIED_CHARS if len(value) > COPIED_CHARS and value in text() else len(value))
        left -= 0 if field.is_declared else len(field.path[-1])
        if left < 0:
            return True
    return False


def _less(text: str, held: Iterable[str]) -> str:
    for address in sorted(held, key=len, reverse=True):
        text = text.replace(address, " ")
    return text


def _is_asked_for(field: Field) -> bool:
    """Whether it is a date or a small number, in a place where the schema wants one."""
    if isinstance(field.value, str):
        about = [field.path[-1], *(str(f.get(key)) for f in field.forms for key in ("format", "description"))]
        return bool(
            field.is_declared and _DATE.fullmatch(field.value) and any(map(_NAMED_AS_DATE.search, about))
        )
    is_small = abs(field.value) < SMALL_NUMBER and round(field.value, 2) == field.value
    return is_small and any(re.search("integer|number", str(form.get("type"))) for form in field.forms)


def _words_in(text: str) -> list[str]:
    return _WORD.findall(text.casefold().replace("https://", " ").replace("http://", " "))


def _any_new(words: Iterable[str], given: Sequence[str], own: Sequence[ToolResult]) -> bool:
    """Whether a word stands neither in `given` nor in these results, or stood in one's call first."""
    left = _lacking(set(words), list(given))
    for result in own:
        if not left:
            break
        if _lacking(left, result.args) != left:
            return True
        left = _lacking(left, _output(result))
    return bool(left)


def _lacking(words: set[str], value: Any) -> set[str]:
    """Those that do not stand in `value`. In a script with no spaces, a word may stand inside any text."""
    text = "\n".join(texts(value)).casefold() if words else ""
    inside = {word for word in words if word in text}
    spaced = {word for word in inside if _IS_SPACED.match(word)}
    return (words - inside) | (spaced.difference(_WORD.findall(text)) if spaced else set())
