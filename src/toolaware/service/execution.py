"""One execution of a turn in this process, from its start or a resume to its end or a pause, and all that it stores."""

import asyncio
import logging
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from toolaware._support.event_loop import detach, uninterrupted
from toolaware._support.json_values import is_small
from toolaware._support.logs import log
from toolaware.audit import WAIT_SECONDS, Batch
from toolaware.dto import ToolResult, TurnResult, TurnSummary
from toolaware.errors import StoreUnavailable, Undecryptable
from toolaware.inputs import Refusal
from toolaware.service import conversations, inboxes, patience, results
from toolaware.service.feed import Feed
from toolaware.service.interruptions import INTERRUPTED, MAX_WAITING
from toolaware.service.known_replies import KnownReplies
from toolaware.service.lease import Lease, declined
from toolaware.service.storage import SealedLines, Storage
from toolaware.store import TurnRecord
from toolaware.store.erasure import Author
from toolaware.tools.tool import Tool
from toolaware.trust.arguments import canonical
from toolaware.turn.caches import Caches
from toolaware.turn.effects import StepRefused
from toolaware.turn.flow import CANCELLED, Ending, Flow
from toolaware.turn.journal import Journal, Step
from toolaware.turn.live import LiveEffects, for_one_turn
from toolaware.turn.phases import Phases
from toolaware.turn.privacy import Privacy
from toolaware.turn.recorder import Recorder, Sink
from toolaware.turn.steps import DECLINED
from toolaware.turn.turn import Parts


class Execution:
    """It is the turn's `Keeper`. Its lease is taken by the first thing that it stores."""

    def __init__(
        self,
        storage: Storage,
        phases: Phases,
        caches: Caches,
        recent: results.Recent,
        replies: KnownReplies,
        record: TurnRecord,
        journal: Journal,
        *,
        deps: Any = None,
        retriever: Callable[..., Any] | None = None,
        sink: Sink | None = None,
        refusal: Refusal | None = None,
        id_unchecked: bool = False,
        lines: SealedLines | None = None,
    ) -> None:
        config = for_one_turn(storage.config)
        self._storage, self._recent, self._replies = storage, recent, replies
        self.id_unchecked, self._id_taken = id_unchecked, False
        self.correlation_id, self.journal, self.lease = record.correlation_id, journal, Lease(storage, record)
        self._author = self.lease.author
        self._audit_author = Author.of(record.user_id, record.conversation_id, "audit", patience.elapsed())
        self.deps, self.retriever = deps, retriever
        self.stopping = self._ended = False
        self.is_saved = True  # whether its conversation had what the user was told, in its place
        self.is_silent = False  # nobody is told of its end
        self._is_named = record.submitted  # in its conversation, as the last turn
        self._storing, self._lines = asyncio.Lock(), lines or {}
        self._summary: TurnSummary | None = None
        self._unsaved: TurnResult | None = None  # what its conversation lacks
        self._privacy = privacy = Privacy(config.redactor, journal.vault)
        self._feed = (
            Feed(storage, record.correlation_id, self._author, privacy, sink) if record.submitted else None
        )
        self._recorder = Recorder(
            config, self.correlation_id, journal, privacy, self._feed.add if self._feed else sink
        )
        effects = LiveEffects(
            config, caches, journal, self._recorder, privacy, self, deps, retriever, patience.elapsed()
        )
        effects.timer = patience.from_the_call(effects.timer)
        self.parts = Parts(config, caches, journal, self._recorder, privacy, effects, self)
        self.flow = Flow(phases, self.parts, refusal)

    async def run(self, hand_back: bool = False) -> TurnResult:
        """Run it in the current task. Cancelling that task ends the turn, and its result is still returned.

        `hand_back` is for a durable engine's worker: stopped from outside, it leaves the turn to the next one.
        """
        inputs, task, loop = self.journal.inputs, asyncio.current_task(), asyncio.get_running_loop()

        def stop() -> None:
            if task and not self.stopping:
                self.stopping = True
                task.cancel()

        self._open_feed()
        self.lease.on_stop = lambda: loop.call_soon_threadsafe(stop)
        # The host's own lines in a tool get the id too. Another thread may be half-way through this import.
        if bind := getattr(sys.modules.get("structlog.contextvars"), "bind_contextvars", None):
            bind(correlation_id=self.correlation_id)
        with self._recorder.span(
            "turn", inputs.agent.id if inputs.agent else "", input=inputs.message
        ) as facts:
            ending = CANCELLED if self.lease.record.cancel_requested else await self.flow.run()
            self.stopping = True
            leaves = hand_back and ending is CANCELLED
            result = await uninterrupted(self.end(ending, leaves))
            facts.update(
                status=result.status, error_code=result.error and result.error.code, output=result.reply
            )
        if ending.raised:
            raise ending.raised
        return result

    async def end(self, ending: Ending, leaves: bool = False) -> TurnResult:
        """Store the outcome: the audit first and the record last, so that whoever sees the end finds the rest."""
        lease = self.lease
        patience.begin_ending()
        self._open_feed()
        await self.parts.steps.settle(cancel=True)
        if self._author.is_erased:
            ending = ending if ending.error else CANCELLED
        elif lease.lost or (leaves and not lease.record.cancel_requested):
            return await self._leave()
        result = await self.flow.end(ending)
        if self.journal.stretch:
            await self._amend_messages()
        await self._close()
        self._summary = await results.summary_of(self._storage.config, self.journal, self._privacy, result)
        await self._write_audit(self._summary)
        record, paused = lease.record, result.status == "needs_approval"
        # Its user polls for the end.
        asked_a_role = any(step.by or step.cleared_by for step in self.journal.steps)
        shared = paused or asked_a_role or (record.submitted and record.journal is not None)
        if not shared:
            is_light = is_small([self.journal.held, result.reply, result.extras, result.output])
            own = replace(record, owner=lease.owner)
            await self._recent.keep(own, self._author, result, self.id_unchecked, is_light)
        if record.version or lease.was_asked_for:
            await self._release(
                state="paused" if paused else "ended",
                status=result.status,
                journal=await self._sealed_journal() if paused else None,
                result=await results.sealed(self._storage, self._privacy, result) if shared else None,
                claims=self._claims_while_paused() if paused else (),
            )
        lease.let_go()
        return result

    async def _amend_messages(self) -> None:
        with self._author.writing(), suppress(StoreUnavailable):
            await conversations.amend(self._storage, self.journal.inputs, self._privacy, self.correlation_id)

    def _claims_while_paused(self) -> tuple[str, ...]:
        kept = (claim for claim in self.lease.record.claims if claim not in (INTERRUPTED, inboxes.FOR_A_ROLE))
        if self.journal.role:
            return (*kept, inboxes.FOR_A_ROLE)
        return (*kept, INTERRUPTED) if self.journal.is_unwatched else tuple(kept)

    async def _release(self, **changes: Any) -> None:
        """If the caller cannot wait, this goes on without it: else a write that is done would seem not to be."""

        async def release() -> None:
            is_done = False
            with patience.untimed():
                try:
                    is_done = await self._store_end(changes)
                finally:
                    if self.lease.record.version and not is_done:
                        if changes["state"] == "paused":  # until then, nothing can mark it
                            changes["claims"] += (INTERRUPTED,)
                        self._storage.owe(self.lease.record, partial(self._store_end, changes))

        with patience.wait() as seconds:
            await asyncio.wait([task := detach(release())], timeout=seconds if seconds < math.inf else None)
        if task.done():
            task.result()

    async def _store_end(self, changes: dict[str, Any]) -> bool:
        """Says whether that is done, or somebody else's to do."""
        try:
            if self._unsaved and self.lease.record.version:
                await self.lease.commit()  # only the turn's owner may add its reply
                await self.keep_exchange(self._unsaved)
            await self.lease.release(**changes)
        except StoreUnavailable:
            return self.lease.lost
        finally:
            self.lease.let_go()
        return True

    async def _leave(self) -> TurnResult:
        """The turn goes on elsewhere, so nothing is ended here."""
        await self._close()
        self.lease.let_go()
        with suppress(StoreUnavailable):
            await self.save(state="queued")
        return results.pending(self.lease.record)

    def _open_feed(self) -> None:
        if self._feed:
            self._feed.open()

    async def _close(self) -> None:
        self._ended = True
        self._recorder.close()
        if self._feed:
            await self._feed.close()

    async def _sealed_journal(self) -> str:
        snapshot = self.journal.snapshot(self._privacy.vault.state())
        return await self._storage.seal_journal(snapshot, self.correlation_id, self._lines)

    async def save(self, *, audit: bool = True, **changes: Any) -> None:
        """Store the journal and these changes to the record, or raise `StoreUnavailable`.

        New events go with the journal, and to the audit after it: so a crash leaves neither ahead of the other.
        """
        async with self._storing:
            self.journal.to_audit(await self._recorder.take())
            await self._commit(journal=await self._sealed_journal(), **changes)
        if audit:
            await self.write_saved_audit()

    async def _commit(self, **changes: Any) -> None:
        if not await self._has_its_id():
            raise StoreUnavailable("This correlation_id already names another request.")
        await self.lease.commit(**changes)

    async def _has_its_id(self) -> bool:
        """Nothing is stored under an id that the caller chose until the store has said that it is free."""
        if self.id_unchecked and not self._id_taken:
            earlier = await results.find(self._storage, self.correlation_id)
            if earlier and self.id_unchecked:
                self._id_taken = True
                log(logging.WARNING, "turn_refused", correlation_id=self.correlation_id, code="duplicate_id")
            self.id_unchecked = self._id_taken
        return not self._id_taken

    async def write_saved_audit(self, *summaries: TurnSummary) -> None:
        if events := list(self.journal.unaudited):
            only_if = self._may_be_audited if self.id_unchecked else None
            amended = self._recorder.take_amended()
            batch = Batch(self.correlation_id, self._audit_author, events, list(summaries), only_if, amended)
            with patience.wait(WAIT_SECONDS) as seconds:
                await self._storage.audit_log.write(batch, seconds)
            self.journal.audited(events[-1].seq)

    async def _may_be_audited(self) -> bool:
        with patience.untimed():  # the audit's writer asks, for all turns
            return await self._has_its_id()

    async def _write_audit(self, *summaries: TurnSummary) -> None:
        async with self._storing:
            self.journal.to_audit(await self._recorder.take())
        await self.write_saved_audit(*summaries)

    # The `Keeper` of the turn.

    async def checkpoint(self) -> None:
        if self.lease.record.journal is not None:  # only then does the turn outlive its request
            with suppress(StoreUnavailable):
                await self.save()

    async def claim(self, step: Step) -> None:
        claims = (*self.lease.record.claims, f"{step.id}:{step.plan.tool_id}")
        try:
            if not self._is_named:
                with self._author.writing():
                    await conversations.name_last_turn(self._storage, self.journal, self.correlation_id)
                self._is_named = True
            if self.lease.record.journal is None:
                await self._write_audit()
                await self._commit(claims=claims)
            else:
                await self.save(claims=claims)
        except StoreUnavailable:
            raise StepRefused("store_unavailable", "It could not be recorded, so it did not run.") from None
        if step.id in declined(self.lease.record):
            raise StepRefused("declined", DECLINED)
        if self.stopping or self.lease.record.cancel_requested:
            raise StepRefused("cancelled", "The turn was cancelled.")

    async def can_pause(self) -> bool:
        try:
            await self.save(audit=False)
            if role := self.journal.role:
                await inboxes.post(
                    self._storage, self.lease.record, role, [s.id for s in self.journal.awaiting]
                )
        except StoreUnavailable:
            return False
        return True

    async def waits_elsewhere(self, step: Step, tool: Tool) -> bool:
        call = canonical(tool, self._privacy.vault.strip_secrets(step.args or {}))
        try:
            async with self._storage.use(self.correlation_id) as store:
                records = await store.paused_turns(self.lease.record.user_id, MAX_WAITING)
        except StoreUnavailable:
            raise StepRefused(
                "store_unavailable", "It needs approval, and the request could not be stored."
            ) from None
        for record in records:
            if inboxes.FOR_A_ROLE in record.claims and record.expires_at > self._storage.config.time():
                with suppress(Undecryptable):
                    pending = (await results.stored(self._storage, record)).pending
                    if any(
                        each.tool_id == tool.name and canonical(tool, each.args) == call for each in pending
                    ):
                        return not self._recorder.verdict("waits_elsewhere", False, **step.ids)
        return False

    async def keep_summary(self, summary: str, messages: int) -> None:
        stripped = self._privacy.vault.strip_secrets(summary)
        with self._author.writing():
            await conversations.save_summary(self._storage, self.journal.inputs, stripped, messages)

    async def whole_result(self, place: int, result: ToolResult) -> ToolResult | None:
        stored = await conversations.stored_results(self._storage, self.journal.inputs, place)
        if stored and await self._storage.is_erased(self._author):  # the id may be somebody else's by now
            return None
        return next((whole for whole in stored if whole.step_id == result.step_id), None)

    async def keep_exchange(self, result: TurnResult) -> bool:
        if self.is_silent:
            return True
        inputs = self.journal.inputs
        with self._author.writing():
            if inputs.conversation_id is None:
                await self._replies.keep(
                    self.journal, result, lambda: self._privacy.vault.strip_known(result.reply)
                )
            is_saved = await conversations.save_exchange(self._storage, self.journal, self._privacy, result)
        if self._author.is_erased:
            self._replies.forget(inputs.user.id)
        self._unsaved = None if is_saved else result
        self.is_saved &= is_saved
        return is_saved

    async def audit_late(self) -> None:
        if self._ended and not self.lease.lost:
            old = self._summary
            new = old and self._privacy.stripped(old, "message")
            await self._write_audit(*([new] if new and new is not old else []))
            await self._amend_messages()
            if self._feed:
                await self._feed.amend()
