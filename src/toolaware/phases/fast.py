"""`mode="fast"`: the same turn with fewer model calls. It drops only the calls that the host left alone."""

import sys
from collections.abc import Mapping, Set
from typing import Any

from toolaware.dto import ContextBundle, RouterDecision, ToolPlan
from toolaware.phases import prompt_values
from toolaware.phases.context_broker import SummarizingBroker
from toolaware.phases.outcome_summarizer import LLMSummarizer
from toolaware.phases.router import NO_TOOLS
from toolaware.phases.tool_selector import LLMToolSelector
from toolaware.turn.turn import Turn


def fast_phases(own: Set[str], given: Mapping[str, Any], always_compose: bool) -> dict[str, Any]:
    """The phases that differ from `full`. `own` names the phases and templates that the host changed."""
    phases: dict[str, Any] = {"broker": SummarizingBroker(wait=False), **given}
    if not own & {"summarizer", "outcome_summary"} and not getattr(given.get("summarizer"), "skip_under", 0):
        phases["summarizer"] = LLMSummarizer(skip_under=sys.maxsize)
    if not own & {"router", "selector", "router_decision", "tool_candidates"}:
        may_reply = not (always_compose or "composer" in own)
        # Once a tool has run, whatever the host changed about summing up and replying must be heard.
        may_end = may_reply and not {*own, *given} & {
            "summarizer",
            "outcome_summary",
            "composer",
            "final_composer",
        }
        planner = OneCallPlanner(may_reply, may_end, getattr(given.get("selector"), "max_tools", None))
        phases |= {"router": planner, "selector": planner}
    return phases


class OneCallPlanner:
    """Router and selector. Each call plans or streams the reply, from one prompt that grows with the results."""

    def __init__(self, may_reply: bool, may_end: bool = False, max_tools: int | None = None) -> None:
        self._may_reply, self._may_end, self._max_tools = may_reply, may_end, max_tools
        self._selector = LLMToolSelector(max_tools=max_tools)

    async def decide(self, turn: Turn, context: ContextBundle) -> RouterDecision:
        if not await turn.tools():
            return RouterDecision(needs_tools=False, rationale=NO_TOOLS)
        if (plan := await self._plan(turn, context, self._may_reply)) is None:
            return RouterDecision(needs_tools=False, rationale="The model answered without tools.")
        turn.draft, goal = plan, context.user_message or turn.message
        return RouterDecision(needs_tools=True, rationale="The model planned calls.", high_level_goal=goal)

    async def select_tools(self, turn: Turn, context: ContextBundle, decision: RouterDecision) -> ToolPlan:
        if turn.plans and turn.prompt_uses("route_and_plan", "results"):
            may_end = self._may_end and not (await turn.limits()).small_model  # code may set the results out
            return await self._plan(turn, context, may_end) or ToolPlan()
        return await self._selector.select_tools(turn, context, decision)

    async def wants_recovery(self, turn: Turn, context: ContextBundle) -> bool:
        return await self._selector.wants_recovery(turn, context)

    async def _plan(self, turn: Turn, context: ContextBundle, may_reply: bool) -> ToolPlan | None:
        tools = await turn.choose_tools(prompt_values.own_words(turn), self._max_tools)
        values, lookups = await prompt_values.for_planning(turn, context, tools)
        values["conversation_summary"] = values["earlier"]
        return await turn.plan_or_reply("route_and_plan", values, tools, lookups=lookups, may_reply=may_reply)
