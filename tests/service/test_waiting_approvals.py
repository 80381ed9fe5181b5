"""Approvals that wait: typed answers in the host's own history, those that lapse, and the list of them."""

import pytest

from tests.support.desk import Chat, Desk, call, waiting
from tests.support.turns import KEY, Clock, plan
from toolaware.errors import UnknownTurn

CONFIRM = {"confirm": ["add"]}
ADD, BACKUP = plan(call("add")), plan(call("backup"))


@pytest.fixture
def desk():
    return Desk()


async def states(subject, user="ada"):
    return [approval.state for approval in await subject.approvals(user)]


@pytest.mark.parametrize("way", ["own", "bare"])
@pytest.mark.parametrize(
    ("said", "done", "left"),
    [("Yes, go ahead", "add milk", []), ("no", "backup milk", []), ("yes but", "backup milk", ["waiting"])],
)
async def test_a_typed_answer_works_with_the_hosts_history(desk, way, said, done, left):
    chat = Chat(desk.pipeline([ADD, BACKUP], CONFIRM), way)
    await chat.say("Add milk")
    await chat.say(said)
    assert (desk.done, await states(chat.subject)) == ([done], left)


async def test_a_typed_yes_approves_nothing_of_another_user_and_runs_once_what_two_turns_ask_alike(desk):
    chat = Chat(subject := desk.pipeline([ADD, plan(), ADD, plan()], CONFIRM), "bare")
    await chat.say("Add milk")
    await subject.run("yes", user="bob", history=chat.history)
    assert desk.done == []
    await Chat(subject, "bare").say("Add milk")
    await chat.say("yes")
    assert (desk.done, await states(subject)) == (["add milk"], [])


@pytest.mark.parametrize("way", ["stored", "own"])
async def test_an_expired_approval_is_listed_and_said_and_the_conversation_goes_on(desk, way):
    chat = Chat(desk.pipeline([ADD, plan(), BACKUP], CONFIRM, clock=(clock := Clock())), way)
    paused = await chat.say("Add milk")
    clock.advance(days=8)
    assert await states(chat.subject) == ["expired"]
    with pytest.raises(UnknownTurn):
        await chat.resume(paused, approve=["s1"])
    assert "has expired" in (await chat.say("yes")).reply
    assert ((await chat.say("Back up")).status, desk.done) == ("completed", ["backup milk"])
    assert await states(chat.subject) == ["expired"]


async def test_one_that_cannot_be_decrypted_is_listed_and_said_and_the_conversation_goes_on(desk, tmp_path):
    store = f"sqlite:///{tmp_path}/t.db"
    async with desk.pipeline(ADD, CONFIRM, store=store, secret_key=KEY) as before:
        await Chat(before, "stored").say("Add milk")
    async with desk.pipeline([plan(), BACKUP], CONFIRM, store=store, secret_key=KEY[::-1]) as after:
        chat = Chat(after, "stored")
        assert await states(after) == ["unreadable"]
        assert "can no longer be opened" in (await chat.say("yes")).reply
        assert ((await chat.say("Back up")).status, desk.done) == ("completed", ["backup milk"])


@pytest.mark.parametrize("kind", ["memory", "sqlite", "audit off"])
async def test_a_user_lists_their_own_waiting_approvals_the_latest_first(desk, tmp_path, kind):
    options = {
        "sqlite": {"store": f"sqlite:///{tmp_path}/t.db", "secret_key": KEY},
        "audit off": {"audit": False},
    }.get(kind, {})
    async with desk.pipeline(ADD, CONFIRM, clock=(clock := Clock()), **options) as subject:
        first = await subject.run("Add milk", user="ada", conversation_id="chat")
        clock.advance(minutes=1)
        second = await subject.run("Add milk", user="ada")
        listed = await subject.approvals("ada")
        assert [(a.correlation_id, a.conversation_id, a.reply, waiting(a)) for a in listed] == [
            (turn.correlation_id, turn.conversation_id, turn.reply, ["s1"]) for turn in (second, first)
        ]
        assert await states(subject, "bob") == await states(subject, None) == []
        await subject.resume(first.correlation_id, user="ada", approve=["s1"])
        assert await states(subject) == ["waiting"]
        await subject.cancel(second.correlation_id, user="ada")
        clock.advance(days=8)
        await subject.run("Add milk", user="bob")
        assert await states(subject) == []
