"""A caller's arguments, checked against the limits and made plain."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from toolaware.dto import Agent, Document, Message, TurnError, User
from toolaware.dto.base import valid_text
from toolaware.errors import ConfigError
from toolaware.plain import as_json, cut, normalise

MAX_MESSAGE_CHARS = 100_000
MAX_ID_CHARS = 200
MAX_HISTORY_MESSAGES = 2_000
MAX_HISTORY_CHARS = 1_000_000
MAX_METADATA_CHARS = 20_000
MAX_DOCUMENTS = 100

_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
_ROLES |= {"tool": "tool", "function": "tool", "human": "user", "ai": "assistant"}


class Refusal(Exception):
    """The turn is refused whole."""

    def __init__(self, code: str, message: str, retry_after: float | None = None) -> None:
        self.error = TurnError(code=code, message=message, retry_after=retry_after)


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
            raise Refusal("invalid_id", f"The {name} must be 1 to {MAX_ID_CHARS} printable characters.")


def read_message(message: object) -> str:
    if not isinstance(message, str):
        raise ConfigError(
            f"The message is a {type(message).__name__}. Pass text; earlier messages go in history=."
        )
    if len(message) > MAX_MESSAGE_CHARS:
        limit = f"{len(message):,} characters, and the limit is {MAX_MESSAGE_CHARS:,}"
        raise Refusal("message_too_long", f"The message has {limit}. Please shorten it.")
    if not message.strip():
        raise Refusal("empty_message", "The message is empty. Please write something.")
    return valid_text(message)


def read_history(history: Iterable[Any] | None) -> list[Message]:
    """`Message`s from ours or the SDKs'. Past the limits the oldest are dropped, and that is stated."""
    if isinstance(history, str | bytes | Mapping):
        raise Refusal("invalid_history", "The history must be a list of messages.")
    items = list(history or ())
    kept: list[Message] = []
    room, position = MAX_HISTORY_CHARS, len(items)
    while position and room > 0 and len(kept) < MAX_HISTORY_MESSAGES:
        position -= 1
        for message in reversed(list(_messages(items[position], position))):
            content = cut(message.content, MAX_MESSAGE_CHARS)
            room -= len(content)
            kept.append(
                message if content is message.content else Message(message.role, content, message.untrusted)
            )
    if position:
        # What is kept may have been made from a tool message that is dropped.
        marked = any(m.untrusted for i, item in enumerate(items[:position]) for m in _messages(item, i))
        kept.append(Message("system", f"[cut: {position:,} earlier messages]", marked))
    return kept[::-1]


def _messages(item: Any, position: int) -> Iterator[Message]:
    if isinstance(item, Message):
        if item.content.strip() or item.untrusted:
            yield item
        return
    item = item.model_dump() if isinstance(item, BaseModel) else item
    kind = str(item.get("type", "")) if isinstance(item, Mapping) else ""
    if kind.endswith(("_output", "_call")) and "role" not in item:  # items of the Responses API
        if kind != "function_call":
            yield Message("tool", _text(item.get("output", item.get("results"))))
        return
    if kind == "reasoning":
        return
    role: Any = _ROLES.get(str(item.get("role", kind)).lower()) if isinstance(item, Mapping) else None
    if role is None:
        raise Refusal(
            "invalid_history", f"History item {position} needs a role (user, assistant, tool or system)."
        )
    content = item.get("content")
    blocks = content if isinstance(content, list) else [content]
    results = [
        b for b in blocks if isinstance(b, Mapping) and str(b.get("type")).endswith(("_result", "document"))
    ]
    for block in results:
        yield Message("tool", _text(block.get("content")))
    text = _text([block for block in blocks if block not in results])
    if role == "tool" or item.get("untrusted") or text.strip():
        yield Message(role, text or (_text(content) if role == "tool" else ""), bool(item.get("untrusted")))


def _text(content: Any) -> str:
    """The text in a message's content. Images, tool calls and thinking have none."""

    def part(block: Any) -> str:
        block = block.model_dump() if isinstance(block, BaseModel) else block
        if isinstance(block, Mapping) and "type" in block:
            return str(block.get("text") or block.get("refusal") or "")
        return block if isinstance(block, str) else "" if block is None else as_json(normalise(block)[0])

    return "\n".join(filter(None, map(part, content if isinstance(content, list) else [content])))


def read_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(metadata, Mapping | None):
        raise ConfigError(f"metadata is a {type(metadata).__name__}. Pass a dict.")
    return normalise(metadata, MAX_METADATA_CHARS)[0] if metadata else {}


def read_documents(documents: Iterable[Any] | None) -> list[Document]:
    """The first `MAX_DOCUMENTS`, from `Document`s, dicts or plain text."""
    given = [documents] if isinstance(documents, str | Document) else list(documents or ())[:MAX_DOCUMENTS]
    fields = (
        normalise({"text": d} if isinstance(d, str) else d, MAX_MESSAGE_CHARS * 2)[0]
        for d in map(_text_last, given)
    )
    try:
        return [
            Document(**{name: each[name] for name in Document.model_fields if name in each})
            for each in fields
        ]
    except (ValidationError, TypeError):
        raise ConfigError("documents must be Document(text, title, url, score, metadata) objects.") from None


def _text_last(document: Any) -> Any:
    """So that the cut at the size limit falls in the text and spares the title and address."""
    if not isinstance(document, Document | Mapping):
        return document
    return dict(sorted(dict(document).items(), key=lambda field: field[0] == "text"))
