import pytest

from tests.support.chats import AGAIN, Chat, made
from tests.support.turns import assert_replays, codes, phases, pipeline, plan, scripted
from toolaware import ToolError
from toolaware.tools import OutcomeUnknown

TRUSTING = {"trust": ["*"]}


class Desk:
    """Each tool fails with `error` for the id "bad"."""

    def __init__(self, error=None):
        self.ran, self._error = [], error or ToolError("No such id.")
        self.tools = [self._tool(name) for name in ("look", "search", "book", "cancel")]

    def _tool(self, name):
        async def run(id):
            self.ran.append(f"{name} {id}")
            if id.startswith("bad"):
                raise self._error
            return {"id": id}

        return made(name, run, read_only=name in ("look", "search"), id="string")


def calls(*texts):
    return [(text.split()[0], {"id": text.split()[1]}) for text in texts]


@pytest.mark.parametrize(
    ("first", "code"),
    [
        ([calls("look bad")], "tool_error"),
        ([[("look", {"id": 5.5})]] * 2, "invalid_args"),
        ([calls("search a", "look {{s1.missing}}")], "dependency_failed"),
    ],
)
async def test_a_failed_read_gets_a_round_and_once_mended_leaves_no_note(chat_in_each_mode, first, code):
    chat = chat_in_each_mode(Desk().tools)
    turn = await chat.say("Look", *first, calls("look good"))
    assert (codes(turn)[-2:], len(chat.planners)) == ([code, None], len(first) + 2)
    assert (turn.status, turn.reply) == ("completed", "Done.")


async def test_a_read_that_another_tool_got_round_leaves_no_note(chat_in_each_mode):
    turn = await chat_in_each_mode(Desk().tools).say("Look", calls("look bad"), calls("search good"))
    assert turn.status == "completed"


@pytest.mark.parametrize(
    "rounds",
    [
        [calls("look bad")],
        [calls("look bad"), calls("look bad")],
        [calls("look bad"), calls("look bad2"), []],
        [calls("look bad", "look bad2"), calls("look good")],
        [calls("book bad"), calls("search good")],
        [calls("look bad"), calls("book good")],
        [calls("look bad", "look good"), calls("look good")],
        [calls("book bad", "cancel old"), calls("book good")],
    ],
    ids=str,
)
async def test_an_unmended_failure_is_never_hidden(chat_in_each_mode, rounds):
    turn = await chat_in_each_mode(Desk().tools, gate=TRUSTING).say("Go", *rounds)
    assert turn.status == "degraded" and turn.error.code in ("tool_error", "dependency_failed")
    assert turn.reply.startswith("Done.\n\nNote:")


async def test_nor_is_it_hidden_by_a_model_that_fails_in_the_next_round(chat_in_each_mode):
    turn = await chat_in_each_mode(Desk().tools).say("Go", calls("look bad"), RuntimeError("down"))
    assert (turn.status, turn.error.code, codes(turn)) == ("degraded", "selector_failed", ["tool_error"])
    assert turn.reply.startswith("Done.\n\nNote:") and "`look`" in turn.reply


async def test_to_repeat_a_write_that_worked_asks_and_mends_nothing(chat_in_each_mode):
    desk = Desk()
    chat = chat_in_each_mode(desk.tools, gate=TRUSTING)
    turn = await chat.say("Go", calls("book good", "book bad"), calls("book good"))
    assert (turn.status, desk.ran) == ("needs_approval", ["book good", "book bad"])
    turn = await chat.approve(turn)
    assert (turn.status, turn.error.code, desk.ran[2:]) == ("degraded", "tool_error", ["book good"])
    assert turn.reply.startswith("Done.\n\nNote:")


async def test_a_failed_write_stops_the_next_and_both_can_be_planned_again(chat_in_each_mode):
    desk = Desk()
    chat = chat_in_each_mode(desk.tools, gate=TRUSTING)
    turn = await chat.say("Rebook", calls("book bad", "cancel old"), calls("book new", "cancel old"))
    assert (turn.status, turn.reply, desk.ran) == (
        "completed",
        "Done.",
        ["book bad", "book new", "cancel old"],
    )
    await assert_replays(chat.pipeline, turn)


async def test_other_writes_pause_until_a_failed_one_is_mended(chat_in_each_mode):
    desk = Desk()
    turn = await chat_in_each_mode(desk.tools, gate=TRUSTING).say(
        "Rebook", calls("book bad"), calls("cancel old")
    )
    assert (turn.status, desk.ran) == ("needs_approval", ["book bad"])


@pytest.mark.parametrize("error", [OutcomeUnknown("No answer."), RuntimeError("boom")], ids=repr)
@pytest.mark.parametrize("asks", [False, True])
async def test_a_write_that_may_have_happened_is_never_tried_again(chat_in_each_mode, error, asks):
    desk = Desk(error)
    chat = chat_in_each_mode(desk.tools, gate=TRUSTING)
    turn = await chat.say("Book", calls("book bad") + [AGAIN] * asks, calls("book new"))
    assert (turn.status, desk.ran) == ("degraded", ["book bad"])


async def test_after_a_denied_write_another_of_its_tool_asks(chat_in_each_mode):
    desk = Desk()
    gate = {**TRUSTING, "check": lambda *given: "theirs" not in str(given)}
    turn = await chat_in_each_mode(desk.tools, gate=gate).say(
        "Go", calls("book theirs", "look bad"), calls("book other")
    )
    assert (turn.status, desk.ran) == ("needs_approval", ["look bad"])
    assert [step.reason for step in turn.pending] == ["It was planned after book did not succeed."]


@pytest.mark.parametrize(
    ("again", "status", "code"),
    [("book a", "degraded", "declined"), ("book b", "needs_approval", "awaiting_approval")],
)
async def test_a_declined_write_is_refused_again_and_another_asks(chat_in_each_mode, again, status, code):
    desk = Desk()
    chat = chat_in_each_mode(desk.tools, gate={"confirm": ["book", "cancel"]})
    turn = await chat.say("Go", calls("book a", "cancel bad"), calls(again))
    turn = await chat.approve(turn, "s2")
    assert (turn.status, codes(turn)[-1], desk.ran) == (status, code, ["cancel bad"])


async def test_the_second_write_runs_when_only_the_first_is_declined(any_chat):
    desk = Desk()
    chat = any_chat(desk.tools, gate={"confirm": ["book"]})
    turn = await chat.approve(await chat.say("Book both", calls("book a", "book b")), "s2")
    assert (codes(turn), desk.ran) == (["declined", None], ["book b"])


async def test_a_batch_of_writes_that_the_limit_would_split_does_not_start(chat_in_each_mode):
    desk = Desk()
    chat = chat_in_each_mode(desk.tools, gate=TRUSTING, max_steps=4)
    turn = await chat.say(
        "Go", [*calls("book a", "book b"), AGAIN], *[calls("cancel a", "cancel b", "cancel c")] * 2
    )
    assert (desk.ran, turn.error.code) == (["book a", "book b"], "step_limit")
    assert "Already done: `book` (2×)" in turn.reply and "`cancel` (3×) did not run" in turn.reply


async def test_at_the_last_round_the_reply_says_what_was_done(chat_in_each_mode):
    chat = chat_in_each_mode(Desk().tools, gate=TRUSTING, max_rounds=2)
    turn = await chat.say("Go", [*calls("book a"), AGAIN], [*calls("book b"), AGAIN])
    assert turn.error.code == "round_limit" and "Already done: `book` (2×)" in turn.reply


@pytest.mark.parametrize("mode", ["fast", "full"])
async def test_a_scripted_model_recovers_only_with_a_script_for_it(mode):
    for script, status in ((None, "degraded"), ([plan(*calls("look good"))], "completed")):
        llm = scripted(*calls("look bad"), recovery=script)
        turn = await pipeline(llm, Desk().tools, mode=mode).run("Look")
        assert (turn.status, "recovery" in phases(llm), turn.reply[:5]) == (status, bool(script), "Done.")


@pytest.mark.parametrize("replan", [True, False])
async def test_an_own_selector_recovers_if_it_asks_for_a_round(replan):
    class Selector:
        async def select_tools(self, turn, context, decision):
            if any(item.correctable for item in turn.rounds):
                return plan(*calls("look good"))
            return plan(*calls("look bad"), replan=replan)

    turn = await Chat(Desk().tools, selector=Selector()).say("Look")
    assert turn.status == ("completed" if replan else "degraded")
