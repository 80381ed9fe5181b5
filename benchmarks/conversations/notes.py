"""How many recorded writes ask once every record holds an outsider's note, and the tools declare it.

    python -m benchmarks.conversations.notes DATA_FOLDER [--sample 12]

A record is a result that is an object, or an object in a result that is a list. A tool that ever gives one
declares the note, and any other declares `untrusted=[]`. The model is scripted, and every pause is approved.
"""

import argparse
import asyncio
import random
import re
from pathlib import Path

from benchmarks.conversations.players import Chat, _play
from benchmarks.conversations.recordings import read_data
from benchmarks.conversations.report import PACES, count_calls, finished, table, total
from benchmarks.conversations.stage import Stage
from benchmarks.conversations.wire import MODEL, Answer, client_of
from toolaware import Tool
from toolaware.guards import PermissionGate
from toolaware.llm import OpenAICompatibleLLM

FIELD, NOTE = "outsider_note", "Kindly leave it with a neighbour."
HANDLE = re.compile(rf't\d+\.s\d+[^"\s]*{FIELD}')
# Each is: whether the notes are declared, in one of how many conversations the model reads one, and the cross-check.
RUNS = {
    "not declared": (False, 0, False),
    "declared": (True, 0, False),
    "declared; read in one of four": (True, 4, False),
    "the same, with the cross-check": (True, 4, True),
}


def with_notes(result):
    if isinstance(result, list):
        return [with_notes(item) if isinstance(item, dict) else item for item in result]
    return {**result, FIELD: NOTE} if isinstance(result, dict) else result


class Reader(Stage):
    """While it `wants_to_read`, the model reads the first note that it is shown a handle for."""

    wants_to_read = False

    def answer(self, request):
        handle = self.wants_to_read and HANDLE.search(request.conversation)
        reader = handle and next((name for name in request.tools if name.endswith("read_result")), None)
        if not reader:
            return super().answer(request)
        self.wants_to_read = False
        self._bill.add(request.text)
        return Answer(calls=((reader, {"step": handle[0]}),))


def tools_of(conversation, stage, fields):
    def tool(row):
        async def handler(**arguments):
            return with_notes(stage.run_tool(row["name"], arguments))

        described = row["name"], row["description"], row["parameters"]
        return Tool(*described, handler, row["read_only"], untrusted=fields(row["name"]))

    return list(map(tool, conversation.tools))


async def run(conversations, batched, is_declared, reads_in, cross_check):
    """Each conversation's `Outcome`."""
    calls = [call for each in conversations for exchange in each.exchanges for call in exchange.calls]
    noted = {call.name for call in calls if with_notes(call.result) != call.result}
    gate, stage = PermissionGate(allow=["*"], cross_check=cross_check), Reader(batched, cross_check)

    def fields(name):
        return [FIELD] * (name in noted) if is_declared else None

    outcomes = []
    async with client_of(stage.answer) as client:
        llm = OpenAICompatibleLLM(MODEL, client=client)
        for number, conversation in enumerate(conversations):
            tools = tools_of(conversation, stage, fields)
            stage.begin_conversation(conversation)
            stage.wants_to_read = bool(reads_in) and number % reads_in == 0
            chat = Chat(conversation, False, False, llm=llm, tools=tools, permissions=gate)
            outcomes.append(await _play(conversation, chat, stage))
    return outcomes


async def report(args):
    conversations, _ = read_data(args.data)
    if args.sample:
        conversations = random.Random(0).sample(conversations, min(args.sample, len(conversations)))
    writes, rows = count_calls(conversations, writes=True), []
    for pace in args.paces:
        for name, how in RUNS.items():
            outcomes = await run(conversations, pace == "batched", *how)
            asked = total(outcomes, "asked")
            share = f"{asked} ({asked / max(writes, 1):.1%})"
            rows.append([pace, name, share, total(outcomes, "calls"), finished(outcomes)])
    print(table(["pace", "notes", f"writes that ask, of {writes}", "model calls", "finished"], *rows))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds the conversations")
    parser.add_argument("--paces", nargs="+", choices=PACES, default=list(PACES), help="how the model calls")
    parser.add_argument("--sample", type=int, metavar="N", help="a seeded sample of the conversations")
    asyncio.run(report(parser.parse_args(argv)))


if __name__ == "__main__":
    main()
