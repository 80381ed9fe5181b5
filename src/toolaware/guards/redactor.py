"""Keeps secrets and personal data out of logs, records and prompts."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from toolaware.errors import ConfigError
from toolaware.redaction.names import normalised
from toolaware.redaction.scanner import Detector, Scanner
from toolaware.redaction.spans import Span
from toolaware.redaction.vault import Vault


class Redactor:
    """Replaces secrets and personal data with numbered placeholders such as `[EMAIL_1]`.

    Args:
        secrets: Exact texts. They are also found JSON-escaped and URL-encoded.
        patterns: `{kind: regex}`, whose matches count as secrets. They run on untrusted text, so avoid nested
            repeats.
        detectors: Functions from a text to `Span`s or `(start, end, kind)` tuples of further personal data. If
            one raises, the whole text becomes `[DETECTOR_FAILED_1]`, and with `mask_for_model` the prompt is
            not sent.
        mask_for_model: Models see placeholders for personal data too. Tools and the user get the real values.
        allow: Fields that are no secrets, whatever their case and separators. A known secret or a vendor's key
            is still removed from them.

    **A `SECRET`** is found by:

    - shape: vendors' keys, JWTs, private keys, passwords in URLs, and Bearer and Basic credentials;
    - name: a value under `password`, `api_key`, `token` and the like, in data, text, flags and sentences. The
      vaguer the name, the more stays, so `{"token": "USDC"}` does. A remark, a template such as `${API_KEY}`, a
      token count and a cursor stay too;
    - place: a webhook's address, a DSN, the password option of `curl`, `mysql` and other commands, a `name` and
      `value` pair, a Kubernetes `Secret`, and SQL's `IDENTIFIED BY`.

    **Personal data** is `EMAIL`, `PHONE` (by a country code, a common layout or a cue), `CARD` and `IBAN` (by
    their check digits), `SSN` and `IP`. Cues are read in English, German, Spanish, French, Portuguese, Italian,
    Russian, Chinese, Japanese and Korean. Dates, UUIDs, hashes, versions, prices and plain ids stay.

    A value keeps its placeholder through a turn. Once a secret is recognised, it is removed everywhere in that
    turn, if it has 6 to 4,096 characters and is not an ordinary word or two.

    **A reply** often talks about passwords without holding one. So `public()` and the stored conversation
    remove from it only your `secrets` and `patterns`, unmistakable shapes, and secrets that the turn has seen.
    The audit applies every rule.

    **Limits.** A password that reads as a label or a sentence is not found, nor an unquoted one all in Cyrillic
    or CJK letters, nor base64 or spelled-out data. Without quotes, a value in text ends at the first space. An
    id with a card's check digit is taken for a card, a bare four-part version for an IP address, and a bare
    `user@host.example.com` for an e-mail address.

    Under `mask_for_model`, a placeholder that is forged in tool output restores to nothing. But a model can be
    talked into writing a real one, which is why arguments are approved after they are restored. What was masked in
    your instructions or the user's message is restored even if it is in `secrets`, so give a tool its key with
    `bind`.

    A secret that is recognised late leaves its own turn's audit. It stays in other turns' audits, and in messages
    that were stored before, such as the request for its approval.
    """

    def __init__(
        self,
        secrets: Iterable[str] = (),
        patterns: Mapping[str, str | re.Pattern[str]] | None = None,
        detectors: Iterable[Detector] = (),
        mask_for_model: bool = False,
        allow: Iterable[str] = (),
    ) -> None:
        if isinstance(secrets, str | bytes) or not isinstance(secrets, Iterable):
            raise ConfigError("Redactor(secrets=...) takes a list of texts. Pass secrets=[value].")
        if not isinstance(patterns, Mapping | None):
            raise ConfigError('Redactor(patterns=...) takes a dict. Pass patterns={"TICKET": r"T-\\d+"}.')
        if not isinstance(detectors, Iterable) or not all(map(callable, detectors := list(detectors))):
            raise ConfigError("Redactor(detectors=...) takes a list of functions from a text to its spans.")
        fields: list[Any] = (
            list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [None]
        )
        if not all(isinstance(name, str) and normalised(name) for name in fields):
            raise ConfigError('Redactor(allow=...) takes a list of field names. Pass allow=["share_token"].')
        secrets = list(secrets)
        for index, secret in enumerate(secrets):
            if not isinstance(secret, str) or not secret.strip():
                raise ConfigError(
                    f"Redactor secrets[{index}] is empty or not text. Is its environment variable set?"
                )
        compiled = {kind: _compiled(kind, pattern) for kind, pattern in (patterns or {}).items()}
        self.mask_for_model = mask_for_model
        self.detectors = tuple(detectors)
        # A secret read from a file often ends in a line break that its uses do not have.
        self._scanner = Scanner((secret.strip() for secret in secrets), compiled, detectors, fields)

    def redact(self, value: Any) -> Any:
        """A copy of any JSON-like value without secrets and personal data. Numbering starts afresh."""
        return self.vault().redact(value)

    def find(self, text: str) -> list[Span]:
        """The secrets and personal data in `text`, in order and without overlaps."""
        return self.vault().find(text)

    def vault(self, state: Mapping[str, Any] | None = None) -> Vault:
        """One turn's memory of placeholders: new, or continued from `Vault.state()`."""
        return Vault(self._scanner, state)


def _compiled(kind: str, pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
        matches_nothing = compiled.fullmatch("")
    except (re.error, TypeError, OverflowError) as error:
        raise ConfigError(
            f"Redactor pattern {kind!r} is not a regular expression for text: {error}."
        ) from None
    if matches_nothing or not isinstance(kind, str):
        raise ConfigError(f"Redactor pattern {kind!r} needs a name and must match at least one character.")
    return compiled
