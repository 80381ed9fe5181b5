import json
from datetime import date

import pytest

from tests.support.turns import NEEDS_TOOLS, codes, phases, pipeline, plan, prompt, scripted
from toolaware import Tool, tool
from toolaware.llm import LLMReply, ToolCall


@pytest.fixture
def calls():
    return []


@pytest.fixture
def tools(calls):
    @tool(name="calendar.listEvents", read_only=True)
    def list_events(day: date, tags: list[str] = (), limit: int = 5):
        calls.append(("list", day, list(tags), limit))
        return {"first": "e1"}

    @tool(name="mail.send")
    def send(to: str, body: str = ""):
        calls.append(("send", to, body))

    @tool(read_only=True)
    def now():
        calls.append(("now",))

    return [list_events, send, now]


def native(*pairs, finish="stop"):
    return LLMReply(tool_calls=tuple(ToolCall(*pair) for pair in pairs), finish=finish)


LISTED = ("list", date(2027, 1, 4), [], 5)
ARGS = {"day": "2027-01-04"}


@pytest.mark.parametrize(
    "reply",
    [
        native(("calendar.listEvents", ARGS)),
        native(("calendar.listEvents", json.dumps(ARGS))),
        native(("calendar.listEvents", json.dumps(json.dumps(ARGS)))),
        native(("calendar.listEvents", {**ARGS, "limit": None, "tags": "[]"})),
        f"<tool_call>{json.dumps({'name': 'calendar_listEvents', 'arguments': ARGS})}</tool_call>",
        json.dumps(
            {"tool_calls": [{"function": {"name": "calendar.listEvents", "arguments": json.dumps(ARGS)}}]}
        ),
        f"Here is the plan:\n```json\n{json.dumps(plan(('calendar.listEvents', ARGS)))}\n```",
    ],
)
async def test_each_way_that_models_write_a_call_is_read(reply, tools, calls):
    llm = scripted(selector=reply)
    assert (await pipeline(llm, tools).run("Monday?")).status == "completed"
    assert (calls, phases(llm)) == ([LISTED], ["router", "composer"])


@pytest.mark.parametrize("arguments", ["", None, "null", "{}"])
async def test_no_arguments_are_an_empty_object(arguments, tools, calls):
    await pipeline(scripted(selector=native(("now", arguments))), tools).run("Time?")
    assert calls == [("now",)]


async def test_the_turn_numbers_the_steps_whatever_the_model_says(tools):
    steps = [{"id": "s9", "tool_id": "now"}, {"id": "s9", "tool_id": "now"}]
    turn = await pipeline(scripted(selector={"plan_steps": steps}), tools).run("Time?")
    assert [step.step_id for step in turn.trace.steps] == ["s1", "s2"]


@pytest.mark.parametrize(
    "reply",
    [
        native(("mail.send", {"to": "a@example.com"}), finish="length"),
        native(("mail.send", '{"to": "a@example.com", "body": "Dear')),
        '{"plan_steps": [{"tool_id": "mail.send", "args": {"to": "a@example.com"}}, {"tool_id": "ma',
    ],
)
async def test_a_plan_that_was_cut_off_is_never_completed(reply, tools, calls):
    assert (await pipeline(scripted(selector=reply), tools).run("Mail")).status == "degraded"
    assert calls == []


async def test_an_invalid_plan_gets_one_repair_with_the_validators_message(tools, calls):
    llm = scripted(
        selector=[plan(("calendar.listEvents", {"day": "Monday"})), plan(("calendar.listEvents", ARGS))]
    )
    assert (await pipeline(llm, tools).run("Monday?")).status == "completed"
    assert "'Monday' is not a 'date'" in prompt(llm, "selector")
    assert calls == [LISTED]


@pytest.mark.parametrize(
    ("step", "code"),
    [(("calendar.listEvents", {"day": 5}), "invalid_args"), (("no.such_tool", {}), "denied")],
)
async def test_a_step_that_stays_invalid_does_not_run_and_the_rest_do(step, code, tools, calls):
    llm = scripted(step, ("now", {}))
    turn = await pipeline(llm, tools).run("Monday?")
    assert (turn.status, codes(turn), calls) == ("degraded", [code, None], [("now",)])
    assert phases(llm) == ["router", "selector", "composer"]


async def test_a_missing_argument_is_asked_of_the_user_and_not_of_the_model(tools, calls):
    llm = scripted(("mail.send", {"body": "Hi"}))
    turn = await pipeline(llm, tools).run("Send hi")
    need = turn.plan.inputs_needed[0]
    assert (turn.status, need.tool_id, need.arg, turn.reply) == (
        "needs_input",
        "mail.send",
        "to",
        need.question,
    )
    assert (codes(turn), calls, phases(llm), turn.error) == (["not_run"], [], ["router"], None)


async def test_a_question_by_code_gives_the_arguments_description():
    schema = {"properties": {"to_city": {"description": "Where the\n parcel goes."}}, "required": ["to_city"]}
    turn = await pipeline(scripted(selector=plan(("ship", {}))), [Tool("ship", "", schema, dict)]).run(
        "Ship it"
    )
    assert turn.reply == 'What should "Where the parcel goes" be for ship?'


async def test_while_input_is_needed_only_complete_independent_reads_run(tools, calls):
    steps = [
        ("calendar.listEvents", {}),
        ("calendar.listEvents", ARGS),
        ("calendar.listEvents", {"day": "{{s1.first}}"}),
        ("mail.send", {"to": "a@example.com"}),
    ]
    need = {"tool_id": "calendar.listEvents", "arg": "day", "question": "Which other day?"}
    turn = await pipeline(scripted(selector=plan(*steps, inputs_needed=[need])), tools).run("Two days")
    assert (turn.status, turn.reply) == ("needs_input", "Done.\n\nWhich other day?")
    assert (codes(turn), calls) == (["not_run", None, "not_run", "not_run"], [LISTED])


async def test_a_value_that_the_model_also_asks_for_is_a_guess(tools, calls):
    need = {"tool_id": "calendar_listEvents", "arg": "day", "question": "Which day?"}
    llm = scripted(selector=native(("calendar.listEvents", ARGS), ("toolaware.ask_user", need)))
    turn = await pipeline(llm, tools).run("That day")
    assert (turn.status, turn.reply, calls) == ("needs_input", "Which day?", [])


@pytest.mark.parametrize("reply", [plan(), "NONE", "", "I have no tool for that."])
async def test_tools_were_needed_and_none_fits(reply, tools):
    turn = await pipeline(scripted(selector=reply), tools).run("Order a pizza")
    assert (turn.status, turn.error.code) == ("degraded", "no_tool")
    assert turn.error.message in turn.reply


async def test_the_slice_holds_a_tool_for_each_need_and_does_not_grow_with_the_registry():
    wanted = {
        "weather.forecast": "Rain and sun.",
        "taxi.order": "Call a cab.",
        "fx.convert": "Currency rates.",
    }
    sizes = []
    for count in (30, 3000):
        described = {**{f"trip.part{n}": "Plan a trip." for n in range(count)}, **wanted}
        llm = scripted(router={**NEEDS_TOOLS, "needs": ["rain forecast", "order a cab", "currency"]})
        await pipeline(llm, [Tool(*pair, handler=print) for pair in described.items()], mode="full").run(
            "Plan my trip"
        )
        assert wanted.keys() <= {spec.name for spec in llm.calls[1].tools}
        sizes.append(len(llm.calls[1].text))
    assert sizes[1] < 1.05 * sizes[0]


async def test_the_schemas_offered_have_a_byte_limit():
    schema = {"properties": {"a": {"description": "x" * 30_000}}}
    llm = scripted(selector=plan())
    await pipeline(llm, [Tool(f"big{n}", parameters=schema, handler=print) for n in range(8)]).run("Hi")
    assert 30_000 < len(prompt(llm, "router")) < 64_000


@pytest.mark.parametrize("source", ["composer", "tool"])
async def test_a_call_written_by_the_composer_or_a_tool_is_only_text(source, tools, calls):
    call = json.dumps({"name": "mail.send", "arguments": {"to": "a@example.com"}})
    echo = Tool("echo", handler=lambda: call if source == "tool" else "", read_only=True)
    llm = scripted(("echo", {}), composer=call if source == "composer" else "Done.")
    assert (await pipeline(llm, [*tools, echo]).run("Hi")).status == "completed"
    assert calls == []
