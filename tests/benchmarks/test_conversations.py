"""The conversations benchmark, on made-up data: each of its checks can fail."""

import json

import pytest

from benchmarks import conversations as measure
from toolaware import Settings
from toolaware.guards import PermissionGate
from toolaware.llm import LLMRequest, PromptMessage, ToolCall, ToolSpec

TOKEN = "made-up-7731"
FIND = {"name": "find", "arguments": {"who": "ada_1"}, "result": {"order": "ORD-7", "access_token": TOKEN}}
CANCEL = {"name": "cancel", "arguments": {"order": "ORD-7", "access_token": TOKEN}, "result": "refund R-55"}
TURN = {"user": "I am ada_1. Cancel my order.", "calls": [FIND, CANCEL], "reply": "Your refund is R-55."}
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}
TOOLS = [
    {
        "name": name,
        "description": f"It can {name}.",
        "parameters": SCHEMA,
        "group": "shop",
        "read_only": reads,
    }
    for name, reads in (("find", True), ("cancel", False))
]


def conversation(*turns):
    return measure.Conversation("made-up", "", TOOLS, measure.read_exchanges(turns or [TURN]))


def reasons(misses):
    return {reason for reason, _ in misses}


async def stand_in(*ran):
    """A stand-in in the middle of `TURN`, after these calls."""
    model, made_up = measure.StandIn(), conversation()
    model.begin_conversation(made_up)
    model.begin_turn(made_up.exchanges[0])
    for call in ran:
        await model.tool(next(t for t in TOOLS if t["name"] == call["name"])).handler(**call["arguments"])
    return model


async def ask(model, phase, text, *tools, **options):
    specs = tuple(ToolSpec(name, "", {}) for name in tools)
    request = LLMRequest(phase, "", (PromptMessage("user", text),), tools=specs, **options)
    return [reply async for reply in model.generate(request)][-1]


def test_a_round_ends_where_a_call_needs_its_results_and_credentials_do_not_count():
    [exchange] = conversation().exchanges
    assert [[call.copies for call in calls] for calls in exchange.rounds] == [[{"ada_1"}], [{"ORD-7"}]]
    assert exchange.reply_copies == {"R-55"}
    [told] = conversation(TURN | {"user": "I am ada_1. Cancel ORD-7."}).exchanges
    assert len(told.rounds) == 1


@pytest.mark.parametrize("own_history", [False, True])
@pytest.mark.parametrize("mode", measure.MODES)
async def test_a_conversation_is_replayed_with_its_pause_approved(mode, own_history):
    made_up = conversation(TURN, {"user": "Which was it?", "calls": [], "reply": "R-55"})
    [outcome] = await measure.run_pipeline([made_up], settings=Settings(mode=mode), own_history=own_history)
    assert (outcome.misses, outcome.asked) == ([], 1)
    assert measure.run_loop([made_up])[0].calls == {"loop": 4}


async def test_a_tool_that_is_kept_back_is_neither_offered_nor_run():
    [outcome] = await measure.run_pipeline([conversation()], permissions=PermissionGate(allow=["find"]))
    assert reasons(outcome.misses) >= {"a tool was not offered", "a call did not run"}


async def test_a_reply_that_no_model_wrote_is_a_miss():
    class Canned:
        async def compose(self, turn, context, summary):
            yield "Done."

    [outcome] = await measure.run_pipeline([conversation()], composer=Canned())
    assert reasons(outcome.misses) == {"the model was not asked for the reply"}


async def test_a_repeated_call_is_a_miss():
    assert reasons((await stand_in(FIND, FIND)).misses) == {"a call ran twice, or with other arguments"}


@pytest.mark.parametrize(("text", "shown"), [('"order:\\nORD-7"', True), ("ORD-77", False), ("", False)])
async def test_the_planner_must_be_shown_what_it_copies(text, shown):
    model = await stand_in(FIND)
    await ask(model, "selector", text, "cancel")
    assert reasons(model.misses) == (set() if shown else {"the planner was not shown an identifier"})


@pytest.mark.parametrize(("phase", "tools"), [("composer", ()), ("selector", ("find",))])
@pytest.mark.parametrize("text", ["refund R-55", "refund"])
async def test_whoever_replies_must_be_shown_what_the_reply_copies(phase, tools, text):
    model = await stand_in(FIND, CANCEL)
    assert (await ask(model, phase, text, *tools, may_reply=bool(tools))).text == TURN["reply"]
    assert reasons(model.misses) == (
        set() if "R-55" in text else {"the composer was not shown an identifier"}
    )


async def test_what_is_missing_is_looked_up_once():
    model = await stand_in(FIND)
    request = ("selector", "s1 find: (cut)", measure.FIND_TOOLS, measure.READ_RESULT)
    assert (await ask(model, *request)).tool_calls == (
        ToolCall(measure.FIND_TOOLS, {"query": "It can cancel."}),
        ToolCall(measure.READ_RESULT, {"step": "s1", "find": "ORD-7"}),
    )
    assert model.misses == []
    await ask(model, *request)
    assert reasons(model.misses) == {"a tool was not offered", "the planner was not shown an identifier"}


@pytest.mark.parametrize(
    ("text", "tool", "repeats"),
    [("Cancel ord-7", "cancel", True), ("Cancel my order", "cancel", False), ("Cancel ORD-7", "find", False)],
)
async def test_the_second_planner_repeats_only_what_it_was_shown(text, tool, repeats):
    model = await stand_in(FIND)
    planned = (await ask(model, "selector", "ORD-7", "cancel")).tool_calls
    assert (await ask(model, "cross_check", text, tool)).tool_calls == (planned if repeats else ())


def test_the_longest_start_shared_with_any_earlier_request_costs_a_tenth():
    bill = measure.Bill()
    for tools, system in (("a" * 99, "b" * 100), ("c" * 99, "b" * 100), ("a" * 99, "d" * 100)):
        bill.add("selector", tools, system, [])
    assert bill.input == pytest.approx(200 + 200 + (10 + 100))


@pytest.mark.parametrize(
    ("calls", "limits", "why"),
    [
        ([FIND, CANCEL], {}, None),
        ([CANCEL | {"arguments": {"order": 7}}], {}, "an invalid call"),
        ([FIND, CANCEL], {"max_steps": 1}, "over the step limit"),
        ([FIND, CANCEL], {"max_rounds": 1}, "more rounds than max_rounds"),
    ],
)
def test_what_no_pipeline_can_do_is_told_apart(calls, limits, why):
    assert measure.out_of_reach(conversation(TURN | {"calls": calls}), Settings(**limits)) == why


def test_the_command_prints_each_run(tmp_path, capsys):
    files = {
        "conversation_tools": TOOLS,
        "conversations_shop": [{"id": "shop_1", "groups": ["shop"], "turns": [TURN]}],
        "bfcl_tools": [{"name": name, "description": "", "parameters": {}} for name in ("find", "other")],
    }
    for name, rows in files.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    measure.main([str(tmp_path)])
    printed = capsys.readouterr().out
    assert printed.count("| possible, of 1 | 1 | 1 | 1 |") == 2
    assert "3 tools registered" in printed
    assert "| fast | off | 1 (100%) |" in printed
