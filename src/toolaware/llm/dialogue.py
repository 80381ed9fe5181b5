"""A request's transcript as every API wants it: in steps, under wire names and ids, with valid reasoning."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

from toolaware._support import exact_json
from toolaware._support.json_schema import Json
from toolaware.dto import Item, Reasoning
from toolaware.llm.drafts import DraftCall
from toolaware.llm.names import wire_names
from toolaware.llm.port import LLMRequest, ToolCall
from toolaware.llm.schemas import tool_schema
from toolaware.llm.text_view import GO_ON, OPENING

_AFRESH = "+afresh"  # ends the prefix of reasoning that was made after the provider refused the earlier
# The first plain words of each field that holds reasoning, in its JSON.
_THOUGHT = re.compile(
    r'"(?:thinking|text|summary|data|encrypted_content|reasoning\w*|\w*signature)": "'
    r"""(?:\\.|[^"\\])*?([^"\\']{12,24})"""
)


class Call(NamedTuple):
    id: str
    name: str
    arguments: Json


@dataclass(slots=True)
class Step:
    """One answer of the model's, and all that it is told after it. The first step has no answer."""

    text: str = ""
    calls: list[Call] = field(default_factory=list)
    reasoning: Any = None  # what goes back with the answer, in the adapter's own form
    results: list[Item] = field(default_factory=list)  # one for each call, in order
    said: list[Item] = field(default_factory=list)  # the user's words, and notes

    @property
    def is_answered(self) -> bool:
        return bool(self.text or self.calls)

    @property
    def outcomes(self) -> Iterator[tuple[Call, Item]]:
        return zip(self.calls, self.results, strict=True)

    def replayed(self, blocks: Any, kinds: Sequence[str], call_kind: str, id_key: str) -> list[Json] | None:
        """The stored `blocks` of these kinds, with this step's call ids. `None` if they are not its answer."""
        if not isinstance(blocks, list):
            return None
        kept = [dict(block) for block in blocks if isinstance(block, dict) and block.get("type") in kinds]
        calls = [block for block in kept if block["type"] == call_kind]
        if len(calls) != len(self.calls):
            return None
        for block, call in zip(calls, self.calls, strict=True):
            block[id_key] = call.id
        return kept or None


class Dialect(NamedTuple):
    """How one model wants a conversation."""

    maker: str
    call_id: str  # the pattern of the ids that it takes
    plain_keys: bool
    gapless: bool  # whether reasoning may go back only as one unbroken run
    tool: Callable[[str, str, Json], Json]
    replay: Callable[[Any, Step], Any]  # stored reasoning as it can be sent with that step, or `None`


class Dialogue:
    """The `tools` and `steps` of one request, and the way back for its answer."""

    def __init__(self, request: LLMRequest, dialect: Dialect) -> None:
        self._request, self._dialect, self._items = request, dialect, request.transcript
        self._names = wire_names(request.tool_names)
        self._keys: dict[str, dict[str, str]] = {}  # by tool, the own name of each renamed argument
        self._digests: list[str] = []
        self._mark = ""
        self.tools: list[Json] = []
        for spec in request.tools:
            schema, self._keys[spec.name] = tool_schema(spec.parameters, plain_keys=dialect.plain_keys)
            description = spec.description.strip() or spec.name
            self.tools.append(dialect.tool(self._names[spec.name], description, schema))
        self.steps = [Step()]
        self._attach(self._group())

    def bind(self, data: Any) -> Reasoning | None:
        """The reasoning of the answer to this request."""
        if not data:
            return None
        prefix = self._digest(len(self._items)) + self._mark
        return Reasoning(maker=self._dialect.maker, prefix=prefix, data=data)

    def restore(self, call: DraftCall) -> ToolCall:
        """A call of the answer, under the registry's names."""
        name = next((own for own, wire in self._names.items() if wire == call.name), call.name)
        arguments = call.arguments
        if keys := self._keys.get(name):
            with suppress(ValueError, AttributeError, RecursionError):  # the turn judges what is no object
                given = exact_json.loads(arguments, repair=True) if isinstance(arguments, str) else arguments
                arguments = {keys.get(key, key): value for key, value in given.items()}
        return ToolCall(name, arguments, call.id if isinstance(call.id, str) else "")

    def drop_reasoning(self) -> bool:
        """Leave out all reasoning, here and in the requests that follow this one. False if there is none."""
        if not any(step.reasoning for step in self.steps):
            return False
        _forget(self.steps)
        self._mark = _AFRESH
        return True

    def unquoted(self, message: str) -> str:
        """A server's error, up to where it begins to quote reasoning."""
        stored = [item.reasoning.data for item in self._items if item.reasoning]
        for words in _THOUGHT.findall(json.dumps(stored, ensure_ascii=False, default=str)):
            if words in message:
                message = f"{message.partition(words)[0]}[reasoning]"
        return message

    def _group(self) -> dict[int, int]:
        """Fill `steps`. Returns, by step, the place of the reasoning item that leads it."""
        leads: dict[int, int] = {}
        lead = None
        for at, item in enumerate(self._items):
            if item.kind == "reasoning":
                lead = at
                continue
            if item.kind == "result":
                self.steps[-1].results.append(item)
            elif item.kind in ("user", "note"):
                self.steps[-1].said.append(item)
            elif item.kind == "call":
                self._answering().calls.append(self._call(item))
            elif item.text.strip():
                step = self._answering()
                if step.is_answered:  # the stored answer lacks this text
                    leads.pop(len(self.steps) - 1, None)
                step.text = f"{step.text}\n\n{item.text}" if step.text else item.text
            else:
                continue
            if lead is not None and item.kind in ("model", "call"):
                leads[len(self.steps) - 1] = lead
            lead = None
        if not (self.steps[-1].results or self.steps[-1].said):
            self.steps[-1].said.append(Item(kind="note", text=GO_ON))
        return leads

    def _answering(self) -> Step:
        last = self.steps[-1]
        if not (last.is_answered or last.said):
            last.said.append(Item(kind="note", text=OPENING))
        if last.results or last.said:
            self.steps.append(Step())
        return self.steps[-1]

    def _call(self, item: Item) -> Call:
        call_id = item.call_id
        if not re.fullmatch(self._dialect.call_id, call_id):
            call_id = sha256(call_id.encode(errors="replace")).hexdigest()[:9]  # which every API takes
        name = self._names.get(item.name) or wire_names([*self._names.values(), item.name])[item.name]
        keys = {own: wire for wire, own in self._keys.get(item.name, {}).items()}
        return Call(call_id, name, {keys.get(key, key): v for key, v in item.arguments.items()})

    def _attach(self, leads: Mapping[int, int]) -> None:
        """Give each step the reasoning that this model made for it, if nothing before it has changed."""
        for index, at in leads.items():
            step, stored = self.steps[index], self._items[at].reasoning
            if stored is None or stored.maker != self._dialect.maker:
                continue
            if stored.data is not None and stored.prefix.removesuffix(_AFRESH) == self._digest(at):
                step.reasoning = self._dialect.replay(stored.data, step)
            is_gap = self._dialect.gapless and not step.reasoning
            if is_gap or stored.prefix.endswith(_AFRESH):
                _forget(self.steps[:index])

    def _digest(self, end: int) -> str:
        """Of all that the model is shown before the item at `end`, except reasoning."""
        if not self._digests:
            running = sha256(_encoded([self._request.system, self._request.schema, self.tools]))
            self._digests.append(running.hexdigest())
            for item in self._items:
                if item.kind != "reasoning":
                    running.update(_encoded(_shown(item)))
                self._digests.append(running.hexdigest())
        return self._digests[end]


def uses_tools(request: LLMRequest) -> bool:
    return bool(request.tools) or any(item.kind == "call" for item in request.transcript)


def has_failed(item: Item) -> bool:
    return item.kind == "result" and item.status != "success"


def _forget(steps: Sequence[Step]) -> None:
    for step in steps:
        step.reasoning = None


def _shown(item: Item) -> list[Any]:
    files = [attachment.sha256 for attachment in item.attachments]
    return [item.kind, item.text, item.call_id, item.name, item.arguments, has_failed(item), files]


def _encoded(value: Any) -> bytes:
    return json.dumps(value, default=dict).encode()
