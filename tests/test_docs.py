"""Every Python example in the README and the docs runs. A page's examples share one namespace."""

import re
from pathlib import Path

import pytest

from tests.support.doc_examples import run_examples, runs

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize(("page", "with_heavy"), list(runs(PAGES)))
async def test_the_examples_run(page, with_heavy, tmp_path, monkeypatch):
    await run_examples(page, with_heavy, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("benchmarks/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_navigation_lists_every_page():
    listed = re.findall(r" ([\w-]+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))
