import json

import pytest

from tests.support.turns import NEEDS_TOOLS, NO_TOOLS, phases, pipeline, prompt, scripted
from toolaware import ContextBundle, RouterDecision, Tool
from toolaware.llm import LLMReply
from toolaware.phases import LLMRouter
from toolaware.testing import FakeLLM, make_turn

TOOLS = [Tool("clock.now", "The time.", handler=lambda: "noon", read_only=True)]
GOOD = json.dumps(NEEDS_TOOLS)


async def decide(llm):
    return await LLMRouter().decide(make_turn(llm=llm, tools=TOOLS), ContextBundle(user_message="Time?"))


@pytest.mark.parametrize(
    "text",
    [
        GOOD,
        f"```json\n{GOOD}\n```",
        f"Sure, here {{as asked}} it is: {GOOD} Anything else?",
        f'<think>Maybe {{"needs_tools": false}} or {{ not</think>\n{GOOD}',
        f'Maybe {{"needs_tools": false}}?</think>{GOOD}',
        GOOD[:-1] + ",}",
        GOOD[:-1] + ', "needs": null}',
        repr(NEEDS_TOOLS),
        f"\ufeff{GOOD}\r\n",
    ],
)
async def test_what_can_be_repaired_locally_costs_no_second_call(text):
    llm = FakeLLM(router=text)
    assert await decide(llm) == RouterDecision(**NEEDS_TOOLS)
    assert len(llm.calls) == 1


@pytest.mark.parametrize("value", ['```json\n{"a": [1,]}\n```', "it's </think> {not} ,} over"])
async def test_a_repair_leaves_string_values_unchanged(value):
    assert (await decide(FakeLLM(router={**NEEDS_TOOLS, "rationale": value}))).rationale == value


@pytest.mark.parametrize(
    ("first", "error"),
    [
        ("I think so", "no JSON object"),
        ('{"needs_tools": "perhaps"}', "needs_tools: Input should be a valid boolean"),
        ('{"answer": {"needs_tools": false}, "more": "cut of', "not complete"),
        ('{"a":' * 5000 + "1" + "}" * 5000, "cannot be used"),
    ],
)
async def test_other_output_is_asked_for_again_with_the_error(first, error):
    llm = FakeLLM(router=[first, NEEDS_TOOLS])
    assert (await decide(llm)).needs_tools
    assert error in llm.calls[1].text


async def test_after_one_retry_the_turn_falls_back_and_says_so():
    llm = scripted(router="not JSON", composer="Hello.")
    turn = await pipeline(llm, TOOLS, mode="full").run("Time?")
    assert (turn.status, turn.error.code) == ("degraded", "bad_output")
    assert phases(llm) == ["router", "router", "composer"]
    assert turn.reply.startswith("Hello.\n\nNote: ")
    assert "no live data" in turn.reply


async def test_the_retry_can_be_switched_off():
    llm = scripted(router=["not JSON", NO_TOOLS])
    assert (await pipeline(llm, TOOLS, retry_parse=False, mode="full").run("Time?")).status == "degraded"


@pytest.mark.parametrize(("finish", "code"), [("length", "output_cut"), ("refusal", "model_refused")])
@pytest.mark.parametrize("mode", ["fast", "full"])
async def test_a_cut_or_refused_answer_is_not_retried(finish, code, mode):
    llm = scripted(router=LLMReply(text=GOOD, finish=finish))
    turn = await pipeline(llm, TOOLS, mode=mode).run("Time?")
    assert (turn.error.code, phases(llm)) == (code, ["router", "composer"])


async def test_with_no_callable_tool_there_is_no_model_call():
    llm = FakeLLM(composer="I have no clock.")
    turn = await pipeline(llm, TOOLS, gate={"deny": ["clock.*"]}).run("Time?")
    assert (turn.status, turn.decision.needs_tools) == ("completed", False)
    assert "clock.now" not in prompt(llm, "composer")
