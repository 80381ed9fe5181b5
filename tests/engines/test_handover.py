"""What the pipeline owes any durable engine. The engine here is a list, and the tests play its worker."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support.temporal import Gate, until
from tests.support.turns import KEY, Clock, codes, phases, pipeline, scripted
from toolaware import ConfigError, EngineUnavailable, StoreUnavailable, UnknownTurn, tool
from toolaware.service.background import MAX_RECOVERIES
from toolaware.store import MemoryStore


class Died(BaseException):
    """Stands for the death of a process, since no handler runs."""


class ListEngine:
    durable, patience, fault = True, 600, None

    def __init__(self):
        self.started = []

    async def start(self, correlation_id, stretch, advance):
        if self.fault:
            raise self.fault
        self.started.append((correlation_id, stretch))

    async def aclose(self):
        pass


class SharedStore(MemoryStore):
    persistent = True


class Place(AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.engine, self.clock, self.store = ListEngine(), Clock(), SharedStore()

    def process(self, *args, **keywords):
        shared = {"engine": self.engine, "clock": self.clock, "store": self.store, "secret_key": KEY}
        self.push_async_callback((app := pipeline(*args, **shared | keywords)).aclose)
        return app

    async def crash(self, app, gate):
        """Work on turn "t" as far as the gate, then put its record back as a kill would have left it."""
        working = asyncio.create_task(app.advance("t"))
        await gate.reached(gate.arrivals + 1)
        left = await self.store.load_turn("t")
        working.cancel()
        await asyncio.wait([working])
        self.store._turns["t"] = left
        self.clock.advance(seconds=16)


@pytest.fixture
async def place():
    async with Place() as place:
        yield place


async def test_a_turn_whose_submitter_died_is_started_by_a_poll_and_its_audit_is_whole(place):
    app, place.engine.fault = place.process(scripted()), Died()
    with pytest.raises(Died):
        await app.submit("Hi", user="ada", correlation_id="t")
    app, place.engine.fault = place.process(scripted()), None
    place.clock.advance(seconds=16)
    polls = [await app.poll("t", user="ada") for _ in range(3)]
    assert {(turn.status, turn.error.code) for turn in polls} == {("pending", "no_worker")}
    assert place.engine.started == [("t", 0)]
    assert await app.advance("t") == await app.advance("t") == "completed"
    events = await app.audit("t")
    assert (events[0].kind, [e.seq for e in events]) == ("turn_started", list(range(1, len(events) + 1)))


async def test_a_turn_whose_submitter_died_is_started_at_once_by_submitting_it_again(place):
    app, place.engine.fault = place.process(scripted()), Died()
    with pytest.raises(Died):
        await app.submit("Hi", user="ada", correlation_id="t")
    place.engine.fault = None
    await app.submit("Hi", user="ada", correlation_id="t")
    assert place.engine.started == [("t", 0)]


@pytest.mark.parametrize("first", ["poll", "advance"])
async def test_a_turn_that_no_worker_takes_in_time_fails_and_never_runs(place, first):
    app = place.process(llm := scripted())
    await app.submit("Hi", user="ada", correlation_id="t")
    place.clock.advance(seconds=616)
    await (app.advance("t") if first == "advance" else app.poll("t", user="ada"))
    assert await app.advance("t") == "failed"
    assert ((await app.poll("t", user="ada")).error.code, llm.calls) == ("no_worker", [])


async def test_a_worker_with_the_wrong_key_logs_why_and_leaves_the_turn_to_others(place, caplog):
    app = place.process(scripted())
    await app.submit("Hi", user="ada", correlation_id="t")
    with pytest.raises(ConfigError):
        await place.process(scripted(), secret_key=KEY[::-1]).advance("t")
    assert "stored under another key" in caplog.text
    assert await app.advance("t") == "completed"


async def test_a_turn_that_kills_every_worker_is_given_up(place):
    gate = Gate()
    app = place.process(llm := scripted(composer=gate.__call__))
    await app.submit("Hi", user="ada", correlation_id="t")
    for _ in range(MAX_RECOVERIES + 1):
        await place.crash(app, gate)
    assert await app.advance("t") == "failed"
    assert ((await app.poll("t", user="ada")).error.code, len(llm.calls)) == (
        "interrupted",
        MAX_RECOVERIES + 1,
    )


async def test_an_idempotent_write_that_may_not_be_tried_again_is_unknown_rather_than_not_run(place):
    gate = Gate()

    @tool(idempotent=True, timeout=0.3)
    async def upsert() -> bool:
        """Save."""
        return await gate()

    app = place.process(scripted(("upsert", {})), [upsert])
    await app.submit("Save", user="ada", correlation_id="t")
    await place.crash(app, gate)
    await place.process(scripted(), [upsert], {"deny": ["upsert"]}).advance("t")
    assert (codes(await app.poll("t", user="ada")), gate.arrivals) == (["outcome_unknown"], 1)


async def test_a_worker_that_stops_while_it_claims_a_write_leaves_the_write_to_the_next(place):
    gate, sent, save = Gate(), [], place.store.save_turn

    @tool
    def send() -> None:
        """Send."""
        sent.append(1)

    async def slow_claim(record):
        return await (gate(await save(record)) if record.claims else save(record))

    app, place.store.save_turn = place.process(scripted(("send", {})), [send]), slow_claim
    await app.submit("Send", user="ada", correlation_id="t")
    working = asyncio.create_task(app.advance("t"))
    await gate.reached()
    working.cancel()
    await until(lambda: app._turns.running["t"].stopping)
    gate.open()
    await asyncio.wait([working])
    assert sent == []
    assert (await app.advance("t"), sent) == ("completed", [1])


async def test_an_end_that_cannot_be_stored_raises_and_is_stored_by_the_next_try(place):
    app, save = place.process(llm := scripted(), lease=0.2), place.store.save_turn

    async def fail_at_the_end(record):
        if record.state == "ended":
            raise OSError("down")
        return await save(record)

    await app.submit("Hi", user="ada", correlation_id="t")
    place.store.save_turn = fail_at_the_end
    with pytest.raises(StoreUnavailable):
        await app.advance("t")
    place.store.save_turn = save
    place.clock.advance(seconds=1)
    assert await app.advance("t") == "completed"
    assert ((await app.poll("t", user="ada")).reply, phases(llm)) == ("Done.", ["composer"])


@pytest.mark.parametrize("fault", [EngineUnavailable, ConfigError])
async def test_a_refused_submit_leaves_nothing_and_can_be_repeated(place, fault):
    app, place.engine.fault = place.process(scripted()), fault("no")
    with pytest.raises(fault):
        await app.submit("Hi", user="ada", correlation_id="t")
    assert (await app.advance("t"), await app.audit("t")) == (None, [])
    with pytest.raises(UnknownTurn):
        await app.poll("t", user="ada")
    place.engine.fault = None
    assert await app.advance(await app.submit("Hi", user="ada", correlation_id="t")) == "completed"


async def test_a_queued_turn_is_cancelled_with_no_worker(place):
    app = place.process(llm := scripted())
    await app.submit("Hi", user="ada", correlation_id="t")
    assert (await app.cancel("t", user="ada")).status == await app.advance("t") == "cancelled"
    assert llm.calls == []


@pytest.mark.parametrize(("option", "remedy"), [("deps", "deps_factory="), ("documents", "as a list")])
async def test_what_cannot_reach_a_worker_is_refused(place, option, remedy):
    with pytest.raises(ConfigError, match=remedy):
        await place.process(scripted()).submit("Hi", user="ada", **{option: print})
    assert place.engine.started == []


async def test_a_worker_that_dies_just_after_it_recovered_a_turn_leaves_no_gap_in_the_audit(place):
    gate, stuck = Gate(), Gate()
    app = place.process(scripted(composer=gate.__call__))
    await app.submit("Hi", user="ada", correlation_id="t")
    await place.crash(app, gate)
    silent = asyncio.create_task(place.process(scripted(), deps_factory=stuck.__call__).advance("t"))
    await stuck.reached()
    place.clock.advance(seconds=16)
    assert await place.process(scripted()).advance("t") == "completed"
    events = await app.audit("t")
    silent.cancel()
    await asyncio.wait([silent])
    assert [event.seq for event in events] == list(range(1, len(events) + 1))


async def test_a_submit_that_is_taken_back_just_before_a_worker_gets_it_leaves_nothing(place):
    app, gate, save, workers = place.process(scripted()), Gate(), place.store.save_turn, []

    async def slow_to_take(record):
        return await save(await gate(record) if record.state == "running" else record)

    async def start_but_never_answer(*args):
        workers.append(asyncio.create_task(app.advance("t")))
        await gate.reached()
        raise EngineUnavailable("no answer")

    place.store.save_turn, place.engine.start = slow_to_take, start_but_never_answer
    with pytest.raises(EngineUnavailable):
        await app.submit("Hi", user="ada", correlation_id="t")
    gate.open()
    assert (await workers[0], await app.audit("t")) == (None, [])
