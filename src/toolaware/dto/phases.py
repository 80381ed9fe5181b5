"""What each phase hands to the next."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, computed_field, field_serializer, model_validator

from toolaware.dto.base import DTO
from toolaware.dto.documents import Citation

ErrorCode = Literal[
    "denied",
    "invalid_args",
    "step_limit",
    "rate_limited",
    "timeout",
    "tool_error",
    "dependency_failed",
    "awaiting_approval",
    "declined",
    "cancelled",
    "not_run",
    "store_unavailable",
    "outcome_unknown",
]
"""Why a step did not succeed."""


class ToolPreview(DTO):
    """A tool's name and description, for a Router to judge by."""

    name: str
    description: str = ""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class ContextBundle(DTO):
    """`now` is in the user's time zone. `conversation_summary` is short history itself, or a summary of it.

    Models are shown the history word for word from message `covered` on, and before it what else the summary says.
    """

    user_message: str = ""
    conversation_summary: str = ""
    agent_prefs: dict[str, Any] = {}
    tool_registry_preview: list[ToolPreview] = []
    now: datetime = Field(default_factory=lambda: datetime.now(UTC))
    covered: NonNegativeInt = 0


class RouterDecision(DTO):
    """`needs` names each thing that a tool must do; the registry is searched for each."""

    needs_tools: bool
    rationale: str = ""
    high_level_goal: str = ""
    needs: list[str] = []


class PlanStep(DTO):
    """One call. The turn gives `id` when it accepts the plan, whatever stood there before.

    A text in `args` may hold a reference, such as `{{s1.items[0].id}}`, or `{{prev.s1}}` for the last turn that
    had a successful step. Its path is JMESPath without functions, and sees the result after `masks`. As a whole
    argument it keeps the value's type, and inside other text it becomes text. Braces that the user wrote or a
    tool returned stay text.

    A reference that names a failed step or finds nothing gives `dependency_failed`, and one into a part that was
    cut gives `invalid_args`. One that points forward or names no step goes back to the model. The filled
    arguments are validated again, and may have 200,000 characters.
    """

    id: str = ""
    tool_id: str
    args: dict[str, Any] = {}
    why: str = ""


class InputNeeded(DTO):
    """A required argument that only the user can give."""

    tool_id: str = ""
    arg: str = ""
    question: str = ""


class Lookup(DTO):
    """A call of `toolaware.find_tools` with a `query`, or of `toolaware.read_result` with the rest.

    These two tools cost a round but no step, and one round may hold 10 of them. They reach no document, no secret
    and no tool that the user may not call. `read_result` can search a cut result or read on in it, even one of an
    earlier turn. For approvals, what it reads counts as this turn's output of that tool.
    """

    tool_id: str
    query: str = ""
    step: str = ""
    find: str = ""
    offset: int = 0

    @property
    def args(self) -> dict[str, Any]:
        return self.model_dump(exclude={"tool_id"}, exclude_defaults=True)


class ToolPlan(DTO):
    """With `replan` or `lookups`, a selector of your own is asked again once these steps' results are in.

    `no_tool` says that the plan is empty because no tool can do what is asked.
    """

    plan_steps: list[PlanStep] = []
    inputs_needed: list[InputNeeded] = []
    replan: bool = False
    lookups: list[Lookup] = []
    no_tool: bool = False

    @computed_field  # type: ignore[prop-decorator]
    @property
    def selected_tool_ids(self) -> list[str]:
        return list(dict.fromkeys(step.tool_id for step in self.plan_steps))


class ToolResult(DTO):
    """What became of one step. `attempts` is 0 if the tool was not called.

    Outsiders wrote the `untrusted_fields` of `result`. A model reads one under a name that starts with `handle`.
    """

    step_id: str = ""
    tool_id: str
    args: dict[str, Any] = {}
    success: bool = False
    result: Any = None
    error: str | None = None
    error_code: ErrorCode | None = None
    retry_after: float | None = None
    attempts: int = 0
    elapsed_ms: float = 0.0
    display: str | None = None
    citations: list[Citation] = []
    untrusted_fields: list[str] = []
    handle: str = ""

    @field_serializer("result")
    def _one_by_one(self, value):  # type: ignore[no-untyped-def]
        # While Python runs, the event loop can: a thread that writes many large ones does not hold it for all.
        return value


class ExecutionTrace(DTO):
    """One result for each planned step, in plan order, run or not."""

    correlation_id: str = ""
    steps: list[ToolResult] = []
    total_elapsed_ms: float = 0.0


class OutcomeSummary(DTO):
    """What the tools found."""

    short_summary: str
    key_facts: list[str] = []
    links: list[str] = []
    confidence: float = Field(default=0.5, ge=0, le=1)
