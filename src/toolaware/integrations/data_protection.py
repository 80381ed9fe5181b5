"""Ready-made tools that redact, classify, screen and encrypt text."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from toolaware import ConfigError, Settings, Tool, ToolContext, ToolError, tool
from toolaware._support import threads
from toolaware._support.sealing import Cipher
from toolaware.guards import Block, Flag, Redactor
from toolaware.tools.tool import Preview
from toolaware.tools.wording import SourceOptions, Wording

__all__ = ["DataProtectionTools"]

Text = Annotated[str, Field(min_length=1, max_length=100_000)]
MAX_PROTECTED_BYTES = 2_500  # the link guard would break a longer token, as it does any overlong word

# One lower-case word in base 32, which markdown, the link guard and the redactor all leave alone.
_PREFIX = "enc1"
_TOKEN = re.compile(rf"{_PREFIX}[0-9A-Za-z]{{20,}}")
_PURPOSE = "\0protect"  # no turn's id can be this, so no stored journal opens as a token
# Hiding so short or plain a text would also cut it out of field names, ids and other words.
_TOO_COMMON = re.compile(r"(?s).{0,5}|[a-z_]+")


class DataProtectionTools:
    """Reads that redact, classify, screen and encrypt a `text` of up to 100,000 characters.

    Whoever may call `unprotect` can read every token, so grant it to one role.

    Args:
        redactor: For `NAME.redact`, which gives the text with placeholders, and `NAME.classify`, which gives
            each finding's `kind`, `start`, `end` and `score`, never its value.
        screens: Add `NAME.check`, which gives a `verdict` (`pass`, `flag` or `block`), and the `action` and
            `code` of each that objects. The pipeline's own screens judge the message first.
        secret_key: Adds `NAME.protect`, for up to 2,500 bytes, and `NAME.unprotect`. By default that of
            `settings`, else the environment's.
        settings: Its `old_secret_keys` still read tokens.
        name: The tools' prefix.
        title: For requests for approval: one, or a dict by tool name or glob.
        preview: Likewise.

    A token, `enc1…`, is AES-256-GCM in base 32. It differs each time, never expires, and reaches the user
    exactly. Return one from your own tools under a name that is not like a secret's, or it is redacted.

    `protect` makes its text a secret for that turn, so the audit and the conversation lack it, unless it is
    under 6 characters or one lower-case word. The output of `unprotect` is an ordinary result, which models and
    the audit get.
    """

    def __init__(
        self,
        redactor: Redactor | None = None,
        screens: Iterable[Callable[..., Any]] = (),
        *,
        secret_key: str | None = None,
        settings: Settings | None = None,
        name: str = "data",
        title: str | Mapping[str, str] | None = None,
        preview: Preview | Mapping[str, Preview] | None = None,
    ) -> None:
        self._redactor = redactor or Redactor()
        self._screens = [screens] if callable(screens) else list(screens)
        if not all(map(callable, self._screens)):
            raise ConfigError("screens takes functions of (message, context), such as KeywordScreen([...]).")
        settings = settings or Settings()
        key = (settings if secret_key is None else Settings(secret_key=secret_key)).secret_key
        methods: list[Callable[..., Any]] = [self._redact, self._classify]
        if self._screens:
            methods.append(self._check)
        if key:
            self._cipher = Cipher([each.get_secret_value() for each in (key, *settings.old_secret_keys)])
            methods += [self._protect, self._unprotect]
        exact = (self._redact, self._protect, self._unprotect)
        options: SourceOptions = {"title": title, "preview": preview}
        wording = Wording(name, options)
        wording.check(["redact", "classify", "check", "protect", "unprotect"])
        self._tools: list[Tool] = []
        for method in methods:
            verb = method.__name__[1:]
            own = wording.options({**options, "verbatim": method in exact}, verb)
            self._tools.append(tool(f"{name}.{verb}", read_only=True, **own)(method))

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools)

    def _redact(self, text: Text) -> str:
        """Redact a text: replace its secrets and personal data with placeholders, for good."""
        return str(self._redactor.redact(text))

    def _classify(self, text: Text) -> list[dict[str, Any]]:
        """Classify a text: list the kind, place and score of each secret or piece of personal data in it."""
        spans = self._redactor.find(text)
        if any(span.kind == "DETECTOR_FAILED" for span in spans):
            raise ToolError("A detector failed, so the text could not be classified.")
        return [span._asdict() for span in spans]

    async def _check(self, text: Text, context: ToolContext) -> dict[str, Any]:
        """Check a text against the content policy: does it pass, or is it flagged or blocked?"""
        verdicts = [await _verdict(screen, text, context) for screen in self._screens]
        # A verdict's `data` is for the host alone, and a result reaches models and browsers.
        findings = [
            {"action": "block" if isinstance(verdict, Block) else "flag", "code": verdict.code}
            for verdict in verdicts
            if verdict
        ]
        actions = {finding["action"] for finding in findings}
        return {
            "verdict": "block" if "block" in actions else "flag" if actions else "pass",
            "findings": findings,
        }

    def _protect(self, text: Text, context: ToolContext) -> str:
        """Protect (encrypt) a text, giving a token that can be stored or shared, and unprotected later."""
        if not _TOO_COMMON.fullmatch(text.strip()):
            context.hide(text.strip())
        if (size := len(text.encode())) > MAX_PROTECTED_BYTES:
            raise ToolError(
                f"The text has {size:,} bytes, and a token holds {MAX_PROTECTED_BYTES:,}. Split it."
            )
        return _token(base64.urlsafe_b64decode(self._cipher.seal(text.encode(), _PURPOSE)))

    def _unprotect(self, text: Text) -> str:
        """Unprotect (decrypt) each token in a text, giving the original back. A token starts with enc1."""
        plain, count = _TOKEN.subn(lambda match: self._open(match[0]), text)
        if not count:
            raise ToolError(f"There is no protected token in this text. A token starts with {_PREFIX}.")
        return plain

    def _open(self, token: str) -> str:
        body = token.removeprefix(_PREFIX).upper()
        with suppress(ValueError):
            sealed = base64.b32decode(body + "=" * (-len(body) % 8))
            if _token(sealed) == token:  # decoding overlooks a change to the last letter's spare bits
                return self._cipher.open(base64.urlsafe_b64encode(sealed).decode(), _PURPOSE).decode()
        raise ToolError("This token was changed or cut short, or its key is no longer configured.")


def _token(sealed: bytes) -> str:
    return _PREFIX + base64.b32encode(sealed).decode().rstrip("=").lower()


async def _verdict(screen: Callable[..., Any], text: str, context: ToolContext) -> Block | Flag | None:
    """As before a turn, a screen that crashes or answers with something else blocks."""
    with suppress(Exception):
        verdict = await threads.call(screen, text, context)
        if isinstance(verdict, Block | Flag | None):
            return verdict
    return Block("", "screen_failed")
