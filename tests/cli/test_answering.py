"""The chat asks for what a tool needs from the user."""

import asyncio
import re

import pytest

from tests.support.mcp_account_server import CALLBACK, browse, notes_server
from tests.support.refunds import SAM, refund, shop
from tests.support.turns import pipeline, plan, scripted
from toolaware import ToolContext, tool
from toolaware.cli import terminal
from toolaware.cli.running import wait
from toolaware.tools import MCPServer, NeedsUser, OAuth

COLOURS = [{"const": "#f00", "title": "Red"}, {"const": "#00f", "title": "Blue"}]
FORM = {
    "properties": {
        "count": {"type": "integer", "title": "How \x1b[2Jmany"},
        "code": {"type": "string"},
        "gift": {"type": "boolean"},
        "colours": {"type": "array", "items": {"anyOf": COLOURS}},
    },
    "required": ["count"],
}


def asking(host, **request):
    @tool
    def order(ctx: ToolContext):
        if ctx.answer is None:
            raise NeedsUser("Tell me", **request)
        host.outbox.append(ctx.answer.values)

    host.build(("order", {}), tools=[order])


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        (
            "y\n2\n007\nno\nRed, Blue\n",
            [{"count": 2, "code": "007", "gift": False, "colours": ["#f00", "#00f"]}],
        ),
        ("y\nNaN\n\n\n\ny\n3\n\n\n\n", [{"count": 3}]),
        ("n\n", []),
        ("y\n2\n", []),
    ],
    ids=["typed values", "a bad one is asked again", "declined", "input ends"],
)
def test_a_form_is_filled_in_field_by_field(cli, host, typed, sent):
    asking(host, form=FORM)
    done = cli("chat", "-p", "host", typed=f"Order\n{typed}")
    assert (host.outbox, "\x1b[2J" in done.stdout) == (sent, False)
    assert ("is not of type 'integer'" in done.stdout) == ("NaN" in typed)


@pytest.mark.parametrize(("typed", "sent"), [("y\n", [{}]), ("\n", [])])
def test_a_link_waits_for_the_users_word(cli, host, typed, sent):
    asking(host, url="https://pay.example/1")
    shown = cli("chat", "-p", "host", typed=f"Order\n{typed}/why\n").stdout
    assert all(each in shown for each in ("https://pay.example/1", "needs the user (link)", "answered: s1.1"))
    assert host.outbox == sent


@pytest.mark.heavy
def test_a_sign_in_takes_the_address_that_the_browser_ended_at(cli, host, monkeypatch):
    def lines():
        yield from ("Save it", "yes")
        [waiting] = host.pipeline.sync.approvals("ada")
        yield asyncio.run(browse(waiting.pending[0].request.url, "ada"))

    typed = lines()
    monkeypatch.setattr(terminal, "ask", lambda _: next(typed, None))
    with notes_server() as notes:
        llm = scripted(selector=[plan(("notes.sign_in", {})), plan(("notes.save", {"text": "hi"}))])
        host.build(llm=llm, tools=[MCPServer("notes", url=notes.url, auth=OAuth(CALLBACK))])
        done = cli("chat", "-p", "host", "--user", "ada")
    assert (notes.done, "status: completed" in done.stdout) == ([("ada", "hi")], True)


@pytest.mark.heavy
def test_a_step_for_a_role_asks_nothing_here_and_its_outcome_is_shown_when_it_comes(cli, host, monkeypatch):
    done, prompts = [], []
    host.pipeline = pipeline(
        **shop(done, refund(5), refund(2000), "No.", refund(500), "Hello.", "It is back.", "Bye.")
    )

    def typing():
        yield from ("Refund", "Refund less", "yes")
        (waiting,) = wait(host.pipeline.approvals(SAM))
        assert done == [(5, "ada")]
        wait(host.pipeline.resume(waiting.correlation_id, user=SAM, approve=["s1"]))
        yield from ("Thanks", "", None)

    lines = typing()
    monkeypatch.setattr(terminal, "ask", lambda prompt: prompts.append(prompt) or next(lines))
    shown = cli("chat", "-p", "host", "--user", "ada").stdout
    said = re.findall(r"The limit is 1,000|somebody else|Hello\.|It is back|Bye", shown)
    assert said[-4:] == ["somebody else", "Hello.", "It is back", "Bye"] and "The limit is 1,000" in said
    assert (set(prompts), done[1:]) == ({"\n> "}, [(500, "ada")])
