"""Secrets whose exact text is known."""

import json
import threading
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from os.path import commonprefix
from urllib.parse import quote, quote_plus

from toolaware.redaction.spans import occurrences

HEAD = 6  # secrets are indexed by this many first characters
_FEW = 64  # up to here, one `str.find` for each head is quicker than looking up every position


class KnownSecrets:
    """Finds any number of secrets, also JSON-escaped, URL-encoded or defanged, in time linear in the text."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets: dict[str, None] = {}
        self.unescaped: dict[str, str] = {}
        self._spellings: list[str] = []  # sorted
        self._heads: set[str] = set()
        self._short: set[str] = set()
        self._initials: set[str] = set()
        self._longest = 0
        self._lock = threading.Lock()
        for secret in secrets:
            self.add(secret)

    def add(self, secret: str) -> None:
        if secret in self.secrets:
            return
        raw = secret.encode("utf-8", "surrogatepass")
        escaped = {json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1], repr(secret)[1:-1]}
        escaped.add(secret.replace(".", "[.]"))  # as the link guard leaves it
        with self._lock:
            self.unescaped.update(dict.fromkeys(escaped - {secret}, secret))
            for spelling in {secret, *escaped, quote(raw), quote(raw, safe=""), quote_plus(raw)}:
                insort(self._spellings, spelling)
                (self._heads if len(spelling) >= HEAD else self._short).add(spelling[:HEAD])
                self._initials.add(spelling[0])
                self._longest = max(self._longest, len(spelling))
            self.secrets[secret] = None

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        """The longest secret at each place where one starts."""
        if not self.secrets:
            return
        heads = self._heads
        with self._lock:
            many = len(heads) > _FEW
            few = [*self._short] if many else [*self._short, *heads]
        starts = occurrences(few, text)
        if many:
            starts += [at for at in range(len(text) - HEAD + 1) if text[at : at + HEAD] in heads]
        for at in starts:
            if length := self._longest_prefix(text[at : at + self._longest]):
                yield at, at + length

    def _longest_prefix(self, window: str) -> int:
        with self._lock:
            while index := bisect_right(self._spellings, window):
                below = self._spellings[index - 1]
                if window.startswith(below):
                    return len(below)
                window = commonprefix([window, below])  # noqa: RUF071 (characters are what is meant)
        return 0

    def unfinished(self, text: str) -> int:
        """How many characters at the end of `text` are the start of a secret, and not yet all of it."""
        with self._lock:
            for at in range(max(0, len(text) - self._longest + 1), len(text)):
                if text[at] in self._initials:
                    tail = text[at:]
                    index = bisect_right(self._spellings, tail)
                    if index < len(self._spellings) and self._spellings[index].startswith(tail):
                        return len(tail)
        return 0
