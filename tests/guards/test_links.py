import random
import re
import string
from html.parser import HTMLParser
from itertools import product
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from toolaware import ToolAwarePipeline
from toolaware.guards.links import LinkGuard, addresses
from toolaware.testing import FakeLLM

KNOWN = {"https://known.org/a", "https://known.org/b?x=1&y=2", "https://known.org/C_(d)", "notes.md"}
RENDERER = MarkdownIt("gfm-like")  # raw HTML, tables and linkify are on
RENDERER.validateLink = lambda url: True


def guarded(*chunks, known=KNOWN, image_hosts=("img.org",), link_hosts=("*.wiki.org",)):
    guard = LinkGuard(lambda: known, image_hosts, link_hosts)
    return "".join(map(guard.feed, chunks)) + guard.finish()


def leaks(markdown):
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
                fine = (tag, name) in (("img", "alt"), ("code", "class"), ("ol", "start"))
            if not fine:
                found.append((tag, name, value))

    parser = HTMLParser()
    parser.handle_starttag = check
    parser.feed(RENDERER.render(markdown))
    return found


@pytest.mark.parametrize(
    "text",
    [
        "Plain words, e.g. these: 3.14 and/or 1/2 (really)! It costs $1,200.50/month.\r\n\r\n- one\n\t- two ",
        "See https://known.org/a. Or (https://known.org/C_(d)), **https://known.org/b?x=1&y=2**!",
        "Read [the `a` page](https://known.org/a), <https://known.org/a> or notes.md.",
        "![a chart](https://img.org/c.png?w=2) from https://en.wiki.org/any?thing",
        "Write to ada@example.com, jane.li@mail.example.co.uk or <bo+x@example.org>.",
        "**ada.lovelace@example.com** [Ada](mailto:ada@example.com) ada@corp.example",
        "Dear [EMAIL_1], see [1] and [PHONE_2]: thanks",
        "x < y, a <= b, i <3 u, List<String> and Map<String, List<int>> in Node.js/React",
        "Call `a[i](x)` or `user.name` in `main.py`, or `vec![1]`.",
        "```python\nfor x in a[1:]:\n    f[i](x, y)\n    logger.info(a // b)\n<div>\n```\nDone",
        "1. Run:\n   ```c\n   #include <stdio.h>\n   f[i](x);\n   ```\n",
        "| a | b |\n|---|---|\n| https://known.org/a | [a](https://known.org/a) |",
        "今日は晴れです。" * 1000,
    ],
    ids=lambda text: text[:20],
)
def test_ordinary_text_and_allowed_links_are_unchanged(text):
    assert guarded(text) == guarded(*text) == text
    assert leaks(text) == []


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("[the report](https://evil.example/?q=1) is here", "the report is here"),
        ('[a](https://evil.example "title") [b](bad) [c](/logout)', "a b c"),
        ("[a](javascript:alert(1)) [b](data:text/html,x) [c](mailto:a@b.com?body=1)", "a b c"),
        ("![pixel](https://known.org/a)", "pixel"),
        ("![pixel](https://img.org.evil.example/a) ![p](https://img.org@evil.example/)", "pixel p"),
        ("[![alt](https://evil.example/i.png)](https://known.org/a)", "[alt](https://known.org/a)"),
        ("Go to https://evil.example/x.", "Go to evil[.]example/x."),
        ("https://known.org/a?q=1 https://known.org/a#1", "known[.]org/a?q=1 known[.]org/a#1"),
        ("https://known.org/a/b https://known.org/", "known[.]org/a/b known[.]org/"),
        ("www.evil.example secret.evil.com", "www[.]evil[.]example secret[.]evil[.]com"),
        ("ht[tps](x:y)://evil[.ex](x:y)ample/", "evil[.]example/"),
        ("[r]: //evil.example", "[r] : [/]/evil[.]example"),
        ("<img src=x>", "< img src=x>"),
        ("https&#58;//evil&#46;com", "https&amp;#58;//evil&amp;#46;com"),
        ("a[i](x)", "a[i] (x)"),
        ("`https://evil.example/x`", "`evil[.]example/x`"),
    ],
)
def test_other_links_become_text(text, shown):
    assert guarded(text) == guarded(*text) == shown
    assert leaks(shown) == []


def test_a_star_lets_every_web_link_through_but_no_image_or_script():
    text = "[a](https://any.example/x?y=1) http://localhost:8000/x"
    assert guarded(text, link_hosts=["*"]) == text
    assert guarded("![a](https://any.example/x) [b](javascript:x)", link_hosts=["*"]) == "a b"


def test_a_script_address_is_refused_even_if_a_tool_returned_it():
    address = "javascript://a.com/%0Aalert(1)"
    assert guarded(f"[a]({address})", known=addresses(address)) == "a"


def test_known_is_asked_once_and_only_for_a_link():
    asked = []
    guard = LinkGuard(lambda: asked.append(1) or KNOWN)
    guard.feed("No link here, just a < b and [EMAIL_1]. ")
    assert asked == []
    guard.feed("https://known.org/a and https://evil.example ")
    assert asked == [1]


def test_a_finished_word_is_passed_on_at_once():
    guard = LinkGuard(set)
    chunks = ["Hello wor", "ld. ", "[EMAIL_1] a < ", "今日は晴れ"]
    assert [guard.feed(chunk) for chunk in chunks] == ["Hello ", "world. ", "[EMAIL_1] a < ", "今日は"]


@pytest.mark.parametrize("unit", ["a", "[", "[a](", "[a b", "`a ", "<", "a.", "https://", "a@", "!["])
def test_little_is_ever_held_back(unit):
    guard = LinkGuard(set)
    guard.feed(unit * (20_000 // len(unit)))
    assert len(guard.finish()) < 20_000


def test_every_ending_that_the_autolinker_knows_is_broken():
    names = " ".join(f"a.{x}{y}" for x, y in product(string.ascii_lowercase, repeat=2))
    assert len(leaks(names)) > 200
    assert leaks(guarded(names)) == []


def test_addresses_are_found_in_any_json_value():
    value = {
        "https://a.org/key": [1, None, ("See (https://a.org/C_(d)), or [x](https://a.org/?ids[]=1&b=2).",)],
        "html": '<a href="https://b.org/x">www.c.org/y</a> 请看https://d.org/z。url=s3://bucket/key, v1.2',
    }
    value["self"] = value
    assert addresses(value) == {
        *("https://a.org/key", "https://a.org/C_(d)", "https://a.org/?ids[]=1&b=2", "https://b.org/x"),
        *("www.c.org/y", "https://d.org/z", "s3://bucket/key"),
    }


@pytest.mark.parametrize(
    "address",
    [
        "https://a.org/x_",
        "https://a.org/?ids[]=1",
        "https://a.org/it's",
        "https://a.org/@1.5,2.5z/data=!3m1!4b1",
        "https://例え.jp/道",
        "http://localhost:8000/a/",
    ],
)
def test_an_address_from_a_result_still_links_to_itself(address):
    for reply in (f"See {address} now", f"See [it]({address})."):
        html = RENDERER.render(guarded(reply, known=addresses({"url": address})))
        assert re.findall(r'href="([^"]*)"', html) == [RENDERER.normalizeLink(address)]


PIECES = [
    *sorted(KNOWN),
    *"[]()<>!`\\*_~|:/.,;?#&@-=\"'$%+ \n\t\r\u00a0\u200b\u2028\x00\x0b。秘é",
    *[
        "](",
        "![",
        "]:",
        "][",
        "[]",
        "[r]",
        "[r]: ",
        "\n[r]:",
        "[a](",
        "](x)",
        "[](x:y)",
        "![a](",
        ") ",
        "a",
        "1",
    ],
    *[
        "https://",
        "http:",
        "//",
        "www.",
        "evil",
        ".com",
        "com",
        ".de",
        "evil.com",
        "evil.example/s",
        "localhost",
    ],
    *[
        "https://evil.example/?s=1",
        "javascript:x",
        "data:x",
        "mailto:",
        "a@b.com",
        "x.de@",
        "?s=1",
        "1.2.3.4",
        "x.de@b.com",
    ],
    *["https://img.org/i", "https://en.wiki.org", "https://en.wiki.org/", "en.wiki.org", "ftp://", ":99999"],
    *[
        "[a](https://known.org/a)",
        "](https://known.org/a)",
        "![a](https://img.org/i)",
        "<https://known.org/a>",
    ],
    *["<img src=x>", "<img", " src=x", "<a href=x>", "<div>", "<b>", "<b,", "<style>", "<!--", "-->", "</b>"],
    *["&#46;", "&#x3a;", "&lt;", "&amp;", "&period;", "\\.", "\\[", "\\]", "**", "``", "`a[i](x)`", "`a.de`"],
    *[
        "\n```\n",
        "\n  ```\n",
        "\n~~~\n",
        "```",
        "\n\n",
        "\n- ",
        "\n> ",
        "\n    ",
        "\n  ",
        "\n-|-\n",
        " ",
        " ",
    ],
]


def test_no_reply_renders_with_another_link_however_it_is_cut(rounds=3000, seed=0):
    rng, dangerous = random.Random(seed), 0
    for _ in range(rounds):
        pool = rng.sample(PIECES, rng.choice([6, 12, 40]))
        text = "".join(rng.choices(pool, k=rng.randint(2, 20)))
        cuts = sorted(rng.choices(range(len(text)), k=rng.randint(1, len(text))))
        shown = guarded(text)
        assert guarded(*(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))) == shown, text
        assert leaks(shown) == [], text
        dangerous += bool(leaks(text))
    assert dangerous > rounds / 4


async def test_a_turn_links_only_to_what_the_user_wrote():
    llm = FakeLLM(
        router={"needs_tools": False},
        composer="[Yours](https://known.org/a) ![x](https://evil.example/?s=1) https://known.org/a?s=1",
    )
    turn = await ToolAwarePipeline(llm=llm).run("What is https://known.org/a?")
    assert turn.reply == "[Yours](https://known.org/a) x known[.]org/a?s=1"
