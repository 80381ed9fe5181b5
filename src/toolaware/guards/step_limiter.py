"""How many steps one turn may take."""

from dataclasses import dataclass

from toolaware.errors import ConfigError


@dataclass(frozen=True)
class StepLimiter:
    """Steps count in plan order through all rounds; those past `max_steps` do not run.

    If the limit would split a round's writes, none of them starts. The reply says which steps did not run.
    """

    max_steps: int = 10

    def __post_init__(self) -> None:
        if not isinstance(self.max_steps, int) or self.max_steps < 0:
            raise ConfigError(f"max_steps is {self.max_steps!r}. Pass a whole number, 0 or more.")

    def allows(self, number: int) -> bool:
        return number <= self.max_steps
