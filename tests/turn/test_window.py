"""What no longer fits the budget is shortened in rare, large steps, and nothing is dropped unread."""

import re
from random import Random

import pytest

from tests.support.looping import Looping, of_kind, starts_with
from tests.support.turns import pipeline, scripted
from toolaware import tool
from toolaware.turn import window
from toolaware.turn.budget import result_text


@tool(read_only=True)
def page(chars: int, name: str = "") -> str:
    return f"{'lorem ' * (chars // 12)}MIDDLE{name} {'ipsum ' * (chars // 12)}"


@pytest.mark.parametrize("seed", range(3))
async def test_results_shrink_seldom_and_every_request_fits(seed):
    sizes = [Random(seed * 100 + n).choice([100, 1_000, 3_000]) for n in range(30)]
    llm = Looping(*(answer for size in sizes for answer in (("page", {"chars": size}), "Read.")))
    app = pipeline(llm, [page], context_tokens=10_000)
    for _ in sizes:
        assert (await app.run("Next", user="ada", conversation_id="c")).status == "completed"
    assert max(len(call.text) for call in llm.calls) < 40_000
    assert (
        1
        <= sum(not starts_with(now, before) for before, now in zip(llm.calls, llm.calls[1:], strict=False))
        <= 4
    )


async def test_a_huge_result_leaves_a_small_one_whole_and_keeps_its_name_in_later_turns():
    llm = Looping(("page", {"chars": 1_000, "name": "1"}), ("page", {"chars": 500_000, "name": "2"}), "Read.")
    app = pipeline(llm, [page])
    await app.run("Read", user="ada", conversation_id="c")
    small, huge = of_kind(llm.calls[-1], "result")
    assert "MIDDLE1" in small.text and "MIDDLE2" not in huge.text
    [step] = re.findall(r'read_result, step "(.*?)"', huge.text)
    llm.answers += [("toolaware.read_result", {"step": step, "find": "MIDDLE"}), "Found."]
    await app.run("What is in the middle?", user="ada", conversation_id="c")
    assert starts_with(llm.calls[-2], llm.calls[-3]) and starts_with(llm.calls[-1], llm.calls[-2])
    assert "MIDDLE2" in of_kind(llm.calls[-1], "result")[-1].text


def notes(call):
    return " ".join(dict.fromkeys(re.findall(r"FACT\d+", call.text))) or "Nothing."


@pytest.mark.parametrize("mode", ["fast", "full"])
@pytest.mark.parametrize("words", [[40] * 100, [9_000, 10, 10, 10]], ids=["many", "one long"])
async def test_every_word_is_read_before_it_is_left_out(mode, words):
    history = []
    for n, count in enumerate(words):
        history += [("user", f"FACT{n}0 {'word ' * count} FACT{n}1"), ("assistant", "word " * 40)]
    llm = scripted(broker=notes)
    turn = await pipeline(llm, mode=mode, context_tokens=6_000).run("Which?", history=history)
    assert turn.status == "completed" and max(len(call.text) for call in llm.calls) < 24_000
    assert set(re.findall(r"FACT\d+", llm.calls[-1].text)) == {
        f"FACT{n}{end}" for n in range(len(words)) for end in "01"
    }


async def test_very_many_short_messages_are_summarised_before_the_oldest_go_unread():
    history = [("user", "FACT1"), ("assistant", "ok"), *[("user", "a"), ("assistant", "b")] * 800]
    turn = await pipeline(scripted(broker=notes), mode="full").run("Which?", history=history)
    assert turn.context.conversation_summary.startswith("Earlier in this conversation: FACT1\n")


async def test_a_summary_is_made_of_the_calls_too():
    llm = Looping(("page", {"chars": 12, "name": "7"}), "word " * 3_000, "word " * 3_000, "Bye.")
    app = pipeline(llm, [page], context_tokens=8_000)
    for text in ("Read", "Go on", "Thanks"):
        await app.run(text, user="ada", conversation_id="c")
    results = [item for call in llm.calls if call.phase == "broker" for item in of_kind(call, "result")]
    assert [item.text for item in results] == ['"lorem MIDDLE7 ipsum "']


async def test_a_turn_writes_each_result_out_once_however_many_requests_show_it(monkeypatch):
    llm = Looping(
        ("page", {"chars": 100}), "Read.", *(("page", {"chars": n}) for n in (200, 300, 400)), "Read."
    )
    app = pipeline(llm, [page])
    await app.run("Read", user="ada", conversation_id="c")
    written = []
    monkeypatch.setattr(window, "result_text", lambda result: written.append(result) or result_text(result))
    await app.run("Read on", user="ada", conversation_id="c")
    assert [result.args["chars"] for result in written] == [100, 200, 300, 400]
    assert len(of_kind(llm.calls[-1], "result")) == 4
