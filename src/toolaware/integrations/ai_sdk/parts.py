"""The parts of a `UIMessage`, and a stored conversation as such messages."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from toolaware.integrations.front_ends import Frame, Question, call_id
from toolaware.integrations.json_pieces import Base64

_ABOUT = ("correlation_id", "status", "error", "inputs_needed", "output")


def metadata(turn: dict[str, Any]) -> dict[str, Any]:
    return {name: turn[name] for name in _ABOUT if name in turn}


def about_request(step: dict[str, Any]) -> dict[str, Any]:
    """What a person needs to judge a pending step, as provider metadata."""
    return {
        "toolaware": {name: value for name, value in step.items() if name not in ("id", "tool_id", "args")}
    }


def error_text(step: dict[str, Any]) -> str:
    return str(step["error"] or step["error_code"])


def sources(turn: dict[str, Any]) -> Iterator[Frame]:
    """A front end makes a link of a URL, so one of another scheme, such as `javascript:`, is left in the metadata."""
    for number, cited in enumerate(turn["citations"], 1):
        url, title = cited["url"] or "", cited["title"]
        part = {"sourceId": f"{turn['correlation_id']}:{number}", "providerMetadata": {"toolaware": cited}}
        if url.lower().startswith(("http://", "https://")):
            yield {"type": "source-url", **part, "url": url, **({"title": title} if title else {})}
        else:
            yield {
                "type": "source-document",
                **part,
                "mediaType": "text/plain",
                "title": title or f"[{number}]",
            }


def files(message: dict[str, Any]) -> Iterator[Frame]:
    for file in message.get("attachments", ()):
        url = Base64(file["data"].data, f"data:{file['media_type']};base64,")
        named = {"filename": file["name"]} if file["name"] else {}
        yield {"type": "file", "mediaType": file["media_type"], "url": url, **named}


def ui_messages(stored: Sequence[dict[str, Any]], pending: Mapping[int, list[dict[str, Any]]]) -> list[Frame]:
    """A turn that paused and went on is one message. A call stands where it was first shown, as it last was.

    `pending` are the steps that still wait, by the `seq` of their message.
    """
    messages: list[Frame] = []
    shown: dict[str, Frame] = {}
    for message in stored:
        text = [{"type": "text", "text": message["content"]}] if message["content"] else []
        if message["role"] != "assistant":
            messages.append({"id": message["id"], "role": "user", "parts": [*files(message), *text]})
            continue
        if (
            not messages
            or messages[-1].get("metadata", {}).get("correlation_id") != message["correlation_id"]
        ):
            messages.append({"id": message["id"], "role": "assistant", "parts": [{"type": "step-start"}]})
        messages[-1]["metadata"], parts = metadata(message), messages[-1]["parts"]
        for call in _calls(message, {step["id"]: step for step in pending.get(message["seq"], ())}):
            if (part := shown.get(call["toolCallId"])) is None:
                parts.append(part := shown.setdefault(call["toolCallId"], {}))
            part.clear()
            part.update(call)
        parts += text
        if not message["pending"]:
            parts += [*sources(message), *files(message)]
    return messages


def _calls(message: dict[str, Any], pending: dict[str, Any]) -> Iterator[Frame]:
    for step in message["tool_results"]:
        call = call_id(message["correlation_id"], step["step_id"])
        part = {"type": f"tool-{step['tool_id']}", "toolCallId": call, "input": step["args"]}
        if waiting := pending.get(step["step_id"]):
            part |= {"input": waiting["args"], "callProviderMetadata": about_request(waiting)}
            part |= {"title": waiting["title"]} if waiting["title"] else {}
            name = Question.about(message["correlation_id"], waiting).name
            if waiting["by"]:
                yield part | {"state": "input-available", "providerExecuted": True}
            else:
                yield part | {"state": "approval-requested", "approval": {"id": name}}
        elif step["success"]:
            yield part | {"state": "output-available", "output": step["result"], "providerExecuted": True}
        elif step["error_code"] == "declined":
            yield part | {"state": "output-denied", "approval": {"id": call, "approved": False}}
        elif not (pending and is_put_off(step)):
            yield part | {"state": "output-error", "errorText": error_text(step), "providerExecuted": True}


def is_put_off(step: dict[str, Any]) -> bool:
    """Whether a step of a paused turn may yet run."""
    return step["error_code"] in ("awaiting_approval", "not_run")
