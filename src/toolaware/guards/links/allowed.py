"""Which addresses a reply may link to."""

import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from functools import cached_property

from toolaware.guards.links.address import LINKABLE, MAILBOX, RUN, UNSPACED, WEB, before_words

_WORDS = re.compile(rf"[.,;:!?*_~')]{{0,9}}{UNSPACED}")


class Allowed:
    def __init__(
        self, known: Callable[[], Collection[str]], image_hosts: Iterable[str], link_hosts: Iterable[str]
    ) -> None:
        self._find_known = known
        self._image_hosts, self._link_hosts = _globs(image_hosts), _globs(link_hosts)

    @cached_property
    def _known(self) -> Collection[str]:
        return self._find_known()

    @cached_property
    def _lengths(self) -> list[int]:
        return sorted({len(address) for address in self._known}, reverse=True)

    def address(self, address: str, image: bool = False) -> bool:
        if not re.fullmatch(RUN, address) or re.search(r"(?i)\\|^(?:javascript|vbscript|data):", address):
            return False
        if web := WEB.fullmatch(address):
            scheme, host, path = web.groups("")
            globs = self._image_hosts if image else self._link_hosts
            # With no scheme, an autolinker may pass over the host and link a name inside the path.
            if (scheme or not LINKABLE.search(path)) and any(fnmatchcase(host.lower(), g) for g in globs):
                return True
        return not image and address in self._known

    def target(self, written: str, image: bool = False) -> str | None:
        """Where a link or an image with this destination may point, if anywhere."""
        target = written.removeprefix("<").removesuffix(">")
        if not re.match(r"(?i)[a-z][a-z0-9+]*://|mailto:", target):
            return None
        return target if (MAILBOX.fullmatch(target) and not image) or self.address(target, image) else None

    def start_of(self, address: str, tail: str) -> str | None:
        """The allowed address that a stretch of prose starts with, if only punctuation or words follow it."""
        readings = [address + tail[0]] if tail[:1] in ("_", "~") else []
        readings.append(address)
        if not address.isascii():
            readings += [address[:length] for length in self._lengths if _WORDS.match(address, length)]
            readings.append(before_words(address))
        return next(filter(self.address, readings), None)


def _globs(hosts: Iterable[str]) -> list[str]:
    return [host.lower() for host in ([hosts] if isinstance(hosts, str) else hosts)]
