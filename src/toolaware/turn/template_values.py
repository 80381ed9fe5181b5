"""The transcript as a template's variables, and the variables that a phase gives as a transcript."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from toolaware._support import threads
from toolaware._support.json_values import QUICK_CHARS, as_json, cut, is_small, shares
from toolaware.dto import Item, PlanStep, ToolResult
from toolaware.llm.port import ASK_USER, REPLAN
from toolaware.turn.budget import ITEM_CHARS, STUB_CHARS, excerpt, result_text
from toolaware.turn.transcript import answer, call_item, new_id
from toolaware.turn.window import Shown

Values = dict[str, Any]


def of(shown: Shown, has_history_in_summary: bool) -> Values:
    history = list(_messages(shown.past))
    lines = (f"{each['role']}: {each['content']}" for each in history if each["content"])
    summary = "\n".join(filter(None, [shown.lead, *lines])) if has_history_in_summary else shown.lead
    results = [entry for message in _messages(shown.own) for entry in message["results"]]
    return {"history": history, "earlier": shown.lead, "conversation_summary": summary, "results": results}


def _messages(items: Sequence[Item]) -> Iterator[Values]:
    """Each of the user's messages, and each reply with the results that came before it."""
    calls = {item.call_id: item for item in items if item.kind == "call"}
    said: list[str] = []
    results: list[Values] = []
    for item in (*items, Item(kind="user")):
        if item.kind == "model" and not item.status:
            said.append(item.text)
        elif item.kind == "result" and item.status != "rejected" and item.name not in (ASK_USER, REPLAN):
            args = as_json(calls[item.call_id].arguments)
            results.append(_entry(item.step_id, item.name, args, item.status == "success", item.text))
        elif item.kind == "user" or (item.kind == "note" and not item.status):
            if said or results:
                yield {"role": "assistant", "content": "\n\n".join(said), "results": results}
            if item.text:
                yield {"role": "user", "content": item.text, "results": []}
            said, results = [], []


def _entry(step_id: str, tool_id: str, args: str, success: bool, text: str) -> Values:
    return {"step_id": step_id, "tool_id": tool_id, "args": args, "success": success, "text": text}


def results(steps: Sequence[ToolResult], room: int) -> list[Values]:
    """These results within `room`. The longest are cut first."""
    texts = [text for step in steps for text in (as_json(step.args), result_text(step))]
    limits = shares(list(map(len, texts)), room - sum(len(step.tool_id) + ITEM_CHARS for step in steps))
    limits = [max(limit, STUB_CHARS) for limit in limits]  # no longer than the note of a cut
    return [
        _entry(
            s.step_id,
            s.tool_id,
            cut(texts[at], limits[at]),
            s.success,
            excerpt(s, texts[at + 1], limits[at + 1]),
        )
        for at, s in zip(range(0, len(texts), 2), steps, strict=True)
    ]


async def fitted(steps: Sequence[ToolResult], room: int) -> list[Values]:
    """`results`, off the event loop if they are large."""
    return await threads.work_if(not is_small(steps, QUICK_CHARS), partial(results, steps, room))


def waiting(steps: Sequence[PlanStep], room: int) -> list[Values]:
    return [{"tool_id": step.tool_id, "args": cut(as_json(step.args), room // len(steps))} for step in steps]


def transcript(values: Mapping[str, Any], shown: Shown) -> list[Item]:
    """What follows a template's instructions. A part that the phase gave stands in for the turn's own."""
    if "messages" in values:  # to be summarised
        lead = _note(values.get("earlier_summary") and f"Notes so far: {values['earlier_summary']}")
        return [*lead, *_items(values["messages"]), *_note("Write the notes.")]
    lead = _note(values.get("earlier", values.get("conversation_summary", shown.lead)))
    past = _items(values["history"]) if "history" in values else shown.past
    own = _round(values["results"], "own") if "results" in values else shown.own
    return [*lead, *past, *shown.said, *own, *_note(closing_note(values))]


def _items(messages: Sequence[Mapping[str, Any]]) -> Iterator[Item]:
    for at, message in enumerate(messages):
        yield from _round(message.get("results", ()), at)
        if message["role"] == "tool":
            yield from _round([_entry("", "unknown_tool", "{}", True, message["content"])], f"tool {at}")
        elif message["content"]:
            yield Item(kind="model" if message["role"] == "assistant" else "user", text=message["content"])


def _round(entries: Sequence[Mapping[str, Any]], seed: object) -> list[Item]:
    calls = [
        call_item(new_id(seed, at), e["tool_id"], _arguments(e.get("args"))) for at, e in enumerate(entries)
    ]
    outcomes = (
        answer(
            call,
            e["text"],
            "success" if e.get("success", True) else "tool_error",
            step_id=e.get("step_id", ""),
        )
        for call, e in zip(calls, entries, strict=True)
    )
    return [*calls, *outcomes]


def _arguments(args: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(args) if isinstance(args, str) else args or {})
    except (ValueError, TypeError):  # they were cut
        return {"arguments": args}


def _note(text: str | None) -> list[Item]:
    return [Item(kind="note", text=text)] if text else []


def closing_note(values: Mapping[str, Any]) -> str:
    """What only this call is told. It ends the request, and is no part of the conversation."""
    lines = ["Some tools that may fit:"] * bool(tools := values.get("tools", ()))
    lines += [f"- {tool['name']}: {as_json(tool['description'])}" for tool in tools]
    for number, document in enumerate(values.get("documents", ()), 1):
        lines += [f"Document {number}: {document['title']} {document['url']}", document["text"]]
    if summary := values.get("summary"):
        summary = dict(summary)
        lines.append(f"Summary: {summary['short_summary']}")
        lines += [f"- {line}" for line in (*summary.get("key_facts", ()), *summary.get("links", ())) if line]
    lines += [f"Problem: {problem}" for problem in values.get("problems", ())]
    return "\n".join(lines)
