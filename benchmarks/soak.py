"""Ordinary turns beside all the bad neighbours at once, on uvicorn and on gunicorn with `--preload`.

    python -m benchmarks.soak [--seconds 120] [uvicorn] [gunicorn]

The service, its scripted model and its ordinary turns are those of `http_load.py`: two workers, PostgreSQL, and two
model calls of 200 ms. Ordinary turns start at a fixed rate, first alone and then while the neighbours below arrive
by turns. Afterwards each ordinary turn's audit and stored messages are read back. Needs Linux, for /proc.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from contextlib import closing, contextmanager
from pathlib import Path

import httpx2

from benchmarks import event_loop, http_load
from tests.support.postgres import Postgres
from tests.support.servers import free_port, wait_for_port
from tests.support.turns import NEEDS_TOOLS, NO_TOOLS, pipeline, plan, scripted
from toolaware import Document, Tool
from toolaware.guards import RateLimiter
from toolaware.integrations.fastapi import chat_router

# What each neighbour's own turn should come to.
NEIGHBOURS = {
    "pairs": "completed",
    "thanks": "completed",
    "rows": "completed",
    "hung_documents": "degraded",
    "full_executor": "degraded",
    "silent_redis": "completed",
    "documents": "completed",
    "history": "completed",
    "locked_sqlite": "degraded",
}
THROUGH_THE_ROUTER = ("pairs", "rows", "thanks")


def service():
    """`http_load`'s service, and in the same process the neighbours, of which most share its database."""
    app, never, seeds = http_load.service(), threading.Event(), itertools.count()
    results = {"pairs": event_loop.pairs(0), "rows": event_loop.rows(0)}
    documents, history = (
        [Document(event_loop.prose(199_000, n)) for n in range(100)],
        event_loop.long_history(0),
    )

    async def read(kind):
        if kind == "full_executor":
            await asyncio.gather(*(asyncio.to_thread(never.wait, 10) for _ in range(40)))
        return [next(seeds), *results.get(kind, ())]

    def kind_in(call):
        asked = [item.text for item in call.transcript if item.kind == "user"][-1]
        return next((kind for kind in (*results, "full_executor") if asked.startswith(kind)), None)

    def neighbour(**keywords):
        llm = scripted(
            router=lambda call: NEEDS_TOOLS if kind_in(call) else NO_TOOLS,
            selector=lambda call: plan(("read", {"kind": kind_in(call)})),
        )
        llm.calls = deque(maxlen=0)
        parameters = {"type": "object", "properties": {"kind": {"type": "string"}}}
        return pipeline(llm, [Tool("read", "", parameters, read, read_only=True)], **keywords)

    usual, hasty = (
        neighbour(store=os.environ["LOAD_STORE"]),
        neighbour(store=os.environ["LOAD_STORE"], timeout=3),
    )
    limited = neighbour(rate_limiter=RateLimiter(turns="1000/minute", storage=os.environ["SOAK_REDIS"]))
    locked = neighbour(store=os.environ["SOAK_SQLITE"], timeout=3)
    turns = {
        "hung_documents": lambda: hasty.run("Hi", documents=lambda context, decision: never.wait()),
        "full_executor": lambda: hasty.run("full_executor"),
        "silent_redis": lambda: limited.run("Hi"),
        "documents": lambda: usual.run("Hi", documents=documents),
        "history": lambda: usual.run("Hi", history=history),
        "locked_sqlite": lambda: locked.run("Hi", conversation_id="c"),
    }

    async def user():
        return "neighbour"

    @app.post("/neighbour/{kind}")
    async def run(kind: str):
        return {"status": (await turns[kind]()).status}

    app.include_router(chat_router(usual, user=user, prefix="/large"))
    return app


@contextmanager
def served(server, environment):
    port = free_port()
    commands = {
        "uvicorn": f"uvicorn benchmarks.soak:service --factory --port {port} --timeout-worker-healthcheck 60",
        "gunicorn": f"gunicorn benchmarks.soak:service() --preload -k uvicorn_worker.UvicornWorker -b 127.0.0.1:{port}",
    }
    command = [sys.executable, "-m", *commands[server].split(), "--workers", "2", "--log-level", "warning"]
    root = Path(__file__).parents[1]
    with subprocess.Popen(command, env=os.environ | environment, cwd=root, stdout=sys.stderr) as process:
        try:
            wait_for_port(port, process)
            for _ in range(2):  # the second reaches a worker that was slower to start
                asyncio.run(http_load.run(port, [process.pid], 20, 20, 120))
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            yield port, children if server == "gunicorn" else http_load.workers_of(process)
        finally:
            process.terminate()


async def disturb(port, seconds, every):
    """Each neighbour's outcomes. One starts every so often, whether or not the last has ended."""
    outcomes, large = Counter(), {}

    async def visit(client, kind):
        if kind in THROUGH_THE_ROUTER:
            body = {"message": kind, **({"conversation_id": large.get("id")} if kind == "thanks" else {})}
            answer = (await client.post("/large/", json=body)).json()
            large["id"] = answer.get("conversation_id")
        else:
            answer = (await client.post(f"/neighbour/{kind}")).json()
        outcomes[
            "as expected" if answer.get("status") == NEIGHBOURS[kind] else f"{kind}: {answer.get('status')}"
        ] += 1

    limits = httpx2.Limits(max_keepalive_connections=0)
    async with (
        httpx2.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", timeout=120, limits=limits, trust_env=False
        ) as client,
        asyncio.TaskGroup() as visits,
    ):
        for kind in itertools.islice(itertools.cycle(NEIGHBOURS), round(seconds / every)):
            visits.create_task(visit(client, kind))
            await asyncio.sleep(every)
    return outcomes


async def run(port, workers, seconds, rate, every=None):
    started, sizes = [], []
    neighbours = asyncio.create_task(disturb(port, seconds, every)) if every else None
    for number in range(round(seconds * rate)):
        started.append(asyncio.create_task(http_load.take_turn(port, f"user-{number % 50}", None)))
        sizes.append(round(sum(http_load.usage(pid)[0] for pid in workers)))
        await asyncio.sleep(1 / rate)
    turns = await asyncio.gather(*started)
    times, fifth = sorted(turn.seconds for turn in turns), max(len(sizes) // 5, 1)
    return turns, {
        "outcomes": Counter(turn.outcome for turn in turns),
        **{f"p{p}_ms": round(1000 * times[len(times) * p // 100]) for p in (50, 99)},
        "peak_mb_by_fifth": [max(sizes[at : at + fifth]) for at in range(0, len(sizes), fifth)][:5],
        **({"neighbours": await neighbours} if neighbours else {}),
    }


@contextmanager
def locked_file(folder):
    url = f"sqlite:///{folder}/locked.db"
    with pipeline(scripted(), store=url) as first:
        first.run_sync("Make the tables")
    with closing(sqlite3.connect(f"{folder}/locked.db", isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        yield url


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("servers", nargs="*", default=["uvicorn", "gunicorn"])
    parser.add_argument(
        "--seconds", type=float, default=120, help="of the soak; the calm run takes a quarter"
    )
    parser.add_argument("--rate", type=float, default=5, help="ordinary turns a second")
    parser.add_argument("--every", type=float, default=2, help="seconds between two neighbours")
    args = parser.parse_args()
    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=http_load.model_server, args=(theirs,), daemon=True).start()
    with (
        Postgres(fsync="on") as postgres,
        tempfile.TemporaryDirectory() as folder,
        locked_file(folder) as locked,
        socket.create_server(
            ("127.0.0.1", 0), backlog=1024
        ) as silent,  # it takes connections, and reads nothing
    ):
        environment = {"LOAD_MODEL": f"{pipe.recv()}/v1", "SOAK_SQLITE": locked}
        environment["SOAK_REDIS"] = f"redis://127.0.0.1:{silent.getsockname()[1]}"
        for server in args.servers:
            store, began = postgres.new_database(), time.monotonic()
            with served(server, environment | {"LOAD_STORE": store}) as (port, workers):
                before, calm = asyncio.run(run(port, workers, args.seconds / 4, args.rate))
                during, soak = asyncio.run(run(port, workers, args.seconds, args.rate, args.every))
            kept = asyncio.run(http_load.read_back(store, [*before, *during]))
            ratio = round(soak["p99_ms"] / calm["p99_ms"], 2)
            report = {"server": server, "p99_ratio": ratio, "calm": calm, "soak": soak, **kept}
            print(json.dumps(report | {"seconds": round(time.monotonic() - began)}), flush=True)
            verdicts = {
                *calm["outcomes"],
                *soak["outcomes"],
                *soak["neighbours"],
                *kept["audits"],
                *kept["exchanges"],
            }
            if verdicts != {"completed", "as expected", "whole", "saved"}:
                sys.exit(f"On {server}, a turn was lost or went wrong.")


if __name__ == "__main__":
    main()
