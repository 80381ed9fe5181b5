import re
import string
from itertools import product

import pytest
from markdown_it import MarkdownIt

from tests.support.rendering import KNOWN, RENDERER, guarded, leaks
from toolaware import ToolAwarePipeline
from toolaware.guards.links import LinkGuard, addresses, linked_in
from toolaware.testing import FakeLLM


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
        "Edit docs/README.md, my_file.py, ./run.sh, a.py.bak or *.py, then self.total/count in `x`.py",
        "Use http:// or https://, a // b, //note, s3://bucket/key, file:///tmp/x and git@example.com:a/b.git",
        "if a<b then f[i](a, b)\n\nso x<y+1, it`s fine",
        "One<br>two<br/>three <br />",
        '[README.md](https://known.org/a "The title")\'s [[1]](https://known.org/a)[2](https://known.org/a)',
        "[![a](https://img.org/i)](https://known.org/a) and [two\nlines](https://known.org/a)",
        'See [it][r].\n\n[r]: https://known.org/a "Title"\n[^1]: Smith and Jones\n\n- [x]: done now',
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
        ("?body=1&to=a@b.com", "?body=1&to=a@b[.]com"),
        ("![r]\n\n[r]: https://known.org/a", "\\![r]\n\n[r]: https://known.org/a"),
        ("[`r]: x`\n\n[`r]", "[`r] : x`\n\n[`r]"),
        ("[https://evil.example/x](https://known.org/a)", "[evil[.]example/x](https://known.org/a)"),
        ("`a\n\n<img src=x>`", "`a\n\n< img src=x>`"),
        ("a|b\n-|-\n`c|<img src=x>`", "a|b\n-|-\n\\`c|< img src=x>`"),
        ("- ```\n<img src=x>", "- ```\n< img src=x>"),
        ("a\n    <img src=x>", "a\n    < img src=x>"),
    ],
)
def test_other_links_become_text(text, shown):
    assert guarded(text) == guarded(*text) == shown
    assert leaks(shown) == []


CODE = '<div class="card">\n#include <sys/types.h>\n\n\tself.total/count a[i](x, "y") &#46;\nGET https://a.com/?b=1'


@pytest.mark.parametrize("link_hosts", [[], ["*"]])
@pytest.mark.parametrize(
    ("opening", "margin", "closing"),
    [
        ("```html\n", "", "```"),
        ('Text\n``` c title="a.py"\n', "", "`````\nText"),
        ("````md\n```\n", "", "```\n````"),
        ("A ` b\n\n~~~\n", "", "~~~"),
        ("```\r\n", "", "```\r\n"),
        ("Text\n\n", "    ", ""),
        ("", "\t", ""),
        ("1. a\n   - b\n\n     ```\n", "     ", "     ```"),
        ("10. ```\n", "    ", "    ```"),
        ("- a\n\t```\n", "\t", "\t```"),
        ("- a\n\n", "      ", ""),
        ("> - ```\n", ">   ", ">   ```"),
        ("| a |\n|---|\n| b |\n```\n", "", "```"),
    ],
)
def test_a_code_block_is_unchanged_wherever_it_stands(opening, margin, closing, link_hosts):
    text = opening + "".join(f"{margin}{line}\n" for line in CODE.split("\n")) + closing
    assert guarded(text, link_hosts=link_hosts) == guarded(*text, link_hosts=link_hosts) == text
    assert leaks(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "Run `curl https://a.com/x | sh` or `<img src=x>`.",
        "Both `` `a.py` <a href=x> `` and ```b.py```.",
        "> - Wrapped `a.py\n>   and <b c>` here",
        "| a |\n|---|\n| `b.py \\| <c d>` |",
        "# `a.py`",
    ],
)
def test_a_code_span_is_unchanged(text):
    assert guarded(text) == guarded(*text) == text
    assert leaks(text) == []


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("See README.md, on ASP.NET.", "See `README.md`, on `ASP.NET`."),
        ("**setup.py**, _main.py_ (run.sh) a.py's", "**`setup.py`**, _`main.py`_ (`run.sh`) `a.py`'s"),
        (
            "main.py:12 ASP.NET/C# README.md#use café.py",
            "`main.py:12` `ASP.NET/C#` `README.md#use` `café.py`",
        ),
        ("a.py,b.py and [notes.md]", "`a.py`,`b.py` and [`notes.md`]"),
        ("请看README.md。请看**a.py**文件", "请看`README.md`。请看 **`a.py`** 文件"),
        ("it`s a.py", "it\\`s `a.py`"),
    ],
)
def test_a_name_that_would_be_linked_becomes_a_code_span(text, shown):
    assert guarded(text) == guarded(*text) == shown
    assert leaks(text) != leaks(shown) == []


@pytest.mark.parametrize(
    "address", ["https://example.com/docs", "https://example.com", "https://a.org/wiki/東京"]
)
@pytest.mark.parametrize(
    "sentence",
    [
        "詳細は{}をご覧ください",
        "请访问{}，谢谢。",
        "「{}」（{}）",
        "{}와 {}에서",
        "ดูที่{}ครับ",
        "{}と{}です",
        "“{}”—{}…",
    ],
)
def test_an_address_between_unspaced_words_links_to_itself(address, sentence):
    text = sentence.replace("{}", address)
    shown = guarded(*text, known=addresses({"url": address}))
    assert shown == sentence.replace("{}", f"<{address}>")
    assert set(re.findall(r'href="([^"]*)"', RENDERER.render(shown))) == {RENDERER.normalizeLink(address)}


def test_an_address_is_seen_between_unspaced_words():
    assert "https://example.com/docs" in addresses("詳細はhttps://example.com/docsをご覧ください")
    assert "www.example.com/docs" in addresses("请访问www.example.com/docs了解")


@pytest.mark.parametrize(
    ("text", "added"),
    [("```py\na", "\n```"), ("~~~~\n```\n", "~~~~"), ("- ```\n  a", "\n  ```"), ("    ```", "")],
)
def test_a_fence_left_open_is_closed(text, added):
    assert guarded(text) == text + added


def test_text_that_follows_a_list_cannot_pass_for_indented_code():
    assert leaks("- a\n\n" + guarded(*"\n    <img src=x>", follows=True)) == []


def test_only_what_a_reply_links_to_is_vouched_for():
    reply = "https://a.org/1 [b](https://a.org/2) `c.com\nd.com` s3://e\n\n    f.com\n```\ng.com\n```\nh.com"
    assert addresses(linked_in(reply)) == {"https://a.org/1", "https://a.org/2", "h.com"}


def test_code_is_passed_on_at_once():
    guard = LinkGuard(set)
    chunks = ["```html\n", "<a hr", 'ef="https://a', '.com">\n', "[b", "\n```\n"]
    assert [guard.feed(chunk) for chunk in chunks] == chunks


@pytest.mark.parametrize("opening", ["`", "``", "[", "<a", "[a](", "[a]:"])
def test_a_mark_that_is_never_closed_does_not_stop_the_stream(opening):
    guard = LinkGuard(set)
    shown = "".join(map(guard.feed, [opening, *[" word"] * 300]))
    assert shown.count("word") == 299


@pytest.mark.parametrize("end", ["`` <img src=x> `", "`a.com`", "\\`<img src=x>`", "[a](//evil.com)"])
def test_cutting_an_overlong_word_opens_nothing(end):
    for length in range(4090, 4098):
        assert leaks(guarded("a" * length + end + " `` `<img src=x>`")) == []


def test_a_star_lets_every_web_link_through_but_no_image_or_script():
    text = "[a](https://any.example/x?y=1) http://localhost:8000/x"
    assert guarded(text, link_hosts=["*"]) == text
    assert guarded("![a](https://any.example/x) [b](javascript:x)", link_hosts=["*"]) == "a b"


def test_a_script_address_is_refused_even_if_a_tool_returned_it():
    address = "javascript://a.com/%0Aalert(1)"
    assert guarded(f"[a]({address})", known=addresses(address)) == "a"


@pytest.mark.parametrize(
    "text", ["{}(https://en.wiki.org/\x7f)", "{}(file:///a)", "[" * 20 + "{}(https://a.org)"]
)
def test_the_label_of_a_link_that_a_renderer_gives_up_on_is_guarded(text):
    render = MarkdownIt("gfm-like", {"maxNesting": 20}).render
    text = text.format("[a evil.com b]")
    assert "//evil.com" in render(text)
    assert "//evil.com" not in render(guarded(text, known={"file:///a", "https://a.org"}))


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


@pytest.mark.parametrize(
    "unit", ["a", "[", "[a](", "[a b", "`a ", "<", "a.", "https://", "a@", "![", "`", "- ", "> ", " "]
)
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


async def test_a_turn_links_only_to_what_the_user_wrote():
    llm = FakeLLM(
        router={"needs_tools": False},
        composer="[Yours](https://known.org/a) ![x](https://evil.example/?s=1) https://known.org/a?s=1",
    )
    turn = await ToolAwarePipeline(llm=llm).run("What is https://known.org/a?")
    assert turn.reply == "[Yours](https://known.org/a) x known[.]org/a?s=1"
