"""A pipeline as two LangGraph nodes: one runs the turn, and one asks for approval and resumes it."""

import uuid
from dataclasses import dataclass

from langchain_core.messages import AIMessage, AnyMessage, RemoveMessage
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt

from toolaware import Message, ToolAwarePipeline, TurnResult, UnknownTurn, User

ROLES = {"human": "user", "system": "system", "ai": "assistant"}


class State(MessagesState):
    paused: dict | None


@dataclass
class Context:
    """Given at each call and never checkpointed, so that permissions are those of the moment."""

    user: User | str


def as_history(message: AnyMessage) -> Message:
    """Another node's reply has no mark and may be made from tool output, so it counts as untrusted."""
    role = ROLES.get(message.type, "tool")
    kept = message.response_metadata
    return Message(role, message.text, kept.get("untrusted", role == "assistant"), kept.get("results"))


def update(turn: TurnResult) -> dict:
    shown = turn.public()  # the checkpointer stores the state, so no secret goes into it
    mark = {"untrusted": any(message.untrusted for message in turn.messages)}
    mark["results"] = [result for message in shown["messages"] for result in message.get("results", ())]
    paused = {name: shown[name] for name in ("correlation_id", "reply", "pending")}
    return {
        "messages": [AIMessage(shown["reply"], response_metadata=mark)],
        "paused": paused if turn.status == "needs_approval" else None,
    }


def build(pipeline: ToolAwarePipeline) -> StateGraph:
    """Compile it with your checkpointer, and pass `context=Context(user)`. Checking who owns a thread is up to you.

    Answer an `interrupt` with `Command(resume={"approve": ["s2"]})`. It has a node of its own, since LangGraph
    runs an interrupted node again. Only `turn.public()` enters the state, so no checkpoint holds a secret.
    """

    async def run_turn(state: State, runtime: Runtime[Context]) -> dict:
        *earlier, last = state["messages"]
        if last.type != "human":
            raise ValueError("The last message must be the user's own, since a turn acts on it.")
        turn = await pipeline.run(
            str(last.text),
            user=runtime.context.user,
            history=[as_history(message) for message in earlier],
            # If the graph runs this node again, it gets the same turn back.
            correlation_id=str(
                uuid.uuid5(uuid.NAMESPACE_OID, f"{runtime.execution_info.thread_id}/{last.id}")
            ),
        )
        changes = update(turn)
        if turn.status == "blocked":  # a refused message must not reach a model as history
            changes["messages"].append(RemoveMessage(last.id))
        return changes

    # LangGraph runs an interrupted node again from its top, so the interrupt has a node of its own.
    async def approve(state: State, runtime: Runtime[Context]) -> dict:
        answer = interrupt(state["paused"])
        while not (isinstance(answer, dict) and isinstance(answer.get("approve"), list)):
            answer = interrupt({**state["paused"], "error": 'Resume with {"approve": [step ids]}.'})
        try:
            turn = await pipeline.resume(
                state["paused"]["correlation_id"],
                user=runtime.context.user,
                approve=map(str, answer["approve"]),
            )
        except UnknownTurn:
            notice = AIMessage(
                "That request has expired, or is not yours.", response_metadata={"untrusted": False}
            )
            return {"messages": [notice], "paused": None}
        return update(turn)

    graph = StateGraph(State, context_schema=Context)
    graph.add_node("turn", run_turn).add_node("approve", approve).add_edge(START, "turn")
    for node in ("turn", "approve"):
        graph.add_conditional_edges(
            node, lambda state: "approve" if state["paused"] else END, ["approve", END]
        )
    return graph
