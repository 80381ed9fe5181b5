"""A shop in which small refunds always run, large ones wait for a supervisor, and the largest are refused."""

from tests.support.looping import Looping
from tests.support.turns import KEY
from toolaware import Tool, ToolContext, User
from toolaware.guards import Allow, Ask, Deny

ADA, SAM = User("ada"), User("sam", ["supervisor"])
MAIL = ("mail", {})
AMOUNT = {"type": "object", "properties": {"amount": {"type": "integer"}}}


def refund(amount):
    return "refund", {"amount": amount}


def check(user, agent, tool, args):
    amount = args.get("amount", 100)
    if amount > 1000:
        return Deny("The limit is 1,000.")
    if amount > 200:
        return Ask("Over 200.", by="supervisor")
    if amount > 100:
        return Ask("Over 100.")
    return Allow() if amount < 20 else True


def shop(done, *script, **refunds):
    """The keywords of `pipeline`, on a scripted model. Each refund is added to `done`, with its user."""

    async def pay(amount, ctx: ToolContext):
        done.append((amount, ctx.user.id))
        return "receipt 7"

    tools = [
        Tool("refund", parameters=AMOUNT, untrusted=[], **{"handler": pay, **refunds}),
        Tool("mail", handler=lambda: "Refund it", read_only=True),
    ]
    return {"llm": Looping(*script), "tools": tools, "gate": {"check": check}, "secret_key": KEY}
