from datetime import date

import pytest

from toolaware.small.dates import date_table, hints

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


@pytest.mark.parametrize(
    "text",
    [
        *("Option 2 may be cheaper", "These 2 may differ", "THE OTHER 2 MAY BE CHEAPER", "The 2nd may work"),
        *("Sizes 1 to 3 may vary", "I'll take 2 May I pay now?", "What you pay for may change"),
        *("All 20 march to the gate", "We march 10 miles", "In May 20 people came", "Send Jan 5 euros"),
        *("Give April 2 tickets", "Print 3 June reports", "It rose in March 3.5%", "a gift for June Smith"),
        *("Black Friday", "any black friday deals?", "Good Friday", "Cyber Monday", "Easter Sunday"),
        *("the Sunday Times", "Saturday Night Live", "Who plays Wednesday Addams?", "Is it Founders Friday?"),
        *("Search USA Today", "The Tonight Show", "Log in to monday.com", "https://example.com/today"),
        *("Friday the 13th", "every Monday", "the last Friday of the month", "the Monday after Easter"),
        *("a week on Friday", "the following Tuesday", "twice in a week", "version 2024.1.5"),
        *("the last 2 weeks of term", "Black Friday, and the day after?"),
    ],
)
def test_what_may_mean_something_else_gets_no_line(text):
    assert date_table(text, FRIDAY) == []


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("book it for 2 may at noon", "2 may = 2028-05-02"),
        ("Does 2 May work?", "2 May = 2028-05-02"),
        ("On 2 May I fly", "2 May = 2028-05-02"),
        ("the 2nd of may would be fine", "2nd of may = 2028-05-02"),
        ("is march 3rd free", "march 3rd = 2028-03-03"),
        ("March 3 works for me", "March 3 = 2028-03-03"),
        ("sales in may?", "in may = 2028-05-01 to 2028-05-31"),
        ("Room 12 March 3", "March 3 = 2028-03-03"),
        ("at 10:30 May 4", "May 4 = 2028-05-04"),
        ("Option 2 may be cheaper on Monday", "Monday = 2028-01-03"),
        ("Book Monday after lunch", "Monday = 2028-01-03"),
        ("On Monday I fly", "Monday = 2028-01-03"),
        ("BOOK MONDAY NOW", "MONDAY = 2028-01-03"),
        ("Friday of next week", "Friday of next week = 2028-01-07"),
        ("Tomorrow Ada comes", "Tomorrow = 2028-01-01"),
    ],
)
def test_a_date_among_such_words_keeps_its_line(text, row):
    assert date_table(text, FRIDAY) == [row]


@pytest.mark.parametrize(
    ("message", "lines"),
    [
        ("Tomorrow at 5 pm", ["Tomorrow is from 2028-01-01 to 2028-01-01", "5 pm is 17:00"]),
        ("12am, 12:30 PM or 9.15a.m.?", ["12am is 00:00", "12:30 PM is 12:30", "9.15a.m. is 09:15"]),
        ("5 amps, 13 pm, B5 pm, 2.5 pm, 17:05 pm, 2 to 3 pm, 4:30-5pm", []),
    ],
)
def test_hints_give_both_ends_of_a_day_and_the_24_hour_time(message, lines):
    assert hints(message, FRIDAY) == lines
