"""Tool calls as JSON that the server holds to a schema, for a model with no tool calling or a poor one.

The server's grammar leaves only offered tools, their own arguments and well-formed values to choose from.
"""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from toolaware._support import exact_json
from toolaware._support.json_schema import Json
from toolaware.llm.drafts import MALFORMED
from toolaware.llm.port import ASK_USER, REPLAN, LLMReply, LLMRequest, PromptMessage, ToolCall, ToolSpec
from toolaware.llm.schemas import tool_schema

MAX_CALLS = 20  # a small model may otherwise repeat itself up to the token limit

_NO_TOOL = "no tool fits"
_WITH_CALLS = ("live data", "action", "calculation")
_WITHOUT_CALLS = ("small talk", "general knowledge", "advice or writing", "already answered", _NO_TOOL)
_ANY = {"type": ["string", "number", "boolean", "null", "array", "object"]}  # to llama.cpp, {} is an object
_NULL = {"type": "null"}
_REFERENCE = {"type": "string", "pattern": r'^[{][{][^"\\]+[}][}]$'}

_PLAN = """\
{system}

Answer in JSON. First say what the last message needs, then list the tool calls, if it needs any. Write null for \
an argument that the user has not given. The first messages are examples, with other tools.

These are your tools:
{tools}"""
_REPLY = "{system}\n\nNo {further}tool is called for this message. Reply to the user."


class Grammar(dict[str, Any]):
    """A schema that is sent as it is: not made strict, and not repeated in the prompt."""


def _example(message: str, need: str, *calls: tuple[str, Json]) -> tuple[PromptMessage, PromptMessage]:
    answer = {"need": need, "tool_calls": [{"name": name, "arguments": given} for name, given in calls]}
    return PromptMessage("user", message), PromptMessage("assistant", json.dumps(answer))


def _payments(message: str, phrase: str, first: str, last: str) -> tuple[PromptMessage, PromptMessage]:
    call = "bank.listPayments", {"first": first, "last": last}
    return _example(f"{message}\n({phrase} is from {first} to {last})", "live data", call)


# They follow the tools: a small model copies best from what stands nearest.
_EXAMPLES = (
    *_example("Good evening!", "small talk"),
    *_example("Refund my latest order", "action", ("shop.listOrders", {}), (REPLAN, {})),
    *_payments("Did I spend much on Thursday?", "Thursday", "2026-06-04", "2026-06-04"),
    *_example("What is the capital of Peru?", "general knowledge"),
    *_example(
        "Reserve a table at Sakura on Saturday at 7 pm\n(Saturday is from 2026-06-13 to 2026-06-13)\n(7 pm is 19:00)",
        "action",
        ("tables.reserve", {"place": "Sakura", "date": "2026-06-13", "time": "19:00"}),
    ),
    *_example("How can I write better emails?", "advice or writing"),
    *_example(
        "Reserve a table at Luigi's",
        "action",
        ("tables.reserve", {"place": "Luigi's", "date": None, "time": None}),
    ),
    *_payments("Show me last month's payments.", "last month", "2026-05-01", "2026-05-31"),
    *_payments("And 17 May?", "17 May", "2026-05-17", "2026-05-17"),
    *_example(
        "Get me a taxi to the airport.",
        "action",
        ("taxi.order", {"to": "airport", "date": None, "time": None}),
    ),
    *_example("OK, thank you", "small talk"),
)


async def answer(
    request: LLMRequest, generate: Callable[[LLMRequest], AsyncGenerator[str | LLMReply, None]]
) -> AsyncGenerator[str | LLMReply, None]:
    """One call for the plan, and where that is empty and text would be the reply, one more for the text."""
    [reply] = [item async for item in generate(_planning(request)) if isinstance(item, LLMReply)]
    need, calls = _read(reply.text) if reply.finish == "stop" else (None, ())
    if calls or reply.finish != "stop":
        yield replace(reply, text="", tool_calls=tuple(_as_given(call, request) for call in calls))
    elif not request.may_reply:
        yield replace(reply, text='{"no_tool": true}' if need == _NO_TOOL else "[]")
    else:
        system = _REPLY.format(system=request.system, further="further " if request.called else "")
        replying = replace(request, system=system, tools=(), may_reply=False)
        async with aclosing(generate(replying)) as items:
            async for item in items:
                yield item if isinstance(item, str) else _with_usage_of(reply, item)


def _planning(request: LLMRequest) -> LLMRequest:
    # A null does the work of `ask_user`: the turn asks for each required argument that a call lacks.
    tools = [tool for tool in request.tools if tool.name != ASK_USER] or list(request.tools)
    (_, first), *rest = request.messages
    calls = {
        "type": "array",
        "items": {"anyOf": [call for tool in tools for call in _calls(tool)]},
        "minItems": 1,
        "maxItems": MAX_CALLS,
    }
    branches = [
        _object({"need": {"enum": list(_WITH_CALLS)}, "tool_calls": calls}),
        _object({"need": {"enum": list(_WITHOUT_CALLS)}, "tool_calls": {"const": []}}),
    ]
    return replace(
        request,
        system=_PLAN.format(system=request.system, tools="\n".join(map(_described, tools))).lstrip(),
        messages=(*_EXAMPLES, PromptMessage("user", f"The examples end here.\n\n{first}"), *rest),
        attached_to=tuple(place + len(_EXAMPLES) for place in request.attached_to),
        schema=Grammar(anyOf=branches),
        tools=(),
        stream=False,
        may_reply=False,
    )


def _described(tool: ToolSpec) -> str:
    """Only a read's result is described, since that is what references draw on."""
    about = tool.description if tool.read_only else tool.purpose or tool.description
    return f"- {tool.name}: {about}\n  Arguments: {json.dumps(tool.parameters, ensure_ascii=False, default=dict)}"


def _object(properties: Json) -> Json:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _calls(tool: ToolSpec) -> list[Json]:
    """The shapes that a call of this tool may have."""
    schema, _ = tool_schema(tool.parameters, plain_keys=False)
    arguments = _held(schema, dict(schema.get("$defs", {})))
    if properties := arguments.get("properties"):
        shapes = [
            arguments | {"properties": each} for each in _values(properties, arguments["required"], tool)
        ]
    else:
        shapes = [arguments if schema.get("additionalProperties") else _object({})]
    return [_object({"name": {"const": tool.name}, "arguments": shape}) for shape in shapes]


def _values(properties: Json, required: list[str], tool: ToolSpec) -> list[Json]:
    """What may stand for each argument. Without a null, the model would have to invent what nobody said.

    A read's two required dates are given together or not at all: asked about one day, a model leaves out the end.
    """
    free = {name: {"anyOf": [part, _REFERENCE, _NULL]} for name, part in properties.items()}
    days = [name for name in required if properties[name].get("format") == "date"]
    if not tool.read_only or len(days) != 2:
        return [free]
    given = {name: {"anyOf": [properties[name], _REFERENCE]} for name in days}
    return [free | given, free | dict.fromkeys(days, _NULL)]


def _held(part: Json, defs: Json) -> Json:
    """The rules of `part` that every server's grammar can state. It allows all that `part` does.

    A definition is written out once and then taken from `defs`, so that the result stays small.
    """
    if "$ref" in part:
        return _held(defs.pop(part["$ref"].removeprefix("#/$defs/"), {}), defs)
    if "const" in part or "enum" in part:
        return {"enum": [part["const"]] if "const" in part else part["enum"]}
    if "type" not in part:
        branches = part.get("anyOf") or part.get("oneOf")
        return {"anyOf": [_held(branch, defs) for branch in branches]} if branches else _ANY
    if isinstance(part["type"], list):
        return {"anyOf": [_held(part | {"type": kind}, defs) for kind in part["type"]]}
    held = {"type": part["type"]}
    match part:
        # Not a time: its grammar demands an offset, which the model would then make up.
        case {"type": "string", "format": "date"}:
            held["format"] = "date"
        case {"type": "array", "items": items} if "prefixItems" not in part:
            held["items"] = _held(items, defs)
        case {"type": "object", "properties": dict(properties)} if properties:
            held["properties"] = {name: _held(child, defs) for name, child in properties.items()}
            held["required"] = [name for name in part.get("required", ()) if name in properties]
            is_open = part.keys() & {"patternProperties", "allOf", "anyOf", "oneOf"}
            held["additionalProperties"] = (
                bool(is_open) or part.get("additionalProperties", False) is not False
            )
    return held


def _read(text: str) -> tuple[Any, tuple[ToolCall, ...]]:
    """What the message needs, and the calls. A server may have ignored the schema: the turn repairs that."""
    rest = text if text.lstrip().startswith("{") else text.rpartition("</think>")[2]
    try:
        value = exact_json.loads(rest[rest.find("{") : rest.rfind("}") + 1], repair=True)
        return value.get("need"), tuple(
            ToolCall(str(c["name"]), c.get("arguments")) for c in value["tool_calls"]
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None, (ToolCall(MALFORMED, text),)


def _as_given(call: ToolCall, request: LLMRequest) -> ToolCall:
    """The model was told that null means "not given", so an optional one must not clear a field."""
    tool = next((tool for tool in request.tools if tool.name == call.name), None)
    if tool is None or not isinstance(call.arguments, dict):
        return call
    required = tool.parameters.get("required", ())
    given = {name: value for name, value in call.arguments.items() if value is not None or name in required}
    return replace(call, arguments=given)


def _with_usage_of(first: LLMReply, second: LLMReply) -> LLMReply:
    unknown = first.cost_usd is None or second.cost_usd is None
    return replace(
        second,
        input_tokens=first.input_tokens + second.input_tokens,
        output_tokens=first.output_tokens + second.output_tokens,
        cached_tokens=first.cached_tokens + second.cached_tokens,
        cache_write_tokens=first.cache_write_tokens + second.cache_write_tokens,
        reasoning_tokens=first.reasoning_tokens + second.reasoning_tokens,
        cost_usd=None if unknown else (first.cost_usd or 0) + (second.cost_usd or 0),
    )
