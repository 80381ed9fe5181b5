"""Plain data."""

from toolaware.dto.messages import Citation, Document, Message
from toolaware.dto.people import Agent, User
from toolaware.dto.phases import (
    ContextBundle,
    ErrorCode,
    ExecutionTrace,
    InputNeeded,
    OutcomeSummary,
    PlanStep,
    RouterDecision,
    ToolPlan,
    ToolPreview,
    ToolResult,
)
from toolaware.dto.records import AuditEvent, Conversation, StoredMessage, TurnSummary, UsageRow
from toolaware.dto.result import (
    Event,
    PendingStep,
    PhaseUsage,
    ScreenVerdict,
    Status,
    TurnError,
    TurnResult,
    Usage,
)

__all__ = [
    "Agent", "AuditEvent", "Citation", "ContextBundle", "Conversation", "Document", "ErrorCode", "Event",
    "ExecutionTrace", "InputNeeded", "Message", "OutcomeSummary", "PendingStep", "PhaseUsage", "PlanStep",
    "RouterDecision", "ScreenVerdict", "Status", "StoredMessage", "ToolPlan", "ToolPreview", "ToolResult",
    "TurnError", "TurnResult", "TurnSummary", "Usage", "UsageRow", "User",
]  # fmt: skip
