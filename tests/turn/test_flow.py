from datetime import date
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from tests.support.turns import pipeline, plan, scripted
from toolaware import RouterDecision, Tool
from toolaware.phases import LLMToolSelector

READ = Tool("read", handler=lambda: 1, read_only=True)


async def test_no_document_reaches_a_selector_between_its_rounds():
    seen = []

    class Curious(LLMToolSelector):
        async def select_tools(self, turn, context, decision):
            seen.append(turn.documents)
            return await super().select_tools(turn, context, decision)

    turn = await pipeline(scripted(("read", {})), [READ], selector=Curious()).run("Go", documents=["A page"])
    assert (turn.status, seen, len(turn.citations)) == ("completed", [[], []], 1)


async def test_a_selector_that_fails_between_rounds_still_leaves_a_reply():
    class Broken(LLMToolSelector):
        async def select_tools(self, turn, context, decision):
            if turn.plans:
                raise RuntimeError("down")
            return await super().select_tools(turn, context, decision)

    turn = await pipeline(scripted(selector=plan(("read", {}))), [READ], selector=Broken()).run("Go")
    assert (turn.status, turn.error.code, turn.reply[:5]) == ("degraded", "selector_failed", "Done.")


class Score(BaseModel):
    day: date


class Price(BaseModel):
    cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]


async def test_a_model_that_its_json_would_change_stays_json_after_a_pause(caplog):
    class Router:
        async def decide(self, turn, context):
            turn.extras["price"] = Price(cents=5)
            return RouterDecision(needs_tools=True)

    save = Tool("save", handler=lambda: 1)
    p = pipeline(scripted(("save", {})), [save], {"confirm": ["save"]}, router=Router())
    paused = await p.run("Go", user="ada")
    assert (await p.resume(paused.correlation_id, user="ada", approve=["s1"])).extras == {
        "price": {"cents": 500}
    }
    assert "extra_stored_as_json" in caplog.text


async def test_extras_hand_back_the_models_that_were_put_in_also_after_a_pause():
    score = Score(day=date(2027, 1, 1))

    class Router:
        async def decide(self, turn, context):
            turn.extras.update(score=score, all=[{"one": score}], day=score.day)
            return RouterDecision(needs_tools=True)

    p = pipeline(
        scripted(("save", {})), [Tool("save", handler=lambda: 1)], {"confirm": ["save"]}, router=Router()
    )
    paused = await p.run("Go", user="ada")
    assert paused.extras == {"score": score, "all": [{"one": score}], "day": "2027-01-01"}
    turn = await p.resume(paused.correlation_id, user="ada", approve=["s1"])
    assert turn.extras["score"] == score
    assert (await p.audit(turn.correlation_id))[-1].data["extras"]["score"] == {"day": "2027-01-01"}
