"""Keeps a reply from carrying data away in a link or an image.

Two passes read the stream. The first only tidies: it turns a refused `[label](address)` into its label. The
second makes the promise, and sees whatever those removals joined: it lets through a few exact shapes of an
allowed link, and breaks everything else that could start one.
"""

import html
import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from functools import partial

from toolaware.guards.addresses import EMAIL, LINKABLE, LOCATION, MAILBOX, RUN, WEB, addresses, split
from toolaware.guards.markdown import LINK, SPAN_OR_LINK, Place, Words

__all__ = ["LinkGuard", "addresses"]

_TEXT = re.compile(rf"<(?P<auto>{RUN})>|(?P<angle><)|(?P<pair>\](?=[(:]))|(?P<run>{RUN})")
_TAG_OR_AUTOLINK = re.compile(r"<(?:[A-Za-z/!?]|[^\s<>]*[@`])")
# A tag with no attributes loads nothing, except for those whose content is a program or raw text.
_BARE_TAG = re.compile(
    r"(?i)</?(?!(?:script|style|textarea|title|xmp|plaintext|iframe|svg|math)\b)[a-z][\w.]*+[>,;)<\[]"
)
_CALL = re.compile(r"\]\((?:\w[\w.]*+[,)]|\))")
_ENTITY = re.compile(r"(?i)&(?:#\w{1,8}|[a-z]{3,6});")
# Autolinkers read such an address, between such punctuation, to its end and no further.
_TAME = re.compile(r"(?:[\w/=&#%+:@~-]|[.?,](?=[\w/])|\(\w+\))++(?<![-:])")
_QUIET_START = re.compile(r"""["(]?\*{0,3}\(?""")
_QUIET_END = re.compile(r"""\)?\*{0,3}["']?\)?[.,:;!?]?(?= |\Z)""")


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
        self._known: Collection[str] | None = None
        self._image_hosts, self._link_hosts = _globs(image_hosts), _globs(link_hosts)
        self._place = Place()
        self._first = Words(lambda word, _: LINK.sub(self._tidy, word))
        self._second = Words(self._word, self._place.advance)

    def feed(self, chunk: str) -> str:
        """The text that is now safe to show. Only an unfinished word, link or code span is held back."""
        return self._second.feed(self._first.feed(chunk))

    def finish(self) -> str:
        """Whatever was held back."""
        return self.feed("\n")[:-1]

    def _allows(self, address: str, image: bool = False) -> bool:
        if not re.fullmatch(RUN, address) or re.search(r"(?i)\\|^(?:javascript|vbscript|data):", address):
            return False
        if web := WEB.fullmatch(address):
            scheme, host, path = web.groups("")
            globs = self._image_hosts if image else self._link_hosts
            # With no scheme, an autolinker may pass over the host and link a name inside the path.
            if (scheme or not LINKABLE.search(path)) and any(fnmatchcase(host.lower(), g) for g in globs):
                return True
        if self._known is None and not image:
            self._known = self._find_known()
        return not image and address in (self._known or ())

    def _target(self, link: re.Match[str]) -> str | None:
        """Where an inline link or image may point, if anywhere."""
        target, image = link["target"].removeprefix("<").removesuffix(">"), bool(link["bang"])
        if not re.match(r"(?i)[a-z][a-z0-9+]*://|mailto:", target):
            return None
        return target if (MAILBOX.fullmatch(target) and not image) or self._allows(target, image) else None

    def _tidy(self, link: re.Match[str]) -> str:
        before = link.string[link.start() - 1 : link.start()]
        is_call = re.match(r"[\w\])]", before, re.ASCII) and not re.search("[:/]", link["target"])
        return link[0] if is_call or self._target(link) else link["label"]

    def _word(self, word: str, following: str) -> str:
        place = self._place
        place.enter(word, following)
        shown, position = "", 0
        for piece in SPAN_OR_LINK.finditer(word):
            if piece["span"] and place.is_sure:
                safe = f"`{self._text(piece[0][1:-1], code=True)}`"
            elif not piece["span"] and (target := self._target(piece)):
                gap = "" if place.in_fence or _QUIET_END.match(word, piece.end()) else " "
                safe = f"{piece['bang']}[{self._label(piece['label'], target)}]({target}){gap}"
            else:
                continue
            # The backtick stands for the piece, so that the text is not taken to end in a space.
            before = self._text(word[position : piece.start()] + "`", place.in_fence)[:-1]
            changes_link = not piece["span"] and before.endswith(("!", "\\", "]"))
            shown, position = shown + before + " " * changes_link + safe, piece.end()
        shown += self._text(word[position:], place.in_fence)
        place.leave(shown)
        return shown

    def _label(self, label: str, target: str) -> str:
        """Nothing in a label may pair with the text around it, or its brackets could mean another thing."""
        if label in target and re.fullmatch(r"[\w./:-]+", label):
            return label
        label = label.translate(str.maketrans("[]|", "()/", "\\"))
        return self._text(label if self._place.is_sure else label.replace("`", "'"))

    def _text(self, text: str, code: bool = False) -> str:
        return _TEXT.sub(partial(self._token, code=code), text)

    def _token(self, found: re.Match[str], code: bool) -> str:
        text, start, end = found.string, found.start(), found.end()
        if found["run"]:
            opens_image = not code and text.startswith("![", end - 1)
            return self._run(found, code) + " " * opens_image
        if found["pair"]:
            is_inert = (code and _CALL.match(text, start)) if text[end] == "(" else code
            return "]" if is_inert or (text[end] == ":" and not self._place.in_label) else "] "
        inside = found["auto"] or ""
        if MAILBOX.fullmatch(inside) or ("://" in inside and self._allows(inside)):
            return found[0] + ("" if code or _QUIET_END.match(text, end) else " ")
        # A tag that opens a line starts a block of raw HTML, in which none of markdown's rules hold.
        opens_line = not code and self._place.at_start and not re.search("[A-Za-z]", text[:start])
        is_inert = not _TAG_OR_AUTOLINK.match(text, start) or (
            _BARE_TAG.match(text, start) and not opens_line
        )
        rest = self._text(found[0][1:], code)
        return f"<{rest}" if is_inert and rest == found[0][1:] else f"< {rest}"

    def _run(self, found: re.Match[str], code: bool) -> str:
        run, text = found["run"], found.string
        # An autolinker takes nearly any character for part of a name, so those beside the run count too.
        prior, following = text[found.start() - 1 : found.start()], text[found.end() : found.end() + 1]
        rest = EMAIL.sub("@", prior + run + following) if "@" in run else prior + run
        host_goes_on = "//" in run and following.strip(" ") and not code
        if not host_goes_on and not (LOCATION if code else LINKABLE).search(rest):
            return run if code else _inert(run)
        lead, address, tail = split(run)
        if tail[:1] in ("_", "~") and self._allows(address + tail[0]):
            address, tail = address + tail[0], tail[1:]
        if LINKABLE.search(prior + lead) or not self._allows(address):
            return _defang(run)
        if code:
            return run
        if "://" in address and (":" in tail or not _TAME.fullmatch(address)):
            address = f"<{address}>"
        before = "" if _QUIET_START.fullmatch(text[: found.start()].rpartition(" ")[2] + lead) else " "
        after = "" if _QUIET_END.match(text, found.end() - len(tail)) else " "
        return f"{_inert(lead)}{before}{address}{after}{tail}"


def _globs(hosts: Iterable[str]) -> list[str]:
    return [host.lower() for host in ([hosts] if isinstance(hosts, str) else hosts)]


def _defang(run: str) -> str:
    run = re.sub(r"(?i)^([(*']*)https?://(?=[a-z0-9-]+\.[a-z0-9])", r"\1", _inert(run))
    run = re.sub(r"\\?\.(?=[^.,;:!?*_~')(])", "[.]", run)
    return re.sub(r"(?i)(?:(?<=mailto)|(?<=xmpp)):(?![(:])|:(?=\\?/)|/(?=/)", r"[\g<0>]", run)


def _inert(run: str) -> str:
    """Shows an entity that could be part of an address as written: some renderers decode before they link."""

    def escape(entity: re.Match[str]) -> str:
        spells_address = re.fullmatch("[a-zA-Z0-9.:/@]", html.unescape(entity[0]))
        return f"&amp;{entity[0][1:]}" if spells_address else entity[0]

    return _ENTITY.sub(escape, run)
