"""Previews, edits, "remember" and attachments, in real Chromium."""

import base64

from playwright.async_api import expect

from tests.support.turns import pipeline, scripted
from tests.support.viewer_page import IN_A_BROWSER, button, say
from toolaware import Attachment, tool

pytestmark = IN_A_BROWSER

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)


async def test_a_step_is_previewed_edited_and_remembered(visit):
    shipped = []

    @tool(read_only=True)
    def orders() -> str:
        """List orders."""
        return "Oak Street"

    @tool(title="Ship an order", preview=lambda args, ctx: f"**Ship** to {args['street']}\u202e")
    def ship(street: str, order: int, note: str) -> str:
        """Ship."""
        shipped.append((street, order, note))
        return "shipped"

    llm = scripted(("orders", {}), ("ship", {"street": "{{s1}}", "order": 1, "note": "a\r\nb"}))
    async with visit(pipeline(llm, [orders, ship])) as page:
        card = (reply := await say(page, "Ship it")).get_by_role("group", name="Approval of ship")
        await expect(card).to_contain_text("Ship an order")
        await expect(card.locator("pre")).to_have_text(r"**Ship** to Oak Street\u202e")
        await expect(reply.locator(".text")).to_have_text("I need your approval before I go on.")
        await button(card, "Edit").click()
        await expect(card).not_to_contain_text("**Ship**")
        await card.get_by_label("street").fill("14 Elm Street")
        await card.get_by_role("checkbox").check()
        for order, complaint in [("two", "order must be JSON"), ("[2]", "integer")]:
            await card.get_by_label("order (JSON)").fill(order)
            await button(card, "Approve").click()
            await expect(reply.get_by_role("alert")).to_contain_text(complaint)
        await card.get_by_label("order (JSON)").fill(str(2**63 - 1))
        assert shipped == []
        await button(card, "Approve").click()
        await expect(page.get_by_text("No longer asked about in this chat: ship")).to_be_visible()
        await say(page, "Again")
        await expect(page.locator(".foot .badge")).to_have_text(["completed", "completed"])
    assert shipped == [("14 Elm Street", 2**63 - 1, "a\r\nb"), ("Oak Street", 1, "a\r\nb")]


async def test_files_are_sent_shown_and_saved_and_a_refused_one_stays_to_be_removed(visit):
    @tool(read_only=True)
    def chart() -> Attachment:
        """Draw a chart."""
        return Attachment(data=PIXEL, media_type="image/png", name="chart.png")

    pdf = b"%PDF-1.4" + bytes(range(256)) * 6000  # more than a body with no file may hold
    files = [
        ("dot.png", "image/png", PIXEL),
        ("bill.pdf", "application/pdf", pdf),
        ("a.txt", "text/plain", b"a"),
    ]
    async with visit(pipeline(llm := scripted(("chart", {})), [chart])) as page:
        await expect(button(page, "Send")).to_be_enabled()
        async with page.expect_file_chooser() as chooser:
            await button(page, "Attach").click()
        await (await chooser.value).set_files([{"name": n, "mimeType": t, "buffer": b} for n, t, b in files])
        await button(page, "Send").click()
        await expect(page.get_by_role("alert")).to_contain_text("Not sent.")
        await button(page, "Remove a.txt").click()
        await button(page, "Send").click()
        await expect(page.get_by_role("article")).to_contain_text("completed")
        await expect(page.get_by_role("list", name="Files to send")).to_be_hidden()
        await page.reload()
        await expect(page.locator(".said").get_by_role("img", name="dot.png")).to_be_visible()
        await expect(page.get_by_role("article").get_by_role("img", name="chart.png")).to_be_visible()
        async with page.expect_download() as download:
            await button(page, "bill.pdf").click()
        assert (await (await download.value).path()).read_bytes() == pdf
    assert [(each.name, each.media_type, each.data) for each in llm.calls[0].attachments] == files[:2]
