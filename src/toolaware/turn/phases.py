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
    """Phase 1, the pipeline's `broker`. If it fails, models get the messages with no summary."""

    async def assemble(self, turn: Turn) -> ContextBundle:
        """What models should know of the conversation so far."""


class Router(Protocol):
    """Phase 2, the pipeline's `router`. If it fails, the turn uses no tools."""

    async def decide(self, turn: Turn, context: ContextBundle) -> RouterDecision:
        """Whether the message needs tools."""


class ToolSelector(Protocol):
    """Phase 3, the pipeline's `selector`. If it fails, the plan is empty."""

    async def select_tools(self, turn: Turn, context: ContextBundle, decision: RouterDecision) -> ToolPlan:
        """The next calls. It is asked again if the plan has `replan`, or holds calls from the built-in selector."""


class ToolRunner(Protocol):
    """Phase 4, the pipeline's `runner`. If it fails, the remaining steps are `not_run`."""

    async def execute(self, turn: Turn, plan: ToolPlan) -> ExecutionTrace:
        """Run steps with `turn.call_tool`. The turn goes by its own record of them, not by what this returns."""


class OutcomeSummarizer(Protocol):
    """Phase 5, the pipeline's `summarizer`. If it fails, code counts the results instead."""

    async def summarize(self, turn: Turn, context: ContextBundle, trace: ExecutionTrace) -> OutcomeSummary:
        """What the results come to. It is not called if no tool ran."""


class FinalComposer(Protocol):
    """Phase 6, the pipeline's `composer`. If it fails, the turn is `failed`."""

    def compose(
        self, turn: Turn, context: ContextBundle, summary: OutcomeSummary | None
    ) -> AsyncIterator[str]:
        """Yield the reply in pieces. It is not called if the reply is only a question or a request for approval."""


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
