"""OpenAI's definitions as tools, on a scripted model."""

import subprocess
import sys

import pytest
from openai import pydantic_function_tool
from openai.types.responses import FunctionTool
from pydantic import BaseModel

from tests.support.turns import codes, pipeline, scripted
from toolaware import ConfigError, Tool, ToolContext, ToolRegistry, tool

SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}
FUNCTION = {"name": "send", "description": "Send a mail.", "parameters": SCHEMA, "strict": True}


class Mail(BaseModel):
    to: str


@pytest.mark.parametrize(
    "definition",
    [
        {"type": "function", "function": FUNCTION},
        {"type": "function", **FUNCTION},
        FUNCTION,
        FunctionTool(type="function", **FUNCTION),
        pydantic_function_tool(Mail, name="send", description="Send a mail."),
    ],
)
async def test_a_strict_definition_in_any_shape_runs_only_what_fits_it(definition):
    outbox = []
    send = Tool.from_openai(definition, lambda **args: outbox.append(args))
    assert (send.name, send.description, send.read_only) == ("send", "Send a mail.", False)
    assert codes(await pipeline(scripted(("send", {"to": "a", "cc": "b"})), [send]).run("Hi")) == [
        "invalid_args"
    ]
    assert codes(await pipeline(scripted(("send", {"to": "a"})), [send]).run("Hi")) == [None]
    assert outbox == [{"to": "a"}]


async def test_it_takes_our_options_a_context_and_an_async_handler():
    async def handler(to, owner, ctx: ToolContext):
        return [to, owner, ctx.deps]

    bind = {"owner": lambda ctx: ctx.user.id}
    read = Tool.from_openai(FUNCTION, handler, name="mail.peek", read_only=True, bind=bind)
    turn = await pipeline(scripted(("mail.peek", {"to": "a"})), [read]).run("Hi", user="ada", deps="db")
    assert turn.trace.steps[0].result == ["a", "ada", "db"]


def test_a_definition_needs_no_parameters():
    now = Tool.from_openai({"type": "function", "name": "now", "parameters": None}, lambda: "noon")
    assert (now.parameters["properties"], now()) == ({}, "noon")


@pytest.mark.parametrize(
    ("definition", "handler", "words"),
    [
        ({"type": "web_search"}, print, "'web_search' cannot be used"),
        ({"type": "function", "function": {}}, print, "has no name"),
        ("send", print, "no OpenAI definition"),
        (FUNCTION | {"allowed_callers": ["programmatic"]}, print, "allowed_callers"),
        (FUNCTION, lambda args: None, "does not fit its definition"),
        (FUNCTION, lambda to, db: None, "'db'"),
    ],
)
def test_what_cannot_work_is_refused_at_once(definition, handler, words):
    with pytest.raises(ConfigError, match=words):
        Tool.from_openai(definition, handler)


def test_a_definition_alone_names_the_remedy():
    with pytest.raises(ConfigError, match=r"Tool\.from_openai"):
        ToolRegistry([{"type": "function", "function": FUNCTION}])


def test_options_can_be_added_to_a_function_that_is_already_written():
    made = tool(lambda to: to, name="echo", read_only=True)
    assert (made.name, made.read_only, made("a")) == ("echo", True, "a")


@pytest.mark.heavy
def test_no_framework_is_imported_for_a_tool_of_ours():
    program = (
        "import sys, toolaware; toolaware.ToolRegistry([toolaware.tool(lambda: 1, name='a')]);"
        "assert not {'agents', 'langchain_core', 'pydantic_ai'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
