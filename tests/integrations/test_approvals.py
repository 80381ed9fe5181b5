"""Editing, remembering, typing an answer and listing, over JSON, events, the WebSocket and AG-UI."""

import json

import pytest
from fastapi import Request
from websockets.asyncio.client import connect

from tests.support.chat_server import frames, host, serving
from tests.support.turns import KEY, Clock, pipeline, scripted
from toolaware import User, tool

SECRET = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"
ASK = {"message": "Ship it"}
SHIPPED, EDITED = ("Elm Street", 1), ("14 Oak Street", 1)
OAK = {"street": "14 Oak Street"}


def german(request: Request):
    return User(request.headers["x-user"], locale="de-DE,de;q=0.9")


def shop(street="Elm Street", **keywords):
    shipped = []

    @tool(read_only=True)
    def read() -> str:
        return street

    @tool(title="Paket senden", preview=lambda args, ctx: f"Ein Paket an {args['street']}")
    def ship(street: str, count: int) -> None:
        shipped.append((street, count))

    llm = scripted(("read", {}), ("ship", {"street": "{{s1}}", "count": 1}))
    return pipeline(llm, [read, ship], **keywords), shipped


async def send(client, way, kind, body):
    """The status, and the turn or the refusal."""
    if way == "socket":
        url = str(client.base_url).replace("http", "ws", 1) + "ws/"
        async with connect(url, additional_headers={"x-user": "ada"}, proxy=None) as socket:
            await socket.send(json.dumps({"type": kind, **body}))
            while (frame := json.loads(await socket.recv()))["type"] not in ("done", "error"):
                pass
        return frame.get("http_status", 200), frame.get("result", frame)
    route = ("/approve/" if kind == "approve" else "/") + ("stream/" if way == "events" else "")
    response = await client.post(route, json=body)
    is_stream = way == "events" and response.status_code == 200
    return response.status_code, frames(response)[-1]["result"] if is_stream else response.json()


@pytest.mark.parametrize("way", ["json", "events", "socket"])
async def test_a_bad_edit_leaves_the_turn_waiting_and_a_good_one_runs_and_is_remembered(way):
    app, shipped = shop()
    async with serving(host(app, german)) as client:
        _, turn = await send(client, way, "message", ASK)
        (step,) = turn["pending"]
        assert (step["title"], step["preview"]) == ("Paket senden", "Ein Paket an Elm Street")
        assert "Zustimmung" in turn["reply"] and step["preview"] in turn["reply"]
        answer = {"correlation_id": turn["correlation_id"], "approve": ["s2"], "remember": ["s2"]}
        status, refused = await send(client, way, "approve", answer | {"edit": {"s2": {"count": "many"}}})
        assert (status, refused["error"]["code"], refused["pending"]) == (422, "invalid_edit", [step])
        assert "count" in refused["detail"] and "Änderung" in refused["detail"] and shipped == []
        _, done = await send(client, way, "approve", answer | {"edit": {"s2": OAK}})
        assert (done["status"], shipped) == ("completed", [EDITED])
        await send(client, way, "message", {"message": "Again", "conversation_id": turn["conversation_id"]})
    assert shipped == [EDITED, SHIPPED]


@pytest.mark.parametrize("way", ["json", "events", "socket"])
@pytest.mark.parametrize(("said", "expected"), [("Ja, bitte", [SHIPPED]), ("ja, aber", [])])
async def test_a_typed_answer_counts(way, said, expected):
    app, shipped = shop()
    async with serving(host(app)) as client:
        _, turn = await send(client, way, "message", ASK)
        await send(client, way, "message", {"message": said, "conversation_id": turn["conversation_id"]})
    assert shipped == expected


@pytest.mark.parametrize("cross_check", [False, True])
async def test_a_history_that_a_browser_kept_has_its_results_and_takes_a_typed_yes(cross_check):
    app, shipped = shop(gate={"cross_check": cross_check})
    history = json.loads(json.dumps((await app.run("Ship it", user="ada")).public()["messages"]))
    assert history[-1]["results"][0]["result"] == "Elm Street"
    turn = await app.run("Yes, go ahead", user="ada", history=history)
    assert (turn.status, shipped) == ("completed", [SHIPPED])


async def test_the_list_holds_a_users_own_approvals_less_secrets_and_says_when_one_has_expired():
    app, _ = shop(f"Elm Street {SECRET}", clock=(clock := Clock()))
    async with serving(host(app, german)) as client:
        turn = (await client.post("/", json=ASK)).json()
        response = await client.get("/approvals/")
        (listed,) = response.json()
        assert (listed["state"], listed["pending"]) == ("waiting", turn["pending"])
        assert listed["reply"] == turn["reply"] and SECRET not in response.text
        assert (await client.get("/approvals/", headers={"x-user": "bob"})).json() == []
        assert [each.get("title") for each in (await client.get("/tools/")).json()] == [None, "Paket senden"]
        clock.advance(days=400)
        assert [each["state"] for each in (await client.get("/approvals/")).json()] == ["expired"]
        late = await client.post("/approve/", json={"correlation_id": turn["correlation_id"], "approve": []})
    assert (late.status_code, "abgelaufen" in late.json()["detail"]) == (404, True)


async def test_an_approval_whose_key_is_gone_is_said_to_be_so_and_its_conversation_can_be_read(tmp_path):
    store = f"sqlite:///{tmp_path}/turns.db"
    async with shop(store=store, secret_key=KEY)[0] as before:
        turn = await before.run("Ship it", user="ada", conversation_id="c")
    async with shop(store=store, secret_key=KEY[::-1])[0] as after, serving(host(after)) as client:
        assert [each["state"] for each in (await client.get("/approvals/")).json()] == ["unreadable"]
        late = await client.post("/approve/", json={"correlation_id": turn.correlation_id, "approve": ["s2"]})
        assert (late.status_code, late.json()["error"]["code"]) == (410, "unreadable_turn")
        assert (await client.get("/poll/c/")).json()["reply"] == turn.reply


def ag_ui(client, *messages, **fields):
    said = [{"id": "m", "role": "user", "content": m} if isinstance(m, str) else m for m in messages]
    return client.post("/ag-ui/", json={"threadId": "t", "runId": "r", "messages": said, **fields})


async def interrupt_of(client):
    (interrupt,) = frames(await ag_ui(client, "Ship it"))[-1]["outcome"]["interrupts"]
    return interrupt


@pytest.mark.parametrize("edit", [{"edit": OAK}, {"editedArgs": {**OAK, "count": 1}}])
async def test_an_interrupt_is_readable_and_can_be_edited_and_remembered(edit):
    app, shipped = shop()
    async with serving(host(app)) as client:
        interrupt = await interrupt_of(client)
        assert interrupt["message"] == "Paket senden\nEin Paket an Elm Street"

        def answer(payload):
            entry = {"interruptId": interrupt["id"], "status": "resolved"}
            return ag_ui(client, resume=[entry | {"payload": {"approved": True, **payload}}])

        for bad, named in [
            ({"edit": {"count": "many"}}, "count"),
            ({"editedArgs": OAK}, "count"),
            ({"remember": "no"}, "boolean"),
        ]:
            response = await answer(bad)
            assert (response.status_code, named in response.json()["detail"], shipped) == (422, True, [])
        await answer({**edit, "remember": True})
        await ag_ui(client, "Again")
    assert shipped == [EDITED, SHIPPED]


@pytest.mark.parametrize(("status", "runs"), [(None, True), ("cancelled", True), ("resolved", False)])
async def test_a_typed_yes_answers_an_interrupt_unless_that_was_declined(status, runs):
    app, shipped = shop()
    async with serving(host(app)) as client:
        name = (await interrupt_of(client))["id"]
        call = {"id": name, "type": "function", "function": {"name": "ship", "arguments": "{}"}}
        resume = [{"interruptId": name, "status": status, "payload": {"approved": False}}] if status else []
        asked = {"id": "a", "role": "assistant", "toolCalls": [call]}
        events = frames(await ag_ui(client, "Ship it", asked, "sure", resume=resume))
    assert shipped == [SHIPPED] * runs
    assert name not in [event["toolCallId"] for event in events if event["type"] == "TOOL_CALL_START"]
