"""What `unattended`, `untrusted_args` and `remember` let through, and what they do not. The model is scripted."""

import pytest

from tests.support.desk import PLANTED, READ, Chat, Desk, after_reading, call, waiting
from tests.support.turns import assert_replays, plan
from toolaware.errors import ConfigError
from toolaware.guards import PermissionGate

ADD, DELETE, COPY = call("add"), call("delete"), call("add", "{{s1.body}}")
TEXT_MAY = {"untrusted_args": {"ad*": ["text"]}}
CASES = {
    "unattended": ({"unattended": ["add"]}, after_reading(COPY, DELETE), [f"add {PLANTED}"], ["s3"]),
    "but not under confirm": ({"unattended": ["add"], "confirm": ["add"]}, plan(READ, ADD), [], ["s2"]),
    "nor with a secret": ({"unattended": ["add"]}, plan(READ, call("add", "{{s1.api_token}}")), [], ["s2"]),
    "untrusted_args": (TEXT_MAY, plan(READ, COPY), [f"add {PLANTED}"], []),
    "but not in a later round": (TEXT_MAY, after_reading(COPY), [], ["s2"]),
    "nor another argument": ({"untrusted_args": {"add": ["copies"]}}, plan(READ, COPY), [], ["s2"]),
    "nor another tool": (TEXT_MAY, plan(READ, call("delete", "{{s1.body}}")), [], ["s2"]),
    "nor a secret": (TEXT_MAY, plan(READ, call("add", "{{s1.api_token}}")), [], ["s2"]),
}


@pytest.fixture
def desk():
    return Desk()


@pytest.mark.parametrize(("gate", "selector", "done", "paused"), CASES.values(), ids=CASES)
async def test_an_option_waives_what_it_names_and_no_more(desk, gate, selector, done, paused):
    subject = desk.pipeline(selector, gate)
    turn = await subject.run("Go")
    assert (desk.done, waiting(turn)) == (done, paused)
    await assert_replays(subject, turn)


@pytest.mark.parametrize("options", [{"cross_check": "yes"}, {"untrusted_args": ["text"]}])
def test_an_option_of_the_wrong_kind_is_refused(options):
    with pytest.raises(ConfigError, match="Pass cross_check"):
        PermissionGate(allow=["*"], **options)


@pytest.mark.parametrize("way", ["stored", "own", "bare"])
async def test_a_remembered_tool_is_not_asked_about_again_in_that_conversation(desk, way):
    selector = [plan(READ, COPY), plan(ADD), plan(call("add", "eggs"), DELETE), plan(READ, COPY)]
    chat = Chat(subject := desk.pipeline(selector), way)
    await chat.resume(await chat.say("Note my mail"), approve=["s2"], remember=["s2"])
    await assert_replays(subject, await chat.say("Add milk"))
    assert waiting(await chat.say("Add eggs and delete milk")) == ["s2"]
    assert waiting(await Chat(subject, way, "another").say("Note my mail")) == ["s2"]
    assert desk.done == [f"add {PLANTED}", "add milk", "add eggs"]


@pytest.mark.parametrize("way", ["own", "bare"])
async def test_a_conversation_that_is_alike_word_for_word_gains_nothing(desk, way):
    subject = desk.pipeline([plan(READ, COPY), plan(READ, COPY), plan(ADD)])
    careful, other = Chat(subject, way), Chat(subject, way)
    await careful.resume(await careful.say("Note my mail"), approve=["s2"])
    await other.resume(await other.say("Note my mail"), approve=["s2"], remember=["s2"])
    assert waiting(await careful.say("Add milk")) == ["s1"]


@pytest.mark.parametrize(
    ("gate", "approve", "later"),
    [({"confirm": ["add"]}, ["s2"], ADD), ({}, [], ADD), ({}, ["s2"], call("add", "{{s1.api_token}}"))],
    ids=["under confirm", "a declined step", "a secret"],
)
async def test_remember_does_not_hold_for(desk, gate, approve, later):
    chat = Chat(desk.pipeline([plan(READ, COPY), plan(READ, later)], gate), "stored")
    await chat.resume(await chat.say("Note my mail"), approve=approve, remember=["s2"])
    assert waiting(await chat.say("Once more")) == ["s2"]
