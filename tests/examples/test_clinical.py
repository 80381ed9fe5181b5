"""examples/clinical over real HTTP, on a scripted model unless a test is heavy."""

from contextlib import asynccontextmanager

import pytest

from examples.clinical.app import build, create_app
from tests.support.chat_server import serving
from tests.support.example_commands import command, example, site
from tests.support.turns import codes, plan
from toolaware.testing import FakeLLM

VALUES = "PaO2/FiO2 250, platelets 90, bilirubin 1.95, MAP 65, GCS 14"
KNOWN = {"pao2_fio2_mmhg": 250, "platelets_k_per_ul": 90, "bilirubin_mg_dl": 1.95, "map_mmhg": 65, "gcs": 14}
PAIR = ("drugs.interaction", {"first_drug": " Warfarin", "second_drug": "ASPIRIN"})
BED = ("patients.get", {"bed": 1})


@asynccontextmanager
async def clinic(*steps):
    """Gives `ask(message, role, after=turn)`. The model plans one of `steps` a call, and may do nothing else."""
    llm = FakeLLM(selector=[plan(*[step] if step else []) for step in steps], broker="They talked.")
    async with build(llm) as pipeline, serving(create_app(pipeline)) as client:

        async def ask(message, role="physician", after=None):
            body = {"message": message, "conversation_id": after and after["conversation_id"]}
            response = await client.post("/", json=body, headers={"X-Demo-User": role})
            return response.json() | {"http": response.status_code}

        ask.llm = llm
        yield ask


def result(turn):
    return turn["tool_results"][0]["result"]


async def test_a_score_comes_with_a_card_and_its_source():
    async with clinic(("sofa.score", KNOWN | {"creatinine_mg_dl": 2.1, "urine_ml_day": 1500})) as ask:
        turn = await ask(f"SOFA for {VALUES}, creatinine 2.10, urine 1,500?")
    assert (turn["status"], turn["tool_results"][0]["display"]) == ("completed", "card")
    assert turn["reply"].startswith("The SOFA score is 9 of 24. No vasopressor dose")
    assert "urine" not in turn["reply"]
    assert "Singer" in turn["citations"][0]["title"]


@pytest.mark.parametrize("guess", [None, 1.0, 2, 1.95])
async def test_a_missing_value_is_asked_for_even_if_the_model_fills_it_in(guess):
    first = KNOWN | ({"creatinine_mg_dl": guess} if guess else {})
    twice = {"bilirubin_mg_dl": 1.95} if guess == 1.95 else {}  # which of the two was meant is unknown
    async with clinic(("sofa.score", first), ("sofa.score", {"creatinine_mg_dl": 3.6} | twice)) as ask:
        asked = await ask(f"SOFA for {VALUES}?")
        assert (asked["status"], result(asked)) == ("needs_input", None)
        assert {need["arg"] for need in asked["inputs_needed"]} == {"creatinine_mg_dl", *twice}
        assert "creatinine" in asked["reply"]
        turn = await ask("3.6", after=asked)
    assert (turn["status"], result(turn)["renal"], result(turn)["total"]) == ("completed", 3, 10)


async def test_the_model_is_asked_again_only_to_correct_a_call():
    llm = FakeLLM(selector=[plan(("patients.get", {"bed": 99}))], recovery=[plan(BED)])
    async with build(llm) as pipeline:
        turn = await pipeline.run("Who is in bed 99, or else 1?", user="dana")
    assert (turn.status, codes(turn), len(llm.calls)) == ("completed", ["tool_error", None], 2)


async def test_a_made_up_urine_output_is_dropped_and_the_reply_says_that_there_was_none():
    async with clinic(("sofa.score", KNOWN | {"creatinine_mg_dl": 2.1, "urine_ml_day": 1500})) as ask:
        assert "No urine output was given" in (await ask(f"SOFA for {VALUES}, creatinine 2.1?"))["reply"]


async def test_a_value_in_another_unit_is_asked_about_and_the_others_are_kept():
    wrong = lab("creatinine", 320, "mg/dL")
    async with clinic(("sofa.score", KNOWN | {"norepinephrine": 2}), wrong, None) as ask:
        first = await ask(f"SOFA for {VALUES}, norepinephrine 0,2?")
        second = await ask("Creatinine is 320", after=first)
        assert (second["status"], result(second)) == ("needs_input", None)
        assert second["reply"] == "Is the creatinine of 320 in mg/dL or µmol/L?"
        turn = await ask("µmol/L", after=second)  # for which the model picks no tool
    assert turn["tool_results"][0]["args"].items() >= (KNOWN | {"norepinephrine": 0.2}).items()
    assert (turn["status"], result(turn)["renal"], result(turn)["total"]) == ("completed", 3, 13)
    assert "I took 320 µmol/L as a creatinine of 3.62 mg/dL." in turn["reply"]


async def test_what_the_model_leaves_out_is_scored_or_asked_about():
    step = ("sofa.score", KNOWN | {"creatinine_mg_dl": 2.1})
    async with clinic(step, step, step) as ask:
        read = await ask(f"SOFA for {VALUES}, creatinine 2.1, norepinephrine 0,2, anuric")
        asked = await ask(f"SOFA for {VALUES}, creatinine 2.1, kidneys have shut down")
        assert (asked["status"], result(asked)) == ("needs_input", None)
        assert "I did not understand “kidneys have shut down”" in asked["reply"]
        answered = await ask("urine 150 mL/day, no pressors, nothing else", after=asked)
    assert (result(read)["cardiovascular"], result(read)["renal"], result(answered)["renal"]) == (4, 4, 4)
    assert "was given" not in read["reply"] + answered["reply"]


async def test_a_drug_that_was_named_to_another_tool_is_asked_about():
    async with clinic(PAIR, ("sofa.score", KNOWN)) as ask:
        first = await ask("She is on norepinephrine. Do warfarin and aspirin interact?")
        turn = await ask(f"SOFA for {VALUES}, creatinine 2.1", after=first)
    assert (turn["status"], "about vasopressors" in turn["reply"]) == ("needs_input", True)


async def test_a_value_can_be_changed_and_none_passes_to_the_next_patient():
    step = ("sofa.score", KNOWN | {"creatinine_mg_dl": 2.1})
    async with clinic(step, BED, step, step, step, None) as ask:
        first = await ask(f"SOFA for {VALUES}, creatinine 2.1, dopamine 20")
        await ask("Who is in bed 1?", after=first)
        changed = await ask("And if GCS is 5?", after=first)
        assert result(changed)["total"] == result(first)["total"] + 3
        assert "I kept the other values" in changed["reply"]
        second = await ask("Next patient: GCS 15, anuric", after=first)
        assert len(second["inputs_needed"]) == 5
        third = await ask(f"SOFA for {VALUES}, creatinine 2.1", after=first)
        assert (third["status"], "same patient" in third["reply"]) == ("needs_input", True)
        fourth = await ask("new", after=first)
    assert (result(fourth)["total"], "I dropped the earlier values" in fourth["reply"]) == (9, True)


async def test_an_answer_that_names_the_score_keeps_the_other_values():
    async with clinic(*[("sofa.score", KNOWN)] * 2) as ask:
        first = await ask(f"SOFA for {VALUES}, norepinephrine 0.3, anuric")
        assert result(await ask("creatinine 1.0 for the SOFA", after=first))["total"] == 14


async def test_no_inotropes_is_not_taken_for_no_vasopressors():
    async with clinic(("sofa.score", KNOWN)) as ask:
        assert "No vasopressor dose" in (await ask(f"SOFA for {VALUES}, Cr 1.0, no inotropes"))["reply"]


@pytest.mark.parametrize(
    ("message", "value", "asked"),
    [
        ("Is potassium 5,8 mmol/l high?", 5.8, []),
        ("Is potassium 5,8 mmol/L high?", 58, ["value"]),
        ("Is potassium 5,8 mmol/L high?", 5, ["value"]),
        ("Is potassium 5.8 high?", 5.8, ["unit"]),
    ],
)
async def test_a_lab_value_and_its_unit_must_both_have_been_typed(message, value, asked):
    async with clinic(lab("potassium", value)) as ask:
        assert [need["arg"] for need in (await ask(message))["inputs_needed"]] == asked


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
    assert (result(turn)["verdict"], result(turn)["notice"]) == (
        verdict,
        "Sample data, not for clinical use.",
    )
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


@pytest.mark.heavy
def test_the_local_model_looks_up_an_interaction():
    with site(command, "clinical") as client:
        asks_about_warfarin(client)
