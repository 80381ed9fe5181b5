"""The one rule: whether a call runs, waits for a person, or is refused."""

from dataclasses import replace
from typing import NamedTuple

from toolaware.dto import Source
from toolaware.guards import Allow, Ask, Deny, PermissionGate
from toolaware.guards.verdicts import Verdict
from toolaware.tools.tool import Tool

NOT_ALLOWED = "This call is not allowed with these arguments."

_AFTER_READING = {
    "tool": "It was planned after untrusted tool output had been read.",
    "description": "It was planned after a tool's description had changed.",
    "attachment": "It was planned after an attachment had been read.",
    "document": "It was planned in a conversation that holds text from documents.",
    "history": "It was planned in a conversation that holds earlier messages of unknown origin.",
}


class Facts(NamedTuple):
    """What is known of one call."""

    read: tuple[Source, ...] = ()  # the untrusted text that the model had read when it made the call
    referred: tuple[Source, ...] = ()  # the untrusted output that its arguments refer to
    same_source: frozenset[str] = frozenset()  # among those, the tools of its own server
    holds_address: bool = False
    could_carry_out: bool = False  # for a read: its arguments hold what its receiver has not had
    checked: Verdict | None = None  # by the gate's `check`
    secrets_from: tuple[str, ...] = ()  # the tools whose secrets it sends elsewhere
    declined_as: str = ""  # these three name an equal call of an earlier round
    waits_as: str = ""
    began_as: str = ""
    broke_as: str = ""  # a call of its tool that began, and failed other than by a plain `ToolError`
    failed_before: str = ""  # the tool of a failed write that it does not correct
    is_approved: bool = False  # by the user, who goes before any second person
    is_remembered: bool = False
    is_planned_twice: bool = False  # a second planner made it too, from trusted text alone


def judge(tool: Tool, facts: Facts, policy: PermissionGate) -> Verdict:
    """`Allow`, `Ask` or `Deny`, with the reason and the sources behind it."""
    if (refusal := _refusal(facts)) is not None:
        return refusal
    if not (isinstance(facts.checked, Ask) and facts.checked.by):
        return _for_the_user(tool, facts, policy)
    first = _for_the_user(tool, facts._replace(checked=None), policy)
    if isinstance(first, Ask) and not facts.is_approved:
        return first
    return Ask(facts.checked.reason, facts.checked.by, cause="check", sources=first.sources)


def _for_the_user(tool: Tool, facts: Facts, policy: PermissionGate) -> Verdict:
    doubt = _doubt_of_read(tool, facts, policy) if tool.read_only else _doubt_of_write(tool, facts, policy)
    if (demand := _demand(tool, facts, policy)) is not None:
        return replace(demand, sources=doubt.sources if doubt is not None else ())
    if doubt is None:
        return Allow()
    if waiver := _waiver(tool, facts, policy, doubt):
        return Allow(cause=waiver, sources=doubt.sources)
    return doubt


def _refusal(facts: Facts) -> Deny | None:
    if isinstance(facts.checked, Deny):
        return Deny(facts.checked.reason or NOT_ALLOWED, cause="denied")
    if facts.declined_as:
        reason = f"This call was declined as step {facts.declined_as}. Do not make it again."
        return Deny(reason, cause="declined")
    if facts.waits_as:
        return Deny(f"This call already waits for approval, as {facts.waits_as}.", cause="not_run")
    if facts.broke_as:
        return Deny(f"After step {facts.broke_as}, this tool is not tried again.", cause="dependency_failed")
    return None


def _demand(tool: Tool, facts: Facts, policy: PermissionGate) -> Ask | None:
    """What asks whatever is waived. The first cause names it, and the reason has them all."""
    reasons = {}
    if facts.began_as:
        reasons["repeat"] = f"It repeats step {facts.began_as}."
    if policy.confirms(tool.name):
        reasons["confirm"] = "This tool is set to always ask you to confirm."
    if isinstance(facts.checked, Ask):
        reasons["check"] = facts.checked.reason or "The check of its arguments asks for approval."
    if facts.secrets_from:
        reasons["secret"] = f"It sends a secret from {', '.join(facts.secrets_from)} to {tool.name}."
    return Ask(" ".join(reasons.values()), cause=next(iter(reasons))) if reasons else None


def _doubt_of_write(tool: Tool, facts: Facts, policy: PermissionGate) -> Ask | None:
    referred = _not_waived(tool, facts, policy)
    sources = (*referred, *facts.read)
    if facts.failed_before:
        reason = f"It was planned after {facts.failed_before} did not succeed."
        return Ask(reason, cause="after_failure", sources=sources)
    if referred:
        return Ask("Its arguments hold untrusted output of another tool.", cause="untrusted", sources=sources)
    if facts.read:
        return Ask(_AFTER_READING[facts.read[0].kind], cause="untrusted", sources=sources)
    return None


def _doubt_of_read(tool: Tool, facts: Facts, policy: PermissionGate) -> Ask | None:
    if not (tool.open_world or facts.holds_address):
        return None
    referred = _not_waived(tool, facts, policy)
    sources = (*referred, *facts.read)
    if any(source.tool_id not in facts.same_source for source in referred):
        return Ask("Its arguments hold untrusted output of another tool.", cause="untrusted", sources=sources)
    if sources and facts.could_carry_out:
        reason = "It could carry data out, and was planned after untrusted text had been read."
        return Ask(reason, cause="data_out", sources=sources)
    return None


def _not_waived(tool: Tool, facts: Facts, policy: PermissionGate) -> list[Source]:
    waived = policy.untrusted_args(tool.name)
    return [source for source in facts.referred if source.argument not in waived]


def _waiver(tool: Tool, facts: Facts, policy: PermissionGate, doubt: Ask) -> str:
    if policy.is_unattended(tool.name):
        return "unattended"
    if facts.is_remembered:
        return "remember"
    if isinstance(facts.checked, Allow):
        return "check_allows"
    if tool.read_only or doubt.cause != "untrusted" or facts.referred:
        return ""
    return "cross_check" if facts.is_planned_twice else ""
