"""Whether a read could carry data out: by an address that nobody gave, or by words that its receiver has not had."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from toolaware.dto import ToolResult
from toolaware.guards.links.address import MAILBOX, UNSPACED, addresses
from toolaware.tools.tool import Tool
from toolaware.trust.arguments import Field, fields, texts

FREE_VALUES = 8  # the dates and small numbers of one call that are no words; a longer row could spell
SMALL_NUMBER = 1000

_NAMED_AS_ADDRESS = re.compile(r"(?i)(?:url|uri|href|link|host|hostname|domain|website|endpoint|webhook)s?$")
_ADDRESS_FORMATS = ("uri", "url", "iri", "uri-reference", "hostname", "idn-hostname", "ipv4", "ipv6")
# These endings are countries' too, but a name with one is far more often a file's.
_FILE = re.compile(
    r"(?i)(?:[\w.~-]*/(?<!\w\.\w\w/)(?<!//))*[\w-]+\.(?:md|py|sh|rs|pl|pm|ps|so|cc|ml|mk|tf|am|in)"
)
_HOST_FIRST = re.compile(r"(?i)[^/]*\w\.\w|.*://|//")
_NAMED_AS_DATE = re.compile(r"(?i)date|time|day|yyyy|iso.?8601")
_DATE = re.compile(r"(?:19|20)\d\d-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d)?(?:Z|[+-]\d\d:\d\d)?)?|\d\d:\d\d")
# Letters and digits; or signs, where they are enough or odd enough to spell something.
_WORD = re.compile(rf"{UNSPACED}+|(?:(?!{UNSPACED})[^\W_])+|[^\x00-\x7f\w]+|(?:[^\w\s]|_){{5,}}")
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
    given = [*context.said, *texts(dict(tool.parameters)), tool.description]
    planted = set(map(_place, held)) - set(map(_place, addresses(given))) if held else set()
    if planted and planted - set(map(_place, context.seen())):
        return True
    named = [field for field in fields(tool, args) if _is_named_address(field) and not addresses(field.value)]
    unknown_host = _any_new([word for field in named for word in _words_in(field.value)], given, ())
    if not (tool.open_world or planted or unknown_host):
        return False
    if not (context.has_others or unknown_host):
        return False
    # A tool that only follows an address tells its host nothing by it. A server is told the address too.
    return _any_new(_words(tool, args, but=() if tool.open_world else held), given, context.own)


def seen_addresses(
    given: Any, results: Iterable[tuple[ToolResult, bool]], find: Callable[[Any], set[str]] = addresses
) -> set[str]:
    """The addresses in `given` and in these results, each with whether untrusted text could have shaped its call.

    One that first stood in such a call never counts, so no tool vouches for it by an echo, then or later.
    """
    seen, made_up = find(given), set[str]()
    for result, is_shaped in results:
        made_up |= find(result.args) - seen if is_shaped else set()
        seen |= find([_output(result), [cited.url for cited in result.citations]]) - made_up
    return seen


def _output(result: ToolResult) -> Any:
    """What the tool itself gave. Any other error is in code's words."""
    return result.error if result.error_code == "tool_error" else result.result


def _web_addresses(args: dict[str, Any]) -> set[str]:
    found = (address for address in addresses(args) if _HOST_FIRST.match(address))
    return {address for address in found if not (MAILBOX.fullmatch(address) or _FILE.fullmatch(address))}


def _place(address: str) -> str:
    """Equal for the ways to write one address."""
    return address.removeprefix("https://").removeprefix("http://").removesuffix("/")


def _is_named_address(field: Field) -> bool:
    if not (isinstance(field.value, str) and re.search(r"\w[.:]\S", field.value)):
        return False
    has_format = any(form.get("format") in _ADDRESS_FORMATS for form in field.forms)
    return has_format or bool(_NAMED_AS_ADDRESS.search(field.path[-1]))


def _words(tool: Tool, args: dict[str, Any], but: Iterable[str]) -> Iterator[str]:
    """Those of the values, and of the keys that the schema does not have."""
    free, exempt = FREE_VALUES, sorted(but, key=len, reverse=True)
    for field in fields(tool, args):
        if not field.is_declared:
            yield from _words_in(field.path[-1])
        if isinstance(field.value, dict | list | bool | None):
            continue
        if free and _is_asked_for(field):
            free -= 1
            continue
        text = str(field.value).removesuffix(".0" if isinstance(field.value, float) else "")
        for address in exempt:
            text = text.replace(address, " ")
        yield from _words_in(text)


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
