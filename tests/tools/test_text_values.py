"""A value that comes as text is read where nothing is lost, and nowhere else."""

import json
import random
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.http_recorder import serving
from tests.support.turns import KEY, assert_replays, codes, phases, pipeline, plan, prompt, scripted
from toolaware import Tool, tool
from toolaware.tools import OpenAPITools

INT, NUMBER, FLAG, TEXT, NULL = ({"type": t} for t in ("integer", "number", "boolean", "string", "null"))
DAY = {"type": "string", "format": "date"}


def record(**fields):
    return {"type": "object", "properties": fields}


def many(items):
    return {"type": "array", "items": items}


def taking(schema, **options):
    parameters = {
        **record(v=schema),
        "$defs": {"n": INT, "tree": record(n=INT, kid={"$ref": "#/$defs/tree"})},
    }
    return Tool("t", parameters=parameters, handler=lambda **args: args, **options)


async def step_with(schema, value):
    llm = scripted(("t", {"v": value}))
    return (await pipeline(llm, [taking(schema)]).run("Go")).trace.steps[0], llm


BY_KIND = record(kind=INT) | {
    "if": record(kind={"const": 1}),
    "then": record(x=TEXT),
    "else": record(x=INT),
}


@pytest.mark.parametrize(
    ("schema", "sent", "read"),
    [
        (INT, "50", 50),
        (INT, " -50.0\n", -50),
        (INT, "1e23", 10**23),
        (INT, str(2**63 + 1), 2**63 + 1),
        (NUMBER, "2.50", 2.5),
        (FLAG, "true", True),
        (FLAG, "False", False),
        ({"type": ["integer", "null"]}, "null", None),
        ({"anyOf": [DAY, NULL]}, "None", None),
        ({"anyOf": [DAY, NULL]}, "2026-12-28T00:00:00.000Z", "2026-12-28"),
        (DAY, "2026-12-28 00:00", "2026-12-28"),
        ({"enum": [1, 2, "3"]}, "2", 2),
        ({"const": False}, "false", False),
        (many(INT), '["1", 2]', [1, 2]),
        (many(TEXT), "['a', '1']", ["a", "1"]),
        ({"anyOf": [many(INT), many(TEXT)]}, '["1"]', ["1"]),
        ({"anyOf": [many(record(n=INT)), NULL]}, ['{"n": "1"}'], [{"n": 1}]),
        ({"prefixItems": [TEXT, INT], "items": FLAG}, ["1", "1", "true"], ["1", 1, True]),
        ({"items": [TEXT, INT], "additionalItems": FLAG}, ["1", "1", "true"], ["1", 1, True]),
        ({"prefixItems": [TEXT], "unevaluatedItems": INT}, ["1", "2"], ["1", 2]),
        (record(a={}) | {"unevaluatedProperties": INT}, {"a": "1", "b": "2"}, {"a": "1", "b": 2}),
        (record(a=TEXT) | {"additionalProperties": INT}, {"a": "1", "b": "2"}, {"a": "1", "b": 2}),
        ({"patternProperties": {"^n": INT}}, {"n1": "1", "s": "2"}, {"n1": 1, "s": "2"}),
        ({"allOf": [{"$ref": "#/$defs/n"}, {"minimum": 3}]}, "4", 4),
        ({"$ref": "#/$defs/tree"}, {"kid": {"kid": {"n": "3"}}}, {"kid": {"kid": {"n": 3}}}),
        (
            {"oneOf": [record(k={"const": "a"}, x=INT), record(k={"const": "b"}, x=TEXT, y=INT)]},
            {"k": "b", "x": "1", "y": "2"},
            {"k": "b", "x": "1", "y": 2},
        ),
        ({"anyOf": [record(a=INT, b=INT), record(a=INT)]}, {"a": "1", "b": "2"}, {"a": 1, "b": "2"}),
        (BY_KIND, {"kind": "1", "x": "5"}, {"kind": 1, "x": "5"}),
        (BY_KIND, {"kind": "2", "x": "5"}, {"kind": 2, "x": 5}),
        ({"anyOf": [INT, TEXT]}, "50", "50"),
        ({"anyOf": [TEXT, NULL]}, "null", "null"),
        ({"enum": [3, "3"]}, "3", "3"),
        ({}, "[1]", "[1]"),
    ],
)
async def test_text_is_read_wherever_it_stands_unless_the_schema_allows_it(schema, sent, read):
    step, llm = await step_with(schema, sent)
    assert json.dumps([step.result, step.args]) == json.dumps([{"v": read}] * 2)
    assert phases(llm) == ["router", "composer"]


@pytest.mark.parametrize(
    ("schema", "sent"),
    [
        *((INT, text) for text in ("007", "50.5", "50 kg", "1_000", "", "true", "٥", "1e400", "[5]", "0x10")),
        *((NUMBER, text) for text in ("1e400", "1e-400", "NaN", "Infinity", "1,000", str(2**63))),
        (NUMBER, "0.1234567890123456789"),
        *((FLAG, text) for text in ("1", "yes", "no")),
        *((DAY, f"2026-12-28T{time}") for time in ("07:10:00+00:00", "00:00:00.001", "00:00:00+09:00")),
        ({"enum": [1, 0]}, "true"),
        ({"enum": ["Low", "High"]}, "None"),
        (many(TEXT), "a, b"),
        (many(TEXT), r'["C:\new"]'),
        (many(TEXT), r'["\ud800"]'),
        ({"type": "array"}, "[" * 40 + "]" * 40),
        (record(), '{"a": 1, "a": 2}'),
        ({"propertyNames": INT}, {"5": 1}),
        ({"anyOf": [False, record(a=False)]}, {"a": "1"}),
        (INT, "1e999999999"),
        ({"anyOf": [record(a=INT), record(b=INT)]}, {"a": "1", "b": "2"}),
    ],
)
async def test_text_that_would_change_or_is_in_doubt_is_refused(schema, sent):
    step, _ = await step_with(schema, sent)
    assert (step.error_code, step.result) == ("invalid_args", None)


async def test_null_as_text_counts_as_not_given_where_null_does():
    assert (await step_with(INT, "null"))[0].result == {}


@pytest.mark.parametrize(
    ("schema", "sent", "said"),
    [
        (DAY, "2026-12-28T07:10:00+00:00", 'as YYYY-MM-DD with no time or zone: "2026-12-28"'),
        ({"anyOf": [DAY, NULL]}, "2026-12-28T07:10:00", 'no time or zone: "2026-12-28"'),
        (
            {"anyOf": [many(record(on=DAY)), NULL]},
            [{"on": "Monday"}],
            "v.0.on: 'Monday' is not a 'date'. Write",
        ),
        ({"anyOf": [INT, NULL]}, "50 kg", "is not of type 'integer'. Write a whole number"),
        ({"anyOf": [{"enum": ["a", "b"]}, NULL]}, "c", "v: 'c' is not one of ['a', 'b']"),
    ],
)
async def test_the_complaint_names_the_form_that_is_wanted(schema, sent, said):
    _, llm = await step_with(schema, sent)
    assert said in prompt(llm, "selector")


class Line(BaseModel):
    count: int
    size: Literal[1, 2]
    due: date | None = None


async def test_what_is_checked_shown_and_run_is_the_value_that_was_read():
    seen = []

    @tool(preview=lambda args, ctx: json.dumps(args))
    def order(lines: list[Line], rush: bool):
        seen.append((lines, rush))

    sent = {"lines": '[{"count": "3", "size": "2", "due": "null"}]', "rush": "false"}
    read = {"lines": [{"count": 3, "size": 2, "due": None}], "rush": False}
    gate = {"confirm": ["order"], "check": lambda user, agent, tool, args: args["lines"] == read["lines"]}
    chat = pipeline(scripted(("order", sent)), [order], gate, secret_key=KEY)
    turn = await chat.run("Order", user="ada")
    assert [(step.args, step.preview) for step in turn.pending] == [(read, json.dumps(read))]
    turn = await chat.resume(turn.correlation_id, user="ada", approve=["s1"], edit={"s1": {"rush": "true"}})
    assert seen == [([Line(count=3, size=2)], True)]
    await assert_replays(chat, turn)


async def test_an_api_gets_the_values_and_not_their_text():
    line = record(count={"type": "integer", "nullable": True}, rush=FLAG)
    body = record(lines=many({"$ref": "#/components/schemas/Line"}))
    operation = {"operationId": "order", "requestBody": {"content": {"application/json": {"schema": body}}}}
    document = {
        "openapi": "3.0.3",
        "paths": {"/x": {"post": operation}},
        "components": {"schemas": {"Line": line}},
    }
    with serving() as server:
        (order,) = OpenAPITools(document, base_url=server.url)
        sent = {"lines": [{"count": "3", "rush": "true"}, {"count": "null"}]}
        assert codes(await pipeline(scripted((order.name, sent)), [order]).run("Order")) == [None]
    assert json.loads(server.seen[0].body) == {"lines": [{"count": 3, "rush": True}, {"count": None}]}


FIND = Tool("find", handler=lambda: {"id": "7", "code": "007", "name": 'a", "b'}, read_only=True)


@pytest.mark.parametrize(
    ("schema", "sent", "result"),
    [
        (record(n=INT), {"n": "{{s1.id}}"}, {"v": {"n": 7}}),
        ({"anyOf": [many(INT), NULL]}, '["{{s1.id}}", "8"]', {"v": [7, 8]}),
        ({"anyOf": [many(TEXT), NULL]}, '["{{s1.name}}"]', {"v": ['a", "b']}),
        (INT, "{{s1.code}}", None),
    ],
)
async def test_what_a_reference_fills_in_is_read_too(schema, sent, result):
    llm = scripted(("find", {}), ("t", {"v": sent}))
    turn = await pipeline(llm, [FIND, taking(schema, read_only=True)]).run("Go")
    assert turn.trace.steps[1].result == result


async def test_a_value_filled_from_the_turn_before_a_question_is_read():
    @tool(read_only=True)
    def book(room: int, hour: int):
        return [room, hour]

    llm = scripted(
        selector=[
            plan(("find", {}), ("book", {"room": "{{s1.id}}"})),
            plan(("book", {"room": "{{prev.s1.id}}", "hour": "3"})),
        ]
    )
    chat = pipeline(llm, [FIND, book])
    for message in ("Book it", "At three"):
        turn = await chat.run(message, user="ada", conversation_id="c")
    assert turn.trace.steps[0].result == [7, 3]


async def test_the_cross_check_compares_values_and_not_their_spelling():
    rounds = [plan(("find", {}), replan=True), plan(("t", {"v": 50}))]
    llm = scripted(selector=rounds, cross_check=plan(("t", {"v": "50"})))
    turn = await pipeline(llm, [FIND, taking(INT)], {"cross_check": True}).run("Look, then set it to 50")
    assert (turn.status, codes(turn), "cross_check" in phases(llm)) == ("completed", [None, None], True)


def test_any_value_comes_back_whole_however_much_of_it_was_made_text():
    chance = random.Random(17)

    def made(depth):
        """A schema, a value of it, and that value with some parts as text."""
        kind = chance.randrange(6 if depth else 4)
        if kind == 0:
            return TEXT, *[chance.choice(["5", "true", "null", "[1]"])] * 2
        if kind < 4:
            schema = (INT, NUMBER, FLAG)[kind - 1]
            value = sent = (chance.randint(-(10**20), 10**20), chance.random(), chance.random() < 0.5)[
                kind - 1
            ]
        else:
            parts = list(zip(*(made(depth - 1) for _ in "ab"), strict=True))
            schema, value, sent = (
                map(list, parts) if kind == 4 else (dict(zip("ab", p, strict=True)) for p in parts)
            )
            schema = {"type": "array", "prefixItems": schema} if kind == 4 else record(**schema)
        schema = chance.choice([schema, {"anyOf": [NULL, schema]}, {"oneOf": [schema]}, {"allOf": [schema]}])
        return schema, value, chance.choice([sent, json.dumps(sent)])

    for _ in range(60):
        schema, value, sent = made(3)
        before, reader = json.dumps(sent), taking(schema)
        read = reader.tidy({"v": sent})
        assert (json.dumps(read), json.dumps(sent)) == (json.dumps({"v": value}), before)
        assert reader.tidy(read) == read


@pytest.mark.parametrize(
    ("schema", "sent", "read"),
    [
        (TEXT, 12345678901234567890, "12345678901234567890"),
        ({"anyOf": [TEXT, NULL]}, -7, "-7"),
        ({"type": ["string", "null"], "pattern": "^[0-9]+$"}, 7, "7"),
        ({"anyOf": [many(record(id=TEXT)), NULL]}, [{"id": 7}], [{"id": "7"}]),
        ({"enum": ["1", "2"]}, 2, "2"),
        ({"anyOf": [TEXT, INT]}, 7, 7),
        *((TEXT, value, None) for value in (1.5, 1.0, True)),
        ({"anyOf": [TEXT, INT | {"minimum": 10}]}, 7, None),
        ({"enum": ["1", "2"]}, 3, None),
        (DAY, 20270104, None),
    ],
)
async def test_a_whole_number_is_its_digits_where_only_text_is_taken(schema, sent, read):
    step, _ = await step_with(schema, sent)
    assert step.result == (read and {"v": read})
