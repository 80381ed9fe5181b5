import pytest

from tests.support.turns import codes, pipeline, plan, scripted
from toolaware import Tool
from toolaware.guards import StepLimiter


@pytest.mark.parametrize(
    ("keywords", "limit"),
    [({}, 10), ({"max_steps": 2}, 2), ({"max_steps": 2, "step_limiter": StepLimiter(4)}, 4)],
)
async def test_the_step_past_the_limit_does_not_run(keywords, limit):
    ran = []
    llm = scripted(*[("tick", {})] * 11)
    turn = await pipeline(llm, [Tool("tick", handler=lambda: ran.append(1), read_only=True)], **keywords).run(
        "Go"
    )
    assert (turn.status, len(ran)) == ("degraded", limit)
    assert codes(turn) == [None] * limit + ["step_limit"] * (11 - limit)
    assert turn.reply.count("more steps than one turn may take") == 1


async def test_steps_count_across_rounds_and_no_round_follows_the_limit():
    llm = scripted(selector=plan(("tick", {}), ("tick", {}), replan=True))
    turn = await pipeline(llm, [Tool("tick", handler=lambda: 1, read_only=True)], max_steps=3).run("Go")
    assert codes(turn) == [None, None, None, "step_limit"]
    assert [(call.phase, bool(call.tools)) for call in llm.calls] == [
        ("router", True),
        ("selector", True),
        ("composer", False),
    ]
