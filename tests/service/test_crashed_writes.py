"""A process dies during a write, and the conversation goes on in another."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest

from tests.support.chat_server import host, serving
from tests.support.stores import FlakyStore
from tests.support.turns import KEY, Clock, codes, pipeline, scripted
from tests.support.viewer_page import TOKEN
from toolaware import Tool
from toolaware.integrations.viewer import viewer_app

ADA = {"user": "ada", "conversation_id": "c"}
LEASE = 0.3
UNKNOWN = "outcome_unknown"
WAYS = ["unasked", "submitted", "typed yes", "submitted yes", "resumed"]
ways = pytest.mark.parametrize("way", WAYS)


class Crash:
    """`survivor` shares its store with a worker that lost it while it paid, and so has stored nothing since."""

    def __init__(self, way):
        self.way, self.clock, self.paid, self.llm = way, Clock(), [], scripted(composer="Let me see.")
        self._store, self._began, self._over = FlakyStore(), threading.Event(), threading.Event()
        self._doomed = self._worker(scripted(("pay", {})), self._store)
        self.survivor = self._worker(self.llm, self._store.inner)

    def _worker(self, llm, store):
        async def pay():
            self.paid.append("rent")
            self._began.set()
            await asyncio.to_thread(self._over.wait)  # a submitted turn runs on another loop

        gate = {"confirm": [] if self.way in ("unasked", "submitted") else ["pay"]}
        options = {"store": store, "secret_key": KEY, "clock": self.clock, "lease": LEASE}
        return pipeline(llm, [Tool("pay", handler=pay)], gate, **options)

    async def _pay(self):
        app, way = self._doomed, self.way
        await (app.submit if way == "submitted" else app.run)("Pay", correlation_id="t", **ADA)
        if way == "resumed":
            await app.resume("t", user="ada", approve=["s1"])
        elif way.endswith("yes"):
            await (app.submit if way == "submitted yes" else app.run)("yes", **ADA)

    @asynccontextmanager
    async def happened(self):
        paying = asyncio.create_task(self._pay())
        try:
            assert await asyncio.to_thread(self._began.wait, 10)
            if self.way.startswith("submitted"):
                await paying
            self._store.down = True
            yield self
            assert self.paid == ["rent"]
        finally:
            self._store.down = False  # or closing would wait for it
            self._over.set()
            await asyncio.wait([paying])
            await self._doomed.aclose()
            await self.survivor.aclose()

    def end_the_lease(self):
        self.clock.advance(seconds=LEASE + 1)

    async def ask(self):
        """What the model is shown when the user asks about it."""
        turn = await self.survivor.run("Did that go through?", **ADA)
        assert (turn.status, turn.reply) == ("completed", "Let me see.")
        return self.llm.calls[-1].transcript

    async def endings(self):
        stored = await self.survivor.conversations.messages("c", user="ada")
        return [m for m in stored if m.correlation_id == "t" and m.status not in (None, "needs_approval")]


def outcomes(transcript):
    return [(item.name, item.status) for item in transcript if item.kind == "result"]


def notes(transcript):
    return [item.text for item in transcript if item.kind == "note" and item.status != "time"]


@ways
async def test_after_the_lease_the_next_turn_ends_it_once_and_the_model_sees_an_unknown_outcome(way):
    async with Crash(way).happened() as crash:
        crash.end_the_lease()
        for _ in range(2):
            assert outcomes(await crash.ask()) == [("pay", UNKNOWN)]
        [ending] = await crash.endings()
        assert (ending.status, "`pay`" in ending.content) == ("failed", True)
        assert codes(await crash.survivor.poll("t", user="ada")) == [UNKNOWN]


@ways
async def test_before_the_lease_ends_the_model_is_told_and_the_turn_is_left_alone(way):
    async with Crash(way).happened() as crash:
        [note] = notes(await crash.ask())
        assert '["pay"]' in note and "unknown" in note
        assert ((await crash.survivor.poll("t", user="ada")).status, await crash.endings()) == ("pending", [])
        crash.end_the_lease()
        later = await crash.ask()
        assert ("pay", UNKNOWN) in outcomes(later) or any(UNKNOWN in note for note in notes(later))
        assert len(await crash.endings()) == 1


@ways
async def test_a_rewind_does_not_hide_it(way):
    async with Crash(way).happened() as crash:
        await crash.survivor.conversations.rewind("c", user="ada", keep=0)
        crash.end_the_lease()
        assert outcomes(await crash.ask()) == [("pay", UNKNOWN)]


@ways
async def test_once_its_end_is_rewound_it_does_not_come_back(way):
    async with Crash(way).happened() as crash:
        crash.end_the_lease()
        await crash.ask()
        await crash.survivor.conversations.rewind("c", user="ada", keep=0)
        assert [item.kind for item in await crash.ask()] == ["user", "note"]


async def test_a_second_yes_takes_the_turn_up_and_does_not_pay_again():
    async with Crash("typed yes").happened() as crash:
        crash.end_the_lease()
        turn = await crash.survivor.run("yes", **ADA)
        assert (turn.correlation_id, codes(turn)) == ("t", [UNKNOWN])


@ways
async def test_the_poll_route_says_pending_and_then_what_may_have_happened(way):
    async with Crash(way).happened() as crash, serving(host(crash.survivor)) as client:
        assert (await client.get("/poll/c/")).json()["status"] == "pending"
        crash.end_the_lease()
        for _ in range(2):
            polled = (await client.get("/poll/c/")).json()
            assert (polled["status"], polled["tool_results"][0]["error_code"]) == ("failed", UNKNOWN)
            assert polled["reply"] == polled["messages"][-1]["content"]


@ways
async def test_the_viewer_shows_it_as_running_and_then_what_may_have_happened(way):
    async with (
        Crash(way).happened() as crash,
        serving(viewer_app(crash.survivor, token=TOKEN, user="ada"), "/api/chats") as client,
    ):
        client.headers["authorization"] = f"Bearer {TOKEN}"
        assert (await client.get("/state/?chat=c")).json()["running"]["correlation_id"] == "t"
        crash.end_the_lease()
        await client.get("/state/?chat=c")  # this ends the turn, and the page asks again
        state = (await client.get("/state/?chat=c")).json()
        assert (state["running"], state["approvals"]) == (None, [])
        assert [step["error_code"] for step in state["messages"][-1]["tool_results"]] == [UNKNOWN]
