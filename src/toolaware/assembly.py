"""From the pipeline's keywords to its parts, with every mistake found before the first turn."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from toolaware.errors import ConfigError, needs_extra
from toolaware.guards import PermissionGate
from toolaware.phases import (
    ConcurrentToolRunner,
    LLMComposer,
    LLMRouter,
    LLMSummarizer,
    LLMToolSelector,
    SummarizingBroker,
)
from toolaware.phases.final_composer import RESULT_CHARS
from toolaware.phases.router import PlanningRouter
from toolaware.phases.supervisor import Phases
from toolaware.prompts import Prompts
from toolaware.settings import Settings
from toolaware.store import MemoryStore, Store
from toolaware.tools.registry import ToolRegistry

_METHODS = {
    "broker": "assemble",
    "router": "decide",
    "selector": "select_tools",
    "runner": "execute",
    "summarizer": "summarize",
    "composer": "compose",
}


def build_phases(settings: Settings, prompts: Prompts, **given: Any) -> Phases:
    """The given phases, and built-in ones for the rest. Fast mode drops only calls that the host left alone."""
    swapped = {name: phase for name, phase in given.items() if phase is not None}
    for name, phase in swapped.items():
        if isinstance(phase, type) or not callable(getattr(phase, _METHODS[name], None)):
            raise ConfigError(
                f"{name}={phase!r} is not a phase. Pass an object with a {_METHODS[name]}() method."
            )
    fast, own = settings.mode == "fast", swapped.keys() | prompts.changed
    one_call = fast and not own & {"router", "selector", "router_decision", "tool_candidates"}
    # The call that plans may write the reply too, unless the host chose another writer or model for that.
    may_reply = (
        not own & {"composer", "final_composer"} and settings.composer_model == settings.candidate_model
    )
    built_in = {
        "broker": SummarizingBroker(wait=not fast),
        "router": PlanningRouter(may_reply) if one_call else LLMRouter(),
        "selector": LLMToolSelector(),
        "runner": ConcurrentToolRunner(),
        "summarizer": LLMSummarizer(skip_under=RESULT_CHARS if fast and "outcome_summary" not in own else 0),
        "composer": LLMComposer(),
    }
    return Phases(**{**built_in, **swapped}, swapped=swapped)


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
