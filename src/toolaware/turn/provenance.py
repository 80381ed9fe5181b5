"""Where a turn's text came from: the facts about a step that `trust/rule.py` goes by."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from toolaware._support.json_values import as_json
from toolaware._support.lru import LRU
from toolaware.dto import Item, Message, Source, ToolResult
from toolaware.guards import PermissionGate
from toolaware.guards.links import addresses, linked_in
from toolaware.llm.port import READ_RESULT
from toolaware.tools.masks import masked_names
from toolaware.tools.tool import Tool
from toolaware.trust import outbound
from toolaware.trust.fields import HANDLE_START, concealed
from toolaware.turn.journal import ATTACHMENT, DOCUMENT, HISTORY, UNKNOWN, Journal, Step
from toolaware.turn.references import BadReference, Reference, compile_path, names_in, references

MAX_SOURCES = 20  # of those that a step's planner had read, the latest are named
_LINKED: LRU[str] = LRU(10_000)


class Origins(NamedTuple):
    """What a step's planner had read, and for a read, whether it could carry data out."""

    read: tuple[Source, ...] = ()
    holds_address: bool = False
    could_carry_out: bool = False


def source_of(tool: Tool | None, name: str) -> str:
    """Equal for the tools of one server or API."""
    return (tool and tool.origin) or f"tool:{name}"


def taint_of_output(gate: PermissionGate, tool: Tool, journal: Journal, step: Step, fits: bool) -> list[str]:
    """A trusted tool is like any other once untrusted text has chosen what it looks up."""
    is_shaped = step.exposure or referred(journal, step)
    return [source_of(tool, tool.name)] if is_shaped or not is_vouched_for(gate, tool, fits) else []


def is_vouched_for(gate: PermissionGate, tool: Tool, fits: bool) -> bool:
    """Where a tool declares its untrusted fields, that decides: whether this output `fits` the declaration."""
    return fits if tool.untrusted is not None or tool.has_marks else gate.trusts(tool.name)


def taint_of_field(journal: Journal, result: ToolResult, place: int | None) -> list[str]:
    """For an untrusted field that a model reads: of this turn, or of the message at that place in the history."""
    turn = None if place is None else journal.inputs.turns.get(place, "")
    return [as_json([result.tool_id, result.step_id, turn])]


def _fields_read(items: Iterable[Item], turn: str | None) -> Iterator[tuple[Source, str]]:
    """Each untrusted field that was read in this transcript of that turn, with its text."""
    for item in items:
        if item.kind == "result" and item.name == READ_RESULT and item.sources:
            with suppress(ValueError, TypeError):  # a transcript may come from the host
                tool_id, step_id, its_turn = json.loads(item.sources[0])
                ids = {"step_id": step_id, "correlation_id": turn if its_turn is None else its_turn}
                yield Source(tool_id=tool_id, **ids), item.text


def within_reach(journal: Journal, step: Step) -> dict[str, ToolResult]:
    """The results that this step's references can name, with their untrusted fields."""
    results = {f"prev.{result.step_id}": result for result in journal.inputs.recalled.results}
    return results | {other.id: other.outcome(fields=True) for other in journal.before(step)}


def fields_taken(journal: Journal, step: Step) -> list[tuple[str, str]]:
    """Each argument that returns, contains or filters on an untrusted field, and the result that has the field."""
    if "{{" not in as_json(step.plan.args):
        return []
    declared = {
        name: result for name, result in within_reach(journal, step).items() if result.untrusted_fields
    }
    return [
        (argument, reference.source)
        for argument, value in step.plan.args.items()
        for reference in (references(value, declared) if declared else ())
        if _reaches_a_field(reference, declared[reference.source])
    ]


def _reaches_a_field(reference: Reference, result: ToolResult) -> bool:
    """Judged on the handles, which are also what any other reference is filled from."""
    shown = concealed(result).result
    try:
        value, names = compile_path(reference)(shown), names_in(reference)
    except (BadReference, TypeError, ValueError, RecursionError):  # filling it in fails alike
        return False
    if HANDLE_START in as_json(value):
        return True
    if value not in (None, []) and not re.search(r"[?*&!=<>]|\|\|", reference.path):  # it only selects
        return False
    return "*" in names or bool(masked_names(names) & masked_names(result.untrusted_fields))


def of_reply(journal: Journal) -> list[str]:
    """The sources of the untrusted text that could have shaped the reply."""
    return journal.exposure + [DOCUMENT] * bool(journal.documents)


def referred(journal: Journal, step: Step) -> tuple[Source, ...]:
    """The untrusted output that this step's arguments refer to."""
    inputs = journal.inputs
    if "{{" not in as_json(step.plan.args):
        return ()
    named = {other.id: Source(**other.ids, title=other.title) for other in journal.steps}
    untrusted = {other.id for other in journal.steps if other.taint}
    place = _place_of_previous(inputs.history) if inputs.recalled.results else None
    for result in inputs.recalled.results:
        named[f"prev.{result.step_id}"] = _earlier(journal, place, result)
        if place is None or not is_trusted(inputs.history[place], result):
            untrusted.add(f"prev.{result.step_id}")
    found = [
        (name, each.source) for name, value in step.plan.args.items() for each in references(value, untrusted)
    ]
    pairs = dict.fromkeys([*found, *fields_taken(journal, step)])
    return tuple(named[source].model_copy(update={"argument": argument}) for argument, source in pairs)


def is_trusted(message: Message, result: ToolResult) -> bool:
    """Whether this result of an earlier reply is. An untrusted reply may hold some that are."""
    items = [item for item in message.transcript if item.kind == "result" and item.step_id == result.step_id]
    return not message.untrusted or (bool(items) and not items[0].sources)


def _place_of_previous(history: list[Message]) -> int | None:
    places = reversed(range(len(history)))
    return next((at for at in places if any(result.success for result in history[at].results)), None)


def _earlier(journal: Journal, place: int | None, result: ToolResult) -> Source:
    turn = None if place is None else journal.inputs.turns.get(place)
    return Source(tool_id=result.tool_id, step_id=result.step_id, correlation_id=turn or "")


def origins(
    journal: Journal, step: Step, tool: Tool, tools: Mapping[str, Tool], gate: PermissionGate
) -> Origins:
    args = step.args or {}
    holds_address = tool.read_only and outbound.holds_address(tool, args)
    read = list(_read(journal, step)) if step.exposure else []
    # A trusted tool's output is untrusted only because of something else, which is then the one to name.
    first = [each for each in read if not _is_declared_or_trusted(each, tools, gate)]
    first = [*_all_fields_read(journal), *first] if step.exposure else []
    read = list({as_json(each): each for each in first}.values()) or read
    read = read or [Source(kind="history")] * bool(step.exposure)
    carries = tool.read_only and outbound.could_carry_out(tool, args, _context(journal, step, tool, tools))
    return Origins(tuple(read[:MAX_SOURCES]), holds_address, carries)


def _is_declared_or_trusted(source: Source, tools: Mapping[str, Tool], gate: PermissionGate) -> bool:
    name = source.tool_id if source.kind == "tool" else None
    return bool(name and (gate.trusts(name) or getattr(tools.get(name), "untrusted", None) is not None))


def _all_fields_read(journal: Journal) -> Iterator[Source]:
    yield from (source for source, _ in _fields_read(journal.transcript, None))
    for place, message in enumerate(journal.inputs.history):
        items = message.transcript if message.untrusted else ()
        yield from (source for source, _ in _fields_read(items, journal.inputs.turns.get(place, "")))


def _read(journal: Journal, step: Step) -> Iterator[Source]:
    """The latest first."""
    for other in reversed(journal.steps):
        if other.taint and other.round < step.round:
            yield Source(**other.ids, title=other.title)
    if ATTACHMENT in step.exposure:
        yield Source(kind="attachment")
    yield from (Source(kind="description", tool_id=name) for name in journal.changed_tools)
    kinds: dict[Any, None] = {}
    for place, message in reversed(list(enumerate(journal.inputs.history))):
        for result in reversed(message.results):
            if was_given(result) and not is_trusted(message, result):
                yield _earlier(journal, place, result)
        if message.role == "tool" and message.transcript:
            yield Source(tool_id=message.transcript[0].name, correlation_id="")
        elif message.attachments and message.role == "user":
            kinds["attachment"] = None
        elif any(DOCUMENT in item.sources for item in message.transcript):
            kinds["document"] = None
        elif message.untrusted and not (message.transcript or message.results):
            kinds["history"] = None
    yield from (Source(kind=kind) for kind in kinds)


def was_given(result: ToolResult) -> bool:
    return result.success or result.error_code == "tool_error"


def _context(journal: Journal, step: Step, tool: Tool, tools: Mapping[str, Tool]) -> outbound.Context:
    inputs, home = journal.inputs, source_of(tool, tool.name)
    results = [result for result, _ in _results(journal, journal.before(step))]
    own = [result for result in results if source_of(tools.get(result.tool_id), result.tool_id) == home]
    has_others = sum(map(was_given, results)) > sum(map(was_given, own))
    has_others = has_others or bool(inputs.attachments) or any(_holds_the_unknown(inputs.history))
    said = [inputs.message, inputs.instructions, *(m.content for m in inputs.history if m.role == "user")]
    said += map(str, inputs.agent.prefs.values()) if inputs.agent else ()
    return outbound.Context(said, own, has_others, lambda: seen_addresses(journal))


def _holds_the_unknown(history: list[Message]) -> Iterator[bool]:
    """For each message, whether it may hold output that stands in no result of the history."""
    has_its_cause = False
    for message in history:
        sources = {source for item in message.transcript for source in item.sources}
        is_bare = message.role == "assistant" or message.untrusted
        yield bool(message.attachments) or (is_bare and not message.transcript)
        yield DOCUMENT in sources or UNKNOWN in sources or (HISTORY in sources and not has_its_cause)
        has_its_cause = has_its_cause or message.untrusted


def _results(journal: Journal, steps: list[Step]) -> Iterator[tuple[ToolResult, bool]]:
    """Those of the history and of these steps in order, each with whether untrusted text could have shaped its call."""
    for message in journal.inputs.history:
        yield from ((concealed(result), message.untrusted) for result in message.results)
        yield from _as_results(message.transcript if message.untrusted else ())
        if message.role == "tool":  # another library's
            name, args = next(((item.name, item.arguments) for item in message.transcript), ("", {}))
            yield ToolResult(tool_id=name, args=args, success=True, result=message.content), True
    yield from ((step.outcome(), bool(step.exposure or step.takes_a_field)) for step in steps)
    yield from _as_results(journal.transcript)


def _as_results(items: Iterable[Item]) -> Iterator[tuple[ToolResult, bool]]:
    for source, text in _fields_read(items, None):
        yield ToolResult(tool_id=source.tool_id or "", success=True, result=text), True


def seen_addresses(journal: Journal, find: Callable[[Any], set[str]] = addresses) -> set[str]:
    """The addresses that a reply may link to, and a read may go to."""
    inputs = journal.inputs
    given = [
        inputs.message,
        [_vouched_for(message) for message in inputs.history],
        [inputs.agent.instructions, dict(inputs.agent.prefs)] if inputs.agent else None,
        [[document.url, document.text] for document in journal.documents],
    ]
    in_history = {id(result) for message in inputs.history for result in message.results}
    recalled = [
        (concealed(result), True) for result in inputs.recalled.results if id(result) not in in_history
    ]
    return outbound.seen_addresses(given, [*recalled, *_results(journal, journal.steps)], find)


def _vouched_for(message: Message) -> str:
    """The text whose addresses count as seen. No guard judged those in a summary, or in a reply's code."""
    if not message.untrusted:
        return message.content
    if message.role != "assistant":
        return message.content if message.role == "user" else ""
    key = hashlib.sha256(message.content.encode()).digest()  # every turn asks again about the same replies
    return _LINKED.put(key, linked_in(message.content)) if (known := _LINKED.get(key)) is None else known
