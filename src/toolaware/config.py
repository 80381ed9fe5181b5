"""What all turns of one pipeline share, and none changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property
from typing import Any

from toolaware.audit import Tracer
from toolaware.dto import Agent, User
from toolaware.guards import PermissionGate, RateLimiter, Redactor, StepLimiter
from toolaware.guards.screens import Screen
from toolaware.llm.port import LLM
from toolaware.models import Models
from toolaware.notices.catalogue import Notices
from toolaware.prompts import Prompts, PromptSet
from toolaware.settings import Settings
from toolaware.store import Store
from toolaware.tools.registry import ToolRegistry


@dataclass(frozen=True)
class Config:
    settings: Settings
    models: Models
    prompts: Prompts
    notices: Notices
    registry: ToolRegistry
    agents: Mapping[str, Agent]
    gate: PermissionGate | None
    step_limiter: StepLimiter
    rate_limiter: RateLimiter
    redactor: Redactor | None
    screens: Sequence[Screen]
    store: Store
    clock: Callable[[], datetime]
    tracer: Tracer | None
    deps_factory: Callable[[User], Any] | None
    thread_cleanup: Callable[[], object] | None
    prompt_sets: Mapping[str, PromptSet]  # by the name that a model's `prompt_set` gives
    date_values: Mapping[str, Callable[[str, date, list[str]], Any]]  # variables that a template may ask for

    @cached_property
    def max_rounds(self) -> int:
        """Unless it was set, so many that `max_steps` binds first: a look-up and a call for each step, and more."""
        if "max_rounds" in self.settings.model_fields_set:
            return self.settings.max_rounds
        return max(self.settings.max_rounds, 2 * self.step_limiter.max_steps + 4)

    def prompt_set(self, llm: LLM | None) -> PromptSet:
        return self.prompt_sets.get(getattr(llm, "prompt_set", None) or "", PromptSet())

    def redact(self, value: Any) -> Any:
        return self.redactor.redact(value) if self.redactor else value

    def time(self) -> float:
        return self.clock().timestamp()
