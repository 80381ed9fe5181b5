"""Running an example by its own command, on the local model or a scripted one behind the real SDK."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx2

from tests.support.servers import free_port, wait_for_port
from tests.support.wire import Answer, Wire


def documented(message):
    """The message, which the manual must suggest in just these words."""
    assert f"*{message}*" in (Path(__file__).parents[2] / "docs/examples.md").read_text()
    return message


def has_results(request):
    """Whether this Chat Completions request follows a round of calls."""
    return request.body["messages"][-1]["role"] == "tool"


@contextmanager
def example(name, *arguments, step, **environment):
    """The example's process. Its model plans `step`, a `(tool_id, args)` pair, and replies "Done."."""

    def answer(request):
        return Answer(calls=[step]) if request.tools and not has_results(request) else "Done."

    with Wire(answer) as wire:
        environment |= {"TOOL_AWARE_MODEL": "compatible:scripted", "TOOL_AWARE_BASE_URL": f"{wire.url}/v1"}
        with command(name, *arguments, **environment) as process:
            yield process


@contextmanager
def command(name, *arguments, **environment):
    """The example's process, on the local model unless `environment` names another."""
    with (
        tempfile.TemporaryDirectory() as scratch,  # a killed example cannot remove its own files
        subprocess.Popen(
            [sys.executable, "-m", f"examples.{name}", *arguments],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "TMPDIR": scratch, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def site(start, name, *arguments, **options):
    """An HTTP client for the address that the example prints. `start` is `example` or `command`."""
    port = free_port()
    with start(name, f"--port={port}", *arguments, **options) as process:
        url = process.stdout.readline().removeprefix("Open ").strip()
        wait_for_port(port, process)
        with httpx2.Client(base_url=url, follow_redirects=True, trust_env=False, timeout=800) as client:
            yield client
