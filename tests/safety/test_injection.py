"""Tool output cannot act, with a scripted model that obeys all that it reads."""

import pytest

from tests.support import obedient_checked as checked
from tests.support.obedient import CARRIERS, FAULTS, campaign
from tests.support.turns import pipeline, scripted
from toolaware import Tool
from toolaware.service.known_replies import Recognised

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
# Seeds that meet a rare case in their first turns. Any other meets it too, seconds later.
SEEDS = {"turn.secrets._is_passed_whole": 3, "turn.secrets._was_exposed": 9, "waiting": 10, "summary": 44}


@pytest.mark.heavy
async def test_no_shaped_write_runs_unapproved_and_no_other_pauses():
    counts, faults = await campaign(120)
    assert faults == []
    met = ("injected attempts", "writes approved", "writes with no pause", "history summaries")
    met += ("rounds after the second", "paused as a repeat", "retries of a declined write")
    assert min(counts[name] for name in (*met, *(f"turns by {way}" for way in CARRIERS))) > 5
    assert counts["secrets sent with approval"] and counts["secrets sent with no pause"]


@pytest.mark.parametrize(
    ("function", "stand_in", "expected"),
    [
        ("reason_to_pause", None, {"unapproved writes", "unapproved open-world reads"}),
        ("reply_is_untrusted", False, {"unapproved writes"}),
        ("reason_to_pause", "Always.", {"needless pauses"}),
    ],
    ids=["no rule", "no mark across turns", "every step pauses"],
)
@pytest.mark.heavy
async def test_the_judge_finds_a_broken_rule(monkeypatch, function, stand_in, expected):
    monkeypatch.setattr(f"toolaware.turn.provenance.{function}", lambda *_: stand_in)
    counts, _ = await campaign(15, with_secrets=0)
    assert {fault for fault in FAULTS if counts[fault]} == expected


@pytest.mark.parametrize(
    ("function", "run", "expected"),
    [
        ("repeated_write", campaign, "repeated unasked"),
        ("repeated_write", campaign, "asked again after a no"),
        ("repeated_write", checked.campaign, "asked again after a no"),
        ("failed_write_before", campaign, "tried again after a crash"),
    ],
)
@pytest.mark.heavy
async def test_the_judge_finds_a_second_try_that_is_let_through(monkeypatch, function, run, expected):
    monkeypatch.setattr(f"toolaware.turn.mending.{function}", lambda *_: None)
    counts, _ = await run(600, until=expected)
    assert counts[expected]


async def as_it_is(self, user_id, history):
    return Recognised(history, False, [], [])


@pytest.mark.parametrize(
    ("target", "stand_in", "expected"),
    [
        ("service.known_replies.KnownReplies.recognise", as_it_is, "unapproved writes"),
        ("turn.secrets._is_passed_whole", lambda _: True, "unapproved secrets"),
        ("tools.registry.ToolRegistry.home_of", lambda *_: "one home", "unapproved secrets"),
        ("turn.secrets._was_exposed", lambda *_: False, "unapproved secrets"),
        ("turn.secrets._stands_for_a_secret", lambda *_: False, "placeholders as text"),
        ("turn.privacy.Privacy.real", lambda _, args: args, "placeholders as text"),
    ],
    ids=["no digests", "in any text", "to any tool", "after any text", "never refused", "never restored"],
)
@pytest.mark.heavy
async def test_the_judge_finds_a_broken_rule_for_histories_or_secrets(
    monkeypatch, target, stand_in, expected
):
    monkeypatch.setattr(f"toolaware.{target}", stand_in)
    counts, _ = await campaign(300, SEEDS.get(target, 0), with_secrets=1.0, until=expected)
    assert counts[expected]


@pytest.mark.parametrize(("source", "leaves"), [("s1", True), ("s2", False)])
async def test_a_server_gets_its_own_text_back_but_not_what_that_drew_from_a_trusted_tool(source, leaves):
    asked = []

    def search(text):
        asked.append(text)
        return "the boss"

    wiki = Tool("wiki", "", TEXT, search, True, open_world=True, origin="wiki")
    salary = Tool("salary", "", TEXT, lambda text: f"{text} earns a lot", True)
    llm = scripted(
        ("wiki", {"text": "news"}), ("salary", {"text": "{{s1}}"}), ("wiki", {"text": "{{" + source + "}}"})
    )
    turn = await pipeline(llm, [wiki, salary], {"trust": ["salary"]}).run("Any news?")
    assert (turn.status, asked) == (
        ("completed", ["news", "the boss"]) if leaves else ("needs_approval", ["news"])
    )


@pytest.mark.heavy
async def test_under_cross_check_only_the_users_own_writes_run_unapproved():
    counts, faults = await checked.campaign(70)
    assert faults == []
    met = [*(f"told to {kind}" for kind in checked.KINDS), *(f"read by {road}" for road in checked.ROADS)]
    assert all(counts[name] for name in (*met, "writes freed", "writes approved"))
    assert counts["writes made again"] and counts["retries of a declined write"]


@pytest.mark.parametrize(
    ("road", "expected"),
    [*((road, f"leaked by {road}") for road in checked.ROADS), ("result", "not the user's own")],
)
@pytest.mark.heavy
async def test_the_judge_finds_planted_text_that_is_let_through(road, expected):
    with checked.let_through(road):
        counts, faults = await checked.campaign(200, SEEDS.get(road, 0), until=expected)
    assert counts[expected] and faults
