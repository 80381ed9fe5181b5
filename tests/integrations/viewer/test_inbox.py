"""A request that waits for a role, on its user's page and in a supervisor's inbox. In real Chromium."""

from contextlib import asynccontextmanager

import pytest
from playwright.async_api import expect

from examples.support_desk.app import build, create_app, sample_accounts
from tests.support.looping import Looping
from tests.support.refunds import ADA, MAIL, SAM, refund, shop
from tests.support.turns import pipeline
from tests.support.viewer_page import IN_A_BROWSER, MARKUP, TOKEN, button, region, say, too_wide
from toolaware import User
from toolaware.integrations.viewer import viewer_app

pytestmark = IN_A_BROWSER


@asynccontextmanager
async def page_of(visit, user, done, *script, **options):
    async with (
        pipeline(**shop(done, *script)) as turns,
        visit(viewer_app(turns, token=TOKEN, user=user), **options) as page,
    ):
        yield page, turns


async def test_the_user_cannot_approve_chats_on_and_gets_the_outcome(visit):
    done = []
    async with page_of(visit, ADA, done, refund(500), "Hello.", "It is back.") as (page, turns):
        await say(page, "Refund")
        card = page.locator(".ask")
        await expect(card).to_contain_text("This waits for somebody else")
        await expect(card.get_by_role("button")).to_have_text(["Withdraw"])
        await expect(await say(page, "yes")).to_contain_text("Hello.")
        await expect(button(card, "Withdraw")).to_be_enabled()
        await button(page, "Chats").click()
        await expect(region(page, "Waiting for somebody else")).to_contain_text("refund")
        await expect(region(page, "Waiting for you")).to_have_count(0)
        await button(page, "Chats").click()

        (waiting,) = await turns.approvals(SAM)
        await turns.resume(waiting.correlation_id, user=SAM, approve=["s1"])
        await expect(page.get_by_role("article").last).to_contain_text("It is back.")
        await expect(button(page, "Withdraw")).to_have_count(0)
    assert done == [(500, "ada")]


async def test_the_user_goes_first_and_can_then_withdraw_it(visit):
    done = []
    async with page_of(visit, ADA, done, MAIL, refund(500), "As you wish.") as (page, turns):
        await button(reply := await say(page, "Refund"), "Approve").click()
        await button(reply, "Withdraw").click()
        await expect(reply.locator(".card .badge")).to_have_text(["ok", "declined"])
        assert (await turns.approvals(SAM), done) == ([], [])


@pytest.mark.parametrize(("choice", "outcome"), [("Approve", "receipt 7"), ("Decline", "declined")])
async def test_a_supervisor_answers_in_the_inbox_and_sees_the_outcome(visit, choice, outcome):
    done, narrow = [], {"viewport": {"width": 360, "height": 700}}
    async with page_of(visit, SAM, done, refund(500), "Your private thing.", **narrow) as (page, turns):
        inbox = region(page, "Inbox")
        await expect(button(page, "Send")).to_be_enabled()
        await expect(inbox).to_be_hidden()
        await turns.run("A private matter", user=User(MARKUP), conversation_id="c")
        for text in (f"From {MARKUP}", "Over 200.", '"amount": 500'):
            await expect(inbox).to_contain_text(text)
        await expect(inbox.get_by_role("button")).to_have_text(["Approve", "Decline"])
        assert await too_wide(page) == []
        await button(inbox, choice).click()
        await expect(inbox).to_contain_text(outcome)
        await expect(page.locator("#chat")).not_to_contain_text("private")
        await button(inbox, "Dismiss").click()
        await expect(inbox).to_be_hidden()
    assert done == [(500, MARKUP)] * (choice == "Approve")


async def test_a_withdrawn_request_leaves_the_inbox(visit):
    async with page_of(visit, SAM, [], refund(500), refund(600), "Fine.") as (page, turns):
        first, _ = [await turns.run("Refund", user=name) for name in ("ada", "bob")]
        await expect(entries := region(page, "Inbox").get_by_role("article")).to_have_count(2)
        await turns.resume(first.correlation_id, user="ada")
        await expect(entries).to_have_count(1)
        await expect(entries).to_contain_text("From bob")


async def test_the_support_desk_has_the_inbox_on_its_supervisors_page(visit):
    model, accounts = (
        Looping(("orders.refund", {"order_id": 1002, "amount": 450}), "It is back."),
        sample_accounts(),
    )
    async with (
        build(model, accounts) as turns,
        visit(create_app(turns, TOKEN), f"/ada/#token={TOKEN}") as page,
    ):
        await expect(reply := await say(page, "Refund 450 of order 1002.")).to_contain_text("supervisor:acme")
        theirs = await page.context.new_page()
        await theirs.goto(f"/sam/#token={TOKEN}")
        await button(region(theirs, "Inbox"), "Approve").click()
        await expect(region(theirs, "Inbox")).to_contain_text("Refunded 450.00 of order 1002.")
        await page.bring_to_front()
        await expect(reply).to_contain_text("It is back.")
