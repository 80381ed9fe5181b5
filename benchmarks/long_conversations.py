"""Whether a turn of a stored conversation costs more CPU once the conversation is far past the prompt's budget.

    python -m benchmarks.long_conversations [--modes fast full] [--only REGEX] [--calls]

For each case two conversations are grown turn by turn, with default settings and a scripted model: one until it
holds just more than the budget, and one to ten times as many turns. Then they take turns, for as many turns as
the short one had, so both meet the same load on the machine. No text occurs twice. A turn's time is the
process's CPU time, and the figure is the mean, so that summaries count.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import sys
import tempfile
import threading
import time
from statistics import mean

from toolaware import Settings, ToolAwarePipeline, tool
from toolaware.guards import PermissionGate
from toolaware.testing import FakeLLM

BUDGET = Settings().context_tokens * 4  # characters
GROWTH = 10
WORDS = ("order", "parcel", "lamp", "invoice", "monday", "refund", "late", "the", "a", "of", "is", "and")

rng = random.Random(0)


def prose(chars):
    return " ".join(rng.choices(WORDS, k=chars // 5))


def tickets(count):
    numbers = (rng.randrange(10**6) for _ in range(count))
    return [{"id": n, "url": f"https://help.example.com/t/{n}", "text": prose(130)} for n in numbers]


# The characters of each message and of each reply, and the rows of each result.
CASES = {"long messages": (4_000, 1), "large results": (100, 100)}


async def measure(mode, store, chars, rows):
    """The turns of the short conversation, and the seconds of a turn in it and in the long one."""

    @tool(read_only=True)
    def list_tickets() -> list[dict]:
        """List the open tickets."""
        return tickets(rows)

    llm = FakeLLM(
        broker=lambda call: prose(2_000),
        router={"needs_tools": True},
        selector={"plan_steps": [{"tool_id": "list_tickets"}]},
        summarizer={"short_summary": "Tickets."},
        composer=lambda call: f"{prose(chars)} https://help.example.com/t/0",
    )
    turns = BUDGET // (2 * chars + len(json.dumps(tickets(rows)))) + 1
    async with ToolAwarePipeline(
        llm=llm,
        tools=[list_tickets],
        permissions=PermissionGate(allow=["*"]),
        store=store,
        settings=Settings(mode=mode, secret_key="a key for a benchmark, 32 or more"),
    ) as pipeline:

        async def turn(conversation):
            message, started = prose(chars), time.process_time()
            result = await pipeline.run(message, user="ada", conversation_id=conversation)
            await asyncio.sleep(0.005)  # lets a summary that is made beside the turn finish
            assert result.status == "completed" and len(result.trace.steps) == 1, result.error
            llm.calls.clear()
            return time.process_time() - started

        for conversation in ["long"] * turns * GROWTH + ["short"] * turns:
            await turn(conversation)
        times = [(await turn("short"), await turn("long")) for _ in range(turns)]
    return turns, *map(mean, zip(*times, strict=True))


async def count_calls(url, counted=(15, 150)):
    """The Python calls of these turns, on all threads, in a conversation whose every turn reads 20 rows."""
    calls, numbers = itertools.count(), itertools.count()

    @tool(read_only=True)
    async def list_tickets() -> list[dict]:
        """List the open tickets."""
        return [{"id": next(numbers), "title": prose(25), "queue": "returns"} for _ in range(20)]

    def note(frame, event, arg):
        if event == "call":
            next(calls)

    llm = FakeLLM(
        router={"needs_tools": True},
        selector={"plan_steps": [{"tool_id": "list_tickets"}]},
        composer=lambda call: prose(30),
    )
    gate, counts = PermissionGate(allow=["*"]), []
    threading.setprofile(note)
    async with ToolAwarePipeline(llm=llm, tools=[list_tickets], permissions=gate, store=url) as pipeline:
        for number in range(1, max(counted) + 1):
            message, before = prose(30), next(calls)
            sys.setprofile(note if number in counted else None)
            result = await pipeline.run(message, user="ada", conversation_id="c")
            sys.setprofile(None)
            counts += [next(calls) - before] * (number in counted)
            assert result.status == "completed" and len(llm.calls[-1].messages) >= 4 * number - 1
            llm.calls.clear()
    return counts


async def report(args):
    print("| mode | store | case | turns | CPU a turn, ms | at ten times the length | ratio |")
    print("|---|---|---|---:|---:|---:|---:|")
    for mode, store, case in itertools.product(args.modes, ("memory", "SQLite"), CASES):
        if re.search(args.only, f"{store} {case}"):
            with tempfile.TemporaryDirectory() as folder:
                url = f"sqlite:///{folder}/store.db" if store == "SQLite" else None
                turns, short, long = await measure(mode, url, *CASES[case])
            times = f"{short * 1000:.0f} | {long * 1000:.0f} | {long / short:.2f}×"
            print(f"| `{mode}` | {store} | {case} | {turns} | {times} |", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--modes", nargs="+", choices=("fast", "full"), default=("fast", "full"))
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows whose store and case match")
    parser.add_argument("--calls", action="store_true", help="count the calls of turns 15 and 150 instead")
    if (args := parser.parse_args(argv)).calls:
        with tempfile.TemporaryDirectory() as folder:
            print(*asyncio.run(count_calls(f"sqlite:///{folder}/store.db")))
    else:
        asyncio.run(report(args))


if __name__ == "__main__":
    main()
