"""What a server refuses or reports, in each of the shapes that it comes in."""

import asyncio
import json

import openai
import pytest

from tests.support.model_calls import ask
from tests.support.turns import assert_replays, pipeline
from tests.support.wire import KEY, Answer, Wire
from toolaware.llm import FallbackLLM, ModelError, OpenAICompatibleLLM

APIS = ["openai", "anthropic", "compatible"]
SMALL, LARGE = ({"type": "object", "properties": {name: {"type": "string"}}} for name in ("small", "large"))


def refusal(body, status=400):
    body = {"error": {"message": body}} if isinstance(body, str) else body
    return Answer(status=status, raw=json.dumps(body).encode())


def limit(sent):
    return next(value for key, value in sent.body.items() if key.startswith("max_"))


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "Unknown parameter.", "param": "stream_options"}},
        {"detail": [{"loc": ["body", "stream_options"], "input": {"response_format": "quoted"}}]},
        [{"error": {"code": 400, "message": 'Unknown name "stream_options".'}}],
        {"error": "Bad Request", "message": "stream_options is not known"},
        {"error": {"message": "Invalid"}, "errors": {"stream_options": ["unknown"]}},
        {"error": {"message": "Provider returned error", "metadata": {"raw": "no stream_options"}}},
    ],
)
async def test_a_refused_parameter_is_found_anywhere_in_the_body_and_only_it_is_left_out(body, caplog):
    with Wire([refusal(body), "{}"]) as wire:
        await ask(wire.llm("compatible"), schema=SMALL, stream=True)
    assert wire.requests[0].body.keys() - wire.requests[1].body.keys() == {"stream_options"}
    assert "parameter='stream_options'" in caplog.text


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "words",
    [
        "Invalid schema for response_format 'answer': 'minimum' is not supported.",
        "Schemas contains too many parameters with union types (limit: 16).",
        "The compiled grammar is too large.",
        "response_format is nested too deeply",
    ],
)
async def test_a_refused_schema_goes_into_the_prompt_and_others_stay_strict(api, words):
    with Wire(lambda sent: refusal(words) if "large" in str(sent.schema) else "{}") as wire:
        llm = wire.llm(api)
        for schema in (LARGE, SMALL, LARGE):
            await ask(llm, schema=schema)
    assert [bool(sent.schema) for sent in wire.requests] == [True, False, True, False]
    assert "large" in wire.requests[-1].text


async def test_a_server_with_no_structured_output_is_asked_for_it_once():
    words = "'response_format' of type 'json_schema' is not supported with this model."
    with Wire([refusal(words), "{}", "{}"]) as wire:
        llm = wire.llm("compatible")
        for schema in (LARGE, SMALL):
            await ask(llm, schema=schema)
    assert [bool(sent.schema) for sent in wire.requests] == [True, False, False]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("status", "words", "limits"),
    [
        (400, "max_tokens: 29096 > 8192, the most for model-20241022", [8192, 8192]),
        (400, "max_tokens is out of range", [14548, 7274, 7274]),
        (402, "This needs more credits, or fewer max_tokens. You can only afford 5000.", [5000, 5000]),
        (413, "Request too large on tokens per minute: Limit 8000, Requested 29100", [8000, 8000]),
        (400, "input length and `max_tokens` exceed context limit", [14548, 7274, 29096, 14548, 7274]),
    ],
)
async def test_room_for_reasoning_shrinks_to_what_the_server_allows(api, status, words, limits):
    with Wire(lambda sent: refusal(words, status) if limit(sent) > 8192 else "Hi") as wire:
        llm = wire.llm(api)
        assert [(await ask(llm))[1].text for _ in range(2)] == ["Hi", "Hi"]
    assert list(map(limit, wire.requests)) == [29096, *limits]


async def test_it_fits_a_stated_window_and_a_limit_that_was_given_is_never_lowered():
    with Wire(["Hi", refusal("max_tokens is at most 8192")]) as wire:
        await ask(wire.llm("compatible", context_window=16_000), "x" * 3000, system="")
        with pytest.raises(ModelError, match="at most 8192"):
            await ask(wire.llm("compatible", max_tokens=9000))
    assert list(map(limit, wire.requests)) == [15_000, 9000]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("status", "error", "code"),
    [
        (
            400,
            {"message": "You have reached your specified workspace API usage limits."},
            "model_rate_limited",
        ),
        (429, {"code": "organization_usage_limit_exceeded"}, "model_rate_limited"),
        (429, {"type": "exceeded_current_quota_error"}, "model_rate_limited"),
        (403, {"message": "Your team has reached its monthly spending limit."}, "model_rate_limited"),
        (400, {"type": "invalid_request_prompt_too_long"}, "context_length"),
        (400, {"message": "Please reduce the length of the messages or completion."}, "context_length"),
        (400, {"message": "This model's maximum prompt length is 131072."}, "context_length"),
        (422, {"message": "Wrong.", "input": "My credit balance is too low"}, "model_error"),
    ],
)
async def test_an_error_that_no_retry_would_cure_has_its_own_code(api, status, error, code):
    with Wire(Answer(status=status, error=error)) as wire, pytest.raises(ModelError) as caught:
        await ask(wire.llm(api))
    assert (caught.value.code, caught.value.retryable) == (code, False)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "answer",
    [
        Answer(status=403, error={"message": "No.", "metadata": {"flagged_input": "x"}}),
        Answer(status=400, error={"code": "bio_policy"}),
        Answer(status=400, error={"code": "invalid_prompt", "message": "Your prompt was flagged."}),
        Answer(status=400, error={"message": "Output blocked by content filtering policy"}),
        Answer(fault="error", error={"code": "image_content_policy_violation"}),
    ],
)
async def test_a_filters_verdict_is_a_refusal(api, answer):
    with Wire(answer) as wire:
        assert (await ask(wire.llm(api), stream=True))[1].finish == "refusal"


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
async def test_the_reply_has_the_model_as_the_answer_names_it(api, stream):
    def renamed(sent):
        sent.body["model"] = "alias-2027"
        return "Hi"

    with Wire(renamed) as wire:
        _, reply = await ask(wire.llm(api, "alias"), stream=stream)
    assert (reply.model, reply.response_model) == ("alias", "alias-2027")


SILENT = Answer(fault="hang")


@pytest.mark.parametrize("provider", [*APIS, "bedrock", "ollama", "vertex"])
@pytest.mark.parametrize("answer", [SILENT, Answer("Hel", fault="hang"), Answer("Late.", delay=30)])
async def test_a_stream_that_goes_silent_is_a_retryable_error(connect, provider, answer):
    with Wire(answer) as wire, pytest.raises(ModelError) as caught:
        await asyncio.wait_for(ask(connect(wire, provider), stream=True, idle_timeout=0.05), 25)
    assert (caught.value.code, caught.value.retryable) == ("model_unavailable", True)


async def test_a_given_clients_shorter_timeout_still_holds():
    with Wire(SILENT) as wire:
        async with openai.AsyncOpenAI(api_key=KEY, base_url=wire.url, timeout=0.05) as client:
            with pytest.raises(ModelError):
                llm = OpenAICompatibleLLM("m", client=client)
                await asyncio.wait_for(ask(llm, stream=True, idle_timeout=30), 25)


@pytest.mark.parametrize("wrap", [lambda llm: llm, FallbackLLM])
async def test_the_turn_retries_it_and_then_lets_a_slow_model_take_its_time(monkeypatch, wrap):
    monkeypatch.setattr("toolaware.turn.model.IDLE_SHARE", 0.05 / 60)
    monkeypatch.setattr("toolaware.turn.retries.FIRST_WAIT_SECONDS", 0.001)
    with Wire(lambda sent: Answer("Hello.", delay=0.15) if wire.connections > 1 else SILENT) as wire:
        chat = pipeline(wrap(wire.llm("compatible")))
        turn = [event async for event in chat.stream("Hi")][-1].result
    assert (turn.status, turn.reply) == ("completed", "Hello.")
    await assert_replays(chat, turn)


async def test_a_stream_that_stays_open_after_a_whole_answer_is_left(monkeypatch):
    monkeypatch.setattr("toolaware.llm.hosted.LAST_EVENTS_SECONDS", 0.02)
    events = [{"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}]
    with Wire(Answer(raw=events, fault="hang")) as wire:
        async with asyncio.timeout(25):
            assert (await ask(wire.llm("compatible"), stream=True))[1].text == "Hi"
