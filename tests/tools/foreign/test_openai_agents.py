"""The OpenAI Agents SDK's own tools in a whole turn, on a scripted model."""

import asyncio
import json
from datetime import date

import pytest
from agents import (
    Agent,
    FunctionTool,
    RunContextWrapper,
    ToolGuardrailFunctionOutput,
    ToolOutputFileContent,
    ToolOutputImage,
    ToolOutputText,
    WebSearchTool,
    function_tool,
    tool_input_guardrail,
    tool_output_guardrail,
)
from agents.tool_context import ToolContext

from tests.support.turns import assert_replays, codes, pipeline, plan, scripted
from toolaware import ConfigError, ToolRegistry, tool
from toolaware.guards import Deny

pytestmark = pytest.mark.heavy


def book(ctx: RunContextWrapper[dict], day: date) -> list:
    """Book a table.

    Args:
        day: The evening.
    """
    return [ctx.context["venue"], day.year]


async def book_later(ctx: "ToolContext[dict]", day: date) -> list:
    """Book a table."""
    return [ctx.context["venue"], day.year]


@pytest.mark.parametrize("theirs", [function_tool(book), book, function_tool(book_later), book_later])
async def test_schema_types_and_deps_are_kept_and_the_context_is_hidden(theirs):
    made = tool(theirs, name="book")
    assert (made.description, list(made.parameters["properties"])) == ("Book a table.", ["day"])
    turn = await pipeline(scripted(("book", {"day": "2027-01-02"})), [made]).run("Hi", deps={"venue": "Nova"})
    assert turn.trace.steps[0].result == ["Nova", 2027]


async def test_a_tool_that_was_built_by_hand_gets_json_with_what_is_bound():
    async def invoke(ctx, arguments):
        return json.loads(arguments)

    schema = {"type": "object", "properties": {"a": {"type": "integer"}, "owner": {"type": "string"}}}
    made = tool(FunctionTool("echo", "Echo.", schema, invoke), bind={"owner": lambda ctx: ctx.user.id})
    turn = await pipeline(scripted(("echo", {"a": 1})), [made]).run("Hi", user="ada")
    assert turn.trace.steps[0].result == {"a": 1, "owner": "ada"}


async def in_words(ctx, error):
    return f"Sorry: {error}"


@pytest.mark.parametrize(
    ("keywords", "error", "code", "words"),
    [
        ({}, ValueError("PRIVATE"), "tool_error", "The tool raised ValueError."),
        (
            {"failure_error_function": None},
            ValueError("PRIVATE"),
            "tool_error",
            "The tool raised ValueError.",
        ),
        ({"failure_error_function": in_words}, ValueError("closed"), "tool_error", "Sorry: closed"),
        ({"failure_error_function": in_words}, TimeoutError("slow"), "outcome_unknown", "Sorry: slow"),
    ],
)
async def test_a_failure_that_the_sdk_turns_into_text_is_no_finished_write(keywords, error, code, words):
    tried = []

    @function_tool(**keywords)
    def pay(amount: int) -> str:
        tried.append(amount)
        raise error

    llm = scripted(selector=[plan(("pay", {"amount": 1}), replan=True), plan(("pay", {"amount": 2}))])
    turn = await pipeline(llm, [pay], {"trust": ["*"]}).run("Hi")
    assert (codes(turn)[0], tried, turn.status) == (code, [1], "degraded")
    assert turn.trace.steps[0].error.startswith(words)


async def test_the_tool_still_behaves_as_before_in_its_own_loop():
    theirs = function_tool(lambda: 1 / 0, name_override="fail")
    ToolRegistry([theirs])
    context = ToolContext(None, tool_name="fail", tool_call_id="1", tool_arguments="{}")
    assert "error occurred" in await theirs.on_invoke_tool(context, "{}")


async def test_its_timeout_leaves_a_slow_write_unknown():
    @function_tool(timeout=0.01)
    async def slow() -> None:
        await asyncio.sleep(30)

    assert codes(await pipeline(scripted(("slow", {})), [slow]).run("Hi")) == ["outcome_unknown"]


async def over_limit(ctx, args, call_id):
    return args.get("amount", 0) > ctx.context["limit"]


@pytest.mark.parametrize(
    ("needs_approval", "args", "asks"),
    [
        (True, {"amount": 5}, True),
        (over_limit, {"amount": 5}, False),
        (over_limit, {"amount": 500}, True),
        (over_limit, {}, True),  # the function would get its default, which the policy is not shown
    ],
)
async def test_needs_approval_asks_whatever_the_gate_waives(needs_approval, args, asks):
    paid, deps = [], {"limit": 200}

    @function_tool(needs_approval=needs_approval, strict_mode=False)
    def refund(amount: int = 500) -> None:
        paid.append(amount)

    ours = pipeline(scripted(("refund", args)), [refund], {"unattended": ["*"]})
    turn = await ours.run("Hi", user="ada", deps=deps)
    assert (bool(turn.pending), bool(paid)) == (asks, not asks)
    turn = await ours.resume(turn.correlation_id, user="ada", approve=["s1"], deps=deps)
    assert paid == [args.get("amount", 500)]
    await assert_replays(ours, turn)


async def test_a_policy_that_crashes_and_a_gate_that_denies_both_refuse_the_call():
    paid = []

    def refund(amount: int) -> None:
        paid.append(amount)

    llm = scripted(("refund", {"amount": 5}))
    assert codes(await pipeline(llm, [function_tool(refund, needs_approval=over_limit)]).run("Hi")) == [
        "denied"
    ]
    ours = pipeline(llm, [function_tool(refund, needs_approval=True)], {"check": lambda *_: Deny("No.")})
    assert (codes(await ours.run("Hi")), paid) == (["denied"], [])


async def test_is_enabled_is_asked_in_each_turn_and_again_at_resume():
    def ping() -> str:
        return "pong"

    tools = [
        function_tool(ping, is_enabled=lambda ctx, agent: ctx.context["staff"], needs_approval=True),
        function_tool(ping, name_override="off", is_enabled=False),
    ]
    ours = pipeline(scripted(("ping", {})), tools)
    assert [each.name for each in await ours.tools_for(deps={"staff": True})] == ["ping"]
    assert await ours.tools_for(deps={"staff": False}) == await ours.tools_for(deps={}) == []
    turn = await ours.run("Hi", user="ada", deps={"staff": True})
    turn = await ours.resume(turn.correlation_id, user="ada", approve=["s1"], deps={"staff": False})
    assert codes(turn) == ["denied"]


@pytest.mark.parametrize(
    ("word", "code", "told", "ran"),
    [
        ("fine", None, "fine", True),
        ("reject in", "tool_error", "Not that.", False),
        ("trip in", "tool_error", "stopped this call", False),
        ("reject out", None, "Not that.", True),
        ("trip out", "outcome_unknown", "withheld its result", True),
    ],
)
async def test_its_guardrails_run(word, code, told, ran):
    def judge(text, side):
        if f"reject {side}" in text:
            return ToolGuardrailFunctionOutput.reject_content("Not that.")
        tripped = ToolGuardrailFunctionOutput.raise_exception()
        return tripped if f"trip {side}" in text else ToolGuardrailFunctionOutput.allow()

    said = []

    @function_tool(
        tool_input_guardrails=[tool_input_guardrail(lambda data: judge(data.context.tool_arguments, "in"))],
        tool_output_guardrails=[tool_output_guardrail(lambda data: judge(data.output, "out"))],
    )
    def say(word: str) -> str:
        said.append(word)
        return word

    [step] = (await pipeline(scripted(("say", {"word": word})), [say]).run("Hi")).trace.steps
    assert (step.error_code, bool(said)) == (code, ran) and told in (step.error or step.result)


async def test_its_outputs_become_text_and_attachments():
    @function_tool
    def draw() -> list[ToolOutputText | ToolOutputImage]:
        return [ToolOutputText(text="A dog"), ToolOutputImage(image_url="data:image/png;base64,ZG9n")]

    turn = await pipeline(scripted(("draw", {})), [draw]).run("Hi")
    assert turn.trace.steps[0].result[0] == "A dog"
    assert [each.data for each in turn.messages[-1].attachments] == [b"dog"]


@pytest.mark.parametrize(
    ("output", "media_type"),
    [
        ({"type": "image", "image_url": "data:image/png;base64,ZG9n"}, "image/png"),
        (
            (ToolOutputText(text="A dog"), ToolOutputImage(image_url="data:image/png;base64,ZG9n")),
            "image/png",
        ),
        (ToolOutputFileContent(file_data="ZG9n", filename="dog.pdf"), "application/pdf"),
        ([{"type": "file", "file_data": "data:application/pdf;base64,ZG9n"}], "application/pdf"),
    ],
)
async def test_a_file_in_any_form_that_the_sdk_takes_is_shown_as_a_file(output, media_type):
    llm = scripted(("draw", {}))
    await pipeline(llm, [function_tool(lambda: output, name_override="draw")]).run("Hi")
    assert [(each.data, each.media_type) for each in llm.calls[-1].attachments] == [(b"dog", media_type)]
    assert "ZG9n" not in llm.calls[-1].text


def reads_agent(ctx: ToolContext) -> str:
    return ctx.agent.name


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: function_tool(reads_agent), "reads `ctx.agent`"),
        (lambda: function_tool(book, is_enabled=lambda ctx, agent: agent.name == "a"), "reads `agent.name`"),
        (lambda: function_tool(book, custom_data_extractor=lambda ctx: {}), "custom_data_extractor"),
        (lambda: Agent("helper").as_tool("helper", "Helps."), "is an agent"),
        (WebSearchTool, "WebSearchTool of agents cannot be used"),
    ],
)
def test_what_cannot_be_kept_is_refused_when_it_is_registered(make, words):
    with pytest.raises(ConfigError, match=words):
        ToolRegistry([make()])
