"""A busy provider is waited for, within the turn's time. The waits here only move the turn's clock."""

import random

import pytest

from tests.support.turns import assert_replays, phases, pipeline, scripted
from tests.support.wire import Answer, Wire
from toolaware import Tool
from toolaware.llm import FallbackLLM, ModelError
from toolaware.phases import LLMSummarizer
from toolaware.turn.effects import Timer

READ = Tool("read", handler=lambda: 1, read_only=True)


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    waited = []

    async def sleep(seconds):
        waited.append(seconds)

    monkeypatch.setattr("toolaware.turn.retries.sleep", sleep)
    monkeypatch.setattr("toolaware.turn.retries.random", random.Random(17))
    monkeypatch.setattr("toolaware.turn.retries.FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(Timer, "elapsed", lambda self: sum(waited))
    return waited


@pytest.mark.parametrize(("api", "status"), [("openai", 429), ("anthropic", 529), ("compatible", 429)])
async def test_a_limit_that_lifts_after_half_a_minute_costs_only_the_wait(waits, api, status):
    answers = iter([Answer(calls=[("read", {})]), "One."])
    with Wire(lambda request: Answer(status=status) if sum(waits) < 30 else next(answers)) as wire:
        chat = pipeline(wire.llm(api), [READ])
        turn = await chat.run("Go")
    assert (turn.status, turn.reply) == ("completed", "One.")
    assert len(wire.requests) <= 7 + 2
    await assert_replays(chat, turn)


@pytest.mark.parametrize("api", ["openai", "anthropic", "compatible"])
@pytest.mark.parametrize(
    "busy",
    [
        Answer(status=503, error={"message": "Bitte später noch einmal."}),
        Answer(status=503, raw=b"Server busy"),
        Answer(status=498, error={"message": "Flex tier"}),
        Answer(status=500, error={"type": "api_error", "message": "Overloaded"}),
        Answer(status=502, raw=b"Later", headers={"retry-after": "1"}),
        Answer(fault="error", error={"message": "The model is experiencing high demand."}),
        Answer(fault="error", error={"code": 503, "message": "Later"}),
    ],
)
async def test_an_overload_is_waited_out_however_it_is_worded(waits, api, busy):
    with Wire(lambda request: busy if sum(waits) < 10 else "Hello.") as wire:
        turn = [event async for event in pipeline(wire.llm(api)).stream("Hi")][-1].result
    assert (turn.status, turn.reply) == ("completed", "Hello.")


@pytest.mark.parametrize("mode", ["fast", "full"])
async def test_one_that_never_lifts_gets_few_requests_over_the_whole_turn(waits, mode):
    with Wire(Answer(status=429)) as wire:
        turn = await pipeline(wire.llm("openai"), [READ], mode=mode).run("Go")
    assert (turn.status, turn.error.code) == ("failed", "model_rate_limited")
    assert len(wire.requests) == len(waits) + 1 <= 9
    assert (min(waits) > 0.3, sum(waits)) == (True, pytest.approx(55))


async def test_retry_after_is_the_least_wait_and_is_not_waited_for_past_the_deadline(waits):
    with Wire([*[Answer(status=429, headers={"retry-after": "7"})] * 4, "Hello."]) as wire:
        assert (await pipeline(wire.llm("openai")).run("Hi")).reply == "Hello."
    with Wire(Answer(status=429, headers={"retry-after": "600"})) as wire:
        turn = await pipeline(wire.llm("openai")).run("Hi")
    assert (turn.error.retry_after, len(wire.requests), waits) == (600, 1, pytest.approx([7] * 4))


@pytest.mark.parametrize(
    ("answer", "code", "requests"),
    [
        (Answer(status=401), "model_auth", 1),
        (Answer(status=429, error={"code": "insufficient_quota"}), "model_rate_limited", 1),
        (Answer(status=500), "model_unavailable", 3),
        (Answer(status=503, raw=b"no healthy upstream"), "model_unavailable", 3),
    ],
)
async def test_what_waiting_would_not_cure_fails_soon(waits, answer, code, requests):
    with Wire(answer) as wire:
        turn = await pipeline(wire.llm("openai")).run("Hi")
    assert (turn.error.code, len(wire.requests), waits) == (code, requests, [])


async def test_a_phase_that_the_turn_can_do_without_does_not_use_up_its_time(waits):
    with Wire(Answer(status=429)) as wire:
        summarizer = LLMSummarizer(llm=wire.llm("openai"))
        turn = await pipeline(scripted(("read", {})), [READ], summarizer=summarizer).run("Go")
    assert (turn.status, len(wire.requests), sum(waits) < 2) == ("degraded", 3, True)


@pytest.mark.parametrize("wrap", [lambda llm: llm, FallbackLLM])
async def test_a_script_gets_its_three_attempts(wrap):
    llm = scripted(composer=[*[ModelError("busy", code="model_rate_limited", retryable=True)] * 3, "Hello."])
    turn = await pipeline(wrap(llm)).run("Hi")
    assert (turn.error.code, phases(llm)) == ("model_rate_limited", ["composer"] * 3)
