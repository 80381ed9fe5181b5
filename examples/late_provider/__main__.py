"""A background turn on a model that answers later.

python -m examples.late_provider ["Where is order 1042?"]
"""

import asyncio
import os
import sys

from toolaware import ToolAwarePipeline, tool
from toolaware.guards import PermissionGate
from toolaware.llm import resolve

from .llm import LateLLM
from .provider import job_queue, serving


@tool(name="orders.status", read_only=True)
def order_status(order: int) -> str:
    """Say where an order is."""
    return {1042: "It left the warehouse on Monday."}.get(order, "There is no such order.")


async def main(message: str) -> None:
    model = resolve(os.environ.get("TOOL_AWARE_MODEL") or "local")
    gate = PermissionGate(allow=["orders.*"], cross_check=True)
    async with (
        serving(job_queue(model)) as url,
        ToolAwarePipeline(llm=LateLLM(url), tools=[order_status], permissions=gate) as pipeline,
    ):
        turn_id = await pipeline.submit(message, user="ada")
        while (turn := await pipeline.poll(turn_id, user="ada")).status == "pending":
            await asyncio.sleep(0.2)
    print(f"{turn.status}: {turn.reply}")


asyncio.run(main(" ".join(sys.argv[1:]) or "Where is order 1042?"))
