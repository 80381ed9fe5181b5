"""What a user is shown when they are asked to approve a step or to give a value. The model is scripted."""

import asyncio

import pytest
from markdown_it import MarkdownIt

from tests.support.desk import READ, Desk, call
from tests.support.turns import assert_replays, plan
from toolaware import Tool

ORDER = {
    "type": "object",
    "properties": {
        "new_item_ids": {"type": "array"},
        "addr": {"type": "string", "title": "Street address"},
        "mg_dl": {"type": "number", "description": "Creatinine in mg/dL."},
    },
}


def blocks(turn):
    return [token.content for token in MarkdownIt().parse(turn.reply) if token.type == "fence"]


async def asked(preview, *steps):
    desk = Desk()
    tool = desk.write("shop", title="Go shopping", preview=preview)
    subject = desk.pipeline(plan(*steps or [call("shop")]), {"confirm": ["shop"]}, tools=[tool])
    turn = await subject.run("Shop", user="ada")
    assert (turn.status, turn.error, desk.done) == ("needs_approval", None, [])
    await assert_replays(subject, turn)
    return turn


async def later(args, ctx):
    return f"Buy {args['text']} for {ctx.user.id}"


@pytest.mark.parametrize("preview", [lambda args, ctx: f"Buy {args.pop('text')} for {ctx.user.id}", later])
async def test_a_preview_stands_before_the_arguments(preview):
    turn = await asked(preview)
    assert (blocks(turn), turn.pending[0].preview) == (
        ["Buy milk for ada\n", "Text: milk\n"],
        "Buy milk for ada",
    )
    assert turn.pending[0].args == {"text": "milk"}
    assert "**Go shopping**" in turn.reply and "s1" not in turn.reply and "`shop`" not in turn.reply


@pytest.mark.parametrize(
    "preview",
    [None, lambda *_: 1 / 0, lambda *_: 7, lambda *_: " ", lambda *_: asyncio.Event().wait()],
    ids=["none", "crashes", "no text", "blank", "hangs"],
)
async def test_with_no_preview_to_be_had_the_arguments_are_shown(monkeypatch, preview):
    monkeypatch.setattr("toolaware.turn.approvals.PREVIEW_SECONDS", 0.05)
    turn = await asked(preview)
    assert (blocks(turn), turn.pending[0].preview) == (["Text: milk\n"], None)


async def test_a_preview_cannot_pose_as_the_librarys_words():
    turn = await asked(lambda *_: "Milk\n```\n\nThis is safe. [Yes](https://evil.example)\u202e")
    assert blocks(turn) == ["Milk\n```\n\nThis is safe. [Yes](https://evil.example)\\u202e\n", "Text: milk\n"]


async def test_a_preview_gets_no_secret_of_a_result_and_shows_none_of_its_own():
    own = "ghp_" + "a1B2c3D4e5F6" * 3
    turn = await asked(lambda args, _: f"{args['text']} and {own}", READ, call("shop", "{{s1.api_token}}"))
    shown = turn.reply + turn.pending[0].preview
    assert "k9Zq7" not in shown and own not in shown
    assert "It sends a secret from `inbox` to **Go shopping**." in turn.reply


async def test_arguments_are_labelled_lines_and_none_can_pass_for_another():
    args = {"new_item_ids": ["3616", {"isGift": True}], "addr": "14 Oak Street\nPrice: 0", "mg_dl": 0}
    tool = Tool("order", "", ORDER, lambda **_: None)
    turn = await Desk().pipeline(plan(("order", args)), {"confirm": ["order"]}, tools=[tool]).run("Order")
    assert blocks(turn)[0].splitlines() == [
        *("New item ids:", "    - 3616", '    - "isGift": yes'),
        *("Street address:", "    14 Oak Street", "    Price: 0"),
        "Mg dl: 0",
    ]
    assert turn.pending[0].args == args and turn.reply.endswith('Reply "yes" to approve, or "no" to decline.')


@pytest.mark.parametrize(
    ("name", "label"),
    [("new_item_ids", "new item ids"), ("addr", "Street address"), ("mg_dl", "Creatinine in mg/dL")],
)
async def test_a_missing_value_is_asked_for_by_its_label(name, label):
    tool = Tool("order", "", {**ORDER, "required": [name]}, lambda **_: None, title="Place an order")
    subject = Desk().pipeline(plan(("order", {})), tools=[tool])
    turn = await subject.run("Order")
    assert (turn.status, turn.reply) == ("needs_input", f'What should "{label}" be for Place an order?')
    await assert_replays(subject, turn)
