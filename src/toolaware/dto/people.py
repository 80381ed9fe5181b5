"""Who takes part in a turn."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from zoneinfo import ZoneInfo

from toolaware.errors import ConfigError


def names(value: Iterable[Any]) -> tuple[str, ...]:
    """A list of names, or of things that have one, such as tools. One bare string is one name."""
    found = (
        (value,)
        if isinstance(value, str)
        else tuple(v if isinstance(v, str) else getattr(v, "name", v) for v in value)
    )
    if not all(isinstance(name, str) for name in found):
        raise ConfigError(f"{value!r} is not a list of names. Pass text, such as ['mail.*'] or ['admin'].")
    return found


@dataclass(frozen=True)
class User:
    """The person whose turn it is. The empty id stands for a turn with no user.

    `tier` picks their rates in a `RateLimiter`, and `timezone` is an IANA name. `locale` is the language of
    code's own words to them: `pt-BR`, `pt_BR.UTF-8`, or an `Accept-Language` header, of which the first language
    counts.
    """

    id: str
    roles: Sequence[str] = ()
    tier: str | None = None
    timezone: str | None = None
    locale: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", "" if self.id is None else str(self.id))
        object.__setattr__(self, "roles", names(self.roles))
        if not isinstance(self.locale, str | None):
            raise ConfigError(f"locale is {self.locale!r}. Pass a language tag such as 'de' or 'pt-BR'.")
        if self.timezone is not None:
            try:
                ZoneInfo(self.timezone)
            except (KeyError, ValueError, OSError):
                raise ConfigError(
                    f"Unknown time zone {self.timezone!r}. Use an IANA name such as 'Europe/Paris'."
                ) from None


@dataclass(frozen=True)
class Agent:
    """A persona. `tools` holds globs that narrow what the user may call; `llm` is a spec or an LLM object."""

    id: str
    instructions: str = ""
    llm: Any = None
    prefs: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[str] | None = None
    active: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", str(self.id))
        if self.tools is not None:
            object.__setattr__(self, "tools", names(self.tools))
