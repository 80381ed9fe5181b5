"""What is given to read, and the sources behind a reply."""

from typing import Any

from pydantic import field_serializer

from toolaware.dto.base import DTO


class Document(DTO):
    """Retrieved text for the composer to answer from. It is untrusted, like tool output.

    It reaches no planner. A turn takes 100, of 200,000 characters. Past the prompt's budget the longest are cut,
    and then the last are left out.
    """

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

    @field_serializer("text")
    def _one_by_one(self, text: str) -> str:
        return text  # as in `ToolResult`


class Citation(DTO):
    """A source behind a reply: a document, or one that the tool of step `step_id` declared."""

    title: str | None = None
    url: str | None = None
    text: str = ""
    score: float | None = None
    metadata: dict[str, Any] = {}
    step_id: str | None = None

    @field_serializer("text")
    def _one_by_one(self, text: str) -> str:
        return text  # as in `ToolResult`
