"""What a function's types and defaults say reaches the model, and what the model gives reaches the function."""

import dataclasses
import enum
import json
import math
import threading
from datetime import datetime
from decimal import Decimal
from types import MethodType
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, RootModel, model_validator
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from tests.support.turns import codes, pipeline, plan, prompt, scripted
from toolaware import ConfigError, Tool, tool


def taking(hint, got):
    def save(v: hint):
        got.append(v)

    return tool(save)


async def given(hint, value):
    got = []
    llm = scripted(("save", {"v": value}))
    await pipeline(llm, [taking(hint, got)]).run("Go")
    return got, llm


class Changes(BaseModel):
    due: str | None = None


@dataclasses.dataclass
class Span:
    due: str | None = None


@pydantic.dataclasses.dataclass
class Checked:
    due: str | None = None


class Keys(TypedDict, total=False):
    due: str


class Other(BaseModel):
    title: str | None = None


class Task(BaseModel):
    span: Span | None = None
    keys: Keys | None = None
    child: "Task | None" = None


class Validated(Changes):
    @model_validator(mode="before")
    @classmethod
    def unchanged(cls, data):
        return data


class Open(BaseModel, extra="allow"):
    changes: Changes | None = None


PLACES = [
    *((kind, lambda fields: fields) for kind in (Changes, Span, Checked, Keys, Validated, Other | Changes)),
    (list[Changes] | None, lambda fields: [{}, fields]),
    (tuple[int, Changes], lambda fields: [1, fields]),
    (dict[str, Changes], lambda fields: {"a": fields}),
    (RootModel[list[Changes]], lambda fields: [fields]),
    (Task, lambda fields: {"child": {"span": fields}}),
    (Task, lambda fields: {"child": {"keys": fields}}),
    (Open, lambda fields: {"changes": fields, "more": 1}),
]


@pytest.mark.parametrize(("hint", "around"), PLACES)
async def test_a_misnamed_key_goes_back_to_the_model_at_any_depth(hint, around):
    got = []
    llm = scripted(selector=[plan(("save", {"v": around({key: "May"})})) for key in ("due_date", "due")])
    await pipeline(llm, [taking(hint, got)]).run("Go")
    assert len(got) == 1
    assert "'May'" in repr(got[0])
    assert "'due_date' was unexpected" in prompt(llm, "selector")


class Aliased(BaseModel):
    first: str = Field("", alias="given")
    last: str = Field("", validation_alias=AliasChoices("surname", "family", AliasPath("names", 1)))


class ByName(Aliased):
    model_config = ConfigDict(populate_by_name=True)


class Lenient(Changes, extra="ignore"): ...


@pytest.mark.parametrize(
    ("hint", "value", "read"),
    [
        (Aliased, {"given": "A", "family": "L"}, {"first": "A", "last": "L"}),
        (Aliased, {"names": ["A", "L"]}, {"first": "", "last": "L"}),
        (Aliased, {"first": "A"}, None),
        (ByName, {"first": "A"}, {"first": "A", "last": ""}),
        (Open, {"more": 1}, {"changes": None, "more": 1}),
        (Lenient, {"more": 1}, {"due": None}),
        (Other | Changes, {"title": "a", "due": "b"}, None),
    ],
)
async def test_a_class_takes_each_key_that_it_reads_or_says_it_ignores(hint, value, read):
    got, _ = await given(hint, value)
    assert [each.model_dump() for each in got] == ([read] if read else [])


class Both(Changes, Other):
    @model_validator(mode="after")
    def has_a_title(self):
        if self.title == "":
            raise ValueError("no title")
        return self


class Either(BaseModel):
    one: Changes | dict[str, Any] | None = None
    more: "list[Either]" = []


FIRST_THAT_FITS = Annotated[Changes | Both, Field(union_mode="left_to_right")]


@pytest.mark.parametrize(
    ("hint", "around"),
    [
        *((kind | dict, lambda fields: fields) for kind in (Changes, Span, Checked, Keys, Validated)),
        (dict | Changes, lambda fields: fields),
        (Changes | Any, lambda fields: fields),
        (Changes | Both, lambda fields: fields),
        (FIRST_THAT_FITS, lambda fields: fields),
        (list[Changes] | list[dict], lambda fields: [fields]),
        (Either, lambda fields: {"more": [{"one": fields}]}),
    ],
)
async def test_no_member_of_a_union_drops_a_key_that_another_would_allow(hint, around):
    got, llm = await given(hint, around({"due": "May", "title": ""}))
    assert "title" in repr(got) or (not got and "'title' was unexpected" in prompt(llm, "selector"))
    assert "'May'" in repr((await given(hint, around({"due": "May"})))[0])


@pytest.mark.parametrize(
    ("hint", "value", "read"),
    [
        (Changes | Both, {"due": "a", "title": "b"}, Both(due="a", title="b")),
        (Other | Changes, {"due": "a"}, Changes(due="a")),
        (Changes | dict, {"due": 1, "more": 2}, {"due": 1, "more": 2}),
        (Lenient | dict, {"due": "a", "more": 2}, Lenient(due="a")),
        (Changes | str | None, "a", "a"),
        (Changes | SkipJsonSchema[int], {"due": "a"}, Changes(due="a")),
    ],
)
async def test_a_union_still_takes_what_its_chosen_member_reads(hint, value, read):
    assert (await given(hint, value))[0] == [read]


@pytest.mark.parametrize(
    ("step", "value", "fits"),
    [
        *((0.01, value, True) for value in (19.99, 0.07, -1.1, 5, 1e22, 98765432109.87)),
        (0.1, 0.3, True),
        (1e-8, 3e-8, True),
        (0.01, 19.995, False),
        (0.01, 0.1 + 0.2, False),
        (3, 10**30 + 1, False),
    ],
)
def test_a_multiple_is_judged_by_its_digits(step, value, fits):
    by_schema = Tool("t", parameters={"properties": {"v": {"items": {"multipleOf": step}}}}, handler=print)
    typed = taking(list[Annotated[float, Field(multiple_of=step)]], [])
    assert [not each.problems({"v": [value]}) for each in (by_schema, typed)] == [fits, fits]


async def test_cents_arrive_as_a_decimal():
    got, _ = await given(Annotated[Decimal, Field(multiple_of=Decimal("0.01"))], 19.99)
    assert got == [Decimal("19.99")]


class Priority(enum.IntEnum):
    """How soon."""

    URGENT = 1
    SOMEDAY = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Code(enum.StrEnum):
    PAID = "01"


class Plain(enum.StrEnum):
    IN_PROGRESS = "in-progress"


class Ticket(BaseModel):
    priority: Priority


@pytest.mark.parametrize(
    ("hint", "told"),
    [
        (Priority, "How soon. 1 = URGENT, 2 = SOMEDAY"),
        (list[Ticket] | None, "1 = URGENT, 2 = SOMEDAY"),
        (Annotated[Literal[Priority.URGENT], "Only this"], "1 = URGENT"),
        (Code, "'01' = PAID"),
    ],
)
def test_the_model_is_told_what_an_enums_values_stand_for(hint, told):
    assert told in json.dumps(taking(hint, []).parameters)


async def test_a_numbered_enum_can_be_a_dicts_keys():
    got, _ = await given(dict[Priority, int], {"2": 5})
    assert repr(got) == repr([{Priority.SOMEDAY: 5}])


def test_values_that_spell_their_names_need_no_legend():
    assert "description" not in json.dumps(taking(Plain, []).parameters)


@pytest.mark.parametrize(("hint", "arrives"), [(Priority | None, Priority.SOMEDAY), (int, 2)])
async def test_a_numbered_member_in_a_result_has_its_name_and_is_passed_on_as_its_number(hint, arrives):
    got = []
    found = [Ticket(priority=2), Access.READ | Access.WRITE, Access(0), Plain.IN_PROGRESS]
    find = Tool("find", handler=lambda: found, read_only=True)
    llm = scripted(("find", {}), ("save", {"v": "{{s1[0].priority}}"}))
    turn = await pipeline(llm, [find, taking(hint, got)], {"trust": ["*"]}).run("Go")
    assert turn.trace.steps[0].result == [{"priority": "SOMEDAY (=2)"}, "READ|WRITE (=3)", 0, "in-progress"]
    assert repr(got) == repr([arrives])


class Shop:
    count = 3

    @tool
    @classmethod
    def over(klass, n: int):
        return klass.count + n

    @classmethod
    @tool
    async def under(cls: "type[Shop]", n: int):
        return cls.count + n

    @classmethod
    def plain(cls, n: int):
        return cls.count + n

    @tool
    @staticmethod
    async def static(n: int):
        return 10 + n


class Branch(Shop):
    count = 10


@pytest.mark.parametrize(
    "made",
    [
        *(getattr(owner, name) for owner in (Branch, Branch()) for name in ("over", "under", "static")),
        tool(Branch.plain),
        MethodType(vars(Shop)["under"].__func__, Branch),  # what Python 3.13 makes of `Branch.under`
    ],
)
async def test_a_class_method_gets_the_class_that_it_is_taken_from(made):
    turn = await pipeline(scripted((made.name, {"n": 1})), [made]).run("Go")
    assert turn.trace.steps[0].result == 11


def test_a_typed_cls_is_an_argument_and_a_bare_one_needs_its_class():
    def book(cls: Literal["economy"]): ...
    def loose(cls): ...

    assert list(tool(book).parameters["properties"]) == ["cls"]
    with pytest.raises(ConfigError, match="@classmethod"):
        pipeline(scripted(), [loose])


class Limits(BaseModel):
    most: float = math.inf


DEFAULTS = [
    math.inf,
    math.nan,
    object(),
    ...,
    b"\xff",
    datetime.now,
    threading.Lock(),
    [math.inf],
    {"a": ...},
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("default", [*DEFAULTS, Limits(), [threading.Lock()], Decimal("Infinity")])
async def test_a_default_that_json_cannot_hold_still_applies(default):
    got = []

    def search(most: Any = default, limits: Limits | None = None) -> Limits:
        got.append(most)

    made = tool(search)
    assert codes(await pipeline(scripted(("search", {})), [made]).run("Go")) == [None]
    assert got[0] is default or got[0] == default
    shown = json.dumps([made.parameters, made.output_schema], allow_nan=False)
    assert "[null]" not in shown and '"most": null' not in shown


@pytest.mark.parametrize("default", DEFAULTS)
def test_such_a_default_is_left_out_of_a_written_schema(default):
    schema = {"properties": {"most": {"default": default}, "least": {"default": 0}}}
    assert Tool("t", parameters=schema, handler=print).parameters["properties"] == {
        "most": {},
        "least": {"default": 0},
    }
    assert schema["properties"]["most"]["default"] is default
