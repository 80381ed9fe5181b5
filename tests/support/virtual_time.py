"""An event loop whose clock jumps to the next timer once nothing can run, so that every run takes the same course."""

import asyncio
from selectors import SelectSelector
from unittest.mock import patch


class _Jumping(SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "Every task waits, and no timer is set."
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _Jumping()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.now


async def _inline(function):
    return function()


def run_in_virtual_time(work):
    """The library's background loop and its threads' work run on this loop too. Callbacks must be async."""
    with (
        asyncio.Runner(loop_factory=_Loop) as runner,
        patch.multiple("toolaware._support.event_loop", _loop=runner.get_loop(), exit_hooks=set()),
        patch("toolaware._support.threads.work", _inline),
    ):
        return runner.run(work)
