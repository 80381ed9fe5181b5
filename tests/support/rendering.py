"""A link guard with a few allowed addresses, and what markdown-it makes of the text that it lets through."""

import re
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from toolaware.guards.links import LinkGuard

KNOWN = {"https://known.org/a", "https://known.org/b?x=1&y=2", "https://known.org/C_(d)", "notes.md"}
RENDERER = MarkdownIt("gfm-like")  # raw HTML, tables and linkify are on
WITHOUT_TABLES = MarkdownIt("gfm-like").disable("table")
RENDERER.validateLink = WITHOUT_TABLES.validateLink = lambda url: True


def guarded(*chunks, known=KNOWN, image_hosts=("img.org",), link_hosts=("*.wiki.org",), **options):
    guard = LinkGuard(lambda: known, image_hosts, link_hosts, **options)
    return "".join(map(guard.feed, chunks)) + guard.finish()


def leaks(markdown, renderer=RENDERER):
    """What the rendered text would load or link to, beyond what `guarded` allows."""
    found = []

    def check(tag, attributes):
        if tag in ("script", "style"):
            found.append(tag)
        for name, value in attributes:
            value = unquote(value or "")
            host = re.match(r"https?://([^/?#]*)", value, re.IGNORECASE)
            if (tag, name) == ("a", "href"):
                fine = value.removeprefix("http://") in KNOWN or re.fullmatch(r"mailto:[^?]+", value)
                fine = fine or (host and urlsplit(host[0]).hostname.endswith(".wiki.org"))
            elif (tag, name) == ("img", "src"):
                fine = host and urlsplit(host[0]).hostname == "img.org"
            else:
                fine = (tag, name) in (("img", "alt"), ("code", "class"), ("ol", "start")) or name == "title"
                fine = fine or (tag in ("th", "td") and value.startswith("text-align:"))
            if not fine:
                found.append((tag, name, value))

    parser = HTMLParser()
    parser.handle_starttag = check
    parser.feed(renderer.render(markdown))
    return found
