"""A chat service. Set TOOL_AWARE_MODEL, TOOL_AWARE_SECRET_KEY and CHAT_TOKEN, then run `uvicorn app:app`."""

import os
from secrets import compare_digest

from fastapi import FastAPI, Header

from toolaware import ToolAwarePipeline, ToolContext, tool
from toolaware.guards import PermissionGate
from toolaware.integrations.fastapi import chat_router

ORDERS = {"ada": [{"id": 17, "item": "Kettle", "state": "shipped"}]}
LOGIN = f"Bearer {os.environ['CHAT_TOKEN']}".encode()


def current_user(authorization: str = Header("")) -> str | None:  # your own auth goes here
    return "ada" if compare_digest(authorization.encode(), LOGIN) else None


@tool(name="orders.list", read_only=True)
def list_orders(ctx: ToolContext) -> list[dict]:
    """List the user's orders and their delivery state."""
    return ORDERS.get(ctx.user.id, [])


gate = PermissionGate(allow=["orders.*"], cross_check=True)
pipeline = ToolAwarePipeline(tools=[list_orders], permissions=gate, store="sqlite:///chat.db")
app = FastAPI(on_shutdown=[pipeline.aclose])
app.include_router(chat_router(pipeline, user=current_user))
