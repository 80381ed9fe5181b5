"""What earlier releases stored, brought up to date as it is read. Nothing else knows an older format.

A message of version 1 or 2 needs nothing here: like a host's own, it has no transcript, and is given one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from toolaware._support.json_values import as_json
from toolaware.dto import AuditEvent

JOURNAL_VERSION = 3
FLOW_VERSION = 3  # of the turn that an audit records

Json = dict[str, Any]

_LOOK_UP = {"name": "toolaware.find_tools", "arguments": "{}"}
_REPLY = {"finish": "stop", "input_tokens": 0, "output_tokens": 0, "cost_usd": 0.0, "model": "upgrade"}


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


def recording(events: Sequence[AuditEvent]) -> list[AuditEvent]:
    """Flows 1 and 2 asked the model again only if its plan said so, or in a phase of its own after a failure.

    Such a turn gets the answer that it implied: no further call. `assumed` names the defaults that it ran under.
    """
    start = next((event for event in events if event.kind == "turn_started"), None)
    if start is None or start.data.get("flow", 1) >= FLOW_VERSION:
        return list(events)
    faults = {event.data.get("code") for event in events if event.kind == "fault"}
    setup = start.data["setup"]
    assumed = {"max_rounds": setup.get("max_rounds", 6 if "flow" in start.data else 3)}
    assumed["mode"] = "fast" if start.data["mode"] == "fast" else "full"
    upgraded = [
        event.model_copy(update={"phase": "selector"}) if event.phase == "recovery" else event
        for event in events
    ]
    upgraded[events.index(start)] = _with(
        start, setup=setup | {"max_rounds": assumed["max_rounds"]}, assumed=assumed
    )
    _reword_plans(upgraded, "no_tool" in faults)
    if any(event.kind == "phase_started" and event.phase == "selector" for event in events):
        last = [
            ("model_request", {"model": "upgrade", "system": "", "messages": []}),
            ("model_response", {**_REPLY, "text": "", "tool_calls": [_LOOK_UP] * ("round_limit" in faults)}),
        ]
        upgraded += [
            start.model_copy(update={"kind": kind, "phase": "selector", "data": data}) for kind, data in last
        ]
    return upgraded


def _reword_plans(events: list[AuditEvent], found_no_tool: bool) -> None:
    """A planner's prose used to be asked for again, and an empty plan to mean that no tool fits."""
    answers = [
        at
        for at, event in enumerate(events)
        if event.kind == "model_response" and event.phase in ("router", "selector")
    ]
    for at in answers:
        verdict = next((event for event in events[at + 1 : at + 2] if event.kind == "validation"), None)
        if not verdict or verdict.phase != "selector" or events[at].data["tool_calls"]:
            continue
        if found_no_tool and at == answers[-1]:
            events[at] = _with(events[at], text='{"plan_steps": [], "no_tool": true}')
        elif verdict.data["problems"] and "{" not in events[at].data["text"]:
            events[at] = _with(events[at], text="", tool_calls=[{"name": "unreadable", "arguments": "{"}])


def _with(event: AuditEvent, **data: Any) -> AuditEvent:
    return event.model_copy(update={"data": event.data | data})
