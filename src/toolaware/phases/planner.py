"""One model as Router, ToolSelector and FinalComposer: a plain tool loop."""

from toolaware.dto import ContextBundle, RouterDecision, ToolPlan
from toolaware.phases.router import NO_TOOLS
from toolaware.phases.tool_selector import own_words
from toolaware.turn.turn import Turn


class Planner:
    """Each call makes a round of calls or streams the reply. `may_end` says if it may do that once a tool has run."""

    def __init__(self, may_reply: bool, may_end: bool) -> None:
        self._may_reply, self._may_end = may_reply, may_end

    async def decide(self, turn: Turn, context: ContextBundle) -> RouterDecision:
        if not await turn.tools():
            return RouterDecision(needs_tools=False, rationale=NO_TOOLS)
        if (plan := await self._ask(turn, own_words(turn))) is None:
            return RouterDecision(needs_tools=False, rationale="The model answered without tools.")
        turn.draft, goal = plan, context.user_message or turn.message
        return RouterDecision(needs_tools=True, rationale="The model planned calls.", high_level_goal=goal)

    async def select_tools(self, turn: Turn, context: ContextBundle, decision: RouterDecision) -> ToolPlan:
        if isinstance(turn.draft, ToolPlan) and not turn.plans:
            return turn.draft
        return await self._ask(turn, own_words(turn, decision)) or ToolPlan()

    async def _ask(self, turn: Turn, queries: list[str]) -> ToolPlan | None:
        tools = await turn.choose_tools(queries)
        may_reply = self._may_end if turn.plans else self._may_reply
        values = {"writes_reply": self._may_reply}
        return await turn.plan_or_reply("route_and_plan", values, tools, may_reply=may_reply)
