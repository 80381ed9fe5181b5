"""A process for `test_crashes` to kill: `python -m tests.engines.doomed STORE LOG MODE [ADDRESS TASK_QUEUE]`.

It submits one turn for each of `STOPS`, and each hangs at the place that it is named for.
"""

import asyncio
import json
import sys

from tests.support.turns import KEY, NEEDS_TOOLS, SUMMARY, pipeline, plan, scripted
from toolaware import ToolContext, tool

STOPS = ("selector", "read", "upsert", "write", "composer")
LEASE = 1.5


def parts(log, mode, hang):
    """A scripted model and three tools, which note each call in the file `log`."""

    async def note(turn, place, value, key=None):
        with open(log, "a") as file:
            file.write(json.dumps([turn, place, key]) + "\n")
        if hang and turn == place:
            await asyncio.Future()
        return value

    def step(name, **traits):
        async def call(ctx: ToolContext) -> str:
            return await note(ctx.correlation_id, name, "ok", ctx.idempotency_key)

        return tool(name=name, description=name, **traits)(call)

    def phase(name, answer):
        return lambda call: note(next(stop for stop in STOPS if f"<{stop}>" in call.text), name, answer)

    steps = plan(("read", {}), ("upsert", {}), ("write", {}))
    answers = {"selector": steps, "summarizer": SUMMARY, "composer": "Done."}
    # A loop's first call uses the scripts of both the router and the selector.
    router = phase("router", NEEDS_TOOLS) if mode == "full" else NEEDS_TOOLS
    llm = scripted(router=router, **{name: phase(name, answer) for name, answer in answers.items()})
    return llm, [step("read", read_only=True), step("upsert", idempotent=True), step("write")]


async def main(store, log, mode, address=None, task_queue=None):
    engine, work = None, lambda app: asyncio.Future()
    if address:
        from toolaware.integrations.temporal import TemporalEngine, run_worker

        engine, work = TemporalEngine(address, task_queue=task_queue, heartbeat_timeout=LEASE), run_worker
    app = pipeline(
        *parts(log, mode, hang=True), store=store, engine=engine, secret_key=KEY, lease=LEASE, mode=mode
    )
    for stop in STOPS:
        await app.submit(f"Stop at <{stop}>", user="ada", correlation_id=stop)
    await work(app)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
