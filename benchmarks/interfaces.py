"""The CPU of a one-tool turn through each interface, on usual input and on ten times as much. The model is scripted.

    python -m benchmarks.interfaces [--only NAME]

Usual is a message of 20 words, a result of 10 records and a reply of 60 words, all drawn anew for each turn. The
store is the default one, and HTTP goes straight to the ASGI app. Each figure is process time over all threads: the
median of 7 rounds, in which the interfaces take turns.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
import uuid
from collections import defaultdict
from itertools import product

from fastapi import FastAPI

from benchmarks.peers import workload
from tests.support.turns import pipeline
from toolaware import tool
from toolaware.integrations.fastapi import chat_router
from toolaware.llm import LLMReply, ToolCall

ROUNDS, TURNS, TOOLS = 7, 10, 10_000
WORDS = workload.REPLY.replace("{0}", "you").split()
random.seed(1)


def prose(words):
    return " ".join(random.choices(WORDS, k=words))


class Model:
    """Makes one call, and replies once it has a result."""

    def __init__(self, scale):
        self._scale = scale

    async def generate(self, request):
        if not any(item.kind == "result" for item in request.rounds):
            yield LLMReply(tool_calls=(ToolCall("orders", {"customer": random.randrange(10**6)}, "call_1"),))
            return
        text = prose(60 * self._scale)
        for word in text.split() if request.stream else ():
            yield word + " "
        yield LLMReply("" if request.stream else text)


class Interfaces:
    """Each public method is one turn."""

    def __init__(self, scale):
        @tool(read_only=True)
        async def orders(customer: int) -> list[dict]:
            """List a customer's orders."""
            numbers = random.sample(range(10**6), 10 * scale)
            return [
                {"id": f"ORD-{n}", "status": "shipped", "total": n / 100, "note": prose(8)} for n in numbers
            ]

        self._scale = scale
        self._chat = pipeline(Model(scale), [orders])
        self._asking = pipeline(Model(scale), [orders], {"confirm": ["orders"]})
        self._app = FastAPI()
        self._app.include_router(chat_router(self._chat, user=_somebody))

    def _message(self):
        return prose(20 * self._scale)

    async def run(self):
        assert (await self._chat.run(self._message(), user=_name())).status == "completed"

    async def run_sync(self):
        assert self._chat.run_sync(self._message(), user=_name()).status == "completed"

    async def stream(self):
        events = [event async for event in self._chat.stream(self._message(), user=_name())]
        assert events[-1].result.status == "completed"

    async def submit_and_watch(self):
        name = await self._chat.submit(self._message(), user=(user := _name()))
        events = [event async for event in self._chat.watch(name, user=user)]
        assert events[-1].result.status == "completed"

    async def pause_and_resume(self):
        paused = await self._asking.run(self._message(), user=(user := _name()))
        turn = await self._asking.resume(paused.correlation_id, user=user, approve=["s1"])
        assert turn.status == "completed"

    async def json(self):
        assert '"completed"' in await self._post("/", {"message": self._message()})

    async def server_sent_events(self):
        assert '"completed"' in await self._post("/stream/", {"message": self._message()})

    async def use_chat(self):
        said = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": self._message()}]}
        body = {"id": uuid.uuid4().hex, "messages": [said], "trigger": "submit-message"}
        assert "tool-output-available" in await self._post("/ai-sdk/", body)

    async def ag_ui(self):
        said = {"id": "m1", "role": "user", "content": self._message()}
        body = {"threadId": uuid.uuid4().hex, "runId": "r", "messages": [said], "tools": [], "context": []}
        assert "TOOL_CALL_RESULT" in await self._post("/ag-ui/", body)

    async def websocket(self):
        frame = {"type": "websocket.receive", "text": json.dumps({"message": self._message()})}
        sent = await self._call({"type": "websocket"}, "/ws/", {"type": "websocket.connect"}, frame)
        assert '"completed"' in sent[-1]["text"]

    async def _post(self, path, body):
        request = {"type": "http.request", "body": json.dumps(body).encode()}
        sent = await self._call({"type": "http", "method": "POST"}, path, request)
        return b"".join(message.get("body", b"") for message in sent).decode()

    async def _call(self, scope, path, *messages):
        inbox, sent = asyncio.Queue(), []
        for message in messages:
            inbox.put_nowait(message)

        async def send(message):
            sent.append(message)
            if '"done"' in (message.get("text") or "")[:30]:
                inbox.put_nowait({"type": "websocket.disconnect", "code": 1000})

        headers = [(b"host", b"test"), (b"content-type", b"application/json")]
        place = {"path": f"/api/chat{path}", "query_string": b"", "headers": headers, "scheme": "http"}
        await self._app(scope | place, inbox.get, send)
        return sent


def _name():
    return f"user-{random.randrange(10_000)}"


async def _somebody():
    return _name()


async def turns(names):
    scales, samples = {scale: Interfaces(scale) for scale in (1, 10)}, defaultdict(list)
    for _, name, scale in product(range(ROUNDS + 1), names, scales):
        started = time.process_time()
        for _ in range(TURNS):
            await getattr(scales[scale], name)()
        samples[name, scale].append((time.process_time() - started) * 1000 / TURNS)
    print("| Interface | Usual, ms | Ten times as much, ms |\n|---|---:|---:|")
    for name in names:
        usual, large = (statistics.median(samples[name, scale][1:]) for scale in scales)
        print(f"| {name.replace('_', ' ')} | {usual:.1f} | {large:.1f} |")


async def many_tools():
    """No two have the same name and description."""
    functions = [each for _ in range(TOOLS // 1000) for each in workload.tools(1001)[1:]]
    for number, function in enumerate(functions):
        function.__doc__ = function.__doc__.replace("\n\n", f" Region {number}.\n\n", 1)
    started = time.process_time()
    chat = pipeline(Model(1), [tool(name=f"{f.__name__}_{n}")(f) for n, f in enumerate(functions)])
    built = time.process_time()
    await chat.run("Where is my order?")
    print(
        f"\n{TOOLS:,} tools: {built - started:.1f} s to build, {time.process_time() - built:.1f} s for the first turn"
    )


if __name__ == "__main__":
    every = [name for name in vars(Interfaces) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=[*every, "tools"])
    only = parser.parse_args().only
    if only != "tools":
        asyncio.run(turns([only] if only else every))
    if only in (None, "tools"):
        asyncio.run(many_tools())
