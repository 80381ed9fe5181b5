"""A turn that outlives an erasure stores nothing afterwards, whichever worker erased."""

import asyncio
import threading

import psycopg
import pytest
import sqlalchemy as sa

from tests.support.turns import KEY, NEEDS_TOOLS, Clock, codes, pipeline, scripted
from toolaware import Tool, UnknownTurn
from toolaware.errors import StoreUnavailable
from toolaware.store import MemoryStore
from toolaware.store.sql import SQLStore

ADA = {"user": "ada", "conversation_id": "kiosk"}
KINDS = ["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.heavy)]


class Site:
    """Two workers on one store. The first one's turns stop at `hold` until `go` is set."""

    def __init__(self, store):
        self.held, self.go, self.booked = threading.Event(), threading.Event(), []
        self._shared = {"store": store, "secret_key": KEY, "clock": Clock(), "lease": 600}
        self.workers = [pipeline(scripted(), **self._shared)]
        self.other = self.workers[0]

    async def hold(self, *_):
        self.held.set()
        assert await asyncio.to_thread(self.go.wait, 30)
        return NEEDS_TOOLS

    async def is_held(self):
        assert await asyncio.to_thread(self.held.wait, 30)

    def worker(self, tool, **keywords):
        tools = [
            Tool("look", handler=lambda: "diabetes", read_only=True),
            Tool("book", handler=lambda: self.booked.append(1)),
            Tool("ask", handler=lambda: self.booked.append(1)),
            Tool("slow", handler=lambda: self.hold()),
        ]
        llm = scripted((tool, {}), **({} if tool == "slow" else {"router": self.hold}))
        self.workers.append(pipeline(llm, tools, {"confirm": ["ask"]}, **self._shared | keywords))
        return self.workers[-1]

    async def start(self, chat, **options):
        task = asyncio.create_task(chat.run("About my diabetes", **options))
        await self.is_held()
        return task

    async def finish(self, task):
        self.go.set()
        return await asyncio.wait_for(task, 30)


@pytest.fixture(params=KINDS)
async def site(request, database_url):
    site = Site(MemoryStore() if request.param == "memory" else database_url(request.param))
    yield site
    site.go.set()
    for worker in site.workers:
        await worker.aclose()


@pytest.mark.parametrize(
    ("tool", "status", "erased", "named"),
    [
        ("look", "degraded", None, None),
        ("look", "degraded", "kiosk", "t"),
        ("book", "cancelled", "kiosk", None),
        ("book", "cancelled", None, "t"),
        ("ask", "cancelled", None, None),
    ],
)
async def test_nothing_comes_back_and_nothing_reaches_the_next_owner(site, tool, status, erased, named):
    task = await site.start(chat := site.worker(tool), **ADA, correlation_id=named)
    await site.other.conversations.erase("ada", erased, audit=True)
    bobs = await site.other.run("Hi", user="bob", conversation_id="kiosk")
    turn = await site.finish(task)

    assert (turn.status, site.booked, await chat.approvals("ada")) == (status, [], [])
    messages = await chat.conversations.messages("kiosk", user="bob")
    assert [message.content for message in messages] == ["Hi", "Done."]
    assert (await chat.conversations.get("kiosk", user="bob")).last_turn is None
    assert await chat.audit(turn.correlation_id) == []
    assert [row.correlation_id for row in (await chat.records.find()).turns] == [bobs.correlation_id]
    with pytest.raises(UnknownTurn):
        await chat.poll(turn.correlation_id, user="ada")


async def test_a_turn_outside_a_conversation_leaves_no_audit_and_no_digest(site):
    task = await site.start(chat := site.worker("look"), user="ada")
    await site.other.conversations.erase("ada", audit=True)
    turn = await site.finish(task)
    await chat.run("Mine", user="bob")
    assert (turn.reply, await chat.audit(turn.correlation_id)) == ("Done.", [])
    digests = chat._turns.replies
    assert not await digests._load(digests._ids("ada", turn.reply))
    assert await digests._load(digests._ids("bob", turn.reply))


async def test_a_write_that_had_begun_is_reported_and_its_audit_stays_unless_that_was_erased(site):
    task = await site.start(chat := site.worker("slow"), **ADA)
    await site.other.conversations.erase("ada")
    turn = await site.finish(task)
    assert (codes(turn), await chat.conversations.list("ada")) == ([None], [])
    assert (await chat.audit(turn.correlation_id))[-1].kind == "turn_finished"


async def test_a_submitted_turn_leaves_nothing_with_the_turn_that_took_its_id(site):
    await (chat := site.worker("book")).submit("About my diabetes", **ADA, correlation_id="t")
    await site.is_held()
    await site.other.conversations.erase("ada", audit=True)
    await site.other.submit("Hi", user="bob", correlation_id="t")
    before = [event async for event in site.other.watch("t", user="bob")]
    site.go.set()
    await chat.aclose()
    assert len([event async for event in site.other.watch("t", user="bob")]) == len(before)
    assert ({event.user_id for event in await site.other.audit("t")}, site.booked) == ({"bob"}, [])


async def test_other_turns_and_later_ones_are_stored_as_ever(site):
    await site.other.run("Hi", user="ada", conversation_id="old")
    task = await site.start(chat := site.worker("book"), **ADA)
    await site.other.conversations.erase("ada", "old", audit=True)
    await site.other.conversations.erase("bob", audit=True)
    turns = [await site.finish(task)]
    assert len(await chat.conversations.messages("kiosk", user="ada")) == 2
    assert await chat.audit(turns[0].correlation_id)
    await chat.conversations.erase("ada", audit=True)
    turns.append(await chat.run("Again", **ADA))
    assert ([turn.status for turn in turns], site.booked) == (["completed"] * 2, [1, 1])
    assert await chat.audit(turns[1].correlation_id)


async def test_a_result_that_another_worker_remembers_is_not_shown(site):
    site.go.set()
    turn = await (chat := site.worker("look")).run("About my diabetes", **ADA)
    await site.other.conversations.erase("ada", audit=True)
    with pytest.raises(UnknownTurn):
        await chat.poll(turn.correlation_id, user="ada")


async def test_a_conversation_that_changed_hands_in_any_other_way_takes_nothing(site):
    task = await site.start(chat := site.worker("book"), **ADA)
    await site.other._turns.config.store.delete_conversation("kiosk")
    await site.other.run("Hi", user="bob", conversation_id="kiosk")
    assert (await site.finish(task)).error.code == "conversation_not_saved"
    assert len(await chat.conversations.messages("kiosk", user="bob")) == 2
    assert (await chat.conversations.get("kiosk", user="bob")).last_turn is None


async def test_an_audit_that_waited_out_an_outage_on_another_worker_is_not_written(site, monkeypatch):
    chat = site.other
    with monkeypatch.context() as patch:

        async def down(*_):
            raise StoreUnavailable

        store = chat._turns.config.store
        patch.setattr(store, "persistent", True)
        patch.setattr(store, "append_audit", down)
        turns = [await chat.run("Hi", user=user) for user in ("ada", "bob")]
        await site.worker("look").conversations.erase("ada", audit=True)
    assert [bool(await chat.audit(turn.correlation_id)) for turn in turns] == [False, True]


async def test_the_check_costs_an_ordinary_turn_no_statement(tmp_path):
    store, statements = SQLStore(f"sqlite:///{tmp_path}/t.db"), []
    async with pipeline(scripted(), store=store) as chat:
        await chat.run("Hi", **ADA)
        sa.event.listen(store._db._engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
        await chat.run("Hi", **ADA)
    asking = {statement.split()[0] for statement in statements if "toolaware_journal" in statement}
    assert asking == {"UPDATE", "INSERT", "DELETE"}  # it is a condition of each write


@pytest.mark.heavy
async def test_an_erasure_waits_for_a_write_that_postgres_has_already_let_in(postgres):
    site = Site(url := postgres.new_database())
    await site.other.run("Hi", user="bob")
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    with psycopg.connect(url) as holder:
        holder.execute("LOCK TABLE toolaware_audit_usage IN SHARE MODE")  # the last that an audit writes to
        site.go.set()
        turn = await (chat := site.worker("look")).run("About my diabetes", user="ada")
        erasing = asyncio.create_task(site.other.conversations.erase("ada", audit=True))
        async with asyncio.timeout(30):
            while holder.execute(waiting).fetchone()[0] < 2 and not erasing.done():
                await asyncio.sleep(0.01)
    await asyncio.wait_for(erasing, 30)
    assert await chat.audit(turn.correlation_id) == []
    for worker in site.workers:
        await worker.aclose()
