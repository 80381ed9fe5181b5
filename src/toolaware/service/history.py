"""A host's own history, in whatever shape its chat library stores it, as `Message`s."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from toolaware._support.json_values import as_json, cut, normalise
from toolaware.dto import Message
from toolaware.turn.inputs import MAX_MESSAGE_CHARS, Refusal

MAX_HISTORY_MESSAGES = 2_000
MAX_HISTORY_CHARS = 1_000_000

_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
_ROLES |= {"tool": "tool", "function": "tool", "human": "user", "ai": "assistant"}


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
