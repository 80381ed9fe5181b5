"""The tools and the questions, which are the same for every library."""

import inspect
import random
from collections import Counter
from itertools import product
from typing import Literal

from typing_extensions import TypedDict

# By case: the message about order number {0}, and how many orders from that one on must be looked up.
CASES = {
    "no tool": ("Thanks, that settles case {0}. What does an order's status usually tell me?", 0),
    "one tool": ("What is the status of order {0}?", 1),
    "five independent": ("What is the status of each of the orders {0}, {1}, {2}, {3} and {4}?", 5),
    "chain of three": ("Order {0} was replaced twice. What is the status of the last replacement?", 3),
}
REPLY = (
    "Here is what I found for {0}. A shipped order has left the warehouse and is with the carrier, and it "
    "usually arrives within three working days. Tell me if you would like to change the address."
)


def message(case: str, number: int) -> str:
    return CASES[case][0].format(*range(number, number + 5))


def orders(case: str, number: int) -> range:
    return range(number, number + CASES[case][1])


def tracking(number: int) -> str:
    """Stands only in the tool's result, so the server can tell that the result reached it."""
    return f"TRK-{number:x}-EU"


class Order(TypedDict):
    number: int
    status: str
    carrier: str
    tracking: str
    replaced_by: int


class Record(TypedDict):
    id: str
    name: str
    updated: str


lookups: Counter[int] = Counter()


async def get_order(number: int) -> Order:
    """Look up an order's status, its carrier and the order that replaced it.

    Args:
        number: The order's number, as printed on the receipt.
    """
    lookups[number] += 1
    return Order(
        number=number, status="shipped", carrier="DHL", tracking=tracking(number), replaced_by=number + 1
    )


_SYSTEMS = {
    "crm": "the customer database",
    "billing": "the billing system",
    "support": "the help desk",
    "shop": "the web shop",
    "warehouse": "the stock system",
    "hr": "the staff directory",
    "wiki": "the company wiki",
    "projects": "the project tracker",
}
# Of 1,000 tools, 72 others are about orders too, so that a search for `get_order` has rivals.
_THINGS = (
    *("account", "contact", "invoice", "ticket", "shipment", "product", "report", "document", "task"),
    *("comment", "contract", "payment", "order", "meeting"),
)
_ACTIONS = {
    "get": "Fetch one {0} from {1}, with all of its fields.",
    "list": "List {0}s in {1}, newest first. Long lists come in pages.",
    "search": "Search {1} for {0}s that match some words, and return the best matches.",
    "create": "Create a new {0} in {1} and return it.",
    "update": "Change a {0} in {1}. Fields that are left out keep their values.",
    "delete": "Delete a {0} from {1}. This cannot be undone.",
    "export": "Export {0}s from {1} to a file, and return a link that lasts for a day.",
    "assign": "Hand a {0} in {1} to another owner, and notify both of them.",
    "archive": "Archive a {0} in {1}, so that it no longer shows in lists.",
}
_PARAMETERS = (
    ("query", str, "Words to look for in the {0}'s name and text."),
    ("owner", str, "The user name of the {0}'s owner."),
    ("status", Literal["open", "pending", "closed"], "The {0}'s current status."),
    ("since", str, "The earliest day to include, as YYYY-MM-DD."),
    ("limit", int, "The most {0}s to return."),
    ("labels", list[str], "Labels that the {0} carries."),
    ("amount", float, "An amount in the account's currency."),
    ("notify", bool, "Whether to send a notice to those who follow the {0}."),
    ("note", str, "A remark for the {0}'s history."),
    ("priority", Literal["low", "normal", "high", "urgent"], "How soon the {0} needs attention."),
)


def tools(count: int) -> list:
    """`get_order` and `count - 1` others: typed async functions with docstrings and 1 to 5 parameters."""
    rng = random.Random(6)
    kinds = rng.sample(list(product(_SYSTEMS, _ACTIONS, _THINGS)), count - 1)
    return [get_order, *(_function(rng, *kind) for kind in kinds)]


def _function(rng: random.Random, system: str, action: str, thing: str):
    async def function(**arguments):
        raise AssertionError("no case calls this tool")

    fields = [(f"{thing}_id", str, "The {0}'s id."), *rng.sample(_PARAMETERS, rng.randint(0, 4))]
    required = rng.randint(1, 2)
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=hint)
        if index < required
        else inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=hint | None, default=None)
        for index, (name, hint, _) in enumerate(fields)
    ]
    lines = "".join(f"    {name}: {text.format(thing)}\n" for name, _, text in fields)
    function.__name__ = function.__qualname__ = f"{system}_{action}_{thing}"
    function.__doc__ = f"{_ACTIONS[action].format(thing, _SYSTEMS[system])}\n\nArgs:\n{lines}"
    function.__signature__ = inspect.Signature(parameters, return_annotation=Record)
    function.__annotations__ = {**{p.name: p.annotation for p in parameters}, "return": Record}
    return function
