import ast
from importlib import import_module
from pathlib import Path

import pytest

FILES = sorted((Path(__file__).parents[2] / "examples").rglob("*.py"))


def private_uses(source):
    """Imports that no `__all__` lists, and private attributes of anything but `self`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):  # what is then taken from the module could not be checked
                yield from (each.name for each in names if each.name.split(".")[0] == "toolaware")
            case ast.ImportFrom(module=module, level=0) if module.split(".")[0] == "toolaware":
                public = getattr(import_module(module), "__all__", ())
                yield from (f"{module}.{each.name}" for each in node.names if each.name not in public)
            case ast.Attribute(attr=name) if name.startswith("_") and not name.endswith("__"):
                if ast.unparse(node.value) != "self":
                    yield name


def test_the_examples_use_only_the_public_api():
    assert {"clinical", "data_protection", "personal"} <= {path.parent.name for path in FILES}
    assert [(path, use) for path in FILES for use in private_uses(path.read_text(encoding="utf-8"))] == []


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
