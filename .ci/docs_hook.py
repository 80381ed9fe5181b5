"""Makes links that leave docs/ work on the site: each file or folder that they reach becomes a page."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
CODE_OR_LINK = re.compile(r"^```.*?^```$|`[^`\n]*`|\]\((?!\w+:)([^)#\s]+)", re.MULTILINE | re.DOTALL)
LANGUAGES = {".py": "python", ".j2": "jinja", ".po": "po", ".toml": "toml", ".yml": "yaml"}


def address(path):
    """Where a file of the repository stands on the site."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(ROOT).as_posix().lstrip(".")  # MkDocs leaves hidden files out
    return f"repository/{name}" if path.suffix == ".md" else f"repository/{name}.md"


def markdown(path):
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    title = f"# {path.relative_to(ROOT).as_posix()}\n\n"
    if path.is_dir():
        names = sorted(child.name for child in path.iterdir() if not child.name.startswith((".", "__")))
        return title + "".join(f"- [{name}]({path.name}/{name})\n" for name in names)
    return f"{title}``````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text(encoding='utf-8')}\n``````\n"


def for_site(path, reached):
    """A page with the site's addresses in its links. What they lead to is appended to `reached`."""

    def relink(match):
        if not match[1] or not (target := (path.parent / match[1]).resolve()).exists():
            return match[0]  # MkDocs reports a link that leads nowhere
        reached.append(target)
        return "](" + Path(os.path.relpath(address(target), Path(address(path)).parent)).as_posix()

    if path.is_file() and path.suffix != ".md":
        return markdown(path)
    # `heavy` is a mark for tests/test_docs.py, and would break the block.
    return CODE_OR_LINK.sub(relink, markdown(path)).replace("```python heavy\n", "```python\n")


def on_files(files, config):
    reached = []
    for file in files.documentation_pages():
        file.content_string = for_site(DOCS / file.src_uri, reached)
    while reached:
        path = reached.pop()
        if not path.is_relative_to(DOCS) and not files.get_file_from_path(address(path)):
            page = for_site(path, reached)
            files.append(
                File.generated(config, address(path), content=page, inclusion=InclusionLevel.NOT_IN_NAV)
            )
    return files
