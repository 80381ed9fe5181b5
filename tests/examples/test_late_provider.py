import asyncio
from collections import Counter

import pytest
from fastapi import Response

from examples.late_provider.llm import LateLLM
from examples.late_provider.provider import job_queue, serving
from tests.support.example_commands import example
from tests.support.turns import phases, pipeline, scripted
from toolaware import tool
from toolaware.dto import Reasoning
from toolaware.llm import LLMReply, ToolCall


@tool(read_only=True)
def double(number: int):
    return number * 2


def with_trouble(app, trouble):
    """Answers `{(method, nth request): status}` in the provider's place."""
    seen = Counter()

    @app.middleware("http")
    async def intercept(request, call_next):
        seen[request.method] += 1
        status = trouble.get((request.method, seen[request.method]))
        return Response(status_code=status) if status else await call_next(request)

    return app


async def test_a_turn_is_pending_until_the_provider_answers():
    asked, release = asyncio.Event(), asyncio.Event()

    async def late(request):
        asked.set()
        await release.wait()
        assert (request.tools[0].name, request.messages[-1].role) == ("double", "user")
        return LLMReply(tool_calls=(ToolCall("double", {"number": 21}, "c1"),), reasoning=thought)

    thought = Reasoning(maker="late", data=["Twice 21."])
    provider = job_queue(llm := scripted(selector=late))
    async with serving(provider) as url, pipeline(LateLLM(url, 0.001), [double]) as app:
        turn_id = await app.submit("Double 21", user="ada")
        await asked.wait()
        assert (await app.poll(turn_id, user="ada")).status == "pending"
        release.set()
        *_, done = [event async for event in app.watch(turn_id, user="ada")]
    assert (done.result.status, done.result.reply, done.result.trace.steps[0].result) == (
        "completed",
        "Done.",
        42,
    )
    reasoning, call, result = llm.calls[-1].transcript[-3:]
    assert (reasoning.reasoning, call.call_id, result.call_id, result.text) == (thought, "c1", "c1", "42")
    assert done.result.usage.input_tokens > 0
    assert provider.state.jobs == {}


async def test_a_refused_job_is_sent_again_but_a_failed_poll_makes_no_second_job():
    llm = scripted()
    trouble = {("POST", 1): 503, ("GET", 1): 502, ("GET", 2): 429}
    async with serving(with_trouble(job_queue(llm), trouble)) as url:
        turn = await pipeline(LateLLM(url, 0.001), enabled=False).run("Hi")
    assert (turn.status, phases(llm)) == ("completed", ["composer"])


async def test_a_lost_or_failed_job_fails_the_turn():
    llm = scripted(composer=RuntimeError("out of memory"))
    async with serving(with_trouble(job_queue(llm), {("GET", 1): 404})) as url:
        app = pipeline(LateLLM(url, 0.001), enabled=False)
        turns = [await app.run("Hi"), await app.run("Hi")]
    assert [(turn.status, turn.error.code) for turn in turns] == [("failed", "model_error")] * 2


async def test_cancelling_the_turn_withdraws_its_job():
    polled = asyncio.Event()
    provider = job_queue(scripted(composer=lambda request: asyncio.Event().wait()))

    @provider.middleware("http")
    async def notice(request, call_next):
        if request.method == "GET":
            polled.set()
        return await call_next(request)

    async with serving(provider) as url, pipeline(LateLLM(url, 0.001), enabled=False) as app:
        turn_id = await app.submit("Hi", user="ada")
        await polled.wait()
        assert len(provider.state.jobs) == 1
        assert (await app.cancel(turn_id, user="ada")).status == "cancelled"
        assert provider.state.jobs == {}


@pytest.mark.heavy
def test_the_command_prints_the_reply():
    with example("late_provider", step=("orders.status", {"order": 1042})) as process:
        assert process.communicate(timeout=60)[0] == "completed: Done.\n"
