"""A model and instructions for each request, on real uvicorn with scripted models."""

import json

import pytest
from fastapi import Request
from fastapi.testclient import TestClient

from tests.support.chat_server import frames, host, serving
from tests.support.turns import KEY, pipeline, scripted
from toolaware import ConfigError, Tool, User
from toolaware.guards import Ask
from toolaware.store import MemoryStore

SEND = Tool("send", handler=lambda: "sent")
TEXT = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
RUN = {"threadId": "t", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "Hi"}]}


class Tenants:
    """It makes a new model for each request, as a host that reads a key from a header would."""

    def __init__(self, *steps):
        self.steps, self.asked, self.models = steps, [], []

    async def __call__(self, user, request):
        self.asked.append((user.id, request and request.headers["x-user"]))
        self.models.append(scripted(*self.steps, composer=f"From-{user.id}"))
        return {"llm": self.models[-1], "instructions": f"You work for {user.id}."}


def with_roles(request: Request):
    name = request.headers["x-user"]
    return User(name, ["supervisor"] if name == "sam" else [])


def workers(tenants, **gate):
    """Two apps that share only a store."""
    shared = {"store": MemoryStore(), "secret_key": KEY}
    pipelines = [pipeline(scripted(composer="Default."), [SEND], gate, **shared) for _ in range(2)]
    return [host(each, user=with_roles, per_request=tenants) for each in pipelines]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/", {"message": "Hi"}),
        ("/stream/", {"message": "Hi"}),
        ("/stream/", {"message": "Hi", "background": True}),
        ("/ag-ui/", RUN),
        ("/ai-sdk/", {"id": "chat", "messages": [TEXT]}),
    ],
)
async def test_each_route_runs_on_the_requests_model_and_instructions(path, body):
    tenants = Tenants()
    async with serving(workers(tenants)[0]) as client:
        for name in ("ada", "bob"):
            response = await client.post(path, json=body, headers={"x-user": name})
            assert f"From-{name}" in response.text
            assert all(f"You work for {name}." in call.system for call in tenants.models[-1].calls[-1:])
    assert "ada" not in tenants.models[-1].calls[-1].text


def test_so_does_the_websocket():
    client = TestClient(workers(Tenants(("send", {})), confirm=["send"])[0])
    with client.websocket_connect("/api/chat/ws/", headers={"x-user": "ada"}) as socket:

        def result(frame):
            socket.send_json(frame)
            return next(each for each in iter(socket.receive_json, None) if each["type"] == "done")["result"]

        paused = result({"message": "Send"})["correlation_id"]
        done = result({"type": "approve", "correlation_id": paused, "approve": ["s1"]})
    assert done["reply"] == "From-ada"


@pytest.mark.parametrize("how", ["/approve/", "/approve/stream/", "typed", "ag-ui", "ai-sdk"])
async def test_an_approval_on_another_worker_gets_the_model_again_and_keeps_the_instructions(how):
    tenants = Tenants(("send", {}))
    first, second = workers(tenants, confirm=["send"])
    async with serving(first) as one, serving(second) as other:
        if how == "ag-ui":
            [interrupt] = frames(await one.post("/ag-ui/", json=RUN))[-1]["outcome"]["interrupts"]
            answer = {"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}
            response = await other.post("/ag-ui/", json=RUN | {"runId": "r2", "resume": [answer]})
        elif how == "ai-sdk":
            chunks = frames(await one.post("/ai-sdk/", json={"id": "chat", "messages": [TEXT]}))
            [name] = [chunk["approvalId"] for chunk in chunks if "approvalId" in chunk]
            part = {"state": "approval-responded", "approval": {"id": name, "approved": True}}
            message = {"id": "a", "role": "assistant", "parts": [part]}
            response = await other.post("/ai-sdk/", json={"id": "chat", "messages": [message]})
        else:
            turn = (await one.post("/", json={"message": "Send"})).json()
            typed = "/", {"message": "yes", "conversation_id": turn["conversation_id"]}
            by_id = how, {"correlation_id": turn["correlation_id"], "approve": ["s1"]}
            path, body = typed if how == "typed" else by_id
            response = await other.post(path, json=body)
    assert "From-ada" in response.text and json.dumps("sent") in response.text
    assert "You work for ada." in tenants.models[-1].calls[-1].system


async def test_an_approvers_own_model_never_gets_the_conversation():
    tenants = Tenants(("send", {}))
    first, second = workers(tenants, check=lambda *_: Ask("Large.", by="supervisor"))
    async with serving(first) as one, serving(second) as other:
        turn = (await one.post("/", json={"message": "Send"})).json()
        answer = {"correlation_id": turn["correlation_id"], "approve": ["s1"]}
        for _ in range(2):
            assert (await other.post("/approve/", json=answer, headers={"x-user": "sam"})).status_code == 200
        assert (await one.get(f"/poll/{turn['conversation_id']}/")).json()["reply"] == "From-ada"
    assert tenants.asked == [("ada", "ada"), ("ada", None)]


async def test_a_conversation_keeps_neither_a_model_nor_instructions_that_the_host_has_withdrawn():
    default = scripted(composer="Default.")
    given = [{"llm": scripted(composer="Theirs."), "instructions": "Be BRIEF."}, None]
    async with serving(host(pipeline(default), per_request=lambda *_: given.pop(0))) as client:
        first = (await client.post("/", json={"message": "Hi"})).json()
        again = await client.post("/", json={"message": "Hi", "conversation_id": first["conversation_id"]})
    assert (first["reply"], again.json()["reply"]) == ("Theirs.", "Default.")
    assert "Theirs." in default.calls[-1].text and "BRIEF" not in default.calls[-1].text


async def test_a_client_cannot_pick_a_model_in_place_of_the_hosts():
    ours = pipeline(scripted(), models={"big": scripted(composer="Big."), "acme": scripted(composer="Acme.")})
    app = host(ours, models=lambda user: ["big"], per_request=lambda *_: {"llm": "acme"})
    async with serving(app) as client:
        assert (await client.get("/models/")).json() == []
        assert (await client.post("/", json={"message": "Hi", "model_id": "big"})).status_code == 404
        turn = (await client.post("/", json={"message": "Hi"})).json()
        again = await client.post("/", json={"message": "Hi", "conversation_id": turn["conversation_id"]})
    assert again.json()["reply"] == "Acme."


@pytest.mark.parametrize("given", [{"api_key": "k"}, "openai:gpt-5", {"instructions": ["a"]}])
def test_what_the_hook_cannot_mean_is_an_error(given):
    client = TestClient(host(pipeline(scripted()), per_request=lambda *_: given))
    with pytest.raises(ConfigError, match="per_request"):
        client.post("/api/chat/", json={"message": "Hi"}, headers={"x-user": "ada"})
