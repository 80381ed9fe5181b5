"""What all turns of one pipeline share."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from toolaware._support.logs import log
from toolaware._support.lru import LRU
from toolaware._support.sealing import Sealer
from toolaware.audit import AuditLog, Tracer, describe
from toolaware.dto import TurnResult
from toolaware.dto.base import KeepSecrets, SecretFilter
from toolaware.errors import LOUD, StoreUnavailable
from toolaware.guards import PermissionGate, RateLimiter, Redactor, StepLimiter
from toolaware.guards.screens import Screen
from toolaware.prompts import Prompts
from toolaware.settings import Settings
from toolaware.store import Store, TurnRecord
from toolaware.tools.registry import ToolRegistry
from toolaware.turn.models import Models

STORE_SECONDS = 10.0


@dataclass
class Runtime:
    settings: Settings
    models: Models
    prompts: Prompts
    registry: ToolRegistry
    gate: PermissionGate | None
    step_limiter: StepLimiter
    rate_limiter: RateLimiter
    redactor: Redactor | None
    screens: Sequence[Screen]
    store: Store
    clock: Callable[[], datetime]
    tracer: Tracer | None
    thread_cleanup: Callable[[], object] | None
    visible_tools: LRU[Any] = field(default_factory=lambda: LRU(64))
    tool_specs: LRU[Any] = field(default_factory=lambda: LRU(2000))
    cached_results: LRU[LRU[Any]] = field(default_factory=lambda: LRU(1000))
    recent_results: LRU[tuple[TurnRecord, TurnResult]] = field(default_factory=lambda: LRU(256))
    next_sweep: float = 0.0
    setup: dict[str, Any] = field(default_factory=dict)  # for each turn's audit

    @cached_property
    def audit_log(self) -> AuditLog:
        return AuditLog(self.store, self.redact)

    @cached_property
    def sealer(self) -> Sealer:
        return Sealer(self.settings, bool(self.store.persistent))

    def redact(self, value: Any) -> Any:
        return self.redactor.redact(value) if self.redactor else value

    def secret_filter(self) -> SecretFilter:
        """For what comes back from the store, where the secrets that only its turn knew are already gone."""
        return SecretFilter(self.redactor.vault() if self.redactor else KeepSecrets())

    def time(self) -> float:
        return self.clock().timestamp()

    @asynccontextmanager
    async def storage(
        self, correlation_id: str | None = None, seconds: float | None = STORE_SECONDS
    ) -> AsyncIterator[Store]:
        """The store, for a bounded time. Whatever goes wrong is logged and raised as `StoreUnavailable`."""
        try:
            async with asyncio.timeout(seconds):
                yield self.store
        except LOUD:
            raise
        except Exception as error:
            log(
                logging.ERROR,
                "store_failed",
                correlation_id=correlation_id,
                error=self.redact(describe(error)),
            )
            raise StoreUnavailable(
                f"The store failed ({type(error).__name__}); the log has the cause. Try again."
            ) from None
