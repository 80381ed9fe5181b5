import collections
import decimal
import fractions
import ipaddress
import itertools
import json
import pathlib
import sqlite3
import subprocess
import sys
import types
import uuid
from concurrent.futures import Future
from contextlib import closing, contextmanager

import attrs
import httpx2
import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pydantic.alias_generators
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from tests.support.turns import codes, pipeline, plan, prompt, scripted
from toolaware import Tool


async def step_of(handler, read_only=True, **options):
    turn = await pipeline(
        scripted(("t", {})), [Tool("t", handler=lambda: handler(), read_only=read_only, **options)]
    ).run("Go")
    return turn.trace.steps[0]


class Opaque:
    def __repr__(self):
        return "<Opaque 7>"


class Money:
    def __str__(self):
        return "3 EUR"


@attrs.define
class Point:
    x: int
    tags: list


def sqlite_row():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute("select 1 as id, 2 as id, 'a' as name").fetchone()


SALES = {"city": ["Oslo", "Rome"], "sold": [3, 4]}
RECORDS = [{"city": "Oslo", "sold": 3}, {"city": "Rome", "sold": 4}]
KEPT = {
    "frame": (lambda: pd.DataFrame(SALES), RECORDS),
    "frame with an index": (lambda: pd.DataFrame(SALES).set_index("city"), RECORDS),
    "frame with two indexes": (
        lambda: pd.DataFrame(SALES).assign(n=1).set_index(["city", "sold"])[[]],
        RECORDS,
    ),
    "frame with labels": (lambda: pd.DataFrame({"n": [1]}, index=[2027]), [{"index": 2027, "n": 1}]),
    "index named as a column": (
        lambda: pd.DataFrame({"n": [1]}, index=pd.Index([5], name="n")),
        [{"index.n": 5, "n": 1}],
    ),
    "repeated columns": (lambda: pd.DataFrame([[1, 2]], columns=["id", "id"]), [{"id": [1, 2]}]),
    "aggregates": (
        lambda: pd.DataFrame(SALES)[:1].groupby("city").agg({"sold": ["min", "max"]}).reset_index(),
        [{"city": "Oslo", "sold": {"min": 3, "max": 3}}],
    ),
    "missing cells": (
        lambda: pd.DataFrame(
            {
                "a": [np.nan],
                "b": pd.array([None], "Int64"),
                "c": [pd.NaT],
                "d": pd.to_datetime(["2027-01-04"]),
            }
        ),
        [{"a": None, "b": None, "c": None, "d": "2027-01-04T00:00:00"}],
    ),
    "empty frame": (pd.DataFrame, []),
    "series": (lambda: pd.Series({"Oslo": 3, "Rome": 4}), {"Oslo": 3, "Rome": 4}),
    "series with no labels": (lambda: pd.Series([3, 4]), [3, 4]),
    "series by two keys": (
        lambda: pd.DataFrame(SALES).groupby(["city", "sold"]).size(),
        {"Oslo": {"3": 1}, "Rome": {"4": 1}},
    ),
    "series by month": (
        lambda: pd.Series([1], pd.period_range("2027-01", periods=1, freq="M")),
        {"2027-01": 1},
    ),
    "polars": (lambda: {"rows": pl.DataFrame(SALES)}, {"rows": RECORDS}),
    "lazy polars": (lambda: pl.LazyFrame(SALES), RECORDS),
    "polars series": (lambda: pl.Series([[1], [2, None]]), [[1], [2, None]]),
    "array": (
        lambda: [np.eye(2, dtype=int), np.array(5), np.int64(6), np.True_],
        [[[1, 0], [0, 1]], 5, 6, True],
    ),
    "masked array": (lambda: np.ma.array([1, 2], mask=[0, 1]), [1, None]),
    "records": (lambda: np.array([("Oslo", 3), ("Rome", 4)], [("city", "U4"), ("sold", "i4")]), RECORDS),
    "times": (
        lambda: [np.array(["2027-01-04", "NaT"], "datetime64[ns]"), np.timedelta64(1_500_000_000, "ns")],
        [["2027-01-04T00:00:00.000000000", None], 1.5],
    ),
    "attrs": (lambda: Point(1, [Point(2, [])]), {"x": 1, "tags": [{"x": 2, "tags": []}]}),
    "namespace": (lambda: types.SimpleNamespace(a=1), {"a": 1}),
    "sqlite row": (sqlite_row, {"id": [1, 2], "name": "a"}),
    "keys that collide": (lambda: {1: "a", "1": "b"}, {"1": ["a", "b"]}),
}


@pytest.mark.parametrize(("make", "expected"), KEPT.values(), ids=KEPT)
async def test_an_object_keeps_its_data(make, expected):
    step = await step_of(make)
    assert (step.error, step.result) == (None, expected)


async def test_a_value_with_a_text_form_is_that_text():
    values = [
        *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), 1j, uuid.UUID(int=1), pathlib.Path("a/b")),
        *(ipaddress.ip_address("::1"), ipaddress.ip_network("10.0.0.0/8"), collections.UserString("ab")),
        *(httpx2.URL("https://example.com/a"), pydantic.AnyUrl("https://example.com/a"), Money()),
    ]
    assert (await step_of(lambda: values)).result == [str(value) for value in values]


async def test_a_mask_applies_to_a_frames_column():
    frame = pd.DataFrame(SALES).groupby("city").agg({"sold": ["sum"]})
    step = await step_of(lambda: frame, masks={"sold": ["manager"]})
    assert step.result[0] == {"city": "Oslo", "sold": "[hidden]"}


async def test_a_frame_past_the_limit_says_that_it_is_cut():
    result = (await step_of(lambda: pd.DataFrame({"text": ["word " * 2000] * 200}))).result
    assert result[-1] == "[cut: more items follow]"


@pytest.mark.parametrize("make", [Opaque, lambda: {"rows": [Opaque()]}, lambda: iter([Opaque()])])
async def test_any_other_object_fails_a_read_with_the_remedy(make):
    step = await step_of(make)
    assert (step.error_code, step.attempts) == ("tool_error", 1)
    assert "type Opaque" in step.error
    assert "Return a dict" in step.error


class Closed:
    def __iter__(self):
        raise OSError


@pytest.mark.parametrize("kind", [Opaque, Closed])
async def test_a_write_that_returns_such_an_object_has_succeeded_and_runs_once(kind):
    paid = []

    async def pay():
        paid.append(1)
        return {"id": 7, "receipt": kind()}

    llm = scripted(selector=[plan(("pay", {}), replan=True), plan(("pay", {}))])
    turn = await pipeline(llm, [Tool("pay", handler=pay)]).run("Pay")
    assert (turn.status, codes(turn), paid) == ("needs_approval", [None, "awaiting_approval"], [1])
    assert "It repeats step s1." in turn.pending[0].reason
    assert turn.trace.steps[0].result["id"] == 7
    assert f"the tool succeeded, but returned an object of type {kind.__name__}" in prompt(llm, "selector")


async def test_a_write_that_fails_inside_its_generator_has_failed():
    step = await step_of(lambda: {"sent": (1 / n for n in (1, 0))}, read_only=False)
    assert (step.error_code, step.error) == ("tool_error", "The tool raised ZeroDivisionError.")


class Base(orm.DeclarativeBase):
    pass


class Author(Base):
    __tablename__ = "author"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str]
    life: orm.Mapped[str] = orm.mapped_column(default="long", deferred=True)
    books: orm.Mapped[list["Book"]] = orm.relationship(back_populates="author")


class Book(Base):
    __tablename__ = "book"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    author_id: orm.Mapped[int] = orm.mapped_column(sa.ForeignKey("author.id"))
    author: orm.Mapped[Author] = orm.relationship(back_populates="books", lazy="joined")


@pytest.fixture
def session():
    engine = sa.create_engine("sqlite://", poolclass=sa.StaticPool, connect_args={"check_same_thread": False})
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(Author(name="Ada", books=[Book()]))
        session.commit()
        yield session
    engine.dispose()


def added(session):
    session.add(author := Author(name="Bo"))
    session.commit()
    return author


ADA = {"id": 1, "name": "Ada"}


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (lambda s: s.get(Author, 1), ADA),
        (lambda s: s.query(Author), [ADA]),
        (lambda s: s.scalars(sa.select(Author).options(orm.load_only(Author.id))), [{"id": 1}]),
        (lambda s: s.execute(sa.select(Author)), [{"Author": ADA}]),
        (lambda s: s.execute(sa.select(Author.id, Author.name)).mappings(), [ADA]),
        (lambda s: s.execute(sa.text("select 1 as id, 2 as id")).all(), [{"id": [1, 2]}]),
        (lambda s: s.execute(sa.update(Author).values(name="Bo")), {"rowcount": 1}),
        (
            lambda s: s.get(Author, 1, options=[orm.selectinload(Author.books)]),
            {**ADA, "books": [{"id": 1, "author_id": 1}]},
        ),
        (added, {"id": 2, "name": "Bo"}),
    ],
)
async def test_sqlalchemy_keeps_what_was_loaded(session, query, expected):
    step = await step_of(lambda: query(session))
    assert (step.error, step.result) == (None, expected)


async def test_a_row_that_expired_with_its_session_names_the_remedy_and_its_write_stands(session):
    def add():
        with session:
            return added(session)

    step = await step_of(add, read_only=False)
    assert step.success
    assert "expire_on_commit=False" in step.result


DJANGO = """
import json, sys, django
from django.conf import settings
settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[1]}},
    INSTALLED_APPS=["django.contrib.contenttypes"],
)
django.setup()
from django.db import connection, models
from django.utils.functional import SimpleLazyObject
from django.utils.translation import gettext_lazy
from tests.support.turns import pipeline, scripted
from toolaware import Tool

class Author(models.Model):
    name = models.TextField()
    photo = models.FileField()
    class Meta: app_label = "contenttypes"
    def __str__(self): return self.name

class Book(models.Model):
    author = models.ForeignKey(Author, models.CASCADE, related_name="books")
    class Meta: app_label = "contenttypes"

with connection.schema_editor() as editor:
    editor.create_model(Author), editor.create_model(Book)
Book.objects.create(author=Author.objects.create(name="Ada", photo="a.png"))

def find():
    return [
        Author.objects,
        SimpleLazyObject(Author.objects.get),
        Author.objects.only("name").annotate(n=models.Count("books")),
        Book.objects.select_related("author"),
        Author.objects.prefetch_related("books"),
        Author.objects.values("name"),
        gettext_lazy("Sold out"),
    ]

turn = pipeline(scripted(("find", {})), [Tool("find", handler=find, read_only=True)]).run_sync("Go")
assert not {"pandas", "polars"} & set(sys.modules)
print(json.dumps(turn.trace.steps[0].result))
"""


def test_django_keeps_what_was_loaded(tmp_path):
    """In a process of its own, since Django is configured once."""
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", DJANGO, tmp_path / "db"], cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    ada, book = {**ADA, "photo": "a.png"}, {"id": 1, "author_id": 1}
    assert json.loads(done.stdout) == [
        [ada],
        ada,
        [{**ADA, "n": 1}],
        [{**book, "author": ada}],
        [{**ada, "books": [book]}],
        [{"name": "Ada"}],
        "Sold out",
    ]


async def send():
    return "sent"


async def sending():
    yield "sending"


class Later:
    def __await__(self):
        yield


@contextmanager
def transaction():
    yield


UNDONE = {
    "async generator": sending,
    "coroutine in a dict": lambda: {"sent": [send()]},
    "awaitable in a list": lambda: [Later()],
    "future": Future,
    "context manager": transaction,
    "function": lambda: send,
    "statement": lambda: sa.update(Author).values(name="Bo"),
}


@pytest.mark.parametrize("make", UNDONE.values(), ids=UNDONE)
@pytest.mark.parametrize(("read_only", "code"), [(True, "tool_error"), (False, "outcome_unknown")])
async def test_work_that_is_returned_undone_is_no_success(make, read_only, code):
    step = await step_of(make, read_only)
    assert step.error_code == code
    assert "Await or run it inside the tool" in step.error


async def test_a_write_is_run_to_its_end_where_its_result_is_cut():
    sent = []
    step = await step_of(lambda: (sent.append(n) or " " * 250_000 for n in range(9)), read_only=False)
    assert (step.result[-1], sent) == ("[cut: more items follow]", list(range(9)))


async def test_a_write_that_yields_for_ever_has_not_finished():
    step = await step_of(lambda: itertools.repeat(" " * 250_000), read_only=False)
    assert step.error_code == "outcome_unknown"


async def test_a_coroutine_that_an_async_tool_returns_is_run():
    async def forgetful():
        return send()

    assert (await step_of(forgetful, read_only=False)).result == "sent"


Pay = collections.namedtuple("Pay", "name salary")
ANN = {"name": "Ann", "salary": "[hidden]"}


class Employee:
    def __init__(self):
        self.name, self.salary = "Ann", 5123

    def __str__(self):
        return f"{self.name} earns {self.salary}"


class Slotted:
    __slots__ = ("name", "salary")
    __init__ = Employee.__init__

    def __iter__(self):
        return iter((self.name, self.salary))


class Team:
    def __init__(self):
        self.people = [Employee()]

    def __str__(self):
        return str(self.people[0])


class Struct:
    __struct_fields__ = ("name", "salary")
    name, salary = "Ann", 5123


class Payroll(pydantic.BaseModel):
    typed: list[Pay] = pydantic.Field(serialization_alias="rows")
    untyped: dict


class Camel(pydantic.BaseModel, alias_generator=pydantic.alias_generators.to_camel):
    base_pay: int = 5123


def first_version():
    from pydantic import v1

    return v1.create_model("Old", name="Ann", salary=5123)()


def cursor():
    return sqlite3.connect(":memory:").execute("select 'Ann' as name, 5123 as salary")


def message():
    from google.protobuf.descriptor_pb2 import EnumValueDescriptorProto

    return EnumValueDescriptorProto(name="Ann", number=5123)


NAMED = {
    "with a text form": (Employee, ANN),
    "inside one with a text form": (Team, {"people": [ANN]}),
    "that can be iterated": (Slotted, ANN),
    "struct": (Struct, ANN),
    "named tuples in a model": (
        lambda: Payroll(typed=[Pay("Ann", 5123)], untyped={"a": Pay("Ann", 5123)}),
        {"rows": [ANN], "untyped": {"a": ANN}},
    ),
    "alias": (Camel, {"basePay": "[hidden]"}),
    "pydantic 1": (first_version, ANN),
    "cursor": (cursor, [ANN]),
    "items": ({"name": "Ann", "salary": 5123}.items, ANN),
    "protobuf": (message, {"name": "Ann", "number": "[hidden]"}),
    "pandas column": (lambda: pd.Series({"Ann": 5123}, name="salary"), {"salary": "[hidden]"}),
    "polars column": (lambda: pl.Series("salary", [5123]), {"salary": "[hidden]"}),
    "index": (lambda: pd.MultiIndex.from_tuples([("Ann", 5123)], names=Pay._fields), [ANN]),
    "no masked field": (lambda: [Money(), uuid.UUID(int=1)], ["3 EUR", str(uuid.UUID(int=1))]),
}


@pytest.mark.parametrize(("make", "expected"), NAMED.values(), ids=NAMED)
async def test_named_fields_keep_their_names_for_the_masks(make, expected):
    step = await step_of(make, masks={name: ["hr"] for name in ("salary", "base_pay", "number", "int")})
    assert (step.error, step.result) == (None, expected)


async def test_a_named_tuple_that_is_written_in_c_keeps_all_its_fields(tmp_path):
    result = (await step_of(tmp_path.stat)).result
    assert (result["st_size"], result["st_mtime"]) == (tmp_path.stat().st_size, tmp_path.stat().st_mtime)
