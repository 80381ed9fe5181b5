"""How much ordinary markdown the link guard changes, and how fast it streams.

Every Markdown file of the installed packages goes through a guard that has seen no address, and is rendered
by markdown-it with tables, raw HTML and linkify, before and after. A rendered line has changed if the
guarded rendering lacks it. Lines with a real link, an image or raw HTML are left out. A bare name that
linkify would link, such as README.md, is no real link: its line is counted, and may only gain a code span.
"""

import argparse
import re
import sysconfig
import time
from difflib import SequenceMatcher
from pathlib import Path

from markdown_it import MarkdownIt

from toolaware.guards.links import LinkGuard

LEFT_OUT = "\ue000"
BARE_NAME = re.compile(r"<name>(.*?)</name>")


def renderer() -> MarkdownIt:
    def raw(self, tokens, index, options, env):
        return re.sub(r"(?m)^(?=.|\n)", LEFT_OUT, tokens[index].content)

    def link(self, tokens, index, options, env):
        token = tokens[index]
        if token.markup != "linkify" or re.search(r"//|www\.|@", tokens[index + token.nesting].content):
            return LEFT_OUT
        return "<name>" if token.nesting > 0 else "</name>"

    markdown = MarkdownIt("gfm-like")
    markdown.add_render_rule("html_block", raw)
    markdown.add_render_rule("html_inline", raw)
    markdown.add_render_rule("link_open", link)
    markdown.add_render_rule("link_close", link)
    return markdown


def guarded(text: str, chunk: int) -> str:
    guard = LinkGuard(set)
    return "".join(guard.feed(text[at : at + chunk]) for at in range(0, len(text), chunk)) + guard.finish()


def changes(before: str, after: str) -> tuple[int, int, list[str]]:
    """The number of lines counted, how many of them only gained a code span, and those that changed."""
    old, new = before.splitlines(), after.splitlines()
    counted = [LEFT_OUT not in line and "<img " not in line for line in old]
    named, changed = 0, []
    for kind, start, end, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        texts = {re.sub("</?code>", "", line) for line in new[first:last]}
        for index in range(start, end) if kind != "equal" else ():
            if not counted[index]:
                continue
            if (
                BARE_NAME.search(old[index])
                and re.sub("</?code>", "", BARE_NAME.sub(r"\1", old[index])) in texts
            ):
                named += 1
            else:
                changed.append(old[index])
    return sum(counted), named, changed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, default=Path(sysconfig.get_path("purelib")))
    parser.add_argument("--readmes", action="store_true", help="read the packages' descriptions instead")
    parser.add_argument("--show", action="store_true", help="print each line that changed")
    options = parser.parse_args()
    paths = sorted(options.folder.rglob("METADATA" if options.readmes else "*.md"))
    texts = [path.read_text(errors="replace") for path in paths if path.is_file()]
    if options.readmes:
        texts = [text.partition("\n\n")[2] for text in texts if "Content-Type: text/markdown" in text]
    started = time.process_time()
    shown = [guarded(text, chunk=4) for text in texts]
    seconds = time.process_time() - started
    render = renderer().render
    results = [changes(render(text), render(safe)) for text, safe in zip(texts, shown, strict=True)]
    lines, named = sum(result[0] for result in results), sum(result[1] for result in results)
    changed = [line for result in results for line in result[2]]
    if options.show:
        print(*changed, sep="\n")
    print(f"{len(texts)} files, {lines} lines: {len(changed)} changed ({len(changed) / lines:.3%})")
    print(f"{named} more have a bare name in a code span instead of a link")
    print(f"{seconds / sum(map(len, texts)) * 4e6:.1f} µs of CPU for a chunk of 4 characters")


if __name__ == "__main__":
    main()
