import pytest

from toolaware.llm.local.evidence import (
    clocks,
    is_given,
    is_raised,
    is_singled_out,
    overlaps,
    paths,
    position,
)


@pytest.mark.parametrize(
    ("name", "value", "said", "verdict"),
    [
        ("order_id", "A-17", "Where is order A-17?", True),
        ("order_id", "A-1", "Where is order A-17?", False),
        ("orderId", 4, "Move it to 4 pm", False),
        ("id", 30, "at 9:30", False),
        ("id", 3, "Show id:3", True),
        ("id", "10", "Now: 2027-03-10", False),
        ("id", "dentist", "Cancel the dentist", False),
        ("user_id", "ada", "My user id is ada", True),
        ("email", "bob@example.com", "Write to Bob", False),
        ("recipient", "bob@example.com", "Write to Bob", False),
        ("time", "16:00", "at 4pm", True),
        ("time", "12:00", "at noon", True),
        ("time", "10:00", "Now: 2027-03-10T10:00. Book a room", False),
        ("time", "10:00", "Book a room for a tennis match", False),
        ("start", "2027-03-10T00:00:00", "everything on 2027-03-10", None),
        ("time", "160800", "at 4 pm", False),
        ("account", "12345678", "Pay into 1234 5678", True),
        ("city", "new york", "Weather in New York?", True),
        ("city", "Paris", "Weather?", None),
        ("city", " ", "Weather?", False),
        ("amount", 1500, "Pay 1,500 euros", True),
        ("rate", 0.05, "at 5%", None),
    ],
)
def test_a_value_is_given_only_if_somebody_said_it(name, value, said, verdict):
    assert is_given(name, value, said) is verdict


@pytest.mark.parametrize(
    ("request_text", "index"),
    [
        ("Refund my First order", 0),
        ("Delete the last file", -1),
        ("the second invoice from last week", 1),
        ("the call last Friday", None),
        ("the first of May", None),
        ("the first file and the last file", None),
    ],
)
def test_a_position_in_a_list_is_told_from_a_date(request_text, index):
    assert position(request_text) == index


def test_the_paths_of_a_result_come_from_its_description():
    found = paths(
        "Find. Returns: {total: int, rows: [{id: str, owner: {email?: str}, tags: [str]}], next: str}"
    )
    assert list(found) == [
        *(".total", ".rows", ".rows[].id", ".rows[].owner", ".rows[].owner.email", ".rows[].tags", ".next")
    ]
    assert list(paths("Returns: [{id: str}]")) == ["[].id"]
    assert list(paths("Returns: a list, sorted")) == []


def test_times_of_day_are_read_in_either_style():
    assert clocks("from 9 a.m. to 12pm, 10:15 pm or 17:30, in room 4") == ["09:00", "12:00", "22:15", "17:30"]


def test_an_item_is_taken_from_a_list_only_if_the_request_singles_it_out():
    said = 's1 find {} -> [{"id": "a1", "name": "Red lamp"}, {"id": "a2", "name": "Red chair"}]'
    assert is_singled_out("a1", said, "Refund the lamp")
    assert not is_singled_out("a2", said, "Refund the lamp")
    assert not is_singled_out("a1", said, "Refund the red one")


@pytest.mark.parametrize(
    ("name", "schema", "request_text", "raised"),
    [
        ("has_balcony", {"type": "boolean"}, "A flat with two balconies", True),
        ("includeTaxes", {"enum": ["True", "False"]}, "The price with taxes", True),
        ("has_sea_view", {"type": "boolean"}, "A flat that has a view", False),
        ("include", {"type": "boolean"}, "Include it all", False),
        ("speed", {"enum": ["standard", "next_day"]}, "Ship it next day", True),
        ("speed", {"enum": ["standard", "next_day"]}, "Ship it the day after next", False),
        ("speed", {"enum": ["standard", "next_day"], "default": "standard"}, "Standard post", True),
        ("speed", {"enum": ["standard", "next_day"]}, "Ship it, but not by next day post", False),
        ("skip", {"type": "array", "items": {"enum": ["ferries", "tolls"]}}, "Avoid toll roads", True),
        ("country", {"enum": ["it", "us"]}, "Ship it to us", False),
    ],
)
def test_a_request_brings_up_a_flag_by_its_name_and_a_choice_by_its_value(name, schema, request_text, raised):
    assert is_raised(name, schema, request_text) is raised


@pytest.mark.parametrize(
    ("value", "verdict"),
    [
        (0.05, True),
        (5000, True),
        (18, False),
        (3, True),
        (2027, False),
        ("monthly", True),
        ("red", False),
        ([7, 5], True),
    ],
)
def test_a_value_may_reword_what_was_said(value, verdict):
    assert overlaps(value, "5% a month, three times, from 2027-03-18") is verdict
