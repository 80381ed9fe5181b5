"""Serve the clinical assistant on loopback. Not for clinical use."""

import argparse
import os

import uvicorn

from .app import build, create_app

parser = argparse.ArgumentParser(prog="python -m examples.clinical", description=__doc__)
parser.add_argument("--port", type=int, default=8000)
port = parser.parse_args().port

app = create_app(build(os.environ.get("TOOL_AWARE_MODEL") or "local"))
print(f"Open http://127.0.0.1:{port}/", flush=True)
uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")
