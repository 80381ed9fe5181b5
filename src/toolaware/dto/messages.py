"""What is said."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import SerializerFunctionWrapHandler, model_serializer

from toolaware.dto.attachments import Attachment
from toolaware.dto.base import DTO, valid_text
from toolaware.dto.phases import ToolResult
from toolaware.dto.transcript import Item

Role = Literal["user", "assistant", "tool", "system"]


class Message(DTO):
    """One message of a conversation. `untrusted` marks text that tool output or documents could have shaped.

    A reply's `results` are its turn's calls and what they gave, less secrets. Messages compare without them.
    `attachments` are what the user sent with it, or on a reply what its tools returned.
    A reply's `transcript` is what its turn added after the user's words, so that a model gets it back as it was.
    That keeps the provider's cache and the model's reasoning valid. It is for no user's eyes, and is ignored if
    the reply is changed.
    """

    __slots__ = ("_views",)  # see `keep_views`. It is no part of the value, and no copy has it.

    role: Role
    content: str
    untrusted: bool = False
    results: list[ToolResult] = []
    attachments: list[Attachment] = []
    transcript: list[Item] = []

    def __init__(
        self,
        role: Role,
        content: str,
        untrusted: bool = False,
        results: Sequence[Any] | None = None,
        attachments: Sequence[Any] | None = None,
        transcript: Sequence[Any] | None = None,
        **ignored: Any,
    ) -> None:
        content = valid_text(content) if isinstance(content, str) else content
        fields = {
            "role": role,
            "content": content,
            "untrusted": untrusted or role == "tool",
            "results": results or [],
            "attachments": attachments or [],
            "transcript": transcript or [],
        }
        super().__init__(**fields)

    def _said(self) -> tuple[str, str, bool]:
        return self.role, self.content, self.untrusted

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message) or self.attachments != other.attachments:
            return False
        return self._said() == (other.role, other.content, other.untrusted)

    def __hash__(self) -> int:
        return hash(self._said())

    @model_serializer(mode="wrap")
    def _without_empty_lists(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        # With a return type, pydantic would take that for the model's JSON Schema.
        return {name: value for name, value in dump(self).items() if value != []}


def keep_views(message: Message) -> Message:
    """Let turns leave on it what they make of it. It must be the library's own copy, which nobody changes."""
    object.__setattr__(message, "_views", {})
    return message


def views_of(messages: Sequence[Message]) -> list[dict[Any, Any]]:
    """Where to leave that. It is forgotten at once, unless `keep_views` was called."""
    found, get = [], vars(Message)["_views"].__get__
    for message in messages:
        try:
            found.append(get(message))
        except AttributeError:
            found.append({})
    return found
