from tests.support.turns import pipeline, plan, scripted
from toolaware import Tool
from toolaware.phases import LLMToolSelector

READ = Tool("read", handler=lambda: 1, read_only=True)


async def test_no_document_reaches_a_selector_between_its_rounds():
    seen = []

    class Curious(LLMToolSelector):
        async def wants_recovery(self, turn, context):
            seen.append(turn.documents)
            return False

    turn = await pipeline(scripted(("read", {})), [READ], selector=Curious()).run("Go", documents=["A page"])
    assert (turn.status, seen, len(turn.citations)) == ("completed", [[]], 1)


async def test_a_selector_that_fails_between_rounds_still_leaves_a_reply():
    class Broken(LLMToolSelector):
        async def wants_recovery(self, turn, context):
            raise RuntimeError("down")

    turn = await pipeline(scripted(selector=plan(("read", {}))), [READ], selector=Broken()).run("Go")
    assert (turn.status, turn.error.code, turn.reply[:5]) == ("degraded", "selector_failed", "Done.")
