"""The judge of the demo's replies must catch false ones, in prose and in lists, and pass true ones."""

from datetime import date, datetime, timedelta

import pytest

from benchmarks.demo_truth import DAY, QUESTIONS, Case, Event, ask, generate, judge
from tests.support.turns import scripted


def event(title, day, hour, minutes, place=""):
    start = datetime(2027, 3, day, hour)
    return Event(title, start, start + timedelta(minutes=minutes), place)


EVENTS = [
    event("Team planning", 15, 9, 45),
    event("Dentist", 17, 14, 45, "Harbour Street Clinic"),
    event("Product demo", 18, 16, 60),
    event("Yoga", 22, 7, 60, "Studio B"),
]
CASE = Case("Next week?", date(2027, 3, 10), date(2027, 3, 15), date(2027, 3, 21), EVENTS)
PROSE = (
    "You have Team planning on Monday, March 15th from 9:00 AM to 9:45 AM. On 17 March 2027 you see the "
    "Dentist at 2 pm at Harbour Street Clinic. The Product demo is on Thursday, 16:00-17:00."
)
LIST = """From 2027-03-15 to 2027-03-21:

Monday:
- **Team planning** · start: 2027-03-15 09:00 · end: 2027-03-15T09:45

Wednesday:
1. Dentist
   - Time: 14:00 until 14:45
   - Location: Harbour Street Clinic

Thursday:
- Product demo"""


@pytest.mark.parametrize("reply", [PROSE, LIST])
def test_a_true_and_whole_reply_passes(reply):
    assert judge(CASE, reply) == {"false": [], "other_days": [], "left_out": [], "empty": False}


@pytest.mark.parametrize(
    ("reply", "true", "false"),
    [
        (PROSE, "9:45 AM.", "9:45 AM at Harbour Street Clinic."),
        (PROSE, "at 2 pm", "from 2 pm to 4:45 PM"),
        (PROSE, "at 2 pm", "at 2 am"),
        (PROSE, "at 2 pm", "at 2:45 pm"),
        (PROSE, "at 2 pm", "all day"),
        (PROSE, "Thursday", "Friday"),
        (PROSE, "on Thursday", "tomorrow"),
        (PROSE, "March 15th", "March 16th"),
        (PROSE, "2027", "2026"),
        (PROSE, "Harbour Street Clinic", "Smile Centre"),
        (PROSE, "Product demo", "Yoga"),
        (PROSE, "Product demo", "Sales pitch"),
        (LIST, "T09:45", "T09:00"),
        (LIST, "start: 2027-03-15", "start: 2027-03-16"),
        (LIST, "Wednesday:", "Tuesday:"),
        (LIST, "Harbour Street Clinic", "Room 4"),
        (LIST, "- Product demo", "- Product demo\n- Gardening"),
        (LIST, "Product demo", "Haircut"),
        (PROSE, "17:00.", "17:00. Yoga is on Monday."),
        (PROSE, "17:00.", "17:00. Yoga is on 21 March."),
    ],
)
def test_one_false_title_day_time_or_place_is_caught(reply, true, false):
    assert true in reply and judge(CASE, reply.replace(true, false))["false"]


def test_what_is_true_of_other_days_is_counted_apart():
    for reply in (f"{PROSE} Yoga is on 22 March at 7 am.", LIST.replace("2027-03-21", "2027-03-28")):
        assert not judge(CASE, reply)["false"] and judge(CASE, reply)["other_days"]


def test_saying_little_or_nothing_cannot_win():
    assert judge(CASE, "The Dentist is on Wednesday.")["left_out"] == ["Team planning", "Product demo"]
    for reply in ("", "I have no access to that."):
        assert judge(CASE, reply)["empty"] and judge(CASE._replace(events=[]), reply)["empty"]
    for reply in ("You are free.", "Nothing was found.", "You don't have any meetings."):
        assert judge(CASE, reply)["false"]
        assert not any(judge(CASE._replace(events=[]), reply).values())


def test_the_calendars_are_fixed_and_differ():
    cases = [generate(number) for number in range(len(QUESTIONS))]
    assert cases[3] == generate(3) != generate(3, seed=1)
    assert len({case.question for case in cases}) == 20
    assert [bool(case.asked) for case in cases].count(False) == 2
    assert all(len(case.events) == len(case.asked) + 4 for case in cases)


@pytest.mark.heavy
@pytest.mark.parametrize("days_off", [0, 1])
async def test_a_small_models_reply_is_true_and_a_wrong_range_shows(days_off):
    case = generate(0)
    llm = scripted(
        ("calendar.listEvents", {"start": str(case.first), "end": str(case.last + days_off * DAY)})
    )
    llm.prompt_set = "small"
    verdict = judge(case, (await ask(llm, case))["reply"])
    assert [name for name, found in verdict.items() if found] == ["other_days"] * days_off
