"""A throw-away PostgreSQL server on a free loopback port."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psycopg

from tests.support.servers import free_port

START_SECONDS = 60


def _programs():
    """The folder that holds both `initdb` and `postgres`: on PATH, or Debian's newest."""
    debian = sorted(
        Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: float(p.parent.name), reverse=True
    )
    for folder in (*map(Path, os.get_exec_path()), *debian):
        if all(os.access(folder / name, os.X_OK) for name in ("initdb", "postgres")):
            return folder
    raise RuntimeError(
        "PostgreSQL's initdb and postgres were not found. Install them: apt-get install postgresql"
    )


class Postgres:
    """`with Postgres() as server:` gives `server.url`, a plain postgresql:// URL of the superuser.

    Keywords are server settings. `fsync` is off unless given, so a benchmark should pass fsync="on".
    """

    def __init__(self, **settings):
        self._settings = {"fsync": "off", "shared_buffers": "32MB", **settings}
        self._numbers = itertools.count(1)
        self._process = None
        # PostgreSQL refuses to run as root.
        self._account = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}

    def __enter__(self):
        self._bin = _programs()
        self._home = Path(tempfile.mkdtemp(prefix="toolaware-postgres-"))
        try:
            if self._account:
                os.chown(self._home, self._account["user"], self._account["group"])
            self.port = free_port()
            self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
            if self._spawn("initdb", options).wait():
                raise RuntimeError(f"initdb failed:\n{self._log()}")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._home)

    @property
    def pid(self):
        return self._process.pid

    def new_database(self):
        """The URL of a new, empty database."""
        name = f"test_{next(self._numbers)}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.url.rpartition('/')[0]}/{name}"

    def start(self):
        """Start the server, and return when it takes connections."""
        place = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        self._process = self._spawn("postgres", [f"--{k}={v}" for k, v in (self._settings | place).items()])
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                psycopg.connect(self.url, connect_timeout=5).close()
                return
            except psycopg.OperationalError:
                time.sleep(0.05)
        raise RuntimeError(f"PostgreSQL did not start:\n{self._log()}")

    def stop(self):
        """Drop every connection and shut down. The data stays."""
        if self._process:
            self._process.send_signal(signal.SIGINT)
            self._process.wait(START_SECONDS)
            self._process = None

    def signal(self, number):
        """Send it to the server and to each of its children."""
        children = subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(self._process.pid)]).split()
        for pid in (self._process.pid, *map(int, children)):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def restart(self):
        """Drop every connection, and come back on the same port with the same data."""
        self.stop()
        self.start()

    def _spawn(self, program, options):
        with open(self._home / "log", "ab") as log:
            command = [self._bin / program, "-D", self._home / "data", *options]
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self._home, **self._account
            )

    def _log(self):
        return (self._home / "log").read_text(errors="replace")[-2000:]
