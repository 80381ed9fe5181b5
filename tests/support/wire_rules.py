"""What the providers are known to refuse, written from their documentation, error messages and SDK types."""

import json
import re
from functools import cache

from jsonschema import Draft202012Validator

from toolaware._support.json_schema import subschemas

ANTHROPIC_LACKS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "maxItems"}
ANTHROPIC_LACKS |= {"minLength", "maxLength"}


def check(request):
    """Raise `AssertionError` for a request that its provider would refuse."""
    body, anthropic = request.body, request.api in ("messages", "bedrock", "vertex")
    assert request.headers.keys() & {"authorization", "x-api-key"}, "no credentials"
    assert ("model" in body) != (request.api in ("bedrock", "vertex")), "model goes in the body or the path"
    assert body.keys() <= _parameters(request.api), f"unknown: {body.keys() - _parameters(request.api)}"
    assert body.get("input") or body.get("messages"), "no messages"
    assert len(set(request.tools)) == len(request.tools), "tool names must be unique"
    for tool in body.get("tools") or ():
        tool = tool["function"] if request.api in ("chat", "ollama") else tool
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool["name"]), f"bad tool name {tool['name']!r}"
        _check_tool(json.dumps(tool["input_schema" if anthropic else "parameters"]), anthropic)
    needs_tools = body.keys() & {"tool_choice", "parallel_tool_calls"}
    assert request.tools or not needs_tools, f"{needs_tools} is only allowed when tools are specified"
    _check_pairs(request.api, body.get("input") or body["messages"])
    if request.api == "responses":
        assert body.get("max_output_tokens", 16) >= 16, "max_output_tokens is at least 16"
        for item in (item for item in body["input"] if item.get("role") == "assistant"):
            assert item.get("type") == "message", "llama.cpp: Cannot determine type of 'item'"
            assert {part["type"] for part in item["content"]} == {"output_text"}, "llama.cpp: not output_text"
            assert item["id"].startswith("msg") and item["status"], "vLLM wants a whole output message"
    if request.api == "ollama":
        assert "stream" in body, "Ollama streams unless it is told not to"
        assert not (request.tools and "format" in body), "a format suppresses Ollama's tool calls"
    if request.api == "chat":
        assert request.stream or "stream_options" not in body, "stream_options needs stream"
        assert not (request.tools and "response_format" in body), "a format suppresses Ollama's tool calls"
    if anthropic:
        _check_messages(body)
    shape = body.get("text", {}).get("format") or body.get("response_format", {}).get("json_schema", {})
    if request.schema and (anthropic or shape.get("strict")):
        _check_strict(request.schema, anthropic)


def _check_pairs(api, entries):
    """All results of a step follow its calls at once, one for each and in order, under ids of the API's form."""
    pattern = {"responses": ".{1,64}", "chat": ".{1,40}", "ollama": ".*"}.get(api, "[A-Za-z0-9_-]+")
    waiting, seen, is_answering = [], set(), False
    for kind, call_id in (event for entry in entries for event in _events(entry)):
        if kind == "call":
            assert not (waiting and is_answering), "unpaired: a call stands between results"
            assert re.fullmatch(pattern, call_id) and call_id not in seen, f"bad call id {call_id!r}"
            waiting.append(call_id)
            seen.add(call_id)
        elif kind == "result":
            assert waiting and waiting.pop(0) == call_id, f"unpaired: the result {call_id} has no call"
        else:
            assert not waiting, f"unpaired: the calls {waiting} have no result"
        is_answering = kind == "result"
    assert not waiting, f"unpaired: the calls {waiting} have no result"


def _events(entry):
    kind = entry.get("type")
    if kind in ("function_call", "tool_use"):
        yield "call", entry.get("call_id") or entry["id"]
    elif kind in ("function_call_output", "tool_result") or entry.get("role") == "tool":
        yield "result", entry.get("call_id") or entry.get("tool_use_id") or entry["tool_call_id"]
    elif "role" in entry and isinstance(entry["content"], list):
        for part in entry["content"]:
            yield from _events(part)
    else:
        yield "text", None
    for call in entry.get("tool_calls", ()):
        yield "call", call["id"]


@cache
def _parameters(api):
    if api == "ollama":
        return {
            "model",
            "messages",
            "stream",
            "format",
            "keep_alive",
            "tools",
            "options",
            "think",
            "truncate",
            "shift",
        }
    if api == "responses":
        from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as Params
    elif api == "chat":
        from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Params
    else:
        from anthropic.types.message_create_params import MessageCreateParamsStreaming as Params
    names = Params.__required_keys__ | Params.__optional_keys__
    if api == "vertex":
        return names | {"anthropic_version"}
    return names - {"stream"} | {"anthropic_version"} if api == "bedrock" else names


def _check_messages(body):
    assert body["max_tokens"] > 0
    assert "temperature" not in body, "the newest models reject temperature"
    assert body.get("tool_choice", {}).get("type") not in ("any", "tool"), "forced tool_choice"
    roles = [message["role"] for message in body["messages"]]
    assert set(roles) <= {"user", "assistant"} and roles[-1] == "user", "no system role and no prefill"
    blocks = []
    for content in (body.get("system", []), *(message["content"] for message in body["messages"])):
        blocks += [{"text": content}] if isinstance(content, str) else content
    assert all(block.get("text", "-").strip() for block in blocks), "blank text block"
    assert sum("cache_control" in part for part in (*blocks, *body.get("tools", ()))) <= 4, "cache points"


@cache
def _check_tool(text, anthropic):
    schema = json.loads(text)
    assert schema.get("type") == "object" and "properties" in schema, "parameters must be an object"
    assert not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}, "a combinator at the top level"
    Draft202012Validator.check_schema(schema)
    for part in subschemas(schema):
        assert anthropic or "array" not in part.get("type", ()) or "items" in part, "array without items"
        if "$ref" in part:
            assert part["$ref"].removeprefix("#/$defs/") in schema["$defs"], "dangling $ref"
    for key in schema["properties"] if anthropic else ():
        assert re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key), f"bad property key {key!r}"


def _check_strict(schema, anthropic):
    assert schema.get("type") == "object" and "anyOf" not in schema, "the root must be an object"
    for part in subschemas(schema):
        assert part.keys() & {"type", "anyOf", "$ref"}, "a schema needs a type"
        assert not part.keys() & {"oneOf", "allOf", "not", "if", "patternProperties"}, "unsupported keyword"
        assert "$ref" not in part or len(part) == 1, "$ref cannot have other keywords"
        assert not (anthropic and part.keys() & ANTHROPIC_LACKS), "unsupported constraint"
        if "object" in part.get("type", ()):
            assert part.get("additionalProperties") is False, "objects must be closed"
            assert anthropic or set(part["required"]) == set(part["properties"]), (
                "all fields must be required"
            )

    def descend(part, above):
        for ref in (p["$ref"] for p in subschemas({**part, "$defs": {}}) if "$ref" in p):
            assert ref not in above, "recursive schema"
            descend(schema["$defs"][ref.removeprefix("#/$defs/")], {*above, ref})

    if anthropic:
        descend(schema, set())
