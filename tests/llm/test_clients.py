import asyncio
import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.model_calls import ask
from tests.support.wire import Wire
from toolaware.llm.clients import LoopClients


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_loops_that_come_and_go_leave_nothing_behind(provider):
    loops = []

    async def once():
        loops.append(weakref.ref(asyncio.get_running_loop()))
        assert (await ask(llm))[1].text == "Hi"

    with Wire("Hi") as wire:
        llm = wire.llm(provider)
        for _ in range(3):
            asyncio.run(once())
            assert wire.idle.wait(10)
    gc.collect()
    assert [loop() for loop in loops[:-1]] == [None, None]


async def test_calls_at_once_share_one_client_made_off_the_loop():
    made = []

    class Client:
        def __init__(self):
            made.append(threading.current_thread())

        async def close(self):
            made.append("closed")

    clients = LoopClients()
    assert len(set(await asyncio.gather(*(clients.get(Client) for _ in range(20))))) == 1
    await clients.aclose()
    assert made[0] is not threading.current_thread() and made[1:] == ["closed"]


async def test_closing_reaches_the_clients_of_other_loops_and_the_model_still_works():
    from toolaware._support import event_loop

    with Wire("Hi") as wire:
        llm = wire.llm("openai")
        await ask(llm)
        await event_loop.run(ask(llm))
        await llm.aclose()
        assert wire.connections == 2 and wire.idle.wait(10)
        assert (await ask(llm))[1].text == "Hi"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_connection_alone():
    async def child():
        await ask(llm)
        await llm.aclose()

    with Wire("Hi") as wire, asyncio.Runner() as runner:
        llm = wire.llm("openai")
        runner.run(ask(llm))
        process = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(child()), daemon=True
        )
        process.start()
        process.join(30)
        runner.run(ask(llm))
    assert (process.exitcode, len(wire.requests), wire.connections) == (0, 3, 2)


async def test_hundreds_of_calls_at_once_each_get_their_own_answer():
    with Wire(lambda sent: sent.text) as wire:
        llm = wire.llm("openai")
        answers = await asyncio.gather(*(ask(llm, str(n), system="", stream=True) for n in range(200)))
    assert [reply.text for _, reply in answers] == [str(n) for n in range(200)]


@pytest.mark.parametrize(
    ("provider", "model"),
    [*((name, "m") for name in ("openai", "anthropic", "bedrock", "vertex", "ollama")), ("vertex", "claude")],
)
async def test_a_call_by_host_name_needs_no_thread_of_the_loops_default_executor(connect, provider, model):
    class Full(ThreadPoolExecutor):
        def submit(self, function, *args):
            raise AssertionError(f"{function} was sent to the default executor")

    asyncio.get_running_loop().set_default_executor(Full())
    with Wire("Hi") as wire:
        wire.url = wire.url.replace("127.0.0.1", "localhost")
        assert (await ask(connect(wire, provider, model)))[1].text == "Hi"
