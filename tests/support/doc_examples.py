"""Running the Python examples of a Markdown page. They share one namespace."""

import ast
import inspect
import os
import re
import sys
import types

import pytest


def examples(page):
    """Each block's code, padded so that a traceback names its line on the page, and whether it is heavy."""
    text = page.read_text()
    for block in re.finditer(r"^```python( heavy)?\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text.count("\n", 0, block.start(2)) + block[2], bool(block[1])


def runs(pages):
    """The parameters `page` and `with_heavy`."""
    for page in pages:
        kinds = {heavy for _, heavy in examples(page)}
        if False in kinds:
            yield pytest.param(page, False, id=page.name)
        if True in kinds:
            yield pytest.param(page, True, id=f"{page.name}-heavy", marks=pytest.mark.heavy)


async def run_examples(page, with_heavy, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for code, heavy in examples(page):
        if with_heavy or not heavy:
            program = compile(code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            if inspect.iscoroutine(running := eval(program, vars(module))):
                await running
