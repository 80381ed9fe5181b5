"""What runs a submitted turn."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol

Advance = Callable[[], Coroutine[Any, Any, object]]
"""Runs a submitted turn in this process, until it pauses or ends."""


class Engine(Protocol):
    """Runs submitted turns."""

    durable: bool
    """Whether it calls `pipeline.advance(correlation_id)` again, somewhere, until that returns."""
    patience: float
    """For how many seconds past its lease a turn may wait for that, before it ends `failed`."""

    async def start(self, correlation_id: str, stretch: int, advance: Advance) -> None:
        """Have a stored turn advanced, or raise `EngineUnavailable`.

        `stretch` counts the turn's resumes; starting the same one twice starts it once. `advance` does the work
        in this process, with what cannot be stored; a durable engine ignores it.
        """

    async def aclose(self) -> None: ...
