"""`tools`: what a pipeline offers, and to whom."""

import difflib
from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

from toolaware import ConfigError, Tool, ToolAwarePipeline, User
from toolaware.cli import options, terminal
from toolaware.cli.loading import opened, required
from toolaware.cli.running import NO, wait
from toolaware.guards import PermissionGate


def list_tools(
    target: options.Pipeline = None,
    user: options.UserId = None,
    roles: options.Roles = None,
    agent: options.AgentId = None,
    as_json: options.Json = False,
) -> None:
    """List all tools, or those that a user may call.

    With --json, "untrusted" is a list of fields, true for all of the output, or false for none.
    """
    with opened(required(target)) as pipeline:
        _print(_visible(pipeline, user, roles, agent), _gate(pipeline), as_json)


def search(
    query: Annotated[str, Argument(help="What the tool should do.")],
    target: options.Pipeline = None,
    user: options.UserId = None,
    roles: options.Roles = None,
    agent: options.AgentId = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="The most tools to list.")] = 5,
    as_json: options.Json = False,
) -> int:
    """Search the tools as a turn does, best first."""
    with opened(required(target)) as pipeline:
        among = {tool.name for tool in _visible(pipeline, user, roles, agent)}
        found = wait(pipeline.registry.search(query, limit, among=among))
    _print(found, _gate(pipeline), as_json)
    return 0 if found else NO


def why(
    name: Annotated[str, Argument(metavar="TOOL", help="The tool's whole name.")],
    target: options.Pipeline = None,
    user: options.UserId = None,
    roles: options.Roles = None,
    agent: options.AgentId = None,
    as_json: options.Json = False,
) -> int:
    """Say why a user may or may not call a tool.

    Exits with 1 if they may not. The gate's check needs arguments, so it is not asked.
    """
    with opened(required(target)) as pipeline:
        verdict = wait(pipeline.permission(name, User(user or "", roles or ()), agent=agent))
        names = pipeline.registry.snapshot()
    tool = names.get(name)
    if as_json:
        trust = {"untrusted": _untrusted(tool, _gate(pipeline))} if tool else {}
        terminal.emit({"tool": name, **verdict._asdict(), **trust})
    else:
        who = user or "An anonymous user"
        terminal.say(f"{who} may {'call' if verdict.allowed else 'not call'} {name}: {verdict.reason}.")
        if verdict.confirm:
            terminal.say("Each call pauses for approval, since it matches confirm.")
        if tool:
            terminal.say(f"Its output is {_trust(tool, _gate(pipeline))}.")
        elif close := difflib.get_close_matches(name, names, n=1):
            terminal.say(f"Did you mean {close[0]}?")
    return 0 if verdict.allowed else NO


def _visible(
    pipeline: ToolAwarePipeline, user: str | None, roles: list[str] | None, agent: str | None
) -> list[Tool]:
    if agent and pipeline.agents and agent not in pipeline.agents:
        raise ConfigError(f"There is no agent {agent!r}. Use one of: {', '.join(pipeline.agents)}.")
    if user is not None or roles or agent:
        return wait(pipeline.tools_for(User(user or "", roles or ()), agent=agent))
    wait(pipeline.registry.refresh())
    return list(pipeline.registry)


def _gate(pipeline: ToolAwarePipeline) -> PermissionGate | None:
    gate: PermissionGate | None = pipeline.keywords.get("permissions")
    return gate


def _untrusted(tool: Tool, gate: PermissionGate | None) -> list[str] | bool:
    """The fields that outsiders write, or whether the whole output is untrusted. A declaration overrules `trust`."""
    if tool.untrusted is None:
        return not (gate and gate.trusts(tool.name))
    return list(tool.untrusted) if tool.untrusted and not tool.verbatim else bool(tool.untrusted)


def _trust(tool: Tool, gate: PermissionGate | None) -> str:
    untrusted = _untrusted(tool, gate)
    if isinstance(untrusted, list):
        return f"trusted, except {', '.join(untrusted)}"
    if untrusted:
        return (
            "untrusted, since it is verbatim" if tool.untrusted else "untrusted, since no fields are declared"
        )
    return "trusted, by the gate's trust" if tool.untrusted is None else "trusted, by untrusted=[]"


def _print(tools: Sequence[Tool], gate: PermissionGate | None, as_json: bool) -> None:
    if as_json:
        fields = ("name", "description", "read_only", "open_world", "parameters")
        terminal.emit(
            [
                {name: getattr(tool, name) for name in fields} | {"untrusted": _untrusted(tool, gate)}
                for tool in tools
            ]
        )
        return
    for tool in tools:
        arguments = ", ".join(tool.parameters.get("properties", ()))
        terminal.say(terminal.short(f"{tool.name}({arguments})", 400), "bold")
        terminal.say(
            f"  {'read ' if tool.read_only else 'write'}  {terminal.short(tool.description, 71)}".rstrip()
        )
        terminal.say(f"         Its output is {_trust(tool, gate)}.", "dim")
    if not tools:
        terminal.note("No tool matches.", "dim")
