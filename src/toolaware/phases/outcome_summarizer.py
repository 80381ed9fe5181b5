"""Phase 5: what the results come to."""

from toolaware.dto import ContextBundle, ExecutionTrace, OutcomeSummary
from toolaware.llm.port import LLM
from toolaware.phases import prompt_values
from toolaware.turn.fallbacks import summary_by_code, with_seen_links
from toolaware.turn.turn import Turn


class LLMSummarizer:
    """Shows a model `max_chars` of the results. Up to `skip_under` characters, code makes the summary instead."""

    def __init__(self, llm: str | LLM | None = None, max_chars: int = 16_000, skip_under: int = 0) -> None:
        self.llm, self._max_chars, self.skip_under = llm, max_chars, skip_under

    async def summarize(self, turn: Turn, context: ContextBundle, trace: ExecutionTrace) -> OutcomeSummary:
        if self.skip_under and sum(len(prompt_values.result_text(s)) for s in trace.steps) <= self.skip_under:
            return summary_by_code(trace)
        values = {
            "user_message": context.user_message or turn.message,
            "results": prompt_values.results(trace.steps, self._max_chars),
        }
        return with_seen_links(await turn.ask("outcome_summary", values, OutcomeSummary, llm=self.llm), trace)
