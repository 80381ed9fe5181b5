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


WEDNESDAY = date(2027, 3, 10)


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("What did I have on Monday?", "Monday = 2027-03-08"),
        ("Who did we meet on Friday afternoon?", "Friday = 2027-03-05"),
        ("Did I have any meetings this Tuesday?", "this Tuesday = 2027-03-09"),
        ("Show sales since Monday", "Monday = 2027-03-08"),
        ("Orders since 20 June, please", "20 June = 2026-06-20"),
        ("Orders since the 20th of June", "20th of June = 2026-06-20"),
        ("What did we sell in August?", "in August = 2026-08-01 to 2026-08-31"),
        ("What did we sell in March?", "in March = 2027-03-01 to 2027-03-31"),
        ("Who called on 2 February?", "2 February = 2027-02-02"),
        ("Where was I on 4 July?", "4 July = 2026-07-04"),
        ("What did I do this weekend?", "this weekend = 2027-03-06 to 2027-03-07"),
        ("What did I plan for next Monday?", "next Monday = 2027-03-15"),
        ("What happened on 4 July 2027?", "4 July 2027 = 2027-07-04"),
        ("Am I free on Friday?", "Friday = 2027-03-12"),
        ("How busy am I in April?", "in April = 2027-04-01 to 2027-04-30"),
        ("How busy am I in December?", "in December = 2027-12-01 to 2027-12-31"),
        ("Will I be free on 5 January?", "5 January = 2028-01-05"),
        ("I was ill. Am I free on Friday?", "Friday = 2027-03-12"),
        ("anything booked on Friday", "Friday = 2027-03-12"),
        ("Is the shop closed on Monday?", "Monday = 2027-03-15"),
        ("Have I got time on Sunday?", "Sunday = 2027-03-14"),
        ("I need a room with Ahmed on Friday", "Friday = 2027-03-12"),
        ("Create an event called Piano on Friday", "Friday = 2027-03-12"),
    ],
)
def test_a_day_that_recurs_lies_on_the_side_of_today_that_the_words_point_to(text, row):
    assert date_table(text, WEDNESDAY) == [row]


@pytest.mark.parametrize(
    "text",
    [
        *("Did I book anything for Friday?", "Was the party on Friday moved?", "Who emailed me on Monday?"),
        *(
            "Can you list what we shipped in August?",
            "How much have I spent in October?",
            "How was the weekend?",
        ),
        *("Since Monday is a holiday, stay home", "What did I have on Wednesday?", "It sold out in 3 days"),
        *("Why didn\u2019t the job run on Sunday?", "What did I discuss with Dr. Lee on Monday?"),
        *("Book a table for 5 January", "Monday 3 August", "Show sales from Monday to Friday"),
        *("between Monday and Thursday", "Monday-Friday", "Monday 9am until Friday 5pm"),
        *("Leave on Tuesday and return on Saturday", "from 1 November to 20 December"),
    ],
)
def test_a_day_that_could_lie_on_either_side_or_end_a_range_before_its_start_gets_no_line(text):
    assert date_table(text, WEDNESDAY) == []


def test_a_range_in_order_keeps_both_ends():
    assert date_table("from Friday to Monday", WEDNESDAY) == ["Friday = 2027-03-12", "Monday = 2027-03-15"]
    assert date_table("Thursday to Friday next week", WEDNESDAY) == ["Friday next week = 2027-03-19"]


def test_a_follow_up_keeps_the_tense_until_it_has_its_own():
    earlier = ["What did I have on Monday?"]
    assert date_table("And on Tuesday?", WEDNESDAY, earlier) == []
    assert date_table("And the day after?", WEDNESDAY, earlier) == ["day after = 2027-03-09"]
    assert date_table("What's on Tuesday?", WEDNESDAY, earlier) == ["Tuesday = 2027-03-16"]
