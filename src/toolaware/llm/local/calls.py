"""Tool calls in the format that SmolLM2 was trained on. Code writes the frame and the model the choices."""

import json
import re
from collections.abc import Mapping
from typing import Any

from toolaware.llm.local.arguments import Arguments
from toolaware.llm.local.evidence import is_identifier, paths, position, words
from toolaware.llm.local.writer import Writer, literal
from toolaware.llm.port import ASK_USER, REPLAN, LLMRequest, ToolCall, ToolSpec

_OPEN = "<tool_call>"
_MAX_CALLS = 10
_WANTS_TOOLS = 0.25  # the least chance of starting a call that counts as a yes
_FOLLOWS_UP = 0.05  # the same for "and Tuesday?", which the Router has read in its conversation
_GOES_ON = 0.75  # the same for one more call; the model is near certain of those that are wanted

_SYSTEM = """\
You are an expert in composing functions. {instructions}

You have access to the following tools:
<tools>{tools}</tools>

If no tool is needed, answer in plain words. Otherwise the output format is:
<tool_call>[
{{"name": "func_name1", "arguments": {{"argument1": "value1", "argument2": "value2"}}}},
... (more tool calls as required)
]</tool_call>"""


def _real(request: LLMRequest) -> dict[str, ToolSpec]:
    """In the order of their names, so that the same tools make the same prefix whatever their rank."""
    tools = sorted(request.tools, key=lambda tool: tool.name)
    return {tool.name: tool for tool in tools if tool.name not in (ASK_USER, REPLAN)}


def _lean(schema: Any) -> Any:
    """Without the titles that pydantic adds: they cost tokens and say nothing new."""
    if not isinstance(schema, Mapping):
        return [_lean(item) for item in schema] if isinstance(schema, list) else schema
    return {
        key: _lean(value) for key, value in schema.items() if key != "title" or not isinstance(value, str)
    }


def describe(request: LLMRequest) -> str:
    """The system prompt of a request with tools. Result shapes are left out: code makes the references."""
    tools = [
        {
            "name": tool.name,
            "description": re.sub(r"\s*Returns: [\[{].*", "", tool.description),
            "parameters": _lean(tool.parameters),
        }
        for tool in _real(request).values()
    ]
    return _SYSTEM.format(instructions=request.system, tools=json.dumps(tools, ensure_ascii=False))


def _sources(tool: ToolSpec, arg: str) -> list[str]:
    """Paths in a tool's result whose field is named like the argument: `id` or `eventId` for `event_id`."""
    wanted = words(arg)
    named = ((path, words(path.rpartition(".")[2])) for path in paths(tool.description))
    return [path for path, field in named if field and wanted[-len(field) :] == field]


class Planner:
    """Writes one list of calls. A value with no evidence for it is looked up, asked for or left out."""

    def __init__(self, writer: Writer, request: LLMRequest) -> None:
        self._writer, self._tools = writer, _real(request)
        self._offered = {tool.name for tool in request.tools}
        self._said = "\n\n".join(message.content for message in request.messages)
        # The last message is what the user wants now, less any results that stand in it.
        self._request = re.sub(r"(?m)^(?:s\d+|Earlier result) .*", "", request.messages[-1].content)
        self._position = position(self._request)
        # A later round lists the finished steps, as in 's1 orders.find {...} -> ...'.
        self._done = re.findall(r"^s\d+ (\S+) \{.* -> ", request.messages[-1].content, re.MULTILINE)
        self._steps: list[ToolCall] = []
        self._after: list[ToolCall] = []  # questions or a replan: either ends the plan

    def _wants_tools(self) -> bool:
        least = _FOLLOWS_UP if "\nConversation so far:\n" in self._said else _WANTS_TOOLS
        return bool(self._tools and (self._done or self._writer.chance_of(_OPEN) >= least))

    def plan(self) -> tuple[ToolCall, ...]:
        """The calls; none if the model has no use for a tool."""
        if not self._wants_tools():
            return ()
        while len(self._steps) < _MAX_CALLS and not self._after:
            # This planner asks for another round only to act on what it looked up.
            names = [name for name in self._tools if name not in self._done]
            tool = self._pick(names, may_end=bool(self._steps or not self._done or not names))
            if tool is None or not self._call(tool):
                break
        return (*self._steps, *self._after)

    def _rewind(self) -> None:
        """Leave the text at the end of the last finished call."""
        calls = [{"name": step.name, "arguments": step.arguments} for step in self._steps]
        self._writer.text = _OPEN + json.dumps(calls, ensure_ascii=False)[:-1]

    def _head(self, name: str) -> str:
        return f'{", " if self._steps else ""}{{"name": {literal(name)}, "arguments": {{'

    def _pick(self, names: list[str], may_end: bool = False) -> ToolSpec | None:
        self._rewind()
        more = ', {"name": "' if self._steps else '{"name": "'
        if may_end and (not names or self._writer.odds(more, "]</tool_call>") < _GOES_ON):
            return None
        heads = {self._head(name): self._tools[name] for name in names}
        return heads[self._writer.choose(heads)]

    def _call(self, tool: ToolSpec, may_look_up: bool = True) -> bool:
        """Add a call of `tool`, or what has to come before it. False if nothing new was added."""
        arguments, missing = self._arguments(tool)
        if not missing:
            if (call := ToolCall(tool.name, arguments)) in self._steps:
                return False
            self._steps.append(call)
            return True
        finders = [
            other.name
            for other in self._tools.values()
            if other is not tool
            and other.name not in self._done
            and any("[]" in path for arg in missing for path in _sources(other, arg))
        ]
        if may_look_up and finders and all(map(is_identifier, missing)):
            if not any(step.name in finders for step in self._steps):
                finder = self._pick(finders)
                assert finder is not None
                if not self._call(finder, may_look_up=False) or self._after:
                    return False
                if self._position is not None:
                    return self._call(tool, may_look_up=False)
            if REPLAN in self._offered:  # which item is meant shows only once the list is there
                self._after.append(ToolCall(REPLAN, {}))
                return True
        for arg in [arg for arg in missing if not (finders and is_identifier(arg))] or missing:
            question = f"Which {' '.join(words(arg))} should I use?"
            if is_identifier(arg) and (finders or self._done):  # people know things by name, not by id
                question = "Which one do you mean?"
            self._after.append(ToolCall(ASK_USER, {"tool_id": tool.name, "arg": arg, "question": question}))
        return True

    def _arguments(self, tool: ToolSpec) -> tuple[dict[str, Any], list[str]]:
        """The supported arguments, and the names of the required ones that are not."""
        self._rewind()
        self._writer.text += self._head(tool.name)
        arguments = Arguments(self._writer, self._said, self._request, bool(self._done), self._references)
        return arguments.write(tool.parameters)

    def _references(self, arg: str) -> list[str]:
        """Each reference to an earlier step's result that could fill this argument."""
        return [
            "{{" + f"s{n}" + path.replace("[]", f"[{self._position}]") + "}}"
            for n, step in enumerate(self._steps, len(self._done) + 1)
            for path in _sources(self._tools[step.name], arg)
            if "[]" not in path or (self._position is not None and is_identifier(arg))
        ]
