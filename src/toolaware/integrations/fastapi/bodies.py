"""The JSON that comes in and goes out."""

import math
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from toolaware import Citation, Event, Message, ToolResult, TurnResult, UnknownConversation
from toolaware.dto import InputNeeded, PendingStep, Status, StoredMessage, TurnError
from toolaware.integrations.fastapi.edge import Problem

# A screen's block is an answer like any other; these are faults of the request.
_REFUSALS = {"rate_limited": 429, "message_too_long": 413, "empty_message": 422, "invalid_id": 422}
_OF_A_REPLY = {"correlation_id", "status", "tool_results", "citations", "pending", "inputs_needed"}
_OF_A_MESSAGE = {"seq", "role", "content", "untrusted", "at", "agent_id", *_OF_A_REPLY}


class ChatRequest(BaseModel):
    # A front end's ids for agents and models are often its database's numbers.
    model_config = ConfigDict(coerce_numbers_to_str=True)

    message: str = Field(strict=True)
    conversation_id: str | None = Field(default=None, description="Leave it out to start a conversation.")
    agent_id: str | None = None
    model_id: str | None = None
    background: bool = Field(default=False, description="Let the turn outlive this request.")


class TurnRequest(BaseModel):
    correlation_id: str


class ApproveRequest(TurnRequest):
    # A client that sends edited arguments under another name must not believe that they ran.
    model_config = ConfigDict(extra="forbid")

    approve: list[str] = Field(max_length=1000, description="Step ids. Other pending steps are declined.")
    edit: dict[str, dict[str, Any]] | None = Field(
        default=None, description="New values of arguments, by approved step."
    )
    remember: list[str] = Field(
        default=[],
        max_length=1000,
        description="Approved steps whose tools are not asked about again in this conversation.",
    )

    def answer(self) -> dict[str, Any]:
        """The keywords of `resume`."""
        return {"approve": self.approve, "edit": self.edit, "remember": self.remember}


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


class Listing(BaseModel):
    id: str


class ToolListing(Listing):
    description: str
    read_only: bool
    title: str | None = None


class ChatError(BaseModel):
    detail: str
    error: TurnError


def turn_body(turn: TurnResult) -> dict[str, Any]:
    body = turn.public()
    if body["reply"] and not body["messages"]:  # a blocked turn adds nothing to the history, yet is shown
        body["messages"] = [Message("assistant", body["reply"]).model_dump()]
    return body


def event_body(event: Event) -> dict[str, Any]:
    if event.result is None:
        return event.public()
    return {"type": event.type, "correlation_id": event.correlation_id, "result": turn_body(event.result)}


def stored_body(message: StoredMessage) -> dict[str, Any]:
    return message.model_dump(mode="json", include=_OF_A_MESSAGE)


def last_reply_body(stored: list[StoredMessage]) -> dict[str, Any]:
    """The last stored reply, in the shape of a turn."""
    body = ChatResponse().model_dump()
    if stored:
        body |= stored[-1].model_dump(mode="json", include=_OF_A_REPLY) | {"reply": stored[-1].content}
    return body


def edit_taken(turn: TurnResult) -> TurnResult:
    """The turn, unless it still waits because an edit was refused."""
    if turn.status == "needs_approval" and turn.error and turn.error.code == "invalid_edit":
        problem = Problem(422, turn.error.code, turn.error.message)
        problem.body |= turn.public()
        raise problem
    return turn


def admitted(turn: TurnResult) -> TurnResult:
    """The turn, unless it was refused for a reason that has an HTTP status."""
    if turn.status != "blocked" or turn.error is None:
        return edit_taken(turn)
    if turn.error.code == "unknown_conversation":
        raise UnknownConversation
    if status := _REFUSALS.get(turn.error.code):
        wait = max(math.ceil(turn.error.retry_after or 0), 1) if status == 429 else None
        problem = Problem(status, turn.error.code, turn.error.message, wait)
        problem.body |= turn_body(turn)
        raise problem
    return turn
