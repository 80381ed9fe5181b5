"""One message through the graph, with approval asked at the terminal.

python -m examples.langgraph_node ["Add a note: buy milk"]
"""

import asyncio
import os
import sys

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from toolaware import ToolAwarePipeline, tool
from toolaware.guards import PermissionGate
from toolaware.notices import approves

from .graph import Context, build

notes: list[str] = []


@tool(name="notes.add")
def add_note(text: str) -> str:
    """Add a note for the user."""
    notes.append(text)
    return "The note is saved."


async def main(message: str) -> None:
    model = os.environ.get("TOOL_AWARE_MODEL") or "local"
    gate = PermissionGate(allow=["notes.*"], confirm=["notes.add"], cross_check=True)
    async with ToolAwarePipeline(llm=model, tools=[add_note], permissions=gate) as pipeline:
        graph = build(pipeline).compile(checkpointer=InMemorySaver())
        call = {"config": {"configurable": {"thread_id": "1"}}, "context": Context("ada")}
        state = await graph.ainvoke({"messages": [("user", message)]}, **call)
        while paused := state["paused"]:
            print(paused["reply"], "\nApprove? [y/N] ", end="", flush=True)
            agreed = approves(sys.stdin.readline())
            steps = [step["id"] for step in paused["pending"]] if agreed else []
            state = await graph.ainvoke(Command(resume={"approve": steps}), **call)
    print(f"{state['messages'][-1].text}\nNotes: {notes}")


asyncio.run(main(" ".join(sys.argv[1:]) or "Add a note: buy milk"))
