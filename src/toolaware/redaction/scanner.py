"""Every way of finding sensitive text, under one configuration."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from toolaware._support.yielding import giving_way
from toolaware.redaction import languages, names
from toolaware.redaction.credentials import find_credentials
from toolaware.redaction.known import KnownSecrets
from toolaware.redaction.mentions import find_mentioned
from toolaware.redaction.personal import find_personal
from toolaware.redaction.places import find_placed
from toolaware.redaction.spans import GUESSED, PLACEHOLDER, Span, kind_name, merged, without
from toolaware.redaction.values import PLACED_FIELDS, SMALL_NUMBER, Harmless, fingerprint

Detector = Callable[[str], Iterable[Span | tuple[int, int, str]]]
Findings = tuple[tuple[Span, ...], tuple[Span, ...]]

DETECTOR_FAILED = "DETECTOR_FAILED"
_MEMO_SIZE = 4096
NOTHING: Findings = ((), ())
# Most of a record's values are such, and the built-in rules find nothing in them: a short word, a day or a time.
_HARMLESS = re.compile(
    r"[A-Za-z_.-]{0,15}|(?:19|20)\d\d-[01]\d-[0-3]\d(?:T\d\d:\d\d:\d\d(?:\.\d{1,6})?(?:Z|[+-]\d\d:\d\d)?)?",
    re.ASCII,
)
_NO_SECRET = re.compile(r"[\w.-]{0,15}", re.ASCII)
_SHORTEST_CARD = 10**11  # no other personal data is known by its digits alone
DEFANGED = re.compile(r"\[([.:/])\]")
_LOOKALIKE = re.compile(
    r"[\xa0\u2007\u2009\u202f\u2010-\u2013\u2212\u0660-\u0669\u06f0-\u06f9\uff08-\uff1a\uff1d]"
)
_PERSONAL_NAME = re.compile(
    rf"(?:(phone|mobile|fax|(?<![a-z])tel|ssn|card)|{languages.PHONE_NAME})_?(?:number|no)?s?$"
)


def _as_ascii(match: re.Match[str]) -> str:
    char = match[0]
    if char.isdigit():
        return str(int(char))
    return "-" if "\u2010" <= char <= "\u2013" or char == "\u2212" else unicodedata.normalize("NFKC", char)


def _folded(text: str) -> str:
    """`text` in ASCII, character for character, with escaped line breaks and tabs made real."""
    if not text.isascii():
        text = _LOOKALIKE.sub(_as_ascii, text).encode("ascii", "replace").decode()
    if "\\" in text:
        text = text.replace("\\n", "\n\n").replace("\\r", "\n\n").replace("\\t", "\n\n")
    return text


class Scanner:
    """Shared by all turns. Its memos hold hashes and offsets, never text."""

    def __init__(
        self,
        secrets: Iterable[str],
        patterns: Mapping[str, re.Pattern[str]],
        detectors: Iterable[Detector],
        allow: Iterable[str] = (),
    ) -> None:
        self.given = KnownSecrets(secrets)
        self.detectors = tuple(detectors)
        self._allowed = frozenset(map(names.normalised, allow))
        self._patterns = [(kind_name(kind), pattern) for kind, pattern in patterns.items()]
        self._kinds = {"SECRET", "EMAIL", "PHONE", "CARD", "IBAN", "SSN", "IP", DETECTOR_FAILED}
        self.secret_kinds = {"SECRET", *(kind for kind, _ in self._patterns)}
        self._kinds.update(self.secret_kinds)
        self._scans: dict[int, Findings] = {}
        # Texts with no secret; with no personal data either.
        self._plain: tuple[dict[int, None], ...] = ({}, {})
        self._shapes: dict[int, None] = {}
        self._names: dict[int, str] = {}
        self._clean: dict[int, None] = {}

    def scan(self, text: str, personal: bool = True) -> Findings:
        """The secrets that rules find, and if asked the `personal` data. Spans may overlap."""
        key = fingerprint(text)
        if key in self._plain[personal]:
            return NOTHING
        findings = self._scans.get(key) or (None if personal else self._scans.get(~key))
        if findings is None:
            known = NOTHING if key in self._plain[False] else self._scans.get(~key)
            findings = self._scan(text, personal, known and known[0])
            if "]" in text and DEFANGED.search(text):
                findings = self._with_defanged(text, findings, personal)
            if findings is NOTHING:
                for memo in self._plain[: 1 + personal]:
                    _remember(memo, key, None)
            elif len(findings[0]) + len(findings[1]) <= 8:
                _remember(self._scans, key if personal else ~key, findings)
        return findings

    def harmless(self, personal: bool) -> Harmless:
        """What `scan` has found nothing in."""
        below = SMALL_NUMBER if self.has_own_rules else _SHORTEST_CARD
        return Harmless(self._plain[personal], self._has_plain_keys, below)

    def _has_plain_keys(self, node: dict[Any, Any]) -> bool:
        """Whether none holds anything sensitive, or says that its value does. The rows of a result share theirs."""
        if (shape := hash(tuple(node))) in self._shapes:
            return True
        for key in node:
            if not (type(key) is str and key.isascii()) or key in PLACED_FIELDS:
                return False
            if self.meaning(key) or self.scan(key) is not NOTHING:
                return False
        _remember(self._shapes, shape, None)
        return True

    def _with_defanged(self, text: str, findings: Findings, with_personal: bool) -> Findings:
        """Also what stands in an address that was made harmless, as the link guard does: `example[.]com`."""
        signs = [match.start() - 2 * n for n, match in enumerate(DEFANGED.finditer(text))]

        def placed(span: Span) -> Span:
            start, end = (at + 2 * bisect_left(signs, at) for at in span[:2])
            return span._replace(start=start, end=end)

        secrets, personal = self._scan(DEFANGED.sub(r"\1", text), with_personal)
        if not (secrets or personal):
            return findings
        return (*findings[0], *map(placed, secrets)), (*findings[1], *map(placed, personal))

    def _scan(self, text: str, with_personal: bool, known: tuple[Span, ...] | None = None) -> Findings:
        """`known` are its secrets, if it was searched for those before."""
        secrets: list[Span] = list(known or ())
        personal: tuple[Span, ...] = ()
        if known is None:
            for kind, pattern in self._patterns:
                secrets += [Span(*match.span(), kind) for match in pattern.finditer(text) if match[0]]
            if self.given.secrets:
                secrets += [Span(start, end, "SECRET") for start, end in self.given.find(text)]
        with_secrets = known is None and not _NO_SECRET.fullmatch(text)
        if (with_secrets or with_personal) and not _HARMLESS.fullmatch(text):
            plain = _folded(text)
            lower = plain.lower()
            if with_secrets:
                secrets += find_credentials(text, plain)
                for start, end in (*find_mentioned(text, lower, self._allowed), *find_placed(plain, lower)):
                    secrets.append(Span(start, end, "SECRET", GUESSED))
            if with_personal:
                personal = tuple(giving_way(find_personal(text, plain, lower)))
        return (tuple(secrets), personal) if secrets or personal else NOTHING

    @property
    def has_own_rules(self) -> bool:
        """Whether the host gave secrets or patterns, which unlike the built-in rules can match a bare number."""
        return bool(self._patterns or self.given.secrets)

    def is_clean(self, key: int) -> bool:
        """Whether a large result with this key was searched, by any turn, and held no secret."""
        return key in self._clean

    def found_clean(self, key: int) -> None:
        _remember(self._clean, key, None)

    def meaning(self, name: str, outer: str = "") -> str:
        """What a field's name says of its value: one of `names.KINDS`, a cue such as "phone", or nothing.

        `outer` is the meaning of the object that the field stands in.
        """
        key = hash(name) + len(name) + hash(outer)
        meaning = self._names.get(key)
        if meaning is None:
            meaning = ""
            if not (self._allowed and names.normalised(name) in self._allowed):
                meaning = names.kind_of(name)
                if outer in names.KINDS and meaning in ("", names.TOKEN, names.RELATED):
                    meaning = names.kind_inside(name, outer) or meaning
            if not meaning and (cue := _PERSONAL_NAME.search(name[-64:].lower())):
                meaning = cue[1] or "phone"
            _remember(self._names, key, meaning)
        return meaning

    def detect(self, text: str) -> list[Span]:
        """What the detectors find. If one fails, nobody knows what the text holds, so all of it is a span."""
        spans = []
        try:
            for detector in self.detectors:
                for start, end, kind, *score in detector(text):
                    if not 0 <= start <= end <= len(text):
                        raise IndexError
                    if text[start:end]:
                        spans.append(Span(start, end, kind_name(kind), *score))
        except Exception:
            return [Span(0, len(text), DETECTOR_FAILED, 0.0)]
        self._kinds.update(span.kind for span in spans)
        return spans

    def settle(self, text: str, spans: Iterable[Span]) -> list[Span]:
        """The spans in order, with no overlap among them or with a placeholder that is there already."""
        if "[" not in text:
            return merged(spans)
        return without(merged(spans), [m.span() for m in PLACEHOLDER.finditer(text) if m[1] in self._kinds])


def _remember(memo: dict[int, Any], key: int, value: object) -> None:
    if len(memo) >= _MEMO_SIZE:
        memo.clear()
    memo[key] = value
