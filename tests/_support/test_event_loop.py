import asyncio
from collections import Counter

from tests.support.turns import pipeline, scripted
from toolaware._support import event_loop


async def test_a_burst_of_turns_starts_a_few_at_a_time():
    loop, passes, started = asyncio.get_running_loop(), [0], Counter()

    def count():
        passes[0] += 1
        if not burst.done():
            loop.call_soon(count)

    async def note(message, ctx):
        started[passes[0]] += 1

    chat = pipeline(scripted(), [], screens=[note])
    burst = asyncio.gather(*(chat.run("Hi", user=f"user-{n}") for n in range(40)))
    count()
    assert {turn.status for turn in await burst} == {"completed"}
    assert max(started.values()) <= event_loop.PACED_PER_PASS


async def test_work_that_has_begun_goes_ahead_of_a_queue_of_new_work():
    order = []

    async def work(name, new):
        await event_loop.pace(new_work=new)
        order.append(name)

    await asyncio.gather(*(work("new", True) for _ in range(40)), work("begun", False))
    assert order.index("begun") <= event_loop.PACED_PER_PASS + 1


async def test_cancelling_those_who_wait_holds_up_nobody():
    waiting = [asyncio.create_task(event_loop.pace(new_work=True)) for _ in range(40)]
    await asyncio.sleep(0)
    for task in waiting[:-1]:
        task.cancel()
    await asyncio.wait(waiting)
    assert waiting[-1].result() is None
    assert waiting[-2].cancelled()
