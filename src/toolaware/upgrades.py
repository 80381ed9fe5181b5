"""What earlier releases stored, brought up to date as it is read. Nothing else knows an older format.

A message of version 1 or 2 needs nothing here: like a host's own, it has no transcript, and is given one.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from toolaware._support.json_values import as_json
from toolaware.dto import AuditEvent

JOURNAL_VERSION = 3
FLOW_VERSION = 3  # of the turn that an audit records

Json = dict[str, Any]

_LOOK_UP = {"name": "toolaware.find_tools", "arguments": "{}"}
_PARTS_OF_A_PLAN = ("plan_steps", "inputs_needed", "lookups")
_UNREADABLE = {"name": "unreadable", "arguments": "{"}
_REPLY = {"finish": "stop", "input_tokens": 0, "output_tokens": 0, "cost_usd": 0.0, "model": "upgrade"}
_ADDED_FIELDS: dict[str, Json] = {
    "model_response": {"cached_tokens": 0, "reasoning_tokens": 0},
    "tool_finished": {"mendable": False},
}
# What these say is compared in the steps, the plans and the faults' codes.
_REWORDED = re.compile(
    r'I need your approval before I go on\.(?s:.*)|What should ".*" be for .*|Already done: .*\n\n| \(\d+×\)'
    r"|(?<=Try again in )[\d,]+|^I could not work out whether this needs tools.*|^The reply was cut off.*"
)


def journal(stored: Json) -> Json:
    """Versions 1 and 2 had no transcript. The turn ends as it was planned to, with no round that it did not ask for."""
    if stored.get("version", 1) >= JOURNAL_VERSION:
        return stored
    plans = stored.get("plans", [])
    if len(plans) in stored.get("recovery_rounds", ()):
        plans[-1]["replan"] = True
    return stored | {"version": JOURNAL_VERSION, "transcript": list(_transcript(stored, plans))}


def _transcript(stored: Json, plans: list[Json]) -> Iterator[Json]:
    """The last round's calls are left open, for the turn to answer."""
    for number, plan in enumerate(plans):
        if number == len(plans) - 1:
            for at, found in enumerate(stored.get("findings", ())):
                call = _lookup(found["lookup"], f"found{at:04}")
                yield from (
                    call,
                    call
                    | {
                        "kind": "result",
                        "arguments": {},
                        "status": "success",
                        "text": found["text"],
                        "sources": found["taint"],
                    },
                )
        steps = [step for step in stored["steps"] if step["round"] == number]
        calls = [_call(step["plan"]) for step in steps]
        yield from calls
        if number < len(plans) - 1:
            yield from (_result(call, step, stored) for call, step in zip(calls, steps, strict=True))
        elif stored.get("looked_up", 0) < len(plans):
            yield from (_lookup(each, f"lookup{at:03}") for at, each in enumerate(plan.get("lookups", ())))


def _call(step: Json) -> Json:
    ids = {"call_id": f"call{step['id']:0>5}", "step_id": step["id"]}
    return {"kind": "call", "name": step["tool_id"], "arguments": step["args"], **ids}


def _lookup(lookup: Json, call_id: str) -> Json:
    arguments = {name: value for name, value in lookup.items() if value and name != "tool_id"}
    return {"kind": "call", "call_id": call_id, "name": lookup["tool_id"], "arguments": arguments}


def _result(call: Json, step: Json, stored: Json) -> Json:
    result = step["stripped"] or step["result"]
    return call | {
        "kind": "result",
        "arguments": {},
        "status": result["error_code"] or "success",
        "size": len(as_json([result["result"], result["error"]])),
        "handle": f"t{len(stored['inputs']['history']) + 1}.{call['step_id']}",
        "sources": step["taint"],
    }


class Recorded(NamedTuple):
    """A turn's events as this flow would have written them, and what else a replay needs to end as they do.

    `settings` are the defaults that it ran under. `own_calls` says of a phase whether it made its own call.
    `reworded` matches code's words that have changed since.
    """

    events: list[AuditEvent]
    settings: Mapping[str, Any] = {}
    own_calls: Mapping[str, bool] = {}
    reworded: re.Pattern[str] | None = None


def recording(events: Sequence[AuditEvent]) -> Recorded:
    """Flows 1 and 2 asked the model again only if its plan said so, or in a phase of its own after a failure.

    Such a turn gets the answers that it implied: no further call, and no write that a second planner frees.
    """
    start = next(event for event in events if event.kind == "turn_started")
    if start.data.get("flow", 1) >= FLOW_VERSION:
        return Recorded(list(events))
    setup = start.data["setup"]
    own_calls = _own_calls(events, setup)
    max_rounds = setup.get("max_rounds", 6 if "flow" in start.data else 3)
    setup = setup | {"max_rounds": max_rounds, "changed": [name for name, own in own_calls.items() if own]}
    upgraded = [_with(start, setup=setup) if event is start else _renamed(event) for event in events]
    _as_a_loop(upgraded, has_carried_values=bool((start.data["recalled"] or {}).get("open_steps")))
    at_limit = any(event.kind == "fault" and event.data["code"] == "round_limit" for event in events)
    for event in events:
        if (event.kind, event.phase) == ("phase_started", "selector"):
            upgraded += [
                event,
                *_implied(start, "selector", [_LOOK_UP] * at_limit),
                *_implied(start, "cross_check"),
            ]
    settings = {"max_rounds": max_rounds, "mode": "fast" if start.data["mode"] == "fast" else "full"}
    return Recorded(upgraded, settings, own_calls, _REWORDED)


def _renamed(event: AuditEvent) -> AuditEvent:
    data = _ADDED_FIELDS.get(event.kind, {}) | event.data
    if event.kind == "result_read":
        data["handle"] = f"t{data['place']}.{data['step_id']}"
    elif (event.kind, event.phase) == ("phase_finished", "broker") and "output" in data:
        data["output"] = {"covered": 0} | data["output"]
    phase = "selector" if event.phase == "recovery" else event.phase
    return event.model_copy(update={"phase": phase, "data": data})


def _own_calls(events: Sequence[AuditEvent], setup: Json) -> dict[str, bool]:
    """Other rules chose them, by templates' names and phases' sizes. The record shows what came of those."""
    seen = {(event.kind, event.phase) for event in events}
    asked = {phase for kind, phase in seen if kind in ("model_request", "guard")}
    is_one_planner = ("tools_offered", "router") in seen
    is_hosts = setup.get("always_compose") or "composer" in setup.get("changed", ())
    return {
        "router": not is_one_planner,
        "selector": not is_one_planner,
        "summarizer": "summarizer" in asked,
        "composer": bool(is_hosts) or ("composer" in asked and ("phase_started", "selector") not in seen),
    }


def _as_a_loop(events: list[AuditEvent], has_carried_values: bool) -> None:
    """Put each round's answers in a form from which this flow reads the plan that was read then."""
    is_composed = any((event.kind, event.phase) == ("model_request", "composer") for event in events)
    no_tool = any(event.kind == "fault" and event.data["code"] == "no_tool" for event in events)
    no_calls = as_json({"plan_steps": [], "no_tool": no_tool})
    last = 0  # where the round's last answer stands
    for at, event in enumerate(events):
        kind, data, answer = event.kind, event.data, events[last].data
        if kind in ("model_response", "model_error"):
            is_a_plan = event.phase == "selector" or events[at + 1].phase == "selector"
            last = at if is_a_plan and event.phase in ("router", "selector") else last
        elif event.phase != "selector" or not last:
            continue
        elif kind == "fault" and data["code"] == "recovery_failed":  # that left the turn as it was
            events[last] = _answer(events[last], no_calls)
        elif kind == "validation" and data["problems"]:
            if not answer["tool_calls"] and "{" not in answer["text"]:  # prose was asked for again
                events[last] = _answer(events[last], "", [_UNREADABLE])
        elif kind == "phase_finished":
            plan = data.get("output", {})
            if plan.get("plan_steps") and has_carried_values:
                prose = answer["text"] if answer["tool_calls"] else answer["text"].partition("{")[0]
                events[last] = _answer(events[last], prose + as_json(plan))
            elif plan and not any(map(plan.get, _PARTS_OF_A_PLAN)) and (is_composed or no_tool):
                events[last] = _answer(events[last], no_calls)
            last = 0


def _answer(event: AuditEvent, text: str, calls: Sequence[Json] = ()) -> AuditEvent:
    data = _REPLY | _ADDED_FIELDS["model_response"] | event.data
    data |= {"finish": "stop", "text": text, "tool_calls": calls}
    return event.model_copy(update={"kind": "model_response", "data": data})


def _implied(start: AuditEvent, phase: str, calls: Sequence[Json] = ()) -> list[AuditEvent]:
    data = {"model": "upgrade", "system": "", "messages": []}
    request = start.model_copy(update={"kind": "model_request", "phase": phase, "data": data})
    return [request, _answer(request, "", calls)]


def _with(event: AuditEvent, **data: Any) -> AuditEvent:
    return event.model_copy(update={"data": event.data | data})
