"""`mode="fast"`: the same turn with fewer model calls. It drops only the calls that the host left alone."""

from collections.abc import Set
from typing import Any

from toolaware.dto import ContextBundle, RouterDecision
from toolaware.phases import prompt_values
from toolaware.phases.context_broker import SummarizingBroker
from toolaware.phases.final_composer import RESULT_CHARS
from toolaware.phases.outcome_summarizer import LLMSummarizer
from toolaware.phases.router import NO_TOOLS
from toolaware.turn.turn import Turn


def fast_phases(own: Set[str]) -> dict[str, Any]:
    """The phases that differ from `full`. `own` names the phases and templates that the host changed."""
    phases: dict[str, Any] = {"broker": SummarizingBroker(wait=False)}
    if not own & {"router", "selector", "router_decision", "tool_candidates"}:
        phases["router"] = PlanningRouter(may_reply=not own & {"composer", "final_composer"})
    if "outcome_summary" not in own:
        phases["summarizer"] = LLMSummarizer(skip_under=RESULT_CHARS)
    return phases


class PlanningRouter:
    """One call that leaves the plan as `turn.draft`, or streams the reply."""

    def __init__(self, may_reply: bool, max_tools: int = 8) -> None:
        self._may_reply, self._max_tools = may_reply, max_tools

    async def decide(self, turn: Turn, context: ContextBundle) -> RouterDecision:
        if not await turn.tools():
            return RouterDecision(needs_tools=False, rationale=NO_TOOLS)
        message = context.user_message or turn.message
        tools = await prompt_values.shortlist(turn, prompt_values.own_words(turn), self._max_tools)
        values = {
            "user_message": message,
            **prompt_values.for_planning(turn),
            **prompt_values.chat(turn, context),
        }
        # In a fixed order, the same tools make the same prefix for the provider's cache.
        offered = sorted(tools, key=lambda tool: tool.name)
        if (
            plan := await turn.plan_or_reply("route_and_plan", values, offered, may_reply=self._may_reply)
        ) is None:
            return RouterDecision(needs_tools=False, rationale="The model answered without tools.")
        turn.draft = plan
        return RouterDecision(needs_tools=True, rationale="The model planned calls.", high_level_goal=message)
