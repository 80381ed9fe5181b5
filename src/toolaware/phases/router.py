"""Phase 2: does this message need tools?"""

from toolaware.dto import ContextBundle, RouterDecision
from toolaware.llm.port import LLM
from toolaware.phases import prompt_values
from toolaware.turn.turn import Turn

NO_TOOLS = "This user may call no tool."


class LLMRouter:
    def __init__(self, llm: str | LLM | None = None) -> None:
        self.llm = llm

    async def decide(self, turn: Turn, context: ContextBundle) -> RouterDecision:
        if not await turn.tools():
            return RouterDecision(needs_tools=False, rationale=NO_TOOLS)
        seen, all_tools = await prompt_values.shown(turn, context), (await turn.limits()).all_tools
        values = {
            "history": seen.history,
            "earlier": seen.earlier,
            "tool_names": sorted(await turn.tools()) if all_tools else [],
            "user_message": await prompt_values.user_message(turn, context),
            "conversation_summary": context.conversation_summary,
            "tools": [dict(tool) for tool in context.tool_registry_preview],
            "waiting": await prompt_values.waiting(turn),
        }
        return await turn.ask("router_decision", values, RouterDecision, llm=self.llm)
