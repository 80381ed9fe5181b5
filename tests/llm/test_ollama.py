"""Ollama's own API: its context, its options and the few keywords that it keeps of a tool's schema."""

import json
from datetime import date
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from tests.support.model_calls import ask
from tests.support.wire import Answer, Wire
from toolaware.llm import ModelError, ToolCall, ToolSpec

KEPT = {"anyOf", "type", "items", "description", "enum", "properties", "required"}


def card(trained, parameters=""):
    return {
        "model_info": {"general.architecture": "llama", "llama.context_length": trained},
        "parameters": parameters,
    }


@pytest.mark.parametrize(
    ("variables", "shown", "window"),
    [
        ({}, {}, 16384),
        ({}, card(8192), 8192),
        ({}, card(131072, 'stop "x"\nnum_ctx                        6000'), 6000),
        ({"OLLAMA_CONTEXT_LENGTH": "64000"}, card(131072), 64000),
        ({"TOOL_AWARE_CONTEXT_WINDOW": "30000"}, card(131072, "num_ctx 6000"), 30000),
        ({"TOOL_AWARE_PARAMS": '{"num_ctx": 30000}'}, card(8192), 8192),
    ],
)
async def test_the_context_is_asked_for_and_nothing_may_be_cut(connect, env, variables, shown, window):
    for name, value in variables.items():
        env.setenv(name, value)
    with Wire("Hi") as wire:
        wire.card, llm = shown, connect(wire, "ollama")
        await ask(llm)
    body = wire.requests[0].body
    assert (llm.context_window, body["options"]["num_ctx"], body["truncate"], body["shift"]) == (
        window,
        window,
        False,
        False,
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompt_or_an_answer_past_the_context_is_noticed(connect, stream):
    too_long = Answer(status=400, error={"message": "the input length exceeds the context length"})
    with Wire([too_long, Answer("Half", finish="length")]) as wire:
        llm = connect(wire, "ollama")
        with pytest.raises(ModelError) as caught:
            await ask(llm, stream=stream)
        assert (await ask(llm, stream=stream))[1].finish == "length"
    assert caught.value.code == "context_length"


@pytest.mark.parametrize("stream", [False, True])
async def test_text_and_calls_arrive_whole(connect, stream):
    text = "One\u2028two\x85three"
    with Wire(Answer(text, [("a.b", {"n": 1}), ("a.b", {"n": 2})])) as wire:
        _, reply = await ask(connect(wire, "ollama"), tools=(ToolSpec("a.b", "", {}),), stream=stream)
    assert (reply.text, reply.tool_calls) == (text, (ToolCall("a.b", {"n": 1}), ToolCall("a.b", {"n": 2})))


async def test_params_go_where_ollama_reads_them(connect, env):
    params = {"temperature": 0, "reasoning_effort": "none", "keep_alive": "1h", "options": {"seed": 1}}
    env.setenv("TOOL_AWARE_PARAMS", json.dumps(params))
    env.setenv("TOOL_AWARE_MAX_TOKENS", "300")
    with Wire("{}") as wire:
        await ask(
            connect(wire, "ollama"), schema={"type": "object", "properties": {"ok": {"type": "boolean"}}}
        )
    [sent] = wire.requests
    assert sent.body["options"] == {"num_ctx": 16384, "num_predict": 300, "temperature": 0, "seed": 1}
    assert (sent.body["think"], sent.body["keep_alive"], sent.schema["required"]) == (False, "1h", ["ok"])


class Size(Enum):
    SMALL, LARGE = "small", "large"


class Part(BaseModel):
    default: Size
    parts: list["Part"] = []


class Order(BaseModel):
    size: Size = Field(description="Of the box.")
    spare: Size | None = None
    day: date | None = None
    kind: Literal["order"]
    count: int = Field(2, ge=1, le=9)
    part: Part


def keywords(part):
    children = [
        *part.get("properties", {}).values(),
        *part.get("anyOf", ()),
        *filter(None, [part.get("items")]),
    ]
    return set(part).union(*map(keywords, children))


async def offered(connect, schema):
    with Wire("Hi") as wire:
        await ask(connect(wire, "ollama"), tools=(ToolSpec("order", "Orders.", schema),))
    function = wire.requests[0].body["tools"][0]["function"]
    assert keywords(function["parameters"]) <= KEPT
    return function


async def test_every_rule_of_a_schema_is_in_a_keyword_that_ollama_keeps(connect):
    shown = (await offered(connect, Order.model_json_schema()))["parameters"]["properties"]
    assert shown["size"] == {"type": "string", "enum": ["small", "large"], "description": "Of the box."}
    assert (shown["spare"]["enum"], shown["kind"]["enum"]) == (["small", "large", None], ["order"])
    assert shown["day"]["type"] == ["string", "null"] and "(YYYY-MM-DD)" in shown["day"]["description"]
    assert all(
        rule in shown["count"]["description"] for rule in ('"default":2', '"minimum":1', '"maximum":9')
    )
    assert shown["part"]["properties"]["default"]["enum"] == ["small", "large"]
    assert "A Part" in shown["part"]["properties"]["parts"]["items"]["description"]


async def test_combined_schemas_keep_their_rules(connect):
    halves = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in "ab"]
    properties = {"both": {"allOf": halves}, "one": {"oneOf": [{"const": 1}, {"type": "string"}]}}
    function = await offered(
        connect, {"properties": properties, "anyOf": [{"required": [name]} for name in properties]}
    )
    shown = function["parameters"]["properties"]
    assert sorted(shown["both"]["required"]) == sorted(shown["both"]["properties"]) == ["a", "b"]
    assert shown["one"] == {"anyOf": [{"enum": [1]}, {"type": "string"}]}
    assert '{"required":["one"]}' in function["description"]


async def test_references_that_multiply_stay_small(connect):
    defs = {f"d{n}": {"properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"}} for n in range(30)}
    function = await offered(connect, {"$ref": "#/$defs/d0", "$defs": defs | {"d30": {"type": "string"}}})
    assert len(json.dumps(function)) < 40_000
