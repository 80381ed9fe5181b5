"""Throw-away servers on loopback."""

import shutil
import socket
import subprocess
import time


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port, process, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        assert process.poll() is None, f"{process.args[0]} ended with code {process.returncode}"
        assert time.monotonic() < deadline, f"{process.args[0]} did not listen within {seconds} s"
        time.sleep(0.02)


class Redis:
    """A real `redis-server` that keeps nothing on disk."""

    def __init__(self):
        self._port = free_port()
        self.url = f"redis://127.0.0.1:{self._port}"

    def start(self):
        program = shutil.which("redis-server")
        assert program, "redis-server is not on PATH. Install Debian's redis-server."
        command = [program, "--bind", "127.0.0.1", "--port", str(self._port), "--save", ""]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_for_port(self._port, self._process)

    def signal(self, number):
        self._process.send_signal(number)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
