"""Another process that resumes turns, on a scripted model. Each line in is an order, and each line out a result.

Both tools append to a file, which so shows what ran in any process.
"""

import asyncio
import json
import sys
from datetime import datetime
from pathlib import Path

from tests.support.turns import KEY, Clock, pipeline, scripted
from toolaware import tool

LETTER = {"to": "bo@example.org", "body": ["é\0\u2028\\n {{s1}} [EMAIL_1]", 2**80, 0.1, None, {"": True}]}


def mailer(store, ledger, **keywords):
    """A pipeline whose turn reads a letter, and pauses before it sends it on."""

    def note(*entry):
        with Path(ledger).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    @tool(read_only=True)
    def read() -> dict:
        note("read")
        return LETTER

    @tool
    async def send(letter: dict) -> str:
        note("send", letter)
        if hold:
            print(json.dumps("sending"), flush=True)
            await asyncio.to_thread(sys.stdin.readline)
        return "sent"

    hold = keywords.pop("hold", False)
    llm = scripted(("read", {}), ("send", {"letter": "{{s1}}"}))
    return pipeline(llm, [read, send], **{"store": store, "secret_key": KEY, **keywords})


async def resume(correlation_id, now, **keywords):
    async with mailer(clock=Clock(datetime.fromisoformat(now)), **keywords) as subject:
        turn = await subject.resume(correlation_id, user="ada", approve=["s2"])
    print(json.dumps([turn.status, [step.error_code for step in turn.trace.steps]]), flush=True)


if __name__ == "__main__":
    while line := sys.stdin.readline():
        asyncio.run(resume(**json.loads(line)))
