"""What both engines promise. Every test runs on each; the model is scripted."""

import asyncio

import pytest

from tests.support.temporal import Gate, outcome, until
from tests.support.turns import NEEDS_TOOLS, codes, phases, scripted
from toolaware import ConfigError, ToolContext, UnknownTurn, tool
from toolaware.guards import Block, RateLimiter
from toolaware.store.sql import SQLStore

PAY, READ = ("pay", {"amount": 5}), ("balance", {})
CONFIRM = {"confirm": ["pay"]}


class Bank:
    def __init__(self, hold=None):
        self.paid, self.gate = [], Gate()

        @tool(read_only=True)
        async def balance() -> int:
            """The balance."""
            return await self.gate(7) if hold == "balance" else 7

        @tool
        async def pay(amount: int) -> str:
            """Pay."""
            self.paid.append(amount)
            return await self.gate("paid") if hold == "pay" else "paid"

        self.tools = [balance, pay]


async def kinds(app, correlation_id):
    events = await app.audit(correlation_id)
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    return [event.kind for event in events]


async def test_a_turn_is_pending_until_it_ends_and_any_process_can_poll_it(site):
    bank = Bank(hold="balance")
    app, other = await site.app(scripted(READ, PAY), bank.tools), await site.process()
    turn_id = await app.submit("Pay 5", user="ada")
    await bank.gate.reached()
    waiting = await other.poll(turn_id, user="ada")
    assert (waiting.status, waiting.error) == ("pending", None)
    bank.gate.open()
    turn = await outcome(other, turn_id)
    assert (turn.status, turn.reply, bank.paid) == ("completed", "Done.", [5])
    assert [step.result for step in turn.trace.steps] == [7, "paid"]
    trail = await kinds(other, turn_id)
    assert (trail[0], trail[-1], trail.count("turn_started")) == ("turn_started", "turn_finished", 1)


async def test_somebody_elses_turn_looks_like_none(site):
    app = await site.app(scripted())
    turn_id = await app.submit("Hi", user="ada")
    for asked, user in ((turn_id, "bob"), ("missing", "ada"), ("\0", "ada")):
        for method in (app.poll, app.cancel, app.resume):
            with pytest.raises(UnknownTurn):
                await method(asked, user=user)
        with pytest.raises(UnknownTurn):
            await anext(app.watch(asked, user=user))
    assert (await outcome(app, turn_id)).status == "completed"


async def test_submitting_twice_starts_one_turn(site):
    bank, llm = Bank(), scripted(PAY)
    app, other = await site.app(llm, bank.tools), await site.process(llm, bank.tools)
    name = "заказ/1 " + "🙂" * 192
    ids = await asyncio.gather(
        *(p.submit("Pay 5", user="ada", correlation_id=name) for p in [app, other] * 3)
    )
    assert (await outcome(app, name)).status == "completed"
    assert {*ids, await other.submit("Pay 5", user="ada", correlation_id=name)} == {name}
    assert (await other.run("Pay 5", user="ada", correlation_id=name)).reply == "Done."
    assert (bank.paid, phases(llm).count("router")) == ([5], 1)
    for message, user in (("Pay 6", "ada"), ("Pay 5", "bob")):
        refused = await other.poll(await app.submit(message, user=user, correlation_id=name), user=user)
        assert (refused.status, refused.error.code) == ("blocked", "duplicate_id")
    assert ((await other.poll(name, user="ada")).status, bank.paid) == ("completed", [5])


async def test_a_refused_turn_is_polled_as_blocked(site):
    app = await site.app(
        scripted(),
        screens=[lambda message, ctx: Block("No.", "rude") if "fool" in message else None],
        rate_limiter=RateLimiter(turns="1/hour"),
    )
    turns = [await outcome(app, await app.submit(text, user="ada")) for text in ("You fool", "Hi", "Hi")]
    assert [turn.error and turn.error.code for turn in turns] == ["rude", None, "rate_limited"]


async def test_another_process_watches_events_as_they_happen(site):
    bank = Bank(hold="balance")
    app = await site.app(scripted(READ, composer="You have 7 left."), bank.tools)
    other, turn_id, events = await site.process(), await app.submit("Balance?", user="ada"), []
    async for event in other.watch(turn_id, user="ada"):
        events.append(event)
        if event.type == "tool_started":  # so it came while the tool still ran
            bank.gate.open()
    assert "".join(event.delta or "" for event in events) == events[-1].result.reply == "You have 7 left."
    assert [event.step.result for event in events if event.type == "tool_finished"] == [7]
    late = [event async for event in other.watch(turn_id, user="ada")]
    assert [event.public() for event in late] == [event.public() for event in events]


async def test_a_watcher_that_leaves_does_not_stop_the_turn(site):
    bank = Bank(hold="balance")
    app = await site.app(scripted(READ), bank.tools)
    turn_id = await app.submit("Balance?", user="ada")
    await anext(events := app.watch(turn_id, user="ada"))
    await events.aclose()
    bank.gate.open()
    assert (await outcome(app, turn_id)).status == "completed"


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_cancel_stops_a_read_and_what_follows(site, elsewhere):
    bank = Bank(hold="balance")
    app = await site.app(scripted(READ, PAY), bank.tools, lease=3)
    turn_id = await app.submit("Pay 5", user="ada")
    await bank.gate.reached()
    turn = await (await site.process() if elsewhere else app).cancel(turn_id, user="ada")
    assert (turn.status, codes(turn), bank.paid) == ("cancelled", ["cancelled", "cancelled"], [])
    assert (await app.poll(turn_id, user="ada")).status == "cancelled"


async def cancelling(site, turn_id):
    """A cancel from another process, once its request is in the store."""
    task, store = (
        asyncio.create_task((await site.process()).cancel(turn_id, user="ada")),
        SQLStore(site.store),
    )
    site.push_async_callback(store.aclose)

    async def requested():
        return (await store.load_turn(turn_id)).cancel_requested

    await until(requested)
    return task


async def test_cancel_waits_for_a_write_that_has_begun_and_reports_it(site):
    bank = Bank(hold="pay")
    app = await site.app(scripted(PAY, ("pay", {"amount": 6})), bank.tools)
    turn_id = await app.submit("Pay twice", user="ada")
    await bank.gate.reached()
    cancel = await cancelling(site, turn_id)
    bank.gate.open()
    turn = await cancel
    assert (turn.status, codes(turn), bank.paid) == ("cancelled", [None, "cancelled"], [5])
    assert "Already done: `pay`" in turn.reply


async def test_no_write_begins_after_a_cancel_from_another_process(site):
    bank = Bank()
    app = await site.app(scripted(PAY), bank.tools, gate={"check": lambda *call: bank.gate()})
    turn_id = await app.submit("Pay 5", user="ada")
    await bank.gate.reached()
    cancel = await cancelling(site, turn_id)
    bank.gate.open()
    assert ((await cancel).status, bank.paid) == ("cancelled", [])


async def paused(site, bank, llm, **options):
    app = await site.app(llm, bank.tools, gate=CONFIRM)
    turn = await outcome(app, await app.submit("Pay 5", user="ada", **options))
    assert (turn.status, [step.id for step in turn.pending], bank.paid) == ("needs_approval", ["s2"], [])
    return app, turn.correlation_id


async def test_a_paused_turn_is_resumed_once_from_any_process(site):
    bank, llm = Bank(), scripted(READ, PAY)
    app, turn_id = await paused(site, bank, llm)
    other = await site.process(llm, bank.tools, gate=CONFIRM)
    turns = await asyncio.gather(*(p.resume(turn_id, user="ada", approve=["s2"]) for p in [app, other] * 2))
    assert [(turn.status, turn.reply) for turn in turns] == [("completed", "Done.")] * 4
    assert (bank.paid, phases(llm)) == ([5], ["router", "composer"])
    trail = [kind for kind in await kinds(app, turn_id) if kind.startswith("turn_")]
    assert trail == ["turn_started", "turn_paused", "turn_resumed", "turn_finished"]


async def test_resume_streams_only_what_is_new(site):
    bank = Bank()
    app, turn_id = await paused(site, bank, scripted(READ, PAY))
    events = [event async for event in app.resume_stream(turn_id, user="ada", approve=["s2"])]
    assert [event.tool_id for event in events if event.type == "tool_started"] == ["pay"]
    assert "".join(event.delta or "" for event in events) == events[-1].result.reply == "Done."


async def test_a_paused_turn_can_be_declined_or_cancelled(site):
    bank = Bank()
    app, turn_id = await paused(site, bank, scripted(READ, PAY))
    assert codes(await app.resume(turn_id, user="ada")) == [None, "declined"]
    turn_id = (await outcome(app, await app.submit("Pay 5", user="ada"))).correlation_id
    assert (await app.cancel(turn_id, user="ada")).status == "cancelled"
    assert ((await app.resume(turn_id, user="ada", approve=["s2"])).status, bank.paid) == ("cancelled", [])


async def test_a_submitted_yes_approves_in_a_conversation(site):
    bank = Bank()
    app, turn_id = await paused(site, bank, scripted(READ, PAY), conversation_id="c")
    assert await app.submit("Yes", user="ada", conversation_id="c") == turn_id
    assert ((await outcome(app, turn_id)).status, bank.paid) == ("completed", [5])
    messages = await app.conversations.messages("c", user="ada")
    assert [message.content for message in messages if message.role == "user"] == ["Pay 5", "Yes"]


@tool(read_only=True)
def whoami(ctx: ToolContext) -> str:
    """The session."""
    return ctx.deps


async def test_deps_are_made_where_the_turn_runs(site):
    app = await site.app(
        scripted(("whoami", {})), [whoami], deps_factory=lambda user: f"session of {user.id}"
    )
    turn = await outcome(app, await app.submit("Who?", user="ada"))
    assert turn.trace.steps[0].result == "session of ada"


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [(OSError, "degraded", "deps_failed"), (ConfigError, "failed", "config_error")],
)
async def test_a_broken_deps_factory_ends_the_turn_and_says_so(site, error, status, code):
    def factory(user):
        raise error("no vault")

    app = await site.app(scripted(("whoami", {})), [whoami], deps_factory=factory)
    turn = await outcome(app, await app.submit("Who?", user="ada"))
    assert (turn.status, turn.error.code) == (status, code)


async def test_cancel_stops_a_deps_factory_that_hangs(site):
    gate = Gate()
    app = await site.app(scripted(), deps_factory=gate.__call__, lease=3)
    turn_id = await app.submit("Hi", user="ada")
    await gate.reached()
    async with asyncio.timeout(30):  # the turn's own time is longer
        assert (await app.cancel(turn_id, user="ada")).status == "cancelled"


async def test_results_larger_than_a_temporal_payload_come_back_whole(site):
    @tool(read_only=True)
    def report(part: int) -> str:
        """A long report."""
        return f"part {part} " + "-" * 900_000

    app = await site.app(scripted(*(("report", {"part": n}) for n in range(3))), [report], redact=False)
    turn = await outcome(app, await app.submit("Reports", user="ada"))
    assert [len(step.result) for step in turn.trace.steps] == [900_007] * 3


class FailingStore(SQLStore):
    """Refuses so many of the next changes to a turn's record."""

    failures = 0

    async def save_turn(self, record):
        if self.failures:
            self.failures -= 1
            raise OSError("the database is restarting")
        return await super().save_turn(record)


@pytest.mark.parametrize("phase", ["router", "composer"])
async def test_a_turn_outlasts_a_short_outage_of_the_store(site, phase):
    def answer(call):
        store.failures = 4
        return {"router": NEEDS_TOOLS, "composer": "Done."}[phase]

    bank, store = Bank(), FailingStore(site.store)
    app = await site.app(scripted(PAY, **{phase: answer}), bank.tools, store=store)
    turn = await outcome(app, await app.submit("Pay 5", user="ada"))
    assert (turn.status, bank.paid, store.failures) == ("completed", [5], 0)
    assert "turn_recovered" not in await kinds(app, turn.correlation_id)


async def test_submitting_needs_a_key_and_leaves_nothing_without_one(site):
    app = await site.process(scripted(), secret_key=None)
    with pytest.raises(ConfigError, match="secret_key"):
        await app.submit("Hi", user="ada", correlation_id="t")
    with pytest.raises(UnknownTurn):
        await app.poll("t", user="ada")


async def test_sync_code_submits_and_watches(site):
    app = await site.app(scripted())
    events = await asyncio.to_thread(lambda: list(app.sync.watch(app.sync.submit("Hi", user=1), user=1)))
    assert events[-1].result.reply == "Done."
