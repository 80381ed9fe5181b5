"""Checks of the user's message, made before any limit or model."""

import re
import unicodedata
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from toolaware.errors import ConfigError
from toolaware.tools.context import ToolContext


@dataclass(frozen=True)
class Block:
    """End the turn `blocked`, with this reply."""

    reply: str
    code: str = "blocked"
    data: Any = None


@dataclass(frozen=True)
class Flag:
    """Let the turn go on, and tell the host through `TurnResult.screens`."""

    code: str
    data: Any = None


Screen = Callable[[str, ToolContext], Block | Flag | Awaitable[Block | Flag | None] | None]

_INVISIBLE = re.compile("[\u00ad\u0300-\u036f\u200b-\u200f\u202a-\u202e\u2060-\u2064\ufeff'\u2019]")
_SPACED = "0-9a-z\u0370-\u06ff"  # scripts that put spaces between words


class KeywordScreen:
    """Matches whole words and phrases, whatever their case, accents, spacing or width.

    With a `reply` it blocks; with none it flags. The verdict's data lists the keywords that matched.
    """

    def __init__(self, keywords: Iterable[str], reply: str | None = None, code: str = "keyword") -> None:
        given = [keywords] if isinstance(keywords, str) else keywords
        self._keywords = {_fold(keyword): keyword for keyword in given}
        if not self._keywords or "" in self._keywords:
            raise ConfigError("KeywordScreen needs keywords, each with a letter or a digit.")
        phrases = "|".join(map(_whole, sorted(self._keywords, key=len, reverse=True)))
        self._pattern, self._reply, self._code = re.compile(phrases), reply, code

    def __call__(self, message: str, context: ToolContext | None = None) -> Block | Flag | None:
        found = list(dict.fromkeys(self._keywords[hit] for hit in self._pattern.findall(_fold(message))))
        if not found:
            return None
        data = {"keywords": found}
        return Flag(self._code, data) if self._reply is None else Block(self._reply, self._code, data)


def _fold(text: str) -> str:
    plain = _INVISIBLE.sub("", unicodedata.normalize("NFKD", text)).casefold()
    return re.sub(r"[\s!-/:-@\[-`{-~\u2010-\u2015]+", " ", plain).strip()


def _whole(phrase: str) -> str:
    before = f"(?<![{_SPACED}])" if re.match(f"[{_SPACED}]", phrase) else ""
    after = f"(?![{_SPACED}])" if re.match(f"[{_SPACED}]", phrase[-1]) else ""
    return before + re.escape(phrase) + after
