"""A result's long decimals keep their digits, however a server at a URL sends them."""

import gzip
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.mcp_servers import call, tools_of
from toolaware.tools import MCPServer

LONG = "0.1234567890123456789"
RESULTS = {
    "initialize": '{"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, '
    '"serverInfo": {"name": "bank", "version": "1"}}',
    "tools/list": '{"tools": [{"name": "rate", "description": "Has structuredContent.", "inputSchema": '
    f'{{"type": "object", "properties": {{"a": {{"type": "number", "maximum": {LONG}}}}}}}}}]}}',
    "tools/call": f'{{"content": [],\n"structuredContent": {{"long": [{LONG}], "short": 0.5, "in": "€ {LONG}"}}}}',
}


def event(message):
    return ("".join(f"data: {line}\r\n" for line in message.split("\n")) + "\r\n").encode()


class Bank(BaseHTTPRequestHandler):
    def log_message(self, *_): ...

    def answer(self, status, kind, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Type": kind, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.path != "/sse":
            self.answer(405, "text/plain")
            return
        self.answer(200, "text/event-stream", b"event: endpoint\ndata: /posts\n\n")
        for message in iter(self.server.messages.get, None):
            self.wfile.write(event(message))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "id" not in request:
            self.answer(202, "text/plain")
            return
        result = RESULTS.get(request["method"])
        outcome = f'"result": {result}' if result else '"error": {"code": -32601, "message": "Unknown"}'
        message = f'{{"jsonrpc": "2.0", "id": {json.dumps(request["id"])}, {outcome}}}'
        if self.path == "/posts":
            self.server.messages.put(message)
            self.answer(202, "text/plain")
        elif self.path == "/events":
            self.answer(200, "text/event-stream", b": ping\n\nid: 1\ndata:\n\n" + event(message))
        elif self.path == "/gzip":
            self.answer(
                200, "application/json", gzip.compress(message.encode()), **{"Content-Encoding": "gzip"}
            )
        else:
            self.answer(200, "application/json; charset=utf-8", message.encode())


@pytest.mark.parametrize("path", ["json", "gzip", "events", "sse"])
async def test_a_long_decimal_comes_as_text_and_a_schemas_bound_stays_a_number(path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Bank) as bank:
        bank.messages = queue.Queue()
        threading.Thread(target=bank.serve_forever, args=(0.01,), daemon=True).start()
        try:
            async with MCPServer("bank", url=f"http://127.0.0.1:{bank.server_port}/{path}") as server:
                assert (await tools_of(server))["rate"].parameters["properties"]["a"]["maximum"] == float(
                    LONG
                )
                assert await call(server, "rate") == {"long": [LONG], "short": 0.5, "in": f"€ {LONG}"}
        finally:
            bank.messages.put(None)
            bank.shutdown()
