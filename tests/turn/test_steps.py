from functools import reduce

import pytest

from tests.support.turns import pipeline, scripted
from toolaware import Tool, User


@pytest.mark.parametrize(
    "value",
    ["x" * 1_100_000, reduce(lambda inner, _: [inner], range(40), 1), b"raw"],
    ids=["long", "deep", "bytes"],
)
async def test_an_edit_that_would_be_cut_is_refused(value):
    written = []
    save = Tool("save", handler=lambda value: written.append(value))
    chat = pipeline(scripted(("save", {"value": 1})), [save], {"confirm": ["save"]})
    paused = await chat.run("Save it", user="ada")
    turn = await chat.resume(paused.correlation_id, user="ada", approve=["s1"], edit={"s1": {"value": value}})
    assert (turn.status, turn.error.code, written) == ("needs_approval", "invalid_edit", [])


@pytest.mark.parametrize(("locale", "limit"), [("en", "100,000"), ("de", "100.000")])
async def test_a_limit_is_written_as_the_users_language_writes_numbers(locale, limit):
    assert limit in (await pipeline(scripted()).run("x" * 100_001, user=User("ada", locale=locale))).reply


async def test_an_erased_request_is_not_listed_as_expired():
    chat = pipeline(scripted(("save", {})), [Tool("save", handler=print)], {"confirm": ["save"]})
    await chat.run("Save it", user="ada")
    assert len(await chat.approvals("ada")) == 1
    await chat.conversations.erase("ada")
    assert await chat.approvals("ada") == []
