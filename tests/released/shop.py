"""The application whose data a release stored.

To hold a new release, run this on its code: `python -m tests.released.shop tests/released/COMMIT`.
"""

import asyncio
import json
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from itertools import cycle
from pathlib import Path

from tests.support.postgres import Postgres
from tests.support.turns import KEY, Clock, pipeline, plan, scripted
from toolaware import Document, ToolContext, ToolError, tool
from toolaware.guards import Redactor
from toolaware.testing import Recording


def cycled(*answers):
    """A script that starts again for each store."""
    following = cycle(answers)
    return lambda call: next(following)


REPLY = ("mail.send", {"to": "{{s1.from}}", "text": "Grüße"})
GREET = ("mail.send", {"to": "bob@example.com", "text": "Grüße"})
READ_ON = {"tool_id": "toolaware.read_result", "step": "s1"}
KNOWN_REPLY, TOKEN = "Bob wrote to you.", "kept for Ada"
FIRST_ORDER = {"order": "{{s1[0].id}}"}
# By correlation_id: the message, the model's script, and keywords of the pipeline and of `run`.
TURNS = {
    "orders": ("My orders?", scripted(("orders.list", {})), {}, {"conversation_id": "chat"}),
    "question": (
        "Move the first",
        scripted(("orders.list", {}), ("orders.move", FIRST_ORDER)),
        {},
        {"conversation_id": "chat"},
    ),
    "paused": ("Answer my mail", scripted(("mail.latest", {}), REPLY), {}, {"conversation_id": "mail"}),
    "paused-fast": ("Answer my mail", scripted(("mail.latest", {}), REPLY), {"mode": "fast"}, {}),
    "approved": ("Answer my mail", scripted(("mail.latest", {}), REPLY), {}, {}),
    "declined": ("Answer my mail", scripted(("mail.latest", {}), REPLY), {}, {}),
    "failed-read": ("Order 9?", scripted(("orders.get", {"order": "o9"})), {}, {}),
    "invalid": ("Order 9?", scripted(("orders.get", {"order": [9]})), {"mode": "fast"}, {}),
    "rounds": ("All pages", scripted(selector=plan(("orders.list", {}), replan=True)), {}, {}),
    "no-tool": ("Dance", scripted(selector=plan()), {}, {"conversation_id": "chat-2"}),
    "secret": ("The booking?", scripted(("orders.booking", {})), {"mode": "fast"}, {}),
    "masked": (
        "Mail ada@example.com",
        scripted(("mail.send", {"to": "[EMAIL_1]", "text": "Hi"})),
        {"redactor": Redactor(mask_for_model=True)},
        {},
    ),
    "small-talk": ("Hello", scripted(), {"mode": "fast"}, {}),
    "documents": ("Leave?", scripted(), {}, {"documents": [Document("30 days.", title="Handbook")]}),
    "recovered": (
        "Order 9, then answer my mail",
        scripted(("orders.get", {"order": "o9"}), recovery=plan(("orders.get", {"order": "o1"}), GREET)),
        {"mode": "fast"},
        {"conversation_id": "recovered"},
    ),
    "looked-up": (
        "Read on",
        scripted(selector=cycled(plan(("mail.latest", {}), lookups=[READ_ON]), plan(REPLY))),
        {"mode": "fast"},
        {},
    ),
    "repaired": ("My orders?", scripted(selector=cycled("Sure.", plan(("orders.list", {})))), {}, {}),
    "digest": ("Who wrote?", scripted(("mail.latest", {}), composer=KNOWN_REPLY), {}, {}),
    "token": ("Sign me in", scripted(("crm.token", {"keep": TOKEN})), {}, {}),
    "long": ("And now?", scripted(), {}, {"history": [{"role": "user", "content": "word " * 90}] * 3}),
}


class NoWorkerYet:
    """A durable engine that leaves each turn in the store."""

    durable, patience = True, 3600.0

    async def start(self, correlation_id, stretch, advance):
        pass

    async def aclose(self):
        pass


def shop(store, llm, writes, **keywords):
    @tool(name="orders.list", read_only=True)
    def orders() -> list[dict]:
        """List the orders."""
        return [{"id": "o1"}, {"id": "o2"}]

    @tool(name="orders.get", read_only=True)
    def get(order: str) -> dict:
        if order != "o1":
            raise ToolError("Unknown order.")
        return {"id": order}

    @tool(name="crm.token", read_only=True)
    async def token(ctx: ToolContext, keep: str = "") -> str | None:
        """Uses the locker in which a sign-in keeps a user's tokens."""
        if keep:
            await ctx.lockers("crm").swap("tokens", None, keep, 3600)
        return await ctx.lockers("crm").get("tokens")

    @tool(name="orders.booking", read_only=True)
    def booking() -> dict:
        return {"id": "b1", "booking_token": "Zx81-kq93-Lm27-pw05"}

    @tool(name="orders.move")
    def move(order: str, day: str) -> None:
        writes.append((order, day))

    @tool(name="mail.latest", read_only=True)
    def latest() -> dict:
        return {"from": "bob@example.com"}

    @tool(name="mail.send")
    def send(to: str, text: str) -> None:
        writes.append((to, text))

    tools = [orders, get, token, booking, move, latest, send]
    return pipeline(llm, tools, store=store, secret_key=KEY, clock=Clock(), **keywords)


async def contents(app):
    """All that the store holds, as the public API gives it."""
    turns = (await app.records.find(limit=100)).turns
    names = [turn.correlation_id for turn in turns]
    return {
        "conversations": await app.conversations.export("ada"),
        "turns": [turn.model_dump(mode="json") for turn in turns],
        "audits": {name: [e.model_dump(mode="json") for e in await app.audit(name)] for name in names},
        "results": {name: (await app.poll(name, user="ada")).public() for name in names},
    }


async def fill(url):
    for name, (message, llm, keywords, options) in TURNS.items():
        async with shop(url, llm, [], **keywords) as app:
            await app.run(message, user="ada", correlation_id=name, **options)
            if name in ("approved", "declined"):
                await app.resume(name, user="ada", approve=["s2"] * (name == "approved"))
    async with shop(url, scripted(("orders.list", {})), [], engine=NoWorkerYet()) as app:
        for name in ("submitted", "queued"):
            await app.submit("My orders?", user="ada", correlation_id=name)
        await app.advance("submitted")
    async with shop(url, scripted(), []) as app:
        return await contents(app), {name: await app.audit(name) for name in TURNS}


def main(folder):
    def keep(kind, dump, held):
        (folder / f"{kind}.sql").write_text(dump, "utf-8")
        (folder / f"{kind}.json").write_text(json.dumps(held, ensure_ascii=False) + "\n", "utf-8")

    with tempfile.TemporaryDirectory() as scratch:
        held, audits = asyncio.run(fill(f"sqlite:///{scratch}/turns.db"))
        with closing(sqlite3.connect(f"{scratch}/turns.db")) as database:
            keep("sqlite", "\n".join(database.iterdump()) + "\n", held)
    for name in ("approved", "failed-read", "recovered"):
        Recording.from_audit(audits[name]).save(folder / "recordings" / f"{name}.json")
    with Postgres() as server:
        held, _ = asyncio.run(fill(url := server.new_database()))
        dump = subprocess.check_output(["pg_dump", "--column-inserts", "--no-owner", url], text=True)
        keep("postgres", "".join(x for x in dump.splitlines(True) if not x.startswith(("--", "\\"))), held)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
