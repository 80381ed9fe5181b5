"""Chat Completions, from the server's side: a request's body, and an answer as plain JSON or as a stream."""

import json
from dataclasses import dataclass
from functools import cached_property

from openai import AsyncOpenAI

from benchmarks.conversations.text import as_json, words
from tests.support.sdk_http import httpx

MODEL = "stand-in"
PIECE = 40  # characters in one event of a stream


@dataclass(frozen=True)
class Answer:
    text: str = ""
    calls: tuple = ()  # each a name and its arguments


class Request:
    """What a model can read in one HTTP body."""

    def __init__(self, body):
        self.body, self.messages = body, body["messages"]

    @cached_property
    def tools(self):
        """By name, those that may be called."""
        if self.body.get("tool_choice") == "none":
            return {}
        return {tool["function"]["name"]: tool["function"] for tool in self.body.get("tools", ())}

    @property
    def schema(self):
        return self.body.get("response_format", {}).get("json_schema", {}).get("schema")

    @property
    def instructions(self):
        return "\n".join(content(m) for m in self.messages if m["role"] in ("system", "developer"))

    @property
    def outside_results(self):
        """The text of each message that is no tool's result."""
        return [content(message) for message in self.messages if message["role"] != "tool"]

    @cached_property
    def answered(self):
        """The name and arguments of each call since the model's last reply that a tool message answers."""
        made, answered = {}, []
        for message in self.messages:
            if message["role"] == "tool" and message["tool_call_id"] in made:
                answered.append(made.pop(message["tool_call_id"]))
            elif message.get("tool_calls"):
                made |= {call["id"]: _name_and_arguments(call) for call in message["tool_calls"]}
            elif message["role"] == "assistant":
                made, answered = {}, []
        return answered

    @cached_property
    def conversation(self):
        return "".join(map(_written_out, self.messages))

    @cached_property
    def text(self):
        """All that the model reads, in the order in which providers cache it. Ids of calls are no part of it."""
        parts = (self.body[name] for name in ("tools", "response_format") if name in self.body)
        return "".join(map(as_json, parts)) + self.conversation

    def lacks(self, identifiers):
        lacking = identifiers.difference(words(self.conversation))
        return lacking and lacking.difference(words(self.text))


def content(message):
    parts = message.get("content") or ""
    return parts if isinstance(parts, str) else "\n".join(part.get("text", "") for part in parts)


def _name_and_arguments(call):
    return call["function"]["name"], json.loads(call["function"]["arguments"])


def _written_out(message):
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = "".join(f"\n{function['name']} {function['arguments']}" for function in functions)
    return f"\n{message['role']}: {content(message)}{calls}"


def client_of(answer):
    """An SDK client whose requests go to `answer`, from a `Request` to an `Answer`, and to no socket."""
    served = 0

    def serve(http_request):
        nonlocal served
        served += 1
        request = Request(json.loads(http_request.content))
        message = _message(answer(request), served)
        return _streamed(message) if request.body.get("stream") else _plain(message)

    http = httpx.AsyncClient(transport=httpx.MockTransport(serve), trust_env=False)
    return AsyncOpenAI(base_url="http://model.invalid/v1", api_key="none", max_retries=0, http_client=http)


def _message(answer, number):
    if not answer.calls:
        return {"role": "assistant", "content": answer.text}
    functions = ({"name": name, "arguments": as_json(arguments)} for name, arguments in answer.calls)
    calls = [
        {"id": f"call_{number}_{at}", "type": "function", "function": function}
        for at, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def _finish_reason(message):
    return "tool_calls" if "tool_calls" in message else "stop"


def _completion(kind, **choice):
    return {
        "id": "chatcmpl-1",
        "object": kind,
        "created": 0,
        "model": MODEL,
        "choices": [{"index": 0, **choice}],
    }


def _plain(message):
    completion = _completion("chat.completion", message=message, finish_reason=_finish_reason(message))
    return httpx.Response(200, json=completion)


def _streamed(message):
    text = message["content"] or ""
    deltas = [{"role": "assistant"}]
    deltas += [{"content": text[at : at + PIECE]} for at in range(0, len(text), PIECE)]
    deltas += [
        {"tool_calls": [{"index": at, **call}]} for at, call in enumerate(message.get("tool_calls", ()))
    ]
    chunks = [_completion("chat.completion.chunk", delta=delta, finish_reason=None) for delta in deltas]
    chunks.append(_completion("chat.completion.chunk", delta={}, finish_reason=_finish_reason(message)))
    events = "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))
    return httpx.Response(200, text=events, headers={"content-type": "text/event-stream"})
