"""When something was said to a user that their conversation does not show, a yes no longer answers what waits there.

The paused turn's own record says so, for every process. While the store is down only this process knows, and
it tells the store as soon as that is back.
"""

import asyncio
import math
from contextlib import suppress
from dataclasses import replace

from toolaware._support.event_loop import detach
from toolaware.errors import StoreUnavailable
from toolaware.inputs import is_id
from toolaware.service import patience
from toolaware.service.inboxes import FOR_A_ROLE
from toolaware.service.storage import Storage
from toolaware.store import TurnRecord

INTERRUPTED = "interrupted"  # among the claims of a paused turn
MAX_WAITING = 200  # of one user
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.05, 1.0
OTHERS_SECONDS = 0.25  # for other pipelines, whose store may be another, and may hang

Place = tuple[str, str | None]  # a user, and a conversation; `None` stands for all that the host keeps itself

_BEHIND: set["Interruptions"] = set()  # a process may have several pipelines on one store


async def waiting_in(storage: Storage, place: Place) -> list[TurnRecord]:
    """The turns there that wait for their user, the latest first."""
    async with storage.use() as store:
        records = await store.paused_turns(place[0], MAX_WAITING)
    now, records = storage.config.time(), [record for record in records if FOR_A_ROLE not in record.claims]
    return [record for record in records if record.conversation_id == place[1] and record.expires_at > now]


class Interruptions:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._unsaved: dict[Place, object] = {}
        self._retrying: asyncio.Task[None] | None = None

    async def add(self, place: Place) -> None:
        """Never raises, and waits no longer than the turn may."""
        if place[0] and not is_id(place[0]):  # nothing waits for them, and a store might fail on it for ever
            return
        with patience.wait() as seconds:
            await asyncio.wait([self.expect(place)], timeout=seconds if seconds < math.inf else None)

    def expect(self, place: Place) -> asyncio.Task[None]:
        """`add`, with no wait for a store that has just failed."""
        self._unsaved[place] = object()
        _BEHIND.add(self)
        return detach(self.try_to_save(place))

    async def settle(self, place: Place) -> None:
        """Store what this process knows of that place. Raises `StoreUnavailable`."""
        await self.save(place)
        if others := [detach(other.try_to_save(place)) for other in _BEHIND - {self}]:
            await asyncio.wait(others, timeout=OTHERS_SECONDS)

    async def save(self, place: Place) -> None:
        if (token := self._unsaved.get(place)) is None:
            return
        while records := [r for r in await waiting_in(self._storage, place) if INTERRUPTED not in r.claims]:
            for record in records:
                await self.mark(record)
        if self._unsaved.get(place) is token:
            self._unsaved.pop(place, None)
        if not self._unsaved:
            _BEHIND.discard(self)

    async def mark(self, record: TurnRecord) -> None:
        """If the record has moved on since it was read, somebody has answered or marked it."""
        async with self._storage.use(record.correlation_id) as store:
            await store.save_turn(
                replace(record, version=record.version + 1, claims=(*record.claims, INTERRUPTED))
            )

    async def try_to_save(self, place: Place) -> None:
        with patience.untimed():
            try:
                await self.save(place)
            except StoreUnavailable:
                if self._retrying is None or self._retrying.done():
                    self._retrying = detach(self._retry())

    async def _retry(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while self._unsaved:
            await asyncio.sleep(pause)
            pause = min(pause * 2, LAST_RETRY_SECONDS)
            await self._save_all()

    async def _save_all(self) -> None:
        with suppress(StoreUnavailable):
            for place in list(self._unsaved):
                await self.save(place)

    async def aclose(self) -> None:
        if self._retrying:
            with suppress(RuntimeError):  # its loop is closed
                self._retrying.get_loop().call_soon_threadsafe(self._retrying.cancel)
        await self._save_all()
        _BEHIND.discard(self)
