"""Starting, resuming, handing over and cancelling turns. The turn's record in the store settles every race."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from toolaware import conversations, threads
from toolaware.dto import Agent, PlanStep, Status, StoredMessage, TurnError, TurnResult, User
from toolaware.engines import Engine
from toolaware.errors import LOUD, ConfigError, EngineUnavailable, StoreUnavailable, UnknownTurn
from toolaware.lifecycle import admission, recall
from toolaware.lifecycle.feed import read_feed
from toolaware.lifecycle.opening import Opening, TurnOptions
from toolaware.lifecycle.stretch import CANCELLED, Stretch, recover_steps, uninterrupted
from toolaware.logs import log
from toolaware.phases.supervisor import Phases
from toolaware.store import TurnRecord
from toolaware.turn import notices
from toolaware.turn.inputs import Refusal, is_id
from toolaware.turn.journal import Inputs, Journal, Step
from toolaware.turn.lease import LeaseLost
from toolaware.turn.outcomes import finish
from toolaware.turn.runtime import Runtime
from toolaware.turn.state import Sink, TurnState, open_journal

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.01, 0.1
DUPLICATE = TurnError(code="duplicate_id", message="This correlation_id already names another request.")


class Turns:
    def __init__(
        self,
        runtime: Runtime,
        phases: Phases,
        engine: Engine,
        agents: Mapping[str, Agent],
        deps_factory: Callable[[User], Any] | None,
    ) -> None:
        self._runtime, self._phases, self._engine = runtime, phases, engine
        self._agents, self._deps_factory = agents, deps_factory
        self._running: dict[str, TurnState] = {}

    # Starting

    async def start(
        self, message: str, options: TurnOptions, sink: Sink | None = None, submit: bool = False
    ) -> TurnResult:
        """Run a turn, or with `submit` hand it to the engine and return it as `pending`."""
        try:
            opening = Opening(self._runtime, self._agents, message, options)
        except Refusal as refusal:
            return _refused(str(uuid.uuid4()), refusal.error, sink)
        correlation_id, user = opening.record.correlation_id, opening.inputs.user
        if opening.named_by_caller and (earlier := await self._reuse(opening, sink, submit)):
            return earlier
        if (last := await opening.recall()) and last.pending:
            with suppress(
                UnknownTurn, StoreUnavailable
            ):  # it has expired, so this is a message like any other
                if answered := await self._answer_pause(last, opening, options.get("deps"), sink, submit):
                    return answered
                await opening.recall()
        state = opening.state(sink)
        try:
            if submit:
                return await self._submit(state)
            if opening.named_by_caller:
                await state.lease.commit()
        except LeaseLost:
            return await self._reuse(opening, sink, submit) or _refused(correlation_id, DUPLICATE, sink)
        except StoreUnavailable as error:
            if submit:
                raise EngineUnavailable(f"The turn could not be stored. {error}") from None
        admission.record_start(state)
        state.deps = await self._deps(state, user) if state.deps is None else state.deps
        return await self._run(state)

    async def _reuse(self, opening: Opening, sink: Sink | None, submit: bool) -> TurnResult | None:
        """What to answer if this id has been used before."""
        new = opening.record
        with suppress(StoreUnavailable):
            if earlier := await self._find(new.correlation_id):
                if (earlier.user_id, earlier.fingerprint) == (new.user_id, new.fingerprint):
                    with suppress(UnknownTurn):
                        if submit:
                            return await self.poll(new.correlation_id, opening.inputs.user)
                        return await self.follow(new.correlation_id, opening.inputs.user, sink)
                return _refused(new.correlation_id, DUPLICATE, sink)
        return None

    async def _answer_pause(
        self, last: StoredMessage, opening: Opening, deps: Any, sink: Sink | None, submit: bool
    ) -> TurnResult | None:
        """In a stored conversation, a yes approves what was last asked. Anything else declines it."""
        user, message = opening.inputs.user, opening.inputs.message
        if conversations.approves(message):
            approve = [step.id for step in last.pending]
            return await self.resume(
                last.correlation_id, user, approve, deps, sink, said=message, submit=submit
            )
        record = await self._own(last.correlation_id, user)
        if record.state == "paused":
            state = await self._reopen(record, user)
            _decide(state, approve=())
            with suppress(LeaseLost):
                await self._close(state, "degraded", None)
        return None

    async def _submit(self, state: TurnState) -> TurnResult:
        if state.retriever and self._engine.durable:
            raise ConfigError("A function cannot be sent to a worker. Pass documents= as a list to submit().")
        state.lease.record = replace(state.lease.record, submitted=True)
        state.sealed_journal()  # with no key, fail before anything is counted
        admission.record_start(state)
        try:
            await admission.admit(state)
        except Refusal as refusal:
            await state.lease.commit(journal=state.sealed_journal())
            return await uninterrupted(Stretch(state, self._phases).end("blocked", refusal.error))
        result = await uninterrupted(self._hand_over(state, undo=None))
        if state.inputs.conversation_id and not state.journal.memoryless:
            with suppress(StoreUnavailable):
                async with self._runtime.storage(state.correlation_id) as store:
                    await store.update_conversation(
                        state.inputs.conversation_id, {"last_turn": state.correlation_id}
                    )
        return result

    async def _hand_over(self, state: TurnState, undo: TurnRecord | None) -> TurnResult:
        """Queue the turn. If the engine does not take it, put its record back as it was."""
        correlation_id, deps, retriever = state.correlation_id, state.deps, state.retriever
        await state.lease.release(state="queued", submitted=True, journal=state.sealed_journal(), result=None)

        async def advance() -> None:
            threads.inline_jobs.set(None)
            await self.advance(correlation_id, deps, retriever)

        try:
            await self._engine.start(correlation_id, state.journal.stretch, advance)
        except EngineUnavailable:
            # Taking the record back proves that no worker has it, whatever became of the request.
            with suppress(LeaseLost):
                await state.lease.release(
                    **vars(undo) | {"version": state.lease.record.version + 1} if undo else {"state": "ended"}
                )
                if undo is None:
                    async with self._runtime.storage(correlation_id) as store:
                        await store.delete_turn(correlation_id)
                raise
        await state.flush_audit()
        return _pending(state.lease.record)

    # Going on

    async def resume(
        self,
        correlation_id: str,
        user: User,
        approve: Collection[str],
        deps: Any = None,
        sink: Sink | None = None,
        *,
        said: str | None = None,
        submit: bool = False,
    ) -> TurnResult:
        while True:
            record = await self._own(correlation_id, user)
            # A process that died while it ran a resumed turn leaves it to the next resume.
            orphaned = self._is_orphan(record) and record.journal and not record.submitted
            if record.state != "paused" and not orphaned:
                if record.state == "ended" or submit:
                    return await self.poll(correlation_id, user)
                result = await self.follow(
                    correlation_id, user, sink, until_orphan=not record.submitted and bool(record.journal)
                )
                if result.status != "pending" or not self._is_orphan(await self._own(correlation_id, user)):
                    return result
                continue
            state = await self._reopen(record, user, deps, sink)
            approved = {step.id for step in state.journal.steps if step.approved}
            if (
                not orphaned and approve and set(approve) <= approved
            ):  # a repeated answer to an earlier question
                return await recall.result_of(self._runtime, record)
            _decide(state, approve, said)
            recover_steps(state, run_again=True)
            try:
                if submit or (record.submitted and self._engine.durable):
                    async with self._runtime.storage(correlation_id) as store:
                        seen = len(await store.read_feed(correlation_id, 0))
                    result = await uninterrupted(self._hand_over(state, undo=record))
                    return result if submit else await self.follow(correlation_id, user, sink, seen)
                state.deps = await self._deps(state, user) if deps is None else deps
                await state.lease.commit(journal=state.sealed_journal(), result=None)
            except LeaseLost:
                return await self.follow(correlation_id, user, sink)
            return await self._run(state)

    async def advance(self, correlation_id: str, deps: Any = None, retriever: Any = None) -> Status | None:
        """Run a submitted turn until it pauses or ends, waiting first for a dead owner's lease to run out."""
        runtime = self._runtime
        while True:
            async with runtime.storage(correlation_id) as store:
                record = await store.load_turn(correlation_id)
            if record is None or record.state in ("paused", "ended"):
                return record and record.status  # type: ignore[return-value]
            if record.state == "running" and record.lease_until > runtime.time():
                await asyncio.sleep(min(1.0, runtime.settings.lease / 10))
                continue
            state = await self._reopen(record)
            state.deps, state.retriever = deps, retriever
            if record.state == "running":
                state.record("turn_recovered")
            recover_steps(state, run_again=True)
            with suppress(LeaseLost):
                await state.lease.commit()
                state.deps = await self._deps(state, state.inputs.user) if deps is None else deps
                result = await self._run(state, hand_back=self._engine.durable)
                if result.status == "pending" and not state.lease.lost:
                    raise asyncio.CancelledError
                if not self._engine.durable:
                    return result.status

    # Looking on

    async def poll(self, correlation_id: str, user: User) -> TurnResult:
        record = await self._own(correlation_id, user)
        if self._is_orphan(record):
            with suppress(LeaseLost):
                return await self._close(await self._reopen(record), "failed", notices.failure("interrupted"))
        return (
            await recall.result_of(self._runtime, record)
            if record.state in ("paused", "ended")
            else _pending(record)
        )

    async def follow(
        self, correlation_id: str, user: User, sink: Sink | None, seen: int = 0, until_orphan: bool = False
    ) -> TurnResult:
        """Wait for a turn that runs elsewhere to pause or end, passing on its events if it was submitted."""
        runtime, wait = self._runtime, FIRST_POLL_SECONDS
        while True:
            record = await self._own(correlation_id, user)
            if sink and record.submitted:
                async with runtime.storage(correlation_id) as store:
                    items = await store.read_feed(correlation_id, seen)
                seen += len(items)
                for item in items:
                    for event in read_feed(runtime, correlation_id, item):
                        sink(event)
            if self._is_orphan(record) and until_orphan:
                return _pending(record)
            if record.state in ("paused", "ended") or self._is_orphan(record):
                result = await self.poll(correlation_id, user)
                if result.status != "pending":
                    return result
            await asyncio.sleep(wait)
            wait = min(wait * 2, LAST_POLL_SECONDS)

    async def cancel(self, correlation_id: str, user: User) -> TurnResult:
        while (record := await self._own(correlation_id, user)).state != "ended":
            if record.state != "running" or record.lease_until <= self._runtime.time() < record.expires_at:
                with suppress(LeaseLost):
                    return await self._close(await self._reopen(record), "cancelled", CANCELLED)
                continue
            if here := self._running.get(correlation_id):
                here.lease.record = replace(here.lease.record, cancel_requested=True)
                here.lease.on_stop()
            elif not record.cancel_requested:
                async with self._runtime.storage(correlation_id) as store:
                    await store.save_turn(replace(record, version=record.version + 1, cancel_requested=True))
            await asyncio.sleep(LAST_POLL_SECONDS / 4)
        return await recall.result_of(self._runtime, record)

    # Shared steps

    async def _run(self, state: TurnState, hand_back: bool = False) -> TurnResult:
        self._running[state.correlation_id] = state
        try:
            return await Stretch(state, self._phases, hand_back).run()
        finally:
            self._running.pop(state.correlation_id, None)

    async def _close(self, state: TurnState, status: Status, error: TurnError | None) -> TurnResult:
        """End a turn that nobody is running, with no model or tool call. Raises `LeaseLost` if beaten to it."""

        async def close() -> TurnResult:
            if state.lease.record.state == "paused" and not state.journal.said:
                state.journal.stretch += status == "cancelled"
            recover_steps(state, run_again=False)
            await state.lease.commit()
            return await Stretch(state, self._phases).end(status, error)

        return await uninterrupted(close())

    async def _find(self, correlation_id: str) -> TurnRecord | None:
        if here := self._running.get(correlation_id):
            return replace(here.lease.record, state="running", lease_until=float("inf"))
        return await recall.find(self._runtime, correlation_id)

    async def _own(self, correlation_id: str, user: User) -> TurnRecord:
        record = await self._find(correlation_id) if is_id(correlation_id) else None
        if record is None or record.user_id != user.id or (record.state == "ended" and record.status is None):
            raise UnknownTurn(f"There is no turn {correlation_id!r} for this user, or it has expired.")
        return record

    def _is_orphan(self, record: TurnRecord) -> bool:
        """Whether its process died, and no engine will see to it."""
        is_live = record.state in ("queued", "running")
        return (
            is_live
            and record.lease_until <= self._runtime.time()
            and not (record.submitted and self._engine.durable)
        )

    async def _reopen(
        self, record: TurnRecord, user: User | None = None, deps: Any = None, sink: Sink | None = None
    ) -> TurnState:
        """A stored turn as a state whose lease is yet to be taken."""
        runtime = self._runtime
        journal = open_journal(runtime, record) if record.journal else _from_claims(runtime, record)
        journal.inputs.user = user or journal.inputs.user
        if journal.inputs.agent and (current := self._agents.get(journal.inputs.agent.id)):
            journal.inputs.agent = replace(
                journal.inputs.agent, tools=current.tools if current.active else ()
            )
        if runtime.settings.audit and not (record.state == "queued" and record.version == 1):
            await runtime.audit_log.flush()
            with suppress(StoreUnavailable):
                async with runtime.storage(record.correlation_id) as store:
                    events = await store.read_audit(record.correlation_id)
                journal.audit_seq = max([journal.audit_seq, *(event.seq for event in events)])
        return TurnState(runtime, journal, record, deps, sink)

    async def _deps(self, state: TurnState, user: User) -> Any:
        if self._deps_factory is None:
            return None
        try:
            async with asyncio.timeout(state.work_deadline - time.monotonic()):
                return await threads.call(self._deps_factory, user)
        except LOUD:
            raise
        except Exception as error:
            state.fault("deps_failed", "Your credentials could not be loaded.", error)
            return None


def _decide(state: TurnState, approve: Collection[str], said: str | None = None) -> None:
    """Only a step that the user was shown can be approved, and every other one that was shown is declined."""
    journal = state.journal
    if awaiting := [step for step in journal.steps if step.state == "awaiting"]:
        journal.stretch, journal.said = journal.stretch + 1, said
        state.record(
            "turn_resumed", approved=[step.id for step in awaiting if step.id in approve], message=said
        )
    for step in awaiting:
        if step.id in approve:
            step.state, step.approved = "planned", True
        else:
            finish(state, step, "declined", "The user declined it.")


def _from_claims(runtime: Runtime, record: TurnRecord) -> Journal:
    """All that is left of a turn that kept no journal: which writes it had begun."""
    plans = (PlanStep(id=claim.partition(":")[0], tool_id=claim.partition(":")[2]) for claim in record.claims)
    inputs = Inputs(
        message="", user=User(record.user_id), now=runtime.clock(), conversation_id=record.conversation_id
    )
    steps = [Step(plan=plan, round=0, state="running", wrote=True) for plan in plans]
    return Journal(inputs=inputs, steps=steps, memoryless=True)


def _pending(record: TurnRecord) -> TurnResult:
    return TurnResult(
        correlation_id=record.correlation_id, conversation_id=record.conversation_id, status="pending"
    )


def _refused(correlation_id: str, error: TurnError, sink: Sink | None) -> TurnResult:
    """A refusal that has no audit, since its id cannot be stored or belongs to another turn."""
    log(logging.WARNING, "turn_refused", correlation_id=correlation_id, code=error.code)
    return TurnResult(correlation_id=correlation_id, status="blocked", reply=error.message, error=error)
