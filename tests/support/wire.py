"""A scripted model server on 127.0.0.1, for running the real SDKs over a real socket. No model is behind it.

    with Wire([Answer(calls=[("calendar.listEvents", {"day": 1})]), "You have 3 meetings."]) as wire:
        llm = wire.llm("openai")  # or "anthropic", "compatible"; other clients use wire.url + "/v1"
        ...
        assert wire.requests[0].tools == ["calendar_listEvents"]

It speaks Responses, Chat Completions, Messages (also on Bedrock and Vertex) and Ollama's API, streamed or not. A
request that breaks a rule in `wire_rules.py`, or that the script cannot answer, gets a 400 and fails the
`with` block. It runs on a thread of its own: time the client with `time.thread_time`, or start it in
another process.
"""

import asyncio
import base64
import json
import socket
import struct
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from zlib import crc32

from tests.support.wire_rules import check
from toolaware.llm import AnthropicLLM, OpenAICompatibleLLM, OpenAILLM
from toolaware.llm.names import wire_names

KEY = "-".join(("wire", "test", "key"))
OVERLOADED = {"type": "overloaded_error", "code": "server_is_overloaded", "message": "Overloaded"}


@dataclass
class Answer:
    """One scripted answer. A string stands for `Answer(text)`, and a dict for itself as JSON text."""

    text: str = ""
    calls: Sequence = ()  # (name, arguments); the name, the registry's or the wire's, must have been offered
    finish: str = "stop"  # or "length", "refusal"
    thinking: str = ""
    signature: str = ""  # of the thinking
    thinking_in: str = "reasoning_content"  # Chat only: or "reasoning", "reasoning_details", "extra_content"
    commentary: str = ""  # Responses only: a message before the answer
    reasoning_tokens: int = 0
    usage: tuple | None = (100, 20, 0)  # input (cached included), output, cached
    status: int = 200  # any other is an HTTP error, with `error` and `headers`
    error: Mapping = field(default_factory=lambda: OVERLOADED)
    headers: Mapping = field(default_factory=dict)
    # After the text: "error" sends `error` inside the 200, "cut" ends the body early, "drop" breaks the
    # connection, and "hang" waits until the client hangs up.
    fault: str | None = None
    raw: object = None  # sent as it is: a body, a stream's list of events, or bytes
    delay: float = 0.0

    def __post_init__(self):
        if self.status == 500 and self.error is OVERLOADED:  # which a turn would wait out
            self.error = {"type": "server_error", "message": "Internal error"}


@dataclass
class Request:
    api: str  # "responses", "chat", "messages", "bedrock", "vertex" or "ollama"
    path: str
    headers: dict
    body: dict
    size: int
    stream: bool

    @property
    def tools(self):
        """The names offered, as on the wire."""
        return [tool.get("function", tool)["name"] for tool in self.body.get("tools") or ()]

    @property
    def schema(self):
        """The schema of the structured output asked for, if any."""
        holder = self.body.get("text") or self.body.get("output_config") or {}
        shape = holder.get("format") or self.body.get("response_format", {}).get("json_schema", {})
        return shape.get("schema") or self.body.get("format")

    @property
    def text(self):
        """The system prompt and the messages, as one string."""
        return _words([self.body.get(key) for key in ("instructions", "system", "input", "messages")])


class Wire:
    """`script` is a list of answers, used in order; one answer, used always; or a function of the `Request`.

    `delay` is seconds before every answer. `check=False` skips the rules, to spare a benchmark's CPU.
    `tls` is a server's `SSLContext`.
    """

    def __init__(self, script, *, delay=0.0, check=True, tls=None):
        self.script = list(script) if isinstance(script, list) else script
        self.delay, self.check, self._tls = delay, check, tls
        self.requests, self.problems = [], []
        self.card = {}  # Ollama's answer about a model, which uses up no part of the script
        self.connections = 0  # ever opened
        self.idle = threading.Event()  # set while no connection is open
        self._writers = set()

    def llm(self, provider, model="scripted-model", **options):
        kind = {"openai": OpenAILLM, "anthropic": AnthropicLLM, "compatible": OpenAICompatibleLLM}[provider]
        url = self.url if provider == "anthropic" else f"{self.url}/v1"
        return kind(model, **{"base_url": url, "api_key": KEY, **options})

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(listener,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        assert not self.problems, self.problems

    def _run(self, listener):
        async def serve():
            server = await asyncio.start_server(self._connection, sock=listener, backlog=4096, ssl=self._tls)
            await self._stop.wait()
            server.close()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    async def _connection(self, reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connections += 1
        self._writers.add(writer)
        self.idle.clear()
        try:
            while await self._exchange(reader, writer):
                await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        finally:
            writer.close()
            self._writers.discard(writer)
            if not self._writers:
                self.idle.set()

    async def _exchange(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        content, path = await reader.readexactly(int(headers.get("content-length", 0))), first.split()[1]
        try:
            body, last = json.loads(content), path.partition("?")[0].rpartition("/")[2]
            api = {"completions": "chat", "invoke": "bedrock", "invoke-with-response-stream": "bedrock"}
            api |= {"chat": "ollama"} | ({last: "vertex"} if last.endswith("awPredict") else {})
            stream = bool(body.get("stream")) or last.endswith("-stream")
            request = Request(api.get(last, last), path, headers, body, len(content), stream)
            if request.api == "show":
                answer, kind, parts = Answer(), "application/json", [_bytes(self.card)]
            else:
                self.requests.append(request)
                if self.check:
                    check(request)
                answer = self._answer(request)
                kind, parts = _render(request, answer)
        except Exception as error:
            self.problems.append(f"{path}: {error!r}")
            answer = Answer(status=400)
            kind, parts = "application/json", [_bytes({"error": {"message": repr(error)}})]
        if self.delay or answer.delay:
            await asyncio.sleep(self.delay + answer.delay)
        fields = {"content-type": kind, "transfer-encoding": "chunked", **answer.headers}
        head = f"HTTP/1.1 {answer.status} Scripted\r\n" + "".join(f"{k}: {v}\r\n" for k, v in fields.items())
        chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in parts if part)
        whole = answer.fault not in ("drop", "hang")
        writer.write(head.encode() + b"\r\n" + chunks + (b"0\r\n\r\n" if whole else b""))
        if answer.fault == "hang":
            await reader.read()
        return whole

    def _answer(self, request):
        answer = self.script
        if isinstance(answer, list):
            assert answer, "the script has run out"
            answer = answer.pop(0)
        if callable(answer):
            answer = answer(request)
        if isinstance(answer, dict):
            answer = json.dumps(answer)
        return Answer(answer) if isinstance(answer, str) else answer


def call_id(request, position):
    return f"call_{request.size}_{position}"


def _render(request, answer):
    """The content type and the pieces of the body."""
    if isinstance(answer.raw, bytes):
        return "text/event-stream" if request.stream else "text/html", [answer.raw]
    failure = {"type": "error", "error": answer.error}
    if request.api == "ollama":
        failure = {"error": answer.error.get("message")}
        if answer.fault == "error" and not request.stream:
            answer.status = 500
    if answer.status != 200 or (answer.fault == "error" and not request.stream):
        return "application/json", [_bytes(failure)]
    calls = []
    for name, arguments in answer.calls:
        name = name if name in request.tools else wire_names([name])[name]
        assert name in request.tools, f"{name} was not offered"
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        calls.append((call_id(request, len(calls)), name, text))
    speak = {"responses": _responses, "chat": _chat, "ollama": _ollama}.get(request.api, _messages)
    whole, events, ending = speak(request, answer, calls)
    if not request.stream:
        content = _bytes(whole if answer.raw is None else answer.raw)
        return "application/json", [content[: len(content) // 2] if answer.fault else content]
    if answer.fault == "error":
        flat = {**answer.error, "type": "error"}
        events.append({"responses": flat, "chat": {"error": answer.error}}.get(request.api, failure))
    events = answer.raw or (events if answer.fault else events + ending)
    if request.api == "bedrock":
        return "application/vnd.amazon.eventstream", [_aws_frame(event) for event in events]
    if request.api == "ollama":
        return "application/x-ndjson", [json.dumps(e, ensure_ascii=False).encode() + b"\n" for e in events]
    if request.api == "chat":
        done = [] if answer.fault else [b"data: [DONE]\n\n"]
        return "text/event-stream", [b"data: %s\n\n" % _bytes(event) for event in events] + done
    return "text/event-stream", [b"event: %s\ndata: %s\n\n" % (e["type"].encode(), _bytes(e)) for e in events]


def _responses(request, answer, calls):
    base = {"id": "resp_1", "object": "response", "created_at": 1, "model": request.body["model"]}
    base |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "output": []}
    events, output = [{"type": "response.created", "response": {**base, "status": "in_progress"}}], []

    def add(item, empty, *inner):
        at = {"output_index": len(output)}
        events.append({"type": "response.output_item.added", **at, "item": item | empty})
        events.extend({**event, **at, "item_id": item["id"]} for event in inner)
        events.append({"type": "response.output_item.done", **at, "item": item})
        output.append(item)

    if answer.thinking:
        item = {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [{"type": "summary_text", "text": answer.thinking}],
            "encrypted_content": answer.signature or None,
        }
        delta = {
            "type": "response.reasoning_summary_text.delta",
            "summary_index": 0,
            "delta": answer.thinking,
        }
        add(item, {"summary": [], "encrypted_content": answer.signature[:4]}, delta)
    messages = [(answer.commentary, {"phase": "commentary"})] if answer.commentary else []
    if answer.text or answer.finish == "refusal":
        messages.append((answer.text, {"phase": "final_answer"} if answer.commentary else {}))
    for text, phase in messages:
        kind, key = ("refusal", "refusal") if answer.finish == "refusal" else ("output_text", "text")
        part, at = {"type": kind, key: text, "annotations": []}, {"content_index": 0, "logprobs": []}
        add(
            {
                "type": "message",
                "id": "msg_1",
                "role": "assistant",
                "status": "completed",
                "content": [part],
                **phase,
            },
            {"content": [], "status": "in_progress"},
            {"type": "response.content_part.added", **at, "part": part | {key: ""}},
            *({"type": f"response.{kind}.delta", **at, "delta": piece} for piece in _pieces(text)),
            {"type": f"response.{kind}.done", **at, key: text},
            {"type": "response.content_part.done", **at, "part": part},
        )
    for id_, name, text in calls:
        add(
            {
                "type": "function_call",
                "id": f"fc_{id_}",
                "call_id": id_,
                "name": name,
                "arguments": text,
            },
            {"arguments": ""},
            *({"type": "response.function_call_arguments.delta", "delta": piece} for piece in _pieces(text)),
            {"type": "response.function_call_arguments.done", "name": name, "arguments": text},
        )
    whole = {**base, "status": "completed", "output": output}
    if answer.finish == "length":
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    if answer.usage:
        sent, made, cached = answer.usage
        whole["usage"] = {
            "input_tokens": sent,
            "output_tokens": made,
            "total_tokens": sent + made,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        }
    events.append({"type": f"response.{whole['status']}", "response": whole})
    events = [event | {"sequence_number": number} for number, event in enumerate(events)]
    return whole, events[:-1], events[-1:]


def _chat(request, answer, calls):
    base = {
        "id": "chatcmpl-1",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": request.body["model"],
    }
    key = "refusal" if answer.finish == "refusal" else "content"
    message = {"role": "assistant", "content": None, key: answer.text or None}
    deltas = [{"role": "assistant", "content": ""}]
    if answer.thinking:
        pieces = _pieces(answer.thinking)
        if answer.thinking_in == "reasoning_details":
            part = {"type": "reasoning.text", "index": 0}
            message["reasoning_details"] = [part | {"text": answer.thinking, "signature": answer.signature}]
            parts = [*(part | {"text": piece} for piece in pieces), part | {"signature": answer.signature}]
            deltas += [{"reasoning_details": [each]} for each in parts]
        elif answer.thinking_in != "extra_content":
            message[answer.thinking_in] = answer.thinking
            deltas += [{answer.thinking_in: piece} for piece in pieces]
    deltas += [{key: piece} for piece in _pieces(answer.text)]
    for index, (id_, name, text) in enumerate(calls):
        call = {"id": id_, "type": "function", "function": {"name": name, "arguments": text}}
        if answer.thinking_in == "extra_content" and index == 0:
            call["extra_content"] = {"google": {"thought_signature": answer.signature}}
        message.setdefault("tool_calls", []).append(call)
        deltas.append({"tool_calls": [{**call, "index": index, "function": {"name": name, "arguments": ""}}]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": p}}]} for p in _pieces(text)]
    reason = "length" if answer.finish == "length" else "tool_calls" if calls else "stop"
    choice = {"index": 0, "finish_reason": reason}
    whole = {**base, "object": "chat.completion", "choices": [{**choice, "message": message}]}
    ending = [{**base, "choices": [{**choice, "delta": {}}]}]
    if answer.usage:
        sent, made, cached = answer.usage
        whole["usage"] = {"prompt_tokens": sent, "completion_tokens": made, "total_tokens": sent + made}
        whole["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
        whole["usage"]["completion_tokens_details"] = {"reasoning_tokens": answer.reasoning_tokens}
        if request.body.get("stream_options", {}).get("include_usage"):
            ending.append({**base, "choices": [], "usage": whole["usage"]})
    events = [{**base, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    return whole, events, ending


def _ollama(request, answer, calls):
    def event(**message):
        return {
            "model": request.body["model"],
            "message": {"role": "assistant", "content": "", **message},
            "done": False,
        }

    made = [
        {"id": id_, "function": {"name": name, "arguments": json.loads(text)}} for id_, name, text in calls
    ]
    events = [event(thinking=answer.thinking), *(event(content=piece) for piece in _pieces(answer.text))]
    events += [event(tool_calls=[call]) for call in made]
    end = {"done": True, "done_reason": answer.finish}
    if answer.usage:
        end |= {"prompt_eval_count": answer.usage[0], "eval_count": answer.usage[1]}
    return (
        event(content=answer.text, thinking=answer.thinking, tool_calls=made) | end,
        events,
        [event() | end],
    )


def _messages(request, answer, calls):
    base = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": request.body.get("model", "claude"),
    }
    start, end = {}, {}
    if answer.usage:
        sent, made, cached = answer.usage
        start = {
            "usage": {"input_tokens": sent - cached, "cache_read_input_tokens": cached, "output_tokens": 1}
        }
        end = {"usage": {"output_tokens": made}}
        end["usage"]["output_tokens_details"] = {"thinking_tokens": answer.reasoning_tokens}
    events, content = [{"type": "message_start", "message": {**base, "content": [], **start}}], []

    def add(block, empty, kind, key, text):
        at = {"index": len(content)}
        events.append({"type": "content_block_start", **at, "content_block": block | empty})
        events.extend(
            {"type": "content_block_delta", **at, "delta": {"type": kind, key: p}} for p in _pieces(text)
        )
        events.append({"type": "content_block_stop", **at})
        content.append(block)

    if answer.thinking:
        block = {"type": "thinking", "thinking": answer.thinking, "signature": answer.signature or "signed"}
        add(block, {"thinking": "", "signature": ""}, "thinking_delta", "thinking", answer.thinking)
        signing = {"type": "signature_delta", "signature": block["signature"]}
        events.insert(-1, {"type": "content_block_delta", "index": 0, "delta": signing})
    if answer.text:
        add({"type": "text", "text": answer.text}, {"text": ""}, "text_delta", "text", answer.text)
    for id_, name, text in calls:
        arguments = json.loads(text) if text and answer.finish != "length" else {}
        block = {"type": "tool_use", "id": id_, "name": name, "input": arguments}
        add(block, {"input": {}}, "input_json_delta", "partial_json", text)
    usual = "tool_use" if calls else "end_turn"
    stop = {"stop_reason": {"length": "max_tokens", "refusal": "refusal"}.get(answer.finish, usual)}
    usage = {"usage": start["usage"] | end["usage"]} if answer.usage else {}
    events.append({"type": "message_delta", "delta": stop, **end})
    return {**base, "content": content, **stop, **usage}, events, [{"type": "message_stop"}]


def _aws_frame(event):
    if event["type"] == "error":
        names = {":message-type": "exception", ":exception-type": "serviceUnavailableException"}
        payload = _bytes({"message": event["error"]["message"]})
    else:
        names = {":message-type": "event", ":event-type": "chunk"}
        payload = _bytes({"bytes": base64.b64encode(_bytes(event)).decode()})
    head = b"".join(
        bytes([len(k)]) + k.encode() + b"\x07" + struct.pack(">H", len(v)) + v.encode()
        for k, v in names.items()
    )
    prelude = struct.pack(">II", len(head) + len(payload) + 16, len(head))
    frame = prelude + struct.pack(">I", crc32(prelude)) + head + payload
    return frame + struct.pack(">I", crc32(frame))


def _pieces(text):
    return [text[start : start + 8] for start in range(0, len(text), 8)]


def _bytes(value):
    return json.dumps(value).encode()


def _words(value):
    if isinstance(value, dict):
        value = [value.get(key) for key in ("text", "content", "arguments", "output")]
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_words, value)))
    return value or ""
