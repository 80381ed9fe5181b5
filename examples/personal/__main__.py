"""Serve the personal assistant on loopback, and chat with it in this terminal."""

import argparse
import os
import socket
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import uvicorn

from .app import TOOLS, build, create_app
from .client import chat
from .stand_ins import MailService

parser = argparse.ArgumentParser(prog="python -m examples.personal", description=__doc__)
parser.add_argument("--user", choices=TOOLS, default="ada", help="demo sign-in, a stand-in for your own")
user = parser.parse_args().user

with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
    mail = MailService(Path(folder, "outbox"))
    app = create_app(build(os.environ.get("TOOL_AWARE_MODEL") or "local", Path(folder)), mail)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    serving = threading.Thread(target=server.run, args=([listener],))
    serving.start()
    print(f"Signed in as {user} (a stand-in for your own login). Until you leave, mail is in {mail.outbox}")
    print("Try: What's on my calendar tomorrow? The local model's first turn downloads 3.4 GB.")
    print("An empty line ends the chat.")
    try:
        with suppress(EOFError, KeyboardInterrupt):
            chat(f"ws://127.0.0.1:{listener.getsockname()[1]}/api/chat/ws/", user)
    finally:
        server.should_exit = True
        serving.join()
