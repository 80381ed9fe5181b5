"""A caller's arguments, checked against the limits and made plain."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from pydantic import ValidationError

from toolaware._support.json_values import normalise
from toolaware.dto import Agent, Attachment, Document, User
from toolaware.dto.attachments import MAX_ATTACHMENT_BYTES, MAX_ATTACHMENTS, MEDIA_TYPES
from toolaware.dto.base import valid_text
from toolaware.errors import ConfigError

MAX_MESSAGE_CHARS = 100_000
MAX_ID_CHARS = 200
MAX_METADATA_CHARS = 20_000
MAX_DOCUMENTS = 100


class Refusal(Exception):
    """The turn is refused whole. With no `message` of the host's, its words are the notice for `code`."""

    def __init__(
        self, code: str, message: str | None = None, retry_after: float | None = None, **values: object
    ) -> None:
        self.code, self.message, self.retry_after, self.values = code, message, retry_after, values


def as_user(user: User | str | int | None) -> User:
    if isinstance(user, User):
        return user
    return User("" if user is None else _id_of(user, "user=User(id=...)"))


def as_agent(agent: Agent | str | int | None) -> Agent | None:
    return agent if agent is None or isinstance(agent, Agent) else Agent(_id_of(agent, "agent=Agent(id=...)"))


def _id_of(value: object, remedy: str) -> str:
    # The `str` of a host's own user object may be a display name, which two people can share.
    if not isinstance(value, str | int) and type(value).__name__ != "UUID":
        raise ConfigError(f"A {type(value).__name__} is not an id. Pass its id, or {remedy}.")
    return str(value)


def is_id(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARS and value.isprintable()


def check_ids(**ids: object) -> None:
    for name, value in ids.items():
        if value is not None and not is_id(value):
            raise Refusal("invalid_id", name=name, limit=MAX_ID_CHARS)


def read_message(message: object, may_be_empty: bool = False) -> str:
    if not isinstance(message, str):
        raise ConfigError(
            f"The message is a {type(message).__name__}. Pass text; earlier messages go in history=."
        )
    if len(message) > MAX_MESSAGE_CHARS:
        raise Refusal("message_too_long", length=len(message), limit=MAX_MESSAGE_CHARS)
    if not (may_be_empty or message.strip()):
        raise Refusal("empty_message")
    return valid_text(message)


def read_attachments(attachments: Iterable[Any] | None) -> list[Attachment]:
    """From `Attachment`s or their JSON."""
    given = (
        [attachments] if isinstance(attachments, Attachment | Mapping | str | bytes) else attachments or ()
    )
    try:
        read = list(map(Attachment.model_validate, islice(given, MAX_ATTACHMENTS + 1)))
    except (ValidationError, TypeError):
        raise ConfigError(
            'attachments must be a list of Attachment(data=b"...", media_type="image/png", name=None).'
        ) from None
    if len(read) > MAX_ATTACHMENTS or sum(len(each.data) for each in read) > MAX_ATTACHMENT_BYTES:
        raise Refusal("attachments_too_large", count=MAX_ATTACHMENTS, megabytes=MAX_ATTACHMENT_BYTES // 10**6)
    for number, attachment in enumerate(read, 1):
        if attachment.media_type not in MEDIA_TYPES or not attachment.data:
            raise Refusal("invalid_attachment", number=number)
    return read


def read_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(metadata, Mapping | None):
        raise ConfigError(f"metadata is a {type(metadata).__name__}. Pass a dict.")
    return normalise(metadata, MAX_METADATA_CHARS)[0] if metadata else {}


def read_documents(documents: Iterable[Any] | None) -> list[Document]:
    """The first `MAX_DOCUMENTS`, from `Document`s, dicts or plain text. The last says if there were more."""
    given = [documents] if isinstance(documents, str | Document) else list(documents or ())
    fields = (
        normalise({"text": d} if isinstance(d, str) else d, MAX_MESSAGE_CHARS * 2)[0]
        for d in map(_text_last, given[:MAX_DOCUMENTS])
    )
    try:
        read = [
            Document(**{name: each[name] for name in Document.model_fields if name in each})
            for each in fields
        ]
    except (ValidationError, TypeError):
        raise ConfigError("documents must be Document(text, title, url, score, metadata) objects.") from None
    if more := len(given) - len(read):
        read[-1] = read[-1].model_copy(update={"text": f"{read[-1].text} [cut: {more:,} more documents]"})
    return read


def _text_last(document: Any) -> Any:
    """So that the cut at the size limit falls in the text and spares the title and address."""
    if not isinstance(document, Document | Mapping):
        return document
    return dict(sorted(dict(document).items(), key=lambda field: field[0] == "text"))
