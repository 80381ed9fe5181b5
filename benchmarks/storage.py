"""What one HTTP turn in a stored conversation asks of PostgreSQL, and the memory that large turns leave behind.

    python -m benchmarks.storage   # Linux

The model is scripted. Statements and transactions are counted by the server, and bytes are the growth of all
tables and indexes. Each figure of memory is from a process of its own.
"""

import asyncio
import gc
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import psycopg
from fastapi import FastAPI
from fastapi.testclient import TestClient

from benchmarks.http_load import TURNS_PER_CONVERSATION, usage
from benchmarks.long_conversations import prose
from tests.support.postgres import Postgres
from tests.support.turns import pipeline, scripted
from toolaware import Document, Tool
from toolaware.integrations.fastapi import chat_router
from toolaware.store.sql import SQLStore

COUNTING = {"shared_preload_libraries": "pg_stat_statements"}
# Each transaction begins with one such statement.
STATEMENTS = """SELECT sum(calls) FILTER (WHERE query LIKE 'SELECT set_config%'), sum(calls)
    FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat%'"""
BYTES = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"


def one_turn(url, conversations=100):
    """The transactions, statements and bytes of a turn with one tool call, as a mean over the later turns of each."""
    schema = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
    find = Tool("find_parcel", "Find a parcel.", schema, lambda number: f"parcel {number} is in Leeds", True)
    llm = scripted(("find_parcel", {"number": 7}), composer="I looked it up for you: parcel 7 is in Leeds.")
    chat = pipeline(llm, [find], store=url)
    app = FastAPI(on_shutdown=[chat.aclose])
    app.include_router(chat_router(chat, user=lambda: "ada"))
    with TestClient(app) as http, psycopg.connect(url, autocommit=True) as database:

        def turn(conversation_id=None):
            body = {"message": "Where is parcel 7?", "conversation_id": conversation_id}
            answer = http.post("/api/chat/", json=body).json()
            assert answer["status"] == "completed", answer
            return answer["conversation_id"]

        later = [turn() for _ in range(conversations)] * (TURNS_PER_CONVERSATION - 1)
        database.execute("CREATE EXTENSION pg_stat_statements; SELECT pg_stat_statements_reset()")
        [before] = database.execute(BYTES).fetchone()
        for conversation_id in later:
            turn(conversation_id)
        totals = *database.execute(STATEMENTS).fetchone(), database.execute(BYTES).fetchone()[0] - before
    return [float(total) / len(later) for total in totals]


def resident():
    gc.collect()
    return usage(os.getpid())[0]


async def large_turns(url):
    store, llm, text = SQLStore(url), scripted(), prose(200_000)[:199_000]
    async with pipeline(llm, store=store) as chat:
        await asyncio.gather(*(store.get_conversation("none") for _ in range(300)))  # opens the pool
        await chat.run("Hello", user="ada")
        calm = resident()
        for turn in range(8):
            documents = [Document(f"{turn} {n} {text}") for n in range(100)]
            await chat.run("What happened?", user="ada", conversation_id=str(turn), documents=documents)
            del documents, llm.calls[:]
        await asyncio.sleep(2)
        return calm, resident()


def idle_memory(url):
    """Resident megabytes when calm, and 2 s after eight turns with 20 MB of documents each."""
    return asyncio.run(large_turns(url))


def main():
    with Postgres(**COUNTING) as postgres, tempfile.TemporaryDirectory() as folder:
        transactions, statements, size = one_turn(postgres.new_database())
        print(f"a turn: {transactions:.1f} transactions, {statements:.1f} statements, {size / 1000:.1f} kB")
        for name, url in {
            "SQLite": f"sqlite:///{folder}/s.db",
            "PostgreSQL": postgres.new_database(),
        }.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                calm, idle = process.submit(idle_memory, url).result()
            print(f"{name}: {calm:.0f} MB calm, {idle:.0f} MB idle after large turns: {idle / calm:.2f}×")


if __name__ == "__main__":
    main()
