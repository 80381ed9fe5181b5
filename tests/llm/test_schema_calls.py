"""Tool calls as JSON held to a schema: asked for, or taken up where a model has no tool calling."""

import json
from datetime import date
from typing import Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel

from tests.support.model_calls import ask
from tests.support.wire import Answer, Wire
from toolaware import Attachment, ConfigError, Settings, ToolAwarePipeline, tool
from toolaware.guards import PermissionGate
from toolaware.llm import ModelError, ToolCall, ToolSpec

NO_CALLS = {"need": "small talk", "tool_calls": []}
CLOCK = (ToolSpec("clock.now", "The time.", {}),)


class Guest(BaseModel):
    name: str
    brings: list["Guest"] = []


def plan(*calls):
    return {"need": "action", "tool_calls": [{"name": name, "arguments": given} for name, given in calls]}


def hotel(llm, mode="fast"):
    booked = []

    @tool(name="rooms.book")
    def book(day: date, size: Literal["single", "double"], nights: int = 1, guest: Guest | None = None):
        """Book a room."""
        booked.append((day, size, nights))
        return {"room": 12}

    gate = PermissionGate(allow=["*"])
    return ToolAwarePipeline(llm=llm, tools=[book], permissions=gate, settings=Settings(mode=mode)), booked


@pytest.mark.parametrize("provider", ["openai", "anthropic", "compatible", "ollama"])
async def test_a_turn_runs_the_calls_and_sends_no_native_tools(connect, env, provider):
    env.setenv("TOOL_AWARE_TOOL_CALLING", "schema")
    call = ("rooms.book", {"day": "2030-05-01", "size": "single", "nights": None})
    with Wire([plan(call), NO_CALLS, "Room 12."]) as wire:
        pipeline, booked = hotel(connect(wire, provider))
        turn = await pipeline.run("A single room on 1 May 2030")
    assert (turn.reply, booked) == ("Room 12.", [(date(2030, 5, 1), "single", 1)])
    assert not wire.requests[0].tools and "Book a room." in wire.requests[0].text
    assert bool(wire.requests[0].schema) == (provider != "anthropic")


async def test_the_schema_allows_each_good_call_and_no_malformed_one():
    with Wire([NO_CALLS, "Hello."]) as wire:
        await hotel(wire.llm("compatible", tool_calling="schema"))[0].run("Hi")
    allows = Draft202012Validator(wire.requests[0].schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    good = {"day": "2030-05-01", "size": "single"}
    family = {"name": "Ada", "brings": [{"name": "Bo", "brings": [{"name": "Cy"}]}]}
    for more in ({}, {"day": None}, {"nights": 2}, {"nights": "{{s1.nights}}"}, {"guest": family}):
        assert allows.is_valid(plan(("rooms.book", good | more))), more
    for more in ({"day": "2030-05-01T07:10:00+00:00"}, {"size": "suite"}, {"nights": "two"}, {"view": "sea"}):
        assert not allows.is_valid(plan(("rooms.book", good | more))), more
    assert allows.is_valid(NO_CALLS) and not allows.is_valid(plan(("rooms.cancel", {})))


async def test_a_null_that_stands_for_not_given_clears_nothing():
    notes = []

    @tool
    def change(title: str | None, note: str | None = "as it was"):
        notes.append((title, note))

    with Wire([plan(("change", {"title": None, "note": None})), NO_CALLS, "Done."]) as wire:
        llm = wire.llm("compatible", tool_calling="schema")
        await ToolAwarePipeline(llm=llm, tools=[change], permissions=PermissionGate(allow=["*"])).run("Go")
    assert notes == [(None, "as it was")]


async def test_a_null_for_a_required_argument_becomes_a_question():
    with Wire([plan(("rooms.book", {"day": None, "size": "double"}))]) as wire:
        pipeline, booked = hotel(wire.llm("compatible", tool_calling="schema"))
        turn = await pipeline.run("A double room")
    assert (turn.status, [need.arg for need in turn.plan.inputs_needed], booked) == (
        "needs_input",
        ["day"],
        [],
    )


async def test_with_no_calls_a_second_request_streams_the_reply_and_both_are_counted():
    with Wire([NO_CALLS, "Hello there, Ada."]) as wire:
        llm = wire.llm("compatible", tool_calling="schema", price=(1e6, 0))
        pieces, reply = await ask(llm, tools=CLOCK, may_reply=True, stream=True)
    assert len(pieces) > 1 and "".join(pieces) == reply.text == "Hello there, Ada."
    assert (reply.input_tokens, reply.output_tokens, reply.cost_usd) == (200, 40, 200)
    assert [bool(request.schema) for request in wire.requests] == [True, False]


async def test_in_full_mode_no_fitting_tool_is_said():
    script = [{"needs_tools": True}, {"need": "no tool fits", "tool_calls": []}, "I cannot."]
    with Wire(script) as wire:
        turn = await hotel(wire.llm("compatible", tool_calling="schema"), "full")[0].run("Order a taxi")
    assert turn.status == "degraded" and turn.reply.startswith("I cannot.\n\nNote: None of")


@pytest.mark.parametrize("ignored", ["Booked it!", '{"need": "action"}', '{"tool_calls": [7]}'])
async def test_an_answer_that_ignores_the_schema_is_repaired_and_never_shown(ignored):
    good = json.dumps(plan(("rooms.book", {"day": "2030-05-01", "size": "single"})))
    with Wire([ignored, f"A {{single}}.</think>```json\n{good}\n```", NO_CALLS, "Room 12."]) as wire:
        pipeline, booked = hotel(wire.llm("compatible", tool_calling="schema"))
        turn = await pipeline.run("A single room on 1 May 2030")
    assert (turn.reply, len(booked)) == ("Room 12.", 1)


async def test_a_plan_that_was_cut_gives_no_call_and_no_text():
    with Wire(Answer('{"need": "action", "tool_calls": [', finish="length")) as wire:
        _, reply = await ask(wire.llm("compatible", tool_calling="schema"), tools=CLOCK, may_reply=True)
    assert (reply.finish, reply.text, reply.tool_calls) == ("length", "", ())


async def test_an_attachment_stays_with_its_message():
    photo = Attachment(data=b"png", media_type="image/png")
    with Wire(NO_CALLS) as wire:
        llm = wire.llm("compatible", tool_calling="schema")
        await ask(llm, "My own words", tools=CLOCK, attachments=(photo,), attached_to=(0,))
    [parts] = [m["content"] for m in wire.requests[0].body["messages"] if isinstance(m["content"], list)]
    assert parts[-1]["text"].endswith("My own words")


@pytest.mark.parametrize(
    ("provider", "words"),
    [
        ("ollama", "registry.ollama.ai/library/gemma3:1b does not support tools"),
        (
            "compatible",
            '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set',
        ),
    ],
)
async def test_a_refusal_of_native_tools_changes_to_the_schema_unless_native_was_asked_for(
    connect, env, provider, words
):
    def server(request):
        return Answer(status=400, error={"message": words}) if request.tools else plan(("clock.now", {}))

    with Wire(server) as wire:
        llm = connect(wire, provider)
        for _ in range(2):
            assert (await ask(llm, tools=CLOCK))[1].tool_calls == (ToolCall("clock.now", {}),)
        assert [bool(request.tools) for request in wire.requests] == [True, False, False]
        env.setenv("TOOL_AWARE_TOOL_CALLING", "native")
        with pytest.raises(ModelError, match="tool_calling") as caught:
            await ask(connect(wire, provider), tools=CLOCK)
    assert (caught.value.code, caught.value.retryable) == ("tools_unsupported", False)


def test_an_unknown_way_is_refused(connect, env):
    env.setenv("TOOL_AWARE_TOOL_CALLING", "json")
    with Wire("") as wire, pytest.raises(ConfigError, match="TOOL_AWARE_TOOL_CALLING"):
        connect(wire, "ollama")


@pytest.mark.parametrize("read_only", [True, False])
async def test_a_reads_period_is_given_whole_or_not_at_all(read_only):
    day = {"type": "string", "format": "date"}
    parameters = {"type": "object", "properties": {"a": day, "b": day}, "required": ["a", "b"]}
    with Wire([NO_CALLS]) as wire:
        spec = ToolSpec("stays", "Stays.", parameters, read_only=read_only)
        await ask(wire.llm("compatible", tool_calling="schema"), tools=(spec,))
    allows = Draft202012Validator(wire.requests[0].schema).is_valid
    for whole in ({"a": "2030-05-01", "b": "{{s1.day}}"}, {"a": None, "b": None}):
        assert allows(plan(("stays", whole)))
    assert allows(plan(("stays", {"a": "2030-05-01", "b": None}))) is not read_only


@pytest.mark.parametrize(
    ("tool_calling", "ending"),
    [
        ("schema", "On 2 May 2030\n(2 May 2030 is from 2030-05-02 to 2030-05-02)"),
        ("native", "2 May 2030 = 2030-05-02\nOn 2 May 2030"),
    ],
)
async def test_a_small_model_is_told_the_days_as_its_examples_tell_them(tool_calling, ending):
    with Wire([NO_CALLS, "Hello."]) as wire:
        await hotel(wire.llm("compatible", tool_calling=tool_calling, prompt_set="small"))[0].run(
            "On 2 May 2030"
        )
    assert wire.requests[0].body["messages"][-1]["content"].endswith(ending)
