"""Running an example by its own command, on a scripted model behind the real SDK."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.turns import NEEDS_TOOLS, SUMMARY
from tests.support.wire import Answer, Wire


@contextmanager
def example(name, *arguments, step, **environment):
    """The example's process. Its model plans `step`, a `(tool_id, args)` pair, and replies "Done."."""

    def answer(request):
        if request.tools:
            return Answer(calls=[step])
        if request.schema:
            return NEEDS_TOOLS if "needs_tools" in request.schema["properties"] else SUMMARY
        return "Done."

    with Wire(answer) as wire:
        environment |= {"TOOL_AWARE_MODEL": "compatible:scripted", "TOOL_AWARE_BASE_URL": f"{wire.url}/v1"}
        with subprocess.Popen(
            [sys.executable, "-m", f"examples.{name}", *arguments],
            cwd=Path(__file__).parents[2],
            env={**os.environ, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()
