"""How much of what earlier turns said and read goes into a turn's audit again.

It is in those turns' own audits, so only its latest part is repeated, and whatever this turn reaches for.
"""

import re
from collections.abc import Sequence
from typing import Any

from toolaware._support.json_values import as_json, is_small
from toolaware.dto import Attachment, Message, ToolResult
from toolaware.llm.port import PromptMessage
from toolaware.trust.fields import concealed
from toolaware.turn.budget import STUB_CHARS, stub
from toolaware.turn.journal import Inputs, is_instruction

MESSAGE_CHARS = 50  # what a message takes beside its text
_MESSAGE_START = re.compile(r"\n(?:user|assistant|tool|system): ")


def described(attachments: Sequence[Attachment]) -> dict[str, Any]:
    """An event's field for these: their type, size and digest, and never their bytes."""
    return {"attachments": [attachment.described() for attachment in attachments]} if attachments else {}


class Earlier:
    """One turn's `history` and `recalled`, within `room` characters each. `is_whole` if nothing had to go."""

    def __init__(self, inputs: Inputs, room: int) -> None:
        self.is_whole = True
        self._room = room
        kept: list[dict[str, Any]] = []
        for message in reversed(inputs.history):
            size = 0 if is_instruction(message) else len(message.content) + MESSAGE_CHARS
            if size > self._room:
                break
            self._room -= size
            kept.append(self._message(message))
        self.fields: dict[str, Any] = {"history": kept[::-1], "recalled": None}
        self.left_out = left_out = inputs.history[: len(inputs.history) - len(kept)]
        if left_out:
            self.is_whole = False
            self.fields["left_out"] = {
                "messages": len(left_out),
                "untrusted": any(message.untrusted or message.attachments for message in left_out),
                "instructions": [m.content for m in left_out if m.role == "system" and is_instruction(m)],
                "has_results": any(result.success for message in left_out for result in message.results),
            }
        if inputs.conversation_id or inputs.recalled.results:
            self._room = room
            results = {"results": list(map(self._result, inputs.recalled.results))}
            self.fields["recalled"] = inputs.recalled.model_dump(exclude={"seqs", "results"}) | results
        if not self.is_whole:
            self.fields["partial"] = True

    def _message(self, message: Message) -> dict[str, Any]:
        said: dict[str, Any] = {
            "role": message.role,
            "content": message.content,
            "untrusted": message.untrusted,
        }
        if message.results:
            said["results"] = list(map(self._result, message.results))
        items = [item for item in message.transcript if item.kind != "reasoning"]
        if items and len(text := as_json(items)) <= self._room:  # as text, it is redacted in one pass
            self._room, said["transcript"] = self._room - len(text) // 4, text
        elif items:
            self.is_whole = False
        return said | described(message.attachments)

    def _result(self, result: ToolResult) -> dict[str, Any]:
        kept = {name: getattr(result, name) for name in ("step_id", "tool_id", "args", "success", "result")}
        if not result.success:
            kept |= {"error": result.error, "error_code": result.error_code}
        if result.untrusted_fields:
            kept |= {"untrusted_fields": result.untrusted_fields, "handle": result.handle}
        if result.citations:
            kept["citations"] = [citation.model_dump(include={"url"}) for citation in result.citations]
        if (size := len(as_json(kept))) > self._room and size > 3 * STUB_CHARS:
            self.is_whole, size = False, 2 * STUB_CHARS
            short = stub(concealed(result)) if result.success else None
            kept |= {"result": short or result.result, "citations": []}
            if not is_small(result.args, STUB_CHARS * 5):
                kept["args"] = {}
        self._room -= size
        return kept


def latest_messages(messages: Sequence[PromptMessage], room: int) -> list[dict[str, str]]:
    """A prompt's last message, and those before it that fit `room`. The rest is counted in their place."""
    first = len(messages) - 1
    while first and (room := room - len(messages[first - 1].content) - MESSAGE_CHARS) >= 0:
        first -= 1
    size = sum([len(message.content) for message in messages[:first]])
    cut = [PromptMessage("user", f"[cut: {first:,} earlier messages, of {size:,} characters]")] * bool(first)
    return [{"role": role, "content": content} for role, content in (*cut, *messages[first:])]


def latest_text(text: str, room: int) -> str:
    """The last messages of a transcript that fit `room`, after the note of the cut."""
    if len(text) <= room:
        return text
    # A cut inside one could part a secret from its name.
    found = _MESSAGE_START.search(text, len(text) - room)
    start = found.start() + 1 if found else len(text)
    return f"[cut: {start:,} earlier characters]\n{text[start:]}".rstrip()
