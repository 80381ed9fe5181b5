"""docs/api.md is the public API: it matches the code, and the examples and the outer layers use nothing else."""

import ast
import inspect
import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
_, *_PARTS = re.split(r"^## `(.*)`$", (ROOT / "docs/api.md").read_text("utf-8"), flags=re.MULTILINE)
SECTIONS = dict(zip(_PARTS[::2], _PARTS[1::2], strict=True))
OWNERS = {"pipeline": "ToolAwarePipeline", "ctx": "ToolContext"}
# Plumbing that the library's own outer layers share with its core.
SHARED = {
    "toolaware.errors.needs_extra",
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


def entries(module):
    """Each listed name, its arguments if they are shown, and the rest of its row."""
    for first, rest in re.findall(r"^\| (`.*?`) \| (.*) \|$", SECTIONS[module], re.MULTILINE):
        for name, arguments in re.findall(r"`(?:await )?([\w.]+)(\(.*?\))?`", first):
            owner, dot, member = name.partition(".")
            yield OWNERS.get(owner, owner) + dot + member, arguments, rest


@pytest.mark.parametrize("module", SECTIONS)
def test_the_reference_lists_what_each_module_exports_with_its_true_arguments_and_fields(module):
    code = import_module(module)
    assert {name for name, *_ in entries(module) if "." not in name} == set(code.__all__)
    for name, arguments, rest in entries(module):
        thing = attrgetter(name)(code)
        if arguments:
            real = [n for n in inspect.signature(thing).parameters if n != "self"]
            assert re.findall(r"(?:^\(|, )\**(\w+)", arguments) == real, name
        elif module == "toolaware.dto" and hasattr(thing, "model_fields"):
            assert re.findall(r"`(\w+)`", rest) == [*thing.model_fields, *thing.model_computed_fields], name


def private_uses(source):
    """Imports that the reference does not list, and private attributes that are not the file's own."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):  # what is then taken from the module could not be checked
                yield from (each.name for each in names if each.name.split(".")[0] == "toolaware")
            case ast.ImportFrom(module=module, level=0) if module.split(".")[0] == "toolaware":
                public = {name for name, *_ in entries(module)} if module in SECTIONS else ()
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
