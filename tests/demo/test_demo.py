"""The demo's command, with the real calendar server and a scripted model behind the real SDK."""

import os
import re
import subprocess
import sys
from datetime import date, timedelta

import pytest

from tests.support.wire import Answer, Wire


def demo(*arguments, typed="", **environment):
    command = [sys.executable, "-m", "toolaware", "demo", *arguments]
    return subprocess.run(
        command, env={**os.environ, **environment}, input=typed, capture_output=True, text=True
    )


@pytest.mark.heavy
def test_it_shows_each_phase_asks_for_approval_and_ends_with_the_id():
    days = {"start": str(date.today()), "end": str(date.today() + timedelta(days=7))}
    calls = [("calendar.listEvents", days), ("calendar.cancelEvent", {"id": "{{s1.events[0].id}}"})]
    with Wire([Answer(calls=calls), "It is \x1b[31mcancelled."]) as wire:
        done = demo(
            "Cancel my next meeting",
            typed="y\n",
            TOOL_AWARE_MODEL="compatible:m",
            TOOL_AWARE_BASE_URL=wire.url,
        )
    assert done.returncode == 0, done.stderr
    shown = re.findall(r"^\[(\w+)\]$", done.stdout, re.MULTILINE)
    assert shown == ["broker", "router", "selector", "runner", "runner", "selector"]
    assert re.search(r"cancelled\.\n\nstatus: completed, .*\ncorrelation_id: [0-9a-f-]{36}\n", done.stdout)
    assert "\x1b" not in done.stdout


@pytest.mark.heavy
def test_a_missing_calendar_is_named_before_any_model_is_loaded(tmp_path):
    done = demo("--ics", str(tmp_path / "gone.ics"))
    assert (done.returncode, done.stdout) == (2, "")
    assert "gone.ics" in done.stderr
    assert "Traceback" not in done.stderr
