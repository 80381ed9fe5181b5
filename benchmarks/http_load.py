"""Streaming turns against real uvicorn with two workers and PostgreSQL (fsync on), all on 127.0.0.1.

The model is a scripted server that waits 200 ms before each answer, reached through the real OpenAI SDK. A turn
makes two model calls and one read, in a stored conversation of four turns. Added latency is the time from
connecting to the last byte, less those two waits. Three runs follow a warm-up on the same workers: a light load,
the full load, and the full concurrency while PostgreSQL is stopped and started again.

Each message has a number, which must come back in its reply together with the user that the tool saw. Once the
workers have shut down, each turn's audit and stored messages are read back. Needs Linux, for /proc.

    python benchmarks/http_load.py
    python benchmarks/http_load.py --against ../release --turns 1500
    python benchmarks/http_load.py --beside-a-loop --turns 600 --concurrency 40
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from collections import Counter, deque
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fastapi import FastAPI, Header

from toolaware import ToolAwarePipeline, ToolContext, UnknownConversation, tool
from toolaware.guards import PermissionGate
from toolaware.integrations.fastapi import chat_router
from toolaware.llm import OpenAILLM

LATENCY, MODEL_CALLS, TURNS_PER_CONVERSATION, WORKERS, MAX_RSS_MB = 0.2, 2, 4, 2, 400
NUMBERS = itertools.count(1)


def service():
    @tool(read_only=True)
    async def find_parcel(number: int, ctx: ToolContext) -> str:
        """Find a parcel by its number."""
        return f"parcel {number} is with {ctx.user.id}"

    async def user(x_user: str = Header()) -> str:
        return x_user

    pipeline = ToolAwarePipeline(
        llm=OpenAILLM("scripted-model", base_url=os.environ["LOAD_MODEL"], api_key="none"),
        tools=[find_parcel],
        permissions=PermissionGate(allow=["*"]),
        store=os.environ["LOAD_STORE"],
    )
    app = FastAPI(on_shutdown=[pipeline.aclose])
    app.include_router(chat_router(pipeline, user=user))
    return app


def model_server(pipe):
    from tests.support.wire import Answer, Wire

    def answer(request):
        number = max(map(int, re.findall(r"parcel (\d+)", request.text)))  # earlier turns have lower ones
        items = request.body["input"]
        if request.tools and items[-1].get("type") != "function_call_output":
            return Answer(calls=[("find_parcel", {"number": number})])
        found = "".join(re.findall(rf"parcel {number} is with user-\d+", items[-1].get("output", ""))[:1])
        return f"I looked it up for you, and {found}. Is there anything else that I can do?"

    with Wire(answer, delay=LATENCY, check=False) as wire:
        wire.requests = deque(maxlen=1)
        pipe.send(wire.url)
        pipe.recv()


@dataclass
class Turn:
    number: int
    user: str
    seconds: float = 0.0
    outcome: str = "no reply"
    result: dict | None = None

    @property
    def fact(self):
        return f"parcel {self.number} is with {self.user}"


async def take_turn(port, user, conversation_id):
    """Written on a bare socket, since an HTTP client would take a good part of the shared cores."""
    turn, started = Turn(next(NUMBERS), user), time.perf_counter()
    body = json.dumps({"message": f"Where is parcel {turn.number}?", "conversation_id": conversation_id})
    head = f"POST /api/chat/stream/ HTTP/1.1\r\nhost: load\r\nx-user: {user}\r\nconnection: close\r\n"
    with suppress(OSError), ExitStack() as stack:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        stack.callback(writer.close)
        writer.write(
            f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        response = await asyncio.wait_for(reader.read(), 120)
        turn.seconds, turn.outcome = (
            time.perf_counter() - started,
            f"no reply (HTTP {response[9:12].decode()})",
        )
        events = [json.loads(line[6:]) for line in response.split(b"\n") if line.startswith(b"data: ")]
        if events and events[-1]["type"] == "done":
            turn.result = result = events[-1]["result"]
            streamed = "".join(event["delta"] for event in events if event["type"] == "text")
            is_own = {event["correlation_id"] for event in events} == {result["correlation_id"]}
            is_right = is_own and streamed == result["reply"] and f"{turn.fact}." in streamed
            turn.outcome = result["status"] if is_right else f"wrong reply ({result['status']})"
    return turn


def usage(pid):
    """Resident megabytes, and seconds of CPU."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    megabytes = int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    return megabytes, (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def run(port, workers, count, concurrency, seconds, interruption=None):
    turns, rss, tickets = [], [], iter(range(count))
    started, cpu, third = time.perf_counter(), sum(usage(pid)[1] for pid in workers), asyncio.Event()

    async def client(place):
        user, conversation_id = f"user-{place}", None
        await asyncio.sleep(MODEL_CALLS * LATENCY * place / concurrency)  # or all would keep in step
        for taken, _ in enumerate(tickets, 1):
            if time.perf_counter() - started > seconds:
                break
            turns.append(turn := await take_turn(port, user, conversation_id))
            # A conversation that began while the store was down does not exist.
            goes_on = turn.outcome == "completed" and taken % TURNS_PER_CONVERSATION
            conversation_id = turn.result["conversation_id"] if goes_on else None
            rss.append([round(usage(pid)[0]) for pid in workers])
            if len(turns) >= count // 3:
                third.set()
        third.set()

    async def interrupt():
        await third.wait()
        await asyncio.to_thread(interruption or (lambda: None))

    await asyncio.gather(interrupt(), *map(client, range(concurrency)))
    elapsed, cpu = time.perf_counter() - started, sum(usage(pid)[1] for pid in workers) - cpu
    added = sorted(turn.seconds - MODEL_CALLS * LATENCY for turn in turns)
    return turns, {
        "turns": len(turns),
        "cut_short": len(turns) < count,
        "concurrency": concurrency,
        "outcomes": Counter(turn.outcome for turn in turns),
        "turns_per_second": round(len(turns) / elapsed, 1),
        "added_ms": {f"p{p}": round(1000 * added[len(added) * p // 100]) for p in (50, 99)},
        "worker_cpu_ms_per_turn": round(1000 * cpu / len(turns), 1),
        "rss_mb_by_tenth": [rss[max(len(rss) * tenth // 10 - 1, 0)] for tenth in range(1, 11)],
        "peak_rss_mb": max(map(max, rss)),
    }


async def read_back(store, turns):
    rows, audits, saved = 0, Counter(), Counter()
    async with ToolAwarePipeline(store=store) as pipeline:
        for turn in (turn for turn in turns if turn.result):
            events = await pipeline.audit(turn.result["correlation_id"])
            rows += len(events)
            audits[judge(turn, events)] += 1
            messages = []
            with suppress(UnknownConversation):
                messages = await pipeline.conversations.messages(
                    turn.result["conversation_id"], user=turn.user
                )
            own = [m.content for m in messages if m.correlation_id == turn.result["correlation_id"]]
            is_saved = own == [f"Where is parcel {turn.number}?", turn.result["reply"]]
            saved["saved" if is_saved else "wrong" if own else f"not saved ({turn.outcome})"] += 1
    return {"audit_rows": rows, "audits": audits, "exchanges": saved}


def judge(turn, events):
    last = {event.kind: event.data for event in events}
    if "turn_finished" not in last or [event.seq for event in events] != list(range(1, len(events) + 1)):
        return "lost rows"
    text = json.dumps([event.data for event in events])
    is_own = (
        {event.user_id for event in events} == {turn.user} == set(re.findall(r"user-\d+", text))
        and last["turn_started"]["message"] == f"Where is parcel {turn.number}?"
        and last.get("tool_finished", {}).get("result") == turn.fact
        and turn.fact in last["turn_finished"]["reply"]
    )
    if not is_own:
        return "crossed"
    return "whole" if last["turn_finished"]["usage"]["calls"] == MODEL_CALLS else "other model calls"


def workers_of(server):
    children = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    return [pid for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


@contextmanager
def served(model, store, checkout=None, module="http_load"):
    """The port and the workers of a warm server, which runs the toolaware of `checkout` if one is given."""
    from tests.support.servers import free_port, wait_for_port

    port = free_port()
    command = [sys.executable, "-m", "uvicorn", f"{module}:service", "--factory", "--port", str(port)]
    command += ["--app-dir", str(Path(__file__).parent), "--workers", str(WORKERS), "--log-level", "warning"]
    command += ["--timeout-worker-healthcheck", "60", "--timeout-graceful-shutdown", "30"]
    environment = {**os.environ, "LOAD_MODEL": model, "LOAD_STORE": store}
    environment |= {"PYTHONPATH": str(checkout / "src")} if checkout else {}
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as server:
        try:
            wait_for_port(port, server)
            for _ in range(2):  # the second reaches a worker that was slower to start
                asyncio.run(run(port, [server.pid], 20, 20, 120))
            workers = workers_of(server)
            assert len(workers) == WORKERS
            yield port, workers
        finally:
            server.terminate()


def cpu_of_postgres(postgres):
    """Seconds, of the server and of all its children, also those that have ended."""
    children, ticks = Path(f"/proc/{postgres.pid}/task/{postgres.pid}/children").read_text().split(), 0
    for pid in (postgres.pid, *children):
        with suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def side_by_side(postgres, model, services, plan, rounds):
    """The services take turns under the full load, so that other work on the machine falls on both."""
    figures = {name: [] for name in services}
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(served(model, postgres.new_database(), **which))
            for name, which in services.items()
        }
        for _, (name, server) in itertools.product(range(rounds), servers.items()):
            before = cpu_of_postgres(postgres)
            own = asyncio.run(run(*server, *plan))[1]
            own["postgres_cpu_ms_per_turn"] = round(
                1000 * (cpu_of_postgres(postgres) - before) / own["turns"], 2
            )
            figures[name].append(own)
            print(name, json.dumps(own), file=sys.stderr)
    compared = ("turns_per_second", "worker_cpu_ms_per_turn", "postgres_cpu_ms_per_turn")
    return {
        name: {key: statistics.median(each[key] for each in runs) for key in compared}
        | {"outcomes": sum((each["outcomes"] for each in runs), Counter())}
        for name, runs in figures.items()
    }


def main():
    from tests.support.postgres import Postgres

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=10_000)
    parser.add_argument("--concurrency", type=int, default=500)
    parser.add_argument("--light-turns", type=int, default=300)
    parser.add_argument("--light-concurrency", type=int, default=10)
    parser.add_argument("--restart-turns", type=int, default=1_500)
    parser.add_argument("--outage", type=float, default=3.0, help="seconds for which PostgreSQL stays down")
    parser.add_argument("--seconds", type=float, default=900, help="after which a run starts no more turns")
    parser.add_argument("--against", type=Path, help="another checkout, to compare with under the full load")
    parser.add_argument(
        "--beside-a-loop", action="store_true", help="compare with hand_written.py in that way"
    )
    parser.add_argument("--rounds", type=int, default=3, help="of that comparison, whose medians are given")
    args = parser.parse_args()

    def restart():
        postgres.stop()
        time.sleep(args.outage)
        postgres.start()

    runs = {
        "light": (args.light_turns, args.light_concurrency, args.seconds),
        "full": (args.turns, args.concurrency, args.seconds),
        "restart": (args.restart_turns, args.concurrency, args.seconds, restart),
    }
    with Postgres(fsync="on") as postgres:
        pipe, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=model_server, args=(theirs,), daemon=True).start()
        model, store, done = f"{pipe.recv()}/v1", postgres.new_database(), {}
        if args.against or args.beside_a_loop:
            sources = {"this": {"checkout": Path(__file__).parents[1]}}
            sources |= {"against": {"checkout": args.against}} if args.against else {}
            sources |= {"hand-written": {"module": "hand_written"}} if args.beside_a_loop else {}
            print(json.dumps(side_by_side(postgres, model, sources, runs["full"], args.rounds)))
            return
        with served(model, store) as (port, workers):
            for name, plan in runs.items():
                done[name] = asyncio.run(run(port, workers, *plan))
                print(name, json.dumps(done[name][1]), file=sys.stderr)
        report = {
            name: figures | asyncio.run(read_back(store, turns)) for name, (turns, figures) in done.items()
        }
    print(json.dumps(report))
    for name, figures in report.items():
        allowed = {"completed", "degraded"} if name == "restart" else {"completed"}
        is_sound = figures["outcomes"].keys() <= allowed and figures["audits"].keys() == {"whole"}
        is_kept = "wrong" not in figures["exchanges"] and (
            name == "restart" or figures["exchanges"].keys() == {"saved"}
        )
        if not (is_sound and is_kept and figures["peak_rss_mb"] < MAX_RSS_MB) or figures["cut_short"]:
            sys.exit(f"The {name} run did not pass.")


if __name__ == "__main__":
    main()
