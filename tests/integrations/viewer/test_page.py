"""The page in real Chromium, on real uvicorn, with a scripted model."""

import asyncio
import re

from fastapi import FastAPI, HTTPException, Request
from playwright.async_api import expect

from tests.support.turns import NO_TOOLS, Clock, pipeline, plan, scripted
from tests.support.viewer_page import (
    IN_A_BROWSER,
    MARKUP,
    TOKEN,
    button,
    mailer,
    region,
    say,
    tab_to,
    too_wide,
)
from toolaware import Agent, Tool, ToolContext, ToolError, tool
from toolaware.errors import ModelError
from toolaware.guards import KeywordScreen, RateLimiter
from toolaware.integrations.viewer import inspector_router, viewer_app
from toolaware.store import MemoryStore

pytestmark = IN_A_BROWSER


async def test_a_reply_streams_with_its_tool_card_and_links_to_its_turn(visit):
    may_end = asyncio.Event()

    @tool(read_only=True)
    async def weather(city: str, ctx: ToolContext) -> dict:
        """Get the weather."""
        ctx.progress("asking the station")
        await may_end.wait()
        return {"celsius": 21}

    llm = scripted(("weather", {"city": "Oslo"}), composer="It is mild.", price=(100, 100))
    async with visit(turns := pipeline(llm, [weather])) as page:
        await expect(page.get_by_text("No turns yet")).to_be_visible()
        assert "token" not in page.url
        reply = await say(page, "Weather in Oslo?")
        await expect(reply).to_contain_text(re.compile("weatherrunningasking the station.*Running tools"))
        may_end.set()
        await expect(page.get_by_role("status")).to_have_text("It is mild. (completed)")
        await reply.locator("summary").click()
        await expect(reply).to_contain_text('"celsius": 21')
        await expect(page.get_by_role("link", name="Weather in Oslo?")).to_be_visible()

        await reply.get_by_role("link", name="Inspect turn").click()
        await page.reload()
        [row] = (await turns.records.find()).turns
        assert page.url.endswith(f"#turn={row.correlation_id}")
        await expect(region(page, "Plan")).to_contain_text('s1weather{ "city": "Oslo" }')
        await expect(region(page, "Verdicts")).to_contain_text("permissions1 weatherallow")
        await expect(region(page, "Verdicts")).to_contain_text("model outputselectorallow")
        await expect(page.locator(".facts")).to_contain_text(f"${sum(m.cost_usd for m in row.models):.4f}")
        await expect(region(page, "Tokens and cost").get_by_role("row")).to_have_count(1 + len(llm.calls))
        await (call := page.locator(".span.model").last).click()
        await expect(call).to_contain_text(llm.calls[-1].system)
        await expect(call).to_contain_text("ResponseIt is mild.")
        await expect(reply).to_contain_text("It is mild.")


async def test_only_the_approved_step_runs_also_after_a_reload(visit):
    turns, sent = mailer(2**63 - 1, "b\u202eob")
    async with visit(turns) as page:
        reply = await say(page, "Mail both")
        await expect(reply.locator(".ask")).to_have_count(2)
        await page.reload()
        first, second = reply.locator(".ask").first, reply.locator(".ask").last
        await expect(first).to_contain_text('"to": 9223372036854775807')
        await expect(second).to_contain_text(r'"to": "b\u202eob"')
        await expect(reply.locator(".text")).to_have_text("I need your approval before I go on.")
        await button(first, "Approve").click()
        await expect(second).to_be_focused()
        assert sent == []
        await button(second, "Decline").click()
        await expect(reply.locator(".card .badge")).to_have_text(["ok", "declined"])
        await reply.get_by_role("link").click()
        await expect(region(page, "Waterfall")).to_contain_text(
            re.compile("awaiting approval.*paused.*resumed.*declined")
        )
    assert sent == [2**63 - 1]


async def test_a_whole_visit_by_keyboard_alone(visit):
    turns, sent = mailer("bob")
    async with visit(turns, "/") as page:
        keys = page.keyboard
        await expect(page.get_by_label("Token")).to_be_focused()
        await keys.type("a wrong tökén 好\n")
        await expect(page.get_by_role("alert")).to_contain_text("That token was refused")
        await expect(page.get_by_label("Token")).to_be_focused()
        await keys.type(f"{TOKEN}\n")
        await expect(page.get_by_text("No turns yet")).to_be_visible()
        await expect(button(page, "Send")).to_be_enabled()
        await tab_to(page, button(page, "Chat"))
        await keys.press("Enter")
        await keys.type("Mail Bob\n")
        await expect(page.get_by_role("status")).to_contain_text("needs approval")
        await keys.press("Enter")
        await tab_to(page, button(page, "Approve"), "Shift+Tab")
        assert sent == []
        await keys.press("Enter")
        await expect(page.get_by_role("status")).to_have_text("It is sent. (completed)")
        await expect(page.get_by_label("Message", exact=True)).to_be_focused()

        await tab_to(page, page.get_by_label("User"))
        await keys.type("viewer\n")
        await expect(page.get_by_role("link", name="Clear the filters")).to_be_visible()
        await tab_to(page, row := page.get_by_role("link", name="Mail Bob"))
        await keys.press("Enter")
        await expect(page.locator("#turn h2")).to_be_focused()
        await tab_to(page, page.locator(".span.step.good summary"))
        await keys.press("Space")
        await expect(page.locator(".span.step.good")).to_contain_text("Resultqueued")
        await tab_to(page, page.get_by_role("link", name="All turns"), "Shift+Tab")
        await keys.press("Enter")
        await expect(row).to_be_focused()
        await expect(page.get_by_label("User")).to_have_value("viewer")
    assert sent == ["bob"]


async def test_filters_and_pages_live_in_the_address(visit):
    turns, _ = mailer("bob", clock=(clock := Clock()))
    await turns.run("Paused", user="bob")
    for number in range(52):
        clock.advance(minutes=1)
        await turns.run(" ", user="ada", correlation_id=f"empty-{number}")
    app = viewer_app(turns, token=TOKEN, chat=False)
    async with visit(app, timezone_id="Asia/Tokyo") as page:
        rows = page.locator("#rows tbody tr")
        await expect(rows).to_have_count(50)
        await expect(region(page, "Chat")).to_be_hidden()
        await page.get_by_role("link", name="Older").click()
        await expect(rows).to_have_count(3)
        await page.go_back()
        for label, value, found in [
            ("User", "bob", 1),
            ("Tool", "mail.send", 1),
            ("Before", "2027-01-01T18:04", 4),
            ("From", "2027-01-01T18:50", 3),
        ]:
            await expect(rows).to_have_count(50)
            await page.get_by_label(label).fill(value)
            await button(page, "Search").click()
            await page.reload()
            await expect(rows).to_have_count(found)
            await expect(page.get_by_label(label)).to_have_value(value)
            await page.get_by_role("link", name="Clear the filters").click()
        await expect(rows).to_have_count(50)
        await page.get_by_label("Status").select_option("failed")
        await button(page, "Search").click()
        await expect(page.get_by_text("No turn matches")).to_be_visible()
        for typed, shown in [(" empty-7 ", "empty_message"), ("nothing", "No such turn")]:
            await page.get_by_label("Correlation id").fill(typed)
            await button(page, "Open").click()
            await expect(page.locator("#record")).to_contain_text(shown)


async def test_the_list_leads_back_takes_a_date_alone_and_fits_beside_the_chat(visit):
    turns, _ = mailer("bob", clock=(clock := Clock()))
    for number in range(100):
        clock.advance(hours=1)
        await turns.run(" ", user="ada", correlation_id=f"empty-{number}")
    clock.advance(hours=1)
    await turns.run("A long message. " * 20, user="somebody.with.a.long.name@example.com")
    async with visit(turns, viewport={"width": 1024, "height": 768}, timezone_id="UTC") as page:
        rows, pages = page.locator("#rows tbody tr"), page.get_by_role("navigation", name="Pages", exact=True)
        await expect(rows.first.get_by_role("cell").last).to_be_in_viewport(ratio=1)
        assert await too_wide(page) == []
        for step, first in [("Older", "empty-50"), ("Older", "empty-0"), ("Newer", "empty-50")]:
            await pages.get_by_role("link", name=step).click()
            await expect(rows.first.get_by_role("link")).to_have_attribute("href", f"#turn={first}")
        await pages.get_by_role("link", name="Newer").click()
        await expect(rows.first).to_contain_text("A long message")
        await page.get_by_label("From").fill("2027-02-31")
        await expect(page.locator("#filters input:invalid")).to_have_count(1)
        await page.get_by_label("From").fill("2027-01-02")
        await page.get_by_label("Before").fill("2027-01-03")
        await button(page, "Search").click()
        await expect(rows).to_have_count(24)
        await expect(page.get_by_label("From")).to_have_value("2027-01-02")
        await page.goto("/#until=2027-01-02")
        await expect(rows).to_have_count(14)


async def test_a_turn_that_went_wrong_says_why_at_the_top(visit):
    @tool(read_only=True)
    def lookup(name: str) -> str:
        """Look a customer up."""
        raise KeyError("customer_id")

    def erase() -> None:
        """Erase all."""

    llm = scripted(("lookup", {"name": "ada"}), ("erase", {}), ("lookup", {"name": "eve"}))
    gate = {"deny": ["erase"], "check": lambda user, agent, tool, args: args["name"] != "eve"}
    await (turns := pipeline(llm, [lookup, erase], gate)).run("Hi", user="ada", correlation_id="bad")
    async with visit(turns, f"/#token={TOKEN}&turn=bad") as page:
        await expect(page.locator("#record > :first-child p")).to_contain_text(
            ["KeyError: 'customer_id'", "it matches deny", 'check refused the arguments {"name": "eve"}']
        )
        await expect(region(page, "Verdicts")).to_contain_text("refusethe gate's check did not pass")
        await expect(page.get_by_role("link", name="Open its chat")).to_be_hidden()


async def test_recorded_markup_stays_text_and_fits_a_narrow_window(visit):
    def echo(text):
        return {MARKUP: text, "long": "x" * 500}

    def broken():
        raise ToolError(MARKUP)

    named = MARKUP.replace(" ", "/")
    tools = [
        Tool(
            name=named,
            description=MARKUP,
            parameters={"type": "object", "properties": {"text": {}}},
            handler=echo,
        ),
        tool(read_only=True)(broken),
    ]
    llm = scripted((named, {"text": MARKUP}), ("broken", {}), (MARKUP, {}), composer=MARKUP, model=MARKUP)
    turns = pipeline(llm, tools, {"confirm": [named]})
    await turns.run(MARKUP, user=MARKUP, correlation_id=MARKUP)
    await turns.resume(MARKUP, user=MARKUP, approve=["s1"])

    async def check(place, *texts):
        for text in texts:
            await expect(place).to_contain_text(text)
        while await (closed := page.locator("details:not(:has(.body))")).count():
            await closed.evaluate_all("all => all.forEach(each => each.open = true)")
        await expect(page.locator("main img, #injected")).to_have_count(0)
        assert await too_wide(page) == []

    async with visit(turns, viewport={"width": 360, "height": 700}, color_scheme="dark") as page:
        reply = await say(page, MARKUP)
        await check(reply, named)
        await button(reply, "Approve").click()
        await check(reply, "degraded", MARKUP)
        await button(page, "Inspector").click()
        await check(row := page.get_by_role("row").last, named)
        await expect(row.locator(".user")).to_have_text(MARKUP)
        await row.get_by_role("link", name=MARKUP).click()
        await expect(page.locator("#turn h2")).to_have_text(f"Turn {MARKUP}")
        await check(region(page, "Waterfall"), f"model {MARKUP}", f"s1 {named}", "tool error")


async def test_turns_that_are_blocked_ask_fail_or_are_refused_say_so(visit):
    need = {"tool_id": "weather", "arg": "city", "question": "Which city?"}
    llm = scripted(selector=[plan(inputs_needed=[need]), plan()], composer=ModelError("no credit"))
    turns = pipeline(
        llm,
        [
            Tool(
                name="weather",
                description="Get the weather.",
                parameters={"type": "object", "properties": {"city": {}}, "required": ["city"]},
                handler=dict,
            )
        ],
        screens=[KeywordScreen(["fire"], reply="Call 112.")],
        rate_limiter=RateLimiter(turns="2/hour"),
    )
    async with visit(turns) as page:
        for message, said, recorded in [
            ("Fire!", "Call 112.blocked", "block"),
            ("Weather?", "Waiting for city of weatherneeds input", "weather: city Which city?"),
            ("Oslo", "failed", "ModelError: no credit"),
        ]:
            await expect(reply := await say(page, message)).to_contain_text(said)
            await reply.get_by_role("link").click()
            await expect(page.locator(".exchange")).to_contain_text(message)
            await expect(page.locator("#record")).to_contain_text(recorded)
        await say(page, "Again")
        await expect(page.get_by_role("alert")).to_contain_text("Not sent. Too many requests")
        await expect(page.get_by_label("Message", exact=True)).to_have_value("Again")


async def test_a_pipeline_with_no_model_says_so(visit):
    async with visit(pipeline(None)) as page:
        await expect((await say(page, "Hi")).get_by_role("alert")).to_contain_text("The server failed")
        await page.get_by_role("link", name="Inspect turn").click()
        await expect(page.locator("#record .problem")).to_contain_text("TOOL_AWARE_MODEL")


async def test_a_turn_with_a_picked_agent_can_be_stopped(visit):
    async def hang(call):
        await asyncio.Event().wait()

    turns = pipeline(scripted(router=NO_TOOLS, composer=hang), agents=[Agent("clerk")])
    async with visit(turns) as page:
        await page.get_by_label("Agent").select_option("clerk")
        await expect(reply := await say(page, "Hi")).to_contain_text("Writing")
        await button(page, "Stop").click()
        await expect(reply.locator(".badge")).to_have_text("cancelled")
        await button(page, "New chat").click()
        await expect(page.get_by_role("article")).to_have_count(0)
    assert (await turns.records.find()).turns[0].agent_id == "clerk"


async def test_a_mounted_inspector_says_when_to_sign_in_and_when_the_store_is_down(visit):
    class Flaky(MemoryStore):
        down = True

        async def find_turns(self, *query):
            if self.down:
                raise ConnectionError
            return await super().find_turns(*query)

    def current_user(request: Request):
        if "name" not in request.cookies:
            raise HTTPException(303, headers={"Location": "/login"})
        return request.cookies["name"]

    app, turns = FastAPI(), pipeline(scripted(), store=(store := Flaky()))
    app.include_router(inspector_router(turns, user=current_user), prefix="/staff")
    for name in ("ada", "bob"):
        await turns.run(f"I am {name}", user=name)
    async with visit(app, "/staff/inspector") as page:
        await expect(page.get_by_role("alert")).to_contain_text("Sign in to the application")
        await page.context.add_cookies([{"name": "name", "value": "ada", "url": page.url}])
        await button(page, "Try again").click()
        await expect(page.get_by_role("alert")).to_contain_text("Check the database")
        store.down = False
        await button(page, "Try again").click()
        await expect(page.locator("#rows a")).to_have_text(["I am ada"])
