"""Why a turn asked, on the inspector's page in real Chromium."""

from playwright.async_api import expect

from tests.support.looping import Looping
from tests.support.turns import pipeline
from tests.support.viewer_page import IN_A_BROWSER, TOKEN, button, region
from toolaware import Tool

pytestmark = IN_A_BROWSER

TOOLS = [
    Tool("inbox", handler=lambda: {"text": "Lunch?"}, read_only=True),
    Tool("order", handler=lambda: {"id": "o1", "note": "For Bo"}, read_only=True, untrusted=["note"]),
    Tool("stock", handler=lambda: 3, read_only=True, untrusted=[]),
    Tool("send", handler=lambda text: None),
]


async def test_a_paused_turn_opens_with_its_source_and_marks_what_is_untrusted(visit):
    llm = Looping([("stock", {}), ("order", {})], ("send", {"text": "{{s2.note}}"}))
    turn = await (turns := pipeline(llm, TOOLS)).run("Pass the note on", user="ada")
    async with visit(turns, f"/#token={TOKEN}&turn={turn.correlation_id}") as page:
        why = page.locator("#record > :first-child")
        await expect(why).to_contain_text("s3 send asked the user")
        await expect(why).to_contain_text("Source: s2 order, referred to by text")
        await expect(why).to_contain_text("untrusted_args={'send': ['text']}")
        marked = page.locator(".span.step", has=page.locator(".badge", has_text="untrusted"))
        await expect(marked.locator(".name")).to_have_text(["s2 order untrusted fields"])
        for _ in range(2):
            await why.get_by_role("link", name="s2 order").click()
            await expect(marked.locator("summary")).to_be_focused()
            await expect(marked.get_by_text("For Bo")).to_be_visible()
            await marked.locator("summary").click()


async def test_a_source_in_an_earlier_turn_is_a_link_and_a_conversation_is_a_filter(visit):
    turns = pipeline(Looping("Hello.", ("inbox", {}), "Found.", ("send", {"text": "Yes"})), TOOLS)
    for message, chat in (("Hi", "other"), ("Any mail?", "c"), ("Say yes", "c")):
        await turns.run(message, user="ada", conversation_id=chat)
    async with visit(turns) as page:
        await page.get_by_label("Conversation", exact=True).fill("c")
        await button(page, "Search").click()
        await expect(page.locator("#rows a.message")).to_have_text(["Say yes", "Any mail?"])
        await page.get_by_role("link", name="Say yes").click()
        await expect(region(page, "Why it asked")).to_contain_text("inbox declares no fields")
        await page.get_by_role("link", name="s1 inbox, in an earlier turn").click()
        await expect(page.locator(".exchange")).to_contain_text("Any mail?")
        await expect(page.locator(".span.step[open] .badge")).to_have_text("untrusted")
        await page.locator(".facts").get_by_role("link", name="c").click()
        await expect(page.get_by_label("Conversation", exact=True)).to_have_value("c")
        await expect(page.locator("#rows a.message")).to_have_count(2)
