"""What a tool asks of the user, on each chat route."""

import json

import pytest

from tests.integrations import test_ag_ui as ag_ui
from tests.integrations import test_ai_sdk as ai_sdk
from tests.integrations.test_fastapi import socket, until
from tests.support.chat_server import host, serving
from tests.support.turns import pipeline, scripted
from toolaware import ToolContext, tool
from toolaware.tools import NeedsUser

SEATS = {"type": "object", "properties": {"seats": {"type": "integer"}}, "required": ["seats"]}
LINK = f"https://example.com/pay?key={ai_sdk.SECRET[:-1]}x"


def desk():
    """Its tool asks for a form, and then for a visit to a link."""
    booked = []

    @tool
    def book(ctx: ToolContext) -> str:
        """Book a table."""
        if ctx.answer is None:
            raise NeedsUser("How many?", form=SEATS)
        if ctx.answer.state is None:
            raise NeedsUser("Pay here.", url=LINK, state=ctx.answer.values)
        booked.append(ctx.answer.state["seats"])
        return "booked"

    return host(pipeline(scripted(("book", {})), [book])), booked


def code(response):
    return response.status_code, response.json()["error"]["code"]


async def test_over_http_and_a_socket():
    app, booked = desk()
    async with serving(app) as client, socket(client) as ws:
        turn = (await client.post("/", json={"message": "Book"})).json()
        ids, form = {"correlation_id": turn["correlation_id"]}, turn["pending"][0]["request"]["id"]
        assert code(await client.post("/approve/", json=ids)) == (422, "invalid_request")
        for route in ("/approve/", "/approve/stream/"):
            for bad in ({"approve": ["s1"]}, {"answers": {form: {"seats": "many"}}}):
                assert code(await client.post(route, json=ids | bad)) == (422, "invalid_answer")
        turn = (await client.post("/approve/", json=ids | {"answers": {form: {"seats": 4}}})).json()
        link = turn["pending"][0]["request"]
        await ws.send(json.dumps({"type": "approve", **ids, "answers": {link["id"]: {}}}))
        assert (await until(ws, "done", "error"))["result"]["status"] == "completed"
    assert (link["url"], booked) == (LINK, [4])


@pytest.mark.parametrize("status", ["resolved", "cancelled"])
async def test_over_ag_ui(status):
    def answer(interrupt, status="resolved", **fields):
        return {"resume": [{"interruptId": interrupt.id, "status": status, **fields}]}

    app, booked = desk()
    async with serving(app) as client:
        (form,) = (await ag_ui.run(client, ag_ui.said("Book")))[-1].outcome.interrupts
        assert (form.reason, form.response_schema) == ("input_required", SEATS)
        for bad in ({"approved": True}, True):
            assert (await ag_ui.post(client, **answer(form, payload=bad))).status_code == 422
        for _ in range(2):  # the second time it is late, and answers nothing
            events = await ag_ui.run(client, **answer(form, payload={"seats": 4}))
            (link,) = events[-1].outcome.interrupts
            assert LINK in link.message and ag_ui.of(events, "TOOL_CALL_START", "tool_call_id") == []
        events = await ag_ui.run(client, **answer(link, status))
        assert ag_ui.of(events, "TOOL_CALL_RESULT", "tool_call_id") == [form.tool_call_id]
    assert booked == [4] * (status == "resolved")


@pytest.mark.parametrize(
    ("approved", "end"), [(True, "tool-output-available"), (False, "tool-output-denied")]
)
async def test_over_use_chat(approved, end):
    app, booked = desk()
    async with serving(app) as client:
        asked = await ai_sdk.run(client, ai_sdk.said("Book"))
        (form,), about = ai_sdk.requests(asked), asked[-4]["providerMetadata"]["toolaware"]
        assert about["request"]["form"] == SEATS
        assert code(await ai_sdk.post(client, ai_sdk.answered(form))) == (422, "invalid_answer")
        call = asked[-4]["toolCallId"]
        assert ai_sdk.requests(await ai_sdk.run(client, ai_sdk.answered(call))) == [form]
        for _ in range(2):
            chunks = await ai_sdk.run(client, ai_sdk.answered(form), answers={form: {"seats": 4}})
            (link,) = ai_sdk.requests(chunks)
        parts = (await client.get("/ai-sdk/chat/")).json()[-1]["parts"]
        (part,) = (part for part in parts if part["type"] == "tool-book")
        assert (part["approval"]["id"], part["callProviderMetadata"]["toolaware"]["request"]["url"]) == (
            link,
            LINK,
        )
        chunks = await ai_sdk.run(client, ai_sdk.answered(link, approved=approved))
        assert ai_sdk.of(chunks, end, "toolCallId") == [call]
    assert booked == [4] * approved
