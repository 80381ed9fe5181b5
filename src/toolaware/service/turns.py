"""Finding a turn by its id, reopening it, and running or ending it here. Its record settles every race.

`starting`, `resuming` and `submitted` are built from these steps.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from toolaware._support import threads
from toolaware._support.lru import LRU
from toolaware.dto import Agent, PlanStep, Status, TurnError, TurnResult, User
from toolaware.engines import Engine
from toolaware.errors import LOUD, StoreUnavailable, UnknownTurn
from toolaware.phases.supervisor import Phases
from toolaware.service import recall
from toolaware.service.stretch import Stretch, recover_steps, uninterrupted
from toolaware.store import TurnRecord
from toolaware.turn.inputs import is_id
from toolaware.turn.journal import Inputs, Journal, Step
from toolaware.turn.runtime import Runtime
from toolaware.turn.state import Sink, TurnState, open_journal

LIVE = ("queued", "running")
# The settings that shape an outcome, so that a replay with no pipeline needs them.
SHAPING = {"retry_parse", "max_cost_usd", "max_steps", "max_rounds", "redact"}
SHAPING |= {"image_hosts", "link_hosts", "tools_footer", "trace_url"}


@dataclass
class Turns:
    runtime: Runtime
    phases: Phases
    engine: Engine
    agents: Mapping[str, Agent]
    deps_factory: Callable[[User], Any] | None
    running: dict[str, TurnState] = field(default_factory=dict)  # in this process
    reminded: LRU[float] = field(default_factory=lambda: LRU(10_000))  # when to tell the engine again

    def __post_init__(self) -> None:
        """Note once how this pipeline differs from a default one."""
        runtime, swapped = self.runtime, self.phases.swapped
        in_force = {"max_steps": runtime.step_limiter.max_steps, "redact": runtime.redactor is not None}
        settings = runtime.settings.model_copy(update=in_force)
        own = {*swapped, *runtime.prompts.changed}
        if settings.composer_model != settings.candidate_model:
            own.add("composer")
        foreign = [n for n, p in swapped.items() if not type(p).__module__.startswith("toolaware.phases.")]
        parts = {"changed": sorted(own), "own_phases": foreign, "deps_factory": bool(self.deps_factory)}
        runtime.setup = settings.model_dump(include=SHAPING, exclude_defaults=True)
        runtime.setup |= {name: value for name, value in parts.items() if value}

    async def find(self, correlation_id: str) -> TurnRecord | None:
        here = self.running.get(correlation_id)
        # One with a journal is asked of the store, where other processes may already have seen it end.
        unshared = here.lease.record if here and here.lease.record.journal is None else None
        record = unshared or await recall.find(self.runtime, correlation_id)
        if here and record and (unshared or record.state == "running"):
            return replace(
                record, state="running", lease_until=self.runtime.time() + self.runtime.settings.lease
            )
        return record

    async def own(self, correlation_id: str, user: User) -> TurnRecord:
        record = await self.find(correlation_id) if is_id(correlation_id) else None
        if record is None or record.user_id != user.id or (record.state == "ended" and record.status is None):
            raise UnknownTurn(f"There is no turn {correlation_id!r} for this user, or it has expired.")
        return record

    def is_unheld(self, record: TurnRecord) -> bool:
        """Whether it should be running, and no process has been heard from for a whole lease."""
        return record.state in LIVE and record.lease_until <= self.runtime.time()

    def is_abandoned(self, record: TurnRecord) -> bool:
        """Whether it has been unheld for too long to hope that the engine finds it a worker."""
        patience = self.engine.patience if record.submitted else 0.0
        return record.state in LIVE and record.lease_until + patience <= self.runtime.time()

    async def reopen(
        self,
        record: TurnRecord,
        user: User | None = None,
        deps: Any = None,
        sink: Sink | None = None,
        model: str | None = None,
    ) -> TurnState:
        """A stored turn as a state whose lease is yet to be taken."""
        runtime = self.runtime
        journal = open_journal(runtime, record) if record.journal else _from_claims(runtime, record)
        inputs = journal.inputs
        inputs.user, inputs.model = user or inputs.user, model or inputs.model
        if inputs.agent and (current := self.agents.get(inputs.agent.id)):
            inputs.agent = replace(inputs.agent, tools=current.tools if current.active else ())
        if runtime.settings.audit and not (record.state == "queued" and record.version == 1):
            await runtime.audit_log.flush()
            with suppress(StoreUnavailable):
                async with runtime.storage(record.correlation_id) as store:
                    events = await store.read_audit(record.correlation_id)
                journal.audit_seq = max([journal.audit_seq, *(event.seq for event in events)])
        return TurnState(runtime, journal, record, deps, sink)

    async def run(self, state: TurnState, hand_back: bool = False) -> TurnResult:
        self.running[state.correlation_id] = state
        try:
            return await Stretch(state, self.phases, hand_back).run(lambda: self._prepare(state))
        finally:
            state.lease.let_go()
            if self.running.get(state.correlation_id) is state:  # else it has been taken up again already
                del self.running[state.correlation_id]

    async def close(self, state: TurnState, status: Status, error: TurnError | None) -> TurnResult:
        """End a turn that nobody is running, with no model or tool call. Raises `LeaseLost` if beaten to it."""

        async def close() -> TurnResult:
            recover_steps(state, run_again=False)
            await state.lease.commit()
            await self._audit_handover(state)
            return await Stretch(state, self.phases).end(status, error)

        return await uninterrupted(close())

    async def _audit_handover(self, state: TurnState) -> None:
        """Write what its submitter may not have lived to. Only once it is held, as it could be taken back."""
        if events := state.journal.unaudited:
            state.journal.unaudited = []
            await self.runtime.audit_log.write(events, [])

    async def _prepare(self, state: TurnState) -> None:
        await self._audit_handover(state)
        await self.load_deps(state)

    async def load_deps(self, state: TurnState) -> None:
        if state.deps is not None or self.deps_factory is None:
            return
        try:
            async with asyncio.timeout(state.work_deadline - time.monotonic()):
                state.deps = await threads.call(self.deps_factory, state.inputs.user)
        except LOUD:
            raise
        except Exception as error:
            state.fault("deps_failed", "Your credentials could not be loaded.", error)


def _from_claims(runtime: Runtime, record: TurnRecord) -> Journal:
    """All that is left of a turn that kept no journal: which writes it had begun."""
    plans = (PlanStep(id=claim.partition(":")[0], tool_id=claim.partition(":")[2]) for claim in record.claims)
    inputs = Inputs(
        message="", user=User(record.user_id), now=runtime.clock(), conversation_id=record.conversation_id
    )
    steps = [Step(plan=plan, round=0, state="running", wrote=True) for plan in plans]
    return Journal(inputs=inputs, steps=steps, memoryless=True)
