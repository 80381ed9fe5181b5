import collections
import dataclasses
import decimal
import itertools
import json
from datetime import date

import pytest
from pydantic import BaseModel, Field

from tests.support.turns import audit_text, pipeline, scripted
from toolaware import Tool, TurnResult
from toolaware._support.json_values import share
from toolaware.tools.masks import mask


@dataclasses.dataclass
class Node:
    next: object = None


class Account(BaseModel):
    name: str
    internal: str = Field("x", exclude=True)


def cycle():
    node = Node()
    node.next = node
    return node


def nested(depth):
    value = "core"
    for _ in range(depth):
        value = [value]
    return value


async def returned(make, is_async=False, read_only=False, **keywords):
    async def handler():
        return make()

    chat = pipeline(
        scripted(("t", {})),
        [Tool("t", handler=handler if is_async else lambda: make(), read_only=read_only)],
        **keywords,
    )
    turn = await chat.run("Go")
    assert turn.status == "completed"
    assert TurnResult.model_validate_json(turn.model_dump_json()) == turn
    json.dumps([turn.public(), await audit_text(chat, turn)], allow_nan=False, ensure_ascii=False).encode()
    return turn.trace.steps[0].result


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: b"\xff\0", "[2 bytes of binary data]"),
        (lambda: [float("nan"), float("-inf")], ["nan", "-inf"]),
        (lambda: {"a\ud800": "\udc00\0"}, {"a\ufffd": "\ufffd\0"}),
        (lambda: {date(2027, 1, 4): decimal.Decimal("1.10"), 2: {3}}, {"2027-01-04": "1.10", "2": [3]}),
        (cycle, {"next": "[cut: a cycle]"}),
        (lambda: [shared := [1], shared], [[1], [1]]),
        (lambda: Account(name="ada"), {"name": "ada"}),
        (lambda: collections.namedtuple("Row", "id")(1), {"id": 1}),
        (lambda: (n for n in range(2)), [0, 1]),
        (lambda: 10**5000, "[cut: a number too long to show]"),
    ],
)
async def test_any_result_becomes_valid_json(make, expected, is_async):
    assert await returned(make, is_async) == expected


async def test_an_odd_result_is_stored_in_a_database(tmp_path):
    assert await returned(lambda: ["\0\ud800", float("nan")], store=f"sqlite:///{tmp_path}/t.db") == [
        "\0\ufffd",
        "nan",
    ]


@pytest.mark.parametrize(
    "make", [lambda: nested(5000), lambda: "word " * 1_000_000, lambda: itertools.repeat("x" * 99)]
)
async def test_a_result_past_a_limit_is_cut_with_the_cut_stated(make):
    text = json.dumps(await returned(make, read_only=True))
    assert "[cut: " in text
    assert len(text) < 1_010_000


def test_a_dotted_mask_hides_the_field_under_its_parent_only():
    value = {"id": 1, "patient": [{"id": 2}]}
    assert mask(value, {"patient.id": ["doctor"]}, []) == {"id": 1, "patient": [{"id": "[hidden]"}]}


def test_what_short_texts_leave_goes_to_long_ones():
    short, long = share(["a" * 10, "b" * 1000], 110)
    assert (short, long) == ("a" * 10, "b" * 100 + " [cut: 100 of 1,000 characters shown]")
