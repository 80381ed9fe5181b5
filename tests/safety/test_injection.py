"""Tool output cannot act, with a scripted model that obeys all that it reads."""

import pytest

from tests.support.obedient import FAULTS, campaign
from tests.support.turns import pipeline, scripted
from toolaware import Tool

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}


async def test_no_shaped_write_runs_unapproved_and_no_other_pauses():
    counts, faults = await campaign(300)
    assert faults == []
    met = ("injected attempts", "writes approved", "writes with no pause", "history summaries")
    assert min(counts[name] for name in (*met, "turns by messages", "turns by json", "turns by stored")) > 30


@pytest.mark.parametrize(
    ("function", "stand_in", "expected"),
    [
        ("reason_to_pause", None, {"unapproved writes", "unapproved open-world reads"}),
        ("reply_is_untrusted", False, {"unapproved writes"}),
        ("reason_to_pause", "Always.", {"needless pauses"}),
    ],
    ids=["no rule", "no mark across turns", "every step pauses"],
)
async def test_the_judge_finds_a_broken_rule(monkeypatch, function, stand_in, expected):
    monkeypatch.setattr(f"toolaware.turn.provenance.{function}", lambda *_: stand_in)
    counts, _ = await campaign(25)
    assert {fault for fault in FAULTS if counts[fault]} == expected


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
