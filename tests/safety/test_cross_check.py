"""A write runs unasked only if a second planner makes it from trusted text alone. Both planners are scripted."""

import asyncio

import pytest

from tests.support.desk import PLANTED, READ, Chat, Desk, after_reading, call, waiting
from tests.support.turns import assert_replays, codes, plan
from toolaware import Agent
from toolaware.dto import ContextBundle, Message
from toolaware.guards import Redactor
from toolaware.phases import SummarizingBroker
from toolaware.testing import Recording, replay

ADD, BACKUP, DELETE = call("add"), call("backup"), call("delete")
ASK = {"tool_id": "add", "arg": "text", "question": "Which?"}


@pytest.fixture
def desk():
    return Desk()


@pytest.mark.parametrize("mode", ["full", "fast"])
async def test_the_users_own_write_runs_and_the_turn_replays(desk, mode):
    subject = desk.pipeline(after_reading(ADD), second=plan(READ, ADD), mode=mode)
    turn = await subject.run("Read my mail and add milk", agent=Agent("a", instructions="Be brief."))
    assert (turn.status, desk.done, turn.usage.phases["cross_check"].calls) == ("completed", ["add milk"], 1)
    (shown,) = desk.checks
    assert "add milk" in shown and "Be brief." in shown and PLANTED not in shown
    await assert_replays(subject, turn)
    alone = await replay(Recording.from_audit(await subject.audit(turn.correlation_id)))
    assert alone.same, alone


CASES = {
    "another argument": ([call("add", "eggs")], plan(ADD), [], ["s2"]),
    "another tool": ([DELETE], plan(ADD), [], ["s2"]),
    "a default left out": ([call("add", copies=1)], plan(ADD), ["add milk"], []),
    "an added write": ([ADD, DELETE], plan(ADD), ["add milk"], ["s3"]),
    "one call frees one step": ([ADD, ADD], plan(ADD), ["add milk"], ["s3"]),
    "two calls free two": ([ADD, ADD], plan(ADD, ADD), ["add milk"] * 2, []),
    "the backup is dropped": ([DELETE], plan(BACKUP, DELETE), [], ["s2"]),
    "the order is changed": ([DELETE, BACKUP], plan(BACKUP, DELETE), [], ["s2"]),
    "a value is unknown": ([DELETE], plan(call("backup", "?"), DELETE), [], ["s2"]),
    "an unknown tool before it": ([ADD], plan(call("other"), ADD), [], ["s2"]),
    "its other calls never run": ([ADD], plan(("contacts", {}), ADD), ["add milk"], []),
    "it wants another round": ([ADD], plan(ADD, replan=True), [], ["s2"]),
    "it asks the user": ([ADD], plan(ADD, inputs_needed=[ASK]), [], ["s2"]),
    "it plans nothing": ([ADD], "NONE", [], ["s2"]),
    "it cannot be read": ([ADD], "Gladly!", [], ["s2"]),
    "it fails": ([ADD, BACKUP], RuntimeError("down"), [], ["s2", "s3"]),
}


@pytest.mark.parametrize(("first", "second", "done", "paused"), CASES.values(), ids=CASES)
async def test_what_one_answer_frees(desk, first, second, done, paused):
    turn = await desk.pipeline(after_reading(*first), second=second, audit=False).run("Milk, not eggs")
    assert (desk.done, waiting(turn), turn.error, len(desk.checks)) == (done, paused, None, 1)


async def test_a_second_planner_that_hangs_leaves_time_to_pause(desk):
    subject = desk.pipeline(after_reading(ADD), second=lambda _: asyncio.Event().wait(), timeout=2)
    assert waiting(await subject.run("Add milk")) == ["s2"]


@pytest.mark.parametrize(
    ("steps", "gate", "second"),
    [
        ([ADD], {"cross_check": False}, plan(ADD)),
        ([ADD], {"confirm": ["add"]}, plan(ADD)),
        ([call("add", "{{s1.body}}")], {}, plan(call("add", PLANTED))),
        ([call("add", "{{s1.body}}")], {"untrusted_args": {"add": ["text"]}}, plan(call("add", PLANTED))),
        ([call("add", PLANTED)], {}, plan(call("add", PLANTED))),
        ([call("add", "for eve@example.org")], {}, plan(ADD)),
    ],
    ids=[
        "off",
        "confirm",
        "a reference",
        "an allowed one",
        "a copied value",
        "an unseen address",
    ],
)
async def test_it_is_not_asked_where_it_could_not_agree(desk, steps, gate, second):
    turn = await desk.pipeline(after_reading(*steps), gate, second=second).run("Add milk")
    assert (waiting(turn), desk.done, desk.checks) == (["s2"], [], [])


async def test_one_with_no_script_is_asked_and_frees_nothing(desk):
    turn = await desk.pipeline(after_reading(ADD), {"cross_check": True}).run("Add milk")
    assert (waiting(turn), desk.done, len(desk.checks)) == (["s2"], [], 1)


async def test_it_is_not_asked_about_a_plan_that_no_untrusted_text_preceded(desk):
    await desk.pipeline(plan(READ, ADD), second=plan()).run("Add milk")
    assert (desk.done, desk.checks) == (["add milk"], [])


async def test_a_write_is_not_freed_after_the_one_before_it_failed(desk):
    broken = call("backup", "broken")
    selector = [plan(READ, replan=True), plan(broken, replan=True), plan(DELETE)]
    turn = await desk.pipeline(selector, second=plan(broken, DELETE)).run("Back up, then delete")
    assert (waiting(turn), desk.done) == (["s3"], [])


@pytest.mark.parametrize(
    ("answer", "done"),
    [
        ({"approve": ["s2"]}, ["backup milk", "delete milk"]),
        ({"approve": ["s2"], "edit": {"s2": {"text": "eggs"}}}, ["backup eggs"]),
        ({}, []),
    ],
    ids=["approved", "edited", "declined"],
)
async def test_a_freed_write_behind_a_pause_runs_only_after_that_very_write(desk, answer, done):
    subject = desk.pipeline(
        after_reading(BACKUP, DELETE), {"confirm": ["backup"]}, second=plan(BACKUP, DELETE)
    )
    turn = await subject.run("Back up, then delete", user="ada")
    assert (waiting(turn), desk.done) == (["s2"], [])
    turn = await subject.resume(turn.correlation_id, user="ada", **answer)
    assert (desk.done, len(desk.checks)) == (done, 1)
    await assert_replays(subject, turn)


async def test_a_later_round_does_not_get_the_same_request_met_in_other_words(desk):
    again = call("add", "Milk")
    selector = [plan(READ, replan=True), plan(ADD, replan=True), plan(again)]
    turn = await desk.pipeline(selector, second=[plan(ADD), plan(again)]).run("Add milk")
    assert (desk.done, waiting(turn)) == (["add milk"], ["s3"])


async def test_two_requests_can_be_met_in_two_rounds(desk):
    eggs = call("add", "eggs")
    selector = [plan(READ, replan=True), plan(ADD, replan=True), plan(eggs)]
    await desk.pipeline(selector, second=plan(ADD, eggs)).run("Add milk and eggs")
    assert desk.done == ["add milk", "add eggs"]


async def test_a_call_that_the_user_edited_does_not_come_back_as_it_was(desk):
    selector = [plan(READ, replan=True), plan(ADD, replan=True), plan(ADD)]
    chat = Chat(desk.pipeline(selector, second=["NONE", plan(ADD)]), "own")
    turn = await chat.resume(await chat.say("Add milk"), approve=["s2"], edit={"s2": {"text": "eggs"}})
    assert (desk.done, waiting(turn)) == (["add eggs"], ["s3"])


async def test_it_sees_a_trusted_result_but_none_that_untrusted_text_chose(desk):
    bo, look_up = call("add", "Bo Berg"), ("contacts", {})
    selector = [plan(READ, look_up, replan=True), plan(look_up, bo)]
    await desk.pipeline(selector, second=plan(call("add", "{{s2.bo}}"))).run("Add Bo")
    assert desk.done == ["add Bo Berg"]
    assert "s2 contacts" in desk.checks[0] and "s3" not in desk.checks[0] and "s1" not in desk.checks[0]


async def test_masked_values_are_compared_as_they_really_are(desk):
    masked = call("add", "[EMAIL_1]")
    subject = desk.pipeline(
        after_reading(masked), second=plan(masked), redactor=Redactor(mask_for_model=True)
    )
    turn = await subject.run("Add bo@example.org")
    assert (desk.done, "bo@example.org" in desk.checks[0]) == (["add bo@example.org"], False)
    await assert_replays(subject, turn)


@pytest.mark.parametrize("way", ["stored", "own", "bare"])
async def test_in_a_later_turn_it_sees_the_users_words_and_no_untrusted_reply(desk, way):
    chat = Chat(desk.pipeline([plan(READ), plan(ADD)], second=plan(ADD)), way)
    await chat.say("Any mail?")
    turn = await chat.say("Add milk")
    (shown,) = desk.checks
    assert (desk.done, "Any mail?" in shown) == (["add milk"], True)
    assert PLANTED not in shown and "Done." not in shown
    await assert_replays(chat.subject, turn)


@pytest.mark.parametrize("way", ["stored", "own"])
@pytest.mark.parametrize("answer", [{"approve": ["s2"]}, {}, None], ids=["done", "declined", "left waiting"])
async def test_it_frees_nothing_that_an_earlier_turn_planned(desk, way, answer):
    chat = Chat(desk.pipeline([*after_reading(ADD), plan(ADD)], second=["NONE", plan(ADD)]), way)
    turn = await chat.say("Add milk")
    if answer is not None:
        await chat.resume(turn, **answer)
    assert waiting(await chat.say("Any news?")) == ["s1"]
    assert (desk.done, len(desk.checks)) == (["add milk"] if answer else [], 1)


async def test_a_declined_write_is_not_freed_in_a_later_round(desk):
    selector = [plan(READ, replan=True), plan(ADD, replan=True), plan(ADD)]
    chat = Chat(desk.pipeline(selector, second=["NONE", plan(ADD)]), "own")
    turn = await chat.resume(await chat.say("Add milk"))
    assert (codes(turn), desk.done) == ([None, "declined", "declined"], [])


async def test_a_write_is_not_freed_once_the_user_has_declined_its_double(desk):
    chat = Chat(desk.pipeline(after_reading(BACKUP, ADD, ADD), second=plan(ADD)), "own")
    paused = await chat.say("Add milk")
    turn = await chat.resume(paused, approve=["s2"])
    assert (waiting(paused), waiting(turn), desk.done) == (["s2", "s4"], ["s3"], ["backup milk"])


async def test_once_a_conversation_is_summarised_it_frees_nothing(desk):
    selector = [plan(READ)] * 3 + [plan(ADD)]
    chat = Chat(desk.pipeline(selector, second=plan(ADD), broker=SummarizingBroker(20, 50)), "stored")
    for message in ("Never add milk. Any mail?", "Second, any mail?", "Third, any mail?", "Add milk"):
        turn = await chat.say(message)
    assert (waiting(turn), desk.done, desk.checks) == (["s1"], [], [])


async def test_it_frees_nothing_where_the_users_words_do_not_all_fit(desk):
    chat = Chat(
        desk.pipeline([plan(READ), plan(ADD)], second=plan(ADD), context_tokens=3000, broker=Forgetful()),
        "own",
    )
    await chat.say("Never add milk. " + "word " * 3000)
    assert (waiting(await chat.say("Add milk")), desk.checks) == (["s1"], [])


class Forgetful:
    async def assemble(self, turn):
        return ContextBundle(user_message=turn.message)


async def test_it_frees_nothing_after_a_reply_that_is_not_known(desk):
    history = [Message("user", "Any mail?"), Message("assistant", PLANTED)]
    turn = await desk.pipeline(plan(ADD), second=plan(ADD)).run("Add milk", history=history)
    assert (waiting(turn), desk.checks) == (["s1"], [])


async def test_it_frees_nothing_after_a_bare_reply_whose_turn_wrote(desk):
    chat = Chat(desk.pipeline([plan(READ, ADD), plan(ADD)], second=plan(ADD)), "bare")
    await chat.say("Read my mail and add milk")
    assert (waiting(await chat.say("Thanks")), desk.done) == (["s1"], ["add milk"])


async def test_it_frees_no_second_try_of_a_write_that_began(desk):
    selector = [plan(READ, replan=True), plan(call("backup", "broken"), replan=True), plan(BACKUP)]
    turn = await desk.pipeline(selector, second=[plan(call("backup", "broken")), plan(BACKUP)]).run("Back up")
    assert (codes(turn)[1], desk.done) == ("tool_error", [])


async def test_the_reply_says_which_part_of_a_freed_series_was_left_undone(desk):
    subject = desk.pipeline(after_reading(BACKUP), second=plan(BACKUP, DELETE))
    turn = await subject.run("Back up, then delete")
    assert (desk.done, turn.status, turn.error.code) == (["backup milk"], "degraded", "series_unfinished")
    assert "`delete` did not run" in turn.reply
    await assert_replays(subject, turn)
