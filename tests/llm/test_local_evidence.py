import pytest

from toolaware.llm.local.evidence import clocks, is_given, is_singled_out, paths, position, takes_clock


@pytest.mark.parametrize(
    ("name", "value", "said", "verdict"),
    [
        ("order_id", "A-17", "Where is order A-17?", True),
        ("order_id", "A-1", "Where is order A-17?", False),
        ("orderId", 4, "Move it to 4 pm", False),
        ("id", "10", "Now: 2027-03-10", False),
        ("id", "dentist", "Cancel the dentist", False),
        ("user_id", "ada", "My user id is ada", True),
        ("email", "bob@example.com", "Write to Bob", False),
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


def test_a_description_can_ask_for_a_bare_time_of_day():
    assert takes_clock({"description": "Departure, as hh:mm"})
    for text in ("YYYY-MM-DD HH:MM", "HH:MM:SS", "HH:MM AM/PM", "HH:MM-HH:MM", "HH:MM or 'now'", "A name"):
        assert not takes_clock({"description": text})
    assert not takes_clock({"description": "HH:MM", "enum": ["9:00"]})
