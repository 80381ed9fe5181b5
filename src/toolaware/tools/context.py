"""What a running tool knows of its turn."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol

from toolaware.dto.attachments import Attachment
from toolaware.dto.people import Agent, User
from toolaware.dto.requests import UserAnswer


class Locker(Protocol):
    """One user's secrets for one source: encrypted, shared by all processes, and erased with the user."""

    async def get(self, name: str) -> str | None: ...

    async def swap(self, name: str, expected: str | None, value: str | None, ttl: float) -> bool:
        """Keep `value` for `ttl` seconds, only if `get` would give `expected`. `None` deletes."""


@dataclass(frozen=True)
class ToolContext:
    """What a running tool knows of its turn. A parameter of this type gets it, and is hidden from the model.

    Args:
        deps: What was passed to `run` or `resume`, or else what `deps_factory` gave.
        idempotency_key: The same each time that this step runs.
        attachments: Those of the user's message.
        answer: The user's, after the tool raised `NeedsUser`.
        lockers: For the library's own sources.
    """

    user: User = field(default_factory=lambda: User(""))
    agent: Agent | None = None
    deps: Any = field(default=None, repr=False)
    correlation_id: str = ""
    conversation_id: str | None = None
    idempotency_key: str = ""
    _on_progress: Callable[[str, float | None, float | None], None] | None = field(default=None, repr=False)
    _on_secret: Callable[[str], None] | None = field(default=None, repr=False)
    attachments: tuple[Attachment, ...] = ()  # those of the user's message
    _: KW_ONLY
    answer: UserAnswer | None = field(default=None, repr=False)
    is_approved: bool = False  # whether a person approved this very call
    lockers: Callable[[str], Locker] | None = field(default=None, repr=False, compare=False)

    def progress(self, message: str = "", done: float | None = None, total: float | None = None) -> None:
        """Send a `tool_progress` event. Works from any thread."""
        if self._on_progress:
            done, total = (
                n if isinstance(n, int | float) and math.isfinite(n) else None for n in (done, total)
            )
            self._on_progress(str(message), done, total)

    def hide(self, secret: str) -> None:
        """Treat this text as a secret for the rest of the turn, such as a token that a server might echo.

        It also leaves the turn's audit, feed and messages that are already stored. What a user or a model has been
        sent cannot be taken back, and another process that has cached such a message may still show it to a model.
        """
        if self._on_secret:
            self._on_secret(secret)
