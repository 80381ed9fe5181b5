"""A turn's audit, told in the order in which it happened."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from toolaware import AuditEvent
from toolaware.cli import terminal
from toolaware.cli.terminal import exact
from toolaware.dto import Lookup
from toolaware.trust.explanation import origins

MAX_VALUE_CHARS = 400
_STYLES = {"refused": "red", "failed": "red", "fault": "red", "paused": "yellow"}


def tell(events: Sequence[AuditEvent], full: bool = False) -> None:
    """With `full`, also the history, prompts and raw responses, and no value is shortened."""
    if not events:
        terminal.say("There is no recorded turn.")
        return
    terminal.field("turn", events[0].correlation_id)
    passed: dict[str | None, dict[str, None]] = {}
    last: dict[str, str] = {}  # by label
    for event in events:
        data = event.data
        if event.kind == "guard" and data.get("verdict") in ("allow", "approved"):
            passed.setdefault(data.get("step_id"), {})[data.get("guard", "")] = None
            continue
        if guards := passed.pop(data.get("step_id"), None):
            terminal.field("guards", f"{data.get('step_id', 'the turn')} passed {', '.join(guards)}")
        for label, text in _lines(event, full, last):
            terminal.field(label, text, _STYLES.get(label, ""))
            last[label] = text
        if event.kind == "guard" and data.get("guard") == "approval":
            _tell_sources(event, events)
    if all(event.kind != "turn_finished" for event in events):
        terminal.field("status", "not finished: it is paused or running, or its process died")


def _tell_sources(pause: AuditEvent, events: Sequence[AuditEvent]) -> None:
    for origin in origins(pause, events):
        turn = f"the earlier turn {origin.turn}" if origin.turn else "an earlier turn"
        where = f" of {turn}" * origin.is_earlier
        taken = f", referred to by {', '.join(origin.arguments)}" * bool(origin.arguments)
        terminal.field("source", f"{origin.name}{where}{taken}. {origin.advice}".strip())


def usage(used: Mapping[str, Any]) -> str:
    calls, cost = used["calls"], used["cost_usd"]
    return (
        f"{calls} model call{'s' * (calls != 1)}, {used['input_tokens']:,} tokens in, "
        f"{used['output_tokens']:,} out, {'cost unknown' if cost is None else f'${cost:.4f}'}"
    )


def _lines(event: AuditEvent, full: bool, last: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """`last` is what was last told under each label."""

    def value(item: Any) -> str:
        text = exact(item)
        more = 0 if full else len(text) - MAX_VALUE_CHARS
        return f"{text[:MAX_VALUE_CHARS]}... ({more:,} more characters with --full)" if more > 0 else text

    data = event.data
    output = data.get("output")
    match event.kind, {**data, **output} if isinstance(output, dict) else data:
        case "turn_started", {"message": message, "user": user, "agent": agent, "history": history}:
            when = f"{event.at.astimezone():%Y-%m-%d %H:%M:%S %Z}"
            yield "started", f"{when}, mode {data['mode']}, {len(history)} earlier messages"
            roles = "".join(f", role {role}" for role in user["roles"])
            yield (
                "user",
                f"{event.user_id or '(anonymous)'}{roles}" + (f", agent {agent['id']}" if agent else ""),
            )
            yield from (("earlier", f"{said['role']}: {said['content']}") for said in history if full)
            yield "message", message
        case "phase_finished", {"needs_tools": needed, "rationale": why, "high_level_goal": goal}:
            route = "needs tools" if needed else "needs no tool"
            goal = f"goal: {goal}" if goal not in ("", last.get("message")) else ""
            yield "route", "; ".join(filter(None, (route, why, goal)))
        case "tools_offered", {"tools": offered}:
            if (names := ", ".join(tool["name"] for tool in offered) or "no tool") != last.get("offered"):
                yield "offered", names
        case "phase_finished", {"plan_steps": steps, "inputs_needed": needs}:
            for step in steps:
                why = f" ({step['why']})" if step["why"] else ""
                yield "plan", f"{step['id']} {step['tool_id']} {value(step['args'])}{why}".strip()
            lookups = [Lookup.model_validate(each) for each in data["output"].get("lookups", ())]
            yield from (("plan", f"{lookup.tool_id} {value(lookup.args)}") for lookup in lookups)
            yield from (("asks", need["question"]) for need in needs)
            if not (steps or lookups):
                yield "plan", "no further call" if "plan" in last else "no step"
        case "tool_started", {"step_id": step, "tool_id": tool, "args": args}:
            yield "read" if data["read_only"] else "write", f"{step} {tool} {value(args)}"
        case "tool_finished", {"success": True, "step_id": step, "result": result}:
            yield "result", f"{step} in {data['elapsed_ms']:,.0f} ms: {value(result)}"
            if data.get("untrusted"):
                yield "untrusted", f"all of {step}"
            elif fields := data.get("untrusted_fields"):
                yield "untrusted", f"in {step}, only {', '.join(fields)}"
        case "tool_finished", {"step_id": step, "tool_id": tool, "error_code": code, "error": error}:
            yield "failed", f"{step} {tool} {value(data['args'])}: {code}. {error} {data['detail'] or ''}"
        case "phase_finished", {"short_summary": summary, "key_facts": facts}:
            yield "summary", "\n- ".join([summary, *filter(str.strip, facts)])
        case "guard", {"guard": "approval", "verdict": "pause", "reason": reason}:
            role = f" It waits for somebody with the role {data['by']}." if data.get("by") else ""
            yield "paused", f"{data['step_id']} {data['tool_id']}, by approval: {reason}{role}"
        case "guard", {"guard": guard, "verdict": verdict, **rest}:
            who = " ".join(str(rest.pop(key)) for key in ("step_id", "tool_id") if key in rest) or "the turn"
            why = "; ".join(str(v) if k == "reason" else f"{k} {value(v)}" for k, v in rest.items() if v)
            label = {"refuse": "refused", "block": "refused", "pause": "paused"}.get(verdict, verdict)
            yield label, f"{who}, by {guard}" + (f": {why}" if why else "")
        case "validation", {"verdict": "refuse", "problems": problems}:
            yield "refused", f"the {event.phase}'s output: {value(problems)}"
        case "model_request", {"model": model, "system": system, "messages": messages} if full:
            parts = [f"{event.phase} to {model}", f"[system]\n{system}"]
            yield "prompt", "\n".join(parts + [f"[{said['role']}]\n{said['content']}" for said in messages])
        case "model_response", {"text": text, "tool_calls": calls} if full:
            yield (
                "response",
                "\n".join(filter(None, [text, *(f"{c['name']} {c['arguments']}" for c in calls)])),
            )
        case "fault" | "model_error" | "tool_attempt_failed", _:
            cause = [data.get("step_id") or event.phase, data.get("code"), data.get("error")]
            yield "fault", ": ".join(filter(None, cause))
        case "tool_asked", {"step_id": step, "source": source, "request_kind": kind}:
            yield "paused", f"{step}, by {source}: it needs the user ({kind})"
        case "turn_resumed", {"answers": answers}:
            said = (
                f"{name} {'declined' if values is None else value(values)}"
                for name, values in answers.items()
            )
            yield "resumed", f"answered: {', '.join(said)}"
        case "turn_resumed", {"approved": approved}:
            yield "resumed", f"approved: {', '.join(approved) or 'no step'}"
        case "turn_finished", {"reply": reply, "status": status, "usage": used}:
            yield "reply", reply
            code = f" ({data['error_code']})" if data["error_code"] else ""
            yield "status", f"{status}{code} after {data['elapsed_ms'] / 1000:.2f} s"
            phases = [f"{name}, {part['model']}: {usage(part)}" for name, part in used["phases"].items()]
            yield "usage", "\n".join([usage(used), *(phases if full else ())])
            if models := dict.fromkeys(part["model"] for part in used["phases"].values()):
                yield "model", ", ".join(models)
        case "cache_hit" | "tool_finished_late" | "turn_recovered" | "rating", _:
            yield "event", f"{event.kind} {value(data)}"
