"""Phase 5: what the results come to."""

import sys
from collections.abc import Awaitable, Callable

from toolaware.dto import ContextBundle, ExecutionTrace, OutcomeSummary
from toolaware.llm.port import LLM
from toolaware.turn import template_values
from toolaware.turn.budget import result_text
from toolaware.turn.phases import summary_by_code, with_seen_links
from toolaware.turn.turn import Turn


class LLMSummarizer:
    """Shows a model the results, or `max_chars` of them.

    Up to `skip_under` characters, or where `await skip_if(turn)`, code makes the summary instead.
    """

    def __init__(
        self,
        llm: str | LLM | None = None,
        max_chars: int | None = None,
        skip_under: int = 0,
        *,
        skip_if: Callable[[Turn], Awaitable[bool]] | None = None,
    ) -> None:
        self.llm, self.max_chars, self.skip_under = llm, max_chars, skip_under
        self.skip_if = skip_if

    async def summarize(self, turn: Turn, context: ContextBundle, trace: ExecutionTrace) -> OutcomeSummary:
        sizes = (len(result_text(step)) for step in trace.steps)
        if self.skip_under == sys.maxsize or (self.skip_under and sum(sizes) <= self.skip_under):
            return summary_by_code(trace)
        if self.skip_if and await self.skip_if(turn):
            return summary_by_code(trace)
        values = {
            "results": await template_values.fitted(
                trace.steps, self.max_chars or (await turn.limits()).room
            ),
        }
        return with_seen_links(await turn.ask("outcome_summary", values, OutcomeSummary, llm=self.llm), trace)
