"""The rule that keeps tool output from acting: which text is untrusted, and which steps it could have shaped.

Untrusted text is tracked by its sources: a tool's origin, `ATTACHMENT` for what came with the message, or `HISTORY`
for anything from an earlier turn.
"""

from collections.abc import Collection, Iterable

from toolaware.guards import PermissionGate
from toolaware.tools.tool import Tool
from toolaware.turn.journal import ATTACHMENT, HISTORY, Journal, Step


def referenced(journal: Journal, names: Iterable[str]) -> set[str]:
    """The sources of the untrusted text in these steps' results. `prev.s1` is covered by the history's mark."""
    wanted = set(names)
    return {source for step in journal.steps if step.id in wanted for source in step.taint}


def is_only_exposed(journal: Journal, names: Collection[str]) -> bool:
    """Whether none of these results, which a step refers to, holds untrusted text."""
    earlier = (m for m in reversed(journal.inputs.history) if any(result.success for result in m.results))
    is_previous_marked = getattr(next(earlier, None), "untrusted", True)
    return not (
        referenced(journal, names) or (is_previous_marked and any(n.startswith("prev.") for n in names))
    )


def reason_to_pause(
    gate: PermissionGate, tool: Tool, step: Step, in_references: Collection[str]
) -> str | None:
    """Why a person must approve this step, if one must."""
    if gate.confirms(tool.name):
        return "This tool is set to always ask you to confirm."
    if tool.read_only and not tool.open_world:
        return None
    harmless = {HISTORY, tool.origin} if tool.read_only else set()
    if set(in_references) - harmless:
        return "Its arguments hold untrusted output of another tool."
    if set(step.exposure) - harmless - {HISTORY, ATTACHMENT}:
        return "It was planned after untrusted tool output had been read."
    if ATTACHMENT in step.exposure:
        return "It was planned after an attachment had been read."
    if HISTORY in step.exposure and not tool.read_only:
        return "It was planned in a conversation that holds untrusted text from tools or documents."
    return None


def taint_of_output(
    gate: PermissionGate, tool: Tool, step: Step, in_references: Collection[str]
) -> list[str]:
    """A trusted tool is like any other once this turn's untrusted text has chosen what it looks up."""
    shaped_by = {*step.exposure, *in_references}
    if gate.trusts(tool.name) and shaped_by <= {HISTORY}:
        return sorted(shaped_by)
    # What was sent to a server is that server's from then on, and may go back to it.
    return sorted({tool.origin or f"tool:{tool.name}", *(() if tool.open_world else shaped_by)})


def taint_of_earlier(gate: PermissionGate | None, tool: Tool | None, name: str) -> list[str]:
    """What is read from an earlier turn's result counts as this turn's output of that tool."""
    return [] if gate and gate.trusts(name) else [(tool and tool.origin) or f"tool:{name}"]


def reply_is_untrusted(journal: Journal) -> bool:
    return bool(journal.exposure or journal.documents)
