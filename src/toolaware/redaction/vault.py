"""One turn's memory of what was redacted."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from toolaware._support.yielding import giving_way
from toolaware.errors import ModelError
from toolaware.redaction.credentials import is_ordinary
from toolaware.redaction.handles import Handles
from toolaware.redaction.known import HEAD, KnownSecrets
from toolaware.redaction.names import KINDS, is_credential
from toolaware.redaction.scanner import DEFANGED, DETECTOR_FAILED, NOTHING, Scanner
from toolaware.redaction.spans import GUESSED, PLACEHOLDER, Span, placeholders_in
from toolaware.redaction.values import SMALL_NUMBER, rewritten

_LONGEST_LEARNED = 4096
_SHORTEST_TYPED = 4
_PASSES = 4
_LARGE_BYTES = 10_000
_APART = re.compile(r"""(?:[^\d\0]*[\s"])?\0(?:[.,?!]?(?:(?:\s|"(?!\w))[^\d\0]*)?)""")
_WORD = re.compile(r"[A-Za-z0-9]")
# The parts of a header's value that are secrets by themselves: each cookie, or what follows the scheme.
_PARTS = re.compile(r"(?:(?:^|; ?)[\w.-]{1,100}=|^[A-Za-z]{3,10} (?=\S+$))([^\s;]{12,})")
_DEFANGED_PLACEHOLDER = re.compile(rf"\({PLACEHOLDER.pattern[2:-2]}\)")

# From a placeholder and the exact value under it, to what stands in the text.
Issue = Callable[[str, Any], str]


class Vault:
    """Gives each value one numbered placeholder, and remembers secrets. Safe to share between threads."""

    def __init__(self, scanner: Scanner, state: Mapping[str, Any] | None = None) -> None:
        state = state or {}
        self._scanner = scanner
        self._lock = threading.Lock()
        self._learned = KnownSecrets(state.get("secrets", ()))
        # `redact` also reads what models wrote, so what it alone has learned is not held against them.
        self._known = KnownSecrets(state.get("known", state.get("secrets", ())))
        self._typed = KnownSecrets()  # also those that are too short or too plain to learn
        self._unread: list[tuple[str, bool]] = []
        self._reading = threading.Lock()
        self._placeholders: dict[str, str] = dict(state.get("placeholders", ()))
        self._counts: dict[str, int] = dict(state.get("counts", ()))
        self._restorable: dict[str, str] = dict(state.get("restorable", ()))
        self._foreign: set[str] = set(state.get("foreign", ()))
        self._detected: dict[str, list[Span]] = {}
        self._stripped: dict[tuple[int, int], bytes | None] = {}  # large results; `None` if unchanged
        self._spared = ""
        self._defanged: set[str] = set(state.get("defanged", ()))
        self.handles = Handles(scanner.given.secrets, state.get("handles"))

    def state(self) -> dict[str, Any]:
        """What `Redactor.vault` needs to continue, as JSON. It holds the real values: store it encrypted."""
        handles = self.handles.state()
        with self._lock:
            return {
                "handles": handles,
                "defanged": sorted(self._defanged),
                "secrets": list(self._learned.secrets),
                "known": list(self._known.secrets),
                "placeholders": [list(pair) for pair in self._placeholders.items()],
                "counts": dict(self._counts),
                "restorable": dict(self._restorable),
                "foreign": sorted(self._foreign),
            }

    def add_secret(self, text: str) -> None:
        """Remove `text` from now on, however short or ordinary it is."""
        if text.strip():
            self._learned.add(text)
            self._known.add(text)
            # Prompts and earlier audit events may hold it with its personal data already masked.
            with self._lock:
                masked = sorted(self._placeholders.items(), key=lambda pair: -len(pair[0]))
            for value, placeholder in masked:
                text = text.replace(value, placeholder)
            if PLACEHOLDER.sub("", text).strip():
                self._learned.add(text)

    def add_inputs(self, typed: Iterable[str], shown: Iterable[str] = ()) -> None:
        """Have `strip_known` remove the secrets in what the user `typed` and what else a model is `shown`.

        The texts are read when that is first needed.
        """
        with self._reading:
            self._unread += [*((text, True) for text in typed), *((text, False) for text in shown)]

    def learn(self, texts: Iterable[str]) -> None:
        """Have `redact` remove the secrets in these texts wherever else they stand."""
        for text in self._scanner.harmless(False).others(texts):
            self._spans(text, personal=False, known=False)

    def spare(self, names: Iterable[str]) -> None:
        """Learn no part of these names, so that a text cannot hide one by calling it a password."""
        self._spared = "\0".join(names)

    def redact(self, value: Any) -> Any:
        """A copy of `value` without secrets and personal data."""
        return self._clean(self.handles.unmark(value), personal=True)

    def strip_secrets(self, value: Any) -> Any:
        """A copy of `value` without secrets."""
        return self._clean(self.handles.unmark(value), personal=False)

    def with_handles(self, value: Any, tool: str) -> Any:
        """A copy of a tool's output with a handle in the place of each secret."""
        return self._clean(value, False, self.handles.issuer(tool))

    def has_learned(self) -> bool:
        """Whether a text that was stripped earlier may hold a secret that has become known since."""
        return bool(self._learned.secrets or self.handles)

    def count_learned(self) -> int:
        return len(self._learned.secrets)

    def is_secret_kind(self, placeholder: str) -> bool:
        match = PLACEHOLDER.fullmatch(placeholder)
        return bool(match and match[1] in self._scanner.secret_kinds)

    def avoid(self, placeholders: Iterable[str]) -> None:
        """Give none of these to a value: they already stand in a text."""
        with self._lock:
            self._foreign.update(placeholders)

    def strip_known(self, value: Any) -> Any:
        """A copy of `value`, which a model wrote, without known secrets, `patterns` and unmistakable shapes.

        Nothing is guessed from a name or a cue, and nothing is learned.
        """
        self.read_inputs()
        if type(value := self.handles.unmark(value)) is str:
            return self._without_known(value)
        return rewritten(value, lambda item, _: self._without_known(item) if isinstance(item, str) else item)

    def mask(self, text: str) -> str:
        """`text` with placeholders that `restore` turns back. Raises `ModelError` if a detector fails."""
        # One from an earlier turn must not come to mean a value of this one.
        self.avoid(placeholders_in(text))
        return self._text(text, personal=True, restorable=True)

    def restore(self, value: Any) -> Any:
        """A copy of `value` with the real values for the placeholders that `mask` gave out, and no others."""
        value = self._substitute(value, lambda match: self._restorable.get(match[0], match[0]))

        def as_it_stood(match: re.Match[str]) -> str:
            return f"[{match[0][1:-1]}]" if match[0] in self._defanged else match[0]

        return self._substitute(value, as_it_stood, _DEFANGED_PLACEHOLDER) if self._defanged else value

    def defang(self, value: Any) -> Any:
        """A copy of untrusted `value` in which only a handle has the shape of a placeholder."""

        def defanged(match: re.Match[str]) -> str:
            if match[0] in self.handles:
                return match[0]
            text = f"({match[0][1:-1]})"
            if match[1] in self._scanner.secret_kinds:  # in this form it could be written in a secret's place
                with self._lock:
                    self._defanged.add(text)
            return text

        return self._substitute(value, defanged)

    def unfinished(self, text: str) -> int:
        """How many characters to hold back from the end of streamed text, until more of it has come."""
        self.read_inputs()
        if not (self._restorable or self.has_learned() or self._typed.secrets or self._scanner.given.secrets):
            return 0
        held = 0
        if (
            (self._restorable or self.handles)
            and (start := text.rfind("[", -60)) >= 0
            and "]" not in (tail := text[start:])
        ):
            with self._lock:
                held = (
                    len(tail)
                    if any(name.startswith(tail) for name in (*self._restorable, *self.handles.names()))
                    else 0
                )
        known = [secrets for secrets in (self._scanner.given, self._learned, self._typed) if secrets.secrets]
        for secrets in known:
            held = max(held, secrets.unfinished(text))
        if held:  # the cut must not fall inside a secret that is complete
            whole = [span for secrets in known for span in secrets.find(text)]
            for start, end in sorted(whole, reverse=True):
                if start < len(text) - held < end:
                    held = len(text) - start
        return held

    def find(self, text: str) -> list[Span]:
        """The places in `text` that `redact` replaces, in order."""
        return self._spans(text, personal=True, known=False)

    def read_inputs(self) -> None:
        """Read the texts of `add_inputs` now."""
        if not self._unread:
            return
        with self._reading:
            for text, typed in self._unread:
                for start, end, _, _ in self._spans(text, personal=False, known=True):
                    secret = text[start:end]
                    if (
                        typed
                        and _SHORTEST_TYPED <= len(secret) <= _LONGEST_LEARNED
                        and secret not in self._spared
                    ):
                        self._typed.add(secret)
            self._unread.clear()

    def _without_known(self, text: str) -> str:
        spans = [span for span in self._scanner.scan(text, False)[0] if span.score > GUESSED]
        spans += [Span(start, end, "SECRET") for start, end in self._known.find(text)]
        for start, end in self._typed.find(text):
            if not _WORD.search(text[max(0, start - 1) : start] + text[end : end + 1]):
                spans.append(Span(start, end, "SECRET"))
        return self._replace(text, self._scanner.settle(text, spans), False) if spans else text

    def _substitute(
        self, value: Any, replace: Callable[[re.Match[str]], str], shape: re.Pattern[str] = PLACEHOLDER
    ) -> Any:
        return rewritten(value, lambda item, _: shape.sub(replace, item) if isinstance(item, str) else item)

    def _clean(self, value: Any, personal: bool, issue: Issue | None = None, nested: bool = False) -> Any:
        if type(value) is str:
            return self._text(value, personal, issue=issue)

        scanner, learned = self._scanner, self._learned.secrets
        scan, detectors = scanner.scan, personal and scanner.detectors
        reads_numbers = personal or scanner.has_own_rules
        long_texts: dict[str, str] = {}  # a document stands in several events

        def leaf(item: Any, meaning: str) -> Any:
            if type(item) is not str or meaning:
                if type(item) is int and not (meaning or reads_numbers or learned):
                    return item
                return self._leaf(item, meaning, personal, issue)
            if len(item) > _LARGE_BYTES:
                if item not in long_texts:
                    long_texts[item] = self._text(item, personal, issue=issue)
                return long_texts[item]
            if not (learned or detectors) and scan(item, personal) is NOTHING:  # most keys and values
                return item
            return self._text(item, personal, issue=issue)

        known, result = len(learned), None if personal or nested else partial(self._large_result, issue)
        harmless = None if learned or detectors else scanner.harmless(personal)
        copy = rewritten(value, leaf, scanner.meaning, result, harmless)
        if len(learned) > known:  # a new secret may stand in an earlier part
            long_texts.clear()
            copy = rewritten(value, leaf, scanner.meaning, result)
        return copy

    def _large_result(self, issue: Issue | None, value: Any) -> Any:
        """A large result less its secrets, or `None` for a small one. Wherever it is shown, it is searched once."""
        try:
            if len(text := to_json(value)) <= _LARGE_BYTES:
                return None
        except PydanticSerializationError:
            return None
        key, learned = hash(text), self._learned.secrets
        if not learned and self._scanner.is_clean(key):
            return value
        if not issue and (key, len(learned)) in self._stripped:
            known = self._stripped[key, len(learned)]
            return value if known is None else from_json(known)
        count = len(learned)
        copy = self._clean(value, False, issue, nested=True)
        # Filed under what was known at the start: a secret that another thread adds meanwhile may still be in it.
        if copy == value:
            self._stripped[key, count] = None
            if not learned:
                self._scanner.found_clean(key)
            return value
        plain = to_json(self.handles.unmark(copy), fallback=str)
        self._stripped |= {(key, count): plain, (hash(plain), count): None}
        return copy

    def _leaf(self, item: Any, meaning: str, personal: bool, issue: Issue | None) -> Any:
        if item is None or isinstance(item, bool):
            return item
        if (
            isinstance(item, int | float)
            and not meaning
            and (isinstance(item, float) or abs(item) < SMALL_NUMBER)
        ):
            return item
        try:
            text = item.decode("utf-8", "replace") if isinstance(item, bytes) else str(item)
        except Exception:  # a broken `__str__`, or an integer too long to print
            return f"<{type(item).__name__}>"
        if issue and not isinstance(item, str):  # a number is restored as one
            issue = _typed(issue, text, item)
        if is_credential(text, meaning):
            self._spans(text, False, not personal)  # learns what is inside, such as a URL's password
            self._learn(text, not personal)
            cleaned = self._replace(
                text, self._scanner.settle(text, [Span(0, len(text), "SECRET")]), False, issue
            )
        else:
            is_cue = personal and meaning and meaning not in KINDS
            cue = f"{meaning}: " if is_cue and text[:1] in "+(0123456789" else ""
            cleaned = self._text(cue + text, personal, issue=issue).removeprefix(cue)
        return cleaned if cleaned != text or isinstance(item, BaseException) else item

    def _text(self, text: str, personal: bool, restorable: bool = False, issue: Issue | None = None) -> str:
        for _ in range(_PASSES):
            if not (spans := self._spans(text, personal, restorable or not personal)):
                break
            # Replacing one value can uncover another that it was stuck to.
            apart = all(
                _APART.fullmatch(f"{text[max(0, a - 3) : a]}\0{text[b : b + 3]}")
                for a, b, _, _ in giving_way(spans)
            )
            text = self._replace(text, spans, restorable, issue)
            if apart:
                break
        return text

    def _spans(self, text: str, personal: bool, known: bool) -> list[Span]:
        scanner = self._scanner
        secrets, people = scanner.scan(text, personal)
        spans = [*secrets]
        for start, end, _, _ in secrets:
            self._learn(text[start:end], known)
            if text[start - 1 : start] == '"' and "\\" in text[start:end]:
                with suppress(ValueError):
                    self._learn(json.loads(f'"{text[start:end]}"'), known)
        if self._learned.secrets:
            spans += [Span(start, end, "SECRET") for start, end in self._learned.find(text)]
        if personal:
            spans += people
            if scanner.detectors and text:
                if text not in self._detected:
                    self._detected[text] = scanner.detect(text)
                spans += self._detected[text]
        return scanner.settle(text, spans) if spans else spans

    def _learn(self, secret: str, known: bool) -> None:
        """Remove `secret` wherever else it stands; if `known`, in a model's words too."""
        old = (self._known if known else self._learned).secrets
        if (
            secret in old
            or secret in self._scanner.given.secrets
            or not HEAD <= len(secret) <= _LONGEST_LEARNED
        ):
            return
        if len(set(secret)) > 2 and not is_ordinary(secret) and not PLACEHOLDER.search(secret):
            for part in (secret, *_PARTS.findall(secret)):
                # A piece of a plain name, such as `_results`, would be cut out of field names and codes.
                if not is_ordinary(part.strip("_")) and part not in self._spared:
                    self._learned.add(part)
                    if known:
                        self._known.add(part)

    def _replace(self, text: str, spans: list[Span], restorable: bool, issue: Issue | None = None) -> str:
        parts: list[str] = []
        position = 0
        with self._lock:
            for start, end, kind, _ in giving_way(spans):
                if restorable and kind == DETECTOR_FAILED:
                    raise ModelError("A detector failed, so the prompt was not sent.", code="detector_failed")
                value = text[start:end]
                value = self._learned.unescaped.get(value) or self._scanner.given.unescaped.get(value, value)
                value = DEFANGED.sub(r"\1", value)
                while value not in self._placeholders:
                    self._counts[kind] = self._counts.get(kind, 0) + 1
                    if (name := f"[{kind}_{self._counts[kind]}]") not in self._foreign:
                        self._placeholders[value] = name
                # The host's own, which no model passes on.
                if restorable and value in self._scanner.given.secrets:
                    self.handles.issuer("")(self._placeholders[value], value)
                elif restorable:
                    self._restorable[self._placeholders[value]] = value
                name = self._placeholders[value]
                parts += text[position:start], issue(name, text[start:end]) if issue else name
                position = end
        return "".join(parts) + text[position:]


def _typed(issue: Issue, text: str, item: Any) -> Issue:
    return lambda placeholder, value: issue(placeholder, item if value == text else value)
