"""What a conversation's requests cost, with a cache of prefixes."""

import bisect

CACHED_PRICE = 0.1


class Bill:
    """Input is billed by the character, and at a tenth for the longest start shared with an earlier request."""

    def __init__(self):
        self.calls, self.input = 0, 0.0
        self._sent = []  # sorted, so that the longest shared start is a neighbour's

    def add(self, text):
        at = bisect.bisect(self._sent, text)
        cached = max((shared_start(text, sent) for sent in self._sent[max(at - 1, 0) : at + 1]), default=0)
        self._sent.insert(at, text)
        self.calls += 1
        self.input += len(text) - cached * (1 - CACHED_PRICE)


def shared_start(one, other):
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one.startswith(other[low:middle], low) else (low, middle - 1)
    return low
