"""What `useChat` sends: a new message, an earlier one again, or answers to approval requests."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError
from pydantic.alias_generators import to_camel

from toolaware import TurnResult, User
from toolaware.dto import StoredMessage
from toolaware.integrations import front_ends
from toolaware.integrations.front_ends import File, InvalidRun, Question

M = TypeVar("M", bound=BaseModel)

PROTOCOL = "ai-sdk"


class _Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, coerce_numbers_to_str=True)


class UIRequest(_Camel):
    id: str = Field(description="The chat's id.")
    messages: list[dict[str, Any]] = Field(min_length=1, description="`UIMessage`s. The last one is enough.")
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    agent_id: str | None = None
    model_id: str | None = None
    edit: dict[str, dict[str, Any]] = Field(
        default={}, description="New values of arguments, by approval id."
    )
    remember: list[str] = Field(
        default=[], description="Approval ids whose tools are not asked about again in this chat."
    )
    answers: dict[str, dict[str, Any]] = Field(
        default={}, description="The values of a form, by approval id."
    )


class _Message(_Camel):
    id: str
    parts: list[dict[str, Any]]


class _Text(_Camel):
    text: str


class _File(_Camel):
    url: str
    media_type: str | None = None
    filename: str | None = None


class _Approval(_Camel):
    id: str
    approved: StrictBool


class _Answer(_Camel):
    approval: _Approval
    input: dict[str, Any] | None = None


def read(body: UIRequest, user: User, is_stored: bool = True) -> "Said | Answered":
    """The one thing that the request asks for. Nothing else in its messages is looked at.

    The turns of a chat that is not stored here have no conversation, so their ids start with that of the chat.
    """
    conversation_id = front_ends.conversation_of(PROTOCOL, user, body.id)
    lead = "" if is_stored else f"{conversation_id}-"
    named = next((m for m in reversed(body.messages) if m.get("id") == body.message_id is not None), None)
    last = named if named and named.get("role") == "assistant" else body.messages[-1]
    if last.get("role") == "user":
        return Said(body, _as(_Message, last, "A message"), conversation_id, lead)
    if last.get("role") == "assistant" and body.trigger == "submit-message":
        return Answered(body, _as(_Message, last, "A message"), conversation_id, lead)
    raise InvalidRun("The last message must be the user's, or answer an approval request.")


class Said:
    """A user's message. It `is_repeated` if they edited it, or want another reply to it."""

    def __init__(self, body: UIRequest, message: _Message, conversation_id: str, lead: str) -> None:
        self.conversation_id, self._id = conversation_id, message.id
        self.choices = front_ends.choices_in(body.model_dump(include={"agent_id", "model_id"}))
        self.is_repeated = body.trigger == "regenerate-message" or body.message_id == message.id
        texts: list[str] = []
        self.files: list[File] = []
        for part in message.parts:
            if part.get("type") == "text":
                texts.append(_as(_Text, part, "A text part").text)
            elif part.get("type") == "file":
                file = _as(_File, part, "A file part")
                self.files.append(front_ends.file_at(file.url, file.media_type, file.filename))
            elif not str(part.get("type")).startswith("data-"):  # the SDK shows those to no model either
                raise InvalidRun("A user's message may hold only text, file and data parts.")
        self.text = "\n".join(texts)
        # It starts the id of each turn that answers this message, so that the store can find them again.
        self._mark = lead + front_ends.digest(conversation_id, message.id)[:20]

    def correlation_id(self, *names: str) -> str:
        """The id of a turn that answers it. `names` tell that turn from the others that do."""
        return f"{self._mark}-{front_ends.digest(*names)[:12]}"

    def is_stored_as(self, message: StoredMessage) -> bool:
        is_named = message.id == self._id or message.correlation_id.startswith(self._mark)
        return message.role == "user" and is_named


def last_to_keep(since: Sequence[StoredMessage], reads: Collection[str], turns: Collection[str]) -> int:
    """The `seq` at which history ends when the first of these is said again.

    What a write did is never forgotten, nor is any message of `turns`.
    """
    wrote = [m.seq for m in since if any(r.attempts and r.tool_id not in reads for r in m.tool_results)]
    kept = [message.seq for message in since if message.correlation_id in turns]
    return max([*wrote, *kept], default=since[0].seq - 1)


class Answered:
    """Answers to one turn's approval requests. What runs is what the server stored, with the changes in `edit`."""

    def __init__(self, body: UIRequest, message: _Message, conversation_id: str, lead: str) -> None:
        self.conversation_id, self._lead = conversation_id, lead
        responded = (part for part in message.parts if part.get("state") == "approval-responded")
        given = (_as(_Answer, part, "An answer") for part in responded)
        self._answers = {Question.named(answer.approval.id): answer for answer in given}
        if (paused := front_ends.turn_of(self._answers)) is None:
            raise InvalidRun("The last message must be the user's, or answer an approval request.")
        self.paused, self._edit = paused, body.edit
        self.verdicts = {
            question.call: answer.approval.approved for question, answer in self._answers.items()
        }
        agreed = [question for question, answer in self._answers.items() if answer.approval.approved]
        approved = {question.name: question.step for question in agreed if not question.request}
        if {*body.edit, *body.remember} - approved.keys():
            raise InvalidRun("edit and remember take the ids of calls that this message approves.")
        if body.answers.keys() - {question.name for question in agreed if question.request}:
            raise InvalidRun("answers takes the ids of a tool's requests that this message agrees to.")
        values = {
            question: body.answers.get(question.name, {}) if answer.approval.approved else None
            for question, answer in self._answers.items()
            if question.request
        }
        self.keywords: dict[str, Any] = {
            "approve": list(approved.values()),
            "edit": {approved[name]: changes for name, changes in body.edit.items()},
            "remember": [approved[name] for name in body.remember],
            "answers": front_ends.by_request(values),
        }

    def is_in_the_chat_of(self, turn: TurnResult) -> bool:
        if self._lead:
            return turn.conversation_id is None and turn.correlation_id.startswith(self._lead)
        # A result that was rebuilt from the audit names no conversation.
        return turn.conversation_id == self.conversation_id or not (turn.conversation_id or turn.pending)

    def is_about(self, pending: list[dict[str, Any]]) -> bool:
        """Whether it answers these steps, not earlier ones. A part of an answer is refused, as is a changed call."""
        shown = {Question.about(self.paused, step): step["args"] for step in pending}
        if shown.keys().isdisjoint(self._answers):
            return False
        if shown.keys() - self._answers.keys():
            raise InvalidRun("Answer all of a message's approval requests, and then send it.")
        for question, args in shown.items():
            answer = self._answers[question]
            if answer.approval.approved and (given := answer.input) is not None:
                versions = args, args | self._edit.get(question.name, {})
                if all(each.keys() != given.keys() or front_ends.changed(each, given) for each in versions):
                    raise InvalidRun("A call's input is not what was asked about. Send changes as edit.")
        return True


def _as(model: type[M], value: Any, name: str) -> M:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InvalidRun(
            f"{name} is not valid. {'.'.join(map(str, fault['loc']))}: {fault['msg']}."
        ) from None
