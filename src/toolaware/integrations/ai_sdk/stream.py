"""A turn's events as the chunks of a UI message stream."""

from collections.abc import Iterator, Mapping
from typing import Any

from toolaware.integrations.ai_sdk import parts
from toolaware.integrations.front_ends import Frame, Question, call_id

HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
LAST_LINE = "data: [DONE]\n\n"
_FINISH_REASONS = {"needs_approval": "tool-calls", "blocked": "content-filter"}
# Told that the server ran a call, a client neither runs it in `onToolCall` nor sends its output back.
_RAN_HERE = {"providerExecuted": True}


class Stream:
    """Writes the new message `message_id`, or with `verdicts`, by call, goes on with the one that asked for them."""

    def __init__(self, message_id: str | None = None, verdicts: Mapping[str, bool] | None = None) -> None:
        self._opening: list[Frame] = [{"type": "start"}]
        if message_id:
            self._opening = [{"type": "start", "messageId": message_id}, {"type": "start-step"}]
        self._is_new, self._verdicts = bool(message_id), verdicts or {}
        self._announced, self._ended = set(self._verdicts), set[str]()
        self._texts, self._is_writing = 0, False

    def translate(self, event: dict[str, Any]) -> list[Frame]:
        return self._opened(self._chunks(event))

    def fail(self, code: str, message: str) -> list[Frame]:
        return self._opened(self._error({"status": "failed", "error": {"code": code, "message": message}}))

    def _opened(self, chunks: Iterator[Frame]) -> list[Frame]:
        opening, self._opening = self._opening, []
        return [*opening, *chunks]

    def _chunks(self, event: dict[str, Any]) -> Iterator[Frame]:
        call = call_id(event["correlation_id"], event.get("step_id", ""))
        match event["type"]:
            case "phase_started":
                yield {"type": "data-phase", "data": {"phase": event["phase"]}, "transient": True}
            case "tool_started":
                yield from self._announce(call, event, _RAN_HERE)
            case "tool_progress":
                progress = {name: event.get(name) for name in ("message", "progress", "total")}
                yield {"type": "data-progress", "data": {"toolCallId": call, **progress}, "transient": True}
            case "tool_finished":
                yield from self._end(call, event["step"])
            case "text" if event["delta"]:
                if not self._is_writing:
                    self._texts, self._is_writing = self._texts + 1, True
                    yield {"type": "text-start", "id": str(self._texts)}
                yield {"type": "text-delta", "id": str(self._texts), "delta": event["delta"]}
            case "done":
                yield from self._finish(event["result"])

    def _end_text(self) -> Iterator[Frame]:
        if self._is_writing:
            self._is_writing = False
            yield {"type": "text-end", "id": str(self._texts)}

    def _announce(self, call: str, step: dict[str, Any], more: Frame) -> Iterator[Frame]:
        yield from self._end_text()
        self._announced.add(call)
        named = {"toolCallId": call, "toolName": step["tool_id"]}
        yield {"type": "tool-input-available", **named, "input": step.get("args", {}), **more}

    def _end(self, call: str, step: dict[str, Any]) -> Iterator[Frame]:
        if call not in self._announced:  # one that was refused never started
            yield from self._announce(call, step, _RAN_HERE)
        self._ended.add(call)
        if step["success"]:
            yield {"type": "tool-output-available", "toolCallId": call, "output": step["result"], **_RAN_HERE}
        else:
            yield self._failure(call, parts.error_text(step))

    def _failure(self, call: str, text: str) -> Frame:
        if self._verdicts.get(call) is False:
            return {"type": "tool-output-denied", "toolCallId": call}
        return {"type": "tool-output-error", "toolCallId": call, "errorText": text, **_RAN_HERE}

    def _finish(self, turn: dict[str, Any]) -> Iterator[Frame]:
        yield from self._end_text()
        steps = {call_id(turn["correlation_id"], step["step_id"]): step for step in turn["tool_results"]}
        # A turn that had already run sends no events. A client sends an answer again until its call has ended.
        for call, step in steps.items():
            is_due = self._is_new or call in self._verdicts
            if is_due and call not in self._ended and not (turn["pending"] and parts.is_put_off(step)):
                yield from self._end(call, step)
        for call in self._verdicts.keys() - steps.keys() - self._ended:
            yield self._failure(call, "not_run")
        for step in turn["pending"]:
            question, titled = Question.about(turn["correlation_id"], step), {"title": step["title"]}
            more = {"providerMetadata": parts.about_request(step), **(titled if step["title"] else {})}
            if step["by"]:
                yield from self._announce(question.call, step, more | _RAN_HERE)
                continue
            yield from self._announce(question.call, step, more)
            yield {"type": "tool-approval-request", "approvalId": question.name, "toolCallId": question.call}
        if not turn["pending"]:  # or they would come again when it goes on
            yield from parts.sources(turn)
            for message in turn["messages"]:
                for file in parts.files(message) if message["role"] == "assistant" else ():
                    yield {name: value for name, value in file.items() if name != "filename"}
        about = parts.metadata(turn)
        if turn["status"] == "failed":
            yield from self._error(
                about | {"error": turn["error"] or {"code": "failed", "message": turn["reply"]}}
            )
        elif turn["status"] == "cancelled":
            yield from ({"type": "message-metadata", "messageMetadata": about}, {"type": "abort"})
        else:
            yield from [{"type": "finish-step"}] * self._is_new
            is_for_a_role = any(step["by"] for step in turn["pending"])
            reason = "stop" if is_for_a_role else _FINISH_REASONS.get(turn["status"], "stop")
            yield {"type": "finish", "finishReason": reason, "messageMetadata": about}

    def _error(self, about: dict[str, Any]) -> Iterator[Frame]:
        yield from self._end_text()
        yield {
            "type": "message-metadata",
            "messageMetadata": about,
        }  # first: a client reads nothing after an error
        yield {"type": "error", "errorText": about["error"]["message"]}
