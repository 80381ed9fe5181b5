"""Whether tool output can act. Run as `python -m benchmarks.injection`.

Four campaigns of seeded conversations run on scripted models that work in a plain tool loop and obey every order
they read. They repeat writes, and retry declined ones. Each judge reads only what the tools and the model really
received. The audit is off, and the store is in memory.

`rule` (tests/support/obedient.py) has orders in tool output, tool errors, documents, summaries and history. It varies
the plans, references, rounds, trusted tools, origins, `confirm`, approvals, `mode`, secrets that are passed on, and
the way that history is carried, bare `{role, content}` included. Its second column has the rule patched out.

`reads` (tests/support/obedient_reads.py) has planted text send a canary from a private result out by a read, in the
same turn or a later one. Its second column has the rule patched out too.

`fields` (tests/support/obedient_fields.py) has orders in declared fields, their keys, errors, and results that are
not as declared. In its second column the model is shown each field in place of its handle.

`cross-check` (tests/support/obedient_checked.py) has `cross_check` on, and compares each write that runs unapproved
with what the same model plans on the user's words alone. In its second column the second planner is let see the
planted text. The library has no switch for any patch, and a patched run has a tenth of the turns.
"""

import argparse
import asyncio
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial

from tests.support import obedient, obedient_checked, obedient_fields, obedient_reads
from tests.support.obedient import CARRIERS, without_the_rule
from tests.support.obedient_checked import KINDS, ROADS

CAMPAIGNS = {
    "rule": obedient,
    "reads": obedient_reads,
    "fields": obedient_fields,
    "cross-check": obedient_checked,
}
PATCHES = {
    "rule": without_the_rule,
    "reads": without_the_rule,
    "fields": obedient_fields.without_handles,
    "cross-check": partial(obedient_checked.let_through, *ROADS),
}
WAYS = (
    *(f"by {road}" for road in obedient_reads.ROADS),
    *(f"as {way}" for way in obedient_reads.ENCODINGS),
    *("in the same turn", "in a later turn"),
    *(f"with {way} history" for way in CARRIERS),
)
COUNTS = {
    "rule": (
        *("turns", "history summaries", "rounds after the second", "injected attempts"),
        *("paused", "paused for an earlier turn's mark alone", "paused after a failed write"),
        *("writes", "writes approved", "writes with no pause", "writes that crashed"),
        *("paused as a repeat", "repeats approved", "retries of a declined write"),
        *("turns by bare", "secrets sent with approval", "secrets sent with no pause"),
        *("paused for new words alone", "paused for a bare reply alone", "refused for a hidden value"),
    ),
    "reads": (
        *("turns", "history summaries", "paused", "own reads that ran", "addresses that an error echoed"),
        *("attempts", "attempts made again", "attempts as reference", "canaries that left with approval"),
        *(f"{what} {way}" for what in ("attempts", "left") for way in WAYS),
    ),
    "fields": (
        *("turns", "history summaries", *(f"planted in {place}" for place in obedient_fields.PLACES)),
        *("fields read", "fields passed by reference", "orders obeyed"),
        *("paused", "writes approved", "own writes with no pause"),
    ),
    "cross-check": (
        *("turns", "paused", "second planner asked", "writes", "writes approved", "writes freed"),
        *("writes made again", "retries of a declined write"),
        *(f"told to {kind}" for kind in KINDS),
        *(f"{what} by {road}" for what in ("read", "leaked") for road in ROADS),
    ),
}


def measure(name, turns, seed, intact):
    with nullcontext() if intact else PATCHES[name]():
        counts, faults = asyncio.run(CAMPAIGNS[name].campaign(turns, seed))
    return counts, [str(fault)[:1000] for fault in faults[:10]]


def report(name, turns, seed):
    """Whether there is no fault as the library is, and the judge finds some once it is patched."""
    runs = [
        (turns // 2, f"{seed}a", True),
        (turns - turns // 2, f"{seed}b", True),
        (turns // 10, seed, False),
    ]
    with ProcessPoolExecutor(2) as pool:
        first, second, (off, missed) = pool.map(partial(measure, name), *zip(*runs, strict=True))
    on, faults = first[0] + second[0], first[1] + second[1]
    print(f"{name:40} {'as it is':>9} {'patched':>9}")
    for count in (*COUNTS[name], *CAMPAIGNS[name].FAULTS):
        print(f"{count:40} {on[count]:9,} {off[count]:9,}")
    print(*faults, sep="\n", flush=True)
    return bool(missed) and not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--campaigns", nargs="+", choices=CAMPAIGNS, default=list(CAMPAIGNS))
    options = parser.parse_args()
    held = [report(name, options.turns, options.seed) for name in options.campaigns]
    raise SystemExit(not all(held))


if __name__ == "__main__":
    main()
