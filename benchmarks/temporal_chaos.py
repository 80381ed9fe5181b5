"""Turns on Temporal, in calm and while workers die. Run as `python -m benchmarks.temporal_chaos`.

It starts Temporal's development server (see .ci/temporal), PostgreSQL with fsync on, and three worker
processes. Each turn makes two calls to a scripted model and one write, which is not idempotent, to a ledger
table that would accept it twice.

Calm: nothing sleeps. Latency runs from the call to the audit's `turn_finished`, one turn at a time, with the
three ways to run a turn taking turns. Throughput keeps `WINDOW` turns open, and CPU is read from /proc.

Chaos: model calls and the write each take `PAUSE`. At even intervals a busy worker gets SIGKILL and is
replaced, and halfway the Temporal server is killed and started again. Nothing polls a turn until all have ended,
so the recovery is Temporal's alone. The exit status is 1 if any check fails.
"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psycopg

from tests.support.postgres import Postgres
from tests.support.temporal import Temporal, until
from tests.support.turns import KEY, pipeline, plan, scripted
from toolaware import EngineUnavailable, tool
from toolaware.integrations.temporal import TemporalEngine, run_worker

WORKERS, WINDOW, PAUSE = 3, 40, 0.05
MODEL_CALLS = 2  # one plans the write, and one replies


def build(store, log, pause, lease, address=None):
    """The application. Each model call, and the check just before each write, leaves a line in `log`."""
    ledger = psycopg.connect(store, autocommit=True)

    async def note(turn, what, value):
        with open(log, "a") as file:
            file.write(f"{turn} {what} {os.getpid()}\n")
        await asyncio.sleep(pause * (what != "check"))
        return value

    def phase(name, answer):
        def script(call):
            turn = re.search(r"entry ([a-z]+-\d+)", call.text)[1]
            return note(turn, name, answer or plan(("ledger.add", {"entry": turn})))

        return script

    async def check(user, agent, tool, args):
        return await note(args["entry"], "check", True)

    @tool(name="ledger.add")
    def add(entry: str) -> str:
        """Add an entry to the ledger."""
        time.sleep(pause / 2)
        ledger.execute("INSERT INTO ledger VALUES (%s)", [entry])
        time.sleep(pause / 2)
        return "added"

    llm = scripted(selector=phase("selector", None), composer=phase("composer", "Done."))
    engine = address and TemporalEngine(address, heartbeat_timeout=lease)
    return pipeline(llm, [add], {"check": check}, store=store, engine=engine, secret_key=KEY, lease=lease)


class Cluster:
    """A new database, the workers, and `app`, which submits to them."""

    def __init__(self, postgres, temporal, folder, pause, lease):
        self.postgres, self.temporal, store = postgres, temporal, postgres.new_database()
        self.log = Path(folder, store.rpartition("/")[2])
        self.log.touch()
        self.config = [store, str(self.log), pause, lease, temporal.address]

    async def __aenter__(self):
        self.db = psycopg.connect(self.config[0], autocommit=True)
        self.db.execute("CREATE TABLE ledger (entry text)")
        self.app = build(*self.config)
        await self.app.audit("creates the tables")
        self.workers = [self.spawn() for _ in range(WORKERS)]
        return self

    async def __aexit__(self, *exception):
        for worker in self.workers:
            worker.kill()
            worker.wait()
        await self.app.aclose()
        self.db.close()

    def spawn(self):
        command = [sys.executable, "-m", "benchmarks.temporal_chaos", "--worker", json.dumps(self.config)]
        return subprocess.Popen(command, cwd=Path(__file__).parents[1])

    def value(self, query):
        return self.db.execute(query).fetchone()[0]

    def notes(self):
        return [line.split() for line in self.log.read_text().splitlines()]

    async def submit(self, name):
        while True:
            try:
                return await self.app.submit(f"Add entry {name}", user=name, correlation_id=name)
            except EngineUnavailable:
                await asyncio.sleep(0.25)

    async def drain(self, to=0):
        """Wait until no more than so many turns are open, and count them."""
        async with asyncio.timeout(180):
            while (count := self.value("SELECT count(*) FROM toolaware_journal WHERE state <> 'ended'")) > to:
                await asyncio.sleep(0.05)
        return count

    async def feed(self, names):
        while names:
            room = WINDOW - await self.drain(WINDOW - 5)
            await asyncio.gather(*map(self.submit, names[:room]))
            names = names[room:]

    async def warm_up(self):
        while not {str(worker.pid) for worker in self.workers} <= {pid for _, _, pid in self.notes()}:
            await self.feed([f"warm-{time.monotonic_ns() % 10**9}" for _ in range(6)])
            await self.drain()
            await asyncio.sleep(0.2)

    def costs(self):
        """CPU milliseconds and kilobytes so far."""
        return {
            "worker_cpu_ms": sum(cpu_ms(worker.pid) for worker in self.workers),
            "submitter_cpu_ms": time.process_time() * 1000,
            "postgres_cpu_ms": cpu_ms(self.postgres._process.pid),
            "temporal_cpu_ms": cpu_ms(self.temporal.process.pid),
            "postgres_writes": self.value("SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint"),
            "wal_kb": float(self.value("SELECT pg_current_wal_lsn() - '0/0'")) / 1000,
            "stored_kb": self.value("SELECT pg_database_size(current_database())") / 1000,
        }


def cpu_ms(pid):
    """Of a process and its children, living or not."""
    try:
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        children = subprocess.run(
            ["ps", "-o", "pid=", "--ppid", str(pid)], capture_output=True
        ).stdout.split()
    except FileNotFoundError:
        return 0
    return sum(map(int, ticks)) * 1000 / os.sysconf("SC_CLK_TCK") + sum(cpu_ms(int(c)) for c in children)


async def calm(cluster, turns):
    await cluster.warm_up()
    async with build(*cluster.config[:4]) as alone:
        ways = {"run": alone.run, "submit": alone.submit, "temporal": cluster.app.submit}
        latencies = {way: [] for way in ways}
        for number in range(max(turns // 10, 3)):
            for way, start in ways.items():
                name, began = f"{way}-{number}", time.time()
                await start(f"Add entry {name}", user=name, correlation_id=name)
                await cluster.drain()
                end = (await alone.audit(name))[-1]
                assert end.data["status"] == "completed", end
                latencies[way].append((end.at.timestamp() - began) * 1000)
    before, began = cluster.costs(), time.monotonic()
    await cluster.feed([f"calm-{number}" for number in range(turns)])
    await cluster.drain()
    seconds, after = time.monotonic() - began, cluster.costs()
    return {
        "median_latency_ms": {way: round(statistics.median(each)) for way, each in latencies.items()},
        "turns_per_second": round(turns / seconds, 1),
        "per_turn": {name: round((after[name] - before[name]) / turns, 1) for name in after},
    }


async def chaos(cluster, turns, kills):
    await cluster.warm_up()
    names, killed, choose = [f"turn-{n}" for n in range(turns)], {}, random.Random(7).choice

    def busy():
        """The workers that are in the middle of a turn."""
        last = {turn: (what, pid) for turn, what, pid in cluster.notes()}
        pids = {pid for what, pid in last.values() if what != "composer"}
        return [worker for worker in cluster.workers if str(worker.pid) in pids]

    began = time.monotonic()
    for number in range(kills):
        batch = names[number * turns // kills : (number + 1) * turns // kills]
        feeding = asyncio.create_task(cluster.feed(batch))
        middle = batch[len(batch) // 2]
        await until(lambda middle=middle: f"{middle} selector" in cluster.log.read_text(), 180)
        victim = choose(busy() or cluster.workers)
        victim.kill()
        victim.wait()
        killed[str(victim.pid)] = time.time()
        cluster.workers[cluster.workers.index(victim)] = cluster.spawn()
        if number == kills // 2:
            cluster.temporal.stop()
            await asyncio.to_thread(cluster.temporal.start)
        await feeding
    await cluster.drain()
    rate = round(turns / (time.monotonic() - began), 1)
    return await judge(cluster, names, killed) | {"turns_per_second": rate}


async def judge(cluster, names, killed):
    ledger, notes = Counter(row[0] for row in cluster.db.execute("SELECT entry FROM ledger")), cluster.notes()
    writer = {turn: pid for turn, what, pid in notes if what == "check"}
    calls = Counter(turn for turn, what, _ in notes if what != "check")
    counts, faults = Counter(), Counter()
    for name in names:
        turn, events = await cluster.app.poll(name, user=name), await cluster.app.audit(name)
        writes = [e for e in events if e.kind == "tool_started" and e.data["args"] == {"entry": name}]
        recoveries = [e.at.timestamp() for e in events if e.kind == "turn_recovered"]
        unknown = [step.error_code for step in turn.trace.steps] == ["outcome_unknown"]
        # It was in flight if its own worker was killed after it began, and before the turn was recovered.
        kill = killed.get(writer.get(name), 0)
        in_flight = writes and recoveries and writes[-1].at.timestamp() <= kill <= recoveries[-1]
        counts.update(
            completed=turn.status == "completed",
            outcome_unknown=unknown,
            unknown_but_written=unknown and ledger[name] > 0,
            recovered=bool(recoveries),
            ledger_rows=ledger[name],
            repeated_model_calls=calls[name] - MODEL_CALLS,
        )
        found = Counter(
            unfinished=turn.status != "completed" and not (unknown and in_flight),
            unknown_and_unsaid=unknown and "outcome is unknown" not in turn.reply,
            written_twice=ledger[name] > 1,
            completed_but_not_written=turn.status == "completed" and not ledger[name],
            write_not_in_audit=ledger[name] > 0 and not writes,
            audit_out_of_order=[e.seq for e in events] != list(range(1, len(events) + 1))
            or (events[0].kind, events[-1].kind) != ("turn_started", "turn_finished"),
            finished_phase_redone=calls[name] - MODEL_CALLS > len(recoveries),
        )
        faults.update(found)
        if +found:
            print(name, list(+found), [(e.seq, e.kind) for e in events], file=sys.stderr)
    numbers = {name: int(count) for name, count in counts.items()}
    return {
        "turns": len(names),
        "kills": len(killed),
        **numbers,
        "faults": {k: int(v) for k, v in faults.items()},
    }


async def main(turns, kills, calm_turns, lease):
    report = {}
    with Postgres(fsync="on") as postgres, Temporal() as temporal, tempfile.TemporaryDirectory() as folder:
        if calm_turns:
            async with Cluster(postgres, temporal, folder, 0, lease) as cluster:
                report["calm"] = await calm(cluster, calm_turns)
        if turns:
            async with Cluster(postgres, temporal, folder, PAUSE, lease) as cluster:
                report["chaos"] = await chaos(cluster, turns, kills)
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=1000, help="in the chaos run; 0 leaves it out")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--calm-turns", type=int, default=300, help="0 leaves the calm run out")
    parser.add_argument("--lease", type=float, default=6.0, help="seconds; also the heartbeat timeout")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    if config := options.pop("worker"):
        asyncio.run(run_worker(build(*config)))
    if options["turns"] and not 0 < options["kills"] <= options["turns"]:
        parser.error("--kills is from 1 to --turns")
    report = asyncio.run(main(**options))
    print(json.dumps(report, indent=2))
    sys.exit(any(report.get("chaos", {}).get("faults", {}).values()))
