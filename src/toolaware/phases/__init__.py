"""The six phases: a one-method Protocol and a built-in class for each."""

from toolaware.phases.context_broker import SummarizingBroker
from toolaware.phases.final_composer import LLMComposer
from toolaware.phases.outcome_summarizer import LLMSummarizer
from toolaware.phases.router import LLMRouter
from toolaware.phases.tool_runner import ConcurrentToolRunner
from toolaware.phases.tool_selector import LLMToolSelector
from toolaware.small.record_composer import RecordComposer
from toolaware.turn.phases import (
    ContextBroker,
    FinalComposer,
    OutcomeSummarizer,
    Router,
    ToolRunner,
    ToolSelector,
)
from toolaware.turn.turn import Turn

__all__ = [
    "ConcurrentToolRunner", "ContextBroker", "FinalComposer", "LLMComposer", "LLMRouter", "LLMSummarizer",
    "LLMToolSelector", "OutcomeSummarizer", "RecordComposer", "Router", "SummarizingBroker", "ToolRunner",
    "ToolSelector", "Turn",
]  # fmt: skip
