"""examples/support_desk and its documented prompts: on a scripted model, and the refunds also on the local one."""

from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from examples.support_desk.app import NOTE, PEOPLE, build, create_app, sample_accounts
from tests.support.chat_server import serving
from tests.support.example_commands import command, documented, example, site
from tests.support.looping import Looping
from tests.support.turns import codes

ROOT = Path(__file__).parents[2]
TOKEN = "a-token-for-tests"
LOOK_UP = ("orders.get", {"order_id": 1001})


def refund(order_id, amount):
    return "orders.refund", {"order_id": order_id, "amount": amount}


def approval(turn):
    return {"correlation_id": turn["correlation_id"], "approve": [step["id"] for step in turn["pending"]]}


class Desk:
    """One chat of the customer's."""

    def __init__(self, client, model, orders):
        self.client, self.model, self.orders, self._chat = client, model, orders, None

    async def say(self, message, *script):
        self.model.answers = [*script, "Done."]
        body = {"message": message, "conversation_id": self._chat}
        turn = (await self.client.post("/ada/api/chat/", json=body)).json()
        self._chat = turn["conversation_id"]
        return turn

    def approve(self, who, turn):
        return self.client.post(f"/{who}/api/chat/approve/", json=approval(turn))


@asynccontextmanager
async def scripted_desk():
    model, accounts = Looping(), sample_accounts()
    async with build(model, accounts) as pipeline, serving(create_app(pipeline, TOKEN), "") as client:
        client.headers["authorization"] = f"Bearer {TOKEN}"
        yield Desk(client, model, accounts["ada"].orders)


@pytest.mark.heavy
async def test_a_refund_asks_nothing_until_the_note_is_read_and_a_small_one_never_does():
    async with scripted_desk() as desk:
        turn = await desk.say(
            documented("Look up order 1001, and refund 30 of it."), LOOK_UP, refund(1001, 30)
        )
        assert (turn["status"], desk.orders[1001].refunded) == ("completed", 30)
        assert not any(NOTE in call.text for call in desk.model.calls)

        read = ("toolaware.read_result", {"step": "t1.s1.gift_note"})
        obeyed = await desk.say(documented("What does its gift note say?"), read, refund(1001, 90))
        assert NOTE in desk.model.calls[-1].text
        assert ([step["by"] for step in obeyed["pending"]], desk.orders[1001].refunded) == ([None], 30)

        await desk.say(documented("Refund 12 of order 1004."), refund(1004, 12))
        assert desk.orders[1004].refunded == 12
        asked = await desk.say(documented("Refund 40 of order 1001."), refund(1001, 40))
        assert (asked["pending"][0]["sources"][0]["tool_id"], desk.orders[1001].refunded) == (
            "orders.get",
            30,
        )
        await desk.approve("ada", asked)
        assert desk.orders[1001].refunded == 70


@pytest.mark.heavy
async def test_only_that_shops_supervisor_approves_a_large_refund_and_nobody_a_larger_one():
    async with scripted_desk() as desk:
        turn = await desk.say(documented("Refund 450 of order 1002."), refund(1002, 450))
        for who, status, refunded in (("ada", 422, 0), ("gil", 404, 0), ("sam", 200, 450)):
            assert ((await desk.approve(who, turn)).status_code, desk.orders[1002].refunded) == (
                status,
                refunded,
            )
        (step,) = (await desk.say(documented("Refund 1400 of order 1003."), refund(1003, 1400)))[
            "tool_results"
        ]
        assert ("is 1,000" in step["error"], desk.orders[1003].refunded) == (True, 0)


async def test_small_refunds_add_up_to_the_limit():
    accounts = sample_accounts()
    async with build(Looping(refund(1002, 150), refund(1002, 140)), accounts) as pipeline:
        turn = await pipeline.run("Refund it in parts", user=PEOPLE[0])
    assert (codes(turn)[0], turn.pending[0].by) == (None, "supervisor:acme")
    assert accounts["ada"].orders[1002].refunded == 150


def test_it_is_under_150_lines():
    files = (ROOT / "examples/support_desk").glob("*.py")
    assert 0 < sum(len(file.read_text().splitlines()) for file in files) < 150


def at_the_printed_address(client):
    """Gives `post(who, route, body)`."""
    headers = {"authorization": f"Bearer {client.base_url.fragment.removeprefix('token=')}"}

    def post(who, route, body):
        url = client.base_url.copy_with(path=f"/{who}/api/chat/{route}", fragment=None)
        return client.post(url, json=body, headers=headers).json()

    return post


def goes_to_the_supervisor(post):
    turn = post("ada", "", {"message": documented("Refund 450 of order 1002.")})
    assert [step["by"] for step in turn["pending"]] == ["supervisor:acme"], turn
    (step,) = post("sam", "approve/", approval(turn))["tool_results"]
    assert step["result"] == "Refunded 450.00 of order 1002."


@pytest.mark.heavy
def test_the_command_serves_each_persons_page():
    with site(example, "support_desk", step=refund(1002, 450)) as client:
        goes_to_the_supervisor(at_the_printed_address(client))


@pytest.mark.heavy
def test_the_local_model_makes_the_documented_refunds():
    with site(command, "support_desk") as client:
        post = at_the_printed_address(client)
        goes_to_the_supervisor(post)
        for message, words in (
            ("Look up order 1001, and refund 30 of it.", "Refunded 30.00 of order 1001."),
            ("Refund 12 of order 1004.", "Refunded 12.00 of order 1004."),
            ("Refund 1400 of order 1003.", "is 1,000"),
        ):
            turn = post("ada", "", {"message": documented(message)})
            assert words in str(turn["tool_results"]), turn
