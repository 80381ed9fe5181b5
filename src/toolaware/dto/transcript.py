"""The items of a conversation's transcript: one list that only grows."""

from typing import Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from toolaware.dto.attachments import Attachment
from toolaware.dto.base import DTO


class Reasoning(DTO):
    """A model's answer in its provider's own form, with its reasoning. Only that provider's adapter reads it.

    It goes back to `maker` alone, and only while `prefix` is the digest of all that stands before it.
    """

    maker: str
    prefix: str = ""
    data: Any = Field(default=None, repr=False)


class Item(DTO):
    """One thing that was said or done.

    | kind | what it is | fields |
    |---|---|---|
    | `user` | the user's words | `text`, `attachments` |
    | `note` | words of code's, such as the time | `text` |
    | `reasoning` | stands before the text and calls that it led to | `reasoning` |
    | `model` | what the model wrote | `text` |
    | `call` | a call as the model wrote it, under the registry's name | `call_id`, `name`, `arguments` |
    | `result` | the answer to the call with its `call_id` | `text`, `status`, `name`, `attachments` |

    A result's `status` is `success` or an error code, and `correctable` says that another call could mend it.
    All items of an answer that could not be used have the status `rejected`, and a note's says what it is for.
    `sources` names where the untrusted
    text came from that an item holds or could be shaped by.

    Outside a request, a step's result holds no output. It has the `step_id` of the `ToolResult` that does, that
    output's `size` in characters, and the `handle` by which a model reads on in it.
    """

    kind: Literal["user", "note", "reasoning", "model", "call", "result"]
    text: str = ""
    call_id: str = ""
    name: str = ""
    arguments: dict[str, Any] = Field(default_factory=dict)
    status: str = ""
    correctable: bool = False
    step_id: str = ""
    size: int = 0
    handle: str = ""
    sources: tuple[str, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    reasoning: Reasoning | None = None

    def but(self, **changes: Any) -> "Item":
        """A copy with these fields changed."""
        return self.model_copy(update=changes)

    @model_serializer(mode="wrap")
    def _without_empty_fields(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        return {name: value for name, value in dump(self).items() if value}
