import pytest
from pydantic import BaseModel

from tests.support.turns import codes, phases, pipeline, plan, prompt, scripted
from toolaware import Tool, tool
from toolaware.tools.shape import shape

DATA = {
    "events": [{"id": 7, "title": "Stand-up", "done": False}, {"id": 8, "title": "{{s1.events[0].id}}"}],
    "none": [],
    "odd key": 0,
    "big": "x" * 150_000,
}
SOURCE = Tool("source", handler=lambda: DATA, read_only=True)
ECHO = Tool("echo", handler=lambda value: value, read_only=True)


async def second_step(value, *tools):
    llm = scripted(("source", {}), (tools[0].name if tools else "echo", {"value": value}))
    return (await pipeline(llm, [SOURCE, ECHO, *tools]).run("Go")).trace.steps[1]


@pytest.mark.parametrize(
    ("value", "filled"),
    [
        ("{{s1.events[0].id}}", 7),
        ("{{ s1.events[0].done }}", False),
        ('{{s1."odd key"}}', 0),
        ("{{s1.events[*].id}}", [7, 8]),
        ("{{s1.events[:1].title}}", ["Stand-up"]),
        ("{{s1.events[?title=='Stand-up'].id | [0]}}", 7),
        ("No. {{s1.events[0].id}}: {{s1.events[0].title}}", "No. 7: Stand-up"),
        ({"ids": ["{{s1.events[-1].id}}"]}, {"ids": [8]}),
        ("{{s1.events[1].title}}", "{{s1.events[0].id}}"),
        ("Dear {{name}}, {{s1x}} {{prev.url}}", "Dear {{name}}, {{s1x}} {{prev.url}}"),
    ],
)
async def test_a_reference_is_filled_once_and_keeps_its_type(value, filled):
    step = await second_step(value)
    assert step.result == step.args["value"] == filled
    assert type(step.result) is type(filled)


@pytest.mark.parametrize(
    "path", ["s1.events[5].id", "s1.none", "s1.nothing", "s1.events[?id>'a'].id", "s1.events[::0]"]
)
async def test_an_empty_source_names_the_path_that_was_missing(path):
    step = await second_step(f"{{{{{path}}}}}")
    assert (step.error_code, step.attempts) == ("dependency_failed", 0)
    assert path in step.error


async def test_a_failed_source_fails_only_what_depends_on_it():
    broken = Tool("broken", handler=lambda: 1 / 0, read_only=True)
    llm = scripted(("broken", {}), ("echo", {"value": "{{s1.id}}"}), ("echo", {"value": 1}))
    assert codes(await pipeline(llm, [broken, ECHO]).run("Go")) == ["tool_error", "dependency_failed", None]


@pytest.mark.parametrize(
    "value",
    ["{{s2.id}}", "{{s1.events[}}", "{{s1.events | length(@)}}", "{{s1.[events, events]}}", "{{s1.big}}" * 2],
)
async def test_a_reference_that_computes_loops_or_grows_too_large_is_invalid(value):
    assert (await second_step(value)).error_code == "invalid_args"


async def test_a_circular_plan_is_sent_back_and_then_runs_nothing():
    llm = scripted(("echo", {"value": "{{s2}}"}), ("echo", {"value": "{{s1}}"}))
    assert codes(await pipeline(llm, [ECHO]).run("Go")) == ["invalid_args", "dependency_failed"]
    assert "s2 must refer to an earlier step" in prompt(llm, "selector")


@pytest.mark.parametrize(("path", "code"), [("id", None), ("title", "invalid_args")])
async def test_arguments_are_validated_after_they_are_filled(path, code):
    @tool(read_only=True)
    def typed(value: int | None):
        return value

    assert (await second_step(f"{{{{s1.events[0].{path}}}}}", typed)).error_code == code


class Meeting(BaseModel):
    id: int
    follows: "Meeting | None" = None


async def test_the_selector_is_shown_the_shape_of_a_result():
    @tool(read_only=True)
    def meetings() -> list[Meeting]:
        return []

    llm = scripted(selector=plan())
    await pipeline(llm, [meetings]).run("Go")
    assert "Returns: [{id: integer, follows: {id: integer" in prompt(llm, "router")


@pytest.mark.parametrize(
    "schema", [{"$ref": "#"}, {"items": {"$ref": "#"}}, {"anyOf": [{"$ref": "#"}]}, {"type": []}]
)
def test_a_shape_with_no_end_or_no_fields_is_left_out(schema):
    assert shape(schema) == ""


async def test_a_second_round_sees_the_results_and_can_refer_to_them():
    rounds = [plan(("source", {}), replan=True), plan(("echo", {"value": "{{s1.events[0].id}}"}))]
    llm = scripted(selector=rounds)
    turn = await pipeline(llm, [SOURCE, ECHO]).run("Go")
    assert (turn.status, turn.trace.steps[1].step_id, turn.trace.steps[1].result) == ("completed", "s2", 7)
    assert "Stand-up" in prompt(llm, "selector")
    assert turn.plan.selected_tool_ids == ["source", "echo"]


async def test_a_second_round_may_find_nothing_left_to_do():
    llm = scripted(selector=[plan(("source", {}), replan=True), "NONE"])
    assert (await pipeline(llm, [SOURCE]).run("Go")).status == "completed"


async def test_rounds_end_at_the_limit():
    look = Tool("look", handler=lambda: "ok", read_only=True)
    llm = scripted(selector=plan(("look", {}), replan=True))
    turn = await pipeline(llm, [look], max_rounds=3).run("Go")
    assert phases(llm) == ["router", "selector", "selector", "composer"]
    assert [(step.result, step.attempts) for step in turn.trace.steps] == [("ok", 1)] * 3
    assert (turn.status, turn.error.code) == ("degraded", "round_limit")


async def test_no_write_is_repeated_unasked():
    sent = []
    send = Tool("send", handler=lambda to: sent.append(to) or "ok")
    llm = scripted(selector=plan(("send", {"to": "ada"}), replan=True))
    turn = await pipeline(llm, [send], {"trust": ["*"]}).run("Go")
    assert (turn.status, sent) == ("needs_approval", ["ada"])
    assert [step.reason for step in turn.pending] == ["It repeats step s1."]


OWN = {"id": "a" * 120, "title": "Report", "pages": 9, "markdown": "The start of it", "truncated": True}
NESTED = {"docs": [{"data": {"html": "<p>The"}, "isTruncated": True}, {"data": {"html": "Whole"}}]}


@pytest.mark.parametrize(
    ("result", "path", "is_whole"),
    [
        (OWN, "markdown", False),
        (OWN | {"truncated": False}, "markdown", True),
        *((OWN, path, True) for path in ("id", "title", "pages")),
        ({"text": "Hi", "tags": ["longer than that"], "text_truncated": True}, "text", False),
        ({"users": [{"bio": "x"}], "truncated": True}, "users[*].bio", False),
        ({"users": [{"bio": "x"}], "truncated": True}, "users[0].bio", True),
        ({"rows": [{"bio": "x…"}], "truncated": True}, "rows[0].bio", False),
        (NESTED, "docs[0].data.html", False),
        (NESTED, "docs[*].data", False),
        (NESTED, "docs[1].data.html", True),
        (NESTED, "docs[0]", True),
    ],
)
async def test_a_write_does_not_take_what_any_tool_says_it_truncated(result, path, is_whole):
    saved = []
    tools = [
        Tool("read", handler=lambda: result, read_only=True),
        Tool("save", handler=lambda v: saved.append(v)),
    ]
    llm = scripted(("read", {}), ("save", {"v": f"{{{{s1.{path}}}}}"}))
    turn = await pipeline(llm, tools, {"trust": ["*"]}).run("Go")
    assert (codes(turn)[1], len(saved)) == ((None, 1) if is_whole else ("invalid_args", 0))
