"""An approval that changes a step's arguments. The model is scripted."""

import pytest

from tests.support.desk import READ, Chat, Desk, call, waiting
from tests.support.turns import KEY, assert_replays, audit_text, plan
from toolaware import Tool
from toolaware.errors import ConfigError

ADD = call("add", copies=2)
CONFIRM = {"confirm": ["add", "ship"]}


@pytest.fixture
def desk():
    return Desk()


def edit(step_id="s1", **changes):
    return {"approve": [step_id], "edit": {step_id: changes}}


@pytest.mark.parametrize(
    ("changes", "args"),
    [
        ({"text": "eggs"}, {"text": "eggs", "copies": 2}),
        ({"copies": None}, {"text": "milk"}),
        ({"text": "{{s1}}"}, {"text": "{{s1}}", "copies": 2}),
    ],
    ids=["a value", "null", "braces are text"],
)
async def test_an_edit_replaces_what_it_names_and_replays(desk, changes, args):
    chat = Chat(desk.pipeline(plan(ADD), CONFIRM), "stored")
    turn = await chat.resume(await chat.say("Add milk"), **edit(**changes))
    assert (turn.status, turn.trace.steps[0].args, desk.done) == ("completed", args, [f"add {args['text']}"])
    await assert_replays(chat.subject, turn)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (edit(copies="many"), "copies"),
        (edit(text="poison"), "is not allowed"),
        (edit("s9", text="eggs"), "s9 is not a step that waits"),
        ({"edit": {"s1": {"text": "eggs"}}}, "is approved with this answer"),
    ],
    ids=["invalid", "refused by check", "no such step", "not approved"],
)
async def test_a_bad_edit_says_why_and_leaves_the_turn_waiting(desk, answer, said):
    gate = {**CONFIRM, "check": lambda user, agent, tool, args: args["text"] != "poison"}
    chat = Chat(desk.pipeline(plan(ADD), gate), "own")
    turn = await chat.resume(await chat.say("Add milk"), **answer)
    assert (turn.status, turn.error.code, waiting(turn), desk.done) == (
        "needs_approval",
        "invalid_edit",
        ["s1"],
        [],
    )
    assert said in turn.error.message
    turn = await chat.resume(turn, approve=["s1"])
    assert desk.done == ["add milk"]
    await assert_replays(chat.subject, turn)


async def test_a_bound_argument_cannot_be_edited(desk):
    schema = {"type": "object", "properties": {"owner": {}}}
    ship = Tool(
        "ship", "", schema, lambda owner: desk.done.append(owner), bind={"owner": lambda ctx: ctx.user.id}
    )
    chat = Chat(desk.pipeline(plan(("ship", {})), CONFIRM, tools=[ship]), "own")
    turn = await chat.resume(await chat.say("Ship it"), **edit(owner="bob"))
    assert ("owner cannot be edited" in turn.error.message, desk.done) == (True, [])
    with pytest.raises(ConfigError, match="by step id"):
        await chat.resume(turn, approve=["s1"], edit={"owner": "bob"})


async def test_an_edit_keeps_a_secret_that_it_does_not_name_and_shows_none(desk):
    chat = Chat(desk.pipeline(plan(READ, call("add", "{{s1.api_token}}"))), "own")
    paused = await chat.say("Add my token")
    refused = await chat.resume(paused, **edit("s2", text=paused.pending[0].args["text"] + "x"))
    assert (refused.error.code, desk.done) == ("invalid_edit", [])
    turn = await chat.resume(paused, **edit("s2", copies=3))
    assert desk.done == ["add k9Zq7Lm2Xw8Rt4Vb6Np1"]
    assert "k9Zq7" not in await audit_text(chat.subject, turn) + str(turn.public()) + str(refused.public())


async def test_a_submitted_turn_is_edited_in_another_pipeline(desk, tmp_path):
    shared = {"store": f"sqlite:///{tmp_path}/t.db", "secret_key": KEY}
    async with desk.pipeline(plan(ADD), CONFIRM, **shared) as first:
        name = await first.submit("Add milk", user="ada")
        assert [event async for event in first.watch(name, user="ada")][-1].result.status == "needs_approval"
    async with desk.pipeline(plan(), CONFIRM, **shared) as second:
        assert (await second.resume(name, user="ada", **edit(copies="many"))).error.code == "invalid_edit"
        for _ in range(2):
            assert (await second.resume(name, user="ada", **edit(text="eggs"))).status == "completed"
    assert desk.done == ["add eggs"]
