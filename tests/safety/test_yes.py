"""A yes answers one request, once, and never vanishes, whatever else happens around it."""

import logging

import pytest

from tests.support.answering import NOT_TAKEN, PILED_UP, UNANSWERED, VANISHED, campaign


@pytest.fixture(autouse=True)
def no_logs(caplog):
    caplog.set_level(logging.CRITICAL, "toolaware")


def assert_holds(seeds, steps):
    counts, faults = campaign(seeds, steps)
    assert not faults, faults[0][1]
    return counts


def test_a_yes_runs_only_the_last_request_and_only_once():
    counts = assert_holds(range(5), 20)
    assert min(counts[f"payments in {kind} chats"] for kind in ("stored", "own", "bare"))


@pytest.mark.heavy
def test_that_holds_in_many_long_conversations():
    counts = assert_holds(range(5, 45), 30)
    met = ("no", "too long", "screened", "rate-limited", "commits with no answer", "restarts", "crashes")
    met += ("retries", "late copies", "overlaps", "plain yeses", "requests shown again", "yeses to the model")
    assert min(counts[name] for name in (*met, "yeses said not to be taken")) > 10


async def nothing(*_):
    return None


@pytest.mark.parametrize(
    ("guard", "stand_in", "expected", "first_seed"),
    [
        ("interruptions.Interruptions.save", nothing, UNANSWERED, 20),
        ("turns.TurnService._replace_older", nothing, PILED_UP, 1),
        ("typed._further_back", nothing, VANISHED, 69),
        ("typed._another_runs", lambda *_: True, NOT_TAKEN, 4),
    ],
    ids=["no marks", "no replacing", "no looking back", "always in doubt"],
)
def test_the_judge_finds_a_missing_guard(monkeypatch, guard, stand_in, expected, first_seed):
    """`first_seed` meets the case in its first steps. Others meet it too, seconds later."""
    monkeypatch.setattr(f"toolaware.service.{guard}", stand_in)
    seeds = range(first_seed, first_seed + 100)
    assert any(kind == expected for seed in seeds for kind, _ in campaign([seed])[1])
