"""What the flow asks of each phase, and what code gives where one fails. `toolaware.phases` has the defaults."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from toolaware._support.json_values import normalise
from toolaware.dto import ContextBundle, ExecutionTrace, OutcomeSummary, RouterDecision, ToolPlan
from toolaware.guards.links import addresses
from toolaware.llm.port import LLM
from toolaware.turn.turn import Turn


class ContextBroker(Protocol):
    async def assemble(self, turn: Turn) -> ContextBundle: ...


class Router(Protocol):
    async def decide(self, turn: Turn, context: ContextBundle) -> RouterDecision: ...


class ToolSelector(Protocol):
    async def select_tools(
        self, turn: Turn, context: ContextBundle, decision: RouterDecision
    ) -> ToolPlan: ...


class ToolRunner(Protocol):
    async def execute(self, turn: Turn, plan: ToolPlan) -> ExecutionTrace: ...


class OutcomeSummarizer(Protocol):
    async def summarize(
        self, turn: Turn, context: ContextBundle, trace: ExecutionTrace
    ) -> OutcomeSummary: ...


class FinalComposer(Protocol):
    def compose(
        self, turn: Turn, context: ContextBundle, summary: OutcomeSummary | None
    ) -> AsyncIterator[str]: ...


@dataclass(frozen=True)
class Phases:
    broker: ContextBroker
    router: Router
    selector: ToolSelector
    runner: ToolRunner
    summarizer: OutcomeSummarizer
    composer: FinalComposer
    selector_model: str | LLM | None  # the built-in selector's, where it has its own
    swapped: Mapping[str, Any]  # those that the host passed
    setup: Mapping[str, Any]  # how the pipeline differs from a default one, for the audit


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
