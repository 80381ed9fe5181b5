"""Turns that run out of their caller's sight: handing one over, working on it, and looking in on it."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from toolaware._support import threads
from toolaware._support.event_loop import uninterrupted
from toolaware._support.logs import log
from toolaware.audit import describe
from toolaware.dto import Status, TurnError, TurnResult, User
from toolaware.errors import ConfigError, EngineUnavailable, StoreUnavailable
from toolaware.inputs import Refusal
from toolaware.phases import LLMComposer, RecordComposer
from toolaware.service import conversations, patience, results
from toolaware.service.execution import Execution
from toolaware.service.feed import read_feed
from toolaware.service.lease import LeaseLost
from toolaware.service.turns import LIVE, TurnService
from toolaware.store import TurnRecord
from toolaware.store.ports import LEFT_OUT, state_only
from toolaware.turn.flow import CANCELLED, Ending
from toolaware.turn.journal import Answer
from toolaware.turn.recorder import Sink

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.01, 0.1
MAX_RECOVERIES = 10  # a turn that has lost more workers than this is probably what kills them


async def submit(turns: TurnService, execution: Execution, faults: Iterable[str] = ()) -> TurnResult:
    """Admit a new turn, so that a refusal costs no worker, and hand it over."""
    composer = turns.phases.composer
    _check_portable(turns, execution)
    if isinstance(composer, RecordComposer) and not composer.always:
        composer = composer.otherwise
    if isinstance(composer, LLMComposer) and composer.llm is None:
        execution.parts.effects.model("composer", None)  # with no model, fail here and not on a worker
    turns.storage.sealer.seal(b"", execution.correlation_id)  # with no key, fail before anything is counted
    execution.flow.begin(execution.lease.record.fingerprint, faults)
    try:
        try:
            await execution.flow.admit()
        except Refusal as refusal:
            await execution.save(audit=False)
            return await uninterrupted(
                execution.end(Ending("blocked", execution.parts.words.refusal(refusal)))
            )
        await hand_over(turns, execution)
    except LeaseLost:
        raise
    except StoreUnavailable as error:
        raise EngineUnavailable(f"The turn could not be stored. {error}") from None
    return results.pending(execution.lease.record)


def _check_portable(turns: TurnService, execution: Execution) -> None:
    if turns.engine.durable and execution.retriever:
        raise ConfigError("A function cannot be sent to a worker. Pass documents= as a list to submit().")
    if turns.engine.durable and execution.deps is not None and turns.config.deps_factory is None:
        raise ConfigError(
            "deps cannot be sent to a worker. Give the pipeline deps_factory=, to make them there."
        )


async def hand_over(turns: TurnService, execution: Execution) -> None:
    """Queue a new or paused turn. If the engine does not take it, its record is put back as it was."""
    _check_portable(turns, execution)
    lease, before = execution.lease, execution.lease.record
    correlation_id, deps, retriever = execution.correlation_id, execution.deps, execution.retriever

    async def advance_here() -> None:
        threads.inline_jobs.set(None)
        await advance(turns, correlation_id, deps, retriever)

    async def queue() -> None:
        # The audit must hold these only if the turn starts, and then even if this process dies first.
        await execution.save(audit=False, state="queued", submitted=True, result=None)
        try:
            await turns.engine.start(correlation_id, execution.journal.stretch, advance_here)
        except (EngineUnavailable, ConfigError):
            # Taking the record back proves that no worker has it. If that fails, the turn stays submitted.
            with suppress(StoreUnavailable):
                await lease.take_back(before)
                raise
        await execution.write_saved_audit()

    await uninterrupted(queue())
    with lease.author.writing(), suppress(StoreUnavailable):
        await conversations.name_last_turn(turns.storage, execution.journal, correlation_id)


async def advance(
    turns: TurnService, correlation_id: str, deps: Any = None, retriever: Any = None
) -> Status | None:
    """Run a submitted turn until it pauses or ends; `None` if there is none. If this raises, call it again."""
    with patience.untimed():
        return await _advance(turns, correlation_id, deps, retriever)


async def _advance(turns: TurnService, correlation_id: str, deps: Any, retriever: Any) -> Status | None:
    try:
        while True:
            async with turns.storage.use(correlation_id) as store:
                record = await store.load_turn(correlation_id)
            if record is None or record.state not in LIVE:
                return cast(Status | None, record and record.status)
            if record.state == "running" and not turns.is_unheld(record):  # its owner may yet be alive
                await asyncio.sleep(min(1.0, turns.config.settings.lease / 10))
                continue
            execution = await turns.reopen(record, deps=deps, retriever=retriever)
            with suppress(LeaseLost):
                result = await _take_up(turns, execution)
                break
        if execution.lease.author.is_erased:
            return None
        if execution.lease.record.state in LIVE and result.status != "pending":
            raise StoreUnavailable(f"The end of turn {correlation_id} could not be stored.")
    except Exception as error:
        cause = turns.config.redact(describe(error))
        log(logging.ERROR, "background_turn_failed", correlation_id=correlation_id, error=cause)
        raise
    if result.status == "pending" and turns.engine.durable:
        raise LeaseLost(f"Turn {correlation_id} was left to another worker.")
    return result.status


async def _take_up(turns: TurnService, execution: Execution) -> TurnResult:
    record, durable = execution.lease.record, turns.engine.durable
    orphaned = record.state == "running"
    if orphaned:
        execution.journal.lose_worker()
    if execution.journal.recoveries > MAX_RECOVERIES or (durable and turns.is_abandoned(record)):
        return await _give_up(turns, execution)
    if orphaned:
        execution.parts.recorder.record("turn_recovered")
    execution.parts.steps.recover(run_again=True)
    await execution.save()
    return await turns.run(execution, hand_back=durable)


async def _give_up(turns: TurnService, execution: Execution) -> TurnResult:
    never_taken = execution.lease.record.state == "queued" and turns.engine.durable
    error = execution.parts.words.failure("no_worker" if never_taken else "interrupted")
    return await turns.close(execution, Ending("failed", error))


async def poll(turns: TurnService, correlation_id: str, user: User) -> TurnResult:
    """A turn's result, or `pending`. Looking is also what ends a turn that nobody will finish."""
    record = await _glance(turns, correlation_id, user)
    if record.state not in LIVE:
        return await turns.result_of(record)
    if turns.is_abandoned(record):
        if (whole := await _whole(turns, record)).version != record.version:
            return await poll(turns, correlation_id, user)
        with suppress(LeaseLost):
            return await _give_up(turns, await turns.reopen(whole))
    elif turns.is_unheld(record):
        await _remind_engine(turns, record)
        message = turns.config.notices.words(user.locale).say("status.no_worker")
        return results.pending(record, TurnError(code="no_worker", message=message))
    return results.pending(record)


async def _glance(turns: TurnService, correlation_id: str, user: User) -> TurnRecord:
    """The record, perhaps without the bulk of its journal."""
    token = state_only.set(True)
    try:
        return await turns.own(correlation_id, user)
    finally:
        state_only.reset(token)


async def _whole(turns: TurnService, record: TurnRecord) -> TurnRecord:
    """What a glance gave, or if that lacks something, the record as it is now."""
    is_short = LEFT_OUT in (record.journal or "")
    return await turns.own(record.correlation_id, User(record.user_id)) if is_short else record


async def start_again(turns: TurnService, record: TurnRecord) -> None:
    """Its submitter may have died before it told the engine, or the engine may have lost it."""
    if record.submitted and turns.engine.durable:
        correlation_id, stretch = record.correlation_id, (await turns.storage.open_journal(record)).stretch
        await turns.engine.start(correlation_id, stretch, lambda: advance(turns, correlation_id))


async def _remind_engine(turns: TurnService, record: TurnRecord) -> None:
    """`start_again`, no more than once a lease however often the turn is polled."""
    correlation_id = record.correlation_id
    if turns.config.time() >= (turns.reminded.get(correlation_id) or 0.0):
        turns.reminded.put(correlation_id, turns.config.time() + turns.config.settings.lease)
        try:
            if (record := await _whole(turns, record)).state in LIVE:
                await start_again(turns, record)
        except EngineUnavailable as error:
            log(logging.WARNING, "engine_unavailable", correlation_id=correlation_id, error=str(error))


async def wait(
    turns: TurnService, correlation_id: str, user: User, sink: Sink | None, seen: int = 0
) -> TurnRecord:
    """The record of a turn that runs elsewhere, once it pauses, ends or is abandoned. Passes on its feed."""
    pause = FIRST_POLL_SECONDS
    while True:
        record = await _glance(turns, correlation_id, user)  # before the feed, so that an end finds all of it
        if sink and record.submitted:
            async with turns.storage.use(correlation_id) as store:
                items = await store.read_feed(correlation_id, seen)
            seen += len(items)
            for item in items:
                for event in read_feed(turns.storage, correlation_id, item):
                    sink(event)
        if record.state not in LIVE or turns.is_abandoned(record):
            if (whole := await _whole(turns, record)).version == record.version:
                return whole
            continue
        if turns.is_unheld(record):
            await _remind_engine(turns, record)
        await asyncio.sleep(pause)
        patience.restart()
        pause = min(pause * 2, LAST_POLL_SECONDS)


async def follow(
    turns: TurnService, correlation_id: str, user: User, sink: Sink | None, seen: int = 0
) -> TurnResult:
    """The result of a turn that runs elsewhere, once there is one."""
    while (record := await wait(turns, correlation_id, user, sink, seen)).state in LIVE:
        if (result := await poll(turns, correlation_id, user)).status != "pending":
            return result
        sink = None  # somebody else is ending it
    return await turns.result_of(record)


async def cancel(turns: TurnService, correlation_id: str, user: User) -> TurnResult:
    """End a turn that nobody is running. Otherwise ask its owner to, and wait."""
    while (record := await turns.own(correlation_id, user)).state != "ended":
        if record.state != "running" or turns.is_unheld(record):
            with suppress(LeaseLost):
                execution = await turns.reopen(record)
                if record.state == "paused":
                    execution.journal.answer(Answer())  # its notice is a message of its own
                return await turns.close(execution, CANCELLED)
        elif (here := turns.running.get(correlation_id)) and here.lease.record.user_id == user.id:
            here.lease.request_cancel()
        elif not record.cancel_requested:
            async with turns.storage.use(correlation_id) as store:
                await store.save_turn(replace(record, version=record.version + 1, cancel_requested=True))
        await asyncio.sleep(LAST_POLL_SECONDS / 4)
    return await turns.result_of(record)
