"""As much of markdown as the link guard needs: where a stream's words end, and what is surely code."""

import re
from collections.abc import Callable

MAX_WORD = 4096

_SPAN = r"`[^`\r\n|]{1,200}+"  # in a table, `|` would cut the span in two
_LABEL = r"(?:[^\[\]\r\n]|\[[^\[\]\r\n]{0,80}+\](?!\()){0,300}+"
_TARGET = r"(?:[^\s()]++|\([^\s()]*+\))*+"
_TITLE = r'"[^"\r\n]{0,200}+'
LINK = re.compile(rf'(?P<bang>!?)\[(?P<label>{_LABEL})\]\( ?(?P<target>{_TARGET})(?: {_TITLE}")? ?\)')
SPAN_OR_LINK = re.compile(rf"(?P<span>{_SPAN}`)|{LINK.pattern}")
_LINK_SO_FAR = (
    rf'\[{_LABEL}(?:\[[^\[\]\r\n]{{0,80}}+|\](?:\( ?{_TARGET}(?:\([^\s()]*+| (?:{_TITLE}(?:" ?)?)?)?)?)?\Z'
)
_WORD = re.compile(rf"(?:{_SPAN}(?:`|\Z)|{LINK.pattern}|{_LINK_SO_FAR}|[^ \t\r\n])++")

_CALM = r"[^ \t\r\n.:/\[\]<`~&\\]"
# Text without spaces goes out a character behind, so that a word never starts in the middle of a name.
_UNSPACED = "[\u0e00-\u0eff\u3000-\u9fff\uff00-\uff65]"
_PROSE = re.compile(rf"(?:{_CALM}{{0,80}}+[.:]?[ \t\r\n]|{_CALM}{{0,80}}?{_UNSPACED}(?={_UNSPACED}))++")

_WHOLE_SPAN = re.compile(rf"(?<![`\\]){_SPAN}`(?!`)")
_FENCE = re.compile(r"(`{3,}|~{3,})[\w+#-]*")
_LETTER = re.compile("[A-Za-z]")


class Words:
    """Passes a stream's plain prose on, and gives every other word to `rewrite` with the character after it.

    A link or a code span is part of one word, spaces and all. An overlong word is cut with a space.
    """

    def __init__(self, rewrite: Callable[[str, str], str], on_prose: Callable[[str], object] = len) -> None:
        self._rewrite, self._on_prose = rewrite, on_prose
        self._held = ""

    def feed(self, chunk: str) -> str:
        text, position, out = self._held + chunk, 0, []
        if len(self._held) > 100 and len(text) <= MAX_WORD and chunk.split() == [chunk]:
            self._held = text  # a long word that goes on is not read again for every chunk
            return ""
        while position < len(text):
            if found := _PROSE.match(text, position):
                self._on_prose(found[0])
                out.append(found[0])
            else:
                found = _WORD.match(text, position, position + MAX_WORD)
                if not found or found.end() == len(text):
                    break
                following = text[found.end()]
                out.append(self._rewrite(found[0], following) + ("" if following in " \t\r\n" else " "))
            position = found.end()
        self._held = text[position:]
        return "".join(out)


class Place:
    """Where in the document a stream is. After any backtick that is not plainly placed, nothing is code."""

    def __init__(self) -> None:
        self.is_sure = True
        self.at_start = True  # no letter on this line yet, so perhaps only the marks of lists and quotes
        self.in_label = False  # inside what may be the `[label]` of a link definition
        self._line = ""  # the first characters of this line
        self._fence = ""  # the line that would close the open fence

    @property
    def in_fence(self) -> bool:
        return self.is_sure and bool(self._fence)

    def enter(self, word: str, following: str) -> None:
        self.in_label |= self.at_start and "[" in word
        fence = _FENCE.fullmatch(word)
        if fence and following in "\r\n" and re.fullmatch(" {0,3}", self._line):
            self.is_sure &= self._fence in ("", self._line + word)
            self._fence = "" if self._fence else self._line + fence[1]
        elif "```" in word or "~~~" in word:
            self.is_sure = False
        elif self._fence:
            self._check_indent(word)
        elif "`" in word:
            in_links = [link[part] for link in LINK.finditer(word) for part in (0, "label")]
            self.is_sure &= not any("`" in _WHOLE_SPAN.sub("", text) for text in (word, *in_links))

    def leave(self, shown: str) -> None:
        self.in_label &= not re.search(r"(?<!\\)\]", shown)
        self.advance(shown)

    def advance(self, text: str) -> None:
        if self._fence:
            self._check_indent(text)
        start = max(text.rfind("\n"), text.rfind("\r")) + 1
        if start:
            self._line, self.at_start = "", True
        self._line = (self._line + text[start : start + 4])[:4]
        self.at_start = self.at_start and not _LETTER.search(text, start)

    def _check_indent(self, text: str) -> None:
        """A line left of an indented fence ends the list item that holds it, and the fence with it."""
        indent = self._fence.count(" ")
        if indent and re.search(rf"[\r\n] {{0,{indent - 1}}}[^ \r\n]", f"\n{self._line}{text}"):
            self.is_sure = False
