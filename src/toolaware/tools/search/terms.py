"""Text as search terms."""

import re
import threading
import unicodedata
from functools import lru_cache
from itertools import pairwise

import Stemmer  # type: ignore[import-not-found]

# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces, and Hangul joins particles to its words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # their vowel signs are not letters to `\w`
_WORD = re.compile(f"[{_UNSPACED}]+|(?:[^\\W_{_UNSPACED}]|[{_INDIC}])+")
_MAX_CACHED_CHARS = 24  # of a word, which bounds the cache in bytes
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]").match
_ACCENT = re.compile("[\u0300-\u036f]")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s\b)[a-z])|(?<=\D)(?=\d)|(?<=\d)(?=\D)")

# English function words: articles, pronouns, auxiliaries, conjunctions and prepositions.
_STOP = frozenset(
    re.findall(
        r"\w+",
        """a an the this that these those some any each every such both either other another
        i me my mine myself we us our you your he him his she her it its they them their there here
        what which who whom whose when where why how am is are was were be been being do does did
        have has had having can could may might must shall should will would s t d m ll re ve don
        and or but nor so if then than as also because while whether not no very just too please
        about at by for from in into of on onto to with within without through during between""",
    )
)

_stemmer = Stemmer.Stemmer("english", 0)
_stemmer_lock = threading.Lock()  # a stemmer has state


def terms(text: str) -> list[str]:
    """Stems without case or accents. Text without spaces gives its characters and their pairs."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))
    return [term for word in _WORD.findall(text) for term in _terms_of(word[:200])]


def _terms_of(word: str) -> tuple[str, ...]:
    if _IS_UNSPACED(word):
        return (*word, *map("".join, pairwise(word)))
    return _stems_of(word) if len(word) <= _MAX_CACHED_CHARS else _stems_of.__wrapped__(word)


@lru_cache(maxsize=50_000)
def _stems_of(word: str) -> tuple[str, ...]:
    # The whole word stays beside its parts, so that "github" finds "GitHub".
    parts = dict.fromkeys(part.casefold() for part in (*_HUMP.split(word), word))
    with _stemmer_lock:
        return tuple(_stemmer.stemWord(part) for part in parts if part not in _STOP)


def spaced(identifier: str) -> str:
    """`calendar.listEvents` as `calendar list Events`."""
    return " ".join(part for word in _WORD.findall(identifier) for part in _HUMP.split(word))
