"""Messages, running turns and approvals as the chat shows them."""

import re
from collections.abc import Sequence
from typing import Any

from toolaware.dto import Approval, PendingStep, StoredMessage
from toolaware.guards import PermissionGate
from toolaware.guards.links import addresses, linked_in
from toolaware.integrations.fastapi import answers
from toolaware.integrations.viewer.runs import Run
from toolaware.notices import Words

Json = dict[str, Any]


def stored(message: StoredMessage, words: Words) -> Json:
    body = answers.stored_body(message)
    if message.role != "assistant":
        return body
    return body | _reply(message.content, message.pending, words) | {"remembered": message.remembered}


def unsaved(run: Run, words: Words) -> list[Json]:
    """An exchange that the store lacks, in the shape of stored messages."""
    reply: Json = {"correlation_id": run.correlation_id, "content": ""}
    if turn := run.result:
        reply |= answers.turn_body(turn, echo=False)
        reply |= {"content": reply.pop("reply"), **_last_files(reply.pop("messages"))}
        # A screen's reply is the host's own text, which may quote the user. No guard has judged it.
        reply |= {} if turn.status == "blocked" else _reply(reply["content"], turn.pending, words)
    return [each | {"after": run.after} for each in (*_said(run), reply | {"role": "assistant"})]


def running(run: Run, heard: int) -> Json:
    """The page has `heard` so many of its events."""
    return {
        "key": run.key,
        "correlation_id": run.correlation_id,
        "said": _said(run),
        "stopping": run.stops > 0,
        "events": [answers.event_body(event) for event in run.events[heard:]],
    }


def approval(listed: Approval, gate: PermissionGate | None) -> Json:
    """One that has no conversation is a chat of its own."""
    body = listed.model_dump(mode="json", exclude={"reply"})
    for step, shown in zip(listed.pending, body["pending"], strict=True):
        shown["may_remember"] = bool(listed.conversation_id and gate and not gate.confirms(step.tool_id))
        if step.request:
            shown["request"]["fields"] = [each.model_dump() for each in step.request.fields()]
    return body | {"chat": listed.conversation_id or listed.correlation_id}


def _said(run: Run) -> list[Json]:
    files = [{"name": each.name, "media_type": each.media_type} for each in run.attachments]
    return [] if run.said is None else [{"role": "user", "content": run.said, "attachments": files}]


def _last_files(messages: list[Json]) -> Json:
    return {"attachments": messages[-1].get("attachments", [])} if messages else {}


def _reply(text: str, pending: Sequence[PendingStep], words: Words) -> Json:
    """`markdown` lacks the steps that wait, which become cards. The page links to nothing but `links`."""
    lead = words.say("approval.lead")
    if request := pending[0].request if pending else None:
        opening = words.say(f"request.{request.kind}", source="@@", host="@@").split("@@")
        text = re.split(f"(?m)^{'.{1,300}'.join(map(re.escape, opening))}$", text, maxsplit=1)[0]
    elif pending and (at := f"\n\n{text}".rfind(f"\n\n{lead}\n\n")) >= 0:
        text = text[:at] + lead
    return {"markdown": text, "links": links_in(text)}


def links_in(reply: str) -> list[str]:
    """The addresses that the link guard has passed in a reply, by the guard's own reading of it."""
    linked = linked_in(reply)
    return sorted({*linked.split(), *addresses(linked)})
