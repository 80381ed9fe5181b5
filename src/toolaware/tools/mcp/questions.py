"""A server's questions as requests to the user, and a call that is sent again with the answers."""

from typing import Any, Self

import httpx2
from mcp import types
from pydantic import BaseModel, ValidationError

from toolaware.dto.requests import UserAnswer
from toolaware.tools.asking import NeedsUser
from toolaware.tools.mcp.auth import is_private_enough

# Valid in no address, and yet left alone by some parsers.
_UNSAFE = {ord(character): f"%{ord(character):02X}" for character in '"<>\\^`{|} '}


def request_for(question: dict[str, Any], state: Any) -> NeedsUser:
    """`question` is an elicitation's parameters. Raises `ValueError` if it cannot be put to a user."""
    try:
        if question.get("mode") == "url":
            return NeedsUser(question["message"], url=address(question["url"]), state=state)
        need = NeedsUser(question["message"], form=question["requestedSchema"], state=state)
        if any(field.type == "object" for field in need.asked.request.fields()):
            raise ValueError("its form is not flat")
        return need
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    except RecursionError:
        raise ValueError("the form is nested too deeply") from None


def address(url: str) -> str:
    """`url` in ASCII, so that a host in look-alike letters shows as what it is."""
    try:
        plain = str(httpx2.URL(url)).translate(_UNSAFE)
    except httpx2.InvalidURL:
        plain = ""
    if not is_private_enough(plain):
        raise ValueError("its address is not an https:// one")
    return plain


def response_to(question: dict[str, Any], answer: UserAnswer) -> types.ElicitResult:
    if not answer.accepted:
        return types.ElicitResult(action="decline")
    if question.get("mode") == "url":
        return types.ElicitResult(action="accept")
    return types.ElicitResult(action="accept", content=answer.values)


def as_json(params: BaseModel) -> dict[str, Any]:
    return params.model_dump(mode="json", by_alias=True, exclude_none=True)


class InputRequired(Exception):
    """The server has not done the call, and wants it again once these questions are answered.

    `wants_responses` is false for the older protocol's error that names pages to visit first.
    """

    def __init__(
        self, questions: dict[str, dict[str, Any]], request_state: str | None, wants_responses: bool = True
    ) -> None:
        self.leg = Leg(questions=questions, request_state=request_state, wants_responses=wants_responses)


class Leg(BaseModel):
    """What the next sending of a call carries. It is stored with the turn, so any process can send it."""

    # Those still to be answered, of which the user is shown the first.
    questions: dict[str, dict[str, Any]] = {}
    responses: dict[str, dict[str, Any]] = {}
    request_state: str | None = None
    wants_responses: bool = True

    def request(self) -> NeedsUser:
        return request_for(next(iter(self.questions.values())), self.model_dump())

    def answered(self, answer: UserAnswer) -> Self:
        """A user who declines one question is not asked the rest."""
        (key, question), *rest = self.questions.items()
        responses = {**self.responses, key: as_json(response_to(question, answer))}
        responses |= {} if answer.accepted else {other: {"action": "cancel"} for other, _ in rest}
        return self.model_copy(
            update={"questions": dict(rest) if answer.accepted else {}, "responses": responses}
        )

    def keywords(self) -> dict[str, Any]:
        """For the SDK's `call_tool` and `read_resource`."""
        responses = {key: types.ElicitResult.model_validate(each) for key, each in self.responses.items()}
        return {
            "input_responses": responses if responses and self.wants_responses else None,
            "request_state": self.request_state,
        }
