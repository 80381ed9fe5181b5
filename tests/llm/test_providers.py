"""What single providers and servers do differently, with bodies in the form that they send."""

import sys

import google.auth
import pytest
from google.auth.exceptions import DefaultCredentialsError
from openai import AsyncAzureOpenAI

from tests.support.model_calls import ask
from tests.support.turns import NEEDS_TOOLS, SUMMARY, pipeline
from tests.support.wire import KEY, Answer, Wire
from toolaware.errors import ConfigError
from toolaware.llm import (
    AnthropicLLM,
    LLMRequest,
    ModelError,
    OpenAICompatibleLLM,
    OpenAILLM,
    PromptMessage,
    ToolCall,
    ToolSpec,
)
from toolaware.tools import Tool

both_ways = pytest.mark.parametrize("stream", [False, True])
STOCK = ToolSpec("shop.stock", "Counts.", {"type": "object", "properties": {"item": {"type": "integer"}}})
SHAPE = {"type": "object", "properties": {"ok": {"type": "boolean"}}}


def ending(reason, stream, **message):
    choice = {
        "index": 0,
        "finish_reason": reason,
        **({"delta" if stream else "message": message} if message else {}),
    }
    body = {"choices": [choice], "usage": {"prompt_tokens": 9, "total_tokens": 9}}
    return Answer(raw=[body] if stream else body)


def groq(written, code="tool_use_failed", **how):
    error = {"message": "tool call validation failed", "code": code, "failed_generation": written}
    return Answer(error=error, **(how or {"status": 400}))


@both_ways
@pytest.mark.parametrize("provider", ["openai", "anthropic", "compatible"])
async def test_cached_and_reasoning_tokens_are_parts_of_the_totals(provider, stream):
    with Wire(Answer("Hi", usage=(100, 20, 60), reasoning_tokens=15)) as wire:
        _, reply = await ask(wire.llm(provider), stream=stream)
    assert (reply.input_tokens, reply.cached_tokens, reply.output_tokens, reply.reasoning_tokens) == (
        100,
        60,
        20,
        15,
    )


async def test_gemini_shows_its_reasoning_tokens_only_in_the_total(connect):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    with Wire(Answer(raw={"choices": [{"message": {"content": "Hi"}}], "usage": usage})) as wire:
        assert (await ask(connect(wire, "gemini")))[1].reasoning_tokens == 100


@both_ways
async def test_commentary_is_the_answer_only_when_there_is_nothing_else(stream):
    said = "Pay $40 on Aug 10?"
    script = [
        Answer(said, commentary=said),
        Answer(commentary=said),
        Answer(commentary=said, calls=[("shop.stock", {})]),
    ]
    with Wire(script) as wire:
        llm = wire.llm("openai")
        (pieces, both), (_, alone), (early, calling) = [
            await ask(llm, tools=(STOCK,), stream=stream) for _ in script
        ]
    assert (both.text, "".join(pieces)) == (said, said if stream else "")
    assert (alone.text, calling.text, early, len(calling.tool_calls)) == (said, "", [], 1)


async def test_an_earlier_answer_is_a_whole_output_message_with_a_phase_for_a_model_that_has_them():
    messages = (
        PromptMessage("user", "Hi"),
        PromptMessage("assistant", "Hello."),
        PromptMessage("user", "And?"),
    )
    with Wire(Answer("Yes.", commentary="Hm.")) as wire:
        for model in ("gpt-4.1", "gpt-5.4"):
            await anext(wire.llm("openai", model).generate(LLMRequest("composer", "", messages)))
    earlier = [sent.body["input"][1] for sent in wire.requests]
    assert [(item["type"], item.get("phase")) for item in earlier] == [
        ("message", None),
        ("message", "final_answer"),
    ]
    assert wire.requests[0].text == "Hi\n\nHello.\n\nAnd?"


@both_ways
@pytest.mark.parametrize(
    "written",
    [
        '<function=shop_stock>{"item": 1}</function>\n<function=shop_stock{"item": "{{s1.id}}"}</function>',
        '[{"name": "shop_stock", "arguments": {"item": 1}}, '
        '{"name": "shop_stock", "parameters": {"item": "{{s1.id}}"}}]',
    ],
)
async def test_calls_that_groq_rejects_are_handed_on(written, stream):
    with Wire(groq(written, **({"fault": "error"} if stream else {}))) as wire:
        _, reply = await ask(wire.llm("compatible"), tools=(STOCK,), stream=stream)
    assert reply.tool_calls == tuple(ToolCall("shop.stock", {"item": item}) for item in (1, "{{s1.id}}"))


async def test_json_that_groq_rejects_is_handed_on():
    with Wire([groq('{"ok": "json_schema"}', "json_validate_failed")]) as wire:
        assert (await ask(wire.llm("compatible"), schema=SHAPE))[1].text == '{"ok": "json_schema"}'


@pytest.mark.parametrize("mode", ["full", "fast"])
@pytest.mark.parametrize(
    "bad",
    [
        lambda stream: groq('{"name": "stock", "arguments": {"item": "seven"}}'),
        lambda stream: groq('<function=stock>{"item": 7</function>'),
        lambda stream: groq(None),
        lambda stream: ending("function_call_filter: MALFORMED_FUNCTION_CALL", stream),
        lambda stream: ending("malformed_function_call", stream, role="assistant"),
    ],
)
async def test_a_turn_repairs_a_call_that_the_provider_rejected(bad, mode):
    asked, offers = [], []

    def stock(item: int) -> int:
        asked.append(item)
        return 3

    def model(sent):
        if sent.tools and not asked:
            offers.append(sent)
            return bad(sent.stream) if len(offers) == 1 else Answer(calls=[("stock", {"item": 7})])
        if sent.schema:
            return NEEDS_TOOLS if "needs_tools" in sent.schema["properties"] else SUMMARY
        return "Three."

    with Wire(model) as wire:
        tools = [Tool("stock", "Counts.", STOCK.parameters, stock, read_only=True)]
        turn = await pipeline(wire.llm("compatible"), tools, mode=mode).run("How many of item 7?")
    assert (turn.status, turn.reply, asked, len(offers)) == ("completed", "Three.", [7], 2)


@both_ways
async def test_a_malformed_call_where_no_tool_was_offered_is_worth_another_try(connect, stream):
    with (
        Wire(ending("function_call_filter: MALFORMED_FUNCTION_CALL", stream)) as wire,
        pytest.raises(ModelError) as caught,
    ):
        await ask(connect(wire, "gemini"), stream=stream)
    assert (caught.value.code, caught.value.retryable) == ("bad_output", True)


@both_ways
async def test_gemini_may_end_with_no_message(connect, stream):
    reasons = {
        "content_filter: PROHIBITED_CONTENT": "refusal",
        "SAFETY": "refusal",
        "RECITATION": "refusal",
        "length": "length",
    }
    with Wire([ending(reason, stream) for reason in reasons]) as wire:
        llm = connect(wire, "gemini")
        replies = [(await ask(llm, stream=stream))[1] for _ in reasons]
    assert [(reply.finish, reply.input_tokens) for reply in replies] == [(end, 9) for end in reasons.values()]


@pytest.mark.parametrize("provider", ["azure", "compatible"])
@pytest.mark.parametrize("how", [{"status": 400}, {"fault": "error"}])
@both_ways
async def test_a_filtered_prompt_is_a_refusal(connect, provider, how, stream):
    error = {"code": "content_filter", "param": "prompt", "message": "The response was filtered."}
    with Wire([Answer(error=error, **how)]) as wire:
        _, reply = await ask(connect(wire, provider), schema=SHAPE, stream=stream)
    assert (reply.finish, reply.text) == ("refusal", "")


@both_ways
async def test_an_answer_that_anthropic_says_to_discard_is_not_used(stream):
    end = {"stop_reason": "schema_enforcement_failed"}
    events = [{"type": "message_delta", "delta": end}, {"type": "message_stop"}]
    whole = {"content": [{"type": "text", "text": '{"ok": true}'}], **end}
    with Wire(Answer(raw=events if stream else whole)) as wire, pytest.raises(ModelError) as caught:
        await ask(wire.llm("anthropic"), schema=SHAPE, stream=stream)
    assert (caught.value.code, caught.value.retryable) == ("bad_output", True)


@pytest.mark.parametrize("provider", ["compatible", "openai"])
@pytest.mark.parametrize(
    "words",
    [
        "This model's maximum context length is 4096 tokens. However, you requested 4196 tokens.",
        "'max_tokens' or 'max_completion_tokens' is too large: 4096. "
        "This model's maximum context length is 4096 tokens",
        "Requested token count exceeds the model's maximum context length of 4096 tokens.",
        "request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it",
    ],
)
async def test_an_output_limit_past_the_context_is_left_to_the_server(provider, words):
    def limit(sent):
        return next((value for key, value in sent.body.items() if key.startswith("max_")), 0)

    def vllm(sent):
        return Answer(status=400, error={"message": words}) if len(sent.text) + limit(sent) > 4096 else "Hi"

    with Wire(vllm) as wire:
        llm = wire.llm(provider)
        llm.thinking_tokens = 0
        for wanted in (4096, 4096, 50):
            assert (await ask(llm, max_tokens=wanted))[1].text == "Hi"
        with pytest.raises(ModelError, match="context_window") as caught:
            await ask(llm, "x" * 5000, max_tokens=50)
    assert list(map(limit, wire.requests)) == [4096, 0, 0, 50, 50, 0]
    assert (llm.context_window, caught.value.code, caught.value.retryable) == (4096, "context_length", False)


@both_ways
async def test_claude_on_vertex_speaks_messages(connect, stream):
    with Wire("Hi") as wire:
        llm = connect(wire, "vertex", "claude-haiku-5-5")
        _, reply = await ask(llm, stream=stream)
    [sent] = wire.requests
    assert sent.path.startswith(
        "/v1/projects/shop/locations/europe-west1/publishers/anthropic/models/claude-haiku-5-5:"
    )
    assert (sent.headers["authorization"], llm.provider, reply.text) == (
        f"Bearer {KEY}",
        "gcp.vertex_ai",
        "Hi",
    )
    assert reply.cost_usd > 0


async def test_other_models_on_vertex_are_named_with_their_publisher(connect):
    with Wire("Hi") as wire:
        for model in ("gemini-2.5-pro", "meta/llama"):
            await ask(connect(wire, "vertex", model))
    assert [sent.body["model"] for sent in wire.requests] == ["google/gemini-2.5-pro", "meta/llama"]


def no_credentials(scopes):
    raise DefaultCredentialsError("None were found.")


@pytest.mark.parametrize(
    ("provider", "remove", "remedy"),
    [
        ("azure", lambda env: env.delenv("AZURE_OPENAI_ENDPOINT"), "AZURE_OPENAI_ENDPOINT"),
        ("vertex", lambda env: env.delenv("GOOGLE_CLOUD_LOCATION"), "GOOGLE_CLOUD_LOCATION"),
        (
            "vertex",
            lambda env: env.setattr(google.auth, "default", lambda _: (None, None)),
            "GOOGLE_CLOUD_PROJECT",
        ),
        (
            "vertex",
            lambda env: env.setattr(google.auth, "default", no_credentials),
            "GOOGLE_APPLICATION_CREDENTIALS",
        ),
        ("vertex", lambda env: env.setitem(sys.modules, "google.auth", None), r"toolaware\[vertex\]"),
    ],
)
async def test_a_cloud_names_what_it_lacks(connect, env, provider, remove, remedy):
    with Wire([]) as wire:
        llm = connect(wire, provider)
        remove(env)
        with pytest.raises(ConfigError, match=remedy):
            await ask(llm)


async def test_an_azure_endpoint_may_be_copied_with_its_path(connect, env):
    with Wire("Hi") as wire:
        for path in ("/", "/openai", "/openai/v1/"):
            llm = connect(wire, "azure")
            env.setenv("AZURE_OPENAI_ENDPOINT", wire.url + path)
            await ask(llm)
    assert {sent.path for sent in wire.requests} == {"/openai/v1/responses"}


@pytest.mark.parametrize(
    ("kind", "url", "provider"),
    [
        (OpenAILLM, "https://shop.openai.azure.com/openai/v1", "azure.ai.openai"),
        (OpenAILLM, "https://shop.cognitiveservices.azure.com/openai/v1", "azure.ai.openai"),
        (AnthropicLLM, "https://shop.services.ai.azure.com/anthropic", "azure.ai.inference"),
        (OpenAICompatibleLLM, "https://europe-west1-aiplatform.googleapis.com/v1/x", "gcp.vertex_ai"),
        (OpenAILLM, "https://example.com/.openai.azure.com", "openai"),
    ],
)
def test_the_provider_is_known_by_its_address(kind, url, provider):
    assert kind("m", base_url=url).provider == provider


def test_the_provider_is_known_by_its_client():
    client = AsyncAzureOpenAI(azure_endpoint="http://127.0.0.1:1", api_key="k", api_version="1")
    assert OpenAILLM("m", client=client).provider == "azure.ai.openai"
