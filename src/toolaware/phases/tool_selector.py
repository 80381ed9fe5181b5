"""Phase 3: which calls, with which arguments."""

from toolaware.dto import ContextBundle, RouterDecision, ToolPlan
from toolaware.llm.port import LLM
from toolaware.turn.turn import Turn

MAX_NEEDS = 6


class LLMToolSelector:
    """Is asked after each round, until it makes no call. Another call writes the reply.

    It offers all the tools that fit. With `max_tools`, a slice of so many, or of two for each need if that is more.

    The model is told to answer only "Done." at the end. If it writes 600 characters of prose instead, it is
    stopped and reminded once; after a second time it counts as done.
    """

    def __init__(self, llm: str | LLM | None = None, max_tools: int | None = None) -> None:
        self.llm, self.max_tools = llm, max_tools

    async def select_tools(self, turn: Turn, context: ContextBundle, decision: RouterDecision) -> ToolPlan:
        if isinstance(turn.draft, ToolPlan) and not turn.plans:
            return turn.draft
        count = self.max_tools and max(self.max_tools, 2 * len(decision.needs[:MAX_NEEDS]))
        tools = await turn.choose_tools(own_words(turn, decision), count)
        plan = await turn.plan_or_reply("tool_candidates", {}, tools, may_reply=False, llm=self.llm)
        return plan or ToolPlan()


def own_words(turn: Turn, decision: RouterDecision | None = None) -> list[str]:
    """What to search tools for: the Router's reading, the message, and the one before it that it may follow up."""
    read = [*decision.needs[:MAX_NEEDS], decision.high_level_goal] if decision else []
    asked = [message.content for message in turn.history if message.role == "user"]
    return [*read, turn.message, *asked[-1:]]
