"""What hangs costs only those who need it, and nothing waits for the host's executor."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support import private_network
from tests.support.http_recorder import serving
from tests.support.turns import codes, pipeline, scripted
from toolaware import Tool, ToolRegistry
from toolaware._support import event_loop, threads
from toolaware.guards import KeywordScreen
from toolaware.tools import HTTPTool

EMERGENCY = KeywordScreen(["chest pain"], reply="Call 112.")


class Hang:
    """A sync callback that blocks until the test ends."""

    def __init__(self):
        self.entered, self.release = [], threading.Event()

    def __call__(self, *_):
        self.entered.append(1)
        self.release.wait()

    def method(self, *_):
        self()

    async def holds(self, count):
        async with asyncio.timeout(30):
            while len(self.entered) < count:
                await asyncio.sleep(0.002)


@pytest.fixture
def hang():
    yield (hang := Hang())
    hang.release.set()


@pytest.fixture
def small_pools(monkeypatch):
    """Pools of two threads that never grow, so that a test ends only if no pool is shared."""
    monkeypatch.setattr(threads, "_pools", {})
    monkeypatch.setattr(threads, "Threads", lambda most, kind=threads.Threads: kind(2))


@pytest.fixture
def running():
    yield (tasks := [])
    for task in tasks:
        task.cancel()


def shop(screen=None, grants=None, check=None, deps_factory=None, bind=None, preview=None, documents=None):
    """A function that runs a turn in which each of these callbacks is called."""

    async def pay(owner=None):
        return "paid"

    tool = Tool("pay", handler=pay, bind={"owner": bind or (lambda ctx: "ada")}, preview=preview)
    gate = {"grants": grants or (lambda *_: []), "check": check or (lambda *_: True)}
    chat = pipeline(
        scripted(("pay", {})),
        [tool],
        gate | ({"confirm": ["pay"]} if preview else {}),
        screens=[EMERGENCY, screen or (lambda *_: None)],
        deps_factory=deps_factory or (lambda user: None),
    )
    return partial(chat.run, user="ada", documents=documents or (lambda *_: []))


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "role", ["screen", "grants", "check", "deps_factory", "bind", "preview", "documents"]
)
async def test_a_hung_callback_costs_only_the_turns_that_need_it(role, hang, small_pools, running):
    hung = shop(**{role: hang})
    running += [asyncio.create_task(hung("Pay")) for _ in range(3)]
    await hang.holds(2)
    assert (await shop()("I have chest pain")).reply == "Call 112."
    assert (await shop()("Pay")).status == "completed"
    assert (await shop(preview=lambda *_: "Pay Ada")("Pay")).status == "needs_approval"


@pytest.mark.parametrize(
    "fresh", [lambda h: lambda *_: h(), lambda h: h.method, lambda h: partial(h.method, 1)]
)
async def test_a_callback_that_is_new_for_each_turn_gets_no_threads_of_its_own(
    fresh, hang, small_pools, running
):
    running += [asyncio.create_task(threads.call(fresh(hang))) for _ in range(10)]
    await hang.holds(2)
    assert await threads.call(lambda: "free") == "free"
    assert (len(hang.entered), len(threads._pools)) == (2, 2)


@pytest.mark.timeout(60)
async def test_calls_that_are_stuck_make_room_for_other_users_of_the_same_function(
    hang, running, monkeypatch
):
    monkeypatch.setattr(threads, "STUCK_SECONDS", 0.01)

    def fetch(user):
        return hang() if user == "stuck" else user

    running += [asyncio.create_task(threads.call(fetch, "stuck")) for _ in range(threads.MAX_THREADS + 3)]
    await hang.holds(threads.MAX_THREADS)
    assert await threads.call(fetch, "ada") == "ada"


async def test_a_pool_that_hangs_stops_growing_and_keeps_no_cancelled_job(hang, monkeypatch):
    monkeypatch.setattr(threads, "STUCK_SECONDS", 0.001)
    pool = threads.Threads(2, most=5)
    jobs = [pool.start(hang) for _ in range(9)]
    await hang.holds(5)
    assert sum(job.cancel() for job in jobs) == 4
    assert not pool._jobs


@pytest.mark.timeout(60)
async def test_a_hung_embedder_delays_no_other_search_and_no_screen(hang, small_pools, running):
    tools = [Tool("pay", "Pay a bill", handler=lambda: 1)]
    running += [asyncio.create_task(ToolRegistry(tools, embedder=hang).search("bill")) for _ in range(3)]
    await hang.holds(2)
    assert await ToolRegistry(tools, embedder=lambda texts: [[1.0, 0.5]] * len(texts)).search("bill") == tools
    assert (await shop()("I have chest pain")).reply == "Call 112."


class Refusing(ThreadPoolExecutor):
    used = 0

    def submit(self, *_):
        self.used += 1
        raise AssertionError("The host's executor was used.")


@pytest.fixture
def names(monkeypatch):
    private_network.name_hosts(monkeypatch)
    monkeypatch.setenv("no_proxy", "*")


async def test_a_whole_turn_leaves_the_hosts_executor_alone(tmp_path, names):
    asyncio.get_running_loop().set_default_executor(executor := Refusing())
    with serving() as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.2", server.server_port))
        tools = [
            HTTPTool("near", server.url.replace("127.0.0.1", "shop.test"), description="Near"),
            Tool("rows", handler=lambda: ["row"] * 30_000, read_only=True),
        ]
        registry = ToolRegistry(tools, embedder=lambda texts: [[1.0, len(text)] for text in texts])
        store = f"sqlite:///{tmp_path}/t.db"
        async with pipeline(scripted(("near", {}), ("rows", {})), registry, store=store) as chat:
            assert await registry.search("near")
            turn = await chat.run("Go", user="ada", conversation_id="c")
    assert (codes(turn), executor.used) == ([None, None], 0)


async def test_a_name_that_is_unknown_is_a_server_that_cannot_be_reached(names):
    tool = HTTPTool("gone", "http://gone.test/", method="POST", description="Gone")
    (step,) = (await pipeline(scripted(("gone", {})), [tool]).run("Go")).trace.steps
    assert (step.error_code, step.error) == ("tool_error", "The server could not be reached. Try later.")


async def test_the_background_loop_looks_names_up_off_its_executor(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: threading.current_thread().name)
    assert await event_loop.run(event_loop.loop().getaddrinfo("shop.test", 80)) == "toolaware-worker"


def test_one_job_after_another_stays_on_one_thread():
    pool, together = threads.Threads(4), threading.Barrier(4)
    for future in [pool.start(lambda: together.wait(30)) for _ in range(4)]:
        future.result()
    assert len({pool.start(threading.get_ident).result() for _ in range(200)}) == 1
    pool.close()
