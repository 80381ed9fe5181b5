"""The guard reads the stream twice, and leaves code as it is both times.

The first pass only tidies: it turns a refused `[label](address)` into its label. The second makes the promise,
and sees whatever those removals joined: it lets through a few exact shapes of an allowed link, and breaks
everything else that could start one.
"""

import re
from collections.abc import Callable, Collection, Iterable

from toolaware.guards.links.address import LINKABLE, LOCATION, RUN, split
from toolaware.guards.links.allowed import Allowed
from toolaware.guards.links.prose import TAME, Prose, escaped, is_escaping
from toolaware.guards.links.reader import LINK, Piece, Reader, Word

_MAX_BRACKETS = 8  # parsers give up on a link inside too many open brackets, and read its label as prose
_IN_LABEL = re.compile(
    r"(?<![`\\])(?P<span>`[^`|]+`|``[^`|]+``)(?!`)|(?P<note>\[[\w ,^-]*\](?!\())|\\[!-~]|[\[\]|`\\]"
)
_LABEL_END = re.compile(r"(?s)(?:[^\[\]\\]|\\.)*+([\[\]])")
_DESTINATION = re.compile(r"[ \t]*+([^ \t]++)[ \t]*+(?P<words>[^\"'(])?")


class LinkGuard:
    """Filters one markdown document as it streams. The output does not depend on how the input is cut.

    A link survives if it is one of `known()` or its host matches a glob in `link_hosts`, and an image if its
    host matches one in `image_hosts`. `known` is called at most once, when the first address turns up.
    `follows` says that the text will be shown after other markdown and an empty line. It then loses the white
    space that it starts with, which could put it inside a list that the other left open.

    A refused `[label](address)` becomes its label, and a bare address `evil[.]example/x`. A name that would be
    linked, such as `README.md`, goes into a code span, and an HTML tag with attributes is broken with a space. It
    is tested against markdown-it with tables, raw HTML and linkify; a client that links more needs its own check.
    """

    def __init__(
        self,
        known: Callable[[], Collection[str]],
        image_hosts: Iterable[str] = (),
        link_hosts: Iterable[str] = (),
        *,
        follows: bool = False,
    ) -> None:
        self._strips = follows
        passes = _Passes(Allowed(known, image_hosts, link_hosts))
        self._first, self._second = Reader(passes.tidy), Reader(passes.secure)

    def feed(self, chunk: str) -> str:
        """The text that is now safe to show. Only an unfinished word, link, tag or code span is held back."""
        return self._second.feed(self._stripped(self._first.feed(chunk)))

    def finish(self) -> str:
        """Whatever was held back. No code fence is open after it and an empty line."""
        return self._second.feed(self._stripped(self._first.finish())) + self._second.finish()

    def _stripped(self, text: str) -> str:
        if self._strips:
            text = text.lstrip(" \t\r\n")
            self._strips = not text
        return text


class _Passes:
    """What each pass shows for a word."""

    def __init__(self, allowed: Allowed) -> None:
        self._allowed, self._prose = allowed, Prose(allowed)
        self._in_label = False  # inside what may be the `[label]` of a link definition
        self._brackets = 0  # how many may be open

    def tidy(self, word: Word) -> str:
        shown = ""
        for kind, text in word.pieces:
            link = LINK.fullmatch(text) if kind == "link" else None
            shown += self._tidied(link, shown[-1:]) if link else text
        return shown

    def _tidied(self, link: re.Match[str], before: str = "") -> str:
        image = LINK.fullmatch(link["image"] or "")
        label = self._tidied(image) if image else link["label"]
        is_call = re.match(r"[\w\])]", before, re.ASCII) and not re.search("[:/]", link["target"])
        if is_call or self._allowed.target(link["target"], bool(link["bang"])):
            return link[0].replace(f"[{link['label']}]", f"[{label}]", 1)
        return label

    def secure(self, word: Word) -> str:
        shown, text = "", ""
        for piece in word.pieces:
            fixed = self._fixed(piece, word.opens_line and not shown + text)
            if fixed is None:
                text += re.sub(r"\\.|`", escaped, piece.text)
                for mark in re.findall(r"\\.|[\[\]]", piece.text):
                    self._brackets = max(0, self._brackets + (mark == "[") - (mark == "]"))
                continue
            shown += self._prose.safe(text, shown[-1:], fixed.lstrip("!")[0], word.opens_line and not shown)
            is_image = fixed[0] == "[" and shown.endswith("!") and not is_escaping(shown[:-1])
            shown, text = shown + " " * is_image + fixed, ""
        shown += self._prose.safe(text, shown[-1:], "", word.opens_line and not shown)
        return self._without_definition(shown, word)

    def _fixed(self, piece: Piece, opens_line: bool) -> str | None:
        """What to show for a piece that is not prose."""
        kind, text = piece
        if text == "<" and opens_line:
            return None
        if kind == "stray":
            return "".join(f"\\{character}" for character in text)
        if kind == "link":
            return self._link(text)
        return None if kind == "text" else text

    def _link(self, text: str) -> str | None:
        link = LINK.fullmatch(text)
        target = link and self._allowed.target(link["target"], bool(link["bang"]))
        if not link or not target:
            return None
        title = link["title"] or ""
        if re.search(r"[\\`|<\[\]]", title) or self._prose.safe(title) != title:
            title = ""
        may_fail = not link["bang"] and bool(TAME.fullmatch(target)) and not title
        if self._brackets > _MAX_BRACKETS and not may_fail:
            return None
        label = self._link(link["image"] or "") or self._label(link["label"], target, may_fail)
        return f"{link['bang']}[{label}]({target}{title})"

    def _label(self, label: str, target: str, may_fail: bool) -> str:
        """Nothing in a label may pair with the text around it, or its brackets could mean another thing.

        `may_fail` says that the rest of the link is harmless as text, which it is if `[1]` in it gets defined.
        """
        is_plain = "[" not in label and "<" not in label and self._brackets <= _MAX_BRACKETS
        is_plain &= not target.lower().startswith("file:")  # renderers refuse such a link, and show its text
        if is_plain and (not LOCATION.search(label) or (label in target and TAME.fullmatch(label))):
            safe: Callable[[str, str, str], str] = _as_written  # autolinkers pass over a label
        else:
            safe = self._prose.safe
        shown, text, position = "", "", 0
        for found in _IN_LABEL.finditer(label):
            text += label[position : found.start()]
            position = found.end()
            if found["span"]:
                shown, text = shown + safe(text, shown[-1:], "`") + found[0], ""
            elif found["note"]:
                text += found[0] if may_fail else f"\\{found[0][:-1]}\\]"
            else:
                text += escaped(found)
        return shown + safe(text + label[position:], shown[-1:], "]")

    def _without_definition(self, shown: str, word: Word) -> str:
        """Breaks `[label]: address` unless the address is allowed. Definitions are read before code spans."""
        starts = word.opens_line and shown.startswith("[")
        if not starts and not self._in_label:
            return shown
        end = _LABEL_END.match(shown, int(starts))
        self._in_label = end is None
        if end is None or not shown.startswith("]:", end.start(1)):
            return shown
        found = _DESTINATION.match(shown, end.end() + 1) if word.may_define else None
        if found and (self._allowed.target(found[1]) or (found["words"] and found[1][0] != "<")):
            return shown
        return f"{shown[: end.end()]} {shown[end.end() :]}"


def _as_written(text: str, before: str, after: str) -> str:
    return text


def linked_in(reply: str) -> str:
    """The addresses that a guarded reply links to, as text. No guard judged any other, such as those in code."""
    found: list[str] = []

    def note(word: Word) -> str:
        for kind, text in word.pieces:
            if kind == "link" and (link := LINK.fullmatch(text)):
                found.append(link["target"])
            elif kind == "text":
                found.extend(run for run in re.findall(RUN, text) if LINKABLE.search(split(run)[1]))
        return ""

    reader = Reader(note)
    reader.feed(reply)
    reader.finish()
    return " ".join(found)
