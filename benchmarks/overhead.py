"""What the library itself costs. The model is scripted in every figure.

    python -m benchmarks.overhead

- Calls: those that cProfile counts in a warm one-tool turn, which no load changes. Without the audit and
  redaction, they show what any cheaper way to do those could save at most.
- CPU: process time of one-tool turns on `FakeLLM`, with guards, redaction and the memory audit on. Each turn has
  its own message and result. The figure is the median of 10 batches of 200. A sync tool also pays for a thread.
- Import: wall time of a fresh interpreter that only imports, the best of 7, interleaved.
- Memory: resident size over 20,000 turns by 500 users.
- Hosted pace: a calendar turn through the OpenAI SDK and the real MCP server, both started from cold, against a
  loopback server that takes 1.5 s a call.
"""

import asyncio
import compileall
import cProfile
import gc
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from itertools import count, product
from pathlib import Path

import toolaware
from tests.support.turns import pipeline, plan, scripted
from tests.support.wire import Answer, Wire
from toolaware import ToolContext, tool
from toolaware.demo.calendar_file import sample_calendar
from toolaware.tools import MCPServer

WEEK = ("calendar.listEvents", {"start": "2027-01-04", "end": "2027-01-10"})


@tool(name="calendar.listEvents", read_only=True)
def list_events(start: date, end: date, ctx: ToolContext) -> list[dict]:
    """List the user's calendar events between two dates."""
    return [{"id": f"{ctx.correlation_id[:8]}-{n}", "title": "Design review", "day": start} for n in range(3)]


async def turns(chat, llm, numbers):
    for n in numbers:
        turn = await chat.run(f"What's on my calendar next week? (no. {n})", user=f"user-{n % 500}")
        assert turn.status == "completed", turn.error
        llm.calls.clear()


@tool(name="calendar.listEvents", read_only=True)
async def list_events_async(start: date, end: date, ctx: ToolContext) -> list[dict]:
    """List the user's calendar events between two dates."""
    return list_events(start, end, ctx)


async def calls(**settings):
    days = count()

    def week(_):  # new arguments each turn, or the schema would know them
        first = date(2027, 1, 4) + timedelta(next(days))
        return plan((WEEK[0], {"start": str(first), "end": str(first + timedelta(6))}))

    llm = scripted(selector=week, composer="You have three design reviews on Monday.")
    chat, profile = pipeline(llm, [list_events_async], **settings), cProfile.Profile()
    await turns(chat, llm, range(300))
    with profile:
        await turns(chat, llm, range(300, 400))
    total = pstats.Stats(profile).total_calls / 100
    print(f"Function calls per one-tool turn, FakeLLM's included: {total:,.0f}", settings or "")


async def cpu():
    for mode, made in product(("fast", "full"), (list_events, list_events_async)):
        llm = scripted(WEEK, composer="You have three design reviews on Monday.")
        chat, batches = pipeline(llm, [made], mode=mode), []
        for batch in range(11):
            started = time.process_time()
            await turns(chat, llm, range(batch * 200, batch * 200 + 200))
            batches.append((time.process_time() - started) * 1000 / 200)
        kind = "async" if made.is_async else "sync"
        print(f"CPU per one-tool turn, {mode}, {kind} tool: {statistics.median(batches[1:]):.2f} ms")


def imports():
    compileall.compile_dir(Path(toolaware.__file__).parent, quiet=1)  # as an installer does
    best = {"toolaware": 1e9, "openai": 1e9}
    for _ in range(7):
        for name in best:
            started = time.perf_counter()
            subprocess.run([sys.executable, "-c", f"import {name}"], check=True)
            best[name] = min(best[name], time.perf_counter() - started)
    check = "import sys, toolaware; print(sorted({'openai', 'anthropic'} & sys.modules.keys()))"
    loaded = subprocess.check_output([sys.executable, "-c", check], text=True).strip()
    ours, theirs = best.values()
    print(
        f"import toolaware {ours:.2f} s, import openai {theirs:.2f} s: {ours / theirs:.2f}x; SDKs loaded: {loaded}"
    )


async def memory():
    llm = scripted(WEEK)
    chat, sizes = pipeline(llm, [list_events]), []
    for start in range(0, 20_000, 4_000):
        await turns(chat, llm, range(start, start + 4_000))
        gc.collect()
        sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6)
    print("resident MB after each 4,000 turns:", ", ".join(f"{size:.1f}" for size in sizes))


async def hosted_pace():
    script = [Answer(calls=[WEEK]), "You have three meetings."]
    with tempfile.TemporaryDirectory() as folder, Wire(script * 2, delay=1.5) as wire:
        ics = Path(folder, "sample.ics")
        ics.write_bytes(sample_calendar(date(2027, 1, 1)))
        command = [sys.executable, "-m", "toolaware.demo.calendar_server", str(ics)]
        calendar = MCPServer("calendar", command=command, read_only=["list*"])
        async with pipeline(wire.llm("openai"), [calendar]) as chat:
            for label in ("cold", "warm"):
                started = time.perf_counter()
                turn = await chat.run("What's on my calendar next week?")
                assert turn.status == "completed"
                assert turn.trace.steps[0].result["events"]
                print(f"calendar turn at 1.5 s a call, {label}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    asyncio.run(calls())
    asyncio.run(calls(audit=False))
    asyncio.run(calls(audit=False, redact=False))
    asyncio.run(cpu())
    asyncio.run(memory())
    imports()
    asyncio.run(hosted_pace())
