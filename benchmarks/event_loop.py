"""How long one turn with an input at the limits holds the event loop. The model is scripted.

    python -m benchmarks.event_loop [CASE ...]

Each case goes through a stored conversation on SQLite: a streamed turn that reads and then pauses for a write, its
resume, and a "Thanks". Every event is published, as a route would do it. A task asks to be woken every millisecond,
and the figure is its longest wait, the median of three runs. `calm` is the same with a small result.
"""

import asyncio
import gc
import random
import statistics
import sys
import tempfile
import time

from tests.support.turns import KEY, NEEDS_TOOLS, NO_TOOLS, pipeline, scripted
from toolaware import Attachment, Document, Message, Tool, ToolResult
from toolaware.guards import Redactor

SENTENCE = (
    "the order of 12 lamps for ada@example.com ships on 2027-01-04, see https://example.com/a?b=1 or call"
)


def prose(chars, seed):
    chosen = random.Random(seed)
    return " ".join(chosen.choices(SENTENCE.split(), k=chars // 4))[:chars]


def pairs(seed):
    return [[1_700_000_000 + n, round((n + seed) % 977 / 7, 2)] for n in range(50_000)]


def rows(seed):
    return [
        {
            "id": n,
            "name": f"Customer {n + seed}",
            "email": f"c{n}@example.com",
            "city": "Lyon",
            "total": n / 8,
        }
        for n in range(7_000)
    ]


def long_history(seed):
    history = []
    for n in range(1_000):
        results = [ToolResult(step_id="s1", tool_id="read", success=True, result=[prose(900, seed + n)] * 2)]
        history += [Message("user", prose(480, n)), Message("assistant", prose(480, -n), True, results)]
    return history


CASES = {
    "calm": lambda seed: {"result": {"n": seed}},
    "pairs": lambda seed: {"result": pairs(seed)},
    "rows": lambda seed: {"result": rows(seed)},
    "rows_masked": lambda seed: {"result": rows(seed), "redactor": Redactor(mask_for_model=True)},
    "text": lambda seed: {"result": prose(999_000, seed)},
    "nine_results": lambda seed: {"result": rows(seed), "reads": 9},
    "documents": lambda seed: {"documents": [Document(text=prose(199_000, seed + n)) for n in range(100)]},
    "message": lambda seed: {"message": prose(100_000, seed)},
    "history": lambda seed: {"history": long_history(seed)},
    "attachment": lambda seed: {
        "attachments": [Attachment(data=random.Random(seed).randbytes(20_000_000), media_type="image/png")]
    },
}


async def longest_wait(work):
    longest, task = 0.0, asyncio.ensure_future(work)
    while not task.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before - 0.001)
    await task
    return longest * 1000


async def exchange(folder, result=1, reads=1, redactor=None, message="Read it, then save it", **options):
    async def read(n):
        return result

    parameters = {"type": "object", "properties": {"n": {"type": "integer"}}}
    tools = [
        Tool("read", parameters=parameters, handler=read, read_only=True),
        Tool("save", handler=lambda: "saved"),
    ]
    steps = [("read", {"n": n}) for n in range(reads)]
    llm = scripted(
        *steps, ("save", {}), router=[NEEDS_TOOLS, NO_TOOLS], composer="See https://example.com/a?b=1"
    )
    keywords = {
        "store": f"sqlite:///{folder}/turns.db",
        "secret_key": KEY,
        "redactor": redactor,
        "timeout": 900,
    }
    who = {"user": "ada", "conversation_id": "c"}

    async def published(events):
        async for event in events:
            await asyncio.to_thread(event.public)
        return event.result

    async with pipeline(llm, tools, {"confirm": ["save"]}, **keywords) as chat:
        turn = await published(chat.stream(message, **who, **options))
        turn = await published(
            chat.resume_stream(turn.correlation_id, user="ada", approve=[turn.pending[0].id])
        )
        assert turn.status == "completed", turn.error
        assert (await published(chat.stream("Thanks", **who))).status == "completed"


async def measure(case, seed):
    given = CASES[case](seed)
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        return await longest_wait(exchange(folder, **given)), time.process_time() - started


async def main(cases):
    await measure("calm", 0)  # imports
    gc.freeze()  # or a full collection of the imported modules, which any work can set off, would be the figure
    print("| case | longest hold, ms | CPU, s |\n|---|---|---|")
    for case in cases or CASES:
        holds, seconds = zip(*[await measure(case, seed) for seed in range(1, 4)], strict=True)
        print(f"| {case} | {statistics.median(holds):.0f} | {statistics.median(seconds):.2f} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
