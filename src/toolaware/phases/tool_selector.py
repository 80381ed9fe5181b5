"""Phase 3: which calls, with which arguments."""

from toolaware.dto import ContextBundle, RouterDecision, ToolPlan
from toolaware.llm.port import LLM
from toolaware.phases import prompt_values
from toolaware.turn.turn import Turn

MAX_NEEDS = 6
RESULT_CHARS = 8_000


class LLMToolSelector:
    """Offers a slice of the registry: `max_tools`, or two for each need if that is more."""

    def __init__(self, llm: str | LLM | None = None, max_tools: int = 8) -> None:
        self.llm, self._max_tools = llm, max_tools

    async def select_tools(self, turn: Turn, context: ContextBundle, decision: RouterDecision) -> ToolPlan:
        done = turn.trace.steps
        if isinstance(turn.draft, ToolPlan) and not done:
            return turn.draft
        needs = decision.needs[:MAX_NEEDS]
        queries = [*needs, decision.high_level_goal, *prompt_values.own_words(turn)]
        tools = await prompt_values.shortlist(turn, queries, max(self._max_tools, 2 * len(needs)))
        values = {
            "user_message": context.user_message or turn.message,
            "conversation_summary": context.conversation_summary,
            "goal": decision.high_level_goal,
            "results": prompt_values.results(done, RESULT_CHARS),
            "first_step": f"s{len(done) + 1}",
            **prompt_values.for_planning(turn),
        }
        # In a fixed order, the same tools make the same prefix for the provider's cache.
        offered = sorted(tools, key=lambda tool: tool.name)
        return await turn.ask("tool_candidates", values, ToolPlan, tools=offered, llm=self.llm)
