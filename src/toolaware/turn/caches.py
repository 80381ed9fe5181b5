"""What one turn leaves in memory for the next. Losing any of it costs only time."""

from dataclasses import dataclass, field
from typing import Any

from toolaware._support.lru import LRU


@dataclass(frozen=True)
class Caches:
    visible_tools: LRU[Any] = field(default_factory=lambda: LRU(64))  # by what a user is granted
    tool_specs: LRU[Any] = field(default_factory=lambda: LRU(2000))  # by tool
    results: LRU[LRU[Any]] = field(default_factory=lambda: LRU(1000))  # by user, for `cache_for`
