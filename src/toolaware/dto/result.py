"""What a turn gives back: its events, and its result."""

import json
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_serializer, model_validator

from toolaware.dto import outputs
from toolaware.dto.base import DTO, SecretFilter, as_plain, valid_text
from toolaware.dto.documents import Citation
from toolaware.dto.messages import Message
from toolaware.dto.phases import (
    ContextBundle,
    ExecutionTrace,
    OutcomeSummary,
    RouterDecision,
    ToolPlan,
    ToolResult,
)
from toolaware.dto.requests import UserRequest

Status = Literal[
    "completed", "degraded", "needs_input", "needs_approval", "blocked", "failed", "pending", "cancelled"
]
"""How a turn went. Where several hold, the order is `failed`, `needs_approval`, `needs_input`, `degraded`.

- `completed`: every phase and step worked, or a later round mended it.
- `degraded`: answered, but something failed, was denied or declined, or no tool fits. Code says so in the reply.
- `needs_input`: the reply asks for an argument, which `plan.inputs_needed` lists. Of that round, only the reads
  ran that lacked nothing and depended on no other step.
- `needs_approval`: paused for an approval, a sign-in or a tool's question.
- `blocked`: refused whole by a screen or a limit. `messages` is empty.
- `failed`: no answer could be made. The reply says so, and names the writes that were done.
- `pending`: a background turn that has not ended.
- `cancelled`: it was stopped.
"""
EventType = Literal[
    "phase_started", "phase_finished", "tool_started", "tool_progress", "tool_finished", "text", "done"
]
_COUNTS = ("calls", "input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")
_NO_FILTER = SecretFilter()


class PhaseUsage(DTO):
    """`cost_usd` is `None` if the price of any call is unknown.

    `cached_tokens` are a part of the input, and `reasoning_tokens` of the output. `estimated` says that a call was
    stopped midway, and is counted by the length of its text.
    """

    model: str = ""
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    estimated: bool = False

    @staticmethod
    def total(parts: "list[PhaseUsage]") -> "PhaseUsage":
        """Their sum, under the last one's model."""
        if len(parts) == 1:
            return parts[0]
        sums: dict[str, Any] = dict.fromkeys(_COUNTS, 0)
        cost: float | None = 0.0
        for part in parts:
            for name in _COUNTS:
                sums[name] += part.__dict__[name]
            cost = None if cost is None or part.cost_usd is None else cost + part.cost_usd
        is_estimated = any(part.estimated for part in parts)
        return PhaseUsage(
            model=parts[-1].model if parts else "", cost_usd=cost, estimated=is_estimated, **sums
        )


class Usage(DTO):
    """What a turn's model calls took, in all and by phase. The fields are those of `PhaseUsage`."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    phases: dict[str, PhaseUsage] = {}
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    estimated: bool = False


class TurnError(DTO):
    """Why a turn is not `completed`. The message is written by code and is fit to show."""

    code: str
    message: str = ""
    retry_after: float | None = None


class Source(DTO):
    """Untrusted text that could have shaped a call. `argument` is the one that refers to it, if one does.

    | kind | what it is |
    |---|---|
    | `tool` | the output of step `step_id` in the turn `correlation_id`, where those are known |
    | `description` | the description of `tool_id`, which has changed since it was first listed |
    | `attachment`, `document` | one that came with this message or an earlier one |
    | `history` | an earlier message that is not known as the library's own, or a summary |
    """

    kind: Literal["tool", "description", "attachment", "document", "history"] = "tool"
    tool_id: str | None = None
    title: str | None = None
    step_id: str | None = None
    correlation_id: str | None = None
    argument: str | None = None


class PendingStep(DTO):
    """A step that waits for approval. `secret_args` names the arguments in which a secret is hidden from view.

    One that has a `request` waits for an answer to that instead. One that has `by` waits for somebody
    else, who has that role.

    `reason` is for developers, and is not translated. `sources` names the untrusted text behind the call.

    A secret from a result reaches a model as a placeholder with a random suffix, and the next tool as its value.
    It goes unasked only back where it came from: to the same server, API or source, or a function with the same
    name before the dot. The step asks if the secret goes elsewhere, stands in a text that the model built, or
    goes to a write or an `open_world` read that was planned after untrusted text. It fails with `invalid_args` if
    the placeholder is of an earlier turn, has a wrong suffix, or stands for a value from `secrets=`, `bind` or
    `ctx.hide`. So does a write whose short value untrusted text called a secret, unless the user typed it: the
    approver could not see it.
    """

    id: str
    tool_id: str
    args: dict[str, Any] = {}
    reason: str = ""
    secret_args: list[str] = []
    title: str | None = None
    preview: str | None = None
    request: UserRequest | None = None
    sources: list[Source] = []
    by: str | None = None


class Approval(DTO):
    """A paused turn in a list. Only one that is `waiting` has its `reply` and `pending`, both less secrets.

    Somebody else's turn, which waits for one of the lister's roles, names that user in `requested_by`.
    """

    correlation_id: str
    conversation_id: str | None = None
    state: Literal["waiting", "expired", "unreadable"]
    expires_at: datetime | None = None
    reply: str = ""
    pending: list[PendingStep] = []
    requested_by: str | None = None


class ScreenVerdict(DTO):
    """What a screen said of the user's message."""

    action: Literal["flag", "block"]
    code: str
    data: Any = None


class Publishable(DTO):
    """Has a form that is fit for a browser.

    Only the turn's own redactor knows its secrets, so a copy that was rebuilt from JSON publishes no
    argument or result at all.
    """

    def model_post_init(self, _: Any) -> None:
        """A declared private attribute would triple what an event costs to make."""
        self.filtered_by(_NO_FILTER)

    def filtered_by(self, secrets: SecretFilter) -> Self:
        """Have `public()` remove what this filter finds."""
        object.__setattr__(self, "__pydantic_private__", {"_secrets": secrets})
        return self

    def secret_filter(self) -> SecretFilter:
        secrets: SecretFilter = (self.__pydantic_private__ or {})["_secrets"]
        return secrets

    def _publish(self, content: dict[str, Any], steps: list[dict[str, Any]]) -> dict[str, Any]:
        if (secrets := self.secret_filter()).vault is not None:
            return secrets.strip(content)
        for step in steps:
            step.update({"args": {}, **({"result": None} if "result" in step else {})})
        return content


class TurnResult(Publishable):
    """What came of a turn: its `status`, the `reply`, what each phase returned, and the `usage`.

    `messages` are this exchange, to append to your `history`. `pending` lists the steps that wait. `citations`
    has all the documents, and then what tools declared. It holds secrets, so give a browser `public()`.

    `output` is the answer as the class that `output=` asked for, which `output_type` names. `output_source` is
    the JSON that it was validated from, and is made from again: validators may change values.

    - It is `None` if the turn paused, asks a question or failed. An answer that is still invalid after one repair
      fails the turn with `bad_output`.
    - `reply` is then the JSON, followed by any notices, and streams in one piece.
    - The guard on links never changes it, so do not render its text as Markdown or fetch its addresses.
    - To resume, another process imports the class by its module and name. So define it at the top of a module,
      and write `class ItemPage(Page[Item])` for a generic one. A stored result has plain JSON here if the class
      is not loaded, or the redacted copy no longer fits it.
    """

    correlation_id: str
    status: Status
    reply: str = ""
    context: ContextBundle | None = None
    decision: RouterDecision | None = None
    plan: ToolPlan = Field(default_factory=ToolPlan)
    trace: ExecutionTrace = Field(default_factory=ExecutionTrace)
    summary: OutcomeSummary | None = None
    usage: Usage = Field(default_factory=Usage)
    error: TurnError | None = None
    pending: list[PendingStep] = []
    messages: list[Message] = []
    extras: dict[str, Any] = {}
    screens: list[ScreenVerdict] = []
    conversation_id: str | None = None
    citations: list[Citation] = []
    output: Any = None
    output_type: str | None = None
    output_source: Any = None

    @field_serializer("output")
    def _output_as_json(self, output: Any) -> Any:
        if not isinstance(output, BaseModel):
            return output
        return output.model_dump(mode="json", warnings=False)  # a replay's may be unvalidated

    @model_validator(mode="after")
    def _output_as_object(self) -> Self:
        """It stays JSON where the class is not loaded, or a redacted copy does not fit it."""
        if isinstance(self.output, dict) and self.output_type and (model := outputs.loaded(self.output_type)):
            with suppress(ValidationError):
                vars(self)["output"] = model.model_validate_json(json.dumps(self.output_source))
        return self

    def public(self) -> dict[str, Any]:
        """JSON for a browser: no secret, prompt, reasoning, preference, cost or screen data."""
        shown = {"reply", "error", "pending", "messages", "citations"}
        content = as_plain(self, include=shown, exclude={"messages": {"__all__": {"transcript"}}})
        content["tool_results"] = list(map(as_plain, self.trace.steps))
        carried = [step for message in content["messages"] for step in message.get("results", ())]
        if self.output_type:
            content |= self.model_dump(mode="json", include={"output"})
        content["inputs_needed"] = [need.model_dump(mode="json") for need in self.plan.inputs_needed]
        content = self._publish(content, content["tool_results"] + content["pending"] + carried)
        self.restore_links(content)
        return {
            "correlation_id": self.correlation_id,
            "conversation_id": self.conversation_id,
            "status": self.status,
            **content,
        }

    def restore_links(self, stripped: dict[str, Any]) -> None:
        """Put each request's `url` back whole into this result's JSON: a key in it was meant for this user."""
        for step, shown in zip(self.pending, stripped["pending"], strict=True):
            if step.request:
                shown["request"] = {**shown["request"], "url": step.request.url}


class Event(Publishable):
    """One thing that happened in a turn. Which fields are set depends on `type`.

    | type | fields |
    |---|---|
    | `phase_started`, `phase_finished` | `phase`; `elapsed_ms` when finished |
    | `tool_started` | `step_id`, `tool_id`, `args` |
    | `tool_progress` | `step_id`, `tool_id`, `message`, `progress`, `total` |
    | `tool_finished` | `step_id`, `tool_id`, `step` |
    | `text` | `delta` |
    | `done` | `result` |
    """

    type: EventType
    correlation_id: str
    phase: str | None = None
    elapsed_ms: float | None = None
    step_id: str | None = None
    tool_id: str | None = None
    args: dict[str, Any] | None = None
    message: str | None = None
    progress: float | None = None
    total: float | None = None
    step: ToolResult | None = None
    delta: str | None = None
    result: TurnResult | None = None

    def public(self) -> dict[str, Any]:
        """JSON for a browser, with no secret."""
        ids = {"type": self.type, "correlation_id": self.correlation_id}
        if self.result is not None:
            return {**ids, "result": self.result.public()}
        if self.type in ("phase_started", "phase_finished"):  # code's own words
            return {**ids, "phase": self.phase} | (
                {} if self.elapsed_ms is None else {"elapsed_ms": self.elapsed_ms}
            )
        if self.type == "text" and self.delta is not None:  # most events
            return {**ids, "delta": self.secret_filter().strip_words(valid_text(self.delta))}
        fields = as_plain(self, exclude={"type", "correlation_id"})
        content = {name: value for name, value in fields.items() if value is not None}
        return {
            **ids,
            **self._publish(content, [p for p in (content, content.get("step", {})) if "args" in p]),
        }


class SignIn(DTO):
    """How a sign-in's callback ended, and the turn that had asked for it, if that could go on.

    It is `unknown` if this user began no such sign-in, or did so too long ago; nothing has then changed.
    """

    state: Literal["signed_in", "declined", "failed", "unknown"]
    source: str | None = None
    correlation_id: str | None = None
    turn: TurnResult | None = None
