"""A `check`'s verdicts and approval by a role, over JSON, events, the WebSocket, AG-UI and `useChat`."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest
from fastapi import Request
from websockets.asyncio.client import connect

from tests.integrations import test_ag_ui as ag_ui
from tests.integrations import test_ai_sdk as ai_sdk
from tests.support.chat_server import frames, host, serving
from tests.support.refunds import ADA, MAIL, SAM, refund, shop
from tests.support.turns import pipeline
from toolaware import User
from toolaware.store import MemoryStore

pytestmark = pytest.mark.heavy
WAYS = ["json", "events", "socket"]
PAID = [(500, "ada")]


def with_roles(request: Request):
    name = request.headers["x-user"]
    return SAM if name == "sam" else User(name, ["supervisor:other"])


@pytest.fixture
def done():
    return []


@pytest.fixture
async def worker(done):
    """Gives a client of a new worker. All share one store, and nothing else."""
    store = MemoryStore()
    async with AsyncExitStack() as stack:

        async def start(*script):
            app = await stack.enter_async_context(pipeline(**shop(done, *script), store=store))
            return await stack.enter_async_context(serving(host(app, with_roles)))

        yield start


async def send(client, way, kind, body, who="ada"):
    """The status, and all that came back. The last of it is the turn or the refusal."""
    if way == "socket":
        url, heard = str(client.base_url).replace("http", "ws", 1) + "ws/", []
        async with connect(url, additional_headers={"x-user": who}, proxy=None) as socket:
            await socket.send(json.dumps({"type": kind, **body}))
            while (frame := json.loads(await socket.recv()))["type"] not in ("done", "error"):
                heard.append(frame)
        return frame.get("http_status", 200), [*heard, frame.get("result", frame)]
    route = ("/approve/" if kind == "approve" else "/") + ("stream/" if way == "events" else "")
    response = await client.post(route, json=body, headers={"x-user": who})
    if way == "events" and response.status_code == 200:
        *heard, last = frames(response)
        return 200, [*heard, last["result"]]
    return response.status_code, [response.json()]


async def inbox(client, who="sam"):
    return (await client.get("/approvals/", headers={"x-user": who})).json()


async def supervise(client, approve=True):
    (waiting,) = await inbox(client)
    steps = [step["id"] for step in waiting["pending"] if approve]
    body = {"correlation_id": waiting["correlation_id"], "approve": steps}
    assert (await send(client, "json", "approve", body, "sam"))[0] == 200


@pytest.mark.parametrize("way", WAYS)
async def test_after_a_restart_only_the_role_can_answer_and_gets_only_the_step(done, tmp_path, way):
    def restarted(*script):
        return pipeline(**shop(done, *script), store=f"sqlite:///{tmp_path}/t.db")

    async with restarted(refund(500), "Hello.") as app, serving(host(app, with_roles)) as client:
        _, (*_, turn) = await send(client, way, "message", {"message": "Refund my private thing"})
        chat = turn["conversation_id"]
        _, (*_, later) = await send(client, way, "message", {"message": "yes", "conversation_id": chat})
    assert (turn["pending"][0]["by"], later["reply"]) == ("supervisor", "Hello.")

    answer = {"correlation_id": turn["correlation_id"], "approve": ["s1"]}
    async with (
        restarted(MAIL, "Your private refund is done.") as app,
        serving(host(app, with_roles)) as client,
    ):
        unknown = await send(client, way, "approve", answer | {"correlation_id": "none"}, "bob")
        assert (unknown[0], await inbox(client, "bob")) == (404, [])
        assert await send(client, way, "approve", answer, "bob") == unknown
        assert (await send(client, way, "approve", answer))[0] == 422
        edit = {"edit": {"s1": {"amount": 9}}}
        status, refused = await send(client, way, "approve", answer | edit, "sam")
        assert (status, done) == (422, [])

        (waiting,) = await inbox(client)
        assert (waiting["requested_by"], waiting["pending"][0]["args"]) == ("ada", {"amount": 500})
        _, heard = await send(client, way, "approve", answer, "sam")
        assert ([step["result"] for step in heard[-1]["tool_results"]], done) == (["receipt 7"], PAID)
        assert [text for text in ("private", "mail", chat) if text in str([waiting, refused, heard])] == []
        for path in (f"/events/{turn['correlation_id']}/", f"/poll/{chat}/"):
            assert (await client.get(path, headers={"x-user": "sam"})).status_code == 404
        assert (await client.get(f"/poll/{chat}/")).json()["reply"] == "Your private refund is done."


@pytest.mark.parametrize("way", WAYS)
async def test_allow_runs_deny_gives_its_reason_and_ask_asks_the_user(worker, done, way):
    client = await worker(MAIL, refund(5), refund(2000), "No.", refund(150), "Done.")
    _, (*_, turn) = await send(client, way, "message", {"message": "Refund"})
    assert ("The limit is 1,000." in turn["tool_results"][2]["error"], done) == (True, [(5, "ada")])
    _, (*_, turn) = await send(client, way, "message", {"message": "Refund less"})
    assert (turn["pending"][0]["by"], "Over 100." in turn["pending"][0]["reason"]) == (None, True)
    await send(client, way, "approve", {"correlation_id": turn["correlation_id"], "approve": ["s1"]})
    assert done == [(5, "ada"), (150, "ada")]


async def test_a_background_turn_waits_for_the_role_and_only_its_user_can_watch_it(worker, done):
    client, other = await worker(refund(500)), await worker("It is back.")
    turn = frames(await client.post("/stream/", json={"message": "Refund", "background": True}))[-1]["result"]
    events = f"/events/{turn['correlation_id']}/"
    assert turn["pending"][0]["by"] == "supervisor"
    assert (await other.get(events, headers={"x-user": "sam"})).status_code == 404
    await supervise(other)
    assert (frames(await client.get(events))[-1]["result"]["reply"], done) == ("It is back.", PAID)


async def test_an_approver_who_leaves_does_not_cancel_the_users_turn():
    begun, left = asyncio.Event(), asyncio.Event()

    async def pay(amount):
        begun.set()
        await left.wait()

    async with asyncio.timeout(30), pipeline(**shop([], refund(500), "It is back.", handler=pay)) as app:
        name = (await app.run("Refund", user=ADA)).correlation_id
        answering = asyncio.create_task(app.resume(name, user=SAM, approve=["s1"]))
        await begun.wait()
        answering.cancel()
        await asyncio.sleep(0.05)
        left.set()
        await asyncio.wait([answering])
        assert (await app.poll(name, user=ADA)).reply == "It is back."


@pytest.mark.parametrize(("masks", "preview"), [({}, "Pay 500"), ({"amount": ["finance"]}, None)])
async def test_an_approver_gets_no_preview_of_arguments_that_are_masked_for_them(masks, preview):
    parts = shop([], refund(500), masks=masks, preview=lambda args, ctx: f"Pay {args['amount']}")
    async with pipeline(**parts) as app:
        await app.run("Refund", user=User("ada", ["finance"]))
        (waiting,) = await app.approvals(SAM)
    assert (waiting.pending[0].preview, "500" in waiting.reply) == (preview, bool(preview))


async def test_ag_ui_gets_each_verdict_and_no_interrupt_for_a_role(worker, done):
    client = await worker(refund(5), refund(2000), "No.", refund(500), "Hello.")
    ran, denied = ag_ui.of(await ag_ui.run(client, ag_ui.said("Refund")), "TOOL_CALL_RESULT", "content")
    events = await ag_ui.run(client, ag_ui.said("Refund less"))
    (waits,) = ag_ui.of(events, "TOOL_CALL_RESULT", "content")
    assert (ran, "The limit is 1,000." in denied, "awaiting_approval" in waits) == ("receipt 7", True, True)
    assert (events[-1].outcome.type, events[-1].result["pending"][0]["by"]) == ("success", "supervisor")
    assert (await ag_ui.run(client, ag_ui.said("yes")))[-1].result["reply"] == "Hello."
    await supervise(await worker("Done."))
    assert done == [(5, "ada"), *PAID]


async def test_closing_an_earlier_interrupt_of_ag_ui_leaves_the_request_with_the_role(worker, done):
    client = await worker(MAIL, refund(500), "Hello.", "Done.")
    (asked,) = (await ag_ui.run(client, ag_ui.said("Refund")))[-1].outcome.interrupts
    yes = [{"interruptId": asked.id, "status": "resolved", "payload": {"approved": True}}]
    closed = [{"interruptId": asked.id, "status": "cancelled"}]
    for resume in (yes, yes, closed):
        assert (await ag_ui.run(client, resume=resume))[-1].outcome.type == "success"
    call = {"id": asked.tool_call_id, "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    thread = {"id": "a", "role": "assistant", "toolCalls": [call]}, ag_ui.said("Hi")
    assert (await ag_ui.run(client, *thread, resume=closed))[-1].result["reply"] == "Hello."

    theirs = await ag_ui.post(client, user="sam", resume=yes)
    unknown = await ag_ui.post(client, user="sam", resume=[yes[0] | {"interruptId": "none:s2"}])
    assert (theirs.status_code, theirs.text, done) == (404, unknown.text, [])
    await supervise(client)
    assert done == PAID


async def calls(client):
    """The state of each call, as `useChat` loads the chat."""
    messages = (await client.get("/ai-sdk/chat/")).json()
    return [part["state"] for message in messages for part in message["parts"] if "toolCallId" in part]


@pytest.mark.parametrize(("approve", "state"), [(True, "output-available"), (False, "output-denied")])
async def test_use_chat_gets_each_verdict_and_no_approval_request_for_a_role(worker, done, approve, state):
    client = await worker(refund(5), refund(2000), "No.", refund(500), "Hello.")
    chunks = await ai_sdk.run(client, ai_sdk.said("Refund"))
    assert "The limit is 1,000." in ai_sdk.of(chunks, "tool-output-error", "errorText")[0]
    chunks = await ai_sdk.run(client, ai_sdk.said("Refund less", "m2"))
    waits = [chunk for chunk in chunks if chunk["type"] == "tool-input-available"][-1]
    assert (waits["providerExecuted"], waits["providerMetadata"]["toolaware"]["by"]) == (True, "supervisor")
    assert (ai_sdk.of(chunks, "tool-approval-request", "approvalId"), chunks[-1]["finishReason"]) == (
        [],
        "stop",
    )
    assert await calls(client) == ["output-available", "output-error", "input-available"]
    await ai_sdk.run(client, ai_sdk.said("yes", "m3"))
    assert (await calls(client))[-1] == "input-available"
    await supervise(await worker("Done."), approve)
    assert ((await calls(client))[-1], done[1:]) == (state, PAID * approve)


@pytest.mark.parametrize(
    ("text", "how"),
    [
        ("Refund", {"trigger": "regenerate-message"}),
        ("Other", {"messageId": "m1"}),
        ("yes", {"messageId": "m1"}),
    ],
)
async def test_an_edit_or_a_regenerate_leaves_the_request_with_the_role_and_in_the_chat(
    worker, done, text, how
):
    client = await worker(refund(500), "Hello.", "Done.")
    await ai_sdk.run(client, ai_sdk.said("Refund"))
    chunks = await ai_sdk.run(client, ai_sdk.said(text), **how)
    assert ("".join(ai_sdk.of(chunks, "text-delta", "delta")), await calls(client)) == (
        "Hello.",
        ["input-available"],
    )
    await supervise(client)
    assert done == PAID


async def test_in_use_chat_the_user_goes_first_and_is_not_asked_again(worker, done):
    client = await worker(MAIL, refund(500), "Done.")
    (asked,) = ai_sdk.of(
        await ai_sdk.run(client, ai_sdk.said("Refund")), "tool-approval-request", "approvalId"
    )
    for approved in (True, True, False):  # the later two are from a tab that is out of date
        chunks = await ai_sdk.run(client, ai_sdk.answered(asked, approved=approved))
        assert ai_sdk.of(chunks, "tool-approval-request", "approvalId") == []
        assert ai_sdk.of(chunks, "tool-input-available", "toolCallId") == [asked]  # so it is not sent again
    theirs = await ai_sdk.post(client, ai_sdk.answered(asked), user="sam")
    unknown = await ai_sdk.post(client, ai_sdk.answered("none:s2"), user="sam")
    assert (theirs.status_code, theirs.text, done) == (404, unknown.text, [])
    await supervise(client)
    assert done == PAID


@pytest.mark.parametrize("way", WAYS)
async def test_a_no_that_is_sent_again_does_not_decline_the_next_request(worker, way):
    client = await worker(refund(500), refund(600), "No.")
    _, (*_, turn) = await send(client, way, "message", {"message": "Refund"})
    await supervise(client)
    name = {"correlation_id": turn["correlation_id"]}
    assert (await send(client, way, "approve", name | {"decline": ["s1"]}, "sam"))[0] == 200
    for unclear in ({"approve": []}, {"approve": ["s2"], "decline": ["s2"]}):
        assert (await send(client, way, "approve", name | unclear, "sam"))[0] == 422
    assert [step["id"] for step in (await inbox(client))[0]["pending"]] == ["s2"]
    await send(client, way, "approve", name | {"decline": ["s2"]}, "sam")
    assert await inbox(client) == []
