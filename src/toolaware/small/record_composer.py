"""Phase 6 without a model: code sets the results out, so that no value can be misstated or misplaced."""

import json
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, nullcontext
from typing import Any

from toolaware._support.json_values import cut
from toolaware.dto import ContextBundle, OutcomeSummary, ToolResult
from toolaware.errors import ConfigError
from toolaware.notices.catalogue import Words
from toolaware.phases.final_composer import LLMComposer
from toolaware.turn.notes import tool_name
from toolaware.turn.phases import FinalComposer
from toolaware.turn.steps import SIGNED_IN
from toolaware.turn.turn import Turn

VALUE_CHARS = 300  # a longer text is prose: a model's to read where it stands alone, and cut in a list
_LINES_A_RECORD = 10  # on average, so that nested lists cannot multiply the limit
_NAMES = ("title", "name", "subject")
_BETWEEN = " · "
_MOMENT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d[\d:.+Z-]*")
# What Markdown acts on or a renderer links, and what could pass for the start of another field.
_ACTIVE = re.compile(r"[\\`*_\[\]<>|~$@·]|&#?\w+;|//|\.[^\W\d]|:[^\s\d]|^[-+=#](?!\d)|^\d+[.)](?: |$)")
_JOINERS = "\u200c\u200d"  # part of the spelling of some scripts, and of emoji


class RecordComposer:
    """Has code write the reply: it lists the records that tools returned, under a line that names each call.

    It is the default for a model whose `prompt_set` is `"small"`, unless you set `always_compose` or give the
    composer or the summarizer an object, a template or a model of its own. The reply draws no conclusion, shows
    every field that the user may see, and ignores an agent's instructions. Text that could pass for Markdown or
    a link is shown as code.

    Args:
        max_records: A list is cut after this many, and a value after 300 characters. The reply says so.
        always: `False` leaves all replies to `otherwise` unless the model is small.
        otherwise: Writes every other reply: where no tool was called, no result is a list or an object, a
            result has a long text outside any list, or the turn has `documents` or `output=`.
    """

    def __init__(
        self, max_records: int = 50, *, always: bool = True, otherwise: FinalComposer | None = None
    ) -> None:
        if not isinstance(max_records, int) or max_records < 1:
            raise ConfigError(f"max_records is {max_records!r}. Pass a whole number above 0.")
        self.max_records, self.always, self.otherwise = max_records, always, otherwise or LLMComposer()

    async def sets_out(self, turn: Turn) -> bool:
        """Whether code writes this turn's reply. Documents, prose and a typed answer need a model."""
        if not (self.always or (await turn.limits()).prompt_set.templates == "small"):
            return False
        if turn.documents or turn.output_schema or isinstance(turn.draft, str):
            return False
        steps = turn.trace.steps
        if not any(step.success for step in steps):
            return bool(steps)  # a small model would report what it set out to do
        results = [step.result for step in await _listed(turn)]
        return any(isinstance(r, dict | list) for r in results) and not any(map(_has_prose, results))

    async def compose(
        self, turn: Turn, context: ContextBundle, summary: OutcomeSummary | None
    ) -> AsyncIterator[str]:
        if await self.sets_out(turn):
            yield await self._reply(turn)
            return
        pieces: Any = self.otherwise.compose(turn, context, summary)
        async with aclosing(pieces) if hasattr(pieces, "aclose") else nullcontext():
            async for piece in pieces:
                yield piece

    async def _reply(self, turn: Turn) -> str:
        words, tools, parts = turn.words, await turn.tools(), []
        for step in await _listed(turn):
            layout, value = _Layout(words, self.max_records), _unwrapped(step)
            tool = tool_name(step.tool_id, getattr(tools.get(step.tool_id), "title", None))
            key = "records.lead_with" if step.args else "records.lead"
            parts.append(words.say(key, tool=tool, arguments=layout.fields(step.args, ", ")))
            parts.append("\n".join(layout.lines(value)) if value != [] else words.say("records.none"))
        # Code's note follows, and says what became of each step that failed.
        return "\n\n".join(parts) or words.say("records.failed")


async def _listed(turn: Turn) -> list[ToolResult]:
    """The steps that worked, less a sign-in and those whose result code appends to any reply."""
    tools, steps = await turn.tools(), (s for s in turn.trace.steps if s.result != SIGNED_IN)
    return [s for s in steps if s.success and not getattr(tools.get(s.tool_id), "verbatim", False)]


def _unwrapped(step: ToolResult) -> Any:
    """The list in `{"orders": [...]}` if the tool's name says that word. Another, such as "errors", is news."""
    if isinstance(step.result, dict) and len(step.result) == 1:
        [(name, value)] = step.result.items()
        if isinstance(value, list) and name.lower() in step.tool_id.lower():
            return value
    return step.result


def _has_prose(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_prose, value.values()))
    return isinstance(value, str) and len(value) > VALUE_CHARS


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list) and bool(value)


class _Layout:
    """One result as a Markdown list: a line for each record, with whatever it holds indented below."""

    def __init__(self, words: Words, most: int) -> None:
        self._words, self._most, self._lines_left = words, most, most * _LINES_A_RECORD

    def lines(self, value: Any, indent: str = "") -> Iterator[str]:
        if not _is_nested(value):
            yield f"{indent}- {self._value(value)}"
            return
        entries = value.items() if isinstance(value, dict) else ((None, item) for item in value)
        for number, (name, item) in enumerate(entries):
            if number == self._most or not self._lines_left:
                yield f"{indent}- {self._more(len(value) - number)}"
                return
            self._lines_left -= 1
            head, below = self._record(item)
            head = f"{_label(name)}: {head}" if name is not None else head or f"({number + 1})"
            yield f"{indent}- {head}".rstrip()
            yield from self.lines(below, f"{indent}  ") if below else ()

    def _record(self, item: Any) -> tuple[str, Any]:
        """What goes on its line, and what goes below."""
        if not _is_nested(item):
            return self._value(item), None
        if isinstance(item, list):
            return "", item
        flat = {name: value for name, value in item.items() if not _is_nested(value)}
        below = {name: value for name, value in item.items() if name not in flat}
        name = next((name for name in _NAMES if isinstance(flat.get(name), str)), None)
        head = [f"**{self._value(flat.pop(name))}**"] if name else []
        return _BETWEEN.join(filter(None, [*head, self.fields(flat, _BETWEEN)])), below

    def fields(self, record: dict[str, Any], between: str) -> str:
        shown = [f"{_label(name)}: {self._value(record[name])}" for name in [*record][: self._most]]
        left_out = len(record) - len(shown)
        return between.join([*shown, self._more(left_out)] if left_out else shown)

    def _more(self, count: int) -> str:
        return self._words.say("records.more", count=count)

    def _value(self, value: Any) -> str:
        if value is None or isinstance(value, bool):
            return self._words.say(f"value.{json.dumps(value)}")
        if value in ([], {}) or (isinstance(value, str) and not value.strip()):
            return self._words.say("value.empty")
        if not isinstance(value, str):
            return _text(json.dumps(value, ensure_ascii=False))
        return value.replace("T", " ") if len(value) < 50 and _MOMENT.fullmatch(value) else _text(value)


def _label(name: str) -> str:
    """Only a name in snake case is put into words: any other may be data."""
    return _text(name.replace("_", " ") if re.fullmatch("[a-z]+(?:_[a-z]+)+", name) else name)


def _text(text: str) -> str:
    """`text` on one line, as code if it could be taken for markup.

    Backslashes would do that too, but would hide an address or a placeholder from the redactor.
    """
    text = " ".join(cut(text, VALUE_CHARS).split())
    text = "".join(c if c.isprintable() or c in _JOINERS else json.dumps(c)[1:-1] for c in text)
    if not _ACTIVE.search(text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
