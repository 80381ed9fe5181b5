"""What the protocols of chat front ends share.

Their clients send the whole thread with each request. Only its new message, or its answer to a pause, is read:
the rest has lost its marks as untrusted and could be forged. History comes from the stored conversation.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from toolaware import User
from toolaware.dto import PendingStep

Frame = dict[str, Any]

_CHOICES = {"agentId": "agent_id", "agent_id": "agent_id", "modelId": "model_id", "model_id": "model_id"}


class InvalidRun(ValueError):
    """The input asks for nothing that a turn can do. The message is fit for the client."""


class File(NamedTuple):
    """A file as a client sent it, with `data` in base64."""

    data: str
    media_type: str
    name: str | None = None


def digest(*names: str) -> str:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:32]


def conversation_of(protocol: str, user: User, thread: str) -> str:
    """The id of a thread's conversation. No name that a client picks leads to another user's."""
    return f"{protocol}-{digest(user.id, thread)}"


def choices_in(given: Any) -> dict[str, Any]:
    """The agent and the model that these fields ask for."""
    fields = given if isinstance(given, Mapping) else {}
    return {name: str(fields[key]) for key, name in _CHOICES.items() if fields.get(key) is not None}


def file_at(url: str, media_type: str | None, name: str | None) -> File:
    """The file that a data URL holds. No other URL is ever fetched."""
    head, comma, _ = url[:400].partition(",")
    if not (comma and head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise InvalidRun("Send a file as a data URL in base64. The server fetches no URL.")
    return File(url[len(head) + 1 :], media_type or head[len("data:") :], name)


def call_id(correlation_id: str, step_id: str) -> str:
    return f"{correlation_id}:{step_id}"


def waits_for_a_role(pending: Iterable[PendingStep]) -> bool:
    """Such a pause asks its own user nothing, and no later message of theirs ends it."""
    return any(step.by for step in pending)


class Question(NamedTuple):
    """What a pause asks about one step: for approval, or what its tool needs. One step may ask several times."""

    turn: str
    step: str
    request: str = ""

    @classmethod
    def about(cls, correlation_id: str, pending: Mapping[str, Any]) -> "Question":
        return cls(correlation_id, pending["id"], pending["request"]["id"] if pending.get("request") else "")

    @classmethod
    def named(cls, name: str) -> "Question":
        turn, _, rest = name.rpartition(":")
        step, _, request = rest.partition("#")
        return cls(turn, step, request)

    @property
    def call(self) -> str:
        return call_id(self.turn, self.step)

    @property
    def name(self) -> str:
        return f"{self.call}#{self.request}" if self.request else self.call


def turn_of(questions: Iterable[Question]) -> str | None:
    """The one turn that asked these, if there are any."""
    if len(turns := {question.turn for question in questions}) > 1:
        raise InvalidRun("Answer the requests of one turn at a time.")
    return next(iter(turns), None)


def by_request(answers: Mapping[Question, dict[str, Any] | None]) -> dict[str, dict[str, Any] | None]:
    """The `answers` of `resume`. Where steps share a request, one no declines it."""
    declined = {question.request: None for question, values in answers.items() if values is None}
    return {question.request: values for question, values in answers.items()} | declined


def changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are not as they were shown. To JavaScript every number is a float."""

    def as_shown(value: Any) -> str:
        number = lambda text: float(text) + 0.0  # noqa: E731
        return json.dumps(json.loads(json.dumps(value), parse_int=number, parse_float=number), sort_keys=True)

    return {
        name: value
        for name, value in new.items()
        if name not in old or as_shown(old[name]) != as_shown(value)
    }
