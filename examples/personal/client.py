"""A terminal client for the WebSocket. It knows only the frames, as a browser would."""

import json
import re

from websockets.sync.client import connect


def show(text: str, end: str = "\n") -> None:
    """A model's text and a calendar's cannot carry terminal escapes."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text), end=end, flush=True)


def exchange(socket, **frame) -> dict:
    """Send one frame and show its events. Gives the turn, or nothing if the frame was refused."""
    socket.send(json.dumps(frame))
    while True:
        match event := json.loads(socket.recv()):
            case {"type": "text"}:
                show(event["delta"], end="")
            case {"type": "tool_finished", "step": step}:  # a model's reply may misreport this
                show(f"[{step['tool_id']}] {step['error'] or json.dumps(step['result'])}")
            case {"type": "done"}:
                show("")
                return event["result"]
            case {"type": "error"}:
                show(event["detail"])
                return {}


def chat(url: str, user: str) -> None:
    with connect(url, additional_headers={"X-Demo-User": user}, proxy=None) as socket:
        conversation_id = None
        while message := input(f"{user}> ").strip():
            turn = exchange(socket, type="message", message=message, conversation_id=conversation_id)
            conversation_id = turn.get("conversation_id", conversation_id)
            while turn.get("pending"):
                approved = [
                    step["id"]
                    for step in turn["pending"]
                    if input(f"Approve {step['id']}? [y/N] ").strip().lower() in ("y", "yes")
                ]
                turn = exchange(
                    socket, type="approve", correlation_id=turn["correlation_id"], approve=approved
                )
