"""A throw-away Temporal server on a free loopback port, and deployments on either engine."""

import asyncio
import os
import shutil
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from temporalio.client import Client

from tests.support.servers import free_port, wait_for_port
from tests.support.turns import KEY, pipeline
from toolaware.integrations.temporal import TemporalEngine, run_worker

PROGRAM = Path(__file__).parents[2] / ".cache/temporal/bin/temporal"


class Temporal:
    """`with Temporal() as server:` runs `temporal server start-dev` at `server.address`, with a database file."""

    def __enter__(self):
        assert PROGRAM.exists(), "Temporal's server is not installed. Run .ci/temporal."
        self._home = Path(tempfile.mkdtemp(prefix="toolaware-temporal-"))
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"
        self.process = None
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self._home)

    def start(self):
        """Start it, with the workflows that it had, and return when it serves its namespace."""
        options = ["--headless", "--ip", "127.0.0.1", "--port", str(self._port), "--log-level", "never"]
        options += ["--db-filename", self._home / "temporal.db", "--sqlite-pragma", "journal_mode=WAL"]
        # Without the second, the server asks its makers whether there is a newer version.
        environment = {"HOME": str(self._home), "TEMPORAL_VERSION_CHECK_DISABLED": "1", "PATH": os.defpath}
        quiet = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen([PROGRAM, "server", "start-dev", *options], **quiet)
        wait_for_port(self._port, self.process)
        deadline = time.monotonic() + 60
        while subprocess.run([PROGRAM, "workflow", "count", "--address", self.address], **quiet).returncode:
            assert time.monotonic() < deadline, "Temporal listens, but does not serve its namespace"

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def engine(self, **options):
        """An engine on a task queue of its own, unless one is named. Its identity names no machine."""
        return TemporalEngine(self.address, **{"task_queue": uuid.uuid4().hex, "identity": "test", **options})

    async def workflow(self, engine, correlation_id, stretch=0):
        client = await Client.connect(self.address)
        return client.get_workflow_handle(f"{engine.task_queue}/{correlation_id}/{stretch}")


@asynccontextmanager
async def working(app, **options):
    """A worker in this process, which is shut down in order when the block ends."""
    worker = asyncio.create_task(run_worker(app, **{"grace": 0, **options}))
    try:
        yield worker
    finally:
        worker.cancel()
        with suppress(asyncio.CancelledError):
            await worker


class Site(AsyncExitStack):
    """One deployment. Its pipelines share a store, and a task queue if there is a Temporal `server`."""

    def __init__(self, store, server=None):
        super().__init__()
        self.store, self.server, self.task_queue = store, server, uuid.uuid4().hex

    async def process(self, llm=None, tools=(), engine=None, **keywords):
        """A pipeline that shares nothing else with the others. `engine` holds options for Temporal's."""
        if self.server:
            keywords["engine"] = self.server.engine(task_queue=self.task_queue, **(engine or {}))
        keywords = {"store": self.store, "secret_key": KEY, **keywords}
        return await self.enter_async_context(pipeline(llm, tools, **keywords))

    async def app(self, *args, **keywords):
        """A pipeline whose submitted turns run: in itself, or in a worker that is built like it."""
        if self.server:
            await self.enter_async_context(working(await self.process(*args, **keywords)))
        return await self.process(*args, **keywords)


class Gate:
    """Holds whatever awaits it, on any loop, until it is opened."""

    def __init__(self):
        self._open = threading.Event()
        self.open, self.arrivals = self._open.set, 0

    async def __call__(self, value=True):
        self.arrivals += 1
        await until(self._open.is_set)
        return value

    async def reached(self, times=1):
        await until(lambda: self.arrivals >= times)


async def until(condition, seconds=40):
    """The first true value of a function, which may be async."""
    async with asyncio.timeout(seconds):
        while not (value := await result if asyncio.iscoroutine(result := condition()) else result):
            await asyncio.sleep(0.01)
    return value


async def outcome(app, correlation_id, user="ada"):
    """Poll until the turn pauses or ends."""

    async def rested():
        turn = await app.poll(correlation_id, user=user)
        return turn.status != "pending" and turn

    return await until(rested)
