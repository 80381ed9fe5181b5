"""What the flow asks of each phase. The built-in ones are in `toolaware.phases`."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from toolaware.dto import ContextBundle, ExecutionTrace, OutcomeSummary, RouterDecision, ToolPlan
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
