"""Running a recorded turn again, through the real flow and with nothing outside it touched."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from toolaware.config import Config
from toolaware.dto import AuditEvent, TurnResult
from toolaware.errors import ConfigError, NotReplayable
from toolaware.history import latest_results, read_history
from toolaware.inputs import Refusal
from toolaware.llm.port import LLM
from toolaware.pipeline import ToolAwarePipeline
from toolaware.service import waiting
from toolaware.testing.recording import Recording
from toolaware.testing.replaying import report
from toolaware.testing.replaying.effects import KeepsNothing, RecordedEffects, Replaying
from toolaware.testing.replaying.report import Replay
from toolaware.testing.replaying.script import Script, reading
from toolaware.testing.replaying.setup import set_up
from toolaware.tools.registry import ToolRegistry
from toolaware.turn.caches import Caches
from toolaware.turn.flow import Ending, Flow
from toolaware.turn.journal import Answer, Approver, Journal
from toolaware.turn.phases import Phases
from toolaware.turn.privacy import Privacy
from toolaware.turn.recorder import Recorder
from toolaware.turn.turn import Parts

_FAULTS_OF_THE_REQUEST = ("store_unavailable", "approval_expired", "approval_gone", "approval_unreadable")


async def replay(
    turn: Recording | Iterable[AuditEvent] | str | os.PathLike[str],
    *,
    pipeline: ToolAwarePipeline | None = None,
    llm: str | LLM | None = None,
    prompts: str | os.PathLike[str] | Mapping[str, str] | None = None,
    history: Iterable[Any] | None = None,
) -> Replay:
    """Run a recorded turn again and say where it now differs. No tool runs, and no model but `llm`.

    No MCP server starts, no rate limit is used up, and nothing goes to a store, log or tracer.

    Args:
        turn: A path, a `Recording`, or a list of audit events.
        pipeline: Lends its present prompts, phases, settings, agents, guards and schemas, and is left as it was.
            Your phases, screens, validators, `check` and `grants` do run, with `deps=None`. Without it, the turn
            has the recorded settings, schemas and verdicts.
        llm: A model for every phase. It is sent the redacted text.
        prompts: Templates over the others. Without `llm`, the replies stay as recorded.
        history: Stands in, unredacted, for the recorded one, which has only the end of a long conversation.

    A step gets the result of a recorded step with the same tool and arguments, once. Any other step is a
    difference, and ends as `not_run`; a model call with no recorded reply is one too, and fails with
    `not_recorded`. An approval answers only the steps that it answered then. A recording of an earlier release
    replays with the model calls that it made, and under its defaults for `mode` and `max_rounds`.

    What cannot be judged again comes from the record:

    - whether an argument that holds a placeholder is valid, and what `check`, a screen or `link_hosts` said of
      one;
    - in a turn that had `deps`, the `grants`, and the verdict of a screen that now crashes;
    - an agent that `agents` does not list, a step's `preview`, and whether a secret needed approval;
    - rate limits, timeouts, cache hits, store failures, documents, and whether the history was summarised;
    - a source's schemas, unless you first list them with `tools_for`; and which tools are offered, if the
      registry has an embedder or such a source.

    Raises:
        NotReplayable: If the record lacks something that the turn depends on.
    """
    if not isinstance(turn, Recording):
        turn = Recording.load(turn) if isinstance(turn, str | os.PathLike) else Recording.from_audit(turn)
    script = Script(turn)

    def facts(events: list[AuditEvent]) -> tuple[report.Facts, report.Facts]:
        texts = report.prompts(events, script.has_cut_prompts, bool(script.placeholders))
        return report.outcome(events, script.reworded), texts

    with reading():
        recorded = facts(script.events)
    if history is not None:
        _use_history(script, history)
    replaying, config, phases = set_up(script, pipeline, llm, prompts)
    if script.is_partial and llm is not None and history is None:
        replaying.notes.append(
            "The record has only the end of the conversation. Pass history= to show all of it."
        )
    privacy = Privacy(config.redactor, {"foreign": script.placeholders}, redacted=True)
    try:
        result, events = await waiting.result(_run(replaying, config, phases, privacy))
    finally:
        await config.models.aclose()
    if replaying.lacking:
        raise NotReplayable(replaying.lacking)

    def compare(old: report.Facts, new: report.Facts, known: str = "") -> list[report.Difference]:
        # The recording may have been made under laxer rules of redaction.
        old = {key: (place, privacy.vault.redact(value)) for key, (place, value) in old.items()}
        return list(report.differences(old, new, known))

    replayed = facts(events)
    changes = [change for change in compare(recorded[1], replayed[1]) if change.recorded and change.replayed]
    if changes and script.is_partial:
        replaying.notes.append(
            "The record has only the end of the conversation, which may alone change a prompt."
        )
    return Replay(
        differences=compare(recorded[0], replayed[0], "".join(script.placeholders)),
        prompt_changes=changes,
        notes=list(dict.fromkeys(replaying.notes)),
        result=result,
    )


def _use_history(script: Script, given: Iterable[Any]) -> None:
    try:
        history = read_history(given)
    except Refusal as refusal:
        raise ConfigError(f"history cannot be read. {refusal.values['detail']}") from None
    if history and any(message.untrusted for message in script.inputs.history):  # the host may keep no marks
        history[-1] = history[-1].model_copy(update={"untrusted": True})
    recalled = script.inputs.recalled
    recalled = recalled.model_copy(
        update={"results": latest_results(m.results for m in history) or recalled.results}
    )
    script.inputs = script.inputs.model_copy(update={"history": history, "recalled": recalled})
    script.has_own_history = True


async def _run(
    replaying: Replaying, config: Config, phases: Phases, privacy: Privacy
) -> tuple[TurnResult, list[AuditEvent]]:
    """The turn, resumed for as long as the user answered the very question that the replay asks."""
    script, redact = replaying.script, privacy.vault.redact
    journal = Journal(inputs=script.inputs, documents=script.documents[0], transcript=list(script.notes))
    early = [fault["code"] for fault in script.all("fault") if fault["code"] in _FAULTS_OF_THE_REQUEST]
    recorder = Recorder(config, script.events[0].correlation_id, journal, privacy, logs=False)
    answers = list(zip(script.all("turn_paused"), script.all("turn_resumed"), strict=False))
    answer = None
    while True:
        now = _as_permitted(replaying, config, journal.stretch + bool(answer))
        effects = RecordedEffects(replaying, now, journal, recorder, privacy)
        journal.saw_changed(
            name
            for each in script.all("tools_callable")[: journal.stretch + bool(answer) + 1]
            for name in each.get("changed", ())
        )
        parts = Parts(now, Caches(), journal, recorder, privacy, effects, KeepsNothing(script))
        parts.cross_check.asks_always = script.is_partial and replaying.recorded_llm is not None
        flow = Flow(phases, parts, _refusal(replaying))
        if answer:
            parts.steps.answer(
                Answer(
                    answer["approved"],
                    answer.get("edit", {}),
                    answer.get("remember", ()),
                    answer["message"],
                    instead=answer.get("instead", ""),
                    approver=Approver(**answer["approver"]) if "approver" in answer else None,
                )
            )
        else:
            flow.begin(script.start["fingerprint"], early)
        moved_on = answer and not script.all("tools_callable", stretch=journal.stretch)
        ending = Ending("degraded") if moved_on else await flow.run()
        result = await flow.end(ending)
        if ending.raised:
            raise ending.raised
        pause, answer = answers.pop(0) if answers else ({"pending": []}, None)
        asked = [[step.id, step.tool_id, step.args] for step in result.pending]
        if not answer or redact(asked) != redact(
            [[s["id"], s["tool_id"], s["args"]] for s in pause["pending"]]
        ):
            return result, await recorder.take()
        inputs = journal.inputs
        journal.reopen(
            replace(inputs.user, roles=answer["roles"], locale=answer.get("locale")),
            inputs.agent,
            inputs.model,
        )


def _as_permitted(replaying: Replaying, config: Config, stretch: int) -> Config:
    """With no pipeline to judge the user's rights again, the record says which tools they had after a pause."""
    listed = next(iter(replaying.script.all("tools_callable", stretch=stretch)), {})
    if not (replaying.alone and stretch and "names" in listed):
        return config
    return replace(config, registry=ToolRegistry(t for t in config.registry if t.name in listed["names"]))


def _refusal(replaying: Replaying) -> Refusal | None:
    """The recorded refusal, if it came from the request itself and so from no guard that is asked again."""
    script = replaying.script
    judged_again = ("inactive_agent", "unknown_agent") if replaying.knows_agent else ("inactive_agent",)
    refused = script.end["status"] == "blocked" and script.end["error_code"] not in judged_again
    by_a_guard = any(guard["verdict"] in ("block", "refuse") for guard in script.all("guard"))
    return Refusal(**script.end["failure"]) if refused and not by_a_guard else None
