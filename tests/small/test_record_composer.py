"""Whole turns on a model that is small, and would say something false if it were asked."""

import random

import pytest
from markdown_it import MarkdownIt
from pydantic import BaseModel

from tests.support.turns import assert_replays, audit_text, phases, pipeline, plan, scripted
from toolaware import User
from toolaware.errors import ConfigError
from toolaware.guards import Redactor
from toolaware.phases import LLMComposer, RecordComposer
from toolaware.testing import Recording, replay
from toolaware.tools import Tool

FALSE = "All of it is at the dentist's."
ORDERS = [
    {"id": 7, "name": "Lamp", "due_on": "2027-03-10T09:00", "paid": True},
    {"id": 8, "name": "Desk", "town": "Oslo", "note": None},
]
LISTED = """`list_orders` returned:

- **Lamp** · id: 7 · due on: 2027-03-10 09:00 · paid: yes
- **Desk** · id: 8 · town: Oslo · note: (none)"""
modes = pytest.mark.parametrize("mode", ["full", "fast"])


def small(*steps, **scripts):
    llm = scripted(*steps, **{"composer": FALSE, **scripts})
    llm.prompt_set = "small"
    return llm


def giving(value, name="list_orders", **options):
    return Tool(name, "", {"type": "object"}, lambda **args: value, True, **options)


async def reply(value, **keywords):
    turn = await pipeline(small(("list_orders", {})), [giving(value)], **keywords).run("My orders?")
    return turn.reply


@modes
async def test_a_small_model_is_not_asked_about_records_and_the_turn_replays(mode):
    chat = pipeline(llm := small(("list_orders", {})), [giving({"orders": ORDERS})], mode=mode)
    turn = await chat.run("My orders?")
    assert (turn.status, turn.reply) == ("completed", LISTED)
    assert not {"summarizer", "composer"} & {*phases(llm)}
    await assert_replays(chat, turn)
    assert (await replay(Recording.from_audit(await chat.audit(turn.correlation_id)))).same


@modes
async def test_any_other_model_writes_its_reply_unless_the_host_asks_for_records(mode):
    llm, tools = scripted(("list_orders", {})), [giving(ORDERS)]
    assert (await pipeline(llm, tools, mode=mode).run("My orders?")).reply == "Done."
    chat = pipeline(llm, tools, mode=mode, composer=RecordComposer())
    turn = await chat.run("My orders?")
    assert turn.reply == LISTED
    await assert_replays(chat, turn)
    assert (await replay(Recording.from_audit(await chat.audit(turn.correlation_id)))).same


async def test_a_later_round_in_fast_mode_does_not_write_the_reply():
    llm = small(selector=[plan(("list_orders", {}), replan=True), plan()])
    assert (await pipeline(llm, [giving(ORDERS)], mode="fast").run("My orders?")).reply == LISTED


@pytest.mark.parametrize(
    "keywords",
    [
        {"composer": LLMComposer()},
        {"always_compose": True},
        {"prompts": {"final_composer": "Answer: {{ user_message }}"}},
    ],
)
async def test_the_host_can_have_the_small_model_write(keywords):
    assert await reply(ORDERS, **keywords) == FALSE


@pytest.mark.parametrize("value", ["dry", 12, {"page": {"text": "Word. " * 100}}])
async def test_a_lone_value_and_prose_go_to_the_model(value):
    assert await reply(value) == FALSE


async def test_documents_and_a_typed_answer_go_to_the_model():
    class Count(BaseModel):
        orders: int

    chat = pipeline(small(("list_orders", {})), [giving(ORDERS)])
    assert (await chat.run("My orders?", documents=[{"text": "Returns are free."}])).reply == FALSE
    chat = pipeline(small(("list_orders", {}), composer='{"orders": 2}'), [giving(ORDERS)])
    assert (await chat.run("My orders?", output=Count)).output == Count(orders=2)


@pytest.mark.parametrize(
    ("value", "lines"),
    [
        ({"orders": []}, "Nothing was found."),
        ({}, "- (empty)"),
        ({"errors": ["late", 0]}, "- errors:\n  - late\n  - 0"),
        ({"status": "moved", "order": {"id": 7}}, "- status: moved\n- order: id: 7"),
        ([{"id": 7, "tags": ["a"]}, [1]], "- id: 7\n  - tags:\n    - a\n- (2)\n  - 1"),
        ({"EUR": 1.5, "a_B": ""}, "- EUR: 1.5\n- `a_B`: (empty)"),
        (["a\u202eb\nc"], "- `a\\u202eb c`"),
    ],
)
async def test_each_shape_is_set_out_whole(value, lines):
    assert await reply(value) == f"`list_orders` returned:\n\n{lines}"


async def test_the_call_is_named_with_its_arguments_in_the_users_language():
    chat = pipeline(small(("list_orders", {"town": "Oslo"})), [giving([], title="Bestellungen")])
    turn = await chat.run("Und Oslo?", user=User("ada", locale="de"))
    assert turn.reply == "**Bestellungen** (town: Oslo) ergab:\n\nEs wurde nichts gefunden."


async def test_every_cut_is_stated():
    two = RecordComposer(max_records=2)
    assert (await reply([1, 2, 3, 4, 5], composer=two)).endswith("- 2\n- (3 more not shown)")
    assert (await reply([dict.fromkeys("abc", 1)], composer=two)).endswith("b: 1 · (1 more not shown)")
    assert "of 1,000 characters shown]" in await reply([{"note": "word " * 200}])
    deep = await reply([[[1] * 50] * 50] * 50)
    assert deep.count("\n") < 520 and deep.endswith("- (49 more not shown)")
    with pytest.raises(ConfigError, match="max_records"):
        RecordComposer(0)


async def test_what_a_tool_wrote_renders_as_that_text_and_nothing_else():
    parts = [
        *"`*_[]<>|~#-+\\!&(). :\n",
        "``",
        "a",
        "é",
        "1.",
        "&amp;",
        "<b>",
        "](",
        "https://x.example/a",
        "---",
    ]
    draw = random.Random(0)
    texts = ["".join(draw.choices(parts, k=draw.randint(1, 6))) for _ in range(400)]
    texts = [text for text in texts if text.strip()]
    rows = [row for text in texts for row in (text, {"name": text}, {text: 1})]
    tokens = MarkdownIt().parse(await reply(rows, composer=RecordComposer(len(rows))))
    _, *lines = [token.children for token in tokens if token.type == "inline"]
    assert {token.tag for token in tokens} == {"p", "ul", "li", ""}
    assert {part.type for line in lines for part in line} == {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    shown = [" ".join(text.split()) for text in texts]
    assert ["".join(part.content for part in line) for line in lines] == [
        line for text in shown for line in (text, text, f"{text}: 1")
    ]


async def test_a_secret_stays_out_of_the_reply_and_an_address_out_of_the_audit():
    rows = [{"password": "hunter2-hunter2", "mail": "kari_nord@example.com"}]
    chat = pipeline(small(("list_orders", {})), [giving(rows)], redactor=Redactor())
    turn = await chat.run("My orders?")
    assert turn.reply.endswith("- password: `[SECRET_1]` · mail: `kari_nord@example.com`")
    assert "kari" not in await audit_text(chat, turn)


async def test_a_step_that_did_not_work_is_never_reported_as_done():
    tools, gate = [giving(ORDERS), Tool("cancel", handler=dict)], {"confirm": ["cancel"]}
    for steps, start in (
        ([("cancel", {})], "I have no result to show."),
        ([("list_orders", {}), ("cancel", {})], LISTED),
    ):
        chat = pipeline(small(*steps), tools, gate)
        paused = await chat.run("Cancel it", user="ada")
        turn = await chat.resume(paused.correlation_id, user="ada", approve=[])
        assert turn.reply.endswith(f"{start}\n\nNote: `cancel` was declined, so it did not run.")


async def test_a_verbatim_result_is_shown_once():
    tools = [giving(ORDERS), giving({"code": 4711}, "token", verbatim=True)]
    turn = await pipeline(small(("list_orders", {}), ("token", {})), tools).run("Both")
    assert turn.reply.startswith(LISTED) and turn.reply.count("4711") == 1
