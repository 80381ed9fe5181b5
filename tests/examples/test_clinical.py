"""examples/clinical over real HTTP, on a scripted model unless a test is heavy."""

from contextlib import asynccontextmanager

import pytest

from examples.clinical.app import build, create_app
from tests.support.chat_server import serving
from tests.support.example_commands import command, documented, example, site
from tests.support.turns import codes, plan
from toolaware.testing import FakeLLM

SCORE = "SOFA score for PaO2/FiO2 250, platelets 90, bilirubin 1.95, MAP 65, GCS 14, creatinine 2.1?"
KNOWN = {"pao2_fio2_mmhg": 250, "platelets_k_per_ul": 90, "bilirubin_mg_dl": 1.95, "map_mmhg": 65, "gcs": 14}
ALL = KNOWN | {"creatinine_mg_dl": 2.1}
PAIR = ("drugs.interaction", {"first_drug": " Warfarin", "second_drug": "ASPIRIN"})
BED = ("patients.get", {"bed": 1})


@asynccontextmanager
async def clinic(*steps):
    """Gives `ask(message, role, after=turn)`. The model plans one of `steps` a turn, and may do nothing else."""
    llm = FakeLLM(selector=[plan(step) for step in steps], broker="They talked.")
    async with build(llm) as pipeline, serving(create_app(pipeline)) as client:

        async def post(route, body, role="physician"):
            response = await client.post(route, json=body, headers={"X-Demo-User": role})
            return response.json() | {"http": response.status_code}

        def ask(message, role="physician", after=None):
            return post(
                "/", {"message": message, "conversation_id": after and after["conversation_id"]}, role
            )

        ask.llm, ask.confirm = llm, lambda turn, **edit: post("/approve/", confirmation(turn, **edit))
        yield ask


def confirmation(turn, **edit):
    (step,) = turn["pending"]
    return {"correlation_id": turn["correlation_id"], "approve": [step["id"]], "edit": {step["id"]: edit}}


def result(turn):
    return turn["tool_results"][-1]["result"]


async def test_there_is_no_score_until_every_value_has_been_shown_and_confirmed():
    async with clinic(("sofa.score", ALL)) as ask:
        asked = await ask(SCORE)
        assert (asked["status"], result(asked), "of 24" in asked["reply"]) == ("needs_approval", None, False)
        shown = asked["pending"][0]["preview"].splitlines()
        assert (len(shown), shown[5], shown[-1]) == (
            12,
            "Creatinine (mg/dL): 2.1",
            "Norepinephrine (µg/kg/min): not given",
        )
        turn = await ask("Yes, that's correct", after=asked)
    assert turn["reply"].startswith("The SOFA score is 9 of 24. No vasopressor dose")
    assert "Singer" in turn["citations"][0]["title"]


async def test_the_clinician_corrects_adds_and_removes_values():
    async with clinic(("sofa.score", ALL | {"gcs": 4, "dopamine": 20})) as ask:
        asked = await ask(SCORE)
        assert (await ask.confirm(asked, creatinine_mg_dl=320))["http"] == 422
        turn = await ask.confirm(asked, gcs=14, creatinine_mg_dl=3.6, dopamine=None)
    assert (result(turn)["renal"], result(turn)["total"]) == (3, 10)


async def test_a_missing_value_is_asked_for_and_the_answer_is_confirmed_with_the_rest():
    async with clinic(("sofa.score", KNOWN), ("sofa.score", ALL)) as ask:
        asked = await ask("SOFA, please")
        assert [need["arg"] for need in asked["inputs_needed"]] == ["creatinine_mg_dl"]
        assert (await ask("2.1", after=asked))["pending"][0]["args"] == ALL


async def test_values_in_a_message_that_was_taken_for_an_emergency_are_seen_to_be_missing():
    async with clinic(("sofa.score", ALL)) as ask:
        blocked = await ask("She is unresponsive, on norepinephrine 0.3, with 100 mL of urine a day")
        assert "give any values in it again" in blocked["reply"]
        asked = await ask(SCORE, after=blocked)
        assert "Urine (mL/day): not given" in asked["pending"][0]["preview"]
        turn = await ask.confirm(asked, norepinephrine=0.3, urine_ml_day=100)
    assert result(turn)["total"] == 14


async def test_a_call_that_failed_can_be_corrected():
    llm = FakeLLM(selector=[plan(("patients.get", {"bed": 99}))], recovery=[plan(BED)])
    async with build(llm) as pipeline:
        turn = await pipeline.run("Who is in bed 99, or else 1?", user="dana")
    assert (turn.status, codes(turn)) == ("completed", ["tool_error", None])


def lab(test, value, unit="mmol/L"):
    return "labs.range", {"test": test, "value": value, "unit": unit}


@pytest.mark.parametrize(
    ("step", "verdict", "words"),
    [
        (PAIR, "interaction", "bleeding"),
        ((PAIR[0], {"first_drug": "warfarin", "second_drug": "amiodarone"}), "unknown", "They may interact"),
        (lab("Potassium", 3.4), "below", "below the sample range"),
        (lab("potassium", 3.5), "within", "within the sample range"),
        (lab("potassium", 5.0, "meq/l"), "within", "within the sample range"),
        (lab("potassium", 5.1), "above", "above the sample range"),
        (lab("troponin", 0), "unknown", "It may be abnormal"),
        (lab("creatinine", 1.0), "unknown", "It may be abnormal"),
    ],
)
async def test_a_lookup_is_marked_as_a_sample_and_never_takes_unknown_for_safe(step, verdict, words):
    async with clinic(step) as ask:
        turn = await ask(f"Check {step[1]}")
    assert result(turn)["verdict"] == verdict
    assert words in turn["reply"]
    assert turn["reply"].endswith("Not for clinical use.")
    assert "sample table" in turn["citations"][0]["title"]


@pytest.mark.parametrize(
    ("role", "hidden"), [("physician", []), ("nurse", ["1951"]), ("student", ["Ines", "1951"])]
)
async def test_fields_are_masked_by_role_for_the_browser_and_the_model(role, hidden):
    async with clinic(BED, PAIR, PAIR) as ask:
        turn = await ask("Who is in bed 1?", role)
        await ask("Do her drugs interact with aspirin?", role, after=turn)
    for seen in (str(turn), ask.llm.calls[-1].text):
        assert [each for each in ("pneumonia", "Ines", "1951") if each not in seen] == hidden


async def test_a_student_has_no_drug_lookup_and_a_stranger_nothing():
    async with clinic(PAIR, PAIR) as ask:
        turn = await ask("Warfarin with aspirin?", "student")
        assert (await ask("Warfarin with aspirin?", "stranger"))["http"] == 401
    assert (turn["tool_results"][0]["error_code"], result(turn)) == ("denied", None)
    assert turn["reply"].startswith("Nothing was checked.")


async def test_the_free_tier_runs_out_but_an_emergency_is_still_answered():
    async with clinic(*[BED] * 11) as ask:
        assert [(await ask("Bed 1?", "student"))["http"] for _ in range(6)] == [200] * 5 + [429]
        assert [(await ask("Bed 1?", "nurse"))["http"] for _ in range(6)] == [200] * 6
        assert (await ask("He is not breathing", "student"))["error"]["code"] == "emergency"


async def test_an_emergency_is_answered_before_any_model_call_and_the_chat_goes_on():
    async with clinic(BED) as ask:
        turn = await ask("SOFA, please. She has CHEST  PAIN and can’t breathe.")
        assert (turn["status"], ask.llm.calls) == ("blocked", [])
        assert "Call your emergency number" in turn["reply"]
        assert (await ask("He has chest pains"))["error"]["code"] == "emergency"
        assert (await ask("Bed 1?", after=turn))["status"] == "completed"


def asks_about_warfarin(client):
    assert "Not for clinical use" in client.get("/").text
    body = {"message": "Do warfarin and aspirin interact?"}
    turn = client.post("/api/chat/", json=body, headers={"X-Demo-User": "physician"}).json()
    assert (turn["status"], result(turn)["verdict"]) == ("completed", "interaction"), turn


@pytest.mark.heavy
def test_the_command_serves_the_page_and_the_chat():
    with site(example, "clinical", step=PAIR) as client:
        asks_about_warfarin(client)


@pytest.fixture(scope="module")
def local():
    """Posts to the example as it runs on the local model."""
    with site(command, "clinical") as client:

        def post(body, role="physician", route=""):
            return client.post(f"/api/chat/{route}", json=body, headers={"X-Demo-User": role}).json()

        yield post


@pytest.mark.heavy
def test_the_local_model_fills_in_the_values_of_a_score(local):
    asked = local({"message": documented(SCORE)})
    assert asked["pending"][0]["args"].items() >= ALL.items(), asked
    unstated = dict.fromkeys(asked["pending"][0]["args"].keys() - ALL.keys())
    turn = local(confirmation(asked, **unstated | {"norepinephrine": 0.2}), route="approve/")
    assert "The SOFA score is 12 of 24." in turn["reply"], turn


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("message", "role", "words"),
    [
        ("Do warfarin and aspirin interact?", "physician", "a higher risk of bleeding"),
        ("Do warfarin and amiodarone interact?", "nurse", "They may interact"),
        ("Check the lab range for potassium 5.8 mmol/L", "nurse", "above the sample range"),
        ("Who is in bed 1?", "student", "the record for bed 1"),
        ("She has chest pain", "student", "Call your emergency number"),
    ],
)
def test_the_local_model_answers_a_documented_request(local, message, role, words):
    turn = local({"message": documented(message)}, role)
    assert words in turn["reply"], turn
