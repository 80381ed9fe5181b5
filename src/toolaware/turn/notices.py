"""The words that code, and never a model, says to the user."""

import json
import math
import re
from collections.abc import Sequence

from toolaware.dto import PendingStep, ToolResult, TurnError
from toolaware.turn.journal import Journal
from toolaware.turn.mending import unmended

_STEP = {
    "denied": "is not available to you, so it did not run",
    "invalid_args": "did not run, because its arguments were not valid",
    "step_limit": "did not run, because the request needs more steps than one turn may take",
    "rate_limited": "did not run, because of a rate limit",
    "timeout": "timed out",
    "tool_error": "failed",
    "dependency_failed": "did not run, because an earlier step did not give what it needs",
    "declined": "was declined, so it did not run",
    "cancelled": "was cancelled",
    "not_run": "did not run",
    "store_unavailable": "did not run, because it could not be recorded",
    "outcome_unknown": "was started, but its outcome is unknown. Check before you try again",
}
_FAILURES = {
    "timeout": "Sorry, that took too long, and I could not finish the answer.",
    "budget_exceeded": "Sorry, this request reached its cost limit before I could answer.",
    "model_refused": "Sorry, the model would not answer this request.",
    "interrupted": "Sorry, this request was interrupted before it could finish.",
}
FAULTS = {
    "store_unavailable": "I could not read our earlier messages.",
    "deps_failed": "Your credentials could not be loaded.",
    "tools_unavailable": "Some of your tools could not be looked up.",
    "documents_failed": "The documents could not be fetched.",
    "round_limit": "The request needs more rounds than one turn may take.",
    "no_tool": "None of the tools available to you can do this.",
    "output_cut": "The reply was cut off at the model's length limit.",
    "conversation_not_saved": "This exchange could not be saved.",
}
_FALLBACKS = {
    "broker": "I may have missed earlier parts of our conversation.",
    "router": "I could not work out whether this needs tools, so no live data was fetched.",
    "selector": "I could not plan the tool calls, so live data may be missing.",
    "runner": "Running the tools went wrong.",
    "composer": "I could not finish the answer.",
    "summarizer": "I could not summarise the results, so some details may be missing.",
}
# Controls, line separators, and Unicode's default-ignorable code points.
_UNSEEN = re.compile(
    "[\x7f-\x9f\u00ad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u2028-\u202e\u2060-\u206f"
    "\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)


def fallback(phase: str, code: str) -> str:
    return _FALLBACKS[phase] + (" The cost limit was reached." if code == "budget_exceeded" else "")


def failure(code: str, retry_after: float | None = None) -> TurnError:
    message = _FAILURES.get(code, "Sorry, I could not answer just now. Please try again.")
    return TurnError(code=code, message=message, retry_after=retry_after)


def problems(journal: Journal, only_steps: bool = False) -> list[TurnError]:
    """All that keeps the turn from being `completed`, less the steps that only wait for the user."""
    asking = {number for number, plan in enumerate(journal.plans) if plan.inputs_needed}
    found = {fault.message: fault for fault in journal.faults if not only_steps}
    for step in unmended(journal):
        result = step.result
        if result and result.error_code and not (result.error_code == "not_run" and step.round in asking):
            wait = f" Try again in {math.ceil(result.retry_after)} s." if result.retry_after else ""
            message = f"{_quoted(result.tool_id)} {_STEP[result.error_code]}.{wait}"
            found.setdefault(
                message, TurnError(code=result.error_code, message=message, retry_after=result.retry_after)
            )
    return list(found.values())


def note(found: Sequence[TurnError]) -> str:
    return (
        f"Note: {found[0].message}"
        if len(found) == 1
        else "Note:\n" + "\n".join(f"- {p.message}" for p in found)
    )


def _quoted(name: str) -> str:
    """A model can make up a name, so only its plain characters are repeated."""
    return "`" + re.sub(r"[^\w./ -]", "?", name[:100]) + "`"


def tools_line(title: str, results: Sequence[ToolResult]) -> str:
    return f"{title}: {', '.join(dict.fromkeys(_quoted(result.tool_id) for result in results))}"


def json_block(value: object) -> str:
    """`value` in a form that its own text can neither leave nor disguise."""
    text = _UNSEEN.sub(lambda m: json.dumps(m[0])[1:-1], json.dumps(value, ensure_ascii=False, indent=2))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}json\n{text}\n{fence}"


def approval_request(pending: Sequence[PendingStep]) -> str:
    parts = ["I need your approval before I go on."]
    for step in pending:
        hidden = (
            f" A secret is hidden in {', '.join(map(_quoted, step.secret_args))}." if step.secret_args else ""
        )
        parts += [f"{_quoted(step.tool_id)} ({step.id}): {step.reason}{hidden}", json_block(step.args)]
    return "\n\n".join(parts)
