"""examples/fastapi_chat as its docstring says to run it, with a scripted model behind the real OpenAI SDK."""

import os
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from tests.support.servers import free_port, wait_for_port
from tests.support.turns import KEY
from tests.support.wire import Answer, Wire

EXAMPLE = Path(__file__).parents[2] / "examples/fastapi_chat"


@pytest.mark.heavy
def test_the_example_is_live_in_under_30_lines(tmp_path):
    assert len((EXAMPLE / "app.py").read_text().splitlines()) < 30
    port = free_port()
    with Wire([Answer(calls=[("orders.list", {})]), "It has shipped."]) as wire:
        settings = {"MODEL": "compatible:scripted", "BASE_URL": f"{wire.url}/v1", "SECRET_KEY": KEY}
        environment = {
            **os.environ,
            "CHAT_TOKEN": "ada's",
            **{f"TOOL_AWARE_{k}": v for k, v in settings.items()},
        }
        command = [sys.executable, "-m", "uvicorn", "app:app", "--app-dir", EXAMPLE, "--port", str(port)]
        with subprocess.Popen(command, env=environment, cwd=tmp_path) as server:
            try:
                wait_for_port(port, server)
                with httpx2.Client(
                    base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60
                ) as client:
                    question = {"message": "Where is my order?"}
                    assert client.post("/api/chat/", json=question).status_code == 401
                    turn = client.post(
                        "/api/chat/", json=question, headers={"authorization": "Bearer ada's"}
                    ).json()
            finally:
                server.terminate()
    assert (turn["reply"], turn["tool_results"][0]["result"][0]["item"]) == ("It has shipped.", "Kettle")
