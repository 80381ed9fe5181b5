"""The examples' pages in real Chromium, on a scripted model."""

import pytest
from playwright.async_api import expect

from tests.support.browser import chromium
from tests.support.example_commands import example, site

MARKUP = "<b>x</b><img src=x onerror=alert(1)>"
CASES = {
    "clinical": (
        ("drugs.interaction", {"first_drug": "warfarin", "second_drug": MARKUP}),
        [f"given: second drug{MARKUP}", "not in the sample table", "Sample data, not for clinical use."],
    ),
    "data_protection": (
        ("data.redact", {"text": "<b>x</b> ada@example.com"}),
        ["x</b> [EMAIL_1]", "Tools used: `data.redact`"],
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", CASES)
async def test_a_newcomer_gets_an_answer_in_which_text_stays_text(name, tmp_path):
    step, expected = CASES[name]
    with site(example, name, step=step) as client:
        async with chromium() as browser:
            page, fetched = await browser.new_page(), []
            page.on("request", lambda request: fetched.append(request.url))
            await page.goto(str(client.base_url))
            await page.get_by_label("Message").fill(MARKUP)
            await page.get_by_role("button", name="Send").click()
            for text in (MARKUP, *expected):
                await expect(page.get_by_role("log")).to_contain_text(text, timeout=60_000)
            await page.screenshot(path=tmp_path / "page.png")
            assert await page.locator("#log b, #log img").count() == 0
    assert all(url.startswith(str(client.base_url)) for url in fetched)
