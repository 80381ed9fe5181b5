"""Tool calls in the format that SmolLM2 was trained on. Code writes the frame and the model the choices."""

import copy
import json
import re
from typing import Any

from toolaware._support.json_schema import without_titles
from toolaware.llm.local.arguments import Arguments, Draft
from toolaware.llm.local.evidence import coverage, is_identifier, overlaps, paths, position, words
from toolaware.llm.local.writer import Writer, literal
from toolaware.llm.port import ASK_USER, REPLAN, LLMRequest, ToolCall, ToolSpec

_OPEN = "<tool_call>"
_MAX_CALLS = 10
_WANTS_TOOLS = 0.25  # the least chance of starting a call that counts as a yes
_MAY_WANT_TOOLS = 0.015  # the same for a maybe, which the call itself then has to bear out
_GOES_ON = 0.92  # the same for one more call; the model is near certain of those that are wanted
_RUNNER_UP = 0.02  # the least odds of a second choice of tool against the first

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


def describe(request: LLMRequest) -> str:
    """The system prompt of a request with tools. Result shapes are left out: code makes the references."""
    tools = [
        {
            "name": tool.name,
            "description": re.sub(r"\s*Returns: [\[{].*", "", tool.description),
            "parameters": without_titles(copy.deepcopy(dict(tool.parameters))),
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
        self._routed, self._may_reply = request.phase == "selector", request.may_reply
        self._said = "\n\n".join(message.content for message in request.messages)
        # The last message is what the user wants now, less any results that stand in it.
        self._request = re.sub(r"(?m)^(?:s\d+|Earlier result) .*", "", request.messages[-1].content)
        self._position = position(self._request)
        # A later round lists the finished steps, as in 's1 orders.find {...} -> ...'.
        self._done = re.findall(r"^s\d+ (\S+) \{.* -> ", request.messages[-1].content, re.MULTILINE)
        self._steps: list[ToolCall] = []
        self._drafts: dict[tuple[int, str], Draft] = {}
        self._after: list[ToolCall] = []  # questions or a replan: either ends the plan

    def plan(self) -> tuple[ToolCall, ...]:
        """The calls; none if the model has no use for a tool."""
        if not self._tools:
            return ()
        chance = 1.0 if self._done and not self._may_reply else self._writer.chance_of(_OPEN)
        if chance < _MAY_WANT_TOOLS or (chance < _WANTS_TOOLS and not self._is_borne_out()):
            return ()
        while len(self._steps) < _MAX_CALLS and not self._after:
            # This planner asks for another round only to act on what it looked up.
            names = [name for name in self._tools if name not in self._done]
            tool = self._pick(names, may_end=bool(self._steps or not self._done))
            if tool is None or not self._call(tool):
                break
        return (*self._steps, *self._after)

    def _is_borne_out(self) -> bool:
        """Whether the first call is made of the user's words. A write also needs a Router that said yes."""
        tool = self._pick(list(self._tools))
        if tool is None or not (tool.read_only or self._routed):
            return False
        draft = self._draft(tool)
        return not draft.doubtful and overlaps(draft.arguments, self._request)

    def _rewind(self) -> None:
        """Leave the text at the end of the last finished call."""
        calls = [{"name": step.name, "arguments": step.arguments} for step in self._steps]
        self._writer.text = _OPEN + json.dumps(calls, ensure_ascii=False)[:-1]

    def _head(self, name: str) -> str:
        return f'{", " if self._steps else ""}{{"name": {literal(name)}, "arguments": {{'

    def _pick(self, names: list[str], may_end: bool = False) -> ToolSpec | None:
        self._rewind()
        more = ', {"name": "' if self._steps else '{"name": "'
        if not names or (may_end and self._writer.odds(more, "]</tool_call>") < _GOES_ON):
            return None
        heads = {self._head(name): self._tools[name] for name in names}
        return heads[self._writer.choose(heads, wary=True)]

    def _call(self, tool: ToolSpec, may_look_up: bool = True) -> bool:
        """Add a call of `tool`, or what has to come before it. False if nothing new was added."""
        arguments, missing, doubtful = self._draft(tool)
        finders = [
            other.name
            for other in self._tools.values()
            if other is not tool
            and other.name not in self._done
            and any("[]" in path for arg in missing for path in _sources(other, arg))
        ]
        if doubtful and may_look_up and not finders and (instead := self._instead(tool, arguments)):
            return self._add(instead)
        if not missing:
            return self._add(ToolCall(tool.name, arguments))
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

    def _add(self, call: ToolCall) -> bool:
        """False if an earlier call already asks for all of it."""
        for step in self._steps:
            if step.name == call.name and step.arguments | call.arguments == step.arguments:
                return False
        self._steps.append(call)
        return True

    def _instead(self, tool: ToolSpec, arguments: dict[str, Any]) -> ToolCall | None:
        """The model's next choice among reads, if that guesses no value and fits the request better."""
        self._rewind()
        reads = (name for name, other in self._tools.items() if other.read_only and other is not tool)
        others = (name for name in reads if name not in self._done)
        odds = {name: self._writer.odds(self._head(name), self._head(tool.name)) for name in others}
        if max(odds.values(), default=0) < _RUNNER_UP:
            return None
        other = self._tools[max(odds, key=odds.__getitem__)]
        draft, to_beat = self._draft(other), coverage(tool.name, arguments, self._request)
        if draft.doubtful or coverage(other.name, draft.arguments, self._request) <= to_beat:
            return None
        return ToolCall(other.name, draft.arguments)

    def _draft(self, tool: ToolSpec) -> Draft:
        """The arguments for a next call of `tool`, written once."""
        if (key := (len(self._steps), tool.name)) not in self._drafts:
            self._rewind()
            self._writer.text += self._head(tool.name)
            arguments = Arguments(self._writer, self._said, self._request, bool(self._done), self._references)
            self._drafts[key] = arguments.write(tool.parameters)
        return self._drafts[key]

    def _references(self, arg: str) -> list[str]:
        """Each reference to an earlier step's result that could fill this argument."""
        return [
            "{{" + f"s{n}" + path.replace("[]", f"[{self._position}]") + "}}"
            for n, step in enumerate(self._steps, len(self._done) + 1)
            for path in _sources(self._tools[step.name], arg)
            if "[]" not in path or (self._position is not None and is_identifier(arg))
        ]
