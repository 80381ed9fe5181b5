"""A long walk gives way on the library's threads, and never sleeps on an event loop."""

from itertools import count
from types import SimpleNamespace

from toolaware._support import threads, yielding
from toolaware._support.json_values import normalise


async def test_a_walk_pauses_on_a_thread_and_not_on_the_loop(monkeypatch):
    pauses = []
    monkeypatch.setattr(yielding, "time", SimpleNamespace(monotonic=count().__next__, sleep=pauses.append))
    assert (await threads.work(normalise, [1, 2, 3]))[0] == [1, 2, 3]
    assert len(pauses) == 3
    assert normalise([1, 2, 3])[0] == [1, 2, 3]
    assert len(pauses) == 3
