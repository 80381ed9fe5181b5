"""Links in redacted text. A placeholder's brackets are markdown to the link guard, so it reads each in disguise."""

import re
from typing import Any

from toolaware.guards.links import addresses, linked_in
from toolaware.redaction.spans import PLACEHOLDER
from toolaware.redaction.values import rewritten
from toolaware.turn.effects import TextGuard

_DISGUISED = re.compile(r"qz((?:[0-9a-f]{2})+)qz(?:(?:@qz)?\[?\.\]?com)?")


def _disguise(text: Any, _: str = "") -> Any:
    """Each placeholder in the shape of a plain value of its kind."""

    def plain(match: re.Match[str]) -> str:
        return f"qz{match[0].encode().hex()}qz" + {"EMAIL": "@qz.com", "IP": ".com"}.get(match[1], "")

    return PLACEHOLDER.sub(plain, text) if isinstance(text, str) else text


def addresses_in(value: object) -> set[str]:
    return addresses(rewritten(value, _disguise))


def linked(replies: list[str]) -> set[str]:
    """The addresses that the guard let stand in these replies."""
    return addresses([linked_in(_disguise(reply)) for reply in replies])


def with_redacted_host(value: object) -> set[str]:
    return {address for address in addresses_in(value) if _DISGUISED.match(address.split("://")[-1])}


class PlaceholderGuard:
    """Gives `guard` each paragraph whole."""

    def __init__(self, guard: TextGuard) -> None:
        self._guard, self._text = guard, ""

    def feed(self, text: str) -> str:
        self._text += text
        return ""

    def finish(self) -> str:
        guarded = self._guard.feed(_disguise(self._text)) + self._guard.finish()
        return _DISGUISED.sub(lambda match: bytes.fromhex(match[1]).decode(errors="replace"), guarded)
