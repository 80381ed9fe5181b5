"""The examples' pages in real Chromium, on a scripted model."""

import re

import pytest
from playwright.async_api import expect

from tests.support.browser import chromium
from tests.support.example_commands import example, site

MARKUP = "<b>x</b><img src=x onerror=alert(1)>"
CASES = {
    "clinical": (
        ("drugs.interaction", {"first_drug": "warfarin", "second_drug": MARKUP}),
        [f"Second drug{MARKUP}", "not in the sample table", "Sample data, not for clinical use."],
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


@pytest.mark.heavy
async def test_the_clinical_page_follows_a_score_from_its_question_to_its_total(tmp_path):
    values = "PaO2/FiO2 250, platelets 90, bilirubin 1.95, MAP 65, GCS 14, norepinephrine 0,2"
    with site(example, "clinical", step=("sofa.score", {"gcs": 14})) as client:
        async with chromium() as browser:
            page = await browser.new_page(viewport={"width": 375, "height": 667}, color_scheme="dark")
            await page.goto(str(client.base_url))
            for message, answer in [
                (f"SOFA for {values}?", "What is the creatinine"),
                ("Creatinine is 320", "in mg/dL or µmol/L?"),
                ("µmol/L", "The SOFA score is 13 of 24."),
            ]:
                await page.get_by_label("Message").fill(message)
                await page.get_by_role("button", name="Send").click()
                await expect(page.locator("#log p").last).to_contain_text(answer, timeout=60_000)
                await expect(page.locator("#log p").last).to_be_in_viewport(ratio=1)
                await expect(page.get_by_role("table").last).to_contain_text(
                    "Norepinephrine dose0.2 µg/kg/min"
                )
            await expect(total := page.get_by_role("row", name="Total 13 of 24")).to_be_in_viewport(ratio=1)
            await expect(total.get_by_role("cell")).to_have_css("font-weight", "700")
            await expect(page.get_by_role("log")).not_to_contain_text(re.compile("_|mg dl|sofa.score"))
            await page.screenshot(path=tmp_path / "page.png")
