"""CPU per model call, and whether real schemas can be offered. Run as `python -m benchmarks.model_calls`.

Each adapter and its SDK's typed `create` send one body, with five tools, to the scripted loopback server,
taking turns. The figure is the median CPU time of the calling thread, so the server's is left out. With
`--data`, every tool in three public catalogues is also offered in each wire format, to a server that refuses
what breaks the rules in tests/support/wire_rules.py, and is called back under its own name.
"""

import argparse
import asyncio
import json
import statistics
import time
from operator import attrgetter
from pathlib import Path

import anthropic
import openai

from tests.support.model_calls import ask
from tests.support.wire import KEY, Answer, Wire
from toolaware.llm import ToolSpec
from toolaware.tools.tool import Tool

APIS = {"openai": "responses.create", "anthropic": "messages.create", "compatible": "chat.completions.create"}
FIELDS = {name: {"type": "string", "description": f"The {name}."} for name in ("start", "end", "calendar")}
TOOLS = tuple(
    ToolSpec(f"tool.{n}", "List events.", {"type": "object", "properties": FIELDS}) for n in range(5)
)


async def cpu(provider: str, stream: bool, calls: int) -> None:
    with Wire(Answer("word " * 40, [("tool.0", {"start": "today"})]), check=False) as wire:
        llm = wire.llm(provider, "claude-haiku-5-5" if provider == "anthropic" else "gpt-6-luna")
        sdk = anthropic.AsyncAnthropic if provider == "anthropic" else openai.AsyncOpenAI
        async with sdk(api_key=KEY, base_url=wire.url, timeout=60) as client:
            ours, typed = [], []
            for _ in range(calls):
                start = time.thread_time()
                await ask(llm, tools=TOOLS, stream=stream)
                middle = time.thread_time()
                answer = await attrgetter(APIS[provider])(client)(**wire.requests[0].body)
                if stream:
                    async for _ in answer:
                        pass
                ours.append(middle - start)
                typed.append(time.thread_time() - middle)
    a, b = statistics.median(ours) * 1000, statistics.median(typed) * 1000
    print(
        f"{provider:11}{'streamed' if stream else 'plain':9} adapter {a:.2f} ms  SDK {b:.2f} ms  {a / b:.2f}x"
    )


async def offer(provider: str, data: Path) -> None:
    files = (data / f"{name}.jsonl" for name in ("mcp_tools", "mcp_github_tools", "bfcl_tools"))
    rows = [json.loads(line) for file in files for line in file.read_bytes().splitlines() if line.strip()]
    called = 0
    with Wire(lambda sent: Answer(calls=[(sent.tools[0], {})])) as wire:
        llm = wire.llm(provider)
        for row in rows:
            name = ".".join(filter(None, (row.get("server"), row["name"])))
            tool = Tool(name, row["description"], row["parameters"], print)
            _, reply = await ask(llm, tools=(ToolSpec(name, tool.description, tool.parameters),))
            called += reply.tool_calls[0].name == name
    print(f"{provider:11}{called} of {len(rows)} tools offered and called back")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--data", type=Path, help="the folder that holds mcp_tools.jsonl and the others")
    args = parser.parse_args()
    for provider in APIS:
        for stream in (False, True):
            await cpu(provider, stream, args.calls)
        if args.data:
            await offer(provider, args.data)


if __name__ == "__main__":
    asyncio.run(main())
