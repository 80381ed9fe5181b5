"""Keeps a reply from carrying data away in a link or an image.

Two passes read the stream. The first only tidies: it turns a refused `[label](address)` into its label. The
second makes the promise, and sees whatever those removals joined: it lets through the few exact shapes of an
allowed link, and breaks everything else that could start one.
"""

import html
import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from functools import cached_property

from toolaware.guards.addresses import EMAIL, LINKABLE, LOCATION, MAX_ADDRESS, RUN, addresses, split

__all__ = ["LinkGuard", "addresses"]

_SPAN = r"`[^`\r\n|]{1,200}+"
_LABEL = r"(?:[^\[\]\r\n]|\[[^\[\]\r\n]{0,80}+\](?!\()){0,300}+"
_TARGET = r"(?:[^\s()]|\([^\s()]*+\))*+"
_LINK = rf"""(?P<bang>!?)\[(?P<label>{_LABEL})\]\( ?(?P<target>{_TARGET})(?: "[^"\r\n]{{0,200}}+")? ?\)"""
_LINK_SO_FAR = (
    rf"\[{_LABEL}(?:\[[^\[\]\r\n]{{0,80}}+|\](?:\( ?{_TARGET}"
    r"""(?:\([^\s()]*+| (?:"[^"\r\n]{0,200}+(?:" ?)?)?)?)?)?\Z"""
)
_CALM = r"[^ \t\r\n.:/\[\]<`~&\\]"
_UNSPACED = "[\u0e00-\u0eff\u3000-\u9fff\uff00-\uff65]"
_PROSE = re.compile(rf"(?:{_CALM}{{0,80}}+[.:]?[ \t\r\n]|{_CALM}{{0,80}}?{_UNSPACED}(?={_UNSPACED}))++")
_WORD = re.compile(rf"(?:{_SPAN}(?:`|\Z)|{_LINK}|{_LINK_SO_FAR}|[^ \t\r\n])++")

_MARKUP = r"(?P<angle><(?=[A-Za-z/!?]|[^\s<>@]{1,256}@|[^\s<>@]{257}))|(?P<pair>\](?=[(:])|!(?=\[))"
_TEXT = re.compile(rf"<(?P<auto>{RUN})>|{_MARKUP}|(?P<run>{RUN})")
_PIECE = re.compile(rf"(?P<span>{_SPAN}`)|{_LINK}")
_INLINE_LINK = re.compile(_LINK)
_FENCE = re.compile(r"(`{3,}|~{3,})[\w+#-]*")
_ENTITY = re.compile(r"&(?:#\w{1,8}|[a-z]{3,6});", re.IGNORECASE)
# A tag with no attributes loads nothing, except for those that make their content a program or raw text.
_BARE_TAG = re.compile(
    r"</?(?!(?:script|style|textarea|title|xmp|plaintext|iframe|no\w+|svg|math)\b)[a-z][\w.]*+[>,;)<\[]", re.I
)
_CALL = re.compile(r"\]\((?:\w[\w.]*+[,)]|\))")
_WEB = re.compile(
    r"(https?://)?((?:[a-z0-9]{1,63}(?:-{1,2}[a-z0-9]{1,63})*+\.)*[a-z0-9]{1,63})(?::[1-5]?\d{1,4})?([/?#].*)?",
    re.IGNORECASE | re.ASCII,
)
# Addresses that autolinkers read to their end and no further. Any other goes in angle brackets.
_TAME = re.compile(r"(?:[\w/=&#%+:@~-]|[.?,](?=[\w/])|\(\w+\))++(?<![-:])")
_QUIET_END = re.compile(r"""\)?\*{0,3}["']?\)?[.,:;!?]?\Z""")
_QUIET_START = re.compile(r"""["(]?\*{0,3}\(?""")


class LinkGuard:
    """Filters one markdown reply as it streams. The output does not depend on how the input is cut.

    A link survives if it is one of `known()` or its host matches a glob in `link_hosts`, and an image if its
    host matches one in `image_hosts`. `known` is called at most once, when the first address turns up.
    """

    def __init__(
        self,
        known: Callable[[], Collection[str]],
        image_hosts: Iterable[str] = (),
        link_hosts: Iterable[str] = (),
    ) -> None:
        self._find_known = known
        self._image_hosts, self._link_hosts = _globs(image_hosts), _globs(link_hosts)
        self._place = _Place()
        self._first = _Words(lambda word, _: _INLINE_LINK.sub(self._tidy, word), lambda prose: None)
        self._second = _Words(self._word, self._place.advance)

    def feed(self, chunk: str) -> str:
        """The text that is now safe to show. Only an unfinished word, link or code span is held back."""
        return self._second.feed(self._first.feed(chunk))

    def finish(self) -> str:
        """Whatever was held back."""
        return self.feed("\n")[:-1]

    @cached_property
    def _known(self) -> Collection[str]:
        return self._find_known()

    def _allows(self, address: str, image: bool = False) -> bool:
        if not re.fullmatch(RUN, address) or "\\" in address:
            return False
        if web := _WEB.fullmatch(address):
            scheme, host, path = web.groups("")
            hosts = self._image_hosts if image else self._link_hosts
            # With no scheme, an autolinker may skip the host and link a name inside the path.
            if (scheme or not (image or LINKABLE.search(path))) and any(
                fnmatchcase(host.lower(), glob) for glob in hosts
            ):
                return True
        return (
            not image and not re.match("(?i)javascript:|vbscript:|data:", address) and address in self._known
        )

    def _allows_target(self, link: re.Match[str]) -> bool:
        target = link["target"].removeprefix("<").removesuffix(">")
        if target.startswith("mailto:") and not link["bang"] and not EMAIL.sub("", target):
            return True
        absolute = re.match(r"(?i)[a-z][a-z0-9+]*://|mailto:", target)
        return bool(absolute) and self._allows(target, image=bool(link["bang"]))

    def _tidy(self, link: re.Match[str]) -> str:
        before = link.string[link.start() - 1 : link.start()]
        is_call = re.match(r"[\w\])]", before, re.ASCII) and not re.search("[:/]", link["target"])
        return link[0] if is_call or self._allows_target(link) else link["label"]

    def _word(self, word: str, following: str) -> str:
        place = self._place
        place.enter(word, following)
        out, position = "", 0
        for piece in _PIECE.finditer(word):
            if piece["span"]:
                safe = f"`{self._text(piece[0][1:-1], code=place.is_sure, quoted=place.is_sure)}`"
            elif self._allows_target(piece):
                # Nothing in the label may pair with the text around it, or the brackets could mean another thing.
                label = self._text(re.sub(r"\\|\|", " ", piece["label"]).replace("[", "(").replace("]", ")"))
                if "`" in label and not place.is_sure:
                    label = label.replace("`", "'")
                target = piece["target"].removeprefix("<").removesuffix(">")
                gap = "" if _QUIET_END.match(word, piece.end()) else " "
                safe = f"{piece['bang']}[{label}]({target}){gap}"
            else:
                continue
            before = self._text(word[position : piece.start()], code=place.in_fence, closed=False)
            out += before + (" " if before.endswith(("!", "\\", "]")) and not piece["span"] else "") + safe
            position = piece.end()
        out += self._text(word[position:], code=place.in_fence)
        place.leave(word, out)
        return out

    def _text(self, text: str, code: bool = False, quoted: bool = False, closed: bool = True) -> str:
        """Text in which no markup makes a link. `closed` says that whitespace comes next."""

        def rewrite(found: re.Match[str]) -> str:
            start = found.start()
            if auto := found["auto"]:
                if "://" in auto and self._allows(auto):
                    return found[0] + ("" if closed and _QUIET_END.match(text, found.end()) else " ")
                if "@" in auto and not EMAIL.sub("", auto):
                    return found[0]
                inner = self._text(auto, code)
                return found[0] if inner == auto and is_harmless(start) else f"< {inner}>"
            if found["angle"]:
                return "<" if is_harmless(start) else "< "
            if found["pair"]:
                harmless = _CALL.match(text, start) and code if text[start + 1] == "(" else code
                harmless = harmless or (text[start + 1] == ":" and not self._place.in_label)
                return found[0] if harmless else f"{found[0]} "
            run = found["run"]
            bang = " " if run.endswith("!") and text.startswith("[", found.end()) and not code else ""
            return self._run(found, code, quoted, closed) + bang

        def is_harmless(start: int) -> bool:
            # A tag that opens a line starts a block of raw HTML, in which none of markdown's rules hold.
            opens_line = self._place.at_start and not re.search("[A-Za-z]", text[:start])
            if not re.match(r"<[A-Za-z/!?]|<[^\s<>]*@", text[start:]):
                return True
            return bool(_BARE_TAG.match(text, start)) and (code or not opens_line)

        return _TEXT.sub(rewrite, text)

    def _run(self, found: re.Match[str], code: bool, quoted: bool, closed: bool) -> str:
        run, text = found["run"], found.string
        lead, address, tail = split(run)
        rest = EMAIL.sub("@", run) if "@" in run else run
        # An autolinker takes nearly any character for part of a name, so the one before the run counts.
        if not (LOCATION if code else LINKABLE).search(text[found.start() - 1 : found.start()] + rest):
            return run if code else _ENTITY.sub(_inert_entity, run)
        if tail[:1] in ("_", "~") and self._allows(address + tail[0]):
            address, tail = address + tail[0], tail[1:]
        if LINKABLE.search(lead) or not self._allows(address):
            return _defang(run)
        if quoted or code:
            return run
        if "://" in address and not _TAME.fullmatch(address):
            address = f"<{address}>"
        before = "" if _QUIET_START.fullmatch(text[: found.start()] + lead) else " "
        after = "" if closed and _QUIET_END.match(tail + text[found.end() :]) else " "
        return f"{_ENTITY.sub(_inert_entity, lead)}{before}{address}{after}{tail}"


def _globs(hosts: Iterable[str]) -> list[str]:
    return [host.lower() for host in ([hosts] if isinstance(hosts, str) else hosts)]


def _defang(run: str) -> str:
    run = re.sub(r"(?i)^([(*']*)https?://(?=[a-z0-9-]+\.[a-z0-9])", r"\1", run)
    run = re.sub(r"\\?\.(?=[^.,;:!?*_~')(])", "[.]", _ENTITY.sub(_inert_entity, run))
    return re.sub(r"(?i):(?=\\?/)|(?<=mailto):(?![(:])|(?<=xmpp):(?![(:])|/(?=/)", r"[\g<0>]", run)


def _inert_entity(entity: re.Match[str]) -> str:
    """Some renderers decode first and look for addresses second."""
    return (
        f"&amp;{entity[0][1:]}" if re.fullmatch(r"[a-zA-Z0-9.:/@]", html.unescape(entity[0])) else entity[0]
    )


class _Words:
    """Cuts a stream into plain prose and words. A link or code span is part of a word, spaces and all."""

    def __init__(self, rewrite: Callable[[str, str], str], on_prose: Callable[[str], None]) -> None:
        self._rewrite, self._on_prose = rewrite, on_prose
        self._held = ""

    def feed(self, chunk: str) -> str:
        text, position, out = self._held + chunk, 0, []
        while position < len(text):
            if found := _PROSE.match(text, position):
                self._on_prose(found[0])
                out.append(found[0])
            else:
                found = _WORD.match(text, position, position + MAX_ADDRESS)
                if not found or found.end() == len(text):
                    break
                following = text[found.end()]
                out.append(self._rewrite(found[0], following) + ("" if following in " \t\r\n" else " "))
            position = found.end()
        self._held = text[position:]
        return "".join(out)


class _Place:
    """Where in the markdown the stream is. After any backtick that is not plainly placed, nothing is code."""

    def __init__(self) -> None:
        self.is_sure = True
        self.at_start = True  # no letter on this line yet, so only list and quote marks may have come
        self.in_label = False  # inside what may be the `[label]` of a definition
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
            return
        self._check_indent(word)
        unpaired = (
            "`" in re.sub(rf"(?<![`\\]){_SPAN}`(?!`)", "", word)
            or "[" in re.sub(r"[^`\[]|`[^`]*`", "", word)
            and "`" in word
        )
        if "```" in word or "~~~" in word or (unpaired and not self._fence):
            self.is_sure = False

    def leave(self, word: str, shown: str) -> None:
        self.in_label &= not re.search(r"(?<!\\)\]", shown)
        self.advance(shown)

    def advance(self, text: str) -> None:
        self._check_indent(text)
        start = max(text.rfind("\n"), text.rfind("\r")) + 1
        if start:
            self._line, self.at_start = "", True
        self._line = (self._line + text[start : start + 4])[:4]
        self.at_start = self.at_start and not re.search("[A-Za-z]", text[start:])

    def _check_indent(self, text: str) -> None:
        """A line left of an indented fence ends the list item that holds it, and the fence with it."""
        indent = self._fence.count(" ")
        if indent and re.search(rf"[\r\n] {{0,{indent - 1}}}[^ \r\n]", f"\n{self._line}{text}"):
            self.is_sure = False
