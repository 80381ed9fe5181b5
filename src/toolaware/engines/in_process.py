"""The default engine: the background loop of this process."""

import asyncio
from contextlib import suppress
from typing import Any

from toolaware._support import event_loop
from toolaware.engines.port import Advance

GRACE_SECONDS = 3.0


class InProcessEngine:
    """Runs submitted turns in this process, which is the default. A turn dies with its process.

    The process renews a turn's lease six times in each `lease`. Once that has run out, the next `poll` or
    `watch` ends the turn as `failed` (`interrupted`). An async tool that blocks the event loop for a whole
    lease loses it too. Closing the pipeline gives running turns 3 s, and then cancels them.
    """

    durable = False
    patience = 0.0

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self, correlation_id: str, stretch: int, advance: Advance) -> None:
        async def run() -> None:
            with suppress(Exception):  # `advance` has logged it, and a poll reports how the turn ended
                await advance()

        async def launch() -> None:
            task = event_loop.detach(run())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        event_loop.exit_hooks.add(self.aclose)
        await asyncio.shield(event_loop.run(launch()))

    async def aclose(self) -> None:
        """Give running turns a moment to end, then cancel them."""

        async def drain() -> None:
            tasks = [task for task in self._tasks if task.get_loop() is asyncio.get_running_loop()]
            if tasks and (late := (await asyncio.wait(tasks, timeout=GRACE_SECONDS))[1]):
                for task in late:
                    task.cancel()
                await asyncio.wait(late)

        event_loop.exit_hooks.discard(self.aclose)
        if self._tasks:
            await event_loop.run(drain())
