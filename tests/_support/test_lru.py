import gc
import random
import tracemalloc

import pytest

from tests.support.turns import pipeline, scripted
from toolaware import Tool
from toolaware._support.lru import LRU, cached, weigh


def test_it_never_holds_more_than_its_bounds_and_keeps_what_was_just_put():
    chance, cache, weights = random.Random(1), LRU(20, 1000), {}
    for _ in range(2000):
        key, weight = chance.randrange(40), chance.choice([1, 30, 400, 1000, 1001])
        cache.put(key, "value", weights.update({key: weight}) or weight)
        assert (cache.get(key) is None) == (weight > 1000)
        kept = [key for key in chance.sample(range(40), 40) if cache.get(key)]
        assert len(kept) <= 20
        assert cache.bytes == sum(map(weights.get, kept)) <= 1000


def test_heavy_entries_make_room_before_light_ones_and_the_least_used_first():
    cache = LRU(10, 1000)
    for key, weight in {"light": 10, "a": 400, "b": 400}.items():
        cache.put(key, key, weight)
    cache.get("a")
    cache.put("c", "c", 400)
    assert list(map(cache.get, ("light", "a", "b", "c"))) == ["light", "a", None, "c"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [[n + 1000, n / 3] for n in range(3000)],
        lambda: {f"key {n}": f"é😀 {n}" * 9 for n in range(2000)},
        lambda: [bytes(200_000)],
    ],
)
def test_a_weight_is_near_the_memory_that_a_value_takes(make):
    tracemalloc.start()
    try:
        value = make()
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert weigh(value) == pytest.approx(taken, rel=0.25)


def test_weighing_ends_on_a_cycle_and_leaves_out_what_is_shared():
    loop = [pytest, weigh, LRU]
    loop.append(loop)
    assert weigh(loop) < 200


def test_a_cached_function_forgets_by_bytes():
    calls = []
    size = cached(100, 10_000)(lambda text: calls.append(text[0]))
    for letter in "aaba":
        size(letter * 6000)
    assert calls == list("aba")


async def test_old_results_are_let_go_by_bytes_and_a_retry_still_does_not_run_again(monkeypatch):
    monkeypatch.setattr("toolaware.service.results.RECENT_BYTES", 300_000)
    calls = []

    def read():
        calls.append(1)
        return ["row " * 250] * 100

    chat = pipeline(scripted(("read", {})), [Tool("read", handler=read, read_only=True)], audit=False)
    kind = type(last := [await chat.run("Go", correlation_id=f"big-{n}") for n in range(6)][-1])
    gc.collect()
    alive = [
        each for each in gc.get_objects() if type(each) is kind and each.correlation_id.startswith("big-")
    ]
    assert len(alive) <= 3
    assert await chat.run("Go", correlation_id="big-5") == last
    assert ((await chat.run("Go", correlation_id="big-0")).status, len(calls)) == ("completed", 6)


async def test_cached_results_are_bounded_for_all_users_together(monkeypatch):
    monkeypatch.setattr("toolaware.turn.caches.MB", 3_000)
    calls = []
    tool = Tool("read", handler=lambda: calls.append(1) or "row " * 10_000, read_only=True, cache_for=60)
    chat = pipeline(scripted(("read", {})), [tool], redact=False)
    for user in "abccba":
        await chat.run("Go", user=user)
    assert len(calls) == 4
