"""What is kept of a turn's result, and giving it back: from memory, from its record, or from the audit."""

from collections import Counter
from dataclasses import replace

from toolaware._support.json_values import SMALL_CHARS, is_small, piecewise_json
from toolaware._support.lru import LRU, MB, weigh_aside
from toolaware.config import Config
from toolaware.dto import AuditEvent, ExecutionTrace, ToolResult, TurnError, TurnResult, TurnSummary
from toolaware.dto.base import as_plain, valid_text
from toolaware.redaction.scanner import Scanner
from toolaware.service.storage import Storage
from toolaware.store import TurnRecord
from toolaware.store.erasure import Author
from toolaware.turn.journal import Journal
from toolaware.turn.privacy import Privacy

PREVIEW_CHARS = 200
RECENT_TURNS = 256
RECENT_BYTES = 32 * MB
RECORD_BYTES = 2_000


class Recent:
    """The last turns that ended in this process, exactly as they were.

    Large results go sooner than their records, which still keep a retry from running the turn again.
    """

    def __init__(self) -> None:
        self._records: LRU[tuple[TurnRecord, bool, Author]] = LRU(RECENT_TURNS)
        self._results: LRU[TurnResult] = LRU(RECENT_TURNS, RECENT_BYTES)

    async def keep(
        self, record: TurnRecord, author: Author, result: TurnResult, id_unchecked: bool, is_light: bool
    ) -> None:
        """A small turn is not weighed, which would be a tenth of its cost: it counts as an even share."""
        weight = (
            RECENT_BYTES // RECENT_TURNS
            if is_light
            else await weigh_aside(result, RECENT_BYTES, apart=(Scanner,))
        )
        self._results.put((record.correlation_id, record.user_id), result, weight)
        ended = replace(record, journal=None, result=None, state="ended", status=result.status)
        self._records.put(record.correlation_id, (ended, id_unchecked, author), RECORD_BYTES)

    async def record(self, storage: Storage, correlation_id: str) -> tuple[TurnRecord | None, bool]:
        """The turn's record, and whether its id may be another's."""
        kept = self._records.get(correlation_id)
        if kept and await storage.is_erased(kept[2]):  # by another process, or while it ran
            self.clear()
            return None, False
        return kept[:2] if kept else (None, False)

    def result(self, record: TurnRecord) -> TurnResult | None:
        kept = self._records.get(record.correlation_id)
        if kept is None or (record.version and record.owner != kept[0].owner):  # its id names another turn
            return None
        return self._results.get((record.correlation_id, record.user_id))

    def clear(self) -> None:
        self._records.clear()
        self._results.clear()


def pending(record: TurnRecord, why: TurnError | None = None) -> TurnResult:
    ids = {"correlation_id": record.correlation_id, "conversation_id": record.conversation_id}
    return TurnResult.model_validate({**ids, "status": "pending", "error": why})


async def find(storage: Storage, correlation_id: str) -> TurnRecord | None:
    """The stored record, or a stand-in from the audit."""
    async with storage.use(correlation_id) as store:
        record = await store.load_turn(correlation_id)
        if record and record.expires_at > storage.config.time():
            return record
        if record:  # by expiry, since a new turn may take the id meanwhile
            await store.delete_turns(expired_by=record.expires_at, user_id=record.user_id)
        events = await store.read_audit(correlation_id)
    if not events:
        return None
    status = next((event.data["status"] for event in events if event.kind == "turn_finished"), None)
    fingerprint = next((event.data["fingerprint"] for event in events if event.kind == "turn_started"), "")
    return TurnRecord(correlation_id, events[0].user_id, fingerprint, state="ended", status=status)


async def sealed(storage: Storage, privacy: Privacy, result: TurnResult) -> str:
    is_large = not is_small(result)

    def seal() -> str:
        fields = as_plain(result)
        ids = {name: fields.pop(name) for name in ("correlation_id", "conversation_id")}
        stripped = privacy.secret_filter.strip(fields)
        result.restore_links(stripped)
        return storage.sealer.seal(
            valid_text(piecewise_json({**stripped, **ids}, 4 if is_large else 0)).encode(),
            result.correlation_id,
        )

    return await privacy.scrub(seal, is_large)


async def stored(storage: Storage, record: TurnRecord) -> TurnResult:
    if record.result:
        result = await storage.unseal(TurnResult, record.result, record.correlation_id)
    else:
        async with storage.use(record.correlation_id) as store:
            result = _from_audit(storage.config, record, await store.read_audit(record.correlation_id))
    return result.filtered_by(storage.secret_filter())


def _from_audit(config: Config, record: TurnRecord, events: list[AuditEvent]) -> TurnResult:
    end = next((event.data for event in reversed(events) if event.kind == "turn_finished"), {})
    outputs = [(e.phase, e.data.get("output")) for e in events if e.kind == "phase_finished"]
    plans = [plan for phase, plan in outputs if phase == "selector" and plan]
    planned = {step["id"]: step for plan in plans for step in plan["plan_steps"]}
    steps = {
        e.data["step_id"]: ToolResult.model_validate(e.data) for e in events if e.kind == "tool_finished"
    }
    in_order = [steps[name] for name in dict.fromkeys([*planned, *steps]) if name in steps]
    last = dict(outputs)
    locale = next((e.data["user"].get("locale") for e in events if e.kind == "turn_started"), None)
    return TurnResult.model_validate(
        {
            "correlation_id": record.correlation_id,
            "conversation_id": record.conversation_id,
            "status": record.status or "failed",
            "reply": config.notices.words(locale).say("status.handled"),
            **end,
            "error": end.get("failure"),
            "decision": last.get("router"),
            "plan": {**(last.get("selector") or {}), "plan_steps": list(planned.values())},
            "summary": last.get("summarizer"),
            "trace": ExecutionTrace(correlation_id=record.correlation_id, steps=in_order),
        }
    )


async def summary_of(config: Config, journal: Journal, privacy: Privacy, result: TurnResult) -> TurnSummary:
    """The turn's row in the audit's index."""
    inputs, message = journal.inputs, journal.inputs.message if config.settings.audit else ""
    # A name that a model made up is content, and would not be redacted here.
    tools = Counter(
        step.tool_id if step.error_code != "denied" or step.tool_id in config.registry else "(unknown)"
        for step in result.trace.steps
    )
    return TurnSummary(
        correlation_id=result.correlation_id,
        user_id=inputs.user.id,
        agent_id=inputs.agent.id if inputs.agent else None,
        conversation_id=inputs.conversation_id,
        status=result.status,
        error_code=result.error.code if result.error else None,
        started_at=inputs.now,
        elapsed_ms=journal.elapsed_ms,
        message=(await privacy.scrub(lambda: privacy.vault.redact(message), len(message) > SMALL_CHARS))[
            :PREVIEW_CHARS
        ],
        tools=dict(tools),
        models=list(journal.usage.values()),
    )
