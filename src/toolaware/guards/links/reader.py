"""Cuts a stream of markdown into code, which passes, and words, which may be rewritten."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from toolaware.guards.links.address import UNSPACED
from toolaware.guards.links.blocks import Line, Place, enter, head_length

MAX_WORD = 4096
MAX_SPAN = 600  # how far to look for the end of a code span or a tag

_LABEL = r"(?:[^\[\]\r\n]|\[[^\[\]\r\n]{0,80}+\](?!\()){0,300}+"
_TARGET = r"(?:[^\s()]++|\([^\s()]*+\))*+"
_TITLE = r'"[^"\r\n]{0,200}+'
_IMAGE = r"!\[[^\[\]\r\n]{0,80}+\]\([^\s()]*+"
LINK = re.compile(
    rf"(?P<bang>!?)\[(?P<label>(?P<image>{_IMAGE}\))|{_LABEL})\]"
    rf'\( ?(?P<target>{_TARGET})(?P<title> {_TITLE}")? ?\)'
)
_LINK_SO_FAR = re.compile(
    rf"!?\[(?:{_IMAGE}\)?|{_LABEL})(?:\[[^\[\]\r\n]{{0,80}}+"
    rf'|\](?:\( ?{_TARGET}(?:\([^\s()]*+| (?:{_TITLE}(?:" ?)?)?)?)?)?\Z'
)
# As in `f[i](a, b)`: no link has a second word there that is not in quotes or brackets.
_ARGUMENTS = re.compile(r"\]\([\w.,+*=-]{1,80}+(?: (?P<second>\w)| ?\Z)")
_DEFINITION = re.compile(r"\[[^\[\]\r\n\\]{1,300}+(?:\]:[^\r\n]{0,1000}+|\]?\Z)")

_CALM = r"[^ \t\r\n.:/\[\]<`&\\]"
# Text without spaces goes out a character behind, so that a word never starts in the middle of a name.
_PROSE = re.compile(
    rf"(?:{_CALM}{{0,80}}+[.:]?(?:[ \t]|(?=[\r\n]))|{_CALM}{{0,80}}?{UNSPACED}(?={UNSPACED}))++"
)
_TOKEN = re.compile(r"\\[!-~]|`+|!?\[|[^ \t\r\n\\`!\[\]<]+|[^\r\n]")
_OPEN_TAG = re.compile(r"<[A-Za-z][A-Za-z0-9-]*+(?![^ \t\r\n])")
_ATTRIBUTES = re.compile(r"""(?:[\w\s:.-]++|=\s*+(?:"[^"]*+"|'[^']*+'|[^\s>"']++))*+/?>""")
_BACKTICKS = re.compile("`+")
_BREAK = re.compile(r"\r\n?|\n")
_EMPTY_LINE = re.compile(r"(?>\r\n?|\n)[ \t]*+[\r\n]")
_MAY_CHANGE = re.compile(r"\.\w\w|//")  # only an address is given backticks or angle brackets
_PIPE = re.compile(r"(?<!\\)\|")


class Piece(NamedTuple):
    # A "stray" is a mark that opens nothing, such as a lone backtick, but could once the text after it is
    # rewritten. An "idle" mark is sure not to.
    kind: Literal["text", "link", "span", "stray", "idle"]
    text: str


class Word(NamedTuple):
    """Text up to a space. A link or a code span is part of one word, and so is all of a `[label]: ...` line."""

    pieces: list[Piece]
    opens_line: bool
    may_define: bool  # whether it is such a line


class _Unfinished(Exception):
    """The text so far does not settle what comes next."""


class Reader:
    """Passes code on, and has `rewrite` say what to show for the rest. An overlong word is cut with a space.

    `rewrite` must keep each span whole and each stray from opening anything.
    """

    def __init__(self, rewrite: Callable[[Word], str]) -> None:
        self._rewrite = rewrite
        self._text, self._position, self._wanted = "", 0, 0
        self._place = Place()
        self._at: Literal["margin", "start", "middle"] = "margin"
        self._has_pipe = self._ends_line = False

    def feed(self, chunk: str) -> str:
        self._text += chunk
        self._ends_line = chunk[-1] in "\r\n" if chunk else self._ends_line
        return self._read() if len(self._text) >= self._wanted else ""

    def finish(self) -> str:
        """Whatever was held back, and the end of a fence that is still open."""
        self._text += "\n\n"  # an empty line settles all that is unfinished
        shown = self._read().removesuffix("\n\n")
        if self._place.fence:  # one in a quote has ended with the empty line
            shown += "\n" * (not self._ends_line) + self._place.margin + self._place.fence
        return shown

    def _read(self) -> str:
        shown = []
        try:
            while self._position < len(self._text):
                shown.append(self._step())
        except _Unfinished:
            pass
        self._text, self._position = self._text[self._position :], 0
        # What has been held for long is not read again for every chunk, which keeps the time linear.
        self._wanted = len(self._text) * 9 // 8 if len(self._text) > 100 else 0
        return "".join(shown)

    def _step(self) -> str:
        text, start = self._text, self._position
        if self._at == "margin":
            line = self._line(self._place, start, self._has_pipe)
            self._place, self._at, self._has_pipe = line.place, "start", False
            self._position += line.length
            return line.shown
        if end := _BREAK.match(text, start):
            if end[0] == "\r" and end.end() == len(text):
                raise _Unfinished
            self._position, self._at = end.end(), "margin"
            return end[0]
        if self._place.leaf == "code":
            end = _BREAK.search(text, start)
            self._position = end.start() if end else len(text)
            return text[start : self._position]
        if prose := _PROSE.match(text, start):
            self._position, self._at = prose.end(), "middle"
            self._has_pipe |= "|" in prose[0]
            return prose[0]
        return self._word()

    def _line(self, place: Place, start: int, below_pipe: bool) -> Line:
        end = start + head_length(place, self._text, start, start + MAX_WORD)
        if end == len(self._text):
            raise _Unfinished
        if end - start == MAX_WORD and self._text[end] not in "\r\n":
            self._text = f"{self._text[:end]}\n{self._text[end:]}"
        return enter(place, self._text[start : end + 1].rstrip("\r\n"), below_pipe)

    def _word(self) -> str:
        text, start, place = self._text, self._position, self._place
        position, limit = start, start + MAX_WORD
        definition = _DEFINITION.match(text, start) if self._at == "start" else None
        if definition and definition.end() == len(text):
            raise _Unfinished
        pieces: list[Piece] = []
        while position < limit:
            if position == len(text):
                raise _Unfinished
            if text[position] in "\r\n" or (
                text[position] in " \t" and not (definition and position < definition.end())
            ):
                break
            piece, place = self._piece(position, limit, place._replace(leaf="table") if definition else place)
            position += len(piece.text)
            if pieces and piece.kind == pieces[-1].kind == "text":
                piece = Piece("text", pieces.pop().text + piece.text)
            pieces.append(piece)
        if position == len(text):
            raise _Unfinished
        shown = self._rewrite(Word(pieces, self._at == "start", bool(definition)))
        self._position, self._place, self._at = position, place, "middle"
        self._has_pipe |= "|" in text[start:position]
        return shown if text[position] in " \t\r\n" else f"{shown} "

    def _piece(self, start: int, limit: int, place: Place) -> tuple[Piece, Place]:
        text = self._text
        token = _TOKEN.match(text, start, limit + MAX_SPAN)
        assert token
        if token[0][0] == "`":
            return self._span(token, place)
        if token[0] in ("[", "!["):
            link = LINK.match(text, start, limit)
            if link and link["label"].count("`") % 2 == 0:
                return Piece("link", link[0]), place
            if len(text) < limit and _LINK_SO_FAR.match(text, start):
                raise _Unfinished
        elif token[0] == "]" and (arguments := _ARGUMENTS.match(text, start)):
            if not arguments["second"]:
                raise _Unfinished
            return Piece("idle", "]("), place
        elif token[0] == "<" and (tag := _OPEN_TAG.match(text, start, start + 80)):
            if tag.end() == len(text):
                raise _Unfinished
            rest, is_whole = self._rest_of_paragraph(token.end(), _ATTRIBUTES)
            if rest.startswith("br />") or (is_whole and ">" not in rest and not _MAY_CHANGE.search(rest)):
                return Piece("idle", "<"), place
            if not _ATTRIBUTES.match(rest):
                return Piece("stray", "<"), place
        return Piece("text", token[0]), place

    def _span(self, opener: re.Match[str], place: Place) -> tuple[Piece, Place]:
        text, start = self._text, opener.start()
        for closer in _BACKTICKS.finditer(text, opener.end(), start + MAX_SPAN + 1):
            if closer[0] == opener[0] and closer.end() < min(len(text), start + MAX_SPAN + 1):
                after = self._place_after_span(start, closer.end(), place)
                if after is not None:
                    return Piece("span", text[start : closer.end()]), after
                break
        rest, is_whole = self._rest_of_paragraph(opener.end())
        is_idle = is_whole and "`" not in rest and not _MAY_CHANGE.search(rest)
        return Piece("idle" if is_idle else "stray", opener[0]), place

    def _place_after_span(self, start: int, end: int, place: Place) -> Place | None:
        """None if a cell or a block ends between the backticks. A table must not begin there either."""
        if _PIPE.search(self._text, start, end):
            if place.leaf == "table":
                return None
            place = place._replace(may_be_header=False)
        for found in _BREAK.finditer(self._text, start, end):
            line = self._line(place, found.end(), True)
            is_as_written = self._text.startswith(line.shown, found.end())
            if not line.continues or not is_as_written or self._text[found.end() + line.length] == "<":
                return None
            place = line.place._replace(may_be_header=False)
        return place

    def _rest_of_paragraph(self, start: int, enough: re.Pattern[str] | None = None) -> tuple[str, bool]:
        """The text from `start` to an empty line, and whether one came soon enough."""
        rest = self._text[start : start + MAX_SPAN + 1]
        if end := _EMPTY_LINE.search(rest):
            return rest[: end.start()], True
        if len(rest) <= MAX_SPAN and not (enough and enough.match(rest)):
            raise _Unfinished
        return rest, False
