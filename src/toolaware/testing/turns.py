"""A `turn` for testing one phase alone."""

from typing import Any, cast

from toolaware.dto import ToolPlan, ToolResult
from toolaware.guards import PermissionGate
from toolaware.pipeline import ToolAwarePipeline
from toolaware.service.request import Request, TurnOptions
from toolaware.turn.transcript import open_results
from toolaware.turn.turn import Turn


class LoneTurn(Turn):
    """With no pipeline around it, it accepts the plan that the built-in runner or the test gives it."""

    _asked: ToolPlan | None = None

    async def accept(self, plan: ToolPlan) -> ToolPlan:
        """Make a plan's steps callable, as the pipeline does after the selector, and return it with its ids."""
        self._asked = None
        self._journal.end_round(open_results(self._journal), [])
        return await self._parts.steps.accept(ToolPlan.model_validate(plan))

    async def ask(self, *args: Any, **kwargs: Any) -> Any:
        answer = await super().ask(*args, **kwargs)
        if isinstance(answer, ToolPlan):
            self._asked = answer
        return answer

    async def plan_or_reply(self, *args: Any, **kwargs: Any) -> ToolPlan | None:
        self._asked = await super().plan_or_reply(*args, **kwargs)
        return self._asked

    async def call_tool(self, step_id: str) -> ToolResult:
        if self._asked:
            await self.accept(self._asked)
        return await super().call_tool(step_id)

    async def step_ids(self, plan: ToolPlan) -> list[str]:
        return await super().step_ids(plan if plan in self._journal.plans else await self.accept(plan))


def make_turn(message: str = "Hello", **keywords: Any) -> LoneTurn:
    """A `turn` with which to call one phase alone.

    It takes every keyword of `ToolAwarePipeline` and of `run`, and allows all tools unless `permissions` is
    given. `await turn.accept(plan)` numbers a plan's steps and makes them callable, as the pipeline does after
    the selector.
    """
    options = {
        name: keywords.pop(name) for name in TurnOptions.__optional_keys__ - {"llm"} if name in keywords
    }
    pipeline = ToolAwarePipeline(**{"permissions": PermissionGate(allow=["*"]), **keywords})
    turns = pipeline.turn_service()
    return LoneTurn(turns.new(Request(turns.config, message, cast(TurnOptions, options))).parts)
