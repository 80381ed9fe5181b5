"""The DTOs that code makes where a phase fails, or is not worth a model call."""

from toolaware._support.json_values import normalise
from toolaware.dto import ContextBundle, ExecutionTrace, OutcomeSummary
from toolaware.guards.links import addresses
from toolaware.turn.turn import Turn


def plain_context(turn: Turn) -> ContextBundle:
    prefs = normalise(turn.agent.prefs)[0] if turn.agent else {}
    return ContextBundle(user_message=turn.message, agent_prefs=prefs, now=turn.now)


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
