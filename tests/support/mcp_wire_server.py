"""A stdio MCP server (protocol 2025-06-18) that misbehaves on request. It uses no SDK, so it starts quickly.

WIRE_TOOLS names a JSON file of further tool definitions. While the file named by WIRE_DOWN exists it fails to
start, or hangs if the file says "hang";
once started, it leaves tools/list unanswered. WIRE_STARTS names a file that gets a line with each start's pid.
With WIRE_TTLS, a JSON list of each page's ttlMs, it speaks 2026-07-28 and announces no change.
WIRE_ANSWERS is a JSON object of fixed answers, by a request's method and cursor.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

PAGE = 4
TOOLS = [
    {
        "name": "echo",
        "inputSchema": {"type": "object", "properties": {"ctx": {}, "owner": {"type": "string"}}},
    },
    {"name": "status", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    *(
        {"name": name, "inputSchema": {"type": "object"}}
        for name in ("answer", "die", "last_words", "hang", "wait", "grow", "spawn", "flood")
    ),
]
ANSWERS = json.loads(os.environ.get("WIRE_ANSWERS", "{}"))
TTLS = json.loads(os.environ.get("WIRE_TTLS", "[]"))
cancelled = []


def send(**message):
    if TTLS and "result" in message:
        message["result"] = {
            "resultType": "complete",
            "ttlMs": 0,
            "cacheScope": "public",
            **message["result"],
        }
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(id, name, args, meta):
    value = args
    if name in ("hang", "wait"):
        progress = {"progressToken": meta["progressToken"], "progress": 1, "total": 2, "message": "started"}
        send(method="notifications/progress", params=progress)
        if name == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(60)
        return
    if name == "answer" and "line" in args:
        print(args["line"].replace("ID", json.dumps(id)), flush=True)
        return
    if name == "answer":
        send(id=id, **({"result": json.loads(args["raw"])} if "raw" in args else args))
        return
    if name == "die":
        os._exit(3)
    elif name == "flood":
        value = {"text": "x" * args["size"]}
    elif name == "status":
        value = {"pid": os.getpid(), "cancelled": cancelled, "env": dict(os.environ), "cwd": os.getcwd()}
    elif name == "grow":
        TOOLS.append({"name": "grown", "inputSchema": {"type": "object"}})
        if not TTLS:
            send(method="notifications/tools/list_changed")
    elif name == "spawn":  # the child inherits this server's pipes
        value = {"pid": subprocess.Popen(["sleep", "60"]).pid}
    send(id=id, result={"content": [], "structuredContent": value})
    if name == "last_words":
        os._exit(0)


def main():
    if "WIRE_STARTS" in os.environ:
        with open(os.environ["WIRE_STARTS"], "a") as starts:
            print(os.getpid(), file=starts)
    if (down := Path(os.environ.get("WIRE_DOWN", ""))).is_file():
        time.sleep(60 if down.read_text() == "hang" else 0)
        sys.exit(f"the database refused the key {os.environ.get('API_KEY')} of ada@example.com")
    if "WIRE_TOOLS" in os.environ:
        TOOLS.extend(json.loads(Path(os.environ["WIRE_TOOLS"]).read_text()))
    print("A banner that is not JSON", flush=True)
    print("A line for whoever reads stderr", file=sys.stderr, flush=True)
    for line in sys.stdin:
        message = json.loads(line)
        id, method, params = message.get("id"), message.get("method"), message.get("params", {})
        if answer := ANSWERS.get(f"{method} {params.get('cursor')}"):
            send(id=id, **answer)
        elif method == "initialize":
            info = {"serverInfo": {"name": "wire", "version": "1"}, "protocolVersion": "2025-06-18"}
            send(id=id, result={**info, "capabilities": {"tools": {"listChanged": True}}})
        elif method == "server/discover" and TTLS:
            send(id=id, result={"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}})
        elif method == "tools/list" and down.is_file():
            continue
        elif method == "tools/list":
            at = int(params.get("cursor", 0))
            more = at + PAGE < len(TOOLS) or "WIRE_ENDLESS" in os.environ
            page = {"tools": TOOLS[at : at + PAGE], **({"nextCursor": str(at + PAGE)} if more else {})}
            send(id=id, result={**page, **({"ttlMs": TTLS[at // PAGE]} if TTLS else {})})
        elif method == "tools/call":
            call(id, params["name"], params.get("arguments", {}), params.get("_meta", {}))
        elif method == "notifications/cancelled":
            cancelled.append(params["requestId"])
        elif id is not None:
            send(id=id, error={"code": -32601, "message": "Method not found"})


if __name__ == "__main__":
    main()
