"""A small model plans once, unless it asks for another round or a call can be corrected.

Asked again after its results, it repeats its calls or makes up others.
"""

from toolaware.dto import ContextBundle, RouterDecision, ToolPlan
from toolaware.llm.port import ASK_USER, REPLAN
from toolaware.phases import LLMToolSelector, ToolSelector, Turn
from toolaware.prompts import PromptSet

PROMPT_SET = PromptSet(templates="small", max_tools=8, own_tools=(ASK_USER, REPLAN))


class FewRounds:
    """Leaves every round of any other model, and the first of a small one, to `selector`."""

    def __init__(self, selector: ToolSelector) -> None:
        self._selector = selector
        self._later = selector if isinstance(selector, LLMToolSelector) else LLMToolSelector()

    async def select_tools(self, turn: Turn, context: ContextBundle, decision: RouterDecision) -> ToolPlan:
        if (await turn.limits()).prompt_set != PROMPT_SET:
            return await self._selector.select_tools(turn, context, decision)
        if not turn.plans:
            return _or_no_tool(await self._selector.select_tools(turn, context, decision), turn)
        last = turn.plans[-1]
        steps = {step.id for step in last.plan_steps}
        if last.replan or any(item.correctable and item.step_id in steps for item in turn.rounds):
            return await self._later.select_tools(turn, context, decision)
        return ToolPlan()


def _or_no_tool(plan: ToolPlan, turn: Turn) -> ToolPlan:
    """With no call and no earlier result, a small model would make the answer up."""
    is_known = any(result.success for message in turn.history for result in message.results)
    return ToolPlan(no_tool=True) if plan == ToolPlan() and not is_known else plan
