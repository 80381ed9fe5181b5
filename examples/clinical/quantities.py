"""The values of a SOFA score as people write them: their names, their units, and what needs no unit."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

NUMBER = r"(?:\d{1,9}(?:[.,]\d{1,9}){0,3}|\.\d{1,9})(?!\d)"
_MICRO = "(?:[uµμ]|mc|micro)"
_PER = r" ?(?:/|per |a ) ?"
_DAY = r" ?(?:/|per|an?|in|over) ?(?:the last |the )?(?:day|d|24 ?(?:hours|hrs?|h))"
_ML, _KPA = "(?:mls?|cc)", 7.50062
_DOSE = {rf"{_MICRO}g(?:rams?)?{_PER}kg{_PER}min(?:ute)?": 1}


def numbers(written: str) -> set[float]:
    """Each number that this can mean. `0,2` has one reading, and `1,500` has two."""
    found = set()
    if re.fullmatch(r"\d*[.,]?\d+", written):
        found.add(float(written.replace(",", ".")))
    if grouped := re.fullmatch(r"([1-9]\d{0,2}([.,])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?", written):
        found.add(float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}"))
    return found


@dataclass(frozen=True)
class Quantity:
    """`names` and the keys of `units` and `words` are patterns. A unit's value converts it to `unit`.

    `is_plain` says whether a number with no unit can only be in `unit`. `none` is what "no ..." means.
    """

    label: str
    names: str
    unit: str = ""
    units: Mapping[str, float] = field(default_factory=dict)
    other_unit: str = ""
    is_plain: Callable[[float], bool] = lambda value: True
    none: float | None = None
    least: float = 0  # a smaller value, but for 0, is a misreading
    words: Mapping[str, float] = field(default_factory=dict)


def _drug(label: str, names: str, usual: float) -> Quantity:
    """A larger number may be a pump's rate, or a dose that is not by weight."""
    return Quantity(f"{label} dose", names, "µg/kg/min", _DOSE, is_plain=lambda dose: dose <= usual, none=0)


QUANTITIES = {  # by the tool's argument
    "pao2_fio2_mmhg": Quantity(
        "PaO2/FiO2",
        r"(?:pao[2₂] ?[/:] ?fio[2₂]|p ?[/:]? ?f|horo[vw]itz)(?: ratio| index)?",
        "mmHg",
        {"mm ?hg": 1, "kpa": _KPA},
        "kPa",
        lambda ratio: ratio >= 70,
    ),
    "platelets_k_per_ul": Quantity(
        "platelet count",
        "platelets?(?: count)?|plts?|thrombocytes",
        "thousand/µL",
        {
            rf"(?:k|thousand|[x×*] ?10(?:\^3|³))(?:{_PER}(?:{_MICRO}l|mm[3³]))?": 1,
            rf"[x×*] ?10(?:\^9|⁹){_PER}l|{_PER}nl": 1,
            rf"(?:cells)?{_PER}(?:{_MICRO}l|mm[3³])": 0.001,
        },
        "cells per µL",
        least=1,
    ),
    "bilirubin_mg_dl": Quantity(
        "bilirubin",
        "(?:total |t)?bili(?:rubin)?",
        "mg/dL",
        {f"mg{_PER}dl": 1, f"{_MICRO}mol(?:{_PER}l)?": 1 / 17.1},
        "µmol/L",
        lambda level: level < 3 or (level < 20 and level % 1 > 0),  # µmol/L come as whole numbers
    ),
    "map_mmhg": Quantity(
        "mean arterial pressure",
        "map|mean arterial(?: blood)? pressure",
        "mmHg",
        {"mm ?hg": 1},
        is_plain=lambda pressure: pressure >= 20,
    ),
    "gcs": Quantity(
        "Glasgow Coma Scale", "gcs|glasgow(?: coma)?(?: scale| score)?", units={"(?:/|of) ?15": 1}
    ),
    "creatinine_mg_dl": Quantity(
        "creatinine",
        "(?:serum )?crea(?:t|tinine?)?|s?cr",
        "mg/dL",
        {f"mg{_PER}dl": 1, f"{_MICRO}mol(?:{_PER}l)?": 1 / 88.4, f"mmol{_PER}l": 1000 / 88.4},
        "µmol/L",
        lambda level: level < 15,
    ),
    "respiratory_support": Quantity(
        "respiratory support",
        "(?:respiratory|ventilatory) support|(?:mechanical(?:ly)? |invasive )?vent(?:ilat(?:ed|ion|or))?"
        "|intubated|cpap|bipap|niv",
        none=False,
        words={"room air|breathing unaided": False},
    ),
    "urine_ml_day": Quantity(
        "urine output",
        "urine(?: output)?|uop?|diuresis",
        "mL a day",
        {f"{_ML}{_DAY}": 1, f"(?:l|lit(?:re|er)s?){_DAY}": 1000},
        is_plain=lambda volume: volume == 0 or volume >= 100,  # less may be an hour's, or litres
        least=5,
        words={"anuri[ac]": 0},  # under 100 mL a day, all of which score alike
    ),
    "dopamine": _drug("dopamine", "dopamine?", 50),
    "dobutamine": _drug("dobutamine", "dobutamine?", 50),
    "epinephrine": _drug("epinephrine", "epi(?:nephrine?)?|adrenaline?", 1),
    "norepinephrine": _drug("norepinephrine", "nor[- ]?(?:epi(?:nephrine?)?|ad(?:renaline?)?)|levophed", 1),
}
DRUGS = ("dopamine", "dobutamine", "epinephrine", "norepinephrine")
GROUPS = {  # words for a drug that do not say which, and the drugs that they surely cover
    "vasopressor": ("(?:vaso)?pressors?|catecholamines?", {"dopamine", "epinephrine", "norepinephrine"}),
    "inotrope": ("inotropes?", {"dobutamine"}),
}
