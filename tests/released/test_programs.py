"""Programs that were written against a release run on today's code. Its folder here is never written again."""

from functools import wraps
from pathlib import Path

import pytest

from tests.support.doc_examples import run_examples, runs
from tests.support.turns import phases, pipeline, scripted
from toolaware import Tool, ToolAwarePipeline

RELEASE = Path(__file__).with_name("5a19c73")


@pytest.mark.parametrize("templates", ["built in", pytest.param("copied", marks=pytest.mark.heavy)])
@pytest.mark.parametrize(("page", "with_heavy"), list(runs(sorted((RELEASE / "programs").iterdir()))))
async def test_the_released_examples_run(page, with_heavy, templates, tmp_path, monkeypatch):
    build = ToolAwarePipeline.__init__

    @wraps(build)
    def with_copies(self, **keywords):
        build(self, **{"prompts": RELEASE / "templates", **keywords})

    if templates == "copied":
        monkeypatch.setattr(ToolAwarePipeline, "__init__", with_copies)
    await run_examples(page, with_heavy, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("mode", "calls"),
    [("fast", ["router", "composer"]), ("full", ["router", "selector", "summarizer", "composer"])],
)
async def test_copies_of_the_released_templates_are_used_and_cost_no_further_call(mode, calls):
    llm, tools = scripted(("clock", {})), [Tool("clock", handler=lambda: "nine", read_only=True)]
    turn = await pipeline(llm, tools, prompts=RELEASE / "templates", mode=mode).run("Time?")
    assert (turn.status, phases(llm)) == ("completed", calls)
    assert "Rough notes" in llm.calls[-1].text and "nine" in llm.calls[-1].text
