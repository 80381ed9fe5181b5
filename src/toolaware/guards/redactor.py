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

    `secrets` are exact texts and `patterns` are `{kind: regex}`; both count as secrets. `detectors` are
    functions from a text to spans of further personal data. With `mask_for_model`, models see placeholders.
    `allow` names fields that are not secrets, whatever their case and separators.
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
