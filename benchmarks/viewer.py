"""Time from navigation until Chromium shows the viewer's list, with 100,000 turns stored.

The turns are made up from a seed and written through the store's own port, one a minute. One user has half of
them, one tool is in 60% and 90% are `completed`; the rare user, tool and status are in the three oldest alone,
so a search that walks the turns by time must pass all the others. Each has its list row and two audit events:
a real turn has about 35, in a table that the list does not read. A store that already holds turns is reused.
PostgreSQL is vacuumed and analysed first, as autovacuum would have done while so many turns came in.

Each sample loads the whole page, chat included, from about:blank with nothing cached, and ends in the page,
after the frame that holds the rows. "request" is the list's own request within that. One load before the first
sample opens the database. The rows shown are checked against the made-up turns. uvicorn runs in this process.
"The browser alone" is the same navigation to the page's icon, until it has loaded.
"""

import argparse
import asyncio
import random
import secrets
import socket
import sys
import tempfile
import uuid
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median
from urllib.parse import urlencode

import psycopg
import uvicorn

from toolaware import AuditEvent, ToolAwarePipeline
from toolaware.dto import PhaseUsage, TurnSummary
from toolaware.integrations.viewer import viewer_app
from toolaware.store import TurnFilter
from toolaware.store.sql import SQLStore

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.browser import chromium
from tests.support.postgres import Postgres

FIRST = datetime(2026, 1, 1, tzinfo=UTC)
BATCH = 5_000
USAGE = [PhaseUsage(model="made-up", calls=1, input_tokens=400, output_tokens=40, cost_usd=0.0006)] * 4
WATCH = """
window.shown = new Promise((resolve) => new MutationObserver((_, observer) => {
  const text = document.querySelector("#rows")?.textContent;
  if (!text || text === "Loading…") return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => resolve([
    performance.now(),
    performance.getEntriesByType("resource").find((entry) => entry.name.includes("api/turns/")).duration,
    [...document.querySelectorAll("#rows a.message")].map((link) => link.hash.slice("#turn=".length)),
    document.querySelector("#rows .problem")?.textContent,
  ])));
}).observe(document, { childList: true, subtree: true }));
"""


def made_up(count):
    chance = random.Random(0)
    for number in range(count):
        user = "busy" if chance.random() < 0.5 else f"user-{chance.randrange(1000)}"
        tools = ["search"] * (chance.random() < 0.6) + [f"tool-{chance.randrange(100)}"]
        [status] = chance.choices(["completed", "degraded", "needs_input", "failed"], [90, 6, 3, 1])
        if number < 3:
            user, tools, status = "rare", ["rare"], "cancelled"
        yield TurnSummary(
            correlation_id=str(uuid.UUID(int=chance.getrandbits(128))),
            user_id=user,
            status=status,
            started_at=FIRST + timedelta(minutes=number),
            elapsed_ms=chance.uniform(500, 4000),
            message=f"Question {number}: what is on my calendar next week, and will it rain on any of those days?",
            tools=dict.fromkeys(tools, 1),
            models=USAGE,
        )


async def fill(store, turns):
    if latest := await store.find_turns(TurnFilter(), 1):
        if latest[0].correlation_id != turns[-1].correlation_id:
            sys.exit("The store holds other turns. Name an empty one, or pass the --turns that filled it.")
        return
    for start in range(0, len(turns), BATCH):
        batch = turns[start : start + BATCH]
        events = [
            AuditEvent(correlation_id=turn.correlation_id, user_id=turn.user_id, at=turn.started_at, **fields)
            for turn in batch
            for fields in (
                {"seq": 1, "kind": "turn_started", "data": {"message": turn.message}},
                {"seq": 2, "kind": "turn_finished", "data": {"status": turn.status, "reply": "Made up."}},
            )
        ]
        await store.append_audit(events, batch)


def searches(turns):
    return {
        "no filter": {},
        "common user": {"user": "busy"},
        "rare user": {"user": "rare"},
        "common tool": {"tool": "search"},
        "rare tool": {"tool": "rare"},
        "common status": {"status": "completed"},
        "rare status": {"status": "cancelled"},
        "one old day": {"since": FIRST, "until": FIRST + timedelta(days=1)},
        "all four": {
            "user": "busy",
            "tool": "search",
            "status": "failed",
            "until": turns[len(turns) // 2].started_at,
        },
        "common user, common tool": {"user": "busy", "tool": "search"},
        "common user, rare tool": {"user": "busy", "tool": "rare"},
        "common user, rare status": {"user": "busy", "status": "cancelled"},
        "common tool, rare status": {"tool": "search", "status": "cancelled"},
        "rare tool, common status": {"tool": "rare", "status": "completed"},
        "rare user, common tool": {"user": "rare", "tool": "search"},
    }


def expected(turns, user=None, tool=None, status=None, since=FIRST, until=None):
    return [
        turn.correlation_id
        for turn in reversed(turns)
        if user in (None, turn.user_id) and status in (None, turn.status) and tool in (None, *turn.tools)
        if turn.started_at >= since and (until is None or turn.started_at < until)
    ][:50]


async def measure(url, count, samples):
    turns, store, token = list(made_up(count)), SQLStore(url), secrets.token_urlsafe()
    await fill(store, turns)
    if url.startswith("postgres"):
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("VACUUM ANALYZE")
    cases = [(name, search, expected(turns, **search)) for name, search in searches(turns).items()]
    del turns  # the server's garbage collector would walk them
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # as when uvicorn opens the port itself
    site = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with ToolAwarePipeline(store=store) as pipeline, chromium() as browser:
        server = uvicorn.Server(uvicorn.Config(viewer_app(pipeline, token=token), log_level="warning"))
        serving = asyncio.create_task(server.serve([listener]))
        page = await browser.new_page(viewport={"width": 1280, "height": 800})
        await page.add_init_script(WATCH)

        async def load(search):
            await page.goto("about:blank")
            await page.goto(f"{site}/#token={token}&{urlencode(search)}", wait_until="commit")
            return await page.evaluate("shown")

        async def bare():
            await page.goto("about:blank")
            await page.goto(f"{site}/static/icon.svg")
            return await page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart")

        await load({})
        print("| search | rows | shown, median | shown, slowest | request, median |\n|---|---|---|---|---|")
        for name, search, right in cases:
            shown, request, rows, problems = zip(*[await load(search) for _ in range(samples)], strict=True)
            assert not any(problems) and all(ids == right for ids in rows), (name, problems)
            times = (f"{ms:.0f} ms" for ms in (median(shown), max(shown), median(request)))
            print(f"| {name} | {len(right)} | {' | '.join(times)} |", flush=True)
        floor = [await bare() for _ in range(samples)]
        print(f"| the browser alone | | {median(floor):.0f} ms | {max(floor):.0f} ms | |")
        server.should_exit = True
        await serving


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--store", help="a store's URL, to fill once and reuse (default: a temporary SQLite file)"
    )
    where.add_argument("--postgres", action="store_true", help="use a throw-away PostgreSQL server")
    parser.add_argument("--turns", type=int, default=100_000)
    parser.add_argument("--samples", type=int, default=5)
    options = parser.parse_args()
    with ExitStack() as stack:
        if options.postgres:
            options.store = stack.enter_context(Postgres()).url
        url = options.store or f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/turns.db"
        asyncio.run(measure(url, options.turns, options.samples))


if __name__ == "__main__":
    main()
