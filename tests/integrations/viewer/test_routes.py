"""Who may read what through the viewer's routes, on real uvicorn with a scripted model."""

import re

import pytest
from fastapi import Depends, FastAPI, Request

from tests.support.chat_server import serving
from tests.support.turns import Clock, pipeline, scripted
from toolaware import ConfigError, User
from toolaware.integrations.viewer import inspector_router, viewer_app

TOKEN = "t" * 16
BEARER = {"authorization": f"Bearer {TOKEN}"}


def signed_in(request: Request):
    name = request.headers["x-user"]
    return User(name, roles=["auditor"]) if name == "eve" else name


def host(turns, **options):
    app = FastAPI()
    app.include_router(inspector_router(turns, user=signed_in, **options))
    return app


def ids(response):
    return [turn["correlation_id"] for turn in response.json()["turns"]]


@pytest.mark.parametrize("token", ["", "t" * 15, None, "with a space in the middle", "é" * 16, TOKEN + "\n"])
def test_a_token_that_is_short_or_would_not_survive_an_address_is_refused(token):
    with pytest.raises(ConfigError, match="token_urlsafe"):
        viewer_app(pipeline(scripted()), token=token)


def test_a_missing_user_is_refused_at_the_start():
    with pytest.raises(ConfigError, match="needs a user"):
        viewer_app(pipeline(scripted()), token=TOKEN, user="")
    with pytest.raises(ConfigError, match="no Depends"):
        inspector_router(pipeline(scripted()), user=Depends(signed_in))


@pytest.mark.heavy
async def test_every_data_route_needs_the_token():
    llm = scripted()
    app = viewer_app(pipeline(llm), token=TOKEN)
    routes = [("GET", "/api/turns/"), ("GET", "/api/turn/?correlation_id=a")]
    routes += [("GET", "/api/chats/"), ("GET", "/api/chats/state/?chat=a")]
    routes += [("POST", f"/api/chats/{name}/") for name in ("message", "answer", "stop")]
    routes += [(verb, path) for path, verbs in app.openapi()["paths"].items() for verb in verbs]
    routes.remove(("get", "/api/chat/sign-in/{issuer}"))  # it only sends the browser on to the page
    assert len(routes) > 10
    wrong = [b"", TOKEN.encode(), f"Bearer {TOKEN}t".encode(), "Bearer é".encode()]
    async with serving(app, "") as client:
        for verb, path in routes:
            for header in wrong:
                response = await client.request(verb, path, json={}, headers={"authorization": header})
                assert response.status_code == 401, path
        assert (await client.get("/openapi.json")).status_code == 404
    assert llm.calls == []


async def test_the_token_shows_all_turns_and_chats_as_the_given_user_with_no_added_role():
    turns = pipeline(scripted())
    await turns.run("Hi", user="bob", correlation_id="bobs")
    async with serving(viewer_app(turns, token=TOKEN, user="ada"), "/api") as client:
        mine = (await client.post("/chat/", json={"message": "Hi"}, headers=BEARER)).json()["correlation_id"]
        assert ids(await client.get("/turns/", headers=BEARER)) == [mine, "bobs"]
    started = (await turns.audit(mine))[0]
    assert (started.user_id, started.data["user"]["roles"]) == ("ada", [])


async def test_without_chat_there_is_no_chat_route():
    async with serving(viewer_app(pipeline(None), token=TOKEN, chat=False), "/api") as client:
        assert (await client.post("/chat/", json={"message": "Hi"}, headers=BEARER)).status_code == 404
        assert ids(await client.get("/turns/", headers=BEARER)) == []


async def test_behind_a_login_people_see_only_their_own_turns_unless_they_are_auditors():
    turns = pipeline(scripted())
    for name in ("ada", "bob"):
        await turns.run("Hi", user=name, correlation_id=name)
    async with serving(host(turns, prefix="/staff/turns/"), "/staff/turns/api") as client:
        assert ids(await client.get("/turns/")) == ["ada"]
        assert ids(await client.get("/turns/?user=bob")) == []
        foreign, missing = [await client.get(f"/turn/?correlation_id={name}") for name in ("bob", "nobody")]
        assert (foreign.status_code, foreign.text) == (404, missing.text)
        assert (await client.get("/turns/", headers={"x-user": ""})).status_code == 401
        client.headers["x-user"] = "eve"
        assert ids(await client.get("/turns/")) == ["bob", "ada"]
        assert (await client.get("/turn/?correlation_id=bob")).json()["events"][0]["user_id"] == "bob"


@pytest.mark.parametrize(
    "query",
    [
        "status=fine",
        "since=soon",
        "since=2027-01-01T00:00",
        "until=0001-01-01T00:00%2B14:00",
        "cursor=x",
        "user=" + "a" * 1001,
    ],
    ids=lambda query: query[:25],
)
async def test_a_bad_filter_is_refused_by_name(query):
    async with serving(host(pipeline(None)), "/inspector/api") as client:
        response = await client.get(f"/turns/?{query}")
    assert response.status_code == 422
    assert query.partition("=")[0] in response.json()["detail"]


async def test_values_that_json_lacks_are_served(tmp_path):
    def odd() -> dict:
        """Give odd values."""
        return {"nan": float("nan"), "bytes": b"\xff", "text": "\ud800\0"}

    store = f"sqlite:///{tmp_path}/turns.db"
    async with pipeline(scripted(("odd", {})), [odd], store=store, clock=Clock()) as turns:
        await turns.run("Hi \ud800", user="ada", correlation_id="../a/b?c", metadata={"odd": "\ud800"})
        async with serving(host(turns), "/inspector/api") as client:
            assert ids(await client.get("/turns/")) == ["../a/b?c"]
            record = (await client.get("/turn/", params={"correlation_id": "../a/b?c"})).json()
    assert record["events"][-1]["data"]["status"] == "completed"


async def test_the_page_and_all_it_loads_come_from_the_package_under_a_strict_policy():
    async with serving(host(pipeline(None)), "/inspector") as client:
        seen, waiting = set(), {"/"}
        while waiting:
            seen.add(path := waiting.pop())
            response = await client.get(path)
            assert response.status_code == 200
            assert response.headers["content-security-policy"].startswith(
                "default-src 'none'; script-src 'self';"
            )
            assert "innerHTML" not in response.text
            # The parser has addresses in its banner and its patterns. The browser's tests see that none is loaded.
            assert "vendor" in path or not re.search(r"https?://(?!www.w3.org/2000/svg)", response.text)
            waiting |= {
                f"/static/{name}" for name in re.findall(r'"(?:static|\.)/([\w./-]+)"', response.text)
            } - seen
        assert {"/static/reply.js", "/static/vendor/markdown-it.js"} <= seen
        assert "Permission is hereby granted" in (await client.get("/static/vendor/LICENSES.txt")).text
        for path in ("/static/index.html", "/static/..%2Froutes.py"):
            assert (await client.get(path)).status_code == 404
