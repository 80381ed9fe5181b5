import sys
import types

import pytest
from typer.testing import CliRunner

from tests.support.turns import pipeline, scripted
from toolaware import tool
from toolaware.cli.app import app


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder, and fails on a traceback."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments, typed=""):
        return CliRunner().invoke(app, list(map(str, arguments)), input=typed, catch_exceptions=False)

    yield run
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def host(monkeypatch):
    """The module `host`. `host.build(...)` makes its `pipeline`, on a scripted model and with mail tools."""
    module = types.ModuleType("host")
    monkeypatch.setitem(sys.modules, "host", module)
    module.outbox, module.mail = [], {"from": "a stranger", "subject": "Lunch"}

    @tool(name="mail.latest", read_only=True)
    def latest() -> dict:
        """Read the newest message in the inbox."""
        print("a tool's own print")
        return module.mail

    @tool(name="mail.send")
    def send(to: str) -> None:
        """Send a letter."""
        module.outbox.append(to)

    def build(*steps, llm=None, tools=(), **keywords):
        module.llm = llm or scripted(*steps)
        module.pipeline = pipeline(module.llm, [latest, send, *tools], **keywords)
        return module.pipeline

    module.build = build
    return module
