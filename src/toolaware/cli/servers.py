"""`serve` and `worker`: the commands that run until they are stopped."""

import asyncio
import ipaddress
import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated
from urllib.parse import quote

from typer import Option

from toolaware import ConfigError, Settings, User
from toolaware.cli import options, terminal
from toolaware.cli.loading import opened, recorded, required
from toolaware.cli.running import log, wait
from toolaware.errors import ScriptError, needs_extra


def serve(
    target: options.Pipeline = None,
    store: options.Store = None,
    model: options.Model = None,
    prompts: options.Prompts = None,
    user: options.UserId = "viewer",
    roles: options.Roles = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8765,
    browser: Annotated[bool, Option("--open/--no-open", help="Open the page in a browser.")] = True,
) -> None:
    """Open the viewer: a chat and an inspector.

    With a store alone it is the inspector. The token is TOOL_AWARE_VIEWER_TOKEN, or else a random one.

    It has no TLS, so keep it on loopback.
    """
    with needs_extra("server", "The viewer"):
        import uvicorn

        from toolaware.integrations.viewer import viewer_app
    import webbrowser

    token = os.environ.get("TOOL_AWARE_VIEWER_TOKEN") or secrets.token_urlsafe(32)
    chat = bool(target or model or (not store and Settings().model))
    opening = (
        opened(target, store=store, llm=model, prompts=prompts, thinks=True)
        if chat
        else recorded(None, store)
    )
    with _listen(host, port) as listener, opening as pipeline:
        app = viewer_app(pipeline, token=token, user=User(user or "", roles or ()), chat=chat)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=3))
        logging.getLogger("uvicorn.error").addFilter(_is_no_mistake)
        name = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "[::1]"}.get(
            host, f"[{host}]" if ":" in host else host
        )
        url = f"http://{name}:{listener.getsockname()[1]}/#token={quote(token, safe='')}"
        with _until_stopped(lambda: setattr(server, "should_exit", True)):
            terminal.say(url)
            if browser:  # some browsers do not return until they are closed
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            wait(server.serve([listener]))


def _is_no_mistake(record: logging.LogRecord) -> bool:
    """A fault in the set-up that shows only in a turn gets its one line, and no traceback."""
    error = record.exc_info and record.exc_info[1]
    if mistake := isinstance(error, ConfigError | ScriptError):
        terminal.note(f"error: {error}", "red")
    return not mistake


def _listen(host: str, port: int) -> socket.socket:
    loopback = host == "localhost"
    with suppress(ValueError):
        loopback = ipaddress.ip_address(host).is_loopback
    if not loopback:
        terminal.note(
            f"warning: {host} is not a loopback address. The token travels unencrypted, and whoever has it "
            "can read every user's turns and use the chat's tools."
        )
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error}. Pass another --port or --host."
        ) from None


def worker(
    target: options.Pipeline = None,
    max_turns: Annotated[int, Option(min=1, metavar="N", help="Turns at a time.")] = 100,
    grace: Annotated[float, Option(min=0, max=86_400, metavar="SECONDS", help="For turns to end in.")] = 5.0,
) -> None:
    """Run submitted turns from Temporal.

    The pipeline needs engine=TemporalEngine(...) and a store. SIGTERM or Ctrl-C hands its turns back.
    """
    from toolaware.integrations.temporal import TemporalEngine, run_worker

    async def work() -> None:
        task, loop = (
            asyncio.create_task(run_worker(pipeline, max_turns=max_turns, grace=grace)),
            asyncio.get_running_loop(),
        )
        with _until_stopped(lambda: loop.call_soon_threadsafe(task.cancel)), suppress(asyncio.CancelledError):
            if isinstance(engine := pipeline.engine, TemporalEngine):
                terminal.say(f"Starting a worker for the queue {engine.task_queue} at {engine.address}.")
            await task

    with opened(required(target)) as pipeline:
        wait(work())


@contextmanager
def _until_stopped(stop: Callable[[], object]) -> Iterator[None]:
    """Log each turn, and have Ctrl-C and SIGTERM call `stop`, so that the pipeline is closed in order."""
    log.setLevel(logging.INFO)
    before = {number: signal.signal(number, lambda *_: stop()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
