import dataclasses
import enum
import json
import re
from datetime import UTC, date, datetime
from functools import partial
from typing import Annotated, Literal, NamedTuple, NotRequired

import pytest
from pydantic import AliasChoices, BaseModel, Field, field_validator
from typing_extensions import Doc, TypeAliasType, TypedDict

from tests.support.turns import Clock, codes, pipeline, prompt, scripted
from toolaware import ConfigError, Tool, ToolContext, User, tool


class Unit(enum.Enum):
    C = "celsius"


class Place(BaseModel):
    city: str

    @field_validator("city")
    @classmethod
    def known(cls, city):
        if city == "Atlantis":
            raise ValueError("sunk")
        return city


@dataclasses.dataclass
class Span:
    start: date


async def call(made, args, **options):
    name = made.name if isinstance(made, Tool) else made.__name__
    return (await pipeline(scripted((name, args)), [made]).run("Go", **options)).trace.steps[0]


async def test_json_becomes_the_types_of_the_signature():
    got = []

    async def forecast(
        place: Place, span: Span, unit: Unit, at: datetime, _id: int, schema: Literal["a"] = "a"
    ):
        got.extend([place, span, unit, at, _id, schema])

    args = {"place": {"city": "Oslo"}, "span": {"start": "2027-01-04"}, "unit": "celsius", "_id": 1}
    await call(forecast, {**args, "at": "2027-01-04T10:00:00Z"})
    assert got == [
        Place(city="Oslo"),
        Span(date(2027, 1, 4)),
        Unit.C,
        datetime(2027, 1, 4, 10, tzinfo=UTC),
        1,
        "a",
    ]


@pytest.mark.parametrize("args", [{"place": {"city": "Atlantis"}}, {"place": {"city": "Oslo"}, "extra": 1}])
async def test_a_models_own_validators_and_unknown_arguments_refuse_the_call(args):
    def visit(place: Place): ...

    assert (await call(visit, args)).error_code == "invalid_args"


def test_the_signature_and_docstring_make_the_schema_and_the_function_stays_callable():
    @tool
    def add(
        a: int, b: Annotated[int, Field(description="More.", gt=0)] = 1, ctx: "ToolContext | None" = None
    ):
        """Add up.

        Args:
            a: The start.
        """
        return a + b

    assert (add.name, add.description, add.read_only, add(2, 3)) == ("add", "Add up.", False, 5)
    assert add.parameters["properties"] == {
        "a": {"type": "integer", "description": "The start."},
        "b": {"type": "integer", "description": "More.", "default": 1, "exclusiveMinimum": 0},
    }


class Pet(TypedDict):
    kind: NotRequired[Annotated[str, "Species"]]


@dataclasses.dataclass
class Home:
    rooms: dict[str, Annotated[int, "Square metres"]]


class Person(BaseModel):
    given: Annotated[str, "Given name"] = Field(alias="givenName")
    age: Annotated[int, "Not this", Field(description="In years")]
    home: Annotated[Home, "Where they live"]
    pets: list[Pet]


Code = TypeAliasType("Code", Annotated[str, "Postal code"])


async def test_text_in_annotated_describes_a_parameter_or_field_at_any_depth():
    @tool
    def enrol(
        family: Annotated[str, "Family name"],
        person: Person,
        code: Code,
        place: tuple[Annotated[float, "Latitude"], Annotated[float, Doc("Longitude")]],
        tags: Annotated[list[Annotated[str, "One word"]] | None, "Labels"] = None,
        nick: Annotated[str, "Nickname"] | None = None,
        key: Annotated[int, "Number"] | Annotated[str, "Slug"] = 0,
    ) -> Home:
        """Enrol someone.

        Args:
            family: Not this.
        """

    llm = scripted(("enrol", {}))
    turn = await pipeline(llm, [enrol]).run("Enrol me")
    described = re.findall(r'"description": "([^"]+)"', json.dumps(llm.calls[0].tools[0].parameters))
    assert sorted(described) == sorted(
        [
            "Family name",
            "Given name",
            "In years",
            "Where they live",
            "Square metres",
            "Species",
            "Postal code",
            "Latitude",
            "Longitude",
            "Labels",
            "One word",
            "Nickname",
            "Number",
            "Slug",
        ]
    )
    assert "Family name" in turn.reply
    assert (
        enrol.parameters["properties"]["nick"]["description"].rstrip("."),
        "Square metres" in str(enrol.output_schema),
    ) == ("Nickname", True)


class Counter:
    def __init__(self, start):
        self.start = start

    @tool(read_only=True)
    async def decorated(self, n: int):
        return self.start + n

    def plain(self, n: int):
        return self.start + n

    def __call__(self, n: int):
        return self.start + n


def scaled(n: int, start: int):
    return start + n


@pytest.mark.parametrize(
    "made", [Counter(10).decorated, Counter(10).plain, tool(Counter(10)), tool(partial(scaled, start=10))]
)
async def test_methods_callable_objects_and_partials_are_tools(made):
    assert (await call(made, {"n": 1})).result == 11


async def test_bound_arguments_and_the_context_are_hidden_and_cannot_be_overridden():
    def handler(user_id, ctx: ToolContext):
        return [user_id, ctx.deps, ctx.idempotency_key]

    schema = {"properties": {"user_id": {"type": "string"}}, "required": ["user_id"]}
    orders = Tool("orders", parameters=schema, handler=handler, bind={"user_id": lambda ctx: ctx.user.id})
    step = await call(orders, {"user_id": "bob", "ctx": 1}, user="ada", deps="db", correlation_id="t")
    assert step.result == ["ada", "db", "t:s1"]
    assert "user_id" not in str(orders.parameters)
    assert "user_id" in schema["properties"]


TREE = {"properties": {"n": {"type": "integer"}, "child": {"$ref": "#"}}}
DRAFT_4 = {"properties": {"n": {"minimum": 0, "exclusiveMinimum": True}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "maxProperties": 1}, {"any": 1}, {"a": 1, "b": 2}),
        (TREE, {"child": {"child": {"n": 1}}}, {"child": {"child": {"n": "x"}}}),
        ({"additionalProperties": {"type": "integer"}}, {"a": 1}, {"a": "x"}),
        (DRAFT_4, {"n": 0.5}, {"n": 0}),
        ({"properties": {"a": {"pattern": r"^\p{L}+$"}}}, {"a": "Zoë"}, {"a": "R2"}),
        ({"properties": {"a": {"pattern": "(?<!x)b"}}}, {"a": "abc"}, {"a": "xb"}),
        ({"properties": {"a": {"pattern": "^(a+)+$"}}}, {"a": "aa"}, {"a": "a" * 100 + "!"}),
        ({}, {"a": [[1]]}, {"a": json.loads("[" * 40 + "]" * 40)}),
        ({"$schema": "http://json-schema.org/draft-04/schema#", **DRAFT_4}, {"n": 0.5}, {"n": 0}),
        ({"properties": {"p": {"items": [{"type": "string"}]}}}, {"p": ["a"]}, {"p": [True]}),
    ],
)
async def test_a_schema_validates_by_its_own_draft(schema, good, bad):
    made = Tool("t", parameters=schema, handler=lambda **args: args)
    assert (await call(made, good)).result == good
    assert (await call(made, bad)).error_code == "invalid_args"


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"properties": {"a": {"type": "text"}}}, r"\$\.properties\.a\.type"),
        ({"properties": {"a": {"pattern": "("}}}, r"\$\.properties\.a\.pattern"),
        ({"properties": []}, r"\$\.properties"),
        ({"required": "a"}, r"\$\.required"),
        ({"type": "array"}, "top level"),
        ({"properties": {"a": {"$ref": "https://schemas.invalid/a.json"}}}, "none is ever fetched"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, "#/\\$defs/gone"),
        ({"description": "x" * 70_000}, "limit is 64,000"),
        ({"default": object()}, "not JSON"),
    ],
)
def test_a_malformed_schema_names_the_tool_and_the_place(schema, place):
    with pytest.raises(ConfigError, match=f"'broken'.*{place}"):
        Tool("broken", parameters=schema, handler=print)


def by_position(*values): ...
def opaque(connection: Counter): ...


async def streams():
    yield 1


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: tool(by_position), "need names"),
        (lambda: tool(opaque), "bind="),
        (lambda: tool(streams), "ctx.progress"),
        (lambda: tool(bind={"user": print})(scaled), "takes only"),
        (lambda: tool(cache_for=5)(scaled), "read_only=True"),
        (lambda: Tool("t"), "handler="),
        (lambda: Tool("t", handler=print, read_only="false"), "True or False"),
    ],
)
def test_a_function_that_cannot_be_a_tool_names_the_remedy(make, remedy):
    with pytest.raises(ConfigError, match=remedy):
        make()


async def test_the_cache_is_per_user_and_arguments_expires_and_sits_behind_the_guards():
    calls, clock, allowed = [], Clock(), [True]

    @tool(read_only=True, cache_for=60, bind={"tenant": lambda ctx: ctx.deps})
    def rates(tenant):
        calls.append(tenant)
        return len(calls)

    chat = pipeline(scripted(("rates", {})), [rates], {"check": lambda *a: allowed[0]}, clock=clock)

    async def result(user, deps=1):
        return (await chat.run("Go", user=user, deps=deps)).trace.steps[0].result

    assert [await result("ada"), await result("ada"), await result("bob"), await result("ada", 2)] == [
        1,
        1,
        2,
        3,
    ]
    assert [await result(None), await result(None)] == [4, 5]
    allowed[0] = False
    assert codes(await chat.run("Go", user="ada", deps=1)) == ["denied"]
    allowed[0] = True
    clock.advance(seconds=61)
    assert await result("ada") == 6


async def test_a_users_write_empties_their_cache():
    items = []
    tools = [
        Tool("list", handler=lambda: items, read_only=True, cache_for=60),
        Tool("add", handler=lambda: items.append(1)),
    ]
    turn = await pipeline(scripted(("list", {}), ("add", {}), ("list", {})), tools).run("Go", user="ada")
    assert turn.trace.steps[2].result == [1]


@pytest.mark.parametrize(("roles", "shown"), [(["nurse"], False), (["doctor"], True)])
@pytest.mark.parametrize("mode", ["fast", "full"])
async def test_a_masked_field_is_hidden_from_models_references_and_the_result(roles, shown, mode):
    record = {"patients": [{"name": "Ann", "Diagnosis": "asthma"}], "raw": '{"diagnosis": "asthma"}'}
    chart = Tool("chart", handler=lambda: record, read_only=True, masks={"diagnosis": ["doctor"]})
    echo = Tool("echo", handler=lambda value: value, read_only=True)
    llm = scripted(("chart", {}), ("echo", {"value": "{{s1.patients[0].Diagnosis}}"}))
    turn = await pipeline(llm, [chart, echo], mode=mode).run("Go", user=User("u", roles))
    seen = " ".join(call.text for call in llm.calls)
    assert ("asthma" in turn.model_dump_json(), "asthma" in seen) == (shown, shown)
    assert "Ann" in prompt(llm, "composer")


class Point(NamedTuple):
    x: Annotated[int, "Eastings"]


class Aliased(BaseModel):
    name: Annotated[str, "Family name"] = Field(validation_alias=AliasChoices("surname", "last"))


def test_a_named_tuple_and_a_field_with_several_aliases_keep_their_descriptions():
    def place(at: Point, who: Aliased): ...

    shown = str(tool(place).parameters)
    assert "Eastings" in shown and "Family name" in shown


@pytest.mark.parametrize(
    ("value", "fits"), [("20260105", False), ("2026", False), ("2026-01-05T14:30", True)]
)
def test_digits_are_no_date_and_time(value, fits):
    def book(at: datetime): ...

    assert bool(tool(book).problems({"at": value})) is not fits
