"""A turn reads and writes only what it uses. Rows, bytes and statements are counted, and nothing is timed."""

import asyncio
import itertools
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import sqlalchemy as sa
from fastapi import FastAPI
from fastapi.testclient import TestClient

from benchmarks import storage
from tests.released.shop import NoWorkerYet
from tests.support.postgres import Postgres
from tests.support.turns import KEY, Clock, pipeline, plan, scripted
from toolaware import Attachment, Tool
from toolaware.dto.attachments import MAX_ATTACHMENTS
from toolaware.errors import Undecryptable
from toolaware.history.reader import MAX_READ_ITEMS, read_history
from toolaware.integrations.fastapi import chat_router
from toolaware.service import past
from toolaware.store import TurnRecord
from toolaware.store.sql import SQLStore, database, lines, tables

ADA = {"user": "ada", "conversation_id": "c"}


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def url(request, database_url):
    return database_url(request.param)


@pytest.fixture
def moved(monkeypatch):
    """The characters that each transaction sent and got back."""
    sizes, measure = [], database._chars_moved

    def noting(*transaction):
        sizes.append(measure(*transaction))
        return sizes[-1]

    monkeypatch.setattr(database, "_chars_moved", noting)
    return sizes


def scan(number, size=20_000):
    return Attachment(data=bytes([number]) * size, media_type="application/pdf", name=f"{number}.pdf")


def test_an_http_turn_is_three_transactions_and_an_unknown_conversation_is_one(url, moved):
    chat = pipeline(scripted(), store=url)
    app = FastAPI(on_shutdown=[chat.aclose])
    app.include_router(chat_router(chat, user=lambda: "ada"))
    with TestClient(app) as http:
        own = http.post("/api/chat/", json={"message": "Hi"}).json()["conversation_id"]
        for name, status, transactions in ((own, 200, 3), (own, 200, 3), ("unknown", 404, 1)):
            moved.clear()
            response = http.post("/api/chat/", json={"message": "Hi", "conversation_id": name})
            assert (response.status_code, len(moved)) == (status, transactions)


@pytest.mark.heavy
def test_postgres_counts_ten_statements_and_under_8_kb_for_a_turn():
    with Postgres(**storage.COUNTING) as postgres:
        transactions, statements, size = storage.one_turn(postgres.new_database(), conversations=100)
    assert (round(transactions, 1), round(statements, 1)) == (3, 10)
    assert size < 8_000


async def test_a_connection_is_not_kept_after_a_large_statement(url):
    store, closed = SQLStore(url), []
    sa.event.listen(store._db._engine, "close", lambda *_: closed.append(1))
    async with pipeline(scripted(), store=store) as chat:
        await chat.run("Hi", **ADA)
        assert not closed
        await chat.run("Read it", attachments=[scan(1, database.LARGE_CHARS)], **ADA)
        assert len(closed) == 1


async def test_a_turn_reads_no_file_that_its_model_cannot_be_sent(url, moved):
    files, llm = [scan(number) for number in range(2 * MAX_ATTACHMENTS)], scripted()
    each = len(files[0].base64())
    async with pipeline(llm, store=url, context_tokens=100_000) as chat:
        await chat.run("Hi", **ADA)
        stored = (await chat.conversations.messages("c", user="ada"))[0]
        sent = [stored.model_copy(update={"id": file.name, "attachments": [file]}) for file in files]
        await chat.conversations.restore("c", sent, user="ada")
    async with pipeline(llm, store=url, context_tokens=100_000) as another:
        for most in (MAX_ATTACHMENTS + 2, 2):  # the second time it has them already
            await another.run("Hi", user="ada")
            moved.clear()
            await another.run("Thanks", **ADA)
            assert moved[0] < most * each
            assert list(llm.calls[-1].attachments) == files[-MAX_ATTACHMENTS:]
        whole = await another.conversations.messages("c", user="ada")
        assert [file for message in whole for file in message.attachments] == files
        await another.conversations.rewind("c", user="ada", keep=4)
        await another.run("And now?", **ADA)
        assert list(llm.calls[-1].attachments) == files[:2]


async def test_a_running_turn_moves_its_file_twice_however_often_it_is_saved_and_polled(url, moved):
    file, is_replying, go = scan(1, 300_000), threading.Event(), threading.Event()

    async def reply(call):
        is_replying.set()
        await asyncio.to_thread(go.wait, 30)
        return "Done."

    tools = [Tool("pay", handler=lambda: "paid")]
    llm, store = scripted(("pay", {}), composer=reply), SQLStore(url)
    async with pipeline(llm, tools, {"unattended": ["pay"]}, store=store, secret_key=KEY) as chat:
        name = await chat.submit("Pay it", user="ada", attachments=[file])
        watching = asyncio.create_task(follow(chat.watch(name, user="ada")))
        assert await asyncio.to_thread(is_replying.wait, 30)
        for _ in range(3):
            assert (await chat.poll(name, user="ada")).status == "pending"
        assert sum(size > len(file.data) for size in moved) == 2  # as it was handed over, and taken up
        assert (await store.load_turn(name)).version > 3
        go.set()
        assert (await watching).status == "completed"
        assert llm.calls[-1].attachments == (file,)
        assert await store._db.read(tables.journal_lines.select()) == []


async def follow(events):
    return [event async for event in events][-1].result


async def test_a_large_turn_that_no_worker_took_is_ended_by_whoever_watches(url):
    clock, llm, engine = Clock(), scripted(), NoWorkerYet()
    engine.patience = 60
    async with pipeline(llm, store=url, secret_key=KEY, engine=engine, clock=clock) as chat:
        name = await chat.submit("Read it", attachments=[file := scan(1, 300_000)], **ADA)
        clock.advance(hours=1)
        assert (await follow(chat.watch(name, user="ada"))).status == "failed"
        assert (await chat.conversations.messages("c", user="ada"))[0].attachments == [file]


async def test_only_the_winner_of_a_race_changes_a_journals_lines(url):
    store = SQLStore(url)
    a, b, c = (letter * (lines.LONG_CHARS + 1) for letter in "abc")
    first = TurnRecord("t", "ada", "f", 1, journal=f"short\n{a}\n{a}")
    won, lost = (replace(first, version=2, journal=text) for text in (f"{a}\n{b}", c))
    saved = [
        await store.save_turn(record) for record in (first, first, won, won, lost, replace(lost, version=1))
    ]
    assert (saved, await store.load_turn("t")) == ([True, False, True, False, False, False], won)
    assert sorted(row.line for row in await store._db.read(tables.journal_lines.select())) == [a, b]
    await store.delete_turns(user_id="ada")
    assert await store._db.read(tables.journal_lines.select()) == []
    await store.aclose()


async def test_a_paused_turn_that_lacks_one_of_its_parts_does_not_resume(url):
    paid, store = [], SQLStore(url)
    tools = [Tool("pay", handler=lambda: paid.append(1))]
    async with pipeline(scripted(("pay", {})), tools, store=store, secret_key=KEY) as chat:
        turn = await chat.run("Pay", user="ada", attachments=[scan(1, 300_000)])
        record = await store.load_turn(turn.correlation_id)
        await store.save_turn(
            replace(record, version=record.version + 1, journal=record.journal.rpartition("\n")[0])
        )
        with pytest.raises(Undecryptable, match="parts do not belong"):
            await chat.resume(turn.correlation_id, user="ada", approve=["s1"])
    assert paid == []


def test_a_history_far_past_the_limit_is_not_read_and_keeps_its_instructions():
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    latest = [{"role": "user", "content": str(n)} for n in range(MAX_READ_ITEMS)]
    prompt, note, *kept = read_history([*opening, *[object()] * 1_000, *latest])  # those could not be read
    assert (prompt.content, note.content, note.untrusted) == (
        "Be brief.",
        "[cut: 3,002 earlier messages]",
        True,
    )
    assert [message.content for message in kept] == [each["content"] for each in latest[-2_000:]]


@pytest.mark.heavy
def test_turn_150_makes_at_most_half_again_the_calls_of_turn_15():
    command = [
        sys.executable,
        "-m",
        "benchmarks.long_conversations",
        "--calls",
    ]  # apart: it watches all threads
    early, late = map(
        int, subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=300).split()
    )
    assert late <= 1.5 * early


async def test_a_worker_that_knows_a_conversation_shows_a_model_what_a_new_one_does(url):
    numbers, clock = itertools.count(), Clock()
    tools = [Tool("look", handler=lambda: f"{next(numbers)} " * 400, read_only=True)]
    keywords = {"store": url, "clock": clock, "context_tokens": 3_000}
    async with pipeline(llm := scripted(("look", {})), tools, **keywords) as warm:
        for _ in range(14):
            await warm.run("Look", **ADA)
        last = (await warm.conversations.messages("c", user="ada"))[-1].seq
        await warm.run("Again", **ADA)
        await warm.conversations.rewind("c", user="ada", keep=last)
        async with pipeline(fresh := scripted(("look", {})), tools, **keywords) as cold:
            await cold.run("Again", **ADA)
    assert "[cut: " in fresh.calls[0].text
    assert fresh.calls[0].messages == llm.calls[-2].messages


def test_a_poll_reads_no_file_that_its_client_has(url, moved):
    chat, file = pipeline(scripted(), store=url), scan(1)
    app = FastAPI(on_shutdown=[chat.aclose])
    app.include_router(chat_router(chat, user=lambda: "ada"))
    with TestClient(app) as http:
        body = {"message": "Read it", "attachments": [file.model_dump(mode="json")]}
        own = http.post("/api/chat/", json=body).json()["conversation_id"]
        for after in (2, 9):
            moved.clear()
            polled = http.get(f"/api/chat/poll/{own}/?after={after}").json()
            assert (polled["reply"], polled["messages"]) == ("Done.", [])
            assert sum(moved) < len(file.data)


@pytest.mark.parametrize("redact", [True, False])
async def test_a_tool_cannot_change_the_earlier_result_that_a_worker_keeps(url, redact, monkeypatch):
    monkeypatch.setattr(past, "FEW_MESSAGES", 0)

    def take(rows):
        return rows[0]["tags"].pop()

    schema = {"type": "object", "properties": {"rows": {"type": "array"}}}
    tools = [
        Tool("look", handler=lambda: [{"tags": ["first", "last"]}], read_only=True),
        Tool("take", "Take a tag.", schema, take, True),
    ]
    plans = [plan(("look", {})), plan(("take", {"rows": "{{prev.s1}}"}))]
    async with pipeline(
        scripted(selector=plans), tools, store=(store := SQLStore(url)), redact=redact
    ) as chat:
        await chat.run("Look", **ADA)
        assert (await chat.run("Take one", **ADA)).trace.steps[0].result == "last"
        _, known = await chat._turns.storage.past.read(store, "c", "ada")
        assert [each.stored for each in known] == await chat.conversations.messages("c", user="ada")
