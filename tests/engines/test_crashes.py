"""A real process is killed in the middle of five turns. This is where the engines differ."""

import json
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import pytest

from tests.engines.doomed import STOPS, parts
from tests.support.temporal import outcome, until
from tests.support.turns import codes

PLACES = {
    "fast": ["selector", "read", "upsert", "write", "composer"],
    "full": ["router", "selector", "read", "upsert", "write", "summarizer", "composer"],
}


@pytest.mark.heavy
@pytest.mark.parametrize(("mode", "model_calls"), [("fast", 2), ("full", 5)])
async def test_a_killed_process_fails_its_turns_unless_the_engine_is_durable(
    site, tmp_path, mode, model_calls
):
    order = PLACES[mode]
    (log := tmp_path / "calls").touch()

    def calls(turn):
        return [call[1:] for call in map(json.loads, log.read_text().splitlines()) if call[0] == turn]

    def places(turn):
        return [place for place, _ in calls(turn)]

    temporal = [site.server.address, site.task_queue] if site.server else []
    command = [sys.executable, "-m", "tests.engines.doomed", site.store, log, mode, *temporal]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            await until(lambda: all(stop in places(stop) for stop in STOPS))
            async with aclosing((await site.process()).watch("read", user="ada")) as events:
                assert await anext(e.tool_id async for e in events if e.type == "tool_started") == "read"
        finally:
            process.kill()
    app = await site.app(*parts(log, mode, hang=False), mode=mode)
    turns = {stop: await outcome(app, stop) for stop in STOPS}

    assert codes(turns["write"]) == [None, None, "outcome_unknown"]
    assert "`write` was started, but its outcome is unknown" in turns["write"].reply
    for stop in STOPS:
        events = await app.audit(stop)
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        assert (events[0].kind, events[-1].kind) == ("turn_started", "turn_finished")

    if not site.server:
        assert {(turn.status, turn.error.code) for turn in turns.values()} == {("failed", "interrupted")}
        assert all(places(stop) == order[: order.index(stop) + 1] for stop in STOPS)
        assert codes(turns["upsert"]) == [None, "outcome_unknown", "not_run"]
        assert "Already done: `upsert`, `write`" in turns["composer"].reply
        return
    assert (turns.pop("write").status, places("write")) == ("degraded", order)
    for stop, turn in turns.items():
        at = order.index(stop)
        assert (turn.status, turn.reply, turn.usage.calls) == ("completed", "Done.", model_calls)
        assert places(stop) == order[: at + 1] + order[at:]
    assert [key for place, key in calls("upsert") if place == "upsert"] == ["upsert:s2"] * 2
