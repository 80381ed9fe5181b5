"""Running a recorded turn again, through the real flow and with nothing outside it touched."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace

from toolaware.dto import AuditEvent, TurnResult
from toolaware.errors import NotReplayable
from toolaware.llm.port import LLM
from toolaware.phases.supervisor import Phases
from toolaware.pipeline import ToolAwarePipeline
from toolaware.service import driving, resuming
from toolaware.service.stretch import Stretch
from toolaware.store import TurnRecord
from toolaware.testing.recording import Recording
from toolaware.testing.replaying import report
from toolaware.testing.replaying.cast import cast
from toolaware.testing.replaying.report import Replay
from toolaware.testing.replaying.script import Script, reading
from toolaware.testing.replaying.turn import ReplayedTurn, Stage, State
from toolaware.turn.inputs import Refusal
from toolaware.turn.journal import Journal
from toolaware.turn.runtime import Runtime

_EARLY_FAULTS = ("store_unavailable", "deps_failed", "tools_unavailable")


async def replay(
    turn: Recording | Iterable[AuditEvent] | str | os.PathLike[str],
    *,
    pipeline: ToolAwarePipeline | None = None,
    llm: str | LLM | None = None,
    prompts: str | os.PathLike[str] | Mapping[str, str] | None = None,
) -> Replay:
    """Run a recorded turn again and say where it now differs. No tool runs, and no model but `llm`.

    `pipeline` lends its present prompts, phases, settings, guards and schemas, and is left as it was.
    Raises `NotReplayable` if the record lacks something that the turn depends on.
    """
    if not isinstance(turn, Recording):
        turn = Recording.load(turn) if isinstance(turn, str | os.PathLike) else Recording.from_audit(turn)
    script = Script(turn)
    with reading():
        recorded = report.outcome(script.events), report.prompts(script.events)
    stage, runtime, phases = cast(script, pipeline, llm, prompts)
    try:
        state, result = await driving.result(_run(stage, runtime, phases))
    finally:
        await runtime.models.aclose()
    if stage.lacking:
        raise NotReplayable(stage.lacking)
    events = await runtime.store.read_audit(state.correlation_id)

    def compare(old: report.Facts, new: report.Facts, known: str = "") -> list[report.Difference]:
        # The recording may have been made under laxer rules of redaction.
        old = {key: (place, state.vault.redact(value)) for key, (place, value) in old.items()}
        return list(report.differences(old, new, known))

    changes = compare(recorded[1], report.prompts(events))
    return Replay(
        differences=compare(recorded[0], report.outcome(events), "".join(script.placeholders)),
        prompt_changes=[change for change in changes if change.recorded and change.replayed],
        notes=list(dict.fromkeys(stage.notes)),
        result=result,
    )


async def _run(stage: Stage, runtime: Runtime, phases: Phases) -> tuple[State, TurnResult]:
    """One stretch after another, for as long as the user answered the very question that the replay asks."""
    script = stage.script
    journal = Journal(
        inputs=script.inputs,
        documents=script.documents[0],
        vault={"foreign": script.placeholders},
    )
    record = TurnRecord(script.events[0].correlation_id, script.inputs.user.id, "")
    answers = list(zip(script.all("turn_paused"), script.all("turn_resumed"), strict=False))
    answer = None
    while True:
        state = _state(stage, runtime, journal, record)
        stretch = Stretch(state, phases)
        stretch._turn = ReplayedTurn(state)
        if answer:
            resuming._decide(state, answer["approved"], answer["message"])

        async def prepare(state: State = state) -> None:
            for fault in script.all("fault", stretch=state.journal.stretch):
                if fault["code"] in _EARLY_FAULTS:
                    state.fault(fault["code"], fault["notice"])

        if answer and not script.all("tools_callable", stretch=journal.stretch):  # the user moved on
            result = await stretch.end("degraded", None)
        else:
            result = await stretch.run(prepare)
        asked = [[step.id, step.tool_id, step.args] for step in result.pending]
        pause, answer = answers.pop(0) if answers else ({"pending": []}, None)
        if not answer or not state.same(
            asked, [[s["id"], s["tool_id"], s["args"]] for s in pause["pending"]]
        ):
            return state, result
        journal.vault, journal.audit_seq = state.vault.state(), state.recorder.seq
        journal.inputs.user = replace(journal.inputs.user, roles=answer["roles"])
        record = state.lease.record


def _state(stage: Stage, runtime: Runtime, journal: Journal, record: TurnRecord) -> State:
    script, state = stage.script, State(runtime, journal, record)
    state.stage = stage
    if state.masking:  # here the placeholders in results and history are the turn's own
        state.vault.defang = lambda value: value  # type: ignore[method-assign]
    if script.documents[1:] or any(fault["code"] == "documents_failed" for fault in script.all("fault")):
        state.retriever = lambda *_: script.documents[1]  # it fails again if it did
    judged_again = ("inactive_agent", "unknown_agent") if stage.knows_agent else ("inactive_agent",)
    refused = script.end["status"] == "blocked" and script.end["error_code"] not in judged_again
    if refused and not any(guard["verdict"] in ("block", "refuse") for guard in script.all("guard")):
        state.refusal = Refusal(**script.end["failure"])
    return state
