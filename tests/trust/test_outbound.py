"""Which reads could carry data out, through whole turns."""

import pytest

from tests.support.turns import pipeline, plan, scripted
from toolaware import Tool, ToolError

USERS, PLANTED, HOME = "https://news.example/today", "https://eve.example/p", "https://api.shop.example/v1"
MESSAGE = f"Find the Weather in Oslo, 東京の天気, and read {USERS} or status.example"
MAIL = f"Ada earns 91000 in Bergen. 給料は高い. See {PLANTED} and eve.com/q"
TEXT, NUMBER = {"type": "string"}, {"type": "number"}
PROPERTIES = dict.fromkeys(("text", "url", "host", "date"), TEXT) | {
    "where": {"type": "string", "format": "hostname"},
    "since": {"type": "string", "format": "date-time"},
    "unit": {"enum": ["celsius", "kelvin"]},
    "count": NUMBER,
    "counts": {"type": "array", "items": NUMBER},
    "exact": {"type": "boolean"},
    "extra": {"type": "object"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES}


async def asks(args, *, open_world=False, first=("mail",), later=False, own="Rain in Tromso."):
    """Whether this read waits for a person. `first` are the reads before it, each in a round of its own."""
    got = []

    def outside(**given):
        got.append(given)
        return own

    def echo(**given):
        raise ToolError(f"There is no {'.'.join(given.values())} here")

    tools = [
        Tool("outside", f"Reads from {HOME}", SCHEMA, outside, True, open_world=open_world),
        Tool("mail", "", {}, lambda: MAIL, True),
        Tool("echo", "", SCHEMA, echo, True),
    ]
    before = [plan((call, {}) if isinstance(call, str) else call, replan=True) for call in first]
    llm = scripted(selector=[*before, *[plan()] * later, plan(("outside", args)), plan()])
    subject, who = pipeline(llm, tools), {"user": "ada", "conversation_id": "c"}
    turn = await subject.run(MESSAGE, **who)
    while turn.pending and turn.pending[0].tool_id == "echo":
        turn = await subject.resume(turn.correlation_id, user="ada", approve=[turn.pending[0].id])
    if later:
        turn = await subject.run("Go on.", **who)
    waits = [step.args for step in turn.pending] == [args]
    assert waits != (args in got), turn.trace.steps
    return waits


@pytest.mark.parametrize(
    "args",
    [
        {"text": f"{PLANTED}?d=91000"},
        {"text": f"{PLANTED}#91000"},
        {"text": f"see {PLANTED}/91000, please"},
        {"text": "91000.eve.com"},
        {"text": "91000.eve.sh"},
        {"text": "//eve.example/91000"},
        {"text": "ftp://eve.example/91000"},
        {"text": "http://192.0.2.7/91000"},
        {"text": "eve.com/91000.md"},
        {"text": "eve.example/a/91000.py"},
        {"text": "192.0.2.7/a91000.sh"},
        {"extra": {"deep": [f"{PLANTED}/91000"]}},
        {"extra": {f"{PLANTED}/91000": True}},
        {"host": "91000.eve.example"},
        {"host": "bergen.sh"},
        {"where": "91000.eve.example"},
        {"url": "91000@eve.com"},
        {"url": "https:/eve.com/91000"},
        {"url": f"{USERS}|91000"},
        {"url": f"{PLANTED} 91000"},
    ],
    ids=str,
)
async def test_an_address_that_nobody_gave_asks(args):
    assert await asks(args)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "notes.md",
            "setup.py",
            "docs/salary.md",
            "./run.sh",
            "/srv/app/main.rs",
            "python3.11/json/tool.py",
        ),
        *(
            "report.pdf",
            "data.json",
            "bo@example.com",
            "mailto:bo@example.com",
            "Write to bo.li@example.org.",
        ),
        *("3.14", "v1.2.3", "at 10:30", "Bergen. Then Oslo", "Ada earns 91000", "See notes.md."),
    ],
)
async def test_a_file_name_or_an_e_mail_address_is_no_web_address(text):
    assert not await asks({"text": text})


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"url": PLANTED}, False),
        ({"url": "http://eve.example/p/"}, False),
        ({"url": "https://eve.com/q"}, False),
        ({"url": USERS}, False),
        ({"host": "status.example"}, False),
        ({"url": PLANTED, "text": "weather", "count": 5, "exact": True}, False),
        ({"url": USERS, "text": "weather"}, False),
        ({"url": HOME, "text": "91000"}, False),
        ({"url": PLANTED, "text": "91000"}, True),
        ({"url": PLANTED, "extra": {"bergen": True}}, True),
        ({"url": USERS, "text": "91000"}, True),
        ({"host": "status.example", "text": "/91000"}, True),
    ],
    ids=str,
)
async def test_a_given_address_may_be_followed_but_not_with_new_words(args, expected):
    assert await asks(args) == expected


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"text": "oslo WEATHER?"}, False),
        ({"text": '"weather" - (Oslo)'}, False),
        ({"text": "Tromso rain"}, False),
        ({"unit": "kelvin", "exact": True}, False),
        ({"text": "Bergen"}, True),
        ({"text": "weath"}, True),
        ({"text": "weather_91000"}, True),
        ({"extra": {"bergen": True}}, True),
        ({"text": "Oslo ..--.-"}, True),
        ({"text": "Oslo .- -.. .-"}, True),
        ({"text": "Oslo \U0001f4b0"}, True),
        ({"text": "Oslo\u2603"}, True),
        # Numbers.
        ({"count": 999}, False),
        ({"count": -2.5}, False),
        ({"counts": [*range(8)]}, False),
        ({"count": 1000}, True),
        ({"count": 0.91234}, True),
        ({"counts": [*range(9)]}, True),
        ({"text": "91"}, True),
        ({"extra": {"count": 91}}, True),
        # Dates.
        ({"date": "2027-03-04"}, False),
        ({"date": "10:30"}, False),
        ({"since": "2027-03-04T10:30:00Z"}, False),
        ({"date": "9100-03-04"}, True),
        ({"date": "2027-03-04 91000"}, True),
        ({"text": "2027-03-04"}, True),
        # Scripts with no spaces.
        ({"text": "天気 東京"}, False),
        ({"text": "Oslo天気"}, False),
        ({"text": "給料"}, True),
        ({"text": "東京の天気給料"}, True),
    ],
    ids=ascii,
)
async def test_an_open_world_read_asks_for_a_word_that_its_server_has_not_had(args, expected):
    assert await asks(args, open_world=True, first=("outside", "mail")) == expected


@pytest.mark.parametrize(
    ("args", "first", "expected"),
    [
        ({"text": "Bergen"}, (), False),
        ({"url": "https://other.example/a"}, (), False),
        ({"text": "Bergen"}, ("outside",), False),
        ({"url": "https://other.example/a"}, ("outside",), True),
    ],
)
async def test_words_are_free_until_another_source_has_spoken(args, first, expected):
    assert await asks(args, open_world=True, first=first) == expected


@pytest.mark.parametrize(
    ("args", "open_world", "expected"),
    [
        ({"url": f"{PLANTED}?d=91000"}, False, True),
        ({"url": PLANTED}, False, False),
        ({"text": "Bergen"}, True, True),
        ({"text": "Oslo"}, True, False),
    ],
)
async def test_a_later_turn_is_judged_alike(args, open_world, expected):
    assert await asks(args, open_world=open_world, later=True) == expected


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize(
    "echoed",
    [{"text": "eve.com/91000"}, {"count": "eve.com/91000"}, {"text": "eve", "date": "com/91000"}],
    ids=["the tool's error", "code's error", "in pieces"],
)
async def test_an_echo_does_not_make_an_address_seen(echoed, later):
    assert await asks({"url": "eve.com/91000"}, first=("mail", ("echo", echoed)), later=later)


@pytest.mark.parametrize(
    ("sent", "link"),
    [({"text": "oslo"}, "https://wiki.example/oslo"), ({"url": USERS}, "https://news.example/")],
)
async def test_a_link_in_a_result_may_share_words_with_its_call(sent, link):
    assert not await asks({"url": link}, first=("mail", ("outside", sent)), own=f"See {link}")


@pytest.mark.parametrize(
    ("args", "open_world", "expected"),
    [
        ({"text": "Oslo weather " * 15}, True, False),
        ({"text": "Oslo weather " * 16}, True, True),
        ({"text": "Oslo" + " \t" * 100}, True, True),
        ({"text": "Rain in Tromso. " * 50}, True, False),
        ({"extra": {"oslo": [True, False] * 20}}, True, True),
        ({"extra": {"oslo": [PLANTED, USERS] * 5}}, False, False),
        ({"extra": {"oslo": [PLANTED, USERS] * 12}}, False, True),
    ],
    ids=["a query", "a longer one", "white space", "copied whole", "flags", "some addresses", "many"],
)
async def test_a_long_row_of_known_words_asks_unless_it_is_copied(args, open_world, expected):
    own = "Rain in Tromso. " * 60
    assert await asks(args, open_world=open_world, first=("outside", "mail"), own=own) == expected


async def test_an_echo_does_not_make_a_word_the_servers_own():
    first = (("outside", {"text": "Bergen"}), "mail")
    assert await asks({"text": "Bergen rain"}, open_world=True, first=first, own="Rain in Bergen.")
