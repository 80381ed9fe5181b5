"""What the flow asks of each phase. The built-in ones are in `toolaware.phases`."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard

from toolaware.dto import ContextBundle, ExecutionTrace, OutcomeSummary, RouterDecision, ToolPlan
from toolaware.turn.turn import Turn


class ContextBroker(Protocol):
    async def assemble(self, turn: Turn) -> ContextBundle: ...


class Router(Protocol):
    async def decide(self, turn: Turn, context: ContextBundle) -> RouterDecision: ...


class ToolSelector(Protocol):
    async def select_tools(
        self, turn: Turn, context: ContextBundle, decision: RouterDecision
    ) -> ToolPlan: ...


class Recovers(Protocol):
    """A selector with this method is asked after each round whose plan wants no other, and may have one unasked."""

    async def wants_recovery(self, turn: Turn, context: ContextBundle) -> bool: ...


def recovers(selector: object) -> TypeGuard[Recovers]:
    return hasattr(selector, "wants_recovery")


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
    swapped: Mapping[str, Any]  # those that the host passed
    setup: Mapping[str, Any]  # how the pipeline differs from a default one, for the audit
