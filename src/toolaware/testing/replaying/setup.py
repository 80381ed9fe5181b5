"""What a replay runs on: the host's pipeline or the recorded one, less all that could act or be used up."""

import glob
import os
import sys
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from toolaware import assembly
from toolaware._support import threads
from toolaware._support.json_values import normalise
from toolaware.assembly import SHAPING
from toolaware.config import Config
from toolaware.dto import ContextBundle
from toolaware.errors import NEVER_HIDDEN, ConfigError, NotReplayable
from toolaware.guards import PermissionGate, Redactor, StepLimiter
from toolaware.guards.screens import Block, Flag, Screen
from toolaware.llm.port import LLM
from toolaware.models import Models
from toolaware.phases import LLMSummarizer, RecordComposer, SummarizingBroker
from toolaware.pipeline import ToolAwarePipeline
from toolaware.prompts import Prompts
from toolaware.redaction.spans import PLACEHOLDER
from toolaware.settings import Settings
from toolaware.testing.fake_llm import RecordedLLM
from toolaware.testing.replaying.effects import Replaying
from toolaware.testing.replaying.script import Script, is_redacted, never, reading
from toolaware.tools.context import ToolContext
from toolaware.tools.registry import ToolRegistry
from toolaware.tools.tool import Tool
from toolaware.turn.phases import Phases
from toolaware.turn.turn import Turn

_NO_MODELS = dict.fromkeys(("model", "router_model", "candidate_model", "summary_model", "composer_model"))


def set_up(
    script: Script,
    pipeline: ToolAwarePipeline | None,
    llm: str | LLM | None,
    prompts: str | os.PathLike[str] | Mapping[str, str] | None,
) -> tuple[Replaying, Config, Phases]:
    if not isinstance(pipeline, ToolAwarePipeline | None):
        raise ConfigError(f"pipeline is a {type(pipeline).__name__}. Pass your ToolAwarePipeline.")
    with reading():
        host, recorded_tools = pipeline or _as_recorded(script), script.tools
    service = host.turn_service()
    theirs = service.config
    cap = theirs.settings.max_cost_usd if pipeline else script.setup.get("max_cost_usd")
    settings = theirs.settings.model_copy(update={**_NO_MODELS, "max_cost_usd": None})
    model = RecordedLLM(script.calls) if llm is None else llm
    models = Models(settings, model, host.models, {})
    replaying = Replaying(script, models.get(model), alone=pipeline is None)

    # A source is never asked for its tools, nor an embedder for a vector.
    registry, tools = host.registry, dict(host.registry.snapshot())
    unlisted = registry.has_unlisted_source
    replaying.searches = not (replaying.alone or unlisted or registry.searches_by_meaning)
    for name, (tool, traits) in recorded_tools.items():
        if unlisted and "listed" in traits and not registry.is_disabled(name):
            tools.setdefault(name, tool)
    if unlisted:
        replaying.notes.append(
            "The pipeline has not listed its sources' tools, so their recorded schemas stood in."
        )
    if (replaying.alone or unlisted) and any(data["count"] for data in script.all("tools_callable")):
        previewed = script.context.get("tool_registry_preview", [])
        listed = dict.fromkeys(
            (name for data in script.all("tools_callable") for name in data.get("names", ())), ""
        )
        names = listed | {tool["name"]: tool["description"] for tool in previewed} or {"unknown": ""}
        replaying.unknown = set() if recorded_tools else set(names) - tools.keys()
        tools |= {name: Tool(name, names[name], handler=never) for name in replaying.unknown}

    config = replace(
        theirs,
        settings=theirs.settings.model_copy(
            update={
                "audit": True,
                "audit_earlier_chars": sys.maxsize,
                "max_cost_usd": cap,
                **{n: v for n, v in script.defaults.items() if n not in theirs.settings.model_fields_set},
            }
        ),
        models=models,
        prompts=theirs.prompts if prompts is None else Prompts(prompts).over(theirs.prompts),
        registry=ToolRegistry(tools.values()),
        screens=theirs.screens if replaying.alone else _screens(replaying, theirs.screens),
        clock=lambda: script.inputs.now,
        tracer=None,
    )
    if script.inputs.agent and (agent := host.agents.get(script.inputs.agent.id)):
        script.inputs.agent = replace(agent, llm=None, prefs=normalise(agent.prefs)[0])
    elif script.inputs.agent and host.agents:  # the record does not say whether it was named by its id
        replaying.notes.append(
            f"The pipeline has no agent {script.inputs.agent.id}, so the recorded one stood in."
        )
    named = script.inputs.agent and script.inputs.agent.id
    replaying.knows_agent = not replaying.alone and (not host.agents or named in host.agents)
    return replaying, config, _phases(replaying, config, service.phases)


def _as_recorded(script: Script) -> ToolAwarePipeline:
    setup, mode, tools = script.setup, script.start["mode"], script.tools
    if own := setup.get("own_phases"):
        raise NotReplayable(
            f"It ran the host's own {' and '.join(own)}, which is not recorded. Pass pipeline=."
        )
    shaping = {name: setup.get(name, Settings.model_fields[name].default) for name in SHAPING}
    modes = {"enabled": mode != "direct", "mode": "fast" if mode == "fast" else "full"}
    gate = PermissionGate(
        allow=["*"],
        cross_check=bool(setup.get("cross_check")),
        untrusted_args={
            glob.escape(name): [
                t.removeprefix("untrusted_arg:") for t in traits if t.startswith("untrusted_arg:")
            ]
            for name, (_, traits) in tools.items()
        },
    )
    gate.is_unattended = lambda name: name in tools and "unattended" in tools[name][1]
    gate.confirms = lambda name: name in tools and "confirm" in tools[name][1]
    gate.trusts = lambda name: name in tools and "trust" in tools[name][1]
    # A pattern that matches nothing still has the placeholders of its kind left alone.
    kinds = dict.fromkeys(PLACEHOLDER.findall("".join(script.placeholders)), "(?!)")
    verdicts = [_as_given(script, guard) for guard in script.all("guard") if guard["guard"] == "screen"]
    return ToolAwarePipeline(
        llm=RecordedLLM([]),
        tools=[tool for tool, _ in tools.values()],
        permissions=gate,
        redactor=Redactor(patterns=kinds) if shaping["redact"] else None,
        screens=[lambda *_, verdict=verdict: verdict for verdict in verdicts],
        step_limiter=StepLimiter(shaping.pop("max_steps")),
        settings=Settings(**shaping | {"max_cost_usd": None}, **modes, **_NO_MODELS, enabled_tools=None),
    )


class RecordedBroker:
    """Summarises only if the recorded turn did: whether it must depends on a cache, and on unredacted lengths."""

    def __init__(self, replaying: Replaying, like: SummarizingBroker) -> None:
        kinds = [event.kind for event in replaying.script.events if event.phase == "broker"]
        # In fast mode a summary is made beside the turn, for the next one.
        waited = kinds[:1] == ["phase_started"] and kinds[1:2] != ["phase_finished"]
        self._broker = SummarizingBroker(0 if waited else sys.maxsize, like.summary_chars, like.preview_tools)
        stands = (replaying.recorded_llm or not waited) and not replaying.script.has_own_history
        recorded = replaying.script.context if stands else {}
        self._recorded = {
            name: recorded[name] for name in recorded.keys() & {"conversation_summary", "covered"}
        }

    async def assemble(self, turn: Turn) -> ContextBundle:
        return (await self._broker.assemble(turn)).model_copy(update=self._recorded)


def _phases(replaying: Replaying, config: Config, theirs: Phases) -> Phases:
    script, changed = replaying.script, config.prompts.changed
    own_calls = dict.fromkeys(script.setup.get("changed", ()) if replaying.alone else (), True)
    own_calls |= script.own_calls if replaying.recorded_llm else {}
    shared = {name for name, is_own in own_calls.items() if not is_own and config.settings.mode == "fast"}
    swapped = {n: p for n, p in theirs.swapped.items() if n not in shared or not assembly.is_built_in(p)}
    phases = assembly.build_phases(config, own_calls, **swapped)
    if type(phases.broker) is SummarizingBroker:
        phases = replace(phases, broker=RecordedBroker(replaying, phases.broker))
    was_composed = script.all("model_request", "guard", phase="composer")
    if replaying.recorded_llm and script.all("phase_started", phase="composer") and not was_composed:
        # Code set the results out, for a small model or because the host asked for that.
        if replaying.alone:
            phases = replace(phases, composer=RecordComposer())
        elif isinstance(phases.composer, RecordComposer):
            phases.composer.always |= phases.composer is not theirs.swapped.get("composer")
    summarizer = copy(phases.summarizer) if type(phases.summarizer) is LLMSummarizer else None
    # Whether the results were short enough to need no summary depended on their unredacted length.
    unsure = (
        is_redacted([result.result for result in script.results.values()]) and script.start["mode"] == "fast"
    )
    if summarizer and ((summarizer.skip_under and unsure) or (replaying.alone and not changed)):
        was_asked = script.all("model_request", "guard", phase="summarizer")
        if script.all("phase_started", phase="summarizer"):
            summarizer.skip_under = 0 if was_asked else sys.maxsize
        phases = replace(phases, summarizer=summarizer)
    return phases


def _as_given(script: Script, guard: dict[str, Any]) -> Block | Flag | None:
    if guard["verdict"] == "block":
        return Block(script.end["failure"]["message"], guard["code"], guard["data"])
    return Flag(guard["code"], guard["data"]) if guard["verdict"] == "flag" else None


def _weight(verdict: object) -> int:
    return (verdict is not None) + isinstance(verdict, Block)


def _screens(replaying: Replaying, screens: Sequence[Screen]) -> list[Screen]:
    """Each with the next recorded verdict of a screen of its name."""
    guards, paired = [guard for guard in replaying.script.all("guard") if guard["guard"] == "screen"], []
    for screen in screens:
        name = getattr(screen, "__name__", type(screen).__name__)
        own = [guard for guard in guards if guard["screen"] == name][:1]
        guards = [guard for guard in guards if not own or guard is not own[0]]
        paired.append(_screen(replaying, screen, name, [_as_given(replaying.script, guard) for guard in own]))
    return paired


def _screen(replaying: Replaying, screen: Screen, name: str, recorded: list[Block | Flag | None]) -> Screen:
    """The host's screen on the words that are left. Where it may have gone by those that are not, as recorded."""
    script, message = replaying.script, replaying.script.inputs.message

    async def ask(text: str, context: ToolContext) -> Any:
        try:
            return await threads.call(screen, text, context)
        except NEVER_HIDDEN:
            raise
        except Exception:
            if not (recorded and (script.start["had_deps"] or script.setup.get("deps_factory"))):
                raise
            replaying.notes.append(f"The screen {name} fails with no deps, so its recorded verdict stood.")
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
        replaying.notes.append(f"The message holds placeholders, so the recorded verdict of {name} stood.")
        return before

    judge.__name__ = name
    return judge
