"""Finding a turn by its id, reopening it, and running or ending it here. Its record settles every race.

`start`, `resume` and `background` are built from these steps.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from toolaware._support.event_loop import uninterrupted
from toolaware._support.lru import LRU
from toolaware.config import Config
from toolaware.dto import AuditEvent, PlanStep, TurnResult, User
from toolaware.engines import Engine
from toolaware.errors import StoreUnavailable, Undecryptable, UnknownTurn
from toolaware.inputs import is_id
from toolaware.service import patience, results
from toolaware.service.execution import Execution
from toolaware.service.inboxes import FOR_A_ROLE
from toolaware.service.interruptions import Interruptions, Place, waiting_in
from toolaware.service.known_replies import KnownReplies
from toolaware.service.lease import LeaseLost, begun, declined
from toolaware.service.request import Request
from toolaware.service.storage import SealedLines, Storage
from toolaware.store import TurnRecord
from toolaware.turn.attachments import with_digests
from toolaware.turn.caches import Caches
from toolaware.turn.flow import Ending
from toolaware.turn.journal import Answer, Inputs, Journal, Step
from toolaware.turn.phases import Phases
from toolaware.turn.recorder import Sink
from toolaware.turn.transcript import call_item, new_id

LIVE = ("queued", "running")


class TurnService:
    def __init__(self, config: Config, phases: Phases, engine: Engine) -> None:
        self.config, self.phases, self.engine = config, phases, engine
        self.storage, self.recent, self._caches = Storage(config), results.Recent(), Caches()
        self.replies, self.interruptions = KnownReplies(self.storage), Interruptions(self.storage)
        self.running: dict[str, Execution] = {}  # in this process
        self.reminded: LRU[float] = LRU(10_000)  # when to tell the engine of a turn again

    def new(self, request: Request, sink: Sink | None = None, submitted: bool = False) -> Execution:
        record, journal = replace(request.record, submitted=submitted), request.journal()
        given = {"deps": request.deps, "retriever": request.retriever, "refusal": request.refusal}
        return self._execution(record, journal, sink=sink, id_unchecked=request.id_unchecked, **given)

    async def reopen(
        self, record: TurnRecord, user: User | None = None, model: str | None = None, **given: Any
    ) -> Execution:
        """A stored turn, whose lease is yet to be taken. `given` are the `deps`, `retriever` and `sink`."""
        storage = self.storage
        lines: SealedLines = {}
        journal = await storage.open_journal(record, lines) if record.journal else self._from_claims(record)
        inputs, agent = journal.inputs, journal.inputs.agent
        if agent and (current := self.config.agents.get(agent.id)):
            agent = replace(agent, tools=current.tools if current.active else ())
        user = replace(user, locale=user.locale or inputs.user.locale) if user else inputs.user
        await with_digests(journal.attachments)
        journal.reopen(user, agent, model or inputs.model)
        events: list[AuditEvent] = []
        if self.config.settings.audit and not (record.state == "queued" and record.version == 1):
            with patience.wait() as seconds:
                await storage.audit_log.flush(seconds)
            with suppress(StoreUnavailable):
                async with storage.use(record.correlation_id) as store:
                    events = await store.read_audit(record.correlation_id)
                journal.audited(max((event.seq for event in events), default=0))
        execution = self._execution(record, journal, lines=lines, **given)
        execution.parts.recorder.follow([*events, *journal.unaudited])
        execution.parts.steps.withdraw(declined(record))
        return execution

    def _execution(self, record: TurnRecord, journal: Journal, **given: Any) -> Execution:
        return Execution(
            self.storage, self.phases, self._caches, self.recent, self.replies, record, journal, **given
        )

    def _from_claims(self, record: TurnRecord) -> Journal:
        """All that is left of a turn that kept no journal: which writes it had begun."""
        plans = (PlanStep(id=step_id, tool_id=tool) for step_id, tool in begun(record).items())
        inputs = Inputs(
            message="",
            user=User(record.user_id),
            now=self.config.clock(),
            conversation_id=record.conversation_id,
        )
        steps = [Step(plan=plan, round=0, state="running", wrote=True) for plan in plans]
        calls = [call_item(new_id(record.correlation_id, s.id), s.plan.tool_id, {}, s.id) for s in steps]
        return Journal(inputs=inputs, steps=steps, transcript=calls, memoryless=True)

    async def run(self, execution: Execution, hand_back: bool = False) -> TurnResult:
        self.running[execution.correlation_id] = execution
        try:
            result = await execution.run(hand_back)
        finally:
            execution.lease.let_go()
            del execution.parts, execution.flow  # a cycle, which would wait for the garbage collector
            # Another execution may have taken the turn up already.
            if self.running.get(execution.correlation_id) is execution:
                del self.running[execution.correlation_id]
        place = execution.journal.inputs.user.id, execution.journal.inputs.conversation_id
        if not execution.is_saved:
            self.interruptions.expect(place)
        elif result.status == "needs_approval" and not (
            execution.journal.role or execution.journal.is_unwatched
        ):
            with suppress(StoreUnavailable):
                await self._replace_older(place, result)
        return result

    async def _replace_older(self, place: Place, new: TurnResult) -> None:
        """End the other requests in a stored conversation, or the equal ones in the host's own.

        Of two that overlapped, the one stays that the conversation ends with, or else that paused last.
        """
        waiting, latest = await waiting_in(self.storage, place), new.correlation_id
        if all(record.correlation_id == latest for record in waiting):
            return
        if place[1] is None:
            waiting = [record for record in waiting if await self._asks_as(record, new)]
            if not any(record.correlation_id == latest for record in waiting):
                return
            latest = max(waiting, key=lambda r: (r.expires_at, r.correlation_id == latest)).correlation_id
        else:
            async with self.storage.use() as store:
                last = await store.read_messages(place[1], last=1)
            latest = last[0].correlation_id if last and last[0].pending else latest
        for record in waiting:
            if record.correlation_id != latest:
                with suppress(Undecryptable, UnknownTurn):
                    await self.end_pause(record, None, Answer(instead="replaced"))

    async def _asks_as(self, record: TurnRecord, other: TurnResult) -> bool:
        try:
            pending = (await self.result_of(record)).pending
        except Undecryptable:
            return False
        return [(s.tool_id, s.args) for s in pending] == [(s.tool_id, s.args) for s in other.pending]

    async def end_pause(self, record: TurnRecord, user: User | None, answer: Answer) -> None:
        """End a paused turn with all that it waits for left undone, unless somebody answers it first."""
        journal = record.journal  # a mark leaves it as it was
        while record.state == "paused" and record.journal == journal and FOR_A_ROLE not in record.claims:
            execution = await self.reopen(record, user)
            execution.parts.steps.answer(answer)
            execution.is_silent = answer.instead == "replaced"
            with suppress(LeaseLost):
                await self.close(execution, Ending("degraded"))
                return
            record = await self.own(record.correlation_id, User(record.user_id))

    async def close(self, execution: Execution, ending: Ending) -> TurnResult:
        """End a turn that nobody is running, with no model or tool call. Raises `LeaseLost` if beaten to it."""

        async def close() -> TurnResult:
            execution.parts.steps.recover(run_again=False)
            await execution.lease.commit()
            return await execution.end(ending)

        return await uninterrupted(close())

    async def find(self, correlation_id: str, user: User) -> TurnRecord | None:
        """A turn's record. One that never needed a record, or whose record has expired, gets a stand-in."""
        here = self.running.get(correlation_id)
        held = here.lease.record if here and here.lease.record.state != "ended" else None
        # One with a journal is asked of the store, where other processes may already have seen it end.
        unshared = held if held and held.journal is None else None
        record, unchecked = (
            (unshared, here.id_unchecked)
            if here and unshared
            else await self.recent.record(self.storage, correlation_id)
        )
        if record and unchecked and record.user_id != user.id:  # the store may know the id as this user's
            with suppress(StoreUnavailable):
                return await results.find(self.storage, correlation_id) or record
        if record and not (here or record.version):  # unstored, so a retry elsewhere may have taken its id
            with suppress(StoreUnavailable):
                stored = await results.find(self.storage, correlation_id)
                if stored and stored.version and stored.owner != record.owner and stored.user_id == user.id:
                    return stored
        record = record or await results.find(self.storage, correlation_id)
        if here and record and (unshared or record.state == "running"):
            return replace(
                record, state="running", lease_until=self.config.time() + self.config.settings.lease
            )
        return record

    async def own(self, correlation_id: str, user: User) -> TurnRecord:
        record = await self.find(correlation_id, user) if is_id(correlation_id) else None
        if record is None or record.user_id != user.id or (record.state == "ended" and record.status is None):
            raise UnknownTurn(f"There is no turn {correlation_id!r} for this user, or it has expired.")
        return record

    async def result_of(self, record: TurnRecord) -> TurnResult:
        """The result of a turn that is paused or has ended: from memory, else as it was kept, else from the audit."""
        return self.recent.result(record) or await results.stored(self.storage, record)

    def is_unheld(self, record: TurnRecord) -> bool:
        """Whether it should be running, and no process has been heard from for a whole lease."""
        if record.correlation_id in self.storage.owed:
            return False
        return record.state in LIVE and record.lease_until <= self.config.time()

    def is_abandoned(self, record: TurnRecord) -> bool:
        """Whether it has been unheld for too long to hope that the engine finds it a worker."""
        patience = self.engine.patience if record.submitted else 0.0
        return self.is_unheld(record) and record.lease_until + patience <= self.config.time()
