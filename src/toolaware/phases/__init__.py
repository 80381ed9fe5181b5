"""The six phases: a one-method Protocol and a built-in class for each."""

from toolaware.phases.context_broker import ContextBroker, SummarizingBroker
from toolaware.phases.final_composer import FinalComposer, LLMComposer
from toolaware.phases.outcome_summarizer import LLMSummarizer, OutcomeSummarizer
from toolaware.phases.router import LLMRouter, Router
from toolaware.phases.tool_runner import ConcurrentToolRunner, ToolRunner
from toolaware.phases.tool_selector import LLMToolSelector, ToolSelector
from toolaware.turn.turn import Turn

__all__ = [
    "ConcurrentToolRunner", "ContextBroker", "FinalComposer", "LLMComposer", "LLMRouter", "LLMSummarizer",
    "LLMToolSelector", "OutcomeSummarizer", "Router", "SummarizingBroker", "ToolRunner", "ToolSelector", "Turn",
]  # fmt: skip
