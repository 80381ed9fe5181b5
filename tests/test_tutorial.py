"""The tutorial is followed as a reader would: in a new environment, with its files, edits and commands.

A block with a `title` is a file or an edit of one. A `console` block holds commands and what they print.
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import free_port, wait_for_port

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r'^(`{3,})(\w+)(?: title="(.*?)")?\n(.*?)^\1$', re.MULTILINE | re.DOTALL)


class Reader:
    def __init__(self, home):
        (home / "toolaware").symlink_to(ROOT)
        self.home, self.project, self.port = home, home / "shop", free_port()
        self.serve = self.server = None
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PIP_CONSTRAINT": str(ROOT / "constraints.txt"),
            "PIP_COMPILE": "false",
            "UVICORN_PORT": str(self.port),
            "no_proxy": "127.0.0.1",
        }

    def install(self, commands):
        subprocess.run(["bash", "-ec", commands], cwd=self.home, env=self.environment, check=True)

    def save(self, name, text):
        self.stop_server()  # `--reload` would restart it too, but gives no sign of when it has
        (self.project / name).parent.mkdir(exist_ok=True)
        (self.project / name).write_text(text.replace(":8000", f":{self.port}"))

    def append(self, name, text):
        self.save(name, f"{(self.project / name).read_text()}\n\n{text}")

    def edit(self, name, diff):
        before, after = (
            "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != sign) for sign in "+-"
        )
        text = (self.project / name).read_text()
        assert text.count(before) == 1, diff
        self.save(name, text.replace(before, after))

    def start(self, command, **options):
        shell = ["bash", "-ec", f". .venv/bin/activate; {command}"]
        return subprocess.Popen(shell, cwd=self.project, env=self.environment, **options)

    def run(self, command):
        if "say.py" in command and not self.server:
            self.server = self.start(self.serve, start_new_session=True)
            wait_for_port(self.port, self.server)
        process = self.start(command, stdout=subprocess.PIPE, text=True)
        printed, _ = process.communicate()
        assert process.returncode == 0, printed
        return printed

    def stop_server(self):
        if self.server:
            os.killpg(self.server.pid, signal.SIGINT)
            self.server.wait()
            self.server = None


@pytest.mark.heavy
def test_a_reader_sees_what_the_tutorial_shows(tmp_path):
    reader = Reader(tmp_path)
    try:
        for _, language, name, text in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
            if name.endswith(", at the end"):
                reader.append(name.partition(",")[0], text)
            elif name:
                (reader.edit if language == "diff" else reader.save)(name, text)
            elif text.startswith("uvicorn"):
                reader.serve = text
            elif language == "sh":
                reader.install(text)
            else:
                assert language == "console", f"nothing runs this block:\n{text}"
                for exchange in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                    command, _, shown = exchange.partition("\n")
                    printed = reader.run(command)
                    assert re.fullmatch(re.escape(shown).replace(r"\.\.\.", ".*"), printed, re.DOTALL), (
                        printed
                    )
    finally:
        reader.stop_server()
    assert reader.serve and "anthropic:" in (reader.project / "assistant.py").read_text()
