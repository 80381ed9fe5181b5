from tests.support.turns import SUMMARY, phases, pipeline, prompt, scripted
from toolaware import OutcomeSummary, Tool


def returning(name, value):
    return Tool(name, handler=lambda: value, read_only=True)


async def test_a_large_result_is_cut_with_the_cut_stated_and_crowds_out_no_other():
    llm = scripted(("big", {}), ("small", {}))
    turn = await pipeline(
        llm,
        [returning("big", "row " * 100_000), returning("small", "the 42")],
        context_tokens=5000,
        mode="full",
    ).run("Go")
    for phase in ("summarizer", "composer"):
        assert len(prompt(llm, phase)) < 20_000
        assert "of 400,002 characters shown]" in prompt(llm, phase)
        assert "the 42" in prompt(llm, phase)
    assert len(turn.trace.steps[0].result) == 400_000


async def test_a_link_that_is_in_no_result_is_dropped():
    links = ["https://docs.example/a", "https://docs.example/", "https://made-up.example/a"]
    llm = scripted(("find", {}), summarizer={**SUMMARY, "links": links})
    turn = await pipeline(llm, [returning("find", {"text": "See https://docs.example/a."})], mode="full").run(
        "Go"
    )
    assert turn.summary.links == ["https://docs.example/a"]


async def test_a_parse_retry_leaves_the_turn_completed():
    llm = scripted(("find", {}), summarizer=[{**SUMMARY, "confidence": 7}, SUMMARY])
    turn = await pipeline(llm, [returning("find", 1)], mode="full").run("Go")
    assert (turn.status, turn.summary) == ("completed", OutcomeSummary(**SUMMARY))


async def test_if_it_fails_code_makes_the_summary_and_the_composer_still_has_the_figures():
    llm = scripted(("find", {}), summarizer=RuntimeError("down"))
    turn = await pipeline(llm, [returning("find", 1234.56)], mode="full").run("Go")
    assert (turn.status, turn.summary.short_summary) == ("degraded", "1 of 1 tool calls succeeded.")
    assert "1234.56" in prompt(llm, "composer")


async def test_there_is_no_summary_when_no_tool_ran():
    llm = scripted(("unknown", {}))
    turn = await pipeline(llm, [returning("find", 1)], mode="full").run("Go")
    assert turn.summary is None
    assert "Problem: `unknown` is not available to you, so it did not run." in prompt(llm, "composer")
    assert "summarizer" not in phases(llm)
