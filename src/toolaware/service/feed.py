"""A submitted turn's events, passed through the store to watchers in any process."""

import asyncio
import json
from contextlib import suppress
from functools import partial

from toolaware._support import event_loop, threads
from toolaware._support.json_values import is_small, piecewise_json
from toolaware.dto import Event
from toolaware.errors import StoreUnavailable, Undecryptable
from toolaware.service.storage import Storage
from toolaware.store.erasure import Author
from toolaware.turn.privacy import Privacy
from toolaware.turn.recorder import Sink

BATCH_SECONDS = 0.05


class Feed:
    """Passes each event on to `sink` at once, and to the store in batches from when it is opened.

    A secret that the turn meets late is also taken out of the batches that are stored.
    """

    def __init__(
        self, storage: Storage, correlation_id: str, author: Author, privacy: Privacy, sink: Sink | None
    ) -> None:
        self._storage, self._correlation_id, self._sink = storage, correlation_id, sink
        self._author, self._privacy = author, privacy
        self._learned = 0  # how many secrets were known when the stored batches were last amended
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
            await self.amend()

    async def amend(self) -> None:
        storage, correlation_id = self._storage, self._correlation_id
        if (learned := self._privacy.vault.count_learned()) <= self._learned:
            return
        with suppress(StoreUnavailable, Undecryptable):
            async with storage.use(correlation_id) as store:
                items = await store.read_feed(correlation_id, 0)
            if amended := await self._privacy.scrub(partial(self._amended, items)):
                async with storage.use(correlation_id) as store:
                    await store.amend_feed(correlation_id, amended)
            self._learned = learned

    def _amended(self, items: list[str]) -> dict[str, str]:
        secrets = self._privacy.secret_filter
        batches = [read_feed(self._storage, self._correlation_id, item) for item in items]
        deltas = iter(self._recut([event.delta for batch in batches for event in batch if event.delta]))
        amended = {}
        for item, old in zip(items, batches, strict=True):
            new = [event.model_copy(update={"delta": event.delta and next(deltas)}) for event in old]
            new = [event.filtered_by(secrets) for event in new if event.delta != ""]
            if [event.public() for event in new] != json.loads(
                self._storage.sealer.open(item, self._correlation_id)
            ):
                amended[item] = self._sealed(new)
        return amended

    def _recut(self, deltas: list[str]) -> list[str]:
        """The same text in as many pieces, with no secret split between two."""
        strip = self._privacy.secret_filter.strip_words
        if strip(whole := "".join(deltas)) == whole:
            return deltas
        pieces, held = [], ""
        for delta in deltas[:-1]:
            held += delta
            ready = len(held) - self._privacy.vault.unfinished(held)
            pieces.append(held[:ready])
            held = held[ready:]
        return [*pieces, held + deltas[-1]]

    async def close(self) -> None:
        self._closing.set()
        if self._sender:
            await self._sender
        await self.amend()


def read_feed(storage: Storage, correlation_id: str, item: str) -> list[Event]:
    events = map(Event.model_validate, json.loads(storage.sealer.open(item, correlation_id)))
    secrets = storage.secret_filter()
    return [event.filtered_by(secrets) for event in events]
