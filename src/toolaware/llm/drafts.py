"""An answer as it arrives, and as it is taken out of an error that stands for one."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from toolaware._support.json_schema import Json
from toolaware.llm.failures import bad_output, is_filtered
from toolaware.llm.port import LLMRequest

MALFORMED = "malformed_call"  # the name of a call that cannot be read

_FUNCTION = re.compile(r"\s*<function=([\w.-]++)>?\s*")  # Llama's own form, which Groq passes on


@dataclass(slots=True)
class DraftCall:
    name: str
    arguments: Any = ""
    index: Any = None
    id: Any = ""
    extra: Any = None  # Gemini's signature


@dataclass(slots=True)
class Draft:
    """`complete` is set by the API's terminal event and by nothing else."""

    text: list[str] = field(default_factory=list)
    calls: list[DraftCall] = field(default_factory=list)
    finish: Literal["stop", "length", "refusal"] = "stop"
    usage: Json = field(default_factory=dict)
    model: str | None = None  # as the answer names it
    complete: bool = False
    rejected: str | None = None  # what is known of a call that the provider would not pass on
    asides: dict[Any, str] = field(default_factory=dict)  # text that is not the answer, by its position
    blocks: list[Json] = field(default_factory=list)  # the answer in the API's own parts
    thoughts: Json = field(default_factory=dict)  # or the fields of its message that hold reasoning

    @property
    def has_reasoned(self) -> bool:
        return bool(self.thoughts) or any(part["type"] in ("thinking", "reasoning") for part in self.blocks)

    def take_model(self, event: Json) -> None:
        """Note the model that a body or an event names."""
        for part in (event, event.get("response"), event.get("message")):
            if isinstance(part, dict) and isinstance(part.get("model"), str):
                self.model = part["model"] or self.model

    def take_error(self, error: Json, request: LLMRequest) -> bool:
        """Take in an error that is the model's answer or a filter's verdict. False for any other."""
        written = error.get("failed_generation")
        written = written if isinstance(written, str) else ""
        if is_filtered(error):
            self.finish, self.calls = "refusal", []
        elif error.get("code") == "json_validate_failed" and request.schema is not None:
            self.text = [written]
        elif error.get("code") in ("tool_use_failed", "output_parse_failed"):
            self.rejected = written.strip() or str(error.get("message"))
        else:
            return False
        self.complete = True
        return True

    def settle(self, request: LLMRequest) -> None:
        """Put a rejected call among the calls, for the turn to judge and repair like any other."""
        if self.rejected is None:
            return
        if not request.tools:
            raise bad_output(f"the model wrote a tool call where none was offered: {self.rejected}")
        # What cannot be read goes as a call too: as text, it could be shown to the user as the reply.
        unreadable = [DraftCall(MALFORMED, self.rejected)]
        # Calls that came before it may be only a part of the plan, or be repeated in it.
        self.calls = unreadable if self.calls else _written_calls(self.rejected) or unreadable


def _written_calls(text: str) -> list[DraftCall]:
    """The calls that make up all of `text`, or else none."""
    try:
        if _FUNCTION.match(text):
            parts = [part for part in text.split("</function>") if part.strip()]
            heads = [(_FUNCTION.match(part), part) for part in parts]
            calls = [DraftCall(head[1], json.loads(part[head.end() :])) for head, part in heads if head]
            return calls if len(calls) == len(parts) else []
        value = json.loads(text.removeprefix("<tool_call>").removesuffix("</tool_call>"))
        return [
            DraftCall(str(call["name"]), call["arguments" if "arguments" in call else "parameters"])
            for call in (value if isinstance(value, list) else [value])
        ]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


def count(usage: Any, *path: str) -> int:
    """A figure from a usage report, or 0 where the server left it out."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return usage if isinstance(usage, int) and usage > 0 else 0
