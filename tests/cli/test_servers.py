"""`serve` and `worker` as real processes, on scripted models."""

import os
import signal
import socket
import subprocess
import sys
import webbrowser
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
from fastapi.testclient import TestClient

from tests.support.temporal import Temporal, outcome
from tests.support.turns import KEY, pipeline, scripted


@contextmanager
def running(*arguments):
    """Gives the first line that it prints. SIGTERM must then end it in order."""
    command = [sys.executable, "-m", "toolaware", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
        try:
            yield process.stdout.readline().strip()
            process.terminate()
            errors = process.communicate(timeout=60)[1]
            assert (process.returncode, "Traceback" in errors) == (0, False), errors
        finally:
            process.kill()


@pytest.mark.heavy
def test_a_store_alone_gives_the_inspector_behind_a_random_token(tmp_path):
    with pipeline(scripted(), store=f"sqlite:///{tmp_path}/turns.db") as app:
        turn = app.run_sync("Hi")
    with running("serve", "--store", tmp_path / "turns.db", "--port", 0, "--no-open") as url:
        page, token = url.split("#token=")
        assert page.startswith("http://127.0.0.1:") and len(token) > 40
        with httpx2.Client(base_url=page, trust_env=False) as client:
            assert client.get("api/turns/").status_code == 401
            assert (
                turn.correlation_id
                in client.get("api/turns/", headers={"Authorization": f"Bearer {token}"}).text
            )


def test_a_pipeline_gets_a_chat_and_a_browser_is_sent_there_with_the_given_token(cli, host, monkeypatch):
    token, seen = "a+b/" * 5, {}

    def browse(url):
        try:
            with httpx2.Client(base_url=url.partition("#")[0], trust_env=False, timeout=60) as client:
                client.headers["Authorization"] = f"Bearer {token}"
                seen.update(client.post("api/chat/", json={"message": "Any mail?"}).json(), url=url)
        finally:
            os.kill(os.getpid(), signal.SIGINT)  # Ctrl-C

    host.build(("mail.latest", {}), gate={"allow": [], "roles": {"staff": ["*"]}})
    monkeypatch.setattr(webbrowser, "open", browse)
    monkeypatch.setenv("TOOL_AWARE_VIEWER_TOKEN", token)
    done = cli("serve", "-p", "host", "--role", "staff", "--port", 0)
    assert (done.exit_code, done.stdout, seen["status"]) == (0, f"{seen['url']}\n", "completed")
    assert seen["url"].endswith("/#token=" + "a%2Bb%2F" * 5)


@pytest.mark.heavy
def test_a_mistake_that_shows_only_in_a_turn_gives_no_traceback(tmp_path):
    (tmp_path / "app.py").write_text("import toolaware\npipeline = toolaware.ToolAwarePipeline()")  # no model
    with running("serve", "-p", tmp_path / "app.py", "--port", 0, "--no-open") as url:
        page, token = url.split("#token=")
        with httpx2.Client(base_url=page, trust_env=False, timeout=60) as client:
            client.headers["Authorization"] = f"Bearer {token}"
            assert client.post("api/chat/", json={"message": "Hi"}).status_code == 500


def test_a_port_in_use_is_named(cli, host):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("serve", "-p", "host", "--port", taken.getsockname()[1])
    assert (done.exit_code, "--port" in done.stderr, "warning" in done.stderr) == (2, True, False)


def test_another_address_than_loopback_gets_a_warning(cli, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError("this test opens no such socket")

    monkeypatch.setattr(socket, "create_server", refuse)
    assert "not a loopback address" in cli("serve", "-p", "host", "--host", "0.0.0.0").stderr


@pytest.mark.heavy
async def test_a_worker_runs_a_submitted_turn_and_stops_in_order(tmp_path):
    store = f"sqlite:///{tmp_path}/turns.db"
    with Temporal() as server:
        engine = server.engine()
        (tmp_path / "jobs.py").write_text(f"""
from tests.support.turns import KEY, pipeline, scripted
from toolaware.integrations.temporal import TemporalEngine

def build():
    engine = TemporalEngine({server.address!r}, task_queue={engine.task_queue!r})
    return pipeline(scripted(composer="From the worker."), store={store!r}, secret_key=KEY, engine=engine)
""")
        with running("worker", "-p", f"{tmp_path}/jobs.py:build") as line:
            assert engine.task_queue in line
            async with pipeline(scripted(), store=store, secret_key=KEY, engine=engine) as app:
                assert (await outcome(app, await app.submit("Hi", user="ada"))).reply == "From the worker."


def test_a_model_in_the_environment_is_enough_for_a_chat(cli, monkeypatch):
    statuses = []

    async def serve(server, sockets):
        statuses.append(TestClient(server.config.app).get("/api/chat/tools/").status_code)

    monkeypatch.setattr("uvicorn.Server.serve", serve)
    monkeypatch.setenv("TOOL_AWARE_MODEL", "ollama:never-called")
    assert (cli("serve", "--port", 0, "--no-open").exit_code, statuses) == (0, [401])
