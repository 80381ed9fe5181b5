"""Replies as Markdown, in real Chromium."""

import json
import random

from playwright.async_api import expect

from tests.support.rendering import KNOWN, guarded
from tests.support.turns import pipeline, scripted
from tests.support.viewer_page import IN_A_BROWSER, MARKUP, button, say, too_wide
from toolaware import tool
from toolaware.guards.screens import Block
from toolaware.integrations.viewer.shown import links_in

pytestmark = IN_A_BROWSER

SEEN, CHART = "https://docs.example/größe?a=1&b=2", "https://img.example/c.png"
REPLY = f"""# Result
**Bold**, *slanted*, ~~gone~~, `a <b> {SEEN}` and AT&amp;T.

| item | price |
|---|--:|
| {"wide" * 30} | [the page]({SEEN}) |

3. third
4. fourth
   - inner

> See {SEEN}, [a note][1], ![a chart]({CHART}) or [this](https://evil.example/x).

```html
<script>alert(1)</script>
```

A <b>tag</b>, {MARKUP} [run](javascript:alert(1)) [here](/api/turns/) ![](static/icon.svg)

[1]: {SEEN}
"""
HREFS = "links => links.map(link => link.getAttribute('href'))"


async def test_a_reply_is_rendered_and_links_only_to_what_the_guard_passed(visit):
    @tool(read_only=True)
    def look() -> str:
        """Look."""
        return f"**found** [it]({SEEN})"

    turns = pipeline(scripted(("look", {}), composer=REPLY), [look], image_hosts=["img.example"])
    async with visit(turns, viewport={"width": 360, "height": 700}) as page:
        await expect(reply := await say(page, "**Look** at https://mine.example")).to_contain_text(
            "completed"
        )
        for _ in ("as it arrived", "after a reload"):
            text = reply.locator(".text")
            await expect(text.get_by_role("heading", level=3)).to_have_text("Result")
            await expect(text.locator("strong, em, s")).to_have_text(["Bold", "slanted", "gone"])
            await expect(text.get_by_role("cell", name="the page")).to_have_css("text-align", "right")
            await expect(text.locator("ol[start='3'] > li > ul")).to_have_text("inner")
            await expect(text.locator("pre")).to_have_text("<script>alert(1)</script>")
            await expect(text).to_contain_text("and AT&T.")
            await expect(text).to_contain_text("A <b>tag</b>")
            await expect(text.locator("a")).to_have_text(["the page", SEEN, "a note", "Image: a chart"])
            assert await text.locator("a").evaluate_all(HREFS) == [SEEN, SEEN, SEEN, CHART]
            await expect(page.locator("#log :is(img, b, script, #injected)")).to_have_count(0)
            assert await too_wide(page) == []
            await page.reload()
        await reply.locator("summary").click()
        await expect(reply.locator(".card")).to_contain_text(f"**found** [it]({SEEN})")
        await expect(page.locator(".said")).to_have_text("You: **Look** at https://mine.example")
        await expect(page.locator(".said a, .card a")).to_have_count(0)
        await button(reply, "Plain text").click()
        await expect(reply.locator(".text")).to_contain_text("| item | price |")


async def test_a_screens_reply_has_met_no_guard_and_stays_text(visit):
    turns = pipeline(scripted(), screens=[lambda message, ctx: Block(f"I cannot help with {message}")])
    async with visit(turns) as page:
        reply = await say(page, "[this](https://evil.example)")
        await expect(reply.locator(".text")).to_have_text("I cannot help with [this](https://evil.example)")
        await expect(reply.locator(".text a")).to_have_count(0)


async def test_the_parser_finds_no_link_that_the_guard_did_not_pass(visit):
    marks = [
        *'[]()<>!`\\|*_:."@/\n ',
        "\n\n",
        "](",
        "![",
        "]: ",
        "[1]",
        "&#46;",
        "&amp;",
        "```",
        "> ",
        "    ",
    ]
    names = [
        "https://evil.com/x",
        "evil.com",
        "//evil.com",
        "a@evil.com",
        "https://img.org/i",
        *sorted(KNOWN),
    ]
    shapes = ["[a]({})", "<{}>", " {} ", "![a]({})", "\n\n[1]: {}\n", "`{}`", "{}"]
    chance = random.Random(7)

    def piece():
        return (
            chance.choice(marks)
            if chance.random() < 0.6
            else chance.choice(shapes).format(chance.choice(names))
        )

    texts = [guarded("".join(piece() for _ in range(chance.randint(2, 12)))) for _ in range(1500)]
    render = """async (cases) => {
        const { markdown } = await import("./static/markdown.js");
        return JSON.parse(cases).flatMap(([text, links]) =>
            [...markdown(text, links).querySelectorAll("a")].map((link) => link.getAttribute("href")));
    }"""
    async with visit(pipeline(None)) as page:
        found = await page.evaluate(render, json.dumps([[text, links_in(text)] for text in texts]))
    assert set(found) == {address for address in KNOWN if "://" in address} | {"https://img.org/i"}
