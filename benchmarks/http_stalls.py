"""How long large results and files hold the event loop of a server, on each chat route.

The server is uvicorn with the memory store and a scripted model, and the client is another process. A task wakes
every millisecond. A hold is the time between two wakings, counted only as far as the process used a core, so that
other work on the machine does not add to it. Each figure is the longest hold of a request, as a median of three.
The server calls `gc.freeze()` once it is warm; with `--no-freeze`, a full collection walks all that it has imported.

    python benchmarks/http_stalls.py
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import httpx2
from websockets.sync.client import connect

from tests.support.chat_server import host, serving
from tests.support.turns import pipeline, scripted
from toolaware import tool

ROUTES = ["", "stream/", "ws/", "ag-ui/", "ai-sdk/"]
FILE_BYTES = 20_000_000
SOCKET_FILE_BYTES = 12_000_000  # uvicorn's frames have 16 MiB unless it is told otherwise
PAIRS = [[1_700_000_000 + n, n % 977 / 10] for n in range(50_000)]
ROWS = [
    {"id": n, "name": f"Customer {n}", "city": "Lyon", "total": n * 1.5, "state": "paid"}
    for n in range(7_000)
]
CASES = {"50,000 pairs": PAIRS, "7,000 rows": ROWS, "a file": None, "a thread of 7 MB": None}


def request(case, route):
    data = "QUJD" * ((SOCKET_FILE_BYTES if route == "ws/" else FILE_BYTES) // 3) if case == "a file" else None
    text, earlier = {"type": "text", "text": "Look 👀"}, 7 if case.startswith("a thread") else 0
    if route == "ag-ui/":
        file = {"type": "image", "source": {"type": "data", "value": data, "mimeType": "image/png"}}
        result = {"id": "r", "role": "tool", "toolCallId": "c", "content": json.dumps(PAIRS)}
        said = {"id": "m", "role": "user", "content": [text, file] if data else [text]}
        return {"threadId": str(time.time()), "runId": "r", "messages": [*[result] * earlier, said]}
    if route == "ai-sdk/":
        file = {"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{data}"}
        result = {"id": "r", "role": "assistant", "parts": [{"type": "tool-data", "output": PAIRS}]}
        said = {"id": "m", "role": "user", "parts": [text, file] if data else [text]}
        return {"id": str(time.time()), "messages": [*[result] * earlier, said]}
    return {
        "message": text["text"],
        "attachments": [{"data": data, "media_type": "image/png"}] if data else [],
    }


def send(url, case, route):
    body, headers = json.dumps(request(case, route), ensure_ascii=False), {"x-user": "ada"}
    if route == "ws/":
        options = {"additional_headers": headers, "max_size": None, "compression": None, "proxy": None}
        with connect(url.replace("http", "ws", 1) + route, **options) as socket:
            socket.send(body.encode())  # uvicorn decodes a text frame on its event loop
            answer = next(frame for frame in socket if json.loads(frame)["type"] in ("done", "error"))
    else:
        headers["content-type"] = "application/json"
        answer = httpx2.post(url + route, content=body, headers=headers, timeout=300, trust_env=False).text
    assert '"status":"completed"' in answer, answer[:300]


async def longest_hold(work):
    longest = 0.0
    while not work.done():
        wall, cpu = time.perf_counter(), time.process_time()
        await asyncio.sleep(0.001)
        longest = max(longest, min(time.perf_counter() - wall, time.process_time() - cpu))
    await work
    return longest


async def measure(clients, case, route, freeze=True):
    @tool(read_only=True)
    async def data() -> list:
        """The data."""
        return CASES[case]

    app = host(pipeline(scripted(*[("data", {})] * bool(CASES[case])), [data]))
    async with serving(app, seconds=None) as client:
        holds = []
        for each in ("a warm-up", *[case] * 3):
            work = asyncio.wrap_future(clients.submit(send, str(client.base_url), each, route))
            holds.append(await longest_hold(work))
            if freeze and each != case:
                gc.collect()
                gc.freeze()
    return round(1000 * statistics.median(holds[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {list(CASES)}")
    parser.add_argument("--no-freeze", dest="freeze", action="store_false")
    args = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        for case in args.cases:
            routes = ROUTES[3:] if case.startswith("a thread") else ROUTES
            holds = {f"/{route}": asyncio.run(measure(clients, case, route, args.freeze)) for route in routes}
            print(json.dumps({"case": case, "longest_hold_ms": holds}), flush=True)


if __name__ == "__main__":
    main()
