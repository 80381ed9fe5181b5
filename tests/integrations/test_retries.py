"""A request that is sent again, or refused, on the routes that take a message. The model is scripted."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from websockets.asyncio.client import connect

from tests.support.chat_server import frames, host, serving
from tests.support.turns import KEY, pipeline, plan, scripted
from toolaware import Agent, Tool
from toolaware.guards import Block, RateLimiter

PAY_BO = ("pay", {"to": "bo@example.com"})
ASKS = {"confirm": ["pay"]}
TOO_LONG = "word " * 30_000


@pytest.fixture
def paid():
    return []


@pytest.fixture
def worker(paid):
    @asynccontextmanager
    async def worker(llm=None, gate=None, **keywords):
        schema = {"type": "object", "properties": {"to": {"type": "string"}}}
        pay = Tool("pay", "Pay.", schema, lambda to: paid.append(to) or f"Paid {to}")
        llm = llm or scripted(PAY_BO, composer="Paid bo@example.com.")
        async with (
            pipeline(llm, [pay], gate or {"trust": ["pay"]}, **keywords) as turns,
            serving(host(turns)) as client,
        ):
            yield client

    return worker


def one_after_another():
    return scripted(selector=[plan(("pay", {"to": "bo"}), replan=True), plan(("pay", {"to": "eve"}))])


def post(client, key="k", route="/", user="ada", **body):
    return client.post(
        route, json={"message": "Pay"} | body, headers={"Idempotency-Key": key, "x-user": user}
    )


async def plain(client, key, **body):
    return (await post(client, key, **body)).json()


async def streamed(client, key, **body):
    return frames(await post(client, key, "/stream/", **body))[-1]["result"]


async def in_background(client, key, **body):
    turn = await plain(client, key, background=True, **body)
    return frames(await client.get(f"/events/{turn['correlation_id']}/"))[-1]["result"]


async def on_socket(client, key, **body):
    headers = {"x-user": "ada", "Idempotency-Key": "of the handshake"}
    address = f"{client.base_url}ws/".replace("http", "ws", 1)
    async with connect(address, additional_headers=headers, proxy=None) as socket:
        await socket.send(json.dumps({"message": "Pay", "idempotency_key": key} | body))
        while (frame := json.loads(await socket.recv()))["type"] not in ("done", "error"):
            pass
    return frame["result"]


def ag_ui(client, text, run="r", before=(), headers=None, **fields):
    messages = [*before, {"id": "m", "role": "user", "content": text}] if text else []
    body = {"threadId": "t", "runId": run, "messages": messages, **fields}
    return client.post("/ag-ui/", json=body, headers=headers)


async def as_run(client, key, message="Pay", conversation_id=None):
    return frames(await ag_ui(client, message, key))[-1]["result"]


def use_chat(client, text, headers=None, **fields):
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": text}]}
    return client.post("/ai-sdk/", json={"id": "c", "messages": [message], **fields}, headers=headers)


async def waiting(client):
    return [each["correlation_id"] for each in (await client.get("/approvals/")).json()]


async def thread(client):
    return [(message["role"], message["parts"]) for message in (await client.get("/ai-sdk/c/")).json()]


def outcome(turn):
    said = [message["content"] for message in turn["messages"]]
    results = [(step["args"], step["result"]) for step in turn["tool_results"]]
    return turn["correlation_id"], turn["conversation_id"], turn["status"], turn["reply"], said, results


on_every_route = pytest.mark.parametrize("send", [plain, streamed, in_background, on_socket, as_run])


@on_every_route
async def test_a_retried_message_writes_once_and_a_new_key_writes_again(worker, paid, send):
    async with worker() as client:
        first, again = await send(client, "k"), await send(client, "k")
        assert (outcome(again), first["status"], len(paid)) == (outcome(first), "completed", 1)
        await send(client, "another")
    assert len(paid) == 2


@pytest.mark.heavy
@on_every_route
async def test_retries_at_once_on_two_workers_write_once_and_get_the_same_words(worker, paid, send, tmp_path):
    shared = {"store": f"sqlite:///{tmp_path}/turns.db", "secret_key": KEY}
    async with worker(**shared) as one, worker(**shared) as two:
        turns = await asyncio.gather(*(send(client, "k") for client in (one, two, one, two)))
        stored = (await two.get(f"/poll/{turns[0]['conversation_id']}/")).json()["messages"]
    assert [outcome(turn) for turn in turns] == [outcome(turns[0])] * 4
    assert (turns[0]["reply"], paid, len(stored)) == ("Paid bo@example.com.", ["bo@example.com"], 2)


@on_every_route
async def test_a_retried_yes_does_not_approve_the_next_request(worker, paid, send):
    async with worker(one_after_another(), ASKS) as client:
        yes = {"message": "yes", "conversation_id": (await send(client, "k"))["conversation_id"]}
        for _ in range(2):
            turn = await send(client, "yes", **yes)
            assert ([step["args"] for step in turn["pending"]], paid) == ([{"to": "eve"}], ["bo"])
        await send(client, "a second yes", **yes)
    assert paid == ["bo", "eve"]


async def test_a_key_is_its_users_own(worker, paid):
    async with worker() as client:
        ada, bob = await plain(client, "k"), await plain(client, "k", user="bob")
    assert (bob["status"], len(paid)) == ("completed", 2)
    assert ada["conversation_id"] != bob["conversation_id"]


@pytest.mark.parametrize("how", [{}, {"route": "/stream/"}, {"background": True}])
async def test_a_key_with_another_request_is_a_conflict(worker, paid, how):
    async with worker(agents=[Agent("clerk")], models={"big": scripted()}) as client:
        elsewhere = (await plain(client, "another"))["conversation_id"]
        first = await plain(client, "k")
        for change in (
            {"message": "Pax"},
            {"conversation_id": elsewhere},
            {"agent_id": "clerk"},
            {"model_id": "big"},
            {"attachments": [{"data": "Y2F0", "media_type": "image/png"}]},
        ):
            response = await post(client, "k", **how, **change)
            assert (response.status_code, response.json()["error"]["code"]) == (409, "duplicate_id"), change
            assert "new Idempotency-Key" in response.json()["detail"]
        assert outcome(await plain(client, "k")) == outcome(first)
    assert len(paid) == 2


@pytest.mark.parametrize(("key", "body"), [("", {}), ("k" * 256, {}), ("k", {"idempotency_key": "other"})])
async def test_a_key_that_cannot_be_used_is_refused(worker, paid, key, body):
    async with worker() as client:
        assert ((await post(client, key, **body)).status_code, paid) == (422, [])


async def test_a_refused_request_can_be_retried_with_its_key(worker, paid):
    verdicts = [Block("Wait.", "rate_limited")] * 2 + [None]
    async with worker(screens=[lambda message, ctx: verdicts.pop(0)]) as client:
        assert [(await post(client)).status_code for _ in range(4)] == [429, 429, 200, 200]
    assert len(paid) == 1


async def test_a_key_outranks_the_id_of_a_run(worker, paid):
    async with worker() as client:
        runs = [("Pay", "r1"), ("Pay", "r2"), ("Pax", "r3")]
        responses = [await ag_ui(client, *run, headers={"Idempotency-Key": "k"}) for run in runs]
    assert ([response.status_code for response in responses], len(paid)) == ([200, 200, 409], 1)


async def test_a_retried_decline_of_an_interrupt_leaves_the_next_one_waiting(worker):
    async with worker(one_after_another(), ASKS) as client:
        (interrupt,) = frames(await ag_ui(client, "Pay"))[-1]["outcome"]["interrupts"]
        for _ in range(2):
            response = await ag_ui(
                client, None, resume=[{"interruptId": interrupt["id"], "status": "cancelled"}]
            )
            assert [step["args"] for step in frames(response)[-1]["result"]["pending"]] == [{"to": "eve"}]


async def test_a_retried_edit_with_a_key_writes_once(worker, paid):
    async with worker() as client:
        await use_chat(client, "Pay")
        for _ in range(2):
            frames(await use_chat(client, "Pay again", {"Idempotency-Key": "k"}, messageId="m"))
        assert (len(paid), len(await thread(client))) == (2, 4)


def no_swearing(message, ctx):
    return Block("Mind your words.", "rude") if "Damn" in message else None


@pytest.mark.parametrize("edit", [TOO_LONG, " ", "Damn", "Over the quota"], ids=lambda text: text[:5])
async def test_a_refused_edit_leaves_the_request_waiting(worker, paid, edit):
    async with worker(gate=ASKS, screens=[no_swearing], rate_limiter=RateLimiter(turns="1/hour")) as client:
        await use_chat(client, "Pay")
        (paused,), before = await waiting(client), await thread(client)
        await use_chat(client, edit, messageId="m")
        assert (await waiting(client), await thread(client)) == ([paused], before)
        await client.post("/approve/", json={"correlation_id": paused, "approve": ["s1"]})
    assert paid == ["bo@example.com"]


@pytest.mark.parametrize("edit", ["Pay less", "yes"])
async def test_an_edit_that_is_taken_ends_the_request_and_leaves_nothing_of_it(worker, paid, edit):
    async with worker(gate=ASKS) as client:
        await use_chat(client, "Pay")
        (old,) = await waiting(client)
        await use_chat(client, edit, messageId="m")
        (new,) = await waiting(client)
        assert [role for role, _ in await thread(client)] == ["user", "assistant"]
    assert (new != old, paid) == (True, [])


async def interrupted(client, **answer):
    """What a client sends beside a new message while an interrupt is open."""
    (interrupt,) = frames(await ag_ui(client, "Pay"))[-1]["outcome"]["interrupts"]
    call = {"id": interrupt["toolCallId"], "type": "function", "function": {"name": "pay", "arguments": "{}"}}
    asked = {"id": "a", "role": "assistant", "toolCalls": [call]}
    return {"run": "r2", "before": [asked], "resume": [{"interruptId": interrupt["id"], **answer}]}


@pytest.mark.parametrize(("message", "status"), [(TOO_LONG, 413), (" ", 422)], ids=["long", "empty"])
async def test_a_refused_run_leaves_the_interrupt_waiting(worker, message, status):
    async with worker(gate=ASKS) as client:
        beside = await interrupted(client, status="cancelled")
        (paused,) = await waiting(client)
        assert (await ag_ui(client, message, **beside)).status_code == status
        assert await waiting(client) == [paused]
        await ag_ui(client, "Something else", **beside)
        assert paused not in await waiting(client)


async def test_a_yes_beside_a_decline_approves_nothing(worker, paid):
    async with worker(gate=ASKS) as client:
        beside = await interrupted(client, status="resolved", payload={"approved": False})
        frames(await ag_ui(client, "yes", **beside))
    assert paid == []
