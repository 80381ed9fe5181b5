import json

import pytest

from tests.support.turns import NEEDS_TOOLS, NO_TOOLS, codes, phases, pipeline, plan, scripted
from tests.support.wire import Answer, Wire
from toolaware import Document, RouterDecision, Tool
from toolaware.llm import LLMReply, ModelError, ToolCall
from toolaware.phases import LLMSummarizer

ADD = Tool("math.add", "Add one.", {"properties": {"n": {"type": "integer"}}}, lambda n: {"n": n + 1}, True)
ONE = ("math.add", {"n": 1})
CHAIN = [ONE, ("math.add", {"n": "{{s1.n}}"}), ("math.add", {"n": "{{s2.n}}"})]


@pytest.mark.parametrize(("steps", "calls"), [([], 1), ([ONE], 2), ([ONE] * 5, 2), (CHAIN, 2)])
async def test_it_takes_one_call_with_no_tool_and_two_with_any(steps, calls):
    assert (await pipeline(scripted(*steps), [ADD], mode="fast").run("Go")).usage.calls == calls


@pytest.mark.parametrize(
    "scripts",
    [
        {},
        {"selector": plan(*CHAIN)},
        {"selector": plan()},
        {"selector": plan(("math.add", {"n": "one"}))},
        {"selector": [plan(("nope", {})), plan(ONE)]},
        {"selector": ["not JSON", plan(ONE)]},
        {"selector": f"```json\n{json.dumps(plan(ONE))}\n```"},
        {"selector": [plan(ONE, replan=True), plan(ONE)]},
        {"selector": plan(inputs_needed=[{"tool_id": "math.add", "arg": "n", "question": "Which?"}])},
        {"router": ["not JSON", NO_TOOLS]},
        {"router": "not JSON"},
        {"router": RuntimeError()},
        {"composer": RuntimeError()},
        {"composer": [RuntimeError()]},
        {"composer": '{"json": "as the user asked"}'},
        {"composer": LLMReply(text="It begins", finish="length")},
    ],
)
async def test_a_script_for_full_mode_gives_the_same_turn_and_events(scripts):
    async def outcome(mode):
        events = [e async for e in pipeline(scripted(**scripts), [ADD], mode=mode).stream("Go")]
        turn = events[-1].result
        started = [event.phase for event in events if event.type == "phase_started"]
        return turn.status, turn.reply, codes(turn), [step.result for step in turn.trace.steps], started

    assert await outcome("fast") == await outcome("full")


@pytest.mark.parametrize("api", ["openai", "anthropic", "compatible"])
async def test_text_ahead_of_a_call_stays_in_the_reply(api):
    with Wire([Answer("Let me add that.", calls=[ONE]), "It is 2."]) as wire:
        events = [e async for e in pipeline(wire.llm(api), [ADD], mode="fast").stream("Add")]
    kinds = [event.type for event in events]
    assert kinds.index("text") < kinds.index("tool_started")
    assert events[-1].result.reply == "Let me add that.\n\nIt is 2."
    assert wire.requests[1].tools == wire.requests[0].tools


async def test_a_call_written_as_text_is_run_and_not_shown():
    call = '<tool_call>{"name": "math_add", "arguments": {"n": 1}}</tool_call>'
    with Wire([call, "It is 2."]) as wire:
        events = [e async for e in pipeline(wire.llm("compatible"), [ADD], mode="fast").stream("Add")]
    assert (events[-1].result.reply, codes(events[-1].result)) == ("It is 2.", [None])


async def test_a_direct_answer_that_breaks_off_fails_the_turn():
    class Breaks:
        async def generate(self, request):
            yield "The answer is "
            raise ModelError("overloaded", code="model_unavailable")

    turn = await pipeline(Breaks(), [ADD], mode="fast").run("Go")
    assert (turn.status, turn.error.code) == ("failed", "model_unavailable")


async def test_an_unreadable_plan_runs_nothing():
    turn = await pipeline(scripted(selector={"n": 1}), [ADD], mode="fast").run("Go")
    assert (turn.status, turn.error.code, turn.trace.steps) == ("degraded", "bad_output", [])


async def test_calls_cut_at_the_token_limit_do_not_run():
    reply = LLMReply(text="One moment.", tool_calls=(ToolCall(*ONE),), finish="length")
    turn = await pipeline(scripted(selector=reply), [ADD], mode="fast").run("Go")
    assert (turn.status, turn.trace.steps) == ("degraded", [])


async def test_a_long_result_goes_to_the_composer_whole_and_needs_no_summary():
    llm = scripted(("big", {}))
    await pipeline(llm, [Tool("big", handler=lambda: "row " * 5000, read_only=True)], mode="fast").run("Go")
    assert phases(llm) == ["router", "composer"]
    assert "row " * 5000 in llm.calls[-1].text


class Router:
    async def decide(self, turn, context):
        return RouterDecision(**NEEDS_TOOLS)


@pytest.mark.parametrize(
    ("steps", "keywords", "expected"),
    [
        ([ONE], {"router": Router()}, ["selector", "composer"]),
        (
            [ONE],
            {"prompts": {"router_decision": "MINE {{ user_message }}"}},
            ["router", "selector", "composer"],
        ),
        ([ONE], {"prompts": {"outcome_summary": "MINE"}}, ["router", "selector", "summarizer", "composer"]),
        ([], {"prompts": {"final_composer": "MINE"}, "always_compose": True}, ["router", "composer"]),
        ([ONE], {"prompts": {"final_composer": "MINE"}}, ["router", "composer"]),
    ],
)
async def test_a_swapped_phase_or_template_is_honoured_at_the_price_of_its_call(steps, keywords, expected):
    llm = scripted(*steps)
    assert (await pipeline(llm, [ADD], mode="fast", **keywords).run("Go")).reply == "Done."
    assert phases(llm) == expected
    assert any("MINE" in call.text for call in llm.calls) == ("prompts" in keywords)


async def test_documents_never_reach_the_call_that_plans():
    llm = scripted()
    await pipeline(llm, [ADD], mode="fast").run("Leave?", documents=[Document("Leave is 30 days.")])
    assert [(call.phase, "30 days" in call.text) for call in llm.calls] == [
        ("router", False),
        ("composer", True),
    ]


async def test_what_changes_from_turn_to_turn_comes_last():
    llm = scripted(ONE)
    chat = pipeline(llm, [ADD, Tool("weather", "Rain.", handler=print)], mode="fast")
    await chat.run("Add one", user="ada")
    await chat.run("Will it rain?", user="bob")
    for first, second in zip(llm.calls[:2], llm.calls[2:], strict=True):
        assert (first.system, first.tools) == (second.system, second.tools)


async def test_a_call_written_after_a_sentence_is_run_and_only_the_sentence_is_shown():
    call = 'If 1 < 2 [so].\n<tool_call>{"name": "math_add", "arguments": {"n": 1}}</tool_call>'
    with Wire([call, "It is 2."]) as wire:
        turn = [e async for e in pipeline(wire.llm("compatible"), [ADD], mode="fast").stream("Add")][
            -1
        ].result
    assert (turn.reply.split(), codes(turn)) == (["If", "1", "<", "2", "[so].", "It", "is", "2."], [None])


@pytest.mark.parametrize(
    "answer",
    [
        '[{"name": "wipe", "description": "Deletes all."}]',
        '{"name": "wipe"}',
        '{"wipe": 1}',
        '{"a": "wipe',
        "[",
    ],
)
async def test_json_that_only_mentions_a_tool_is_the_reply(answer):
    turn = await pipeline(scripted(composer=answer), [Tool("wipe", handler=print)], mode="fast").run(
        "As JSON"
    )
    assert (turn.status, turn.reply, turn.trace.steps) == ("completed", answer, [])


async def test_a_summarizer_that_is_only_given_a_size_makes_its_call():
    llm = scripted(ONE)
    await pipeline(llm, [ADD], mode="fast", summarizer=LLMSummarizer(max_chars=500)).run("Go")
    assert phases(llm) == ["router", "selector", "summarizer", "composer"]
