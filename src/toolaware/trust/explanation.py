"""Why a step asked, read off the audit: its sources in words, and what a developer could declare."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from toolaware.dto import AuditEvent, Source

_KINDS = {
    "attachment": "an attachment",
    "document": "text from documents",
    "history": "earlier messages of unknown origin, or a summary",
}


class Origin(NamedTuple):
    """One source, with every argument that refers to it. `turn` is an earlier turn's id, where that is known."""

    name: str
    step_id: str | None
    turn: str | None
    is_earlier: bool
    arguments: list[str]
    advice: str


def origins(pause: AuditEvent, events: Sequence[AuditEvent] = ()) -> list[Origin]:
    """The sources of an approval's `guard` event. Advice on a tool needs its result among the `events`."""
    arguments: dict[tuple[Any, ...], list[str]] = {}
    for source in map(Source.model_validate, pause.data.get("sources", ())):
        turn = pause.correlation_id if source.correlation_id is None else source.correlation_id
        names = arguments.setdefault((source.kind, source.tool_id, source.step_id, turn), [])
        names += [source.argument] if source.argument else []
    results = {(e.correlation_id, e.data["step_id"]): e.data for e in events if e.kind == "tool_finished"}
    found = []
    for (kind, tool, step, turn), names in arguments.items():
        is_earlier = kind == "tool" and turn != pause.correlation_id
        if kind == "tool":
            name = " ".join(filter(None, (step, tool))) or "a tool's output"
            advice = " ".join(_advice(pause.data["tool_id"], names, results.get((turn, step))))
        else:
            name, advice = _KINDS.get(kind) or f"the changed description of {tool}", ""
        found.append(Origin(name, step, (turn or None) if is_earlier else None, is_earlier, names, advice))
    return found


def _advice(asker: str, arguments: list[str], result: Mapping[str, Any] | None) -> Iterator[str]:
    if result:
        yield _of_result(result, bool(arguments))
    if arguments:
        waiver = {asker: arguments}
        yield f"If any text is harmless there, give the gate untrusted_args={waiver}."


def _of_result(result: Mapping[str, Any], is_referred_to: bool) -> str:
    tool = result["tool_id"]
    if "fits" not in result:
        return (
            f"{tool} declares no fields, so all of its output counts. Name those that outsiders write "
            "with untrusted=[...] on the tool, or untrusted=[] if there are none."
        )
    if not result["success"]:
        return f"{tool} failed, and an error is untrusted unless its tool has untrusted=[]."
    if not result["fits"]:
        return (
            f"This result is not as {tool} declares, so all of it counts. "
            "Compare it with the tool's untrusted=[...] and output schema."
        )
    if result["untrusted"]:
        return f"Untrusted text could have shaped this call of {tool}, so all of its result counts."
    fields = ", ".join(result["untrusted_fields"])
    if is_referred_to:
        return f"The reference reaches a field that outsiders write ({fields})."
    return (
        f"The model read a field that outsiders write ({fields}). "
        "For calls that are harmless even so, have the gate's check return Allow()."
    )
