"""The one budget of a prompt, and how a result that does not fit it is shown."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from toolaware._support.json_values import as_json, cut, normalise
from toolaware.dto import ToolResult
from toolaware.llm.port import LLM
from toolaware.models import CHARS_PER_TOKEN
from toolaware.settings import Settings

DEFAULT_WINDOW = 128_000
ANSWER_TOKENS = 4_096
DENSE_CHARS_PER_TOKEN = 3  # as in JSON; a window is a hard limit, so it is judged with care
TEMPLATE_CHARS = 2_000
SMALL_MODEL_TOOLS = 8
STUB_CHARS = 200  # what is left of an old result


@dataclass(frozen=True)
class Limits:
    """What is left for a turn's next model call. `room` is the characters for the conversation and the results."""

    room: int
    all_tools: bool  # whether every tool that the user may call is offered
    steps_left: int
    rounds_left: int
    small_model: bool


def prompt_chars(settings: Settings, models: Iterable[LLM]) -> int:
    """How long a prompt may be for all of these models."""
    window = min(
        (getattr(llm, "context_window", None) or DEFAULT_WINDOW for llm in models), default=DEFAULT_WINDOW
    )
    usable = (window - min(ANSWER_TOKENS, window // 4)) * DENSE_CHARS_PER_TOKEN
    return min(usable, settings.context_tokens * CHARS_PER_TOKEN)


def result_text(step: ToolResult) -> str:
    return as_json(step.result) if step.success else f"FAILED ({step.error_code}): {step.error}"


def excerpt(step: ToolResult, text: str, limit: int) -> str:
    """`text`, which is this step's, or its start and end with what the whole is."""
    if len(text) <= limit:
        return text
    start = cut(text, max(limit - STUB_CHARS, 0) * 2 // 3).rpartition(" [cut: ")[0]
    end = text[len(text) - max(limit - STUB_CHARS, 0) // 3 :]
    # It begins between words, to leave no piece of an address that masking would then miss.
    end = end[min((at for sign in ' ,"' if (at := end.find(sign, 0, 200)) >= 0), default=0) :]
    shown = f"{len(start) + len(end):,} of {len(text):,} characters shown"
    return (
        f"{start} [cut: {shown}] [The gap is from offset {len(start)}. In all: {_outline(step.result)}] {end}"
    )


def stub(step: ToolResult) -> str | None:
    """An old result in a line, or `None` if it is no longer than that. It costs the same however large the result."""
    if not step.success:
        return None if len(text := result_text(step)) <= STUB_CHARS else cut(text, STUB_CHARS)
    start, size = normalise(step.result, STUB_CHARS)
    return (
        None
        if size < STUB_CHARS
        else f"{as_json(start)[: STUB_CHARS // 2]} [cut: in all, {_outline(step.result)}]"
    )


def _outline(value: Any, depth: int = 2) -> str:
    """Such as `{tickets: a list of 40 {id, title}, next}`."""
    if isinstance(value, list):
        first = f" {_outline(value[0], depth - 1)}" if value and isinstance(value[0], dict) else ""
        return f"a list of {len(value):,}{first}"
    if isinstance(value, dict):
        fields = (
            [
                as_json(name)[1:-1][:30]
                + (f": {_outline(item, depth - 1)}" if depth > 0 and isinstance(item, list | dict) else "")
                for name, item in zip(value, value.values(), strict=True)
            ][:8]
            if len(value) <= 100
            else []
        )
        return "{" + ", ".join(fields + [f"{len(value):,} fields"] * (len(fields) < len(value))) + "}"
    return f"a text of {len(value):,} characters" if isinstance(value, str) else "one value"
