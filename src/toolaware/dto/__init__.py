"""Plain data."""

from toolaware.dto.attachments import Attachment
from toolaware.dto.documents import Citation, Document
from toolaware.dto.messages import Message
from toolaware.dto.people import Agent, User
from toolaware.dto.phases import (
    ContextBundle,
    ErrorCode,
    ExecutionTrace,
    InputNeeded,
    Lookup,
    OutcomeSummary,
    PlanStep,
    RouterDecision,
    ToolPlan,
    ToolPreview,
    ToolResult,
)
from toolaware.dto.records import AuditEvent, Conversation, StoredMessage, TurnSummary, UsageRow
from toolaware.dto.requests import FormField, UserAnswer, UserRequest
from toolaware.dto.result import (
    Approval,
    Event,
    PendingStep,
    PhaseUsage,
    ScreenVerdict,
    SignIn,
    Source,
    Status,
    TurnError,
    TurnResult,
    Usage,
)
from toolaware.dto.transcript import Item, Reasoning

__all__ = [
    "Agent", "Approval", "Attachment",
    "AuditEvent", "Citation", "ContextBundle", "Conversation", "Document", "ErrorCode", "Event",
    "ExecutionTrace", "FormField",
    "InputNeeded", "Item", "Lookup", "Message", "OutcomeSummary", "PendingStep", "PhaseUsage",
    "PlanStep",
    "Reasoning", "RouterDecision", "ScreenVerdict", "SignIn", "Source",
    "Status", "StoredMessage", "ToolPlan", "ToolPreview", "ToolResult",
    "TurnError", "TurnResult", "TurnSummary", "Usage", "UsageRow", "User", "UserAnswer", "UserRequest",
]  # fmt: skip
