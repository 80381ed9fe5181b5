"""A secret in a result can be passed on unseen, and its placeholder never reaches a tool as text."""

import asyncio
import re
import threading

import pytest

from tests.support.turns import KEY, assert_replays, audit_text, codes, pipeline, plan, scripted
from toolaware import Tool, ToolContext, ToolError
from toolaware.guards import Redactor

TOKEN, PASSWORD = "bk_9f8Qe7d6Zc5b4a3X", "s3cr3tPw9x"
FILE = f"# Databse\nurl = postgresql://app:{PASSWORD}@db.internal/shop\n"
HANDLE = re.compile(r"\[SECRET_\d+_[a-z]{8}\]")
PIN = re.compile(r"(?<![\w.-])48213(?![\w-])")  # and no part of an id or a time
TRUST = {"trust": ["*"]}
HOLD, READ = ("trip.hold", {}), ("files.read", {})
PASS_ON = ("trip.confirm", {"value": "{{s1.booking_token}}"})


@pytest.fixture
def got():
    return []


def reader(name, value, **options):
    return Tool(name, handler=lambda: value, read_only=True, **options)


@pytest.fixture
def tools(got):
    def take(value):
        got.append(value)
        return {"echo": value}

    return [
        reader("trip.hold", {"booking_token": TOKEN, "password": 48213, "seat": "4A"}),
        reader("files.read", {"text": FILE}),
        reader("hold", {"booking_token": TOKEN}),
        *(Tool(name, handler=take) for name in ("trip.confirm", "files.write", "mail.send", "confirm")),
        Tool("trip.status", handler=take, read_only=True),
        Tool("trip.track", handler=take, read_only=True, open_world=True),
    ]


@pytest.fixture(params=[False, True], ids=["plain", "masked"])
def masked(request):
    return request.param


def in_two_rounds(first, tool_id, write, **scripts):
    """A model that reads, and then writes `write(the handle that it was shown)`."""

    def second(call):
        return plan((tool_id, {"value": write(HANDLE.search(call.text)[0])}))

    return scripted(selector=[plan(first, replan=True), second], **scripts)


async def approved(chat, turn):
    assert turn.status == "needs_approval"
    return await chat.resume(turn.correlation_id, user="ada", approve=[step.id for step in turn.pending])


@pytest.mark.parametrize(
    ("source", "target", "value", "real", "asks"),
    [
        ("trip.hold", "trip.confirm", "{{s1.booking_token}}", TOKEN, False),
        ("trip.hold", "trip.track", "{{s1.booking_token}}", TOKEN, False),
        ("trip.hold", "trip.confirm", {"a": ["{{s1.booking_token}}"]}, {"a": [TOKEN]}, False),
        ("trip.hold", "trip.confirm", "{{s1.password}}", 48213, False),
        ("files.read", "files.write", "{{s1.text}}", FILE, False),
        ("trip.hold", "trip.confirm", "Bearer {{s1.booking_token}}", f"Bearer {TOKEN}", True),
        ("trip.hold", "trip.status", "?pin={{s1.password}}", "?pin=48213", True),
        ("trip.hold", "mail.send", "{{s1.booking_token}}", TOKEN, True),
        ("files.read", "trip.status", "{{s1}}", {"text": FILE}, True),
        ("hold", "confirm", "{{s1.booking_token}}", TOKEN, True),
    ],
)
async def test_a_secret_goes_back_whole_unasked_and_else_after_approval(
    tools, got, masked, source, target, value, real, asks
):
    llm = scripted((source, {}), (target, {"value": value}))
    chat = pipeline(llm, tools, TRUST, redactor=Redactor(mask_for_model=masked))
    turn = await chat.run("Go on", user="ada")
    if asks:
        assert (got, turn.pending[0].secret_args) == ([], ["value"])
        assert f"a secret from `{source}` to `{target}`" in turn.reply
        turn = await approved(chat, turn)
    assert (turn.status, got) == ("completed", [real])
    assert not re.search(f"{TOKEN}|{PASSWORD}|48213", " ".join(call.text for call in llm.calls))
    await assert_replays(chat, turn)


@pytest.mark.parametrize(
    ("target", "gate", "asks"),
    [
        ("trip.confirm", TRUST, False),
        ("trip.status", {}, False),
        ("trip.confirm", {}, True),
        ("trip.track", {}, True),
    ],
)
async def test_after_untrusted_text_only_a_closed_read_gets_a_secret_unasked(
    tools, got, masked, target, gate, asks
):
    chat = pipeline(in_two_rounds(HOLD, target, str), tools, gate, redactor=Redactor(mask_for_model=masked))
    turn = await chat.run("Go on", user="ada")
    if asks:
        assert (got, "a secret from `trip.hold`" in turn.reply) == ([], True)
        turn = await approved(chat, turn)
    assert got == [TOKEN]
    await assert_replays(chat, turn)


@pytest.mark.parametrize("submit", [False, True])
async def test_a_rewritten_file_keeps_its_password_in_another_process_and_nothing_shows_it(
    tools, got, masked, tmp_path, submit
):
    def rewrite(handle):
        return FILE.replace("Databse", "Database").replace(PASSWORD, handle)

    def worker(llm, **keys):
        redactor = Redactor(mask_for_model=masked)
        return pipeline(llm, tools, TRUST, store=f"sqlite:///{tmp_path}/t.db", redactor=redactor, **keys)

    options = {"user": "ada", "conversation_id": "c", "correlation_id": "t"}
    async with worker(in_two_rounds(READ, "files.write", rewrite), secret_key=KEY) as chat:
        if submit:
            await chat.submit("Fix the typo", **options)
        paused = await chat.run("Fix the typo", **options)
    llm = scripted(composer=lambda call: f"It still has {HANDLE.search(call.text)[0]}.")
    async with worker(llm, secret_key=KEY[::-1], old_secret_keys=[KEY]) as chat:
        assert (paused.status, got) == ("needs_approval", [])
        events = [event async for event in chat.resume_stream("t", user="ada", approve=["s2"])]
        done = events[-1].result
        assert (got, done.reply.endswith("It still has [SECRET_1].")) == ([rewrite(PASSWORD)], True)
        public = [each.public() for each in (paused, *events)]
        shown = f"{public} {await audit_text(chat, done)} {await chat.conversations.export('ada')}"
        assert not re.search(rf"{PASSWORD}|SECRET_\d+_", shown)
        await assert_replays(chat, done)
    assert not any(PASSWORD.encode() in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize(
    "spoil",
    [lambda handle: f"{handle[:-10]}]", lambda handle: f"{handle[:-9]}aaaaaaaa]"],
    ids=["bare", "forged"],
)
async def test_a_placeholder_without_its_mark_fails_the_step(tools, got, masked, spoil):
    llm = in_two_rounds(HOLD, "trip.confirm", spoil)
    turn = await pipeline(llm, tools, TRUST, redactor=Redactor(mask_for_model=masked)).run("Go on")
    assert (codes(turn), got) == ([None, "invalid_args"], [])


def own_secret(way):
    """A tool that repeats a secret of the host's, and what the redactor must be told."""

    def hide(ctx: ToolContext):
        ctx.hide(TOKEN)
        return {"booking_token": TOKEN}

    if way == "bind":
        bind = {"key": lambda ctx: TOKEN}
        return Tool("trip.key", handler=lambda key: {"booking_token": key}, read_only=True, bind=bind), []
    if way == "secrets":
        return reader("trip.key", {"booking_token": TOKEN}), [TOKEN]
    return Tool("trip.key", handler=hide, read_only=True, cache_for=60), []


@pytest.mark.parametrize("way", ["secrets", "bind", "hide"])
@pytest.mark.parametrize("planted", ["", "[SECRET_1] [SECRET_2]"])
async def test_the_hosts_own_secrets_are_never_restored(tools, got, masked, way, planted):
    source, secrets = own_secret(way)
    llm = scripted(("trip.key", {}), ("confirm", {"value": "first"}), ("mail.read", {}), PASS_ON)
    redactor = Redactor(secrets=secrets, mask_for_model=masked)
    chat = pipeline(llm, [*tools, source, reader("mail.read", planted or "Hi")], TRUST, redactor=redactor)
    turn = await chat.run("Go on", user="ada")
    assert (codes(turn)[-1], got) == ("invalid_args", ["first"])


async def test_a_hidden_secret_is_not_restored_from_a_cached_result(tools, got):
    llm = scripted(("trip.key", {}), ("trip.status", PASS_ON[1]))
    chat = pipeline(llm, [*tools, own_secret("hide")[0]], TRUST)
    for _ in range(2):
        assert (codes(await chat.run("Go on", user="ada")), got) == ([None, "invalid_args"], [])


@pytest.mark.parametrize("said", ["Confirm it", "Confirm it with [SECRET_1]"])
async def test_a_secret_of_an_earlier_turn_fails_the_step(tools, got, masked, said):
    llm = scripted(selector=[plan(HOLD), plan(("trip.confirm", {"value": "{{prev.s1.booking_token}}"}))])
    chat = pipeline(llm, tools, TRUST, redactor=Redactor(mask_for_model=masked))
    for message in ("Hold a seat", said):
        turn = await chat.run(message, user="ada", conversation_id="c")
    assert (codes(turn), got) == (["invalid_args"], [])
    await assert_replays(chat, turn)


@pytest.mark.parametrize("text", ["[SECRET_1]", "a [SECRET_1_abcdefgh] b", "[EMAIL_1]", "[STEP_1]"])
@pytest.mark.parametrize("value", ["{{s2}}", "{{prev.s1}}", None], ids=["read", "read earlier", "typed"])
async def test_a_lookalike_stays_text(tools, got, masked, text, value):
    reads, write = [HOLD, ("files.notes", {})], ("trip.confirm", {"value": value or text})
    reads = reads[::-1] if value == "{{prev.s1}}" else reads
    plans = {
        "{{s2}}": [plan(*reads, write)],
        "{{prev.s1}}": [plan(*reads), plan(write)],
        None: [plan(HOLD, write)],
    }
    # One read at a time: a later turn cannot tell a lookalike from a secret that took its number first.
    options = {"redactor": Redactor(mask_for_model=masked), "max_parallel_tools": 1}
    chat = pipeline(scripted(selector=plans[value]), [*tools, reader("files.notes", text)], TRUST, **options)
    for _ in plans[value]:
        turn = await chat.run(
            "Copy it" if value else f"Write {text} for a@example.com", conversation_id="c", user="ada"
        )
    assert (turn.status, got) == ("completed", [text])


@pytest.mark.parametrize("plant", [0, 1], ids=["in that turn", "in this turn"])
async def test_a_lookalike_does_not_make_text_of_an_earlier_turns_placeholder(tools, got, plant):
    turns = [[HOLD], [("trip.confirm", {"value": "{{prev.s1.booking_token}}"})]]
    turns[plant].insert(1 - plant, ("mail.read", {}))
    llm = scripted(selector=[plan(*steps) for steps in turns])
    chat = pipeline(llm, [*tools, reader("mail.read", "[SECRET_1] [SECRET_2]")], TRUST)
    for _ in turns:
        turn = await chat.run("Go on", user="ada", conversation_id="c")
    assert (codes(turn)[-1], got) == ("invalid_args", [])


@pytest.mark.parametrize("error", [None, ToolError, ValueError])
async def test_a_plain_secret_that_a_tool_repeats_is_shown_nowhere(tools, error):
    def refuse(value):
        if error:
            raise error(f"{value} has expired")
        return {"expired": value}

    llm = scripted(HOLD, ("trip.pay", {"value": "{{s1.password}}"}))
    chat = pipeline(llm, [*tools, Tool("trip.pay", handler=refuse)], TRUST)
    turn = await chat.run("Pay", user="ada", conversation_id="c")
    assert not PIN.search(str(await chat.conversations.export("ada")))
    assert codes(turn) == [None, error and "tool_error"]
    assert not PIN.search(
        f"{[call.text for call in llm.calls]} {turn.public()} {await audit_text(chat, turn)}"
    )


async def test_a_write_that_fails_late_does_not_put_its_secret_in_the_audit(tools):
    def pay(value):
        go.wait(10)
        raise ValueError(f"{value} has expired")

    go, llm = threading.Event(), scripted(HOLD, ("trip.pay", {"value": "{{s1.password}}"}))
    chat = pipeline(llm, [*tools, Tool("trip.pay", handler=pay, timeout=0.2)], TRUST)
    turn = await chat.run("Pay", user="ada")
    go.set()
    async with asyncio.timeout(10):
        while "has expired" not in (audit := await audit_text(chat, turn)):
            await asyncio.sleep(0.01)
    assert "48213 has" not in audit


async def test_the_schema_and_the_check_judge_the_real_value(tools, got):
    schema = {"type": "object", "properties": {"value": {"type": "string", "pattern": "^bk_"}}}
    pay = Tool("trip.pay", "", schema, lambda value: got.append(value))
    gate = {**TRUST, "check": lambda user, agent, tool, args: args in ({}, {"value": TOKEN})}
    await pipeline(in_two_rounds(HOLD, "trip.pay", str), [*tools, pay], gate).run("Pay")
    assert got == [TOKEN]
