"""Phase 2: does this message need tools?"""

from typing import Protocol

from toolaware.dto import ContextBundle, RouterDecision
from toolaware.llm.port import LLM
from toolaware.phases import material
from toolaware.turn.turn import Turn

NO_TOOLS = "This user may call no tool."


class Router(Protocol):
    async def decide(self, turn: Turn, context: ContextBundle) -> RouterDecision: ...


class LLMRouter:
    def __init__(self, llm: str | LLM | None = None) -> None:
        self._llm = llm

    async def decide(self, turn: Turn, context: ContextBundle) -> RouterDecision:
        if not await turn.tools():
            return RouterDecision(needs_tools=False, rationale=NO_TOOLS)
        values = {
            "user_message": context.user_message or turn.message,
            "conversation_summary": context.conversation_summary,
            "tools": [dict(tool) for tool in context.tool_registry_preview],
            "waiting": material.waiting(turn),
        }
        return await turn.ask("router_decision", values, RouterDecision, llm=self._llm)


class PlanningRouter:
    """The Router of `mode="fast"`: one call that leaves the plan, or the streamed reply, as `turn.draft`."""

    def __init__(self, may_reply: bool, max_tools: int = 8) -> None:
        self._may_reply, self._max_tools = may_reply, max_tools

    async def decide(self, turn: Turn, context: ContextBundle) -> RouterDecision:
        if not await turn.tools():
            return RouterDecision(needs_tools=False, rationale=NO_TOOLS)
        message = context.user_message or turn.message
        tools = await material.shortlist(turn, material.own_words(turn), self._max_tools)
        values = {"user_message": message, **material.for_planning(turn), **material.chat(turn, context)}
        # In a fixed order, the same tools make the same prefix for the provider's cache.
        turn.draft = await turn._plan_or_reply(values, sorted(tools, key=lambda t: t.name), self._may_reply)
        if turn.draft is None or isinstance(turn.draft, str):
            return RouterDecision(needs_tools=False, rationale="The model answered without tools.")
        return RouterDecision(needs_tools=True, rationale="The model planned calls.", high_level_goal=message)
