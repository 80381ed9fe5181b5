"""A turn reads and writes only what it uses. Rows, bytes and statements are counted, and nothing is timed."""

import pytest
import sqlalchemy as sa
from fastapi import FastAPI
from fastapi.testclient import TestClient

from benchmarks import storage
from tests.support.postgres import Postgres
from tests.support.turns import pipeline, scripted
from toolaware import Attachment
from toolaware.dto.attachments import MAX_ATTACHMENTS
from toolaware.integrations.fastapi import chat_router
from toolaware.store.sql import SQLStore, database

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
    assert (transactions, statements) == (3, 10)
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
