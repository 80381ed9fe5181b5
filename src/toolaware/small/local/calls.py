"""Tool calls in the format that SmolLM2 was trained on. Code writes the frame and the model the choices."""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

from toolaware._support.json_schema import without_titles
from toolaware.llm.port import ASK_USER, REPLAN, LLMRequest, ToolCall, ToolSpec
from toolaware.small.local.lookups import is_id, position, source
from toolaware.small.local.writer import Loops, Writer, is_writable, json_rule, literal

_OPEN = "<tool_call>"
_MAX_CALLS = 10
_WANTS_TOOLS = 0.25  # the least chance of starting a call that counts as a yes
_MAY_WANT_A_READ = 0.015  # the same once the Router has said yes: a bare follow-up gives the model little
_SURE = 0.5  # the least certainty at which a value that nobody gave counts as worked out
_CERTAIN = 0.9  # the same for an id from a result, and for a day other than those that were named
_CLOCK = re.compile(r"\d\d?:\d\d(?::\d\d)?")
_HOUR = re.compile(r"\d|noon|midday|midnight", re.IGNORECASE)
_DAY = re.compile(r"\d{4}-\d\d-\d\d")

_SYSTEM = """\
You are an expert in composing functions. {instructions}

You have access to the following tools:
<tools>{tools}</tools>

If no tool is needed, answer in plain words. Otherwise the output format is:
<tool_call>[
{{"name": "func_name1", "arguments": {{"argument1": "value1", "argument2": "value2"}}}},
... (more tool calls as required)
]</tool_call>"""


def _real(request: LLMRequest) -> list[ToolSpec]:
    """In the order of their names, so that the same tools make the same prefix whatever their rank."""
    return sorted((t for t in request.tools if t.name not in (ASK_USER, REPLAN)), key=lambda t: t.name)


def describe(request: LLMRequest) -> str:
    """The system prompt of a request with tools. Result shapes are left out: code makes the references."""
    tools = [
        {
            "name": tool.name,
            "description": tool.description if tool.purpose is None else tool.purpose,
            "parameters": without_titles(copy.deepcopy(dict(tool.parameters))),
        }
        for tool in _real(request)
    ]
    return _SYSTEM.format(instructions=request.system, tools=json.dumps(tools, ensure_ascii=False))


class Planner:
    """Writes one list of calls. A guess is left out, and the turn asks the user if the tool needs it."""

    def __init__(self, writer: Writer, request: LLMRequest) -> None:
        self._writer, self._request = writer, request
        self._said = "\n".join([request.system, *(message.content for message in request.messages)])
        self._calls: list[ToolCall] = []

    def plan(self) -> tuple[ToolCall, ...]:
        """The calls; none if the model has no use for a tool."""
        request = self._request
        # This planner asks for another round only to act on what it looked up.
        tools = [tool for tool in _real(request) if tool.name not in request.called]
        if not tools:
            return ()
        if not request.called and (chance := self._writer.chance_of(_OPEN)) < _WANTS_TOOLS:
            is_routed = request.phase == "selector" and chance >= _MAY_WANT_A_READ
            return self._one_read(tools) if is_routed else ()
        while len(self._calls) < _MAX_CALLS:
            tool = self._pick(tools)
            call = self._call(tool)
            if not self._look_up(tool, call, tools):
                # Which item is meant shows once the list is there.
                return (
                    *self._calls,
                    ToolCall(REPLAN, {}),
                )
            if call in self._calls:
                break
            self._calls.append(call)
            self._rewind()
            if _missing(tool, call) or self._writer.odds(', {"name": "', "]</tool_call>") < 0.5:
                break
        return tuple(self._calls)

    def _one_read(self, tools: list[ToolSpec]) -> tuple[ToolCall, ...]:
        """The model's first call, if it is a read that lacks nothing."""
        if not (tool := self._pick(tools)).read_only:
            return ()
        return () if _missing(tool, call := self._call(tool)) else (call,)

    def _look_up(self, tool: ToolSpec, call: ToolCall, tools: list[ToolSpec]) -> bool:
        """Put a read that lists it before a call that lacks an id. False if the call must wait for a new round."""
        missing, request = _missing(tool, call), self._request
        if len(missing) != 1 or not is_id(name := missing[0]):
            return True
        paths = {t.name: source(t.output_schema, name) for t in tools if t.read_only and t is not tool}
        finders = [other for other in tools if paths.get(other.name)]
        index, may_replan = position(request.user_message), any(t.name == REPLAN for t in request.tools)
        if not finders or (index is None and not may_replan):
            return True
        if not any(paths.get(earlier.name) for earlier in self._calls):
            self._calls.append(self._call(self._pick(finders)))
        if index is None or request.called:
            return not may_replan
        number, path = [(n, path) for n, c in enumerate(self._calls, 1) if (path := paths.get(c.name))][-1]
        call.arguments[name] = "{{" + f"s{number}" + path.replace("[]", f"[{index}]") + "}}"
        return True

    def _rewind(self) -> None:
        """Leave the text at the end of the last finished call."""
        calls = [{"name": call.name, "arguments": call.arguments} for call in self._calls]
        self._writer.text = _OPEN + json.dumps(calls, ensure_ascii=False)[:-1]

    def _pick(self, tools: list[ToolSpec]) -> ToolSpec:
        """The model's choice, with the text left where its arguments start."""
        self._rewind()
        comma = ", " if self._calls else ""
        heads = {f'{comma}{{"name": {literal(tool.name)}, "arguments": {{': tool for tool in tools}
        self._writer.text += (head := self._writer.choose(heads))
        return heads[head]

    def _call(self, tool: ToolSpec) -> ToolCall:
        """The arguments are written one at a time, in the model's own order."""
        writer, root, required = self._writer, tool.parameters, tool.parameters.get("required", ())
        left = {name: _alone(schema, root) for name, schema in root.get("properties", {}).items()}
        left = {name: schema for name, schema in left.items() if name in required or is_writable(schema)}
        left |= {name: {} for name in required if name not in left}
        arguments, comma = {}, ""
        while left:
            keys = {f"{comma}{literal(name)}:": name for name in left}
            key = writer.choose([*keys, *["}}"] * left.keys().isdisjoint(required)])
            if key not in keys:
                break
            name, schema, comma = keys[key], left.pop(keys[key]), ", "
            writer.text += key
            schema = _as_described(schema)
            try:
                # What follows is in the grammar too: a number has no end of its own, and '",' is one token.
                text = writer.piece(f'" " ({json_rule(schema, chars=1000, items=50)})', then='("," | "}}")')
            except Loops:
                writer.text += " null"
                continue
            value, _ = json.JSONDecoder().raw_decode(text, 1)
            value = self._as_named(value)
            writer.text += " " + json.dumps(value, ensure_ascii=False)
            if not self._is_guess(name, value, schema):
                arguments[name] = value
        return ToolCall(tool.name, arguments)

    def _as_named(self, value: Any) -> Any:
        """A day that the model is unsure of gives way to its choice among those in the last message."""
        days = sorted(set(_DAY.findall(self._request.messages[-1].content)))
        if not days or value in days or not _DAY.fullmatch(str(value)) or self._writer.certainty >= _CERTAIN:
            return value
        if re.search(rf"(?<![\d:])0?{int(value[8:])}(?![\d:])", _DAY.sub("", self._request.user_message)):
            return value  # the user gave its number
        return json.loads(self._writer.choose(f' "{day}",' for day in days)[:-1])

    def _is_guess(self, name: str, value: Any, schema: Mapping[str, Any]) -> bool:
        """Whether the model is unsure of a value that nobody gave. An id can be copied, but never worked out."""
        if isinstance(value, bool | list | dict | None) or "enum" in schema:
            return False
        asked = self._request.user_message  # a cross-check has none
        if asked and _CLOCK.fullmatch(str(value)) and not _HOUR.search(asked):
            return True  # for want of another, it copies the present time, and is sure of it
        copied = re.compile(rf"(?<!\w){re.escape(str(value))}(?!\w)", re.IGNORECASE).search
        if is_id(name):  # a result lists several, and to pick the wrong one is worse than to ask
            is_known = copied(self._said) and self._writer.certainty >= _CERTAIN
            return not (is_known or copied(asked))
        return not copied(self._said) and self._writer.certainty < _SURE


def _missing(tool: ToolSpec, call: ToolCall) -> list[str]:
    return [name for name in tool.parameters.get("required", ()) if name not in call.arguments]


def _as_described(schema: dict[str, Any]) -> dict[str, Any]:
    """Hold a time of day to the form that its description gives. Left free, "16" drifts into a Unix time."""
    text = str(schema.get("description", "")).lower()
    is_open = schema.get("type") == "string" and not schema.keys() & {"enum", "const", "format", "pattern"}
    if is_open and text.count("hh:mm") == 1 and not re.search(r"yy|:ss|zone|\b(?:date|or|[ap]m)\b", text):
        return schema | {"pattern": "^[0-9]{2}:[0-5][0-9]$"}
    return schema


def _alone(schema: Any, root: Mapping[str, Any]) -> dict[str, Any]:
    """One argument's schema, with whatever it refers to in the tool's."""
    if '"$ref": "#' not in json.dumps(schema):
        return dict(schema) if isinstance(schema, Mapping) else {}
    text = json.dumps({**schema, "$defs": {"root": root}})
    moved: dict[str, Any] = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    moved["$defs"]["root"].pop("$id", None)  # it would make "#" mean the tool's schema again
    return moved
