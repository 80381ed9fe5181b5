"""Why a turn did not go well, from its audit."""

import pytest

from tests.support.turns import pipeline, scripted
from toolaware import ToolError, tool
from toolaware.errors import ModelError
from toolaware.guards import KeywordScreen, RateLimiter
from toolaware.integrations.viewer.causes import causes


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
