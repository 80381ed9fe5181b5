"""The effects of a real turn."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import BaseModel

from toolaware._support import threads
from toolaware._support.json_values import SMALL_CHARS, cut, is_small
from toolaware.config import Config
from toolaware.dto import ContextBundle, Document, PlanStep, RouterDecision, User
from toolaware.dto.base import copied
from toolaware.errors import ConfigError
from toolaware.guards.links import LinkGuard, addresses
from toolaware.guards.screens import Screen
from toolaware.guards.verdicts import Verdict
from toolaware.inputs import read_documents
from toolaware.llm.port import LLM, LLMRequest
from toolaware.models import CHARS_PER_TOKEN, NO_MODEL, price
from toolaware.store.erasure import Author
from toolaware.store.lockers import StoreLocker
from toolaware.tools.context import Locker, ToolContext
from toolaware.tools.schema import Problem
from toolaware.tools.tool import Tool
from toolaware.trust import fields
from toolaware.trust.outbound import holds_address
from toolaware.turn import output, provenance
from toolaware.turn.caches import Caches
from toolaware.turn.effects import Keeper, Outcome, StepRefused, TextGuard, Timer, planners
from toolaware.turn.invoke import Invocation
from toolaware.turn.journal import Journal, Step
from toolaware.turn.plan import filled_args
from toolaware.turn.privacy import Privacy
from toolaware.turn.recorder import Recorder
from toolaware.turn.secrets import refuse_hidden_values, secrets_to_approve

LISTING_SHARE = 1 / 3  # of a turn's working time, so that a source that hangs costs only its own tools


def for_one_turn(config: Config) -> Config:
    """`config` with a registry that has room for the tools of this turn's user, if tools differ by user."""
    registry = config.registry.for_turn()
    return config if registry is config.registry else replace(config, registry=registry)


def lockers_of(config: Config, user: User, ago: float = 0.0) -> Callable[[str], Locker]:
    """For work that began so many seconds `ago`."""
    author = Author.of(user.id, None, "content", ago)
    return partial(StoreLocker, config.store, config.settings, config.time, author)


def is_as_declared(tool: Tool, outcome: Outcome) -> bool:
    """An error or an image could hold any field's text."""
    if outcome.code or outcome.attachments:
        return tool.untrusted is not None and not tool.untrusted
    return fields.is_as_declared(tool, outcome.value, outcome.size)


class LiveEffects:
    """`deps` and `retriever` are the caller's, and cannot be stored. The call came so many seconds `ago`."""

    def __init__(
        self,
        config: Config,
        caches: Caches,
        journal: Journal,
        recorder: Recorder,
        privacy: Privacy,
        keeper: Keeper,
        deps: Any = None,
        retriever: Callable[..., Any] | None = None,
        ago: float = 0.0,
    ) -> None:
        self._config, self._caches, self._journal, self._inputs = config, caches, journal, journal.inputs
        self._recorder, self._privacy, self._keeper = recorder, privacy, keeper
        self._deps, self._retriever = deps, retriever
        self._lockers = lockers_of(config, journal.inputs.user, ago)
        self.fetches_documents = retriever is not None
        self.timer = Timer(self._timeout())
        threads.cleanup.set(config.thread_cleanup)

    def _timeout(self) -> float:
        """Unless the host set `timeout`, a slow model gets the time that it says it needs."""
        settings = self._config.settings
        if "timeout" in settings.model_fields_set:
            return settings.timeout
        return max(
            [settings.timeout, *(getattr(llm, "turn_timeout", None) or 0.0 for llm in planners(self.model))]
        )

    def context(self, **more: Any) -> ToolContext:
        inputs, correlation_id = self._inputs, self._recorder.correlation_id
        ids = correlation_id, inputs.conversation_id
        attachments, lockers = tuple(inputs.attachments), self._lockers
        return ToolContext(
            inputs.user, inputs.agent, self._deps, *ids, attachments=attachments, lockers=lockers, **more
        )

    def _context_of(self, step: Step, **more: Any) -> ToolContext:
        return self.context(idempotency_key=f"{self._recorder.correlation_id}:{step.id}", **more)

    @property
    def has_deps(self) -> bool:
        return self._deps is not None

    async def load_deps(self) -> None:
        if self._deps is None and self._config.deps_factory:
            async with asyncio.timeout(self.timer.for_work()):
                self._deps = await threads.call(self._config.deps_factory, self._inputs.user)

    async def screen(self, screen: Screen, text: str) -> object:
        return await threads.call(screen, text, self.context())

    async def admit_turn(self) -> float | None:
        return await self._config.rate_limiter.admit(self._inputs.user, self._inputs.agent)

    async def grants(self) -> tuple[str, ...]:
        gate, registry, inputs = self._config.gate, self._config.registry, self._inputs
        if not (registry.sources() or (gate and gate.has_grants)):
            return ()
        async with asyncio.timeout(seconds := self.timer.for_work()):
            await registry.refresh_for(self.context(), seconds * LISTING_SHARE)
            return await gate.grants_for(inputs.user, inputs.agent, self._deps) if gate else ()

    async def is_switched_on(self, tool: Tool) -> bool:
        return tool.foreign is None or await tool.foreign.is_on(self.context())

    async def search(self, query: str, k: int, among: Mapping[str, Tool]) -> list[Tool]:
        return await self._config.registry.search(query, k, among=among)

    async def documents(self, context: ContextBundle, decision: RouterDecision) -> list[Document]:
        return read_documents(self._retriever and await threads.call(self._retriever, context, decision))

    def model(self, phase: str, pinned: str | LLM | None) -> LLM:
        models = self._config.models
        chosen = self._inputs.model if pinned is None else pinned
        llm = models.for_phase(phase) if chosen is None else models.get(chosen)
        if llm is None:
            raise ConfigError(NO_MODEL)
        return llm

    def before_model_call(self, request: LLMRequest) -> None:
        """Any call can be tried."""

    def costs(self, request: LLMRequest, llm: LLM) -> tuple[float, float]:
        spent = sum(usage.cost_usd or 0.0 for usage in self._journal.usage.values())
        return spent, price(llm, len(request.text) // CHARS_PER_TOKEN) or 0.0

    def is_enabled(self, step: Step) -> bool:
        return step.plan.tool_id in self._config.registry

    async def check(self, step: Step, tool: Tool) -> Verdict | None:
        gate = self._config.gate
        if not (gate and (gate.check or tool.foreign)):
            return None
        async with asyncio.timeout(max(self.timer.for_work(), 1.0)):
            return await gate.verdict_of_check(tool, copied(self._real(step)), self._context_of(step))

    async def preview(self, step: Step, tool: Tool) -> object:
        shown = self._privacy.vault.handles.unmark(copied(step.args or {}))
        return tool.preview and await threads.call(tool.preview, shown, self.context())

    async def admit_step(self, step: Step, tool: Tool) -> None:
        if self.timer.for_work() <= 0:
            raise StepRefused("timeout", "The turn ran out of time before this step.")
        wait = await self._config.rate_limiter.admit(self._inputs.user, self._inputs.agent, tool.name)
        if not self._recorder.verdict("rate_limit", wait is None, retry_after=wait, **step.ids):
            raise StepRefused("rate_limited", f"Too many calls. Try again in {wait:.0f} s.", wait)

    async def call(self, step: Step, tool: Tool) -> tuple[Tool, Outcome]:
        turn = self._config, self._caches, self._recorder, self._privacy.vault, self._keeper, self.timer
        context = partial(self._context_of, step, answer=copied(step.answer), is_approved=step.is_settled)
        outcome = await Invocation(*turn, tool, step.id, self._real(step), context).run()
        if tool.untrusted is not None:
            outcome.fits = await threads.work_if(
                outcome.size > SMALL_CHARS, partial(is_as_declared, tool, outcome)
            )
        return tool, outcome

    def plan_problems(self, step: PlanStep, tool: Tool) -> list[Problem]:
        return tool.problems(step.args)

    def fill(self, step: Step, tool: Tool) -> dict[str, Any]:
        return filled_args(self._journal, step, tool)

    def _real(self, step: Step) -> dict[str, Any]:
        return self._privacy.real(step.args or {})

    def secrets_to_approve(self, step: Step, tool: Tool) -> list[str]:
        journal, vault = self._journal, self._privacy.vault
        asks = secrets_to_approve(journal, vault, self._config.registry, step, tool)
        if (asks or not tool.read_only) and (step.exposure or provenance.referred(journal, step)):
            refuse_hidden_values(journal, vault, Privacy(self._config.redactor).vault, step, tool)
        return asks

    async def origins(self, step: Step, tool: Tool, tools: Mapping[str, Tool]) -> provenance.Origins:
        assert self._config.gate
        find = partial(provenance.origins, self._journal, step, tool, tools, self._config.gate)
        goes_out = tool.read_only and (tool.open_world or holds_address(tool, step.args or {}))
        if tool.read_only and not goes_out:
            return provenance.Origins()
        return await threads.work_if(goes_out and not is_small(self._journal.held), find)

    def step_problems(self, step: Step, tool: Tool) -> list[str]:
        problems = [problem.message for problem in tool.problems(self._real(step))]
        return [cut(problem, 300) for problem in self._privacy.conceal(problems, step.args or {})]

    def secret_args(self, step: Step) -> list[str]:
        args = step.args or {}
        shown = self._privacy.vault.strip_secrets(args)
        return [n for n in args if shown.get(n) != args[n]]

    def typed(self, value: Any) -> BaseModel:
        assert self._inputs.output
        return output.validated(output.class_of(self._inputs.output), value)

    def addresses(self, value: object) -> set[str]:
        return addresses(value)

    def link_guard(self, seen: Callable[[], set[str]], follows: bool) -> TextGuard:
        return LinkGuard(
            seen, self._config.settings.image_hosts, self._config.settings.link_hosts, follows=follows
        )
