"""What a recording says that the outside world gave a turn, and whether that is all of it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from toolaware import upgrades
from toolaware._support.json_values import as_json
from toolaware.dto import Agent, Attachment, Item, Message, ToolResult, User
from toolaware.errors import ConfigError, ModelError, NotReplayable
from toolaware.inputs import read_documents
from toolaware.llm.port import LLMReply, ToolCall
from toolaware.redaction.scanner import DETECTOR_FAILED
from toolaware.redaction.spans import PLACEHOLDER, quoting_placeholders
from toolaware.testing.recording import Recording
from toolaware.tools.tool import Tool
from toolaware.turn.journal import Inputs, Recalled
from toolaware.turn.transcript import answer, call_item

_REPLY_FIELDS = (
    "finish",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "reasoning_tokens",
    "cost_usd",
    "model",
)
MAX_LEFT_OUT = 10_000  # more messages than any turn has
# What is read only while the replay runs, where the turn would take a KeyError for a fault of its own.
_READ_LATE: dict[str, dict[str, Any]] = {
    "turn_started": {"setup": dict, "mode": str, "had_deps": bool},
    "turn_resumed": {"approved": list, "roles": list, "message": str | None},
    "turn_finished": {"failure": dict | None},
    "tools_callable": {"count": int},
    "tool_finished": {"untrusted": bool, "mendable": bool},
    "validation": {"problems": list},
    "guard": {"guard": str, "verdict": str},
    "model_response": {"input_tokens": int, "output_tokens": int, "cost_usd": float | int | None},
}


class RecordedAttachment(Attachment):
    """Stands for bytes that no audit holds."""

    recorded: dict[str, Any]

    @cached_property
    def sha256(self) -> str:
        return str(self.recorded["sha256"])

    def described(self) -> dict[str, Any]:
        return dict(self.recorded)


def attachments_of(data: dict[str, Any]) -> list[Attachment]:
    return [
        RecordedAttachment(
            data=b"?" if each["size"] else b"",
            media_type=each["media_type"],
            name=each.get("name"),
            recorded=each,
        )
        for each in data.get("attachments", ())
    ]


@dataclass(eq=False)
class Call:
    """How a model call ended, after its retries. `plans` marks a Router's call that had tools.

    `problems` are those of its validation, and `repairs` says that it was asked for because of another's.
    """

    phase: str
    model: str
    plans: bool
    repairs: bool
    reply: LLMReply = field(default_factory=LLMReply)
    error: Exception | None = None
    problems: list[str] = field(default_factory=list)


class Script:
    """Raises `NotReplayable` unless the recording is whole."""

    def __init__(self, recording: Recording) -> None:
        self.events = recording.events
        with reading():
            text = as_json([event.data for event in self.events])
            self.placeholders = sorted({match[0] for match in PLACEHOLDER.finditer(text)})
            self._check_whole()
            self.events, self.defaults, self.own_calls, self.reworded = upgrades.recording(self.events)
            self._check_types()
            self.start, self.end = self.all("turn_started")[0], self.all("turn_paused", "turn_finished")[-1]
            self.setup: dict[str, Any] = self.start["setup"]
            self.is_partial = bool(self.start.get("partial"))  # it leaves out earlier text
            leads = (each["content"] for data in self.all("model_request") for each in data["messages"][:1])
            self.has_cut_prompts = self.is_partial or any(lead.startswith("[cut: ") for lead in leads)
            self.inputs, self.has_own_history = self._inputs(), False
            self.notes = [Item(kind="note", text=text) for text in self.start.get("notes", ())]
            fetched = self.all("turn_started", "documents_fetched")
            self.documents = [read_documents(data["documents"]) for data in fetched]
            ends = self.all("phase_finished", phase="broker")
            self.context: dict[str, Any] = ends[0].get("output", {}) if ends else {}  # empty if that failed
            self.calls = self._calls()
            self.steps = {data["step_id"]: data for data in self.all("tool_finished")}
            self.results = {name: ToolResult.model_validate(data) for name, data in self.steps.items()}
            self.made = {step["id"]: step for step in self.end["pending"]} | self.steps
            shown = [step for pause in self.all("turn_paused") for step in pause["pending"]]
            self.unedited = self.made | {step["id"]: step for step in reversed(shown)}
            plans = (data.get("output") for data in self.all("phase_finished", phase="selector"))
            self.planned = [step for plan in plans if plan for step in plan["plan_steps"]]
            self.started = {data["step_id"] for data in self.all("tool_started")}
            self._check_repeatable()

    def all(self, *kinds: str, phase: str | None = None, stretch: int | None = None) -> list[dict[str, Any]]:
        """The data of these events. Each resume begins a new `stretch`."""
        found, resumes = [], 0
        for event in self.events:
            resumes += event.kind == "turn_resumed"
            if event.kind in kinds and phase in (None, event.phase) and stretch in (None, resumes):
                found.append(event.data)
        return found

    def has_fault(self, code: str, stretch: int | None = None) -> bool:
        return any(fault["code"] == code for fault in self.all("fault", stretch=stretch))

    def verdict(self, guard: str, step_id: str | None, stretch: int | None = None) -> dict[str, Any]:
        """A guard's last word on a step or the turn, in that stretch if it spoke there; else empty."""
        guards = [*self.all("guard"), *self.all("guard", stretch=stretch)]
        return next((g for g in reversed(guards) if (g["guard"], g.get("step_id")) == (guard, step_id)), {})

    @cached_property
    def tools(self) -> dict[str, tuple[Tool, list[str]]]:
        """Each tool whose schema was recorded, with nothing behind it, and its traits."""
        tools: dict[str, tuple[Tool, list[str]]] = {}
        for data in self.all("tools_offered", "tools_described"):
            for record, traits in zip(data["tools"], map(str.split, data["traits"]), strict=True):
                name, schema = record["name"], json.loads(quoting_placeholders(record["parameters"]))
                flags: Any = {flag: flag in traits for flag in ("read_only", "open_world", "verbatim")}
                origin = next((trait for trait in traits if trait.startswith("origin:")), None)
                for argument, label in record.get("labels", {}).items():
                    schema["properties"][argument]["title"] = label
                tool = Tool(
                    name,
                    record["description"],
                    schema,
                    never,
                    origin=origin,
                    title=record.get("title"),
                    untrusted=record.get("untrusted"),
                    **flags,
                )
                tools.setdefault(name, (tool, traits))
        return tools

    def _inputs(self) -> Inputs:
        start = self.start
        return Inputs(
            **{name: start[name] for name in ("message", "metadata", "conversation_id")},
            history=self._history(),
            attachments=attachments_of(start),
            output=start.get("output"),
            **{name: start[name] for name in ("calls_known", "remembered") if name in start},
            user=User(self.events[0].user_id, **start["user"]),
            agent=start["agent"] and Agent(**start["agent"]),
            now=datetime.fromisoformat(start["now"]),
            recalled=self._recalled(),
        )

    def _history(self) -> list[Message]:
        """Messages that the record leaves out keep their places, and hold only what the turn went by."""
        history = [_message(each) for each in self.start["history"]]
        if not self.is_partial:
            return history
        left_out = self.start.get("left_out", {"messages": 0})
        if count := left_out["messages"]:
            if not 0 < count <= MAX_LEFT_OUT:
                raise ValueError("the count of earlier messages")
            lead = [Message("system", text) for text in left_out["instructions"]]
            lead += [Message("user", "")] * (count - len(lead))
            if len(left_out["instructions"]) < count:
                some = [ToolResult(tool_id="", success=True)] * left_out["has_results"]
                lead[-1] = Message(
                    "system", f"[cut: {count:,} earlier messages]", left_out["untrusted"], some
                )
            history = [*lead, *history]
        # A call that was refused for having been made before may be among those left out.
        repeated = (each for each in self.all("guard") if each["guard"] == "planned_before")
        used = [(0, ToolResult(tool_id=each["tool_id"], args=each["args"] or {})) for each in repeated]
        used += [(read["place"], ToolResult(success=True, **read)) for read in self.all("result_read")]
        for place, result in used:
            if all(not known.step_id or known.step_id != result.step_id for known in history[place].results):
                history[place] = history[place].model_copy(
                    update={"results": [result, *history[place].results]}
                )
        for read in self.all("result_read"):
            history[read["place"]] = _with_handle(history[read["place"]], read)
        return history

    def _recalled(self) -> Recalled:
        recalled = Recalled(**self.start["recalled"] or {})
        reached = {
            r["step_id"]: ToolResult(**r) for data in self.all("results_recalled") for r in data["results"]
        }
        return recalled.model_copy(update={"results": [reached.get(r.step_id, r) for r in recalled.results]})

    def _calls(self) -> list[Call]:
        calls: list[Call] = []
        plans, repairs = bool(self.all("tools_offered", phase="router")), False
        for event in self.events:
            data, phase = event.data, event.phase or ""
            call = next((call for call in reversed(calls) if call.phase == phase), None)
            if event.kind == "phase_started":
                repairs = False
            elif event.kind == "model_request":
                cut_short = ModelError("The call had not ended when the turn did.", code="timeout")
                calls.append(
                    Call(phase, data["model"], plans and phase == "router", repairs, error=cut_short)
                )
            elif call and event.kind == "model_error":
                code = "timeout" if data["code"] == "stopped" else data["code"]
                known = ModelError(data["error"], code=code, retry_after=data["retry_after"])
                call.reply = LLMReply(data.get("text", ""))
                call.error = known if code else RuntimeError(data["error"])
            elif call and event.kind == "model_response":
                made = tuple(
                    ToolCall(c["name"], quoting_placeholders(c["arguments"])) for c in data["tool_calls"]
                )
                call.reply = LLMReply(data["text"], made, **{name: data[name] for name in _REPLY_FIELDS})
                call.error = None
            elif event.kind == "validation":  # fast mode's call is the Router's, and is judged as a plan
                call = call or calls[-1]
                prose, brace, rest = call.reply.text.partition("{")
                call.reply = replace(call.reply, text=prose + quoting_placeholders(brace + rest))
                call.problems, repairs = data["problems"], bool(data["problems"]) and not call.repairs
        return calls

    def _check_whole(self) -> None:
        marks = [e.kind for e in self.events if e.kind.startswith("turn_")]
        if [event.seq for event in self.events] != list(range(1, len(self.events) + 1)):
            raise NotReplayable("Its record has gaps: some events were never stored, or were removed.")
        if marks[:1] != ["turn_started"] or marks[-1] not in ("turn_paused", "turn_finished"):
            raise NotReplayable(
                "Its record has no start or no end: it is still running, or its process died."
            )
        if cut := next((data for data in self.all("tool_finished") if data.get("result_cut")), None):
            raise NotReplayable(f"The result of step {cut['step_id']} was too large, and the audit cut it.")
        if any(name.startswith(f"[{DETECTOR_FAILED}_") for name in self.placeholders):
            raise NotReplayable("A redaction detector failed, so whole texts were left out of the audit.")

    def _check_types(self) -> None:
        for event in self.events:
            for name, kind in _READ_LATE.get(event.kind, {}).items():
                if not isinstance(event.data[name], kind):
                    raise TypeError(f"{name} in event {event.seq}")

    def _check_repeatable(self) -> None:
        """Whatever struck the turn at a moment that nothing recorded can bring about again."""
        if self.end["status"] == "cancelled":
            raise NotReplayable("It was cancelled before it ended.")
        if self.end["status"] == "failed" and self.end["error_code"] == "config_error":
            raise NotReplayable("It ended in a ConfigError, which its `fault` event states.")
        once = ("broker", "router", "summarizer", "composer")
        if (
            self.all("turn_recovered")
            or self.end["error_code"] in ("interrupted", "no_worker")
            or len(self.all("tools_callable")) > len(self.all("turn_started", "turn_resumed"))
            or any(len(self.all("phase_started", phase=phase)) > 1 for phase in once)
        ):
            raise NotReplayable("Its worker stopped, or it found none.")
        if any(
            r.error_code == "store_unavailable" and n not in self.started for n, r in self.results.items()
        ):
            raise NotReplayable("The store failed when it was to pause.")
        late = [call for call in self.calls if getattr(call.error, "code", None) == "timeout"]
        if sum(fault["code"] == "timeout" for fault in self.all("fault")) > len(late):
            raise NotReplayable("It ran out of time outside any model call or step.")


@contextmanager
def reading() -> Iterator[None]:
    """An event's data is free JSON, so damage to it shows only where it is read."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, ConfigError) as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise NotReplayable(f"Its record is damaged, or redaction spoiled a part of it ({cause}).") from error


def is_redacted(value: Any) -> bool:
    return bool(PLACEHOLDER.search(as_json(value)))


def never(**args: Any) -> None:
    raise AssertionError("A replay runs no tool.")


def _message(recorded: dict[str, Any]) -> Message:
    transcript = json.loads(quoting_placeholders(recorded.get("transcript", "[]")))
    fields: dict[str, Any] = {"attachments": attachments_of(recorded), "transcript": transcript}
    return Message(**recorded | fields)


def _with_handle(message: Message, read: dict[str, Any]) -> Message:
    """A reply in which the result that was read goes by the name that it had, whatever the record left out."""
    items, by_place = list(message.transcript), f"t{read['place']}.{read['step_id']}"
    if (handle := read["handle"]) not in (by_place, *(item.handle for item in items)):
        call = call_item(handle, read["tool_id"], read["args"])
        items += [call, answer(call, "", step_id=read["step_id"], handle=handle)]
    return message.model_copy(update={"role": "assistant", "transcript": items})
