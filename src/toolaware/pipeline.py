"""The front door."""

import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from types import MappingProxyType
from typing import Any, Self, Unpack

from toolaware import assembly
from toolaware.audit import Tracer
from toolaware.conversations import Conversations
from toolaware.dto import Agent, AuditEvent, Event, Status, TurnResult, User
from toolaware.engines import Engine, InProcessEngine
from toolaware.errors import ConfigError, StoreUnavailable
from toolaware.guards import PermissionGate, RateLimiter, Redactor, StepLimiter
from toolaware.guards.permission_gate import Permission
from toolaware.guards.screens import Screen
from toolaware.llm.port import LLM
from toolaware.phases import ContextBroker, FinalComposer, OutcomeSummarizer, Router, ToolRunner, ToolSelector
from toolaware.prompts import Prompts
from toolaware.records import Records
from toolaware.service import driving, resuming, starting, submitted
from toolaware.service.opening import Opening, TurnOptions
from toolaware.service.turns import Turns
from toolaware.settings import Settings
from toolaware.store import Store
from toolaware.sync import Sync
from toolaware.tools.registry import Registrable, ToolRegistry
from toolaware.tools.tool import Tool
from toolaware.turn.inputs import Refusal, as_user
from toolaware.turn.models import Models
from toolaware.turn.runtime import Runtime
from toolaware.turn.state import TurnState
from toolaware.turn.toolbox import Toolbox

Who = User | str | int | None


class ToolAwarePipeline:
    """Runs guarded, audited, tool-using chat turns. One instance serves all users at once.

    A fault of a model, a tool or the store becomes part of a turn's result; only `ConfigError` and cancellation
    raise out of `run`. docs/configuration.md describes each keyword. `keywords` holds them, so that
    `ToolAwarePipeline(**pipeline.keywords | {"llm": other})` is a variant that shares the same tools.
    """

    def __init__(
        self,
        *,
        llm: str | LLM | None = None,
        tools: Registrable | ToolRegistry | None = None,
        permissions: PermissionGate | None = None,
        step_limiter: StepLimiter | None = None,
        rate_limiter: RateLimiter | None = None,
        redactor: Redactor | None = None,
        screens: Iterable[Screen] = (),
        broker: ContextBroker | None = None,
        router: Router | None = None,
        selector: ToolSelector | None = None,
        runner: ToolRunner | None = None,
        summarizer: OutcomeSummarizer | None = None,
        composer: FinalComposer | None = None,
        prompts: str | os.PathLike[str] | Mapping[str, str] | None = None,
        agents: Iterable[Agent] = (),
        models: Mapping[str, str | LLM] | None = None,
        store: str | Store | None = None,
        engine: Engine | None = None,
        deps_factory: Callable[[User], Any] | None = None,
        thread_cleanup: Callable[[], object] | None = None,
        tracer: Tracer | None = None,
        settings: Settings | None = None,
        clock: Callable[[], datetime | float] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self" and value is not None}
        self.settings = settings = settings or Settings()
        self.registry = assembly.build_registry(tools, permissions)
        self.agents = {agent.id: agent for agent in agents}
        self.models = dict(models or {})
        self._runtime = runtime = Runtime(
            settings=settings,
            models=Models(
                settings, llm, self.models, [a.llm for a in self.agents.values() if a.llm is not None]
            ),
            prompts=Prompts(prompts),
            registry=self.registry,
            gate=permissions,
            step_limiter=step_limiter or StepLimiter(settings.max_steps),
            rate_limiter=rate_limiter or RateLimiter(),
            redactor=redactor or (Redactor() if settings.redact else None),
            screens=[screens] if callable(screens) else list(screens),
            store=assembly.build_store(store),
            clock=assembly.build_clock(clock),
            tracer=tracer,
            thread_cleanup=thread_cleanup,
        )
        self._phases = assembly.build_phases(
            settings,
            runtime.prompts,
            broker=broker,
            router=router,
            selector=selector,
            runner=runner,
            summarizer=summarizer,
            composer=composer,
        )
        self.engine = engine or InProcessEngine()
        if self.engine.durable and not runtime.store.persistent:
            raise ConfigError(
                "A durable engine's workers need a store that they share. Pass store='postgresql://...'."
            )
        self._turns = Turns(runtime, self._phases, self.engine, self.agents, deps_factory)
        self.conversations = Conversations(runtime)
        self.records = Records(runtime)
        self.sync = Sync(self)
        # What was given for these may have been an iterator, which is now used up.
        given |= {"tools": self.registry, "screens": runtime.screens, "agents": tuple(self.agents.values())}
        self.keywords: Mapping[str, Any] = MappingProxyType(given | {"settings": settings})

    async def run(self, message: str, **options: Unpack[TurnOptions]) -> TurnResult:
        """One turn."""
        return await driving.result(starting.start(self._turns, message, options))

    def run_sync(
        self, message: str, *, inline_tools: bool = False, **options: Unpack[TurnOptions]
    ) -> TurnResult:
        """`run` from sync code. With `inline_tools`, sync tools run on this thread and have no hard timeout."""
        return driving.wait_for(self.run(message, **options), inline_tools)

    def stream(self, message: str, **options: Unpack[TurnOptions]) -> AsyncGenerator[Event]:
        """One turn as events, with `done` last. Closing the iterator cancels the turn."""
        return driving.events(lambda sink: starting.start(self._turns, message, options, sink))

    async def resume(
        self, correlation_id: str, *, user: Who, approve: Iterable[str] = (), deps: Any = None
    ) -> TurnResult:
        """Continue a paused turn. Pending steps that are not in `approve` are declined."""
        return await driving.result(
            resuming.resume(self._turns, correlation_id, as_user(user), _ids(approve), deps)
        )

    def resume_stream(
        self, correlation_id: str, *, user: Who, approve: Iterable[str] = (), deps: Any = None
    ) -> AsyncGenerator[Event]:
        """`resume` as events."""
        return driving.events(
            lambda sink: resuming.resume(
                self._turns, correlation_id, as_user(user), _ids(approve), deps, sink
            )
        )

    async def submit(self, message: str, **options: Unpack[TurnOptions]) -> str:
        """Start a turn in the background and return its id. Raises `EngineUnavailable` if nothing was started."""
        return await driving.result(starting.submit(self._turns, message, options))

    async def poll(self, correlation_id: str, *, user: Who) -> TurnResult:
        """A turn's result, or `pending`."""
        return await submitted.poll(self._turns, correlation_id, as_user(user))

    def watch(self, correlation_id: str, *, user: Who) -> AsyncGenerator[Event]:
        """A submitted turn's events from its start, in any process. Closing the iterator leaves the turn running."""
        return driving.events(lambda sink: submitted.follow(self._turns, correlation_id, as_user(user), sink))

    async def cancel(self, correlation_id: str, *, user: Who) -> TurnResult:
        """Stop a running, queued or paused turn, and return how it ended. A write that has begun finishes."""
        return await submitted.cancel(self._turns, correlation_id, as_user(user))

    async def advance(self, correlation_id: str) -> Status | None:
        """For a durable engine's worker: run a submitted turn until it pauses or ends. Safe to repeat."""
        return await driving.result(submitted.advance(self._turns, correlation_id))

    async def audit(self, correlation_id: str, *, viewer: User | str | None = None) -> list[AuditEvent]:
        """A turn's redacted record, in order; empty if there is none that `viewer` may see."""
        return await self.records.events(correlation_id, viewer=viewer)

    async def tools_for(
        self, user: Who = None, *, agent: Agent | str | None = None, deps: Any = None
    ) -> list[Tool]:
        """The tools that this user may call."""
        state = await self._trial(user, agent, deps)
        return list((await Toolbox(state).open()).values()) if state else []

    async def permission(
        self, tool: str, user: Who = None, *, agent: Agent | str | None = None, deps: Any = None
    ) -> Permission:
        """Whether this user may call the tool, and why. The gate's `check` needs arguments, so is not asked."""
        if (state := await self._trial(user, agent, deps)) is None:
            return Permission(False, "the agent is unknown or inactive, or an id is invalid")
        verdict = await Toolbox(state).permission(tool)
        faults = "".join(f" ({fault.code}: {fault.message})" for fault in state.journal.faults)
        return verdict._replace(reason=verdict.reason + faults)

    async def _trial(self, user: Who, agent: Agent | str | None, deps: Any) -> TurnState | None:
        """The start of a turn that is never run or recorded; `None` if it would be refused."""
        options: TurnOptions = {"user": user, "agent": agent, "deps": deps}
        try:
            state = Opening(self._runtime, self.agents, "?", options).state()
        except Refusal:
            return None
        if state.refusal or (state.inputs.agent and not state.inputs.agent.active):
            return None
        await self._turns.load_deps(state)
        return state

    async def aclose(self) -> None:
        """End submitted turns, write what is left of the audit, and close servers and connections."""
        runtime = self._runtime
        await self.engine.aclose()
        await runtime.registry.aclose()
        await runtime.models.aclose()
        await runtime.audit_log.close()
        with suppress(StoreUnavailable):
            async with runtime.storage() as store:
                await store.aclose()

    def close(self) -> None:
        driving.wait_for(self.aclose())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _ids(approve: Iterable[str]) -> tuple[str, ...]:
    ids = tuple(approve) if isinstance(approve, Iterable) and not isinstance(approve, str) else (approve,)
    if not all(isinstance(each, str) for each in ids):
        raise ConfigError("approve takes step ids. Pass approve=[step.id for step in turn.pending].")
    return ids
