"""The tools that this user may call in this turn. Nothing else is ever searched, shown or run."""

import asyncio
import logging
import zlib
from collections.abc import Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from toolaware._support.json_values import as_json, cut
from toolaware._support.logs import log
from toolaware.config import Config
from toolaware.errors import ConfigError
from toolaware.guards.permission_gate import Access, Permission, PermissionGate
from toolaware.llm.port import LLM, ToolSpec
from toolaware.tools.shape import shape
from toolaware.tools.tool import Tool
from toolaware.turn import budget
from toolaware.turn.caches import Caches
from toolaware.turn.effects import Effects, planners
from toolaware.turn.journal import Journal
from toolaware.turn.privacy import Privacy
from toolaware.turn.recorder import Recorder
from toolaware.turn.reply import Reply

MAX_DESCRIPTION_CHARS = 1_500
SPEC_CHARS = 50  # what a request's format puts around a tool
LEAST_FREE_CHARS = 6_000  # what a long message leaves for the tools and the results
SLICE = 16  # the tools that a search offers where not all fit

NO_SUCH_TOOL = "no such tool is enabled"
NO_GATE = "Tools were registered but nothing may call them. Pass permissions=PermissionGate(allow=[...])."


class _Described(NamedTuple):
    spec: ToolSpec
    audited: dict[str, Any]
    traits: str
    size: int


class Toolbox:
    def __init__(
        self,
        config: Config,
        caches: Caches,
        journal: Journal,
        recorder: Recorder,
        privacy: Privacy,
        effects: Effects,
        reply: Reply,
    ) -> None:
        self._config, self._caches, self._journal = config, caches, journal
        self._recorder, self._privacy, self._effects, self._reply = recorder, privacy, effects, reply
        self._tools: Mapping[str, Tool] | None = None
        self._audited: set[str] = set()
        self._access, self._size = Access(), 0
        self.fit(planners(effects.model))

    def fit(self, models: Sequence[LLM]) -> None:
        """Divide the budget of these models, the planner's first, between the message, the tools and the rest."""
        settings, inputs = self._config.settings, self._journal.inputs
        self._window = budget.smallest_window(models)
        whole = budget.prompt_chars(settings, self._window)
        self.prompt_set = self._config.prompt_set(next(iter(models), None))
        is_set = "max_tools" in settings.model_fields_set
        self._most = settings.max_tools if is_set else self.prompt_set.max_tools or settings.max_tools
        agent = len(inputs.instructions) + (len(str(inputs.agent.prefs)) if inputs.agent else 0)
        left = max(whole - budget.TEMPLATE_CHARS - agent, whole // 3)
        self.message_chars = left - max(whole // 6, min(LEAST_FREE_CHARS, left // 2))
        self.message_size = min(len(inputs.message), self.message_chars)
        self._free = left - self.message_size
        self._for_tools = min(whole // 2, self._free * 2 // 3)

    async def open(self) -> Mapping[str, Tool]:
        """The callable tools by name. Grants and sources are asked once, at the first call."""
        if self._tools is None:
            self._tools = await self._load()
            self._privacy.vault.spare(self._tools)
        return self._tools

    async def _load(self) -> Mapping[str, Tool]:
        config, inputs = self._config, self._journal.inputs
        if config.registry.is_empty or not config.settings.enabled:
            return {}
        if config.gate is None:
            raise ConfigError(NO_GATE)
        grants: tuple[str, ...] = ()
        with self._reply.degrading("tools_unavailable"):
            grants = await self._effects.grants()
        self._access = access = config.gate.access(
            inputs.user, inputs.agent, grants, config.settings.enabled_tools
        )
        everything, cache = config.registry.snapshot(), self._caches.visible_tools
        known = cache.get(access)
        if known is None or known[0] is not everything:
            meant = self._meant_to_be_guarded(config.gate, everything)
            allowed = {name: everything[name] for name in access.among(everything) if name not in meant}
            switches = [tool for tool in allowed.values() if tool.foreign and tool.foreign.may_be_off]
            known = cache.put(access, (everything, allowed, switches))
        visible: Mapping[str, Tool] = known[1]
        # Grants that were read through `deps` cannot be asked for again in a replay.
        given: dict[str, Any] = {"grants": list(grants)} if self._effects.has_deps else {}
        if off := await self._switched_off(known[2]):
            visible = {name: tool for name, tool in visible.items() if name not in off}
            given["switched_off"] = sorted(off)
        if changed := [
            n for n in sorted(config.registry.changed()) if n in visible and not config.gate.trusts(n)
        ]:
            self._journal.saw_changed(changed)
            given["changed"] = changed
        if self._window != budget.DEFAULT_WINDOW:
            given["window"] = self._window
        if self.prompt_set.templates:
            given["prompt_set"] = self.prompt_set.templates
        if 0 < len(visible) <= self._most:  # the Router is shown these
            given["names"] = list(visible)
        self._recorder.record("tools_callable", count=len(visible), registered=len(everything), **given)
        return visible

    async def _switched_off(self, tools: Sequence[Tool]) -> set[str]:
        """Those of other libraries' tools that hide themselves in this turn, or fail to say."""
        off = {tool.name for tool in tools}
        for tool in tools:
            with self._reply.degrading("tools_unavailable"):
                async with asyncio.timeout(self._effects.timer.for_work()):
                    if await self._effects.is_switched_on(tool):
                        off.remove(tool.name)
        return off

    def _meant_to_be_guarded(self, gate: PermissionGate, tools: Mapping[str, Tool]) -> set[str]:
        """The tools that a misspelt name in `confirm` or `deny` may mean. Nobody may call them until it is mended."""
        unmatched = gate.unmatched(tools)
        for name, near in unmatched.items():
            if self._caches.warned.get((name, *near)) is None:
                self._caches.warned.put((name, *near), True)
                log(logging.WARNING, "guard_matches_no_tool", name=name, withheld_until_corrected=near)
        return {name for near in unmatched.values() for name in near}

    async def get(self, name: str) -> Tool | None:
        """`None` for a tool that is unknown, not permitted, or was disabled since the turn began."""
        tool = (await self.open()).get(name)
        if tool and name not in self._audited:  # planned, but never offered to a model
            self._audited.add(name)
            described = self._describe(tool)
            self._recorder.record("tools_described", tools=[described.audited], traits=[described.traits])
        return tool if tool and name in self._config.registry else None

    def refusal(self, name: str) -> str:
        """Why `get` gives nothing."""
        rule = self._access.refusal(name) if name in self._config.registry else None
        return rule or NO_SUCH_TOOL

    async def permission(self, name: str) -> Permission:
        config = self._config
        if (tool := await self.get(name)) and config.gate:
            return Permission(True, self._access.grant(name), config.gate.confirms(name) or tool.always_asks)
        if not config.settings.enabled:
            return Permission(False, "tools are off, by the setting `enabled`")
        return Permission(False, self.refusal(name))

    async def search(self, query: str, k: int) -> list[Tool]:
        tools = await self.open()
        return await self._effects.search(query, k, tools) if tools else []

    async def size_of_all(self) -> int | None:
        """The characters that all tools take in a prompt; `None` if they are too many, or take over half of it."""
        if len(tools := await self.open()) > self._most:
            return None
        self._size = self._size or sum(self._describe(tool).size for tool in tools.values())
        return self._size if self._size <= self._for_tools else None

    async def room(self, offered: Sequence[Tool] = ()) -> int:
        """The characters of a prompt that are left for the conversation and the results, beside these tools."""
        if (usual := await self.size_of_all()) is None:
            usual = self._for_tools // 2
        size = min(sum(self._describe(tool).size for tool in offered), self._for_tools)
        return self._free - max(usual, size)

    async def best(self, queries: Sequence[str], k: int) -> list[Tool]:
        """`k` tools: those that wait, each query's best, each one's second, and so on; then any, to fill it."""
        tools = await self.open()
        ranked = [await self.search(query, k) for query in dict.fromkeys(queries) if query.strip()]
        waiting = (tools.get(step.tool_id) for step in self._journal.inputs.open_steps)
        candidates = chain(waiting, *zip_longest(*ranked), islice(tools.values(), k))
        return list(dict.fromkeys(tool for tool in candidates if tool))[:k]

    async def choose(self, queries: Sequence[str], k: int | None) -> list[Tool]:
        """The tools for a planner: all, or those that were found or used and the best matches; or the `k` best.

        They are in a fixed order, so that the same tools make the same prefix for the provider's cache.
        """
        journal, tools = self._journal, await self.open()
        if k is None and await self.size_of_all() is not None:
            return sorted(tools.values(), key=lambda tool: tool.name)
        found = [
            name
            for rank in zip_longest(*(f.tools for f in reversed(journal.findings)))
            for name in rank
            if name
        ]
        best = [
            tool.name for tool in await self.best(queries, k if k is not None else min(SLICE, self._most))
        ]
        earlier = (
            result.tool_id for message in reversed(journal.inputs.history) for result in message.results
        )
        used = dict.fromkeys(earlier) if k is None else {}
        by_turns = (name for pair in zip_longest(best, used) for name in pair if name)
        chosen: list[Tool] = []
        room = self._for_tools // (2 if k is None else 1)
        for name in dict.fromkeys([*found, *by_turns]):
            size = self._describe(tools[name]).size if name in tools else None
            if (
                size is not None
                and (size <= room or not chosen)
                and (k is not None or len(chosen) < self._most)
            ):
                chosen.append(tools[name])
                room -= size
        # These come last, so that a round which calls only what it was offered leaves the offer as it was.
        called = (tools.get(step.plan.tool_id) for step in journal.steps if k is None)
        return sorted({*chosen, *filter(None, called)}, key=lambda tool: tool.name)

    async def choose_by(self, queries: Sequence[str]) -> list[Tool]:
        """All tools if they fit, else the matches of these queries, and none that anything else brought up."""
        if await self.size_of_all() is not None:
            return await self.choose((), None)
        ranked = zip_longest(*[await self.search(query, min(SLICE, self._most)) for query in queries])
        return list(dict.fromkeys(tool for rank in ranked for tool in rank if tool))[: self._most]

    async def offer(self, tools: Sequence[Tool]) -> list[ToolSpec]:
        """How a model is shown these tools: only the callable ones, and no more than fit the byte limit."""
        callable_tools = await self.open()
        offered: list[_Described] = []
        room = self._for_tools
        for tool in tools:
            if tool.name in callable_tools and (described := self._describe(tool)).size <= room:
                offered.append(described)
                self._audited.add(tool.name)
                room -= described.size
        self._recorder.record(
            "tools_offered",
            tools=[each.audited for each in offered],
            traits=[each.traits for each in offered],
            left_out=len(tools) - len(offered),
        )
        return [each.spec for each in offered]

    def _describe(self, tool: Tool) -> _Described:
        described: _Described | None = self._caches.tool_specs.get(tool)
        if described is None:
            description = purpose = cut(tool.description, MAX_DESCRIPTION_CHARS)
            if returns := shape(tool.output_schema):
                description = f"{description} Returns: {returns}".lstrip()
            # As text, a schema is redacted in one pass and not key by key.
            parameters = as_json(tool.parameters)
            described = _Described(
                ToolSpec(
                    tool.name, description, tool.parameters, tool.read_only, purpose, tool.output_schema
                ),
                {"name": tool.name, "description": description, "parameters": parameters} | _for_people(tool),
                self._traits(tool),
                len(tool.name) + len(description) + len(parameters) + SPEC_CHARS,
            )
            self._caches.tool_specs.put(tool, described)
        return described

    def _traits(self, tool: Tool) -> str:
        """What the guards go by, in words of our own that need no redaction. An origin may name a host."""
        gate = self._config.gate
        traits = {
            "read_only": tool.read_only,
            "open_world": tool.open_world,
            "verbatim": tool.verbatim,
            "masks": tool.masks,
            "confirm": gate and gate.confirms(tool.name),
            "trust": gate and gate.trusts(tool.name) and not tool.has_marks,
            "unattended": gate and gate.is_unattended(tool.name),
            **{f"untrusted_arg:{name}": True for name in (gate.untrusted_args(tool.name) if gate else ())},
            "listed": self._config.registry.source_of(tool.name) is not None,
            f"origin:{zlib.crc32(ascii(tool.origin).encode()):x}": tool.origin,
        }
        return " ".join(name for name, holds in traits.items() if holds)


def _for_people(tool: Tool) -> dict[str, Any]:
    """What a replay needs to word a request as it was, where the schema does not hold it."""
    labels = {name: label for name in tool.parameters["properties"] if (label := tool.signature_title(name))}
    declared = {} if tool.untrusted is None else {"untrusted": tool.untrusted}
    return {name: value for name, value in (("title", tool.title), ("labels", labels)) if value} | declared
