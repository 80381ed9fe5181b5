"""The routes behind the chat, on real uvicorn with a scripted model."""

import asyncio
from contextlib import asynccontextmanager

from tests.support.chat_server import serving
from tests.support.turns import Clock, pipeline, scripted
from tests.support.viewer_page import TOKEN, mailer
from toolaware import tool
from toolaware.integrations.viewer import viewer_app
from toolaware.store import MemoryStore


@asynccontextmanager
async def chatting(turns):
    async with serving(viewer_app(turns, token=TOKEN), "/api/chats") as client:
        client.headers["authorization"] = f"Bearer {TOKEN}"
        yield client


def post(client, message, key, after=0):
    return client.post("/message/", json={"chat": "c", "key": key, "after": after, "message": message})


async def state(client, **seen):
    return (await client.get("/state/", params={"chat": "c", **seen})).json()


async def settled(client):
    async with asyncio.timeout(30):
        while (found := await state(client))["running"]:
            await asyncio.sleep(0.01)
    return found


async def test_a_repeated_message_is_taken_once():
    async with chatting(pipeline(scripted())) as client:
        for _ in range(2):
            assert (await post(client, "Hi", "k")).status_code == 202
            assert [message["content"] for message in (await settled(client))["messages"]] == ["Hi", "Done."]


async def test_a_yes_cannot_approve_a_request_that_the_page_has_not_shown():
    turns, sent = mailer("bob")
    await turns.run("Mail Bob", user="viewer", conversation_id="c")
    async with chatting(turns) as client:
        assert (await post(client, "ok", "k")).json()["error"]["code"] == "unseen_request"
        assert sent == []
        await post(client, "ok", "k", after=2)
        await settled(client)
    assert sent == ["bob"]


async def test_an_answer_from_a_tab_that_is_behind_adds_nothing():
    turns, sent = mailer("bob")
    turn = (await turns.run("Mail Bob", user="viewer", conversation_id="c")).correlation_id
    await turns.resume(turn, user="viewer", approve=["s1"])
    async with chatting(turns) as client:
        late = {"chat": "c", "key": "k", "after": 2, "correlation_id": turn, "approve": []}
        await client.post("/answer/", json=late)
        found = await settled(client)
    assert (found["messages"][-1]["status"], found["unsaved"], sent) == ("completed", [], ["bob"])


async def test_a_turn_that_was_resumed_elsewhere_is_running_and_waits_no_more():
    begun, may_end = asyncio.Event(), asyncio.Event()

    @tool
    async def send() -> None:
        """Send."""
        begun.set()
        await may_end.wait()

    turns = pipeline(scripted(("send", {})), [send], {"confirm": ["send"]})
    paused = await turns.run("Send", user="viewer", conversation_id="c")
    resumed = asyncio.create_task(turns.resume(paused.correlation_id, user="viewer", approve=["s1"]))
    await begun.wait()
    async with chatting(turns) as client:
        found = await state(client)
        may_end.set()
        await resumed
        assert (found["running"]["correlation_id"], found["approvals"]) == (paused.correlation_id, [])
        assert (await state(client))["messages"][-1]["status"] == "completed"


async def test_a_shutdown_lets_a_write_finish_and_stores_its_turn():
    begun, may_end = asyncio.Event(), asyncio.Event()

    @tool
    async def send() -> None:
        """Send."""
        begun.set()
        await may_end.wait()

    app = viewer_app(turns := pipeline(scripted(("send", {})), [send]), token=TOKEN)
    async with serving(app, "/api/chats") as client:
        client.headers["authorization"] = f"Bearer {TOKEN}"
        async with app.router.lifespan_context(app):
            await post(client, "Send", "k")
            await begun.wait()
            asyncio.get_running_loop().call_later(0.05, may_end.set)
        reply = (await turns.conversations.messages("c", user="viewer"))[-1]
    assert (reply.status, reply.tool_results[0].success) == ("cancelled", True)


async def test_a_chat_runs_one_turn_at_a_time():
    may_end = asyncio.Event()

    async def write(call):
        await may_end.wait()
        return "Done."

    async with chatting(pipeline(scripted(composer=write))) as client:
        await post(client, "One", "1")
        refused = await post(client, "Two", "2")
        may_end.set()
        assert (refused.status_code, len((await settled(client))["messages"])) == (409, 2)


async def test_another_users_conversation_is_neither_listed_shown_nor_joined():
    await (turns := pipeline(scripted())).run("Mine", user="eve", conversation_id="c")
    async with chatting(turns) as client:
        assert (await post(client, "Hi", "k")).status_code == 404
        assert ((await state(client))["messages"], (await client.get("/")).json()["chats"]) == ([], [])


async def test_with_the_store_down_a_reply_is_shown_as_unsaved_and_the_rest_as_unknown():
    class Down(MemoryStore):
        async def get_conversation(self, conversation_id):
            raise ConnectionError

        async def add_conversation(self, conversation):
            raise ConnectionError

    async with chatting(pipeline(scripted(), store=Down())) as client:
        await post(client, "Hi", "k")
        found = await settled(client)
    assert (found["messages"], found["approvals"]) == (None, None)
    assert [message["content"][:5] for message in found["unsaved"]] == ["Hi", "Done."]


async def test_conversations_are_listed_in_pages_by_their_first_message():
    turns = pipeline(scripted(), clock=(clock := Clock()))
    for number in (*range(21), 0):
        clock.advance(minutes=1)
        await turns.run(f"At {clock.now:%M}", user="viewer", conversation_id=f"c{number}")
    async with chatting(turns) as client:
        first = (await client.get("/")).json()
        second = (await client.get("/", params={"offset": first["next"]})).json()
    assert [chat["title"] for chat in first["chats"][:2] + second["chats"]] == ["At 01", "At 21", "At 02"]
    assert second["next"] is None
