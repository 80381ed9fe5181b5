"""A turn's whole state, as versioned JSON.

Resuming and recovery run the turn from the top, and read here what is already done.
"""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from toolaware.dto import (
    Agent,
    AuditEvent,
    ContextBundle,
    Document,
    Message,
    OutcomeSummary,
    PhaseUsage,
    PlanStep,
    RouterDecision,
    ScreenVerdict,
    ToolPlan,
    ToolResult,
    TurnError,
    User,
)

JOURNAL_VERSION = 1
SUMMARY_LEAD = "Earlier in this conversation: "


class Entry(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Recalled(Entry):
    """What a stored conversation adds to a turn's inputs."""

    seqs: list[int] = []  # for each message of the history, the last stored message that it covers
    results: list[ToolResult] = []  # what `{{prev.s1}}` reaches
    open_steps: list[PlanStep] = []  # calls that waited for this message


class Inputs(Entry):
    """`model` is the name of the model that overrides the pipeline's, so `agent.llm` is not kept."""

    message: str
    user: User
    now: datetime
    agent: Agent | None = None
    model: str | None = None
    history: list[Message] = []
    metadata: dict[str, Any] = {}
    conversation_id: str | None = None
    recalled: Recalled = Field(default_factory=Recalled)


class Step(Entry):
    """`exposure` and `taint` name the sources of the untrusted text that its planner saw and its output holds."""

    plan: PlanStep
    round: int
    exposure: list[str] = []
    state: Literal["planned", "awaiting", "running", "done"] = "planned"
    args: dict[str, Any] | None = None  # filled in; once it has paused, these and no others may run
    reason: str = ""
    approved: bool = False
    wrote: bool = False
    idempotent: bool = False
    taint: list[str] = []
    result: ToolResult | None = None
    stripped: ToolResult | None = None  # the result less its secrets, if it had any
    verbatim: bool = False

    @property
    def id(self) -> str:
        return self.plan.id

    @property
    def succeeded(self) -> bool:
        return self.result is not None and self.result.success

    def outcome(self, *, secrets: bool = False) -> ToolResult:
        """The result, or why there is none yet."""
        if self.result is not None:
            return self.result if secrets else self.stripped or self.result
        awaiting = self.state == "awaiting"
        return ToolResult(
            step_id=self.id,
            tool_id=self.plan.tool_id,
            args=self.plan.args if self.args is None else self.args,
            error="It waits for approval." if awaiting else "It has not run.",
            error_code="awaiting_approval" if awaiting else "not_run",
        )


class Journal(Entry):
    version: int = JOURNAL_VERSION
    inputs: Inputs
    admitted: bool = False
    memoryless: bool = False  # the conversation could not be read, so its owner is yet to be checked
    screens: list[ScreenVerdict] = []

    context: ContextBundle | None = None
    decision: RouterDecision | None = None
    draft: ToolPlan | str | None = None
    replied: bool = False  # the Router's draft has already been streamed as the reply
    documents: list[Document] = []
    plans: list[ToolPlan] = []
    steps: list[Step] = []
    runner_ms: float = 0.0
    summary: OutcomeSummary | None = None
    composed: bool = False

    stretch: int = 0  # how many times the turn was resumed
    recoveries: int = 0  # how many workers died while they ran it
    said: str | None = None  # the user's message that began this stretch
    reply: str = ""
    faults: list[TurnError] = []
    usage: dict[str, PhaseUsage] = {}
    extras: dict[str, Any] = {}
    elapsed_ms: float = 0.0
    audit_seq: int = 0
    unaudited: list[AuditEvent] = []  # redacted, and maybe not in the audit yet
    vault: dict[str, Any] | None = None
