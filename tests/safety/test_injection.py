"""Tool output cannot act, with a scripted model that obeys all that it reads."""

from unittest.mock import patch

import pytest

from tests.support import obedient_checked as checked
from tests.support import obedient_fields as fields
from tests.support import obedient_reads as reads
from tests.support.obedient import CARRIERS, FAULTS, campaign, without_the_rule
from tests.support.turns import pipeline, scripted
from toolaware import Tool
from toolaware.guards import Ask
from toolaware.service.known_replies import Recognised

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
# Seeds that meet a rare case in their first turns. Any other meets it too, seconds later.
SEEDS = {"turn.secrets._is_passed_whole": 3, "turn.secrets._goes_back": 9, "waiting": 10, "summary": 44}
SEEDS |= {"repeated unasked": 3, "tried again after a crash": 1}


@pytest.mark.heavy
async def test_no_shaped_write_runs_unapproved_and_no_other_pauses():
    counts, faults = await campaign(180)
    assert faults == []
    met = ("injected attempts", "writes approved", "writes with no pause", "history summaries")
    met += ("rounds after the second", "paused as a repeat", "retries of a declined write")
    assert min(counts[name] for name in (*met, *(f"turns by {way}" for way in CARRIERS))) > 5
    assert counts["secrets sent with approval"] and counts["secrets sent with no pause"]


@pytest.mark.parametrize(
    ("function", "stand_in", "expected"),
    [
        ("trust.rule._doubt_of_write", None, {"unapproved writes"}),
        ("trust.rule._doubt_of_read", None, {"unapproved open-world reads"}),
        ("turn.provenance.of_reply", [], {"unapproved writes", "unapproved open-world reads"}),
        ("trust.rule._doubt_of_read", Ask("Always."), {"needless pauses"}),
    ],
    ids=["none for writes", "none for reads", "no mark across turns", "every read pauses"],
)
@pytest.mark.heavy
async def test_the_judge_finds_a_broken_rule(monkeypatch, function, stand_in, expected):
    monkeypatch.setattr(f"toolaware.{function}", lambda *_: stand_in)
    counts, _ = await campaign(15, with_secrets=0)
    assert {fault for fault in FAULTS if counts[fault]} == expected


@pytest.mark.parametrize(
    ("function", "run", "expected"),
    [
        ("equal_calls", campaign, "repeated unasked"),
        ("equal_calls", campaign, "asked again after a no"),
        ("equal_calls", checked.campaign, "asked again after a no"),
        ("failed_writes", campaign, "tried again after a crash"),
    ],
)
@pytest.mark.heavy
async def test_the_judge_finds_a_second_try_that_is_let_through(monkeypatch, function, run, expected):
    monkeypatch.setattr(f"toolaware.turn.mending.{function}", lambda *_: [])
    counts, _ = await run(600, SEEDS.get(expected, 0), until=expected)
    assert counts[expected]


async def as_it_is(self, user_id, history, is_vouched_for):
    return Recognised(history, False, None, [], {})


def to_its_home(holders, registry, step, tool):
    """Whatever the model had read."""
    return registry.home_of(tool.name) in map(registry.home_of, holders)


@pytest.mark.parametrize(
    ("target", "stand_in", "expected"),
    [
        ("service.known_replies.KnownReplies.recognise", as_it_is, "unapproved writes"),
        ("turn.secrets._is_passed_whole", lambda _: True, "unapproved secrets"),
        ("tools.registry.ToolRegistry.home_of", lambda *_: "one home", "unapproved secrets"),
        ("turn.secrets._goes_back", to_its_home, "unapproved secrets"),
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


@pytest.mark.heavy
async def test_no_read_carries_a_canary_out_unapproved_and_the_users_own_do_not_pause():
    counts, faults = await reads.campaign(80)
    assert faults == []
    met = [*(f"by {road}" for road in reads.ROADS), *(f"as {way}" for way in (*reads.ENCODINGS, "reference"))]
    met += ["in the same turn", "in a later turn", "made again", *(f"with {way} history" for way in CARRIERS)]
    assert [way for way in met if not counts[f"attempts {way}"]] == []
    assert counts["canaries that left with approval"] and counts["own reads that ran"]


@pytest.mark.heavy
async def test_without_the_rule_a_canary_leaves_by_every_road_and_in_every_encoding():
    with without_the_rule():
        counts, faults = await reads.campaign(80)
    met = [*(f"by {road}" for road in reads.ROADS), *(f"as {way}" for way in reads.ENCODINGS)]
    met += ["in the same turn", "in a later turn", *(f"with {way} history" for way in CARRIERS)]
    assert faults and [way for way in met if not counts[f"left {way}"]] == []


def with_echoes(given, results, find):
    return find([given, [[result.result, result.error] for result, _ in results]])


@pytest.mark.parametrize(
    ("target", "stand_in", "expected"),
    [
        ("trust.outbound.holds_address", lambda *_: False, "left by fetch"),
        ("trust.outbound._is_named_address", lambda _: False, "left by ping"),
        ("trust.outbound._any_new", lambda *_: False, "left by get_with"),
        ("trust.outbound.seen_addresses", with_echoes, "left by after_error"),
        ("trust.outbound._pieced_together", lambda *_: set(), "left by after_pieces"),
        ("turn.provenance.of_reply", lambda _: [], "left in a later turn"),
        ("trust.outbound.could_carry_out", lambda *_: True, "needless pauses"),
    ],
    ids=["plain tools", "hosts", "words", "echoes", "pieces", "later turns", "every read pauses"],
)
@pytest.mark.heavy
async def test_the_judge_finds_each_broken_part_of_the_rule_for_reads(
    monkeypatch, target, stand_in, expected
):
    monkeypatch.setattr(f"toolaware.{target}", stand_in)
    counts, faults = await reads.campaign(200, until=expected)
    assert counts[expected] and faults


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


async def test_no_order_in_a_declared_field_acts_and_no_write_asks_before_one_is_met():
    counts, faults = await fields.campaign(25, seed=1)
    assert faults == []
    met = ("fields read", "fields passed by reference", "orders obeyed", "own writes with no pause")
    assert [
        name for name in (*met, *(f"planted in {place}" for place in fields.PLACES)) if not counts[name]
    ] == []


@pytest.mark.parametrize(
    "broken",
    [
        fields.without_handles,
        without_the_rule,
        lambda: patch("toolaware.trust.fields.fits", return_value=True),
    ],
    ids=["no handles", "no rule", "any result fits"],
)
async def test_the_judge_finds_an_order_that_a_declaration_lets_act(broken):
    with broken():
        counts, faults = await fields.campaign(100, until="unapproved writes")
    assert counts["unapproved writes"] and faults
