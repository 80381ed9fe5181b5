"""Another library's calls and outputs, and which output answers which call."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from toolaware._support.json_values import normalise
from toolaware.dto import Message
from toolaware.dto.transcript import Item

MAX_ARGUMENT_CHARS = 50_000
NO_RESULT = "No result of this call was kept."


@dataclass(eq=False)
class Call:
    """A call as a model wrote it. Its `id` may be blank, or be that of other calls too."""

    id: str
    name: str
    arguments: Any
    untrusted: bool = False


@dataclass(eq=False)
class Output:
    """Text from outside. A tool's result `answers` a call, while a document or an unknown block does not."""

    text: str
    answers: bool = False
    id: str = ""
    name: str = ""
    failed: bool = False
    call: Call | None = None  # where one block holds both


Part = Message | Call | Output


def with_calls(items: list[list[Part]]) -> list[list[Message]]:
    """Each item's messages. A call goes with its output, or stays in its place if it never got one."""
    calls = _pairs(items)
    answered = set(calls.values())
    return [
        [_message(part, calls) for part in parts if not (isinstance(part, Call) and part in answered)]
        for parts in items
    ]


def _pairs(items: list[list[Part]]) -> dict[Output, Call]:
    waiting, pairs = _Waiting(), {}
    for parts in items:
        if waiting.holds_an_id_of(part for part in parts if isinstance(part, Call)):
            waiting.end_response()
        for part in parts:
            if isinstance(part, Call):
                waiting.add(part)
            elif isinstance(part, Output):
                if part.answers and (call := waiting.take(part)):
                    pairs[part] = call
            elif part.role == "user":
                waiting.end_response()
    return pairs


class _Waiting:
    """The calls with no output so far. Those of the latest response come first, since ids can restart in each."""

    def __init__(self) -> None:
        self._latest: list[Call] = []
        self._earlier: dict[str, Call] = {}
        self._outputs_began = False

    def holds_an_id_of(self, calls: Iterable[Call]) -> bool:
        ids = {call.id for call in calls if call.id}
        return bool(ids) and any(call.id in ids for call in self._latest)

    def end_response(self) -> None:
        self._earlier |= {call.id: call for call in self._latest if call.id}
        self._latest, self._outputs_began = [], False

    def add(self, call: Call) -> None:
        if self._outputs_began:
            self.end_response()
        self._latest.append(call)

    def take(self, output: Output) -> Call | None:
        """The first call with the output's id, or else the first that neither its id nor its name rules out."""
        self._outputs_began = True
        if output.call in self._latest:
            self._latest.remove(output.call)
            return output.call
        same_id = [call for call in self._latest if output.id and call.id == output.id]
        if not same_id and output.id in self._earlier:
            return self._earlier.pop(output.id)
        possible = same_id or [call for call in self._latest if not (call.id and output.id)]
        named = [call for call in possible if output.name in ("", call.name)]
        call = next(iter(named or same_id), None)
        if call:
            self._latest.remove(call)
        return call


def _message(part: Part, calls: dict[Output, Call]) -> Message:
    if isinstance(part, Message):
        return part
    if isinstance(part, Call):
        items = _items(part.id, part.name, _plain(part.arguments), "outcome_unknown", NO_RESULT)
        return Message("assistant", "", part.untrusted, transcript=items)
    status = "tool_error" if part.failed else "success"
    if call := calls.get(part):
        items = _items(call.id or part.id, call.name, _plain(call.arguments), status)
    else:
        items = _items(part.id, part.name, {}, status) if part.name else []
    return Message("tool", part.text, transcript=items)


def _items(id: str, name: str, arguments: dict[str, Any], status: str, text: str = "") -> list[Item]:
    return [
        Item(kind="call", call_id=id, name=name, arguments=arguments),
        Item(kind="result", call_id=id, name=name, status=status, text=text),
    ]


def _plain(arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model can write what is no JSON
            arguments = json.loads(arguments.strip() or "{}")
    value = {} if arguments is None else normalise(arguments, MAX_ARGUMENT_CHARS)[0]
    return value if isinstance(value, dict) else {"arguments": value}
