"""One process's hold on a turn. Every change is a compare-and-set, so there is never a second owner."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from toolaware.errors import StoreUnavailable
from toolaware.service import patience
from toolaware.service.storage import Storage
from toolaware.store import TurnRecord
from toolaware.store.erasure import Author, Erased

BEATS_PER_LEASE = 6
RETRY_SECONDS = 0.1
DECLINE = "declined:"  # among the claims, before the id of a step whose approval was taken back


class LeaseLost(StoreUnavailable):
    """Somebody else has the turn."""


def declined(record: TurnRecord) -> list[str]:
    return [claim.removeprefix(DECLINE) for claim in record.claims if claim.startswith(DECLINE)]


def begun(record: TurnRecord) -> dict[str, str]:
    """By step id, the tools of the writes that were started."""
    claims = (claim.partition(":") for claim in record.claims if not claim.startswith(DECLINE))
    return {step_id: tool for step_id, _, tool in claims if tool}


class Lease:
    """`record` is the turn as last seen; version 0 means that the store has none yet."""

    def __init__(self, storage: Storage, record: TurnRecord) -> None:
        self._storage, self._settings = storage, storage.config.settings
        self.owner = uuid.uuid4().hex
        self._lock = asyncio.Lock()
        self._heartbeat: asyncio.Task[None] | None = None
        self._held_until: float | None = None  # monotonic, since the host's clock may stand still
        self.record = record
        self.author = Author.of(record.user_id, record.conversation_id, "content", patience.elapsed())
        self.lost = False
        self.was_asked_for = False  # a commit that got no answer may still land
        self.on_stop: Callable[[], object] = lambda: None  # the turn was taken over, or asked to cancel

    async def commit(self, **changes: Any) -> None:
        """Take or renew the lease, with these changes. Raises `StoreUnavailable` if they were not stored."""
        self.was_asked_for = True
        with patience.wait() as seconds:
            give_up = time.monotonic() + seconds
        async with self._alone():
            while not self.lost:
                try:
                    if await self._save(self._next(changes)):
                        break
                except Erased:
                    self.lost = True
                except StoreUnavailable:
                    # A submitted turn sits out an outage for as long as it is ours, and its caller can wait.
                    if not self.record.submitted or time.monotonic() >= min(self._held_until or 0.0, give_up):
                        raise
                    await asyncio.sleep(RETRY_SECONDS)
        if self.author.is_erased:
            self.on_stop()
            if not self.record.version:  # nobody else has it either
                raise self.author.refusal()
        if self._held_until and (self.lost or self.record.cancel_requested):
            self.on_stop()
        if self.lost:
            raise LeaseLost(f"Another process has turn {self.record.correlation_id}.")
        if self.record.state == "running" and self._heartbeat is None:
            with patience.untimed():
                self._heartbeat = asyncio.create_task(self._beat())

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """One commit at a time. To wait for a heartbeat is to wait for the store."""
        async with self._storage.use(self.record.correlation_id, bounded=False):
            await self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    async def _save(self, record: TurnRecord) -> bool:
        async with self._storage.use(record.correlation_id) as store:
            with self.author.writing():
                saved = await store.save_turn(record)
            stored = record if saved else await store.load_turn(record.correlation_id)
        # If it is still ours, a cancel request moved it on, or a commit whose answer never came.
        if stored is None or not (saved or stored.owner == self.owner):
            await self._storage.is_erased(self.author)
            self.lost = True
        else:
            self.record, self._held_until = stored, time.monotonic() + self._settings.lease
        return saved

    def _next(self, changes: dict[str, Any]) -> TurnRecord:
        settings, now = self._settings, self._storage.config.time()
        state = changes.get("state", "running")
        fields = {
            "version": self.record.version + 1,
            "state": state,
            "owner": self.owner,
            "lease_until": now + settings.lease,
            "expires_at": now + (settings.result_ttl if state == "ended" else settings.approval_ttl),
        }
        if "claims" in changes and state != "ended":  # a decline may have come since they were worked out
            declines = (claim for claim in self.record.claims if claim.startswith(DECLINE))
            changes = {**changes, "claims": tuple(dict.fromkeys((*changes["claims"], *declines)))}
        return replace(self.record, **{**fields, **changes})

    async def _beat(self) -> None:
        while not self.lost:
            await asyncio.sleep(self._settings.lease / BEATS_PER_LEASE)
            with suppress(StoreUnavailable):
                await self.commit()

    def request_cancel(self) -> None:
        """Stop the turn, from any thread of the process that holds it."""
        self.record = replace(self.record, cancel_requested=True)
        self.on_stop()

    async def take_back(self, before: TurnRecord) -> None:
        """Undo this lease's commits. A record that is new expires at once, which frees its id."""
        fields = {name: value for name, value in vars(before).items() if name not in ("version", "owner")}
        await self.commit(**fields | ({} if before.version else {"state": "ended", "expires_at": 0.0}))
        self.let_go()

    def let_go(self) -> None:
        """Stop renewing."""
        if self._heartbeat:
            self._heartbeat.cancel()
        self.on_stop = lambda: None

    async def release(self, **changes: Any) -> None:
        """The last commit. Now and then it also deletes the records that have expired."""
        self.let_go()
        await self.commit(**changes)
        await self._storage.sweep()
