"""Help, examples, and what happens at a user's mistake."""

import json
import re
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from typer.main import get_command

from tests.support.servers import free_port
from toolaware import __version__
from toolaware.cli.app import app

ROOT = get_command(app)
MANUAL = (Path(__file__).parents[2] / "docs/cli.md").read_text()
APP = """
from toolaware import ToolAwarePipeline
from toolaware.guards import PermissionGate
print("a module's own print")
def ping(): ...
def build():
    return ToolAwarePipeline(tools=iter([ping]), permissions=PermissionGate(allow=["*"]))
async def build_later():
    return build()
pipeline = build()
"""


def paths(command=ROOT, path=()):
    if not hasattr(command, "commands"):
        return [path]
    return [found for name, each in command.commands.items() for found in paths(each, (*path, name))]


def parse(line):
    command, words = ROOT, shlex.split(line, comments=True)[1:]
    while hasattr(command, "commands") and words[0] in command.commands:
        command = command.commands[words.pop(0)]
    Path("my_prompts").mkdir(exist_ok=True)
    Path("cases.jsonl").touch()
    command.make_context("toolaware", words)
    return command


@pytest.mark.parametrize("path", paths(), ids=" ".join)
def test_each_command_has_help_with_examples_that_parse_and_is_in_the_manual(cli, path):
    shown = cli(*path, "--help").stdout
    examples = re.findall(r"^ +(toolaware .*)$", shown, re.MULTILINE)
    assert {parse(line).name for line in examples} == {path[-1]}
    assert max(map(len, shown.splitlines())) <= 80
    assert f"toolaware {' '.join(path)}" in MANUAL


@pytest.mark.parametrize("group", ["audit", "tools", "prompts"])
def test_each_group_has_an_example_that_parses(cli, group):
    assert parse(cli(group, "--help").stdout.splitlines()[-1]).name in ROOT.commands[group].commands


def test_the_commands_in_the_manual_parse(cli):
    assert len([parse(line) for line in re.findall(r"^toolaware [a-z].*", MANUAL, re.MULTILINE)]) >= len(
        paths()
    )


@pytest.mark.heavy
def test_help_loads_nothing_heavy_and_a_missing_extra_is_named():
    program = """
import atexit, runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop().split()))
atexit.register(lambda: print(*sys.modules))
runpy.run_module("toolaware", run_name="__main__")
"""

    def run(missing):
        return subprocess.run(
            [sys.executable, "-c", program, "--help", missing], capture_output=True, text=True
        )

    done = run("")
    heavy = {"openai", "anthropic", "sqlalchemy", "fastapi", "mcp", "temporalio", "toolaware.testing"}
    assert (done.returncode, heavy & set(done.stdout.splitlines()[-1].split())) == (0, set())
    done = run("typer")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Install toolaware[cli]" in done.stderr


def test_the_version(cli):
    assert cli("--version").stdout == f"toolaware {__version__}\n"


@pytest.mark.parametrize(
    "target", ["shop:pipeline", "shop", "shop:build", "shop:build_later", "shop.py", "./shop.py:build"]
)
def test_each_way_to_name_a_pipeline(cli, monkeypatch, target):
    Path("shop.py").write_text(APP)
    monkeypatch.setenv("TOOL_AWARE_PIPELINE", target)
    done = cli("tools", "list", "--json")
    assert [tool["name"] for tool in json.loads(done.stdout)] == ["ping"]
    assert "a module's own print" in done.stderr


def test_a_pipelines_file_may_have_an_upper_case_suffix(cli):
    Path("SHOP.PY").write_text(APP, "utf-8-sig", newline="\r\n")
    assert "ping" in cli("tools", "list", "-p", "SHOP.PY").stdout


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("tools list", 2, "TOOL_AWARE_PIPELINE"),
        ("tools list -p nowhere:pipeline", 2, "No module named 'nowhere'"),
        ("tools list -p nowhere.py:pipeline", 2, "No such file"),
        ("tools list -p :", 2, "could not be loaded"),
        ("tools list -p shop:pipline", 2, "Did you mean shop:pipeline?"),
        ("tools list -p shop:ping", 2, "gives a NoneType"),
        ("tools list -p shop:__name__", 2, "gives a str"),
        ("tools list -p raises", 2, "raises.py, line 2: KeyError: 'DATABASE'"),
        ("tools list -p exits.py", 2, "SystemExit: no settings"),
        ("tools list -p typo.py", 2, "SyntaxError"),
        ("tools list -p bad.json", 2, "line 1 column 2"),
        ("tools list -p gone.json", 2, "No such file"),
        ("chat", 2, "--model"),
        ("chat -m gpt", 2, "does not name a provider"),
        ("chat -p shop --store nowhere/turns.db", 4, "unable to open database file"),
        ("audit list", 2, "TOOL_AWARE_STORE"),
        ("audit list -p shop", 2, "keeps its audit in memory"),
        ("audit list -p stored", 2, "no such file"),
        ("audit list -s sqlite:///trns.db", 2, "no such file"),
        ("audit list -s sqlite://trns.db", 2, "There is no store"),
        ("audit prune -s trns.db --older-than 1d", 2, "no such file"),
        ("replay abc -s trns.db", 2, "no such file"),
        ("serve -s trns.db --port 0", 2, "no such file"),
        ("audit list -s other.db", 2, "none of toolaware's tables"),
        ("audit list -s shop.py", 2, "not a database"),
        ("audit list -s mysql://localhost/x", 2, "does not support"),
        ("audit list -s postgresql://127.0.0.1:PORT/x", 4, "OperationalError"),
        ("audit list -s x.db --since 01/02/2027", 2, "is not a time"),
        ("audit list -s x.db --status fine", 2, "completed"),
        ("audit prune -s x.db --older-than 3m", 2, "is not a span"),
        ("audit prune -s x.db --older-than -1d", 2, "is not a span"),
        ("prompts copy shop.py/x", 2, "Not a directory"),
        ("worker -p shop", 2, "does not use Temporal"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_new_database(cli, line, code, words):
    files = {
        "shop.py": APP,
        "stored.py": "import toolaware\npipeline = toolaware.ToolAwarePipeline(store='sqlite:///trns.db')",
        "raises.py": "import os\nos.environ['DATABASE']",
        "exits.py": "raise SystemExit('no settings')",
        "typo.py": "def (",
        "bad.json": "{servers}",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    with closing(sqlite3.connect("other.db")) as other:
        other.execute("CREATE TABLE orders (id)")
    done = cli(*line.replace("PORT", str(free_port())).split())
    assert (done.exit_code, done.stdout) == (code, "")
    assert words in done.stderr
    assert [file.name for file in Path().glob("*.db")] == ["other.db"]


def test_a_missing_extra_of_one_command_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    done = cli("serve", "-p", "host")
    assert (done.exit_code, "toolaware[server]" in done.stderr) == (2, True)


@pytest.mark.parametrize("options", [[], ["--json"]])
@pytest.mark.heavy
def test_a_closed_pipe_ends_it_quietly(tmp_path, options):
    command = [sys.executable, "-m", "toolaware", "prompts", "copy", tmp_path, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
