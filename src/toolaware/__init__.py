"""One guarded, auditable, tool-using chat turn inside your own backend."""

from toolaware.dto import (
    Agent,
    Attachment,
    AuditEvent,
    Citation,
    ContextBundle,
    Document,
    Event,
    ExecutionTrace,
    Message,
    OutcomeSummary,
    PlanStep,
    RouterDecision,
    ToolPlan,
    ToolResult,
    TurnResult,
    User,
)
from toolaware.errors import (
    ConfigError,
    EngineUnavailable,
    StoreUnavailable,
    ToolError,
    UnknownConversation,
    UnknownTurn,
)
from toolaware.pipeline import ToolAwarePipeline
from toolaware.settings import Settings
from toolaware.tools import Tool, ToolContext, ToolRegistry, tool
from toolaware.tools.untrusted import Untrusted

__version__ = "0.2.0"

__all__ = [
    "Agent", "Attachment",
    "AuditEvent", "Citation", "ConfigError", "ContextBundle", "Document", "EngineUnavailable", "Event",
    "ExecutionTrace", "Message", "OutcomeSummary", "PlanStep", "RouterDecision", "Settings", "StoreUnavailable",
    "Tool", "ToolAwarePipeline", "ToolContext", "ToolError", "ToolPlan", "ToolRegistry", "ToolResult",
    "TurnResult", "UnknownConversation", "UnknownTurn", "Untrusted", "User", "tool",
]  # fmt: skip
