"""What examples/clinical reads from a user's words, and what it asks about instead."""

import pytest

from examples.clinical.case import PATIENT, UNREAD, Case

WHOLE = "SOFA for PaO2/FiO2 150, platelets 90, bilirubin 1.95, MAP 65, GCS 14, creatinine 2.1"
RATIO, PLATELETS, BILIRUBIN = "pao2_fio2_mmhg", "platelets_k_per_ul", "bilirubin_mg_dl"
CREATININE, URINE, SUPPORT = "creatinine_mg_dl", "urine_ml_day", "respiratory_support"


def heard(*messages):
    case = Case()
    for message in messages:
        case.hear(message)
    return case


@pytest.mark.parametrize(
    ("message", "values"),
    [
        ("norepinephrine 0,2", {"norepinephrine": 0.2}),
        ("on noradrenaline at .15 µg/kg/min", {"norepinephrine": 0.15}),
        ("Levophed 0.125 mcg/kg/min and adrenaline 0,05", {"norepinephrine": 0.125, "epinephrine": 0.05}),
        ("no vasopressors", dict.fromkeys(["dopamine", "epinephrine", "norepinephrine"], 0)),
        ("no inotropes", {"dobutamine": 0}),
        ("off dopamine", {"dopamine": 0}),
        ("She is anuric.", {URINE: 0}),
        ("urine 1,500", {URINE: 1500}),
        ("urine output 1.500 mL", {URINE: 1500}),
        ("UO 0,4 L/24h", {URINE: 400}),
        ("urine 80 ml in 24 hours", {URINE: 80}),
        ("intubated", {SUPPORT: True}),
        ("not on the ventilator", {SUPPORT: False}),
        ("respiratory support: no", {SUPPORT: False}),
        ("intubated? no", {SUPPORT: False}),
        ("creatinine - 320 (µmol/L), nor-epinephrine 0.2", {CREATININE: 3.62, "norepinephrine": 0.2}),
        ("on room air", {SUPPORT: False}),
        ("P/F ratio 20 kPa", {RATIO: 150.012}),
        ("plt 45,000/µL", {PLATELETS: 45}),
        ("platelets 45 x10^9/L", {PLATELETS: 45}),
        ("bili 34,2 umol/l; Cr=0.32 mmol/L", {BILIRUBIN: 2, CREATININE: 3.62}),
        ("GCS 9/15 MAP 55mmHg creat 1,3", {"gcs": 9, "map_mmhg": 55, CREATININE: 1.3}),
        ("- GCS: 9\n- MAP: 55,bilirubin 6,5", {"gcs": 9, "map_mmhg": 55, BILIRUBIN: 6.5}),
    ],
)
def test_a_value_is_read_in_its_usual_spellings_and_the_others_stay(message, values):
    case = heard(WHOLE, message)
    assert (case.values, case.questions()) == (heard(WHOLE).values | values, {})


@pytest.mark.parametrize(
    ("message", "asked"),
    [
        ("on norepinephrine", "norepinephrine"),
        ("norepinephrine 8", "norepinephrine"),
        ("norepinephrine 0.5 mg/h", "norepinephrine"),
        ("norepinephrine 0.8 mcg/min", "norepinephrine"),
        ("norepinephrine 0.5 mL", "norepinephrine"),
        ("norepinephrine 0.2 stopped", "norepinephrine"),
        ("0.2 of norepinephrine", "norepinephrine"),
        ("dopamine five", "dopamine"),
        ("on pressors", "vasopressor"),
        ("on pressors, dopamine 7", "vasopressor"),
        ("dobutamine 5 and on pressors", "vasopressor"),
        ("not on NIV", SUPPORT),
        ("norepinephrine 0.2, no inotropes", "norepinephrine"),
        ("urine 30", URINE),
        ("urine 120 mL/h", URINE),
        ("urine 400 mL in 6 hours", URINE),
        ("no urine", URINE),
        ("not anuric", URINE),
        ("never ventilated", SUPPORT),
        ("P/F 25", RATIO),
        ("platelets <20", PLATELETS),
        ("platelets 90,000", PLATELETS),
        ("platelets -5", PLATELETS),
        ("bilirubin 12", BILIRUBIN),
        ("creatinine 30", CREATININE),
        ("creatinine 1,200", CREATININE),
        ("creatinine 320 mg/dL", CREATININE),
        ("creatinine 3 kPa", CREATININE),
        ("creatinine 1.1, creatinine 4", CREATININE),
        ("GCS 10-12", "gcs"),
        ("GCS 14,5", "gcs"),
        ("GCS 16", "gcs"),
        ("oliguric", UNREAD),
        ("no pressors, urine 900, room air, vasopressin 0.03", UNREAD),
        ("norepinephrine 0, 2", UNREAD),
        ("bekommt Arterenol", UNREAD),
        ("dopamine 3, and something to raise the pressure", UNREAD),
    ],
)
def test_what_is_not_certain_is_asked_for_and_the_others_stay(message, asked):
    case, before = heard(WHOLE, message), heard(WHOLE).values
    assert list(case.questions()) == [asked]
    assert asked not in case.values
    assert all(case.values[name] == value for name, value in before.items() if name != asked)


@pytest.mark.parametrize(
    ("messages", "values"),
    [
        (["creatinine 320, bilirubin 34", "umol/L"], {CREATININE: 3.62, BILIRUBIN: 1.988}),
        (
            ["creatinine 320, bilirubin 12", "creatinine in µmol/L", "mg/dL"],
            {CREATININE: 3.62, BILIRUBIN: 12},
        ),
        (["creatinine 320", "Sorry, creatinine 3,2"], {CREATININE: 3.2}),
        (["platelets 90,000", "cells per µL"], {PLATELETS: 90}),
        (["on norepinephrine", "0,2"], {"norepinephrine": 0.2}),
        (["norepinephrine 2", "mcg/kg/min"], {"norepinephrine": 2}),
        (["on dopamine", "None."], {"dopamine": 0}),
        (["on inotropes", "dobutamine 5"], {"dobutamine": 5}),
        (["on pressors", "norepinephrine 8", "norepinephrine 0.2"], {"norepinephrine": 0.2}),
        (["on pressors, dopamine 7", "nothing else"], {"dopamine": 7}),
        (["intubated", "not on NIV", "yes"], {SUPPORT: True}),
        (["intubated", "not on NIV", "no respiratory support"], {SUPPORT: False}),
        (["levo 0.3", "norepinephrine 0.3", "No, nothing else."], {"norepinephrine": 0.3}),
        (["has sepsis", "no"], {}),
        (["has sepsis", "nothing else"], {}),
        (["oliguric", "yes", "300", "urine 300, nothing else"], {URINE: 300}),
    ],
)
def test_an_answer_settles_its_question(messages, values):
    assert heard(WHOLE, *messages[:-1]).questions()
    case = heard(WHOLE, *messages)
    assert (case.values, case.questions()) == (heard(WHOLE).values | values, {})


@pytest.mark.parametrize(
    ("messages", "asked"),
    [
        (["levo 0.3", "not intubated"], UNREAD),
        (["oliguric", "no pressors"], UNREAD),
        (["levo 0.3", "dopamine 3"], UNREAD),
        (["levo 0.3, not on NIV", "no"], UNREAD),
        (["creatinine 1.0 levo 0.3", "1.0"], UNREAD),
        (["levo 0.3, GCS 16", "nothing else", "14"], UNREAD),
        (["levo 0.3", "oliguric, nothing else"], UNREAD),
        (["dopamine 3 plus another vasopressor", "dopamine 4"], "vasopressor"),
        (["on pressors", "no inotropes"], "vasopressor"),
        (["on pressors", "dobutamine 5"], "vasopressor"),
        (["on pressors", "nothing else"], "vasopressor"),
        (["on inotropes", "no pressors"], "inotrope"),
        (["intubated", "not on NIV"], SUPPORT),
        (["on CPAP", "not intubated", "not intubated"], SUPPORT),
    ],
)
def test_a_question_stays_open_when_something_else_is_answered(messages, asked):
    assert list(heard(f"{WHOLE}, {messages[0]}", *messages[1:]).questions()) == [asked]


SICK = f"{WHOLE}, intubated, norepinephrine 0.3, anuric"
WELL = "P/F 450, platelets 250, bilirubin 0.5, MAP 80, GCS 15, creatinine 0.8"


@pytest.mark.parametrize(
    "message",
    [WELL, f"Another score please, for a 40-year-old woman: {WELL}", "What is the SOFA if creatinine is 3?"],
)
def test_a_message_that_may_be_about_someone_else_is_asked_about(message):
    for evasion in ([], ["yes"], ["no"], ["nothing else"], ["GCS 13"]):
        assert list(heard(SICK, message, *evasion).questions()) == [PATIENT]
    same, new = heard(SICK, message, "Same."), heard(SICK, message, "a new one")
    assert (same.values, same.questions()) == (heard(SICK).values | heard(message).values, {})
    assert (new.values, new.questions()) == (heard(message).values, heard(message).questions())
    assert "kept" in same.note and "dropped" in new.note


def test_it_is_not_asked_whose_values_these_are_where_that_is_plain_or_makes_no_difference():
    for case in (heard(SICK, f"New pt: {WELL}"), heard(WHOLE, WELL)):
        assert (case.values, case.questions()) == (heard(WELL).values, {})


def test_a_change_of_patient_that_was_told_to_another_tool_is_asked_about():
    case = heard(SICK)
    case.overhear("Next patient: do warfarin and aspirin interact?")
    case.hear("GCS 15")
    assert list(case.questions()) == [PATIENT]


def test_a_bare_number_is_not_shared_out_between_questions():
    assert list(heard(WHOLE, "on dopamine and dobutamine", "5").questions()) == ["dopamine", "dobutamine"]


def test_words_that_were_not_understood_are_not_forgotten_over_another_question():
    assert list(heard(f"{WHOLE}, oliguric, GCS 16", "14").questions()) == [UNREAD]
    assert list(heard(f"{WHOLE}, oliguric", "GCS 13").questions()) == [UNREAD]
    assert list(heard(f"{WHOLE}, oliguric, on a drip", "urine 300").questions()) == [UNREAD]
