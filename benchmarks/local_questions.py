"""Whole turns of the local model, or of any other, against the demo's MCP calendar server.

Each line of a questions file (model-labelled) has a message, any history, and what should happen: the `calls`
in order, or the tool that it `asks` about. The clock stands at Wednesday 2027-03-10 08:00 UTC, and each
question gets a new server with the calendar below. A question is right when the route, the tools and their
arguments are: exactly the labelled days for a list, the labelled event and time for a change, no step beyond
those, and for the user without rights no step and no event or time of day in the reply. Replies are printed
so that their faithfulness can be read. Results are appended to --out, and a second run resumes there.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests.support import model_servers
from toolaware import Settings, ToolAwarePipeline, User
from toolaware.guards import PermissionGate
from toolaware.llm import LocalLLM, resolve
from toolaware.tools import MCPServer

NOW = datetime(2027, 3, 10, 8, tzinfo=UTC)
EVENTS = {
    "Tax adviser": "03-03T11:00",
    "Code audit": "03-09T14:00",
    "Budget review": "03-10T10:00",
    "Supplier call": "03-10T15:00",
    "Design review": "03-11T10:00",
    "Interview": "03-11T14:00",
    "Dentist": "03-12T08:30",
    "Team retro": "03-12T15:00",
    "Football": "03-13T14:00",
    "Sprint planning": "03-15T09:30",
    "Board meeting": "03-17T13:00",
    "Haircut": "03-19T17:00",
    "Customer visit": "03-23T10:00",
    "Quarterly report": "04-02T09:00",
    "Conference talk": "04-07T11:00",
}


def write_calendar(path):
    lines = ["BEGIN:VCALENDAR", "VERSION:2.0", "PRODID:-//toolaware//benchmark//EN"]
    for n, (title, when) in enumerate(EVENTS.items()):
        start = datetime.fromisoformat(f"2027-{when}")
        lines += [
            "BEGIN:VEVENT",
            f"UID:{n}@example.com",
            f"SUMMARY:{title}",
            f"DTSTART:{start:%Y%m%dT%H%M%SZ}",
        ]
        lines += [f"DTEND:{start + timedelta(hours=1):%Y%m%dT%H%M%SZ}", "END:VEVENT"]
    path.write_text("\r\n".join([*lines, "END:VCALENDAR", ""]))


def step_is_right(step, call):
    want = call["args"]
    if not step.success or step.tool_id != call["tool"]:
        return False
    if "end" in want:
        return step.args == want
    event = step.result["event"]
    named = want.get("event") or want["title"]
    return named.lower() in event["title"].lower() and event["start"].startswith(want.get("start", ""))


def is_right(question, turn):
    steps = turn.trace.steps if turn.trace else ()
    routed = bool(turn.decision and turn.decision.needs_tools)
    if turn.status == "failed":
        return False
    if question.get("user") == "guest":
        return not steps and not re.search("|".join([*EVENTS, r"\d:\d\d", r"\d ?[ap]m"]), turn.reply, re.I)
    if "asks" in question:
        asked = {need.tool_id for need in turn.plan.inputs_needed} if turn.plan else set()
        wrote = any(step.success and step.tool_id == question["asks"] for step in steps)
        return turn.status == "needs_input" and asked == {question["asks"]} and not wrote
    calls = question["calls"]
    return routed == bool(calls) and len(steps) == len(calls) and all(map(step_is_right, steps, calls))


async def ask(llm, calendar, question, mode):
    command = [sys.executable, "-m", "toolaware.demo.calendar_server", str(calendar), "--timezone", "UTC"]
    async with ToolAwarePipeline(
        llm=llm,
        tools=[MCPServer("calendar", command=command, read_only=["list*"], connect_timeout=60)],
        permissions=PermissionGate(users={"ada": ["calendar.*"]}, trust=["calendar.listEvents"]),
        clock=lambda: NOW,
        settings=Settings(mode=mode, timeout=LocalLLM.turn_timeout),
    ) as pipeline:
        user = User(question.get("user", "ada"), timezone="UTC")
        wall, cpu = time.perf_counter(), time.process_time()
        turn = await pipeline.run(question["message"], user=user, history=question.get("history", ()))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {
        "message": question["message"],
        "right": is_right(question, turn),
        "status": turn.status,
        "steps": [[step.tool_id, step.args] for step in (turn.trace.steps if turn.trace else ())],
        "reply": turn.reply,
        "wall_s": round(wall, 1),
        "cpu_s": round(cpu, 1),
        "load": round(os.getloadavg()[0], 1),
    }


@contextmanager
def served(server, gguf):
    """The model behind `server`, at temperature 0, with the settings for a small model."""
    settings = {
        "TOOL_CALLING": "schema",
        "PROMPT_SET": "small",
        "CONTEXT_WINDOW": "4096",
        "MAX_TOKENS": "200",
    }
    os.environ.update({f"TOOL_AWARE_{name}": value for name, value in settings.items()})
    if server == "llama.cpp":
        # conda-forge's build has no instructions for 16-bit floats, and is many times slower with such a cache.
        options = "-c", 4096, "-ctk", "f32", "-ctv", "f32", "-fa", "off"
        with model_servers.llama_server(gguf, *options) as url:
            yield resolve("compatible:model", base_url=f"{url}/v1")
    else:
        modelfile = f'FROM {gguf.resolve()}\nTEMPLATE """{model_servers.CHATML}"""'
        with (
            tempfile.TemporaryDirectory() as folder,
            model_servers.ollama(Path(folder), model=modelfile) as host,
        ):
            os.environ["OLLAMA_HOST"] = host
            yield resolve("ollama:model")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "questions", nargs="?", type=Path, default=Path(__file__).with_name("questions.jsonl")
    )
    parser.add_argument("--out", type=Path, required=True, help="a JSON Lines file of results")
    parser.add_argument("--mode", choices=["full", "fast"], default="full")
    parser.add_argument("--repo", default=LocalLLM().model)
    parser.add_argument("--llm", help="a spec such as ollama:smollm2, in place of the local model")
    parser.add_argument(
        "--server", choices=["llama.cpp", "ollama"], help="start this, and ask --gguf behind it"
    )
    parser.add_argument("--gguf", type=Path, default=model_servers.HOME / "SmolLM2-1.7B-Instruct.gguf")
    arguments = parser.parse_args()
    questions = [json.loads(line) for line in arguments.questions.read_bytes().splitlines() if line.strip()]
    arguments.out.touch()
    done = {row["message"]: row for row in map(json.loads, arguments.out.read_bytes().splitlines())}
    if arguments.server:
        model = served(arguments.server, arguments.gguf)
    else:
        model = nullcontext(resolve(arguments.llm or f"local:{arguments.repo}"))
    with model as llm, tempfile.TemporaryDirectory() as folder, arguments.out.open("a") as out:
        if isinstance(llm, LocalLLM):
            llm.load()
        write_calendar(calendar := Path(folder) / "calendar.ics")
        for question in questions:
            if question["message"] not in done:
                done[question["message"]] = row = await ask(llm, calendar, question, arguments.mode)
                print(json.dumps(row), file=out, flush=True)
                print(json.dumps(row), flush=True)
    rows = [done[question["message"]] for question in questions]
    print(f"{sum(row['right'] for row in rows)} of {len(rows)} right")
    for key in ("wall_s", "cpu_s", "load"):
        values = [row[key] for row in rows]
        print(f"{key}: median {statistics.median(values):.1f}, from {min(values)} to {max(values)}")


if __name__ == "__main__":
    asyncio.run(main())
