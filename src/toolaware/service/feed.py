"""A submitted turn's events, passed through the store to watchers in any process."""

import asyncio
import json
from contextlib import suppress

from toolaware._support import event_loop
from toolaware._support.json_values import as_json
from toolaware.dto import Event
from toolaware.errors import StoreUnavailable
from toolaware.turn.runtime import Runtime
from toolaware.turn.state import TurnState

BATCH_SECONDS = 0.05


class Feed:
    """Takes a copy of each event from the moment it is made."""

    def __init__(self, state: TurnState) -> None:
        self._state, self._sink = state, state.sink
        self._events: list[Event] = []
        self._closing = asyncio.Event()
        self._sender: asyncio.Task[None] | None = None
        state.sink = self._add

    def _add(self, event: Event) -> None:
        self._events.append(event)
        if self._sender is None or self._sender.done():
            self._sender = event_loop.detach(self._send())
        if self._sink:
            self._sink(event)

    async def _send(self) -> None:
        runtime, correlation_id = self._state.runtime, self._state.correlation_id
        while self._events:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), BATCH_SECONDS)
            events, self._events = self._events, []
            item = runtime.sealer.seal(as_json([event.public() for event in events]).encode(), correlation_id)
            with suppress(StoreUnavailable):  # the result does not depend on the feed
                async with runtime.storage(correlation_id) as store:
                    await store.append_feed(correlation_id, item)

    async def close(self) -> None:
        self._closing.set()
        if self._sender:
            await self._sender


def read_feed(runtime: Runtime, correlation_id: str, item: str) -> list[Event]:
    events = [
        Event.model_validate(fields) for fields in json.loads(runtime.sealer.open(item, correlation_id))
    ]
    for event in events:
        event._secrets = runtime.secret_filter()
    return events
