"""Lookups in SAMPLE TABLES, NOT FOR CLINICAL USE: tiny, model-written, and checked against no reference."""

from typing import Annotated

from pydantic import Field

from toolaware import Citation, ToolError, tool

SOURCE = Citation(title="This example's sample table (examples/clinical/samples.py)")

INTERACTIONS = {
    ("aspirin", "warfarin"): "a higher risk of bleeding",
    ("ibuprofen", "warfarin"): "a higher risk of bleeding",
    ("clarithromycin", "simvastatin"): "a higher risk of muscle damage",
    ("lisinopril", "spironolactone"): "a higher risk of high potassium",
    ("nitroglycerin", "sildenafil"): "a risk of severe low blood pressure",
}
RANGES = {  # low, high, and the units in which those hold
    "sodium": (135, 145, ["mmol/L", "mEq/L"]),
    "potassium": (3.5, 5.0, ["mmol/L", "mEq/L"]),
    "creatinine": (0.6, 1.2, ["mg/dL"]),
    "lactate": (0.5, 2.0, ["mmol/L"]),
}
PATIENTS = {  # invented people, by bed
    1: {"name": "Ines Example", "born": "1951-03-09", "diagnosis": "pneumonia", "drugs": ["warfarin"]},
    2: {"name": "Tom Sample", "born": "1968-11-23", "diagnosis": "heart failure", "drugs": ["lisinopril"]},
}
SEEN_BY = {"name": ["physician", "nurse"], "born": ["physician"]}

Name = Annotated[str, Field(min_length=1, max_length=60)]


@tool(name="drugs.interaction", title="Drug interaction", read_only=True, citations=[SOURCE])
def drug_interaction(first_drug: Name, second_drug: Name) -> dict:
    """Look up whether two drugs interact."""
    first, second = sorted(drug.strip().lower() for drug in (first_drug, second_drug))
    if effect := INTERACTIONS.get((first, second)):
        return _finding("interaction", f"The sample table lists {first} with {second}: {effect}.")
    return _finding("unknown", f"The sample table does not list {first} with {second}. They may interact.")


@tool(name="labs.range", title="Lab range", read_only=True, citations=[SOURCE])
def lab_range(test: Name, value: Annotated[float, Field(ge=0, le=1_000_000)], unit: Name) -> dict:
    """Say whether one lab value, such as potassium or sodium, is low or high."""
    test, unit = test.strip().lower(), unit.strip()
    low, high, units = RANGES.get(test, (0, 0, []))
    if unit.lower() not in map(str.lower, units):
        return _finding("unknown", f"There is no sample range for {test} in {unit}. It may be abnormal.")
    place = "below" if value < low else "above" if value > high else "within"
    return _finding(place, f"A {test} of {value} {unit} is {place} the sample range, {low} to {high}.")


@tool(name="patients.get", title="Patient record", read_only=True, masks=SEEN_BY)
def patient(bed: int) -> dict:
    """Get the record of the patient in a bed."""
    if bed not in PATIENTS:
        raise ToolError(f"There is no patient in bed {bed}. The sample ward has beds 1 and 2.")
    # Masks hide fields, so the sentence must not repeat one.
    return {"finding": f"This is the record for bed {bed}.", **PATIENTS[bed]}


def _finding(verdict: str, finding: str) -> dict:
    return {"finding": finding, "verdict": verdict}
