import json
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AliasChoices, BaseModel, Field, field_validator

from tests.support.turns import phases, pipeline, prompt, scripted
from toolaware import RouterDecision, Tool
from toolaware.llm import LLMReply, ToolCall
from toolaware.llm.reading.parsing import Unreadable, json_values, read_dto
from toolaware.testing import FakeLLM, make_turn


def native(arguments):
    return LLMReply(tool_calls=(ToolCall("save", arguments),))


def written(arguments):
    return f'{{"name": "save", "arguments": {arguments}}}'


async def saved(*replies, **keywords):
    calls, llm = [], scripted(selector=list(replies))
    parameters = {"properties": {"paths": {"type": "array"}}}
    save = Tool("save", parameters=parameters, handler=lambda **args: calls.append(args))
    await pipeline(llm, [save], **keywords).run("Save it")
    return calls, llm


@pytest.mark.parametrize("form", [native, written])
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (r'{"v": "D:\docs\archive\2024"}', "backslash"),
        (r'{"v": "C:\new\table"}', "backslash"),
        (r'{"v": "docs\new\table",}', "backslash"),
        (r"{'v': 'docs\new\table'}", "backslash"),
        (r"{'v': 'a\x41\101'}", "backslash"),
        (r'{"v": "\bword\b", "w": True}', "backslash"),
        (r'{"v": "\d+\.\d+"}', "backslash"),
        (r"""{"v": "echo it\'s"}""", "backslash"),
        ('{"v": "line\nprint(1, end=\'\\n\')"}', "backslash"),
        ('{"v": "one \\\ntwo"}', "backslash"),
        (json.dumps(r'{"v": "C:\temp"}'), "backslash"),
        (json.dumps({"paths": r'["C:\temp"]'}), "not of type 'array'"),
        (json.dumps({"paths": '[{"a": 1, "a": 2}]'}), "not of type 'array'"),
        ('{"v": 1, "v": 100}', "twice"),
        ("{'v': 1, 'v': True}", "twice"),
        ('{"v": 12345678901234567.89}', "exactly"),
        ('{"v": 1e999}', "exactly"),
        ('{"v": 1e-99999999999999999999}', "exactly"),
        (f'{{"v": {"9" * 400}}}', "exactly"),
        ('{"v": NaN}', "no JSON number"),
        ("{'v': ['a' 'b']}", "not valid"),
        ("{'v': {3, 1, 1}}", "not valid"),
        ("{'v': b'a'}", "not valid"),
    ],
    ids=lambda value: value[:30],
)
async def test_a_value_in_doubt_is_asked_for_again_and_never_written(arguments, complaint, form):
    calls, llm = await saved(form(arguments), native(r'{"v": "D:\\docs"}'))
    assert calls == [{"v": "D:\\docs"}]
    assert complaint in prompt(llm, "selector")


async def test_in_fast_mode_such_a_call_is_mended_and_not_shown_as_the_reply():
    answers, calls = iter([written(r'{"v": "D:\docs"}'), written(r'{"v": "D:\\docs"}'), "Saved."]), []

    class Model:
        async def generate(self, request):
            yield (text := next(answers))
            yield LLMReply(text=text)

    save = Tool("save", handler=lambda v: calls.append(v))
    turn = await pipeline(Model(), [save], mode="fast").run("Save it")
    assert (turn.reply, calls) == ("Saved.", ["D:\\docs"])


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        (r'{"v": "a\tb\nc\\d\u00e9\/"}', "a\tb\nc\\dé/"),
        (r'{"v": "Q:\nWhy?"}', "Q:\nWhy?"),
        (r'{"v": "C:\u000anew"}', "C:\nnew"),
        (r'{"v": ["x, ]", "C:\\new", "\ud83d\ude00",],}', ["x, ]", "C:\\new", "😀"]),
        (
            r"""{'v': ['it\'s "True"', 'Hi,\n\nBye', None, False]}""",
            ['it\'s "True"', "Hi,\n\nBye", None, False],
        ),
        ('{"v": "one\ntwo"}', "one\ntwo"),
        ('{"v": 1, "v": 1}', 1),
        ('{"v": [19.90, 1e3, 12345678901234567890123]}', [19.9, 1000.0, 12345678901234567890123]),
    ],
)
async def test_what_is_clear_is_written_as_meant_at_once(arguments, value):
    calls, llm = await saved(native(arguments))
    assert (calls, phases(llm)) == ([{"v": value}], ["router", "composer"])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text("\\nbu0a'\",]} \n\t\x07é"), st.floats(allow_nan=False, allow_infinity=False))
def test_json_is_read_exactly_and_a_repair_gives_the_same_value_or_none(text, number):
    value = {"v": [text, number]}
    assert list(json_values(json.dumps(value))) == [value]
    for sloppy in (repr(value), json.dumps(value)[:-1] + ",}"):
        try:
            read = list(json_values(sloppy))
        except Unreadable:
            assert "\\" in sloppy
        else:
            assert read == [value]


class Ticket(BaseModel):
    due: str | None = Field(alias="dueDate")
    owner: str | None = "triage"
    extra: Any = 1
    size: int | None = Field(3, validation_alias=AliasChoices("size", "points"))
    title: str = Field("none", alias="Title")

    @field_validator("title", mode="before")
    @classmethod
    def _stripped(cls, title):
        return title.strip()


async def test_a_null_is_kept_where_a_field_can_hold_one_and_is_the_default_elsewhere():
    llm = FakeLLM(composer=dict.fromkeys(["dueDate", "owner", "extra", "points", "Title"]))
    ticket = await make_turn(llm=llm).ask("File a ticket.", {}, Ticket)
    assert ticket.model_dump() == {"due": None, "owner": None, "extra": None, "size": None, "title": "none"}


def test_our_own_dtos_take_a_null_for_a_default_but_not_for_what_is_required():
    assert read_dto('{"needs_tools": true, "needs": null}', RouterDecision).needs == []
    with pytest.raises(Unreadable, match="needs_tools"):
        read_dto('{"needs_tools": null}', RouterDecision)


async def after_typing(message, *replies):
    calls, llm = [], scripted(selector=list(replies))
    await pipeline(llm, [Tool("save", handler=lambda **args: calls.append(args))]).run(message)
    return calls


@pytest.mark.parametrize("form", [native, written, lambda text: native(json.loads(text))])
@pytest.mark.parametrize(
    ("key", "typed"),
    [
        *(("path", typed) for typed in (r"docs\new.txt", r"src\tests", r"cv\résumé", r"a\b", r"x\new\table")),
        ("login", r"CORP\tom"),
        *(("content", typed) for typed in (r"docs\notes.md", r"\frac{1}{2}", r"\times", r"\bword\b")),
    ],
)
async def test_a_backslash_that_the_user_typed_is_not_lost_in_valid_json(key, typed, form):
    copied, escaped = f'{{"{key}": ["{typed}"]}}', json.dumps({key: [typed]})
    assert await after_typing(f"Save '{typed}', please.", form(copied), form(escaped)) == [{key: [typed]}]


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        (r"Save two lines as docs\new.txt", r'{"path": "docs\\new.txt", "content": "old\nnew"}'),
        (r"Save one\ntwo", r'{"content": "one\ntwo"}'),
        (r"Save Dear Bo,\nThanks", r'{"v": "Dear Bo,\nThanks"}'),
        (r"Save one\ntwo", r'{"v": "one\u000atwo"}'),
    ],
)
async def test_a_line_break_that_is_meant_is_written_at_once(message, arguments):
    assert await after_typing(message, native(arguments), native("{}")) == [json.loads(arguments)]


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        ("shop_stock<|channel|>commentary", True),
        ("shop.stock<|channel|>commentary json", True),
        ("functions.shop_stock <|constrain|>json<|message|>", True),
        ("assistant<|channel|>commentary to=functions.shop_stock", True),
        ("<|tool_call_begin|>shop_stock<|end|>\n", True),
        ("other<|channel|>shop_stock", False),
        ("shop_<|end|>stock", False),
    ],
)
async def test_a_control_token_is_no_part_of_a_tools_name(name, runs):
    ran, llm = [], scripted(selector=LLMReply(tool_calls=(ToolCall(name, "{}"),)))
    await pipeline(llm, [Tool("shop.stock", handler=lambda: ran.append(1))]).run("Go")
    assert ran == [1] * runs
