"""What only Temporal's engine does. tests/engines holds what it shares with the in-process one."""

import asyncio
import base64
import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from opentelemetry import baggage, context
from temporalio import workflow
from temporalio.client import WorkflowFailureError, WorkflowHistory
from temporalio.worker import Replayer

from tests.integrations.test_otel import Traces
from tests.support.refunds import SAM, refund, shop
from tests.support.temporal import Gate, Site, Temporal, outcome, until, working
from tests.support.turns import KEY, codes, phases, pipeline, scripted
from toolaware import ConfigError, EngineUnavailable, ToolContext, UnknownTurn, User, tool
from toolaware.guards import RateLimiter
from toolaware.integrations.otel import OpenTelemetryTracer
from toolaware.integrations.temporal import TemporalEngine, TurnWorkflow, run_worker

ROOT = Path(__file__).parents[2]
# Recorded from a real server. When the workflow changes, add its histories and keep the old ones.
HISTORIES = json.loads(Path(__file__).with_name("test_temporal_histories.json").read_text())
heavy = pytest.mark.heavy


@pytest.fixture(scope="module")
def temporal():
    with Temporal() as server:
        yield server


@pytest.fixture
async def site(temporal, postgres):
    async with Site(postgres.new_database(), temporal) as site:
        yield site


@workflow.defn(name="toolaware.turn", sandboxed=False)
class Changed:
    @workflow.run
    async def run(self, order: dict) -> None:
        await workflow.sleep(1)


@pytest.mark.parametrize("name", HISTORIES)
async def test_a_recorded_history_replays_and_would_not_after_a_breaking_change(name):
    history = WorkflowHistory.from_json(name, HISTORIES[name])
    await Replayer(workflows=[TurnWorkflow], build_id="test").replay_workflow(history)
    with pytest.raises(workflow.NondeterminismError):
        await Replayer(workflows=[Changed], build_id="test").replay_workflow(history)


@pytest.mark.parametrize(
    "options",
    [{"address": a} for a in ("", "no-port", "http://h:1", None)]
    + [{"task_queue": ""}, {"timeout": 0}, {"patience": float("nan")}],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ConfigError):
        TemporalEngine(**{"address": "h:1", **options})


async def test_it_needs_a_shared_store_and_a_worker_needs_the_engine():
    with pytest.raises(ConfigError, match="store="):
        pipeline(scripted(), engine=TemporalEngine("h:1"))
    with pytest.raises(ConfigError, match="engine=TemporalEngine"):
        await run_worker(pipeline(scripted()))


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
async def test_without_temporal_submit_says_so_and_leaves_nothing(listens, tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        if listens:
            reserved.listen()
        engine = TemporalEngine(address := f"127.0.0.1:{reserved.getsockname()[1]}", timeout=0.3)
        async with pipeline(
            scripted(), engine=engine, store=f"sqlite:///{tmp_path}/t.db", secret_key=KEY
        ) as app:
            with pytest.raises(EngineUnavailable, match=address):
                await app.submit("Hi", user="ada", correlation_id="t")
            with pytest.raises(UnknownTurn):
                await app.poll("t", user="ada")
            assert await app.audit("t") == []
            assert (await app.run("Hi", user="ada", correlation_id="t")).status == "completed"


def mail():
    sent = []

    @tool
    def send() -> None:
        """Send."""
        sent.append(1)

    return {"llm": scripted(("send", {})), "tools": [send], "gate": {"confirm": ["send"]}}, sent


@heavy
async def test_a_workers_spans_are_children_of_the_request_that_submitted_or_resumed(site):
    (parts, sent), traces = mail(), Traces()
    app = await site.app(**parts, tracer=OpenTelemetryTracer(traces.provider))
    token = context.attach(baggage.set_baggage("customer", "walrus"))
    with traces.host("submit"):
        turn_id = await app.submit("Send", user="ada")
    context.detach(token)
    await outcome(app, turn_id)
    with traces.host("resume"):
        await app.resume(turn_id, user="ada", approve=["s1"])
    for stretch in (0, 1):
        await (handle := await site.server.workflow(app.engine, turn_id, stretch)).result()
        history = await handle.fetch_history()
        assert not any(b"walrus" in event.SerializeToString() for event in history.events)
        await Replayer(workflows=[TurnWorkflow], build_id="test").replay_workflow(history)
    assert sent == [1]
    assert traces.paths() >= {
        "submit > invoke_agent > phase router > chat scripted",
        "resume > invoke_agent > phase runner > execute_tool send",
    }
    await (await site.server.workflow(app.engine, await app.submit("Send", user="ada"))).result()
    assert "invoke_agent > phase router" in traces.paths()


@heavy
async def test_a_paused_turn_holds_no_workflow_and_stays_paused_while_temporal_is_away(site):
    parts, sent = mail()
    app = await site.app(**parts, engine={"timeout": 2})
    turn_id = (await outcome(app, await app.submit("Send", user="ada"))).correlation_id
    await (await site.server.workflow(app.engine, turn_id)).result()
    # A stopped server still receives the request, and starts the workflow after the caller has given up.
    site.server.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(EngineUnavailable):
            await app.resume(turn_id, user="ada", approve=["s1"])
        with pytest.raises(EngineUnavailable):
            await app.submit("Send", user="ada", correlation_id="late")
    finally:
        site.server.process.send_signal(signal.SIGCONT)
    await outcome(app, await app.submit("Send", user="bob"), "bob")  # Ada's would replace her request
    turn = await app.poll(turn_id, user="ada")
    assert (turn.status, len(turn.pending), sent, await app.audit("late")) == ("needs_approval", 1, [], [])
    assert ((await app.resume(turn_id, user="ada", approve=["s1"])).status, sent) == ("completed", [1])
    assert [event.kind for event in await app.audit(turn_id)].count("turn_resumed") == 1


@heavy
async def test_an_edit_a_remembered_tool_and_a_typed_yes_reach_the_worker(site):
    sent, ada = [], User("ada", locale="de")

    @tool(read_only=True)
    def read() -> str:
        return "eve"

    @tool(title="Senden", preview=lambda args, ctx: f"An {args['to']}")
    def send(to: str) -> None:
        sent.append(to)

    app = await site.app(scripted(("read", {}), ("send", {"to": "{{s1}}"})), tools=[read, send])

    async def ask(message, conversation):
        return await outcome(app, await app.submit(message, user=ada, conversation_id=conversation))

    turn = await ask("Send", "c")
    assert (turn.pending[0].title, turn.pending[0].preview) == ("Senden", "An eve")
    assert "Zustimmung" in turn.reply
    assert [each.pending for each in await app.approvals(ada)] == [turn.pending]
    answer = {"user": ada, "approve": ["s2"], "remember": ["s2"]}
    refused = await app.resume(turn.correlation_id, edit={"s2": {"to": []}}, **answer)
    assert (refused.status, refused.error.code, sent) == ("needs_approval", "invalid_edit", [])
    await app.resume(turn.correlation_id, edit={"s2": {"to": "bob"}}, **answer)
    assert ((await ask("Again", "c")).status, sent) == ("completed", ["bob", "eve"])
    assert (await ask("Send", "other")).status == "needs_approval"
    assert ((await ask("Ja, bitte", "other")).status, sent) == ("completed", ["bob", "eve", "eve"])
    assert await app.approvals(ada) == []


@heavy
async def test_an_unknown_namespace_is_named(site):
    app = await site.process(scripted(), engine={"namespace": "missing"})
    with pytest.raises(EngineUnavailable, match="missing"):
        await app.submit("Hi", user="ada")


@heavy
async def test_a_worker_that_shuts_down_finishes_its_write_and_hands_its_turns_back(site):
    reading, writing = Gate(), Gate()

    @tool(read_only=True)
    async def read() -> bool:
        """Read."""
        return await reading()

    @tool
    async def write() -> bool:
        """Write."""
        return await writing()

    def selector(call):
        return {"plan_steps": [{"tool_id": "read" if "<read>" in call.text else "write", "args": {}}]}

    # With so long a lease, only a turn that was handed back can go on within the test.
    parts = {"llm": scripted(selector=selector), "tools": [read, write], "lease": 600}
    app = await site.process(**parts, engine={"heartbeat_timeout": 600})
    async with working(await site.process(**parts)) as worker:
        ids = [await app.submit(message, user="ada") for message in ("<read>", "<write>")]
        await asyncio.gather(reading.reached(), writing.reached())
        worker.cancel()

        async def read_was_stopped():
            return any(e.kind == "phase_finished" and e.phase == "runner" for e in await app.audit(ids[0]))

        await until(read_was_stopped)
        writing.open()
        await asyncio.wait([worker])
    assert [(await app.poll(each, user="ada")).status for each in ids] == ["pending"] * 2
    reading.open()
    await site.app(**parts)
    assert [(await outcome(app, each)).status for each in ids] == ["completed"] * 2
    assert (reading.arrivals, writing.arrivals, phases(parts["llm"]).count("router")) == (2, 1, 2)


@heavy
async def test_the_history_holds_ids_alone_even_when_an_attempt_fails(site):
    @tool(read_only=True)
    def look(query: str, ctx: ToolContext) -> str:
        """Look."""
        return f"private result for {ctx.deps}"

    parts = {
        "llm": scripted(("look", {"query": "private argument"}), composer="private reply"),
        "tools": [look],
    }
    app, worker = (
        await site.process(**parts),
        await site.process(**parts, deps_factory=lambda u: "private deps"),
    )
    advance, faults = worker.advance, [OSError("private exception")]

    async def fail_once(correlation_id):
        if faults:
            raise faults.pop()
        await advance(correlation_id)

    worker.advance = fail_once
    await site.enter_async_context(working(worker))
    await app.submit(
        "private message", user="private user", metadata={"a": "private"}, correlation_id="the-id"
    )
    assert (await outcome(app, "the-id", "private user")).reply == "private reply"
    await (handle := await site.server.workflow(app.engine, "the-id")).result()
    history = await handle.fetch_history()
    raw = b"".join(event.SerializeToString() for event in history.events)
    assert b"the-id" in raw and b"OSError" in raw and len(raw) < 5_000
    assert not re.search(rb"private|\.py\b|" + KEY.encode(), raw)
    payloads = {base64.b64decode(data) for data in re.findall(r'"data": "(.*?)"', history.to_json())}
    assert payloads == {
        b'"the-id"',
        b"{}",
        b'{"correlation_id":"the-id","heartbeat_timeout":15.0,"patience":3600.0,"trace":{}}',
    }


@heavy
async def test_workers_with_the_wrong_key_end_in_a_failure_that_says_why(site):
    await site.app(scripted(), secret_key=KEY[::-1])
    app = await site.process(scripted(), lease=0.5, engine={"patience": 5})  # for a worker on a busy machine
    turn = await outcome(app, await app.submit("Hi", user="ada"))
    assert (turn.status, turn.error.code) == ("failed", "no_worker")
    handle = await site.server.workflow(app.engine, turn.correlation_id)
    await handle.result()  # the retries have ended with it
    assert "ConfigError" in (await handle.fetch_history()).to_json()


@heavy
async def test_a_workflow_that_is_lost_is_started_again(site):
    app = await site.process(scripted(), lease=0.5)
    turn_id = await app.submit("Hi", user="ada")
    await (handle := await site.server.workflow(app.engine, turn_id)).terminate()
    with pytest.raises(WorkflowFailureError):
        await handle.result()
    await site.app(scripted())
    assert [event async for event in app.watch(turn_id, user="ada")][-1].result.reply == "Done."


@heavy
async def test_a_turn_outlives_an_outage_of_postgres_that_is_longer_than_its_lease(site, postgres, caplog):
    gate = Gate()
    parts, sent = mail()
    llm = scripted(("send", {}), composer=lambda call: gate("Done."))
    app = await site.app(llm, parts["tools"], lease=0.5)
    turn_id = await app.submit("Hi", user="ada")
    await gate.reached()
    await asyncio.to_thread(postgres.stop)
    try:
        gate.open()
        await until(lambda: caplog.text.count("background_turn_failed") >= 2)
    finally:
        await asyncio.to_thread(postgres.start)
    assert ((await outcome(app, turn_id)).reply, phases(llm).count("router"), sent) == ("Done.", 1, [1])


@heavy
async def test_a_limit_in_redis_holds_across_workers(site, redis):
    @tool(read_only=True)
    def search() -> str:
        """Search."""
        return "found"

    gate, models = Gate(), []
    for _ in range(2):
        models.append(scripted(selector=lambda call: gate({"plan_steps": [{"tool_id": "search"}]})))
        limiter = RateLimiter(tools={"search": "3/hour"}, storage=redis.url)
        worker = await site.process(models[-1], [search], rate_limiter=limiter)
        await site.enter_async_context(working(worker, max_turns=3))
    ids = [await worker.submit("Search", user=site.task_queue) for _ in range(6)]
    await gate.reached(6)
    gate.open()
    turns = [await outcome(worker, each, site.task_queue) for each in ids]
    assert [phases(llm).count("router") for llm in models] == [3, 3]
    assert [codes(turn) for turn in turns].count(["rate_limited"]) == 3


FORKING = """
import asyncio, os, sys
from toolaware import ConfigError
from toolaware.integrations.temporal import TemporalEngine

engine = TemporalEngine(sys.argv[1], task_queue="forks", timeout=30)
for name in ("early", "late"):
    if os.fork() == 0:
        try:
            asyncio.run(engine.start(name, 0, None))
            print(name, "started", flush=True)
        except ConfigError as error:
            print(name, "Fork before" in str(error), flush=True)
        os._exit(0)
    os.wait()
    asyncio.run(engine.start("parent", 0, None))
"""


@heavy
def test_a_child_can_submit_if_it_was_forked_before_the_first_connection_and_is_told_if_not(temporal):
    command = [sys.executable, "-W", "ignore", "-c", FORKING, temporal.address]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stdout + ran.stderr) == (0, "early started\nlate True\n")


@heavy
def test_the_chaos_benchmark_passes_at_a_small_size():
    sizes = ["--turns=30", "--kills=2", "--calm-turns=0", "--lease=4"]
    command = [sys.executable, "-m", "benchmarks.temporal_chaos", *sizes]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    report = json.loads(ran.stdout)["chaos"]
    assert report["completed"] + report["outcome_unknown"] == 30 and report["recovered"] > 0


@heavy
async def test_a_supervisor_approves_a_submitted_turn_after_its_worker_has_gone(site):
    done = []
    web = await site.process(**shop(done))
    async with working(await site.process(**shop(done, refund(5), refund(2000), "No.", refund(500)))):
        assert codes(await outcome(web, await web.submit("Refund", user="ada"))) == [None, "denied"]
        turn = await outcome(web, await web.submit("Refund", user="ada", conversation_id="c"))
    name = turn.correlation_id
    assert (codes(turn), turn.pending[0].by) == (["awaiting_approval"], "supervisor")
    other = await site.app(**shop(done, "Your private refund is done."))
    assert [each.requested_by for each in await other.approvals(SAM)] == ["ada"]
    with pytest.raises(UnknownTurn):
        await other.resume(name, user=User("bob", ["clerk"]), approve=["s1"])
    async with asyncio.timeout(60):
        heard = [event.public() async for event in other.resume_stream(name, user=SAM, approve=["s1"])]
        await (await site.server.workflow(web.engine, name, 1)).result()
        watched = [event async for event in web.watch(name, user="ada")]
    assert ([step["step_id"] for step in heard[-1]["result"]["tool_results"]], done[1:]) == (
        ["s1"],
        [(500, "ada")],
    )
    assert ("private" in str(heard), watched[-1].result.reply) == (False, "Your private refund is done.")
    with pytest.raises(UnknownTurn):
        await anext(web.watch(name, user=SAM))
