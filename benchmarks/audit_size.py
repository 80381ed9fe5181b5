"""Kilobytes of audit for a "Thanks", by what came before it, and whether the turn replays. The model is scripted.

python -m benchmarks.audit_size
"""

import asyncio

from benchmarks.event_loop import prose, rows
from tests.support.turns import NEEDS_TOOLS, NO_TOOLS, pipeline, scripted
from toolaware import Tool
from toolaware.testing import replay


async def report(name, chat, **options):
    turn = await chat.run("Thanks", user="ada", **options)
    events = await chat.audit(turn.correlation_id)
    size = sum(len(event.model_dump_json()) for event in events) / 1000
    print(f"| {name} | {size:.0f} kB | {(await replay(events)).same} |")


async def main():
    print("| before it | audit | replays the same |\n|---|---|---|")
    await report("nothing", pipeline(scripted(router=NO_TOOLS)))

    read = Tool("read", handler=lambda: rows(0)[:2_000], read_only=True)
    chat = pipeline(scripted(("read", {}), router=[NEEDS_TOOLS, NO_TOOLS]), [read])
    await chat.run("Read it", user="ada", conversation_id="c")
    await report("a result of 180 kB", chat, conversation_id="c")

    history = [{"role": ("user", "assistant")[n % 2], "content": prose(350, n)} for n in range(2_000)]
    chat = pipeline(scripted(router=NO_TOOLS, broker="They spoke of lamps."))
    for name in ("a passed history of 1,000 turns, which this turn summarises", "the same history again"):
        await report(name, chat, history=history)


if __name__ == "__main__":
    asyncio.run(main())
