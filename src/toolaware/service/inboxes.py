"""Finding the turns that wait for a role.

Each has a slip: a turn record that belongs to the role, and that no caller can name. It `answers` the turn, and its
`claims` are the steps that the role was asked about. It is written before the turn pauses, and outlives the pause,
so that whoever was asked can still learn the outcome.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from toolaware.service.storage import Storage
from toolaware.store import TurnRecord
from toolaware.store.ports import DIGEST_PREFIX

FOR_A_ROLE = "for a role"  # among the claims of a turn that is paused for one
MAX_SLIPS = 200  # of one role, in one look


def _digest(*parts: str) -> str:
    return f"{DIGEST_PREFIX}role-{hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]}"


async def post(storage: Storage, turn: TurnRecord, role: str, steps: Sequence[str]) -> None:
    correlation_id = turn.correlation_id
    name, expires_at = (
        _digest(role, correlation_id),
        storage.config.time() + storage.config.settings.approval_ttl,
    )
    slip = TurnRecord(
        name, _digest(role), turn.fingerprint, 1, "paused", expires_at=expires_at, answers=correlation_id
    )
    async with storage.use(correlation_id) as store:
        while True:
            old = await store.load_turn(name)
            claims = tuple(dict.fromkeys((*(old.claims if old else ()), *steps)))
            if await store.save_turn(replace(slip, version=old.version + 1 if old else 1, claims=claims)):
                return


async def slips_of(storage: Storage, correlation_id: str, roles: Iterable[str]) -> dict[str, TurnRecord]:
    """By role, this turn's slips for these."""
    names = {_digest(role, correlation_id): role for role in roles}
    async with storage.use(correlation_id) as store:
        return (
            {names[slip.correlation_id]: slip for slip in await store.load_turns(list(names))}
            if names
            else {}
        )


async def waiting_for(storage: Storage, role: str) -> list[TurnRecord]:
    """The turns that are paused for some role, and have asked this one. Slips of turns that are over are put away."""
    now = storage.config.time()
    async with storage.use() as store:
        while True:
            slips = await store.paused_turns(_digest(role), MAX_SLIPS)
            records = await store.load_turns([slip.answers or "" for slip in slips]) if slips else []
            live = {r.correlation_id: r for r in records if r.state != "ended" and r.expires_at > now}
            over = [slip for slip in slips if slip.answers not in live]
            for slip in over:
                await store.save_turn(replace(slip, version=slip.version + 1, state="ended"))
            if not over or len(slips) < MAX_SLIPS:
                return [r for r in live.values() if r.state == "paused" and FOR_A_ROLE in r.claims]
