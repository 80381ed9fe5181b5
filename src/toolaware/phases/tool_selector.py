"""Phase 3: which calls, with which arguments."""

from toolaware.dto import ContextBundle, RouterDecision, ToolPlan
from toolaware.llm.port import LLM
from toolaware.phases import prompt_values
from toolaware.turn.turn import Turn

MAX_NEEDS = 6


class LLMToolSelector:
    """Offers all the tools that fit. With `max_tools`, a slice of so many, or of two for each need if that is more."""

    def __init__(self, llm: str | LLM | None = None, max_tools: int | None = None) -> None:
        self.llm, self.max_tools = llm, max_tools

    async def select_tools(self, turn: Turn, context: ContextBundle, decision: RouterDecision) -> ToolPlan:
        if isinstance(turn.draft, ToolPlan) and not turn.plans:
            return turn.draft
        needs = decision.needs[:MAX_NEEDS]
        queries = [*needs, decision.high_level_goal, *prompt_values.own_words(turn)]
        count = None if self.max_tools is None else max(self.max_tools, 2 * len(needs))
        tools = await turn.choose_tools(queries, count)
        values, lookups = await prompt_values.for_planning(turn, context, tools)
        goal = (
            values["user_message"] if decision.high_level_goal == turn.message else decision.high_level_goal
        )
        values |= {"conversation_summary": context.conversation_summary, "goal": goal}
        return await turn.ask("tool_candidates", values, ToolPlan, tools=tools, lookups=lookups, llm=self.llm)

    async def wants_recovery(self, turn: Turn, context: ContextBundle) -> bool:
        """Whether to plan again unasked: a step failed in a way that can be mended, or its result is cut."""
        if not turn.can_ask("recovery", self.llm):
            return False
        limits, last = await turn.limits(), {step.id for step in turn.plans[-1].plan_steps}
        if turn.to_mend and limits.steps_left:
            return True
        return not limits.small_model and bool(last & (await prompt_values.shown(turn, context)).cut)
