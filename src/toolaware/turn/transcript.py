"""The conversation as one list of items: earlier messages read into it, and this turn's part made and kept."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from toolaware._support.json_values import as_json, is_small, normalise
from toolaware.dto import Item, Message, ToolPlan, ToolResult
from toolaware.dto.base import copied
from toolaware.dto.messages import views_of
from toolaware.llm.port import ASK_USER, FIND_TOOLS, READ_RESULT, REPLAN
from toolaware.notices.answers import approves, declines
from toolaware.turn import mending
from toolaware.turn.attachments import labelled
from toolaware.turn.budget import result_text
from toolaware.turn.journal import Finding, Inputs, Journal, Step, is_instruction, stands_for_others

REFUSED = Item(kind="note", status="refused")  # ends the transcript of a reply that the provider refused
REBUILT_ARGS_CHARS = 2_000  # references may have filled them with far more than a model wrote

_LEFT_OUT = "(Left out, because the model's provider refused this exchange.)"
_SHOWN_BELOW = " (The user is shown this below your reply: do not repeat it.)"
_ANSWERS = {ASK_USER: "The user is asked.", REPLAN: "Go on."}


@dataclass(slots=True)
class Entry:
    """An item, the result whose output it stands for, and the place of its message in the history."""

    item: Item
    result: ToolResult | None = None
    place: int | None = None
    piece: Any = field(default=None, compare=False)  # what the window has made of it


def new_id(*parts: object) -> str:
    """A call's id in the one form that every provider takes."""
    return "c" + hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:8]


def call_item(call_id: str, name: str, arguments: dict[str, object], step_id: str = "") -> Item:
    size = len(as_json(arguments))
    return Item(kind="call", call_id=call_id, name=name, arguments=arguments, step_id=step_id, size=size)


def answer(call: Item, text: str, status: str = "success", **more: object) -> Item:
    return Item.model_validate(
        {"kind": "result", "call_id": call.call_id, "name": call.name, "text": text, "status": status, **more}
    )


def _result_item(call: Item, result: ToolResult, handle: str, text: str = "", **more: object) -> Item:
    status = "success" if result.success else result.error_code or "tool_error"
    size = len(result_text(result))
    return answer(call, text, status, step_id=result.step_id, size=size, handle=handle, **more)


# This turn's part.


def time_note(inputs: Inputs) -> Item:
    return Item(kind="note", text=f"Now: {inputs.today}", status="time")


def calls_of(plan: ToolPlan, seed: object) -> list[Item]:
    """The calls of a plan that code made."""
    calls = [(step.tool_id, copied(step.args)) for step in plan.plan_steps]
    calls += [(lookup.tool_id, lookup.args) for lookup in plan.lookups]
    return [call_item(new_id(seed, at), name, args) for at, (name, args) in enumerate(calls)]


def open_results(journal: Journal, findings: Iterable[Finding] = ()) -> list[Item]:
    """A result for each call that has none yet, as things stand. `findings` answer the look-ups, in order."""
    found, results = iter(findings), []
    for call in journal.open_calls:
        if step := journal.step(call.step_id):
            results.append(_step_result(journal, call, step))
        elif call.name == ASK_USER and not journal.plans[-1].inputs_needed:
            results.append(
                answer(call, "Not asked: there is no such tool. Ask in your reply.", "invalid_args")
            )
        elif call.name in _ANSWERS:
            results.append(answer(call, _ANSWERS[call.name]))
        elif call.name in (FIND_TOOLS, READ_RESULT) and (finding := next(found, None)):
            results.append(answer(call, finding.text, sources=finding.taint))
        else:
            results.append(answer(call, "It was not run.", "not_run"))
    return results


def _step_result(journal: Journal, call: Item, step: Step) -> Item:
    remark = _SHOWN_BELOW if step.verbatim and step.succeeded else ""
    if edit := {name: value for name, value in step.outcome().args.items() if name in step.edited}:
        remark += f" (Before it ran, the user changed its arguments: {as_json(edit)})"
    correctable = mending.is_worth_a_round(journal, step)
    return _result_item(
        call, step.outcome(), handle(journal, step.id), remark, sources=step.taint, correctable=correctable
    )


def handle(journal: Journal, step_id: str) -> str:
    """A result's name in every later request. Its number is above any earlier turn's, also after a summary."""
    history = journal.inputs.history
    handles = (item.handle for message in reversed(history) for item in message.transcript if item.handle)
    latest = next(handles, "")[1:].partition(".")[0][:9]
    return f"t{max(len(history), int(latest) if latest.isdecimal() else 0) + 1}.{step_id}"


def of_reply(journal: Journal, reply: str, spoken: Iterable[str]) -> list[Item]:
    """What a reply's message keeps. `spoken` is what was written to the user and is not in the transcript yet."""
    items = [time_note(journal.inputs), *journal.transcript, *open_results(journal)]
    if _has_rounds(items):
        return [*items, *(Item(kind="model", text=text) for text in spoken if text)]
    return [*(item for item in items if item.kind != "model"), Item(kind="model", text=reply)]


def _has_rounds(items: Iterable[Item]) -> bool:
    return any(item.kind == "call" or item.status == "rejected" for item in items)


# Earlier messages.


def read(history: Sequence[Message], first: int = 0) -> list[Entry]:
    """The messages from `first` on, as entries."""
    entries: list[Entry] = []
    paused: dict[object, list[Entry]] = {}  # by turn, where the conversation moved on while a call waited
    skip_to = first
    for place, views in enumerate(views_of(history[first:]), first):
        if place < skip_to:
            continue
        if (told := views.get("told")) is None or told[0] != place:
            message = history[place]
            told = views["told"] = place, _entries(message, place), _turn_of(message), _waits(message)
        _, own, turn, waits = told
        if waits and (answered := _answered_at(history, place)):  # that message has the whole turn again
            skip_to = answered
            continue
        entries += _late(paused.pop(turn), own) if turn in paused else own
        if turn and waits:
            paused[turn] = own
    return entries


def with_own_ids(items: Iterable[Item]) -> list[Item]:
    """Some servers give the same ids in each answer. A call gets the same new one in every request."""
    taken: set[str] = set()
    waiting: list[str] = []
    renamed = []
    for item in items:
        call_id = item.call_id
        if item.kind == "call":
            while not call_id or call_id in taken:
                call_id = new_id(call_id, len(taken))
            taken.add(call_id)
            waiting.append(call_id)
        elif item.kind == "result":
            call_id = waiting.pop(0)
        renamed.append(item if call_id == item.call_id else item.but(call_id=call_id))
    return renamed


def _entries(message: Message, place: int) -> list[Entry]:
    if message.role == "tool":
        return _output(message, place)
    if message.role == "assistant":
        items = message.transcript if _is_intact(message) else _rebuilt(message, place)
        results = {result.step_id: result for result in message.results}
        return [Entry(i, results.get(i.step_id) if i.handle else None, place) for i in items]
    text = labelled(message.content, message.attachments)
    if not text or is_instruction(message):  # those are in the system prompt
        return []
    if message.role == "user":
        return [Entry(Item(kind="user", text=text), None, place)]
    text = text if stands_for_others(message) else f"system: {text}"
    return [Entry(Item(kind="note", text=text), None, place)]


def _output(message: Message, place: int) -> list[Entry]:
    """Another library's tool message. Output stands only in a result, so one whose call is lost is given one."""
    is_paired = [item.kind for item in message.transcript] == ["call", "result"]
    call = message.transcript[0] if is_paired else call_item("", "unknown_tool", {})
    text = labelled(message.content, message.attachments) or "(empty)"
    result = ToolResult(tool_id=call.name, args=call.arguments, success=True, result=text)
    status = message.transcript[1].status if is_paired else "success"
    item = answer(call, "", status, size=len(text), handle=f"t{place}.s0")
    return [Entry(call, None, place), Entry(item, result, place)]


def _is_intact(message: Message) -> bool:
    """Whether its transcript is well formed and tells of this message. A host may have changed either."""
    items = message.transcript
    waiting: list[str] = []
    last_words: list[str] = []
    for before, item in zip([None, *items], items, strict=False):
        if item.kind == "call":
            if waiting and before and before.kind == "result":
                return False
            waiting.append(item.call_id)
            last_words = []
        elif item.kind == "result":
            if not waiting or waiting.pop(0) != item.call_id:
                return False
        elif waiting or item.kind == "user":
            return False
        elif item.kind == "model" and item.status != "rejected":
            last_words.append(item.text)
    if waiting or {i.step_id for i in items if i.handle} - {r.step_id for r in message.results}:
        return False
    if _has_rounds(items):
        return all(text in message.content for text in last_words)
    return last_words == [message.content]


def _rebuilt(message: Message, place: int) -> list[Item]:
    """A reply that has no transcript: its calls as one round, and then its text."""
    calls, results = [], []
    for at, result in enumerate(message.results):
        args = result.args
        if not is_small(args, REBUILT_ARGS_CHARS):
            args = normalise(args, REBUILT_ARGS_CHARS)[0]
        calls.append(call_item(new_id(place, at), result.tool_id or "unknown_tool", args))
        results.append(_result_item(calls[-1], result, f"t{place}.{result.step_id}"))
    return [*calls, *results, *([Item(kind="model", text=message.content)] if message.content else [])]


def _waits(message: Message) -> bool:
    return any(result.error_code == "awaiting_approval" for result in message.results)


def _turn_of(message: Message) -> tuple[str, str, str] | None:
    """What the replies of one turn have in common, and those of no other."""
    return next(((i.handle, i.call_id, i.name) for i in message.transcript if i.handle), None)


def _is_same_turn(paused: Message, later: Message) -> bool:
    if paused.transcript and later.transcript:
        return _turn_of(paused) == _turn_of(later)
    steps, again = ([(r.step_id, r.tool_id) for r in message.results] for message in (paused, later))
    return again[: len(steps)] == steps


def _answered_at(history: Sequence[Message], place: int) -> int | None:
    """Where the turn that paused here goes on, if nothing but the user's yes or no came between."""
    if not _waits(history[place]):
        return None
    for at in range(place + 1, min(place + 3, len(history))):
        message = history[at]
        if message.role == "assistant":
            return at if _is_same_turn(history[place], message) else None
        if not (approves(message.content) or declines(message.content)):
            return None
    return None


def _late(paused: list[Entry], whole: list[Entry]) -> Iterator[Entry]:
    """The rest of a turn that went on after the conversation had. Its calls already have their results."""
    outcomes = {entry.item.handle: entry for entry in whole if entry.result}
    for before in paused:
        now = outcomes.get(before.item.handle)
        if now and now.item.status != before.item.status:
            name, status, handle = as_json(now.item.name), now.item.status, now.item.handle
            text = f"The earlier call of {name} has an outcome now: {status}. {reading_on(handle)}"
            yield Entry(Item(kind="note", text=text, handle=handle), now.result, now.place)
    rest = whole[len(paused) :]
    is_paired = sum(e.item.kind == "call" for e in rest) == sum(e.item.kind == "result" for e in rest)
    yield from (entry for entry in rest if is_paired or entry.item.kind == "model")


def reading_on(handle: str) -> str:
    return f'[Read it with {READ_RESULT.partition(".")[2]}, step "{handle}".]'


def without_refused(history: Sequence[Message], notice: str) -> list[Message]:
    """A provider refuses every request that holds what it refused once. What ran in that turn is still told.

    A reply of which the host kept only the text is known by code's `notice` in it.
    """
    kept = list(history)
    for last, reply in enumerate(history):
        if reply.role != "assistant":
            continue
        end = reply.transcript[-1] if reply.transcript else None
        if not (end.status == REFUSED.status and end == REFUSED if end else notice in reply.content):
            continue
        first = last
        while paused := [at for at in range(max(first - 2, 0), first) if _answered_at(history, at) == first]:
            first = paused[0]
        kept[first:last] = [Message("user", "")] * (last - first)  # the last reply has the whole turn
        kept[last] = _left_out(reply)
        if first and history[first - 1].role == "user":
            kept[first - 1] = _left_out(history[first - 1])
    return kept


def _left_out(message: Message) -> Message:
    blank = {"args": {}, "result": _LEFT_OUT, "error": _LEFT_OUT, "citations": []}
    results = [result.model_copy(update=blank) for result in message.results]
    return Message(message.role, _LEFT_OUT, message.untrusted, results)
