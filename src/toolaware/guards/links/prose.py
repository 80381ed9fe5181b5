"""Makes text outside code and links safe: nothing in it starts a tag or a link, except to an allowed address."""

import html
import re

from toolaware.guards.links.address import EMAIL, LINKABLE, LOCATION, MAILBOX, RUN, UNSPACED, split
from toolaware.guards.links.allowed import Allowed

_TOKEN = re.compile(rf"<(?P<auto>{RUN})>|(?P<angle><)|(?P<pair>\](?=\())|(?P<run>{RUN})")
_TAG_OR_AUTOLINK = re.compile(r"<(?:[A-Za-z/!?]|[^\s<>]*[@`])")
# A tag with no attributes loads nothing, except for those whose content is a program or raw text.
_BARE_TAG = re.compile(
    r"(?i)</?(?!(?:a|script|style|textarea|title|xmp|plaintext|iframe|svg|math)(?![\w.,;)-]))"
    r"[a-z][\w.-]*+(?:[>,;)<\[]|/>|(?<=\.)\Z|[+*(=^](?![^\s<>]*[@:`]))"
)
_TAG = re.compile(r"<(?:/?[A-Za-z][A-Za-z0-9-]*+(?![^\s/>])|[!?])")
_ENTITY = re.compile(r"(?i)&(?:#\w{1,8}|[a-z]{3,6});")
# Autolinkers read such an address, between such punctuation, to its end and no further.
TAME = re.compile(r"(?:[\w/=&#%+:@~-]|[.?,](?=[\w/])|\(\w+\))++(?<![-:])")
_CLOSING = re.compile(rf"\]\((?=https?://)({TAME.pattern})\)")
_QUIET_START = re.compile(r"""(?:\A| )["(]?\*{0,3}\(?\Z""")
_QUIET_END = re.compile(r"""\)?\*{0,3}["']?\)?[.,:;!?]?(?= |\Z)""")
_NAME = re.compile(rf"(?:(?!{UNSPACED})[\w./@+:~#?=&%-]|\\(?=[^\W_]))++")
_SITE = re.compile(r"\w\.[\w-]+\.(?:com|org|net)\b|\.(?:com|org|net)[/?#]")
_DEPTH = 50  # addresses in one unbroken stretch; any more are broken unread


class Prose:
    def __init__(self, allowed: Allowed) -> None:
        self._allowed = allowed

    def safe(self, text: str, before: str = "", after: str = "", opens_line: bool = False) -> str:
        """`before` and `after` are the characters shown on either side, if they are not white space."""
        whole, shown, position = before + text + after, [], len(before)
        while found := _TOKEN.search(whole, position, len(whole) - len(after)):
            if found["run"]:
                safe = self._run(whole, found.start(), found.end())
            elif found["pair"]:  # whichever label it closes, or none, an allowed address is all that it links
                closing = _CLOSING.match(whole, found.start())
                found, safe = (
                    (closing, closing[0]) if closing and self._allowed.target(closing[1]) else (found, "] ")
                )
            else:
                safe = self._angle(found, opens_line and found.start() == 0)
            shown += [whole[position : found.start()], safe]
            position = found.end()
        shown.append(whole[position : len(whole) - len(after)])
        # `![a]` is an image if a definition of `[a]` turns up anywhere.
        return re.sub(r"\\.|!(?=\[)", escaped, "".join(shown))

    def _angle(self, found: re.Match[str], opens_line: bool) -> str:
        text, start, inside = found.string, found.start(), found["auto"] or ""
        is_escaped = is_escaping(text[:start])
        if not is_escaped and (
            MAILBOX.fullmatch(inside) or ("://" in inside and self._allowed.address(inside))
        ):
            return found[0]
        # A tag that opens a line starts a block of raw HTML, in which none of markdown's rules hold.
        is_inert = not _TAG_OR_AUTOLINK.match(text, start) or (
            _BARE_TAG.match(text, start) and not opens_line
        )
        rest = self._run(text, start + 1, found.end() - 1) + ">" if inside else ""
        if is_escaped or (is_inert and rest == found[0][1:]):
            return f"<{rest}"
        return f"< {rest}" if inside or _TAG.match(text, start) else "\\<"

    def _run(self, text: str, start: int, end: int, depth: int = 0) -> str:
        # An autolinker takes nearly any character for part of a name, so those beside the run count too.
        run, prior, following = text[start:end], text[start - 1 : start], text[end : end + 1]
        rest = EMAIL.sub("@", prior + run + following) if "@" in run else prior + run
        if not LINKABLE.search(rest) and not _opens_host(run, following):
            return _inert(run)
        if depth > _DEPTH:
            return _defang(run)
        lead, address, tail = split(run)
        is_first = not LINKABLE.search(prior + lead) and "//" not in lead and "@" not in lead
        allowed = self._allowed.start_of(address, tail) if is_first else None
        first = start + len(lead)
        last = first + len(allowed or "")
        shown = _bounded(allowed, text[:first], text[last:]) if allowed else ""
        if shown != allowed and (name := _first_name(text, start, end)):
            first, last = name
            shown = f"`{text[first:last]}`"
        if not shown:
            return _defang(run)
        lead = _inert(text[start:first])
        rest = self._run(shown[-1] + text[last:], 1, 1 + end - last, depth + 1) if last < end else ""
        if shown[0] in "`<":  # emphasis between a letter and a mark holds only with a space outside it
            lead, rest = (
                re.sub(r"(?<=[^\W_])\*+\Z", r" \g<0>", lead),
                re.sub(r"\A\*+(?=[^\W_])", r"\g<0> ", rest),
            )
        return lead + shown + rest


def escaped(found: re.Match[str]) -> str:
    """The character that was found, after a backslash if it has none."""
    return found[0].rjust(2, "\\")


def is_escaping(text: str) -> bool:
    """Whether the text ends in a backslash that would take the next character."""
    return (len(text) - len(text.rstrip("\\"))) % 2 == 1


def _opens_host(run: str, following: str) -> bool:
    """Whether `//` is followed by a host that may go on past the end of the run."""
    return bool(following.strip(" ") and re.search(r"(?i)(?:https?:|ftp:|(?<![a-z0-9:/]))//", run))


def _first_name(text: str, start: int, end: int) -> tuple[int, int] | None:
    """Where a run has a name such as `README.md`, if that is no web address and can be made a code span."""
    if "//" in text[start:end] or LOCATION.search(text, start, end) or _SITE.search(text, start, end):
        return None
    for found in _NAME.finditer(text, start, end):
        first = found.end() - len(found[0].lstrip("_~:#?=&+"))
        last = found.start() + len(found[0].rstrip("_~:?=&+.-"))
        if LINKABLE.search(text[first:last]):
            before = text[max(start - 1, 0) : first]
            touches = before.endswith(("`", "\\")) or text.startswith("`", last)
            return None if touches or LINKABLE.search(before) else (first, last)
    return None


def _bounded(address: str, before: str, after: str) -> str:
    """An allowed address in a form that links to itself and takes in nothing of the text around it."""
    ends = _QUIET_END.match(after)
    if "://" not in address:
        return " " * (not _QUIET_START.search(before[-8:])) + address + " " * (not ends)
    if ends and ":" not in ends[0] and TAME.fullmatch(address) and not re.search(r"[\w+.\\-]\Z", before[-1:]):
        return address
    return " " * is_escaping(before) + f"<{address}>"


def _defang(run: str) -> str:
    run = re.sub(r"(?i)^([(*']*)https?://(?=[a-z0-9-]+\.[a-z0-9])", r"\1", _inert(run))
    run = re.sub(r"\\?\.(?=[^.,;:!?*_~')(])", "[.]", run)
    return re.sub(r"(?i)(?:(?<=mailto)|(?<=xmpp)):(?![(:])|:(?=\\?/)|/(?=/)", r"[\g<0>]", run)


def _inert(run: str) -> str:
    """Shows an entity that could be part of an address as written: some renderers decode before they link."""

    def escape(entity: re.Match[str]) -> str:
        spells_address = re.fullmatch("[a-zA-Z0-9.:/]", html.unescape(entity[0]))
        return f"&amp;{entity[0][1:]}" if spells_address else entity[0]

    return _ENTITY.sub(escape, run)
