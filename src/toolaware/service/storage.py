"""The store as the service uses it: for a bounded time, sealed, and with one writer for the audit."""

import asyncio
import hashlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import TypeVar

from pydantic import BaseModel

from toolaware import upgrades
from toolaware._support import event_loop, threads
from toolaware._support.json_values import QUICK_CHARS, as_json, is_small
from toolaware._support.logs import log
from toolaware._support.sealing import Sealer
from toolaware.audit import WAIT_SECONDS, AuditLog, describe
from toolaware.config import Config
from toolaware.dto.base import SecretFilter, from_json, json_text
from toolaware.errors import NEVER_HIDDEN, ConfigError, StoreUnavailable, Undecryptable
from toolaware.models import CHARS_PER_TOKEN
from toolaware.service import patience
from toolaware.service.past import Past
from toolaware.store import Store, TurnRecord, erasure
from toolaware.store.erasure import Author, Erased
from toolaware.turn.journal import Journal
from toolaware.turn.privacy import Privacy

M = TypeVar("M", bound=BaseModel)
SealedLines = dict[str, str]  # of one turn's journal, by the digest of what each holds

STORE_SECONDS = 10.0
SWEEP_SECONDS = 60.0
RETRY_SECONDS = 0.5


def _digest(part: bytes) -> str:
    return hashlib.sha256(part).hexdigest()


class Storage:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.audit_log = AuditLog(config.store, config.redact)
        self.past = Past(config.settings.context_tokens * CHARS_PER_TOKEN)
        self.owed: dict[str, Future[None]] = {}  # the turns that ended here, and not yet in the store
        self._next_sweep = 0.0

    @cached_property
    def sealer(self) -> Sealer:
        return Sealer(self.config.settings, bool(self.config.store.persistent))

    @asynccontextmanager
    async def use(self, correlation_id: str | None = None, *, bounded: bool = True) -> AsyncIterator[Store]:
        """Whatever goes wrong in the block is logged and raised as `StoreUnavailable`."""
        try:
            with patience.wait(STORE_SECONDS if bounded else math.inf) as seconds:
                async with asyncio.timeout(seconds if seconds < math.inf else None):
                    yield self.config.store
        except (*NEVER_HIDDEN, Erased):
            raise
        except Exception as error:
            cause = self.config.redact(describe(error))
            log(logging.ERROR, "store_failed", correlation_id=correlation_id, error=cause)
            raise StoreUnavailable(
                f"The store failed ({type(error).__name__}); the log has the cause. Try again."
            ) from None

    async def mark_erased(self, user_id: str, conversation_id: str | None, audit: bool) -> None:
        """Have the store refuse what the turns that have begun by now would add."""
        async with self.use() as store:
            await erasure.mark(store, user_id, conversation_id, "content", self.config.time())
            if audit:
                await erasure.mark(store, user_id, conversation_id, "audit", self.config.time())

    async def is_erased(self, author: Author) -> bool:
        """As far as the store can say."""
        with suppress(StoreUnavailable):
            async with self.use() as store:
                author.check(await store.load_turns(author.marks))
        return author.is_erased

    async def seal_journal(self, journal: Journal, correlation_id: str, lines: SealedLines) -> str:
        """A large one is sealed in parts, a line each. A part that is among `lines` keeps its text, which a store
        need not write again. The first line has the rest, and the parts' digests.
        """

        def seal(text: str) -> str:
            return self.sealer.seal(text.encode(), correlation_id)

        def in_parts() -> str:
            parts = [json_text(journal, include={"inputs", "documents"}), *map(json_text, journal.steps)]
            digests = [_digest(part.encode()) for part in parts]
            sealed = {
                digest: lines.get(digest) or seal(part) for digest, part in zip(digests, parts, strict=True)
            }
            lines.clear()
            lines.update(sealed)
            rest = json_text(journal, exclude={"inputs", "documents", "steps"})
            return "\n".join(
                [seal(f'{{"parts":{as_json(digests)},{rest[1:]}'), *map(sealed.__getitem__, digests)]
            )

        return (
            seal(json_text(journal)) if is_small(journal.held, QUICK_CHARS) else await threads.work(in_parts)
        )

    async def unseal(self, kind: type[M], text: str, correlation_id: str) -> M:
        return await threads.work_if(
            len(text) > QUICK_CHARS,
            lambda: kind.model_validate(from_json(self.sealer.open(text, correlation_id))),
        )

    async def open_journal(self, record: TurnRecord, lines: SealedLines | None = None) -> Journal:
        """Its parts are added to `lines`, unless they may have been sealed in a way that is on its way out."""
        name, text, settings = record.correlation_id, record.journal or "", self.config.settings

        def read() -> Journal:
            first, *others = text.split("\n")
            fields = from_json(self.sealer.open(first, name))
            parts = [self.sealer.open(line, name) for line in others]
            if (digests := fields.pop("parts", [])) != list(map(_digest, parts)):
                raise Undecryptable(f"Turn {name} has been changed: its parts do not belong together.")
            if parts:
                fields |= from_json(parts[0]) | {"steps": list(map(from_json, parts[1:]))}
            if lines is not None and not (settings.old_secret_keys or settings.plaintext_checkpoints):
                lines.update(zip(digests, others, strict=True))
            return Journal.model_validate(upgrades.journal(fields))

        journal = await threads.work_if(len(text) > QUICK_CHARS, read)
        if journal.version > upgrades.JOURNAL_VERSION:
            raise ConfigError(f"Turn {name} was stored by a newer toolaware. Upgrade this one.")
        if journal.inputs.user.id != record.user_id:
            raise ConfigError(f"Turn {name} has been changed: its record names another user.")
        return journal

    def secret_filter(self) -> SecretFilter:
        """For what comes back from the store, where the secrets that only its turn knew are already gone."""
        return Privacy(self.config.redactor).secret_filter

    async def sweep(self) -> None:
        """Now and then, delete the records that have expired."""
        if (now := self.config.time()) >= self._next_sweep:
            self._next_sweep = now + SWEEP_SECONDS
            with suppress(StoreUnavailable):
                async with self.use() as store:
                    await store.delete_turns(expired_by=now)

    def owe(self, record: TurnRecord, store_end: Callable[[], Awaitable[bool]]) -> None:
        """Try until it says that it is done, or the record expires. That may outlast the caller's loop."""
        name = record.correlation_id

        async def keep_trying() -> None:
            threads.inline_jobs.set(None)
            while self.config.time() < record.expires_at:
                await asyncio.sleep(RETRY_SECONDS)
                if await store_end():
                    return
            log(logging.ERROR, "turn_end_dropped", correlation_id=name)

        self.owed[name] = trying = event_loop.spawn(keep_trying())
        trying.add_done_callback(lambda _: self.owed.pop(name, None))

    async def aclose(self) -> None:
        if owed := dict(self.owed):
            await asyncio.wait(map(asyncio.wrap_future, owed.values()), timeout=RETRY_SECONDS + WAIT_SECONDS)
        for name, trying in owed.items():
            if trying.cancel():
                log(logging.ERROR, "turn_end_dropped", correlation_id=name)
        await self.audit_log.close()
        with suppress(StoreUnavailable):
            async with self.use() as store:
                await store.aclose()
