"""One library in a process of its own: `python -m benchmarks.peers.worker LIBRARY TOOLS`.

Each line read names a method of `Worker` and its arguments, and is answered with a line of figures.
"""

import asyncio
import gc
import json
import sys
import time
from itertools import count
from pathlib import Path

from benchmarks.peers import workload
from benchmarks.peers.libraries import LIBRARIES, SEARCHING, STRIPPED


class Worker:
    def __init__(self, library, tools):
        self._run, self._stream = {**LIBRARIES, **SEARCHING, **STRIPPED}[library](workload.tools(tools))
        self._numbers = count(100_000, 10)  # no two turns share a message or a result

    async def turn(self, case, streamed=True):
        """Seconds to the first word. Raises unless the reply is right and each call ran exactly once."""
        number, started, first, reply = next(self._numbers), time.perf_counter(), None, ""
        if streamed:
            async for piece in self._stream(workload.message(case, number)):
                first, reply = first or time.perf_counter() - started, reply + piece
        else:
            reply = await self._run(workload.message(case, number))
        ran = {n: workload.lookups.pop(n) for n in range(number, number + 10) if n in workload.lookups}
        if reply != workload.REPLY.format(number) or ran != dict.fromkeys(workload.orders(case, number), 1):
            raise AssertionError(f"{case}, order {number}: ran {ran} and replied {reply!r}")
        return first

    async def cpu(self, case, streamed, turns):
        """Process time per turn, over all threads."""
        started = time.process_time()
        for _ in range(turns):
            await self.turn(case, streamed)
        return (time.process_time() - started) / turns

    async def resident(self):
        return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024

    async def burst(self, turns, frozen=False):
        """Start all turns at once, and watch how long the loop goes without coming back to a 1 ms timer."""
        loop, gaps, collecting = asyncio.get_running_loop(), [], 0.0

        def on_collection(phase, _):
            nonlocal collecting
            collecting += time.perf_counter() if phase == "stop" else -time.perf_counter()

        def tick(before, collected):
            now = time.perf_counter()
            gaps.append((now - before, now - before - (collecting - collected)))
            if not work.done():
                loop.call_later(0.001, tick, now, collecting)

        gc.collect()
        if frozen:
            gc.freeze()
        work = asyncio.gather(*(self.turn("one tool") for _ in range(turns)), return_exceptions=True)
        gc.callbacks.append(on_collection)
        loop.call_soon(tick, started := time.perf_counter(), 0.0)
        outcomes, seconds = await work, time.perf_counter() - started
        await asyncio.sleep(0.01)  # for the last tick
        gc.callbacks.remove(on_collection)
        return {
            "stall": max(gap for gap, _ in gaps),
            "stall less gc": max(gap for _, gap in gaps),
            "seconds": seconds,
            "failed": sum(isinstance(outcome, BaseException) for outcome in outcomes),
        }


def main():
    worker = Worker(sys.argv[1], int(sys.argv[2]))
    with asyncio.Runner() as runner:
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(runner.run(getattr(worker, method)(*arguments))), flush=True)


if __name__ == "__main__":
    main()
