"""What is written is what was planned: across a question, with references, and in long plans."""

import pytest

from tests.support.turns import KEY, assert_replays, codes, phases, pipeline, plan, prompt, scripted
from toolaware import Tool, tool
from toolaware.guards import StepLimiter


@pytest.fixture
def written():
    return []


@pytest.fixture
def tools(written):
    @tool
    def book(room: str, time: str, note: str | None = None):
        written.append((room, time, note))

    return [
        book,
        Tool("save", handler=lambda **args: written.append(args) or "saved"),
        Tool("find", handler=lambda value: {"id": value}, read_only=True),
        Tool("long", handler=lambda: {"id": "d1", "text": "word " * 400_000}, read_only=True),
    ]


async def talk(chat, *messages):
    for message in messages:
        turn = await chat.run(message, user="ada", conversation_id="c")
    return turn


@pytest.mark.parametrize(
    ("after", "status", "expected"),
    [
        ({"room": "B"}, "completed", [("B", "3pm", None)]),
        ({"room": "A", "note": "Bring  cake.\n"}, "completed", [("A", "3pm", "Bring  cake.\n")]),
        ({"room": "A", "note": ""}, "completed", [("A", "3pm", "")]),
        ({}, "needs_input", []),
    ],
)
async def test_no_value_is_carried_over_from_a_call_that_waited(tools, written, after, status, expected):
    before = {"room": "A", "note": "tea"}
    llm = scripted(selector=[plan(("book", before)), plan(("book", {"time": "3pm", **after}))])
    chat = pipeline(llm, tools)
    assert (await talk(chat, "Book it")).status == "needs_input"
    turn = await talk(chat, "3pm")
    assert (turn.status, written) == (status, expected)
    await assert_replays(chat, turn)


async def test_the_model_is_shown_each_waiting_call_with_its_own_values(tools):
    waiting = [{"room": "A", "note": "tea"}, {"room": "B", "note": "cake"}]
    llm = scripted(selector=plan(*(("book", args) for args in waiting)))
    await talk(pipeline(llm, tools), "Book both", "B at 4, A at 3")
    assert [item.arguments for item in llm.calls[-1].transcript if item.kind == "call"] == waiting


@pytest.mark.parametrize(("value", "questions"), [("m1", 1), ("{{s1.id}} {{prev.s1.id}} {{s9}}", 2)])
async def test_a_reference_made_again_keeps_its_value_and_its_mark(
    tools, written, tmp_path, value, questions
):
    def worker(*steps):
        return pipeline(scripted(*steps), tools, store=f"sqlite:///{tmp_path}/t.db", secret_key=KEY)

    tools.append(Tool("meeting", handler=lambda: {"id": value}, read_only=True))
    turns = [
        [("meeting", {})],
        *[[("book", {"room": "{{prev.s1.id}}"})]] * questions,
        [("book", {"room": "{{prev.s1.id}}", "time": "3pm"})],
    ]
    for steps in turns:
        async with worker(*steps) as chat:
            turn = await talk(chat, "Go on")
    assert (turn.status, written) == ("needs_approval", [])
    async with worker() as chat:
        await talk(chat, "yes")
        assert written == [(value, "3pm", None)]
        await assert_replays(chat, turn)


STRAYS = [
    *("{{s0.text}}", "{{s3.text}}", "{{prev.s1.text}}", "Dear {{ s7.name }},", "{{s1.id}", "{{s01.id}}"),
    *(["{{s0}}"], {"deep": {"er": "{{s9[0]}}"}}, {"{{s1.id}}": 1}),
]


@pytest.mark.parametrize("stray", STRAYS, ids=str)
@pytest.mark.parametrize("is_mended", [True, False])
async def test_a_reference_to_nothing_goes_back_and_is_never_written(tools, written, stray, is_mended):
    bad, good = (plan(("find", {"value": "x"}), ("save", {"text": text})) for text in (stray, "{{s1.id}}"))
    llm = scripted(selector=[bad, good] if is_mended else bad)
    turn = await pipeline(llm, tools, {"trust": ["find"]}).run("Save it")
    assert "refers to no result" in prompt(llm, "selector")
    assert (turn.status, written) == (("completed", [{"text": "x"}]) if is_mended else ("degraded", []))


@pytest.mark.parametrize(
    "text", ["{{name}}", "{{ user.s1 }}", "{{size}}", "{{s3_bucket}}", "${{ secrets.X }}", '{"a": {"s1": 1}}']
)
async def test_other_braces_stay_text(tools, written, text):
    llm = scripted(("save", {"text": text}))
    await pipeline(llm, tools).run("Save it")
    assert (written, phases(llm)) == ([{"text": text}], ["router", "composer"])


async def test_braces_that_the_user_wrote_stay_text(tools, written):
    await pipeline(scripted(("save", {"text": "Use {{s3.bucket}}"})), tools).run("Note: use {{s3.bucket}}")
    assert written == [{"text": "Use {{s3.bucket}}"}]


@pytest.mark.parametrize(("path", "is_whole"), [("", False), (".text", False), (".id", True)])
async def test_a_part_of_a_result_that_was_cut_is_not_passed_on(tools, written, path, is_whole):
    llm = scripted(("long", {}), ("save", {"text": "{{s1" + path + "}}"}))
    turn = await pipeline(llm, tools, {"trust": ["long"]}, audit=False, redact=False).run("Copy it")
    assert (codes(turn)[1], written) == ((None, [{"text": "d1"}]) if is_whole else ("invalid_args", []))


@pytest.mark.parametrize(("limit", "status"), [(500, "completed"), (5, "degraded")])
async def test_a_long_plan_runs_whole_or_says_that_it_did_not(tools, written, limit, status):
    llm = scripted(*(("save", {"n": n}) for n in range(250)))
    turn = await pipeline(llm, tools, step_limiter=StepLimiter(limit), audit=False).run("Save all")
    assert turn.status == status
    assert written == [{"n": n} for n in range(250)] if limit > 250 else len(written) <= limit
