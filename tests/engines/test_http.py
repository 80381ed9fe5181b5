"""The background routes, on both engines."""

from tests.support.chat_server import frames, host, serving
from tests.support.temporal import Gate
from tests.support.turns import scripted
from toolaware import tool

HI = {"message": "Hi", "background": True}


async def test_a_background_turn_is_watched_approved_and_polled_through_another_server(site):
    sent = []

    @tool
    def send() -> None:
        """Send the mail."""
        sent.append(1)

    parts = {"llm": scripted(("send", {})), "tools": [send], "gate": {"confirm": ["send"]}}
    async with (
        serving(host(await site.app(**parts))) as one,
        serving(host(await site.process(**parts))) as two,
    ):
        started = await one.post("/", json=HI)
        turn_id, conversation = started.json()["correlation_id"], started.json()["conversation_id"]
        paused = frames(await two.get(f"/events/{turn_id}/"))[-1]["result"]
        assert (started.status_code, paused["status"], sent) == (202, "needs_approval", [])
        events = frames(
            await two.post("/approve/stream/", json={"correlation_id": turn_id, "approve": ["s1"]})
        )
        polled = (await one.get(f"/poll/{conversation}/")).json()
    assert [event["tool_id"] for event in events if event["type"] == "tool_finished"] == ["send"]
    assert (polled["status"], polled["messages"][-1]["content"], sent) == ("completed", "Done.", [1])


async def test_a_background_turn_is_cancelled_by_its_user_alone(site):
    gate = Gate()
    async with serving(host(await site.app(scripted(composer=gate.__call__), lease=3))) as client:
        turn = {"correlation_id": (await client.post("/", json=HI)).json()["correlation_id"]}
        await gate.reached()
        assert (await client.post("/cancel/", json=turn, headers={"x-user": "bob"})).status_code == 404
        assert (await client.post("/cancel/", json=turn)).json()["status"] == "cancelled"
