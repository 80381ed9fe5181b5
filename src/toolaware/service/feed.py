"""A submitted turn's events, passed through the store to watchers in any process."""

import asyncio
import json
from contextlib import suppress
from functools import partial

from toolaware._support import event_loop, threads
from toolaware._support.json_values import is_small, piecewise_json
from toolaware.dto import Event
from toolaware.errors import StoreUnavailable
from toolaware.service.storage import Storage
from toolaware.store.erasure import Author
from toolaware.turn.recorder import Sink

BATCH_SECONDS = 0.05


class Feed:
    """Passes each event on to `sink` at once, and to the store in batches from when it is opened."""

    def __init__(self, storage: Storage, correlation_id: str, author: Author, sink: Sink | None) -> None:
        self._storage, self._correlation_id, self._sink = storage, correlation_id, sink
        self._author = author
        self._events: list[Event] = []
        self._closing = asyncio.Event()
        self._sender: asyncio.Task[None] | None = None
        self._is_open = False

    def open(self) -> None:
        """The turn is ours, so what it says is its watchers' business."""
        self._is_open = True

    def add(self, event: Event) -> None:
        if self._is_open:
            self._events.append(event)
            if self._sender is None or self._sender.done():
                self._sender = event_loop.detach(self._send())
        if self._sink:
            self._sink(event)

    def _sealed(self, events: list[Event]) -> str:
        text = piecewise_json([event.public() for event in events], 1)
        return self._storage.sealer.seal(text.encode(), self._correlation_id)

    async def _send(self) -> None:
        storage, correlation_id = self._storage, self._correlation_id
        while self._events:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), BATCH_SECONDS)
            events, self._events = self._events, []
            is_large = not is_small([event.delta or event for event in events])
            item = await threads.work_if(is_large, partial(self._sealed, events))
            with self._author.writing(), suppress(StoreUnavailable):  # the result does not depend on the feed
                async with storage.use(correlation_id) as store:
                    await store.append_feed(correlation_id, item)

    async def close(self) -> None:
        self._closing.set()
        if self._sender:
            await self._sender


def read_feed(storage: Storage, correlation_id: str, item: str) -> list[Event]:
    events = map(Event.model_validate, json.loads(storage.sealer.open(item, correlation_id)))
    secrets = storage.secret_filter()
    return [event.filtered_by(secrets) for event in events]
