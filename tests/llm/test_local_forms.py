import re

import pytest

from toolaware.llm.local.forms import as_described, as_iso, choices, described_pattern


@pytest.mark.parametrize(
    ("description", "fits", "does_not"),
    [
        ("Departure, as hh:mm", "16:00", "1607120000"),
        ("The day (YYYY-MM-DD)", "2027-03-10", "10 March"),
        ("As DD.MM.YYYY", "23.04.2027", "04.23.2027"),
        ("As 'MM/DD/YYYY'", "2027-04-23", "0423-20-23"),
        ("In the form YYYY-MM-DD HH:mm:ss.", "2027-04-23 16:00:00", "2027-04-23 16:00"),
        ("As YYYY-MM-DDTHH:MM:SSZ", "2027-04-23T16:00:00Z", "2027-04-23T16:00:00"),
        ("A place such as 'Bergen, Norway'", "Turku, Finland", "Turku"),
        ("The author, in the format 'Surname, Name'", "Lovelace, Ada", "Ada"),
    ],
)
def test_a_description_can_ask_for_one_form(description, fits, does_not):
    pattern = described_pattern({"description": description})
    assert (bool(re.match(pattern, fits)), bool(re.match(pattern, does_not))) == (True, False)
    for more in ({"enum": [fits]}, {"type": "array"}, {"pattern": "."}):
        assert described_pattern({"description": description, **more}) is None


@pytest.mark.parametrize(
    "description",
    [
        "YYYY-MM-DD or YYYY-MM",
        "YYYY-MM-DDTHH:MM:SS+HH:MM",
        "A date (YYYY-MM-DD), perhaps with a time",
        "A range of days, each as YYYY-MM-DD",
        "HH:MM:SS",
        "HH:MM AM/PM",
        "HH:MM-HH:MM",
        "HH:MM or 'now'",
        "A place such as 'Oslo' or 'Bergen, Norway'",
        "A name",
    ],
)
def test_a_description_that_leaves_a_choice_sets_no_form(description):
    assert described_pattern({"description": description}) is None


@pytest.mark.parametrize(
    ("description", "iso", "described"),
    [
        ("As MM/DD/YYYY", "2027-04-23", "04/23/2027"),
        ("As dd.mm.yyyy hh:mm", "2027-04-23 16:00", "23.04.2027 16:00"),
        ("As YYYYMMDD", "2027-04-23", "20270423"),
        ("The day", "2027-04-23", "2027-04-23"),
        ("As MM/DD/YYYY", None, None),
    ],
)
def test_a_date_goes_between_iso_order_and_the_described_one(description, iso, described):
    schema = {"description": description}
    assert [as_iso(either, schema) for either in (iso, described)] == [iso, iso]
    assert as_described(iso, schema) == described


@pytest.mark.parametrize(
    ("schema", "found"),
    [
        (
            {"type": "integer", "description": "1 for cash, 2 = gift card and 3: cheque."},
            {"cash": 1, "gift card": 2, "cheque": 3},
        ),
        ({"type": "integer", "description": "Seconds; 0 means no limit."}, {}),
        ({"enum": ["a4", 5], "default": "a4"}, {"a4": "a4"}),
        ({"type": "string", "default": "metres"}, {"metres": "metres"}),
    ],
)
def test_choices_come_from_an_enum_a_default_or_a_list_of_codes(schema, found):
    assert choices(schema) == found
