"""What one turn leaves in memory for the next. Losing any of it costs only time."""

import sys
from typing import Any

from toolaware._support.lru import LRU, MB, weigh

_BYTES_PER_SCHEMA_CHAR = 8  # as text, and as the objects that it is read into


class Caches:
    def __init__(self) -> None:
        # By what a user is granted: all tools and theirs. The tools themselves belong to the registry.
        self.visible_tools: LRU[Any] = LRU(
            64, 32 * MB, lambda access, tables: weigh(access) + sum(map(sys.getsizeof, tables))
        )
        self.tool_specs: LRU[Any] = LRU(2000, 32 * MB, lambda _, spec: spec.size * _BYTES_PER_SCHEMA_CHAR)
        self.results: LRU[LRU[Any]] = LRU(1000, 32 * MB, lambda _, own: own.bytes)  # by user, for `cache_for`
        self.warned: LRU[bool] = LRU(1000)
