"""Phase 2: does this message need tools?"""

from toolaware.dto import ContextBundle, RouterDecision
from toolaware.llm.port import LLM
from toolaware.turn.turn import Turn

NO_TOOLS = "This user may call no tool."


class LLMRouter:
    """Asks a model whether tools are needed, unless the user may call none. `llm` fixes which model."""

    def __init__(self, llm: str | LLM | None = None) -> None:
        self.llm = llm

    async def decide(self, turn: Turn, context: ContextBundle) -> RouterDecision:
        if not await turn.tools():
            return RouterDecision(needs_tools=False, rationale=NO_TOOLS)
        values = {
            "tool_names": sorted(await turn.tools()) if (await turn.limits()).all_tools else [],
            "tools": [dict(tool) for tool in context.tool_registry_preview],
        }
        return await turn.ask("router_decision", values, RouterDecision, llm=self.llm)
