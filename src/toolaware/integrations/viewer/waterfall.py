"""A turn's audit as bars on one time axis."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from toolaware import AuditEvent, ToolPlan

_NO_CALL = ToolPlan().model_dump(mode="json")  # how a loop ends


@dataclass
class Span:
    """Times are milliseconds of active time since the turn began. `seqs` names the events that belong to it."""

    kind: Literal["phase", "model", "step", "pause"]
    name: str
    phase: str | None
    start: float
    end: float
    outcome: str = "unfinished"
    seqs: list[int] = field(default_factory=list)
    result_of: str | None = None  # the id of the step that ended here
    untrusted: list[str] | bool = False  # all of that result, or these fields


def waterfall(events: Sequence[AuditEvent]) -> list[Span]:
    """Spans in the order they began. A wait for approval takes no room, since it would dwarf the rest."""
    spans: list[Span] = []
    phases: dict[str | None, Span] = {}
    steps: dict[str, Span] = {}
    now, before = 0.0, events[0]

    def begin(kind: Literal["phase", "model", "step", "pause"], name: str) -> Span:
        spans.append(Span(kind, name, event.phase, now, now))
        return spans[-1]

    def note(span: Span, outcome: str | None = None) -> None:
        span.seqs.append(event.seq)
        span.end, span.outcome = now, outcome or span.outcome

    for event in events:
        if before.kind != "turn_paused":
            # Never backwards: another worker's clock may be behind.
            now += max((event.at - before.at).total_seconds() * 1000, 0)
        before, data, phase = event, event.data, phases.get(event.phase)
        step, label = steps.get(data.get("step_id", "")), f"{data.get('step_id')} {data.get('tool_id')}"
        calls = [
            s for s in reversed(spans) if s.kind == "model" and s.phase == event.phase and s.outcome != "ok"
        ]
        match event.kind:
            case "phase_started":
                phases[event.phase] = begin("phase", event.phase or "")
            case "phase_finished" if phase:
                note(phase, "ok" if phase.outcome == "unfinished" else None)
                if event.phase == "selector" and "runner" in phases and data.get("output") == _NO_CALL:
                    phase.name = "selector: no further call"
            case "tools_offered" | "tools_described" if phase:
                note(phase)
            case "fault" if phase:
                note(phase, data["code"])
            case "model_request":
                note(begin("model", data["model"]))
            case "model_error" if calls:
                note(calls[0], data.get("code") or "model_error")
            case "model_response" if calls:  # calls may overlap, and only its duration tells which one ended
                note(min(calls, key=lambda call: abs(now - call.start - data["elapsed_ms"])), "ok")
            case "guard" if data["verdict"] == "pause":
                note(begin("step", label), "awaiting_approval")
            case "tool_started":
                steps[data["step_id"]] = begin("step", label)
                note(spans[-1])
            case "tool_asked":
                note(step or begin("step", label), "awaiting_answer")
                steps.pop(data["step_id"], None)  # if the user declines, that is a bar of its own
            case "tool_finished":
                note(step := step or begin("step", label), data["error_code"] or "ok")
                step.result_of = data["step_id"]
                step.untrusted = data.get("untrusted") or data.get("untrusted_fields") or False
            case "tool_attempt_failed" | "tool_finished_late" | "cache_hit" if step:
                note(step)
            case "turn_paused" | "turn_resumed" | "turn_recovered":
                note(begin("pause", event.kind.removeprefix("turn_")), "ok")
    return spans
