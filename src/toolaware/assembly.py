"""From the pipeline's keywords to its parts, with every mistake found before the first turn."""

import logging
import sys
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

from toolaware._support.logs import log
from toolaware.config import Config
from toolaware.errors import ConfigError, needs_extra
from toolaware.guards import PermissionGate
from toolaware.phases import (
    ConcurrentToolRunner,
    LLMComposer,
    LLMRouter,
    LLMSummarizer,
    LLMToolSelector,
    RecordComposer,
    SummarizingBroker,
)
from toolaware.phases.planner import Planner
from toolaware.small.dates import date_table, hints
from toolaware.small.rounds import PROMPT_SET, FewRounds
from toolaware.store import MemoryStore, Store
from toolaware.tools.registry import ToolRegistry
from toolaware.turn.phases import Phases

_METHODS = {
    "broker": "assemble",
    "router": "decide",
    "selector": "select_tools",
    "runner": "execute",
    "summarizer": "summarize",
    "composer": "compose",
}
_TEMPLATES = {
    "router_decision": "router",
    "tool_candidates": "selector",
    "outcome_summary": "summarizer",
    "final_composer": "composer",
}
_MODELS = {
    "router_model": "router",
    "candidate_model": "selector",
    "summary_model": "summarizer",
    "composer_model": "composer",
}

PROMPT_SETS = {"small": PROMPT_SET}
DATE_VALUES = {"dates": date_table, "hints": hints}

# The settings that shape an outcome, so that a replay with no pipeline needs them.
SHAPING = {
    "retry_parse",
    "max_cost_usd",
    "max_steps",
    "max_rounds",
    "redact",
    "max_tools",
    "context_tokens",
    "always_compose",
}
SHAPING |= {"image_hosts", "link_hosts", "tools_footer", "trace_url", "locale"}


def build_phases(config: Config, own_calls: Mapping[str, bool] | None = None, **given: Any) -> Phases:
    """The given phases, and built-in ones for the rest. A replay may say of each whether it made its own call."""
    swapped = {name: phase for name, phase in given.items() if phase is not None}
    for name, phase in swapped.items():
        if isinstance(phase, type) or not callable(getattr(phase, _METHODS[name], None)):
            raise ConfigError(
                f"{name}={phase!r} is not a phase. Pass an object with a {_METHODS[name]}() method."
            )
    own_calls = dict.fromkeys((*swapped, *_with_own_call(config)), True) | dict(own_calls or {})
    chosen = {name for name, is_own in own_calls.items() if is_own}
    own = {*_METHODS} if config.settings.mode == "full" else chosen
    planner = Planner(may_reply="composer" not in own, may_end=not own & {"summarizer", "composer"})
    phases: dict[str, Any] = {
        "broker": SummarizingBroker(wait="broker" in own),
        "router": LLMRouter() if own & {"router", "selector"} else planner,
        "selector": LLMToolSelector() if "selector" in own else planner,
        "runner": ConcurrentToolRunner(),
        "summarizer": LLMSummarizer(skip_under=0 if "summarizer" in own else sys.maxsize),
        "composer": LLMComposer(),
        **swapped,
    }
    selector_model = phases["selector"].llm if isinstance(phases["selector"], LLMToolSelector) else None
    _suit_small_models(phases, chosen | config.prompts.changed.keys())
    return Phases(
        **phases, selector_model=selector_model, swapped=swapped, setup=_setup(config, chosen, swapped)
    )


def is_built_in(phase: object) -> bool:
    return type(phase).__module__.startswith(("toolaware.phases.", "toolaware.small."))


def _with_own_call(config: Config) -> set[str]:
    """The phases that were given a model, or a template that the loop's instructions cannot take in."""
    settings, prompts = config.settings, config.prompts
    templates = prompts.changed.keys() - {joined.name for joined in prompts.joining("route_and_plan")}
    own = {phase for name, phase in _TEMPLATES.items() if name in templates}
    own |= {phase for name, phase in _MODELS.items() if getattr(settings, name)}
    return own | {"composer"} if settings.always_compose else own


def _suit_small_models(phases: dict[str, Any], changed: set[str]) -> None:
    """Wrap the phases in those that step in when a turn's model is a small one."""
    if type(phases["selector"]) in (Planner, LLMToolSelector):
        phases["selector"] = FewRounds(phases["selector"])
    if not changed & {"summarizer", "composer", "final_composer"}:
        phases["composer"] = RecordComposer(always=False, otherwise=phases["composer"])
    if isinstance(phases["composer"], RecordComposer) and "summarizer" not in changed:
        phases["summarizer"].skip_if = phases["composer"].sets_out  # code's reply needs no summary


def _setup(config: Config, own: set[str], swapped: dict[str, Any]) -> dict[str, Any]:
    """How this pipeline differs from a default one."""
    in_force = {"max_steps": config.step_limiter.max_steps, "redact": config.redactor is not None}
    in_force["max_rounds"] = config.max_rounds
    settings = config.settings.model_copy(update=in_force).model_dump(include=SHAPING, exclude_defaults=True)
    foreign = [name for name, phase in swapped.items() if not is_built_in(phase)]
    parts = {"changed": sorted(own), "own_phases": foreign, "deps_factory": bool(config.deps_factory)}
    parts["cross_check"] = bool(config.gate and config.gate.cross_check)
    return settings | {name: value for name, value in parts.items() if value}


def build_registry(tools: Any, gate: PermissionGate | None) -> ToolRegistry:
    registry = tools if isinstance(tools, ToolRegistry) else ToolRegistry(() if tools is None else tools)
    if gate is None and not registry.is_empty:
        first = next(iter(registry.snapshot()), "*")
        glob = f"{first.partition('.')[0]}.*" if "." in first else first
        count = {0: "Tools are", 1: "1 tool is"}.get(len(registry), f"{len(registry)} tools are")
        raise ConfigError(
            f'{count} registered but nothing may call them. Pass permissions=PermissionGate(allow=["{glob}"]).'
        )
    if not isinstance(gate, PermissionGate | None):
        raise ConfigError(f"permissions is a {type(gate).__name__}. Pass PermissionGate(allow=[...]).")
    for name, near in gate.unmatched(registry.snapshot()).items() if gate and not registry.sources() else ():
        if near:
            raise ConfigError(
                f"{name} matches no tool, and {near[0]!r} is left unguarded. Correct or remove it."
            )
    return registry


def warn_of_missing_key(config: Config) -> None:
    """A turn that never pauses needs no key, so this is no error yet."""
    settings = config.settings
    has_none = not (settings.secret_key or settings.plaintext_checkpoints)
    if has_none and config.store.persistent and not config.registry.is_empty:
        remedy = (
            "Set secret_key (TOOL_AWARE_SECRET_KEY, 32 characters or more), or plaintext_checkpoints=True."
        )
        log(logging.WARNING, "secret_key_missing", effect="No turn can pause for approval.", remedy=remedy)


def build_store(store: str | Store | None) -> Store:
    if store is None:
        return MemoryStore()
    if not isinstance(store, str):
        if not hasattr(store, "persistent"):
            raise ConfigError(
                f"A {type(store).__name__} is not a store. Pass a URL such as 'sqlite:///turns.db'."
            )
        if missing := [name for name in dir(Store) if name[0] != "_" and not hasattr(store, name)]:
            raise ConfigError(
                f"{type(store).__name__} lacks {', '.join(missing)}. Add each as `Store` has it."
            )
        return store
    with needs_extra("sql", "A store in a database"):
        from toolaware.store.sql import SQLStore
    return SQLStore(store)


def build_clock(clock: Callable[[], datetime | float] | None) -> Callable[[], datetime]:
    """A clock that gives aware times, from one that may give Unix seconds or a time with no zone (UTC)."""
    if clock is None:
        return partial(datetime.now, UTC)

    def now() -> datetime:
        time = clock()
        return (
            time.replace(tzinfo=time.tzinfo or UTC)
            if isinstance(time, datetime)
            else datetime.fromtimestamp(time, UTC)
        )

    return now
