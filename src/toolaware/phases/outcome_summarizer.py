"""Phase 5: what the results come to."""

from typing import Protocol

from toolaware.dto import ContextBundle, ExecutionTrace, OutcomeSummary
from toolaware.guards.links import addresses
from toolaware.llm.port import LLM
from toolaware.phases import material
from toolaware.turn.turn import Turn


class OutcomeSummarizer(Protocol):
    async def summarize(
        self, turn: Turn, context: ContextBundle, trace: ExecutionTrace
    ) -> OutcomeSummary: ...


class LLMSummarizer:
    """Shows a model `max_chars` of the results. Up to `skip_under` characters, code makes the summary instead."""

    def __init__(self, llm: str | LLM | None = None, max_chars: int = 16_000, skip_under: int = 0) -> None:
        self._llm, self._max_chars, self._skip_under = llm, max_chars, skip_under

    async def summarize(self, turn: Turn, context: ContextBundle, trace: ExecutionTrace) -> OutcomeSummary:
        if self._skip_under and sum(len(material.result_text(s)) for s in trace.steps) <= self._skip_under:
            return summary_by_code(trace)
        values = {
            "user_message": context.user_message or turn.message,
            "results": material.results(trace.steps, self._max_chars),
        }
        return with_seen_links(
            await turn.ask("outcome_summary", values, OutcomeSummary, llm=self._llm), trace
        )


def summary_by_code(trace: ExecutionTrace) -> OutcomeSummary:
    """It only counts: the composer reads the results themselves."""
    worked = sum(step.success for step in trace.steps)
    return OutcomeSummary(
        short_summary=f"{worked} of {len(trace.steps)} tool calls succeeded.",
        key_facts=[f"{step.tool_id}: {step.error_code}" for step in trace.steps if not step.success],
        confidence=worked / max(len(trace.steps), 1),
    )


def with_seen_links(summary: OutcomeSummary, trace: ExecutionTrace) -> OutcomeSummary:
    if not summary.links:
        return summary
    seen = addresses([step.result for step in trace.steps])
    return summary.model_copy(update={"links": [link for link in summary.links if link in seen]})
