"""Why a turn did not go well, from its audit."""

import pytest

from tests.support.looping import Looping
from tests.support.turns import assert_replays, pipeline, scripted
from toolaware import Tool, ToolError, tool
from toolaware.errors import ModelError
from toolaware.guards import Ask, KeywordScreen, RateLimiter
from toolaware.integrations.viewer.causes import asked, causes, earlier_turns


@tool(read_only=True)
def look(name: str) -> str:
    """Look somebody up."""
    if name == "nobody":
        raise ToolError("There is no such person.")
    return {"ada": "found"}[name]


def looking(name, **scripts):
    return scripted(("look", {"name": name}), **scripts)


def broken(*given):
    raise OSError("the rules are missing")


@pytest.mark.parametrize(
    ("llm", "keywords", "code", "reason"),
    [
        (looking("bob"), {}, "tool_error", "KeyError: 'bob'"),
        (looking("nobody"), {}, "tool_error", "There is no such person."),
        (looking(["ada"]), {}, "invalid_args", "string"),
        (scripted(("find", {})), {}, "denied", "no such tool"),
        (
            looking("ada"),
            {"gate": {"check": lambda *given: False}},
            "denied",
            'refused the arguments {"name": "ada"}',
        ),
        (looking("ada"), {"gate": {"check": broken}}, "denied", "raised OSError: the rules are missing"),
        (looking("bob", composer=ModelError("no credit")), {}, "model_error", "no credit"),
        (looking("ada"), {"screens": [KeywordScreen(["hi"], reply="No.", code="rude")]}, "rude", "blocked"),
        (looking("ada"), {"screens": [broken]}, "screen_failed", "the rules are missing"),
    ],
)
async def test_the_first_cause_is_the_real_one(llm, keywords, code, reason):
    turns = pipeline(llm, [look], **keywords)
    first = causes(await turns.audit((await turns.run("Hi")).correlation_id))[0]
    assert (first.code, reason in first.reason) == (code, True), first


async def test_a_refusal_that_no_step_explains_has_the_turns_own_words():
    turns = pipeline(scripted(), rate_limiter=RateLimiter(turns="1/hour"))
    turn = [await turns.run("Hi", user="ada") for _ in range(2)][-1]
    assert causes(await turns.audit(turn.correlation_id)) == [("turn", "rate_limited", turn.error.message)]


@pytest.mark.parametrize(
    ("llm", "gate"),
    [(looking("ada"), {}), (looking("ada"), {"confirm": ["look"]}), (scripted(("look", {})), {})],
)
async def test_a_turn_that_completes_waits_or_asks_has_none(llm, gate):
    turns = pipeline(llm, [look], gate)
    assert causes(await turns.audit((await turns.run("Hi", user="ada")).correlation_id)) == []


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("find", "The model named it, but no such tool is enabled."),
        ("look", "Not permitted: nothing grants it."),
    ],
)
async def test_an_unknown_tool_is_not_taken_for_a_missing_grant(name, reason):
    turns = pipeline(scripted((name, {"name": "ada"})), [look, SEND], {"allow": ["send"]})
    turn = await turns.run("Hi")
    assert causes(await turns.audit(turn.correlation_id))[0].reason == reason
    await assert_replays(turns, turn)


SEND = Tool("send", handler=lambda to: None)
ORDER, MAIL = ("order", {}), ("send", {"to": "ada"})
READ = ("toolaware.read_result", {"step": "t1.s1.note"})


def order(fails=False):
    if fails:
        raise ToolError("It is gone.")
    return {"id": "o1", "note": "Hi"}


def shop(declared, *script, **gate):
    return pipeline(
        Looping(*script), [Tool("order", handler=order, read_only=True, untrusted=declared), SEND], gate
    )


@pytest.mark.parametrize(
    ("declared", "script", "arguments", "advice"),
    [
        (None, [ORDER, MAIL], [], "order declares no fields"),
        (["gift"], [ORDER, MAIL], [], "not as order declares"),
        (["note"], [("order", {"fails": True}), MAIL], [], "order failed"),
        (["note"], [ORDER, READ, MAIL], [], "The model read a field that outsiders write (note)"),
        (["note"], [ORDER, ("send", {"to": "{{s1.note}}"})], ["to"], "The reference reaches a field"),
        (None, [ORDER, ("send", {"to": "{{s1.id}}"})], ["to"], "untrusted_args={'send': ['to']}"),
    ],
)
async def test_a_request_has_its_source_once_with_what_could_be_declared(declared, script, arguments, advice):
    turns = shop(declared, *script)
    [ask] = asked(await turns.audit((await turns.run("Hi")).correlation_id), [])
    [source] = ask["sources"]
    assert (ask["step_id"], source["name"], source["arguments"]) == ("s2", "s1 order", arguments)
    assert advice in source["advice"]


async def test_an_earlier_turn_is_linked_only_if_it_can_be_read():
    turns = shop(None, ORDER, "Found.", MAIL)
    first, second = [(await turns.run("Hi", conversation_id="c")).correlation_id for _ in range(2)]
    events = await turns.audit(second)
    assert earlier_turns(events) == [first]
    [known], [gone] = (asked(events, earlier)[0]["sources"] for earlier in (await turns.audit(first), []))
    assert (known["turn"], "declares no fields" in known["advice"]) == (first, True)
    assert (gone["turn"], gone["is_earlier"]) == (None, True)


async def test_a_request_to_a_second_person_names_the_role():
    turns = shop([], MAIL, check=lambda *call: Ask("Over 200.", by="supervisor"))
    [ask] = asked(await turns.audit((await turns.run("Hi", user="ada")).correlation_id), [])
    assert (ask["by"], ask["reason"], ask["sources"]) == ("supervisor", "Over 200.", [])
