"""`pipeline.sync`: the same methods, for code that has no event loop."""

import inspect
from collections.abc import Iterator
from functools import wraps
from types import AsyncGeneratorType
from typing import Any

from toolaware.service.conversations import Conversations
from toolaware.service.records import Records
from toolaware.service.waiting import wait_for


class Sync:
    """A coroutine method returns its value and takes `inline_tools=`; a stream becomes an ordinary iterator."""

    def __init__(self, target: object) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if isinstance(member, Conversations | Records):
            return Sync(member)
        if not inspect.ismethod(member):
            return member

        @wraps(member)
        def call(*args: Any, inline_tools: bool = False, **kwargs: Any) -> Any:
            value = member(*args, **kwargs)
            if inspect.isasyncgen(value):
                return _iterate(value)
            return wait_for(value, inline_tools) if inspect.iscoroutine(value) else value

        return call


def _iterate(events: "AsyncGeneratorType[Any, Any]") -> Iterator[Any]:
    async def step() -> Any:
        return await anext(events, None)

    async def close() -> None:
        if not events.ag_running:
            await events.aclose()

    try:
        while event := wait_for(step()):
            yield event
    finally:
        wait_for(close())
