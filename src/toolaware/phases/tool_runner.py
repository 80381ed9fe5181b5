"""Phase 4: run the plan."""

import asyncio
import time

from toolaware.dto import ExecutionTrace, ToolPlan
from toolaware.turn.turn import Turn


class ConcurrentToolRunner:
    """Starts every step at once. The turn holds each back until its sources and all earlier writes are done."""

    async def execute(self, turn: Turn, plan: ToolPlan) -> ExecutionTrace:
        started = time.monotonic()
        steps = await asyncio.gather(*map(turn.call_tool, await turn.step_ids(plan)))
        elapsed_ms = (time.monotonic() - started) * 1000
        return ExecutionTrace(correlation_id=turn.correlation_id, steps=steps, total_elapsed_ms=elapsed_ms)
