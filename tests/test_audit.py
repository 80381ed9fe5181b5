import asyncio
import json
import logging
import subprocess
import sys
from datetime import timedelta

import pytest

from tests.support.turns import KEY, Clock, audit_text, codes, pipeline, scripted
from toolaware import Tool, TurnResult, UnknownTurn, User
from toolaware.guards import Redactor
from toolaware.store import MemoryStore
from toolaware.testing import FakeLLM

SECRET = "sk-" + "proj-" + "Zx81Qm4Lw7Rt2Yv9Kp3Hd6Fs0Nc5Ba8J"
READ = Tool(
    "read", "Reads.", handler=lambda: {"note": f"key {SECRET}", "by": "ada@example.com"}, read_only=True
)


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return None if request.param == "memory" else f"sqlite:///{tmp_path}/turns.db"


class Down(MemoryStore):
    """A store outside the process that fails until it is told to work."""

    persistent = True
    works = False

    async def append_audit(self, *batch):
        if not self.works:
            raise OSError(f"cannot reach postgresql://app:{SECRET}@db")
        await super().append_audit(*batch)

    async def save_turn(self, record):
        raise OSError("down")


async def test_the_record_holds_every_prompt_verdict_and_step_in_order(store):
    async with pipeline(scripted(("read", {})), [READ], store=store) as chat:
        turn = await chat.run("Read it", user="ada")
        events = await chat.audit(turn.correlation_id)
    kinds = [event.kind for event in events]
    assert (kinds[0], kinds[-1], kinds.count("model_response")) == ("turn_started", "turn_finished", 2)
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    guards = {event.data["guard"] for event in events if event.kind == "guard"}
    assert guards == {"rate_limit", "step_limit", "permission", "arguments", "check", "approval"}
    by_kind = {event.kind: event for event in events}
    assert by_kind["tools_offered"].data["tools"][0]["name"] == "read"
    assert by_kind["tool_finished"].data["result"] == {"note": "key [SECRET_1]", "by": "[EMAIL_1]"}
    assert by_kind["turn_finished"].data["usage"]["input_tokens"] == turn.usage.input_tokens > 0
    assert {(event.version, event.user_id) for event in events} == {(1, "ada")}


@pytest.mark.parametrize(
    ("llm", "message", "status"), [(scripted(composer=OSError()), "Hi", "failed"), (FakeLLM(), "", "blocked")]
)
async def test_a_turn_that_fails_or_is_refused_is_audited(llm, message, status):
    chat = pipeline(llm)
    assert (await chat.audit((await chat.run(message)).correlation_id))[-1].data["status"] == status


async def test_a_planted_secret_reaches_only_the_hosts_trace(store, caplog):
    def crash():
        raise RuntimeError(f"rejected {SECRET}")

    llm = scripted(("read", {}), ("crash", {}))
    chat = pipeline(llm, [READ, Tool("crash", handler=crash)], store=store)
    with caplog.at_level(logging.DEBUG, "toolaware"):
        events = [event async for event in chat.stream("Read it")]
    turn = events[-1].result
    assert SECRET in turn.trace.steps[0].result["note"]
    assert "tool_finished" in caplog.text
    public = json.dumps([event.public() for event in events])
    for place in (caplog.text, await audit_text(chat, turn), public, *(call.text for call in llm.calls)):
        assert SECRET not in place
    assert "ada@example.com" in public
    assert "ada@example.com" in llm.calls[-1].text


async def test_a_secret_that_the_reply_repeats_is_kept_from_the_browser_across_chunks():
    secret = "open sesame now"
    chat = pipeline(scripted(composer=f"You said {secret}, right?"), redactor=Redactor(secrets=[secret]))
    events = [event async for event in chat.stream(f"Is {secret} good?")]
    assert "".join(event.public().get("delta", "") for event in events) == "You said [SECRET_1], right?"
    assert secret in events[-1].result.reply


async def test_a_result_rebuilt_from_json_publishes_no_tool_data():
    turn = await pipeline(scripted(("read", {})), [READ]).run("Read it")
    assert (
        TurnResult.model_validate_json(turn.model_dump_json()).public()["tool_results"][0]["result"] is None
    )


async def test_the_audit_and_redaction_can_be_switched_off():
    silent = pipeline(scripted(("read", {})), [READ], audit=False)
    assert await silent.audit((await silent.run("Go")).correlation_id) == []
    raw = pipeline(scripted(("read", {})), [READ], redact=False)
    assert SECRET in await audit_text(raw, await raw.run("Go"))


async def test_a_broken_store_loses_no_reply_is_logged_and_gets_the_record_later(caplog, monkeypatch):
    monkeypatch.setattr("toolaware.audit.RETRY_SECONDS", 0.01)
    store = Down()
    chat = pipeline(scripted(("read", {})), [READ], store=store)
    turn = await chat.run("Go", correlation_id="mine")
    assert (turn.status, turn.reply) == ("completed", "Done.")
    assert "event='audit_store_failed' correlation_id='mine'" in caplog.text
    assert SECRET not in caplog.text
    store.works = True
    async with asyncio.timeout(30):
        while not await store.read_audit("mine"):
            await asyncio.sleep(0.01)


async def test_a_write_does_not_run_without_its_claim():
    ran = []
    async with pipeline(
        scripted(("pay", {})), [Tool("pay", handler=lambda: ran.append(1))], store=Down()
    ) as chat:
        turn = await chat.run("Pay")
    assert (turn.status, codes(turn), ran) == ("degraded", ["store_unavailable"], [])


async def test_a_database_that_cannot_be_opened_loses_no_reply(tmp_path):
    (tmp_path / "junk.db").write_text("not a database" * 100)
    async with pipeline(scripted(), store=f"sqlite:///{tmp_path}/junk.db") as chat:
        assert (await chat.run("Hi")).status == "completed"
        assert (await chat.run("Hi", conversation_id="c")).error.code == "store_unavailable"


async def test_a_writes_intent_is_on_disk_before_it_runs(tmp_path):
    url = f"sqlite:///{tmp_path}/turns.db"

    async def pay():
        async with pipeline(FakeLLM(), store=url) as other:
            return (await other.audit("t"))[-1].kind

    async with pipeline(scripted(("pay", {})), [pay], store=url) as chat:
        assert (await chat.run("Pay", correlation_id="t")).trace.steps[0].result == "tool_started"


@pytest.mark.heavy
async def test_a_process_that_never_closes_its_pipeline_leaves_its_record(tmp_path):
    url = f"sqlite:///{tmp_path}/turns.db"
    program = f"""
import asyncio, toolaware, toolaware.testing
llm = toolaware.testing.FakeLLM(composer="Hi")
asyncio.run(toolaware.ToolAwarePipeline(llm=llm, store={url!r}).run("Hi", correlation_id="t"))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    async with pipeline(FakeLLM(), store=url) as chat:
        assert (await chat.audit("t"))[-1].kind == "turn_finished"


@pytest.fixture
async def chat(store):
    """Five turns, a day apart: ada's first three use the tool."""
    clock = Clock()
    async with pipeline(scripted(price=(1, 1)), [READ], store=store, clock=clock) as chat:
        for n, user in enumerate(["ada", "ada", "ada", "bob", "ada"]):
            llm = scripted(("read", {}), model="big", price=(5, 5)) if n < 3 else None
            await chat.run(f"Question {n}" * (n < 4), user=user, correlation_id=f"t{n}", llm=llm)
            clock.advance(days=1)
        yield chat


async def ids(chat, **filters):
    return [turn.correlation_id for turn in (await chat.records.find(**filters)).turns]


async def test_turns_are_found_by_user_tool_status_and_time_and_paged(chat):
    assert await ids(chat, user="bob") == ["t3"]
    assert await ids(chat, tool="read") == ["t2", "t1", "t0"]
    assert await ids(chat, status="blocked") == ["t4"]
    assert await ids(chat, since=Clock()() + timedelta(days=1), until=Clock()() + timedelta(days=3)) == [
        "t2",
        "t1",
    ]
    first = await chat.records.find(limit=3)
    assert await ids(chat, limit=3, cursor=first.cursor) == ["t1", "t0"]
    assert (await chat.records.find(limit=5)).cursor is None


async def test_usage_is_totalled_by_user_tool_and_model(chat):
    assert [(row.key, row.turns, row.calls) for row in await chat.records.usage("user")] == [
        ("ada", 4, 6),
        ("bob", 1, 1),
    ]
    assert [(row.key, row.calls) for row in await chat.records.usage("tool")] == [("read", 3)]
    big, _ = await chat.records.usage("model")
    assert big.cost_usd == pytest.approx(5 * (big.input_tokens + big.output_tokens) / 1e6)


async def test_a_viewer_sees_only_their_own_turns_unless_they_audit(chat):
    assert await ids(chat, viewer="bob") == ["t3"]
    assert await ids(chat, viewer="bob", user="ada") == await chat.audit("t0", viewer="bob") == []
    assert [row.key for row in await chat.records.usage("model", viewer="bob")] == ["scripted"]
    assert len(await ids(chat, viewer=User("eve", ["auditor"]))) == 5


async def test_a_rating_is_attached_by_the_turns_user_only(chat):
    await chat.records.rate("t3", -1, user="bob", comment="Mail me at bob@example.com")
    assert (await chat.records.find(user="bob")).turns[0].rating == -1
    assert (await chat.audit("t3"))[-1].data == {"rating": -1, "comment": "Mail me at [EMAIL_1]"}
    with pytest.raises(UnknownTurn):
        await chat.records.rate("t3", 1, user="ada")


async def test_the_audit_is_pruned_by_age(chat):
    assert await chat.records.prune(timedelta(days=2, hours=1)) == 3
    assert (await ids(chat), await chat.audit("t0")) == (["t4", "t3"], [])


async def test_what_the_link_guard_defanged_is_still_redacted():
    reply = (
        "See evil.example/?q=carol@example.org, http://10.1.2.3/a and redis://app:" + "Zq81xv0P@db.example/0"
    )
    chat = pipeline(scripted(composer=reply))
    turn = await chat.run("Hi")
    assert "example[.]org" in turn.reply
    recorded = (await chat.audit(turn.correlation_id))[-1].data["reply"]
    assert [part for part in ("carol", "10[.]1", "Zq81xv0P") if part in recorded] == []
    assert "Zq81xv0P" not in turn.public()["reply"]


class Picky(MemoryStore):
    """A store outside the process that never takes one user's audit, and nobody's while it is `down`."""

    persistent = True
    down = False

    async def append_audit(self, events, summaries):
        if self.down or any(event.user_id == "Łukasz" for event in events):
            raise OSError("no equivalent in encoding LATIN1")
        await super().append_audit(events, summaries)


@pytest.fixture
def only_reads_retry(monkeypatch):
    monkeypatch.setattr("toolaware.audit.RETRY_SECONDS", 3600)


@pytest.mark.usefixtures("only_reads_retry")
@pytest.mark.parametrize("in_an_outage", [False, True])
async def test_records_that_the_store_always_refuses_hold_up_no_other(in_an_outage):
    async with pipeline(scripted(), store=(store := Picky())) as chat:
        store.down = in_an_outage
        await asyncio.gather(*(chat.run("Hi", user=user) for user in ["Łukasz"] * 12 + ["ada"] * 3))
        await chat.audit("any")
        store.down = False
        await chat.run("Hi", user="ada")
        for _ in range(2):
            await chat.audit("any")
        assert len(await ids(chat, user="ada")) == 4
        turn = await chat.run("Hi", user="ada")
        assert await store.read_audit(turn.correlation_id)  # turns wait for their own again


@pytest.mark.usefixtures("only_reads_retry")
async def test_a_record_is_given_up_aloud_and_only_while_the_store_takes_others(caplog):
    async with pipeline(scripted(), store=(store := Picky())) as chat:
        store.down = True
        await chat.run("Hi", user="Łukasz", correlation_id="refused")
        await chat.run("Hi", user="ada", correlation_id="late")
        for _ in range(30):
            await chat.audit("any")
        assert "audit_dropped" not in caplog.text
        store.down = False
        for _ in range(10):
            await chat.run("Hi", user="bob")
            await chat.audit("any")
        assert "event='audit_dropped' correlation_id='refused'" in caplog.text
        assert await chat.audit("late")


@pytest.mark.usefixtures("only_reads_retry")
async def test_refused_records_that_fill_the_backlog_make_room(caplog, monkeypatch):
    monkeypatch.setattr("toolaware.audit.MAX_BACKLOG", 5)
    async with pipeline(scripted(), store=Picky()) as chat:
        await chat.run("Hi", user="Łukasz", correlation_id="refused")
        assert await chat.audit((await chat.run("Hi", user="ada")).correlation_id)
        assert "event='audit_dropped' correlation_id='refused'" in caplog.text


@pytest.mark.usefixtures("only_reads_retry")
async def test_the_end_of_a_turn_does_not_overtake_its_start():
    store, pay = Picky(), Tool("pay", handler=lambda: setattr(store, "down", False))
    async with pipeline(
        scripted(("pay", {})), [pay], {"confirm": ["pay"]}, store=store, secret_key=KEY
    ) as chat:
        store.down = True
        await chat.run("Pay", user="ada", correlation_id="t")
        await chat.resume("t", user="ada", approve=["s1"])
        events = await chat.audit("t")
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        assert await ids(chat, status="completed") == ["t"]


@pytest.mark.usefixtures("only_reads_retry")
async def test_closing_reaches_a_record_behind_any_number_of_refused_ones():
    async with pipeline(scripted(), store=(store := Picky())) as chat:
        store.down = True
        turns = [await chat.run("Hi", user=user) for user in ["Łukasz"] * 12 + ["ada"]]
        store.down = False
    assert await store.read_audit(turns[-1].correlation_id)
