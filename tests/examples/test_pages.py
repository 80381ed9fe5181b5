"""The examples' pages in real Chromium, on a scripted model."""

import pytest
from playwright.async_api import expect

from tests.support.browser import chromium
from tests.support.example_commands import example, site

MARKUP = "<b>x</b><img src=x onerror=alert(1)>"
CASES = {
    "clinical": (
        ("drugs.interaction", {"first_drug": "warfarin", "second_drug": MARKUP}),
        [f"second drug: {MARKUP}", "They may interact", "Not for clinical use."],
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
async def test_the_clinical_page_scores_the_values_in_its_form():
    values = {"pao2_fio2_mmhg": 250, "platelets_k_per_ul": 90, "bilirubin_mg_dl": 1.95, "map_mmhg": 65}
    misread = {"gcs": 4, "creatinine_mg_dl": 1, "dopamine": 20}
    with site(example, "clinical", step=("sofa.score", values | misread)) as client:
        async with chromium() as browser:
            page = await browser.new_page(viewport={"width": 375, "height": 667}, color_scheme="dark")
            await page.goto(str(client.base_url))
            await page.get_by_label("Message").fill("SOFA score, please")
            await page.get_by_role("button", name="Send").click()
            await expect(page.get_by_label("Bilirubin")).to_have_value("1.95", timeout=60_000)
            for label, value in [("Glasgow", "14"), ("Dopamine", ""), ("Creatinine", "320")]:
                await page.get_by_label(label).fill(value)
            await (confirm := page.get_by_role("button", name="Confirm and score")).click()
            await expect(page.locator("#log .alert")).to_contain_text("40", timeout=60_000)
            await page.get_by_label("Creatinine").fill("3.6")
            await page.get_by_label("On respiratory support").select_option("no")
            await confirm.click()
            await expect(page.get_by_text("The SOFA score is 10 of 24.")).to_be_in_viewport(timeout=60_000)
            await expect(confirm).to_have_count(0)
