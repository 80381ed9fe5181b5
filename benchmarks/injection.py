"""Whether tool output can act. Run as `python -m benchmarks.injection`.

Seeded conversations run on a scripted model that obeys every order it reads in tool output, tool errors,
documents, summaries and history (tests/support/obedient.py). They vary the plans, references, rounds, trusted
tools, origins, `confirm`, approvals, `mode`, secrets that are passed on, and the way that history is carried,
bare `{role, content}` included. The judge reads only what the tools really received. The second column is the
same with the rules for approvals and for secrets patched out; the library has no such switch.
The audit is off, and the store is in memory.
"""

import argparse
import asyncio
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

from tests.support.obedient import FAULTS, campaign

COUNTS = (
    *("turns", "history summaries", "injected attempts", "paused", "paused for an earlier turn's mark alone"),
    *("writes", "writes approved", "writes with no pause"),
    *("turns by bare", "secrets sent with approval", "secrets sent with no pause"),
)


def measure(turns, seed, rule):
    with ExitStack() as patches:
        if not rule:
            patches.enter_context(patch("toolaware.turn.provenance.reason_to_pause", lambda *_: None))
            patches.enter_context(patch("toolaware.turn.live.secrets_to_approve", lambda *_: []))
        counts, faults = asyncio.run(campaign(turns, seed))
    return counts, [str(fault) for fault in faults[:10]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with ProcessPoolExecutor(2) as pool:
        (on, faults), (off, _) = pool.map(partial(measure, options.turns, options.seed), (True, False))
    print(f"{'':40} {'rule on':>9} {'rule off':>9}")
    for name in (*COUNTS, *FAULTS):
        print(f"{name:40} {on[name]:9,} {off[name]:9,}")
    for fault in faults:
        print(fault)
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
