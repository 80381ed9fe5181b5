import asyncio
import gzip
import json
import socket
import tracemalloc

import pytest

from tests.support.http_recorder import JSON, serving
from toolaware.dto.people import User
from toolaware.errors import ConfigError, OutcomeUnknown, ToolError
from toolaware.tools import HTTPTool
from toolaware.tools.context import ToolContext

TOKEN = "tok" + "en-of-ada-123"


@pytest.fixture
def server():
    with serving() as server:
        yield server


def takes(*names):
    return {"type": "object", "properties": {name: {} for name in names}}


async def call(tools, context=None, **args):
    (tool,) = tools
    args = tool.tidy(args)
    assert tool.problems(args) == []
    return await tool.handler(**tool.keywords(args, context or ToolContext(User("ada"))))


async def test_arguments_are_encoded_into_path_and_query(server):
    tools = HTTPTool(
        "find", server.url + "/items/{id}?v=2&in={shelf}", parameters=takes("q", "tag", "new", "no")
    )
    result = await call(
        tools, id="a b?c#d@é", shelf="x&v=3", q="1&v=3\r\n", tag=["a", "b"], new=True, no=None
    )
    assert result == {"status": 200, "body": {"ok": True}, "truncated": False}
    assert server.seen[0].path == (
        "/items/a%20b%3Fc%23d%40%C3%A9?v=2&in=x%26v%3D3&q=1%26v%3D3%0D%0A&tag=a&tag=b&new=true"
    )
    (tool,) = tools
    assert (tool.read_only, tool.open_world, tool.origin) == (True, True, f"http:{server.url}")
    assert tool.problems({"id": "1", "shelf": "a", "v": "3"})


async def test_a_post_is_a_write_with_a_json_body(server):
    tools = HTTPTool(
        "add", server.url + "/{id}", method="post", parameters=takes("self", "a"), open_world=False
    )
    await call(tools, id=7, self="me", a={"b": None})
    assert (server.seen[0].path, json.loads(server.seen[0].body)) == ("/7", {"self": "me", "a": {"b": None}})
    assert [(tool.read_only, tool.open_world) for tool in tools] == [(False, False)]


@pytest.mark.parametrize(
    "value", ["", ".", "..", "..;", "../a", "a/b", "a\\b", "%2e%2e", "a%2Fb", "a\r\nb", "\ud800"]
)
async def test_no_argument_changes_the_path(server, value):
    with pytest.raises(ToolError):
        await call(HTTPTool("get", server.url + "/items/{id}/public"), id=value)
    assert server.seen == []


async def test_a_named_placeholder_may_hold_slashes_which_are_encoded(server):
    tools = HTTPTool("get", server.url + "/projects/{id}/{part}", allow_slashes=["id"])
    await call(tools, id="team/sub group/app", part="issues")
    for value in ["team/../admin", "team/%2e%2e", "/team", "team/", "a//b", "a\\b", "a/..;/b"]:
        with pytest.raises(ToolError, match="No part of 'id'"):
            await call(tools, id=value, part="issues")
    with pytest.raises(ToolError, match="no slash"):
        await call(tools, id="a", part="b/c")
    assert [request.path for request in server.seen] == ["/projects/team%2Fsub%20group%2Fapp/issues"]


async def test_credentials_are_sent_hidden_and_not_echoed(server):
    async def headers(ctx):
        return {"Authorization": f"Bearer {ctx.deps}", "Accept": "application/json"}

    hidden = []
    server.answers = [(401, {}, b"." * 490 + TOKEN.encode())]
    tools = HTTPTool("me", server.url + "?api_key=k-1234&v=2", headers=headers)
    with pytest.raises(ToolError, match="401 Unauthorized") as failure:
        await call(tools, ToolContext(deps=TOKEN, _on_secret=hidden.append))
    assert server.seen[0].headers["Authorization"] == f"Bearer {TOKEN}"
    assert hidden == [f"Bearer {TOKEN}", TOKEN, "k-1234"]
    assert TOKEN[:5] not in failure.value.message and not failure.value.retryable


@pytest.mark.parametrize("value", [None, "a\r\nX-Admin: 1", "é"])
async def test_a_broken_header_is_never_sent(server, value):
    with pytest.raises(ToolError, match="header"):
        await call(
            HTTPTool("me", server.url, headers=lambda ctx: {"X-Key": ctx.deps}), ToolContext(deps=value)
        )
    assert server.seen == []


async def test_bound_arguments_come_from_code_and_are_never_left_out(server):
    bind = dict.fromkeys(("user", "owner"), lambda ctx: ctx.user.id)
    tools = HTTPTool("orders", server.url + "/{user}/orders", parameters=takes("owner"), bind=bind)
    await call(tools, user="bob", owner="bob")
    with pytest.raises(ToolError, match="empty"):
        await call(HTTPTool("all", server.url, parameters=takes("owner"), bind={"owner": lambda ctx: None}))
    assert [request.path for request in server.seen] == ["/ada/orders?owner=ada"]


async def test_redirects_are_followed_only_within_the_origin(server):
    tools = HTTPTool("get", server.url, headers={"X-Key": TOKEN})
    server.answers = [(302, {"Location": "/moved"}, b"")]
    assert (await call(tools))["body"] == {"ok": True}
    assert (server.seen[1].path, server.seen[1].headers["X-Key"]) == ("/moved", TOKEN)
    with serving() as other:
        for location in (other.url, other.url.removeprefix("http:")):
            server.answers = [(307, {"Location": location}, b"")]
            with pytest.raises(ToolError, match="another host"):
                await call(tools)
        assert other.seen == []
    server.answers = [(302, {"Location": "/"}, b"")] * 10
    with pytest.raises(ToolError, match="more than 5"):
        await call(tools)


async def test_a_write_redirected_to_a_get_is_a_success_only_for_see_other(server):
    tools = HTTPTool("add", server.url, method="POST")
    server.answers = [(303, {"Location": "/made"}, b"")]
    assert (await call(tools))["status"] == 200
    server.answers = [(302, {"Location": "/login"}, b"")]
    with pytest.raises(OutcomeUnknown):
        await call(tools)


def test_no_cookie_is_carried_and_any_loop_may_call(server):
    tools = HTTPTool("get", server.url)
    server.answers = [(200, {"Set-Cookie": "session=ada"}, b"")]
    assert asyncio.run(call(tools))["body"] is None
    asyncio.run(call(tools))
    assert "Cookie" not in server.seen[1].headers


async def test_a_compressed_flood_is_cut_as_it_arrives(server):
    tools = HTTPTool("get", server.url, max_bytes=100)
    await call(tools)
    server.answers = [(200, {**JSON, "Content-Encoding": "gzip"}, gzip.compress(b"1" * 10_000_000) * 10)]
    tracemalloc.start()
    result = await call(tools)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result == {"status": 200, "body": "1" * 100, "truncated": True}
    assert peak < 8_000_000


@pytest.mark.parametrize(
    ("media", "content", "body"),
    [
        ("application/problem+json", b"\xef\xbb\xbf[1]", [1]),
        ("application/json", b"{oops", "{oops"),
        ("text/plain; charset=latin-1", b"caf\xe9", "café"),
        ("image/png", b"\x89PNG\0", "[image/png: not text, so left out]"),
    ],
)
async def test_bodies_of_other_kinds(server, media, content, body):
    server.answers = [(200, {"Content-Type": media}, content)]
    assert (await call(HTTPTool("get", server.url)))["body"] == body


@pytest.mark.parametrize(
    ("method", "answer", "expected"),
    [
        ("GET", (429, {"Retry-After": "7"}, b""), (ToolError, True, 7)),
        ("GET", (503, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, b""), (ToolError, True, 0)),
        ("GET", (500, {"Retry-After": "nan"}, b""), (ToolError, True, None)),
        ("GET", None, (ToolError, True, None)),
        ("POST", (404, {}, b""), (ToolError, False, None)),
        ("POST", (504, {}, b""), (OutcomeUnknown, True, None)),
        ("POST", None, (OutcomeUnknown, True, None)),
    ],
)
async def test_failures_say_what_is_known(server, method, answer, expected):
    server.answers = [answer]
    with pytest.raises(ToolError) as failure:
        await call(HTTPTool("it", server.url, method=method))
    assert (failure.type, failure.value.retryable, failure.value.retry_after) == expected


async def test_a_write_that_never_went_out_is_a_plain_failure():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ToolError, match="could not be reached") as failure:
            await call(HTTPTool("add", f"http://127.0.0.1:{deaf.getsockname()[1]}", method="POST"))
    assert (failure.type, failure.value.retryable) == (ToolError, True)


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("https://{tenant}.example.com/", {}, "fixed"),
        ("https://example.com{path}", {}, "fixed"),
        ("https://example.com:{port}/", {}, "malformed"),
        ("https://me@example.com/", {}, "headers="),
        ("file:///a", {}, "http://"),
        ("https://example.com/?v=1", {"parameters": takes("V")}, "both"),
        ("https://example.com/{user}", {"bind": {"usr": str}}, "usr"),
        ("https://example.com/{id}", {"allow_slashes": ["di"]}, "di"),
        ("https://example.com/{id}", {"allow_slashes": True}, "names of placeholders"),
        ("https://example.com/", {"method": "FETCH"}, "method"),
        ("https://example.com/", {"parameters": {"q": {"type": "string"}}}, "JSON Schema"),
    ],
)
def test_mistakes_of_setup_are_named(url, options, cause):
    with pytest.raises(ConfigError, match=cause):
        HTTPTool("it", url, **options)


async def test_a_number_that_no_float_holds_keeps_its_digits_as_text(server):
    server.answers = [
        (200, JSON, b"[19.990, 1e3, 123456789012345678901, 0.123456789012345678, 9007199254740993.0, 1e400]")
    ]
    body = (await call(HTTPTool("get", server.url)))["body"]
    assert body == [19.99, 1000, 123456789012345678901, "0.123456789012345678", "9007199254740993.0", "1e400"]


@pytest.mark.parametrize(
    ("status", "headers", "has_more"),
    [
        (200, {"link": '</a?page=1>; rel="prev", </a?page=3>; rel="next"'}, True),
        (200, {"link": "</a?page=3>; rel=next"}, True),
        (200, {"link": '</a?page=3>; type="a/b"; REL="last next"'}, True),
        (200, {"link": '</next?page=1>; rel="prev"; title="next", </b>; rel=next-archive'}, False),
        (200, {"x-next-page": "2", "x-total-count": "90"}, True),
        (200, {"x-next-page": "", "etag": '"v2"'}, False),
        (206, {"content-range": "items 0-24/90"}, True),
        (201, {"location": "/issues/7"}, False),
    ],
)
async def test_headers_that_are_part_of_the_answer_are_kept_and_no_others(server, status, headers, has_more):
    server.answers = [(status, {**JSON, **headers, "Set-Cookie": "id=1", "X-Account": "7"}, b"[1]")]
    result = await call(HTTPTool("get", server.url))
    assert result == {"status": status, "body": [1], "truncated": has_more, "headers": headers}


async def test_a_write_that_is_sent_on_to_what_it_made_names_that_place(server):
    server.answers = [(307, {"Location": "/v2"}, b""), (303, {"Location": "/issues/7"}, b"")]
    assert (await call(HTTPTool("add", server.url, method="POST")))["headers"] == {"location": "/issues/7"}


async def test_a_key_that_a_link_repeats_is_hidden(server):
    server.answers = [(200, {"Link": '</?api_key=k%2F1+of+ada&page=2>; rel="next"'}, b"")]
    result = await call(HTTPTool("get", server.url + "/?api_key=k/1%20of%20ada"))
    assert result["headers"] == {"link": '</?api_key=[hidden]&page=2>; rel="next"'}
