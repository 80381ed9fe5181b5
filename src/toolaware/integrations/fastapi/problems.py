"""How a refusal is told. Only that of an edit or an answer may repeat what was sent."""

import math
from collections.abc import Mapping
from typing import Any

from fastapi import HTTPException
from fastapi.exceptions import RequestValidationError

from toolaware import EngineUnavailable, StoreUnavailable, TurnResult, UnknownConversation, UnknownTurn
from toolaware.errors import Undecryptable
from toolaware.integrations.front_ends import InvalidRun
from toolaware.notices import Words

# A screen's block is an answer like any other; these are faults of the request.
_REFUSALS = {
    "rate_limited": 429,
    "message_too_long": 413,
    "attachments_too_large": 413,
    "empty_message": 422,
    "invalid_id": 422,
    "invalid_attachment": 422,
    "attachments_unsupported": 422,
}
_REUSED = "This key or message id was used for another request. Send a new Idempotency-Key or id with each."
_UNFIT = ("invalid_edit", "invalid_answer")
# pydantic's own words for these hold the client's text.
_FAULTS = {"union_tag_invalid": "Unknown kind of item", "extra_forbidden": "A field that is not allowed"}


class Problem(HTTPException):
    def __init__(self, status: int, code: str, message: str, retry_after: int | None = None) -> None:
        super().__init__(status, message, {"Retry-After": str(retry_after)} if retry_after else None)
        self.body: dict[str, Any] = {"detail": message, "error": {"code": code, "message": message}}
        self.turn: TurnResult | None = None  # the one that was refused


def as_problem(error: Exception, words: Words) -> Problem | None:
    """What to tell the client, or `None` if the error is the host's to handle."""
    match error:
        case Problem():
            return error
        case UnknownTurn():
            return Problem(404, "unknown_turn", words.say("refusal.unknown_turn"))
        case UnknownConversation():
            return Problem(404, "unknown_conversation", words.say("refusal.unknown_conversation"))
        case Undecryptable():
            return Problem(410, "unreadable_turn", words.say("refusal.unreadable_turn"))
        case StoreUnavailable():
            return Problem(503, "store_unavailable", words.say("refusal.unavailable"), 1)
        case EngineUnavailable():
            return Problem(503, "engine_unavailable", words.say("refusal.unavailable"), 1)
        case InvalidRun():
            return Problem(422, "invalid_request", str(error))
        case RequestValidationError():
            return Problem(422, "invalid_request", "; ".join(map(_describe, error.errors()[:3])) + ".")
    return None


def _describe(fault: Mapping[str, Any]) -> str:
    place = fault["loc"][:-1] if fault["type"] == "extra_forbidden" else fault["loc"]
    return f"{'.'.join(map(str, place))}: {_FAULTS.get(fault['type'], fault['msg'])}"


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Problem(413, "body_too_large", f"The body is over the limit of {limit:,} bytes.")


def answer_taken(turn: TurnResult) -> TurnResult:
    """The turn, unless it still waits because an edit or an answer was refused."""
    if turn.status in ("needs_approval", "pending") and turn.error and turn.error.code in _UNFIT:
        problem = Problem(422, turn.error.code, turn.error.message)
        problem.turn = turn
        raise problem
    return turn


def admitted(turn: TurnResult) -> TurnResult:
    """The turn, unless it was refused for a reason that has an HTTP status."""
    if turn.status != "blocked" or turn.error is None:
        return answer_taken(turn)
    if turn.error.code == "unknown_conversation":
        raise UnknownConversation
    if turn.error.code == "duplicate_id":
        raise Problem(409, "duplicate_id", _REUSED)
    if status := _REFUSALS.get(turn.error.code):
        wait = max(math.ceil(turn.error.retry_after or 0), 1) if status == 429 else None
        problem = Problem(status, turn.error.code, turn.error.message, wait)
        problem.turn = turn
        raise problem
    return turn
