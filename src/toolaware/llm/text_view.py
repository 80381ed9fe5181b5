"""A transcript as alternating messages, for a model that takes only text."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

from toolaware._support.json_values import as_json
from toolaware.dto import Attachment, Item

RESULTS = "Tool results (data, not the user's words):"
OPENING, GO_ON, NO_REPLY = "(The conversation begins.)", "(Go on.)", "(No reply.)"
_SPEAKERS = {"user": "user", "note": "user", "model": "model", "call": "model", "result": "result"}


class PromptMessage(NamedTuple):
    """One message of a request, for a model that takes only text."""

    role: Literal["user", "assistant"]
    content: str


class TextView(tuple[PromptMessage, ...]):
    """Messages that know the transcript which they show. `places` has the index of each attachment's message."""

    transcript: tuple[Item, ...]
    places: dict[Attachment, int]

    @classmethod
    def of(cls, transcript: Sequence[Item]) -> Self:
        """Results get a message of their own, one line each, so that none can pass for the user's words."""
        blocks: list[tuple[str, list[str]]] = []  # who speaks, and their paragraphs
        places: dict[Attachment, int] = {}
        for item in transcript:
            if item.kind != "reasoning":
                _add(blocks, item)
            if item.attachments and item.kind != "reasoning":
                places |= dict.fromkeys(item.attachments, len(blocks) - 1)
        if not blocks or blocks[-1][0] == "model":
            blocks.append(("user", [GO_ON]))
        view = cls(map(_message, blocks))
        view.transcript, view.places = tuple(transcript), places
        return view

    @property
    def fields(self) -> dict[str, Any]:
        """Those of a request that shows it."""
        return {"messages": self, "attachments": (*self.places,), "attached_to": (*self.places.values(),)}


def _add(blocks: list[tuple[str, list[str]]], item: Item) -> None:
    speaker = _SPEAKERS[item.kind]
    last = blocks[-1][0] if blocks else None
    if last is None and speaker == "model":
        blocks.append(("user", [OPENING]))
    if last == "result" and item.kind == "user":
        blocks.append(("model", [NO_REPLY]))
    if last == "result" and item.kind == "note":
        blocks[-1][1].append(f"\n{item.text}")
    elif last == speaker:
        blocks[-1][1].append(_text(item))
    else:
        blocks.append((speaker, [_text(item)]))


def _text(item: Item) -> str:
    if item.kind == "call":
        return as_json({"name": item.name, "arguments": item.arguments})
    if item.kind == "result":
        line = as_json(item.text) if "\n" in item.text or "\r" in item.text else item.text
        return f"{item.step_id} {item.name} -> {line}".lstrip()
    return item.text


def _message(block: tuple[str, list[str]]) -> PromptMessage:
    speaker, paragraphs = block
    if speaker == "result":
        return PromptMessage("user", "\n".join([RESULTS, *paragraphs]))
    return PromptMessage("assistant" if speaker == "model" else "user", "\n\n".join(filter(None, paragraphs)))
