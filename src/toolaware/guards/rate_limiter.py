"""How often a user may start turns and call tools."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from toolaware.dto import Agent, User
from toolaware.errors import ConfigError
from toolaware.guards.globs import matcher
from toolaware.guards.windows import MemoryWindows, RedisWindows

if TYPE_CHECKING:
    from limits import RateLimitItem

# A backstop against a client in a loop, far above any person's pace. Quotas are the host's to set.
DEFAULT_RATE = "1200/minute"
_DEFAULT: Any = object()

Rates = tuple["RateLimitItem", ...]


@dataclass(frozen=True)
class _Limits:
    turns: Rates | None
    tools: Mapping[str, Rates]


class RateLimiter:
    """Limits how often a user may start turns and call tools. A refusal carries `retry_after`.

    A rate is a moving window, such as `"30/minute"` or `"5/second; 100/hour"`, and `None` means no limit. The
    default of 1,200 a minute only stops a client in a loop, and does not apply to turns with no user.

    Args:
        tools: `{glob: rate}`, counted for each user and tool.
        turns: A rate, counted for each user.
        tiers: By a user's `tier`: a rate for turns, `{glob: rate}` for tools, or
            `{"turns": rate, "tools": {...}}`. They replace the general rates for turns and for the same globs.
        agents: The same by an agent's id. These hold as well as the others.
        storage: `"redis://…"` shares exact counts between processes. While Redis is down, each process logs
            `rate_limit_storage_failed`, counts by itself from zero, and tries again every 5 s. The calls that
            first meet the failure wait up to 2 s.
    """

    def __init__(
        self,
        tools: Mapping[str, str | None] | None = _DEFAULT,
        turns: str | None = _DEFAULT,
        tiers: Mapping[str, Any] | None = None,
        agents: Mapping[Any, Any] | None = None,
        storage: str = "memory://",
    ) -> None:
        given = {key: value for key, value in (("turns", turns), ("tools", tools)) if value is not _DEFAULT}
        self._general = _limits({"turns": DEFAULT_RATE, "tools": {"*": DEFAULT_RATE}, **given})
        # Turns with no user share one count, so a backstop there would throttle the whole service.
        self._anonymous = _limits(given)
        self._tiers = {tier: _limits(value) for tier, value in (tiers or {}).items()}
        self._agents = {str(agent): _limits(value) for agent, value in (agents or {}).items()}
        self._windows = MemoryWindows() if storage == "memory://" else RedisWindows(storage)

    async def admit(self, user: User, agent: Agent | None, tool: str | None = None) -> float | None:
        """Count one turn, or one call of `tool`. If a limit refuses it, return the seconds to wait instead."""
        limits = self._general if user.id else self._anonymous
        if tier := self._tiers.get(user.tier or ""):
            limits = _Limits(
                limits.turns if tier.turns is None else tier.turns, {**limits.tools, **tier.tools}
            )
        scopes = [("", limits)]
        if agent and agent.id in self._agents:
            scopes.append((agent.id, self._agents[agent.id]))
        windows = {
            (rate, repr((user.id, scope, tool))): None
            for scope, limits in scopes
            for rates in (
                [limits.turns or ()]
                if tool is None
                else [r for g, r in limits.tools.items() if matcher((g,))(tool)]
            )
            for rate in rates
        }
        return await self._windows.take(list(windows)) if windows else None


def _limits(value: Any) -> _Limits:
    if not isinstance(value, Mapping):
        value = {"turns": value}
    elif not value.keys() <= {"turns", "tools"}:
        value = {"tools": value}
    tools = value.get("tools") or {}
    if not isinstance(tools, Mapping):
        raise ConfigError(f'tools={tools!r} names no tool. Write it as {{"*": "30/minute"}}.')
    return _Limits(
        _rates(value["turns"]) if "turns" in value else None, {glob: _rates(r) for glob, r in tools.items()}
    )


def _rates(text: str | None) -> Rates:
    from limits import parse_many

    try:
        return () if text is None else tuple(parse_many(text))
    except ValueError:
        raise ConfigError(f"{text!r} is not a rate. Write it as '30/minute' or '100/hour'.") from None
