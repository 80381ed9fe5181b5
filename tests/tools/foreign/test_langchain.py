"""LangChain's own tools in a whole turn, on a scripted model."""

from datetime import date
from typing import Annotated

import pytest
from langchain.tools import InjectedState, ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import (
    BaseTool,
    BaseToolkit,
    InjectedToolArg,
    InjectedToolCallId,
    StructuredTool,
    Tool,
    ToolException,
)
from langchain_core.tools import tool as their_tool
from langgraph.types import Command, interrupt
from pydantic import BaseModel, field_validator

from tests.support.turns import codes, pipeline, plan, scripted
from toolaware import ConfigError, ToolRegistry, tool

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("error::UserWarning")]


async def result(theirs, args, **options):
    ours = pipeline(scripted(("it", args)), [tool(theirs, name="it")])
    [step] = (await ours.run("Hi", **options)).trace.steps
    return step.result if step.success else (step.error_code, step.error)


def book(day: date, runtime: ToolRuntime[dict], config: RunnableConfig) -> dict:
    """Book a table."""
    return {"year": day.year, "venue": runtime.context["venue"], "also": config["configurable"]["venue"]}


async def book_later(day: date, runtime: ToolRuntime, config: RunnableConfig) -> dict:
    """Book a table."""
    return book(day, runtime, config)


@pytest.mark.parametrize("wrap", [their_tool, lambda function: function])
@pytest.mark.parametrize("function", [book, book_later])
async def test_schema_types_results_and_deps_are_kept_and_the_context_is_hidden(wrap, function):
    made = tool(wrap(function))
    assert (made.description, list(made.parameters["properties"])) == ("Book a table.", ["day"])
    assert made.is_async == (function is book_later)
    got = await result(wrap(function), {"day": "2027-01-02"}, deps={"venue": "Nova"})
    assert got == {"year": 2027, "venue": "Nova", "also": "Nova"}


class Seats(BaseModel):
    count: int

    @field_validator("count")
    @classmethod
    def even(cls, count):
        assert count % 2 == 0, "an even number"
        return count


class Hold(BaseTool):
    name: str = "hold"
    description: str = "Hold seats."
    args_schema: type[BaseModel] = Seats

    def _run(self, count, run_manager=None):
        return count


class Kit(BaseToolkit):
    def get_tools(self):
        return [Hold(), Tool("shout", str.upper, "Shout.")]


async def test_a_subclass_a_toolkit_a_plain_schema_and_a_single_input_all_run():
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    plain = StructuredTool(name="plain", description="Plain.", args_schema=schema, func=lambda a: a)
    llm = scripted(("hold", {"count": 2}), ("shout", {"__arg1": "hi"}), ("plain", {"a": 1}))
    turn = await pipeline(llm, [Kit(), plain]).run("Hi")
    assert [step.result for step in turn.trace.steps] == [2, "HI", 1]


@pytest.mark.parametrize(
    ("args", "words"), [({"count": 3}, "an even number"), ({"count": 2, "cuont": 4}, "cuont")]
)
async def test_what_it_would_refuse_or_drop_goes_back_to_the_model(args, words):
    code, error = await result(Hold(handle_validation_error=True), args)
    assert code == "invalid_args" and words in error


@pytest.mark.parametrize(
    ("handle", "words"),
    [
        (False, "At most 100."),
        (True, "At most 100."),
        ("Less.", "Less."),
        (lambda e: f"No: {e}", "No: At most 100."),
    ],
)
async def test_a_tool_exception_is_a_failure_that_the_model_can_correct(handle, words):
    def pay(amount: int) -> str:
        """Pay."""
        if amount > 100:
            raise ToolException("At most 100.")
        return "paid"

    theirs = StructuredTool.from_function(pay, handle_tool_error=handle)
    llm = scripted(selector=[plan(("pay", {"amount": 500}), replan=True), plan(("pay", {"amount": 100}))])
    turn = await pipeline(llm, [theirs], {"trust": ["*"]}).run("Hi")
    assert (codes(turn), turn.trace.steps[0].error) == (["tool_error", None], words)
    assert theirs.handle_tool_error == handle


async def test_a_message_that_it_returns_is_a_result_or_a_failure():
    @their_tool
    def pay(status: str, call: Annotated[str, InjectedToolCallId]) -> ToolMessage:
        """Pay."""
        return ToolMessage(call.rpartition(":")[2], tool_call_id=call, status=status)

    assert await result(pay, {"status": "success"}) == "s1"
    assert await result(pay, {"status": "error"}) == ("tool_error", "s1")


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "base64": "ZG9n", "mime_type": "image/png"},
        {"type": "image", "url": "data:image/png;base64,ZG9n"},
        {"type": "image", "source_type": "base64", "data": "ZG9n", "mime_type": "image/png"},
        {"type": "image", "source": {"type": "base64", "data": "ZG9n", "media_type": "image/png"}},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,ZG9n"}},
        {"type": "image_url", "image_url": "data:image/png;base64,ZG9n"},
        {"type": "file", "file": {"file_data": "data:application/pdf;base64,ZG9n"}},
    ],
)
async def test_a_file_in_any_block_that_langchain_takes_is_shown_as_a_file(block):
    llm = scripted(("draw", {}))
    await pipeline(
        llm, [StructuredTool.from_function(lambda: [block], name="draw", description="Draw.")]
    ).run("Hi")
    assert [each.data for each in llm.calls[-1].attachments] == [b"dog"]
    assert "ZG9n" not in llm.calls[-1].text


@pytest.mark.parametrize("url", ["https://example.com/dog.png", "data:image/png;base64,no base64"])
async def test_a_block_that_holds_no_file_stays_as_it_is(url):
    block = {"type": "image_url", "image_url": {"url": url}}
    assert await result(
        StructuredTool.from_function(lambda: [block], name="draw", description="Draw."), {}
    ) == [block]


def orders(owner: Annotated[str, InjectedToolArg], since: int = 0) -> str:
    """List orders."""
    return owner


@pytest.mark.parametrize("theirs", [their_tool(orders), orders])
async def test_an_injected_argument_must_be_bound_and_no_model_can_set_it(theirs):
    with pytest.raises(ConfigError, match=r"bind=\{'owner'"):
        ToolRegistry([theirs])
    made = tool(theirs, bind={"owner": lambda ctx: ctx.user.id})
    turn = await pipeline(scripted(("orders", {"owner": "bob"})), [made]).run("Hi", user="ada")
    assert (list(made.parameters["properties"]), turn.trace.steps[0].result) == (["since"], "ada")


async def test_no_model_can_set_an_injected_argument_that_has_a_default():
    def whose(owner: Annotated[str, InjectedToolArg] = "nobody") -> str:
        """Say whose."""
        return owner

    schema = {"type": "object", "properties": {}}
    for theirs in (their_tool(whose), StructuredTool.from_function(whose, args_schema=schema)):
        assert await result(theirs, {}) == "nobody"
        assert await result(theirs, {"owner": "bob"}) != "bob"


async def test_callbacks_run_and_a_direct_return_reaches_the_user_as_it_is():
    ended = []

    class Watch(BaseCallbackHandler):
        def on_tool_end(self, output, **_):
            ended.append(output)

    theirs = Hold(callbacks=[Watch()], return_direct=True)
    turn = await pipeline(scripted(("hold", {"count": 4242})), [theirs]).run("Hi")
    assert ended == [4242] and "4242" in turn.reply


def reads_state(runtime: ToolRuntime) -> int:
    """Count."""
    return len(runtime.state["messages"])


def takes_state(state: Annotated[dict, InjectedState]) -> None:
    """Count."""


def commands() -> Command:
    """Go on."""
    return Command(goto="next")


def asks() -> str:
    """Ask."""
    return interrupt("Sure?")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: their_tool(reads_state), "reads `runtime.state`"),
        (lambda: their_tool(takes_state), "injected parameter `state`"),
        (lambda: their_tool(commands), "LangGraph's Command"),
        (lambda: their_tool(asks), "LangGraph's interrupt"),
        (lambda: Hold(response_format="content_and_artifact"), "artifact"),
        (lambda: RunnableLambda(str), "cannot be used as a tool"),
    ],
)
def test_what_cannot_be_kept_is_refused_when_it_is_registered(make, words):
    with pytest.raises(ConfigError, match=words):
        ToolRegistry([make()])


async def test_what_only_a_helper_does_with_the_graph_is_no_success():
    @their_tool
    def count(runtime: ToolRuntime) -> int:
        """Count."""
        return reads_state(runtime)

    @their_tool
    def move():
        """Move."""
        return commands()

    assert ((await result(count, {}))[0], (await result(move, {}))[0]) == ("tool_error", "outcome_unknown")
