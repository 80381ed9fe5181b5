"""The journal has one owner."""

import ast
from pathlib import Path

import toolaware
from toolaware.turn.journal import Journal, Step

SOURCE = Path(toolaware.__file__).parent
FIELDS = {"journal": Journal.model_fields, "step": Step.model_fields, "other": Step.model_fields}


def changes(source):
    """Assignments to a field of the journal or of a step, and calls that change one in place."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(ctx=ast.Store()):
                field = node
            case ast.Subscript(value=ast.Attribute() as field, ctx=ast.Store()):
                pass
            case ast.Attribute(value=ast.Attribute() as field, attr="append" | "extend" | "update" | "clear"):
                pass
            case _:
                continue
        if field.attr in FIELDS.get(ast.unparse(field.value).rpartition(".")[2].lstrip("_"), ()):
            yield ast.unparse(node)


def test_only_its_own_methods_change_it():
    files = [
        path for part in ("turn", "service", "phases", "testing") for path in (SOURCE / part).rglob("*.py")
    ]
    found = {path.name: list(changes(path.read_text("utf-8"))) for path in files}
    assert [name for name, lines in found.items() if lines] == ["journal.py"]


def test_the_check_finds_each_kind_of_change():
    source = (
        "self._journal.reply += 'a'\nstep.state = 'done'\njournal.usage['a'] = 1\njournal.faults.append(1)"
    )
    assert len(list(changes(source))) == 4
