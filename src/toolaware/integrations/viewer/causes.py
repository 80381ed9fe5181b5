"""Why a turn asked or did not go well, gathered from all over its audit."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from toolaware import AuditEvent
from toolaware.trust.explanation import origins
from toolaware.turn.toolbox import NO_SUCH_TOOL

MAX_ARGUMENT_CHARS = 300
_NO_FAILURES = (None, "awaiting_approval")


class Cause(NamedTuple):
    subject: str
    code: str
    reason: str


def causes(events: Sequence[AuditEvent]) -> list[Cause]:
    """What ended the turn, and then the rest in the order it happened. A turn that completed has only its faults."""
    ends = (event.data for event in reversed(events) if event.kind in ("turn_finished", "turn_paused"))
    end = next(ends, {})
    found = list(dict.fromkeys(_happenings(events, end.get("status"))))
    if failure := end.get("failure"):
        own = [cause for cause in found if cause.code == failure["code"]]
        found = [*(own or [Cause("turn", failure["code"], failure["message"])]), *found]
    return list(dict.fromkeys(found))


def pauses(events: Sequence[AuditEvent]) -> list[AuditEvent]:
    """Each step's last request for approval, of the user and of a second person."""
    asks = (e for e in events if e.kind == "guard" and e.data.get("guard") == "approval")
    return list(
        {(e.data["step_id"], e.data.get("by")): e for e in asks if e.data["verdict"] == "pause"}.values()
    )


def earlier_turns(events: Sequence[AuditEvent]) -> list[str]:
    """Those that hold a source of one of this turn's requests."""
    turns = (origin.turn for pause in pauses(events) for origin in origins(pause))
    return list(dict.fromkeys(filter(None, turns)))


def asked(events: Sequence[AuditEvent], earlier: Sequence[AuditEvent]) -> list[dict[str, Any]]:
    """Why each step asked. An earlier turn is named only if its events are given, so that no link is dead."""
    known = {event.correlation_id for event in earlier}
    return [
        {
            **{name: pause.data.get(name) for name in ("step_id", "tool_id", "reason", "by")},
            "sources": [
                origin._asdict() | {"turn": origin.turn if origin.turn in known else None}
                for origin in origins(pause, [*events, *earlier])
            ],
        }
        for pause in pauses(events)
    ]


def _happenings(events: Sequence[AuditEvent], status: str | None) -> Iterator[Cause]:
    refusals: dict[str | None, dict[str, Any]] = {}
    for event in events:
        data = event.data
        if event.kind == "guard" and data["verdict"] == "refuse":
            refusals[data.get("step_id")] = data
        elif event.kind == "guard" and data["verdict"] == "block":
            reason = f"It raised {data['error']}" if data.get("error") else "It blocked the message."
            yield Cause(f"screen {data['screen']}", data["code"], reason)
        elif event.kind == "fault":
            reason = data.get("error") or data.get("notice") or ""
            if reason or status == "completed":  # else the turn's own failure has the words
                yield Cause(data.get("step_id") or event.phase or "turn", data["code"], reason)
        elif event.kind == "tool_finished" and data["error_code"] not in _NO_FAILURES:
            only_waits = status == "needs_input" and data["error_code"] == "not_run"
            if status != "completed" and not only_waits:
                reason = _of_step(data, refusals.get(data["step_id"], {}))
                yield Cause(f"{data['step_id']} {data['tool_id']}", data["error_code"], reason)


def _of_step(step: dict[str, Any], refusal: dict[str, Any]) -> str:
    """A step's own `error` is what a model may know, which for a denial or a crash is next to nothing."""
    if refusal.get("guard") == "permission":
        reason = refusal.get("reason")
        return f"The model named it, but {reason}." if reason == NO_SUCH_TOOL else f"Not permitted: {reason}."
    if refusal.get("guard") == "check":
        args = json.dumps(step["args"], ensure_ascii=False)
        args = args if len(args) <= MAX_ARGUMENT_CHARS else f"{args[:MAX_ARGUMENT_CHARS]}…"
        verdict = f"raised {refusal['error']}, for" if refusal.get("error") else "refused"
        return f"The gate's check {verdict} the arguments {args}"
    error, detail = step.get("error") or "", step.get("detail") or ""
    return f"{error} Cause: {detail}" if detail not in error else error
