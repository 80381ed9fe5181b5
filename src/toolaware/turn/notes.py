"""Which notes a reply ends with. Their words are in the catalogue, `notices/locales/`."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from toolaware.dto import TurnError
from toolaware.guards.links.address import may_hold_address
from toolaware.notices.catalogue import Words
from toolaware.turn.journal import Journal, Step
from toolaware.turn.mending import unmended


def problems(words: Words, journal: Journal, only_steps: bool = False) -> list[TurnError]:
    """All that keeps the turn from being `completed`, less the steps that only wait for the user."""
    asking = {number for number, plan in enumerate(journal.plans) if plan.inputs_needed}
    found = {fault.message: fault for fault in journal.faults if not only_steps}
    failed = [s for s in unmended(journal) if not (s.error_code == "not_run" and s.round in asking)]
    for step in failed:
        code, wait = step.error_code, step.outcome().retry_after
        # At the limit, how much was left undone is what the user needs to know.
        alike = [
            s for s in failed if code == "step_limit" == s.error_code and s.plan.tool_id == step.plan.tool_id
        ]
        message = words.say(f"step.{code}", tool=tools(words, alike or [step], counted=True))
        if code == "denied" and step.cause == "check":
            message = words.say("step.not_allowed", tool=tools(words, [step]))
            message = f"{message} {quoted(step.hosts_reason)}".rstrip()
        message += f" {words.say('line.retry', seconds=math.ceil(wait))}" if wait else ""
        found.setdefault(message, TurnError(code=str(code), message=message, retry_after=wait))
    return list(found.values())


def note(words: Words, found: Sequence[TurnError]) -> str:
    if len(found) == 1:
        return words.say("note.one", note=found[0].message)
    return "\n".join([words.say("note.many"), *(f"- {problem.message}" for problem in found)])


def tools(words: Words, steps: Iterable[Step], counted: bool = False) -> str:
    names = Counter(tool_name(step.plan.tool_id, step.title) for step in steps)
    return ", ".join(
        words.say("line.times", tool=name, count=count) if counted and count > 1 else name
        for name, count in names.items()
    )


def tool_name(tool_id: str, title: str | None) -> str:
    """Its title, or else its id. A model can make up an id and a server a title, so neither can hold markup."""
    return (
        f"**{plain(title)}**"
        if title and plain(title)
        else "`" + re.sub(r"[^\w./ -]", "?", tool_id[:100]) + "`"
    )


def plain(text: str) -> str:
    """Words on one line, with nothing in them that markdown would act on or link."""
    return " ".join(re.sub(r"[^\w ,'()/&+?!%.-]|[._](?=\S)|_|//", " ", text[:200]).split())


def quoted(text: str) -> str:
    """A sentence of the host's, which may quote an argument: as code if markdown could act on any of it."""
    text = " ".join(text.split())
    if not (may_hold_address(text) or re.search(r"[][<>`*_\\~|&]|^[#=+-]", text)):
        return text
    fence = "`" * max([1, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence} {text} {fence}"
