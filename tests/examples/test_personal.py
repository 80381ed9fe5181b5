"""examples/personal over a real WebSocket and real MCP servers, on a scripted model unless a test is heavy."""

import json
import re
from contextlib import asynccontextmanager
from datetime import date, timedelta
from email import message_from_bytes, policy
from pathlib import Path
from types import SimpleNamespace

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from examples.personal.app import build, create_app
from examples.personal.stand_ins import MailService
from tests.support.chat_server import serving
from tests.support.example_commands import command, documented, example
from tests.support.turns import plan, scripted

LETTER = {"email": "priya@example.com", "subject": "Lunch", "body": "Noon suits me."}
TOMORROW = str(date.today() + timedelta(1))
DAY = {"start": TOMORROW, "end": TOMORROW}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One pipeline, since its two calendar servers are slow to start."""
    state = SimpleNamespace(steps=[])
    state.llm = scripted(selector=lambda call: plan(*state.steps))
    with build(state.llm, tmp_path_factory.mktemp("calendars")) as state.pipeline:
        yield state


@pytest.fixture
async def home(shared, tmp_path):
    shared.llm.calls.clear()
    home = SimpleNamespace(llm=shared.llm, pipeline=shared.pipeline, mail=MailService(tmp_path), frames=[])

    @asynccontextmanager
    async def socket_of(user):
        url = f"{client.base_url}ws/".replace("http", "ws")
        async with connect(url, additional_headers={"X-Demo-User": user}, proxy=None) as socket:
            yield socket

    async def send(user, **frame):
        async with socket_of(user) as socket:
            await socket.send(json.dumps(frame))
            async for text in socket:
                home.frames.append(text)
                if (event := json.loads(text))["type"] in ("done", "error"):
                    return event.get("result", event)
        return None

    async def ask(user, *steps):
        shared.steps = steps
        return await send(user, message="Please see to my calendar and mail")

    async def answer(user, turn, approve):
        return await send(user, type="approve", correlation_id=turn["correlation_id"], approve=approve)

    home.ask, home.answer = ask, answer
    async with serving(create_app(shared.pipeline, home.mail)) as client:
        yield home


def sent(outbox):
    return [message_from_bytes(path.read_bytes(), policy=policy.default) for path in outbox.glob("*.eml")]


def titles(turn):
    return [event["title"] for event in turn["tool_results"][-1]["result"]["events"]]


@pytest.mark.heavy
async def test_each_user_has_their_own_calendar_and_tools(home):
    create = {"title": "Gym", "date": TOMORROW, "time": "19:00"}
    assert titles(await home.ask("bob", ("bob_calendar.listEvents", DAY))) == ["Choir practice"]
    for tool_id, args in (("ada_calendar.listEvents", DAY), ("bob_calendar.createEvent", create)):
        home.llm.calls.clear()
        assert (await home.ask("bob", (tool_id, args)))["tool_results"][0]["error_code"] == "denied"
        assert "ada_calendar" not in home.llm.calls[0].text
    turn = await home.ask("ada", ("ada_calendar.createEvent", create), ("ada_calendar.listEvents", DAY))
    assert titles(turn) == ["Budget meeting", "Dentist", "Gym"]
    assert titles(await home.ask("bob", ("bob_calendar.listEvents", DAY))) == ["Choir practice"]
    with pytest.raises(InvalidStatus, match="403"):
        await home.ask("stranger")


@pytest.mark.parametrize(("user", "other"), [("ada", "bob"), ("bob", "ada")])
async def test_mail_goes_once_after_its_own_user_approves_and_from_their_account(home, user, other):
    turn = await home.ask(user, ("mail.send", LETTER))
    assert (turn["status"], turn["pending"][0]["args"]) == ("needs_approval", LETTER)
    assert (await home.answer(other, turn, ["s1"]))["http_status"] == 404
    assert sent(home.mail.outbox) == []
    for _ in range(2):
        assert (await home.answer(user, turn, ["s1"]))["status"] == "completed"
    [mail] = sent(home.mail.outbox)
    assert (mail["From"], mail["To"]) == (f"{user}@example.com", "priya@example.com")
    assert (mail["Subject"], mail.get_content()) == ("Lunch", "Noon suits me.\n")


async def test_declined_mail_is_not_sent(home):
    turn = await home.answer("ada", await home.ask("ada", ("mail.send", LETTER)), [])
    assert (turn["tool_results"][0]["error_code"], sent(home.mail.outbox)) == ("declined", [])


@pytest.mark.parametrize(
    "change",
    [
        {"subject": "Hi\nBcc: eve@example.com"},
        {"subject": "Hi =?utf-8?q?=0ABcc:_eve@example.com?="},
        {"email": "priya@example.com, eve@example.com"},
        {"email": "priya@example.com\n"},
    ],
)
async def test_no_argument_adds_a_recipient(home, change):
    turn = await home.ask("ada", ("mail.send", LETTER | change))
    if turn["pending"]:
        turn = await home.answer("ada", turn, ["s1"])
    assert (turn["status"], sent(home.mail.outbox)) == ("degraded", [])


@pytest.mark.parametrize("revoked", [False, True], ids=["accepted", "repeated in an error"])
async def test_the_credential_reaches_no_model_record_or_client(home, revoked):
    tokens = list(home.mail.senders)
    if revoked:
        home.mail.senders.clear()
    turn = await home.answer("ada", await home.ask("ada", ("mail.send", LETTER)), ["s1"])
    assert len(sent(home.mail.outbox)) == (not revoked)
    places = {
        "model": [call.text for call in home.llm.calls],
        "audit": await home.pipeline.audit(turn["correlation_id"]),
        "conversation": await home.pipeline.conversations.messages(turn["conversation_id"], user="ada"),
        "client": home.frames,
    }
    for name, content in places.items():
        assert ("does not know" if revoked else "was sent") in str(content), name
        assert [token for token in tokens if token in str(content)] == [], name


@pytest.mark.heavy
def test_the_command_asks_at_the_terminal_and_then_sends():
    with example("personal", step=("mail.send", LETTER | {"body": "Noon \x1b[2J\x9b"})) as process:
        outbox = Path(re.search(r"mail is in (.*)", process.stdout.readline())[1])
        shown = ""
        for answer, count in (("n", 0), ("y", 1)):
            print(f"Mail Priya\n{answer}", file=process.stdin, flush=True)
            while "Done." not in (line := process.stdout.readline()):
                assert line, shown
                shown += line
            assert len(sent(outbox)) == count
        process.communicate("\n", timeout=60)
    assert (process.returncode, shown.count("Approve s1? [y/N]"), outbox.exists()) == (0, 2, False)
    assert not {"\x1b", "\x9b"} & set(shown)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("user", "events"), [("ada", ["Budget meeting", "Dentist"]), ("bob", ["Choir practice"])]
)
def test_the_local_model_reads_the_calendar(user, events):
    with command("personal", "--user", user) as process:
        shown = process.communicate(documented("What's on my calendar tomorrow?") + "\n", timeout=800)[0]
    [result] = re.findall(rf"\[{user}_calendar.listEvents\] (.*)", shown)
    assert [event["title"] for event in json.loads(result)["events"]] == events, shown
