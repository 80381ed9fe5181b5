"""What all turns of one pipeline share, and none changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from toolaware.audit import Tracer
from toolaware.dto import Agent, User
from toolaware.guards import PermissionGate, RateLimiter, Redactor, StepLimiter
from toolaware.guards.screens import Screen
from toolaware.models import Models
from toolaware.notices.catalogue import Notices
from toolaware.prompts import Prompts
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

    def redact(self, value: Any) -> Any:
        return self.redactor.redact(value) if self.redactor else value

    def time(self) -> float:
        return self.clock().timestamp()
