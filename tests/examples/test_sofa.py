"""Each threshold of Table 1 in Singer et al., JAMA 2016;315(8):801, from both sides."""

import pytest

from examples.clinical.sofa import sofa_score

HEALTHY = {
    "pao2_fio2_mmhg": 450,
    "platelets_k_per_ul": 250,
    "bilirubin_mg_dl": 0.6,
    "map_mmhg": 85,
    "gcs": 15,
    "creatinine_mg_dl": 0.8,
}
TABLE = [  # organ, argument, other arguments, {value: points}
    ("respiration", "pao2_fio2_mmhg", {"respiratory_support": True},
     {400: 0, 399.9: 1, 300: 1, 299.9: 2, 200: 2, 199.9: 3, 100: 3, 99.9: 4}),
    ("respiration", "pao2_fio2_mmhg", {}, {400: 0, 399.9: 1, 300: 1, 299.9: 2, 200: 2, 199.9: 2, 99.9: 2}),
    ("coagulation", "platelets_k_per_ul", {},
     {150: 0, 149.9: 1, 100: 1, 99.9: 2, 50: 2, 49.9: 3, 20: 3, 19.9: 4, 0: 4}),
    ("liver", "bilirubin_mg_dl", {},
     {1.19: 0, 1.2: 1, 1.9: 1, 1.95: 1, 2.0: 2, 5.9: 2, 5.95: 2, 6.0: 3, 11.9: 3, 11.95: 3, 12.0: 4, 12.1: 4}),
    ("cardiovascular", "map_mmhg", {}, {70: 0, 69.9: 1}),
    ("cardiovascular", "dopamine", {}, {0: 0, 0.1: 2, 4.9: 2, 5: 2, 5.05: 3, 5.1: 3, 15: 3, 15.1: 4}),
    ("cardiovascular", "dobutamine", {}, {0: 0, 0.1: 2, 40: 2}),
    ("cardiovascular", "epinephrine", {}, {0: 0, 0.01: 3, 0.1: 3, 0.101: 4}),
    ("cardiovascular", "norepinephrine", {}, {0: 0, 0.01: 3, 0.1: 3, 0.101: 4}),
    ("cardiovascular", "norepinephrine", {"dobutamine": 5, "dopamine": 3, "map_mmhg": 50}, {0: 2, 0.1: 3, 0.2: 4}),
    ("nervous_system", "gcs", {}, {15: 0, 14: 1, 13: 1, 12: 2, 10: 2, 9: 3, 6: 3, 5: 4, 3: 4}),
    ("renal", "creatinine_mg_dl", {},
     {1.19: 0, 1.2: 1, 1.9: 1, 1.95: 1, 2.0: 2, 3.4: 2, 3.45: 2, 3.5: 3, 4.9: 3, 4.95: 3, 5.0: 4, 5.1: 4}),
    ("renal", "urine_ml_day", {}, {500: 0, 499: 3, 200: 3, 199: 4, 0: 4}),
    ("renal", "urine_ml_day", {"creatinine_mg_dl": 5.5}, {2000: 4, 499: 4}),
]  # fmt: skip


@pytest.mark.parametrize(("organ", "argument", "others", "points"), TABLE)
def test_each_boundary_scores_its_organ_and_no_other(organ, argument, others, points):
    for value, expected in points.items():
        args = HEALTHY | others | {argument: value}
        assert sofa_score.problems(args) == []
        score = sofa_score(**args)
        assert (value, score[organ], score["total"]) == (value, expected, expected)


def test_the_worst_score_is_24():
    score = sofa_score(60, 10, 15, 50, 3, 6, respiratory_support=True, urine_ml_day=0, norepinephrine=0.5)
    assert score["finding"] == "The SOFA score is 24 of 24."


def test_whatever_was_not_given_is_named():
    finding = sofa_score(**HEALTHY | {"pao2_fio2_mmhg": 150})["finding"]
    assert all(f"No {gap}" in finding for gap in ("respiratory support", "vasopressor dose", "urine output"))


@pytest.mark.parametrize("name", HEALTHY)
def test_no_organ_has_a_default(name):
    others = {other: value for other, value in HEALTHY.items() if other != name}
    assert [problem.missing for problem in sofa_score.problems(others)] == [name]
    assert sofa_score.problems(others | {name: None})


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "pao2_fio2_mmhg": [0, 0.4, 900],
        "platelets_k_per_ul": [150_000],
        "bilirubin_mg_dl": [0, 204],
        "map_mmhg": [0, 700],
        "gcs": [2, 16, 14.5],
        "creatinine_mg_dl": [0, 110],
        "urine_ml_day": [100_000],
        "dopamine": [400],
        "dobutamine": [400],
        "epinephrine": [20],
        "norepinephrine": [20],
    }.items(),
)
def test_impossible_values_are_refused(name, values):
    for value in (*values, -1, float("nan"), float("inf"), "normal", True):
        assert sofa_score.problems(HEALTHY | {name: value}), value
