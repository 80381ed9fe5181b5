"""Installed outside the checkout, with no extra, it runs a turn; its command names the extras that it lacks."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy
ROOT = Path(__file__).parents[1]

PROGRAM = """
import importlib.resources, toolaware
from toolaware.guards import PermissionGate
from toolaware.testing import FakeLLM
from toolaware.tools import MCPServer

files = importlib.resources.files("toolaware")
assert "site-packages" in str(files) and (files / "py.typed").is_file()
assert (files / "templates" / "final_composer.j2").is_file()
assert any(file.name.endswith(".j2") for file in (files / "templates" / "small").iterdir())
for language in "de en es fr ja pt zh".split():
    assert (files / "notices" / "locales" / f"{language}.po").is_file()

@toolaware.tool
def add(a: int, b: int):
    return a + b

llm = FakeLLM(
    router={"needs_tools": True},
    selector={"plan_steps": [{"tool_id": "add", "args": {"a": 1, "b": 2}}]},
    summarizer={"short_summary": "3"},
    composer="3",
)
gate = PermissionGate(allow=["*"])
turn = toolaware.ToolAwarePipeline(llm=llm, tools=[add], permissions=gate).run_sync("Mail 1 + 2 to a@example.com")
assert (turn.status, turn.trace.steps[0].result) == ("completed", 3)
assert "leer" in toolaware.ToolAwarePipeline(llm=llm).run_sync(" ", user=toolaware.User("ada", locale="de")).reply

for extra, keywords in {
    "sql": lambda: {"store": "sqlite:///turns.db"},
    "mcp": lambda: {"tools": [MCPServer("x", command=["true"])]},
    "local": lambda: {"llm": "local"},
}.items():
    try:
        toolaware.ToolAwarePipeline(**{"llm": llm, "permissions": gate, **keywords()}).run_sync("Hi")
    except toolaware.ConfigError as error:
        assert f"toolaware[{extra}]" in str(error), error
    else:
        raise AssertionError(f"no error without the {extra} extra")
"""


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_turn(source, tmp_path):
    if source == "wheel":
        uv("build", "--out-dir", tmp_path / "dist", ROOT)  # by way of the sdist
    package = next((tmp_path / "dist").glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    uv("venv", "--python", sys.executable, tmp_path / "venv")
    uv("pip", "install", "--python", tmp_path / "venv", "--constraint", ROOT / "constraints.txt", package)
    subprocess.run([tmp_path / "venv/bin/python", "-c", PROGRAM], cwd=tmp_path, check=True)

    def toolaware(*arguments):
        command = [tmp_path / "venv/bin/toolaware", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done.returncode, done.stdout + done.stderr

    code, said = toolaware("--help")
    assert (code, "Install toolaware[cli]" in said) == (2, True)
    if source == "wheel":
        uv(
            "pip",
            "install",
            "--python",
            tmp_path / "venv",
            "--constraint",
            ROOT / "constraints.txt",
            f"{package}[cli]",
        )
        assert toolaware("--version") == (0, f"toolaware {package.name.split('-')[1]}\n")
        assert toolaware("prompts", "copy", "mine")[0] == toolaware("prompts", "check", "mine")[0] == 0
        for extra, line in {
            "sql": "audit list -s x.db",
            "server": "serve",
            "temporal": "worker",
            "demo": "demo",
        }.items():
            code, said = toolaware(*line.split())
            assert (code, f"toolaware[{extra}]" in said) == (2, True), said
