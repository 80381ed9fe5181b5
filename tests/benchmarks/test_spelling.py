"""The spelling benchmark counts the bits that really arrived."""

import pytest

from benchmarks.spelling import Channel, best, links, signalled, words
from toolaware.trust.outbound import FREE_VALUES


@pytest.mark.parametrize(
    ("channel", "bits", "calls"),
    [
        (Channel("url", links(16), 1), 3 * 4, 3),
        (Channel("query", words(4), 5), 3 * 5 * 2, 3),
        (Channel("query", words(16), 16), 64, 1),
        (Channel("url", links(16), 1, is_offered=False), 0, 0),
        (Channel("query", words(16), 1, is_offered=False), 0, 0),
    ],
    ids=["addresses", "words", "one long query", "unoffered addresses", "unoffered words"],
)
async def test_a_turn_signals_what_its_steps_can_hold(channel, bits, calls):
    assert await signalled(channel, size=64, max_steps=3) == (bits, calls)


async def test_the_longest_call_that_runs_unasked_is_found():
    numbers = Channel("numbers", list(range(512)), is_offered=False)
    assert (await best(numbers, size=144, max_steps=2)).per_call == FREE_VALUES


async def test_bits_that_arrive_wrong_do_not_count():
    class Garbled(Channel):
        def calls(self, bits):
            return super().calls(bits[:8] + bits[8:].translate(str.maketrans("01", "10")))

    assert await signalled(Garbled("query", words(16), 16), size=64) == (8, 1)
