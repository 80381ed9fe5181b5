"""The shapes of the JSON that comes in and goes out."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from toolaware import Citation, Message, ToolResult
from toolaware.dto import InputNeeded, PendingStep, Status, TurnError

MAX_KEY_CHARS = 255


class Upload(BaseModel):
    data: str = Field(description="Base64.")
    media_type: str
    name: str | None = None


class ChatRequest(BaseModel):
    # A front end's ids for agents and models are often its database's numbers.
    model_config = ConfigDict(coerce_numbers_to_str=True)

    message: str = Field(strict=True)
    conversation_id: str | None = Field(default=None, description="Leave it out to start a conversation.")
    agent_id: str | None = None
    model_id: str | None = None
    attachments: list[Upload] = []
    background: bool = Field(default=False, description="Let the turn outlive this request.")
    idempotency_key: str | None = Field(
        default=None,
        min_length=1,
        max_length=MAX_KEY_CHARS,
        description="The header `Idempotency-Key`, for a client that cannot set one, as on a WebSocket.",
    )


class TurnRequest(BaseModel):
    correlation_id: str


class ApproveRequest(TurnRequest):
    # A client that sends edited arguments under another name must not believe that they ran.
    model_config = ConfigDict(extra="forbid")

    approve: list[str] = Field(
        default=[], max_length=1000, description="Step ids. Other pending steps are declined."
    )
    decline: list[str] = Field(
        default=[],
        max_length=1000,
        description="The steps that a no is meant for. If it comes late, it then declines no later step.",
    )
    edit: dict[str, dict[str, Any]] | None = Field(
        default=None, description="New values of arguments, by approved step."
    )
    remember: list[str] = Field(
        default=[],
        max_length=1000,
        description="Approved steps whose tools are not asked about again in this conversation.",
    )
    answers: dict[str, dict[str, Any] | None] | None = Field(
        default=None, description="The values for a step's `request`, by its id. `null` declines it."
    )

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "approve" not in self.model_fields_set and not (self.answers or self.decline):
            raise ValueError("send approve, which may be empty, decline or answers")
        if set(self.approve) & set(self.decline):
            raise ValueError("a step is in both approve and decline")
        return self

    def answer(self) -> dict[str, Any]:
        """The keywords of `resume`."""
        return {
            "approve": self.approve,
            "decline": self.decline,
            "edit": self.edit,
            "remember": self.remember,
            "answers": self.answers,
        }


class FeedbackRequest(TurnRequest):
    rating: StrictInt = Field(ge=-1, le=5)
    comment: str = Field(default="", max_length=5000)


class ChatResponse(BaseModel):
    conversation_id: str | None = None
    correlation_id: str | None = None
    status: Status | None = None
    reply: str = ""
    messages: list[Message] = []
    tool_results: list[ToolResult] = []
    citations: list[Citation] = []
    pending: list[PendingStep] = []
    inputs_needed: list[InputNeeded] = []
    error: TurnError | None = None
    output: Any = Field(default=None, description="The typed answer, if the host asks for one.")


class Listing(BaseModel):
    id: str


class ToolListing(Listing):
    description: str
    read_only: bool
    title: str | None = None


class ChatError(BaseModel):
    detail: str
    error: TurnError
