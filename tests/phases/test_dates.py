from datetime import date

import pytest

from toolaware.phases.dates import date_table

FRIDAY = date(2027, 12, 31)


@pytest.mark.parametrize(
    ("phrase", "days"),
    [
        ("Tomorrow", "2028-01-01"),
        ("day after tomorrow", "2028-01-02"),
        ("Friday", "2027-12-31"),
        ("Jan the 5th", "2028-01-05"),
        ("2028.1.5", "2028-01-05"),
        ("Monday", "2028-01-03"),
        ("last Friday", "2027-12-24"),
        ("Sunday next week", "2028-01-09"),
        ("next week", "2028-01-03 to 2028-01-09"),
        ("week after next", "2028-01-10 to 2028-01-16"),
        ("the weekend", "2028-01-01 to 2028-01-02"),
        ("next month", "2028-01-01 to 2028-01-31"),
        ("in February", "2028-02-01 to 2028-02-29"),
        ("Jan 5th", "2028-01-05"),
        ("Tuesday, 2nd of November", "2027-11-02"),
        ("May 4, 1999", "1999-05-04"),
        ("in three days", "2028-01-03"),
        ("last 2 weeks", "2027-12-17 to 2027-12-31"),
    ],
)
def test_a_phrase_becomes_its_days(phrase, days):
    assert date_table(f"Well: {phrase}?", FRIDAY) == [f"{phrase} = {days}"]


def test_a_follow_up_counts_from_the_days_last_named():
    earlier = ["Sales next week?", "Thanks", "And the week after?"]
    assert date_table("And the week after that?", FRIDAY, earlier) == [
        "week after = 2028-01-17 to 2028-01-23"
    ]


@pytest.mark.parametrize("text", ["May I march on?", "30 February", "in May 0000", "the day after my trip"])
def test_what_is_no_date_gets_no_line(text):
    assert date_table(text, FRIDAY) == []


@pytest.mark.parametrize(
    ("stated", "tomorrow"),
    [("Monday, 6 May 2030", "2030-05-07"), ("2030/5/6", "2030-05-07"), ("2030-02-30", "2028-01-01")],
)
def test_phrases_count_from_the_day_that_the_user_says_it_is(stated, tomorrow):
    assert date_table(f"Rain tomorrow? Today is {stated}.", FRIDAY)[0] == f"tomorrow = {tomorrow}"


def test_no_year_is_guessed_beside_another_that_the_message_names():
    today = date(2027, 3, 10)
    assert date_table("from 18 April 2023 to 24 April, by tomorrow", today) == ["tomorrow = 2027-03-11"]
    assert date_table("24 April, and tomorrow's talk on the 2027 budget", today) == [
        "24 April = 2027-04-24",
        "tomorrow = 2027-03-11",
    ]
