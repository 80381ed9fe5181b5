"""The SOFA score. NOT FOR CLINICAL USE.

The thresholds were checked against Table 1 of Singer et al., JAMA 2016;315(8):801, which adapts Vincent et
al. 1996. That table leaves gaps. Here bilirubin and creatinine stay in a band until the next one's printed
start (1.95 scores 1), exactly 12.0 and 5.0 score 4, and dopamine scores 2 up to and including 5.
"""

from typing import Annotated

from pydantic import Field

from toolaware import Citation, tool

SOURCE = Citation(
    title="Singer et al., JAMA 2016;315(8):801, Table 1",
    url="https://pmc.ncbi.nlm.nih.gov/articles/PMC4968574/table/T1",
)


def labels() -> dict[str, str]:
    return {name: sofa_score.label(name) for name in sofa_score.parameters["properties"]}


def all_values(args, ctx) -> str:
    """What the model left out changes the score too, so the clinician is shown that as well."""
    given = {name: value for name, value in args.items() if value is not None}
    return "\n".join(f"{label}: {given.get(name, 'not given')}" for name, label in labels().items())


@tool(name="sofa.score", title="SOFA score", read_only=True, preview=all_values, citations=[SOURCE])
def sofa_score(
    pao2_fio2_mmhg: Annotated[float, Field(title="PaO2/FiO2 (mmHg)", ge=10, le=800)],
    platelets_k_per_ul: Annotated[float, Field(title="Platelets (thousand/µL)", ge=0, le=3000)],
    bilirubin_mg_dl: Annotated[float, Field(title="Bilirubin (mg/dL)", gt=0, le=90)],
    map_mmhg: Annotated[float, Field(title="Mean arterial pressure (mmHg)", gt=0, le=250)],
    gcs: Annotated[int, Field(title="Glasgow Coma Scale", ge=3, le=15)],
    creatinine_mg_dl: Annotated[float, Field(title="Creatinine (mg/dL)", gt=0, le=40)],
    respiratory_support: Annotated[bool | None, Field(title="On respiratory support")] = None,
    urine_ml_day: Annotated[float | None, Field(title="Urine (mL/day)", ge=0, le=30_000)] = None,
    dopamine: Annotated[float | None, Field(title="Dopamine (µg/kg/min)", ge=0, le=100)] = None,
    dobutamine: Annotated[float | None, Field(title="Dobutamine (µg/kg/min)", ge=0, le=100)] = None,
    epinephrine: Annotated[float | None, Field(title="Epinephrine (µg/kg/min)", ge=0, le=10)] = None,
    norepinephrine: Annotated[float | None, Field(title="Norepinephrine (µg/kg/min)", ge=0, le=10)] = None,
) -> dict:
    """Calculate the SOFA organ failure score. Pass only the values that the user stated."""
    caveats = []
    respiration = sum(pao2_fio2_mmhg < limit for limit in (400, 300, 200, 100))
    if respiration > 2 and not respiratory_support:
        respiration = 2
        lack = "No respiratory support was stated" if respiratory_support is None else "There is no support"
        caveats.append(f"{lack}, so respiration is capped at 2.")

    doses = (dopamine, dobutamine, epinephrine, norepinephrine)
    is_unstated = not any(doses) and None in (dopamine, epinephrine, norepinephrine)
    dopamine, dobutamine, epinephrine, norepinephrine = (dose or 0 for dose in doses)
    if dopamine > 15 or epinephrine > 0.1 or norepinephrine > 0.1:
        circulation = 4
    elif dopamine > 5 or epinephrine or norepinephrine:
        circulation = 3
    elif dopamine or dobutamine:
        circulation = 2
    else:
        circulation = int(map_mmhg < 70)
    if is_unstated:
        caveats.append("No vasopressor dose in mcg/kg/min was given; with one, the score is higher.")

    renal = sum(creatinine_mg_dl >= limit for limit in (1.2, 2.0, 3.5, 5.0))
    if urine_ml_day is None:
        caveats.append("No urine output was given; under 500 mL a day, the score can be higher.")
    elif urine_ml_day < 500:
        renal = max(renal, 4 if urine_ml_day < 200 else 3)

    organs = {
        "respiration": respiration,
        "coagulation": sum(platelets_k_per_ul < limit for limit in (150, 100, 50, 20)),
        "liver": sum(bilirubin_mg_dl >= limit for limit in (1.2, 2.0, 6.0, 12.0)),
        "cardiovascular": circulation,
        "nervous_system": sum(gcs < limit for limit in (15, 13, 10, 6)),
        "renal": renal,
    }
    total = sum(organs.values())
    finding = " ".join([f"The SOFA score is {total} of 24.", *caveats])
    return {"finding": finding, **organs, "total": total}
