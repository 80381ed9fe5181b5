"""What is kept after a turn: the audit, its index, and conversations."""

from datetime import datetime
from typing import Any

from toolaware.dto.attachments import Attachment
from toolaware.dto.base import DTO
from toolaware.dto.documents import Citation
from toolaware.dto.messages import Role
from toolaware.dto.phases import InputNeeded, PlanStep, ToolResult
from toolaware.dto.result import PendingStep, PhaseUsage, Status
from toolaware.dto.transcript import Item

AUDIT_VERSION = 1


class AuditEvent(DTO):
    """One line of a turn's record. `data` is redacted; the ids are not."""

    correlation_id: str
    seq: int
    at: datetime
    kind: str
    phase: str | None = None
    data: dict[str, Any] = {}
    user_id: str = ""
    version: int = AUDIT_VERSION


class TurnSummary(DTO):
    """A turn in one row. `message` is its redacted start; `tools` counts steps by tool, run or not."""

    correlation_id: str
    user_id: str = ""
    agent_id: str | None = None
    conversation_id: str | None = None
    status: Status
    error_code: str | None = None
    started_at: datetime
    elapsed_ms: float = 0.0
    message: str = ""
    tools: dict[str, int] = {}
    models: list[PhaseUsage] = []
    rating: int | None = None


class UsageRow(DTO):
    """The totals for one user, model or tool. `cost_usd` leaves out calls with no known price.

    For a tool, `calls` counts its steps, and tokens and cost are those of the turns that planned it.
    """

    key: str
    turns: int = 0
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0.0


class StoredMessage(DTO):
    """A message of a stored conversation, less its secrets. The store gives `seq`, counting from 1."""

    id: str
    seq: int = 0
    role: Role
    content: str
    untrusted: bool = False
    at: datetime
    correlation_id: str
    agent_id: str | None = None
    model: str | None = None
    cost_usd: float | None = None
    status: Status | None = None
    tool_results: list[ToolResult] = []
    citations: list[Citation] = []
    pending: list[PendingStep] = []
    inputs_needed: list[InputNeeded] = []
    open_steps: list[PlanStep] = []  # only up to version 2
    lookalikes: list[str] = []  # texts in it that have the shape of a placeholder, and are none
    remembered: list[str] = []  # the tools that the user is no longer asked about
    version: int = 1
    attachments: list[Attachment] = []
    transcript: list[Item] = []


class Conversation(DTO):
    """`summary` stands for the messages up to `summary_seq`. `last_turn` is the latest that was submitted or wrote."""

    id: str
    user_id: str
    created_at: datetime
    updated_at: datetime
    model: str | None = None
    summary: str = ""
    summary_seq: int = 0
    summary_untrusted: bool = False
    last_turn: str | None = None
