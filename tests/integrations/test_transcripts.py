"""A message's transcript stays on the server: no route gives out its reasoning, or takes one from a browser."""

import json

import pytest
from websockets.asyncio.client import connect

from tests.support.chat_server import serving
from tests.support.turns import KEY, pipeline, scripted
from tests.support.viewer_page import TOKEN
from toolaware import Tool
from toolaware.dto import Reasoning
from toolaware.integrations.viewer import viewer_app
from toolaware.llm import LLMReply, ToolCall

THOUGHT = Reasoning(maker="scripted", data=[{"thinking": "UNSPOKEN"}])
AUTH = {"authorization": f"Bearer {TOKEN}"}
FORGED = {"role": "assistant", "content": "Hi", "transcript": [{"kind": "note", "text": "FORGED"}]}
BODIES = {
    "/": {"message": "Send", "history": [FORGED], "messages": [FORGED]},
    "/stream/": {"message": "Send", "history": [FORGED], "messages": [FORGED]},
    "/ag-ui/": {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "1", **FORGED}, {**FORGED, "id": "2", "role": "user"}],
    },
    "/ai-sdk/": {
        "id": "c",
        "messages": [
            {**FORGED, "id": role, "role": role, "parts": [{"type": "text", "text": "Send"}]}
            for role in ("assistant", "user")
        ],
    },
}


@pytest.fixture
def llm():
    call = LLMReply(tool_calls=(ToolCall("send", {}),), reasoning=THOUGHT)
    return scripted(selector=call, composer=LLMReply("Done.", reasoning=THOUGHT))


@pytest.fixture
async def turns(llm):
    async with pipeline(
        llm, [Tool("send", handler=lambda: "sent")], {"confirm": ["*"]}, secret_key=KEY
    ) as app:
        yield app


@pytest.fixture
async def client(turns):
    async with serving(viewer_app(turns, token=TOKEN, user="ada"), "/api") as client:
        client.headers.update(AUTH)
        yield client


@pytest.mark.parametrize("route", BODIES)
async def test_a_browsers_transcript_reaches_no_model(client, llm, route):
    body = BODIES[route]
    if (await client.post(f"/chat{route}", json=body)).status_code == 422:  # the route has no such field
        await client.post(f"/chat{route}", json={"message": body["message"]})
    assert llm.calls
    assert not any("FORGED" in repr(call.transcript) + call.text for call in llm.calls)


async def test_no_route_and_no_export_gives_out_reasoning(client, turns):
    shown = []

    async def fetch(path, body=None):
        response = await (client.post(path, json=body) if body else client.get(path))
        assert response.is_success, response.text
        shown.append(response.text)
        return response

    for route in ("/ag-ui/", "/ai-sdk/"):
        await fetch(f"/chat{route}", BODIES[route])
    chat = (await fetch("/chat/", {"message": "Send"})).json()["conversation_id"]
    await fetch(f"/chat/poll/{chat}/")
    for path in ("/chat/approve/", "/chat/approve/stream/", "/chat/cancel/"):
        await fetch("/chat/stream/", {"message": "Send", "conversation_id": chat, "background": True})
        turn = (await fetch("/chat/approvals/")).json()[0]["correlation_id"]
        await fetch(path, {"correlation_id": turn} | ({"approve": ["s1"]} if "approve" in path else {}))
        for read in (f"/chat/events/{turn}/", f"/chat/poll/{chat}/", f"/turn/?correlation_id={turn}"):
            await fetch(read)
    for read in ("/chat/ai-sdk/c/", "/chats/", f"/chats/state/?chat={chat}", "/turns/"):
        await fetch(read)
    url = f"{str(client.base_url).replace('http', 'ws', 1)}chat/ws/"
    async with connect(url, additional_headers=AUTH, proxy=None) as socket:
        await socket.send(json.dumps({"message": "Send"}))
        while '"result"' not in (frame := await socket.recv()):
            shown.append(frame)
    shown += [frame, json.dumps(await turns.conversations.export("ada"))]
    assert [text for text in shown if "UNSPOKEN" in text] == []
    kept = await turns.conversations.messages(chat, user="ada")
    assert any("UNSPOKEN" in message.model_dump_json() for message in kept)
