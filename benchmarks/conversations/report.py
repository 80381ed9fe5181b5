"""The runs, as Markdown."""

import argparse
import asyncio
import random
import re
from collections import defaultdict
from itertools import product
from pathlib import Path

from benchmarks import conversations as package
from benchmarks.conversations.players import run_loop, run_pipeline
from benchmarks.conversations.recordings import out_of_reach, read_data, with_crowd
from toolaware import Settings
from toolaware.guards import PermissionGate

RUNS = ("table", "crowded", "approvals", "reads")
MODES = ("fast", "full")
PACES = {"batched": "Calls batched", "single": "One call at a time"}


def table(head, *rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows))


def total(outcomes, figure):
    return sum(getattr(outcome, figure) for outcome in outcomes)


def finished(outcomes):
    return sum(not outcome.misses for outcome in outcomes)


def costs_table(title, columns):
    """`columns` are lists of outcomes by player, the loop's among them."""

    def against_loop(figure):
        totals = [total(outcomes, figure) for outcomes in columns.values()]
        return (f"{each:,.0f} ({each / total(columns['loop'], figure):.3f}×)" for each in totals)

    return table(
        [title, *columns],
        [f"finished, of {len(columns['loop'])}", *map(finished, columns.values())],
        ["model calls", *against_loop("calls")],
        ["billed input", *against_loop("input")],
        ["requests with output outside a result", *(total(each, "strays") for each in columns.values())],
    )


def explain(player, conversations, outcomes, verbose):
    by_reason = defaultdict(dict)
    for conversation, outcome in zip(conversations, outcomes, strict=True):
        for reason, detail in outcome.misses:
            by_reason[reason].setdefault(conversation.id, detail)
    for reason, details in by_reason.items():
        examples = [f"{name} ({detail})" for name, detail in details.items()]
        print(f"- {player}, in {len(details)}: {reason}: {', '.join(examples if verbose else examples[:3])}")


def options(args, mode, pace):
    how = {"batched": pace == "batched", "own_history": args.own_history, "stream": args.stream}
    return {"settings": Settings(mode=mode), **how}


async def report_costs(conversations, registered, args):
    for pace in args.paces:
        columns = {"loop": await run_loop(conversations, registered, batched=pace == "batched")}
        for mode in args.modes:
            columns[mode] = await run_pipeline(conversations, registered, **options(args, mode, pace))
        print(f"\n{costs_table(PACES[pace], columns)}\n", flush=True)
        for player, outcomes in columns.items():
            explain(player, conversations, outcomes, args.verbose)


def count_calls(conversations, *, writes):
    return sum(
        (call.name in conversation.writes) == writes
        for conversation in conversations
        for exchange in conversation.exchanges
        for call in exchange.calls
    )


async def report_reads(conversations, args):
    reads, rows, details = count_calls(conversations, writes=False), [], []
    for mode, pace, tools in product(args.modes, args.paces, ("plain", "open_world")):
        how = options(args, mode, pace)
        outcomes = await run_pipeline(conversations, open_world=tools == "open_world", **how)
        asked = [
            (c.id, step) for c, each in zip(conversations, outcomes, strict=True) for step in each.reads_asked
        ]
        rows.append(
            [mode, pace, tools, f"{len(asked)} ({len(asked) / max(reads, 1):.1%})", finished(outcomes)]
        )
        details += [f"- {mode}, {pace}, {tools}: {name}: {step.tool_id} {step.args}" for name, step in asked]
    print(f"\n{table(['mode', 'pace', 'tools', f'reads that ask, of {reads}', 'finished'], *rows)}")
    if args.verbose:
        print("", *details, sep="\n")


async def report_approvals(conversations, args):
    writes = count_calls(conversations, writes=True)
    rows = []
    for mode, pace, cross_check in product(args.modes, args.paces, ("off", "on")):
        gate = PermissionGate(allow=["*"], cross_check=cross_check == "on")
        outcomes = await run_pipeline(conversations, permissions=gate, **options(args, mode, pace))
        asked = total(outcomes, "asked")
        figures = [f"{asked} ({asked / max(writes, 1):.0%})", total(outcomes, "calls"), finished(outcomes)]
        rows.append([mode, pace, cross_check, *figures])
    head = ["mode", "pace", "cross-check", f"writes that ask, of {writes}", "model calls", "finished"]
    print(f"\n{table(head, *rows)}")


async def report(args):
    conversations, tools = read_data(args.data)
    conversations = [c for c in conversations if re.search(args.only, c.id)]
    if not conversations:
        raise SystemExit(f"No conversation in {args.data} has an id that matches {args.only!r}.")
    if args.sample:
        conversations = random.Random(0).sample(conversations, min(args.sample, len(conversations)))
    settings = Settings()
    beyond = [f"{c.id} ({why})" for c in conversations if (why := out_of_reach(c, settings))]
    print(f"Beyond any pipeline at {settings.max_steps} steps a turn: {len(beyond)}", *beyond, sep="\n- ")
    if "table" in args.runs:
        print("\n## Each conversation's own tools")
        await report_costs(conversations, None, args)
    if "crowded" in args.runs:
        crowd = with_crowd(tools, args.data)
        print(f"\n## {len(crowd):,} tools registered")
        await report_costs(conversations, crowd, args)
    if "approvals" in args.runs:
        print("\n## Approvals")
        await report_approvals(conversations, args)
    if "reads" in args.runs:
        print("\n## Reads that ask")
        await report_reads(conversations, args)


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=package.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder that holds the conversations")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--paces", nargs="+", choices=PACES, default=list(PACES), help="how the model calls")
    parser.add_argument("--sample", type=int, metavar="N", help="a seeded sample of the conversations")
    parser.add_argument("--only", default="", metavar="REGEX", help="the conversations whose id matches")
    parser.add_argument(
        "--own-history", action="store_true", help="pass turn.messages, not a conversation_id"
    )
    parser.add_argument("--stream", action="store_true", help="stream the pipeline's turns")
    parser.add_argument(
        "--verbose",
        action="store_true",
        help="name every conversation that did not finish, and each read that asked",
    )
    asyncio.run(report(parser.parse_args(argv)))
