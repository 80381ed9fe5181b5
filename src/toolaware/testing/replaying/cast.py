"""What a replay runs on: the host's pipeline or the recorded one, less all that could act or be used up."""

import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from toolaware import assembly
from toolaware._support import threads
from toolaware._support.json_values import MAX_RESULT_CHARS, normalise
from toolaware.errors import LOUD, ConfigError, NotReplayable
from toolaware.guards import PermissionGate, Redactor, StepLimiter
from toolaware.guards.screens import Block, Flag, Screen
from toolaware.llm.port import LLM
from toolaware.phases import LLMSummarizer, SummarizingBroker
from toolaware.phases.supervisor import Phases
from toolaware.pipeline import ToolAwarePipeline
from toolaware.prompts import Prompts, _built_in
from toolaware.redaction.spans import PLACEHOLDER
from toolaware.service.turns import SHAPING
from toolaware.settings import Settings
from toolaware.testing.fake_llm import RecordedLLM
from toolaware.testing.replaying.script import Script, is_redacted, never, output_of, reading
from toolaware.testing.replaying.turn import Broker, Limits, Scratch, Stage
from toolaware.tools.context import ToolContext
from toolaware.tools.registry import ToolRegistry
from toolaware.tools.tool import Tool
from toolaware.turn.models import Models
from toolaware.turn.runtime import Runtime

_NO_MODELS = dict.fromkeys(("model", "router_model", "candidate_model", "summary_model", "composer_model"))


def cast(
    script: Script,
    pipeline: ToolAwarePipeline | None,
    llm: str | LLM | None,
    prompts: str | os.PathLike[str] | Mapping[str, str] | None,
) -> tuple[Stage, Runtime, Phases]:
    if not isinstance(pipeline, ToolAwarePipeline | None):
        raise ConfigError(f"pipeline is a {type(pipeline).__name__}. Pass your ToolAwarePipeline.")
    with reading():
        host, recorded_tools = pipeline or _as_recorded(script), script.tools
    theirs = host._runtime
    settings = theirs.settings.model_copy(update={**_NO_MODELS, "max_cost_usd": None})
    model = RecordedLLM(script.calls) if llm is None else llm
    models = Models(settings, model, host.models, ())
    stage = Stage(script, models.get(model), alone=pipeline is None)

    # A source is never asked for its tools, nor an embedder for a vector.
    registry, tools = host.registry, dict(host.registry.snapshot())
    unlisted = any(listing.tools is None for listing in registry._listings())
    stage.searches = not (stage.alone or unlisted or registry._search._meaning)
    for name, (tool, traits) in recorded_tools.items():
        if unlisted and "listed" in traits and name not in registry._disabled:
            tools.setdefault(name, tool)
    if unlisted:
        stage.notes.append(
            "The pipeline has not listed its sources' tools, so their recorded schemas stood in."
        )
    if (stage.alone or unlisted) and any(data["count"] for data in script.all("tools_callable")):
        previewed = output_of(script.events, "broker").get("tool_registry_preview", [])
        names = [tool["name"] for tool in previewed] or ["unknown"]
        stage.unknown = set() if recorded_tools else set(names) - tools.keys()
        tools |= {name: Tool(name, handler=never) for name in stage.unknown}

    templates = _layered(theirs.prompts, prompts)
    runtime = Runtime(
        settings=theirs.settings.model_copy(update={"audit": True}),
        models=models,
        prompts=templates,
        registry=ToolRegistry(tools.values()),
        gate=theirs.gate and _gate(script, theirs.gate),
        step_limiter=theirs.step_limiter,
        rate_limiter=Limits(script),
        redactor=theirs.redactor,
        screens=theirs.screens if stage.alone else _screens(stage, theirs.screens),
        store=Scratch(script),
        clock=lambda: script.inputs.now,
        tracer=None,
        thread_cleanup=theirs.thread_cleanup,
    )
    if script.inputs.agent and (agent := host.agents.get(script.inputs.agent.id)):
        script.inputs.agent = replace(agent, llm=None, prefs=normalise(agent.prefs)[0])
    elif script.inputs.agent and host.agents:  # the record does not say whether it was named by its id
        stage.notes.append(
            f"The pipeline has no agent {script.inputs.agent.id}, so the recorded one stood in."
        )
    named = script.inputs.agent and script.inputs.agent.id
    stage.knows_agent = not stage.alone and (not host.agents or named in host.agents)
    return stage, runtime, _phases(stage, host, templates)


def _as_recorded(script: Script) -> ToolAwarePipeline:
    setup, mode, tools = script.setup, script.start["mode"], script.tools
    if own := setup.get("own_phases"):
        raise NotReplayable(
            f"It ran the host's own {' and '.join(own)}, which is not recorded. Pass pipeline=."
        )
    shaping = {name: setup.get(name, Settings.model_fields[name].default) for name in SHAPING}
    modes = {"enabled": mode != "direct", "mode": "fast" if mode == "fast" else "full"}
    gate = PermissionGate(allow=["*"])
    gate.confirms = lambda name: name in tools and "confirm" in tools[name][1]
    gate.trusts = lambda name: name in tools and "trust" in tools[name][1]
    # A pattern that matches nothing still has the placeholders of its kind left alone.
    kinds = dict.fromkeys(PLACEHOLDER.findall("".join(script.placeholders)), "(?!)")
    verdicts = [_as_given(script, guard) for guard in script.all("guard") if guard["guard"] == "screen"]
    pipeline = ToolAwarePipeline(
        llm=RecordedLLM([]),
        tools=[tool for tool, _ in tools.values()],
        permissions=gate,
        redactor=Redactor(patterns=kinds) if shaping["redact"] else None,
        screens=[lambda *_, verdict=verdict: verdict for verdict in verdicts],
        step_limiter=StepLimiter(shaping.pop("max_steps")),
        settings=Settings(**shaping | {"max_cost_usd": None}, **modes, **_NO_MODELS, enabled_tools=None),
    )
    runtime = pipeline._runtime
    runtime.settings = runtime.settings.model_copy(update={"max_cost_usd": shaping["max_cost_usd"]})
    return pipeline


def _layered(base: Prompts, overrides: str | os.PathLike[str] | Mapping[str, str] | None) -> Prompts:
    """`base`, with the templates that `overrides` has."""
    new = Prompts(overrides)
    given = {name for name, source in new._sources.items() if source is not _built_in()[name]}
    new._sources |= {name: source for name, source in base._sources.items() if name not in given}
    new.changed |= base.changed - given
    return new


def _phases(stage: Stage, host: ToolAwarePipeline, templates: Prompts) -> Phases:
    script, chosen = stage.script, copy(templates)
    if stage.alone:  # fast mode keeps the calls that the host had changed
        chosen.changed |= set(script.setup.get("changed", ()))
    phases = assembly.build_phases(host.settings, chosen, **host._phases.swapped)
    if type(phases.broker) is SummarizingBroker:
        phases = replace(phases, broker=Broker(stage, phases.broker))
    summarizer = copy(phases.summarizer) if type(phases.summarizer) is LLMSummarizer else None
    # Whether the results were short enough to need no summary depended on their unredacted length.
    unsure = (
        is_redacted([result.result for result in script.results.values()]) and script.start["mode"] == "fast"
    )
    if summarizer and ((summarizer._skip_under and unsure) or (stage.alone and not templates.changed)):
        was_asked = script.all("model_request", "guard", phase="summarizer")
        if script.all("phase_started", phase="summarizer"):
            summarizer._skip_under = 0 if was_asked else MAX_RESULT_CHARS
        phases = replace(phases, summarizer=summarizer)
    return phases


def _gate(script: Script, gate: PermissionGate) -> PermissionGate:
    """A replay has no `deps`, so grants that were read through them are the recorded ones."""
    lookups, gate = script.all("tools_callable"), copy(gate)
    if gate._grants and any("grants" in lookup for lookup in lookups):
        granted = iter(lookup.get("grants", ()) for lookup in lookups)
        gate._grants = lambda *_: next(granted, ())
    return gate


def _as_given(script: Script, guard: dict[str, Any]) -> Block | Flag | None:
    if guard["verdict"] == "block":
        return Block(script.end["failure"]["message"], guard["code"], guard["data"])
    return Flag(guard["code"], guard["data"]) if guard["verdict"] == "flag" else None


def _weight(verdict: object) -> int:
    return (verdict is not None) + isinstance(verdict, Block)


def _screens(stage: Stage, screens: Sequence[Screen]) -> list[Screen]:
    """Each with the next recorded verdict of a screen of its name."""
    guards, paired = [guard for guard in stage.script.all("guard") if guard["guard"] == "screen"], []
    for screen in screens:
        name = getattr(screen, "__name__", type(screen).__name__)
        own = [guard for guard in guards if guard["screen"] == name][:1]
        guards = [guard for guard in guards if not own or guard is not own[0]]
        paired.append(_screen(stage, screen, name, [_as_given(stage.script, guard) for guard in own]))
    return paired


def _screen(stage: Stage, screen: Screen, name: str, recorded: list[Block | Flag | None]) -> Screen:
    """The host's screen on the words that are left. Where it may have gone by those that are not, as recorded."""
    script, message = stage.script, stage.script.inputs.message

    async def ask(text: str, context: ToolContext) -> Any:
        try:
            return await threads.call(screen, text, context)
        except LOUD:
            raise
        except Exception:
            if not (recorded and (script.start["had_deps"] or script.setup.get("deps_factory"))):
                raise
            stage.notes.append(f"The screen {name} fails with no deps, so its recorded verdict stood.")
            return recorded[0]

    async def judge(_: str, context: ToolContext) -> Any:
        verdict = await ask(message, context)
        if not is_redacted(message):
            return verdict
        before = recorded[0] if recorded else None
        if _weight(verdict) > _weight(before):  # it may object only to the name of a placeholder
            verdict = await ask(PLACEHOLDER.sub("", message), context)
        if _weight(verdict) >= _weight(before):
            return verdict
        stage.notes.append(f"The message holds placeholders, so the recorded verdict of {name} stood.")
        return before

    judge.__name__ = name
    return judge
