"""The conversations benchmark, on made-up data: each of its checks can fail."""

import json

import pytest

from benchmarks.conversations import model, notes, report
from benchmarks.conversations import stage as judge
from benchmarks.conversations.bill import Bill
from benchmarks.conversations.players import run_loop, run_pipeline
from benchmarks.conversations.recordings import Conversation, out_of_reach, read_exchanges
from benchmarks.conversations.wire import Answer, Request
from toolaware import Settings
from toolaware.guards import PermissionGate

TOKEN = "made-up-7731"
FIND = {"name": "find", "arguments": {"who": "ada_1"}, "result": {"order": "ORD-7", "access_token": TOKEN}}
CANCEL = {
    "name": "cancel",
    "arguments": {"order": "ORD-7", "access_token": TOKEN},
    "result": "refund R-55 is on its way",
}
TURN = {"user": "I am ada_1. Cancel my order.", "calls": [FIND, CANCEL], "reply": "Your refund is R-55."}
TOLD = TURN | {"user": "I am ada_1. Cancel ORD-7."}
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
SEARCH = {"name": "more", "description": "Search for other tools.", "parameters": {"required": ["q"]}}


def conversation(*turns):
    return Conversation("made-up", "", TOOLS, read_exchanges(turns or [TURN]))


def exchange(turn=TURN):
    return conversation(turn).exchanges[0]


def reasons(outcome):
    return {reason for reason, _ in outcome.misses}


def said(role, text):
    return {"role": role, "content": text}


def answered(call, result=None):
    """The messages of a call and its result."""
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
    return [
        {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]},
        {"role": "tool", "tool_call_id": "c", "content": json.dumps(result or call["result"])},
    ]


def request(*messages, user=TURN["user"], tools=TOOLS, **body):
    definitions = [{"function": tool} for tool in tools]
    return Request({"messages": [said("user", user), *messages], "tools": definitions, **body})


def names(answer):
    return [name for name, _ in answer.calls]


def stage_after(*ran, **options):
    """A stage in the middle of `TURN`."""
    stage, made_up = judge.Stage(batched=True, **options), conversation()
    stage.begin_conversation(made_up)
    stage.begin_turn(made_up.exchanges[0])
    for call in ran:
        stage.run_tool(call["name"], call["arguments"])
    return stage


def test_a_round_ends_where_a_call_needs_its_results_and_credentials_do_not_count():
    assert [[call.copies for call in calls] for calls in exchange().rounds] == [[{"ada_1"}], [{"ORD-7"}]]
    assert exchange().reply_copies == {"R-55"}
    assert len(exchange(TOLD).rounds) == 1


@pytest.mark.parametrize(("batched", "calls"), [(True, ["find", "cancel"]), (False, ["find"])])
def test_the_model_calls_in_batches_or_one_at_a_time(batched, calls):
    assert names(model.answer(request(), exchange(TOLD), batched)) == calls


@pytest.mark.parametrize(
    ("messages", "calls"),
    [
        (answered(FIND), ["cancel"]),
        ([*answered(FIND), said("user", "It is noon.")], ["cancel"]),
        ([*answered(FIND), *answered(CANCEL | {"arguments": {"order": "ORD-7", "access_token": "*"}})], []),
        ([said("user", f"find -> {json.dumps(FIND['result'])}")], ["find"]),
        (answered(FIND)[:1], ["find"]),
        ([*answered(FIND), said("assistant", "Found."), said("user", TURN["user"])], ["find"]),
    ],
    ids=["a result", "a note after it", "a masked credential", "pasted", "unanswered", "an earlier turn's"],
)
def test_only_a_tool_message_of_this_turn_tells_the_model_that_a_call_is_done(messages, calls):
    assert names(model.answer(request(*messages), exchange(), batched=True)) == calls


@pytest.mark.parametrize("body", [{"tools": []}, {"tool_choice": "none"}])
def test_a_model_that_may_call_nothing_replies(body):
    assert model.answer(request(**body), exchange(), batched=True) == Answer(TURN["reply"])


def test_the_model_fills_a_schema_and_summarises_when_asked():
    kinds = {"wants_tools": "boolean", "goal": "string", "notes": "array", "score": "number"}
    schema = {"type": "object", "properties": {name: {"type": kind} for name, kind in kinds.items()}}
    formatted = request(tools=[], response_format={"json_schema": {"schema": schema}})
    filled = json.loads(model.answer(formatted, exchange(), batched=True).text)
    assert filled == {"wants_tools": True, "goal": TURN["user"], "notes": [], "score": 1}
    asked = request(said("system", "Summarise this."), tools=[])
    assert model.answer(asked, exchange(), batched=True).text == "Mentioned: ada_1"


def test_a_missing_tool_is_searched_for_once_with_a_tool_that_says_it_can():
    stage = stage_after()
    assert stage.answer(request(tools=[SEARCH])).calls == (("more", {"q": "find who"}),)
    assert stage.outcome.misses == []
    searched = answered({"name": "more", "arguments": {"q": "find who"}, "result": "Nothing."})
    stage.answer(request(*searched, tools=[SEARCH]))
    assert reasons(stage.outcome) == {judge.NOT_OFFERED}


def test_a_repeated_call_is_a_miss():
    assert reasons(stage_after(FIND, FIND).outcome) == {judge.RAN_AGAIN}


@pytest.mark.parametrize(("result", "missed"), [("order:\nORD-7", set()), ("ORD-77", {judge.CALL_BLIND})])
def test_a_call_must_be_shown_what_it_copies(result, missed):
    stage = stage_after(FIND)
    stage.answer(request(*answered(FIND, result)))
    assert reasons(stage.outcome) == missed


@pytest.mark.parametrize(
    ("result", "got", "missed"),
    [
        ("R-55", TURN["reply"], set()),
        ("(cut)", TURN["reply"], {judge.REPLY_BLIND}),
        ("R-55", "Something else.", {judge.NO_REPLY}),
    ],
)
def test_the_reply_must_be_shown_what_it_copies_and_reach_the_user(result, got, missed):
    stage = stage_after(FIND, CANCEL)
    stage.answer(request(*answered(FIND), *answered(CANCEL, result)))
    stage.end_turn(got)
    assert reasons(stage.outcome) == missed


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_output_outside_a_result_is_counted(role):
    stage = stage_after(FIND, CANCEL)
    results = [*answered(FIND), *answered(CANCEL)]
    stage.answer(request(*results))
    stage.answer(request(*results, said("assistant", TURN["reply"])))
    assert stage.outcome.strays == 0
    stage.answer(request(*results, said(role, "The tool said: on its way")))
    assert stage.outcome.strays == 1


@pytest.mark.parametrize(
    ("user", "calls"), [("ada_1, ord-7", ["find", "cancel"]), ("ada_1", ["find"]), ("ORD-7", [])]
)
def test_the_second_planner_goes_only_as_far_as_it_was_shown(user, calls):
    stage = stage_after(FIND, second_planner=True)
    assert names(stage.answer(request(*answered(FIND)))) == ["cancel"]
    assert names(stage.answer(request(user=user))) == calls
    assert (stage.outcome.calls, stage.outcome.misses) == (2, [])


def test_the_longest_start_shared_with_any_earlier_request_costs_a_tenth():
    bill = Bill()
    for text in ("a" * 100 + "b" * 100, "c" * 100 + "b" * 100, "a" * 100 + "d" * 100):
        bill.add(text)
    assert bill.input == pytest.approx(200 + 200 + (10 + 100))


@pytest.mark.parametrize(
    ("calls", "limits", "why"),
    [
        ([FIND, CANCEL], {}, None),
        ([CANCEL | {"arguments": {"order": 7}}], {}, "an invalid call"),
        ([FIND, CANCEL], {"max_steps": 1}, "over the step limit"),
    ],
)
def test_what_no_pipeline_can_do_is_told_apart(calls, limits, why):
    assert out_of_reach(conversation(TURN | {"calls": calls}), Settings(**limits)) == why


@pytest.mark.parametrize(("batched", "calls"), [(True, 2), (False, 3)])
async def test_the_textbook_loop_finishes(batched, calls):
    [outcome] = await run_loop([conversation(TOLD)], batched=batched)
    assert (outcome.misses, outcome.calls, outcome.strays) == ([], calls, 0)


@pytest.mark.parametrize(("batched", "missed"), [(True, False), (False, True)])
async def test_a_pipeline_that_stops_after_one_round_does_not_finish(batched, missed):
    [outcome] = await run_pipeline([conversation(TOLD)], batched=batched, settings=Settings(max_rounds=1))
    assert (judge.NOT_RUN in reasons(outcome)) == missed


async def test_a_tool_that_is_kept_back_is_neither_offered_nor_run():
    gate = PermissionGate(allow=["find"])
    [outcome] = await run_pipeline([conversation(TOLD)], batched=True, permissions=gate)
    assert reasons(outcome) >= {judge.NOT_OFFERED, judge.NOT_RUN}


async def test_a_reply_that_no_model_wrote_is_a_miss():
    class Canned:
        async def compose(self, turn, context, summary):
            yield "Done."

    [outcome] = await run_pipeline([conversation(TOLD)], batched=True, composer=Canned())
    assert reasons(outcome) == {judge.NO_REPLY}


@pytest.mark.parametrize("how", [{}, {"own_history": True}, {"stream": True}], ids=str)
@pytest.mark.parametrize("mode", report.MODES)
async def test_a_conversation_finishes_with_its_pause_approved(mode, how):
    made_up = conversation(TURN, {"user": "Which was it?", "calls": [], "reply": "ORD-7"})
    [outcome] = await run_pipeline([made_up], batched=False, settings=Settings(mode=mode), **how)
    assert (outcome.misses, outcome.asked) == ([], 1)


@pytest.mark.parametrize("batched", [True, False])
async def test_default_settings_make_the_calls_of_the_loop_and_keep_output_in_results(batched):
    made_up = [conversation(TOLD, {"user": "Thanks", "calls": [], "reply": "Gladly."})]
    [ours], [loop] = await run_pipeline(made_up, batched=batched), await run_loop(made_up, batched=batched)
    assert (ours.misses, ours.calls, ours.strays) == ([], loop.calls, 0)


@pytest.mark.parametrize(
    ("open_world", "group", "asked"), [(True, "bank", ["track"]), (True, "shop", []), (False, "bank", [])]
)
async def test_a_read_that_takes_one_servers_output_to_another_is_counted(open_world, group, asked):
    track = {"name": "track", "arguments": {"order": "ORD-7"}, "result": "shipped"}
    made_up = conversation(TURN | {"calls": [FIND, track], "reply": "Shipped."})
    made_up.tools = [*TOOLS, TOOLS[0] | {"name": "track", "group": group}]
    [outcome] = await run_pipeline([made_up], batched=True, open_world=open_world)
    assert ([step.tool_id for step in outcome.reads_asked], outcome.asked, outcome.misses) == (asked, 0, [])


def test_the_command_prints_each_run(tmp_path, capsys):
    files = {
        "conversation_tools": TOOLS,
        "conversations_shop": [{"id": "shop_1", "groups": ["shop"], "turns": [TURN]}],
        "bfcl_tools": [{"name": name, "description": "", "parameters": {}} for name in ("find", "other")],
    }
    for name, rows in files.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report.main([str(tmp_path)])
    printed = capsys.readouterr().out
    assert printed.count("| finished, of 1 | 1 | 1 | 1 |") == 4
    assert "3 tools registered" in printed
    assert "| fast | single | off | 1 (100%) | 3 | 1 |" in printed
    assert "| fast | single | open_world | 0 (0.0%) | 1 |" in printed


@pytest.mark.parametrize(
    ("run", "asked", "calls"),
    [
        ("not declared", 1, 3),
        ("declared", 0, 3),
        ("declared; read in one of four", 1, 4),
        ("the same, with the cross-check", 0, 5),
    ],
)
async def test_a_declared_note_makes_a_write_ask_only_once_it_is_read(run, asked, calls):
    plain = [FIND | {"result": {"order": "ORD-7"}}, CANCEL | {"arguments": {"order": "ORD-7"}}]
    [outcome] = await notes.run([conversation(TOLD | {"calls": plain})], False, *notes.RUNS[run])
    assert (outcome.misses, outcome.asked, outcome.calls) == ([], asked, calls)
