"""Seeded random replies, judged by markdown-it. Raise `rounds` to search further."""

import random

import pytest

from tests.support.rendering import KNOWN, RENDERER, WITHOUT_TABLES, guarded, leaks
from toolaware.guards.links import addresses, linked_in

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
PIECES += [
    "詳細は",
    "を",
    "README.md",
    "a_",
    "__",
    "~~",
    "`",
    "` ",
    " `",
    "<a ",
    "<a>",
    "\\\\",
    ' "t")',
    "\\|",
    "/>",
]
PIECES += [
    "s3://",
    "[" * 20,
    "[![a](https://img.org/i)",
    "\n\n[r]: https://known.org/a\n\n",
    "](a, ",
    "<br />",
    "{",
]
MARGINS = [
    *["", "", " ", "  ", "   ", "    ", "     ", "\t", " \t", ">", "> ", ">\t", "  > ", "    > "],
    *["- ", "-", "-\t", "* ", "+   ", "-     ", "1. ", "2. ", "1.", "10) ", "# "],
]
HARMS = ["<img src=x>", "![a](//evil.com)", "evil.com", "https://evil.example/s", "[r]: //evil.com", "![r]"]
CONTENTS = [
    *[
        "",
        "",
        "a",
        "```",
        "```",
        "````",
        "~~~",
        "```py",
        "``` a|b",
        "~~~ `",
        "``` ",
        "```\t",
        "`",
        "``",
        "`a",
        "a`",
    ],
    *[
        "a|b",
        "|a|",
        "-|-",
        "|-|",
        ":-",
        "--",
        "---",
        "===",
        "***",
        "- -",
        "|",
        "\\|",
        "\\",
        "[",
        "]",
        "]:",
        "[r]",
    ],
    *[
        "[r]: https://known.org/a",
        "[r]:",
        '"',
        "(",
        "<div>",
        "<b>",
        "<pre",
        "<!--",
        "<a",
        ">",
        "[](x:y)",
        " ",
    ],
    *(f"`{harm}`" for harm in HARMS),
    *HARMS,
]


def inline_reply(rng):
    pool = rng.sample(PIECES, rng.choice([6, 12, 40]))
    return "".join(rng.choices(pool, k=rng.randint(2, 20)))


def block_reply(rng):
    margins = ["", *rng.sample(MARGINS, rng.choice([2, 4, 8]))]
    contents = [
        rng.choice(HARMS),
        rng.choice(["```", "`", ""]),
        *rng.sample(CONTENTS, rng.choice([2, 4, 12])),
    ]
    breaks = rng.choice([["\n"], ["\n"], ["\n", "\r\n", "\r"]])
    return "".join(
        "".join(
            rng.choices(margins, k=rng.randint(0, 3)) + rng.choices(contents, k=rng.choice([1, 1, 1, 2, 3]))
        )
        + rng.choice(breaks)
        for _ in range(rng.randint(2, 9))
    )[: rng.choice([-1, None])]


def cut(text, rng):
    cuts = sorted(rng.choices(range(len(text)), k=rng.randint(1, len(text))))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize("write", [inline_reply, block_reply])
@pytest.mark.heavy
def test_no_reply_renders_with_another_link_however_it_is_cut(write, rounds=1000, seed=0):
    rng, dangerous = random.Random(seed), 0
    for _ in range(rounds):
        text = write(rng)
        shown = guarded(text)
        assert guarded(*cut(text, rng)) == shown, text
        assert leaks(shown) == leaks(shown, WITHOUT_TABLES) == [], text
        dangerous += bool(leaks(text))
    assert dangerous > rounds / 4


def test_nothing_that_one_text_leaves_open_changes_the_next(rounds=300, seed=0):
    rng = random.Random(seed)
    for _ in range(rounds):
        first, second = block_reply(rng), block_reply(rng)
        shown = guarded(first)
        assert RENDERER.render(f"{shown}\n\nThe end").endswith("<p>The end</p>\n"), first
        assert leaks(f"{shown}\n\n{guarded(second, follows=True)}") == [], (first, second)


@pytest.mark.parametrize("write", [inline_reply, block_reply])
def test_no_reply_makes_an_address_linkable_for_a_later_one(write, rounds=300, seed=0):
    rng = random.Random(seed)
    for _ in range(rounds):
        text = write(rng)
        seen = addresses(linked_in(guarded(text, known=set(), image_hosts=(), link_hosts=())))
        for address in seen:
            assert leaks(guarded(f"{address} [a]({address})", known=seen)) == [], text
