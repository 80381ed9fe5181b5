"""What one user's trouble costs the others: each row's figure beside that of a calm control.

    python -m benchmarks.neighbours [row ...]

Models are scripted. Each run has a process of its own. `redis` needs redis-server, and `postgres` PostgreSQL.
"""

import argparse
import asyncio
import gc
import logging
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

from tests.support.http_recorder import serving
from tests.support.servers import Redis
from tests.support.turns import KEY, pipeline, scripted
from toolaware import Tool
from toolaware.guards import KeywordScreen, RateLimiter
from toolaware.tools import HTTPTool

ROWS = {}


def row(function):
    """A row takes whether there is `trouble`, and a folder, and says what it got."""
    ROWS[function.__name__] = function
    return function


async def timed(work):
    started = time.perf_counter()
    return await work, time.perf_counter() - started


@row
async def callbacks(trouble, folder):
    """An emergency reply, beside 200 turns whose sync `documents=` hangs"""
    chat = pipeline(scripted(), screens=[KeywordScreen(["chest pain"], reply="Call 112.")], timeout=30)
    never, asked = threading.Event(), []

    def documents(*_):
        asked.append(1)
        return never.wait() if trouble else []

    others = [asyncio.create_task(chat.run("Hi", documents=lambda *given: documents())) for _ in range(200)]
    while len(asked) < 32:
        await asyncio.sleep(0.01)
    await asyncio.wait(others, timeout=3)
    turn, seconds = await timed(chat.run("I have chest pain"))
    return f"{seconds * 1000:.0f} ms, {turn.reply!r}"


@row
async def executor(trouble, folder):
    """A turn with timeout=2, a host name and a large result, while the default executor is full for 10 s"""
    with serving() as server:
        tools = [
            HTTPTool("near", server.url.replace("127.0.0.1", "localhost"), description="Near"),
            Tool("rows", handler=lambda: "row " * 10_000, read_only=True),
        ]
        chat = pipeline(
            scripted(("near", {}), ("rows", {})), tools, timeout=2, store=f"sqlite:///{folder}/t.db"
        )
        await chat.run("Go")
        for _ in range(64 * trouble):
            asyncio.get_running_loop().run_in_executor(None, time.sleep, 10)
        turn, seconds = await timed(chat.run("Go"))
    return f"{seconds * 1000:.0f} ms, {turn.status}"


@row
async def redis(trouble, folder):
    """100 turns at once and 100 in a row, with a Redis that accepts and never answers"""
    with Redis() as server:
        chat = pipeline(scripted(), rate_limiter=RateLimiter(turns="1000/hour", storage=server.url))
        await chat.run("Hi", user="ada")
        if trouble:
            server.signal(signal.SIGSTOP)
        turns, together = await timed(asyncio.gather(*(chat.run("Hi", user=n) for n in range(100))))
        in_a_row = sum([(await timed(chat.run("Hi", user=n)))[1] for n in range(100)])
    return f"{together:.2f} s and {in_a_row:.2f} s, {sum(turn.status == 'completed' for turn in turns)} completed"


async def _paying(url, stall):
    """A turn that has an id, a conversation and a write. `stall` starts the trouble, and gives what ends it."""
    chat = pipeline(
        scripted(("pay", {})), [Tool("pay", handler=lambda: 1)], timeout=5, store=url, secret_key=KEY
    )
    await chat.run("Pay", user="ada", conversation_id="first")
    end = stall()
    try:
        turn, seconds = await timed(chat.run("Pay", user="ada", conversation_id="c", correlation_id="t"))
    finally:
        end()
    await asyncio.sleep(2)
    events = await chat.audit("t")
    is_whole = [e.seq for e in events] == list(range(1, len(events) + 1)) and events[
        -1
    ].kind == "turn_finished"
    return f"{seconds:.2f} s, {turn.status}, audit {'whole' if is_whole else 'LOST'}"


@row
async def sqlite(trouble, folder):
    """A turn with timeout=5 on a locked SQLite file"""
    with closing(sqlite3.connect(folder / "t.db")) as holder:

        def lock():
            holder.execute("BEGIN IMMEDIATE" if trouble else "SELECT 1")
            return holder.rollback

        return await _paying(f"sqlite:///{folder}/t.db", lock)


@row
async def postgres(trouble, folder):
    """A turn with timeout=5 on a PostgreSQL whose processes are stopped"""
    from tests.support.postgres import Postgres

    with Postgres() as server:

        def freeze():
            if trouble:
                server.signal(signal.SIGSTOP)
            return lambda: server.signal(signal.SIGCONT)

        return await _paying(server.url, freeze)


def _megabytes():
    gc.collect()
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1000


@row
async def memory(trouble, folder):
    """Resident memory after 40 and 80 turns with 0.85 MB results, on a SQL store"""
    store = f"sqlite:///{folder}/t.db"

    def series():
        return [[1_700_000_000 + n, n % 997 / 10] for n in range(45_000 if trouble else 10)]

    chat = pipeline(
        scripted(("read", {})), [Tool("read", handler=series, read_only=True)], store=store, timeout=600
    )
    await chat.run("Go")
    before, grown = _megabytes(), []
    for _ in range(2):
        for _ in range(40):
            assert (await chat.run("Go")).status == "completed"
        grown.append(_megabytes() - before)
    return f"+{grown[0]:.0f} MB, then +{grown[1]:.0f} MB"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="row", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--only", choices=["trouble", "calm"], help="one run of one row, in this process")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    if arguments.only:
        logging.disable(logging.ERROR)
        with tempfile.TemporaryDirectory() as folder:
            work = ROWS[arguments.rows[0]](arguments.only == "trouble", Path(folder))
            print(asyncio.new_event_loop().run_until_complete(work), flush=True)
        os._exit(0)  # what a row has hung would hold up an orderly end
    for name in arguments.rows or ROWS:
        print(f"{name}: {ROWS[name].__doc__}")
        for label, mode in (("got", "trouble"), ("calm", "calm")):
            command = [sys.executable, "-m", "benchmarks.neighbours", name, "--only", mode]
            print(f"  {label:5}{subprocess.check_output(command, text=True).strip()}", flush=True)


if __name__ == "__main__":
    main()
