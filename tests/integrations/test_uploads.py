"""Attachments and other large values on their way through the chat routes."""

import asyncio
import base64
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integrations.test_fastapi import JSON, raw, socket, until
from tests.support.chat_server import frames, host, serving
from tests.support.turns import pipeline, scripted
from toolaware import Attachment, ConfigError, Event, TurnResult, tool
from toolaware.integrations import json_pieces
from toolaware.integrations.fastapi.uploads import EACH, Room, Uploads, decoded
from toolaware.integrations.front_ends import File
from toolaware.notices import Notices

LIMITS = {"max_body_bytes": 2_000, "max_attachment_bytes": 30_000}
ROUTES = ["/", "/stream/", "/ag-ui/", "/ai-sdk/"]


def picture(size, seed=0):
    return Attachment(data=random.Random(seed).randbytes(size), media_type="image/png", name="ü.png")


def message(route, *files, text="Look", data=None):
    files = [(data or file.base64(), file.media_type, file.name) for file in files]
    if route == "/ag-ui/":
        parts = [
            {
                "type": "image",
                "source": {"type": "data", "value": data, "mimeType": kind},
                "metadata": {"filename": name},
            }
            for data, kind, name in files
        ]
        return {"id": text, "role": "user", "content": [*parts, {"type": "text", "text": text}]}
    if route == "/ai-sdk/":
        parts = [
            {"type": "file", "url": f"data:{kind};base64,{data}", "mediaType": kind, "filename": name}
            for data, kind, name in files
        ]
        return {"id": text[:9], "role": "user", "parts": [*parts, {"type": "text", "text": text}]}
    return {
        "attachments": [{"data": data, "media_type": kind, "name": name} for data, kind, name in files],
        "message": text,
    }


def body(route, *messages):
    if route in ("/ag-ui/", "/ai-sdk/"):
        return {"id": "t", "threadId": "t", "runId": "r", "messages": messages}
    return messages[-1]


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize("route", ROUTES)
async def test_files_reach_the_model_and_stay_in_the_history(route):
    llm, files = scripted(), [picture(29_990), picture(10, 1)]
    app = pipeline(llm)
    async with serving(host(app, **LIMITS)) as client:
        assert (
            await client.post(route, json=body(route, message(route, *files, text="")))
        ).status_code == 200
        assert list(llm.calls[-1].attachments) == files
        (conversation,) = await app.conversations.list("ada")
        await client.post("/", json={"message": "And?", "conversation_id": conversation.id})
        polled = (await client.get(f"/poll/{conversation.id}/")).json()
    assert set(llm.calls[-1].attachments) == set(files)
    assert [Attachment(**each) for each in polled["messages"][0]["attachments"]] == files


async def test_a_turn_shows_its_files_and_a_socket_only_those_of_tools():
    sent, drawn = picture(29_000), picture(300_000, 1)

    @tool(read_only=True)
    def draw() -> Attachment:
        """Draw."""
        return drawn

    def files(turn):
        return [[Attachment(**each) for each in m.get("attachments", ())] for m in turn["messages"]]

    asked = message("/", sent)
    async with (
        serving(host(pipeline(scripted(("draw", {})), [draw]), **LIMITS)) as client,
        socket(client) as ws,
    ):
        assert files((await client.post("/", json=asked)).json()) == [[sent], [drawn]]
        assert files(frames(await client.post("/stream/", json=asked))[-1]["result"]) == [[sent], [drawn]]
        await ws.send(json.dumps({"type": "message", **message("/", picture(30_001))}))
        assert (await until(ws, "error", "done"))["error"]["code"] == "attachments_too_large"
        await ws.send(json.dumps({"type": "message", **asked}))
        assert files((await until(ws, "error", "done"))["result"]) == [[], [drawn]]


@pytest.mark.parametrize("route", ROUTES)
async def test_bad_files_are_refused_by_cause(route):
    svg, long = ({"media_type": "image/svg+xml"}, {"name": "x" * 256})
    cases = [
        (message(route, picture(15_000), picture(15_001)), 413, "attachments_too_large"),
        (message(route, *[picture(1)] * 21), 413, "attachments_too_large"),
        (message(route, picture(1), data="PRIVATE!"), 422, "invalid_attachment"),
        (message(route, picture(1), data="A" * 20_000 + '"PRIVATE'), 422, "invalid_attachment"),
        (message(route, picture(0)), 422, "invalid_attachment"),
        (message(route, picture(9).model_copy(update=svg)), 422, "invalid_attachment"),
        (message(route, picture(9).model_copy(update=long)), 422, "invalid_attachment"),
        (message(route, picture(9), text="A" * 20_000), 413, "body_too_large"),
        (
            message(route, picture(9)) | {"x": dict.fromkeys(["data", "url", "value"], "A" * 9_000)},
            413,
            "body_too_large",
        ),
    ]
    llm = scripted()
    async with serving(host(pipeline(llm), **LIMITS)) as client:
        for said, *expected in cases:
            response = await client.post(route, json=body(route, said))
            assert refusal(response) == tuple(expected) and "PRIVATE" not in response.text
        llm.reads_attachments = False
        response = await client.post(route, json=body(route, message(route, picture(9))))
    assert (refusal(response), llm.calls) == ((422, "attachments_unsupported"), [])


async def test_ag_ui_takes_a_data_url_and_fetches_no_other():
    def image(url):
        part = {"type": "document", "source": {"type": "url", "value": url}}
        return body("/ag-ui/", {"id": "m", "role": "user", "content": [part]})

    llm = scripted()
    async with serving(host(pipeline(llm))) as client:
        assert (await client.post("/ag-ui/", json=image(f"{client.base_url}agents/"))).status_code == 422
        await client.post("/ag-ui/", json=image("data:application/pdf;base64,cGRm"))
    assert llm.calls[-1].attachments == (Attachment(data=b"pdf", media_type="application/pdf"),)


@pytest.mark.parametrize("route", ["/ag-ui/", "/ai-sdk/"])
async def test_a_threads_earlier_files_do_not_count_against_the_new_message(route):
    earlier = [message(route, picture(size)) for size in (30_000, 60_000, 30_000, 30_000)]
    llm = scripted()
    async with serving(host(pipeline(llm), **LIMITS)) as client:
        assert refusal(await client.post(route, json=body(route, *earlier[:2]))) == (
            413,
            "attachments_too_large",
        )
        await client.post(route, json=body(route, *earlier, message(route, new := picture(30_000, 1))))
    assert llm.calls[-1].attachments == (new,)


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@pytest.mark.parametrize(
    ("route", "head", "start", "status"),
    [
        ("/", "content-length: 47001", b"", b" 413 "),
        ("/approve/", "content-length: 2001", b"", b" 413 "),
        ("/", "content-length: 40000", b'{"message": "' + b"A" * 5_000, b" 413 "),
        ("/", "transfer-encoding: chunked", chunk(b'{"attachments": [{"data": "' + b"A" * 47_000), b" 413 "),
    ],
    ids=["declared", "no files here", "text", "chunked"],
)
async def test_too_much_is_refused_before_its_end_is_sent(route, head, start, status):
    async with (
        serving(host(pipeline(scripted()), **LIMITS)) as client,
        raw(client, route, head, start) as reader,
    ):
        assert status in await reader.readline()


async def test_the_files_of_a_stranger_are_not_read():
    start = b'{"attachments": [{"data": "' + b"A" * 3_000
    app = host(pipeline(scripted()), user=lambda: None, **LIMITS)
    async with serving(app) as client, raw(client, "/", "content-length: 40000", start) as reader:
        assert b" 401 " in await reader.readline()


async def test_a_body_limit_alone_counts_files_and_a_file_limit_must_be_possible():
    with pytest.raises(ConfigError, match="20,000,000"):
        host(pipeline(scripted()), max_attachment_bytes=20_000_001)
    async with serving(host(pipeline(scripted()), max_body_bytes=2_000)) as client:
        assert (await client.post("/", json=message("/", picture(1_000)))).status_code == 200
        assert refusal(await client.post("/", json=message("/", picture(2_000)))) == (413, "body_too_large")


@pytest.mark.heavy
@pytest.mark.parametrize("route", ROUTES)
async def test_by_default_twenty_megabytes_get_through_and_no_more(route):
    llm, file = scripted(), picture(20_000_000)
    async with serving(host(pipeline(llm))) as client:
        client.timeout = 60
        text = json.dumps(body(route, message(route, file))).replace("+", "\\u002B").replace("/", "\\/")
        assert (await client.post(route, content=text, headers=JSON)).status_code == 200
        response = await client.post(route, json=body(route, message(route, file, picture(1), text="More")))
    assert (llm.calls[-1].attachments, refusal(response)) == ((file,), (413, "attachments_too_large"))


@pytest.mark.parametrize("seed", range(40))
async def test_a_body_is_read_alike_however_it_is_escaped_and_cut(seed):
    rng = random.Random(seed)
    files = [rng.randbytes(rng.choice([1, 767, 768, 769, 3_000])) for _ in range(3)]
    encode = rng.choice([base64.b64encode, base64.urlsafe_b64encode])
    odd = ["A" * 2_000 + '\\"é\\', '"data": "' + "A" * 2_000, "data:x;base64," + "B" * 1_500]
    others = [{"data": text, 'a"data': text} for text in odd]
    value = {"other": others, "attachments": [{"data": encode(file).decode()} for file in files]}
    text = json.dumps(value, indent=rng.choice([None, 2]), ensure_ascii=seed % 2).encode()
    for plain, escaped in rng.sample(
        [(b"/", b"\\/"), (b"+", b"\\u002B"), (b"=", b"\\u003d")], rng.randrange(4)
    ):
        text = text.replace(plain, escaped)
    uploads, at = Uploads(Room(20_000, 20_000, ("attachments", EACH, "data"))), 0
    while at < len(text):
        uploads.feed(text[at : (at := at + rng.choice([1, 2, 5, 40, 700, 3_000]))])
    uploads.put_back(read := json.loads(uploads.rest()))
    given = [File(each["data"], "image/png") for each in read["attachments"]]
    attachments = await decoded(given, uploads, 20_000, Notices("en").words(None))
    assert (read["other"], [each.data for each in attachments]) == (others, files)


def test_json_in_pieces_is_the_same_json_and_no_piece_is_large():
    rows = [{"id": n, "at": n / 7, "tags": [], "name": f'"é\ud83d{n}'} for n in range(9_000)]
    value = {"rows": rows, "text": "😀\n" * 150_000, "nested": [[list(range(30_000)), {}], None], "": ()}
    parts = list(json_pieces.texts(value))
    assert "".join(parts) == json.dumps(value, separators=(",", ":"))
    assert max(map(len, parts)) <= 12 * json_pieces.PIECE
    assert json_pieces.loads(b"".join(json_pieces.gathered(parts))) == json.loads(json.dumps(value))


@pytest.mark.parametrize("route", ROUTES)
async def test_a_large_result_is_published_off_the_loop_while_its_default_executor_is_full(
    route, monkeypatch
):
    pairs = [[n, n / 4] for n in range(3_000)]

    @tool(read_only=True)
    async def series() -> list:
        """Measurements."""
        return pairs

    def watched(public):
        def spy(self):
            if getattr(self, "type", "tool_finished") == "tool_finished":
                threads.add(threading.current_thread())
            return public(self)

        return spy

    threads, release, loop = set(), threading.Event(), asyncio.get_running_loop()
    for kind in (Event, TurnResult):
        monkeypatch.setattr(kind, "public", watched(kind.public))
    app = host(pipeline(scripted(("series", {})), [series]), models=lambda user: [])
    async with serving(app) as client:
        await client.get("/models/")
        loop.set_default_executor(ThreadPoolExecutor(1))
        full = loop.run_in_executor(None, release.wait)
        try:
            response = await client.post(route, json=body(route, message(route)))
        finally:
            release.set()
    assert await full and json.dumps(pairs, separators=(",", ":")) in response.text
    assert threads and threading.current_thread() not in threads
