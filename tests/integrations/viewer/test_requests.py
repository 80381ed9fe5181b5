"""A tool's questions and a server's sign-in, in real Chromium."""

from playwright.async_api import expect

from tests.support.mcp_account_server import notes_server
from tests.support.turns import pipeline, plan, scripted
from tests.support.viewer_page import IN_A_BROWSER, button, say
from toolaware import ToolContext, tool
from toolaware.tools import MCPServer, NeedsUser, OAuth

pytestmark = IN_A_BROWSER

FORM = {
    "type": "object",
    "properties": {
        "seats": {"type": "integer", "minimum": 1, "title": "Seats"},
        "area": {"oneOf": [{"const": 1, "title": "Inside"}, {"const": 2, "title": "Terrace"}], "default": 2},
        "extras": {"type": "array", "items": {"enum": ["cake", "wine"]}},
        "dog": {"type": "boolean"},
        "note": {"type": "string"},
    },
    "required": ["seats"],
}


async def test_a_tools_question_is_a_form_whose_words_stay_text_and_its_link_can_be_declined(visit):
    answers = []

    @tool(read_only=True)
    def book(ctx: ToolContext) -> str:
        """Book a table."""
        if ctx.answer is None and answers:
            raise NeedsUser("Pay the deposit", url="https://pay.example/1?a=b")
        if ctx.answer is None:
            raise NeedsUser("**How many?** [Click](https://evil.example)", form=FORM)
        answers.append(ctx.answer.values)
        return "noted"

    async with visit(pipeline(scripted(("book", {})), [book])) as page:
        card = (reply := await say(page, "Book")).get_by_role("group", name="Request of book")
        await expect(card).to_contain_text("**How many?** [Click](https://evil.example)")
        await expect(reply.get_by_role("link")).to_have_text(["Inspect turn"])
        await expect(reply.locator(".text")).to_be_empty()  # the card says it all
        await card.get_by_label("extras").select_option(["cake", "wine"])
        await card.get_by_label("dog").select_option("No")
        await card.get_by_label("Seats").fill("0")
        await button(card, "Submit").click()
        await expect(card.get_by_role("alert")).to_contain_text("still waits")
        await card.get_by_label("Seats").fill("4")
        await button(card, "Submit").click()
        await expect(reply).to_contain_text("completed")

        await say(page, "Pay")
        await expect(card.get_by_role("link", name="Open pay.example")).to_have_attribute(
            "href", "https://pay.example/1?a=b"
        )
        await button(card, "Decline").click()
        await expect(reply.locator(".card .badge")).to_have_text("declined")
    assert answers == [{"seats": 4, "area": 2, "extras": ["cake", "wine"], "dog": False}]


async def test_a_sign_in_comes_back_to_its_chat_and_the_turn_goes_on(visit):
    def select(request):
        return plan(("notes.whoami" if "notes.whoami" in request.text else "notes.sign_in", {}))

    async with pipeline(scripted(selector=select)) as turns:
        with notes_server() as notes:
            async with visit(turns, elsewhere=notes.accounts.address) as page:
                callback = f"{page.url.partition('/#')[0].rstrip('/')}/api/chat/sign-in"
                turns.registry.register(
                    MCPServer("notes", url=notes.url, read_only=["whoami"], auth=OAuth(callback))
                )
                link = (reply := await say(page, "Who am I?")).get_by_role(
                    "link", name="Sign in at 127.0.0.1"
                )
                login = await page.request.get(await link.get_attribute("href"), max_redirects=0)
                await page.goto(
                    f"{login.headers['location']}&account=ada"
                )  # the server has no form to fill in
                await expect(reply).to_contain_text("completed")
                await reply.locator("summary").last.click()
                await expect(reply).to_contain_text('"account": "ada"')
                assert "code" not in page.url
