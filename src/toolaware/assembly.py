"""From the pipeline's keywords to its parts, with every mistake found before the first turn."""

from collections.abc import Callable, Set
from datetime import UTC, datetime
from functools import partial
from typing import Any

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
from toolaware.phases.fast import fast_phases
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
# Whatever the host changed among these must be heard in the reply.
_REPLYING = {"summarizer", "outcome_summary", "composer", "final_composer"}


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


def build_phases(config: Config, changed: Set[str], **given: Any) -> Phases:
    """The given phases, and built-in ones for the rest. `changed` names the templates that are the host's."""
    swapped = {name: phase for name, phase in given.items() if phase is not None}
    for name, phase in swapped.items():
        if isinstance(phase, type) or not callable(getattr(phase, _METHODS[name], None)):
            raise ConfigError(
                f"{name}={phase!r} is not a phase. Pass an object with a {_METHODS[name]}() method."
            )
    settings, own = (
        config.settings,
        {*(name for name, phase in swapped.items() if not _is_only_sized(phase)), *changed},
    )
    if settings.composer_model != settings.candidate_model:  # the reply is that model's to write
        own.add("composer")
    built_in = {
        "broker": SummarizingBroker(),
        "router": LLMRouter(),
        "selector": LLMToolSelector(),
        "runner": ConcurrentToolRunner(),
        "summarizer": LLMSummarizer(),
        "composer": LLMComposer(),
        **swapped,
        **(fast_phases(own, swapped, settings.always_compose) if settings.mode == "fast" else {}),
    }
    if not (settings.always_compose or own & _REPLYING):
        built_in["composer"] = RecordComposer(always=False, otherwise=built_in["composer"])
    composer, summarizer = built_in["composer"], built_in["summarizer"]
    if isinstance(composer, RecordComposer) and not own & {"summarizer", "outcome_summary"}:
        # A reply that code writes has no use for a model's summary.
        built_in["summarizer"] = LLMSummarizer(
            None, summarizer.max_chars, summarizer.skip_under, skip_if=summarizer.skip_if or composer.sets_out
        )
    return Phases(**built_in, swapped=swapped, setup=_setup(config, own, swapped))


def _is_only_sized(phase: object) -> bool:
    """Whether it is a built-in phase that was given a number and no model of its own."""
    kind = type(phase)
    if kind not in (LLMToolSelector, LLMSummarizer, LLMComposer) or vars(phase)["llm"] is not None:
        return False
    return vars(phase) != vars(kind())


def _setup(config: Config, own: set[str], swapped: dict[str, Any]) -> dict[str, Any]:
    """How this pipeline differs from a default one."""
    in_force = {"max_steps": config.step_limiter.max_steps, "redact": config.redactor is not None}
    settings = config.settings.model_copy(update=in_force).model_dump(include=SHAPING, exclude_defaults=True)
    foreign = [
        n
        for n, phase in swapped.items()
        if not type(phase).__module__.startswith(("toolaware.phases.", "toolaware.small."))
    ]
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
    return registry


def build_store(store: str | Store | None) -> Store:
    if store is None:
        return MemoryStore()
    if not isinstance(store, str):
        if not hasattr(store, "persistent"):
            raise ConfigError(
                f"A {type(store).__name__} is not a store. Pass a URL such as 'sqlite:///turns.db'."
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
