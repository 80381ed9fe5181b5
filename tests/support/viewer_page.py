"""Short ways to use the viewer's page."""

import pytest
from playwright.async_api import expect

from tests.support.turns import pipeline, scripted
from toolaware import tool

IN_A_BROWSER = [pytest.mark.heavy, pytest.mark.asyncio(loop_scope="module")]
TOKEN = "a+token/for=tests"
MARKUP = '"><img src=x onerror=alert(1)><b id=injected>&amp;#/../'


def mailer(*recipients, **keywords):
    sent = []

    @tool(name="mail.send")
    def send(to: str | int) -> str:
        """Send mail."""
        sent.append(to)
        return "queued"

    llm = scripted(*(("mail.send", {"to": to}) for to in recipients), composer="It is sent.")
    return pipeline(llm, [send], {"confirm": ["mail.*"]}, **keywords), sent


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


async def say(page, text):
    await expect(button(page, "Send")).to_be_enabled()
    await page.get_by_label("Message", exact=True).fill(text)
    await button(page, "Send").click()
    return page.get_by_role("article").last


async def tab_to(page, target, key="Tab"):
    await expect(target).to_be_visible()
    for _ in range(40):
        await page.keyboard.press(key)
        if await target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"The keyboard does not reach {target}")


async def too_wide(page):
    """The panes and tables that scroll sideways, but for a reply's own tables."""
    places = "[...document.querySelectorAll('html, #log, #chats, #inspector, #rows .scroll')]"
    return await page.evaluate(
        f"{places}.filter(e => e.scrollWidth > e.clientWidth).map(e => e.id || e.tagName)"
    )
