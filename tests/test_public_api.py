"""docs/api.md is the public API: it shows every name, and the examples and the outer layers use nothing else."""

import ast
import re
from importlib import import_module
from pathlib import Path

import griffe
import pytest
import yaml

from toolaware import Settings

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/api.md").read_text("utf-8")
MODULES = re.findall(r"^## `(.*)`$", PAGE, re.MULTILINE)
# Plumbing that the library's own outer layers share with its core.
SHARED = {
    "toolaware.__version__",
    "toolaware.errors.needs_extra",
    "toolaware.history.read_history",
    "toolaware.inputs.Refusal",
    "toolaware._support.sealing.Cipher",
    "toolaware._support.threads",
    "toolaware._support.lru.LRU",
    *(f"toolaware.guards.links.{name}" for name in ("addresses", "linked_in")),
    *(f"toolaware._support.json_values.{name}" for name in ("SMALL_CHARS", "is_small")),
    *(f"toolaware._support.json_values.{name}" for name in ("as_json", "cut", "normalise")),
    *(f"toolaware.dto.attachments.MAX_{name}" for name in ("ATTACHMENTS", "ATTACHMENT_BYTES", "NAME_CHARS")),
    "toolaware.tools.tool.Preview",
    "toolaware.tools.wording.SourceOptions",
    "toolaware.tools.wording.Wording",
    "toolaware.trust.explanation.origins",
    "toolaware.turn.toolbox.NO_SUCH_TOOL",
    "toolaware.errors.Undecryptable",
    "toolaware.errors",
    "toolaware.testing",
}


@pytest.fixture(scope="module")
def reference():
    """What the site's generator reads of each name that the page shows, by the place where it is defined."""
    package = griffe.load("toolaware", search_paths=[ROOT / "src"], resolve_aliases=True)
    shown = {}
    for path, options in re.findall(r"^::: toolaware\.(\S+)\n((?: .*\n)*)", PAGE, re.MULTILINE):
        thing, options = package[path], yaml.safe_load(options) or {"options": {}}
        if thing.is_module:
            members = [thing[name] for name in import_module(thing.path).__all__]
        else:
            members = [thing, *(thing[name] for name in options["options"].get("members") or ())]
        shown |= {member.canonical_path: member for member in members}
    return package, shown


@pytest.mark.parametrize("module", MODULES)
def test_the_reference_shows_each_name_that_a_module_exports(module, reference):
    package, shown = reference
    paths = [f"{module}.{name}".removeprefix("toolaware.") for name in import_module(module).__all__]
    things = [package[path] for path in paths]
    things = [each[each.name] if each.is_module else each for each in things]  # `tool` is in tool.py
    assert [each.path for each in things if each.canonical_path not in shown] == []


def test_all_that_the_reference_shows_has_a_docstring(reference):
    package, shown = reference
    pipeline = package["ToolAwarePipeline"].members.values()
    methods = [each for each in pipeline if each.is_function and not each.name.startswith("_")]
    assert [each.path for each in [*shown.values(), *methods] if not each.docstring] == []


def test_the_reference_describes_every_setting(reference):
    package, _ = reference
    assert [name for name in Settings.model_fields if not package["Settings"][name].docstring] == []


def private_uses(source):
    """Imports that the reference does not list, and private attributes that are not the file's own."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):  # what is then taken from the module could not be checked
                yield from (each.name for each in names if each.name.split(".")[0] == "toolaware")
            case ast.ImportFrom(module=module, level=0) if module.split(".")[0] == "toolaware":
                public = import_module(module).__all__ if module in MODULES else ()
                yield from (f"{module}.{each.name}" for each in node.names if each.name not in public)
            case ast.Attribute(attr=name) if name.startswith("_") and not name.endswith("__"):
                if ast.unparse(node.value) != "self" and name != "_asdict" and f"def {name}(" not in source:
                    yield name


@pytest.mark.parametrize("folder", ["examples", "src/toolaware/cli", "src/toolaware/integrations"])
def test_only_the_public_api_is_used_in(folder):
    files = list((ROOT / folder).rglob("*.py"))
    uses = {use for path in files for use in private_uses(path.read_text("utf-8"))}
    if folder != "examples":
        own = ("toolaware.cli", "toolaware.integrations", "toolaware.demo")
        uses = {use for use in uses - SHARED if not use.startswith(own)}
    assert files and not uses


@pytest.mark.parametrize(
    "source",
    [
        "from toolaware.turn.state import TurnState",
        "from toolaware import assembly",
        "import toolaware.flow",
        "pipeline._runtime",
    ],
)
def test_the_check_finds_a_private_use(source):
    assert len(list(private_uses(source))) == 1
