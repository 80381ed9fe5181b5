"""Images and PDFs. Their bytes are passed on, and never decoded."""

import base64
import hashlib
from functools import cached_property
from typing import Any

from pydantic import ConfigDict, Field, field_serializer, field_validator

from toolaware.dto.base import DTO, in_pieces

MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
# Of one turn, and of one request to a model.
MAX_ATTACHMENTS = 20
MAX_ATTACHMENT_BYTES = 20_000_000  # together
MAX_NAME_CHARS = 255


class Attachment(DTO):
    """A PNG, JPEG, GIF or WebP image, or a PDF. In JSON, `data` is base64, of either alphabet.

    A message takes 20, of 20 MB together. A request holds the latest so many, until their message is summarised,
    and each takes about 750 tokens of its budget. Every call that routes, plans or replies is sent them.

    Nothing in one is redacted or masked. A stored conversation holds it unencrypted, a paused turn encrypted, and
    the audit only its type, size, name and digest.

    A tool may return one anywhere in its result. The model is sent it, unless its field is masked, and it comes
    back on the reply's `Message`.

    A model class of your own must set `reads_attachments = True`. Otherwise a turn with files ends with
    `attachments_unsupported`, or if only earlier messages have them, is `degraded` (`attachments_unread`).
    """

    model_config = ConfigDict(hide_input_in_errors=True)

    data: bytes = Field(repr=False)
    media_type: str
    name: str | None = Field(default=None, max_length=MAX_NAME_CHARS)

    @field_validator("data", mode="before")
    @classmethod
    def _from_base64(cls, data: Any) -> Any:
        if not isinstance(data, str):
            return data
        try:
            return b"".join(base64.b64decode(piece, b"-_", validate=True) for piece in in_pieces(data))
        except ValueError:
            raise ValueError("text here must be base64; pass the file's bytes, not its path") from None

    @field_validator("media_type")
    @classmethod
    def _bare(cls, media_type: str) -> str:
        """A media type has no letter case, and no parameter of these types means anything to a model."""
        return media_type.partition(";")[0].strip().lower()

    @field_serializer("data", when_used="json")
    def _as_base64(self, data: bytes) -> str:
        return "".join(base64.b64encode(piece).decode() for piece in in_pieces(data))

    def __hash__(self) -> int:
        return hash(self.sha256)

    def base64(self) -> str:
        return self._as_base64(self.data)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def emptied(self) -> "Attachment":
        """What is kept of one that is too old to be shown."""
        return Attachment(data=b"", media_type=self.media_type, name=self.name)

    def described(self) -> dict[str, Any]:
        """What stands for it in the audit, and in a tool's result."""
        named = {"name": self.name} if self.name else {}
        return {"media_type": self.media_type, "size": len(self.data), "sha256": self.sha256, **named}
