"""The chat shows what the server knows, through reloads, other tabs and lost connections. In real Chromium."""

import asyncio
import re

from playwright.async_api import expect

from tests.support.turns import KEY, NO_TOOLS, Clock, pipeline, scripted
from tests.support.viewer_page import IN_A_BROWSER, TOKEN, button, mailer, region, say
from toolaware import Agent, tool

pytestmark = IN_A_BROWSER


def slow_mailer():
    """A write that lasts until `may_end` is set."""
    sent, may_end = [], asyncio.Event()

    @tool(name="mail.send")
    async def send(to: str) -> str:
        """Send mail."""
        await may_end.wait()
        sent.append(to)
        return "queued"

    llm = scripted(("mail.send", {"to": "bob"}), composer="It is sent.")
    return pipeline(llm, [send], {"confirm": ["mail.*"]}), sent, may_end


async def test_what_waits_is_reached_after_a_new_chat_from_its_turn_and_from_a_restarted_server(
    visit, tmp_path
):
    stored = {"store": f"sqlite:///{tmp_path}/turns.db", "secret_key": KEY}
    first, _ = mailer("bob", **stored)
    async with first, visit(first) as page:
        await expect(button(await say(page, "Mail Bob"), "Approve")).to_be_visible()
        await button(page, "New chat").click()
        await region(page, "Conversations").get_by_role("link", name="Mail Bob").click()
        await expect(button(page, "Approve")).to_be_visible()
        await button(page, "New chat").click()
        await page.locator("#rows").get_by_role("link", name="Mail Bob").click()
        await page.get_by_role("link", name="Open its chat").click()
        await expect(button(page, "Approve")).to_be_visible()
        assert re.search(r"#turn=[\w-]+$", page.url)
        await first.run("With no conversation", user="viewer")
        await first.run("Another user's", user="eve", conversation_id="eves")

    second, sent = mailer("bob", **stored)
    async with second, visit(second) as page:
        for waiting in (2, 1):
            await expect(region(page, "Waiting for you").get_by_role("link")).to_have_count(waiting)
            await region(page, "Waiting for you").get_by_role("link").first.click()
            await button(page, "Approve").click()
            await expect(page.get_by_role("article")).to_contain_text("It is sent.")
            await page.get_by_role("button", name="Chats").click()
        await expect(region(page, "Conversations").get_by_role("link")).to_have_text(["Mail Bob"])
        await expect(region(page, "Waiting for you")).to_have_count(0)
    assert sent == ["bob", "bob"]


async def test_a_message_that_did_not_arrive_answers_nothing_and_one_that_did_is_not_sent_twice(visit):
    turns, sent = mailer("bob")
    async with visit(turns) as page:
        await expect(button(await say(page, "Mail Bob"), "Approve")).to_be_visible()
        box, alerts = page.get_by_label("Message", exact=True), page.get_by_role("alert")
        await page.context.set_offline(True)
        await say(page, "no, do not send that")
        await expect(alerts).to_contain_text(["may be out of date", "has not confirmed this message"])
        await expect(box).to_have_value("no, do not send that")
        await expect(page.locator(".said")).to_have_count(1)
        await button(page, "Decline").click()
        await expect(page.get_by_role("article").get_by_role("alert")).to_contain_text("cannot be reached")
        await expect(page.locator("#log [aria-pressed=true]")).to_have_count(0)
        await expect(button(page, "Approve")).to_be_enabled()

        async def lose_the_answer(route):
            await route.fetch()
            await route.abort()

        await page.route("**/chats/message/", lose_the_answer)
        await page.context.set_offline(False)
        await button(page, "Send").click()
        await expect(page.get_by_role("article").first.locator(".card")).to_contain_text("not run")
        await expect(box).to_have_value("")
        await expect(alerts).to_have_count(0)
        await expect(page.locator(".said")).to_have_count(2)
    assert sent == []


async def test_a_reload_or_another_tab_during_an_approved_write_offers_nothing_again(visit):
    turns, sent, may_end = slow_mailer()
    async with visit(turns) as page:
        await button(reply := await say(page, "Mail Bob"), "Approve").wait_for()
        other = await page.context.new_page()
        await other.goto(f"/#token={TOKEN}")
        await region(other, "Waiting for you").get_by_role("link").click()
        await expect(button(other, "Approve")).to_be_visible()
        await button(reply, "Approve").click()
        await expect(reply.locator(".card .badge")).to_have_text("running")
        await page.reload()
        for tab in (page, other):
            await expect(tab.locator(".card .badge")).to_have_text("running")
            await expect(button(tab, "Approve")).to_have_count(0)
        may_end.set()
        for tab in (page, other):
            await expect(tab.get_by_role("article")).to_contain_text(re.compile("It is sent.*completed"))
    assert sent == ["bob"]


async def test_a_reload_keeps_a_first_reply_that_is_being_written_and_the_chosen_agent(visit):
    may_end = asyncio.Event()

    async def write(call):
        await may_end.wait()
        return "Hello."

    turns = pipeline(scripted(router=NO_TOOLS, composer=write), agents=[Agent("clerk"), Agent("judge")])
    async with visit(turns) as page:
        await (agent := page.get_by_label("Agent")).select_option("clerk")
        await expect(reply := await say(page, "Hi")).to_contain_text("Writing")
        await page.get_by_label("Message", exact=True).fill("A draft")
        await page.reload()
        await expect(reply).to_contain_text("Writing")
        await expect(agent).to_have_value("clerk")
        may_end.set()
        await expect(page.get_by_role("log")).to_contain_text("You: HiHello.completed")
        await expect(page.get_by_label("Message", exact=True)).to_have_value("A draft")

        await page.evaluate("sessionStorage.clear()")  # as in a new tab
        await page.goto(f"/#token={TOKEN}")
        await region(page, "Conversations").get_by_role("link", name="Hi").click()
        await expect(agent).to_have_value("clerk")


async def test_a_stop_says_when_it_fails_and_when_it_waits_for_a_write(visit):
    turns, sent, may_end = slow_mailer()
    async with visit(turns) as page:
        await button(reply := await say(page, "Mail Bob"), "Approve").click()
        await expect(reply.locator(".card .badge")).to_have_text("running")
        await page.route("**/chats/stop/", lambda route: route.abort(), times=1)
        await button(page, "Stop").click()
        await expect(page.get_by_role("alert")).to_contain_text("Not stopped")
        await button(page, "Stop").click()
        for _ in ("at once", "after a reload"):
            await expect(page.get_by_text("Stopping… Waiting for mail.send")).to_be_visible()
            await page.reload()
        may_end.set()
        await expect(reply.locator(".badge")).to_have_text(["ok", "cancelled"])
        await expect(page.get_by_text("Stopping")).to_have_count(0)
    assert sent == ["bob"]


async def test_a_request_that_expired_or_was_erased_elsewhere_loses_its_buttons(visit):
    turns, _ = mailer("bob", clock=(clock := Clock()))
    async with visit(turns) as page:
        await expect(button(reply := await say(page, "Mail Bob"), "Approve")).to_be_visible()
        clock.advance(days=30)
        await expect(reply).to_contain_text("This request has expired")
        await expect(button(page, "Approve")).to_have_count(0)
        await turns.conversations.erase("viewer")
        await expect(page.get_by_role("article")).to_have_count(0)
