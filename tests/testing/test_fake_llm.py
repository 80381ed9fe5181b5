import pytest

from tests.support.turns import NEEDS_TOOLS, pipeline, plan
from toolaware import ContextBundle, RouterDecision, Tool
from toolaware.guards import PermissionGate
from toolaware.phases import ConcurrentToolRunner, LLMComposer, LLMSummarizer, LLMToolSelector
from toolaware.testing import FakeLLM, make_turn

READ = Tool("read", handler=lambda: 42, read_only=True)


@pytest.mark.parametrize("mode", ["full", "fast"])
@pytest.mark.parametrize(
    ("scripts", "message"),
    [
        ({}, "no script for the router"),
        ({"router": ["not JSON"]}, "used up"),
        ({"router": NEEDS_TOOLS}, "selector"),
    ],
)
async def test_an_unscripted_call_fails_the_test_instead_of_degrading_the_turn(scripts, message, mode):
    with pytest.raises(AssertionError, match=message):
        await pipeline(FakeLLM(composer="Hi", **scripts), [READ], mode=mode).run("Go")


async def test_an_assertion_in_a_script_fails_the_test():
    def router(call):
        assert "calendar" in call.text

    with pytest.raises(AssertionError, match="router's script failed"):
        await pipeline(FakeLLM(router=router, composer="Hi"), [READ]).run("Go")


async def test_phases_can_be_chained_by_hand_on_one_turn():
    llm = FakeLLM(selector=plan(("read", {})), summarizer={"short_summary": "42"}, composer="It is 42.")
    turn, context = make_turn(llm=llm, tools=[READ], message="Read", user="ada"), ContextBundle()
    made = await LLMToolSelector().select_tools(turn, context, RouterDecision(needs_tools=True))
    assert (await turn.call_tool(made.plan_steps[0].id)).result == 42
    trace = await ConcurrentToolRunner().execute(turn, made)
    summary = await LLMSummarizer().summarize(turn, context, trace)
    assert "".join([piece async for piece in LLMComposer().compose(turn, context, summary)]) == "It is 42."
    assert len(turn.trace.steps) == 1


async def test_a_lone_turn_has_its_guards():
    turn = make_turn(llm=FakeLLM(), tools=[READ], permissions=PermissionGate(allow=["other"]))
    await turn.accept(plan(("read", {})))
    assert (await turn.call_tool("s1")).error_code == "denied"
