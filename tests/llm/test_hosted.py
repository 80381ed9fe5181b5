"""Every hosted adapter through its real SDK, against a scripted server."""

import asyncio
import json
import socket
from dataclasses import replace
from email.utils import formatdate

import anthropic
import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.model_calls import ask, request
from tests.support.wire import KEY, Answer, Wire
from toolaware.errors import ConfigError
from toolaware.llm import (
    AnthropicLLM,
    ModelError,
    OpenAICompatibleLLM,
    OpenAILLM,
    ToolCall,
    ToolSpec,
)
from toolaware.llm.names import wire_names

APIS = ["openai", "anthropic", "compatible"]
each_api = pytest.mark.parametrize("provider", APIS)
each_format = pytest.mark.parametrize("provider", [*APIS, "bedrock", "ollama"])
each_spec = pytest.mark.parametrize("provider", [*APIS, "bedrock", "gemini", "ollama", "azure", "vertex"])
both_ways = pytest.mark.parametrize("stream", [False, True])
TEXT = "You have 3 meetings: café, 会议 and 🎉."


class Fact(BaseModel):
    words: str = Field(max_length=80)


class Summary(BaseModel):
    best: Fact = Field(description="The main one.")
    facts: list[Fact] = []
    confidence: float | None = Field(None, ge=0, le=1)


def spec(name, **properties):
    return ToolSpec(name, "", {"type": "object", "properties": properties})


def decoded(reply):
    return [
        (c.name, json.loads(c.arguments) if isinstance(c.arguments, str) else c.arguments)
        for c in reply.tool_calls
    ]


async def failure(llm, **options):
    with pytest.raises(ModelError) as caught:
        await ask(llm, **options)
    return caught.value


@each_spec
async def test_text_and_usage_arrive_without_the_reasoning(connect, provider):
    with Wire(Answer(TEXT, thinking="Let me think.", usage=(100, 20, 60))) as wire:
        llm = connect(wire, provider)
        none, plain = await ask(llm)
        pieces, streamed = await ask(llm, stream=True)
    assert none == [] and len(pieces) > 1 and "".join(pieces) == TEXT
    assert plain == streamed
    assert (plain.text, plain.finish, plain.input_tokens, plain.output_tokens) == (TEXT, "stop", 100, 20)
    assert plain.model == llm.model == "scripted-model"
    assert [sent.stream for sent in wire.requests] == [False, True] and wire.connections == 1
    for sent in wire.requests:
        assert sent.text == "Be brief.\n\nHi"
        assert not sent.body.keys() & {"temperature", "tool_choice", "tools"}


@each_api
@both_ways
async def test_awkward_tool_names_go_there_and_back(provider, stream):
    names = ["calendar.listEvents", "a.b", "a_b", "x" * 70 + "1", "x" * 70 + "2", "日历", "天气"]
    calls = [(name, {"n": n}) for n, name in enumerate([*names, "a.b"])]
    with Wire(Answer("Looking.", [(wire_names(names)[name], args) for name, args in calls])) as wire:
        pieces, reply = await ask(wire.llm(provider), tools=tuple(map(spec, names)), stream=stream)
    assert decoded(reply) == calls
    assert reply.text == "Looking." and bool(pieces) == stream
    assert wire.requests[0].tools[0] == "calendar_listEvents"
    assert "tool_choice" not in wire.requests[0].body and wire.requests[0].schema is None


@both_ways
async def test_an_argument_name_that_anthropic_refuses_goes_there_and_back(stream):
    tool = spec("quote", año={"type": "integer"}, ano={"type": "string"})

    def answer(sent):
        return Answer(
            calls=[
                (
                    "quote",
                    dict(zip(sent.body["tools"][0]["input_schema"]["properties"], (1, "a"), strict=True)),
                )
            ]
        )

    with Wire(answer) as wire:
        _, reply = await ask(wire.llm("anthropic"), tools=(tool,), stream=stream)
    assert decoded(reply) == [("quote", {"año": 1, "ano": "a"})]


@pytest.mark.parametrize("raw", ['{"ano": 0.12345678901234567890}', '{"ano": 1, "ano": 2}'])
async def test_giving_arguments_their_names_back_changes_no_value(raw):
    with Wire(Answer(calls=[("quote", raw)])) as wire:
        _, reply = await ask(
            wire.llm("anthropic"), tools=(spec("quote", año={"type": "number"}),), stream=True
        )
    assert reply.tool_calls == (ToolCall("quote", raw),)


@each_api
async def test_arguments_cut_at_the_limit_are_passed_on_as_they_came(provider):
    with Wire(Answer(calls=[("send", '{"to": "a')], finish="length")) as wire:
        _, reply = await ask(wire.llm(provider), tools=(spec("send"),), stream=True)
    assert (reply.finish, reply.tool_calls) == ("length", (ToolCall("send", '{"to": "a'),))


def piece(name=None, arguments=None, **fields):
    return {"index": 0, **fields, "function": {"name": name, "arguments": arguments}}


A, B = ToolCall("a", '{"n":1}'), ToolCall("b", "{}")


@pytest.mark.parametrize(
    ("fragments", "calls"),
    [
        ([piece("a", '{"n":1}', id=""), piece("a", '{"n":1}', id=""), piece("b", "{}", id="")], (A, A, B)),
        ([piece("a", "", id="x"), piece(None, '{"n":'), piece(None, "1}")] * 2, (A, A)),
        ([piece("a", "", id="x"), piece("a", "", id="y")], (ToolCall("a", ""),) * 2),
        ([piece("a", '{"n":', id="x"), piece("a", "1}", id="x"), piece("a", "", id="x")], (A,)),
        (
            [piece("a", '{"n":'), piece("b", "{", index=1), piece(None, "1}"), piece(None, "}", index=1)],
            (A, B),
        ),
        ([piece("a", '{"n":', index=None), piece(None, "{}}", index=None)], (ToolCall("a", '{"n":{}}'),)),
        ([piece("a", {"n": 1}), piece("a", {"n": 2})], (ToolCall("a", {"n": 1}), ToolCall("a", {"n": 2}))),
        ([piece("never.offered", "{}")], (ToolCall("never.offered", "{}"),)),
    ],
)
async def test_streamed_calls_are_told_apart_whatever_their_ids_and_indexes(fragments, calls):
    events = [{"choices": [{"delta": {"tool_calls": [fragment]}}]} for fragment in fragments]
    with Wire(Answer(raw=[*events, {"choices": [{"finish_reason": "tool_calls"}]}])) as wire:
        _, reply = await ask(wire.llm("compatible"), tools=(spec("a"), spec("b")), stream=True)
    assert reply.tool_calls == calls


@each_api
async def test_a_schema_is_strict_where_it_can_be_and_else_stated_in_the_prompt(provider):
    free = {"type": "object", "properties": {"free_args": {"type": "object"}}}
    with Wire({"ok": True}) as wire:
        llm = wire.llm(provider)
        _, reply = await ask(llm, schema=Summary.model_json_schema())
        await ask(llm, schema=free)
    strict, loose = wire.requests
    assert reply.text == '{"ok": true}'
    assert strict.schema["required"] == ["best", "facts", "confidence"]
    assert ("confidence" in strict.text) == (provider == "compatible")
    assert loose.schema is None and "free_args" in loose.text


@each_api
@both_ways
async def test_refusal_length_and_missing_usage_are_outcomes(provider, stream):
    with Wire([Answer("No.", finish="refusal"), Answer(thinking="Hm", finish="length", usage=None)]) as wire:
        llm = wire.llm(provider, price=(1, 1))
        (_, refused), (_, cut) = [await ask(llm, stream=stream) for _ in range(2)]
    assert (refused.finish, refused.text) == ("refusal", "No.")
    assert (cut.finish, cut.text, cut.input_tokens, cut.cost_usd) == ("length", "", 0, None)


@each_format
@both_ways
async def test_an_answer_that_breaks_off_is_a_retryable_error(connect, provider, stream):
    with Wire([Answer(TEXT, fault=fault) for fault in ("error", "cut", "drop")]) as wire:
        llm = connect(wire, provider)
        errors = [await failure(llm, stream=stream) for _ in range(3)]
    assert [(error.code, error.retryable) for error in errors] == [("model_unavailable", True)] * 3
    assert "Overloaded" in str(errors[0])


@each_api
async def test_an_answer_in_no_known_format_is_a_model_error(provider):
    half = b'event: message_start\ndata: {"type": "mess\n\n'
    with Wire([Answer(raw=b"<html>Sign in</html>"), Answer(raw={}), Answer(raw=half)]) as wire:
        llm = wire.llm(provider)
        codes = [(await failure(llm, stream=stream)).code for stream in (False, False, True)]
    assert codes == ["model_error", "model_error", "model_unavailable"]


async def test_a_connection_lost_after_the_last_event_loses_nothing():
    with Wire(
        Answer(raw=[{"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}], fault="drop")
    ) as wire:
        assert (await ask(wire.llm("compatible"), stream=True))[1].text == "Hi"


@each_api
async def test_http_errors_are_classed_and_never_retried_or_given_the_key(provider):
    said = {"message": f"Something about {KEY}."}
    cases = [
        (Answer(status=500, error=said), "model_unavailable", True, None),
        (Answer(status=529), "model_unavailable", True, None),
        (Answer(status=502, raw=b"<html>Bad gateway</html>"), "model_unavailable", True, None),
        (Answer(status=429, error=said, headers={"retry-after": "7"}), "model_rate_limited", True, 7),
        (Answer(status=429, headers={"retry-after-ms": "250"}), "model_rate_limited", True, 0.25),
        (Answer(status=429, headers={"retry-after": formatdate(0)}), "model_rate_limited", True, 0),
        (Answer(status=429, headers={"retry-after": "soon"}), "model_rate_limited", True, None),
        (Answer(status=429, error={"code": "insufficient_quota"}), "model_rate_limited", False, None),
        (Answer(status=401, error=said), "model_auth", False, None),
        (Answer(status=404, error=said), "model_error", False, None),
        (Answer(status=400, error=said), "model_error", False, None),
        (Answer(fault="error", error={"code": "rate_limit_exceeded"}), "model_rate_limited", True, None),
        (Answer(fault="error", error={"code": "invalid_prompt", **said}), "model_error", False, None),
    ]
    with Wire([case[0] for case in cases]) as wire:
        llm = wire.llm(provider)
        for _, *expected in cases:
            error = await failure(llm, stream=True)
            assert [error.code, error.retryable, error.retry_after] == expected, error
            assert KEY not in str(error) and error.__cause__ is None
    assert len(wire.requests) == len(cases)


@pytest.mark.parametrize(
    ("provider", "said", "is_hinted"),
    [("openai", "Not found", True), ("openai", "No such model", False), ("compatible", "Not found", False)],
)
async def test_a_server_with_no_responses_api_is_pointed_to_chat_completions(provider, said, is_hinted):
    with Wire(Answer(status=404, error={"message": said})) as wire:
        error = await failure(wire.llm(provider))
    assert (error.code, said in str(error), "compatible:ID" in str(error)) == ("model_error", True, is_hinted)


async def test_a_server_that_is_down_is_unavailable():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        error = await failure(
            OpenAICompatibleLLM("m", base_url=f"http://127.0.0.1:{unused.getsockname()[1]}")
        )
    assert (error.code, error.retryable) == ("model_unavailable", True)


@each_format
@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_leaving_a_stream_hangs_up(connect, provider, how):
    with Wire(Answer("Hello", fault="hang")) as wire:
        pieces = connect(wire, provider).generate(request(stream=True))
        assert await anext(pieces) == "Hello"
        if how == "close":
            await pieces.aclose()
        else:
            waiting = asyncio.ensure_future(anext(pieces))
            await asyncio.sleep(0)
            waiting.cancel()
            await asyncio.wait([waiting])
        assert wire.idle.wait(10)  # blocks this loop, so no later clean-up can be what hung up


@each_api
async def test_blank_text_and_lone_surrogates_can_be_sent(provider):
    with Wire("Fine.") as wire:
        llm = wire.llm(provider)
        await ask(llm, " ", system="")
        await ask(llm, "a\ud800b")
    assert wire.requests[1].text.endswith("a?b")


async def test_a_refused_optional_parameter_is_left_out_from_then_on():
    def fussy(sent):
        for name, message in {
            "max_tokens": "'max_tokens' is not supported with this model. Use 'max_completion_tokens'.",
            "stream_options": "stream_options: Extra inputs are not permitted",
            "response_format": "This response_format type is unavailable now",
        }.items():
            if name in sent.body:
                return Answer(status=400, error={"message": message})
        return "{}"

    with Wire(fussy) as wire:
        llm = wire.llm("compatible")
        for _ in range(2):
            await ask(llm, schema=Summary.model_json_schema(), stream=True, max_tokens=50)
    assert len(wire.requests) == 5 and wire.requests[-1].body["max_completion_tokens"] == 25_050


async def test_a_claude_without_structured_output_is_told_the_shape():
    refusal = Answer(status=400, error={"message": "output_config.format: Extra inputs are not permitted"})
    with Wire([refusal, "{}"]) as wire:
        await ask(wire.llm("anthropic"), schema=Summary.model_json_schema())
    assert wire.requests[1].schema is None and "confidence" in wire.requests[1].text


async def test_openai_stores_nothing_and_leaves_room_for_reasoning():
    with Wire("Hi") as wire:
        await ask(wire.llm("openai"), tools=(spec("a"),), max_tokens=5)
    body = wire.requests[0].body
    assert (body["store"], body["tools"][0]["strict"], body["max_output_tokens"]) == (False, False, 25_005)


async def test_anthropic_cache_points_end_the_tools_and_the_system_prompt():
    with Wire("Hi") as wire:
        await ask(wire.llm("anthropic"), tools=(spec("a"), spec("b")))
    body = wire.requests[0].body
    assert ["cache_control" in part for part in (*body["tools"], *body["system"])] == [False, True, True]


@pytest.mark.parametrize(
    ("kind", "sdk", "provider"),
    [
        (OpenAILLM, openai.AsyncOpenAI, "openai"),
        (OpenAICompatibleLLM, openai.AsyncOpenAI, "openai_compatible"),
        (AnthropicLLM, anthropic.AsyncAnthropic, "anthropic"),
        (AnthropicLLM, anthropic.AsyncAnthropicBedrock, "aws.bedrock"),
    ],
)
async def test_a_given_client_is_used_without_retries_and_left_open(env, kind, sdk, provider):
    env.setenv("AWS_REGION", "us-east-1")
    with Wire([Answer(status=500, error={"message": KEY}), "Hi"]) as wire:
        async with sdk(api_key=KEY, base_url=wire.url) as client:
            llm = kind("scripted-model", client=client)
            assert KEY not in str(await failure(llm))
            await llm.aclose()
            assert not client.is_closed()
            assert (await ask(llm))[1].text == "Hi" and llm.provider == provider


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"client": openai.OpenAI(api_key=KEY, base_url="http://127.0.0.1")}, "async client"),
        ({"base_url": "localhost:8000"}, "http://HOST"),
        ({"context_window": "8k"}, "whole number"),
        ({"context_window": 0}, "above 0"),
        ({"prompt_set": "tiny"}, '"small"'),
        ({"price": 3}, "input, output"),
        ({"price": (1, float("nan"))}, "input, output"),
    ],
)
def test_a_bad_argument_names_the_remedy(options, remedy):
    with pytest.raises(ConfigError, match=remedy):
        OpenAILLM("m", **options)


@each_format
async def test_one_plain_body_in_place_of_a_stream_is_a_whole_answer(connect, provider):
    def in_one_piece(sent):
        sent.stream, _ = False, sent.body.pop("stream_options", None)
        return Answer(TEXT, [("a", {"n": 1})])

    with Wire(in_one_piece) as wire:
        _, reply = await ask(connect(wire, provider), tools=(spec("a"),), stream=True)
    assert (reply.text, decoded(reply), reply.input_tokens) == (TEXT, [("a", {"n": 1})], 100)


@each_api
async def test_a_stream_that_is_labelled_as_json_is_still_read(provider):
    with Wire(Answer(TEXT, headers={"content-type": "application/json"})) as wire:
        assert (await ask(wire.llm(provider), stream=True))[1].text == TEXT


@each_api
@pytest.mark.parametrize("phase", ["recovery", "cross_check"])
async def test_any_phase_is_sent_like_the_selector_and_may_be_answered_by_text(provider, phase):
    asked = replace(request(tools=(spec("a"),), may_reply=True), phase="selector")
    with Wire("No need.") as wire:
        llm = wire.llm(provider)
        replies = [await anext(llm.generate(each)) for each in (asked, replace(asked, phase=phase))]
    assert wire.requests[0].body == wire.requests[1].body
    assert [(reply.text, reply.tool_calls) for reply in replies] == [("No need.", ())] * 2
