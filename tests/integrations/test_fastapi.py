"""The chat routes on real uvicorn, with a scripted model."""

import asyncio
import json
from contextlib import asynccontextmanager
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import OAuth2PasswordBearer
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.support.chat_server import frames, host, serving
from tests.support.turns import KEY, NEEDS_TOOLS, NO_TOOLS, pipeline, prompt, scripted
from tests.support.wire import Answer, Wire
from toolaware import Agent, ConfigError, EngineUnavailable, ToolContext, User, tool
from toolaware.guards import Block, RateLimiter
from toolaware.integrations.fastapi import chat_router, streaming
from toolaware.phases import ConcurrentToolRunner
from toolaware.store import MemoryStore

HI = {"message": "Hi"}
BOB = {"x-user": "bob"}
CLOSE = {"connection": "close"}
JSON = {"content-type": "application/json"}
SECRET = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"
ROUTES = [
    ("POST", "/", HI),
    ("POST", "/stream/", HI),
    ("GET", "/poll/c/", None),
    ("GET", "/events/t/", None),
    ("POST", "/approve/", {"correlation_id": "t", "approve": []}),
    ("POST", "/approve/stream/", {"correlation_id": "t", "approve": []}),
    ("POST", "/cancel/", {"correlation_id": "t"}),
    ("POST", "/feedback/", {"correlation_id": "t", "rating": 1}),
    ("GET", "/approvals/", None),
    ("GET", "/sign-in/x", None),
    ("POST", "/sign-in/", {"url": "x"}),
    ("GET", "/tools/", None),
    ("GET", "/agents/", None),
    ("GET", "/models/", None),
    (
        "POST",
        "/ag-ui/",
        {"threadId": "t", "runId": "r", "messages": [{"id": "1", "role": "user", "content": "Hi"}]},
    ),
    (
        "POST",
        "/ai-sdk/",
        {"id": "c", "messages": [{"id": "1", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}]},
    ),
    ("GET", "/ai-sdk/c/", None),
    ("GET", "/ai-sdk/c/stream", None),
]
TURN_ROUTES = {route: body for _, route, body in ROUTES if route in ("/", "/stream/", "/ag-ui/", "/ai-sdk/")}


@tool(read_only=True)
def look(ctx: ToolContext) -> dict:
    """Look something up."""
    return {"deps": ctx.deps, "note": f"use {SECRET}"}


class Slow:
    """A tool that runs until it is released."""

    def __init__(self, read_only):
        self.started, self.release, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.turn_cancelled, self.log = asyncio.Event(), []

        @tool(name="slow", read_only=read_only)
        async def slow() -> str:
            """Take a while."""
            self.started.set()
            try:
                await self.release.wait()
            except asyncio.CancelledError:
                self.cancelled.set()
                raise
            self.log.append("finished")
            return "ok"

        self.pipeline = pipeline(scripted(("slow", {})), [slow], runner=self)

    async def execute(self, turn, plan):
        try:
            return await ConcurrentToolRunner().execute(turn, plan)
        except asyncio.CancelledError:
            self.turn_cancelled.set()
            raise


def mail(**keywords):
    outbox = []

    @tool
    def send(to: str) -> str:
        """Send a mail."""
        outbox.append(to)
        return "sent"

    return pipeline(scripted(("send", {"to": "eve"})), [send], {"confirm": ["send"]}, **keywords), outbox


def socket(client, headers=None, **keywords):
    url = str(client.base_url).replace("http", "ws", 1) + "ws/"
    return connect(
        url, additional_headers={"x-user": "ada"} if headers is None else headers, proxy=None, **keywords
    )


async def until(ws, *types):
    while (frame := json.loads(await ws.recv()))["type"] not in types:
        pass
    return frame


@asynccontextmanager
async def raw(client, route, head, body=b""):
    """A request written by hand, whose connection closes with the block."""
    reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    lines = [
        f"POST /api/chat{route} HTTP/1.1",
        "host: test",
        "x-user: ada",
        "content-type: application/json",
        head,
    ]
    writer.write("\r\n".join(lines).encode() + b"\r\n\r\n" + body)
    try:
        yield reader
    finally:
        writer.transport.abort()


@asynccontextmanager
async def abandoned(client, route):
    if route == "ws":
        async with socket(client) as ws:
            await ws.send(json.dumps(HI))
            yield
    else:
        body = json.dumps(TURN_ROUTES[route]).encode()
        async with raw(client, route, f"content-length: {len(body)}", body):
            yield


async def test_a_conversation_gets_an_id_and_remembers():
    llm = scripted(("look", {}), price=(1, 1))
    async with serving(host(pipeline(llm, [look]), deps=lambda: "session")) as client:
        first = await client.post("/", json={"message": "My name is Ada"})
        body = first.json()
        await client.post("/", json={"message": "Who am I?", "conversation_id": body["conversation_id"]})
        polled = await client.get(f"/poll/{body['conversation_id']}/")
        later = await client.get(f"/poll/{body['conversation_id']}/?after=3")
    assert (first.status_code, body["status"]) == (200, "completed")
    assert [(m["role"], m["content"]) for m in body["messages"]] == [
        ("user", "My name is Ada"),
        ("assistant", "Done."),
    ]
    assert body["tool_results"][0]["result"]["deps"] == "session"
    assert "My name is Ada" in prompt(llm, "composer")
    assert polled.json().keys() == body.keys()
    assert polled.json()["correlation_id"] not in (None, body["correlation_id"])
    assert [[m["seq"] for m in r.json()["messages"]] for r in (polled, later)] == [[1, 2, 3, 4], [4]]
    for private in (SECRET, "cost_usd", "open_steps", "scripted", "rationale"):
        assert private not in first.text + polled.text


async def test_a_stream_adds_up_to_its_result_and_holds_no_secret():
    llm = scripted(("look", {}), composer="One\n\ndata: two \u2028 three")
    async with serving(host(pipeline(llm, [look]))) as client:
        response = await client.post("/stream/", json=HI)
    events = frames(response)
    assert {"phase_started", "tool_started", "tool_finished"} < {event["type"] for event in events}
    assert "".join(e["delta"] for e in events if e["type"] == "text") == events[-1]["result"]["reply"]
    assert events[-1]["result"]["reply"] == "One\n\ndata: two \u2028 three"
    assert SECRET not in response.text


async def test_a_silent_stream_is_kept_open_with_comments(monkeypatch):
    monkeypatch.setattr(streaming, "PING_SECONDS", 0.01)
    slow = Slow(read_only=True)
    async with serving(host(slow.pipeline)) as client, client.stream("POST", "/stream/", json=HI) as response:
        async for line in response.aiter_lines():
            if line == ": ping":
                slow.release.set()
    assert slow.log == ["finished"]


async def test_a_blocked_reply_is_in_messages():
    screened = pipeline(scripted(), screens=[lambda message, ctx: Block("Call 112.", "emergency")])
    async with serving(host(screened)) as client:
        bodies = [(await client.post("/", json={**HI, "background": b})).json() for b in (False, True)]
        bodies.append(frames(await client.post("/stream/", json=HI))[-1]["result"])
    assert {(b["status"], b["messages"][-1]["content"]) for b in bodies} == {("blocked", "Call 112.")}


@pytest.mark.parametrize("nobody", [None, "", " ", False, User(""), User(None)])
@pytest.mark.heavy
async def test_nobody_is_let_in_on_any_route(nobody):
    llm = scripted()
    app = host(pipeline(llm), user=lambda: nobody)
    async with serving(app) as client:
        assert {(await client.request(m, route, json=body)).status_code for m, route, body in ROUTES} == {401}
        with pytest.raises(InvalidStatus):
            await socket(client)
    assert llm.calls == []


def test_openapi_describes_every_route():
    document = host(pipeline(scripted())).openapi()
    assert len(document["paths"]) == len(ROUTES)
    chat, stream = (document["paths"][f"/api/chat{route}"]["post"] for route in ("/", "/stream/"))
    assert "ChatRequest" in str(chat["requestBody"]) and "ChatResponse" in str(chat["responses"]["200"])
    assert "ChatError" in str(stream["responses"]["4XX"]["content"]["application/json"])
    assert list(stream["responses"]["200"]["content"]) == ["text/event-stream"]


async def test_a_user_dependency_that_names_nobody_is_a_config_error(caplog):
    with pytest.raises(ConfigError, match="dependency"):
        chat_router(pipeline(scripted()), user=None)
    async with serving(host(pipeline(scripted()), user=lambda: {"name": "Ada"})) as client:
        assert (await client.post("/", json=HI)).status_code == 500
    assert "Return a User or an id" in caplog.text


async def test_another_users_ids_look_exactly_like_unknown_ones():
    paused, outbox = mail()
    async with serving(host(paused)) as client:
        turn = (await client.post("/", json=HI)).json()

        async def answers(conversation, correlation):
            ids = {"correlation_id": correlation}
            requests = [
                *(
                    ("POST", r, {"message": "yes", "conversation_id": conversation})
                    for r in ("/", "/stream/")
                ),
                ("POST", "/", {"message": "yes", "conversation_id": conversation, "background": True}),
                ("GET", f"/poll/{conversation}/", None),
                ("GET", f"/events/{correlation}/", None),
                *(("POST", r, {**ids, "approve": ["s1"]}) for r in ("/approve/", "/approve/stream/")),
                ("POST", "/cancel/", ids),
                ("POST", "/feedback/", {**ids, "rating": 1}),
            ]
            responses = [
                await client.request(m, route, json=body, headers=BOB) for m, route, body in requests
            ]
            return [(response.status_code, response.text) for response in responses]

        theirs = await answers(turn["conversation_id"], turn["correlation_id"])
        assert theirs == await answers("unknown", "unknown") == await answers("x" * 300, "x" * 300)
    assert {status for status, _ in theirs} == {404}
    assert outbox == []


async def test_approval_takes_only_step_ids_and_runs_once():
    paused, outbox = mail()
    async with serving(host(paused)) as client:
        turn = (await client.post("/", json=HI)).json()
        assert (
            (await client.get(f"/poll/{turn['conversation_id']}/")).json()["pending"] == turn["pending"] != []
        )
        answer = {"correlation_id": turn["correlation_id"], "approve": ["s1"]}
        edited = await client.post("/approve/", json={**answer, "args": {"to": "mallory"}})
        assert (edited.status_code, outbox) == (422, [])
        done = frames(await client.post("/approve/stream/", json=answer))[-1]["result"]
        again = (await client.post("/approve/", json=answer)).json()
    assert (done["status"], again["status"], outbox) == ("completed", "completed", ["eve"])


async def test_cancel_and_feedback():
    paused, outbox = mail()
    async with serving(host(paused)) as client:
        ids = {"correlation_id": (await client.post("/", json=HI)).json()["correlation_id"]}
        assert (await client.post("/cancel/", json=ids)).json()["status"] == "cancelled"
        await client.post("/approve/", json={**ids, "approve": ["s1"]})
        ratings = [
            (await client.post("/feedback/", json={**ids, "rating": r})).status_code for r in (-1, 6, True)
        ]
    assert (ratings, outbox) == ([204, 422, 422], [])
    assert (await paused.records.find()).turns[0].rating == -1


async def test_any_worker_answers_for_a_background_turn(tmp_path):
    release = asyncio.Event()
    loop = asyncio.get_running_loop()

    async def composer(call):
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(release.wait(), loop))
        return "Done."

    shared = {
        "store": f"sqlite:///{tmp_path}/turns.db",
        "secret_key": KEY,
        "deps_factory": lambda user: "own",
    }
    async with (
        pipeline(scripted(("look", {}), composer=composer), [look], **shared) as one,
        pipeline(scripted(composer="Later."), **shared) as two,
        serving(host(one, deps=lambda: "the request's")) as first,
        serving(host(two)) as second,
    ):
        started = await first.post("/", json={**HI, "background": True})
        conversation, correlation = started.json()["conversation_id"], started.json()["correlation_id"]
        assert (started.status_code, (await second.get(f"/poll/{conversation}/")).json()["status"]) == (
            202,
            "pending",
        )
        async with second.stream("GET", f"/events/{correlation}/"):
            pass  # a watcher that leaves cancels nothing
        release.set()
        events = frames(await second.get(f"/events/{correlation}/"))
        polled = (await second.get(f"/poll/{conversation}/")).json()
        await second.post("/", json={**HI, "conversation_id": conversation})
        assert (await first.get(f"/poll/{conversation}/")).json()["reply"] == "Later."
        assert (
            frames(await second.post("/stream/", json={**HI, "background": True}))[-1]["result"]["reply"]
            == "Later."
        )
    assert "tool_started" in [event["type"] for event in events]
    assert (polled["status"], polled["messages"][-1]["content"]) == ("completed", "Done.")
    assert polled["tool_results"][0]["result"]["deps"] == "own"


async def test_models_and_agents_come_only_from_the_hosts_lists():
    allowed = {"ada": ["small", "big"], "bob": ["small"]}

    async def agents(user):
        return ["7", "old"]

    models = {name: scripted(composer=name) for name in ("small", "big")}
    listed = [Agent("7", "Private words.", tools=[]), Agent("old", active=False), Agent("staff")]
    chat = pipeline(scripted(), [look], models=models, agents=listed)
    async with serving(host(chat, models=lambda user: allowed[user.id], agents=agents)) as client:
        assert (await client.get("/models/", headers=BOB)).json() == [{"id": "small"}]
        assert (await client.get("/agents/")).json() == [{"id": "7"}]
        assert (await client.get("/tools/")).json() == [
            {"id": "look", "description": "Look something up.", "read_only": True}
        ]
        assert (await client.get("/tools/?agent_id=7")).json() == []
        refused = [{"model_id": m} for m in ("big", "local", "")] + [
            {"agent_id": a} for a in ("old", "staff", "x")
        ]
        for choice in refused:
            assert (await client.post("/", json={**HI, **choice}, headers=BOB)).status_code == 404
        turn = (await client.post("/", json={**HI, "model_id": "big", "agent_id": 7})).json()
        assert turn["reply"] == "big" and "Private words." in prompt(models["big"], "composer")
        allowed["ada"] = ["small"]
        again = {**HI, "conversation_id": turn["conversation_id"]}
        assert (await client.post("/", json=again)).json()["error"]["code"] == "unknown_model"
        assert (await client.post("/", json={**again, "model_id": "small"})).json()["reply"] == "small"


async def test_with_no_list_no_agent_can_be_named():
    async with serving(host(pipeline(scripted()))) as client:
        assert (await client.post("/", json={**HI, "agent_id": "admin"})).status_code == 404


async def test_bad_bodies_are_refused_by_cause_and_never_echoed():
    cases = [
        (b'{"message": "PRIVATE', 400, "invalid_json"),
        (b'{"message": "PRIVATE\xff"}', 400, "invalid_json"),
        (b'{"message": "PRIVATE", "n": ' + b"9" * 5000 + b"}", 400, "invalid_json"),
        (b"[" * 100_000, 400, "body_too_deep"),
        (b'{"message": "PRIVATE", "x": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "body_too_deep"),
        (b"", 422, "invalid_request"),
        (b'["PRIVATE"]', 422, "invalid_request"),
        (b'{"message": {"PRIVATE": 1}}', 422, "invalid_request"),
        (b'{"message": " "}', 422, "empty_message"),
        (b'{"message": "' + b"PRIVATE " * 13_000 + b'"}', 413, "message_too_long"),
    ]
    llm = scripted()
    async with serving(host(pipeline(llm))) as client:
        for route in ("/", "/stream/"):
            for body, status, code in cases:
                response = await client.post(route, content=body, headers=JSON)
                assert (response.status_code, response.json()["error"]["code"]) == (status, code)
                assert "PRIVATE" not in response.text
        for headers in ({}, {"content-type": "text/plain"}):
            assert (await client.post("/", content=json.dumps(HI), headers=headers)).status_code == 415
        extra = await client.post("/approve/", json={"correlation_id": "t", "approve": [], "PRIVATE": 1})
        assert extra.status_code == 422 and "PRIVATE" not in extra.text
        assert llm.calls == []
        odd = b'\xef\xbb\xbf{"message": "a\\u0000\\ud83d", "x": ' + b"[" * 63 + b"]" * 63 + b"}\r\n"
        assert (await client.post("/", content=odd, headers=JSON)).json()["status"] == "completed"


@pytest.mark.parametrize(
    ("head", "start"),
    [("content-length: 1001", b""), ("transfer-encoding: chunked", b"%x\r\n%s\r\n" % (1001, b" " * 1001))],
)
async def test_an_oversized_body_is_refused_before_its_end_is_sent(head, start):
    async with (
        serving(host(pipeline(scripted()), max_body_bytes=1000)) as client,
        raw(client, "/", head, start) as reader,
    ):
        assert b" 413 " in await reader.readline()


async def test_a_rate_limit_is_a_429_before_any_stream_starts():
    async with serving(host(pipeline(scripted(), rate_limiter=RateLimiter(turns="1/hour")))) as client:
        await client.post("/", json=HI)
        for route, body in [*TURN_ROUTES.items(), ("/", {**HI, "background": True})]:
            response = await client.post(route, json=body)
            assert response.status_code == 429 and 3500 < int(response.headers["retry-after"]) <= 3600
            assert "Too many requests" in response.json()["messages"][0]["content"]


async def test_without_the_store_a_turn_answers_and_the_rest_is_a_503():
    async def down(*args, **keywords):
        raise OSError("PRIVATE")

    store = MemoryStore()
    async with serving(host(pipeline(scripted(), store=store))) as client:
        conversation = (await client.post("/", json=HI)).json()["conversation_id"]
        store.get_conversation = store.save_turn = down
        turn = (await client.post("/", json={**HI, "conversation_id": conversation})).json()
        unsaved = (await client.post("/", json=HI)).json()
        refused = [
            await client.get(f"/poll/{conversation}/"),
            await client.post("/", json={**HI, "background": True}),
        ]
    assert (turn["status"], turn["reply"][:5], turn["conversation_id"]) == ("degraded", "Done.", conversation)
    assert unsaved["status"] == "degraded"
    assert [(r.status_code, "PRIVATE" in r.text) for r in refused] == [(503, False)] * 2


async def test_an_engine_that_takes_nothing_is_a_503():
    class Away:
        durable = False

        async def start(self, *args):
            raise EngineUnavailable("away")

    async with serving(host(pipeline(scripted(), engine=Away()))) as client:
        response = await client.post("/", json={**HI, "background": True})
    assert (response.status_code, response.json()["error"]["code"]) == (503, "engine_unavailable")


@pytest.mark.parametrize("route", [*TURN_ROUTES, "ws"])
async def test_a_disconnect_cancels_a_read(route):
    slow = Slow(read_only=True)
    async with serving(host(slow.pipeline)) as client:
        async with abandoned(client, route):
            await slow.started.wait()
        await slow.cancelled.wait()
    assert [turn.status for turn in (await slow.pipeline.records.find()).turns] == ["cancelled"]


@pytest.mark.parametrize("route", ["/", "/stream/"])
async def test_a_disconnect_hangs_up_on_the_model(route):
    asked, loop = asyncio.Event(), asyncio.get_running_loop()

    def hang(request):
        loop.call_soon_threadsafe(asked.set)
        return Answer("Once upon", fault="hang")

    with Wire(hang) as wire:
        async with serving(host(pipeline(wire.llm("openai")))) as client:
            async with abandoned(client, route):
                await asked.wait()
            assert await asyncio.to_thread(wire.idle.wait, 20)


@pytest.mark.parametrize("middleware", [False, True])
@pytest.mark.parametrize("route", [*TURN_ROUTES, "ws"])
async def test_after_a_disconnect_a_write_finishes_with_its_deps_open_and_is_recorded(
    route, middleware, caplog
):
    slow = Slow(read_only=False)

    async def session():
        yield
        slow.log.append("deps closed")

    app = host(slow.pipeline, deps=session)
    if middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))
    async with serving(app) as client:
        async with abandoned(client, route):
            await slow.started.wait()
        await slow.turn_cancelled.wait()
        await client.get("/agents/")  # time for the handler to return, if it wrongly would
        slow.release.set()
    (turn,) = (await slow.pipeline.records.find()).turns
    events = await slow.pipeline.audit(turn.correlation_id)
    assert (turn.status, slow.log) == ("cancelled", ["finished", "deps closed"])
    assert [event.data["success"] for event in events if event.kind == "tool_finished"] == [True]
    assert "Traceback" not in caplog.text


async def test_a_socket_asks_the_hosts_http_auth_for_every_frame():
    tokens = {"t1": "ada"}

    def bearer(token: Annotated[str, Depends(OAuth2PasswordBearer("login"))]):
        if token not in tokens:
            raise HTTPException(401, "Signed out.")
        return tokens[token]

    paused, outbox = mail()
    outer = FastAPI()
    outer.mount("/v2", host(paused, user=bearer))
    async with serving(outer, "/v2/api/chat") as client:
        with pytest.raises(InvalidStatus):
            await socket(client, {})
        async with socket(client, {"authorization": "Bearer t1"}) as ws:
            await ws.send(json.dumps(HI))
            turn = (await until(ws, "done", "error"))["result"]
            await ws.send(
                json.dumps({"type": "approve", "correlation_id": turn["correlation_id"], "approve": ["s1"]})
            )
            assert ((await until(ws, "done", "error"))["result"]["status"], outbox) == ("completed", ["eve"])
            tokens.clear()
            await ws.send(json.dumps(HI))
            assert json.loads(await ws.recv()) == {
                "type": "error",
                "http_status": 401,
                "detail": "Signed out.",
            }


async def test_a_socket_refuses_other_sites():
    async with serving(host(pipeline(scripted()), origins=["https://app.example"])) as client:
        for origin in (
            "https://other.example",
            "https://app.example.other.example",
            "http://127.0.0.1:1",
            "null",
        ):
            with pytest.raises(InvalidStatus, match="403"):
                await socket(client, origin=origin)
        for origin in ("https://app.example", f"http://127.0.0.1:{client.base_url.port}"):
            async with socket(client, origin=origin):
                pass


async def test_a_socket_outlives_bad_frames_limits_its_turns_and_cancels():
    slow = Slow(read_only=True)
    bad = {"{": 400, "[" * 900: 400, "[]": 422, '{"type": []}': 422, '{"message": 1}': 422, b" " * 1001: 413}
    async with serving(host(slow.pipeline, max_body_bytes=1000)) as client, socket(client) as ws:
        for frame, status in bad.items():
            await ws.send(frame)
            assert json.loads(await ws.recv())["http_status"] == status
        await ws.send(json.dumps(HI))
        started = await until(ws, "tool_started")
        for _ in range(8):
            await ws.send(json.dumps(HI))
        assert (await until(ws, "error"))["error"]["code"] == "socket_busy"
        await ws.send(json.dumps({"type": "cancel", "correlation_id": started["correlation_id"]}))
        done = (await until(ws, "done"))["result"]
    assert (done["correlation_id"], done["status"]) == (started["correlation_id"], "cancelled")


async def test_a_fault_after_a_stream_began_ends_it_with_an_error_and_reaches_the_log(caplog):
    async with serving(host(pipeline(scripted(composer=ConfigError("PRIVATE"))))) as client:
        own, ag_ui = [
            await client.post(r, json=TURN_ROUTES[r], headers=CLOSE) for r in ("/stream/", "/ag-ui/")
        ]
    assert (frames(own)[-1]["http_status"], frames(ag_ui)[-1]["type"]) == (500, "RUN_ERROR")
    assert "PRIVATE" in caplog.text and "PRIVATE" not in own.text + ag_ui.text


@pytest.mark.parametrize("audit", [True, False])
async def test_any_worker_polls_a_turn_that_wrote_as_its_conversation_holds_it(audit):
    llm = scripted(("send", {}), composer="Sent to eve@example.com.")
    shared = {"store": MemoryStore(), "audit": audit}
    turn = await pipeline(llm, [tool(name="send")(lambda: "eve@example.com")], **shared).run(
        "Send", user="ada", conversation_id="c"
    )
    async with serving(host(pipeline(scripted(), **shared))) as client:
        polled = (await client.get("/poll/c/")).json()
    assert (polled["reply"], polled["tool_results"][0]["result"]) == (turn.reply, "eve@example.com")


@pytest.mark.parametrize(("keep", "reply"), [(0, ""), (2, "Hello.")])
@pytest.mark.parametrize("background", [False, True])
async def test_a_turn_that_was_rewound_is_not_polled(background, keep, reply):
    llm = scripted(("send", {}), router=[NO_TOOLS, NEEDS_TOOLS], composer=["Hello.", "Done."])
    turns = pipeline(llm, [tool(name="send")(lambda: "sent")])
    await turns.run("Hi", user="ada", conversation_id="c")
    async with serving(host(turns)) as client:
        await client.post("/stream/", json={**HI, "conversation_id": "c", "background": background})
        assert (await client.get("/poll/c/")).json()["reply"] == "Done."
        await turns.conversations.rewind("c", user="ada", keep=keep)
        assert (await client.get("/poll/c/")).json()["reply"] == reply
