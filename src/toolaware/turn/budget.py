"""The one budget of a prompt, and how a result that does not fit it is shown."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from toolaware._support.json_values import as_json, cut, normalise
from toolaware.dto import ToolResult
from toolaware.llm.port import LLM
from toolaware.models import CHARS_PER_TOKEN
from toolaware.prompts import PromptSet
from toolaware.settings import Settings

DEFAULT_WINDOW = 128_000
ANSWER_TOKENS = 4_096
DENSE_CHARS_PER_TOKEN = 3  # as in JSON; a window is a hard limit, so it is judged with care
TEMPLATE_CHARS = 3_000  # a template's own words, and the library's own tools
ITEM_CHARS = 30  # what a request's format puts around a call or a result
STUB_CHARS = 200  # what is left of an old result
_STUB_NOTE = " [cut: in all, "


@dataclass(frozen=True)
class Limits:
    """What is left for a turn's next model call. `room` is the characters for the conversation and the results."""

    room: int
    all_tools: bool  # whether every tool that the user may call is offered
    steps_left: int
    rounds_left: int
    prompt_set: PromptSet  # of the planner's model
    message_chars: int  # the most of the user's message that a prompt can hold
    # The characters that each earlier message takes once its results have shrunk.
    history_sizes: Sequence[int]


def smallest_window(models: Iterable[LLM]) -> int:
    windows = (getattr(llm, "context_window", None) or DEFAULT_WINDOW for llm in models)
    return min(windows, default=DEFAULT_WINDOW)


def prompt_chars(settings: Settings, window: int) -> int:
    """How long a prompt may be."""
    usable = (window - min(ANSWER_TOKENS, window // 4)) * DENSE_CHARS_PER_TOKEN
    return min(usable, settings.context_tokens * CHARS_PER_TOKEN)


def _ends(text: str, limit: int) -> tuple[str, str]:
    """The start and the end of `text`, each parted from it between words: a piece of an address escapes masking."""
    start = cut(text, limit * 2 // 3).rpartition(" [cut: ")[0]
    end = text[len(text) - limit // 3 :]
    return start, end[min((at for sign in ' ,"' if (at := end.find(sign, 0, 200)) >= 0), default=0) :]


def shortened(text: str, limit: int, about: Callable[[int], str] = lambda gap: "") -> str:
    """`text`, or its start and end with the cut stated. `about` says more, given where the gap begins."""
    if len(text) <= max(limit, STUB_CHARS):
        return text
    start, end = _ends(text, max(limit - STUB_CHARS, 0))
    return (
        f"{start} [cut: {len(start) + len(end):,} of {len(text):,} characters shown] {about(len(start))}{end}"
    )


def result_text(step: ToolResult) -> str:
    """JSON, so that no output can pass for anything else."""
    return as_json(step.result) if step.success else f"FAILED ({step.error_code}): {as_json(step.error)}"


def excerpt(step: ToolResult, text: str, limit: int) -> str:
    """`text`, which is this step's, or its start and end with what the whole is."""
    return shortened(
        text, limit, lambda gap: f"[The gap is from offset {gap}. In all: {_outline(step.result)[:110]}] "
    )


def is_stub(step: ToolResult) -> bool:
    """Whether the result has already been replaced by its line."""
    return isinstance(text := step.result, str) and len(text) <= STUB_CHARS and _STUB_NOTE in text


def stub(step: ToolResult) -> str | None:
    """An old result in a line, or `None` if it is no longer than that. It costs the same however large the result."""
    if not step.success:
        return result_text(step.model_copy(update={"error": cut(step.error or "", STUB_CHARS // 2)}))
    if is_stub(step):
        return str(step.result)
    start, size = normalise(step.result, STUB_CHARS)
    if size < STUB_CHARS:
        return None
    # It ends between words, to leave no piece of an address that masking would then miss.
    start = cut(as_json(start), STUB_CHARS // 2).rsplit(" [cut: ", 1)[0]
    return f"{start}{_STUB_NOTE}{_outline(step.result)}"[: STUB_CHARS - 1] + "]"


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
