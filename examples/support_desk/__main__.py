"""Serve the support desk on loopback."""

import argparse
import os
import secrets

import uvicorn

from .app import PEOPLE, build, create_app, sample_accounts

parser = argparse.ArgumentParser(prog="python -m examples.support_desk", description=__doc__)
parser.add_argument("--port", type=int, default=8000)
port, token = parser.parse_args().port, secrets.token_urlsafe()

app = create_app(build(os.environ.get("TOOL_AWARE_MODEL") or "local", sample_accounts()), token)
for person in PEOPLE:
    print(f"Open http://127.0.0.1:{port}/{person.id}/#token={token}", flush=True)
uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")
