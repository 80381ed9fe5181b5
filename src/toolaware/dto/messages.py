"""What is said, and what is given to read."""

from typing import Any, Literal

from toolaware.dto.base import DTO, valid_text

Role = Literal["user", "assistant", "tool", "system"]


class Message(DTO):
    """One message of a conversation. `untrusted` marks text that tool output or documents could have shaped."""

    role: Role
    content: str
    untrusted: bool = False

    def __init__(self, role: Role, content: str, untrusted: bool = False, **ignored: Any) -> None:
        content = valid_text(content) if isinstance(content, str) else content
        super().__init__(role=role, content=content, untrusted=untrusted or role == "tool")  # type: ignore[call-arg]


class Document(DTO):
    """Retrieved text for the composer to answer from. It is untrusted, like tool output."""

    text: str
    title: str | None = None
    url: str | None = None
    score: float | None = None
    metadata: dict[str, Any] = {}

    def __init__(
        self,
        text: str,
        title: str | None = None,
        url: str | None = None,
        score: float | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(text=text, title=title, url=url, score=score, metadata=metadata or {})  # type: ignore[call-arg]


class Citation(DTO):
    """A source behind a reply: a document, or one that the tool of step `step_id` declared."""

    title: str | None = None
    url: str | None = None
    text: str = ""
    score: float | None = None
    metadata: dict[str, Any] = {}
    step_id: str | None = None
