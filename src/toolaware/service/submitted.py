"""Turns that run out of their caller's sight: handing one over, working on it, and looking in on it."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from toolaware._support import threads
from toolaware._support.logs import log
from toolaware.audit import describe
from toolaware.dto import Status, TurnError, TurnResult, User
from toolaware.errors import ConfigError, EngineUnavailable, StoreUnavailable
from toolaware.service import admission, recall
from toolaware.service.feed import read_feed
from toolaware.service.stretch import CANCELLED, Stretch, recover_steps, uninterrupted
from toolaware.service.turns import LIVE, Turns
from toolaware.store import TurnRecord
from toolaware.turn import notices
from toolaware.turn.inputs import Refusal
from toolaware.turn.lease import LeaseLost
from toolaware.turn.models import NO_MODEL
from toolaware.turn.state import Sink, TurnState, open_journal

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.01, 0.1
MAX_RECOVERIES = 10  # a turn that has lost more workers than this is probably what kills them
NO_WORKER = TurnError(code="no_worker", message="This request is waiting for a worker that can run it.")


async def submit(turns: Turns, state: TurnState) -> TurnResult:
    """Admit a new turn, so that a refusal costs no worker, and hand it over."""
    state.lease.record = replace(state.lease.record, submitted=True)
    _check_portable(turns, state)
    if turns.phases.composer_needs_a_model and not (
        state.chosen_model or state.runtime.models.for_phase("composer")
    ):
        raise ConfigError(NO_MODEL)
    state.sealed_journal()  # with no key, fail before anything is counted
    admission.record_start(state)
    try:
        await admission.admit(state)
    except Refusal as refusal:
        await state.lease.commit(journal=state.sealed_journal())
        return await uninterrupted(Stretch(state, turns.phases).end("blocked", refusal.error))
    await hand_over(turns, state)
    if (conversation_id := state.inputs.conversation_id) and not state.journal.memoryless:
        with suppress(StoreUnavailable):
            async with turns.runtime.storage(state.correlation_id) as store:
                await store.update_conversation(conversation_id, {"last_turn": state.correlation_id})
    return recall.pending(state.lease.record)


def _check_portable(turns: Turns, state: TurnState) -> None:
    if turns.engine.durable and state.retriever:
        raise ConfigError("A function cannot be sent to a worker. Pass documents= as a list to submit().")
    if turns.engine.durable and state.deps is not None and turns.deps_factory is None:
        raise ConfigError(
            "deps cannot be sent to a worker. Give the pipeline deps_factory=, to make them there."
        )


async def hand_over(turns: Turns, state: TurnState) -> None:
    """Queue a new or paused turn. If the engine does not take it, its record is put back as it was."""
    _check_portable(turns, state)
    runtime, lease, before = turns.runtime, state.lease, state.lease.record
    correlation_id, deps, retriever = state.correlation_id, state.deps, state.retriever

    async def advance_here() -> None:
        threads.inline_jobs.set(None)
        await advance(turns, correlation_id, deps, retriever)

    async def queue() -> None:
        # The audit must hold these only if the turn starts, and then even if this process dies first.
        take = state.recorder.take()
        events = state.journal.unaudited = await state.scrub(lambda: take(state.vault.redact), state.bulk)
        await lease.release(state="queued", submitted=True, journal=state.sealed_journal(), result=None)
        try:
            await turns.engine.start(correlation_id, state.journal.stretch, advance_here)
        except (EngineUnavailable, ConfigError):
            # Taking the record back proves that no worker has it. If that fails, the turn stays submitted.
            with suppress(StoreUnavailable):
                await lease.take_back(before)
                raise
        if events:
            await runtime.audit_log.write(events, [])

    await uninterrupted(queue())


async def advance(
    turns: Turns, correlation_id: str, deps: Any = None, retriever: Any = None
) -> Status | None:
    """Run a submitted turn until it pauses or ends; `None` if there is none. If this raises, call it again."""
    runtime = turns.runtime
    try:
        while True:
            async with runtime.storage(correlation_id) as store:
                record = await store.load_turn(correlation_id)
            if record is None or record.state not in LIVE:
                return cast(Status | None, record and record.status)
            if record.state == "running" and not turns.is_unheld(record):  # its owner may yet be alive
                await asyncio.sleep(min(1.0, runtime.settings.lease / 10))
                continue
            state = await turns.reopen(record, deps=deps)
            state.retriever = retriever
            with suppress(LeaseLost):
                result = await _take_up(turns, state)
                break
        if state.lease.record.state in LIVE and result.status != "pending":
            raise StoreUnavailable(f"The end of turn {correlation_id} could not be stored.")
    except Exception as error:
        cause = runtime.redact(describe(error))
        log(logging.ERROR, "background_turn_failed", correlation_id=correlation_id, error=cause)
        raise
    if result.status == "pending" and turns.engine.durable:
        raise LeaseLost(f"Turn {correlation_id} was left to another worker.")
    return result.status


async def _take_up(turns: Turns, state: TurnState) -> TurnResult:
    record, durable = state.lease.record, turns.engine.durable
    orphaned = record.state == "running"
    state.journal.recoveries += orphaned
    if state.journal.recoveries > MAX_RECOVERIES or (durable and turns.is_abandoned(record)):
        return await _give_up(turns, state)
    # Nothing is recorded before this commit, or the journal would count events that the audit may never get.
    await state.lease.commit(journal=state.sealed_journal() if orphaned else record.journal)
    if orphaned:
        state.record("turn_recovered")
    recover_steps(state, run_again=True)
    return await turns.run(state, hand_back=durable)


async def _give_up(turns: Turns, state: TurnState) -> TurnResult:
    never_taken = state.lease.record.state == "queued" and turns.engine.durable
    error = TurnError(code="no_worker", message="Sorry, no worker could run this request in time.")
    return await turns.close(state, "failed", error if never_taken else notices.failure("interrupted"))


async def poll(turns: Turns, correlation_id: str, user: User) -> TurnResult:
    """A turn's result, or `pending`. Looking is also what ends a turn that nobody will finish."""
    record = await turns.own(correlation_id, user)
    if record.state not in LIVE:
        return await recall.result_of(turns.runtime, record)
    if turns.is_abandoned(record):
        with suppress(LeaseLost):
            return await _give_up(turns, await turns.reopen(record))
    elif turns.is_unheld(record):
        await _remind_engine(turns, record)
        return recall.pending(record, NO_WORKER)
    return recall.pending(record)


async def start_again(turns: Turns, record: TurnRecord) -> None:
    """Its submitter may have died before it told the engine, or the engine may have lost it."""
    if record.submitted and turns.engine.durable:
        correlation_id, stretch = record.correlation_id, open_journal(turns.runtime, record).stretch
        await turns.engine.start(correlation_id, stretch, lambda: advance(turns, correlation_id))


async def _remind_engine(turns: Turns, record: TurnRecord) -> None:
    """`start_again`, no more than once a lease however often the turn is polled."""
    runtime, correlation_id = turns.runtime, record.correlation_id
    if runtime.time() >= (turns.reminded.get(correlation_id) or 0.0):
        turns.reminded.put(correlation_id, runtime.time() + runtime.settings.lease)
        try:
            await start_again(turns, record)
        except EngineUnavailable as error:
            log(logging.WARNING, "engine_unavailable", correlation_id=correlation_id, error=str(error))


async def wait(turns: Turns, correlation_id: str, user: User, sink: Sink | None, seen: int = 0) -> TurnRecord:
    """The record of a turn that runs elsewhere, once it pauses, ends or is abandoned. Passes on its feed."""
    runtime, pause = turns.runtime, FIRST_POLL_SECONDS
    while True:
        record = await turns.own(correlation_id, user)  # before the feed, so that an end finds all of it
        if sink and record.submitted:
            async with runtime.storage(correlation_id) as store:
                items = await store.read_feed(correlation_id, seen)
            seen += len(items)
            for item in items:
                for event in read_feed(runtime, correlation_id, item):
                    sink(event)
        if record.state not in LIVE or turns.is_abandoned(record):
            return record
        if turns.is_unheld(record):
            await _remind_engine(turns, record)
        await asyncio.sleep(pause)
        pause = min(pause * 2, LAST_POLL_SECONDS)


async def follow(
    turns: Turns, correlation_id: str, user: User, sink: Sink | None, seen: int = 0
) -> TurnResult:
    """The result of a turn that runs elsewhere, once there is one."""
    while (record := await wait(turns, correlation_id, user, sink, seen)).state in LIVE:
        if (result := await poll(turns, correlation_id, user)).status != "pending":
            return result
        sink = None  # somebody else is ending it
    return await recall.result_of(turns.runtime, record)


async def cancel(turns: Turns, correlation_id: str, user: User) -> TurnResult:
    """End a turn that nobody is running. Otherwise ask its owner to, and wait."""
    while (record := await turns.own(correlation_id, user)).state != "ended":
        if record.state != "running" or turns.is_unheld(record):
            with suppress(LeaseLost):
                state = await turns.reopen(record)
                state.journal.stretch += record.state == "paused"  # its notice is a message of its own
                return await turns.close(state, "cancelled", CANCELLED)
        elif here := turns.running.get(correlation_id):
            here.lease.request_cancel()
        elif not record.cancel_requested:
            async with turns.runtime.storage(correlation_id) as store:
                await store.save_turn(replace(record, version=record.version + 1, cancel_requested=True))
        await asyncio.sleep(LAST_POLL_SECONDS / 4)
    return await recall.result_of(turns.runtime, record)
