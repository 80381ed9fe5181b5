import re

from hypothesis import given, settings
from hypothesis import strategies as st

from toolaware.llm.names import wire_names


def test_the_plain_form_is_used_where_it_is_free():
    names = wire_names(["calendar.listEvents", "a.b", "a_b"])
    assert (names["calendar.listEvents"], names["a_b"]) == ("calendar_listEvents", "a_b")
    assert names["a.b"].startswith("a_b_")


def test_a_name_may_equal_the_checksum_form_of_another():
    made = wire_names(["a.b", "a_b"])["a.b"]
    names = wire_names(["a.b", "a_b", made])
    assert names[made] == made != names["a.b"]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.text("a._- 1é日", max_size=4) | st.text("a.", min_size=60, max_size=70), unique=True))
def test_names_are_allowed_distinct_and_independent_of_order(names):
    wire = wire_names(names)
    assert len(set(wire.values())) == len(names)
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in wire.values())
    assert wire == wire_names(reversed(names))
