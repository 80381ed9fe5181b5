"""Every sentence that code says to a user, in gettext catalogues, with any that the host replaces."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from toolaware.dto import TurnError
from toolaware.errors import ConfigError
from toolaware.inputs import Refusal

Overrides = str | os.PathLike[str] | Mapping[str, Any]

_FOLDER = Path(__file__).with_name("locales")
_NAME = re.compile(r"\{(\w+)\}")
_EVERY_LOCALE = "*"


@dataclass(frozen=True)
class Words:
    """The notices in one user's language. The first of `tables` that has a key wins."""

    tables: tuple[Mapping[str, str], ...]

    def __contains__(self, key: str) -> bool:
        return key in _shipped("en")

    def say(self, key: str, **values: object) -> str:
        """The values stay text, whatever braces they hold."""
        text = next((table[key] for table in self.tables if key in table), None)
        return _NAME.sub(
            lambda name: self._text(values[name[1]]), _shipped("en")[key] if text is None else text
        )

    def _text(self, value: object) -> str:
        return f"{value:,}".replace(",", self.say("number.group")) if type(value) is int else str(value)

    def failure(self, code: str, retry_after: float | None = None) -> TurnError:
        kind = "refusal" if code == "attachments_unsupported" else "failure"  # the provider refused, not we
        key = f"{kind}.{code}" if f"{kind}.{code}" in self else "failure.other"
        return TurnError(code=code, message=self.say(key), retry_after=retry_after)

    def refusal(self, refusal: Refusal) -> TurnError:
        text = (
            self.say(f"refusal.{refusal.code}", **refusal.values)
            if refusal.message is None
            else refusal.message
        )
        return TurnError(code=refusal.code, message=text, retry_after=refusal.retry_after)


class Notices:
    """What code says to users, with the changes from the pipeline's `notices=`. It is `pipeline.notices`.

    `overrides` is `{key: text}` for every locale, `{locale: {key: text}}` for one, both, or a folder of
    `LOCALE.po` files, whose empty and `fuzzy` entries are skipped. The keys are those of `notices/locales/en.po`.

    To add a language, copy that file into such a folder. Code will not know its words for yes and no, so have its
    `approval.how` quote "ok" and "no", or offer buttons.

    Tools' titles and labels, a screen's own reply, and text for developers are not translated.
    """

    def __init__(self, default_locale: str, overrides: Overrides | None = None) -> None:
        self._default = default_locale
        self._own: dict[str, dict[str, str]] = {}
        self.words = lru_cache(maxsize=64)(self._words)
        if not isinstance(overrides, Mapping | None):
            if not (files := sorted(Path(overrides).glob("*.[pP][oO]"))):
                raise ConfigError(
                    f"notices={str(overrides)!r} is no folder of LOCALE.po files. Pass one, or a dict."
                )
            overrides = {file.stem: _read(file) for file in files}
        for name, value in (overrides or {}).items():
            locale, texts = (
                (_tag(name), value) if isinstance(value, Mapping) else (_EVERY_LOCALE, {name: value})
            )
            self._own.setdefault(locale, {}).update({key: _checked(key, text) for key, text in texts.items()})

    def _words(self, locale: str | None) -> Words:
        """In this locale, else its language, else the default locale, else English."""
        wanted = [
            tag for name in (locale, self._default) if name for tag in (_tag(name), _tag(name).split("-")[0])
        ]
        tags = [tag for tag in dict.fromkeys([*wanted, "en"]) if tag in self._own or tag in _languages()]
        own = [self._own.get(tag, {}) for tag in tags if tag.split("-")[0] == tags[0].split("-")[0]]
        rest = (table for tag in tags for table in (self._own.get(tag, {}), _shipped(tag)))
        return Words((*own, self._own.get(_EVERY_LOCALE, {}), *rest))


def _tag(locale: str) -> str:
    """`pt_BR.UTF-8` and `pt-br` are one locale."""
    return re.split(r"[.@,;]", str(locale))[0].strip().replace("_", "-").lower()


@cache
def _languages() -> frozenset[str]:
    return frozenset(file.stem for file in _FOLDER.glob("*.po"))


@cache
def _shipped(language: str) -> dict[str, str]:
    return _read(_FOLDER / f"{language}.po") if language in _languages() else {}


def _read(path: Path) -> dict[str, str]:
    import polib

    try:
        entries = polib.pofile(path.read_text("utf-8-sig") + "\n")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"{path} cannot be read ({error}). Save it as a gettext catalogue in UTF-8."
        ) from None
    if not entries:
        raise ConfigError(f"{path} holds no message. Save it as a gettext catalogue in UTF-8, or remove it.")
    return {entry.msgid: entry.msgstr for entry in entries.translated_entries()}


def _checked(key: str, text: object) -> str:
    english = _shipped("en")
    if key not in english:
        close = difflib.get_close_matches(str(key), english, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The keys are in {_FOLDER / 'en.po'}."
        raise ConfigError(f"There is no notice {key!r}. {hint}")
    if not isinstance(text, str):
        raise ConfigError(f"The notice {key!r} is a {type(text).__name__}. Pass text.")
    if unknown := set(_NAME.findall(text)) - set(names := _NAME.findall(english[key])):
        raise ConfigError(
            f"The notice {key!r} is not given {sorted(unknown)}. It may use {names or 'no name'}."
        )
    return text
