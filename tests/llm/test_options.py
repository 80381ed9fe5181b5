"""`params`, `max_tokens` and `context_window`, as keywords and from the environment."""

import json
from types import MappingProxyType

import pytest

from tests.support.model_calls import ask
from tests.support.turns import pipeline
from tests.support.wire import Answer, Wire
from toolaware.errors import ConfigError
from toolaware.llm import ModelError, OpenAILLM, ToolSpec, resolve

SHAPE = {"type": "object", "properties": {"ok": {"type": "boolean"}}}


@pytest.mark.parametrize(
    ("provider", "limit"),
    [("openai", "max_output_tokens"), ("anthropic", "max_tokens"), ("compatible", "max_tokens")],
)
async def test_params_and_the_limit_go_into_every_body(provider, limit):
    params = {"metadata": MappingProxyType({"user_id": "a"})}
    with Wire("Hi") as wire:
        llm = wire.llm(provider, params=params, max_tokens=700)
        params.clear()
        for stream in (False, True):
            await ask(llm, stream=stream)
    assert [(sent.body["metadata"], sent.body[limit]) for sent in wire.requests] == [
        ({"user_id": "a"}, 700)
    ] * 2


@pytest.mark.parametrize(
    ("provider", "key", "own"),
    [("openai", "text", {"verbosity": "low"}), ("anthropic", "output_config", {"effort": "low"})],
)
async def test_a_param_shares_an_object_with_the_output_format(provider, key, own):
    refusal = Answer(status=400, error={"message": f"{key}.format is not supported"})
    with Wire(["{}", refusal, refusal]) as wire:
        llm = wire.llm(provider, params={key: own})
        await ask(llm, schema=SHAPE)
        with pytest.raises(ModelError, match="not supported"):  # and not sent for ever
            await ask(llm, schema=SHAPE)
    assert wire.requests[0].body[key].keys() == {"format", *own} and wire.requests[2].body[key] == own


@pytest.mark.parametrize(
    ("provider", "params"),
    [
        ("openai", {"parallel_tool_calls": False, "tool_choice": "auto", "max_tool_calls": 3}),
        ("compatible", {"parallel_tool_calls": False, "tool_choice": "auto"}),
        ("anthropic", {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}),
    ],
)
async def test_params_about_tools_go_only_with_tools(provider, params):
    with Wire("Hi") as wire:
        llm = wire.llm(provider, params=params)
        await ask(llm, tools=(ToolSpec("a", "", {}),))
        await ask(llm)
    assert [sent.body.keys() & params.keys() for sent in wire.requests] == [set(params), set()]


async def test_reasoning_effort_moves_to_where_the_responses_api_wants_it():
    moved = "Unsupported parameter: 'reasoning_effort'. This parameter has moved to 'reasoning.effort'."
    with Wire([Answer(status=400, error={"message": moved}), "Hi", "Hi"], check=False) as wire:
        llm = wire.llm("openai", params={"reasoning_effort": "low"})
        await ask(llm)
        await ask(llm)
    sent = [(each.body.get("reasoning_effort"), each.body.get("reasoning")) for each in wire.requests]
    assert sent == [("low", None), (None, {"effort": "low"}), (None, {"effort": "low"})]


async def test_a_limit_in_params_is_not_sent_under_both_names():
    with Wire("Hi") as wire:
        await ask(wire.llm("compatible", params={"max_completion_tokens": 90}))
    assert wire.requests[0].body["max_completion_tokens"] == 90 and "max_tokens" not in wire.requests[0].body


async def test_a_pipelines_spec_is_tuned_from_the_environment(connect, env):
    params = {
        "top_p": 0.5,
        "compatible:*": {"seed": 1},
        "*:qwen3:8b": {"top_p": 0.9},
        "openai:*": {"user": "x"},
    }
    env.setenv("TOOL_AWARE_PARAMS", json.dumps(params))
    env.setenv("TOOL_AWARE_MAX_TOKENS", "900")
    env.setenv("TOOL_AWARE_CONTEXT_WINDOW", "20000")
    env.setenv("TOOL_AWARE_PROMPT_SET", "small")
    with Wire("Hello.") as wire:
        llm = connect(wire, "compatible")
        async with pipeline("compatible:qwen3:8b") as chat:
            await chat.run("Hi")
    assert (llm.context_window, llm.prompt_set) == (20000, "small")
    assert [wire.requests[-1].body.get(key) for key in ("top_p", "seed", "user", "max_tokens")] == [
        0.9,
        1,
        None,
        900,
    ]
    assert OpenAILLM("unlisted").context_window is None  # an object has only what it was given


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("PARAMS", bad)
            for bad in ("temperature=0", "[1]", '{"stream": true}', '{"openai:*": 1}', '{"a": NaN}')
        ),
        *(("MAX_TOKENS", bad) for bad in ("many", "0", "1.5", "true")),
        ("CONTEXT_WINDOW", "8k"),
        ("PROMPT_SET", "tiny"),
    ],
)
def test_a_bad_variable_is_named(env, name, value):
    env.setenv(f"TOOL_AWARE_{name}", value)
    with pytest.raises(ConfigError, match=f"TOOL_AWARE_{name}"):
        resolve("openai:m")


@pytest.mark.parametrize(
    "keywords",
    [{"params": {"a": object()}}, {"params": "low"}, {"params": {"model": "m"}}, {"max_tokens": -1}],
)
def test_a_bad_keyword_is_named(keywords):
    with pytest.raises(ConfigError, match=f"{next(iter(keywords))}="):
        OpenAILLM("m", **keywords)
