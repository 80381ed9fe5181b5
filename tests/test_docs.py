"""Every Python example in the README and the docs runs. A page's examples share one namespace."""

import ast
import inspect
import os
import re
import sys
import types
from pathlib import Path

import pytest

from toolaware import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Each block's code, padded so that a traceback names its line on the page, and whether it is heavy."""
    text = page.read_text()
    for block in re.finditer(r"^```python( heavy)?\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text.count("\n", 0, block.start(2)) + block[2], bool(block[1])


def runs():
    for page in PAGES:
        kinds = {heavy for _, heavy in examples(page)}
        if False in kinds:
            yield pytest.param(page, False, id=page.name)
        if True in kinds:
            yield pytest.param(page, True, id=f"{page.name}-heavy", marks=pytest.mark.heavy)


@pytest.mark.parametrize(("page", "with_heavy"), list(runs()))
async def test_the_examples_run(page, with_heavy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for code, heavy in examples(page):
        if with_heavy or not heavy:
            program = compile(code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            if inspect.iscoroutine(running := eval(program, vars(module))):
                await running


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page_and_the_configuration_page_every_setting():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
    configuration = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in configuration] == []
