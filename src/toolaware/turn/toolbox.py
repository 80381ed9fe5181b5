"""The tools that this user may call in this turn. Nothing else is ever searched, shown or run."""

import asyncio
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from toolaware._support.json_values import as_json, cut
from toolaware.errors import LOUD, ConfigError
from toolaware.guards.permission_gate import Access, Permission
from toolaware.llm.port import ToolSpec
from toolaware.tools.schema import Problem
from toolaware.tools.shape import shape
from toolaware.tools.tool import Tool
from toolaware.turn.state import TurnState

MAX_DESCRIPTION_CHARS = 1_500
MAX_OFFERED_CHARS = 80_000
LISTING_SHARE = 1 / 3  # of a turn's working time, so that a source that hangs costs only its own tools

NO_GATE = "Tools were registered but nothing may call them. Pass permissions=PermissionGate(allow=[...])."


class Toolbox:
    def __init__(self, state: TurnState) -> None:
        self._state = state
        self._tools: Mapping[str, Tool] | None = None
        self._described: set[str] = set()
        self.access = Access()

    async def open(self) -> Mapping[str, Tool]:
        """The callable tools by name. Grants and sources are asked once, at the first call."""
        if self._tools is None:
            self._tools = await self._load()
            self._state.vault.spare(self._tools)
        return self._tools

    async def _load(self) -> Mapping[str, Tool]:
        state, runtime = self._state, self._state.runtime
        gate, user, agent = runtime.gate, state.inputs.user, state.inputs.agent
        if runtime.registry.is_empty or not runtime.settings.enabled:
            return {}
        if gate is None:
            raise ConfigError(NO_GATE)
        grants: tuple[str, ...] = ()
        seconds = state.work_deadline - state.started
        try:
            async with asyncio.timeout(seconds):
                await runtime.registry.refresh(seconds * LISTING_SHARE)
                grants = await gate.grants_for(user, agent, state.deps)
        except LOUD:
            raise
        except Exception as error:
            state.fault("tools_unavailable", "Some of your tools could not be looked up.", error)
        self.access = gate.access(user, agent, grants, runtime.settings.enabled_tools)
        everything = runtime.registry.snapshot()
        known = runtime.visible_tools.get(self.access)
        if known is None or known[0] is not everything:
            visible = {name: everything[name] for name in self.access.among(everything)}
            known = runtime.visible_tools.put(self.access, (everything, visible))
        # Grants that were read through `deps` cannot be asked for again in a replay.
        given: dict[str, Any] = {} if state.deps is None else {"grants": list(grants)}
        state.record("tools_callable", count=len(known[1]), registered=len(everything), **given)
        return known[1]  # type: ignore[no-any-return]

    async def get(self, name: str) -> Tool | None:
        """`None` for a tool that is unknown, not permitted, or was disabled since the turn began."""
        tool = (await self.open()).get(name)
        if tool and name not in self._described:  # planned, but never offered to a model
            self._described.add(name)
            _, record, traits, _ = self._entry(tool)
            self._state.record("tools_described", tools=[record], traits=[traits])
        return tool if tool and name in self._state.runtime.registry else None

    def problems(self, tool: Tool, args: dict[str, Any]) -> list[Problem]:
        return tool.problems(args)

    async def permission(self, name: str) -> Permission:
        state, tool = self._state, await self.get(name)
        if tool and state.runtime.gate:
            return Permission(True, self.access.grant(name), state.runtime.gate.confirms(name))
        if not state.runtime.settings.enabled:
            return Permission(False, "tools are off, by the setting `enabled`")
        refusal = self.access.refusal(name) if name in state.runtime.registry else None
        return Permission(False, refusal or "no such tool is enabled")

    async def search(self, query: str, k: int) -> list[Tool]:
        tools = await self.open()
        return await self._state.runtime.registry.search(query, k, among=tools) if tools else []

    async def offer(self, tools: Sequence[Tool]) -> list[ToolSpec]:
        """How a model is shown these tools: only the callable ones, and no more than fit the byte limit."""
        callable_tools = await self.open()
        specs, records, all_traits, size = [], [], [], 0
        for tool in tools:
            if tool.name in callable_tools:
                spec, record, traits, weight = self._entry(tool)
                if size + weight <= MAX_OFFERED_CHARS:
                    specs.append(spec)
                    records.append(record)
                    all_traits.append(traits)
                    self._described.add(tool.name)
                    size += weight
        self._state.record(
            "tools_offered", tools=records, traits=all_traits, left_out=len(tools) - len(specs)
        )
        return specs

    def _entry(self, tool: Tool) -> tuple[ToolSpec, dict[str, Any], str, int]:
        """The tool for a model, for the audit, its traits, and its size."""
        runtime = self._state.runtime
        if entry := runtime.tool_specs.get(tool):
            return entry  # type: ignore[no-any-return]
        description = cut(tool.description, MAX_DESCRIPTION_CHARS)
        if returns := shape(tool.output_schema):
            description = f"{description} Returns: {returns}".lstrip()
        # As text, a schema is redacted in one pass and not key by key.
        parameters = as_json(tool.parameters)
        record = {"name": tool.name, "description": description, "parameters": parameters}
        spec = ToolSpec(tool.name, description, tool.parameters, tool.read_only)
        weight = len(description) + len(parameters)
        runtime.tool_specs.put(tool, entry := (spec, record, self._traits(tool), weight))
        return entry

    def _traits(self, tool: Tool) -> str:
        """What the guards go by, in words of our own that need no redaction. An origin may name a host."""
        runtime = self._state.runtime
        traits = {
            "read_only": tool.read_only,
            "open_world": tool.open_world,
            "verbatim": tool.verbatim,
            "masks": tool.masks,
            "confirm": runtime.gate and runtime.gate.confirms(tool.name),
            "trust": runtime.gate and runtime.gate.trusts(tool.name),
            "listed": any(tool.name in listing.names for listing in runtime.registry._listings()),
            f"origin:{zlib.crc32(ascii(tool.origin).encode()):x}": tool.origin,
        }
        return " ".join(name for name, holds in traits.items() if holds)
