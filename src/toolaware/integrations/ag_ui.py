"""A turn in the terms of the AG-UI protocol. `chat_router` serves it."""

import hashlib
import json
import uuid
from collections.abc import Iterator
from typing import Any

from toolaware import Event, User
from toolaware.errors import needs_extra

with needs_extra("server", "AG-UI"):
    from ag_ui import core as ag

ANSWER_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}},
    "required": ["approved"],
    "additionalProperties": False,
}
_CHOICES = {"agentId": "agent_id", "agent_id": "agent_id", "modelId": "model_id", "model_id": "model_id"}


class InvalidRun(ValueError):
    """The input asks for nothing that a turn can do. The message is fit for the client."""


class Run:
    """Reads one run's input, and translates its turn's events.

    Of the client's messages only the last is read. The rest have lost their mark as untrusted and could be
    forged, so history comes from the stored conversation, whose id is made from the user and the thread.
    """

    def __init__(self, given: ag.RunAgentInput, user: User) -> None:
        self._ids: dict[str, Any] = {"thread_id": given.thread_id, "run_id": given.run_id}
        owned = json.dumps([user.id, given.thread_id]).encode()
        self.conversation_id = f"ag-ui-{hashlib.sha256(owned).hexdigest()[:32]}"
        props = given.forwarded_props if isinstance(given.forwarded_props, dict) else {}
        self.choices: dict[str, Any] = {
            name: str(props[key]) for key, name in _CHOICES.items() if props.get(key) is not None
        }
        answers = given.resume or []
        turns = {answer.interrupt_id.rpartition(":")[0] for answer in answers}
        if len(turns) > 1:
            raise InvalidRun("resume must answer the interrupts of one run.")
        self.paused = next(iter(turns), None)
        self.approved = [answer.interrupt_id.rpartition(":")[2] for answer in answers if _approves(answer)]
        self._announced = {answer.interrupt_id for answer in answers}
        self.message = self._new_message(given.messages)
        self._text_id: str | None = None
        self._steps: list[str] = []
        self._started = False

    def _new_message(self, messages: list[Any]) -> str | None:
        last = messages[-1] if messages and messages[-1].role == "user" else None
        calls = {call.id for each in messages if each.role == "assistant" for call in each.tool_calls or ()}
        # With a resume, a message is new only if it comes after the calls that were asked about.
        if self.paused is not None and not (last and calls & self._announced):
            return None
        if last is None:
            raise InvalidRun("The last message must be the user's, or resume must answer an interrupt.")
        if self.approved:
            raise InvalidRun("Send an approval and a new message in separate runs.")
        if isinstance(last.content, str):
            return last.content
        if any(part.type != "text" for part in last.content):
            raise InvalidRun("A message may hold only text.")
        return "\n".join(part.text for part in last.content)

    def translate(self, event: Event) -> list[dict[str, Any]]:
        return self._dump(self._events(event.public()))

    def fail(self, code: str, message: str) -> list[dict[str, Any]]:
        return self._dump(iter([*self._close(), ag.RunErrorEvent(code=code, message=message)]))

    def _dump(self, events: Iterator[ag.BaseEvent]) -> list[dict[str, Any]]:
        opening = (
            [] if self._started else [ag.RunStartedEvent(**self._ids, protocol_version=ag.PROTOCOL_VERSION)]
        )
        self._started = True
        return [event.model_dump(mode="json", by_alias=True) for event in (*opening, *events)]

    def _events(self, event: dict[str, Any]) -> Iterator[ag.BaseEvent]:
        call = f"{event['correlation_id']}:{event.get('step_id')}"
        match event["type"]:
            case "phase_started" if event["phase"] not in self._steps:
                self._steps.append(event["phase"])
                yield ag.StepStartedEvent(step_name=event["phase"])
            case "phase_finished" if event["phase"] in self._steps:
                self._steps.remove(event["phase"])
                yield ag.StepFinishedEvent(step_name=event["phase"])
            case "tool_started":
                yield from self._announce(call, event)
            case "tool_progress":
                progress = {name: event.get(name) for name in ("message", "progress", "total")}
                yield ag.CustomEvent(name="tool_progress", value={"toolCallId": call, **progress})
            case "tool_finished":
                step = event["step"]
                yield from self._announce(call, step)  # one that was refused never started
                value = step["result"] if step["success"] else {k: step[k] for k in ("error", "error_code")}
                content = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                yield ag.ToolCallResultEvent(
                    message_id=f"{call}:result", tool_call_id=call, content=content, role="tool"
                )
            case "text" if event["delta"]:
                if self._text_id is None:
                    self._text_id = str(uuid.uuid4())
                    yield ag.TextMessageStartEvent(message_id=self._text_id, role="assistant")
                yield ag.TextMessageContentEvent(message_id=self._text_id, delta=event["delta"])
            case "done":
                yield from self._close()
                yield from self._finish(event["result"])

    def _announce(self, call: str, step: dict[str, Any]) -> Iterator[ag.BaseEvent]:
        if call not in self._announced:
            self._announced.add(call)
            yield ag.ToolCallStartEvent(tool_call_id=call, tool_call_name=step["tool_id"])
            yield ag.ToolCallArgsEvent(tool_call_id=call, delta=json.dumps(step["args"], ensure_ascii=False))
            yield ag.ToolCallEndEvent(tool_call_id=call)

    def _close(self) -> Iterator[ag.BaseEvent]:
        if self._text_id:
            yield ag.TextMessageEndEvent(message_id=self._text_id)
        yield from (ag.StepFinishedEvent(step_name=name) for name in reversed(self._steps))
        self._text_id, self._steps = None, []

    def _finish(self, turn: dict[str, Any]) -> Iterator[ag.BaseEvent]:
        if turn["status"] == "failed":
            error = turn["error"] or {"code": "failed", "message": turn["reply"]}
            yield ag.RunErrorEvent(code=error["code"], message=error["message"])
            return
        interrupts = []
        for step in turn["pending"]:
            call = f"{turn['correlation_id']}:{step['id']}"
            yield from self._announce(call, step)
            about = {"tool_call_id": call, "message": step["reason"], "response_schema": ANSWER_SCHEMA}
            interrupts.append(ag.Interrupt(id=call, reason="tool_call", **about))
        outcome: Any = ag.RunFinishedSuccessOutcome()
        if turn["status"] == "cancelled":
            outcome = ag.RunFinishedCancelledOutcome()
        elif interrupts:
            outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        yield ag.RunFinishedEvent(**self._ids, outcome=outcome, result=turn)


def _approves(answer: ag.ResumeEntry) -> bool:
    payload = answer.payload if isinstance(answer.payload, dict) else {"approved": answer.payload}
    if answer.status != "resolved" or payload.get("approved") is not True:
        return False
    if len(payload) > 1:  # a client that edits the arguments must not believe that its version ran
        raise InvalidRun('Approve with the payload {"approved": true} alone. Arguments cannot be edited.')
    return True
