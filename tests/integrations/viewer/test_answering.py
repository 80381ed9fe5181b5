"""The message box and a request's cards agree, and neither loses what the user did. In real Chromium."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.support.turns import NO_TOOLS, pipeline, plan, scripted
from tests.support.viewer_page import IN_A_BROWSER, button, mailer, say
from toolaware import ToolAwarePipeline

pytestmark = IN_A_BROWSER


def box(page):
    return page.get_by_label("Message", exact=True)


async def test_a_typed_yes_runs_what_was_edited_on_the_card(visit):
    turns, sent = mailer("bob")
    async with visit(turns) as page:
        await button(await say(page, "Mail Bob"), "Edit").click()
        await page.locator(".ask textarea").fill("ann")
        await expect(await say(page, "ok")).to_contain_text("It is sent.")
        await expect(box(page)).to_have_value("")
    assert sent == ["ann"]


@pytest.mark.parametrize(("typed", "mailed"), [("ok", ["ann"]), ("no", [])])
async def test_a_typed_answer_leaves_a_declined_card_declined(visit, typed, mailed):
    turns, sent = mailer("bob", "ann")
    async with visit(turns) as page:
        await button((reply := await say(page, "Mail both")).locator(".ask").first, "Decline").click()
        (asked,) = await turns.approvals("viewer")
        await say(page, typed)
        await expect(page.locator(".card .badge").first).to_have_text("declined")
        await expect(reply.locator(".working")).to_have_count(0)
        assert (await turns.poll(asked.correlation_id, user="viewer")).pending == []
    assert sent == mailed


async def test_a_second_click_does_not_approve_the_next_request(visit):
    turns, sent = mailer()
    chain = [plan(("mail.send", {"to": "bob"}), replan=True), plan(("mail.send", {"to": "eve"}))]
    turns = ToolAwarePipeline(**turns.keywords | {"llm": scripted(selector=chain)})
    async with visit(turns) as page:
        await page.clock.install()
        await expect(approve := button(await say(page, "Mail them"), "Approve")).to_be_enabled()
        # The page's time moves only from here, so the second click is early however slow the machine is.
        await page.clock.pause_at(await page.evaluate("Date.now() / 1000 + 60"))
        await approve.click()
        while not await page.locator(".ask", has_text='"to": "eve"').count():
            await page.clock.run_for(100)
        await page.clock.run_for(300)
        await approve.click(force=True)
        await page.clock.resume()
        await expect(approve).to_be_enabled()
        assert (sent, len(await turns.approvals("viewer"))) == (["bob"], 1)
        await approve.click()
        await expect(page.get_by_role("article")).to_contain_text("completed")
    assert sent == ["bob", "eve"]


async def test_what_is_typed_as_a_request_appears_is_sent(visit):
    turns, sent = mailer("bob")
    async with visit(turns) as page:
        await say(page, "Mail Bob")
        await expect(page.get_by_role("status")).to_contain_text("needs approval")
        await page.keyboard.type("no\n")
        await expect(page.locator(".said")).to_have_text(["You: Mail Bob", "You: no"])
    assert sent == []


async def test_a_draft_that_replaced_an_unconfirmed_message_stays_whole(visit):
    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    async with visit(pipeline(scripted())) as page:
        await expect(button(page, "Send")).to_be_enabled()
        await page.route("**/chats/state/*", lambda route: route.abort())
        await page.route("**/chats/message/", lose_the_answer)
        await say(page, "no")
        await expect(page.locator("#unsent")).to_contain_text("has not confirmed")
        await box(page).fill("nothing else")
        await page.unroute("**/chats/state/*")
        await expect(page.locator(".said")).to_have_text("You: no")
        await expect(box(page)).to_have_value("nothing else")


@pytest.mark.parametrize(("keys", "draft"), [("End", "thing else"), ("Control+a", "nothing else")])
async def test_what_is_typed_while_a_message_is_on_its_way_stays(visit, keys, draft):
    may_arrive = asyncio.Event()

    async def hold(route):
        await may_arrive.wait()
        await route.continue_()

    async with visit(pipeline(scripted(router=NO_TOOLS))) as page:
        await page.route("**/chats/message/", hold)
        await say(page, "no")
        await page.keyboard.press(keys)
        await page.keyboard.insert_text(draft)
        may_arrive.set()
        await expect(page.locator(".said")).to_have_text("You: no")
        await expect(box(page)).to_have_value(draft)


async def test_the_buttons_are_in_sight_under_an_image(visit):
    turns, _ = mailer("bob")
    async with visit(turns, viewport={"width": 1000, "height": 600}) as page:
        image = {"name": "page.png", "mimeType": "image/png", "buffer": await page.screenshot()}
        await expect(button(page, "Send")).to_be_enabled()
        await page.locator("[name=file]").set_input_files([image, image | {"name": "again.png"}])
        await say(page, "Mail these")
        for _ in ("at once", "after a reload"):
            await expect(button(page, "Approve")).to_be_visible()
            await expect(page.locator(".said canvas")).to_have_count(2)
            await expect(button(page, "Approve")).to_be_in_viewport(ratio=1)
            await page.reload()


async def test_errors_go_once_the_server_is_reached_again(visit):
    turns, sent = mailer("bob")
    async with visit(turns) as page:
        await expect(button(await say(page, "Mail Bob"), "Approve")).to_be_visible()
        await page.context.set_offline(True)
        await button(page, "Approve").click()
        await say(page, "Wait")
        await expect(page.locator("#chat").get_by_role("alert")).to_have_count(3)
        await page.context.set_offline(False)
        await expect(page.get_by_role("alert")).to_have_count(0)
        await expect(page.get_by_text("This message has not been sent.")).to_be_visible()
        await expect(box(page)).to_have_value("Wait")
    assert sent == []
