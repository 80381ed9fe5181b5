"""toolaware beside pydantic-ai, openai-agents, LangChain and the bare OpenAI SDK. The model is scripted.

    python -m benchmarks.peers [--quick] [--chart docs/performance.svg]

It needs Linux and `uv`, installs requirements.txt and this checkout into .cache/peers with bytecode compiled,
and prints tables. Every library calls one loopback server through the OpenAI SDK's Responses API, with the same
async tools. Each has a process of its own, and they take turns, so that a change in the machine's load meets
them all. Every turn's tool executions and reply are checked. Times are medians over the rounds.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.peers import report
from benchmarks.peers.libraries import LIBRARIES, SEARCHING, STRIPPED
from benchmarks.peers.workload import CASES

ROOT = Path(__file__).parents[2]
HOME = ROOT / ".cache" / "peers"
PYTHON = HOME / "venv" / "bin" / "python"
CALL_SECONDS = 0.5
TURNS_PER_ROUND = {1: 10, 100: 2, 1000: 1}  # by the number of tools
# All that a child process inherits: no key, proxy or setting of the caller's, and nothing may call home.
ENVIRONMENT = {
    "OPENAI_API_KEY": "scripted",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYTHONWARNINGS": "ignore",
}


def install():
    subprocess.run(["uv", "venv", "-q", "--allow-existing", "-p", sys.executable, HOME / "venv"], check=True)
    packages = ["-r", Path(__file__).with_name("requirements.txt"), "--reinstall-package", "toolaware", ROOT]
    subprocess.run(["uv", "pip", "install", "-q", "--compile-bytecode", "-p", PYTHON, *packages], check=True)


class Child(subprocess.Popen):
    """A process that answers each line of JSON with another, and ends when its input does."""

    def __init__(self, module, *arguments, **environment):
        command = [PYTHON, "-m", f"benchmarks.peers.{module}", *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(command, cwd=ROOT, env=ENVIRONMENT | environment, text=True, **pipes)

    def read(self):
        return json.loads(self.stdout.readline() or sys.exit(f"{self.args[2:]} failed; see above."))

    def ask(self, question):
        print(json.dumps(question), file=self.stdin, flush=True)
        return self.read()


class Run:
    def __init__(self, server, rounds):
        self._server, self._url, self._rounds = server, server.read(), rounds
        self.samples = defaultdict(list)  # by (figure, tools, case, library)

    def _worker(self, library, tools):
        return Child("worker", library, tools, OPENAI_BASE_URL=self._url)

    def _traffic(self, delay=0.0):
        """What the server got since it was last asked. Its calls take `delay` from now on."""
        traffic = self._server.ask(delay)
        if traffic["problems"]:
            sys.exit(f"The server refused a request: {traffic['problems'][0]}")
        return traffic

    def _rotation(self, names, rounds):
        names = list(names)
        for number in range(rounds):
            yield from names[number % len(names) :] + names[: number % len(names)]

    def first_turns(self, tools):
        for name in self._rotation(LIBRARIES, min(self._rounds, 5 if tools == 1 else 3)):
            started = time.perf_counter()
            with self._worker(name, tools) as worker:
                worker.ask(["turn", "one tool"])
                self.samples["first turn", tools, "one tool", name].append(time.perf_counter() - started)
                self.samples["resident", tools, "one tool", name].append(worker.ask(["resident"]))

    def warm_turns(self, tools):
        names, turns = [*LIBRARIES, *(SEARCHING if tools > 1 else STRIPPED)], TURNS_PER_ROUND[tools]
        with ExitStack() as stack:
            workers = {name: stack.enter_context(self._worker(name, tools)) for name in names}
            for worker in workers.values():
                worker.ask(["cpu", "one tool", True, turns])  # to warm up
            for case in CASES:
                for figure in ("cpu", "cpu unstreamed") if tools == 1 else ("cpu",):
                    for name in self._rotation(names, self._rounds if tools == 1 else min(self._rounds, 3)):
                        self._traffic()
                        seconds = workers[name].ask(["cpu", case, figure == "cpu", turns])
                        self.samples[figure, tools, case, name].append(seconds)
                        traffic = self._traffic()
                        for count in ("calls", "bytes") if figure == "cpu" else ():
                            self.samples[count, tools, case, name].append(traffic[count] / turns)

    def slow_model(self, concurrent):
        with ExitStack() as stack:
            workers = {name: stack.enter_context(self._worker(name, 1)) for name in LIBRARIES}
            for worker in workers.values():
                worker.ask(["cpu", "chain of three", True, 3])
            self._traffic(CALL_SECONDS)
            for case in CASES:
                for name in self._rotation(workers, min(self._rounds, 3)):
                    self.samples["first word", 1, case, name].append(workers[name].ask(["turn", case]))
            for name, worker in workers.items():
                for figure, value in worker.ask(["burst", concurrent]).items():
                    self.samples[figure, 1, "burst", name].append(value)
            self.frozen_stall = workers[report.FAST].ask(["burst", concurrent, True])["stall"]
            self._traffic()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one round, up to 100 tools, a burst of 50")
    parser.add_argument("--chart", type=Path, default=HOME / "chart.svg", help="where to draw the chart")
    args = parser.parse_args()
    install()
    sizes = (1, 100) if args.quick else (1, 100, 1000)
    with Child("server") as server:
        run = Run(server, rounds=1 if args.quick else 15)
        steps = [(run.warm_turns, size) for size in sizes] + [
            (run.first_turns, size) for size in (1, sizes[-1])
        ]
        for step, size in [*steps, (run.slow_model, 50 if args.quick else 1000)]:
            print(
                f"{time.strftime('%X')} {step.__name__}({size}), load {os.getloadavg()[0]:.1f}",
                file=sys.stderr,
            )
            step(size)
            (HOME / "samples.json").write_text(json.dumps(list(run.samples.items())))
    figures = {key: median(values) for key, values in run.samples.items()}
    print(report.tables(figures))
    print(f"\nThe longest stall of {report.FAST} after gc.freeze(): {run.frozen_stall * 1e3:.0f} ms")
    args.chart.write_text(report.chart(figures))


if __name__ == "__main__":
    main()
