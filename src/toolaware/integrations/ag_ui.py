"""A turn in the terms of the AG-UI protocol. `chat_router` serves it."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from toolaware import User
from toolaware.errors import needs_extra
from toolaware.integrations import front_ends
from toolaware.integrations.front_ends import File, Frame, InvalidRun, Question, call_id
from toolaware.notices import approves

with needs_extra("server", "AG-UI"):
    from ag_ui import core as ag

ANSWER_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object", "description": "All of the call's arguments, with any changes."},
        "edit": {"type": "object", "description": "Only the arguments that change."},
        "remember": {"type": "boolean", "description": "Do not ask about this tool again in this thread."},
    },
    "required": ["approved"],
    "additionalProperties": False,
}
_PAYLOAD: dict[str, type] = {"approved": bool, "editedArgs": dict, "edit": dict, "remember": bool}


class Run:
    """Reads one run's input, and translates its turn's events."""

    def __init__(self, given: ag.RunAgentInput, user: User) -> None:
        self._ids: dict[str, Any] = {"thread_id": given.thread_id, "run_id": given.run_id}
        self.conversation_id = front_ends.conversation_of("ag-ui", user, given.thread_id)
        self.choices = front_ends.choices_in(given.forwarded_props)
        self.files: list[File] = []
        answers = {Question.named(answer.interrupt_id): answer for answer in given.resume or ()}
        self.paused = front_ends.turn_of(answers)
        self.answers = front_ends.by_request({q: _values(a) for q, a in answers.items() if q.request})
        payloads = {q.step: yes for q, a in answers.items() if not q.request and (yes := _approval(a))}
        self.approved = list(payloads)
        self.remember = [step for step, yes in payloads.items() if yes.get("remember")]
        self.edit = {step: yes["edit"] for step, yes in payloads.items() if "edit" in yes}
        self.replaced = {step: yes["editedArgs"] for step, yes in payloads.items() if "editedArgs" in yes}
        self._answered = set(answers)
        self._announced = {question.call for question in answers}
        calls = {c.id for m in given.messages if m.role == "assistant" for c in m.tool_calls or ()}
        self.message = self._new_message(given.messages, calls)
        self._announced |= calls
        # What a retry has in common with it. Some clients give all their runs one id, so that is not enough.
        said = [*(message.id for message in given.messages[-1:]), self.message or ""]
        self.key = [self.conversation_id, given.run_id, *said]
        # A client must close its interrupts to send a message at all, so "cancelled" beside a yes is not a no.
        self.is_typed_yes = approves(self.message or "") and all(
            a.status == "cancelled" for a in answers.values()
        )
        self._text_id: str | None = None
        self._steps: list[str] = []
        self._started = False

    def is_about(self, pending: list[dict[str, Any]]) -> bool:
        """Whether it answers any of these steps. An answer that is sent again is about earlier ones."""
        return any(Question.about(self.paused or "", step) in self._answered for step in pending)

    def edit_from(self, pending: list[dict[str, Any]]) -> None:
        """Add to `edit` what `replaced` changes in these steps. A hidden secret that is sent back is no change."""
        for step in (step for step in pending if step["id"] in self.replaced):
            old, new = step["args"], self.replaced[step["id"]]
            if missing := sorted(old.keys() - new.keys()):
                raise InvalidRun(
                    f"editedArgs lacks {missing}. Send every argument, or only the changes as edit."
                )
            self.edit[step["id"]] = front_ends.changed(old, new)

    def _new_message(self, messages: list[Any], calls: set[str]) -> str | None:
        last = messages[-1] if messages and messages[-1].role == "user" else None
        # With a resume, a message is new only if it comes after the calls that were asked about.
        if self.paused is not None and not (last and calls & self._announced):
            return None
        if last is None:
            raise InvalidRun("The last message must be the user's, or resume must answer an interrupt.")
        if self.approved or any(values is not None for values in self.answers.values()):
            raise InvalidRun("Send an approval and a new message in separate runs.")
        if isinstance(last.content, str):
            return last.content
        self.files = [_file(part) for part in last.content if part.type != "text"]
        return "\n".join(part.text for part in last.content if part.type == "text")

    def translate(self, event: dict[str, Any]) -> list[Frame]:
        frames = self._dump(self._events(event))
        if event["type"] == "done" and frames[-1]["type"] == "RUN_FINISHED":
            frames[-1]["result"] = event["result"]  # it is JSON already, and may be large
        return frames

    def fail(self, code: str, message: str) -> list[Frame]:
        return self._dump(iter([*self._close(), ag.RunErrorEvent(code=code, message=message)]))

    def _dump(self, events: Iterator[ag.BaseEvent]) -> list[Frame]:
        opening = (
            [] if self._started else [ag.RunStartedEvent(**self._ids, protocol_version=ag.PROTOCOL_VERSION)]
        )
        self._started = True
        return [event.model_dump(mode="json", by_alias=True) for event in (*opening, *events)]

    def _events(self, event: dict[str, Any]) -> Iterator[ag.BaseEvent]:
        call = call_id(event["correlation_id"], event.get("step_id", ""))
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
                yield from self._announce(call, event["step"])  # one that was refused never started
                yield _result(call, event["step"])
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
            yield ag.ToolCallArgsEvent(tool_call_id=call, delta=_as_text(step["args"]))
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
        interrupts, steps = [], {step["step_id"]: step for step in turn["tool_results"]}
        for step in turn["pending"]:
            question = Question.about(turn["correlation_id"], step)
            yield from self._announce(question.call, step)
            if step["by"]:  # a client would take a call with no result for one that it must run itself
                yield _result(question.call, steps[step["id"]])
                continue
            interrupts.append(
                ag.Interrupt(id=question.name, tool_call_id=question.call, metadata=step, **_asking(step))
            )
        outcome: Any = ag.RunFinishedSuccessOutcome()
        if turn["status"] == "cancelled":
            outcome = ag.RunFinishedCancelledOutcome()
        elif interrupts:
            outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        yield ag.RunFinishedEvent(**self._ids, outcome=outcome)


def _result(call: str, step: dict[str, Any]) -> ag.BaseEvent:
    value = step["result"] if step["success"] else {name: step[name] for name in ("error", "error_code")}
    content = value if isinstance(value, str) else _as_text(value)
    return ag.ToolCallResultEvent(
        message_id=f"{call}:result", tool_call_id=call, content=content, role="tool"
    )


def _as_text(value: Any) -> str:
    """Unlike `json.dumps`, this lets other threads run."""
    return "".join(json.JSONEncoder(ensure_ascii=False).iterencode(value))


def _file(part: Any) -> File:
    if part.type not in ("image", "document") or part.source.type not in ("data", "url"):
        raise InvalidRun("A message may hold only text, and images and documents whose source is their data.")
    source, about = part.source, part.metadata if isinstance(part.metadata, dict) else {}
    name = about["filename"] if isinstance(about.get("filename"), str) else None
    if source.type == "url":
        return front_ends.file_at(source.value, source.mime_type, name)
    return File(source.value, source.mime_type, name)


def _asking(step: dict[str, Any]) -> dict[str, Any]:
    if request := step.get("request"):
        message = "\n".join(filter(None, [request["source"], request["message"], request["url"]]))
        return {"reason": "input_required", "message": message, "response_schema": request["form"]}
    message = "\n".join(filter(None, [step["title"] or step["tool_id"], step["preview"]]))
    return {"reason": "tool_call", "message": message, "response_schema": ANSWER_SCHEMA}


def _values(answer: ag.ResumeEntry) -> dict[str, Any] | None:
    """What is said to a tool's request; `None` declines it."""
    if answer.status != "resolved":
        return None
    if not isinstance(answer.payload, dict | None):
        raise InvalidRun(
            "The payload for a request is an object of the form's values. To decline, cancel it."
        )
    return answer.payload or {}


def _approval(answer: ag.ResumeEntry) -> dict[str, Any] | None:
    """The payload, if it approves."""
    payload = answer.payload if isinstance(answer.payload, dict) else {"approved": answer.payload}
    if answer.status != "resolved" or payload.get("approved") is not True:
        return None
    # A client that edits the arguments in another way must not believe that its version ran.
    is_known = all(name in _PAYLOAD and isinstance(value, _PAYLOAD[name]) for name, value in payload.items())
    if not is_known or {"edit", "editedArgs"} <= payload.keys():
        raise InvalidRun(
            'Beside "approved", a payload may hold "remember" (a boolean), and "editedArgs" or "edit" (an object).'
        )
    return payload
